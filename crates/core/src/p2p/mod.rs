//! Point-to-point: tagged and active messages.
//!
//! A short message is one packet. For a long one the packet is an RTS, and the data follows like a collective's.
//! A sender that is out of credit sends only the RTS, and the data after the receiver's CTS. So a slow receiver keeps
//! a window of bytes, and one short record for each send that is still waiting.

mod active;
mod long;
mod match_queue;
mod receive;
mod send;
mod staged;
mod withdraw;

use std::collections::BTreeMap;

use allhands_algorithms::Rank;

pub(crate) use self::active::{Closure, Event, Handlers, Trigger};
use self::long::LongMessages;
use self::match_queue::MatchQueue;
use self::receive::{Message, Posted};
use self::send::SendQueue;
use self::withdraw::Receipt;
use crate::base::Base;
use crate::buffer::Owned;
use crate::channel::{PeerId, PerPeer};
use crate::fabric::Fabric;
use crate::parts::{Cause, Part};
use crate::requests::RequestId;
use crate::teams::TeamSlot;
use crate::wire::{Kind, Packet};
use crate::{Map, Set};

/// The match queues of one team.
#[derive(Default)]
struct TeamQueues {
    posted: MatchQueue<Posted>,
    unexpected: MatchQueue<Message>,
    /// Active messages that have no handler, by id and sequence number.
    unhandled: BTreeMap<(u64, u64), Message>,
    /// How many messages are on their way to receives that were dropped. Until they are back in the queue nothing is
    /// matched, since it could overtake them.
    returning: usize,
    /// Whether no further receive or handler can be added, so that a message which matches none is declined.
    is_shut: bool,
    /// Why no message can come from any rank, as of this count of departures.
    silence: (u64, Option<Cause>),
    /// On a farm, the failed ranks that a receive from any rank has reported. Each is reported once.
    reported: Set<Rank>,
}

#[derive(Default)]
struct PeerState {
    queue: SendQueue,
    long: LongMessages,
}

/// What is kept of one operation beside its parts.
#[derive(Default)]
struct Record {
    id: RequestId,
    /// Whether the caller takes the result at once, so that the request cannot be dropped.
    blocking: bool,
    /// Its receive's number among the posted ones.
    posted: u64,
    /// The message that it has taken.
    receipt: Option<Receipt>,
    /// A message that does not fit the receive, and why. It is kept for the next receive until the error is taken.
    unfit: (Owned, Option<Cause>),
    /// Bytes that it sends from a copy of its own.
    copy: Owned,
    /// The peer whose buffered bytes that copy counts toward, if the caller did not wait for the send.
    buffered_for: Option<PeerId>,
    /// Set if its buffers may be in CUDA memory.
    staged: Option<Box<staged::Staged>>,
}

#[derive(Default)]
pub(crate) struct PointToPoint {
    /// By team id. Messages may come before the team exists here.
    teams: Map<u64, TeamQueues>,
    peers: PerPeer<PeerState>,
    /// By request.
    records: Vec<Record>,
    pub handlers: Handlers,
    /// The last sequence number given to a message or a posted receive.
    sequence: u64,
    /// The bytes of all sends that wait in copies of their own.
    buffered: usize,
    /// Where a packet's payload is put together.
    staging: Vec<u8>,
    /// The receives whose short message is on its way to CUDA memory.
    copying_in: Vec<Part>,
}

impl PointToPoint {
    /// Starts an operation's record.
    #[inline]
    pub fn open(&mut self, id: RequestId, blocking: bool) {
        *id.entry_in(&mut self.records) = Record { id, blocking, ..Record::default() };
    }

    #[inline]
    fn record(&mut self, id: RequestId) -> Option<&mut Record> {
        self.records.get_mut(id.index()).filter(|record| record.id == id)
    }

    /// Frees what an operation held, now that its parts have ended. Returns a failure that was put off until then.
    #[inline]
    pub fn parts_ended(&mut self, id: RequestId) -> Option<Cause> {
        let record = self.record(id)?;
        record.staged.iter_mut().for_each(|staged| staged.release());
        let (copy, buffered_for, cause) =
            (std::mem::take(&mut record.copy), record.buffered_for, record.unfit.1.take());
        if let Some(peer) = buffered_for {
            self.release_buffered(peer, copy.len());
        }
        cause
    }

    /// The caller has taken an operation's error, so a message that did not fit is discarded.
    #[cold]
    pub fn error_taken(&mut self, id: RequestId) {
        if let Some(record) = self.record(id) {
            record.unfit.0 = Owned::default();
        }
    }

    /// Acts on a packet. This may run inside a transport, so it only copies and queues events.
    #[inline]
    pub fn receive_packet(&mut self, base: &mut Base, from: PeerId, packet: &Packet, payload: &[u8]) {
        match packet.kind {
            Kind::Tagged | Kind::Active => self.receive_message(base, from, packet, payload),
            _ => self.receive_long_reply(base, from, packet),
        }
    }

    #[inline(always)]
    pub fn has_work(&self) -> bool {
        self.peers.has_work() | !self.copying_in.is_empty()
    }

    /// Gives each peer that has queued packets or long messages a turn. Returns whether anything happened.
    pub fn progress(&mut self, base: &mut Base, fabric: &mut Fabric) -> bool {
        let (mut moved, mut position) = (!self.copying_in.is_empty() && self.write_short_messages(base), 0);
        while let Some(peer) = self.peers.active(position) {
            moved |= self.send_queued(base, fabric, peer);
            if !self.peers.get(peer).long.is_idle() {
                moved |= self.advance_long(base, fabric, peer);
            }
            let PeerState { queue, long } = self.peers.get(peer);
            match queue.is_empty() && long.is_idle() {
                true => self.peers.deactivate(position),
                false => position += 1,
            }
        }
        moved
    }

    /// Ends the parts that can no longer succeed: after a departure or the start of the close.
    #[cold]
    pub fn fail_pending(&mut self, base: &mut Base) {
        for team in self.teams.keys().copied().collect::<Vec<_>>() {
            self.fail_receives(base, team);
        }
        self.fail_with_peers(base);
        self.handlers.queue_departures(base);
        if base.closing {
            self.discard_due(base);
        }
    }

    /// The same, for queued packets and long messages alone.
    #[cold]
    pub fn fail_with_peers(&mut self, base: &mut Base) {
        for peer in self.peers.ids() {
            self.fail_queued(base, peer);
            self.fail_long(base, peer);
        }
    }

    /// Declines a team's messages from now on, unless a receive or a handler is there for them.
    pub fn shut_team(&mut self, base: &mut Base, team: u64) {
        let Some(queues) = self.teams.get_mut(&team) else { return };
        queues.is_shut = true;
        // Posted receives may have their messages among the unexpected ones. This is repeated when matching resumes.
        if queues.returning > 0 {
            return;
        }
        let (unexpected, unhandled) = (queues.unexpected.take_all(), std::mem::take(&mut queues.unhandled));
        unexpected
            .into_values()
            .chain(unhandled.into_values())
            .for_each(|message| self.discard(base, message));
    }

    pub fn retire_team(&mut self, base: &mut Base, team: u64) {
        self.shut_team(base, team);
        self.teams.remove(&team);
    }

    /// Forgets a peer that is in no team, and what it has sent for teams that were never made here.
    pub fn free_peer(&mut self, base: &mut Base, peer: PeerId) {
        for team in
            self.teams.keys().copied().filter(|&team| base.teams.find(team).is_none()).collect::<Vec<_>>()
        {
            let (queues, is_from) = (&self.teams[&team], |message: &Message| message.arrival.from == peer);
            if queues.unexpected.iter().any(|(_, it)| is_from(it)) || queues.unhandled.values().any(is_from) {
                self.retire_team(base, team);
            }
        }
        self.peers.reset(peer);
    }

    /// Whether a packet for this peer waits in its send queue.
    pub fn is_sending_to(&self, peer: PeerId) -> bool {
        self.peers.find(peer).is_some_and(|state| !state.queue.is_empty())
    }

    /// Mentions a message that nobody has asked for. A wrong tag leaves one, and so do ranks that all send first.
    pub fn hint(&self, base: &Base, slot: TeamSlot) -> Option<String> {
        let status = self.teams.get(&base.teams[slot].id)?.unexpected.iter().next()?.1.arrival.status;
        Some(format!(
            " (a message from rank {} with tag {} waits here for a receive)",
            status.source, status.tag
        ))
    }
}
