//! The table in a rank's segment that tells its peers which inbox is theirs.
//!
//! It also says when a slot can be reused. A rank touches a peer's inbox and chunks only while its own directory
//! lists that peer. Inserting and removing both end with a fence, so if one rank removes a peer while that peer
//! inserts the rank, at least one of them sees what the other did.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU16, AtomicU32, AtomicU64, fence};

use crate::layout::PEERS;

/// Enough that the random ids of a host's ranks seldom have the same hint.
const HINTS: usize = 4 * PEERS;

#[repr(C)]
pub(crate) struct Directory {
    /// How often a peer has been inserted.
    serial: AtomicU32,
    /// One more than the highest slot that was ever used.
    len: AtomicU32,
    pub entries: [Entry; PEERS],
    /// By a peer's id, the slot that a search tries first.
    hints: [AtomicU16; HINTS],
}

/// Describes the inbox of the same index.
#[repr(C, align(16))]
pub(crate) struct Entry {
    /// The peer's context id, or zero.
    id: AtomicU64,
    /// The directory's serial when the peer was inserted.
    serial: AtomicU32,
    /// Whether the owner can read the peer's memory by cross-memory attach.
    pub readable: AtomicBool,
    /// Set by the peer before its first message, so that the owner need not touch unused inboxes.
    pub used: AtomicBool,
    /// Set by the peer when it detaches the owner.
    pub detached: AtomicBool,
}

/// Where a directory lists a context. If the context is removed and inserted again, even in the same slot, its listing
/// differs.
#[derive(Clone, Copy)]
pub(crate) struct Listing {
    pub slot: usize,
    id: u64,
    serial: u32,
}

impl Directory {
    /// Gives a free slot to a peer. Only the owner calls this.
    pub fn insert(&self, slot: usize, id: u64, readable: bool) {
        let (entry, serial) = (&self.entries[slot], self.serial.load(Relaxed).wrapping_add(1));
        entry.serial.store(serial, Release);
        entry.readable.store(readable, Relaxed);
        entry.detached.store(false, Relaxed);
        entry.id.store(id, Release);
        self.hints[id as usize % HINTS].store(slot as u16, Relaxed);
        self.len.fetch_max(slot as u32 + 1, Relaxed);
        self.serial.store(serial, Release);
        fence(SeqCst);
    }

    /// Unlists the peer in this slot, which tells it that the owner no longer touches its inboxes or chunks.
    pub fn remove(&self, slot: usize) {
        self.entries[slot].id.store(0, Release);
        fence(SeqCst);
    }

    /// Changes whenever a peer is inserted, so a search that has failed need not be repeated until then.
    pub fn serial(&self) -> u32 {
        self.serial.load(Acquire)
    }

    /// Looks up a context, usually in constant time if it is listed.
    pub fn find(&self, id: u64) -> Option<Listing> {
        let hint = usize::from(self.hints[id as usize % HINTS].load(Relaxed));
        let mut slots = std::iter::once(hint).chain(0..self.len.load(Relaxed) as usize);
        let slot = slots.find(|&slot| self.entries[slot].id.load(Acquire) == id)?;
        Some(Listing { slot, id, serial: self.entries[slot].serial.load(Acquire) })
    }

    /// Whether what [`find`](Self::find) returned is still so.
    pub fn lists(&self, listing: Listing) -> bool {
        let entry = &self.entries[listing.slot];
        entry.id.load(Acquire) == listing.id && entry.serial.load(Acquire) == listing.serial
    }
}
