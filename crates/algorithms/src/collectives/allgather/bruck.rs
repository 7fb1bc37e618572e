use crate::Span;
use crate::builder::{Blocks, PlanBuilder};
use crate::peers::Group;

/// Bruck's allgather: `⌈log_k n⌉` rounds of up to `k - 1` messages, at any team size. `(n - 1) b` bytes.
/// The blocks collect in scratch, starting with the rank's own, and are then rotated into place.
pub fn bruck(plan: &mut PlanBuilder, group: Group, radix: u32, own: Span, all: Blocks) {
    let (n, me) = (group.size, group.me);
    let rotated = all.packed_in(plan.scratch(all.total()));
    plan.round().copy(own, rotated.of(0));
    for (held, distances) in group.spreading(radix) {
        plan.round();
        for distance in distances.clone() {
            plan.send(group.rank(group.behind(distance)), rotated.range(0..held.min(n - distance)));
        }
        for distance in distances {
            plan.recv(group.rank(group.ahead(distance)), rotated.range(distance..n.min(distance + held)));
        }
    }
    plan.round().copy_blocks(n - me, (rotated, 0), (all, me)).copy_blocks(me, (rotated, n - me), (all, 0));
}
