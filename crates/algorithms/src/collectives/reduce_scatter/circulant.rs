use crate::Span;
use crate::builder::{Blocks, PlanBuilder, Source};
use crate::peers::{Group, Skips};

/// Circulant reduce-scatter: `⌈log₂ n⌉` rounds and `(n - 1) b` bytes, at any team size.
pub fn circulant(plan: &mut PlanBuilder, ring: Group, input: Blocks, output: Span) {
    let input = plan.pack(input);
    let sums = plan.writable(input);
    circulant_through(plan, ring, input, sums, output);
}

/// The same on packed blocks, given room for their partial sums, which may be the input.
pub fn circulant_through(plan: &mut PlanBuilder, ring: Group, input: Blocks, sums: Blocks, output: Span) {
    if ring.size == 1 {
        plan.round().copy(input.of(0), output);
    }
    // A rank keeps the `skip` blocks from its own on, and hands the next `count` to the rank at the first.
    let mut partial = input;
    for (skip, count) in Skips::new(ring.size).iter().rev() {
        plan.round();
        for blocks in ring.arc(ring.ahead(skip), count) {
            plan.send(ring.rank(ring.ahead(skip)), partial.range(blocks));
        }
        for blocks in ring.arc(ring.me, count) {
            let into = if skip == 1 { output } else { sums.range(blocks.clone()) };
            plan.reduce(
                into,
                [Source::Own(partial.range(blocks)), Source::Rank(ring.rank(ring.behind(skip)))],
            );
        }
        if count < skip {
            plan.copy(partial.of(ring.ahead(count)), sums.of(ring.ahead(count)));
        }
        partial = sums;
    }
}
