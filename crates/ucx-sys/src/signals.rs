//! Undoes what loading UCX does to signals: it takes SIGHUP and, in 1.13, the fault signals and the
//! loading thread's alternate stack.

use std::ffi::c_int;
use std::{mem, ptr};

/// The handlers of the standard signals, and this thread's alternate stack.
pub(crate) struct Signals {
    actions: Vec<(c_int, libc::sigaction)>,
    stack: libc::stack_t,
}

impl Signals {
    pub(crate) fn save() -> Self {
        // SAFETY: all zeroes is a valid `stack_t`, and a null first argument only reads the setting.
        let stack = unsafe {
            let mut stack = mem::zeroed();
            libc::sigaltstack(ptr::null(), &mut stack);
            stack
        };
        Self { actions: (1..32).map(|signal| (signal, action(signal))).collect(), stack }
    }

    /// The signals whose handlers have been replaced since [`Signals::save`].
    pub(crate) fn taken(&self) -> impl Iterator<Item = c_int> {
        self.replaced().map(|(signal, _)| *signal)
    }

    pub(crate) fn restore(&self) {
        for (signal, saved) in self.replaced() {
            // SAFETY: this is the action that the application had installed.
            unsafe { libc::sigaction(*signal, saved, ptr::null_mut()) };
        }
        // SAFETY: this is the stack that the thread had, or the marker for none.
        unsafe { libc::sigaltstack(&self.stack, ptr::null_mut()) };
    }

    fn replaced(&self) -> impl Iterator<Item = &(c_int, libc::sigaction)> {
        self.actions.iter().filter(|(signal, saved)| action(*signal).sa_sigaction != saved.sa_sigaction)
    }
}

fn action(signal: c_int) -> libc::sigaction {
    // SAFETY: all zeroes is a valid `sigaction`, and a null second argument only reads the setting.
    unsafe {
        let mut action = mem::zeroed();
        libc::sigaction(signal, ptr::null(), &mut action);
        action
    }
}
