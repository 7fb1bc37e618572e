//! The methods that every transport has. A peer's [`Link`] holds the number under which it was added, called its key.

use std::os::fd::{AsRawFd, RawFd};

use allhands_transport::{Header, Hints, Lane, Link, PeerState, Progress, Rts, Sent, Sink, Transfer};

use super::Transport;
use super::close::Phase;
use crate::address::Address;
use crate::endpoint::Endpoint;
use crate::peers::ConnectionState;
use crate::receive_handler::AmHeader;
use crate::{Error, log, rdma};

impl allhands_transport::Transport for Transport {
    fn add_peer(&mut self, peer: u32, address: &[u8]) -> Result<Link, String> {
        let inner = &mut *self.inner;
        let added = Address::decode(address).ok_or(Error::BadAddress).and_then(|address| {
            inner.ours.check(&address)?;
            inner.peers.add(peer, address)
        });
        added.map(|()| Link(peer)).map_err(|error| error.to_string())
    }

    /// Frees all that is held for a peer that has failed or closed: its address, its endpoints, its liveness probe
    /// and its registered listen addresses. An unknown key is ignored, and the key may be used again.
    ///
    /// The endpoints are force-closed, so messages that are still queued for the peer are dropped, and transfers
    /// with it end with an error. No [`Sink::failed`] for it follows.
    fn remove_peer(&mut self, Link(key): Link) {
        let _capture = log::capture();
        let inner = &mut *self.inner;
        let Some(id) = inner.peers.remove(key).map(|peer| peer.address.id) else { return };
        inner.rendezvous.abandon(Some((key, id)));
        inner.watch.iter_mut().for_each(|watch| watch.remove(key, id));
        inner.failures.retain(|failure| failure.key != key);
        inner.data.shared.failed_keys.borrow_mut().retain(|&failed| failed != key);
        inner.data.shared.connections.prune(inner.peers.len());
        // UCX releases a closed endpoint in a later progress of its worker.
        inner.schedule.all = true;
        inner.register_workers();
    }

    fn connect(&mut self, Link(key): Link) {
        let _capture = log::capture();
        self.inner.endpoint(key, Lane::Data);
    }

    fn watch(&mut self, Link(key): Link) {
        if self.inner.watch.is_some() {
            let _capture = log::capture();
            self.inner.watch_stalled(key);
        }
    }

    /// For a failed peer this runs the liveness probe, whose result takes at most a second and then does not change.
    fn peer_state(&mut self, Link(key): Link) -> PeerState {
        let inner = &mut *self.inner;
        let Some(peer) = inner.peers.get_mut(key) else { return PeerState::Unreachable };
        if peer.state != ConnectionState::Failed {
            return PeerState::Up;
        }
        if let Some(watch) = inner.watch.as_mut().filter(|_| !peer.address.watch.is_empty()) {
            return watch.state(key, &peer.address.watch);
        }
        peer.liveness_probe.get_or_insert_with(|| inner.ours.probe(&peer.address)).advance()
    }

    /// It is a multiple of 64.
    #[inline]
    fn max_payload(&self) -> usize {
        self.inner.settings.max_payload()
    }

    #[inline]
    fn fragment_size(&mut self, Link(key): Link) -> usize {
        self.inner.fragment_size(key)
    }

    #[inline]
    fn try_send(&mut self, Link(key): Link, lane: Lane, header: &Header, payload: &[u8]) -> Sent {
        let _capture = log::capture();
        let inner = &mut *self.inner;
        let (lane, am_header) = (inner.resolve(lane), AmHeader::new(inner.ours.id, header));
        let sent =
            inner.endpoint(key, lane).map_or(Sent::Failed, |endpoint| endpoint.send(&am_header, payload));
        match (sent, lane) {
            (Sent::Done, Lane::Data) => inner.stats.messages += 1,
            (Sent::Done, Lane::Service) => inner.stats.service_messages += 1,
            _ => {}
        }
        sent
    }

    /// If the sink panics, the panic resumes from here once UCX has returned, and nothing else is lost.
    #[inline]
    fn poll(&mut self, sink: &mut impl Sink) -> bool {
        let _capture = log::capture();
        self.inner.progress(sink)
    }

    fn wants_rendezvous(&mut self, Link(key): Link, bytes: *const [u8], _hints: Hints) -> bool {
        self.inner.wants_rendezvous(key, bytes.len())
    }

    unsafe fn send_rendezvous(
        &mut self,
        Link(key): Link,
        header: &Header,
        bytes: *const [u8],
        _hints: Hints,
    ) -> Option<Transfer> {
        let _capture = log::capture();
        let inner = &mut *self.inner;
        // Only the endpoint for messages reports the peer's failure, so it must exist too.
        let connected = inner.endpoint(key, Lane::Data).is_some();
        let Some(peer) = inner.peers.get(key).filter(|_| connected) else {
            return Some(inner.rendezvous.refuse("the peer cannot be reached".into()));
        };
        let am_header = AmHeader::new(inner.ours.id, header);
        // SAFETY: the caller keeps the buffer valid until the transfer has ended or `self` is dropped.
        let transfer = unsafe { inner.rendezvous.send(key, &peer.address.data, am_header, bytes) };
        inner.stats.rendezvous += 1;
        inner.register_workers();
        Some(transfer)
    }

    unsafe fn receive_rendezvous(&mut self, _link: Link, rts: Rts, into: *mut u8) -> Transfer {
        let _capture = log::capture();
        // SAFETY: the caller keeps the buffer valid until the transfer has ended or `self` is dropped.
        unsafe { self.inner.rendezvous.receive(rts, into) }
    }

    /// The sender's transfer completes without moving the data.
    fn decline(&mut self, rts: Rts) {
        let _capture = log::capture();
        self.inner.rendezvous.decline(rts);
    }

    fn test(&mut self, transfer: Transfer) -> Progress {
        match self.inner.rendezvous.test(transfer) {
            None => Progress::Waiting,
            Some(Ok(())) => Progress::Done,
            Some(Err(cause)) if self.inner.watch.is_some() => {
                Progress::Failed(rdma::with_locked_memory_limit(cause))
            }
            Some(Err(cause)) => Progress::Failed(cause),
        }
    }

    /// If more than eight sends to the peer are under way, those that share this one's endpoint fail with it.
    fn cancel(&mut self, transfer: Transfer) -> bool {
        let _capture = log::capture();
        if self.inner.rendezvous.test(transfer).is_some() {
            return true;
        }
        self.inner.rendezvous.cancel(transfer);
        self.inner.register_workers();
        false
    }

    fn reject(&mut self, Link(key): Link, header: &Header) {
        let _capture = log::capture();
        let inner = &mut *self.inner;
        let Some(peer) = inner.peers.get_mut(key).filter(|_| matches!(inner.phase, Phase::Open)) else {
            return;
        };
        if peer.rejection.as_ref().is_none_or(|endpoint| endpoint.failure().is_some()) {
            peer.rejection =
                Endpoint::new(&inner.data, &peer.address.data, None).map(Endpoint::for_messages).ok();
            peer.register(&inner.ours);
        }
        peer.rejection
            .iter()
            .for_each(|endpoint| _ = endpoint.send(&AmHeader::new(inner.ours.id, header), &[]));
    }

    fn tick(&mut self) {
        self.inner.tick_watch();
        if self.inner.count_tick() {
            self.adjust_sockets();
        }
    }

    /// Whatever this returns, the next poll includes every worker.
    fn arm(&mut self, waiting: bool, descriptors: &mut impl Extend<RawFd>) -> bool {
        let _capture = log::capture();
        let armed = self.inner.arm_workers() && !(waiting && self.inner.protocols.must_poll);
        if armed {
            descriptors.extend([self.inner.data.descriptor().as_raw_fd(), self.inner.others.as_raw_fd()]);
        }
        armed
    }

    /// It declines every RTS. A graceful close also waits for the transfers that are under way.
    fn begin_close(&mut self, graceful: bool) {
        let _capture = log::capture();
        self.inner.start_close(graceful);
    }

    /// Once this is true, drop the transport or go on polling it: a peer's own graceful close waits for one or the
    /// other.
    fn is_closed(&mut self) -> bool {
        let _capture = log::capture();
        self.inner.advance_close();
        matches!(self.inner.phase, Phase::Closed) && self.inner.rendezvous.is_idle()
    }
}
