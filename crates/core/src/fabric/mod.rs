//! Routes and transports. No other module names a transport.
//!
//! A context has at most one transport within its host, and one between hosts. Each is an enum, so that the choice
//! is a `match` that the compiler inlines.

mod choice;
mod memory;
mod rma;
mod setup;

use std::collections::VecDeque;
use std::os::fd::RawFd;

use allhands_tl_shm as shm;
pub(crate) use allhands_tl_shm::{SharedBuffer, kernel_copies_faster, racy_kernel};
use allhands_tl_tcp as tcp;
pub use allhands_tl_ucp as ucp;
use allhands_transport::{
    Header, Hints, InPlace, Lane, Link, Payload, PeerState, Progress, ReadError, Rts, Sent, Sink, Staged,
    Transfer, Transport,
};

pub(crate) use self::choice::Preference;
pub use self::choice::{NetworkChoice, NetworkKind};
pub(crate) use self::memory::{Buffer, Mapped, Mapping, RacyBuf};
pub(crate) use self::setup::{
    JobSize, LivenessLock, LocalAddress, host_key, link_speed, probe_local, probe_sockets, probe_ucx,
};
pub use self::setup::{Path, Statistics};
use crate::buffer::RawBuf;

/// The longest payload that this context sends to itself, and how many may wait to be read.
const LOOPBACK_PAYLOAD: usize = 32 << 10;
const LOOPBACK_DEPTH: usize = 16;

const CLOSED: &str = "the context is closed";

/// How a peer is reached.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Route {
    /// We have heard from it, but do not have its address yet.
    Unknown,
    Myself,
    Local(Link),
    Network(Link),
}

impl Route {
    /// The link, if the peer's messages are read in place.
    #[inline(always)]
    pub fn local(self) -> Option<Link> {
        if let Self::Local(link) = self { Some(link) } else { None }
    }

    #[inline(always)]
    pub fn is_network(self) -> bool {
        matches!(self, Self::Network(_))
    }
}

#[cfg_attr(
    test,
    allow(clippy::large_enum_variant, reason = "a context has one, and reaches it on the hot path")
)]
pub(crate) enum Local {
    Shm(shm::Transport),
    #[cfg(test)]
    Simulated(crate::simulation::SimulatedLocal),
}

#[allow(clippy::large_enum_variant, reason = "a context has one, and reaches it on the hot path")]
pub(crate) enum Network {
    Ucp(ucp::Transport),
    Tcp(tcp::Tcp),
    #[cfg(test)]
    Simulated(crate::simulation::SimulatedNetwork),
}

/// Evaluates an expression with the transport within the host, or gives `$none` if there is none or it is shut.
macro_rules! local {
    (&$($mut:ident)?, $fabric:expr, $transport:ident => $body:expr, $none:expr) => {
        match &$($mut)? $fabric.local {
            Some(Local::Shm($transport)) => $body,
            #[cfg(test)]
            Some(Local::Simulated($transport)) => $body,
            None => $none,
        }
    };
    ($fabric:expr, $transport:ident => $body:expr, $none:expr) => {
        local!(&mut, $fabric, $transport => $body, $none)
    };
}

/// The same for the transport between hosts.
macro_rules! network {
    ($fabric:expr, $transport:ident => $body:expr, $none:expr) => {
        match &mut $fabric.network {
            Some(Network::Tcp($transport)) => $body,
            Some(Network::Ucp($transport)) => $body,
            #[cfg(test)]
            Some(Network::Simulated($transport)) => $body,
            None => $none,
        }
    };
}

/// The same for the transport of a route, with the route's link.
macro_rules! routed {
    ($fabric:expr, $route:expr, $transport:ident, $link:pat => $body:expr, $none:expr) => {
        match $route {
            Route::Local($link) => local!($fabric, $transport => $body, $none),
            Route::Network($link) => network!($fabric, $transport => $body, $none),
            Route::Myself | Route::Unknown => $none,
        }
    };
}

use {local, network, routed};

/// The methods that are not described are those of [`Transport`] and [`InPlace`].
#[derive(Default)]
pub(crate) struct Fabric {
    /// This context's id.
    id: u64,
    local: Option<Local>,
    network: Option<Network>,
    /// Remote memory access by the adapter, if the network has it.
    rma: Option<ucp::Rma>,
    /// Which transport between hosts was started, and why.
    pub choice: Option<NetworkChoice>,
    /// What this context has sent to itself, and the buffers of earlier such messages.
    loopback: VecDeque<(Header, Vec<u8>)>,
    spare: Vec<Vec<u8>>,
    pub statistics: Statistics,
}

impl Fabric {
    pub fn new(id: u64, local: Option<Local>, network: Option<Network>) -> Self {
        Self { id, local, network, ..Self::default() }
    }

    pub fn id(&self) -> u64 {
        self.id
    }

    pub fn has_network(&self) -> bool {
        self.network.is_some()
    }

    pub fn add_local_peer(&mut self, peer: u32, address: &[u8]) -> Result<Route, String> {
        local!(self, it => it.add_peer(peer, address).map(Route::Local), Err("there is no shared memory".into()))
    }

    pub fn add_network_peer(&mut self, peer: u32, address: &[u8]) -> Result<Route, String> {
        network!(self, it => it.add_peer(peer, address).map(Route::Network), Err(CLOSED.into()))
    }

    pub fn remove_peer(&mut self, route: Route) {
        self.abort_accesses(route);
        routed!(self, route, it, link => it.remove_peer(link), ())
    }

    pub fn connect(&mut self, route: Route) {
        routed!(self, route, it, link => it.connect(link), ())
    }

    pub fn watch(&mut self, route: Route) {
        routed!(self, route, it, link => it.watch(link), ())
    }

    #[inline]
    pub fn peer_state(&mut self, route: Route) -> PeerState {
        routed!(self, route, it, link => it.peer_state(link), PeerState::Up)
    }

    #[inline(always)]
    pub fn max_payload(&mut self, route: Route) -> usize {
        routed!(self, route, it, link => it.max_payload().min(it.fragment_size(link)), LOOPBACK_PAYLOAD)
    }

    #[inline(always)]
    pub fn piece_size(&mut self, route: Route, len: usize, hints: Hints) -> usize {
        routed!(self, route, it, link => it.piece_size(len, hints).min(it.fragment_size(link)), LOOPBACK_PAYLOAD)
    }

    /// Sends a control message, which the statistics do not count.
    pub fn send_control(&mut self, route: Route, lane: Lane, header: &Header, payload: &[u8]) -> Sent {
        routed!(self, route, it, link => it.try_send(link, lane, header, payload), self.send_to_myself(route, header, payload))
    }

    /// Sends data or a packet, or returns false if that cannot be done now. Only a network has two lanes for data.
    #[inline(always)]
    pub fn send(
        &mut self,
        route: Route,
        lane: Lane,
        header: &Header,
        payload: &[u8],
        staged: Option<&mut Staged>,
    ) -> bool {
        if let Route::Local(link) = route {
            return self.send_local(link, header, payload, staged);
        }
        let sent = self.send_control(route, lane, header, payload) == Sent::Done;
        self.count_network_message(sent && route.is_network());
        sent
    }

    #[inline(always)]
    fn count_network_message(&mut self, sent: bool) {
        match self.network {
            Some(Network::Tcp(_)) => self.statistics.tcp_messages += u64::from(sent),
            _ => self.statistics.ucp_messages += u64::from(sent),
        }
    }

    #[inline(always)]
    pub fn expect(&mut self, link: Link) {
        network!(self, it => it.expect(link), ())
    }

    #[inline(always)]
    pub fn send_local(
        &mut self,
        link: Link,
        header: &Header,
        payload: &[u8],
        staged: Option<&mut Staged>,
    ) -> bool {
        let sent = local!(self, it => it.send(link, header, payload, staged), false);
        self.statistics.shm_messages += u64::from(sent);
        sent
    }

    fn send_to_myself(&mut self, route: Route, header: &Header, payload: &[u8]) -> Sent {
        match route {
            Route::Myself if self.loopback.len() < LOOPBACK_DEPTH => {
                let mut copy = self.spare.pop().unwrap_or_default();
                payload.clone_into(&mut copy);
                self.loopback.push_back((*header, copy));
                Sent::Done
            }
            Route::Myself | Route::Unknown => Sent::Busy,
            Route::Local(_) | Route::Network(_) => Sent::Failed,
        }
    }

    #[inline(always)]
    pub fn has_loopback(&self) -> bool {
        !self.loopback.is_empty()
    }

    /// Delivers what this context has sent to itself.
    pub fn poll_loopback(&mut self, sink: &mut impl Sink) {
        while let Some((header, payload)) = self.loopback.pop_front() {
            sink.message(self.id, &header, &payload);
            self.spare.push(payload);
        }
    }

    pub fn poll_network(&mut self, sink: &mut impl Sink) -> bool {
        network!(self, it => it.poll(sink), false) | self.rma.as_mut().is_some_and(ucp::Rma::poll)
    }

    #[inline(always)]
    pub fn has_sent(&self, link: Link) -> bool {
        local!(&, self, it => it.has_sent(link), false)
    }

    #[inline(always)]
    pub fn look(&self, link: Link, polls: &mut u32, len: usize) -> bool {
        local!(&, self, it => it.look(link, polls, len), false)
    }

    #[inline(always)]
    pub fn peek(&self, link: Link) -> Option<(&Header, Payload<'_>)> {
        local!(&, self, it => it.peek(link), None)
    }

    #[inline(always)]
    pub fn pop(&mut self, link: Link) {
        local!(self, it => it.pop(link), ())
    }

    #[inline(always)]
    pub fn prefetch(&mut self) {
        local!(self, it => it.prefetch(), ())
    }

    pub fn read(&mut self, link: Link, rts: &Rts, offset: usize, into: &mut [u8]) -> Result<(), ReadError> {
        local!(self, it => it.read(link, rts, offset, into), Err(ReadError::Withdrawn))
    }

    pub fn finish(&mut self, link: Link, rts: Rts, complete: bool) {
        local!(self, it => it.finish(link, rts, complete), ())
    }

    pub fn wants_rendezvous(&mut self, route: Route, bytes: RawBuf, hints: Hints) -> bool {
        routed!(self, route, it, link => it.wants_rendezvous(link, bytes.as_ptr(), hints), false)
    }

    pub fn decline(&mut self, route: Route, rts: Rts) {
        routed!(self, route, it, _ => it.decline(rts), ())
    }

    pub fn test(&mut self, route: Route, transfer: Transfer) -> Progress {
        routed!(self, route, it, _ => it.test(transfer), Progress::Withdrawn)
    }

    pub fn cancel(&mut self, route: Route, transfer: Transfer) -> bool {
        routed!(self, route, it, _ => it.cancel(transfer), true)
    }

    pub fn reject(&mut self, route: Route, header: &Header) {
        routed!(self, route, it, link => it.reject(link, header), ())
    }

    pub fn tick(&mut self) {
        local!(self, it => it.tick(), ());
        network!(self, it => it.tick(), ());
    }

    pub fn arm(&mut self, waiting: bool, descriptors: &mut impl Extend<RawFd>) -> bool {
        local!(self, it => it.arm(waiting, descriptors), true)
            & network!(self, it => it.arm(waiting, descriptors), true)
            & self.rma.as_mut().is_none_or(|rma| rma.arm(descriptors))
    }

    pub fn announce_close(&mut self) {
        local!(self, it => it.announce_close(), ())
    }

    pub fn begin_close(&mut self, graceful: bool) {
        network!(self, it => it.begin_close(graceful), ())
    }

    pub fn is_closed(&mut self) -> bool {
        network!(self, it => it.is_closed(), true)
    }

    /// Drops the transports. Routes may still name them, and then behave as if the peer had failed.
    pub fn shut(&mut self) {
        self.statistics = self.statistics();
        (self.local, self.rma, self.network) = (None, None, None);
    }
}
