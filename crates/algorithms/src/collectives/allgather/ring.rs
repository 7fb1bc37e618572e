use crate::Span;
use crate::builder::{Blocks, PlanBuilder};
use crate::peers::Group;

/// Ring allgather: `n - 1` rounds, each passing one block to the next rank. `(n - 1) b` bytes.
pub fn ring(plan: &mut PlanBuilder, ring: Group, own: Span, all: Blocks) {
    let (next, previous) = (ring.rank(ring.ahead(1)), ring.rank(ring.behind(1)));
    plan.round().copy(own, all.of(ring.me));
    for k in 0..ring.size - 1 {
        plan.round().send(next, all.of(ring.behind(k))).recv(previous, all.of(ring.behind(k + 1)));
    }
}
