//! Internal to allhands: the transport over TCP sockets.
//!
//! A [`Tcp`] listens on each usable address of its host. Its own address lists them, with a random secret. Two
//! contexts share one connection, which is made when either first sends, and carries both lanes. Every message is
//! eager: only this process's own system calls touch a user's buffer, so a cancel is immediate.
//!
//! | Module | Job |
//! |---|---|
//! | `transport`, `interface` | The state, and the methods that the engine calls. |
//! | `devices`, `address` | Where a context listens, and in which order a peer tries those addresses. |
//! | `handshake`, `dial`, `connect` | Making a connection, and proving the secret. |
//! | `reader`, `writer` | Frames on an established connection. |
//! | `send`, `poll` | When sockets are written and read, and when epoll is asked. |
//! | `liveness`, `failure` | Telling a slow peer from a lost host and from a dead process, and reporting it. |
//! | `socket` | System calls, and keeping sockets out of child processes. |

mod address;
mod connect;
mod devices;
mod dial;
mod failure;
#[doc(hidden)]
pub mod fuzz;
mod handshake;
mod interface;
mod liveness;
mod peer;
mod poll;
mod reader;
mod send;
mod socket;
mod transport;
mod writer;

use std::ops::RangeInclusive;
use std::time::Duration;

pub use devices::{Interface, link_speed};
pub use liveness::LivenessProbe;
pub use transport::Tcp;

/// How to set up a [`Tcp`].
#[derive(Clone, Debug, Default)]
pub struct Config {
    /// This context's random id. Receivers see it as `source`.
    pub id: u64,
    /// The interfaces to listen on, in the form of `UCX_NET_DEVICES`. `None` means all.
    pub devices: Option<String>,
    /// The ports to listen on. `None` leaves the choice to the kernel.
    pub ports: Option<RangeInclusive<u16>>,
    /// A host that is cut off fails within about this time; a stopped or slow process never does. The kernel's
    /// granularity makes 3 s the shortest.
    pub peer_timeout: Duration,
}

/// What a [`Tcp`] has done so far.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Stats {
    /// Connections that were established, whichever end dialled.
    pub connections: usize,
    /// Accepted connections that ended without having proved the secret.
    pub strangers: u64,
    /// Payloads that were read straight into their destination.
    pub direct_reads: u64,
    /// Connections whose close [`begin_close`](allhands_transport::Transport::begin_close) started.
    pub closes_started: usize,
    /// Those that were shut without waiting for the peer to take in what was sent.
    pub closes_forced: usize,
}
