//! Registered host memory, through which device buffers are staged.
//!
//! It is never unregistered, because that waits for all streams, and one of them may be waiting for us. Instead the
//! total is limited, and beyond the limit a chunk is ordinary memory, which the driver copies more slowly.

use std::alloc::{self, Layout};
use std::ffi::c_uint;
use std::ptr::{self, NonNull};

use parking_lot::Mutex;

use crate::device::{Copies, Device, Direction};
use crate::driver::{Error, Result};

/// The most memory that a process registers for staging.
pub const REGISTERED_LIMIT: usize = 256 << 20;
/// The largest chunk that is registered.
const LARGEST: usize = 32 << 20;
/// Registered ranges must not share a page, and no system's pages are larger.
pub(crate) const PAGE: usize = 64 << 10;
const SMALLEST: usize = 4 << 10;
/// `CU_MEMHOSTREGISTER_PORTABLE` and `CU_MEMHOSTREGISTER_DEVICEMAP`: for all contexts, and for their streams to poll.
const REGISTER_FLAGS: c_uint = 1 | 2;

struct Pool {
    registered: usize,
    /// The addresses of free chunks, by the logarithm of their size.
    free: [Vec<usize>; LARGEST.ilog2() as usize + 1],
}

static POOL: Mutex<Pool> = Mutex::new(Pool { registered: 0, free: [const { Vec::new() }; _] });

/// Allocates and registers whole pages, for good.
pub(crate) fn register(device: &Device, len: usize) -> Result<NonNull<u8>> {
    let (start, layout) = allocate(len)?;
    // SAFETY: the range is ours.
    let registered =
        device.enter(|it| unsafe { it.cuMemHostRegister_v2(start.as_ptr().cast(), len, REGISTER_FLAGS) });
    // SAFETY: it was allocated with this layout, and is not used again.
    registered.map(|()| start).inspect_err(|_| unsafe { alloc::dealloc(start.as_ptr(), layout) })
}

fn allocate(len: usize) -> Result<(NonNull<u8>, Layout)> {
    let layout = Layout::from_size_align(len.max(1), PAGE).ok();
    // SAFETY: the size is not zero.
    let start = layout.and_then(|layout| NonNull::new(unsafe { alloc::alloc_zeroed(layout) }));
    start.zip(layout).ok_or_else(|| Error::new("staging", format!("no host memory for {len} bytes")))
}

impl Pool {
    fn take(&mut self, device: &Device, class: usize) -> Option<NonNull<u8>> {
        let (size, slab) = (1 << class, PAGE.max(1 << class));
        if self.free[class].is_empty() && self.registered + slab <= REGISTERED_LIMIT {
            let start = register(device, slab).ok()?.as_ptr().expose_provenance();
            self.free[class].extend((start..start + slab).step_by(size));
            self.registered += slab;
        }
        NonNull::new(ptr::with_exposed_provenance_mut(self.free[class].pop()?))
    }
}

/// Bytes of a device buffer, and their place in a chunk.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Piece {
    /// From the start of the buffer.
    pub in_buffer: usize,
    /// From the start of the chunk.
    pub in_chunk: usize,
    /// How many bytes.
    pub len: usize,
}

enum Origin {
    Pool { class: usize },
    Heap(Layout),
}

/// Host memory, and the copies that use it. Dropping it waits for those.
pub struct Chunk {
    device: &'static Device,
    start: NonNull<u8>,
    len: usize,
    origin: Origin,
    /// The latest copies to or from it.
    pub copies: Copies,
}

impl Chunk {
    /// A chunk of `len` bytes, for buffers of this device.
    pub fn new(device: &'static Device, len: usize) -> Result<Self> {
        let class = len.clamp(SMALLEST, LARGEST).next_power_of_two().ilog2() as usize;
        let (start, origin) = match (len <= LARGEST).then(|| POOL.lock().take(device, class)).flatten() {
            Some(start) => (start, Origin::Pool { class }),
            None => allocate(len).map(|(start, layout)| (start, Origin::Heap(layout)))?,
        };
        Ok(Self { device, start, len, origin, copies: Copies::default() })
    }

    /// Its memory, which the host may use while no copy runs.
    pub fn bytes(&self) -> *mut [u8] {
        ptr::slice_from_raw_parts_mut(self.start.as_ptr(), self.len)
    }

    /// Starts to copy pieces of a device buffer to the chunk, or back.
    ///
    /// # Safety
    /// The pieces lie in the buffer, which is valid as for [`Device::copy`].
    ///
    /// # Panics
    /// If a piece reaches past the chunk.
    pub unsafe fn copy(&mut self, direction: Direction, buffer: *mut u8, pieces: &[Piece]) -> Result {
        assert!(pieces.iter().all(|it| it.in_chunk + it.len <= self.len), "a piece reaches past its chunk");
        self.copies.wait()?;
        let copies = pieces.iter().map(|piece| {
            let (there, here) =
                (buffer.wrapping_add(piece.in_buffer), self.start.as_ptr().wrapping_add(piece.in_chunk));
            let (into, from) = if direction == Direction::ToHost { (here, there) } else { (there, here) };
            (into, from.cast_const(), piece.len)
        });
        if !pieces.is_empty() {
            // SAFETY: the caller keeps the buffer, and the chunk is not freed before the copies have ended.
            self.copies = unsafe { self.device.copy(direction, copies) }?;
        }
        Ok(())
    }
}

impl Drop for Chunk {
    fn drop(&mut self) {
        self.copies = Copies::default();
        match self.origin {
            Origin::Pool { class } => POOL.lock().free[class].push(self.start.as_ptr().expose_provenance()),
            // SAFETY: it was allocated with this layout, and no copy uses it any more.
            Origin::Heap(layout) => unsafe { alloc::dealloc(self.start.as_ptr(), layout) },
        }
    }
}
