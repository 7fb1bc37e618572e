//! The application's buffers in shared memory, which peers read in place: no staging and no system call.
//!
//! Peers only read them, since a plain store could not be withdrawn.

use std::io;
use std::ops::Range;
use std::ptr::NonNull;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Weak};

use crate::segment::Segment;

/// Bytes before the application's, which hold the flag that says that the owner has dropped the buffer.
const PREAMBLE: usize = 4096;

fn dropped(segment: &Segment) -> &AtomicU32 {
    // SAFETY: a buffer's segment starts with this flag, which is only accessed atomically.
    unsafe { segment.base().cast().as_ref() }
}

/// Zeroed memory, aligned to a page. It stays valid when its transport is dropped.
#[derive(Debug)]
pub struct SharedBuffer {
    segment: Arc<Segment>,
    process: u32,
}

impl SharedBuffer {
    /// The first byte.
    pub fn base(&self) -> NonNull<u8> {
        // SAFETY: the segment is longer than its preamble.
        unsafe { self.segment.base().add(PREAMBLE) }
    }
}

impl Drop for SharedBuffer {
    fn drop(&mut self) {
        // A forked child does not have the mapping.
        if self.process == std::process::id() {
            dropped(&self.segment).store(1, Relaxed);
        }
    }
}

/// This rank's buffers.
#[derive(Default)]
pub(crate) struct Own(Vec<(Range<usize>, i32, Weak<Segment>)>);

impl Own {
    pub fn allocate(&mut self, len: usize) -> io::Result<SharedBuffer> {
        let size = len.checked_add(PREAMBLE + 1).ok_or(io::ErrorKind::OutOfMemory)?;
        let segment = Arc::new(Segment::reserve(size)?);
        let start = segment.base().addr().get();
        self.0.retain(|(.., segment)| segment.strong_count() > 0);
        self.0.push((start..start + size, segment.id(), Arc::downgrade(&segment)));
        Ok(SharedBuffer { segment, process: std::process::id() })
    }

    /// The segment that holds these bytes, and their offset in it.
    #[inline]
    pub fn locate(&self, bytes: *const [u8]) -> Option<(i32, usize)> {
        let holds =
            |range: &Range<usize>| range.start <= bytes.addr() && bytes.addr() + bytes.len() <= range.end;
        let (range, id, _) =
            self.0.iter().find(|(range, _, segment)| holds(range) && segment.strong_count() > 0)?;
        Some((*id, bytes.addr() - range.start))
    }
}

/// A peer's buffers that this rank has attached.
#[derive(Default)]
pub(crate) struct Attached(Vec<Segment>);

impl Attached {
    /// Where a range of the peer's segment `id` lies here, until the next call of [`tidy`](Self::tidy).
    pub fn view(&mut self, id: i32, offset: usize, len: usize) -> io::Result<*const u8> {
        let index = match self.0.iter().position(|segment| segment.id() == id) {
            Some(index) => index,
            None => {
                self.0.push(Segment::attach_whole(id)?);
                self.0.len() - 1
            }
        };
        let segment = &self.0[index];
        let fits = offset.checked_add(len).is_some_and(|end| end <= segment.size());
        fits.then(|| segment.base().as_ptr().wrapping_add(offset).cast_const())
            .ok_or(io::ErrorKind::InvalidData.into())
    }

    /// Lets go of the buffers that their owner has dropped, or of all, so that their memory is freed.
    pub fn tidy(&mut self, all: bool) {
        self.0.retain(|segment| !all && dropped(segment).load(Relaxed) == 0);
    }
}
