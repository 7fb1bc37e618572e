//! The engine behind its lock: what the application's threads and the progress thread share.

use std::mem::ManuallyDrop;
use std::ops::{Deref, DerefMut};
use std::os::fd::OwnedFd;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU32};
use std::task::{Poll, Waker};
use std::time::{Duration, Instant};

use allhands_algorithms::Rank;
use parking_lot::{Mutex, MutexGuard};
use rustix::event::{EventfdFlags, eventfd};

use super::os;
use super::wait::{self, Backoff};
use crate::engine::Engine;
use crate::error::Failure;
use crate::fail_points;
use crate::foreign::{IN_REDUCTION, contain};
use crate::log::Level;
use crate::requests::{Deferred, Notify, RequestId};
use crate::{Error, Result};

struct State {
    engine: Engine,
    /// Wakers to wake at a time.
    timers: Vec<(Instant, Waker)>,
}

// SAFETY: the engine's `Rc`s never leave it, so they move between threads all together. Its pointers are to buffers
// and closures that their owners have lent to whichever thread runs the engine.
unsafe impl Send for State {}

pub(crate) struct Shared {
    state: Mutex<State>,
    forks: u32,
    /// Held by the thread that runs handlers.
    pub handler_buffers: Mutex<super::handlers::Buffers>,
    /// Counts the application's calls, which tells the progress thread whether it is away.
    pub calls: AtomicU32,
    /// Whether a call that only reports finished operations has anything to do.
    pub reporting: AtomicBool,
    /// Wakes the progress thread.
    pub doorbell: OwnedFd,
    /// Set by whoever hands the engine to the progress thread, and cleared by that thread as it takes over.
    pub handed_over: AtomicBool,
    /// Whether the progress thread wants to hear of the next operation that is left running.
    pub listening: AtomicBool,
    /// Set when that operation is a long one, with the count of calls at its start.
    pub left_at: Mutex<Option<u32>>,
    pub stopping: AtomicBool,
}

/// The locked engine. The application's code that the engine has put off runs once the lock is released.
pub(crate) struct Locked<'a> {
    state: ManuallyDrop<MutexGuard<'a, State>>,
    /// Whether the thread was already unwinding when it took the lock.
    was_unwinding: bool,
}

impl Deref for Locked<'_> {
    type Target = Engine;

    #[inline(always)]
    fn deref(&self) -> &Engine {
        &self.state.engine
    }
}

impl DerefMut for Locked<'_> {
    #[inline(always)]
    fn deref_mut(&mut self) -> &mut Engine {
        &mut self.state.engine
    }
}

impl Drop for Locked<'_> {
    #[inline(always)]
    fn drop(&mut self) {
        // SAFETY: this is the only place that takes the guard, and `self` is not used again.
        let state = unsafe { ManuallyDrop::take(&mut self.state) };
        if std::thread::panicking() && !self.was_unwinding {
            abandon(state);
        } else if !state.engine.base().requests.deferred.is_empty() {
            run_deferred(state);
        }
    }
}

/// A panic has interrupted the engine in the middle of a step. The teams are revoked before the lock is released,
/// since another thread would otherwise go on from that state and report a false cause.
#[cold]
fn abandon(mut state: MutexGuard<State>) {
    state.engine.abandon(Failure::panic_of);
    run_deferred(state);
}

#[cold]
fn run_deferred(mut state: MutexGuard<State>) {
    let all = std::mem::take(&mut state.engine.requests().deferred);
    drop(state);
    for deferred in all {
        match deferred {
            Deferred::Wake(waker) => _ = contain(|| waker.wake()),
            Deferred::DropWaker(waker) => _ = contain(|| drop(waker)),
            Deferred::DropBuffers(buffers) => {
                contain(|| drop(buffers));
                // If a destructor has slept, it may have used up a wake-up that was meant for our caller.
                std::thread::current().unpark();
            }
            Deferred::Log(Level::Warn, line) => os::warn_from_thread(line),
            Deferred::Log(level, line) => level.info(line),
        }
    }
}

impl<'a> Locked<'a> {
    #[inline(always)]
    fn new(state: MutexGuard<'a, State>) -> Self {
        Self { state: ManuallyDrop::new(state), was_unwinding: std::thread::panicking() }
    }

    /// Whether a thread or a future sleeps until the engine wakes it.
    pub fn is_awaited(&self) -> bool {
        self.base().requests.sleepers > 0 || !self.state.timers.is_empty()
    }

    /// Wakes the timers that are due, and returns the time until the next.
    pub fn fire_timers(&mut self, now: Instant) -> Option<Duration> {
        let State { engine, timers } = &mut **self.state;
        engine
            .requests()
            .deferred
            .extend(timers.extract_if(.., |(at, _)| *at <= now).map(|(_, waker)| Deferred::Wake(waker)));
        timers.iter().map(|(at, _)| *at - now).min()
    }
}

impl Shared {
    pub fn new(engine: Engine) -> std::io::Result<Self> {
        os::count_forks();
        Ok(Self {
            state: Mutex::new(State { engine, timers: Vec::new() }),
            forks: os::forks(),
            handler_buffers: Mutex::default(),
            calls: AtomicU32::new(0),
            reporting: AtomicBool::new(false),
            doorbell: eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?,
            handed_over: AtomicBool::new(false),
            listening: AtomicBool::new(true),
            left_at: Mutex::new(None),
            stopping: AtomicBool::new(false),
        })
    }

    /// Whether this process is a forked child, which must leave its parent's engine alone.
    #[inline(always)]
    pub fn is_inherited(&self) -> bool {
        self.forks != os::forks()
    }

    /// Locks the engine for the application.
    #[inline(always)]
    pub fn enter(&self) -> Result<Locked<'_>> {
        if self.is_inherited() {
            return Err(Error::closed(
                "this context belongs to the parent of this forked process; create a new one",
            ));
        }
        let engine = match self.try_lock() {
            Some(engine) => engine,
            None => self.enter_contended()?,
        };
        self.calls.store(self.calls.load(Relaxed).wrapping_add(1), Relaxed);
        Ok(engine)
    }

    #[cold]
    fn enter_contended(&self) -> Result<Locked<'_>> {
        if IN_REDUCTION.get() {
            return Err(Error::invalid(
                "a reduction's closure called the library; compute only from its arguments",
            ));
        }
        // The progress thread sees this and steps back.
        self.calls.fetch_add(1, Relaxed);
        Ok(self.lock())
    }

    /// Enters for a caller that has done so before, and so cannot be in a closure under this lock. It fails
    /// only in a forked child, where nothing runs, so a wait never gives up on a running operation.
    #[inline(always)]
    pub fn reenter(&self) -> Result<Locked<'_>> {
        self.enter().or_else(|error| if self.is_inherited() { Err(error) } else { Ok(self.lock()) })
    }

    /// Enters for a running operation. To return an error would hand its buffers back, so in a reduction's
    /// closure this panics, which fails that reduction.
    #[inline(always)]
    pub fn enter_for_request(&self) -> Result<Locked<'_>> {
        self.enter().inspect_err(|error| assert!(self.is_inherited(), "{error}"))
    }

    pub fn lock(&self) -> Locked<'_> {
        Locked::new(self.state.lock())
    }

    #[inline(always)]
    pub fn try_lock(&self) -> Option<Locked<'_>> {
        self.state.try_lock().map(Locked::new)
    }

    pub fn ring(&self) {
        // If the counter is full, the thread is woken anyway.
        let _ = rustix::io::write(&self.doorbell, &1u64.to_ne_bytes());
    }

    /// Has the progress thread look soon whether the application, which has just started an operation, went away.
    #[inline]
    pub fn leave_running(&self) {
        if self.listening.load(Relaxed) && self.listening.swap(false, Relaxed) {
            self.ring();
        }
    }

    /// The same for a long collective, which the progress thread takes over as soon as it has woken.
    pub fn leave_long_running(&self) {
        if self.listening.swap(false, Relaxed) {
            *self.left_at.lock() = Some(self.calls.load(Relaxed));
            self.ring();
        }
    }

    /// Hands the engine to the progress thread.
    pub fn hand_over(&self) {
        if !self.handed_over.swap(true, Relaxed) {
            self.ring();
        }
    }

    /// Looks for an operation's end. If it has not come, `waker` is woken then.
    pub fn poll(&self, engine: Result<Locked>, id: RequestId, waker: Option<&Waker>) -> Poll<Result<()>> {
        let mut engine = engine?;
        engine.advance(|engine| engine.has_ended(id));
        if let Some(result) = engine.take(id) {
            return Poll::Ready(result);
        }
        if let Some(waker) = waker {
            engine.requests().notify(id, Notify::Wake(waker.clone()));
            drop(engine);
            self.hand_over();
        }
        Poll::Pending
    }

    /// Blocks until an operation has ended.
    #[inline]
    pub fn wait<'a>(&'a self, mut engine: Locked<'a>, id: RequestId) -> Result<()> {
        let mut backoff = Backoff::default();
        loop {
            let moved = engine.advance(|engine| engine.has_ended(id));
            if let Some(result) = engine.take(id) {
                return result;
            }
            let oversubscribed = engine.base().oversubscribed;
            drop(engine);
            if moved {
                backoff = Backoff::default();
            } else if !backoff.pause(oversubscribed) {
                return self.sleep(id);
            }
            engine = self.reenter()?;
        }
    }

    /// As [`crate::Request::wait_until`].
    pub fn wait_until<'a>(
        &'a self,
        mut engine: Locked<'a>,
        id: RequestId,
        deadline: Option<Instant>,
        may_sleep: bool,
        idle: &mut dyn FnMut(),
    ) -> Option<Result<()>> {
        const IDLE_EVERY: Duration = Duration::from_millis(1);
        let mut backoff = Backoff::default();
        loop {
            let moved = engine.advance(|engine| engine.has_ended(id));
            if let Some(result) = engine.take(id) {
                return Some(result);
            }
            let oversubscribed = engine.base().oversubscribed;
            let is_over = deadline.is_some_and(|at| Instant::now() >= at);
            engine.requests()[id].blocks_thread = !is_over;
            drop(engine);
            if is_over {
                return None;
            }
            if moved {
                backoff = Backoff::default();
            } else {
                idle();
                if !backoff.pause(oversubscribed)
                    && may_sleep
                    && let Poll::Ready(result) =
                        wait::sleep(Some(IDLE_EVERY), |waker| self.poll(self.reenter(), id, Some(waker)))
                {
                    return Some(result);
                }
            }
            engine = match self.reenter() {
                Ok(engine) => engine,
                Err(error) => return Some(Err(error)),
            };
        }
    }

    /// Runs code that starts or awaits an operation on borrowed buffers. If that panics, all operations are
    /// ended before the unwinding ends the borrows.
    #[inline(always)]
    pub fn guarded<'a, T>(&'a self, engine: Locked<'a>, body: impl FnOnce(Locked<'a>) -> T) -> T {
        struct Guard<'a>(&'a Shared);
        impl Drop for Guard<'_> {
            fn drop(&mut self) {
                fail_points::reach("unlocked by a panic");
                self.0.end_all_operations(Failure::panic_of);
            }
        }
        let guard = Guard(self);
        let outcome = body(engine);
        std::mem::forget(guard);
        outcome
    }

    /// Revokes all teams because of what this rank did, and returns once nothing can touch any buffer.
    #[cold]
    pub fn end_all_operations(&self, failure: impl Fn(Rank) -> Failure) {
        let start = Instant::now();
        let Ok(mut engine) = self.reenter() else { return };
        engine.abandon(failure);
        while engine.base().requests.pending() > 0 {
            engine.sweep();
            // A panic may have left the engine unable to end them. A second one aborts the process.
            assert!(
                !std::thread::panicking() || start.elapsed().as_secs() < 10,
                "operations cannot be ended"
            );
        }
    }

    #[cold]
    fn sleep(&self, id: RequestId) -> Result<()> {
        self.reenter()?.requests()[id].blocks_thread = true;
        loop {
            if let Poll::Ready(result) = wait::sleep(None, |waker| self.poll(self.reenter(), id, Some(waker)))
            {
                return result;
            }
        }
    }

    /// Repeats `look` until it finds something, for events that wake nobody. The engine runs meanwhile.
    pub async fn repeat<T>(&self, mut look: impl FnMut() -> Result<Option<T>>) -> Result<T> {
        const SHORTEST: Duration = Duration::from_micros(100);
        const LONGEST: Duration = Duration::from_millis(25);
        let start = Instant::now();
        std::future::poll_fn(|context| {
            self.enter()?.sweep();
            if let Some(found) = look()? {
                return Poll::Ready(Ok(found));
            }
            if !wait::is_polling() {
                let delay = (start.elapsed() / 16).clamp(SHORTEST, LONGEST);
                self.enter()?.state.timers.push((Instant::now() + delay, context.waker().clone()));
                self.hand_over();
            }
            Poll::Pending
        })
        .await
    }
}
