//! Internal to allhands: the transport over UCX.
//!
//! A [`Transport`] carries small, ordered *messages* and large, zero-copy *offers* between contexts. Nothing
//! blocks, and every endpoint is in peer-error mode. It owns these UCX workers:
//!
//! | Worker | Made | Job |
//! |---|---|---|
//! | data | at once | Sends and receives messages, and receives offers. |
//! | service | if configured | The same for [`Lane::Service`], on its own devices, with throttled progress. |
//! | bulk | at the first offer | Sends offers, each on an endpoint that can be forced shut by itself. |
//! | watch | at the first TCP peer on another host | Holds idle connections that reveal a partition. |
//!
//! The last two only make outgoing connections, so UCX never pairs their
//! endpoints with the peer's own, and closing one disturbs nothing else.
//!
//! No RDMA device was at hand: the same code runs there, but it has been tested over TCP only.

mod address;
mod bulk;
mod discovery;
mod endpoint;
mod error;
mod inbox;
mod inquest;
mod log;
mod outlet;
mod peers;
mod selection;
mod settings;
mod sockets;
mod transport;
mod watch;
mod worker;

use std::time::Duration;

pub use bulk::{Offer, Transfer};
pub use discovery::{Device, DeviceKind, Discovery, Domain, discover};
pub use error::Error;
pub use inquest::Fate;
pub use transport::Transport;

/// The size of a [`Header`].
pub const HEADER: usize = 28;

/// What the caller attaches to each message and offer. The transport does not look inside.
pub type Header = [u8; HEADER];

/// How to set up a [`Transport`].
#[derive(Clone, Debug, Default)]
pub struct Config {
    /// This context's random id. Receivers see it as `source`.
    pub id: u64,
    /// With `Some(n)`, peers are stored in an array by key `0..n`; with `None`, in a hash table.
    pub ranks: Option<usize>,
    /// `UCX_TLS` for this transport alone. It takes precedence over the variable.
    pub transports: Option<String>,
    /// `UCX_NET_DEVICES` for this transport alone. It takes precedence over the variable.
    pub devices: Option<String>,
    /// A second worker for [`Lane::Service`].
    pub service: Option<ServiceConfig>,
    /// A host that is cut off fails within about this time; a stopped or slow process never does.
    /// Zero means 30 s, and the kernel's granularity makes 3 s the shortest.
    pub peer_timeout: Duration,
    /// Whether large transfers should be offers. `None` means: on RDMA lanes only. So does `Some(true)` on UCX 1.13.
    pub rendezvous: Option<bool>,
}

/// How to set up the service worker.
#[derive(Clone, Debug, Default)]
pub struct ServiceConfig {
    /// Its transports, if they differ from the data worker's.
    pub transports: Option<String>,
    /// Its devices, if they differ from the data worker's.
    pub devices: Option<String>,
    /// It is progressed once in this many calls of [`Transport::progress`]. Zero counts as one.
    pub throttle: u32,
}

/// Which worker carries a message. Messages of one lane arrive in order.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Lane {
    /// The data worker.
    Data,
    /// The service worker, or the data worker when there is none.
    Service,
}

/// The outcome of [`Transport::send`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[must_use]
pub enum Sent {
    /// The message was accepted, and its payload is no longer needed.
    Done,
    /// Nothing was sent. Try again after progress.
    Busy,
    /// The peer cannot be reached. A [`Sink::failed`] for it came or will come.
    Failed,
}

/// Where [`Transport::progress`] delivers what happened.
pub trait Sink {
    /// A message arrived. `payload` lies in UCX's receive buffer and has **no particular alignment**.
    fn message(&mut self, source: u64, header: &Header, payload: &[u8]);

    /// An offer arrived. It waits for [`Transport::fetch`] or [`Transport::decline`].
    fn offer(&mut self, source: u64, header: &Header, offer: Offer);

    /// A peer has failed or left. This comes once, after all that was received from it.
    fn failed(&mut self, key: u64, cause: &str);
}

/// What a [`Transport`] has done so far.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Stats {
    /// Endpoints made on the data worker.
    pub endpoints: usize,
    /// Endpoints made on the service worker.
    pub service_endpoints: usize,
    /// Whether peers are stored in an array by rank, not in a hash table.
    pub by_rank: bool,
    /// Messages accepted on the data worker.
    pub messages: u64,
    /// Messages accepted on the service worker.
    pub service_messages: u64,
    /// Offers made.
    pub rendezvous: u64,
    /// Calls of [`Transport::progress`].
    pub progress_calls: u64,
    /// Those of them that included the service worker.
    pub service_progress_calls: u64,
    /// Data and service endpoints whose close [`Transport::begin_close`] started.
    pub closes_started: usize,
    /// How many had been started when the first was awaited.
    pub closes_started_before_first_wait: usize,
    /// Those that were shut on request, without waiting for the peer to take in what was sent.
    pub closes_forced: usize,
}
