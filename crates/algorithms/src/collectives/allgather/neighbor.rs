use crate::builder::{Blocks, PlanBuilder};
use crate::peers::Group;

/// Neighbour-exchange allgather, in place on packed blocks: `n / 2` rounds and `(n - 1) b` bytes.
/// In a team of odd size the rank before the last acts as the last one's proxy, at the cost of two more rounds.
pub fn neighbor(plan: &mut PlanBuilder, group: Group, all: Blocks) {
    let (n, me, pairs) = (group.size, group.me, group.size / 2);
    let last = 2 * pairs - 1;
    if me > last {
        plan.round().send(group.rank(last), all.of(me)).round().recv(group.rank(last), all.whole());
        return;
    }
    let extra = (me == last && n > 2 * pairs).then(|| group.rank(n - 1));
    if let Some(extra) = extra {
        plan.round().recv(extra, all.of(n - 1));
    }

    let ring = group.subgroup(0, 1, 2 * pairs);
    let blocks =
        |first: u32, count: u32| all.range(first..if first + count > last { n } else { first + count });
    let (partner, outer) = (me ^ 1, if me % 2 == 0 { ring.behind(1) } else { ring.ahead(1) });
    plan.round().send(ring.rank(partner), blocks(me, 1)).recv(ring.rank(partner), blocks(partner, 1));
    // Each pair of blocks is passed on to the other side as soon as it has arrived.
    let mut newest = me & !1;
    for k in 1..pairs {
        let (peer, distance) = (ring.rank(if k % 2 == 1 { outer } else { partner }), 2 * k.div_ceil(2));
        let arriving = if (me + k) % 2 == 1 { ring.behind(distance) } else { ring.ahead(distance) } & !1;
        plan.round().send(peer, blocks(newest, 2)).recv(peer, blocks(arriving, 2));
        newest = arriving;
    }

    plan.round().send_all(extra, all.whole());
}
