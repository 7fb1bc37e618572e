//! The shared state of a rendezvous, from which either side can back out.
//!
//! The sender opens a rendezvous and sends an RTS, and the receiver copies from the sender's memory. The receiver
//! checks after each copy that the rendezvous was still open, so the sender may withdraw at any moment.
//!
//! In a **cooperative copy**, the receiver asks the sender to write the last part by `process_vm_writev`, while it
//! reads the first. The kernel takes the target's `iovec` from shared memory, so once the receiver has set its
//! length to zero, no write can begin.

use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release, SeqCst};

use crate::sync::{AtomicU64, AtomicUsize, fence};

/// How many rendezvous sends may be open from one rank to another.
pub(crate) const OPEN_SENDS: usize = 8;

const CLOSED: u64 = 0;
const OPEN: u64 = 1;
const TAKEN: u64 = 2;
const REFUSED: u64 = 3;
const WRITING: u64 = 4;
const WRITTEN: u64 = 5;

/// A state word holds its transfer's serial number, so that a late update cannot change a later transfer's state.
fn word(serial: u64, state: u64) -> u64 {
    serial << 3 | state
}

/// The state of a rendezvous send.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum SendState {
    /// The receiver is not done.
    Open,
    /// The receiver has all of it.
    Taken,
    /// The kernel would not copy it; the receiver expects the bytes through the queue.
    Refused,
}

#[derive(Default)]
#[repr(transparent)]
pub(crate) struct RendezvousState(AtomicU64);

impl RendezvousState {
    pub fn open(&self, serial: u64) {
        self.0.store(word(serial, OPEN), Release);
    }

    pub fn send_state(&self) -> SendState {
        match self.0.load(Acquire) & 7 {
            TAKEN => SendState::Taken,
            REFUSED => SendState::Refused,
            _ => SendState::Open,
        }
    }

    /// Closes the rendezvous. After this, the sender may change its buffer.
    pub fn withdraw(&self) {
        self.0.swap(CLOSED, Relaxed);
        fence(SeqCst);
    }

    /// Whether the rendezvous is still open, so that the bytes read so far are the ones that were sent.
    pub fn is_open(&self, serial: u64) -> bool {
        fence(SeqCst);
        self.0.load(Relaxed) == word(serial, OPEN)
    }

    pub fn answer(&self, serial: u64, taken: bool) {
        let answer = word(serial, if taken { TAKEN } else { REFUSED });
        // Failure means that the sender has withdrawn, and no longer cares.
        let _ = self.0.compare_exchange(word(serial, OPEN), answer, AcqRel, Relaxed);
    }
}

/// The state of a cooperative copy.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum CopyState {
    /// The sender is writing.
    Writing,
    /// The sender has written its part.
    Written,
    /// The sender has not written its part, and will not.
    Declined,
}

#[derive(Default)]
#[repr(C)]
pub(crate) struct CooperativeCopy {
    state: AtomicU64,
    /// An `iovec` in the receiver's address space.
    pub target: [AtomicUsize; 2],
    /// Where in the message the sender's part begins.
    offset: AtomicUsize,
    /// The thread that writes.
    writer: AtomicUsize,
}

impl CooperativeCopy {
    /// Asks the sender of rendezvous `serial` to write a part. False if it is still writing an earlier one.
    pub fn request(&self, serial: u64, offset: usize, address: usize, len: usize) -> bool {
        if self.state.load(Acquire) & 7 == WRITING {
            return false;
        }
        self.target[0].store(address, Relaxed);
        self.target[1].store(len, Relaxed);
        self.offset.store(offset, Relaxed);
        self.state.store(word(serial, OPEN), Release);
        true
    }

    /// The sender's side: if it has been asked, calls `write` with its part's offset.
    pub fn accept(
        &self,
        serial: u64,
        thread: impl FnOnce() -> usize,
        write: impl FnOnce(usize) -> bool,
    ) -> bool {
        let open = word(serial, OPEN);
        if self.state.load(Relaxed) != open {
            return false;
        }
        self.writer.store(thread(), Relaxed);
        if self.state.compare_exchange(open, word(serial, WRITING), AcqRel, Relaxed).is_err() {
            return false;
        }
        fence(SeqCst);
        let written = write(self.offset.load(Relaxed));
        self.state.store(word(serial, if written { WRITTEN } else { CLOSED }), Release);
        true
    }

    /// Takes the request back unless the sender has accepted it.
    pub fn finish(&self, serial: u64) -> CopyState {
        let mut state = self.state.load(Acquire);
        if state == word(serial, OPEN) {
            state = self.state.compare_exchange(state, CLOSED, AcqRel, Acquire).err().unwrap_or(CLOSED);
        }
        match state & 7 {
            WRITING => CopyState::Writing,
            WRITTEN => CopyState::Written,
            _ => CopyState::Declined,
        }
    }

    /// Empties the target. Returns the thread that may be in the middle of a write, if there is one.
    pub fn cancel(&self, serial: u64) -> Option<usize> {
        self.target[1].store(0, Relaxed);
        fence(SeqCst);
        (self.finish(serial) == CopyState::Writing).then(|| self.writer.load(Relaxed))
    }
}
