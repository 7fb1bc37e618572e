//! A slot runs one segment of a schedule at a time, round after round.

use std::ops::Range;

use allhands_algorithms::{self as algorithms, Buffer, Link, Operand, Plan, Span};

use super::{Job, OWN_SCRATCH, Position};
use crate::buffer::{RawBufMut, Scratch};
use crate::call::Call;
use crate::channel::{Channel, Envelope, Fault, LastPiece, Receive, Send, Step};
use crate::coll::executor::{Accumulate, Buffers, Role, Target, expect_label, stream, write_label};
use crate::fabric::Fabric;
use crate::wire::Key;

/// The most pieces of one message that are sent in one turn, so that other tasks and threads get theirs.
const PIECES_PER_TURN: usize = 8;

/// Where a running segment's plan, buffers and messages are.
pub(super) struct Segment {
    pub stage: usize,
    pub number: u32,
    pub buffers: Buffers,
}

impl Segment {
    #[inline(always)]
    fn plan<'a>(&self, job: &'a Job) -> &'a Plan {
        &job.plan.schedule.stages[self.stage].plan
    }

    #[inline(always)]
    pub fn envelope(&self, job: &Job, link: Link) -> Envelope {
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
pub(super) struct Incoming {
    pub receive: Receive,
    pub target: Target,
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
pub(super) struct Slot {
    pub segment: Segment,
    pub busy: bool,
    /// What has not begun yet.
    pub next: Position,
    pub sends: Vec<Send>,
    pub receives: Vec<Incoming>,
    pub scratch: Scratch,
}

impl Slot {
    pub fn new() -> Self {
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
    pub fn begin(&mut self, channel: &mut Channel, job: &Job, stage: usize, index: usize) -> Step<()> {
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
    pub fn advance(&mut self, channel: &mut Channel, fabric: &mut Fabric, job: &Job) -> Step<bool> {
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
