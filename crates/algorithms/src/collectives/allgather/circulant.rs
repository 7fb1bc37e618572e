use crate::builder::{Blocks, PlanBuilder};
use crate::peers::{Group, Skips};

/// Circulant allgather, in place on packed blocks: `⌈log₂ n⌉` rounds and `(n - 1) b` bytes at any team size,
/// with no copy. Blocks that wrap round the end of the buffer take a second message.
pub fn circulant(plan: &mut PlanBuilder, ring: Group, all: Blocks) {
    for (skip, count) in Skips::new(ring.size).iter() {
        plan.round();
        for blocks in ring.arc(ring.me, count) {
            plan.send(ring.rank(ring.behind(skip)), all.range(blocks));
        }
        for blocks in ring.arc(ring.ahead(skip), count) {
            plan.recv(ring.rank(ring.ahead(skip)), all.range(blocks));
        }
    }
}
