//! The allocator by which small buffers and regions share segments, of which a host usually allows only 4,096.
//!
//! An **arena** is a segment with one page of header and then **parts**, which are whole pages. Parts are handed
//! out in order and never twice, so each is zeroed, and a peer that is late to notice the end of one cannot touch
//! another through it. The pages of a freed part go back to the kernel, and an arena goes with its last part.

use std::collections::BTreeMap;
use std::io;
use std::ptr::NonNull;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Weak};

use crate::segment::{Segment, page_size};

/// The size of a rank's first arenas. It doubles with every second one that is alive, so that they stay few.
const FIRST_SIZE: usize = 4 << 20;
/// How often the size doubles at most, which makes 1 GiB. Only the pages that are touched take memory.
const DOUBLINGS: usize = 8;

/// What an arena holds. The two are kept apart because peers write to regions, but must never write to buffers.
#[derive(Clone, Copy)]
#[repr(u64)]
pub(crate) enum Kind {
    Buffers = u64::from_be_bytes(*b"ahbuffer"),
    Regions = u64::from_be_bytes(*b"ahregion"),
}

#[repr(C)]
struct Header {
    kind: AtomicU64,
    /// Set once the owner has dropped all parts.
    retired: AtomicU64,
}

/// An arena, as its owner or a peer has mapped it.
#[derive(Debug)]
pub(crate) struct Arena {
    segment: Segment,
    owned: bool,
}

impl Arena {
    fn create(kind: Kind, segment: Segment) -> Self {
        let arena = Self { segment, owned: true };
        arena.header().kind.store(kind as u64, Relaxed);
        arena
    }

    /// Maps a peer's arena.
    pub fn attach(kind: Kind, id: i32) -> io::Result<Self> {
        let arena = Self { segment: Segment::attach_whole(id)?, owned: false };
        let is_arena = arena.header().kind.load(Relaxed) == kind as u64;
        is_arena.then_some(arena).ok_or_else(|| io::Error::other("the segment holds something else"))
    }

    fn header(&self) -> &Header {
        // SAFETY: every mapping has at least one page, and the header is all atomics.
        unsafe { self.segment.base().cast().as_ref() }
    }

    pub fn segment(&self) -> &Segment {
        &self.segment
    }

    /// Whether the owner is done with it, so that peers should unmap it.
    pub fn is_retired(&self) -> bool {
        self.header().retired.load(Relaxed) != 0
    }

    /// The address of a range, if it lies after the header and within the segment.
    pub fn range(&self, offset: usize, len: usize) -> Option<NonNull<u8>> {
        let fits = offset >= page_size() && offset.checked_add(len)? <= self.segment.size();
        // SAFETY: the offset lies within the mapping.
        fits.then(|| unsafe { self.segment.base().add(offset) })
    }

    /// Gives the pages of a part back to the kernel, in every process that has mapped them.
    ///
    /// # Safety
    /// The range is a part of this arena's, this is not a forked child, and nothing holds a reference to its bytes.
    pub unsafe fn release(&self, offset: usize, len: usize) {
        // SAFETY: the range is mapped, and nobody relies on its contents. If the call fails, as it does on locked
        // memory, the pages go with the segment instead.
        unsafe { libc::madvise(self.segment.base().as_ptr().add(offset).cast(), len, libc::MADV_REMOVE) };
    }
}

impl Drop for Arena {
    fn drop(&mut self) {
        if self.owned && !self.segment.is_inherited() {
            self.header().retired.store(1, Relaxed);
        }
    }
}

/// One of the allocator's arenas, which lives as long as its parts do.
struct Entry {
    arena: Weak<Arena>,
    size: usize,
    id: i32,
}

/// Hands out the parts of one kind.
pub(crate) struct Allocator {
    kind: Kind,
    /// By the address at which each starts.
    arenas: BTreeMap<usize, Entry>,
    /// The arena that small parts are taken from, and the offset of the next one.
    current: (Weak<Arena>, usize),
}

impl Allocator {
    pub fn new(kind: Kind) -> Self {
        Self { kind, arenas: BTreeMap::new(), current: (Weak::new(), 0) }
    }

    /// Takes a part of at least `len` zeroed bytes. Returns its arena and its offset there.
    pub fn allocate(&mut self, len: usize) -> io::Result<(Arc<Arena>, usize)> {
        let page = page_size();
        let len = len.max(1).checked_next_multiple_of(page).ok_or(io::ErrorKind::OutOfMemory)?;
        let (current, offset) = (self.current.0.upgrade(), self.current.1);
        if let Some(arena) =
            current.filter(|it| len <= it.segment.size() / 4 && it.range(offset, len).is_some())
        {
            self.current.1 += len;
            return Ok((arena, offset));
        }
        let alive = self.arenas.values().filter(|entry| entry.arena.strong_count() > 0).count();
        let size = FIRST_SIZE << (alive / 2).min(DOUBLINGS);
        // Under a limit on the address space, a segment for the part alone may still fit.
        if let Some(Ok(segment)) = (len <= size / 4).then(|| Segment::create(size)) {
            let arena = self.add(segment);
            self.current = (Arc::downgrade(&arena), page + len);
            return Ok((arena, page));
        }
        let segment = Segment::reserve(len.checked_add(page).ok_or(io::ErrorKind::OutOfMemory)?)?;
        Ok((self.add(segment), page))
    }

    fn add(&mut self, segment: Segment) -> Arc<Arena> {
        // The new segment may lie where an arena used to, so those that are gone are removed only now.
        self.arenas.retain(|_, entry| entry.arena.strong_count() > 0);
        let (start, size, id) = (segment.base().addr().get(), segment.size(), segment.id());
        let arena = Arc::new(Arena::create(self.kind, segment));
        self.arenas.insert(start, Entry { arena: Arc::downgrade(&arena), size, id });
        arena
    }

    /// The id of the segment that holds these bytes, and their offset in it.
    #[inline]
    pub fn locate(&self, bytes: *const [u8]) -> Option<(i32, usize)> {
        let (start, entry) = self.arenas.range(..=bytes.addr()).next_back()?;
        let offset = bytes.addr() - start;
        (offset + bytes.len() <= entry.size && entry.arena.strong_count() > 0).then_some((entry.id, offset))
    }
}
