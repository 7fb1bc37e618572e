//! An operation that owns its buffers.

use std::fmt;
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use allhands_core as core;

use super::pending::{Pending, Sealed};
use super::{Failed, Lent, POLLED_AGAIN};
use crate::{Operation, Result, Team};

/// A running operation that owns its buffers, from [`Team::start`].
///
/// Wait for it, or await it under any executor, to get them back. Dropping it never blocks: the operation runs
/// on, and its buffers are dropped when it has ended.
#[must_use = "the operation runs on, but its result and its buffers are lost"]
pub struct Request<O: Operation + Send + 'static>(
    /// Until its buffers are given back.
    Option<(core::Request, Lent<O>)>,
    /// Whether the application has yet to be given its result.
    bool,
);

impl<O: Operation + Send + 'static> Request<O> {
    #[inline]
    pub(crate) fn start(operation: O, team: &Team) -> Result<Self, Failed<O::Buffers>> {
        let mut operation = Lent::new(operation);
        // SAFETY: it borrows nothing, and is next used when the request has ended: by `finish`, or by the
        // engine after `drop`.
        match unsafe { operation.get().start(team) } {
            Ok(request) => Ok(Self(Some((request, operation)), true)),
            Err(error) => Err(Failed { error, buffers: operation.into_inner().into_buffers() }),
        }
    }

    /// Whether it has ended, well or not, so that [`wait`](Self::wait) returns at once.
    pub fn test(&mut self) -> bool {
        self.request().test().is_some()
    }

    /// Blocks until it has ended.
    pub fn wait(mut self) -> Result<O::Output, Failed<O::Buffers>> {
        let result = self.wait_end();
        self.finish(result)
    }

    fn request(&mut self) -> &mut core::Request {
        &mut self.0.as_mut().expect(POLLED_AGAIN).0
    }

    fn finish(&mut self, result: Result<()>) -> Result<O::Output, Failed<O::Buffers>> {
        let (request, operation) = self.0.take().expect(POLLED_AGAIN);
        let mut operation = operation.into_inner();
        match result.map(|()| operation.report(&request)) {
            Ok(report) => Ok(operation.into_output(report)),
            Err(error) => Err(Failed { error, buffers: operation.into_buffers() }),
        }
    }
}

impl<O: Operation + Send + 'static> Future for Request<O> {
    type Output = Result<O::Output, Failed<O::Buffers>>;

    fn poll(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Self::Output> {
        let result = ready!(self.poll_end(context));
        Poll::Ready(self.finish(result))
    }
}

impl<O: Operation + Send + 'static> Unpin for Request<O> {}

impl<O: Operation + Send + 'static> Pending for Request<O> {}

impl<O: Operation + Send + 'static> Sealed for Request<O> {
    fn poll_end(&mut self, context: &mut Context<'_>) -> Poll<Result<()>> {
        Pin::new(self.request()).poll(context)
    }

    fn wait_end(&mut self) -> Result<()> {
        self.request().wait()
    }

    fn is_active(&self) -> bool {
        self.1 && self.0.is_some()
    }

    fn deactivate(&mut self) {
        self.1 = false;
    }
}

impl<O: Operation + Send + 'static> Drop for Request<O> {
    fn drop(&mut self) {
        if let Some((request, operation)) = self.0.take() {
            request.detach(Box::new(operation));
        }
    }
}

impl<O: Operation + Send + 'static> fmt::Debug for Request<O> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Request").finish_non_exhaustive()
    }
}
