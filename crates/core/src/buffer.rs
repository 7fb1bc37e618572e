//! Memory that the engine uses while an operation runs, as pointers that know their length, and the caller's objects
//! that it calls meanwhile.
//!
//! Each type has one unsafe constructor, whose caller promises that the memory stays valid until the operation has
//! ended. Every sub-range is checked. The engine's part of that contract is to end an operation only when it no longer
//! uses any of these values.

use std::marker::PhantomData;
use std::{ptr, slice};

use allhands_transport::{copy, in_fast_parts};

use crate::foreign::{IN_REDUCTION, contain};

/// Bytes that the engine reads.
#[derive(Clone, Copy)]
pub(crate) struct RawBuf<'a> {
    start: *const u8,
    len: usize,
    lifetime: PhantomData<&'a [u8]>,
}

/// Bytes that the engine reads and writes.
#[derive(Clone, Copy)]
pub(crate) struct RawBufMut {
    start: *mut u8,
    len: usize,
}

impl<'a> RawBuf<'a> {
    pub const EMPTY: Self = Self { start: ptr::null(), len: 0, lifetime: PhantomData };

    /// # Safety
    /// Until the operation has ended, any thread may read the bytes that it names, and only it writes to them.
    #[inline(always)]
    pub unsafe fn new(bytes: *const [u8]) -> Self {
        Self { start: bytes.cast(), len: bytes.len(), lifetime: PhantomData }
    }

    #[inline(always)]
    pub fn len(self) -> usize {
        self.len
    }

    #[inline(always)]
    pub fn is_empty(self) -> bool {
        self.len == 0
    }

    /// # Panics
    /// If the range is not empty and does not lie within the buffer.
    #[inline(always)]
    pub fn slice(self, offset: usize, len: usize) -> Self {
        assert!(len <= self.len.saturating_sub(offset), "a range reaches past its buffer");
        Self { start: self.start.wrapping_add(offset), len, ..self }
    }

    /// What follows the first `count` bytes, which may be nothing.
    #[inline(always)]
    pub fn skip(self, count: usize) -> Self {
        self.slice(count, self.len.saturating_sub(count))
    }

    #[inline(always)]
    pub fn as_ptr(self) -> *const [u8] {
        ptr::slice_from_raw_parts(self.start, self.len)
    }

    #[inline(always)]
    pub fn as_slice(self) -> &'a [u8] {
        // SAFETY: the constructor's caller has promised that the bytes are readable, and there is at least one.
        if self.is_empty() { &[] } else { unsafe { slice::from_raw_parts(self.start, self.len) } }
    }
}

impl<'a> From<&'a [u8]> for RawBuf<'a> {
    #[inline(always)]
    fn from(bytes: &'a [u8]) -> Self {
        Self { start: bytes.as_ptr(), len: bytes.len(), lifetime: PhantomData }
    }
}

impl RawBufMut {
    pub const EMPTY: Self = Self { start: ptr::null_mut(), len: 0 };

    /// # Safety
    /// Until the operation has ended, any thread may read and write the bytes that it names, and nothing else
    /// accesses them.
    #[inline(always)]
    pub unsafe fn new(bytes: *mut [u8]) -> Self {
        Self { start: bytes.cast(), len: bytes.len() }
    }

    #[inline(always)]
    pub fn len(self) -> usize {
        self.len
    }

    #[inline(always)]
    pub fn as_const(self) -> RawBuf<'static> {
        RawBuf { start: self.start, len: self.len, lifetime: PhantomData }
    }

    /// As [`RawBuf::slice`].
    #[inline(always)]
    pub fn slice(self, offset: usize, len: usize) -> Self {
        Self { start: self.as_const().slice(offset, len).start.cast_mut(), len }
    }

    /// As [`RawBuf::skip`].
    #[inline(always)]
    pub fn skip(self, count: usize) -> Self {
        self.slice(count, self.len.saturating_sub(count))
    }

    #[inline(always)]
    pub fn as_ptr(self) -> *mut u8 {
        self.start
    }

    /// Copies a payload, which lies in a transport's or the engine's memory, to `offset`.
    #[inline(always)]
    pub fn write(self, offset: usize, payload: &[u8]) {
        let into = self.slice(offset, payload.len()).start;
        // SAFETY: `into` is writable for that many bytes, and so is not the target of the shared reference `payload`.
        unsafe { copy(payload.as_ptr(), into, payload.len()) };
    }

    /// Copies bytes to the start. They may overlap it, since C callers can pass one buffer as input and output.
    #[inline(always)]
    pub fn copy_from(self, from: RawBuf) {
        if !from.is_empty() {
            // SAFETY: `from` is readable, the checked range is writable, and each part lies within them.
            let copy = |from, into, len| unsafe { ptr::copy(from, into, len) };
            in_fast_parts(from.start, self.slice(0, from.len).start, from.len, copy);
        }
    }
}

/// Where an operation leaves a result other than bytes.
pub(crate) struct RawCell<T>(*mut T);

impl<T> Clone for RawCell<T> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<T> Copy for RawCell<T> {}

impl<T: Copy> RawCell<T> {
    /// # Safety
    /// The pointer is null, or else aligned and valid as for [`RawBufMut::new`].
    #[inline(always)]
    pub unsafe fn new(place: *mut T) -> Self {
        Self(place)
    }

    #[inline(always)]
    pub fn set(self, value: T) {
        if !self.0.is_null() {
            // SAFETY: the constructor's caller has promised that the place is aligned and writable.
            unsafe { self.0.write(value) };
        }
    }
}

/// Memory that is sized once a message's length is known.
pub trait Grow {
    /// Returns room for this many bytes of whole elements, if there is that much memory. It must not call the library.
    fn grow(&mut self, bytes: usize) -> Option<*mut u8>;
}

impl<T: bytemuck::Zeroable + Copy> Grow for Vec<T> {
    fn grow(&mut self, bytes: usize) -> Option<*mut u8> {
        match bytes.checked_div(size_of::<T>()) {
            None => return (bytes == 0).then(|| self.as_mut_ptr().cast()),
            // `resize` would run the application's `Clone` inside the engine.
            Some(len) if len <= self.capacity() => self.resize_with(len, T::zeroed),
            Some(len) => *self = bytemuck::allocation::try_zeroed_vec(len).ok()?,
        }
        Some(self.as_mut_ptr().cast())
    }
}

/// The caller's [`Grow`].
#[derive(Clone, Copy)]
pub(crate) struct RawGrow(*mut dyn Grow);

impl RawGrow {
    /// # Safety
    /// The value, and the room that it returns, are valid as for [`RawBufMut::new`].
    pub unsafe fn new(memory: *mut dyn Grow) -> Self {
        Self(memory)
    }

    pub fn grow(self, len: usize) -> Option<RawBufMut> {
        // SAFETY: the constructor's caller has promised that nothing else uses the value.
        unsafe { (*self.0).grow(len) }.map(|start| RawBufMut { start, len })
    }
}

/// A buffer, and the list of buffers that it was packed from.
#[derive(Clone, Copy)]
pub(crate) struct RawPieces(RawBuf<'static>, *const [*mut [u8]]);

impl RawPieces {
    /// # Safety
    /// `packed` and the list are valid as for [`RawBuf::new`], and each piece as for [`RawBufMut::new`].
    pub unsafe fn new(packed: *const [u8], pieces: *const [*mut [u8]]) -> Self {
        // SAFETY: the caller keeps `packed` readable, and others from writing to it, until the operation has ended.
        Self(unsafe { RawBuf::new(packed) }, pieces)
    }

    /// Copies the buffer back to the pieces.
    pub fn unpack(self) {
        let mut rest = self.0;
        // SAFETY: the constructor's caller has promised that the list is readable.
        for &piece in unsafe { &*self.1 } {
            RawBufMut { start: piece.cast(), len: piece.len() }.copy_from(rest.slice(0, piece.len()));
            rest = rest.skip(piece.len());
        }
    }
}

/// A user's reduction. It runs under the context's lock, on any thread, and must not call the library.
pub trait Combine: Sync {
    /// Bytes in an element.
    fn element(&self) -> usize;

    /// Whether the operands may be swapped.
    fn is_commutative(&self) -> bool;

    /// Sets `into[i] = left[i] op right[i]`. A panic fails the operation.
    ///
    /// # Safety
    /// All three hold `bytes` bytes of whole elements, at any alignment. `into` is equal to or apart from
    /// each of the others.
    unsafe fn combine(&self, into: *mut u8, left: *const u8, right: *const u8, bytes: usize);
}

/// A [`Combine`] that stays valid until its operation has ended.
#[derive(Clone, Copy)]
pub(crate) struct UserReduction(*const dyn Combine);

impl UserReduction {
    /// # Safety
    /// The value stays valid, for any thread, as long as the result or a copy of it is used.
    #[inline(always)]
    pub unsafe fn new(combine: *const dyn Combine) -> Self {
        Self(combine)
    }

    #[inline(always)]
    fn get(&self) -> &dyn Combine {
        // SAFETY: the constructor's caller keeps the value valid.
        unsafe { &*self.0 }
    }

    pub fn element(self) -> usize {
        self.get().element()
    }

    pub fn is_commutative(self) -> bool {
        self.get().is_commutative()
    }

    /// Returns false if the user's code has panicked. `into` is equal to or apart from each operand.
    #[inline(never)]
    pub fn combine(self, into: RawBufMut, left: RawBuf, right: RawBuf) -> bool {
        let (len, outer) = (into.len(), IN_REDUCTION.replace(true));
        let [left, right] = [left, right].map(|operand| operand.slice(0, len).as_ptr().cast());
        // SAFETY: all three hold `len` bytes. A checked schedule cuts only at whole elements, and keeps them apart.
        let returned = contain(|| unsafe { self.get().combine(into.as_ptr(), left, right, len) });
        IN_REDUCTION.set(outer);
        returned
    }
}

/// Memory of the engine's own that an operation uses as a buffer. Its owner neither resizes nor drops it while that
/// operation uses it.
#[derive(Default)]
pub(crate) struct Owned<T = u8>(Vec<T>);

/// Such memory, aligned for any kernel.
pub(crate) type Scratch = Owned<CacheLine>;

#[derive(Clone, Copy, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(C, align(64))]
pub(crate) struct CacheLine([u8; 64]);

impl Default for CacheLine {
    fn default() -> Self {
        Self([0; 64])
    }
}

impl<T: bytemuck::Pod> Owned<T> {
    pub fn new(elements: Vec<T>) -> Self {
        Self(elements)
    }

    #[inline(always)]
    pub fn len(&self) -> usize {
        size_of_val(&self.0[..])
    }

    #[inline(always)]
    pub fn raw(&mut self) -> RawBufMut {
        RawBufMut { start: self.0.as_mut_ptr().cast(), len: self.len() }
    }

    /// Makes it `len` bytes long, rounded up to whole elements. `None` if there is not that much memory.
    pub fn resize(&mut self, len: usize) -> Option<RawBufMut> {
        self.0.grow(len.checked_next_multiple_of(size_of::<T>())?)?;
        Some(self.raw().slice(0, len))
    }

    /// The same, unless it is long enough.
    #[inline(always)]
    pub fn reserve(&mut self, len: usize) -> Option<RawBufMut> {
        if self.len() < len { self.resize(len) } else { Some(self.raw()) }
    }

    pub fn as_mut_slice(&mut self) -> &mut [u8] {
        bytemuck::cast_slice_mut(&mut self.0)
    }

    pub fn into_vec(self) -> Vec<T> {
        self.0
    }
}

/// The parts one after another, or `None` if there is no memory for them.
pub(crate) fn try_concat(parts: &[&[u8]]) -> Option<Vec<u8>> {
    let mut all = Vec::new();
    all.try_reserve_exact(parts.iter().map(|part| part.len()).sum()).ok()?;
    parts.iter().for_each(|part| all.extend_from_slice(part));
    Some(all)
}
