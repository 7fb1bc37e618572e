//! Short copies and prefetches.

use std::ptr;

/// [`ptr::copy_nonoverlapping`], without a call for the shortest lengths. An empty copy may have any address.
///
/// # Safety
/// As for that function.
#[inline(always)]
pub unsafe fn copy(from: *const u8, into: *mut u8, len: usize) {
    /// Copies the first and the last `N` bytes, which is all of `N` to `2 N`.
    #[inline(always)]
    unsafe fn ends<const N: usize>(from: *const u8, into: *mut u8, len: usize) {
        // SAFETY: both ranges lie within `len` bytes.
        unsafe {
            ptr::copy_nonoverlapping(from, into, N);
            ptr::copy_nonoverlapping(from.add(len - N), into.add(len - N), N);
        }
    }
    // SAFETY: both ranges are valid for `len` bytes and do not overlap.
    unsafe {
        match len {
            0 => {}
            4..8 => ends::<4>(from, into, len),
            8..16 => ends::<8>(from, into, len),
            16..=32 => ends::<16>(from, into, len),
            _ => ptr::copy_nonoverlapping(from, into, len),
        }
    }
}

/// Defines a function that prefetches some bytes' cache lines, by an instruction for each processor.
macro_rules! prefetch {
    ($(#[$about:meta])* $name:ident, $x86:literal, $arm:literal) => {
        $(#[$about])*
        #[inline(always)]
        pub(crate) fn $name(start: *const u8, len: usize) {
            for line in (0..len).step_by(64).map(|offset| start.wrapping_add(offset)) {
                // SAFETY: a prefetch changes nothing that a program can see, and never faults.
                #[cfg(target_arch = "x86_64")]
                unsafe { std::arch::asm!($x86, in(reg) line, options(nostack, readonly, preserves_flags)) };
                // SAFETY: as above.
                #[cfg(target_arch = "aarch64")]
                unsafe { std::arch::asm!($arm, in(reg) line, options(nostack, readonly, preserves_flags)) };
            }
        }
    };
}

prefetch!(
    /// Prefetches these bytes' cache lines in the exclusive state.
    prefetch_to_write, "prefetchw [{}]", "prfm pstl1keep, [{}]"
);
prefetch!(
    /// Prefetches them in the shared state.
    prefetch_to_read, "prefetcht0 [{}]", "prfm pldl1keep, [{}]"
);
