//! An operation that runs again and again.

use std::fmt;
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use allhands_core as core;

use super::pending::{Pending, Sealed};
use super::{Failed, Lent};
use crate::{Error, Operation, Result, Team};

/// An operation that is checked and planned once and runs many times, from [`Team::prepare`].
///
/// Each run uses what the buffers hold at its start, and counts as a call of the team. The value is the request
/// of its latest run: test it, wait for it, or await a `&mut` to it. Dropping it never blocks.
///
/// A run's failure is returned by [`wait`](Self::wait), [`try_buffers`](Self::try_buffers) and
/// [`try_into_buffers`](Self::try_into_buffers). If no call has returned it, the next [`start`](Self::start) does.
///
/// ```
/// use allhands::{Allreduce, Sum};
///
/// # allhands::threads(2, |world| {
/// let mut step = world.prepare(Allreduce::new(vec![0; 100], Sum))?;
/// for round in 0..3 {
///     step.buffers().fill(round);
///     step.start()?;
///     // Other work goes here.
///     step.wait()?;
///     assert_eq!(step.buffers()[0], round * world.size());
/// }
/// # Ok(()) }).unwrap();
/// ```
///
/// The buffers cannot be held across a run:
///
/// ```compile_fail,E0499
/// # let world = allhands::Context::from_env().unwrap().world();
/// let mut step = world.prepare(allhands::Bcast::new(vec![0], 0)).unwrap();
/// let buffer = step.buffers();
/// step.start();
/// buffer[0] = 1;
/// ```
pub struct Persistent<O: Operation + Send + 'static> {
    /// Until it is consumed.
    operation: Option<Lent<O>>,
    /// The latest run, or why there is none.
    run: Result<core::Request, Option<Error>>,
    /// Whether the application has yet to be given the latest run's result.
    active: bool,
    /// Whether the latest run's failure has been logged.
    logged: bool,
    _plan: Option<core::Prepared>,
    team: Team,
}

impl<O: Operation + Send + 'static> Persistent<O> {
    pub(crate) fn new(mut operation: O, team: &Team) -> Result<Self, Failed<O::Buffers>> {
        match operation.check(team) {
            Ok(plan) => Ok(Self {
                operation: Some(Lent::new(operation)),
                run: Err(None),
                active: false,
                logged: false,
                _plan: plan,
                team: team.clone(),
            }),
            Err(error) => Err(Failed { error, buffers: operation.into_buffers() }),
        }
    }

    /// Starts a run. If the one before has not ended, it waits for that first.
    ///
    /// If that one has failed and no call has returned its error, this does so and starts nothing.
    pub fn start(&mut self) -> Result<&mut Self> {
        if self.active {
            self.take_result()?;
        }
        let operation = Self::when_idle(&mut self.run, &mut self.operation);
        // SAFETY: it borrows nothing, and is next used when the request has ended: through `when_idle`, or by the
        // engine after `drop`.
        self.run = unsafe { operation.start(&self.team) }.map_err(Some);
        (self.active, self.logged) = (self.run.is_ok(), false);
        match &self.run {
            Ok(_) => Ok(self),
            Err(cause) => Err(no_run(cause)),
        }
    }

    /// Whether no run is under way, so that [`wait`](Self::wait) returns at once.
    pub fn test(&mut self) -> bool {
        self.run.as_mut().map_or(true, |request| request.test().is_some())
    }

    /// Blocks until the latest run has ended.
    pub fn wait(&mut self) -> Result<O::Report> {
        self.take_result()?;
        let operation = Self::when_idle(&mut self.run, &mut self.operation);
        self.run.as_ref().map(|request| operation.report(request)).map_err(no_run)
    }

    /// Waits for any run that is under way, and lends the buffers unless the latest run has failed.
    pub fn try_buffers(&mut self) -> Result<&mut O::Buffers> {
        self.take_result()?;
        Ok(self.buffers())
    }

    /// Waits for any run that is under way, and gives the buffers back: with the error, if the latest run has failed.
    pub fn try_into_buffers(mut self) -> Result<O::Buffers, Failed<O::Buffers>> {
        let (result, buffers) = (self.take_result(), self.into_buffers());
        match result {
            Ok(()) => Ok(buffers),
            Err(error) => Err(Failed { error, buffers }),
        }
    }

    /// Lends the buffers, whatever became of the latest run. If that is under way, it waits for it first.
    ///
    /// A failure that no call has returned is logged. [`try_buffers`](Self::try_buffers) returns it instead.
    pub fn buffers(&mut self) -> &mut O::Buffers {
        self.log_failure("buffers");
        Self::when_idle(&mut self.run, &mut self.operation).buffers()
    }

    /// Gives the buffers back, whatever became of the latest run. If that is under way, it waits for it first.
    ///
    /// A failure that no call has returned is logged. [`try_into_buffers`](Self::try_into_buffers) returns it
    /// instead.
    pub fn into_buffers(mut self) -> O::Buffers {
        self.log_failure("into_buffers");
        Self::when_idle(&mut self.run, &mut self.operation);
        self.operation.take().expect(CONSUMED).into_inner().into_buffers()
    }

    /// Waits for the latest run's result, which the caller passes on. Before the first run there is no failure.
    fn take_result(&mut self) -> Result<()> {
        let result = if matches!(self.run, Err(None)) { Ok(()) } else { self.wait_end() };
        self.deactivate();
        result
    }

    /// Waits for the latest run on behalf of a method that cannot return its failure.
    fn log_failure(&mut self, method: &str) {
        if self.active
            && !self.logged
            && let Err(error) = self.wait_end()
        {
            self.logged = true;
            self.team.inner.context().settings().log().warn(format_args!(
                "{method}() gave out the buffers of a failed run, where try_{method}() would return its error: {error}"
            ));
        }
    }

    /// Waits for any run that is under way, after which the operation may be used.
    fn when_idle<'a>(
        run: &mut Result<core::Request, Option<Error>>,
        operation: &'a mut Option<Lent<O>>,
    ) -> &'a mut O {
        if let Ok(request) = run {
            // The request keeps its result.
            let _ = request.wait();
        }
        operation.as_mut().expect(CONSUMED).get()
    }
}

/// A [`Persistent`] operation of any type. As `&mut dyn Startable`, different ones fit in one slice.
pub trait Startable: Pending {
    /// As [`Persistent::start`].
    #[doc(hidden)]
    fn start_run(&mut self) -> Result<()>;
}

impl<O: Operation + Send + 'static> Startable for Persistent<O> {
    fn start_run(&mut self) -> Result<()> {
        self.start().map(drop)
    }
}

impl<S: Startable + ?Sized> Startable for &mut S {
    fn start_run(&mut self) -> Result<()> {
        S::start_run(self)
    }
}

/// Starts a run of each persistent operation, in the slice's order, and returns the error of the first that failed to.
///
/// The others start all the same, so the ranks' calls stay in step.
///
/// ```
/// use allhands::{Allreduce, Bcast, Startable, Sum, start_all, wait_all};
///
/// # allhands::threads(2, |world| {
/// let mut sum = world.prepare(Allreduce::new(vec![1], Sum))?;
/// let mut bcast = world.prepare(Bcast::new(vec![world.rank()], 1))?;
/// let mut both: [&mut dyn Startable; 2] = [&mut sum, &mut bcast];
/// for _ in 0..3 {
///     start_all(&mut both)?;
///     wait_all(&mut both)?;
/// }
/// assert_eq!((sum.buffers()[0], bcast.buffers()[0]), (8, 1));
/// # Ok(()) }).unwrap();
/// ```
pub fn start_all<S: Startable>(operations: &mut [S]) -> Result<()> {
    let mut first = Ok(());
    for operation in operations {
        first = first.and(operation.start_run());
    }
    first
}

const CONSUMED: &str = "only consuming the value takes its operation";

fn no_run(cause: &Option<Error>) -> Error {
    cause.clone().unwrap_or_else(|| Error::invalid("this persistent operation has never run; start it first"))
}

impl<O: Operation + Send + 'static> Future for Persistent<O> {
    type Output = Result<O::Report>;

    fn poll(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Self::Output> {
        // The result stays available, and `wait` gives it.
        let _ = ready!(self.poll_end(context));
        Poll::Ready(self.wait())
    }
}

impl<O: Operation + Send + 'static> Unpin for Persistent<O> {}

impl<O: Operation + Send + 'static> Pending for Persistent<O> {}

impl<O: Operation + Send + 'static> Sealed for Persistent<O> {
    fn poll_end(&mut self, context: &mut Context<'_>) -> Poll<Result<()>> {
        Pin::new(self.run.as_mut().map_err(|cause| no_run(cause))?).poll(context)
    }

    fn wait_end(&mut self) -> Result<()> {
        self.run.as_mut().map_err(|cause| no_run(cause))?.wait()
    }

    fn is_active(&self) -> bool {
        self.active
    }

    fn deactivate(&mut self) {
        self.active = false;
    }
}

impl<O: Operation + Send + 'static> Drop for Persistent<O> {
    fn drop(&mut self) {
        if let Ok(request) = std::mem::replace(&mut self.run, Err(None)) {
            request.detach(Box::new(self.operation.take()));
        }
    }
}

impl<O: Operation + Send + 'static> fmt::Debug for Persistent<O> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Persistent").field("team", &self.team).finish_non_exhaustive()
    }
}
