//! What lies where in a rank's segment. Pages are touched only when used, so the reserve costs nothing.

use std::sync::atomic::{AtomicU32, AtomicU64};

use crate::offer::{Invitation, OFFERS, OfferState};
use crate::presence::Beacon;
use crate::queue::Queue;

/// The most local peers that a context can have.
pub(crate) const PEERS: usize = 2048;
/// The most bytes in one message of the small tier.
pub const CHUNK: usize = 32 << 10;
/// The most chunks that a rank can have in flight.
pub(crate) const CHUNKS: usize = 1024;

/// A value on cache lines of its own.
#[repr(C, align(128))]
pub(crate) struct Apart<T>(pub T);

#[repr(C)]
pub(crate) struct Layout {
    pub front: Front,
    pub inboxes: [Inbox; PEERS],
    pub chunks: [Chunk; CHUNKS],
}

#[repr(C, align(4096))]
pub(crate) struct Front {
    /// The owner's random id, which proves that a peer attached the right segment.
    pub id: AtomicU64,
    /// How many entries of the directory are filled.
    pub peers: AtomicU32,
    /// Set while the owner sleeps and wants its doorbell rung.
    pub asleep: Apart<AtomicU32>,
    pub beacon: Apart<Beacon>,
    pub directory: [Entry; PEERS],
}

/// Says whose the inbox of the same index is.
#[repr(C)]
pub(crate) struct Entry {
    pub id: AtomicU64,
    /// Whether the owner can read that peer's memory.
    pub readable: AtomicU32,
    /// Set by the peer before its first message, so that the owner need not touch unused inboxes.
    pub used: AtomicU32,
}

/// All that one peer sends to the owner.
#[repr(C, align(4096))]
pub(crate) struct Inbox {
    pub queue: Queue,
    pub offers: [OfferState; OFFERS],
    pub invitation: Invitation,
}

/// The padding keeps the starts of chunks from competing for one cache set.
#[repr(C, align(128))]
pub(crate) struct Chunk(std::cell::UnsafeCell<[u8; CHUNK + 256]>);

impl Chunk {
    pub fn bytes(&self) -> *mut u8 {
        self.0.get().cast()
    }
}

const _: () = assert!(size_of::<Inbox>() == 4096);
