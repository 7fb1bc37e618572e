use crate::builder::{Blocks, PlanBuilder};
use crate::peers::Group;

/// Pairwise alltoall: `⌈(n - 1) / (k - 1)⌉` rounds, each with the next `k - 1` ranks on either side.
/// `(n - 1) b` bytes. At radix `n` it is the flat alltoall of one round.
///
/// The rank's own block is copied while the first messages travel, unless it `stays` where it is.
pub fn pairwise(
    plan: &mut PlanBuilder,
    group: Group,
    radix: u32,
    input: Blocks,
    output: Blocks,
    stays: bool,
) {
    pairwise_where(plan, group, radix, (input, output), stays, |_| true);
}

/// The same, but of the other ranks' blocks it moves only those whose length is `wanted`.
pub fn pairwise_where(
    plan: &mut PlanBuilder,
    group: Group,
    radix: u32,
    (input, output): (Blocks, Blocks),
    stays: bool,
    wanted: impl Fn(usize) -> bool,
) {
    if group.size == 1 {
        plan.round().copy(input.of(0), output.of(0));
    }
    for batch in group.batches(radix) {
        plan.round();
        for peer in
            batch.clone().map(|distance| group.ahead(distance)).filter(|&peer| wanted(input.of(peer).len))
        {
            plan.send(group.rank(peer), input.of(peer));
        }
        if batch.start == 1 && !stays {
            plan.copy(input.of(group.me), output.of(group.me));
        }
        for peer in batch.map(|distance| group.behind(distance)).filter(|&peer| wanted(output.of(peer).len)) {
            plan.recv(group.rank(peer), output.of(peer));
        }
    }
}
