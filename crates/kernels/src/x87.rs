//! C's `long double` on x86-64, which Rust has no type for.

use std::arch::asm;

use crate::element::{Divide, Max, Min, Operator, Product, Sum, operators};

/// From the low end: 64 bits of significand, 15 of exponent, the sign, and padding.
/// Results have their padding cleared.
#[derive(Clone, Copy)]
#[repr(transparent)]
pub struct F80(u128);

const SIGN: u128 = 1 << 79;
const INFINITY: u128 = 0x7fff_8000_0000_0000_0000;
const NAN: F80 = F80(0x7fff_c000_0000_0000_0000);

/// Loads `$left`, runs the instructions, which may read `{right}`, and pops the result.
macro_rules! x87 {
    ($left:expr, $right:expr, $($instruction:literal),*) => {{
        let mut result = F80(0);
        // SAFETY: the code reads the two operands, writes ten bytes of `result`, and leaves the
        // x87 stack empty, as it finds it.
        unsafe {
            asm!(
                "fld tbyte ptr [{left}]", $($instruction,)* "fstp tbyte ptr [{result}]",
                left = in(reg) &$left, right = in(reg) &$right, result = in(reg) &mut result,
                out("st(0)") _, out("st(1)") _, out("st(2)") _, out("st(3)") _,
                out("st(4)") _, out("st(5)") _, out("st(6)") _, out("st(7)") _,
                options(nostack),
            );
        }
        if result.is_nan() { NAN } else { result }
    }};
}

impl F80 {
    fn magnitude(self) -> u128 {
        self.0 & (SIGN - 1)
    }

    fn is_nan(self) -> bool {
        self.magnitude() > INFINITY
    }

    /// An integer that sorts as the number does, with -0 below +0.
    fn sort_key(self) -> i128 {
        if self.0 & SIGN == 0 { self.magnitude() as i128 } else { !(self.magnitude() as i128) }
    }

    fn pick(self, other: F80, pick_self: bool) -> F80 {
        let picked = if pick_self { self } else { other };
        if self.is_nan() || other.is_nan() { NAN } else { F80(picked.0 & (2 * SIGN - 1)) }
    }
}

operators!(F80, |a, b| {
    Sum => x87!(a, b, "fld tbyte ptr [{right}]", "faddp"),
    Product => x87!(a, b, "fld tbyte ptr [{right}]", "fmulp"),
    Min => a.pick(b, a.sort_key() < b.sort_key()),
    Max => a.pick(b, a.sort_key() > b.sort_key()),
});

operators!([F80; 2], |a, b| {
    Product => {
        let times = |i: usize, j: usize| -> F80 { Product::apply(a[i], b[j]) };
        [Sum::apply(times(0, 0), F80(times(1, 1).0 ^ SIGN)), Sum::apply(times(0, 1), times(1, 0))]
    },
});

impl Divide for F80 {
    fn divide(self, ranks: u32) -> Self {
        let ranks = f64::from(ranks);
        x87!(self, ranks, "fdiv qword ptr [{right}]")
    }
}
