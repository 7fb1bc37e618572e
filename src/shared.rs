//! Buffers that ranks of one host read in place.

use std::fmt;
use std::marker::PhantomData;
use std::ops::{Deref, DerefMut};

use crate::{Buffer, BufferMut, Element, Error, Result, Team};

/// A slice from [`Team::alloc`], which this host's other ranks reduce and copy from directly.
///
/// They only ever read it, and only during an operation. A forked child does not inherit it.
pub struct Shared<T> {
    memory: allhands_core::Memory,
    len: usize,
    element: PhantomData<T>,
}

impl Team {
    /// Allocates `len` zeroed elements that large operations within a host are faster on.
    ///
    /// This is a local call, which takes some microseconds: keep the buffer, and use it or any part of it
    /// on any team of this context. Where there is no shared memory it is ordinary memory.
    ///
    /// ```
    /// # let world = allhands::Context::from_env()?.world();
    /// let mut gradients = world.alloc::<f32>(1 << 20)?;
    /// gradients.fill(1.0);
    /// world.allreduce(&mut gradients, allhands::Sum)?;
    /// # Ok::<(), allhands::Error>(())
    /// ```
    pub fn alloc<T: Element>(&self, len: usize) -> Result<Shared<T>> {
        const { assert!(align_of::<T>() <= 4096, "shared memory is aligned to a page at most") };
        let too_many = || Error::invalid(format!("{len} elements do not fit in memory; ask for fewer"));
        let memory = self.inner.context().allocate(len.checked_mul(size_of::<T>()).ok_or_else(too_many)?)?;
        Ok(Shared { memory, len, element: PhantomData })
    }
}

impl<T: Element> Deref for Shared<T> {
    type Target = [T];

    #[inline]
    fn deref(&self) -> &[T] {
        // SAFETY: the memory is aligned and holds `len` elements, any bits of which are valid. No peer writes it.
        unsafe { std::slice::from_raw_parts(self.memory.base().as_ptr().cast(), self.len) }
    }
}

impl<T: Element> DerefMut for Shared<T> {
    #[inline]
    fn deref_mut(&mut self) -> &mut [T] {
        // SAFETY: as above, and only this value reaches the memory in this process.
        unsafe { std::slice::from_raw_parts_mut(self.memory.base().as_ptr().cast(), self.len) }
    }
}

impl<T: Element + fmt::Debug> fmt::Debug for Shared<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.deref().fmt(f)
    }
}

// SAFETY: the elements lie behind a pointer, and are owned.
unsafe impl<T: Element> Buffer for Shared<T> {
    type Element = T;

    #[inline]
    fn elements(&self) -> &[T] {
        self
    }
}

// SAFETY: as above.
unsafe impl<T: Element> BufferMut for Shared<T> {
    #[inline]
    fn elements_mut(&mut self) -> &mut [T] {
        self
    }
}
