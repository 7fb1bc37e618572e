//! Memory for the application's buffers that ranks of one host read in place.

use std::alloc::{self, Layout};
use std::ptr::NonNull;

use crate::fabric::SharedBuffer;
use crate::{Context, Error, Result};

const PAGE: usize = 4096;

/// Zeroed bytes that start on a page. They do not depend on their context.
#[derive(Debug)]
pub struct Memory(Place);

#[derive(Debug)]
enum Place {
    Shared(SharedBuffer),
    Private(NonNull<u8>, Layout),
}

// SAFETY: it owns its bytes as a `Box` does, and hands out only a pointer.
unsafe impl Send for Memory {}
// SAFETY: as above.
unsafe impl Sync for Memory {}

impl Memory {
    /// The first byte.
    pub fn base(&self) -> NonNull<u8> {
        match &self.0 {
            Place::Shared(buffer) => buffer.base(),
            Place::Private(base, _) => *base,
        }
    }

    /// Whether local peers can read it in place.
    pub fn is_shared(&self) -> bool {
        matches!(self.0, Place::Shared(_))
    }
}

impl Drop for Memory {
    fn drop(&mut self) {
        if let Place::Private(base, layout) = self.0 {
            // SAFETY: it was allocated with this layout.
            unsafe { alloc::dealloc(base.as_ptr(), layout) };
        }
    }
}

impl Context {
    /// Allocates shared memory; or private memory, if it is too small to gain or there is no shared memory.
    pub fn allocate(&self, len: usize) -> Result<Memory> {
        let mut engine = self.shared().enter()?;
        if let Some(buffer) =
            (len > PAGE).then(|| engine.update(|sub, _| sub.fabric.allocate_buffer(len))).flatten()
        {
            return Ok(Memory(Place::Shared(buffer)));
        }
        drop(engine);
        let place = Layout::from_size_align(len.max(1), PAGE).ok().and_then(|layout| {
            // SAFETY: the layout is not empty.
            Some(Place::Private(NonNull::new(unsafe { alloc::alloc_zeroed(layout) })?, layout))
        });
        place
            .map(Memory)
            .ok_or_else(|| Error::invalid(format!("{len} bytes cannot be allocated; ask for less")))
    }
}
