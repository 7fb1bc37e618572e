//! The progress thread, which acts for a rank whose application is away.
//!
//! While the application makes calls, this thread only watches a counter, and takes the lock for a moment at each
//! watchdog tick. So the hot path reads no clock. Once the counter stands still, the thread runs the engine, and
//! sleeps on the transports' descriptors whenever there is nothing to do.

use std::os::fd::{AsFd, RawFd};
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::{Arc, mpsc};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};
use std::{io, mem};

use smallvec::SmallVec;

use super::lock::{Locked, Shared};
use super::os;
use super::status::StatusServer;
use crate::fabric::LivenessLock;
use crate::foreign::contain;

/// How often the progress thread looks whether the application has gone away.
const WATCH: Duration = Duration::from_millis(4);
/// The same, just after the application has left operations running.
const WATCH_CLOSELY: Duration = Duration::from_micros(250);
/// The longest sleep while the application is away.
const LONGEST_SLEEP: Duration = Duration::from_millis(10);
/// Once nothing has happened for this long, the thread sleeps from one tick to the next instead.
const QUIET_AFTER: Duration = Duration::from_millis(100);
/// The sleep after asking peers for a wake-up. A peer that has just missed the request has sent its message by then.
const SECOND_LOOK: Duration = Duration::from_micros(200);
/// How long the progress thread goes on looking after something has happened, while a thread waits for it.
const LINGER: Duration = Duration::from_micros(100);
/// The same while the application is at other work. It covers a peer's next piece, which saves a wake-up for each.
const LINGER_ALONE: Duration = Duration::from_micros(20);
/// Within a host it also covers the time that the peer's thread needs to wake. Else the two take turns to sleep.
const LINGER_ALONE_ON_HOST: Duration = Duration::from_micros(200);
/// The time between watchdog ticks, and so the precision of deadlines.
const TICK: Duration = Duration::from_millis(25);

type Descriptors = SmallVec<[RawFd; 4]>;

pub(crate) struct ProgressThread {
    shared: Arc<Shared>,
    thread: Option<JoinHandle<()>>,
}

impl ProgressThread {
    /// Starts the thread. The inner result says whether it holds the liveness lock, which local peers watch.
    pub fn start(shared: &Arc<Shared>, liveness: Option<LivenessLock>) -> io::Result<(Self, io::Result<()>)> {
        let (report, held) = mpsc::channel();
        let engine = Arc::clone(shared);
        let wait_for_it = liveness.is_some();
        // If the status socket cannot be bound, only `allhands status` is lost.
        let mut status = StatusServer::bind(shared.lock().subsystems().fabric.id()).ok();
        let body = move || {
            let mut run = |result| {
                let _ = report.send(result);
                // Other ranks depend on this thread, even after a panic in the engine.
                while !contain(|| serve(&engine, &mut status)) {}
            };
            match liveness {
                Some(liveness) => liveness.hold(run),
                None => run(Ok(())),
            }
        };
        let thread = os::without_signals(|| thread::Builder::new().name("allhands".into()).spawn(body))?;
        let held = if wait_for_it { held.recv().map_err(io::Error::other)? } else { Ok(()) };
        Ok((Self { shared: Arc::clone(shared), thread: Some(thread) }, held))
    }

    pub fn is_this_thread(&self) -> bool {
        self.thread.as_ref().is_some_and(|it| it.thread().id() == thread::current().id())
    }
}

impl Drop for ProgressThread {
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

fn serve(shared: &Shared, status: &mut Option<StatusServer>) {
    let mut calls = shared.calls.load(Relaxed);
    let mut next_tick = Instant::now() + TICK;
    let (mut descriptors, mut timeout) = (Descriptors::new(), WATCH);
    let (mut needed, mut moved_at) = (false, Instant::now());
    while !shared.stopping.load(Acquire) {
        let rung = os::poll(shared.doorbell.as_fd(), &descriptors, timeout)
            && rustix::io::read(&shared.doorbell, &mut [0; 8]).is_ok();
        needed |= shared.handed_over.swap(false, Relaxed);
        if let Some(left_at) = rung.then(|| shared.left_at.lock().take()).flatten() {
            // This thread may have preempted the application, which would then only seem to have stopped calling.
            thread::yield_now();
            calls = left_at;
        }
        let away = mem::replace(&mut calls, shared.calls.load(Relaxed)) == calls || needed;
        // An application that keeps making calls may wake this thread only once in each `WATCH`.
        if !rung && (away || timeout >= WATCH) {
            shared.listening.store(true, Relaxed);
        }
        (descriptors, timeout) = (Descriptors::new(), if rung { WATCH_CLOSELY } else { WATCH });
        let due = Instant::now() >= next_tick;
        if due && let Some(status) = status {
            status.serve(shared);
        }
        let engine =
            if due || needed { Some(shared.lock()) } else { away.then(|| shared.try_lock()).flatten() };
        let Some(mut engine) = engine else { continue };
        if due {
            allhands_cuda::forget_host_addresses();
            engine.tick(Instant::now());
            engine.fire_timers(Instant::now());
            next_tick = Instant::now() + TICK;
        }
        let mut idle = if away { drive(shared, engine, calls, next_tick, &mut moved_at) } else { None };
        // An application that has gone away once may ring again, even if it has come back before the work was done.
        if away {
            shared.listening.store(true, Relaxed);
        }
        if let Some(engine) = &mut idle {
            let now = Instant::now();
            let next_timer = engine.fire_timers(now);
            timeout = match engine.prepare_to_sleep(&mut descriptors) {
                false => SECOND_LOOK,
                true if now - moved_at < QUIET_AFTER => LONGEST_SLEEP,
                true => next_tick.saturating_duration_since(now),
            }
            .min(next_timer.unwrap_or(TICK));
            needed = engine.is_awaited();
        } else if away {
            timeout = if needed { Duration::ZERO } else { WATCH_CLOSELY };
        }
    }
}

/// Runs the engine until it is idle, and returns it then; or until the application or the next tick wants it.
fn drive<'a>(
    shared: &'a Shared,
    mut engine: Locked<'a>,
    calls: u32,
    until: Instant,
    moved_at: &mut Instant,
) -> Option<Locked<'a>> {
    loop {
        let now = Instant::now();
        let moved = engine.sweep();
        let awaited = engine.is_awaited();
        let linger = match awaited {
            true => LINGER,
            false if engine.base().oversubscribed || engine.subsystems().coll.len() == 0 => Duration::ZERO,
            false if engine.subsystems().fabric.has_network() => LINGER_ALONE,
            false => LINGER_ALONE_ON_HOST,
        };
        if moved {
            *moved_at = now;
        } else if now - *moved_at >= linger {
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
