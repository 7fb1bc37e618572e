use super::flat;
use crate::builder::{Blocks, PlanBuilder};
use crate::peers::{Butterfly, Group};

/// K-nomial allgather, in place on packed blocks: `⌈log_k n⌉` rounds and `(n - 1) b` bytes. Extra ranks cost two
/// more rounds and `n b` bytes.
pub fn knomial(plan: &mut PlanBuilder, group: Group, radix: u32, all: Blocks) {
    let butterfly = Butterfly::new(group, radix, 0);
    match butterfly.partner() {
        Some(proxy) if butterfly.is_extra() => plan.round().send(group.rank(proxy), all.of(group.me)),
        Some(extra) => plan.round().recv(group.rank(extra), all.of(extra)),
        None => plan,
    };
    for level in butterfly.levels().filter(|_| !butterfly.is_extra()) {
        let first = level.reach(butterfly.vrank()).start;
        let held_by = |peer: u32| {
            all.range(butterfly.members(first + peer * level.distance..first + (peer + 1) * level.distance))
        };
        flat(plan, level.group, held_by(level.group.me), held_by);
    }
    butterfly.send_to_extra(plan, all.whole());
}
