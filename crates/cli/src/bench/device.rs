//! The buffers of `--memory cuda`.

use std::ptr;

use allhands::cuda::{self, DeviceBuffer};
use allhands::{Buffer, BufferMut, Element, Team};
use allhands_core::MemoryKind;

use crate::Fallible;

/// Where a workload's buffers are.
#[derive(Clone, Copy, PartialEq, Eq, clap::ValueEnum)]
pub enum Residence {
    Host,
    /// Device memory. A host's ranks take its GPUs in turn
    Cuda,
}

/// Device buffers with the contents of an input and an output.
pub fn copies_of(team: &Team, [input, output]: [&[u64]; 2]) -> Fallible<[DeviceBuffer<u64>; 2]> {
    let gpu = team.local()?.rank() % cuda::gpu_count()?.max(1);
    Ok([DeviceBuffer::from_slice(gpu, input)?, DeviceBuffer::from_slice(gpu, output)?])
}

/// The first elements of a buffer in either kind of memory. One type for both keeps each operation compiled once.
#[derive(Clone, Copy)]
pub struct View<T>(*mut [T], MemoryKind);

impl View<u8> {
    /// # Safety
    /// The buffer stays borrowed while the view, or any made from it, is used.
    pub unsafe fn of(mut buffer: impl BufferMut<Element = u64>, bytes: usize) -> Self {
        let (words, memory) = buffer.locate_mut();
        assert!(bytes <= words.len() * size_of::<u64>());
        Self(ptr::slice_from_raw_parts_mut(words.cast(), bytes), memory)
    }

    pub fn cast<T: Element>(self) -> View<T> {
        const { assert!(align_of::<T>() <= align_of::<u64>()) };
        View(ptr::slice_from_raw_parts_mut(self.0.cast(), self.0.len() / size_of::<T>()), self.1)
    }
}

// SAFETY: the maker of a view keeps its buffer borrowed.
unsafe impl<T: Element> Buffer for View<T> {
    type Element = T;

    fn elements(&self) -> &[T] {
        unreachable!("collectives locate their buffers")
    }

    fn locate(&self) -> (*const [T], MemoryKind) {
        (self.0, self.1)
    }
}

// SAFETY: as above.
unsafe impl<T: Element> BufferMut for View<T> {
    fn elements_mut(&mut self) -> &mut [T] {
        unreachable!("collectives locate their buffers")
    }

    fn locate_mut(&mut self) -> (*mut [T], MemoryKind) {
        (self.0, self.1)
    }
}
