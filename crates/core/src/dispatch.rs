//! The receive handler: it takes messages from the transports and hands each to its subsystem.
//!
//! This runs inside the transports, so the subsystems only copy, reduce with kernels, and queue events.

use allhands_transport::{Link, Payload, PeerState, Rts, Sink};

use crate::base::Base;
use crate::buffer::RawBufMut;
use crate::channel::{DirectPiece, Gone, PeerId};
use crate::coll::{Collectives, SpinBudget};
use crate::fabric::Fabric;
use crate::p2p::{Closure, Event, PointToPoint};
use crate::rma::RemoteMemory;
use crate::wire::{Header, Packet, RawHeader};

/// The most messages taken from one local peer in one go, so that a fast sender cannot starve the rest.
/// A queue holds fewer.
const DRAINED_AT_ONCE: usize = 64;

/// The subsystems, and the state that they share.
pub(crate) struct Subsystems {
    pub fabric: Fabric,
    pub base: Base,
    pub coll: Collectives,
    pub p2p: PointToPoint,
    pub rma: RemoteMemory,
    /// Whether messages or remote memory have ever been used, so that packets may come at any time.
    pub expects_packets: bool,
    /// Whether the last poll of the local peers found something, so that more is likely behind the next message.
    is_streaming: bool,
}

struct Handler<'a> {
    base: &'a mut Base,
    coll: &'a mut Collectives,
    p2p: &'a mut PointToPoint,
    rma: &'a mut RemoteMemory,
    expects_packets: &'a mut bool,
}

impl Handler<'_> {
    /// Returns false for data whose receive is not posted, unless it may be kept in the unexpected queue.
    #[inline]
    fn dispatch(&mut self, from: PeerId, header: &Header, payload: Payload, may_keep: bool) -> bool {
        let base = &mut *self.base;
        match payload {
            Payload::Eager(bytes) if header.is_packet() => {
                *self.expects_packets = true;
                match Packet::decode(header) {
                    Some(packet) if packet.kind.is_remote_memory() => {
                        self.rma.receive_packet(base, from, &packet, bytes)
                    }
                    Some(packet) => self.p2p.receive_packet(base, from, &packet, bytes),
                    None => {}
                }
            }
            Payload::Eager(bytes) if !header.is_data() => {
                base.channel
                    .receive_control(from, header, bytes)
                    .into_iter()
                    .for_each(|key| self.coll.wake(key));
            }
            Payload::Eager(piece)
                if PointToPoint::owns(header.key) && self.p2p.deliver(base, from, header, piece) => {}
            Payload::Eager(piece) if self.coll.deliver(base, from, header, piece) => {}
            _ if !may_keep => return false,
            _ => {
                base.channel.keep(from, header, payload);
                self.coll.wake(header.key);
                if base.teams.find(header.key.team).is_none() && base.teams.is_retired(header.key.team) {
                    base.channel.strays.push((from, header.key));
                }
            }
        }
        true
    }

    fn receive(&mut self, source: u64, header: &RawHeader, payload: Payload) {
        let from = self.base.channel.enter(source);
        self.base.channel[from].contacted = true;
        self.dispatch(from, &Header::read(header), payload, true);
    }

    /// Finds the posted receive of a piece that the transport reads by itself.
    fn place(&mut self, source: u64, header: &RawHeader, len: usize, is_written: bool) -> Option<RawBufMut> {
        let from = self.base.channel.enter(source);
        self.base.channel[from].contacted = true;
        if is_written {
            self.base.channel.consumed(from, len);
        }
        let piece = DirectPiece { from, header: Header::read(header), len, is_written };
        match PointToPoint::owns(piece.header.key) {
            true => self.p2p.place(self.base, &piece),
            false => self.coll.place(self.base, &piece),
        }
    }
}

impl Sink for Handler<'_> {
    fn message(&mut self, source: u64, header: &RawHeader, payload: &[u8]) {
        self.receive(source, header, Payload::Eager(payload));
    }

    fn destination(&mut self, source: u64, header: &RawHeader, len: usize) -> Option<&mut [u8]> {
        let place = self.place(source, header, len, false)?;
        // SAFETY: only the posted receive accesses these bytes. It can neither run nor end while `self` is borrowed.
        Some(unsafe { std::slice::from_raw_parts_mut(place.as_ptr(), place.len()) })
    }

    fn delivered(&mut self, source: u64, header: &RawHeader, len: usize) {
        self.place(source, header, len, true);
    }

    fn rendezvous(&mut self, source: u64, header: &RawHeader, rts: Rts) {
        self.receive(source, header, Payload::Rendezvous(rts));
    }

    fn failed(&mut self, peer: PeerId, cause: &str) {
        self.base.channel.disconnect(peer, cause);
    }
}

impl Subsystems {
    pub fn new(fabric: Fabric, base: Base, coll: Collectives, rma: RemoteMemory) -> Self {
        Self {
            fabric,
            base,
            coll,
            p2p: PointToPoint::default(),
            rma,
            expects_packets: false,
            is_streaming: false,
        }
    }

    #[inline(always)]
    fn split(&mut self) -> (&mut Fabric, Handler<'_>) {
        let Self { fabric, base, coll, p2p, rma, expects_packets, .. } = self;
        (fabric, Handler { base, coll, p2p, rma, expects_packets })
    }

    pub fn poll_network(&mut self) -> bool {
        let (fabric, mut handler) = self.split();
        fabric.poll_network(&mut handler)
    }

    /// Takes what this context has sent to itself.
    #[inline(always)]
    pub fn poll_loopback(&mut self) -> bool {
        let (fabric, mut handler) = self.split();
        fabric.has_loopback().then(|| fabric.poll_loopback(&mut handler)).is_some()
    }

    /// Takes messages from a local peer's queue, and returns whether there were any.
    ///
    /// Unless it takes `all`, it stops at data that would go to the unexpected queue. It also stops once an operation
    /// has ended or a lone message for a handler has come, since the next receive is then likely to be posted soon.
    #[inline]
    fn take_from(&mut self, peer: PeerId, link: Link, all: bool) -> bool {
        if !self.fabric.has_sent(link) {
            return false;
        }
        let (is_streaming, (fabric, mut handler)) = (self.is_streaming, self.split());
        let (mut count, due) = (0, handler.p2p.handlers.due());
        while count < DRAINED_AT_ONCE
            && let Some((header, payload)) = fabric.peek(link)
        {
            if !handler.dispatch(peer, &Header::read(header), payload, all) {
                handler.base.channel.obstruct(peer);
                break;
            }
            fabric.pop(link);
            count += 1;
            if !all && (handler.base.parts.has_news() || !is_streaming && handler.p2p.handlers.due() > due) {
                break;
            }
        }
        count > 0
    }

    /// The same for any peer. Only local ones have a queue.
    pub fn drain(&mut self, peer: PeerId, all: bool) -> bool {
        self.base.channel[peer].route.local().is_some_and(|link| self.take_from(peer, link, all))
    }

    /// The same for all local peers.
    pub fn poll_local(&mut self, all: bool) -> bool {
        let mut moved = false;
        for index in 0..self.base.channel.local.len() {
            let (peer, link) = self.base.channel.local[index];
            moved |= self.take_from(peer, link, all);
        }
        self.is_streaming = if all { self.is_streaming | moved } else { moved };
        moved
    }

    /// Whether the engine has nothing to do but wait for one active message from this host.
    #[inline]
    pub fn only_awaits_active(&self) -> bool {
        let Self { base, fabric, p2p, rma, is_streaming, .. } = self;
        let is_busy = base.requests.pending() + p2p.handlers.due() > 0
            || p2p.has_work()
            || rma.has_work()
            || base.channel.has_control()
            || base.closing;
        p2p.handlers.exist()
            && !(is_busy
                || *is_streaming && self.next_sender().is_some()
                || base.oversubscribed
                || fabric.has_network())
    }

    #[inline(always)]
    fn next_sender(&self) -> Option<(PeerId, Link)> {
        let has_message = |link| self.fabric.has_sent(link) && self.fabric.look(link, &mut 1, 0);
        self.base.channel.local.iter().copied().find(|&(_, link)| has_message(link))
    }

    /// Waits about a microsecond for a local message, and returns its handler's call if it can skip the queue.
    #[inline]
    pub fn await_active(&mut self, packet: &mut Vec<u8>) -> Option<(Closure, Event)> {
        let polls = SpinBudget::SPINNING.polls as usize / self.base.channel.local.len().max(1);
        let (poll, sender) = (0..polls).find_map(|poll| Some((poll, self.next_sender()?)))?;
        self.is_streaming = poll == 0;
        self.p2p.call_at_once(&mut self.base, &mut self.fabric, sender, packet)
    }

    /// Notices if a local peer has died or left, after taking all that it has sent.
    pub fn check_liveness(&mut self, peer: PeerId) {
        let route = self.base.channel[peer].route;
        let state = if route.local().is_some() { self.fabric.peer_state(route) } else { PeerState::Up };
        let silent = state != PeerState::Closing;
        if state == PeerState::Up || self.base.channel[peer].gone().is_some_and(|gone| gone.silent == silent)
        {
            return;
        }
        while self.drain(peer, true) && silent {}
        let gone = if state == PeerState::Dead {
            Gone::crashed("died or exited".into())
        } else {
            Gone::closed(silent)
        };
        self.base.channel.set_gone(peer, gone);
    }

    pub fn check_local_peers(&mut self) {
        for index in 0..self.base.channel.local.len() {
            self.check_liveness(self.base.channel.local[index].0);
        }
    }
}
