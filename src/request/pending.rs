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

    /// Whether it has been started, and its result has not been given to the application yet.
    fn is_active(&self) -> bool;

    /// Notes that the application has been given its result.
    fn deactivate(&mut self);
}

impl<P: Pending + ?Sized> Pending for &mut P {}

impl<P: Pending + ?Sized> Sealed for &mut P {
    fn poll_end(&mut self, context: &mut Context<'_>) -> Poll<Result<()>> {
        P::poll_end(self, context)
    }

    fn wait_end(&mut self) -> Result<()> {
        P::wait_end(self)
    }

    fn is_active(&self) -> bool {
        P::is_active(self)
    }

    fn deactivate(&mut self) {
        P::deactivate(self);
    }
}

/// Blocks until one of the requests has ended, and returns its index; or `None`, if there are none.
///
/// That request's `wait` then returns at once. The requests may belong to different teams and contexts.
///
/// A request that stays in the slice is found again, and so is a persistent operation that does not run.
/// [`wait_next`] skips those.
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

/// Blocks until an active request has ended, and returns its index and result; or `None`, if none is active.
///
/// A request is active from its start until this function, [`wait_all`] or its own `wait` has returned its
/// result. So each run is found once, as with `MPI_Waitany`. Its `wait` still gives its buffers or its status.
///
/// ```
/// use allhands::{RecvFrom, wait_next};
///
/// # allhands::threads(1, |world| {
/// let prepare = |tag: u64| world.prepare(RecvFrom::new(vec![0usize], 0, tag));
/// let mut receives = [prepare(0)?, prepare(1)?, prepare(2)?];
/// for tag in [1, 2] {
///     receives[tag].start()?;
///     world.send(&[tag], 0, tag as u64)?;
/// }
/// let mut total = 0;
/// while let Some((index, result)) = wait_next(&mut receives) {
///     result?;
///     total += receives[index].try_buffers()?[0];
/// }
/// assert_eq!(total, 3);
/// # Ok(()) }).unwrap();
/// ```
pub fn wait_next<P: Pending>(requests: &mut [P]) -> Option<(usize, Result<()>)> {
    block_on(poll_fn(|context| {
        let mut outcome = Poll::Ready(None);
        for (index, request) in requests.iter_mut().enumerate().filter(|(_, it)| it.is_active()) {
            if let Poll::Ready(result) = request.poll_end(context) {
                request.deactivate();
                return Poll::Ready(Some((index, result)));
            }
            outcome = Poll::Pending;
        }
        outcome
    }))
}

/// Blocks until all the requests have ended, and returns the error of the first that failed.
///
/// Each request's `wait` then returns at once, with its buffers and its own result. Others that have failed stay
/// active, so [`wait_next`] and a persistent operation's next `start` report them.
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
        let result = request.wait_end();
        if first.is_ok() || result.is_ok() {
            request.deactivate();
        }
        first = first.and(result);
    }
    first
}
