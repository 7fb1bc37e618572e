//! Internal to allhands: the transport between ranks of one host.
//!
//! Each rank owns one segment, which its local peers attach. It holds an inbox for each peer, and a pool
//! of chunks, each with one writer at a time. A message travels in one of three tiers:
//!
//! | Tier | Path |
//! |---|---|
//! | tiny | inside the queue's cell, next to the flag that announces it |
//! | small | written once to a chunk, which any number of receivers read in place |
//! | large | offered by address, and copied once by the kernel, or read in place from a [`SharedBuffer`] |
//!
//! Every queue has one writer and nothing here blocks, so a peer that dies or stops holds up nobody else.

mod arena;
mod buffer;
mod cpu;
mod cross;
mod doorbell;
mod layout;
mod offer;
mod pool;
mod presence;
mod queue;
mod racy;
mod region;
mod segment;
mod shuttle;
mod sync;
mod transport;

pub use buffer::SharedBuffer;
pub use cpu::copy;
pub use cross::{Loan, Offer, ReadError};
pub use layout::CHUNK;
pub use offer::{Help, Outcome};
pub use pool::Staged;
pub use presence::{Presence, Standing};
pub use queue::{HEADER, Header};
pub use racy::racy_copy;
pub use region::SharedRegion;
pub use segment::host_key;
pub use transport::{Address, Body, LinkId, Transport};
