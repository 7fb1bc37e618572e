//! Buffers in CUDA memory, for collectives and for tagged and active messages.
//!
//! **This has only run against a stand-in for the driver, and never on a GPU.**
//!
//! ```no_run
//! use allhands::cuda::DeviceBuffer;
//! use allhands::{Allreduce, Sum};
//!
//! # let world = allhands::Context::from_env()?.world();
//! let mut gradients = DeviceBuffer::from_slice(0, &[1.0f32; 1024])?;
//! world.run(Allreduce::new(&mut gradients, Sum))?;
//! assert_eq!(gradients.to_vec()?[0], world.size() as f32);
//! # Ok::<(), allhands::Error>(())
//! ```

use std::{fmt, ptr};

use allhands_core::MemoryKind;
pub use allhands_core::cuda::Stream;
use allhands_core::cuda::{self as driver, Allocation, Device};

use crate::{Buffer, BufferMut, Element, Error, Result};

fn failure(error: driver::Error) -> Error {
    Error::transport(error.to_string())
}

/// Loads and initialises the CUDA driver, and returns how many GPUs it has.
pub fn gpu_count() -> Result<usize> {
    Device::count().map_err(failure)
}

/// Elements in device, managed or pinned memory, and the stream that the program uses them on.
///
/// An operation waits for the work that is queued on that stream when it starts. Once it has ended, any stream may
/// use the result. Other ranks, and the operation's other buffer, may have any kind of memory.
///
/// The host cannot read the elements, so [`Buffer::elements`] and [`BufferMut::elements_mut`] panic.
pub struct DeviceBuffer<T> {
    elements: *mut [T],
    stream: Stream,
    _owner: Option<Allocation>,
}

// SAFETY: it owns or exclusively borrows its elements, and the driver may be called on any thread.
unsafe impl<T: Element> Send for DeviceBuffer<T> {}
// SAFETY: as above, and a shared reference only reads.
unsafe impl<T: Element> Sync for DeviceBuffer<T> {}

impl<T: Element> DeviceBuffer<T> {
    /// Borrows memory that another library has allocated.
    ///
    /// # Safety
    /// `start` points to `len` initialised elements in CUDA or host memory. They, their context and the stream stay
    /// valid as long as this value does, and for good if it is leaked. While an operation runs, only work that was
    /// queued on the stream before its start writes to them, or reads what it writes.
    pub unsafe fn from_raw_parts(start: *mut T, len: usize, stream: Stream) -> Self {
        Self { elements: ptr::slice_from_raw_parts_mut(start, len), stream, _owner: None }
    }

    /// Allocates a copy of some elements in the primary context of a GPU, for use on the default stream. This loads
    /// and initialises the driver.
    pub fn from_slice(gpu: usize, elements: &[T]) -> Result<Self> {
        let owner =
            Device::open(gpu).and_then(|it| Allocation::new(it, size_of_val(elements))).map_err(failure)?;
        let place = ptr::slice_from_raw_parts_mut(owner.start().cast(), elements.len());
        let mut buffer = Self { elements: place, stream: Stream::DEFAULT, _owner: Some(owner) };
        buffer.write(elements).map(|()| buffer)
    }

    /// Overwrites all elements, after the work on its stream.
    pub fn write(&mut self, elements: &[T]) -> Result<()> {
        if elements.len() != self.len() {
            let (given, room) = (elements.len(), self.len());
            return Err(Error::invalid(format!("{given} elements cannot replace a buffer's {room}")));
        }
        let (into, from) = (self.elements.cast(), elements.as_ptr().cast());
        // SAFETY: both hold that many bytes, and are borrowed until the copy has ended.
        unsafe { driver::copy_after(Some(self.stream), into, from, size_of_val(elements)) }.map_err(failure)
    }

    /// Reads all elements, after the work on its stream.
    pub fn to_vec(&self) -> Result<Vec<T>> {
        let no_memory = |()| Error::transport(format!("there is no host memory for {} elements", self.len()));
        let mut copy: Vec<T> = bytemuck::try_zeroed_vec(self.len()).map_err(no_memory)?;
        let (len, into, from) = (size_of_val(&copy[..]), copy.as_mut_ptr().cast(), self.elements.cast());
        // SAFETY: as above.
        unsafe { driver::copy_after(Some(self.stream), into, from, len) }.map(|()| copy).map_err(failure)
    }

    /// The address of its first element, for kernels.
    pub fn as_ptr(&self) -> *mut T {
        self.elements.cast()
    }

    /// How many elements it has.
    pub fn len(&self) -> usize {
        self.elements.len()
    }

    /// Whether it has none.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }
}

const NOT_ON_HOST: &str = "the host cannot touch a DeviceBuffer's elements; copy them with to_vec or write";

// SAFETY: the elements lie behind a pointer, and are owned or lent for as long as the value lives.
unsafe impl<T: Element> Buffer for DeviceBuffer<T> {
    type Element = T;

    fn elements(&self) -> &[T] {
        panic!("{NOT_ON_HOST}")
    }

    fn locate(&self) -> (*const [T], MemoryKind) {
        (self.elements, MemoryKind::cuda(self.stream))
    }
}

// SAFETY: as above.
unsafe impl<T: Element> BufferMut for DeviceBuffer<T> {
    fn elements_mut(&mut self) -> &mut [T] {
        panic!("{NOT_ON_HOST}")
    }

    fn locate_mut(&mut self) -> (*mut [T], MemoryKind) {
        (self.elements, MemoryKind::cuda(self.stream))
    }
}

impl<T> fmt::Debug for DeviceBuffer<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("DeviceBuffer")
            .field("elements", &self.elements)
            .field("stream", &self.stream)
            .finish()
    }
}

/// Says why an operation that needs host memory refuses a buffer, if it does.
#[inline(always)]
pub(crate) fn require_host(memory: MemoryKind, what: &str) -> Result<(), String> {
    if memory == MemoryKind::Host { Ok(()) } else { Err(format!("{what} must be in host memory")) }
}
