//! `MPI_MINLOC` and `MPI_MAXLOC`.
//!
//! The kernels' own pairs have an unsigned index as wide as the value. MPI's index may be negative, or a real
//! number. Pairs are reduced as `MPI_Pack` lays them out, so the padding in a program's buffer is not touched.

use std::cmp::Ordering;
use std::marker::PhantomData;

use allhands_core::{Combine, Op};

#[derive(Clone, Copy)]
#[repr(C, packed)]
struct Pair<V, I> {
    value: V,
    index: I,
}

/// Keeps the pair whose value lies in this direction from the other's.
struct Extreme<V, I>(Ordering, PhantomData<fn(V, I)>);

/// The reduction for `MinLoc` or `MaxLoc` on pairs of these types.
pub fn of<V: Copy + PartialOrd + 'static, I: Copy + PartialOrd + 'static>(op: Op) -> &'static dyn Combine {
    match op {
        Op::MinLoc => const { &Extreme::<V, I>(Ordering::Less, PhantomData) },
        _ => const { &Extreme::<V, I>(Ordering::Greater, PhantomData) },
    }
}

impl<V: Copy + PartialOrd, I: Copy + PartialOrd> Extreme<V, I> {
    /// The lower index wins a tie. A NaN wins, as in the kernels, which keeps the operation commutative.
    fn prefers(&self, Pair { value, index }: Pair<V, I>, other: Pair<V, I>) -> bool {
        let is_nan = |value: V| value.partial_cmp(&value).is_none();
        match value.partial_cmp(&{ other.value }) {
            None if is_nan(value) != is_nan(other.value) => is_nan(value),
            None | Some(Ordering::Equal) => index < { other.index },
            Some(order) => order == self.0,
        }
    }
}

impl<V: Copy + PartialOrd, I: Copy + PartialOrd> Combine for Extreme<V, I> {
    fn element(&self) -> usize {
        size_of::<Pair<V, I>>()
    }

    fn is_commutative(&self) -> bool {
        true
    }

    unsafe fn combine(&self, into: *mut u8, left: *const u8, right: *const u8, bytes: usize) {
        for at in (0..bytes).step_by(self.element()) {
            // SAFETY: all three hold whole pairs, which need no alignment, and any bits are valid numbers.
            unsafe {
                let [left, right] = [left, right].map(|side| side.add(at).cast::<Pair<V, I>>().read());
                into.add(at).cast::<Pair<V, I>>().write(if self.prefers(right, left) { right } else { left });
            }
        }
    }
}

/// C's `long double`, for comparison only: x87's 80 bits on x86-64, and binary128 on AArch64.
#[derive(Clone, Copy)]
#[repr(transparent)]
pub struct LongDouble(u128);

impl LongDouble {
    /// An integer with the same order, or `None` for a NaN.
    fn key(self) -> Option<i128> {
        let (sign, infinity) = match cfg!(target_arch = "x86_64") {
            true => (1 << 79, 0xffff << 63),
            false => (1 << 127, 0x7fff << 112),
        };
        let magnitude = (self.0 & (sign - 1)) as i128;
        (magnitude <= infinity).then_some(if self.0 & sign == 0 { magnitude } else { -magnitude })
    }
}

impl PartialEq for LongDouble {
    fn eq(&self, other: &Self) -> bool {
        self.partial_cmp(other) == Some(Ordering::Equal)
    }
}

impl PartialOrd for LongDouble {
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        Some(self.key()?.cmp(&other.key()?))
    }
}
