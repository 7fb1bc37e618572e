//! Long messages. Their data moves on the channel like a collective's, with its protocols, credit and cancellation.

use std::collections::VecDeque;

use allhands_transport::Hints;

use super::{PointToPoint, Record};
use crate::base::Base;
use crate::buffer::{RawBuf, RawBufMut};
use crate::channel::{Channel, DirectPiece, Envelope, Fault, LastPiece, Peer, PeerId, Receive, Send};
use crate::fabric::{Fabric, Route};
use crate::parts::{Cause, Part};
use crate::wire::{Header, Key, Kind, LongRts, Packet};
use crate::{Map, Set};

/// What the keys of long messages have in place of a team's id.
const NO_TEAM: u64 = u64::from_be_bytes(*b"ah-long.");
/// Users are promised that a message of this length does not wait for its receive. On RDMA it takes several packets.
const ALWAYS_EAGER: usize = 32 << 10;
/// With this many long messages under way to a peer, further ones beyond that length wait for a CTS.
const SENDS_WITHOUT_CTS: usize = 4;
/// With this many, shorter ones wait their turn. It exceeds the number of those that can be waiting for a receive.
const SENDS_AT_ONCE: usize = 2 * (SENDS_WITHOUT_CTS + RECEIVES_AT_ONCE);
/// With this many under way from a peer, no further CTS is sent.
const RECEIVES_AT_ONCE: usize = 8;
/// The most pieces that one message sends in one turn.
const PIECES_PER_TURN: usize = 8;
const HINTS: Hints =
    Hints { single_receiver: true, busy: false, read_in_place: false, oversubscribed: false };

/// A long message whose data is moving.
struct Active<T> {
    part: Part,
    state: T,
    /// Once this is set, the message only waits until no transport uses its buffer.
    outcome: Option<Result<(), Cause>>,
}

/// The long messages to and from one peer.
#[derive(Default)]
pub(super) struct LongMessages {
    /// The number of our next RTS, and of the peer's.
    next: [u32; 2],
    /// Our messages that wait for a CTS.
    awaiting_cts: Map<u32, (Part, RawBuf<'static>)>,
    sending: Vec<Active<Send>>,
    /// The peer's messages that have matched a receive, and whose CTS has not been sent yet.
    matched: VecDeque<Active<(Receive, RawBufMut)>>,
    receiving: Vec<Active<(Receive, RawBufMut)>>,
    /// The numbers of the peer's messages that are still wanted.
    wanted: Set<u32>,
}

fn envelope(peer: PeerId, part: Part, number: u32) -> Envelope {
    Envelope {
        rank: part.rank().unwrap_or_default(),
        peer,
        key: Key { team: NO_TEAM, seq: number, tag: 0 },
        signature: 0,
    }
}

pub(super) fn cause_of(fault: Fault, rank: u32) -> Cause {
    match fault {
        Fault::Gone { .. } => Cause::Left(Some(rank)),
        Fault::Broken { cause, .. } => Cause::Broken(rank, cause),
        Fault::Unreadable { cause, .. } => {
            Cause::Broken(rank, format!("{cause}; ALLHANDS_SINGLE_COPY=off avoids that"))
        }
        Fault::Device(cause) => Cause::Device(cause),
        _ => Cause::Broken(rank, "it was not as long as announced".into()),
    }
}

impl LongMessages {
    #[inline(always)]
    pub fn is_idle(&self) -> bool {
        self.sending.is_empty() && self.receiving.is_empty() && self.matched.is_empty()
    }

    /// `None` if the message has to wait until others have left.
    pub fn next_rts(&self, peer: &Peer, len: usize, synchronous: bool) -> Option<LongRts> {
        let needs_cts = synchronous
            || peer.route == Route::Myself
            || peer.credit <= 0
            || (len > ALWAYS_EAGER && self.sending.len() >= SENDS_WITHOUT_CTS);
        let rts = LongRts { len: len as u64, number: self.next[0], needs_cts: needs_cts.into() };
        (needs_cts || self.sending.len() < SENDS_AT_ONCE).then_some(rts)
    }

    pub fn rts_sent(&mut self, to: PeerId, part: Part, rts: LongRts, data: RawBuf<'static>) {
        self.next[0] = rts.number.wrapping_add(1);
        match rts.needs_cts {
            0 => self.start_sending(to, part, rts.number, data, data.len() <= ALWAYS_EAGER),
            _ => _ = self.awaiting_cts.insert(rts.number, (part, data)),
        }
    }

    fn start_sending(&mut self, to: PeerId, part: Part, number: u32, data: RawBuf<'static>, is_eager: bool) {
        let mut state = Send::new(envelope(to, part, number), data, HINTS, 1, false);
        if is_eager {
            state.continue_with(data, 0);
        }
        self.sending.push(Active { part, state, outcome: None });
    }

    pub fn rts_received(&mut self, rts: LongRts) {
        self.next[1] = rts.number.wrapping_add(1);
        self.wanted.insert(rts.number);
    }
}

impl Active<Send> {
    /// Sends some pieces, and returns the outcome once the buffer is free.
    fn advance(
        &mut self,
        record: &mut Record,
        channel: &mut Channel,
        fabric: &mut Fabric,
        moved: &mut bool,
    ) -> Option<Result<(), Cause>> {
        let (peer, send) = (self.state.to.peer, &mut self.state);
        for _ in 0..if self.outcome.is_none() { PIECES_PER_TURN } else { 0 } {
            channel.moved = false;
            match record.advance_send(send, channel, fabric) {
                Ok(true) => return Some(Ok(())),
                Ok(false) if channel.moved => *moved = true,
                Ok(false) => break,
                Err(fault) => {
                    self.outcome = Some(Err(cause_of(*fault, send.to.rank)));
                    break;
                }
            }
        }
        // A receiver that has refused a message also declines its rendezvous. To cancel that instead would force an
        // endpoint shut, perhaps while it connects.
        let refused = matches!(self.outcome, Some(Ok(()) | Err(Cause::Declined { .. })));
        let will_be_declined = refused
            && send.is_rendezvous()
            && channel[peer].route.is_network()
            && channel[peer].gone().is_none();
        if will_be_declined && matches!(send.advance(channel, fabric, &mut LastPiece::default()), Ok(false)) {
            return None;
        }
        self.outcome.take_if(|_| send.stop(channel, fabric))
    }
}

impl PointToPoint {
    /// Starts to receive a long message.
    pub(super) fn receive_long(&mut self, from: PeerId, part: Part, rts: LongRts, into: RawBufMut) {
        let long = &mut self.peers.activate(from).long;
        let active = Active {
            part,
            state: (Receive::new(envelope(from, part, rts.number), into.len()), into),
            outcome: None,
        };
        match rts.needs_cts {
            0 => long.receiving.push(active),
            _ => long.matched.push_back(active),
        }
    }

    /// Tells the sender, with a packet of this kind, that nobody will take a long message.
    pub(super) fn refuse_long(&mut self, base: &mut Base, from: PeerId, rts: LongRts, kind: Kind) {
        self.peers.get(from).long.wanted.remove(&rts.number);
        self.send_reply(from, Packet { value: base.closing.into(), ..Packet::new(kind, 0, rts.number) });
        base.channel.discard(from, Key { team: NO_TEAM, seq: rts.number, tag: 0 });
    }

    /// Takes in a CTS or a refusal.
    pub(super) fn receive_long_reply(&mut self, base: &mut Base, from: PeerId, packet: &Packet) {
        let long = &mut self.peers.activate(from).long;
        let outcome = |part: Part| match packet.kind {
            Kind::Skip => Ok(()),
            _ => Err(Cause::Declined { rank: part.rank().unwrap_or_default(), closing: packet.value == 1 }),
        };
        match long.awaiting_cts.remove(&packet.index) {
            Some((part, data)) if packet.kind == Kind::Cts => {
                long.start_sending(from, part, packet.index, data, false)
            }
            Some((part, _)) => base.parts.end(part, outcome(part)),
            None => {
                let refused = long
                    .sending
                    .iter_mut()
                    .find(|it| it.state.to.key.seq == packet.index && packet.kind != Kind::Cts);
                refused.map(|send| send.outcome.get_or_insert(outcome(send.part)));
            }
        }
    }

    /// Passes a piece in a transport's memory to its long message. Returns whether that took it.
    #[inline]
    pub fn deliver(&mut self, base: &mut Base, from: PeerId, header: &Header, piece: &[u8]) -> bool {
        self.open_receives(from)
            .any(|(receive, into)| receive.deliver(&mut base.channel, from, header, piece, into))
    }

    /// The receives from a peer that a transport may deliver to.
    #[inline(always)]
    fn open_receives(&mut self, from: PeerId) -> impl Iterator<Item = &mut (Receive, RawBufMut)> {
        (self.peers.get(from).long.receiving.iter_mut())
            .filter(|it| it.outcome.is_none() && !self.records[it.part.request.index()].stages_receive())
            .map(|it| &mut it.state)
    }

    /// As [`Receive::place`].
    pub fn place(&mut self, base: &Base, piece: &DirectPiece) -> Option<RawBufMut> {
        self.open_receives(piece.from).find_map(|(receive, into)| receive.place(&base.channel, piece, *into))
    }

    /// Whether a key is that of a long message.
    #[inline(always)]
    pub fn owns(key: Key) -> bool {
        key.team == NO_TEAM
    }

    /// Whether such a key belongs to a message that was announced, and that nobody will take.
    pub fn is_unwanted(&self, from: PeerId, key: Key) -> bool {
        let long = self.peers.find(from).map(|state| &state.long);
        long.is_some_and(|long| {
            long.next[1].wrapping_sub(key.seq) as i32 > 0 && !long.wanted.contains(&key.seq)
        })
    }

    pub(super) fn advance_long(&mut self, base: &mut Base, fabric: &mut Fabric, peer: PeerId) -> bool {
        let mut moved = false;
        self.peers.get(peer).long.sending.retain_mut(|send| {
            if let (Some(cause), None) = (base.abandonment(send.part, peer), &send.outcome) {
                send.outcome = Some(Err(cause));
            }
            send.advance(&mut self.records[send.part.request.index()], &mut base.channel, fabric, &mut moved)
                .map(|outcome| base.parts.end(send.part, outcome))
                .is_none()
        });
        let mut position = 0;
        while let Some(Active { state, outcome, part }) =
            self.peers.get(peer).long.receiving.get_mut(position)
        {
            base.channel.moved = false;
            if outcome.is_none() {
                let ended = self.records[part.request.index()]
                    .advance_receive(state, &mut base.channel, fabric)
                    .map_err(|fault| cause_of(*fault, state.0.from.rank));
                *outcome = ended.map(|whole| whole.then_some(())).transpose();
            }
            if outcome.is_none() && !base.channel.moved {
                *outcome = base.abandonment(*part, peer).map(Err);
            }
            moved |= base.channel.moved;
            let (receive, _) = state;
            let Some(outcome) = outcome.take_if(|_| receive.stop(&base.channel, fabric)) else {
                position += 1;
                continue;
            };
            let (part, number) = (*part, receive.from.key.seq);
            let long = &mut self.peers.get(peer).long;
            long.receiving.remove(position);
            long.wanted.remove(&number);
            self.end_receive(base, part, outcome);
        }
        while let long = &mut self.peers.get(peer).long
            && long.receiving.len() < RECEIVES_AT_ONCE
            && let Some(active) = long.matched.pop_front()
        {
            let cts = Packet::new(Kind::Cts, active.part.team, active.state.0.from.key.seq);
            long.receiving.push(active);
            self.send_reply(peer, cts);
            moved = true;
        }
        moved
    }

    /// Stops the long messages that can no longer succeed. Those under way find out by themselves if the peer is gone.
    pub(super) fn fail_long(&mut self, base: &mut Base, peer: PeerId) {
        let long = &mut self.peers.get(peer).long;
        long.awaiting_cts.retain(|_, (part, _)| {
            base.obstacle(*part, peer, false).map(|cause| base.parts.end(*part, Err(cause))).is_none()
        });
        let (failed, waiting) =
            long.matched.drain(..).partition(|it| base.obstacle(it.part, peer, false).is_some());
        long.matched = waiting;
        long.receiving.extend::<VecDeque<_>>(failed);
        let sending = long.sending.iter_mut().map(|it| (it.part, &mut it.outcome));
        for (part, outcome) in sending.chain(long.receiving.iter_mut().map(|it| (it.part, &mut it.outcome))) {
            if let Some(cause @ Cause::Revoked) = base.obstacle(part, peer, false) {
                *outcome = Some(Err(cause));
            }
        }
    }
}
