use crate::Span;
use crate::builder::{Blocks, PlanBuilder};
use crate::peers::Group;

/// Linear gather: each rank sends its `b` bytes to the root, which takes `k - 1` blocks in each round.
/// At radix `n` it is the flat gather of one round.
pub fn linear(plan: &mut PlanBuilder, group: Group, radix: u32, root: u32, own: Span, all: Blocks) {
    if group.me != root {
        plan.round().send(group.rank(root), own);
        return;
    }
    plan.round().copy(own, all.of(root));
    for batch in group.batches(radix) {
        for peer in batch.map(|distance| group.ahead(distance)) {
            plan.recv(group.rank(peer), all.of(peer));
        }
        plan.round();
    }
}
