//! The application's buffers in shared memory, which peers read with no staging and no system call.
//!
//! Peers only read them, since a plain store could not be withdrawn.

use std::collections::BTreeMap;
use std::collections::btree_map::Entry;
use std::io;
use std::ptr::NonNull;
use std::sync::Arc;

use allhands_transport::Link;

use crate::arena::{Arena, Kind};
use crate::transport::Transport;

/// Zeroed memory, aligned to a page. It stays valid when its transport is dropped.
#[derive(Debug)]
pub struct SharedBuffer {
    arena: Arc<Arena>,
    offset: usize,
    len: usize,
}

impl SharedBuffer {
    /// The first byte.
    pub fn base(&self) -> NonNull<u8> {
        // SAFETY: the buffer is a part of the segment.
        unsafe { self.arena.segment().base().add(self.offset) }
    }
}

impl Drop for SharedBuffer {
    fn drop(&mut self) {
        if !self.arena.segment().is_inherited() {
            // SAFETY: the part is ours. A peer that is still copying from it discards what it gets, since the
            // rendezvous has been withdrawn.
            unsafe { self.arena.release(self.offset, self.len) };
        }
    }
}

impl Transport {
    /// Makes a buffer that peers can read in place. Small buffers share segments.
    pub fn allocate(&mut self, len: usize) -> io::Result<SharedBuffer> {
        self.buffers.allocate(len).map(|(arena, offset)| SharedBuffer { arena, offset, len })
    }
}

/// The arenas of peers' buffers that this rank has mapped, by segment id.
#[derive(Default)]
pub(crate) struct Attached(BTreeMap<i32, (Link, Arena)>);

impl Attached {
    /// The local address of a range of a peer's segment `id`, which stays mapped until it is removed from here.
    pub fn locate(&mut self, owner: Link, id: i32, offset: usize, len: usize) -> io::Result<*const u8> {
        let (_, arena) = match self.0.entry(id) {
            Entry::Occupied(entry) => entry.into_mut(),
            Entry::Vacant(entry) => entry.insert((owner, Arena::attach(Kind::Buffers, id)?)),
        };
        Ok(arena.range(offset, len).ok_or(io::ErrorKind::InvalidData)?.as_ptr())
    }

    /// Unmaps the arenas in which their owners have no buffers left.
    pub fn remove_retired(&mut self) {
        self.0.retain(|_, (_, arena)| !arena.is_retired());
    }

    /// Unmaps all arenas of one peer.
    pub fn remove_peer(&mut self, peer: Link) {
        self.0.retain(|_, (owner, _)| *owner != peer);
    }
}
