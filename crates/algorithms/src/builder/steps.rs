//! The operations that algorithms write their plans with.

use hashbrown::HashMap;
use smallvec::SmallVec;

use super::Blocks;
use crate::{Buffer, Link, Operand, Order, Plan, Rank, Shape, Span, Step};

/// Stands for every empty span in a plan. It lies in scratch, whose offsets do not change from segment to segment, so
/// it is never out of bounds.
pub(crate) const NOTHING: Span = Span { buffer: Buffer::Scratch, offset: 0, len: 0 };

/// Scratch is handed out at multiples of a cache line, which suits every element type.
const SCRATCH_ALIGNMENT: usize = 64;

/// An input of a reduction.
#[derive(Clone, Copy)]
pub(crate) enum Source {
    /// Local memory.
    Own(Span),
    /// The next message from this rank.
    Rank(Rank),
}

/// Counts the messages to or from each peer. Small teams need no allocation.
#[derive(Default)]
struct Ordinals {
    low: [u16; 32],
    high: Option<HashMap<Rank, u16>>,
}

impl Ordinals {
    fn next(&mut self, rank: Rank) -> Link {
        let count = match self.low.get_mut(rank as usize) {
            Some(count) => count,
            None => self.high.get_or_insert_default().entry(rank).or_default(),
        };
        let ordinal = *count;
        *count = ordinal.checked_add(1).expect("selection rules out plans with this many messages");
        Link { rank, ordinal }
    }
}

/// Writes a plan. It numbers messages, drops steps that do nothing, and keeps reductions in place safe.
pub(crate) struct PlanBuilder<'a> {
    plan: &'a mut Plan,
    /// The bytes in an element as it travels.
    element: usize,
    order: Order,
    sent: Ordinals,
    received: Ordinals,
    /// Scratch reserved so far. [`Plan::scratch`] covers only the part that steps use.
    reserved: usize,
    /// Scratch for the results that cannot be written in place. Successive rounds share it.
    spare: Span,
    /// Results of this round that were written to scratch, each with the span that it is copied to after the round.
    copy_backs: SmallVec<[(Span, Span); 2]>,
}

impl<'a> PlanBuilder<'a> {
    pub(super) fn new(plan: &'a mut Plan, shape: &Shape) -> Self {
        plan.steps.clear();
        plan.rounds.clear();
        plan.links.clear();
        plan.operands.clear();
        plan.scratch = 0;
        Self {
            plan,
            element: (shape.element.max(1) as usize) << u32::from(shape.widen),
            order: shape.order,
            sent: Ordinals::default(),
            received: Ordinals::default(),
            reserved: 0,
            spare: NOTHING,
            copy_backs: SmallVec::new(),
        }
    }

    pub(super) fn finish(mut self) {
        self.round();
    }

    /// How the call allows values to be combined.
    pub fn order(&self) -> Order {
        self.order
    }

    /// Cuts a span into `count` blocks of whole elements, as evenly as can be.
    pub fn split(&self, span: Span, count: u32) -> Blocks<'static> {
        Blocks::split(span, count, self.element)
    }

    /// Reserves scratch.
    pub fn scratch(&mut self, len: usize) -> Span {
        let offset = self.reserved.next_multiple_of(SCRATCH_ALIGNMENT);
        self.reserved = offset + len;
        Span { buffer: Buffer::Scratch, offset, len }
    }

    /// Places for the results of successive rounds that each send the result before: `output` for the last
    /// round, and before that scratch and `output` in turn. The argument is how many rounds are still to come.
    pub fn alternating(&mut self, output: Span) -> impl Fn(usize) -> Span + use<> {
        let places = [output, self.scratch(output.len)];
        move |to_come| places[to_come % 2]
    }

    /// Starts a round. One that stays empty is dropped.
    pub fn round(&mut self) -> &mut Self {
        self.close_round();
        while let Some((from, into)) = self.copy_backs.pop() {
            self.copy(from, into);
        }
        self.close_round();
        self
    }

    pub fn send(&mut self, to: Rank, from: Span) -> &mut Self {
        self.send_all([to], from)
    }

    /// Sends the same bytes to any number of ranks.
    pub fn send_all(&mut self, to: impl IntoIterator<Item = Rank>, from: Span) -> &mut Self {
        let start = self.plan.links.len() as u32;
        self.plan.links.extend(to.into_iter().map(|rank| self.sent.next(rank)));
        let to = start..self.plan.links.len() as u32;
        if to.is_empty() {
            return self;
        }
        let from = self.register(from);
        self.push(Step::Send { from, to })
    }

    pub fn recv(&mut self, from: Rank, into: Span) -> &mut Self {
        let step = Step::Recv { into: self.register(into), from: self.received.next(from) };
        self.push(step)
    }

    /// Combines one or more sources from left to right.
    ///
    /// `into` may be one of the sources, or be sent by an earlier step of the round. Where the engine could
    /// not do that safely, the result goes to scratch, and a round of its own then copies it into place.
    pub fn reduce(&mut self, into: Span, sources: impl IntoIterator<Item = Source>) -> &mut Self {
        let start = self.plan.operands.len();
        let mut clobbers = false;
        for (index, source) in sources.into_iter().enumerate() {
            let operand = match source {
                Source::Own(span) => {
                    clobbers |= span.overlaps(into) && (index >= 2 || span != into);
                    Operand::Local(self.register(span))
                }
                Source::Rank(rank) => Operand::Remote(self.received.next(rank)),
            };
            self.plan.operands.push(operand);
        }
        let only = if self.plan.operands.len() == start + 1 { self.plan.operands.pop() } else { None };
        if only == Some(Operand::Local(into)) {
            return self;
        }
        let into = if clobbers || self.is_being_sent(into) { self.via_scratch(into) } else { into };
        let into = self.register(into);
        match only {
            Some(Operand::Local(from)) => self.copy(from, into),
            Some(Operand::Remote(from)) => self.push(Step::Recv { into, from }),
            None => self.push(Step::Reduce { into, operands: start as u32..self.plan.operands.len() as u32 }),
        }
    }

    /// Copies, unless the bytes are there already.
    pub fn copy(&mut self, from: Span, into: Span) -> &mut Self {
        self.copy_runs(1, (from, 0), (into, 0))
    }

    /// Copies `repeat` runs. Each side is its first run and its stride.
    pub fn copy_runs(&mut self, repeat: usize, from: (Span, usize), into: (Span, usize)) -> &mut Self {
        debug_assert_eq!(from.0.len, into.0.len);
        if repeat == 0 || from.0.len == 0 || from == into {
            return self;
        }
        let ((from, from_stride), (into, into_stride)) = (from, into);
        if repeat > 1 && from_stride == from.len && into_stride == from.len {
            return self.copy(from.part(0, repeat * from.len), into.part(0, repeat * from.len));
        }
        self.register(from.part((repeat - 1) * from_stride, from.len));
        self.register(into.part((repeat - 1) * into_stride, into.len));
        self.push(Step::Copy { from, into, repeat, from_stride, into_stride })
    }

    /// Copies `count` blocks, from index `from.1` on to index `into.1` on.
    pub fn copy_blocks(&mut self, count: u32, from: (Blocks, u32), into: (Blocks, u32)) -> &mut Self {
        let ((from, i), (into, j)) = (from, into);
        if let (Some(from_stride), Some(into_stride)) = (from.stride(), into.stride()) {
            return self.copy_runs(count as usize, (from.of(i), from_stride), (into.of(j), into_stride));
        }
        for index in 0..count {
            self.copy(from.of(i + index), into.of(j + index));
        }
        self
    }

    /// Room for the same blocks with no gaps: the blocks themselves if they have none, or else scratch.
    pub fn gapless<'b>(&mut self, blocks: Blocks<'b>) -> Blocks<'b> {
        if blocks.is_packed() { blocks } else { blocks.packed_in(self.scratch(blocks.total())) }
    }

    /// The same data with no gaps, after a round of copying if there were any.
    pub fn pack<'b>(&mut self, blocks: Blocks<'b>) -> Blocks<'b> {
        let packed = self.gapless(blocks);
        self.round().copy_blocks(blocks.count(), (blocks, 0), (packed, 0));
        packed
    }

    /// Room for packed blocks that may be overwritten: the blocks themselves if they are scratch already.
    pub fn writable<'b>(&mut self, blocks: Blocks<'b>) -> Blocks<'b> {
        let is_ours = blocks.whole().buffer == Buffer::Scratch;
        if is_ours { blocks } else { blocks.packed_in(self.scratch(blocks.total())) }
    }

    /// Fills a span with zeroes and then a label that holds `length`.
    pub fn label(&mut self, into: Span, length: usize) -> &mut Self {
        let into = self.register(into);
        self.push(Step::Label { into, length })
    }

    /// Fails the call unless the label, which rank `from` wrote, holds `length`.
    pub fn expect(&mut self, label: Span, from: Rank, length: usize) -> &mut Self {
        let label = self.register(label);
        self.push(Step::Expect { label, from, length })
    }

    pub(super) fn widen(&mut self, from: Span, into: Span) {
        if from.len > 0 {
            let into = self.register(into);
            self.push(Step::Widen { from, into });
        }
    }

    pub(super) fn narrow(&mut self, from: Span, into: Span) {
        if from.len > 0 {
            self.push(Step::Narrow { from, into });
        }
    }

    pub(super) fn average(&mut self, span: Span) {
        if span.len > 0 {
            self.push(Step::Average { span });
        }
    }

    fn push(&mut self, step: Step) -> &mut Self {
        self.plan.steps.push(step);
        self
    }

    /// The span to put in a step: [`NOTHING`] if it is empty. A span of scratch is counted in [`Plan::scratch`].
    fn register(&mut self, span: Span) -> Span {
        if span.len == 0 {
            return NOTHING;
        }
        if span.buffer == Buffer::Scratch {
            self.plan.scratch = self.plan.scratch.max(span.end());
        }
        span
    }

    fn open_steps(&self) -> &[Step] {
        &self.plan.steps[self.plan.rounds.last().map_or(0, |&end| end as usize)..]
    }

    fn close_round(&mut self) {
        if !self.open_steps().is_empty() {
            self.plan.rounds.push(self.plan.steps.len() as u32);
        }
    }

    fn is_being_sent(&self, span: Span) -> bool {
        self.open_steps().iter().any(|step| matches!(step, Step::Send { from, .. } if from.overlaps(span)))
    }

    fn via_scratch(&mut self, into: Span) -> Span {
        if !self.copy_backs.is_empty() || self.spare.len < into.len {
            self.spare = self.scratch(into.len);
        }
        let via = self.spare.part(0, into.len);
        self.copy_backs.push((via, into));
        via
    }
}
