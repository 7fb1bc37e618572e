//! A task runs a schedule: a few segments side by side, each round after round.

mod direct;
mod offer;
mod packed;
mod staged;
mod streamed;

use std::ops::Range;
use std::rc::Rc;

use allhands_algorithms::{self as algorithms, Buffer, Link, Operand, Plan, Span};
use allhands_transport::{Hints, MIN_PIECE};

pub(super) use self::offer::Candidate;
pub(super) use self::packed::PackedPlan;
pub(super) use self::staged::Staged;
use super::cache::Compiled;
use super::executor::{Accumulate, Buffers, Reducer, Role, Target, expect_label, stream, write_label};
use crate::buffer::{RawBuf, RawBufMut, Scratch, UserReduction};
use crate::call::Call;
use crate::channel::{Channel, DirectPiece, Envelope, Fault, LastPiece, PeerId, Receive, Send, Step};
use crate::fabric::Fabric;
use crate::wire::{Header, Key};

/// The most segments that one slot finishes in one turn, so that other tasks and threads get theirs.
const SEGMENTS_PER_TURN: usize = 4;
/// The same for pieces of one message.
const PIECES_PER_TURN: usize = 8;
/// Scratch up to this size stays with its task. Larger buffers are shared among tasks.
pub(super) const OWN_SCRATCH: usize = 16 << 10;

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

    /// Describes a send of this round to so many receivers. Its peers are taken to do as this rank does.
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

/// Where a running segment's plan, buffers and messages are.
struct Segment {
    stage: usize,
    number: u32,
    buffers: Buffers,
}

impl Segment {
    #[inline(always)]
    fn plan<'a>(&self, job: &'a Job) -> &'a Plan {
        &job.plan.schedule.stages[self.stage].plan
    }

    #[inline(always)]
    fn envelope(&self, job: &Job, link: Link) -> Envelope {
        let key = Key { tag: self.number << 16 | u32::from(link.ordinal), ..job.key };
        Envelope {
            rank: link.rank,
            peer: job.plan.members[link.rank as usize],
            key,
            signature: job.plan.signature,
        }
    }
}

/// A receive step, or a reduce step, which takes its messages one after another.
struct Incoming {
    receive: Receive,
    target: Target,
    /// The operands after the current one.
    rest: Range<u32>,
    /// Whether the last of them is reduced past the cache.
    streams: bool,
}

impl Incoming {
    /// Takes what has come. True once the result is whole.
    #[inline(never)]
    fn advance(
        &mut self,
        channel: &mut Channel,
        fabric: &mut Fabric,
        job: &Job,
        segment: &Segment,
    ) -> Step<bool> {
        while self.receive.advance(
            channel,
            fabric,
            &Accumulate { reducer: job.reducer(), target: &self.target },
        )? {
            let into = self.target.into;
            let Some(from) = next_message(job, segment, into, &mut self.rest)? else { return Ok(true) };
            self.receive = Receive::new(segment.envelope(job, from), into.len());
            self.target = Target {
                into,
                role: Role::After(into.as_const()),
                streams: self.streams && self.rest.is_empty(),
            };
        }
        Ok(false)
    }
}

/// Reduces the next operands into the result while they are local, and returns the first that is a message.
#[inline(always)]
fn next_message(job: &Job, segment: &Segment, into: RawBufMut, rest: &mut Range<u32>) -> Step<Option<Link>> {
    for operand in rest {
        match segment.plan(job).operands[operand as usize] {
            Operand::Remote(from) => return Ok(Some(from)),
            Operand::Local(right) => {
                job.reducer().combine(into, into.as_const(), segment.buffers.read(right))?
            }
        }
    }
    Ok(None)
}

/// Runs one segment at a time. Only the steps that did not end at the first try are kept.
struct Slot {
    segment: Segment,
    busy: bool,
    /// What has not begun yet.
    next: Position,
    sends: Vec<Send>,
    receives: Vec<Incoming>,
    scratch: Scratch,
}

impl Slot {
    fn new() -> Self {
        Self {
            segment: Segment { stage: 0, number: 0, buffers: Buffers::NONE },
            busy: false,
            next: Position::default(),
            sends: Vec::new(),
            receives: Vec::new(),
            scratch: Scratch::default(),
        }
    }

    #[inline(always)]
    fn begin(&mut self, channel: &mut Channel, job: &Job, stage: usize, index: usize) -> Step<()> {
        let of = &job.plan.schedule.stages[stage];
        if of.plan.scratch > self.scratch.len() {
            self.enlarge(channel, of.plan.scratch)?;
        }
        let shift = index * of.stride;
        let buffers = Buffers::new(job.input.skip(shift), job.output.skip(shift), self.scratch.raw());
        self.segment = Segment { stage, number: (of.first + index) as u32, buffers };
        (self.busy, self.next) = (true, Position::default());
        Ok(())
    }

    fn enlarge(&mut self, channel: &mut Channel, len: usize) -> Step<()> {
        if len > OWN_SCRATCH && self.scratch.len() <= OWN_SCRATCH {
            self.scratch = channel.take_scratch(len)?;
        }
        self.scratch.reserve(len).map_or_else(|| Fault::NoMemory { bytes: len }.raise(), |_| Ok(()))
    }

    /// True once the segment has ended.
    #[inline(always)]
    fn advance(&mut self, channel: &mut Channel, fabric: &mut Fabric, job: &Job) -> Step<bool> {
        if !self.sends.is_empty() {
            self.resume_sends(
                channel,
                fabric,
                job,
                self.receives.first().map_or(usize::MAX, |it| it.receive.done),
            )?;
        }
        let mut position = 0;
        while let Some(incoming) = self.receives.get_mut(position) {
            match incoming.advance(channel, fabric, job, &self.segment)? {
                true => drop(self.receives.swap_remove(position)),
                false => position += 1,
            }
        }
        let plan = self.segment.plan(job);
        while self.sends.is_empty() && self.receives.is_empty() {
            let (from, round) = (self.next, self.next.round as usize);
            let Some(&end) = plan.rounds.get(round) else { return Ok(true) };
            let start = round.checked_sub(1).map_or(0, |round| plan.rounds[round]);
            self.next = Position { round: from.round + 1, ..Position::default() };
            self.begin_round(channel, fabric, job, &plan.steps[start as usize..end as usize], from)?;
        }
        Ok(false)
    }

    /// Gives each send a piece in turn, so that the receivers of one payload can share it.
    fn resume_sends(
        &mut self,
        channel: &mut Channel,
        fabric: &mut Fabric,
        job: &Job,
        received: usize,
    ) -> Step<()> {
        let limit = received.saturating_add(job.plan.lead);
        let mut moved = std::mem::replace(&mut channel.moved, false);
        for _ in 0..PIECES_PER_TURN {
            let (mut position, mut last) = (0, LastPiece::default());
            while let Some(send) = self.sends.get_mut(position) {
                match !send.is_ahead_by(limit) && send.advance(channel, fabric, &mut last)? {
                    true => drop(self.sends.remove(position)),
                    false => position += 1,
                }
            }
            if !std::mem::take(&mut channel.moved) {
                break;
            }
            moved = true;
        }
        channel.moved = moved;
        Ok(())
    }

    #[inline(always)]
    fn begin_round(
        &mut self,
        channel: &mut Channel,
        fabric: &mut Fabric,
        job: &Job,
        steps: &[algorithms::Step],
        begun: Position,
    ) -> Step<()> {
        use algorithms::Step as Is;
        let plan = self.segment.plan(job);
        let is_last = self.next.round as usize == plan.rounds.len();
        let streams = |into: Span| job.plan.streams && is_last && into.buffer == Buffer::Output;
        for (index, step) in steps.iter().enumerate().skip(begun.step as usize) {
            let buffers = &self.segment.buffers;
            match *step {
                Is::Send { from, ref to } => {
                    let (hints, setup) =
                        (job.hints(steps, from.len, to.len()), job.plan.call.has(Call::SETUP));
                    let (mut last, sent) =
                        (LastPiece::default(), if index == begun.step as usize { begun.sent } else { 0 });
                    for &link in &plan.links[(to.start + sent) as usize..to.end as usize] {
                        let mut send = Send::new(
                            self.segment.envelope(job, link),
                            buffers.read(from),
                            hints,
                            job.plan.grain,
                            setup,
                        );
                        let ended = send.advance(channel, fabric, &mut last);
                        if !matches!(ended, Ok(true)) {
                            self.sends.push(send);
                        }
                        ended?;
                    }
                    if !self.sends.is_empty() && !matches!(steps.get(index + 1), Some(Is::Send { .. })) {
                        self.resume_sends(channel, fabric, job, 0)?;
                    }
                }
                Is::Recv { into, from } => self.receive(
                    channel,
                    fabric,
                    job,
                    from,
                    (buffers.write(into), Role::Result, 0..0, streams(into)),
                )?,
                Is::Reduce { into: span, ref operands } => {
                    let (into, first, mut rest) =
                        (buffers.write(span), operands.start as usize, operands.start + 2..operands.end);
                    let (from, role) = match (plan.operands[first], plan.operands[first + 1]) {
                        (Operand::Local(left), Operand::Local(right)) => {
                            job.reducer().combine(into, buffers.read(left), buffers.read(right))?;
                            let Some(from) = next_message(job, &self.segment, into, &mut rest)? else {
                                continue;
                            };
                            (from, Role::After(into.as_const()))
                        }
                        (Operand::Local(left), Operand::Remote(from)) => {
                            (from, Role::After(buffers.read(left)))
                        }
                        (Operand::Remote(from), Operand::Local(right)) => {
                            (from, Role::Before(buffers.read(right)))
                        }
                        (Operand::Remote(from), Operand::Remote(_)) => {
                            rest.start -= 1;
                            (from, Role::Result)
                        }
                    };
                    self.receive(channel, fabric, job, from, (into, role, rest, streams(span)))?;
                }
                Is::Copy { from, into, repeat: 1, .. } if streams(into) => {
                    stream(buffers.write(into), buffers.read(from))
                }
                Is::Copy { from, into, repeat, from_stride, into_stride } => {
                    for run in 0..repeat {
                        let from = Span { offset: from.offset + run * from_stride, ..from };
                        buffers
                            .write(Span { offset: into.offset + run * into_stride, ..into })
                            .copy_from(buffers.read(from));
                    }
                }
                Is::Label { into, length } => write_label(buffers.write(into), length),
                Is::Expect { label, from, length } => expect_label(buffers.read(label), from, length)?,
                Is::Widen { from, into } => job.reducer().widen(buffers.write(into), buffers.read(from)),
                Is::Narrow { from, into } => job.reducer().narrow(buffers.write(into), buffers.read(from)),
                Is::Average { span } => {
                    job.reducer().average(buffers.write(span), job.plan.members.len() as u32)
                }
            }
        }
        channel.moved = true;
        Ok(())
    }

    /// Posts a receive, and keeps it unless it ends at once.
    #[inline(always)]
    fn receive(
        &mut self,
        channel: &mut Channel,
        fabric: &mut Fabric,
        job: &Job,
        from: Link,
        (into, role, rest, streams): (RawBufMut, Role, Range<u32>, bool),
    ) -> Step<()> {
        let (receive, position) =
            (Receive::new(self.segment.envelope(job, from), into.len()), self.receives.len());
        self.receives.push(Incoming {
            receive,
            target: Target { into, role, streams: streams && rest.is_empty() },
            rest,
            streams,
        });
        if self.receives[position].advance(channel, fabric, job, &self.segment)? {
            self.receives.pop();
        }
        Ok(())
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

    /// Passes a piece that a transport has in hand to the receives. A user's reduction never runs inside a transport.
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

    /// As [`Receive::place`], for the receives that only copy.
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
