use crate::Span;
use crate::builder::{Blocks, PlanBuilder};
use crate::peers::Group;

/// Flat allgather: one round, in which each rank sends its block to all. `(n - 1) b` bytes, staged once.
pub fn flat(plan: &mut PlanBuilder, group: Group, own: Span, all: Blocks) {
    plan.round().send_all(group.other_ranks(), own).copy(own, all.of(group.me));
    for peer in group.others_backwards() {
        plan.recv(group.rank(peer), all.of(peer));
    }
}
