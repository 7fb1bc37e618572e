//! The helper thread, which acts for a rank whose application is away.
//!
//! While the application makes calls, the helper only watches a counter, and takes the lock for a moment
//! at each round of chores. So the hot path reads no clock. Once the counter stands still, the helper
//! runs the engine, and sleeps on the doorbell and UCX's descriptors whenever there is nothing to do.

use std::os::fd::{AsRawFd, BorrowedFd, RawFd};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::{Arc, mpsc};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};
use std::{io, mem, ptr};

use allhands_tl_shm::Presence;
use rustix::event::{PollFd, PollFlags, Timespec};
use smallvec::SmallVec;

use crate::shared::{Locked, Shared};

/// How often the helper looks whether the application has gone away.
const WATCH: Duration = Duration::from_millis(4);
/// The same, just after the application has left operations running.
const KEEN_WATCH: Duration = Duration::from_micros(250);
/// The longest sleep while the application is away.
const DOZE: Duration = Duration::from_millis(10);
/// The sleep after asking peers to ring. One that has just missed the request has published by its end.
const SECOND_LOOK: Duration = Duration::from_micros(200);
/// How long the helper goes on looking after something has happened, while a thread waits for it.
const LINGER: Duration = Duration::from_micros(100);
/// The same while the application is at other work. It covers a peer's next piece, which saves a wake-up for each.
const LINGER_ALONE: Duration = Duration::from_micros(20);
/// The time between rounds of chores, and so the precision of deadlines.
const CHORES: Duration = Duration::from_millis(25);

pub(crate) type Descriptors = SmallVec<[RawFd; 4]>;

pub(crate) struct Helper {
    shared: Arc<Shared>,
    thread: Option<JoinHandle<()>>,
}

impl Helper {
    /// Starts the thread. The inner result says whether it shows the rank's presence to local peers.
    pub fn start(shared: &Arc<Shared>, presence: Option<Presence>) -> io::Result<(Self, io::Result<()>)> {
        let (report, shown) = mpsc::channel();
        let engine = Arc::clone(shared);
        let wait_for_it = presence.is_some();
        let body = move || {
            let run = |result| {
                let _ = report.send(result);
                // The application's log subscriber may panic. Others still depend on this thread.
                while catch_unwind(AssertUnwindSafe(|| serve(&engine))).is_err() {}
            };
            match presence {
                Some(presence) => presence.hold(run),
                None => run(Ok(())),
            }
        };
        let thread = without_signals(|| thread::Builder::new().name("allhands".into()).spawn(body))?;
        let shown = if wait_for_it { shown.recv().map_err(io::Error::other)? } else { Ok(()) };
        Ok((Self { shared: Arc::clone(shared), thread: Some(thread) }, shown))
    }

    pub fn is_this_thread(&self) -> bool {
        self.thread.as_ref().is_some_and(|it| it.thread().id() == thread::current().id())
    }
}

impl Drop for Helper {
    fn drop(&mut self) {
        let (is_this_thread, thread) =
            (!self.shared.is_inherited() && self.is_this_thread(), self.thread.take());
        if self.shared.is_inherited() {
            // The thread's own reference is never dropped either, so the engine stays untouched.
            return mem::forget(thread);
        }
        self.shared.stopping.store(true, Release);
        self.shared.ring();
        if let Some(thread) = thread.filter(|_| !is_this_thread) {
            let _ = thread.join();
        }
    }
}

/// Runs `spawn` with signals blocked, so that the new thread never takes one meant for the application.
pub(crate) fn without_signals<T>(spawn: impl FnOnce() -> T) -> T {
    // SAFETY: both sets are plain data that these calls fill, and only this thread's mask changes.
    unsafe {
        let (mut all, mut before) = (mem::zeroed(), mem::zeroed());
        libc::sigfillset(&mut all);
        for fault in [libc::SIGSEGV, libc::SIGBUS, libc::SIGILL, libc::SIGFPE] {
            libc::sigdelset(&mut all, fault);
        }
        libc::pthread_sigmask(libc::SIG_BLOCK, &all, &mut before);
        let spawned = spawn();
        libc::pthread_sigmask(libc::SIG_SETMASK, &before, ptr::null_mut());
        spawned
    }
}

fn serve(shared: &Shared) {
    let mut calls = shared.calls.load(Relaxed);
    let mut chores = Instant::now() + CHORES;
    let (mut descriptors, mut timeout) = (Descriptors::new(), WATCH);
    let mut needed = false;
    while !shared.stopping.load(Acquire) {
        let rung = sleep(shared, &descriptors, timeout);
        needed |= shared.summoned.swap(false, Relaxed);
        let away = mem::replace(&mut calls, shared.calls.load(Relaxed)) == calls || needed;
        // An application that starts operations and stays gets to ring only once in each long watch.
        if !rung && (away || timeout >= WATCH) {
            shared.listening.store(true, Relaxed);
        }
        (descriptors, timeout) = (Descriptors::new(), if rung { KEEN_WATCH } else { WATCH });
        let due = Instant::now() >= chores;
        let engine =
            if due || needed { Some(shared.lock()) } else { away.then(|| shared.try_lock()).flatten() };
        let Some(mut engine) = engine else { continue };
        if due {
            engine.chores(Instant::now());
            chores = Instant::now() + CHORES;
        }
        let mut idle = if away { drive(shared, engine, calls, chores) } else { None };
        if let Some(engine) = &mut idle {
            shared.listening.store(true, Relaxed);
            let next_alarm = engine.ring_alarms(Instant::now());
            let settled = engine.prepare_to_sleep(&mut descriptors);
            timeout = if settled { DOZE } else { SECOND_LOOK }.min(next_alarm.unwrap_or(DOZE));
            needed = engine.is_awaited();
        } else if away {
            timeout = if needed { Duration::ZERO } else { KEEN_WATCH };
        }
    }
}

/// Runs the engine until it is idle, and returns it then; or until the application or the chores want it.
fn drive<'a>(shared: &'a Shared, mut engine: Locked<'a>, calls: u32, until: Instant) -> Option<Locked<'a>> {
    let mut moved_at = None;
    loop {
        let now = Instant::now();
        let moved = engine.sweep();
        let awaited = engine.is_awaited();
        let linger = match awaited {
            true => LINGER,
            false if engine.crowded || engine.tasks.active.is_empty() => Duration::ZERO,
            false => LINGER_ALONE,
        };
        if moved {
            moved_at = Some(now);
        } else if moved_at.is_none_or(|at| now - at >= linger) {
            return Some(engine);
        }
        drop(engine);
        if now >= until || !awaited && shared.calls.load(Relaxed) != calls {
            return None;
        }
        // An application that computes would keep the core for a whole time slice.
        if awaited && !moved {
            thread::yield_now();
        }
        engine = shared.lock();
    }
}

/// Returns whether the application rang.
fn sleep(shared: &Shared, descriptors: &[RawFd], timeout: Duration) -> bool {
    let watch = |descriptor: RawFd| {
        // SAFETY: the transports, which own these descriptors, are dropped only after this thread has ended.
        PollFd::from_borrowed_fd(unsafe { BorrowedFd::borrow_raw(descriptor) }, PollFlags::IN)
    };
    let mut all: SmallVec<[PollFd; 5]> =
        [shared.bell.as_raw_fd()].iter().chain(descriptors).copied().map(watch).collect();
    // After an error the caller looks around and comes back, as after any other wake-up.
    let _ = rustix::event::poll(&mut all, Timespec::try_from(timeout).ok().as_ref());
    !all[0].revents().is_empty() && rustix::io::read(&shared.bell, &mut [0; 8]).is_ok()
}
