//! Regions in shared memory, which the ranks of a host access with loads and stores.
//!
//! A peer checks a region's generation before each access, but may be descheduled between the check and the access.
//! So every mapping of a region is counted, and whichever rank drops the last one frees the pages. A late access
//! then lands in the ended region itself. If a rank dies with a mapping, the pages go with their arena.

use std::collections::HashMap;
use std::io;
use std::ptr::NonNull;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release};
use std::sync::{Arc, Weak};

use crate::arena::{Allocator, Arena, Kind};
use crate::segment::page_size;
use crate::transport::Transport;

/// What precedes a region's bytes, on cache lines of its own.
#[repr(C, align(128))]
struct Header {
    /// Zero before the region is published, and once it has ended.
    generation: AtomicU64,
    len: AtomicU64,
    /// How many [`SharedRegion`]s exist for it, in all processes.
    holders: AtomicU64,
}

/// How far a region's bytes lie from its header. A short region shares its page, and a long one starts on the next.
fn data_offset(len: usize) -> usize {
    if len <= page_size() - size_of::<Header>() { size_of::<Header>() } else { page_size() }
}

/// A region, as its owner or a peer has mapped it. It stays valid when its transport is dropped.
pub struct SharedRegion {
    header: NonNull<Header>,
    bytes: *mut u8,
    arena: Arc<Arena>,
    /// The offset and the length of the part that holds the header and the bytes.
    part: (usize, usize),
}

// SAFETY: the arena keeps the memory mapped, the header is all atomics, and the bytes are given out as a pointer.
unsafe impl Send for SharedRegion {}
// SAFETY: as above.
unsafe impl Sync for SharedRegion {}

impl SharedRegion {
    /// Becomes a holder of the region of `len` bytes at `offset`, if it fits there and `count` has counted us.
    fn hold(
        arena: Arc<Arena>,
        offset: usize,
        len: usize,
        count: impl FnOnce(&Header) -> bool,
    ) -> Option<Self> {
        let part = (offset, len.checked_add(data_offset(len))?);
        let start = arena.range(part.0, part.1).filter(|_| offset.is_multiple_of(page_size()))?;
        let (header, bytes) = (start.cast::<Header>(), start.as_ptr().wrapping_add(data_offset(len)));
        // SAFETY: the header is aligned and mapped, any bytes are a valid one, and all access to this kind of
        // arena tolerates races.
        count(unsafe { header.as_ref() }).then(|| Self { header, bytes, arena, part })
    }

    #[inline(always)]
    fn header(&self) -> &Header {
        // SAFETY: as in `hold`, and the arena stays mapped as long as `self` exists.
        unsafe { self.header.as_ref() }
    }

    /// The first byte. Other processes may write to the bytes at any time, so make no reference to them.
    #[inline(always)]
    pub fn bytes(&self) -> *mut u8 {
        self.bytes
    }

    /// The segment's id and the offset in it, which a peer passes to [`Transport::attach_region`].
    pub fn location(&self) -> (i32, usize) {
        (self.arena.segment().id(), self.part.0)
    }

    /// The generation that the owner has set last.
    #[inline(always)]
    pub fn generation(&self) -> u64 {
        self.header().generation.load(Acquire)
    }

    /// Publishes the region under a generation that no other has had, or ends it with zero.
    pub fn set_generation(&self, generation: u64) {
        self.header().generation.store(generation, Release);
    }
}

impl Drop for SharedRegion {
    fn drop(&mut self) {
        if !self.arena.segment().is_inherited() && self.header().holders.fetch_sub(1, AcqRel) == 1 {
            // SAFETY: this was the part's last holder, and a count of zero admits no new one.
            unsafe { self.arena.release(self.part.0, self.part.1) };
        }
    }
}

/// The arenas of this rank's regions, and those of the regions that it has attached.
pub(crate) struct Regions {
    own: Allocator,
    /// By segment id. Each stays mapped as long as a region in it does.
    attached: HashMap<i32, Weak<Arena>>,
}

impl Regions {
    pub fn new() -> Self {
        Self { own: Allocator::new(Kind::Regions), attached: HashMap::new() }
    }

    fn arena(&mut self, id: i32) -> Option<Arc<Arena>> {
        self.attached.get(&id).and_then(Weak::upgrade).or_else(|| {
            let arena = Arc::new(Arena::attach(Kind::Regions, id).ok()?);
            self.attached.retain(|_, arena| arena.strong_count() > 0);
            self.attached.insert(id, Arc::downgrade(&arena));
            Some(arena)
        })
    }
}

impl Transport {
    /// Makes a region of `len` zeroed bytes, which has no generation yet. Small regions share segments.
    pub fn allocate_region(&mut self, len: usize) -> io::Result<SharedRegion> {
        let (arena, offset) = self.regions.own.allocate(len.saturating_add(data_offset(len)))?;
        let region = SharedRegion::hold(arena, offset, len, |header| {
            header.len.store(len as u64, Relaxed);
            header.holders.store(1, Relaxed);
            true
        });
        Ok(region.expect("the part was allocated for this length"))
    }

    /// Maps a region of this host. `None` unless one with this length and generation is at that location.
    pub fn attach_region(
        &mut self,
        location: (i32, usize),
        len: usize,
        generation: u64,
    ) -> Option<SharedRegion> {
        SharedRegion::hold(self.regions.arena(location.0)?, location.1, len, |header| {
            let one_more = |holders: u64| holders.checked_add(1).filter(|_| holders > 0);
            header.generation.load(Acquire) == generation
                && header.len.load(Relaxed) == len as u64
                && header.holders.fetch_update(Acquire, Relaxed, one_more).is_ok()
        })
    }
}
