use crate::Span;
use crate::builder::{Blocks, PlanBuilder};
use crate::peers::Group;

/// Batched allgather: `⌈(n - 1) / (k - 1)⌉` rounds, each with the next `k - 1` ranks on either side.
/// `(n - 1) b` bytes. At radix `n` it is the linear allgather.
pub fn batched(plan: &mut PlanBuilder, group: Group, radix: u32, own: Span, all: Blocks) {
    for batch in group.batches(radix) {
        plan.round();
        for peer in batch.clone().map(|distance| group.ahead(distance)) {
            plan.send(group.rank(peer), own);
        }
        for peer in batch.map(|distance| group.behind(distance)) {
            plan.recv(group.rank(peer), all.of(peer));
        }
    }
    plan.copy(own, all.of(group.me));
}
