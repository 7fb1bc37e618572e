//! The common collectives as blocking calls on slices.

use crate::{
    Allgather, Allgatherv, Allreduce, Alltoall, Alltoallv, Barrier, Bcast, Element, Gather, Layout, Operator,
    Reduce, ReduceScatter, Result, Scatter, Team,
};

/// Blocking shorthands. [`run`](Self::run) takes every other collective and form.
impl Team {
    /// Returns once all ranks have called it.
    #[inline]
    pub fn barrier(&self) -> Result<()> {
        self.run(Barrier::new())
    }

    /// Copies the root's buffer to all ranks. See [`Bcast`].
    #[inline]
    pub fn bcast<T: Element>(&self, buffer: &mut [T], root: usize) -> Result<()> {
        self.run(Bcast::new(buffer, root)).map(drop)
    }

    /// Replaces each element by the combination of that element on all ranks. See [`Allreduce`].
    #[inline]
    pub fn allreduce<T: Element>(&self, buffer: &mut [T], operator: impl Operator<T>) -> Result<()> {
        self.run(Allreduce::new(buffer, operator)).map(drop)
    }

    /// As [`allreduce`](Self::allreduce), but only the root's buffer changes. See [`Reduce`].
    #[inline]
    pub fn reduce<T: Element>(
        &self,
        buffer: &mut [T],
        operator: impl Operator<T>,
        root: usize,
    ) -> Result<()> {
        self.run(Reduce::new(buffer, operator, root)).map(drop)
    }

    /// Combines all ranks' inputs, and gives each rank its block of the result. See [`ReduceScatter`].
    #[inline]
    pub fn reduce_scatter<T: Element>(
        &self,
        input: &[T],
        output: &mut [T],
        operator: impl Operator<T>,
    ) -> Result<()> {
        self.run(ReduceScatter::new((input, output), operator)).map(drop)
    }

    /// Fills each rank's output with all ranks' inputs, in rank order. See [`Allgather`].
    #[inline]
    pub fn allgather<T: Element>(&self, input: &[T], output: &mut [T]) -> Result<()> {
        self.run(Allgather::new((input, output))).map(drop)
    }

    /// As [`allgather`](Self::allgather), for inputs that differ in length. See [`Allgatherv`].
    pub fn allgatherv<T: Element>(&self, input: &[T], output: &mut [T], layout: impl Layout) -> Result<()> {
        self.run(Allgatherv::new((input, output), layout)).map(drop)
    }

    /// Fills the root's output with all ranks' inputs. Other ranks' outputs may be empty. See [`Gather`].
    #[inline]
    pub fn gather<T: Element>(&self, input: &[T], output: &mut [T], root: usize) -> Result<()> {
        self.run(Gather::new((input, output), root)).map(drop)
    }

    /// Gives each rank its block of the root's input. Other ranks' inputs may be empty. See [`Scatter`].
    #[inline]
    pub fn scatter<T: Element>(&self, input: &[T], output: &mut [T], root: usize) -> Result<()> {
        self.run(Scatter::new((input, output), root)).map(drop)
    }

    /// Sends block `j` of rank `i`'s input to block `i` of rank `j`'s output. See [`Alltoall`].
    #[inline]
    pub fn alltoall<T: Element>(&self, input: &[T], output: &mut [T]) -> Result<()> {
        self.run(Alltoall::new((input, output))).map(drop)
    }

    /// As [`alltoall`](Self::alltoall), for blocks that differ in length. See [`Alltoallv`].
    pub fn alltoallv<T: Element>(
        &self,
        input: &[T],
        sent: impl Layout,
        output: &mut [T],
        received: impl Layout,
    ) -> Result<()> {
        self.run(Alltoallv::new((input, output), sent, received)).map(drop)
    }
}
