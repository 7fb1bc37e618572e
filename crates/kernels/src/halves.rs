//! The 16-bit floats, and conversions that vectorise on any instruction set.
//!
//! Those of [`F16`] give the bits that x86's F16C instructions give, NaNs included.

use crate::element::{Divide, Operator};

pub trait Half: Copy {
    fn widen(self) -> f32;
    /// Rounds to nearest even.
    fn narrow(value: f32) -> Self;
}

#[derive(Clone, Copy)]
#[repr(transparent)]
pub struct F16(u16);

#[derive(Clone, Copy)]
#[repr(transparent)]
pub struct Bf16(u16);

const F32_INFINITY: u32 = 0x7f80_0000;
const F16_INFINITY: u32 = 0x7c00;
const F16_QUIET: u32 = 0x0200;
const F16_LEAST_NORMAL: u32 = 0x0400;
/// How many more bits of fraction an `f32` has than an `f16`.
const EXTRA_BITS: u32 = 13;
/// The difference of the two exponent biases, in the exponent field of an `f32`.
const REBIAS: u32 = (127 - 15) << 23;

impl Half for F16 {
    #[inline(always)]
    fn widen(self) -> f32 {
        let sign = u32::from(self.0 & 0x8000) << 16;
        let magnitude = u32::from(self.0 & 0x7fff);
        let subnormal = (magnitude as i32 as f32 * (1.0 / (1 << 24) as f32)).to_bits();
        let quiet = if magnitude > F16_INFINITY { F16_QUIET } else { 0 };
        let rebias = if magnitude >= F16_INFINITY { 2 * REBIAS } else { REBIAS };
        let normal = ((magnitude | quiet) << EXTRA_BITS) + rebias;
        f32::from_bits(sign | if magnitude < F16_LEAST_NORMAL { subnormal } else { normal })
    }

    #[inline(always)]
    fn narrow(value: f32) -> Self {
        let sign = (value.to_bits() >> 16) & 0x8000;
        let magnitude = value.abs().to_bits();
        // The last place of 0.5 is the least subnormal f16, so this addition does the rounding.
        let subnormal = (value.abs() + 0.5).to_bits().wrapping_sub(0.5f32.to_bits());
        let normal = round_off(magnitude.wrapping_sub(REBIAS), EXTRA_BITS).min(F16_INFINITY);
        let nan = F16_INFINITY | F16_QUIET | ((magnitude >> EXTRA_BITS) & 0x03ff);
        let number = if magnitude < (F16_LEAST_NORMAL << EXTRA_BITS) + REBIAS { subnormal } else { normal };
        Self((sign | if magnitude > F32_INFINITY { nan } else { number }) as u16)
    }
}

impl Half for Bf16 {
    #[inline(always)]
    fn widen(self) -> f32 {
        f32::from_bits(u32::from(self.0) << 16)
    }

    #[inline(always)]
    fn narrow(value: f32) -> Self {
        const QUIET: u32 = 0x0040;
        let bits = value.to_bits();
        Self((if value.is_nan() { (bits >> 16) | QUIET } else { round_off(bits, 16) }) as u16)
    }
}

/// Drops the low `places` bits, rounding to nearest even.
#[inline(always)]
fn round_off(bits: u32, places: u32) -> u32 {
    let odd = (bits >> places) & 1;
    bits.wrapping_add((1 << (places - 1)) - 1 + odd) >> places
}

/// The operation `O`, done in `f32` and rounded.
pub struct Rounded<O>(O);

impl<H: Half, O: Operator<f32>> Operator<H> for Rounded<O> {
    #[inline(always)]
    fn apply(left: H, right: H) -> H {
        H::narrow(O::apply(left.widen(), right.widen()))
    }
}

impl<H: Half> Divide for H {
    #[inline(always)]
    fn divide(self, ranks: u32) -> Self {
        H::narrow(self.widen().divide(ranks))
    }
}
