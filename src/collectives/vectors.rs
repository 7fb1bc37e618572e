//! The collectives that move blocks of different lengths.

use super::{Layout, collective};
use crate::{Buffer, BufferMut, Buffers};

/// An [`Allgather`](crate::Allgather) whose blocks differ in length.
///
/// ```
/// # use allhands::Allgatherv;
/// # allhands::threads(3, |world| {
/// let rank = world.rank();
/// let (_, all) = world.run(Allgatherv::new((vec![rank; rank], vec![0; 3]), [0, 1, 2]))?;
/// assert_eq!(all, [1, 2, 2]);
/// # Ok(()) }).unwrap();
/// ```
#[derive(Debug)]
#[must_use = "an operation does nothing until a team runs it"]
pub struct Allgatherv<B, L> {
    buffers: B,
    layout: L,
}

impl<B: Buffers, L: Layout> Allgatherv<B, L> {
    /// The input is this rank's block. `layout` describes the output, with the same lengths on all ranks.
    ///
    /// In place, this rank's block is already where it belongs.
    pub fn new(buffers: B, layout: L) -> Self {
        Self { buffers, layout }
    }
}

collective!(Allgatherv<B: Buffers, L: Layout> holds B, |this, call| call.one_to_layout(&mut this.buffers, &this.layout));

/// A [`Gather`](crate::Gather) whose blocks differ in length.
#[derive(Debug)]
#[must_use = "an operation does nothing until a team runs it"]
pub struct Gatherv<B, L> {
    buffers: B,
    layout: L,
    root: usize,
}

impl<B: Buffers, L: Layout> Gatherv<B, L> {
    /// The input is this rank's block. `layout` describes the root's output; other ranks' layouts and outputs
    /// are ignored.
    ///
    /// In place, the root's block is already where it belongs, and another rank's buffer is its input.
    pub fn new(buffers: B, layout: L, root: usize) -> Self {
        Self { buffers, layout, root }
    }
}

collective!(Gatherv<B: Buffers, L: Layout> holds B, |this, call| match call.root(this.root)? {
    true => call.one_to_layout(&mut this.buffers, &this.layout),
    false => call.send_only(&mut this.buffers),
});

/// A [`Scatter`](crate::Scatter) whose blocks differ in length.
#[derive(Debug)]
#[must_use = "an operation does nothing until a team runs it"]
pub struct Scatterv<B, L> {
    buffers: B,
    layout: L,
    root: usize,
}

impl<B: Buffers, L: Layout> Scatterv<B, L> {
    /// The output is this rank's block. `layout` describes the root's input; other ranks' layouts and inputs
    /// are ignored.
    ///
    /// In place, the root's buffer is its input and stays as it is, and another rank's is its output.
    pub fn new(buffers: B, layout: L, root: usize) -> Self {
        Self { buffers, layout, root }
    }
}

collective!(Scatterv<B: Buffers, L: Layout> holds B, |this, call| match call.root(this.root)? {
    true => call.layout_to_one(&mut this.buffers, &this.layout),
    false => call.receive_only(&mut this.buffers),
});

/// An [`Alltoall`](crate::Alltoall) whose blocks differ in length. All ranks work in place, or none does.
///
/// ```
/// # use allhands::Alltoallv;
/// # allhands::threads(2, |world| {
/// // Each rank sends one element to rank 0, and two to rank 1.
/// let (rank, each) = (world.rank(), world.rank() + 1);
/// let buffers = (vec![rank; 3], vec![9; 2 * each]);
/// let (_, received) = world.run(Alltoallv::new(buffers, [1, 2], [each, each]))?;
/// assert_eq!(received, [&[0, 1][..], &[0, 0, 1, 1]][rank]);
/// # Ok(()) }).unwrap();
/// ```
#[derive(Debug)]
#[must_use = "an operation does nothing until a team runs it"]
pub struct Alltoallv<B, S, R = S> {
    buffers: B,
    sent: Option<S>,
    received: R,
}

impl<I: Buffer, O: BufferMut<Element = I::Element>, S: Layout, R: Layout> Alltoallv<(I, O), S, R> {
    /// `sent` describes the input and `received` the output. What a rank sends to another must be as long as
    /// what that rank expects from it.
    pub fn new(buffers: (I, O), sent: S, received: R) -> Self {
        Self { buffers, sent: Some(sent), received }
    }
}

impl<B: BufferMut, L: Layout> Alltoallv<B, L> {
    /// Swaps each block with the rank that it belongs to, whose block for this rank must be as long.
    pub fn in_place(buffer: B, layout: L) -> Self {
        Self { buffers: buffer, sent: None, received: layout }
    }
}

collective!(Alltoallv<B: Buffers, S: Layout, R: Layout> holds B, |this, call| {
    call.layout_to_layout(&mut this.buffers, this.sent.as_ref(), &this.received)
});
