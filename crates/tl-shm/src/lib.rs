//! Internal to allhands: the transport between ranks of one host.
//!
//! Each rank owns one System V segment, which its local peers attach. It holds an inbox for each peer, and a pool
//! of chunks (bounce buffers), each with one writer at a time. A message travels by one of three protocols:
//!
//! | Protocol | Path |
//! |---|---|
//! | inline (UCX's short) | inside the queue's cell, next to the flag that announces it |
//! | eager (bcopy) | written once to a chunk, which any number of receivers read in place |
//! | rendezvous (zcopy) | an RTS has the address; the receiver copies by cross-memory attach, or from a [`SharedBuffer`] |
//!
//! Every queue has one writer and nothing here blocks, so a peer that dies or stops holds up nobody else.

mod arena;
mod buffer;
mod cma;
mod cpu;
mod directory;
mod doorbell;
mod handshake;
mod in_place;
mod interface;
mod layout;
mod link;
mod liveness;
mod ping_pong;
mod pool;
mod queue;
mod racy;
mod region;
mod rendezvous;
mod segment;
mod sync;
mod transfer;
mod transport;

pub use buffer::SharedBuffer;
pub use cma::kernel_copies_faster;
pub use layout::CHUNK;
pub use liveness::LivenessLock;
pub use racy::{racy_copy, racy_kernel};
pub use region::SharedRegion;
pub use segment::host_key;
pub use transport::{Address, Transport};
