use crate::Span;
use crate::builder::{Blocks, PlanBuilder};
use crate::peers::Group;

/// Linear scatter: the root sends `k - 1` blocks in each round, `(n - 1) b` bytes in all.
/// At radix `n` it is the flat scatter of one round.
pub fn linear(plan: &mut PlanBuilder, group: Group, radix: u32, root: u32, all: Blocks, own: Span) {
    plan.round();
    if group.me != root {
        plan.recv(group.rank(root), own);
        return;
    }
    for batch in group.batches(radix) {
        plan.round();
        for peer in batch.map(|distance| group.ahead(distance)) {
            plan.send(group.rank(peer), all.of(peer));
        }
    }
    plan.copy(all.of(root), own);
}
