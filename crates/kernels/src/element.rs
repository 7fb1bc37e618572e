//! Each operation on one element. All of it is free of real branches, so that loops vectorise.

use crate::Located;

/// An operation on two `T`.
pub trait Operator<T> {
    fn apply(left: T, right: T) -> T;
}

/// A number that has an average.
pub trait Divide: Copy {
    /// `ranks` is not zero.
    fn divide(self, ranks: u32) -> Self;
}

pub struct Sum;
pub struct Product;
pub struct Min;
pub struct Max;
pub struct LogicalAnd;
pub struct LogicalOr;
pub struct LogicalXor;
pub struct BitAnd;
pub struct BitOr;
pub struct BitXor;
pub struct MinLoc;
pub struct MaxLoc;

macro_rules! operators {
    ($type:ty, |$left:ident, $right:ident| { $($op:ident => $result:expr,)* }) => {$(
        impl Operator<$type> for $op {
            #[inline(always)]
            fn apply($left: $type, $right: $type) -> $type {
                $result
            }
        }
    )*};
}
#[cfg(target_arch = "x86_64")]
pub(crate) use operators;

/// Only order and division tell signed from unsigned: all else is written once, for unsigned.
macro_rules! integers {
    ($($unsigned:ty, $signed:ty, divided as $wide_unsigned:ty, $wide_signed:ty;)*) => {$(
        operators!($unsigned, |a, b| {
            Sum => a.wrapping_add(b),
            Product => a.wrapping_mul(b),
            Min => a.min(b),
            Max => a.max(b),
            LogicalAnd => ((a != 0) & (b != 0)).into(),
            LogicalOr => ((a | b) != 0).into(),
            LogicalXor => ((a != 0) ^ (b != 0)).into(),
            BitAnd => a & b,
            BitOr => a | b,
            BitXor => a ^ b,
        });
        operators!($signed, |a, b| {
            Min => a.min(b),
            Max => a.max(b),
        });
        impl Divide for $unsigned {
            #[inline(always)]
            fn divide(self, ranks: u32) -> Self {
                (self as $wide_unsigned / ranks as $wide_unsigned) as Self
            }
        }
        impl Divide for $signed {
            #[inline(always)]
            fn divide(self, ranks: u32) -> Self {
                (self as $wide_signed / ranks as $wide_signed) as Self
            }
        }
    )*};
}

// An f64 quotient of 32-bit integers truncates to the exact result, and is quicker to get.
integers! {
    u8, i8, divided as f64, f64;
    u16, i16, divided as f64, f64;
    u32, i32, divided as f64, f64;
    u64, i64, divided as u64, i64;
    u128, i128, divided as u128, i128;
}

trait Float: Copy {
    /// Which NaN an instruction yields depends on the processor and on the order in which the
    /// compiler put the operands, so all become the same one.
    fn canonical(self) -> Self;
}

macro_rules! floats {
    ($($float:ident, NaN is $nan:literal;)*) => {$(
        impl Float for $float {
            #[inline(always)]
            fn canonical(self) -> Self {
                Self::from_bits(if self.is_nan() { $nan } else { self.to_bits() })
            }
        }
        // Picking in both orders differs only for zeros of two signs, which the bit operation settles.
        operators!($float, |a, b| {
            Sum => (a + b).canonical(),
            Product => (a * b).canonical(),
            Min => {
                let bits = (if a < b { a } else { b }).to_bits() | (if b < a { b } else { a }).to_bits();
                $float::from_bits(if a.is_nan() | b.is_nan() { $nan } else { bits })
            },
            Max => {
                let bits = (if a > b { a } else { b }).to_bits() & (if b > a { b } else { a }).to_bits();
                $float::from_bits(if a.is_nan() | b.is_nan() { $nan } else { bits })
            },
        });
        operators!([$float; 2], |a, b| {
            Product => [(a[0] * b[0] - a[1] * b[1]).canonical(), (a[0] * b[1] + a[1] * b[0]).canonical()],
        });
        impl Divide for $float {
            #[inline(always)]
            fn divide(self, ranks: u32) -> Self {
                (self / ranks as Self).canonical()
            }
        }
    )*};
}

floats! {
    f32, NaN is 0x7fc0_0000;
    f64, NaN is 0x7ff8_0000_0000_0000;
}

/// Chooses between two pairs, given whether each one's value beats the other's.
#[inline(always)]
fn winner<V: PartialOrd, I: Ord>(a: Located<V, I>, b: Located<V, I>, beats: [bool; 2]) -> Located<V, I> {
    let is_nan = |value: &V| value.partial_cmp(value).is_none();
    let (a_nan, b_nan) = (is_nan(&a.value), is_nan(&b.value));
    let a_wins = beats[0] | (a_nan & !b_nan);
    let b_wins = beats[1] | (b_nan & !a_nan);
    if b_wins | (!a_wins & (b.index < a.index)) { b } else { a }
}

impl<V: PartialOrd + Copy, I: Ord + Copy> Operator<Located<V, I>> for MinLoc {
    #[inline(always)]
    fn apply(a: Located<V, I>, b: Located<V, I>) -> Located<V, I> {
        winner(a, b, [a.value < b.value, b.value < a.value])
    }
}

impl<V: PartialOrd + Copy, I: Ord + Copy> Operator<Located<V, I>> for MaxLoc {
    #[inline(always)]
    fn apply(a: Located<V, I>, b: Located<V, I>) -> Located<V, I> {
        winner(a, b, [a.value > b.value, b.value > a.value])
    }
}
