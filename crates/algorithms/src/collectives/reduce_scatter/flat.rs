use crate::Span;
use crate::builder::{Blocks, PlanBuilder};
use crate::peers::Group;

/// Flat reduce-scatter: one round, in which each rank sends each block to its owner. `(n - 1) b` bytes.
pub fn flat(plan: &mut PlanBuilder, group: Group, input: Blocks, output: Span) {
    plan.round();
    for peer in group.others() {
        plan.send(group.rank(peer), input.of(peer));
    }
    plan.reduce(output, group.sources(input.of(group.me), plan.order()));
}
