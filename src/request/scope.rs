//! Operations on borrowed buffers.

use std::cell::{Cell, RefCell, RefMut};
use std::marker::PhantomData;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::pin::Pin;
use std::task::{Context, Poll, ready};
use std::time::{Duration, Instant};
use std::{fmt, mem, thread};

use allhands_core as core;
use slab::Slab;

use super::pending::{Pending, Sealed};
use super::{Lent, POLLED_AGAIN};
use crate::{Error, Operation, Result, Team};

/// How long a scope whose body has returned an error waits for operations, before it revokes the team.
const GRACE: Duration = Duration::from_millis(500);

/// The operations whose result nobody has taken. The scope has them, so that a leaked request loses none.
type Started = Slab<(core::Request, Option<Box<dyn Send>>)>;

thread_local! {
    /// The memory of the latest scopes' tables, for the next ones.
    static SPARE: Cell<Vec<Started>> = const { Cell::new(Vec::new()) };
}

fn with_spare<T>(action: impl FnOnce(&mut Vec<Started>) -> T) -> T {
    let mut tables = SPARE.try_with(Cell::take).unwrap_or_default();
    let outcome = action(&mut tables);
    // While the thread ends, there is no next scope.
    let _ = SPARE.try_with(|spare| spare.set(tables));
    outcome
}

/// Starts operations on borrowed buffers. See [`Team::scope`].
///
/// As in [`std::thread::Scope`], `'scope` is the time in which operations may run, and `'env` that of what
/// they borrow.
pub struct Scope<'scope, 'env: 'scope> {
    team: &'env Team,
    started: RefCell<Started>,
    invariant: PhantomData<(&'scope mut &'scope (), &'env mut &'env ())>,
}

impl<'scope, 'env> Scope<'scope, 'env> {
    pub(crate) fn run<T, E: From<Error> + fmt::Display>(
        team: &'env Team,
        body: impl for<'s> FnOnce(&'s Scope<'s, 'env>) -> Result<T, E>,
    ) -> Result<T, E> {
        let started = RefCell::new(with_spare(Vec::pop).unwrap_or_default());
        let scope = Scope { team, started, invariant: PhantomData };
        let outcome = catch_unwind(AssertUnwindSafe(|| body(&scope)));
        let unclaimed = scope.end(&outcome);
        let value = outcome.unwrap_or_else(|panic| resume_unwind(panic))?;
        unclaimed.map(|()| value).map_err(E::from)
    }

    /// Waits for the operations whose result nobody has taken, and returns the first failure among them.
    fn end<T, E: fmt::Display>(&self, outcome: &thread::Result<Result<T, E>>) -> Result<()> {
        let mut started = self.started.take();
        let finish = || {
            match outcome {
                Ok(Ok(_)) => {}
                Ok(Err(error)) => self.cancel_all(&mut started, error),
                Err(_) => self.team.inner.revoke_for_panic(),
            }
            let mut first = Ok(());
            for (_, (request, _)) in &mut started {
                first = first.and(request.join());
            }
            first
        };
        // To unwind from here would end the borrows of operations that still run.
        let unclaimed = catch_unwind(AssertUnwindSafe(finish)).unwrap_or_else(|_| std::process::abort());
        started.clear();
        with_spare(|tables| tables.push(started));
        unclaimed
    }

    /// Withdraws the receives, and revokes the team if other operations do not end soon. The body has failed, so
    /// their peers may never make the matching calls.
    #[cold]
    fn cancel_all(&self, started: &mut Started, error: &dyn fmt::Display) {
        started.iter_mut().for_each(|(_, (request, _))| request.cancel_receive());
        let deadline = Some(Instant::now() + GRACE);
        if started.iter_mut().any(|(_, (request, _))| request.wait_until(deadline, || ()).is_none()) {
            let reason = catch_unwind(AssertUnwindSafe(|| error.to_string()));
            self.team.revoke(reason.as_deref().unwrap_or("its scope has failed"));
        }
    }

    /// Starts an operation, which advances even while this thread does other work.
    #[inline]
    pub fn start<O: Operation + Send + 'scope>(
        &'scope self,
        operation: O,
    ) -> Result<ScopedRequest<'scope, O>> {
        let mut operation = Lent::new(operation);
        // SAFETY: what it borrows outlives the scope, which ends only when the request has. It is next used
        // after that end: by `finish`, or by the scope after `drop`.
        let request = unsafe { operation.get().start(self.team) }?;
        let key = self.started.borrow_mut().insert((request, None));
        Ok(ScopedRequest { started: &self.started, key, operation: Some(operation), active: true })
    }
}

impl fmt::Debug for Scope<'_, '_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Scope").field("team", self.team).finish_non_exhaustive()
    }
}

/// A running operation of a [`Scope`].
///
/// Wait for it to get its buffers back before the scope ends. Dropping it never blocks: the scope waits for the
/// operation, and reports its failure.
pub struct ScopedRequest<'scope, O: Operation + Send + 'scope> {
    started: &'scope RefCell<Started>,
    key: usize,
    /// Until its result is taken.
    operation: Option<Lent<O>>,
    active: bool,
}

impl<'scope, O: Operation + Send + 'scope> ScopedRequest<'scope, O> {
    /// Whether it has ended, well or not, so that [`wait`](Self::wait) returns at once.
    pub fn test(&mut self) -> bool {
        self.request().test().is_some()
    }

    /// Blocks until it has ended.
    pub fn wait(mut self) -> Result<O::Output> {
        let result = self.wait_end();
        self.finish(result)
    }

    fn request(&self) -> RefMut<'scope, core::Request> {
        assert!(self.operation.is_some(), "{POLLED_AGAIN}");
        RefMut::map(self.started.borrow_mut(), |started| &mut started[self.key].0)
    }

    fn finish(&mut self, result: Result<()>) -> Result<O::Output> {
        let mut operation = self.operation.take().expect(POLLED_AGAIN).into_inner();
        let (request, _) = self.started.borrow_mut().remove(self.key);
        let report = result.map(|()| operation.report(&request))?;
        Ok(operation.into_output(report))
    }
}

impl<O: Operation + Send> Future for ScopedRequest<'_, O> {
    type Output = Result<O::Output>;

    fn poll(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Self::Output> {
        let result = ready!(self.poll_end(context));
        Poll::Ready(self.finish(result))
    }
}

impl<O: Operation + Send> Unpin for ScopedRequest<'_, O> {}

impl<O: Operation + Send> Pending for ScopedRequest<'_, O> {}

impl<O: Operation + Send> Sealed for ScopedRequest<'_, O> {
    fn poll_end(&mut self, context: &mut Context<'_>) -> Poll<Result<()>> {
        Pin::new(&mut *self.request()).poll(context)
    }

    fn wait_end(&mut self) -> Result<()> {
        self.request().wait()
    }

    fn is_active(&self) -> bool {
        self.active && self.operation.is_some()
    }

    fn deactivate(&mut self) {
        self.active = false;
    }
}

impl<'scope, O: Operation + Send + 'scope> Drop for ScopedRequest<'scope, O> {
    fn drop(&mut self) {
        if self.operation.is_some() && mem::needs_drop::<O>() {
            let mut started = self.started.borrow_mut();
            let kept: Box<dyn Send + 'scope> = Box::new(self.operation.take());
            // SAFETY: this only erases the lifetime, and the scope empties its table before that is over.
            started[self.key].1 =
                Some(unsafe { mem::transmute::<Box<dyn Send + 'scope>, Box<dyn Send>>(kept) });
        }
    }
}

impl<O: Operation + Send> fmt::Debug for ScopedRequest<'_, O> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ScopedRequest").finish_non_exhaustive()
    }
}
