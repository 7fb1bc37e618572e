//! Turns a call into a schedule: cuts it into segments and has the algorithm write a plan for each kind.

mod blocks;
mod segment;
mod steps;

pub(crate) use blocks::Blocks;
pub(crate) use segment::Segment;
pub(crate) use steps::{NOTHING, PlanBuilder, Source};

use crate::collectives::hybrid;
use crate::{Algorithm, Buffer, Choice, Collective, Extents, Rank, Schedule, Shape, Span, Stage, Topology};

/// Overwrites `schedule` with what `rank` does for this call, reusing its memory.
///
/// The arguments must be valid, and `choice` must come from [`select`](crate::select()) or
/// [`candidates`](crate::candidates) for the same shape and topology.
pub fn build(
    shape: &Shape,
    extents: Extents<'_>,
    topology: &Topology,
    rank: Rank,
    choice: Choice,
    schedule: &mut Schedule,
) {
    // A rank that is alone only copies, which needs neither scratch nor segments.
    let alone = Choice { algorithm: Algorithm::Flat, segment: 0, ..choice };
    let choice = if topology.size() == 1 { alone } else { choice };
    let element = shape.element.max(1) as usize;
    let width = match choice.segment {
        0 => usize::MAX,
        bytes => (bytes - bytes % element).max(element),
    };
    let whole = Segment { shape, extents, topology, rank, choice, skip: 0, width: usize::MAX };
    let mut stages = Stages { stages: &mut schedule.stages, used: 0, whole };
    match shape.collective {
        Collective::Alltoallv if choice.algorithm == Algorithm::Hybrid => stages.small_then_large(width),
        Collective::Alltoallv if shape.in_place => stages.swap_pairs(width, 0, |_| true),
        Collective::Allgatherv => stages.cut_uneven(extents.output.iter().map(|block| block.len), width),
        Collective::ReduceScatterv => stages.cut_uneven(extents.input.iter().map(|block| block.len), width),
        // No rank knows the others' lengths, and none needs scratch.
        Collective::Alltoallv | Collective::Gatherv | Collective::Scatterv => stages.run(0, 1, usize::MAX),
        // This one pipelines by itself, within one plan.
        Collective::Bcast if choice.algorithm == Algorithm::Circulant => stages.run(0, 1, usize::MAX),
        _ => stages.cut_even(shape.bytes, width),
    }
    let used = stages.used;
    schedule.stages.truncate(used);
    let segments: usize = schedule.stages.iter().map(|stage| stage.segments).sum();
    let least_depth = if choice.algorithm == Algorithm::Hybrid && !shape.in_place { 2 } else { 1 };
    schedule.depth = (choice.depth as usize).max(least_depth).min(segments).max(1);
}

/// The stages of a schedule, as they are being overwritten.
struct Stages<'a> {
    stages: &'a mut Vec<Stage>,
    used: usize,
    whole: Segment<'a>,
}

impl Stages<'_> {
    /// Full segments, then the rest. An empty call still sends its messages, so that a mismatch shows.
    fn cut_even(&mut self, len: usize, width: usize) {
        if len <= width {
            return self.run(0, 1, usize::MAX);
        }
        self.run(0, len / width, width);
        if !len.is_multiple_of(width) {
            self.run(len / width, 1, width);
        }
    }

    /// Starts a new stage at each segment in which some block ends. Every block ends in a short segment, if need be an
    /// empty one, so ranks that disagree about its length exchange a message of the wrong size, and fail.
    fn cut_uneven(&mut self, lens: impl Iterator<Item = usize> + Clone, width: usize) {
        let mut first = 0;
        while let Some(short) = lens.clone().map(|len| len / width).filter(|&short| short >= first).min() {
            let segments = (short - first).max(1);
            self.run(first, segments, width);
            first += segments;
        }
    }

    /// The hybrid alltoallv: one segment for all small blocks, and the large ones beside it.
    fn small_then_large(&mut self, width: usize) {
        let (whole, longest) = (self.whole, hybrid::longest_small_block(self.whole.topology));
        self.push(0, 1, 0, |plan| hybrid::small_blocks(plan, &whole));
        match whole.shape.in_place {
            true => self.swap_pairs(width, 1, |len| len > longest),
            false => self.push(1, 1, 0, |plan| hybrid::large_blocks(plan, &whole)),
        }
    }

    /// In-place alltoallv: each pair whose length is `wanted` swaps its blocks through scratch, numbering its segments
    /// from `base`. Ranks `i` and `j` swap in turn `i + j`, so all go through their pairs in a compatible order.
    fn swap_pairs(&mut self, width: usize, base: usize, wanted: impl Fn(usize) -> bool) {
        let Segment { extents, topology, rank, .. } = self.whole;
        let size = topology.size();
        for peer in (0..size).map(|turn| (turn + size - rank) % size).filter(|&peer| peer != rank) {
            let block = extents.output[peer as usize];
            if !wanted(block.len) {
                continue;
            }
            let full = block.len / width;
            for (first, segments, len) in [(0, full, width), (full, 1, block.len % width)] {
                let piece = Span { buffer: Buffer::Output, offset: block.offset + first * width, len };
                self.push(base + first, segments, width, |plan| {
                    plan.round().send(peer, piece).reduce(piece, [Source::Rank(peer)]);
                });
            }
        }
    }

    /// Has the algorithm write the plan for `segments` segments from number `first` on.
    fn run(&mut self, first: usize, segments: usize, width: usize) {
        let segment = Segment { skip: first * width, width, ..self.whole };
        self.push(first, segments, width, |plan| crate::collectives::write(plan, &segment));
    }

    fn push(&mut self, first: usize, segments: usize, width: usize, write: impl FnOnce(&mut PlanBuilder)) {
        if segments == 0 {
            return;
        }
        if self.used == self.stages.len() {
            self.stages.push(Stage::default());
        }
        let stage = &mut self.stages[self.used];
        (stage.first, stage.segments) = (first, segments);
        stage.stride = if segments > 1 { width } else { 0 };
        let mut plan = PlanBuilder::new(&mut stage.plan, self.whole.shape);
        write(&mut plan);
        plan.finish();
        self.used += usize::from(!stage.plan.steps.is_empty());
    }
}
