//! Remote memory: regions that a rank exposes, and access to them by the ranks of its team.

mod access;
mod allreduce;
mod atomic;
mod file;
mod region;
mod window;

pub use access::{Flush, Get, Put, Remote};
pub use allreduce::WindowAllreduce;
pub use atomic::{Atomic, Update, Word};
pub use file::RemoteFile;
pub use region::Region;
pub use window::{Window, WindowAlltoall, WindowAlltoallv};

/// An index in bytes. One that overflows is out of any region's bounds.
#[inline(always)]
fn offset<T>(index: usize) -> usize {
    index.saturating_mul(size_of::<T>())
}
