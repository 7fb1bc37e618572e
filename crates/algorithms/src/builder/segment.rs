//! One segment of a call, with its buffers as algorithms want them.
//!
//! Algorithms never see whether a call is in place, widened or averaged, or how long its vector is. They get
//! an input, which they only read, and an output, which may be the very same span.

use smallvec::SmallVec;

use super::{Blocks, NOTHING, PlanBuilder};
use crate::peers::Group;
use crate::{Buffer, Choice, Collective, Extent, Extents, Rank, Shape, Span, Topology};

/// Room for the running totals of a v-collective's blocks.
type Marks = SmallVec<[usize; 32]>;

/// Up to `width` bytes of the vector, or of every block, from byte `skip` on.
#[derive(Clone, Copy)]
pub(crate) struct Segment<'a> {
    pub shape: &'a Shape,
    pub topology: &'a Topology,
    pub rank: Rank,
    pub choice: Choice,
    pub(super) extents: Extents<'a>,
    pub(super) skip: usize,
    pub(super) width: usize,
}

impl Segment<'_> {
    /// The whole team.
    pub fn team(&self) -> Group<'static> {
        Group::team(self.topology.size(), self.rank)
    }

    /// The one buffer of a bcast.
    pub fn data(&self) -> Span {
        self.single(Buffer::Output)
    }

    /// Runs a reduction of whole vectors. A rank that gets no result has scratch for its output.
    pub fn reduce_vector(&self, plan: &mut PlanBuilder, run: impl FnOnce(&mut PlanBuilder, Span, Span)) {
        let (input, output) = (self.single(self.input_buffer()), self.single(Buffer::Output));
        let has_result = match self.shape.collective {
            Collective::Reduce => self.rank == self.shape.root,
            Collective::Exscan => self.rank > 0,
            _ => true,
        };
        if self.topology.size() == 1 {
            plan.round().copy(input, if has_result { output } else { input });
            return;
        }
        let (input, result) = if self.shape.widen {
            let wide = plan.scratch(2 * input.len);
            plan.round().widen(input, wide);
            (wide, wide)
        } else {
            (input, if has_result { output } else { plan.scratch(input.len) })
        };
        run(plan, input, result);
        if has_result {
            self.deliver(plan, result, output);
        }
    }

    /// Runs a reduction that leaves each rank with its own block.
    pub fn reduce_blocks(&self, plan: &mut PlanBuilder, run: impl FnOnce(&mut PlanBuilder, Blocks, Span)) {
        let mut marks = Marks::new();
        let input = self.row(self.input_buffer(), self.extents.input, &mut marks);
        let output = if self.shape.in_place { input.of(self.rank) } else { self.single(Buffer::Output) };
        if self.topology.size() == 1 {
            plan.round().copy(input.of(0), output);
        } else if self.shape.widen {
            let wide = input.scaled_into(plan.round().scratch(2 * input.total()), 2);
            if input.is_packed() {
                plan.widen(input.whole(), wide.whole());
            } else {
                (0..input.count()).for_each(|index| plan.widen(input.of(index), wide.of(index)));
            }
            run(plan, wide, wide.of(self.rank));
            self.deliver(plan, wide.of(self.rank), output);
        } else {
            run(plan, input, output);
            self.deliver(plan, output, output);
        }
    }

    /// Runs an allgather or a gather, given this rank's block and, where they end up here, all blocks.
    pub fn collect(&self, run: impl FnOnce(Span, Blocks)) {
        let mut marks = Marks::new();
        let all = self.row(Buffer::Output, self.extents.output, &mut marks);
        let in_row = self.shape.in_place && self.holds_row();
        run(if in_row { all.of(self.rank) } else { self.single(self.input_buffer()) }, all);
    }

    /// Runs a scatter, given all blocks (on the root) and the place for this rank's.
    pub fn distribute(&self, run: impl FnOnce(Blocks, Span)) {
        let mut marks = Marks::new();
        let all = self.row(self.input_buffer(), self.extents.input, &mut marks);
        let in_row = self.shape.in_place && self.holds_row();
        run(all, if in_row { all.of(self.rank) } else { self.single(Buffer::Output) });
    }

    /// Runs an alltoall, given the blocks to send and those to receive, which never overlap.
    pub fn exchange(&self, plan: &mut PlanBuilder, run: impl FnOnce(&mut PlanBuilder, Blocks, Blocks)) {
        let (mut input_marks, mut output_marks) = (Marks::new(), Marks::new());
        let output = self.row(Buffer::Output, self.extents.output, &mut output_marks);
        if !self.shape.in_place {
            run(plan, self.row(Buffer::Input, self.extents.input, &mut input_marks), output);
        } else if self.topology.size() > 1 {
            let input = output.packed_in(plan.scratch(output.total()));
            plan.round().copy_blocks(output.count(), (output, 0), (input, 0));
            run(plan, input, output);
        }
    }

    /// Runs a part of an alltoallv, given the blocks to send and those to receive. In place they are the same.
    pub fn rows(&self, run: impl FnOnce(Blocks, Blocks)) {
        let (mut input_marks, mut output_marks) = (Marks::new(), Marks::new());
        let output = self.row(Buffer::Output, self.extents.output, &mut output_marks);
        let in_place = self.shape.in_place;
        run(
            if in_place { output } else { self.row(Buffer::Input, self.extents.input, &mut input_marks) },
            output,
        );
    }

    /// Averages and narrows finished sums.
    fn deliver(&self, plan: &mut PlanBuilder, result: Span, output: Span) {
        if self.shape.average {
            plan.round().average(result);
        }
        if self.shape.widen {
            plan.round().narrow(result, output);
        }
    }

    fn input_buffer(&self) -> Buffer {
        if self.shape.in_place { Buffer::Output } else { Buffer::Input }
    }

    fn holds_row(&self) -> bool {
        !self.shape.collective.is_rooted() || self.rank == self.shape.root
    }

    /// How much of a block of `len` bytes falls in this segment.
    fn clip(&self, len: usize) -> usize {
        len.saturating_sub(self.skip).min(self.width)
    }

    /// The segment of a buffer that holds one vector or block.
    fn single(&self, buffer: Buffer) -> Span {
        Span { buffer, offset: self.skip, len: self.clip(self.shape.bytes) }
    }

    /// The segment of a buffer that holds a block for each rank.
    fn row<'b>(&self, buffer: Buffer, extents: &'b [Extent], marks: &'b mut Marks) -> Blocks<'b> {
        if !self.holds_row() {
            return Blocks::even(NOTHING, self.topology.size(), 0);
        }
        if !self.shape.collective.is_vector() {
            return Blocks::strided(self.single(buffer), self.topology.size(), self.shape.bytes);
        }
        marks.push(0);
        marks.extend(extents.iter().scan(0, |total, block| {
            *total += self.clip(block.len);
            Some(*total)
        }));
        Blocks::listed(buffer, self.skip, extents, marks)
    }
}
