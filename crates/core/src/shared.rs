//! The engine behind its lock: what the application's threads and the helper thread share.

use std::cell::Cell;
use std::mem::ManuallyDrop;
use std::ops::{Deref, DerefMut};
use std::os::fd::OwnedFd;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Once;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU32};
use std::task::{Poll, Waker};
use std::time::{Duration, Instant};

use parking_lot::{Mutex, MutexGuard};
use rustix::event::{EventfdFlags, eventfd};

use crate::engine::{Engine, Ticket};
use crate::wait::{self, Backoff};
use crate::{Error, Result};

/// How often this process's ancestors have forked since the library was loaded.
static FORKS: AtomicU32 = AtomicU32::new(0);

thread_local! {
    /// Set while a user's reduction runs, which happens under a context's lock.
    pub(crate) static IN_CLOSURE: Cell<bool> = const { Cell::new(false) };
}

/// Runs the application's code, and says whether it returned. A panic stops here, since the caller may be in
/// the middle of a call whose buffers the engine has.
pub(crate) fn contain(foreign: impl FnOnce()) -> bool {
    let Err(payload) = catch_unwind(AssertUnwindSafe(foreign)) else { return true };
    let _ = catch_unwind(AssertUnwindSafe(|| drop(payload))).map_err(std::mem::forget);
    false
}

pub(crate) struct Shared {
    engine: Mutex<Engine>,
    forks: u32,
    /// Held by the thread that runs handlers.
    pub turn: Mutex<crate::handlers::Buffers>,
    /// Counts the application's calls, which tells the helper whether it is away.
    pub calls: AtomicU32,
    /// Whether a call that only reports finished operations has anything to do.
    pub reporting: AtomicBool,
    /// Makes the helper look at once.
    pub bell: OwnedFd,
    /// Set by whoever hands the engine to the helper, and cleared by the helper as it takes over.
    pub summoned: AtomicBool,
    /// Whether the helper wants to hear of the next operation that is left running.
    pub listening: AtomicBool,
    pub stopping: AtomicBool,
}

/// The locked engine. Foreign code that the engine has put off runs once the lock is released.
pub(crate) struct Locked<'a>(ManuallyDrop<MutexGuard<'a, Engine>>);

impl Deref for Locked<'_> {
    type Target = Engine;

    #[inline(always)]
    fn deref(&self) -> &Engine {
        &self.0
    }
}

impl DerefMut for Locked<'_> {
    #[inline(always)]
    fn deref_mut(&mut self) -> &mut Engine {
        &mut self.0
    }
}

impl Drop for Locked<'_> {
    #[inline(always)]
    fn drop(&mut self) {
        // SAFETY: this is the only place that takes the guard, and `self` is not used again.
        let mut engine = unsafe { ManuallyDrop::take(&mut self.0) };
        if !engine.deferred.is_empty() {
            let deferred = std::mem::take(&mut engine.deferred);
            drop(engine);
            deferred.run();
        }
    }
}

impl Shared {
    pub fn new(engine: Engine) -> std::io::Result<Self> {
        extern "C" fn forked() {
            FORKS.fetch_add(1, Relaxed);
        }
        static WATCH: Once = Once::new();
        // SAFETY: the handler only changes an atomic, which a forked child may do.
        WATCH.call_once(|| _ = unsafe { libc::pthread_atfork(None, None, Some(forked)) });
        Ok(Self {
            engine: Mutex::new(engine),
            forks: FORKS.load(Relaxed),
            turn: Mutex::default(),
            calls: AtomicU32::new(0),
            reporting: AtomicBool::new(false),
            bell: eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?,
            summoned: AtomicBool::new(false),
            listening: AtomicBool::new(true),
            stopping: AtomicBool::new(false),
        })
    }

    /// Whether this process is a forked child, which must leave its parent's engine alone.
    #[inline(always)]
    pub fn is_inherited(&self) -> bool {
        self.forks != FORKS.load(Relaxed)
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
        if IN_CLOSURE.get() {
            return Err(Error::invalid(
                "a reduction's closure called the library; compute only from its arguments",
            ));
        }
        // The helper sees this and steps back.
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
        Locked(ManuallyDrop::new(self.engine.lock()))
    }

    #[inline(always)]
    pub fn try_lock(&self) -> Option<Locked<'_>> {
        self.engine.try_lock().map(|engine| Locked(ManuallyDrop::new(engine)))
    }

    pub fn ring(&self) {
        // A full counter has rung already.
        let _ = rustix::io::write(&self.bell, &1u64.to_ne_bytes());
    }

    /// Has the helper look soon whether the application, which has just started an operation, went away.
    #[inline]
    pub fn leave_running(&self) {
        if self.listening.load(Relaxed) && self.listening.swap(false, Relaxed) {
            self.ring();
        }
    }

    /// Hands the engine to the helper.
    pub fn summon(&self) {
        if !self.summoned.swap(true, Relaxed) {
            self.ring();
        }
    }

    /// Looks for an operation's end. If it has not come, `waker` is woken then.
    pub fn poll(&self, engine: Result<Locked>, ticket: Ticket, waker: Option<&Waker>) -> Poll<Result<()>> {
        let mut engine = engine?;
        engine.advance(|engine| engine.has_ended(ticket));
        if let Some(result) = engine.take(ticket) {
            return Poll::Ready(result);
        }
        if let Some(waker) = waker {
            engine.wake_at_end(ticket, waker);
            drop(engine);
            self.summon();
        }
        Poll::Pending
    }

    /// Blocks until an operation has ended.
    #[inline]
    pub fn wait<'a>(&'a self, mut engine: Locked<'a>, ticket: Ticket) -> Result<()> {
        let mut backoff = Backoff::default();
        loop {
            let moved = engine.advance(|engine| engine.has_ended(ticket));
            if let Some(result) = engine.take(ticket) {
                return result;
            }
            let crowded = engine.crowded;
            drop(engine);
            if moved {
                backoff = Backoff::default();
            } else if !backoff.pause(crowded) {
                return self.sleep(ticket);
            }
            engine = self.reenter()?;
        }
    }

    /// As [`crate::Request::wait_until`].
    pub fn wait_until<'a>(
        &'a self,
        mut engine: Locked<'a>,
        ticket: Ticket,
        deadline: Option<Instant>,
        may_sleep: bool,
        idle: &mut dyn FnMut(),
    ) -> Option<Result<()>> {
        const IDLE_EVERY: Duration = Duration::from_millis(1);
        let mut backoff = Backoff::default();
        loop {
            let moved = engine.advance(|engine| engine.has_ended(ticket));
            if let Some(result) = engine.take(ticket) {
                return Some(result);
            }
            let crowded = engine.crowded;
            drop(engine);
            if deadline.is_some_and(|at| Instant::now() >= at) {
                return None;
            }
            if moved {
                backoff = Backoff::default();
            } else {
                idle();
                if !backoff.pause(crowded)
                    && may_sleep
                    && let Poll::Ready(result) =
                        wait::sleep(Some(IDLE_EVERY), |waker| self.poll(self.reenter(), ticket, Some(waker)))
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
                self.0.end_all_operations("panicked");
            }
        }
        let guard = Guard(self);
        let outcome = body(engine);
        std::mem::forget(guard);
        outcome
    }

    /// Revokes all teams because of what this rank did, and returns once nothing can touch any buffer.
    #[cold]
    pub fn end_all_operations(&self, what_we_did: &str) {
        let start = Instant::now();
        let Ok(mut engine) = self.reenter() else { return };
        engine.abandon_teams(what_we_did);
        while !engine.is_idle() {
            engine.sweep();
            // A panic may have left the engine unable to end them. A second one aborts the process.
            assert!(
                !std::thread::panicking() || start.elapsed().as_secs() < 10,
                "operations cannot be ended"
            );
        }
    }

    #[cold]
    fn sleep(&self, ticket: Ticket) -> Result<()> {
        loop {
            if let Poll::Ready(result) =
                wait::sleep(None, |waker| self.poll(self.reenter(), ticket, Some(waker)))
            {
                return result;
            }
        }
    }

    /// Repeats `look` until it finds something, for events that wake nobody. The engine runs meanwhile.
    pub async fn repeat<T>(&self, mut look: impl FnMut() -> Result<Option<T>>) -> Result<T> {
        const SHORTEST: Duration = Duration::from_micros(100);
        const LONGEST: Duration = Duration::from_millis(5);
        let start = Instant::now();
        std::future::poll_fn(|context| {
            self.enter()?.sweep();
            if let Some(found) = look()? {
                return Poll::Ready(Ok(found));
            }
            if !wait::is_polling() {
                let delay = (start.elapsed() / 16).clamp(SHORTEST, LONGEST);
                self.enter()?.alarms.push((Instant::now() + delay, context.waker().clone()));
                self.summon();
            }
            Poll::Pending
        })
        .await
    }
}
