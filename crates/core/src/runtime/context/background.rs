//! Finishes closing dropped contexts on threads of their own.
//!
//! A drop cannot tell whether `main` is about to return an error, which waiting for the other ranks would hide.
//! The process's exit can: with status 0 it waits for these threads, and with any other it makes them close by force.

use std::ffi::{c_int, c_void};
use std::pin::Pin;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicU32};
use std::sync::{Once, mpsc};
use std::task::Poll;
use std::thread;
use std::time::{Duration, Instant};

use crate::runtime::{os, wait};

/// How long a failing process lets those threads close by force.
const FORCE_WITHIN: Duration = Duration::from_millis(200);

/// How many threads are closing, and in which process: a forked child has none of its parent's.
static CLOSING: AtomicU32 = AtomicU32::new(0);
static PROCESS: AtomicU32 = AtomicU32::new(0);
static FAILING: AtomicBool = AtomicBool::new(false);

extern "C" fn at_exit(status: c_int, _: *mut c_void) {
    let start = Instant::now();
    FAILING.store(status != 0, SeqCst);
    while PROCESS.load(SeqCst) == std::process::id()
        && CLOSING.load(SeqCst) > 0
        && (status == 0 || start.elapsed() < FORCE_WITHIN)
    {
        thread::sleep(Duration::from_millis(2));
    }
}

pub(super) type Closing = Pin<Box<dyn Future<Output = ()> + Send>>;

/// Runs the rest of a close on a new thread, or gives it back if none can be started.
pub(super) fn finish(closing: Closing) -> Result<(), Closing> {
    struct Counted;
    impl Drop for Counted {
        fn drop(&mut self) {
            CLOSING.fetch_sub(1, SeqCst);
        }
    }

    static REGISTER: Once = Once::new();
    REGISTER.call_once(|| os::at_exit(at_exit));
    let inherited = CLOSING.load(SeqCst);
    if PROCESS.swap(std::process::id(), SeqCst) != std::process::id() {
        CLOSING.fetch_sub(inherited, SeqCst);
    }
    CLOSING.fetch_add(1, SeqCst);
    let (counted, (sender, receiver)) = (Counted, mpsc::channel::<Closing>());
    let body = move || {
        let _counted = counted;
        let Ok(mut closing) = receiver.recv() else { return };
        // A close is polled every few milliseconds, and dropping it closes by force.
        wait::block_on(std::future::poll_fn(|context| match FAILING.load(SeqCst) {
            true => Poll::Ready(()),
            false => closing.as_mut().poll(context),
        }));
    };
    drop(os::without_signals(|| thread::Builder::new().name("allhands-close".into()).spawn(body)));
    sender.send(closing).map_err(|unsent| unsent.0)
}
