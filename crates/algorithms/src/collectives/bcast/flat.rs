use crate::Span;
use crate::builder::PlanBuilder;
use crate::peers::Group;

/// Flat bcast: one round, in which the root sends to all. `(n - 1) m` bytes, staged once.
pub fn flat(plan: &mut PlanBuilder, group: Group, root: u32, data: Span) {
    if group.me == root {
        plan.round().send_all(group.other_ranks(), data);
    } else {
        plan.round().recv(group.rank(root), data);
    }
}
