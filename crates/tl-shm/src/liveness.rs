//! The liveness lock, which tells peers whether a rank is still there.
//!
//! A thread of the owner holds a robust mutex in the segment. When the process ends, in whatever way, the
//! kernel marks the mutex. That needs no descriptor, is not misled by zombies or reused process ids, and works
//! across PID namespaces. A stopped process still holds it.

use std::cell::UnsafeCell;
use std::io;
use std::mem::MaybeUninit;
use std::sync::Arc;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::{Acquire, Release};

use allhands_transport::PeerState;

use crate::layout::layout;
use crate::segment::Segment;

/// The holder's thread id in a robust futex. The kernel clears it when the holder dies.
const HOLDER: u32 = 0x3fff_ffff;
/// The bit that the kernel sets then.
const OWNER_DIED: u32 = 0x4000_0000;

#[repr(C)]
pub(crate) struct Liveness {
    mutex: UnsafeCell<libc::pthread_mutex_t>,
    closing: AtomicU32,
    closed: AtomicU32,
}

impl Liveness {
    fn futex(&self) -> u32 {
        // SAFETY: the C library keeps the futex in the mutex's first word, which `hold` checks, and changes
        // it only atomically.
        unsafe { AtomicU32::from_ptr(self.mutex.get().cast()) }.load(Acquire)
    }

    fn holder(&self) -> u32 {
        self.futex() & HOLDER
    }

    /// Whether the owner can no longer touch any peer's segment. Unlocking the mutex does not show that, since the
    /// owner's other threads may still use the transport.
    pub fn has_ended(&self) -> bool {
        self.closed.load(Acquire) != 0 || self.futex() & OWNER_DIED != 0
    }

    /// Says that the transport has been dropped.
    pub fn close(&self) {
        self.closed.store(1, Release);
    }

    pub fn peer_state(&self) -> PeerState {
        match (self.holder() != 0, self.closing.load(Acquire) != 0) {
            (true, false) => PeerState::Up,
            (true, true) => PeerState::Closing,
            (false, true) => PeerState::Closed,
            (false, false) => PeerState::Dead,
        }
    }

    pub fn announce_close(&self) {
        self.closing.store(1, Release);
    }
}

/// A transport's liveness lock, which one thread of its owner is to hold.
pub struct LivenessLock(pub(crate) Arc<Segment>);

impl LivenessLock {
    /// Holds the lock while `body` runs, which is told whether locking worked.
    pub fn hold(self, body: impl FnOnce(io::Result<()>)) {
        struct Held<'a>(&'a Liveness);
        impl Drop for Held<'_> {
            fn drop(&mut self) {
                // SAFETY: this thread locked the mutex, and the segment is still attached.
                unsafe { libc::pthread_mutex_unlock(self.0.mutex.get()) };
            }
        }

        let liveness = &layout(&self.0).control.liveness.0;
        let mut attributes = MaybeUninit::uninit();
        // SAFETY: the attributes are initialised before use. There is one `LivenessLock` for a segment, so the
        // mutex is initialised once, and nobody else ever locks it.
        let locked = unsafe {
            libc::pthread_mutexattr_init(attributes.as_mut_ptr());
            libc::pthread_mutexattr_setpshared(attributes.as_mut_ptr(), libc::PTHREAD_PROCESS_SHARED);
            libc::pthread_mutexattr_setrobust(attributes.as_mut_ptr(), libc::PTHREAD_MUTEX_ROBUST);
            libc::pthread_mutex_init(liveness.mutex.get(), attributes.as_ptr()) == 0
                && libc::pthread_mutex_lock(liveness.mutex.get()) == 0
        };
        let _held = locked.then(|| Held(liveness));
        let is_held = locked && liveness.holder() == rustix::thread::gettid().as_raw_nonzero().get() as u32;
        body(if is_held { Ok(()) } else { Err(io::Error::other("this system has no robust mutexes")) });
    }
}
