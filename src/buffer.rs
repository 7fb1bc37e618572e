//! The memory that operations read and write.

use std::sync::Arc;

use allhands_core::MemoryKind;

use crate::Element;

/// Memory that an operation can read: a slice, a `Vec`, a `Box<[T]>`, an `Arc<[T]>`, a [`Shared`](crate::Shared), or a reference to one of
/// them or to an array. Those that can be written too are [`BufferMut`].
///
/// A reference to a single number is a buffer of one element. For a struct, [`std::slice::from_mut`] makes one.
///
/// An array by value is no buffer, since its elements would move with the request that holds it:
///
/// ```compile_fail,E0277
/// # let world = allhands::Context::from_env().unwrap().world();
/// world.start(allhands::Bcast::new([0u8; 4], 0));
/// ```
///
/// # Safety
///
/// Implement it for a foreign tensor only if the slice stays valid, in place and unchanged, for any thread,
/// until the value is next used or dropped. That must hold if the value is moved or leaked meanwhile.
///
/// ```
/// use allhands::{Buffer, BufferMut};
///
/// struct Matrix(Vec<f32>);
///
/// // SAFETY: the elements are on the heap, and only this value reaches them.
/// unsafe impl Buffer for Matrix {
///     type Element = f32;
///     fn elements(&self) -> &[f32] {
///         &self.0
///     }
/// }
/// // SAFETY: as above.
/// unsafe impl BufferMut for Matrix {
///     fn elements_mut(&mut self) -> &mut [f32] {
///         &mut self.0
///     }
/// }
///
/// # let world = allhands::Context::from_env()?.world();
/// let matrix = world.start(allhands::Bcast::new(Matrix(vec![1.0; 9]), 0))?.wait()?;
/// # Ok::<(), allhands::Error>(())
/// ```
pub unsafe trait Buffer {
    /// What it holds.
    type Element: Element;

    /// Its contents.
    fn elements(&self) -> &[Self::Element];

    /// Where its contents are, which may be on a device.
    #[doc(hidden)]
    #[inline(always)]
    fn locate(&self) -> (*const [Self::Element], MemoryKind) {
        (self.elements(), MemoryKind::Host)
    }
}

/// A [`Buffer`] that an operation can write.
///
/// # Safety
///
/// As for [`Buffer`]; and until the value is next used or dropped, nothing else may read the slice.
pub unsafe trait BufferMut: Buffer {
    /// Its contents, the same as [`elements`](Buffer::elements).
    fn elements_mut(&mut self) -> &mut [Self::Element];

    /// The same as [`locate`](Buffer::locate).
    #[doc(hidden)]
    #[inline(always)]
    fn locate_mut(&mut self) -> (*mut [Self::Element], MemoryKind) {
        (self.elements_mut(), MemoryKind::Host)
    }
}

macro_rules! readable {
    ($([$($length:tt)*] $buffer:ty),*) => {$(
        // SAFETY: the elements lie behind a pointer, and are owned or borrowed, so nobody else can change them.
        unsafe impl<T: Element, $($length)*> Buffer for $buffer {
            type Element = T;

            #[inline]
            fn elements(&self) -> &[T] {
                &self[..]
            }
        }
    )*};
}

macro_rules! writable {
    ($([$($length:tt)*] $buffer:ty),*) => {$(
        readable!([$($length)*] $buffer);

        // SAFETY: the elements are owned or borrowed exclusively.
        unsafe impl<T: Element, $($length)*> BufferMut for $buffer {
            #[inline]
            fn elements_mut(&mut self) -> &mut [T] {
                &mut self[..]
            }
        }
    )*};
}

readable!([] &[T], [const N: usize] &[T; N], [] Arc<[T]>);
writable!([] &mut [T], [const N: usize] &mut [T; N], [] Vec<T>, [] Box<[T]>);

// SAFETY: the borrow keeps the buffer, which upholds the contract, from being changed or dropped.
unsafe impl<B: Buffer> Buffer for &B {
    type Element = B::Element;

    #[inline]
    fn elements(&self) -> &[B::Element] {
        B::elements(self)
    }

    #[inline(always)]
    fn locate(&self) -> (*const [B::Element], MemoryKind) {
        B::locate(self)
    }
}

// SAFETY: the borrow keeps the buffer, which upholds the contract, from being used or dropped.
unsafe impl<B: Buffer> Buffer for &mut B {
    type Element = B::Element;

    #[inline]
    fn elements(&self) -> &[B::Element] {
        B::elements(self)
    }

    #[inline(always)]
    fn locate(&self) -> (*const [B::Element], MemoryKind) {
        B::locate(self)
    }
}

// SAFETY: as above.
unsafe impl<B: BufferMut> BufferMut for &mut B {
    #[inline]
    fn elements_mut(&mut self) -> &mut [B::Element] {
        B::elements_mut(self)
    }

    #[inline(always)]
    fn locate_mut(&mut self) -> (*mut [B::Element], MemoryKind) {
        B::locate_mut(self)
    }
}

/// A collective's buffers: one [`BufferMut`] or a [`Fused`](crate::Fused) list to work in place, or a pair
/// `(input, output)`.
///
/// ```
/// # use allhands::{Allreduce, Sum};
/// # let world = allhands::Context::from_env()?.world();
/// let total = world.run(Allreduce::new(vec![1, 2], Sum))?;
/// let (mine, total) = world.run(Allreduce::new((vec![1, 2], total), Sum))?;
/// # Ok::<(), allhands::Error>(())
/// ```
///
/// Shared memory can only be an input:
///
/// ```compile_fail,E0277
/// # let world = allhands::Context::from_env().unwrap().world();
/// world.start(allhands::Allreduce::new(std::sync::Arc::<[f32]>::from([1.0]), allhands::Sum));
/// ```
#[diagnostic::on_unimplemented(
    message = "`{Self}` cannot be a collective's buffers",
    note = "pass one writable buffer, such as `&mut [T]` or `Vec<T>`, or a pair `(input, output)` of one element type"
)]
pub trait Buffers: sealed::Sealed {
    /// What they hold.
    type Element: Element;

    /// Comes before `sides` at each start. A fused list packs itself, and says where the result belongs.
    #[doc(hidden)]
    #[inline(always)]
    fn pack(&mut self) -> Result<Option<allhands_core::Pieces>, String> {
        Ok(None)
    }

    /// The input, unless in place, and the output.
    #[doc(hidden)]
    fn sides(&mut self) -> (Option<&[Self::Element]>, &mut [Self::Element]);

    /// The same for buffers that may be on a device.
    #[doc(hidden)]
    #[inline(always)]
    fn locate_sides(&mut self) -> Sides<Self::Element> {
        let (input, output) = self.sides();
        Sides { input: input.map(std::ptr::from_ref), output, memory: MemoryKind::Host }
    }
}

/// Where a collective's buffers are.
pub struct Sides<T> {
    pub(crate) input: Option<*const [T]>,
    pub(crate) output: *mut [T],
    pub(crate) memory: MemoryKind,
}

pub(crate) mod sealed {
    pub trait Sealed {}
    impl<B: super::BufferMut> Sealed for B {}
    impl<I, O> Sealed for (I, O) {}
}

impl<B: BufferMut> Buffers for B {
    type Element = B::Element;

    #[inline]
    fn sides(&mut self) -> (Option<&[B::Element]>, &mut [B::Element]) {
        (None, self.elements_mut())
    }

    #[inline(always)]
    fn locate_sides(&mut self) -> Sides<B::Element> {
        let (output, memory) = self.locate_mut();
        Sides { input: None, output, memory }
    }
}

impl<I: Buffer, O: BufferMut<Element = I::Element>> Buffers for (I, O) {
    type Element = I::Element;

    #[inline]
    fn sides(&mut self) -> (Option<&[I::Element]>, &mut [I::Element]) {
        (Some(self.0.elements()), self.1.elements_mut())
    }

    #[inline(always)]
    fn locate_sides(&mut self) -> Sides<I::Element> {
        let ((input, first), (output, second)) = (self.0.locate(), self.1.locate_mut());
        Sides { input: Some(input), output, memory: MemoryKind::of_pair(first, second) }
    }
}
