//! How reductions combine values.

use std::marker::PhantomData;
use std::{fmt, ptr};

use allhands_core::{Combine, Datatype, Op, Reduction};

use crate::{Bool, Complex, Element, Located, bf16, f16};

/// A way to combine two elements of type `T`.
///
/// | Elements | Operators |
/// |---|---|
/// | integers | [`Sum`], [`Product`], [`Avg`], [`Min`], [`Max`], the logical and the bitwise ones |
/// | `f32`, `f64`, [`struct@f16`], [`bf16`] | [`Sum`], [`Product`], [`Avg`], [`Min`], [`Max`] |
/// | [`Complex`] | [`Sum`], [`Product`], [`Avg`] |
/// | [`Bool`] | [`LogicalAnd`], [`LogicalOr`], [`LogicalXor`] |
/// | [`Located`] | [`MinLoc`], [`MaxLoc`] |
/// | arrays of any of these, such as `[f64; 3]` | the same, place by place |
/// | any | [`Custom`] |
///
/// Integers wrap. 16-bit floats accumulate in `f32` and are rounded once. All ranks get the same bits, in
/// every run; a [reproducible](crate::Team::reproducible) team promises more.
///
/// ```
/// allhands::threads(2, |world| {
///     let mut forces = vec![[1.0, 2.0, world.rank() as f64]; 100];
///     world.allreduce(&mut forces, allhands::Sum)?;
///     assert_eq!(forces, [[2.0, 4.0, 1.0]; 100]);
///     Ok(())
/// })?;
/// # Ok::<(), allhands::Error>(())
/// ```
///
/// Any other pair does not compile:
///
/// ```compile_fail,E0277
/// # let world = allhands::Context::from_env().unwrap().world();
/// world.allreduce(&mut [1.0f32], allhands::BitAnd);
/// ```
#[diagnostic::on_unimplemented(
    message = "`{Self}` cannot combine elements of type `{T}`",
    note = "`allhands::Operator` lists what can; `allhands::Custom` makes an operator from a closure"
)]
pub trait Operator<T>: sealed::Sealed {
    /// What it points to stays in place when the operator moves.
    #[doc(hidden)]
    fn reduction(&self) -> Reduction;
}

mod sealed {
    pub trait Sealed {}
}

macro_rules! operators {
    ($($(#[$about:meta])* $name:ident,)*) => {$(
        $(#[$about])*
        #[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
        pub struct $name;

        impl sealed::Sealed for $name {}
    )*};
}

operators! {
    /// The sum.
    Sum,
    /// The product.
    Product,
    /// The sum divided by the team's size. Integers round toward zero. Scans have no average.
    Avg,
    /// The least. Among floats a NaN wins, and -0 is below +0.
    Min,
    /// The greatest. Among floats a NaN wins, and +0 is above -0.
    Max,
    /// 1 if neither is zero, else 0.
    LogicalAnd,
    /// 1 if either is not zero, else 0.
    LogicalOr,
    /// 1 if exactly one of the two is zero, else 0.
    LogicalXor,
    /// Bitwise and.
    BitAnd,
    /// Bitwise or.
    BitOr,
    /// Bitwise exclusive or.
    BitXor,
    /// The [`Located`] pair with the least value.
    MinLoc,
    /// The [`Located`] pair with the greatest value.
    MaxLoc,
}

macro_rules! kernels {
    ($operators:tt for $($element:ty => $datatype:ident),*) => {$(
        kernels!(@each $operators $element => $datatype);
    )*};
    (@each [$($operator:ident),*] $element:ty => $datatype:ident) => {
        const _: () = assert!(size_of::<$element>() == Datatype::$datatype.size());
        $(impl Operator<$element> for $operator {
            #[inline]
            fn reduction(&self) -> Reduction {
                Reduction::Builtin(Datatype::$datatype, Op::$operator)
            }
        }

        #[doc(hidden)]
        impl<const N: usize> Operator<[$element; N]> for $operator {
            #[inline]
            fn reduction(&self) -> Reduction {
                Reduction::Builtin(Datatype::$datatype, Op::$operator)
            }
        })*
    };
}

kernels!(
    [Sum, Product, Avg, Min, Max, LogicalAnd, LogicalOr, LogicalXor, BitAnd, BitOr, BitXor] for
    i8 => I8, i16 => I16, i32 => I32, i64 => I64, i128 => I128, isize => I64,
    u8 => U8, u16 => U16, u32 => U32, u64 => U64, u128 => U128, usize => U64
);
kernels!([Sum, Product, Avg, Min, Max] for f16 => F16, bf16 => Bf16, f32 => F32, f64 => F64);
kernels!([LogicalAnd, LogicalOr, LogicalXor] for Bool => U8);
kernels!([Sum, Product, Avg] for Complex<f32> => ComplexF32, Complex<f64> => ComplexF64);
kernels!(
    [MinLoc, MaxLoc] for
    Located<i32, u32> => LocatedI32, Located<u32, u32> => LocatedU32, Located<f32, u32> => LocatedF32,
    Located<i64, u64> => LocatedI64, Located<u64, u64> => LocatedU64, Located<f64, u64> => LocatedF64
);

/// An operator made from a closure, which must be associative and do the same on all ranks.
///
/// The closure may run on any thread, and must not call this library. If it panics, the operation fails and
/// the team is revoked. Elements may have up to 4 KiB. A closure that captures anything is boxed once, when
/// the operator is made; a reference to the operator is an operator too.
///
/// ```
/// use allhands::Custom;
///
/// allhands::threads(3, |world| {
///     // Pairs of a number and the power of ten above it, to be written one after the other.
///     let append = Custom::ordered(|a: [u32; 2], b: [u32; 2]| [a[0] * b[1] + b[0], a[1] * b[1]]);
///     let mut digits = [[world.rank() as u32 + 1, 10]];
///     world.allreduce(&mut digits, append)?;
///     assert_eq!(digits, [[123, 1000]]);
///     Ok(())
/// })?;
/// # Ok::<(), allhands::Error>(())
/// ```
///
/// What it captures must be safe to share between threads:
///
/// ```compile_fail,E0277
/// let calls = std::cell::Cell::new(0);
/// allhands::Custom::commutative(|a: u32, b| a + b + calls.replace(1));
/// ```
pub struct Custom<F> {
    closure: Box<F>,
    commutative: bool,
}

impl<F> Custom<F> {
    /// An operator whose operands may be swapped.
    pub fn commutative<T: Element>(closure: F) -> Self
    where
        F: Fn(T, T) -> T + Sync,
    {
        Self { closure: Box::new(closure), commutative: true }
    }

    /// An operator whose left operand always comes from lower ranks than its right. Fewer algorithms can
    /// serve it, and a tuning rule that forces another makes the call [`Unsupported`](crate::Error::Unsupported).
    pub fn ordered<T: Element>(closure: F) -> Self
    where
        F: Fn(T, T) -> T + Sync,
    {
        Self { closure: Box::new(closure), commutative: false }
    }
}

impl<F> fmt::Debug for Custom<F> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Custom").field("commutative", &self.commutative).finish_non_exhaustive()
    }
}

impl<F> sealed::Sealed for Custom<F> {}
impl<F> sealed::Sealed for &Custom<F> {}

impl<T: Element, F: Fn(T, T) -> T + Sync> Operator<T> for Custom<F> {
    #[inline]
    fn reduction(&self) -> Reduction {
        let closure = ptr::from_ref::<F>(&self.closure);
        let combine: *const (dyn Combine + '_) = match self.commutative {
            true => closure.cast::<Elementwise<T, F, true>>(),
            false => closure.cast::<Elementwise<T, F, false>>(),
        };
        // SAFETY: this only erases the pointer's lifetime. Whoever starts an operation keeps its operator.
        Reduction::User(unsafe {
            std::mem::transmute::<*const (dyn Combine + '_), *const dyn Combine>(combine)
        })
    }
}

impl<T: Element, F: Fn(T, T) -> T + Sync> Operator<T> for &Custom<F> {
    #[inline]
    fn reduction(&self) -> Reduction {
        Custom::reduction(self)
    }
}

/// A closure as the engine sees it. All else is in the type, so a pointer to the closure is one to this.
#[repr(transparent)]
struct Elementwise<T, F, const COMMUTATIVE: bool>(F, PhantomData<fn(T)>);

impl<T: Element, F: Fn(T, T) -> T + Sync, const COMMUTATIVE: bool> Combine
    for Elementwise<T, F, COMMUTATIVE>
{
    fn element(&self) -> usize {
        size_of::<T>()
    }

    fn is_commutative(&self) -> bool {
        COMMUTATIVE
    }

    unsafe fn combine(&self, into: *mut u8, left: *const u8, right: *const u8, bytes: usize) {
        let (into, left, right) = (into.cast::<T>(), left.cast::<T>(), right.cast::<T>());
        for i in 0..bytes / size_of::<T>() {
            // SAFETY: all three hold `bytes` bytes, and any bytes are a `T`. Elements are copied in and
            // out, so they need no alignment, and `into` may be one of the inputs.
            unsafe {
                into.add(i)
                    .write_unaligned((self.0)(left.add(i).read_unaligned(), right.add(i).read_unaligned()));
            }
        }
    }
}
