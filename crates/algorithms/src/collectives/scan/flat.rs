use crate::Span;
use crate::builder::PlanBuilder;
use crate::peers::Group;

/// Flat scan: one round, in which each rank sends its vector to all later ones. Up to `(n - 1) m` bytes,
/// staged once.
pub fn flat(plan: &mut PlanBuilder, group: Group, inclusive: bool, input: Span, output: Span) {
    plan.round().send_all((group.me + 1..group.size).map(|later| group.rank(later)), input);
    let members = 0..group.me + u32::from(inclusive);
    if !members.is_empty() {
        plan.reduce(output, members.map(|member| group.source(member, input)));
    }
}
