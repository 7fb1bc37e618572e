use crate::Span;
use crate::builder::{Blocks, PlanBuilder, Source};
use crate::peers::Group;

/// Ring reduce-scatter: `n - 1` rounds, each adding to one block and passing it on. `(n - 1) b` bytes.
pub fn ring(plan: &mut PlanBuilder, ring: Group, input: Blocks, output: Span) {
    let longest = (0..ring.size).map(|block| input.of(block).len).max().unwrap_or(0);
    let places = [plan.scratch(longest), plan.scratch(longest)];
    ring_through(plan, ring, input, |block| match ring.behind(block) {
        0 => output,
        distance => places[distance as usize % 2].part(0, input.of(block).len),
    });
}

/// The same, given where each block's partial sum goes. This rank's own is the result.
pub fn ring_through(plan: &mut PlanBuilder, ring: Group, input: Blocks, sum: impl Fn(u32) -> Span) {
    let (next, previous) = (ring.rank(ring.ahead(1)), ring.rank(ring.behind(1)));
    let mut outgoing = input.of(ring.behind(1));
    for block in (2..=ring.size).map(|distance| ring.behind(distance)) {
        plan.round()
            .send(next, outgoing)
            .reduce(sum(block), [Source::Own(input.of(block)), Source::Rank(previous)]);
        outgoing = sum(block);
    }
}
