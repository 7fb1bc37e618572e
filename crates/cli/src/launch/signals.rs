//! Signals, received as values instead of by handlers.

use std::mem::MaybeUninit;
use std::time::Duration;
use std::{io, ptr};

use rustix::process::Signal;

/// The signals that ask a job to end.
pub const ENDING: [Signal; 4] = [Signal::HUP, Signal::INT, Signal::QUIT, Signal::TERM];
/// What the supervisor gets when the launcher dies.
pub const ORPHANED: Signal = Signal::POWER;

/// Blocks signals on the calling thread, and on threads that it spawns, until it is dropped.
pub struct Signals {
    caught: libc::sigset_t,
    previous: libc::sigset_t,
}

pub struct Caught {
    pub signal: Signal,
    /// False for SIGCHLD and [`ORPHANED`], and for Ctrl-C and Ctrl-\\ at the terminal, which reach the ranks directly.
    pub needs_forwarding: bool,
}

impl Signals {
    pub fn catch() -> io::Result<Signals> {
        // What the user has set to be ignored, as `nohup` does, stays so.
        let forwarded = ENDING.into_iter().chain([Signal::USR1, Signal::USR2]).filter(|&s| !is_ignored(s));
        let caught = set_of(forwarded.chain([Signal::CHILD, ORPHANED]));
        let mut previous = set_of([]);
        // SAFETY: both sets are initialised, and the default action needs no handler.
        let error = unsafe {
            // If SIGCHLD were ignored, the kernel would discard the children's statuses.
            libc::signal(libc::SIGCHLD, libc::SIG_DFL);
            libc::pthread_sigmask(libc::SIG_BLOCK, &caught, &mut previous)
        };
        if error == 0 { Ok(Signals { caught, previous }) } else { Err(io::Error::from_raw_os_error(error)) }
    }

    /// Waits for a signal, at most for `timeout`.
    pub fn next(&self, timeout: Option<Duration>) -> io::Result<Option<Caught>> {
        let timeout =
            timeout.map(|t| libc::timespec { tv_sec: t.as_secs() as _, tv_nsec: t.subsec_nanos() as _ });
        let timeout = timeout.as_ref().map_or(ptr::null(), ptr::from_ref);
        let mut info = MaybeUninit::<libc::siginfo_t>::zeroed();
        // SAFETY: the set is initialised, `info` is writable, and `timeout` is null or points to a live value.
        let number = unsafe { libc::sigtimedwait(&self.caught, info.as_mut_ptr(), timeout) };
        let Some(signal) = Signal::from_named_raw(number) else {
            let error = io::Error::last_os_error();
            let is_transient = matches!(error.kind(), io::ErrorKind::WouldBlock | io::ErrorKind::Interrupted);
            return if is_transient { Ok(None) } else { Err(error) };
        };
        // SAFETY: all zeros is a valid `siginfo_t`, and the kernel has filled it in since.
        let from_kernel = unsafe { info.assume_init() }.si_code == libc::SI_KERNEL;
        let from_key = from_kernel && [Signal::INT, Signal::QUIT].contains(&signal);
        Ok(Some(Caught {
            signal,
            needs_forwarding: !from_key && ![Signal::CHILD, ORPHANED].contains(&signal),
        }))
    }
}

impl Drop for Signals {
    fn drop(&mut self) {
        set_mask(&self.previous);
    }
}

/// Lets all signals through. It is safe between `fork` and `exec`.
pub fn unblock_all() {
    set_mask(&set_of([]));
}

fn set_mask(mask: &libc::sigset_t) {
    // SAFETY: the set is initialised, and the old mask is not asked for.
    unsafe { libc::pthread_sigmask(libc::SIG_SETMASK, mask, ptr::null_mut()) };
}

fn set_of(signals: impl IntoIterator<Item = Signal>) -> libc::sigset_t {
    let mut set = MaybeUninit::zeroed();
    // SAFETY: `sigemptyset` initialises the set, and a `Signal` is a valid number.
    unsafe {
        libc::sigemptyset(set.as_mut_ptr());
        for signal in signals {
            libc::sigaddset(set.as_mut_ptr(), signal.as_raw());
        }
        set.assume_init()
    }
}

fn is_ignored(signal: Signal) -> bool {
    let mut action = MaybeUninit::<libc::sigaction>::zeroed();
    // SAFETY: with no new action the call only fills in `action`, for which all zeros is valid too.
    unsafe {
        libc::sigaction(signal.as_raw(), ptr::null(), action.as_mut_ptr());
        action.assume_init().sa_sigaction == libc::SIG_IGN
    }
}
