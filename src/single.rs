//! Single values, and everyday types that are not plain data.

use std::{fmt, slice};

use bytemuck::{Pod, Zeroable};

use crate::{Buffer, BufferMut, Complex, Element, Located, Operator, Result, Team, bf16, f16};

/// A truth value as an [`Element`], for the logical operators. Any byte other than zero is true.
///
/// A `bool` itself is no element, since a peer could send a byte that is neither 0 nor 1. The calls that take an
/// [`AsElement`] convert it by themselves.
///
/// ```
/// use allhands::{Allreduce, Bool, LogicalOr};
///
/// allhands::threads(2, |world| {
///     let visited = vec![Bool::from(world.rank() == 0), Bool::from(false)];
///     let visited = world.start(Allreduce::new(visited, LogicalOr))?.wait()?;
///     assert!(visited[0].get() && !visited[1].get());
///     Ok(())
/// })?;
/// # Ok::<(), allhands::Error>(())
/// ```
#[derive(Clone, Copy, Default, Pod, Zeroable)]
#[repr(transparent)]
pub struct Bool(u8);

impl Bool {
    /// Whether it is true.
    pub const fn get(self) -> bool {
        self.0 != 0
    }
}

impl From<bool> for Bool {
    fn from(value: bool) -> Self {
        Self(value.into())
    }
}

impl PartialEq for Bool {
    fn eq(&self, other: &Self) -> bool {
        self.get() == other.get()
    }
}

impl Eq for Bool {}

impl fmt::Debug for Bool {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.get().fmt(f)
    }
}

/// A value that travels as an element of type `E`.
///
/// | Value | Element |
/// |---|---|
/// | any [`Element`] | itself |
/// | `bool` | [`Bool`] |
/// | [`Located<V, usize>`](Located), for `V` of `f32`, `f64`, or an integer of 32 or 64 bits | a `Located` of 64-bit fields |
///
/// A program may implement it for types of its own, such as an enum.
#[diagnostic::on_unimplemented(
    message = "`{Self}` cannot be sent as a value",
    note = "use plain data, `bool` or a `Located` pair, or implement `allhands::AsElement`"
)]
pub trait AsElement<E: Element>: Copy {
    /// The element that stands for it.
    fn to_element(self) -> E;

    /// The value that an element stands for. The element comes from another rank, so it may hold any bits.
    fn from_element(element: E) -> Self;
}

impl<T: Element> AsElement<T> for T {
    fn to_element(self) -> T {
        self
    }

    fn from_element(element: T) -> Self {
        element
    }
}

impl AsElement<Bool> for bool {
    fn to_element(self) -> Bool {
        self.into()
    }

    fn from_element(element: Bool) -> Self {
        element.get()
    }
}

// These pairs must not be elements themselves. The narrow ones have padding, and a second index type for the wide
// ones would keep the compiler from inferring the first.
macro_rules! located_by_usize {
    ($($value:ty => $wide:ty),*) => {$(
        impl AsElement<Located<$wide, u64>> for Located<$value, usize> {
            fn to_element(self) -> Located<$wide, u64> {
                Located { value: self.value as $wide, index: self.index as u64 }
            }

            fn from_element(element: Located<$wide, u64>) -> Self {
                Self { value: element.value as $value, index: element.index as usize }
            }
        }
    )*};
}
located_by_usize!(f32 => f64, f64 => f64, i32 => i64, i64 => i64, isize => i64, u32 => u64, u64 => u64, usize => u64);

macro_rules! single_buffers {
    ($($element:ty),*) => {$(
        single_buffers!(@readable $element: &$element, &mut $element);

        // SAFETY: the value is borrowed exclusively.
        unsafe impl BufferMut for &mut $element {
            #[inline]
            fn elements_mut(&mut self) -> &mut [$element] {
                slice::from_mut(*self)
            }
        }
    )*};
    (@readable $element:ty: $($reference:ty),*) => {$(
        // SAFETY: the value lies behind the reference, and is borrowed, so nobody else can change it.
        unsafe impl Buffer for $reference {
            type Element = $element;

            #[inline]
            fn elements(&self) -> &[$element] {
                slice::from_ref(*self)
            }
        }
    )*};
}
single_buffers!(i8, i16, i32, i64, i128, isize, u8, u16, u32, u64, u128, usize, f16, bf16, f32, f64, Bool);
single_buffers!(Complex<f32>, Complex<f64>, Located<i32, u32>, Located<u32, u32>, Located<f32, u32>);
single_buffers!(Located<i64, u64>, Located<u64, u64>, Located<f64, u64>);

/// Blocking collectives on values.
impl Team {
    /// The combination of all ranks' values.
    ///
    /// ```
    /// use allhands::{Located, LogicalAnd, MinLoc, Sum};
    ///
    /// allhands::threads(3, |world| {
    ///     assert_eq!(world.allreduce_one(1.5, Sum)?, 4.5);
    ///     assert!(!world.allreduce_one(world.rank() > 0, LogicalAnd)?);
    ///     let loss = Located { value: [0.7f32, 0.2, 0.4][world.rank()], index: world.rank() };
    ///     assert_eq!(world.allreduce_one(loss, MinLoc)?.index, 1);
    ///     Ok(())
    /// })?;
    /// # Ok::<(), allhands::Error>(())
    /// ```
    #[inline]
    pub fn allreduce_one<T: AsElement<E>, E: Element>(
        &self,
        value: T,
        operator: impl Operator<E>,
    ) -> Result<T> {
        let mut element = [value.to_element()];
        self.allreduce(&mut element, operator).map(|()| T::from_element(element[0]))
    }

    /// As [`allreduce`](Self::allreduce), for values such as `bool` that it first copies to elements.
    pub fn allreduce_each<T: AsElement<E>, E: Element>(
        &self,
        values: &mut [T],
        operator: impl Operator<E>,
    ) -> Result<()> {
        let mut elements: Vec<E> = values.iter().map(|value| value.to_element()).collect();
        self.allreduce(&mut elements, operator)?;
        values.iter_mut().zip(elements).for_each(|(value, element)| *value = T::from_element(element));
        Ok(())
    }

    /// The root's value.
    #[inline]
    pub fn bcast_one<T: AsElement<E>, E: Element>(&self, value: T, root: usize) -> Result<T> {
        let mut element = [value.to_element()];
        self.bcast(&mut element, root).map(|()| T::from_element(element[0]))
    }

    /// All ranks' values, in rank order.
    pub fn allgather_one<T: AsElement<E>, E: Element>(&self, value: T) -> Result<Vec<T>> {
        let mut all = vec![E::zeroed(); self.size()];
        self.allgather(&[value.to_element()], &mut all)?;
        Ok(all.into_iter().map(T::from_element).collect())
    }
}
