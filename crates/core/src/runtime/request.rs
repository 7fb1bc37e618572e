//! The handle of a running operation.

use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::Instant;

use super::lock::{Locked, Shared};
use super::wait;
use crate::Result;
use crate::requests::RequestId;

/// A started operation. Dropping it never blocks: the operation runs on.
///
/// Its result is handed out once. As a future it works under any executor. To ask for it inside a
/// reduction's closure may panic.
pub struct Request(State);

enum State {
    Running(Arc<Shared>, RequestId),
    Ended(Result<()>),
}

impl Request {
    pub(crate) fn new(shared: &Arc<Shared>, id: Option<RequestId>) -> Self {
        Self(id.map_or(State::Ended(Ok(())), |id| State::Running(Arc::clone(shared), id)))
    }

    /// Advances the context, and returns the result if the operation has ended. It stays available.
    pub fn test(&mut self) -> Option<Result<()>> {
        self.check(None)
    }

    /// Blocks until the operation has ended.
    pub fn wait(&mut self) -> Result<()> {
        self.wait_after(Shared::enter_for_request)
    }

    /// As [`wait`](Self::wait), but it never unwinds. Only for the frame that started the operation.
    pub fn join(&mut self) -> Result<()> {
        self.wait_after(Shared::reenter)
    }

    /// As [`wait`](Self::wait), but gives `None` once the deadline has passed, and the operation runs on.
    ///
    /// `idle` runs on this thread, without the context's lock, whenever the wait finds nothing to do, and at
    /// least every millisecond. A front end uses it to keep its own library moving, or to look for signals.
    pub fn wait_until(&mut self, deadline: Option<Instant>, mut idle: impl FnMut()) -> Option<Result<()>> {
        if let State::Running(shared, id) = &self.0 {
            let result = match shared.enter_for_request() {
                Ok(engine) => shared
                    .guarded(engine, |engine| shared.wait_until(engine, *id, deadline, true, &mut idle))?,
                Err(error) => Err(error),
            };
            self.0 = State::Ended(result);
        }
        self.test()
    }

    /// Gives up the operation's receive, as a drop would: its message, if it has one, goes to the next receive.
    /// The buffer is in use until the request has ended, and the result then means nothing.
    pub fn cancel_receive(&mut self) {
        if let State::Running(shared, id) = &self.0
            && let Ok(mut engine) = shared.enter()
        {
            engine.withdraw_receive(*id);
        }
    }

    #[inline(always)]
    fn wait_after(&mut self, enter: impl FnOnce(&Shared) -> Result<Locked<'_>>) -> Result<()> {
        let result = match &self.0 {
            State::Running(shared, id) => {
                enter(shared).and_then(|engine| shared.guarded(engine, |engine| shared.wait(engine, *id)))
            }
            State::Ended(result) => return result.clone(),
        };
        self.0 = State::Ended(result.clone());
        result
    }

    /// Lets the operation run on, and drops `buffers` when it has ended, on whichever thread sees that.
    pub fn detach(mut self, buffers: Box<dyn Send>) {
        self.abandon(Some(buffers));
    }

    /// As [`detach`](Self::detach), for an owner that is being dropped. The request then counts as ended.
    pub fn abandon(&mut self, buffers: Option<Box<dyn Send>>) {
        if let State::Running(shared, id) = std::mem::replace(&mut self.0, State::Ended(Ok(()))) {
            match shared.enter() {
                Ok(mut engine) => engine.detach(id, buffers),
                Err(_) => std::mem::forget(buffers),
            }
        }
    }

    fn check(&mut self, waker: Option<&std::task::Waker>) -> Option<Result<()>> {
        if let State::Running(shared, id) = &self.0 {
            let Poll::Ready(result) = shared.poll(shared.enter_for_request(), *id, waker) else {
                return None;
            };
            self.0 = State::Ended(result);
        }
        let State::Ended(result) = &self.0 else { return None };
        Some(result.clone())
    }
}

impl Future for Request {
    type Output = Result<()>;

    fn poll(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Result<()>> {
        self.check(Some(context.waker()).filter(|_| !wait::is_polling())).map_or(Poll::Pending, Poll::Ready)
    }
}

impl Drop for Request {
    fn drop(&mut self) {
        self.abandon(None);
    }
}
