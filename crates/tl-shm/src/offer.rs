//! The states of a single-copy transfer, which either side can back out of.
//!
//! The sender opens an **offer** and the receiver copies from the sender's memory. The receiver checks
//! afterwards that the offer still stood, so the sender may withdraw it at any moment.
//!
//! The receiver may also **invite** the sender to write a part. The kernel reads the place to write to
//! from the invitation itself, so once the receiver has emptied it, no write can begin.

use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release, SeqCst};

use crate::sync::{AtomicU64, AtomicUsize, fence};

/// How many offers may be open from one rank to another.
pub(crate) const OFFERS: usize = 8;

const CLOSED: u64 = 0;
const OPEN: u64 = 1;
const TAKEN: u64 = 2;
const REFUSED: u64 = 3;
const WRITING: u64 = 4;
const WRITTEN: u64 = 5;

/// A state word names its transfer, so that a latecomer cannot change a later one's.
fn word(serial: u64, state: u64) -> u64 {
    serial << 3 | state
}

/// What became of an offer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Outcome {
    /// The receiver is not done.
    Open,
    /// The receiver has all of it.
    Taken,
    /// The kernel would not copy it; the receiver expects the bytes through the queue.
    Refused,
}

#[derive(Default)]
#[repr(transparent)]
pub(crate) struct OfferState(AtomicU64);

impl OfferState {
    pub fn open(&self, serial: u64) {
        self.0.store(word(serial, OPEN), Release);
    }

    pub fn outcome(&self) -> Outcome {
        match self.0.load(Acquire) & 7 {
            TAKEN => Outcome::Taken,
            REFUSED => Outcome::Refused,
            _ => Outcome::Open,
        }
    }

    /// After this, the sender may change the offered bytes.
    pub fn withdraw(&self) {
        self.0.swap(CLOSED, Relaxed);
        fence(SeqCst);
    }

    /// Whether the bytes read so far were the offered ones.
    pub fn stands(&self, serial: u64) -> bool {
        fence(SeqCst);
        self.0.load(Relaxed) == word(serial, OPEN)
    }

    pub fn answer(&self, serial: u64, taken: bool) {
        let answer = word(serial, if taken { TAKEN } else { REFUSED });
        // Failure means that the sender has withdrawn, and no longer cares.
        let _ = self.0.compare_exchange(word(serial, OPEN), answer, AcqRel, Relaxed);
    }
}

/// What became of an invitation.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Help {
    /// The sender is writing.
    Writing,
    /// The sender has written its part.
    Written,
    /// The sender has not written its part, and will not.
    Declined,
}

#[derive(Default)]
#[repr(C)]
pub(crate) struct Invitation {
    state: AtomicU64,
    /// An `iovec` in the receiver's address space.
    pub place: [AtomicUsize; 2],
    /// Where in the offered bytes the sender's part begins.
    offset: AtomicUsize,
    /// The thread that writes.
    writer: AtomicUsize,
}

impl Invitation {
    /// Invites the sender of offer `serial`. False if it is still on an earlier invitation.
    pub fn extend(&self, serial: u64, offset: usize, address: usize, len: usize) -> bool {
        if self.state.load(Acquire) & 7 == WRITING {
            return false;
        }
        self.place[0].store(address, Relaxed);
        self.place[1].store(len, Relaxed);
        self.offset.store(offset, Relaxed);
        self.state.store(word(serial, OPEN), Release);
        true
    }

    /// The sender's side: if it is invited, calls `write` with its part's offset.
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

    /// Takes the invitation back unless the sender has accepted it.
    pub fn settle(&self, serial: u64) -> Help {
        let mut state = self.state.load(Acquire);
        if state == word(serial, OPEN) {
            state = self.state.compare_exchange(state, CLOSED, AcqRel, Acquire).err().unwrap_or(CLOSED);
        }
        match state & 7 {
            WRITING => Help::Writing,
            WRITTEN => Help::Written,
            _ => Help::Declined,
        }
    }

    /// Empties the invitation. Returns the thread that may be in the middle of a write, if there is one.
    pub fn cancel(&self, serial: u64) -> Option<usize> {
        self.place[1].store(0, Relaxed);
        fence(SeqCst);
        (self.settle(serial) == Help::Writing).then(|| self.writer.load(Relaxed))
    }
}
