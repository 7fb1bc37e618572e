use crate::Span;
use crate::builder::PlanBuilder;
use crate::peers::Group;

/// Flat allgather: one round, in which each rank sends its block to all. `(n - 1) b` bytes, staged once.
pub fn flat(plan: &mut PlanBuilder, group: Group, own: Span, block: impl Fn(u32) -> Span) {
    plan.round().send_all(group.other_ranks(), own).copy(own, block(group.me));
    for peer in group.others_backwards() {
        plan.recv(group.rank(peer), block(peer));
    }
}
