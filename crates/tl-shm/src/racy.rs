//! Reading and writing memory that another thread or process may be writing at the same time.

use allhands_transport::in_fast_parts;

/// Copies as if by relaxed atomic loads and stores of each byte: a race tears values, and does no more.
///
/// The ranges may overlap, and an aligned copy of eight bytes is not torn. Rust has no such copy, and a plain one
/// that races is undefined behaviour. The compiler must assume that inline assembly may do atomic accesses, so
/// on x86-64 and AArch64 this calls `memmove` from inside an assembly block.
///
/// # Safety
/// `from` is valid for reading and `into` for writing `len` bytes, and whatever races with the copy is atomic,
/// another racy copy, or done by another process. An empty copy may have any address.
#[inline(always)]
pub unsafe fn racy_copy(from: *const u8, into: *mut u8, len: usize) {
    // SAFETY: each part lies within the ranges.
    in_fast_parts(from, into, len, |from, into, len| unsafe { racy_memmove(from, into, len) });
}

/// Runs a reduction or copy kernel whose operand may be written meanwhile. As in [`racy_copy`], it is called from
/// an assembly block, so that to the program around it the loads are relaxed atomic ones. Returns false, without
/// running it, on other processors.
///
/// # Safety
/// `kernel` only moves and combines numbers: no value that it loads from that operand decides an address or can be
/// invalid, and it does not unwind.
pub unsafe fn racy_kernel<F: FnMut()>(mut kernel: F) -> bool {
    extern "C" fn call<F: FnMut()>(kernel: &mut F) {
        kernel();
    }
    let (function, argument) = (call::<F> as *const (), &raw mut kernel);
    // SAFETY: the block is a call by the C convention, with the argument that the function takes.
    #[cfg(target_arch = "x86_64")]
    unsafe {
        std::arch::asm!("call {}", in(reg) function, in("rdi") argument, clobber_abi("C"));
    }
    // SAFETY: as above.
    #[cfg(target_arch = "aarch64")]
    unsafe {
        std::arch::asm!("blr {}", in(reg) function, in("x0") argument, clobber_abi("C"));
    }
    cfg!(any(target_arch = "x86_64", target_arch = "aarch64"))
}

/// # Safety
/// As for [`racy_copy`].
#[inline(always)]
unsafe fn racy_memmove(from: *const u8, into: *mut u8, len: usize) {
    // SAFETY: both ranges are valid. The blocks touch only those, and declare every register that the C calling
    // convention lets `memmove` change. Without `nostack`, the stack is aligned for a call.
    #[cfg(target_arch = "x86_64")]
    unsafe {
        match len {
            0 => {}
            8 => std::arch::asm!(
                "mov {word}, qword ptr [{from}]", "mov qword ptr [{into}], {word}",
                from = in(reg) from, into = in(reg) into, word = out(reg) _, options(nostack, preserves_flags),
            ),
            _ => std::arch::asm!(
                "call {}", in(reg) libc::memmove as *const (),
                in("rdi") into, in("rsi") from, in("rdx") len, clobber_abi("C"),
            ),
        }
    }
    // SAFETY: as above.
    #[cfg(target_arch = "aarch64")]
    unsafe {
        match len {
            0 => {}
            8 => std::arch::asm!(
                "ldr {word}, [{from}]", "str {word}, [{into}]",
                from = in(reg) from, into = in(reg) into, word = out(reg) _, options(nostack, preserves_flags),
            ),
            _ => std::arch::asm!(
                "blr {}", in(reg) libc::memmove as *const (),
                in("x0") into, in("x1") from, in("x2") len, clobber_abi("C"),
            ),
        }
    }
    // SAFETY: both ranges are valid for `len` bytes, and every access that races with the copy tolerates that.
    #[cfg(not(any(target_arch = "x86_64", target_arch = "aarch64")))]
    unsafe {
        copy_by_atomics(from, into, len);
    }
}

/// The portable form of [`racy_copy`]: by words if the addresses and the length allow it, and else by bytes.
///
/// # Safety
/// As for that function.
#[cfg(any(test, not(any(target_arch = "x86_64", target_arch = "aarch64"))))]
unsafe fn copy_by_atomics(from: *const u8, into: *mut u8, len: usize) {
    use std::sync::atomic::Ordering::Relaxed;
    use std::sync::atomic::{AtomicU8, AtomicU64};

    macro_rules! by {
        ($atomic:ty) => {{
            let (from, into, count) =
                (from.cast::<$atomic>(), into.cast::<$atomic>(), len / size_of::<$atomic>());
            for step in 0..count {
                let index = if into.addr() <= from.addr() { step } else { count - 1 - step };
                // SAFETY: the element lies in both ranges, and is aligned.
                unsafe { (*into.add(index)).store((*from.add(index)).load(Relaxed), Relaxed) };
            }
        }};
    }
    if (from.addr() | into.addr() | len).is_multiple_of(8) { by!(AtomicU64) } else { by!(AtomicU8) }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn both_forms_copy_as_memmove_does_at_any_length_alignment_and_overlap() {
        let original: Vec<u64> = (1..=1200u64).map(|it| it.wrapping_mul(0x9e37_79b9_7f4a_7c15)).collect();
        for copy in [racy_copy, copy_by_atomics] {
            for len in (0..70).chain([255, 256, 4096, 4099]) {
                for (from, into) in [(0, 0), (0, 8), (8, 0), (1, 4), (5, 2), (16, 4800), (4803, 7)] {
                    let (mut got, mut expected) = (original.clone(), original.clone());
                    bytemuck::cast_slice_mut::<_, u8>(&mut expected).copy_within(from..from + len, into);
                    let base = got.as_mut_ptr().cast::<u8>();
                    // SAFETY: both ranges lie within the vector's 9,600 bytes.
                    unsafe { copy(base.add(from), base.add(into), len) };
                    assert!(got == expected, "{len} bytes from {from} to {into}");
                }
            }
        }
    }
}
