//! The collectives that move blocks of one length.

use super::collective;
use crate::{BufferMut, Buffers, Fused};

/// Copies the root's buffer to all ranks.
///
/// ```
/// # use allhands::Bcast;
/// # allhands::threads(3, |world| {
/// let rank = world.rank();
/// assert_eq!(world.run(Bcast::new(vec![rank; 2], 1))?, [1, 1]);
/// # Ok(()) }).unwrap();
/// ```
#[derive(Debug)]
#[must_use = "an operation does nothing until a team runs it"]
pub struct Bcast<B> {
    buffers: B,
    root: usize,
}

impl<B: BufferMut> Bcast<B> {
    /// The buffer has the same length on all ranks.
    pub fn new(buffer: B, root: usize) -> Self {
        Self { buffers: buffer, root }
    }
}

collective!(Bcast<B: BufferMut> holds B, |this, call| call.root(this.root).and_then(|_| call.one_to_one(&mut this.buffers)));

/// A [`Bcast`] of a [`Fused`] list. The other collectives take such a list as their buffers.
#[derive(Debug)]
#[must_use = "an operation does nothing until a team runs it"]
pub struct BcastFused<B: BufferMut> {
    buffers: Fused<B>,
    root: usize,
}

impl<B: BufferMut> BcastFused<B> {
    /// The list has the same total length on all ranks.
    pub fn new(buffers: Fused<B>, root: usize) -> Self {
        Self { buffers, root }
    }
}

collective!(BcastFused<B: BufferMut> as Bcast holds Fused<B>, |this, call| {
    call.root(this.root).and_then(|_| call.one_to_one(&mut this.buffers))
});

/// Gives every rank each rank's block, in rank order.
///
/// ```
/// # use allhands::Allgather;
/// # allhands::threads(3, |world| {
/// let (_, all) = world.run(Allgather::new((vec![10 * world.rank()], vec![0; 3])))?;
/// assert_eq!(all, [0, 10, 20]);
/// # Ok(()) }).unwrap();
/// ```
#[derive(Debug)]
#[must_use = "an operation does nothing until a team runs it"]
pub struct Allgather<B> {
    buffers: B,
}

impl<B: Buffers> Allgather<B> {
    /// The input is one block, and the output has a block for each rank. In place, this rank's block is
    /// already where it belongs.
    pub fn new(buffers: B) -> Self {
        Self { buffers }
    }
}

collective!(Allgather<B: Buffers> holds B, |this, call| call.one_to_all(&mut this.buffers));

/// Sends block `j` of rank `i` to block `i` of rank `j`.
///
/// ```
/// # use allhands::Alltoall;
/// # allhands::threads(2, |world| {
/// let blocks = [vec![1, 2], vec![3, 4]][world.rank()].clone();
/// assert_eq!(world.run(Alltoall::new(blocks))?, [[1, 3], [2, 4]][world.rank()]);
/// # Ok(()) }).unwrap();
/// ```
#[derive(Debug)]
#[must_use = "an operation does nothing until a team runs it"]
pub struct Alltoall<B> {
    buffers: B,
}

impl<B: Buffers> Alltoall<B> {
    /// The input and the output each have a block for each rank. All ranks work in place, or none does.
    pub fn new(buffers: B) -> Self {
        Self { buffers }
    }
}

collective!(Alltoall<B: Buffers> holds B, |this, call| call.all_to_all(&mut this.buffers));

/// Gives the root each rank's block, in rank order.
#[derive(Debug)]
#[must_use = "an operation does nothing until a team runs it"]
pub struct Gather<B> {
    buffers: B,
    root: usize,
}

impl<B: Buffers> Gather<B> {
    /// The input is one block. The root's output has a block for each rank; other ranks' outputs are ignored.
    ///
    /// In place, the root's block is already where it belongs, and another rank's buffer is its input.
    pub fn new(buffers: B, root: usize) -> Self {
        Self { buffers, root }
    }
}

collective!(Gather<B: Buffers> holds B, |this, call| match call.root(this.root)? {
    true => call.one_to_all(&mut this.buffers),
    false => call.send_only(&mut this.buffers),
});

/// Gives each rank its block of the root's input.
#[derive(Debug)]
#[must_use = "an operation does nothing until a team runs it"]
pub struct Scatter<B> {
    buffers: B,
    root: usize,
}

impl<B: Buffers> Scatter<B> {
    /// The output is one block. The root's input has a block for each rank; other ranks' inputs are ignored.
    ///
    /// In place, the root's buffer is its input and stays as it is, and another rank's is its output.
    pub fn new(buffers: B, root: usize) -> Self {
        Self { buffers, root }
    }
}

collective!(Scatter<B: Buffers> holds B, |this, call| match call.root(this.root)? {
    true => call.all_to_one(&mut this.buffers),
    false => call.receive_only(&mut this.buffers),
});
