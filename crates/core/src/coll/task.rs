//! A task runs a schedule: a few segments side by side, each round after round.

mod direct;
mod offer;
mod packed;
mod slot;
mod staged;
mod streamed;

use std::rc::Rc;

use allhands_algorithms as algorithms;
use allhands_transport::{Hints, MIN_PIECE};

pub(super) use self::offer::Candidate;
pub(super) use self::packed::PackedPlan;
use self::slot::{Incoming, Segment, Slot};
pub(super) use self::staged::Staged;
use super::cache::Compiled;
use super::executor::{Accumulate, Reducer, Role};
use crate::buffer::{RawBuf, RawBufMut, Scratch, UserReduction};
use crate::channel::{Channel, DirectPiece, Envelope, PeerId, Send, Step};
use crate::fabric::Fabric;
use crate::wire::{Header, Key};

/// The most segments that one slot finishes in one turn, so that other tasks and threads get theirs.
const SEGMENTS_PER_TURN: usize = 4;
/// Scratch up to this size stays with its task. Larger buffers are shared among tasks.
pub(super) const OWN_SCRATCH: usize = 16 << 10;
/// For the messages that a staged call sends outside its slots.
const STAGED_HINTS: Hints =
    Hints { single_receiver: true, busy: true, read_in_place: false, oversubscribed: false };

/// A place in a plan.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) struct Position {
    pub round: u32,
    /// Within the round.
    pub step: u32,
    /// How many of that step's receivers have their message.
    pub sent: u32,
}

/// One call of a plan.
pub(super) struct Job {
    pub key: Key,
    pub plan: Rc<Compiled>,
    pub user: Option<UserReduction>,
    pub input: RawBuf<'static>,
    pub output: RawBufMut,
}

impl Job {
    #[inline(always)]
    fn reducer(&self) -> Reducer<'_> {
        Reducer { plan: &self.plan, user: &self.user }
    }

    /// Describes a send of this round to so many receivers. It assumes that their round is like this rank's.
    fn hints(&self, round: &[algorithms::Step], len: usize, receivers: usize) -> Hints {
        let receives =
            len > MIN_PIECE && round.iter().rev().any(|step| matches!(step, algorithms::Step::Recv { .. }));
        let reduces = (self.plan.kernel.is_some() || self.user.is_some()) && !receives;
        Hints {
            single_receiver: receivers == 1,
            busy: round.len() > 1,
            // Threads need longer pieces than the transport's buffers hold.
            read_in_place: receivers > 1
                || reduces && self.plan.pool.is_none()
                || self.plan.streams && receives,
            oversubscribed: self.plan.oversubscribed,
        }
    }
}

/// A message that a task waits for.
pub(crate) struct Awaited {
    pub envelope: Envelope,
    /// Whether a transport is moving it.
    pub is_rendezvous: bool,
}

/// The state of a task's work. It keeps its memory from one job to the next.
#[derive(Default)]
pub(super) struct Task {
    pub job: Option<Job>,
    /// The next segment to begin: its stage, and its index there.
    next: (usize, usize),
    slots: Vec<Slot>,
    /// Set if the job's buffers may be in CUDA memory.
    pub staged: Option<Box<Staged>>,
}

impl Task {
    /// Goes on from where the inline path has stopped, and takes over that path's scratch.
    #[inline(always)]
    pub fn begin(
        &mut self,
        channel: &mut Channel,
        job: Job,
        from: Position,
        scratch: &mut Scratch,
    ) -> Step<()> {
        if self.slots.len() < job.plan.schedule.depth {
            self.slots.reserve_exact(job.plan.schedule.depth - self.slots.len());
            self.slots.resize_with(job.plan.schedule.depth, Slot::new);
        }
        let job = self.job.insert(job);
        self.next = (0, 0);
        if from != Position::default() {
            let slot = &mut self.slots[0];
            if job.plan.inline.scratch > 0 {
                std::mem::swap(&mut slot.scratch, scratch);
            }
            slot.begin(channel, job, 0, 0)?;
            (slot.next, self.next) = (from, (1, 0));
        }
        Ok(())
    }

    /// Does what can be done now. True once all is done.
    pub fn advance(&mut self, channel: &mut Channel, fabric: &mut Fabric) -> Step<bool> {
        if self.staged.is_some() {
            return self.advance_staged(channel, fabric);
        }
        let Some(job) = &self.job else { return Ok(true) };
        let schedule = &job.plan.schedule;
        let mut busy = false;
        for slot in &mut self.slots[..schedule.depth] {
            for _ in 0..SEGMENTS_PER_TURN {
                if !slot.busy {
                    let (stage, index) = self.next;
                    let Some(of) = schedule.stages.get(stage) else { break };
                    self.next = if index + 1 < of.segments { (stage, index + 1) } else { (stage + 1, 0) };
                    slot.begin(channel, job, stage, index)?;
                }
                if !slot.advance(channel, fabric, job)? {
                    busy = true;
                    break;
                }
                slot.busy = false;
            }
        }
        Ok(!busy && self.next.0 == schedule.stages.len())
    }

    /// Passes a piece in a transport's memory to the receives. A user's reduction never runs inside a transport.
    pub fn deliver(&mut self, channel: &mut Channel, from: PeerId, header: &Header, piece: &[u8]) -> bool {
        let Some(job) = &self.job else { return false };
        for slot in &mut self.slots {
            for Incoming { receive, target, .. } in
                slot.receives.iter_mut().filter(|it| it.receive.from.peer == from)
            {
                let may_run = job.user.is_none() || matches!(target.role, Role::Result);
                if may_run
                    && receive.deliver(
                        channel,
                        from,
                        header,
                        piece,
                        &Accumulate { reducer: job.reducer(), target },
                    )
                {
                    return true;
                }
            }
        }
        false
    }

    /// As [`crate::channel::Receive::place`], for the receives that only copy.
    pub fn place(&mut self, channel: &Channel, piece: &DirectPiece) -> Option<RawBufMut> {
        let receives = self.slots.iter_mut().flat_map(|slot| &mut slot.receives);
        receives
            .filter(|it| matches!(it.target.role, Role::Result))
            .find_map(|it| it.receive.place(channel, piece, it.target.into))
    }

    /// Gives up. True once nothing can touch the buffers; until then, call it again.
    #[cold]
    pub fn stop(&mut self, channel: &mut Channel, fabric: &mut Fabric) -> bool {
        for slot in &mut self.slots {
            slot.sends.retain_mut(|send| !send.stop(channel, fabric));
            slot.receives.retain_mut(|it| !it.receive.stop(channel, fabric));
            slot.busy = false;
        }
        if let Some((staged, job)) = self.staged.as_mut().zip(self.job.as_ref()) {
            staged.stop(job, channel, fabric);
        }
        self.awaited().next().is_none()
    }

    /// Lets go of the job, which has ended.
    #[inline(always)]
    pub fn end(&mut self, channel: &mut Channel) {
        self.job = None;
        for slot in self.slots.iter_mut().filter(|slot| slot.scratch.len() > OWN_SCRATCH) {
            channel.return_scratch(std::mem::take(&mut slot.scratch));
        }
    }

    pub fn sends(&self) -> impl Iterator<Item = &Send> {
        self.slots.iter().flat_map(|slot| &slot.sends).chain(self.staged.iter().flat_map(|it| it.sends()))
    }

    pub fn awaited(&self) -> impl Iterator<Item = Awaited> {
        let receives = self
            .slots
            .iter()
            .flat_map(|slot| &slot.receives)
            .map(|it| &it.receive)
            .chain(self.staged.iter().flat_map(|it| it.receives()))
            .map(|it| (it.from, it.is_rendezvous()));
        let sends = self.sends().map(|send| (send.to, send.is_rendezvous()));
        sends.chain(receives).map(|(envelope, is_rendezvous)| Awaited { envelope, is_rendezvous })
    }
}
