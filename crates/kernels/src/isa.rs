//! The instruction sets: each compiles the loops with its own features switched on.

use crate::element::{Divide, Operator};
use crate::halves::{F16, Half, Rounded};
use crate::loops;

/// Every function needs a processor with this instruction set, and buffers as the
/// [`Kernel`](crate::Kernel) method of the same name describes them.
pub trait Isa: F16Loops {
    const NAME: &'static str;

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
    ($isa:ident, $name:expr, #[$features:meta]) => {
        pub struct $isa;

        impl Isa for $isa {
            const NAME: &'static str = $name;

            #[$features]
            unsafe fn combine<T: Copy, O: Operator<T>>(
                into: *mut u8,
                left: *const u8,
                right: *const u8,
                bytes: usize,
            ) {
                // SAFETY: each buffer holds `bytes`, and `into` equals an input or is apart from it.
                unsafe { loops::combine::<T, O>(into, left, right, bytes) }
            }

            #[$features]
            unsafe fn average<T: Divide>(data: *mut u8, bytes: usize, ranks: u32) {
                // SAFETY: `data` holds `bytes` of whole elements.
                unsafe { loops::average::<T>(data, bytes, ranks) }
            }

            #[$features]
            unsafe fn widen<H: Half>(into: *mut u8, from: *const u8, narrow_bytes: usize) {
                // SAFETY: both buffers hold that many elements, and are apart.
                unsafe { loops::widen::<H>(into, from, narrow_bytes) }
            }

            #[$features]
            unsafe fn narrow<H: Half>(into: *mut u8, from: *const u8, narrow_bytes: usize) {
                // SAFETY: both buffers hold that many elements, and are apart.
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

instruction_set!(Baseline, BASELINE, #[inline(never)]);

impl F16Loops for Baseline {
    unsafe fn combine_f16<O: Operator<f32>>(into: *mut u8, left: *const u8, right: *const u8, bytes: usize) {
        // SAFETY: each buffer holds `bytes`, and `into` equals an input or is apart from it.
        unsafe { Self::combine::<F16, Rounded<O>>(into, left, right, bytes) }
    }

    unsafe fn widen_f16(into: *mut u8, from: *const u8, narrow_bytes: usize) {
        // SAFETY: both buffers hold that many elements, and are apart.
        unsafe { Self::widen::<F16>(into, from, narrow_bytes) }
    }

    unsafe fn narrow_f16(into: *mut u8, from: *const u8, narrow_bytes: usize) {
        // SAFETY: both buffers hold that many elements, and are apart.
        unsafe { Self::narrow::<F16>(into, from, narrow_bytes) }
    }
}

#[cfg(target_arch = "x86_64")]
pub mod x86 {
    use std::arch::x86_64::*;
    use std::mem::transmute;
    use std::ptr::{read_unaligned, write_unaligned};

    use super::*;

    instruction_set!(Avx2, "avx2", #[target_feature(enable = "avx2")]);
    instruction_set!(
        Avx512, "avx512", #[target_feature(enable = "avx512f,avx512bw,avx512dq,avx512vl")]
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

    /// Converts whole vectors in hardware, and leaves the rest to a narrower instruction set.
    macro_rules! f16_in_hardware {
        ($isa:ty, $features:literal, $lanes:literal lanes, $widen:ident, $narrow:ident, then $rest:ty) => {
            #[allow(clippy::missing_transmute_annotations, reason = "the intrinsics name the types")]
            impl F16Loops for $isa {
                #[target_feature(enable = $features)]
                unsafe fn combine_f16<O: Operator<f32>>(
                    into: *mut u8,
                    left: *const u8,
                    right: *const u8,
                    bytes: usize,
                ) {
                    let whole = bytes - bytes % (2 * $lanes);
                    // SAFETY: each vector and the rest lie within the buffers.
                    unsafe {
                        for at in (0..whole).step_by(2 * $lanes) {
                            let mut a: [f32; $lanes] = transmute($widen(read_unaligned(left.add(at).cast())));
                            let b: [f32; $lanes] = transmute($widen(read_unaligned(right.add(at).cast())));
                            for i in 0..$lanes {
                                a[i] = O::apply(a[i], b[i]);
                            }
                            write_unaligned(into.add(at).cast(), $narrow::<NEAREST_EVEN>(transmute(a)));
                        }
                        if whole < bytes {
                            let (left, right) = (left.add(whole), right.add(whole));
                            <$rest>::combine_f16::<O>(into.add(whole), left, right, bytes - whole);
                        }
                    }
                }

                #[target_feature(enable = $features)]
                unsafe fn widen_f16(into: *mut u8, from: *const u8, narrow_bytes: usize) {
                    let whole = narrow_bytes - narrow_bytes % (2 * $lanes);
                    // SAFETY: each vector and the rest lie within the buffers; `into` is twice as long.
                    unsafe {
                        for at in (0..whole).step_by(2 * $lanes) {
                            write_unaligned(
                                into.add(2 * at).cast(),
                                $widen(read_unaligned(from.add(at).cast())),
                            );
                        }
                        if whole < narrow_bytes {
                            <$rest>::widen_f16(into.add(2 * whole), from.add(whole), narrow_bytes - whole);
                        }
                    }
                }

                #[target_feature(enable = $features)]
                unsafe fn narrow_f16(into: *mut u8, from: *const u8, narrow_bytes: usize) {
                    let whole = narrow_bytes - narrow_bytes % (2 * $lanes);
                    // SAFETY: each vector and the rest lie within the buffers; `from` is twice as long.
                    unsafe {
                        for at in (0..whole).step_by(2 * $lanes) {
                            let wide = read_unaligned(from.add(2 * at).cast());
                            write_unaligned(into.add(at).cast(), $narrow::<NEAREST_EVEN>(wide));
                        }
                        if whole < narrow_bytes {
                            <$rest>::narrow_f16(into.add(whole), from.add(2 * whole), narrow_bytes - whole);
                        }
                    }
                }
            }
        };
    }

    const NEAREST_EVEN: i32 = _MM_FROUND_TO_NEAREST_INT;

    f16_in_hardware!(Avx2, "avx2,f16c", 8 lanes, _mm256_cvtph_ps, _mm256_cvtps_ph, then Baseline);
    f16_in_hardware!(Avx512, "avx512f,avx512dq", 16 lanes, _mm512_cvtph_ps, _mm512_cvtps_ph, then Avx2);
}
