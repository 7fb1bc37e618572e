//! Matching: a message takes the oldest posted receive that fits, and a receive the oldest unexpected message.

use allhands_algorithms::Rank;
use allhands_transport::Payload;

use super::match_queue::{Keyed, Pattern};
use super::withdraw::Receipt;
use super::{PointToPoint, TeamQueues};
use crate::base::Base;
use crate::buffer::RawBufMut;
use crate::channel::PeerId;
use crate::fabric::Fabric;
use crate::parts::{Awaits, Cause, Part};
use crate::requests::RequestId;
use crate::teams::TeamSlot;
use crate::transfer::{Destination, RecvArgs, Status};
use crate::wire::{Header, Kind, LongRts, Packet};

/// A message's envelope.
#[derive(Clone, Copy)]
pub(crate) struct Arrival {
    pub(super) team: u64,
    pub(super) from: PeerId,
    pub status: Status,
    /// Its place in the order of arrival.
    pub(super) sequence: u64,
    /// How long an active message's header is.
    pub header_len: usize,
}

impl Arrival {
    #[inline(always)]
    fn fits(&self, receive: &RecvArgs) -> bool {
        receive.from.is_none_or(|rank| rank == self.status.source)
            && receive.tag.is_none_or(|tag| tag == self.status.tag)
    }

    #[inline(always)]
    fn patterns(&self) -> [Pattern; 4] {
        let (source, tag) = (Some(self.status.source), Some(self.status.tag));
        [(source, tag), (source, None), (None, tag), (None, None)]
    }
}

/// A message that waits for a receive or a handler.
pub(super) struct Message {
    pub arrival: Arrival,
    /// What came in the packet.
    pub bytes: Vec<u8>,
    pub long: Option<LongRts>,
    /// Whether the bytes count against their sender's window.
    pub credited: bool,
}

impl Message {
    /// Frees its bytes, and returns their credit to the sender.
    #[inline]
    pub fn release(self, base: &mut Base) {
        if self.credited {
            base.channel.recycle(self.arrival.from, self.bytes);
        }
    }
}

impl Keyed for Message {
    /// A receive with two wildcards matches the first message, and never needs the index.
    fn keys(&self) -> impl Iterator<Item = Pattern> {
        self.arrival.patterns().into_iter().take(3)
    }
}

/// A receive or a probe that waits.
#[derive(Clone, Copy)]
pub(super) struct Posted {
    part: Part,
    receive: RecvArgs,
}

impl Keyed for Posted {
    fn keys(&self) -> impl Iterator<Item = Pattern> {
        std::iter::once((self.receive.from, self.receive.tag))
    }
}

impl TeamQueues {
    /// Removes the oldest receive that a message fits. The probes ahead of it succeed.
    #[inline(always)]
    pub(super) fn match_posted(&mut self, base: &mut Base, arrival: &Arrival) -> Option<Posted> {
        while self.returning == 0 {
            let number = self.posted.find(|posted| arrival.fits(&posted.receive), &arrival.patterns())?;
            let posted = self.posted.remove(number)?;
            if !matches!(posted.receive.into, Destination::Nowhere) {
                return Some(posted);
            }
            posted.receive.status.set(arrival.status);
            base.parts.end(posted.part, Ok(()));
        }
        None
    }

    #[inline(always)]
    fn find_unexpected(&mut self, receive: &RecvArgs) -> Option<u64> {
        let found =
            self.unexpected.find(|message| message.arrival.fits(receive), &[(receive.from, receive.tag)]);
        found.filter(|_| self.returning == 0)
    }

    /// Why no message can come from this rank, or from any.
    #[inline]
    fn silence(&mut self, base: &Base, slot: TeamSlot, from: Option<Rank>) -> Option<Cause> {
        let team = &base.teams[slot];
        let departures = base.channel.departures + (team.left.len() + team.failed.len()) as u64;
        if departures == 0 || self.returning > 0 {
            return None;
        }
        let has_left = |rank: Rank| {
            base.peer(slot, rank).gone().is_some() || team.left.contains_key(&team.members[rank as usize])
        };
        if let Some(rank) = from {
            return has_left(rank).then_some(Cause::Left(from));
        }
        if self.silence.0 != departures {
            // The message that a crashed rank never sent may be the very one that is awaited.
            let mut others = (0..team.members.len() as Rank).filter(|&rank| rank != team.rank);
            let crashed = match team.group.is_farm {
                false => others.clone().find(|&rank| base.peer(slot, rank).has_crashed()),
                true => others.clone().find(|&rank| {
                    base.has_failed(slot, rank) && has_left(rank) && self.reported.insert(rank)
                }),
            };
            if team.group.is_farm && crashed.is_some() {
                return Some(Cause::Left(crashed));
            }
            let is_silent = crashed.is_some() || team.members.len() > 1 && others.all(has_left);
            self.silence = (departures, is_silent.then_some(Cause::Left(crashed)));
        }
        self.silence.1.clone()
    }
}

impl PointToPoint {
    /// A team's queues, which are made at first use. `None` if the team is gone for good.
    #[inline(always)]
    pub(super) fn queues(&mut self, base: &Base, team: u64) -> Option<&mut TeamQueues> {
        match self.teams.entry(team) {
            hashbrown::hash_map::Entry::Occupied(queues) => Some(queues.into_mut()),
            hashbrown::hash_map::Entry::Vacant(place) => {
                let is_shut = match base.teams.find(team).map(|slot| &base.teams[slot]) {
                    Some(team) => team.dropped || team.is_revoked(),
                    None if base.teams.is_retired(team) => return None,
                    None => false,
                };
                Some(place.insert(TeamQueues { is_shut: is_shut || base.closing, ..TeamQueues::default() }))
            }
        }
    }

    /// Numbers a message of so many bytes.
    #[inline(always)]
    pub(super) fn arrival(&mut self, from: PeerId, packet: &Packet, bytes: usize) -> Arrival {
        let status = Status { source: packet.index as usize, tag: packet.name, bytes };
        self.sequence += 1;
        Arrival { team: packet.team, from, status, sequence: self.sequence, header_len: packet.value }
    }

    #[inline(always)]
    pub(super) fn receive_message(&mut self, base: &mut Base, from: PeerId, packet: &Packet, payload: &[u8]) {
        let (mut payload, mut long) = (payload, None);
        if packet.long {
            let Some((rts, header)) = payload.split_at_checked(size_of::<LongRts>()) else { return };
            let rts: LongRts = bytemuck::pod_read_unaligned(rts);
            self.peers.get(from).long.rts_received(rts);
            (payload, long) = (header, Some(rts));
        }
        let arrival = self.arrival(from, packet, long.map_or(payload.len(), |rts| rts.len as usize));
        if packet.kind == Kind::Tagged
            && let Some(posted) =
                self.teams.get_mut(&packet.team).and_then(|it| it.match_posted(base, &arrival))
        {
            if long.is_none() {
                base.channel.consumed(from, payload.len());
            }
            return self.fill(base, posted, arrival, payload, long);
        }
        let bytes = if long.is_none() {
            base.channel.copy_payload(packet.team, payload)
        } else {
            Some(payload.to_vec())
        };
        let Some(message) = bytes.map(|bytes| Message { arrival, bytes, long, credited: long.is_none() })
        else {
            return;
        };
        match packet.kind {
            Kind::Tagged => self.keep_unexpected(base, message),
            _ => self.queue_active(base, message, false),
        }
    }

    #[inline]
    pub(super) fn keep_unexpected(&mut self, base: &mut Base, message: Message) {
        match self.queues(base, message.arrival.team).filter(|it| !it.is_shut || it.returning > 0) {
            Some(queues) => queues.unexpected.insert(message.arrival.sequence, message),
            None => self.discard(base, message),
        }
    }

    /// Drops a message that nobody will take.
    pub(super) fn discard(&mut self, base: &mut Base, message: Message) {
        if let Some(rts) = message.long {
            self.refuse_long(base, message.arrival.from, rts, Kind::Decline);
        }
        message.release(base);
    }

    /// Adds a receive to an operation.
    #[inline(always)]
    pub fn receive(&mut self, base: &mut Base, whole: Part, receive: RecvArgs) {
        let part =
            base.parts.fork(whole, receive.from.map_or(Awaits::AnyRank, |rank| Awaits::Rank(rank as Rank)));
        self.sequence += 1;
        self.records[part.request.index()].posted = self.sequence;
        self.post(base, self.sequence, Posted { part, receive });
    }

    /// Has a receive take the oldest message that fits, or else wait.
    #[inline(always)]
    pub(super) fn post(&mut self, base: &mut Base, number: u64, posted: Posted) {
        let Posted { part, receive } = posted;
        let queues = self.teams.entry(part.team).or_default();
        let Some(found) = queues.find_unexpected(&receive) else {
            return match queues.silence(base, base.requests[part.request].team, part.rank()) {
                Some(cause) => base.parts.end(part, Err(cause)),
                None => queues.posted.insert(number, posted),
            };
        };
        if matches!(receive.into, Destination::Nowhere) {
            queues.unexpected.get(found).inspect(|message| receive.status.set(message.arrival.status));
            base.parts.end(part, Ok(()));
        } else if let Some(message) = queues.unexpected.remove(found) {
            self.fill(base, posted, message.arrival, &message.bytes, message.long);
            message.release(base);
        }
    }

    /// Moves a message into a receive: these bytes, or else the long message's data.
    #[inline(always)]
    pub(super) fn fill(
        &mut self,
        base: &mut Base,
        Posted { part, receive }: Posted,
        arrival: Arrival,
        bytes: &[u8],
        long: Option<LongRts>,
    ) {
        let (message, len, element) = (arrival.status, arrival.status.bytes, receive.element);
        let unfit = |room| Err(Cause::Unfit { message, room, element });
        let is_whole = len.is_multiple_of(element);
        let place = match receive.into {
            Destination::Buffer(buffer) if len <= buffer.len() && is_whole => Ok(buffer.slice(0, len)),
            Destination::Buffer(buffer) => unfit(buffer.len()),
            Destination::Growing(memory) if is_whole => memory.grow(len).ok_or(Cause::NoMemory(len)),
            _ => unfit(len),
        };
        let place = match place.or_else(|cause| self.keep_unfit(part.request, len, cause)) {
            Ok(place) => place,
            Err(cause) => {
                // Keeping it would leave its sender waiting, perhaps in a sendrecv that has failed likewise.
                long.into_iter().for_each(|rts| self.refuse_long(base, arrival.from, rts, Kind::Skip));
                return base.parts.end(part, Err(cause));
            }
        };
        let record = &mut self.records[part.request.index()];
        if let (Some(staged), None) = (&mut record.staged, &record.unfit.1)
            && let Err(cause) = staged.receive_into(place, long.is_none().then_some(bytes))
        {
            return base.parts.end(part, Err(cause));
        }
        let whole = long.is_none() && !record.stages_receive();
        record.receipt = Some(Receipt { arrival, bytes: place.as_const(), whole, abandoned: false });
        receive.status.set(message);
        match long {
            Some(rts) => self.receive_long(
                arrival.from,
                base.parts.fork(part, Awaits::Rank(message.source as Rank)),
                rts,
                place,
            ),
            None if whole => place.write(0, bytes),
            None => self.copying_in.push(base.parts.fork(part, Awaits::Nobody)),
        }
        base.parts.end(part, Ok(()));
    }

    /// Finds a place for a message that does not fit its receive, if that receive's request may yet be dropped.
    #[cold]
    fn keep_unfit(&mut self, id: RequestId, len: usize, cause: Cause) -> Result<RawBufMut, Cause> {
        let record = &mut self.records[id.index()];
        let place = (!record.blocking).then(|| record.unfit.0.resize(len)).flatten().ok_or(cause.clone())?;
        record.unfit.1 = Some(cause);
        Ok(place)
    }

    /// The peer whose long message an operation has matched, while that is on its way.
    pub fn receiving_from(&self, id: RequestId) -> Option<PeerId> {
        let receipt = self.records.get(id.index()).filter(|record| record.id == id)?.receipt?;
        (!receipt.whole).then_some(receipt.arrival.from)
    }

    /// Ends a receive whose long message has arrived or has failed.
    pub(super) fn end_receive(&mut self, base: &mut Base, part: Part, mut outcome: Result<(), Cause>) {
        let record = &mut self.records[part.request.index()];
        match record.receipt.take() {
            Some(receipt) if receipt.abandoned => {
                if outcome.is_ok() && !self.give_back(base, part.request, receipt) {
                    // Other ranks cannot know that the message is lost, so the team has to fail.
                    base.parts.set_collective(part.request);
                    outcome = Err(Cause::NoMemory(receipt.bytes.len()));
                }
                self.resume_matching(base, part.team);
            }
            receipt => {
                record.receipt = receipt.filter(|_| outcome.is_ok()).map(|it| Receipt { whole: true, ..it })
            }
        }
        base.parts.end(part, outcome);
    }

    /// Ends an operation's receive, if no message has matched it.
    pub fn cancel_receive(&mut self, base: &mut Base, id: RequestId, cause: Cause) {
        let Some(number) =
            self.record(id).map(|record| record.posted).filter(|_| !base.requests.has_ended(id))
        else {
            return;
        };
        let team = base.teams[base.requests[id].team].id;
        if let Some(posted) = self.teams.get_mut(&team).and_then(|queues| queues.posted.remove(number)) {
            base.parts.end(posted.part, Err(cause));
        }
    }

    /// Ends the team's posted receives that no message can match any more.
    pub fn fail_receives(&mut self, base: &mut Base, team: u64) {
        let slot = base.teams.find(team);
        let revoked = slot.is_some_and(|slot| base.teams[slot].is_revoked());
        if revoked || base.closing {
            self.shut_team(base, team);
        }
        let Some((slot, queues)) = slot.zip(self.teams.get_mut(&team)) else { return };
        for (number, part) in queues.posted.iter().map(|(number, it)| (number, it.part)).collect::<Vec<_>>() {
            let cause = match (base.is_revoked_for(part.request), base.closing) {
                (true, _) => Some(Cause::Revoked),
                (_, true) => Some(Cause::Cancelled),
                _ => queues.silence(base, slot, part.rank()),
            };
            if let Some(cause) = cause {
                queues.posted.remove(number);
                base.parts.end(part, Err(cause));
            }
        }
    }

    /// Does a receive without opening an operation, if a short message that fits is here or comes within `polls`.
    /// Only for a caller that takes the result at once, and only while no other receive is posted.
    #[inline]
    pub fn receive_at_once(
        &mut self,
        base: &mut Base,
        fabric: &mut Fabric,
        slot: TeamSlot,
        receive: &RecvArgs,
        mut polls: u32,
    ) -> bool {
        let team = &base.teams[slot];
        let (Destination::Buffer(buffer), Some(queues)) = (receive.into, self.teams.get_mut(&team.id)) else {
            return false;
        };
        let take = |status: Status, bytes: &[u8]| {
            let fits = bytes.len() <= buffer.len() && bytes.len().is_multiple_of(receive.element);
            if fits {
                buffer.write(0, bytes);
                receive.status.set(status);
            }
            fits
        };
        if let Some(found) = queues.find_unexpected(receive) {
            let taken = queues
                .unexpected
                .get(found)
                .is_some_and(|it| it.long.is_none() && take(it.arrival.status, &it.bytes));
            return taken && queues.unexpected.remove(found).map(|message| message.release(base)).is_some();
        }

        let Some((source, &peer)) = receive.from.and_then(|rank| Some((rank, team.members.get(rank)?)))
        else {
            return false;
        };
        let Some(link) = base.channel[peer].route.local() else { return false };
        let next =
            (fabric.has_sent(link) && fabric.look(link, &mut polls, 0)).then(|| fabric.peek(link)).flatten();
        let Some((header, Payload::Eager(payload))) = next else { return false };
        let taken = Packet::decode(&Header::read(header)).is_some_and(
            |Packet { kind, long, team: id, name, .. }| {
                (kind, long, id) == (Kind::Tagged, false, team.id)
                    && receive.tag.is_none_or(|tag| tag == name)
                    && take(Status { source, tag: name, bytes: payload.len() }, payload)
            },
        );
        if taken {
            base.channel.consumed(peer, payload.len());
            fabric.pop(link);
        }
        taken
    }
}
