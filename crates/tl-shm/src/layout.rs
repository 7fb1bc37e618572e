//! The layout of a rank's segment. Only the pages that are touched take memory.
//!
//! It starts with a [`Layout`], which every local peer maps. An inbox for each peer follows, of which a peer maps only
//! its own. So a peer takes less than 8 MiB of address space.

use std::io;
use std::ops::Range;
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
pub(crate) const CHUNKS: usize = 240;
/// The length of a segment.
pub(crate) const SEGMENT: usize = size_of::<Layout>() + PEERS * size_of::<Inbox>();

/// A value on cache lines of its own.
#[repr(C, align(128))]
pub(crate) struct CachePadded<T>(pub T);

#[repr(C)]
pub(crate) struct Layout {
    pub control: Control,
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

/// The start of a rank's segment.
#[inline]
pub(crate) fn layout(segment: &Segment) -> &Layout {
    debug_assert!(segment.size() >= size_of::<Layout>());
    // SAFETY: callers pass a rank's segment or what `attach_layout` has mapped of it, which start on a page. Zeroes are
    // a valid `Layout`, and all of it is atomics or cells.
    unsafe { segment.base().cast().as_ref() }
}

/// Maps the [`Layout`] of a peer's segment.
pub(crate) fn attach_layout(id: i32) -> io::Result<Segment> {
    Segment::attach_part(id, SEGMENT, 0..size_of::<Layout>())
}

#[inline(always)]
fn inbox_range(slot: usize) -> Range<usize> {
    assert!(slot < PEERS);
    let start = size_of::<Layout>() + slot * size_of::<Inbox>();
    start..start + size_of::<Inbox>()
}

/// Where an inbox lies in this rank's own segment.
#[inline(always)]
pub(crate) fn inbox_place(segment: &Segment, slot: usize) -> *mut Inbox {
    segment.base().as_ptr().wrapping_add(inbox_range(slot).start).cast()
}

/// An inbox in this rank's own segment.
#[inline(always)]
pub(crate) fn inbox(segment: &Segment, slot: usize) -> &Inbox {
    debug_assert_eq!(segment.size(), SEGMENT);
    // SAFETY: callers pass a whole segment, in which the slot lies aligned. Zeroes are a valid `Inbox`, and all of it
    // is atomics or cells.
    unsafe { &*inbox_place(segment, slot) }
}

/// This rank's inbox in a peer's segment.
pub(crate) struct Outbox(Segment);

impl Outbox {
    pub fn attach(segment: i32, slot: usize) -> io::Result<Self> {
        Segment::attach_part(segment, SEGMENT, inbox_range(slot)).map(Self)
    }

    #[inline(always)]
    pub fn inbox(&self) -> &Inbox {
        // SAFETY: the mapping is that of one inbox, which is valid as in `inbox`.
        unsafe { self.0.base().cast().as_ref() }
    }
}
