use super::flat;
use crate::Span;
use crate::builder::{Blocks, PlanBuilder};
use crate::peers::{Butterfly, Group, Level};

/// K-nomial reduce-scatter: `⌈log_k n⌉ + 1` rounds and about `n b` bytes. Extra ranks cost one more round of `n b`.
///
/// Near ranks exchange first, which keeps the order of the ranks but leaves each block at the vrank whose digits are
/// its owner's in reverse. The last round sends it to its owner.
pub fn knomial(plan: &mut PlanBuilder, group: Group, radix: u32, input: Blocks, output: Span) {
    let butterfly = Butterfly::new(group, radix, 0);
    let input = plan.pack(input);
    let sums = plan.writable(input);
    if let Some(sum) = butterfly.reduce_into_proxy(plan, input.whole(), sums.whole()) {
        let (mut partial, mut first, mut count) = (input.packed_in(sum), 0, butterfly.vsize);
        for level in butterfly.levels() {
            count /= level.group.size;
            let share = |peer: u32| butterfly.members(first + peer * count..first + (peer + 1) * count);
            flat(plan, level.group, |peer| partial.range(share(peer)), sums.range(share(level.group.me)));
            (partial, first) = (sums, first + level.group.me * count);
        }
        plan.round();
        for owner in butterfly.members(first..first + 1).filter(|&owner| owner != group.me) {
            plan.send(group.rank(owner), sums.of(owner));
        }
    }
    let (mut keeper, mut count) = (0, butterfly.vsize);
    for level in butterfly.levels() {
        count /= level.group.size;
        keeper += butterfly.vrank() / count % level.group.size * level.distance;
    }
    match butterfly.rank_of(keeper) {
        keeper if keeper == group.rank(group.me) => plan.copy(sums.of(group.me), output),
        keeper if butterfly.is_extra() => plan.round().recv(keeper, output),
        keeper => plan.recv(keeper, output),
    };
}

/// Reduce-scatters a vector level by level, until this vrank has the sum of its last share.
pub fn narrow_down(plan: &mut PlanBuilder, mut partial: Span, shares: &[(Level, Blocks)]) {
    for (level, shares) in shares {
        let (parts, own) = (shares.packed_in(partial), shares.of(level.group.me));
        flat(plan, level.group, |peer| parts.of(peer), own);
        partial = own;
    }
}
