use crate::Span;
use crate::builder::PlanBuilder;
use crate::peers::Group;

/// Flat reduce-scatter: one round, in which each rank sends each block to its owner. `(n - 1) b` bytes.
pub fn flat(plan: &mut PlanBuilder, group: Group, block: impl Fn(u32) -> Span, output: Span) {
    plan.round();
    for peer in group.others() {
        plan.send(group.rank(peer), block(peer));
    }
    plan.reduce(output, group.sources(block(group.me), plan.order()));
}
