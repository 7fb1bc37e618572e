use crate::Span;
use crate::builder::PlanBuilder;
use crate::peers::Group;

/// Flat allreduce: one round, in which each rank sends its vector to all and adds all vectors in rank order.
/// `(n - 1) m` bytes, staged once.
pub fn flat(plan: &mut PlanBuilder, group: Group, input: Span, output: Span) {
    plan.round()
        .send_all(group.other_ranks(), input)
        .reduce(output, (0..group.size).map(|member| group.source(member, input)));
}
