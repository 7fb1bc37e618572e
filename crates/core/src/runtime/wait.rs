//! How a thread waits: it spins briefly, yields if ranks outnumber cores, and then sleeps.

use std::cell::Cell;
use std::pin::{Pin, pin};
use std::sync::Arc;
use std::task::{Context, Poll, Wake, Waker};
use std::thread::{self, Thread};
use std::time::{Duration, Instant};

/// How long a rank with a core of its own spins before it offers the core to others.
const SPIN: Duration = Duration::from_micros(50);
/// How long nothing must have happened before a rank sleeps. Waking costs about a twentieth of this.
const AWAKE: Duration = Duration::from_millis(2);
/// One yield can take a whole time slice, so the clock alone would send ranks to sleep too soon.
const LEAST_YIELDS: u32 = 32;

thread_local! {
    static POLLING: Cell<bool> = const { Cell::new(false) };
    static WAKER: Waker = waker_of(thread::current());
}

struct Unpark(Thread);

impl Wake for Unpark {
    fn wake(self: Arc<Self>) {
        self.0.unpark();
    }
}

pub(crate) fn waker_of(thread: Thread) -> Waker {
    Waker::from(Arc::new(Unpark(thread)))
}

/// Measures how long nothing has happened.
#[derive(Default)]
pub(crate) struct Backoff {
    since: Option<Instant>,
    yields: u32,
}

impl Backoff {
    /// Waits a moment, after a look that found nothing. False once it is time to sleep instead.
    pub fn pause(&mut self, oversubscribed: bool) -> bool {
        if oversubscribed && self.yields < LEAST_YIELDS {
            self.yields += 1;
            thread::yield_now();
            return true;
        }
        let idle = self.since.get_or_insert_with(Instant::now).elapsed();
        if oversubscribed || idle > SPIN {
            thread::yield_now();
        }
        idle < AWAKE
    }
}

/// Whether the future that is being polled will be polled again without being woken.
pub(crate) fn is_polling() -> bool {
    POLLING.get()
}

/// Calls `register` with a waker for this thread, and sleeps until it is woken or `limit` has passed, unless that
/// returns a value.
pub(crate) fn sleep<T>(limit: Option<Duration>, register: impl FnOnce(&Waker) -> Poll<T>) -> Poll<T> {
    // While the thread's locals are being destroyed, a fresh waker has to do.
    let waker = WAKER.try_with(Waker::clone).unwrap_or_else(|_| waker_of(thread::current()));
    let outcome = register(&waker);
    if outcome.is_pending() {
        limit.map_or_else(thread::park, thread::park_timeout);
    }
    outcome
}

/// Polls one of this library's futures for a caller that will poll again without being woken.
pub fn poll_once<F: Future + ?Sized>(future: Pin<&mut F>) -> Poll<F::Output> {
    poll_with(future, None)
}

/// It may run inside another poll, from a destructor.
fn poll_with<F: Future + ?Sized>(future: Pin<&mut F>, waker: Option<&Waker>) -> Poll<F::Output> {
    struct Restore(bool);
    impl Drop for Restore {
        fn drop(&mut self) {
            POLLING.set(self.0);
        }
    }
    let _restore = Restore(POLLING.replace(waker.is_none()));
    future.poll(&mut Context::from_waker(waker.unwrap_or(Waker::noop())))
}

/// Runs one of this library's futures on this thread.
pub fn block_on<F: Future>(future: F) -> F::Output {
    block_on_until(pin!(future), None).expect("it has no deadline")
}

/// The same, but it gives `None` once the deadline has passed.
pub fn block_on_until<F: Future + ?Sized>(
    mut future: Pin<&mut F>,
    deadline: Option<Instant>,
) -> Option<F::Output> {
    let mut backoff = Backoff::default();
    let mut awake = true;
    loop {
        let left = deadline.map(|at| at.saturating_duration_since(Instant::now()));
        let outcome = match awake {
            true => poll_once(future.as_mut()),
            false => sleep(left, |waker| poll_with(future.as_mut(), Some(waker))),
        };
        match outcome {
            Poll::Ready(output) => return Some(output),
            Poll::Pending if left == Some(Duration::ZERO) => return None,
            Poll::Pending => awake = awake && backoff.pause(true),
        }
    }
}
