//! Waiting for several requests.

use std::future::poll_fn;
use std::task::{Context, Poll};

use allhands_core::wait::block_on;

use crate::Result;

/// A request of any kind: a [`Request`](crate::Request), a [`ScopedRequest`](crate::ScopedRequest) or a
/// [`Persistent`](crate::Persistent) operation. As `&mut dyn Pending`, different ones fit in one slice.
pub trait Pending: Sealed {}

pub trait Sealed {
    /// Looks for the end. The result stays available.
    fn poll_end(&mut self, context: &mut Context<'_>) -> Poll<Result<()>>;

    /// Blocks until the end. The result stays available.
    fn wait_end(&mut self) -> Result<()>;
}

impl<P: Pending + ?Sized> Pending for &mut P {}

impl<P: Pending + ?Sized> Sealed for &mut P {
    fn poll_end(&mut self, context: &mut Context<'_>) -> Poll<Result<()>> {
        P::poll_end(self, context)
    }

    fn wait_end(&mut self) -> Result<()> {
        P::wait_end(self)
    }
}

/// Blocks until one of the requests has ended, and returns its index; or `None`, if there are none.
///
/// That request's `wait` then returns at once. The requests may belong to different teams and contexts.
///
/// ```
/// use allhands::{Allreduce, Sum, wait_any};
///
/// # allhands::threads(2, |world| {
/// let start = |length| world.start(Allreduce::new(vec![1; length], Sum));
/// let mut requests = vec![start(100_000)?, start(1)?];
/// while let Some(index) = wait_any(&mut requests) {
///     assert_eq!(requests.swap_remove(index).wait()?[0], world.size());
/// }
/// # Ok(()) }).unwrap();
/// ```
pub fn wait_any<P: Pending>(requests: &mut [P]) -> Option<usize> {
    block_on(poll_fn(|context| match requests.iter_mut().position(|it| it.poll_end(context).is_ready()) {
        None if !requests.is_empty() => Poll::Pending,
        index => Poll::Ready(index),
    }))
}

/// Blocks until all the requests have ended, and returns the error of the first that failed.
///
/// Each request's `wait` then returns at once, with its buffers and its own result.
///
/// ```
/// use allhands::{Barrier, Bcast, Pending, wait_all};
///
/// # allhands::threads(2, |world| {
/// let mut bcast = world.start(Bcast::new(vec![world.rank()], 0))?;
/// let mut barrier = world.start(Barrier::new())?;
/// wait_all::<&mut dyn Pending>(&mut [&mut bcast, &mut barrier])?;
/// assert_eq!(bcast.wait()?, [0]);
/// # Ok(()) }).unwrap();
/// ```
pub fn wait_all<P: Pending>(requests: &mut [P]) -> Result<()> {
    let mut first = Ok(());
    for request in requests {
        first = first.and(request.wait_end());
    }
    first
}
