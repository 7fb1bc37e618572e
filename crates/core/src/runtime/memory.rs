//! Memory for the application's buffers that ranks of one host read in place.

use std::fmt;
use std::ptr::NonNull;
use std::sync::atomic::AtomicPtr;
use std::sync::atomic::Ordering::Relaxed;

use crate::fabric::SharedBuffer;
use crate::{Context, Error, Result};

const PAGE: usize = 4096;

#[derive(bytemuck::Zeroable)]
#[repr(C, align(4096))]
struct Page([u8; PAGE]);

/// Zeroed bytes that start on a page. They do not depend on their context.
pub struct Memory(Place);

enum Place {
    Shared(SharedBuffer),
    /// The pages are accessed only through `base`, which is atomic so that the type is `Send` and `Sync`.
    Private {
        base: AtomicPtr<u8>,
        _pages: Vec<Page>,
    },
}

impl Memory {
    /// The first byte.
    pub fn base(&self) -> NonNull<u8> {
        match &self.0 {
            Place::Shared(buffer) => buffer.base(),
            Place::Private { base, .. } => {
                NonNull::new(base.load(Relaxed)).expect("a vector's pointer is not null")
            }
        }
    }

    /// Whether local peers can read it in place.
    pub fn is_shared(&self) -> bool {
        matches!(self.0, Place::Shared(_))
    }
}

impl fmt::Debug for Memory {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Memory").field("base", &self.base()).field("is_shared", &self.is_shared()).finish()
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
        let mut pages = bytemuck::try_zeroed_vec::<Page>(len.div_ceil(PAGE).max(1))
            .map_err(|()| Error::invalid(format!("{len} bytes cannot be allocated; ask for less")))?;
        Ok(Memory(Place::Private { base: AtomicPtr::new(pages.as_mut_ptr().cast()), _pages: pages }))
    }
}
