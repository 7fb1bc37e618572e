//! Tells peers whether a rank is still there.
//!
//! A thread of the owner holds a robust mutex in the segment. When the process ends, in whatever way, the
//! kernel marks the mutex. That needs no descriptor, sees through zombies and reused process ids, and works
//! across PID namespaces. A stopped process still holds it.

use std::cell::UnsafeCell;
use std::io;
use std::mem::MaybeUninit;
use std::sync::Arc;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::{Acquire, Release};

use crate::segment::Segment;
use crate::transport::layout;

/// The holder's thread id in a robust futex. The kernel clears it when the holder dies.
const HOLDER: u32 = 0x3fff_ffff;

/// How a peer stands.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Standing {
    /// It runs, or is stopped.
    Here,
    /// It is closing, and starts no more operations.
    Leaving,
    /// It has closed.
    Left,
    /// Its process ended without closing.
    Dead,
}

#[repr(C)]
pub(crate) struct Beacon {
    mutex: UnsafeCell<libc::pthread_mutex_t>,
    leaving: AtomicU32,
}

impl Beacon {
    fn holder(&self) -> u32 {
        // SAFETY: the C library keeps the futex in the mutex's first word, which `hold` checks, and changes
        // it only atomically.
        unsafe { AtomicU32::from_ptr(self.mutex.get().cast()) }.load(Acquire) & HOLDER
    }

    pub fn standing(&self) -> Standing {
        match (self.holder() != 0, self.leaving.load(Acquire) != 0) {
            (true, false) => Standing::Here,
            (true, true) => Standing::Leaving,
            (false, true) => Standing::Left,
            (false, false) => Standing::Dead,
        }
    }

    pub fn leave(&self) {
        self.leaving.store(1, Release);
    }
}

/// The right to show that a transport's owner is alive.
pub struct Presence(pub(crate) Arc<Segment>);

impl Presence {
    /// Shows the owner as present while `body` runs, which is told whether that worked.
    pub fn hold(self, body: impl FnOnce(io::Result<()>)) {
        struct Held<'a>(&'a Beacon);
        impl Drop for Held<'_> {
            fn drop(&mut self) {
                // SAFETY: this thread locked the mutex, and the segment is still attached.
                unsafe { libc::pthread_mutex_unlock(self.0.mutex.get()) };
            }
        }

        let beacon = &layout(&self.0).front.beacon.0;
        let mut attributes = MaybeUninit::uninit();
        // SAFETY: the attributes are initialised before use. There is one `Presence` for a segment, so the
        // mutex is initialised once, and nobody else ever locks it.
        let locked = unsafe {
            libc::pthread_mutexattr_init(attributes.as_mut_ptr());
            libc::pthread_mutexattr_setpshared(attributes.as_mut_ptr(), libc::PTHREAD_PROCESS_SHARED);
            libc::pthread_mutexattr_setrobust(attributes.as_mut_ptr(), libc::PTHREAD_MUTEX_ROBUST);
            libc::pthread_mutex_init(beacon.mutex.get(), attributes.as_ptr()) == 0
                && libc::pthread_mutex_lock(beacon.mutex.get()) == 0
        };
        let _held = locked.then(|| Held(beacon));
        let shown = locked && beacon.holder() == rustix::thread::gettid().as_raw_nonzero().get() as u32;
        body(if shown { Ok(()) } else { Err(io::Error::other("this system has no robust mutexes")) });
    }
}
