//! Prefetch instructions for x86-64 and AArch64.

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
