//! The methods that every transport has.

use std::os::fd::{AsRawFd, RawFd};
use std::time::{Duration, Instant};

use allhands_transport::{
    Header, Hints, Lane, Link, PeerState, Progress, Rts, Sent, Sink, Transfer, Transport,
};

use crate::Tcp;
use crate::liveness::LivenessProbe;
use crate::peer::Peer;
use crate::poll::EPOLL_EVERY;
use crate::reader::{self, MAX_PAYLOAD};

/// A longer gap between two ticks means that this process was stopped, which says nothing about its peers.
const LONGEST_TICK: Duration = Duration::from_millis(500);

impl Transport for Tcp {
    fn add_peer(&mut self, number: u32, address: &[u8]) -> Result<Link, String> {
        let target =
            self.identity.decode(address, &self.host, self.listeners.iter().map(|it| &it.interface))?;
        let index = self.find_or_insert(target.identity.id);
        let peer = &mut self.peers[index];
        if peer.added.is_none() && peer.failure.is_some() {
            peer.failure = Some(LivenessProbe::start(target.addresses[0]));
            self.failed.push(index);
        }
        peer.added.get_or_insert((number, target));
        Ok(Link(index as u32))
    }

    fn remove_peer(&mut self, link: Link) {
        let index = link.0 as usize;
        self.flush(index);
        self.disconnect(index);
        self.failed.retain(|&other| other != index);
        self.expected.clear();
        self.by_id.remove(&self.peers.remove(index).id);
    }

    fn connect(&mut self, link: Link) {
        self.dial(link.0 as usize);
    }

    fn peer_state(&mut self, link: Link) -> PeerState {
        self.peers[link.0 as usize].failure.as_mut().map_or(PeerState::Up, LivenessProbe::advance)
    }

    #[inline]
    fn max_payload(&self) -> usize {
        MAX_PAYLOAD
    }

    #[inline]
    fn try_send(&mut self, link: Link, _: Lane, header: &Header, payload: &[u8]) -> Sent {
        let index = link.0 as usize;
        match self.start_frame(index, header, payload) {
            Ok(rest) => self.peers[index].writer.push(rest),
            Err(outcome) => return outcome,
        }
        self.after_write(index);
        Sent::Done
    }

    #[inline]
    unsafe fn try_send_borrowed(
        &mut self,
        link: Link,
        header: &Header,
        payload: &[u8],
    ) -> (Sent, Option<Transfer>) {
        let index = link.0 as usize;
        let rest = match self.start_frame(index, header, payload) {
            Ok(rest) => rest,
            Err(outcome) => return (outcome, None),
        };
        let peer = &mut self.peers[index];
        // SAFETY: the caller keeps the payload until `test` or `cancel` has seen the writer let go of it.
        unsafe { peer.writer.borrow(rest) };
        let transfer = peer.writer.is_borrowing().then(|| {
            peer.borrow_count = peer.borrow_count.wrapping_add(1);
            Transfer((peer.borrow_count as usize) << 32 | index)
        });
        self.after_write(index);
        (Sent::Done, transfer)
    }

    #[inline]
    fn expect(&mut self, link: Link) {
        self.expect_from(link.0 as usize);
    }

    #[inline]
    fn poll(&mut self, sink: &mut impl Sink) -> bool {
        self.poll_sockets(sink)
    }

    #[inline]
    fn wants_rendezvous(&mut self, _: Link, _: *const [u8], _: Hints) -> bool {
        false
    }

    unsafe fn send_rendezvous(&mut self, _: Link, _: &Header, _: *const [u8], _: Hints) -> Option<Transfer> {
        unreachable!("this transport asks for no rendezvous")
    }

    unsafe fn receive_rendezvous(&mut self, _: Link, _: Rts, _: *mut u8) -> Transfer {
        unreachable!("this transport announces no rendezvous")
    }

    fn decline(&mut self, _: Rts) {}

    fn test(&mut self, transfer: Transfer) -> Progress {
        if self.borrower(transfer).is_none() {
            return Progress::Done;
        }
        self.expect(Link(transfer.0 as u32));
        Progress::Waiting
    }

    fn cancel(&mut self, transfer: Transfer) -> bool {
        if let Some(peer) = self.borrower(transfer) {
            peer.writer.release();
        }
        true
    }

    fn reject(&mut self, link: Link, header: &Header) {
        let peer = &mut self.peers[link.0 as usize];
        if peer.connection.is_some() && peer.writer.is_empty() {
            peer.writer.push(&reader::prefix(header, 0));
            self.flush(link.0 as usize);
        }
    }

    fn tick(&mut self) {
        let now = Instant::now();
        let elapsed = (now - std::mem::replace(&mut self.last_tick, now)).min(LONGEST_TICK);
        (self.clock, self.since_epoll) = (self.clock + elapsed, EPOLL_EVERY);
        for index in self.dialling.iter().copied().collect::<Vec<_>>() {
            self.advance_dial(index, elapsed);
        }
        self.drop_unauthenticated(false);
        self.check_watched();
    }

    fn arm(&mut self, _waiting: bool, descriptors: &mut impl Extend<RawFd>) -> bool {
        self.since_epoll = EPOLL_EVERY;
        self.rejoin_epoll();
        descriptors.extend([self.poller.0.as_raw_fd()]);
        self.failed.is_empty()
    }

    fn begin_close(&mut self, graceful: bool) {
        if !std::mem::replace(&mut self.is_closing, true) {
            self.stats.closes_started = self.connected.len();
        }
        self.listeners.drain(..).for_each(|listener| self.poller.close(listener.socket));
        self.drop_unauthenticated(true);
        if !graceful {
            self.stats.closes_forced += self.connected.len();
        }
        for index in self.by_id.values().copied().collect::<Vec<_>>() {
            self.flush(index);
            if !graceful {
                self.disconnect(index);
            } else if self.peers[index].writer.is_empty() {
                self.stop_connecting(index);
            }
        }
    }

    /// What the peer's kernel has acknowledged stays readable there, however the connection ends afterwards.
    fn is_closed(&mut self) -> bool {
        let is_delivered = |peer: &Peer| {
            peer.writer.is_empty()
                && peer.connection.as_ref().is_none_or(|it| !it.socket.info().has_unacknowledged)
        };
        self.dialling.is_empty() && self.connected.iter().all(|&index| is_delivered(&self.peers[index]))
    }
}
