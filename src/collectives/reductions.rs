//! The collectives that combine values.

use super::{Layout, collective};
use crate::{Buffers, Operator};

/// Combines all ranks' vectors element by element, and gives every rank the result.
///
/// ```
/// # use allhands::{Allreduce, Sum};
/// # allhands::threads(3, |world| {
/// assert_eq!(world.run(Allreduce::new(vec![1, world.rank()], Sum))?, [3, 3]);
/// # Ok(()) }).unwrap();
/// ```
#[derive(Debug)]
#[must_use = "an operation does nothing until a team runs it"]
pub struct Allreduce<B, R> {
    buffers: B,
    operator: R,
}

impl<B: Buffers, R: Operator<B::Element>> Allreduce<B, R> {
    /// All buffers have the same length, on all ranks.
    pub fn new(buffers: B, operator: R) -> Self {
        Self { buffers, operator }
    }
}

collective!(Allreduce<B: Buffers, R: Operator<B::Element>> holds B, |this, call| call.reduce(&this.operator).one_to_one(&mut this.buffers));

/// Combines all ranks' vectors element by element, and gives the root the result.
#[derive(Debug)]
#[must_use = "an operation does nothing until a team runs it"]
pub struct Reduce<B, R> {
    buffers: B,
    operator: R,
    root: usize,
}

impl<B: Buffers, R: Operator<B::Element>> Reduce<B, R> {
    /// All inputs and the root's output have the same length; other ranks' outputs are ignored.
    ///
    /// In place, only the root's buffer changes.
    pub fn new(buffers: B, operator: R, root: usize) -> Self {
        Self { buffers, operator, root }
    }
}

collective!(Reduce<B: Buffers, R: Operator<B::Element>> holds B, |this, call| match call.reduce(&this.operator).root(this.root)? {
    true => call.one_to_one(&mut this.buffers),
    false => call.send_only(&mut this.buffers),
});

/// Combines all ranks' vectors element by element, and gives each rank its block of the result.
///
/// ```
/// # use allhands::{ReduceScatter, Sum};
/// # allhands::threads(2, |world| {
/// let mine = [vec![1, 2], vec![10, 20]][world.rank()].clone();
/// let blocks = world.run(ReduceScatter::new(mine, Sum))?;
/// assert_eq!(blocks[world.rank()], [11, 22][world.rank()]);
/// # Ok(()) }).unwrap();
/// ```
#[derive(Debug)]
#[must_use = "an operation does nothing until a team runs it"]
pub struct ReduceScatter<B, R> {
    buffers: B,
    operator: R,
}

impl<B: Buffers, R: Operator<B::Element>> ReduceScatter<B, R> {
    /// The input has a block for each rank, and the output is one block.
    ///
    /// In place, the result replaces this rank's own block, and the other blocks are left unspecified.
    pub fn new(buffers: B, operator: R) -> Self {
        Self { buffers, operator }
    }
}

collective!(ReduceScatter<B: Buffers, R: Operator<B::Element>> holds B, |this, call| call.reduce(&this.operator).all_to_one(&mut this.buffers));

/// A [`ReduceScatter`] whose blocks differ in length.
#[derive(Debug)]
#[must_use = "an operation does nothing until a team runs it"]
pub struct ReduceScatterv<B, L, R> {
    buffers: B,
    layout: L,
    operator: R,
}

impl<B: Buffers, L: Layout, R: Operator<B::Element>> ReduceScatterv<B, L, R> {
    /// `layout` describes the input, with the same lengths on all ranks. The output is this rank's block.
    ///
    /// In place, the result replaces this rank's own block, and the other blocks are left unspecified.
    pub fn new(buffers: B, layout: L, operator: R) -> Self {
        Self { buffers, layout, operator }
    }
}

collective!(ReduceScatterv<B: Buffers, L: Layout, R: Operator<B::Element>> holds B, |this, call| {
    call.reduce(&this.operator).layout_to_one(&mut this.buffers, &this.layout)
});

/// Gives each rank the combination of its own vector and those of all lower ranks.
///
/// ```
/// # use allhands::{Scan, Sum};
/// # allhands::threads(3, |world| {
/// assert_eq!(world.run(Scan::new(vec![10], Sum))?, [10 * (world.rank() + 1)]);
/// # Ok(()) }).unwrap();
/// ```
#[derive(Debug)]
#[must_use = "an operation does nothing until a team runs it"]
pub struct Scan<B, R> {
    buffers: B,
    operator: R,
}

impl<B: Buffers, R: Operator<B::Element>> Scan<B, R> {
    /// All buffers have the same length, on all ranks.
    pub fn new(buffers: B, operator: R) -> Self {
        Self { buffers, operator }
    }
}

collective!(Scan<B: Buffers, R: Operator<B::Element>> holds B, |this, call| call.reduce(&this.operator).one_to_one(&mut this.buffers));

/// Gives each rank the combination of all lower ranks' vectors. Rank 0's output stays as it is.
///
/// ```
/// # use allhands::{Exscan, Sum};
/// # allhands::threads(3, |world| {
/// let (_, offset) = world.run(Exscan::new((vec![10], vec![0]), Sum))?;
/// assert_eq!(offset, [10 * world.rank()]);
/// # Ok(()) }).unwrap();
/// ```
#[derive(Debug)]
#[must_use = "an operation does nothing until a team runs it"]
pub struct Exscan<B, R> {
    buffers: B,
    operator: R,
}

impl<B: Buffers, R: Operator<B::Element>> Exscan<B, R> {
    /// All buffers have the same length, on all ranks.
    pub fn new(buffers: B, operator: R) -> Self {
        Self { buffers, operator }
    }
}

collective!(Exscan<B: Buffers, R: Operator<B::Element>> holds B, |this, call| call.reduce(&this.operator).one_to_one(&mut this.buffers));
