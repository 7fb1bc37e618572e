//! The engine's interface.

use std::os::fd::RawFd;

use allhands_transport::{Header, Hints, Lane, Link, PeerState, Progress, Rts, Sent, Sink, Transfer};

use super::Transport;
use crate::{Fate, Offer};

/// The most rendezvous sends that are open to one peer. The engine polls each of them in every pass.
const OPEN_SENDS: usize = 64;

struct Forward<'a, S>(&'a mut S);

impl<S: Sink> crate::Sink for Forward<'_, S> {
    #[inline]
    fn message(&mut self, source: u64, header: &Header, payload: &[u8]) {
        self.0.message(source, header, payload);
    }

    fn offer(&mut self, source: u64, header: &Header, offer: Offer) {
        self.0.rendezvous(source, header, Rts { len: offer.len, descriptor: [offer.id, 0, 0, 0] });
    }

    fn failed(&mut self, key: u64, cause: &str) {
        self.0.failed(key as u32, cause);
    }
}

fn offer(rts: Rts) -> Offer {
    Offer { id: rts.descriptor[0], len: rts.len }
}

impl allhands_transport::Transport for Transport {
    fn add_peer(&mut self, peer: u32, address: &[u8]) -> Result<Link, String> {
        Self::add_peer(self, peer.into(), address).map(|()| Link(peer)).map_err(|error| error.to_string())
    }

    fn remove_peer(&mut self, link: Link) {
        Self::remove_peer(self, link.0.into());
    }

    fn connect(&mut self, link: Link) {
        Self::connect(self, link.0.into(), crate::Lane::Data);
    }

    fn peer_state(&mut self, link: Link) -> PeerState {
        if self
            .inner
            .peers
            .get(link.0.into())
            .is_some_and(|peer| peer.state != crate::peers::PeerState::Failed)
        {
            return PeerState::Up;
        }
        match self.fate(link.0.into()) {
            None => PeerState::Up,
            Some(Fate::Ended) => PeerState::Dead,
            Some(Fate::Unknown) => PeerState::Unreachable,
        }
    }

    #[inline]
    fn max_payload(&self) -> usize {
        Self::max_payload(self)
    }

    #[inline]
    fn try_send(&mut self, link: Link, lane: Lane, header: &Header, payload: &[u8]) -> Sent {
        let lane = if lane == Lane::Data { crate::Lane::Data } else { crate::Lane::Service };
        match self.send(link.0.into(), lane, header, payload) {
            crate::Sent::Done => Sent::Done,
            crate::Sent::Busy => Sent::Busy,
            crate::Sent::Failed => Sent::Failed,
        }
    }

    #[inline]
    fn poll(&mut self, sink: &mut impl Sink) -> bool {
        self.progress(&mut Forward(sink))
    }

    fn wants_rendezvous(&mut self, link: Link, bytes: *const [u8], _hints: Hints) -> bool {
        self.rendezvous_from(link.0.into()).is_some_and(|from| bytes.len() >= from)
            && self.inner.rendezvous.sends_to(link.0.into()) < OPEN_SENDS
    }

    unsafe fn send_rendezvous(
        &mut self,
        link: Link,
        header: &Header,
        bytes: *const [u8],
        _hints: Hints,
    ) -> Option<Transfer> {
        // SAFETY: the caller keeps the bytes until the transfer has ended or `self` is dropped.
        Some(Transfer(unsafe { self.offer(link.0.into(), header, bytes.cast(), bytes.len()) }.0 as usize))
    }

    unsafe fn receive_rendezvous(&mut self, _link: Link, rts: Rts, into: *mut u8) -> Transfer {
        // SAFETY: the caller keeps the buffer until the transfer has ended or `self` is dropped.
        Transfer(unsafe { self.fetch(offer(rts), into) }.0 as usize)
    }

    fn decline(&mut self, rts: Rts) {
        Self::decline(self, offer(rts));
    }

    fn test(&mut self, transfer: Transfer) -> Progress {
        match Self::test(self, crate::Transfer(transfer.0 as u64)) {
            None => Progress::Waiting,
            Some(Ok(())) => Progress::Done,
            Some(Err(cause)) => Progress::Failed(cause),
        }
    }

    fn cancel(&mut self, transfer: Transfer) -> bool {
        let transfer = crate::Transfer(transfer.0 as u64);
        let has_ended = Self::test(self, transfer).is_some();
        if !has_ended {
            Self::cancel(self, transfer);
        }
        has_ended
    }

    fn reject(&mut self, link: Link, header: &Header) {
        self.rebuff(link.0.into(), header);
    }

    fn tick(&mut self) {
        Self::tick(self);
    }

    fn arm(&mut self, _waiting: bool, descriptors: &mut impl Extend<RawFd>) -> bool {
        let armed = Self::arm(self);
        if armed {
            descriptors.extend(self.descriptors());
        }
        armed
    }

    fn begin_close(&mut self, graceful: bool) {
        Self::begin_close(self, graceful);
    }

    fn is_closed(&mut self) -> bool {
        Self::is_closed(self)
    }
}
