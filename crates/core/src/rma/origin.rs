//! Remote memory at the origin: requests to the target, their replies, and what a flush must wait for.

use std::sync::Arc;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::fence;

use allhands_algorithms::Rank;
use smallvec::SmallVec;

use super::{Access, AccessKind, Address, Health, Queued, RegionKey, RemoteMemory};
use crate::base::Base;
use crate::buffer::{RawBuf, RawBufMut};
use crate::channel::PeerId;
use crate::fabric::Fabric;
use crate::parts::{Awaits, Cause, Part, Refusal};
use crate::teams::TeamSlot;
use crate::wire::{Kind, Packet};

/// With this many replies outstanding from a peer, an implicit get waits for its own.
const MAX_EXPECTED: usize = 256;

/// What this rank has done to the memory of one rank of a team.
#[derive(Default)]
pub(super) struct Target {
    pub health: Arc<Health>,
    /// How many accesses have gone by packet, and how many of the first are known to have ended.
    issued: u64,
    confirmed: u64,
    flushes: usize,
    /// Why an implicit access has failed. It stays until all flushes that were under way have reported it.
    lost: Option<Refusal>,
}

#[derive(Clone, Copy)]
enum Reply {
    Put,
    /// With what is left of the buffer.
    Get(RawBufMut),
    /// With the next place in a region of ours.
    Fetch(Address),
    Flush,
}

pub(super) struct Expected {
    /// `None` if nobody waits for it.
    part: Option<Part>,
    team: u64,
    rank: Rank,
    number: u64,
    reply: Reply,
}

impl RemoteMemory {
    #[inline]
    fn target(&mut self, team: u64, rank: Rank) -> &mut Target {
        self.targets.entry(team).or_default().entry(rank).or_default()
    }

    /// Counts an access that goes by packet, and returns its number.
    #[inline]
    pub(super) fn issue(&mut self, team: u64, rank: Rank) -> u64 {
        let target = self.target(team, rank);
        target.issued += 1;
        target.issued
    }

    /// What loads and stores to a rank's memory consult.
    pub fn health(&mut self, base: &Base, slot: TeamSlot, rank: Rank) -> Arc<Health> {
        let health = Arc::clone(&self.target(base.teams[slot].id, rank).health);
        health.broken.fetch_or(base.peer(slot, rank).gone().is_some(), Relaxed);
        health
    }

    /// The ranks at which a load, a store or the adapter could overtake an access, or a packet the adapter.
    pub fn overtakable(&self, base: &Base, slot: TeamSlot) -> Vec<usize> {
        let targets = self.targets.get(&base.teams[slot].id).into_iter().flatten();
        let waiting = targets.filter(|&(&rank, it)| {
            let peer = base.teams[slot].members[rank as usize];
            let is_direct = !base.channel[peer].route.is_network()
                || self.native.find(peer).is_some_and(|it| it.has_keys());
            it.issued > it.confirmed && is_direct || self.has_native_work(peer)
        });
        waiting.map(|(&rank, _)| rank as usize).collect()
    }

    /// Sends an implicit put in one packet, if it fits, nothing is ahead of it and there is room.
    #[inline(always)]
    pub fn put_at_once(
        &mut self,
        base: &mut Base,
        fabric: &mut Fabric,
        slot: TeamSlot,
        access: &Access,
    ) -> bool {
        let AccessKind::Put { data, implicit: true } = access.kind else { return false };
        let (key, to) = (access.remote.key(), base.teams[slot].members[access.remote.rank()]);
        let sent = base.channel[to].gone().is_none()
            && fabric.rdma_link(base.channel[to].route).is_none()
            && self.peers.get(to).queue.is_empty()
            && data.len() <= fabric.max_payload(base.channel[to].route)
            && base.channel.send_packet(
                fabric,
                to,
                &key.at(access.offset).packet(Kind::Put, key.team),
                data.as_slice(),
            );
        if sent {
            self.issue(key.team, key.rank);
        }
        sent
    }

    /// Adds the part of a put, a get or an atomic to an operation.
    pub fn access(
        &mut self,
        base: &mut Base,
        fabric: &mut Fabric,
        slot: TeamSlot,
        whole: Part,
        access: &Access,
    ) {
        let key = access.remote.key();
        let Some((part, peer)) = base.part_for(slot, whole, key.rank) else { return };
        if matches!(access.kind, AccessKind::Atomic(..))
            || fabric.rdma_link(base.channel[peer].route).is_none()
        {
            return self.send_access(base, peer, Some(part), access);
        }
        // A flush to all ranks finds them in this table.
        self.target(key.team, key.rank);
        self.access_natively(base, peer, part, access);
    }

    /// Queues the packets of an access. Only an implicit get may lack a part.
    pub(super) fn send_access(&mut self, base: &mut Base, peer: PeerId, part: Option<Part>, access: &Access) {
        let key = access.remote.key();
        let packet = |kind| key.at(access.offset).packet(kind, key.team);
        let short = |kind, payload: &[u64]| Queued::Short(packet(kind), SmallVec::from_slice(payload));
        let (waits, request, reply) = match access.kind {
            AccessKind::Put { data, implicit: true } => {
                self.issue(key.team, key.rank);
                let put = Queued::Put { part, packet: packet(Kind::Put), data };
                return self.peers.activate(peer).queue.push_back(put);
            }
            AccessKind::Put { data, .. } => {
                (true, Queued::Put { part: None, packet: packet(Kind::PutAndReply), data }, Reply::Put)
            }
            AccessKind::Get(into) => (true, short(Kind::Get, &[into.len() as u64]), Reply::Get(into)),
            AccessKind::Fetch { len, into, at } => {
                let waits = self.peers.get(peer).expected.len() >= MAX_EXPECTED;
                (waits, short(Kind::Get, &[len as u64]), Reply::Fetch(into.key.at(at)))
            }
            AccessKind::Atomic(update, previous) => {
                (true, short(Kind::Atomic, &update.encode(key.element)), Reply::Get(previous))
            }
        };
        self.request(peer, (key.team, key.rank), part.filter(|_| waits), request, reply);
        if let Some(part) = part.filter(|_| !waits) {
            base.parts.end(part, Ok(()));
        }
    }

    /// Notes for the next flush that the region which an implicit get was to fill has ended.
    pub(super) fn lose_destination(&mut self, from: &RegionKey) {
        if let Some(target) = self.targets.get_mut(&from.team).and_then(|it| it.get_mut(&from.rank)) {
            target.lost = target.lost.or(Some(Refusal::NoDestination));
        }
    }

    /// Queues a request, and notes what to do with its reply.
    fn request(
        &mut self,
        peer: PeerId,
        (team, rank): (u64, Rank),
        part: Option<Part>,
        request: Queued,
        reply: Reply,
    ) {
        let number = self.issue(team, rank);
        let state = self.peers.activate(peer);
        state.queue.push_back(request);
        state.expected.push_back(Expected { part, team, rank, number, reply });
    }

    /// The ranks that a flush concerns: one, or all that were ever accessed.
    pub fn flushed_ranks(&self, team: u64, only: Option<usize>) -> SmallVec<[Rank; 16]> {
        let all = self.targets.get(&team).filter(|_| only.is_none());
        all.into_iter().flat_map(|it| it.keys().copied()).chain(only.map(|rank| rank as Rank)).collect()
    }

    /// Adds the part of a flush to one rank to an operation.
    pub fn flush(&mut self, base: &mut Base, slot: TeamSlot, whole: Part, rank: Rank) {
        let peer = base.teams[slot].members[rank as usize];
        match self.has_native_work(peer) {
            true => self.flush_after_native(peer, base.parts.fork(whole, Awaits::Rank(rank))),
            false => self.flush_packets(base, slot, whole, rank),
        }
    }

    /// The same, once the adapter is done with the earlier accesses.
    pub(super) fn flush_packets(&mut self, base: &mut Base, slot: TeamSlot, whole: Part, rank: Rank) {
        fence(SeqCst);
        let (peer, target) = (base.teams[slot].members[rank as usize], self.target(whole.team, rank));
        let (stored, sent) = (target.health.stored.load(Relaxed), target.issued > target.confirmed);
        if stored && base.channel[peer].has_crashed() || sent && base.channel[peer].is_silent() {
            let part = base.parts.fork(whole, Awaits::Rank(rank));
            return base.parts.end(part, Err(Cause::Left(Some(rank))));
        }
        target.health.stored.store(false, Relaxed);
        if sent {
            target.flushes += 1;
            let (part, request) =
                (base.parts.fork(whole, Awaits::Rank(rank)), Packet::new(Kind::Flush, whole.team, 0));
            self.request(
                peer,
                (whole.team, rank),
                Some(part),
                Queued::Short(request, SmallVec::new()),
                Reply::Flush,
            );
        } else if let Some(refusal) = target.lost.take() {
            let part = base.parts.fork(whole, Awaits::Rank(rank));
            base.parts.end(part, Err(Cause::Lost(rank, refusal)));
        }
    }

    pub(super) fn receive_reply(&mut self, base: &mut Base, from: PeerId, packet: &Packet, payload: &[u8]) {
        let replies = &mut self.peers.get(from).expected;
        let Some(expected) = replies.front_mut() else { return };
        let mut refusal = Refusal::decode(packet.index);
        match &mut expected.reply {
            Reply::Get(into) if expected.part.is_some() => {
                into.write(0, &payload[..payload.len().min(into.len())]);
                *into = into.skip(payload.len());
            }
            Reply::Fetch(at) => {
                refusal = refusal.or(self.regions.write(*at, payload).err().map(|_| Refusal::NoDestination));
                at.offset += payload.len();
            }
            _ => {}
        }
        let Some(Expected { part, team, rank, number, reply }) =
            (packet.value == 0).then(|| replies.pop_front()).flatten()
        else {
            return;
        };
        // The team of an implicit get may have been retired meanwhile.
        let Some(target) = self.targets.get_mut(&team).and_then(|targets| targets.get_mut(&rank)) else {
            return;
        };
        let cause = match reply {
            Reply::Flush => {
                let lost = target.lost.or(refusal);
                target.flushes = target.flushes.saturating_sub(1);
                target.lost = lost.filter(|_| target.flushes > 0);
                target.confirmed = number;
                lost.map(|refusal| Cause::Lost(rank, refusal))
            }
            Reply::Fetch(_) if refusal.is_some() => {
                target.lost = target.lost.or(refusal);
                None
            }
            _ => {
                target.confirmed += u64::from(number == target.confirmed + 1);
                refusal.map(|refusal| Cause::Refused(rank, refusal))
            }
        };
        if let Some(part) = part {
            base.parts.end(part, cause.map_or(Ok(()), Err));
        }
    }

    /// Ends the parts in a peer's queue, and those that expect a reply, that can no longer succeed.
    pub(super) fn fail_peer(&mut self, base: &mut Base, peer: PeerId) {
        let (state, is_silent) = (self.peers.get(peer), base.channel[peer].is_silent());
        let mut fail = |part, replied| {
            base.obstacle(part, peer, replied).map(|cause| base.parts.end(part, Err(cause))).is_some()
        };
        // The puts in the queue that get a reply are the last of those that expect one.
        let mut puts = state.queue.iter_mut().rev().filter_map(|queued| match queued {
            Queued::Put { part: None, data, .. } => Some(data),
            _ => None,
        });
        for expected in state.expected.iter_mut().rev() {
            let data = matches!(expected.reply, Reply::Put).then(|| puts.next()).flatten();
            // The request is still sent, though with no bytes, so that replies keep their order.
            if expected.part.take_if(|part| fail(*part, true)).is_some()
                && let Some(data) = data
            {
                *data = RawBuf::EMPTY;
            }
        }
        state.queue.retain(|queued| {
            !matches!(*queued, Queued::Put { part: Some(part), .. } if fail(part, false)) && !is_silent
        });
        if is_silent {
            state.expected.clear();
        }
    }
}
