use super::flat;
use crate::builder::{Blocks, PlanBuilder};
use crate::peers::{Butterfly, Group};

/// K-nomial allgather, in place on packed blocks: `⌈log_k n⌉` rounds and `(n - 1) b` bytes. Guests cost two
/// more rounds and `n b` bytes.
pub fn knomial(plan: &mut PlanBuilder, group: Group, radix: u32, all: Blocks) {
    let butterfly = Butterfly::new(group, radix, 0);
    match butterfly.partner() {
        Some(holder) if butterfly.is_guest() => plan.round().send(group.rank(holder), all.of(group.me)),
        Some(guest) => plan.round().recv(group.rank(guest), all.of(guest)),
        None => plan,
    };
    for level in butterfly.levels().filter(|_| !butterfly.is_guest()) {
        let first = level.reach(butterfly.seat()).start;
        let held_by = |peer: u32| {
            all.range(butterfly.members(first + peer * level.distance..first + (peer + 1) * level.distance))
        };
        flat(plan, level.group, held_by(level.group.me), held_by);
    }
    butterfly.hand_out(plan, all.whole());
}
