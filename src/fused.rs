//! A list of buffers that a collective treats as one.

use std::ops::{Deref, DerefMut};
use std::{fmt, ptr};

use allhands_core::Pieces;

use crate::buffer::sealed::Sealed;
use crate::cuda::require_host;
use crate::transfer::bytes_mut;
use crate::{BufferMut, Buffers};

/// A list of buffers that a collective works on in place, as if they were one after another in one buffer.
///
/// Many small buffers then take one call's messages. They are packed at the start and unpacked before the end, in
/// memory that this value keeps for its next call. Only the total length must be as on the other ranks. A bcast
/// of a list is a [`BcastFused`](crate::BcastFused).
///
/// ```
/// use allhands::{Allreduce, Fused, Sum};
///
/// # allhands::threads(2, |world| {
/// let mut gradients = vec![vec![1.0f32; 3], vec![2.0; 500], vec![]];
/// world.run(Allreduce::new(Fused::new(&mut gradients), Sum))?;
/// assert_eq!((gradients[0][2], gradients[1][499]), (2.0, 4.0));
/// # Ok(()) }).unwrap();
/// ```
pub struct Fused<B: BufferMut> {
    buffers: Vec<B>,
    packed: Vec<B::Element>,
    pieces: Addresses,
}

/// Where the buffers' bytes were at the latest start.
struct Addresses(Vec<*mut [u8]>);

// SAFETY: only the engine follows the pointers, while the operation that holds the buffers runs.
unsafe impl Send for Addresses {}
// SAFETY: as above.
unsafe impl Sync for Addresses {}

impl<B: BufferMut> Fused<B> {
    /// The buffers may be owned or borrowed.
    pub fn new(buffers: impl IntoIterator<Item = B>) -> Self {
        Self { buffers: buffers.into_iter().collect(), packed: Vec::new(), pieces: Addresses(Vec::new()) }
    }

    /// Gives the buffers back.
    pub fn into_inner(self) -> Vec<B> {
        self.buffers
    }
}

impl<B: BufferMut> Deref for Fused<B> {
    type Target = [B];

    fn deref(&self) -> &[B] {
        &self.buffers
    }
}

impl<B: BufferMut> DerefMut for Fused<B> {
    fn deref_mut(&mut self) -> &mut [B] {
        &mut self.buffers
    }
}

impl<B: BufferMut + fmt::Debug> fmt::Debug for Fused<B> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Fused").field(&self.buffers).finish()
    }
}

impl<B: BufferMut> Sealed for Fused<B> {}

impl<B: BufferMut> Buffers for Fused<B> {
    type Element = B::Element;

    fn pack(&mut self) -> Result<Option<Pieces>, String> {
        let Self { buffers, packed, pieces: Addresses(pieces) } = self;
        buffers.iter().try_for_each(|buffer| require_host(buffer.locate().1, "a fused list's buffers"))?;
        let total = buffers.iter().map(|buffer| buffer.elements().len()).sum();
        packed.clear();
        packed
            .try_reserve_exact(total)
            .map_err(|_| format!("there is no memory to pack {total} elements"))?;
        pieces.clear();
        pieces.extend(buffers.iter_mut().map(|buffer| {
            let mut elements = buffer.elements_mut();
            packed.extend_from_slice(elements);
            bytes_mut(&mut elements)
        }));
        let bytes = size_of_val(&packed[..]);
        Ok(Some(Pieces {
            packed: ptr::slice_from_raw_parts(packed.as_ptr().cast(), bytes),
            buffers: &pieces[..],
        }))
    }

    fn sides(&mut self) -> (Option<&[B::Element]>, &mut [B::Element]) {
        (None, &mut self.packed)
    }
}

impl<B: BufferMut> Sealed for &mut Fused<B> {}

impl<B: BufferMut> Buffers for &mut Fused<B> {
    type Element = B::Element;

    fn pack(&mut self) -> Result<Option<Pieces>, String> {
        Fused::pack(self)
    }

    fn sides(&mut self) -> (Option<&[B::Element]>, &mut [B::Element]) {
        Fused::sides(self)
    }
}
