//! What the runtime needs from the C library: signal masks, fork and exit handlers, and `poll`.

use std::ffi::{c_int, c_void};
use std::os::fd::{BorrowedFd, RawFd};
use std::sync::Once;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;
use std::{mem, ptr};

use rustix::event::{PollFd, PollFlags, Timespec};
use smallvec::SmallVec;

use crate::log::Level;

static FORKS: AtomicU32 = AtomicU32::new(0);

/// How often this process's ancestors have forked since [`count_forks`] was first called.
#[inline(always)]
pub(super) fn forks() -> u32 {
    FORKS.load(Relaxed)
}

pub(super) fn count_forks() {
    extern "C" fn forked() {
        FORKS.fetch_add(1, Relaxed);
    }
    static REGISTER: Once = Once::new();
    // SAFETY: the handler only changes an atomic, which a forked child may do.
    REGISTER.call_once(|| _ = unsafe { libc::pthread_atfork(None, None, Some(forked)) });
}

/// Has a function called with the exit status when the process exits.
pub(super) fn at_exit(function: extern "C" fn(c_int, *mut c_void)) {
    unsafe extern "C" {
        fn on_exit(function: extern "C" fn(c_int, *mut c_void), argument: *mut c_void) -> c_int;
    }
    // SAFETY: the function is safe to call with any argument, and lives as long as the process.
    unsafe { on_exit(function, ptr::null_mut()) };
}

/// Runs `spawn` with signals blocked, so that the new thread never takes one meant for the application.
pub(super) fn without_signals<T>(spawn: impl FnOnce() -> T) -> T {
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

/// Sleeps until a descriptor is readable, and returns whether `first` is. The others stay open meanwhile.
pub(super) fn poll(first: BorrowedFd, others: &[RawFd], timeout: Duration) -> bool {
    // SAFETY: the transports, which own these descriptors, are dropped only after the progress thread has ended.
    let others = others.iter().map(|&descriptor| unsafe { BorrowedFd::borrow_raw(descriptor) });
    let mut all: SmallVec<[PollFd; 5]> =
        [first].into_iter().chain(others).map(|it| PollFd::from_borrowed_fd(it, PollFlags::IN)).collect();
    // After an error the caller looks around and comes back, as after any other wake-up.
    let _ = rustix::event::poll(&mut all, Timespec::try_from(timeout).ok().as_ref());
    !all[0].revents().is_empty()
}

/// Logs a warning for the engine. A `tracing` subscriber may need a lock that a thread holds while it waits for the
/// engine, such as that of standard output, so it is called from a thread of its own.
pub(super) fn warn_from_thread(line: String) {
    if tracing::dispatcher::has_been_set() {
        drop(without_signals(|| std::thread::Builder::new().spawn(move || Level::Warn.warn(line))));
    } else {
        Level::Warn.warn(line);
    }
}
