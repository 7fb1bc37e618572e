//! Operations and futures that run while Python does something else, and how Python hears of their end.

use std::os::fd::{AsRawFd, OwnedFd};
use std::pin::Pin;
use std::process;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::AcqRel;
use std::task::{Context, Poll, Wake, Waker};
use std::time::{Duration, Instant};

use allhands_core::{self as core, wait};
use parking_lot::Mutex;
use pyo3::IntoPyObjectExt;
use pyo3::prelude::*;
use rustix::event::{EventfdFlags, eventfd};

use crate::arguments::duration;
use crate::error::{Cancelled, Closed, invalid, raise};
use crate::handle::drop_detached;
use crate::operation::{Exports, Finish, Report};

/// How often a wait lets Python run its signal handlers.
pub const SIGNALS_EVERY: Duration = Duration::from_millis(50);

/// A result that is still to be converted, by a thread that is attached.
type Outcome = Box<dyn FnOnce(Python<'_>) -> PyResult<Py<PyAny>> + Send>;

/// A running operation or future. Any threads may wait for it or watch it, and one takes its result.
#[pyclass(frozen, module = "allhands._native")]
pub struct Request {
    /// It is locked only while detached.
    state: Mutex<State>,
    watchers: Arc<Watchers>,
    /// Whether a watcher has found the state locked.
    was_contended: AtomicBool,
    /// In a forked child, the lock may belong to a thread that does not exist.
    process: u32,
}

enum State {
    Operation(Operation),
    Future(Pin<Box<dyn Future<Output = Outcome> + Send>>),
    Ended(Option<Outcome>),
}

struct Operation {
    request: core::Request,
    /// Until it has ended.
    held: Option<(Py<Exports>, Box<Report>)>,
    /// `None` once it has been cancelled.
    finish: Option<Finish>,
}

/// The operation runs on and keeps its buffers. Only a receive is withdrawn, and leaves its message to the next.
impl Drop for Operation {
    fn drop(&mut self) {
        if let Some(held) = self.held.take() {
            self.request.abandon(Some(Box::new(held)));
        }
    }
}

fn cancelled() -> Outcome {
    Box::new(|_| Err(Cancelled::new_err("the request was cancelled")))
}

/// How to look for the end.
enum Look<'a> {
    Once,
    AndWake(&'a Waker),
    Until(Instant),
}

impl State {
    fn has_ended(&mut self, look: Look<'_>) -> bool {
        fn poll<F: Future + ?Sized>(future: Pin<&mut F>, look: Look<'_>) -> Poll<F::Output> {
            match look {
                Look::Once => wait::poll_once(future),
                Look::AndWake(waker) => future.poll(&mut Context::from_waker(waker)),
                Look::Until(deadline) => {
                    wait::block_on_until(future, Some(deadline)).map_or(Poll::Pending, Poll::Ready)
                }
            }
        }
        let outcome = match self {
            Self::Ended(_) => return true,
            Self::Future(future) => poll(future.as_mut(), look),
            Self::Operation(Operation { request, held, finish }) => {
                let result = match look {
                    Look::Until(at) => request.wait_until(Some(at), || ()).map_or(Poll::Pending, Poll::Ready),
                    look => poll(Pin::new(request), look),
                };
                result.map(|result| match held.take().zip(*finish) {
                    Some(((_, report), finish)) => Box::new(move |py: Python<'_>| {
                        result.map_err(raise).and_then(|()| finish(py, *report))
                    }),
                    None => cancelled(),
                })
            }
        };
        outcome.map(|outcome| *self = Self::Ended(Some(outcome))).is_ready()
    }
}

impl Request {
    fn new(state: State) -> Self {
        Self {
            state: Mutex::new(state),
            watchers: Arc::default(),
            was_contended: false.into(),
            process: process::id(),
        }
    }

    fn is_inherited(&self) -> bool {
        self.process != process::id()
    }

    pub fn of_operation(
        request: core::Request,
        exports: Py<Exports>,
        report: Box<Report>,
        finish: Finish,
    ) -> Self {
        Self::new(State::Operation(Operation {
            request,
            held: Some((exports, report)),
            finish: Some(finish),
        }))
    }

    /// Polls a future once, so that it starts in the order of the calls. After that it advances whenever somebody
    /// tests, waits or watches. It runs detached.
    pub fn spawn<T>(py: Python<'_>, future: impl Future<Output = core::Result<T>> + Send + 'static) -> Self
    where
        T: for<'py> IntoPyObject<'py> + Send + 'static,
    {
        let request = Self::new(State::Future(Box::pin(async {
            let result = future.await;
            Box::new(|py: Python<'_>| result.map_err(raise)?.into_py_any(py)) as Outcome
        })));
        request.test(py);
        request
    }

    /// Looks for the end, unless another thread does. Afterwards it wakes the watchers if their waker may have been
    /// replaced, or if one of them found the state locked.
    fn look(&self, look: Look<'_>) -> bool {
        let is_watching = matches!(look, Look::AndWake(_));
        let state = match look {
            Look::Once => self.state.try_lock(),
            Look::Until(deadline) => self.state.try_lock_until(deadline),
            Look::AndWake(_) => self.state.try_lock().or_else(|| {
                self.was_contended.swap(true, AcqRel);
                self.state.try_lock()
            }),
        };
        let Some(mut state) = state else { return self.is_inherited() };
        let ended = state.has_ended(look);
        drop(state);
        if self.was_contended.swap(false, AcqRel) || ended || !is_watching {
            self.watchers.wake_by_ref();
        }
        ended
    }
}

#[pymethods]
impl Request {
    /// Whether it has ended.
    fn test(&self, py: Python<'_>) -> bool {
        py.detach(|| self.look(Look::Once))
    }

    /// Whether it has ended within `timeout` seconds.
    fn wait(&self, py: Python<'_>, timeout: Option<f64>) -> PyResult<bool> {
        let deadline = duration(timeout)?.map(|timeout| Instant::now() + timeout);
        loop {
            let pause = Instant::now() + SIGNALS_EVERY;
            if py.detach(|| self.look(Look::Until(deadline.map_or(pause, |at| at.min(pause))))) {
                return Ok(true);
            }
            if deadline.is_some_and(|at| at <= pause) {
                return Ok(false);
            }
            py.check_signals()?;
        }
    }

    /// Whether it has ended. If not, the notifier gets the token when it is worth asking again.
    fn watch(&self, py: Python<'_>, notifier: &Notifier, token: u64) -> bool {
        self.watchers.0.lock().push((Arc::clone(&notifier.0), token));
        py.detach(|| self.look(Look::AndWake(&Arc::clone(&self.watchers).into())))
    }

    /// The result of a request that has ended, once.
    fn take(&self, py: Python<'_>) -> PyResult<Py<PyAny>> {
        if self.is_inherited() {
            return Err(Closed::new_err("this request belongs to the parent of this forked process"));
        }
        let outcome = py.detach(|| match &mut *self.state.lock() {
            State::Ended(outcome) => outcome.take(),
            _ => None,
        });
        outcome.ok_or_else(|| invalid("the request has no result to take"))?(py)
    }

    /// Drops a future, or withdraws a receive, unless it has been seen to end. Returns whether it did.
    fn cancel(&self, py: Python<'_>) -> bool {
        !self.is_inherited()
            && py.detach(|| {
                let mut state = self.state.lock();
                let was_running = !matches!(*state, State::Ended(_));
                match &mut *state {
                    State::Operation(operation) => {
                        operation.request.cancel_receive();
                        operation.finish = None;
                    }
                    State::Future(_) => *state = State::Ended(Some(cancelled())),
                    State::Ended(_) => {}
                }
                drop(state);
                self.watchers.wake_by_ref();
                was_running
            })
    }
}

impl Drop for Request {
    fn drop(&mut self) {
        let state = std::mem::replace(self.state.get_mut(), State::Ended(None));
        drop_detached((!matches!(state, State::Ended(None))).then_some(state));
    }
}

/// The notifiers, each with its token, that are signalled once when a request may have ended.
#[derive(Default)]
struct Watchers(Mutex<Vec<(Arc<Tokens>, u64)>>);

impl Wake for Watchers {
    fn wake(self: Arc<Self>) {
        self.wake_by_ref();
    }

    fn wake_by_ref(self: &Arc<Self>) {
        let watchers = std::mem::take(&mut *self.0.lock());
        for (tokens, token) in watchers {
            tokens.post(token);
        }
    }
}

struct Tokens {
    due: Mutex<Vec<u64>>,
    event: OwnedFd,
}

impl Tokens {
    fn post(&self, token: u64) {
        self.due.lock().push(token);
        // A full counter is readable already.
        _ = rustix::io::write(&self.event, &1u64.to_ne_bytes());
    }
}

/// A descriptor for an event loop, which is readable while tokens of watched requests are due.
#[pyclass(frozen, module = "allhands._native")]
pub struct Notifier(Arc<Tokens>);

#[pymethods]
impl Notifier {
    #[new]
    fn new() -> std::io::Result<Self> {
        let event = eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?;
        Ok(Self(Arc::new(Tokens { due: Mutex::default(), event })))
    }

    fn fileno(&self) -> i32 {
        self.0.event.as_raw_fd()
    }

    /// Makes a token due.
    fn post(&self, token: u64) {
        self.0.post(token);
    }

    /// Takes the tokens that are due.
    fn drain(&self) -> Vec<u64> {
        // With nothing to read, there are no tokens either, or their write is still to come.
        _ = rustix::io::read(&self.0.event, &mut [0; 8]);
        std::mem::take(&mut *self.0.due.lock())
    }
}
