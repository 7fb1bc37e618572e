//! The instruction sets: each compiles the loops with its own features switched on.

use crate::element::{Divide, Operator};
use crate::halves::{F16, Half, Rounded};
use crate::loops;

/// Every function needs a processor with this instruction set, and buffers as the
/// [`Kernel`](crate::Kernel) method of the same name describes them.
pub trait Isa {
    const NAME: &'static str;
    type F16: F16Loops;

    unsafe fn combine<T: Copy, O: Operator<T>>(
        into: *mut u8,
        left: *const u8,
        right: *const u8,
        bytes: usize,
    );
    unsafe fn average<T: Divide>(data: *mut u8, bytes: usize, ranks: u32);
    unsafe fn widen<H: Half>(into: *mut u8, from: *const u8, narrow_bytes: usize);
    unsafe fn narrow<H: Half>(into: *mut u8, from: *const u8, narrow_bytes: usize);
}

/// The loops over `f16`, for which some processors have instructions. Safety is as for [`Isa`].
pub trait F16Loops {
    unsafe fn combine_f16<O: Operator<f32>>(into: *mut u8, left: *const u8, right: *const u8, bytes: usize);
    unsafe fn widen_f16(into: *mut u8, from: *const u8, narrow_bytes: usize);
    unsafe fn narrow_f16(into: *mut u8, from: *const u8, narrow_bytes: usize);
}

macro_rules! instruction_set {
    ($isa:ident, $name:expr, f16 by $f16:ty, #[$features:meta]) => {
        pub struct $isa;

        impl Isa for $isa {
            const NAME: &'static str = $name;
            type F16 = $f16;

            #[$features]
            unsafe fn combine<T: Copy, O: Operator<T>>(
                into: *mut u8,
                left: *const u8,
                right: *const u8,
                bytes: usize,
            ) {
                // SAFETY: the conditions are the caller's.
                unsafe { loops::combine::<T, O>(into, left, right, bytes) }
            }

            #[$features]
            unsafe fn average<T: Divide>(data: *mut u8, bytes: usize, ranks: u32) {
                // SAFETY: the conditions are the caller's.
                unsafe { loops::average::<T>(data, bytes, ranks) }
            }

            #[$features]
            unsafe fn widen<H: Half>(into: *mut u8, from: *const u8, narrow_bytes: usize) {
                // SAFETY: the conditions are the caller's.
                unsafe { loops::widen::<H>(into, from, narrow_bytes) }
            }

            #[$features]
            unsafe fn narrow<H: Half>(into: *mut u8, from: *const u8, narrow_bytes: usize) {
                // SAFETY: the conditions are the caller's.
                unsafe { loops::narrow::<H>(into, from, narrow_bytes) }
            }
        }
    };
}

/// The vector instructions that every processor of the architecture has.
const BASELINE: &str = if cfg!(target_arch = "x86_64") {
    "sse2"
} else if cfg!(all(target_arch = "aarch64", target_feature = "neon")) {
    "neon"
} else {
    "portable"
};

instruction_set!(Baseline, BASELINE, f16 by Baseline, #[inline(never)]);

impl F16Loops for Baseline {
    unsafe fn combine_f16<O: Operator<f32>>(into: *mut u8, left: *const u8, right: *const u8, bytes: usize) {
        // SAFETY: the conditions are the caller's.
        unsafe { Self::combine::<F16, Rounded<O>>(into, left, right, bytes) }
    }

    unsafe fn widen_f16(into: *mut u8, from: *const u8, narrow_bytes: usize) {
        // SAFETY: the conditions are the caller's.
        unsafe { Self::widen::<F16>(into, from, narrow_bytes) }
    }

    unsafe fn narrow_f16(into: *mut u8, from: *const u8, narrow_bytes: usize) {
        // SAFETY: the conditions are the caller's.
        unsafe { Self::narrow::<F16>(into, from, narrow_bytes) }
    }
}

#[cfg(target_arch = "x86_64")]
pub mod x86 {
    use std::arch::x86_64::*;
    use std::mem::transmute;

    use super::*;

    instruction_set!(Avx2, "avx2", f16 by F16c, #[target_feature(enable = "avx2")]);
    instruction_set!(
        Avx512, "avx512", f16 by F16c, #[target_feature(enable = "avx512f,avx512bw,avx512dq,avx512vl")]
    );

    pub fn has_avx2() -> bool {
        is_x86_feature_detected!("avx2") && is_x86_feature_detected!("f16c")
    }

    pub fn has_avx512() -> bool {
        has_avx2()
            && is_x86_feature_detected!("avx512f")
            && is_x86_feature_detected!("avx512bw")
            && is_x86_feature_detected!("avx512dq")
            && is_x86_feature_detected!("avx512vl")
    }

    /// Converts eight elements at a time in hardware, and leaves the rest to [`Baseline`].
    pub struct F16c;

    const STEP: usize = size_of::<__m128i>();

    impl F16Loops for F16c {
        #[target_feature(enable = "avx2,f16c")]
        unsafe fn combine_f16<O: Operator<f32>>(
            into: *mut u8,
            left: *const u8,
            right: *const u8,
            bytes: usize,
        ) {
            let whole = bytes - bytes % STEP;
            // SAFETY: each step and the rest lie within the buffers; a vector is eight `f32`.
            unsafe {
                for at in (0..whole).step_by(STEP) {
                    let mut a: [f32; 8] = transmute(_mm256_cvtph_ps(_mm_loadu_si128(left.add(at).cast())));
                    let b: [f32; 8] = transmute(_mm256_cvtph_ps(_mm_loadu_si128(right.add(at).cast())));
                    for i in 0..8 {
                        a[i] = O::apply(a[i], b[i]);
                    }
                    let rounded = _mm256_cvtps_ph::<_MM_FROUND_TO_NEAREST_INT>(_mm256_loadu_ps(a.as_ptr()));
                    _mm_storeu_si128(into.add(at).cast(), rounded);
                }
                Baseline::combine_f16::<O>(into.add(whole), left.add(whole), right.add(whole), bytes % STEP);
            }
        }

        #[target_feature(enable = "avx2,f16c")]
        unsafe fn widen_f16(into: *mut u8, from: *const u8, narrow_bytes: usize) {
            let whole = narrow_bytes - narrow_bytes % STEP;
            // SAFETY: each step and the rest lie within the buffers; `into` is twice as long.
            unsafe {
                for at in (0..whole).step_by(STEP) {
                    let wide = _mm256_cvtph_ps(_mm_loadu_si128(from.add(at).cast()));
                    _mm256_storeu_ps(into.add(2 * at).cast(), wide);
                }
                Baseline::widen_f16(into.add(2 * whole), from.add(whole), narrow_bytes % STEP);
            }
        }

        #[target_feature(enable = "avx2,f16c")]
        unsafe fn narrow_f16(into: *mut u8, from: *const u8, narrow_bytes: usize) {
            let whole = narrow_bytes - narrow_bytes % STEP;
            // SAFETY: each step and the rest lie within the buffers; `from` is twice as long.
            unsafe {
                for at in (0..whole).step_by(STEP) {
                    let wide = _mm256_loadu_ps(from.add(2 * at).cast());
                    _mm_storeu_si128(into.add(at).cast(), _mm256_cvtps_ph::<_MM_FROUND_TO_NEAREST_INT>(wide));
                }
                Baseline::narrow_f16(into.add(whole), from.add(2 * whole), narrow_bytes % STEP);
            }
        }
    }
}
