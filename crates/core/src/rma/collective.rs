//! What the collectives on windows share. Each has three stages.
//!
//! 1. A small collective tells every rank the others' arguments. That also says that they have made the call, and so
//!    no longer use their windows for anything else.
//! 2. Each rank accesses the others' windows, and then sends each a signal.
//! 3. It ends when its own accesses have, and it has a signal from every rank that accesses its window.

use allhands_algorithms::{Collective, Rank};

use super::allreduce::{Allreduce, Slot};
use super::alltoall::Alltoall;
use super::{Access, Queued, Remote, RemoteMemory};
use crate::Operation;
use crate::base::Base;
use crate::buffer::{Owned, RawBuf};
use crate::channel::PeerId;
use crate::error::{Failure, FailureKind};
use crate::fabric::Fabric;
use crate::operation::Arguments;
use crate::p2p::PointToPoint;
use crate::parts::{Awaits, Cause, Part};
use crate::requests::RequestId;
use crate::teams::{Team, TeamSlot};
use crate::wire::{Kind, Packet};

pub(super) enum Work {
    Alltoall(Alltoall),
    Allreduce(Allreduce),
}

/// A collective on windows in its first stage.
pub(crate) struct WindowCall {
    pub whole: Part,
    /// The sequence number of the first stage, which also names the signals.
    seq: u32,
    /// The input of the first stage, and behind it the output.
    words: Owned<u64>,
    /// The bytes in one rank's block, and in the whole input.
    block: usize,
    sent: usize,
    work: Work,
}

/// What follows a request of the engine's own.
pub(super) enum Stage {
    First(WindowCall),
    Slot(Slot),
}

impl Stage {
    pub fn team(&self) -> u64 {
        match self {
            Self::First(call) => call.whole.team,
            Self::Slot(slot) => slot.part.team,
        }
    }
}

pub(super) fn check_window(team: &Team, window: &[Remote]) -> Result<(), String> {
    if window.len() != team.members.len() || window.iter().any(|remote| remote.key().team != team.id) {
        return Err("the window belongs to another team; use the team that it was made on".into());
    }
    Ok(())
}

impl WindowCall {
    /// `sent` has blocks of `N` words: one for each rank in an alltoall, and one for all in an allreduce.
    pub(super) fn new<const N: usize>(team: &Team, whole: Part, sent: &[[u64; N]], work: Work) -> Self {
        let mut words = sent.as_flattened().to_vec();
        words.resize(words.len() + N * team.members.len(), 0);
        let (block, sent) = (size_of::<[u64; N]>(), size_of_val(sent));
        Self { whole, seq: team.next_seq(), words: Owned::new(words), block, sent, work }
    }

    /// The operation of the first stage, for [`arguments`](Self::arguments).
    pub fn first_stage(&self) -> Operation<'static> {
        let collective = match self.work {
            Work::Alltoall(_) => Collective::Alltoall,
            Work::Allreduce(_) => Collective::Allgather,
        };
        Operation { bytes: self.block, ..Operation::new(collective) }
    }

    pub fn arguments<'a>(&mut self, operation: &'a Operation) -> Arguments<'a> {
        let all = self.words.raw();
        Arguments {
            operation,
            input: all.slice(0, self.sent).as_const(),
            output: all.skip(self.sent),
            user: None,
        }
    }
}

impl RemoteMemory {
    /// Expects the signals of a call whose first stage has started. No rank can send one before that.
    pub fn expect_signals(&mut self, base: &mut Base, slot: TeamSlot, call: &WindowCall) {
        let team = &base.teams[slot];
        let signals = |&rank: &Rank| match &call.work {
            Work::Alltoall(alltoall) => alltoall.receives_from(rank),
            Work::Allreduce(allreduce) => !allreduce.share_of(rank).is_empty(),
        };
        for rank in (0..team.members.len() as Rank).filter(|&rank| rank != team.rank).filter(signals) {
            let part = base.parts.fork(call.whole, Awaits::Rank(rank));
            self.signals.insert((team.id, call.seq, rank), (part, team.members[rank as usize]));
        }
    }

    /// Keeps a call until its first stage has ended.
    pub fn await_first_stage(&mut self, first_stage: RequestId, call: WindowCall) {
        self.stages.insert(first_stage, Stage::First(call));
    }

    /// Goes on after a request of the engine's own. Returns the team's failure, if that is what comes of it.
    pub fn continue_after(
        &mut self,
        (base, fabric, p2p): (&mut Base, &mut Fabric, &mut PointToPoint),
        ended: RequestId,
    ) -> Option<(TeamSlot, Failure)> {
        match self.stages.remove(&ended)? {
            Stage::First(call) => self.start_second_stage((base, fabric, p2p), call),
            Stage::Slot(slot) => self.advance_slot((base, fabric, p2p), slot),
        }
    }

    /// Returns the team's failure if the ranks disagree.
    pub fn start_second_stage(
        &mut self,
        (base, fabric, p2p): (&mut Base, &mut Fabric, &mut PointToPoint),
        call: WindowCall,
    ) -> Option<(TeamSlot, Failure)> {
        let WindowCall { whole, seq, words, sent, work, .. } = call;
        let (slot, received) =
            (base.requests[whole.request].team, &words.into_vec()[sent / size_of::<u64>()..]);
        let team = &base.teams[slot];
        let mismatch = match &work {
            Work::Alltoall(alltoall) => alltoall.mismatch(team.rank, received.as_chunks().0),
            Work::Allreduce(allreduce) => allreduce.mismatch(team.rank, received.as_chunks().0),
        };
        let mismatch = mismatch.map(|text| (slot, FailureKind::Mismatch.of(team.rank, text)));
        if team.failure.is_some() || !team.left.is_empty() || base.channel.departures > 0 {
            self.fail_signals(base);
        }
        // If the first stage has failed, then so has the team.
        if mismatch.is_some() || base.teams[slot].failure.is_some() {
            base.parts.end(whole, Err(Cause::Revoked));
            return mismatch;
        }
        match work {
            Work::Alltoall(alltoall) => {
                self.put_blocks(base, fabric, (whole, seq), &alltoall, received.as_chunks().0)
            }
            Work::Allreduce(allreduce) => self.start_slots((base, fabric, p2p), (whole, seq), allreduce),
        }
        base.parts.end(whole, Ok(()));
        None
    }

    /// Does a put or a get at once if its region is mapped, and otherwise adds it to an operation.
    pub(super) fn access_now_or_queue(
        &mut self,
        base: &mut Base,
        fabric: &mut Fabric,
        whole: Part,
        access: &Access,
    ) {
        if access.do_directly(whole.team).is_none() {
            self.access(base, fabric, base.requests[whole.request].team, whole, access);
        }
    }

    /// Adds a signal to another rank to an operation. It comes behind the earlier puts.
    pub(super) fn signal(&mut self, base: &mut Base, (whole, seq): (Part, u32), rank: Rank) {
        let slot = base.requests[whole.request].team;
        let own = base.teams[slot].rank;
        let Some((part, peer)) = (rank != own).then(|| base.part_for(slot, whole, rank)).flatten() else {
            return;
        };
        let packet = Packet { name: seq.into(), ..Packet::new(Kind::Signal, whole.team, own) };
        match self.has_native_work(peer) {
            true => self.signal_after_native(peer, part, packet),
            false => self.send_signal(peer, part, packet),
        }
    }

    /// As an empty put, the signal keeps the operation open until it has left.
    pub(super) fn send_signal(&mut self, to: PeerId, part: Part, packet: Packet) {
        self.peers.activate(to).queue.push_back(Queued::Put {
            part: Some(part),
            packet,
            data: RawBuf::EMPTY,
        });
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
            let is_early = || {
                self.stages
                    .values()
                    .any(|it| matches!(it, Stage::First(it) if (it.whole.team, it.seq) == (team, seq)))
            };
            cause.filter(|_| !is_early()).map(|cause| base.parts.end(part, Err(cause))).is_none()
        });
    }
}
