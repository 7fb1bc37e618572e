//! Internal to allhands: the transport over UCX.
//!
//! A [`Transport`] carries two kinds of traffic between contexts, both as UCP active messages: small, ordered eager
//! *messages*, and large zero-copy *rendezvous* transfers. No call blocks, and every endpoint is in peer-error
//! mode. It owns these UCX workers:
//!
//! | Worker | Created | Job |
//! |---|---|---|
//! | data | at once | Sends and receives messages, and receives rendezvous transfers. |
//! | service | if configured | Carries the service lane, on its own devices, with throttled progress. |
//! | rendezvous | at the first rendezvous send | Sends each transfer on an endpoint that can be force-closed alone. |
//! | keepalive | at the first TCP peer on another host | Holds idle connections that detect a partition. |
//!
//! The last two only make outgoing connections, so UCX never pairs their endpoints with the peer's own, and
//! closing one affects no other traffic. Peers on RDMA lanes are watched over plain TCP sockets, by `watch`.

mod address;
mod discovery;
mod endpoint;
mod error;
mod generic;
mod keepalive;
mod log;
mod peers;
mod rdma;
mod receive_handler;
mod rendezvous;
mod rma;
mod selection;
mod send_queue;
mod settings;
mod shared;
mod sockets;
mod transport;
mod watch;
mod worker;

use std::ops::RangeInclusive;
use std::time::Duration;

pub use allhands_ucx_sys::{UserSetting, user_setting};
pub use discovery::{Device, DeviceKind, Discovery, Domain, discover};
pub use error::Error;
pub use rdma::rdma_obstacle;
pub use rma::{Local, RemoteKey, Rma};
pub use settings::host_has_rdma;
pub use transport::Transport;

/// How to set up a [`Transport`].
#[derive(Clone, Debug, Default)]
pub struct Config {
    /// This context's random id. Receivers see it as `source`.
    pub id: u64,
    /// With `Some(n)`, peers are stored in an array by key `0..n`; with `None`, in a hash table.
    pub ranks: Option<usize>,
    /// How many of those ranks run on this machine, and so share its adapters.
    pub ranks_on_machine: Option<usize>,
    /// `UCX_TLS` for this transport alone. It takes precedence over the user's UCX settings.
    pub transports: Option<String>,
    /// `UCX_NET_DEVICES` for this transport alone. It takes precedence over the user's UCX settings.
    pub devices: Option<String>,
    /// A second worker for the service lane.
    pub service: Option<ServiceConfig>,
    /// A host that is cut off fails within about this time; a stopped or slow process never does.
    /// Zero means 30 s, and the kernel's granularity makes 3 s the shortest.
    pub peer_timeout: Duration,
    /// The TCP ports on which peers on RDMA lanes watch this context. `None` leaves the choice to the kernel.
    pub ports: Option<RangeInclusive<u16>>,
    /// Whether large transfers should use rendezvous. `None` means only where the receiver reads them by RDMA, and so
    /// does `Some(true)` on UCX 1.13.
    pub rendezvous: Option<bool>,
    /// The shortest transfer that counts as large. `None` means 32 KiB.
    pub rendezvous_from: Option<usize>,
    /// How many peers get endpoints for rendezvous. `None` means 256.
    pub rendezvous_peers: Option<usize>,
}

/// How to set up the service worker.
#[derive(Clone, Debug, Default)]
pub struct ServiceConfig {
    /// Its transports, if they differ from the data worker's.
    pub transports: Option<String>,
    /// Its devices, if they differ from the data worker's.
    pub devices: Option<String>,
    /// It is progressed once in this many polls. Zero counts as one.
    pub throttle: u32,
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
    /// Rendezvous sends started.
    pub rendezvous: u64,
    /// Endpoints that are open for them.
    pub rendezvous_endpoints: usize,
    /// Polls.
    pub progress_calls: u64,
    /// Those of them that included the service worker.
    pub service_progress_calls: u64,
    /// Data and service endpoints whose close has started since the transport began to close.
    pub closes_started: usize,
    /// How many of them started before any worker was progressed again. In a batched close, all do.
    pub closes_started_before_first_wait: usize,
    /// How many were force-closed on request, without waiting for the peer to receive what was sent.
    pub closes_forced: usize,
}
