//! The one-sided alltoall, in three stages.
//!
//! 1. In a small alltoall each rank tells every other where its block goes. That also says that the rank has
//!    made the call, and so no longer reads what the last one left in its window.
//! 2. Each rank puts its blocks, and sends a signal behind each.
//! 3. It ends when its puts have had their replies, and it has a signal from every rank that sends to it.

use allhands_algorithms::{Collective, Extent, Extents, Rank};

use super::{Access, AccessKind, Remote, RemoteMemory};
use crate::Operation;
use crate::base::Base;
use crate::buffer::{Owned, RawBuf};
use crate::error::{Failure, FailureKind};
use crate::operation::Arguments;
use crate::parts::{Awaits, Cause, Part};
use crate::requests::RequestId;
use crate::teams::{Team, TeamSlot};
use crate::wire::{Kind, Packet};

/// Where a rank wants a block: the generation of its region, the offset and the length.
type Place = [u64; 3];

/// An alltoall in its first stage.
pub(crate) struct Alltoall {
    pub whole: Part,
    /// The sequence number of the first stage, which also names the signals.
    seq: u32,
    /// Ours for each rank, and then each rank's for us.
    places: Owned<Place>,
    window: Vec<Remote>,
    input: RawBuf<'static>,
    blocks: Vec<Extent>,
}

/// Says what is wrong with the arguments.
pub(crate) fn check_alltoall(team: &Team, window: &[Remote], extents: Extents) -> Result<(), String> {
    let (rank, size) = (team.rank as usize, team.members.len());
    if window.len() != size || window.iter().any(|remote| remote.key().team != team.id) {
        return Err("the window belongs to another team; use the team that it was made on".into());
    }
    Operation { extents, ..Operation::new(Collective::Alltoallv) }.validate(rank, size, 1)?;
    let own = window[rank].key();
    match extents.output.iter().find(|block| block.len > 0 && !own.holds(block.offset, block.len)) {
        Some(block) => Err(format!("the window is too small: {}", own.overrun(block.offset, block.len))),
        None => Ok(()),
    }
}

impl Alltoall {
    /// The operation of the first stage, for [`arguments`](Self::arguments).
    pub fn first_stage() -> Operation<'static> {
        Operation { bytes: size_of::<Place>(), ..Operation::new(Collective::Alltoall) }
    }

    pub fn new(
        team: &Team,
        whole: Part,
        window: &[Remote],
        input: RawBuf<'static>,
        extents: Extents,
    ) -> Self {
        let generation = window[team.rank as usize].key().generation;
        let ours = extents.output.iter().map(|block| [generation, block.offset as u64, block.len as u64]);
        let places = Owned::new(ours.chain(window.iter().map(|_| Place::default())).collect());
        Self {
            whole,
            seq: team.next_seq(),
            places,
            window: window.to_vec(),
            input,
            blocks: extents.input.to_vec(),
        }
    }

    pub fn arguments<'a>(&mut self, operation: &'a Operation) -> Arguments<'a> {
        let (all, half) = (self.places.raw(), self.places.len() / 2);
        Arguments { operation, input: all.slice(0, half).as_const(), output: all.skip(half), user: None }
    }
}

impl RemoteMemory {
    /// Expects the signals of an alltoall whose first stage has started. No rank can send one before that.
    pub fn expect_signals(&mut self, base: &mut Base, slot: TeamSlot, alltoall: &Alltoall, extents: Extents) {
        let team = &base.teams[slot];
        for (rank, _) in (0..).zip(extents.output).filter(|(rank, block)| *rank != team.rank && block.len > 0)
        {
            let part = base.parts.fork(alltoall.whole, Awaits::Rank(rank));
            self.signals.insert((team.id, alltoall.seq, rank), (part, team.members[rank as usize]));
        }
    }

    /// Keeps an alltoall until its first stage has ended.
    pub fn await_first_stage(&mut self, first_stage: RequestId, alltoall: Alltoall) {
        self.alltoalls.insert(first_stage, alltoall);
    }

    pub fn take_alltoall(&mut self, first_stage: RequestId) -> Option<Alltoall> {
        self.alltoalls.remove(&first_stage)
    }

    /// Runs the second stage. Returns the team's failure if the ranks disagree.
    pub fn put_blocks(&mut self, base: &mut Base, alltoall: Alltoall) -> Option<(TeamSlot, Failure)> {
        let Alltoall { whole, seq, places, window, input, blocks } = alltoall;
        let (slot, size) = (base.requests[whole.request].team, window.len());
        let (own, places) = (base.teams[slot].rank, &places.into_vec()[size..]);
        let mismatch = (0..size).find_map(|rank| {
            let ([generation, offset, len], key, sent) = (places[rank], window[rank].key(), blocks[rank].len);
            if generation != key.generation || len > 0 && !key.holds(offset as usize, len as usize) {
                return Some(format!("ranks {own} and {rank} passed different windows to an alltoall"));
            }
            (sent as u64 != len)
                .then(|| format!("rank {own} sent {sent} bytes where the counts of rank {rank} expect {len}"))
        });
        if base.teams[slot].failure.is_some()
            || !base.teams[slot].left.is_empty()
            || base.channel.departures > 0
        {
            self.fail_signals(base);
        }
        // If the first stage has failed, then so has the team.
        if mismatch.is_some() || base.teams[slot].failure.is_some() {
            base.parts.end(whole, Err(Cause::Revoked));
            return mismatch.map(|text| (slot, FailureKind::Mismatch.of(own, text)));
        }
        // Each rank starts with its neighbour, so that they do not all write to the same one.
        for rank in (1..=size).map(|step| (own as usize + step) % size).filter(|&rank| blocks[rank].len > 0) {
            let kind =
                AccessKind::Put { data: input.slice(blocks[rank].offset, blocks[rank].len), implicit: false };
            let put = Access { remote: &window[rank], offset: places[rank][1] as usize, kind };
            if put.do_directly(whole.team).is_none() {
                self.access(base, slot, whole, &put);
            }
            if rank != own as usize
                && let Some((part, peer)) = base.part_for(slot, whole, rank as Rank)
            {
                // As an empty put, the signal keeps the operation open until it has left.
                let packet = Packet { name: seq.into(), ..Packet::new(Kind::Signal, whole.team, own) };
                self.peers.activate(peer).queue.push_back(super::Queued::Put {
                    part: Some(part),
                    packet,
                    data: RawBuf::EMPTY,
                });
            }
        }
        base.parts.end(whole, Ok(()));
        None
    }

    pub(super) fn receive_signal(&mut self, base: &mut Base, packet: &Packet) {
        if let Some((part, _)) = self.signals.remove(&(packet.team, packet.name as u32, packet.index)) {
            base.parts.end(part, Ok(()));
        }
    }

    /// Ends the waits for signals that will never come. While the first stage runs, it finds the better cause.
    pub(super) fn fail_signals(&mut self, base: &mut Base) {
        self.signals.retain(|&(team, seq, rank), &mut (part, peer)| {
            let has_left = base.teams[base.requests[part.request].team].left.contains_key(&peer);
            let cause = base.obstacle(part, peer, false).or(has_left.then_some(Cause::Left(Some(rank))));
            let is_early = || self.alltoalls.values().any(|it| (it.whole.team, it.seq) == (team, seq));
            cause.filter(|_| !is_early()).map(|cause| base.parts.end(part, Err(cause))).is_none()
        });
    }
}
