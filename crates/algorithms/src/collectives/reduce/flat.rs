use crate::Span;
use crate::builder::PlanBuilder;
use crate::peers::Group;

/// Flat reduce: one round, in which each rank sends its `m` bytes to the root.
pub fn flat(plan: &mut PlanBuilder, group: Group, root: u32, input: Span, output: Span) {
    if group.me == root {
        let sources = group.sources(input, plan.order());
        plan.round().reduce(output, sources);
    } else {
        plan.round().send(group.rank(root), input);
    }
}
