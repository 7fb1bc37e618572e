//! The layout of a rank's segment. Only the pages that are touched take memory.

use std::sync::atomic::{AtomicU32, AtomicU64};

use crate::directory::Directory;
use crate::handshake::{CooperativeCopy, OPEN_SENDS, RendezvousState};
use crate::liveness::Liveness;
use crate::queue::Queue;
use crate::segment::Segment;

/// The most local peers that a context can have at a time.
pub(crate) const PEERS: usize = 2048;
/// The most bytes in one eager message.
pub const CHUNK: usize = 32 << 10;
/// The most chunks that a rank can have in flight.
pub(crate) const CHUNKS: usize = 1024;

/// A value on cache lines of its own.
#[repr(C, align(128))]
pub(crate) struct CachePadded<T>(pub T);

#[repr(C)]
pub(crate) struct Layout {
    pub control: Control,
    pub inboxes: [Inbox; PEERS],
    pub chunks: [Chunk; CHUNKS],
}

/// What the owner publishes to all its peers.
#[repr(C, align(4096))]
pub(crate) struct Control {
    /// The owner's random id, which proves that a peer attached the right segment.
    pub id: AtomicU64,
    /// Set while the owner sleeps and wants its doorbell rung.
    pub asleep: CachePadded<AtomicU32>,
    pub liveness: CachePadded<Liveness>,
    pub directory: Directory,
}

/// All that one peer sends to the owner.
#[repr(C, align(4096))]
pub(crate) struct Inbox {
    pub queue: Queue,
    pub rendezvous: [RendezvousState; OPEN_SENDS],
    pub cooperative: CooperativeCopy,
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

/// The contents of a rank's segment.
#[inline]
pub(crate) fn layout(segment: &Segment) -> &Layout {
    debug_assert_eq!(segment.size(), size_of::<Layout>());
    // SAFETY: callers pass segments of this size, which start on a page. Zeroes are a valid `Layout`, and all
    // of it is atomics or cells.
    unsafe { segment.base().cast().as_ref() }
}
