//! Internal to allhands: the CUDA driver, loaded at run time.
//!
//! Nothing here loads or initialises the driver for a program that has not, except [`Device::count`] and
//! [`Device::open`].
//!
//! Copies run on streams of our own, which never wait for the application's. Whoever needs the application's work to
//! be done polls an [`Event`] first. So a copy that has been queued ends soon, and dropping its handle waits for it.

mod allocation;
mod chunk;
mod detect;
mod device;
mod driver;
mod gate;
mod ipc;
mod launch;

pub use allocation::Allocation;
pub use chunk::{Chunk, Piece, REGISTERED_LIMIT};
pub use detect::{forget_host_addresses, has_other_runtime, is_known_host, is_loaded};
pub use device::{Copies, Device, Direction, Event, Stream, copy_after};
pub use driver::{Error, Result};
pub use gate::Gate;
pub use ipc::{Export, Mapping, monotonic_nanoseconds};
pub use launch::{Function, Job};
