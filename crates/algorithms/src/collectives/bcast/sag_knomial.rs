use crate::Span;
use crate::builder::PlanBuilder;
use crate::collectives::{ALL_AT_ONCE, scatter};
use crate::peers::{Butterfly, Group};

/// K-nomial scatter, then allgather: `2 ⌈log_k n⌉` rounds and `2 m (n - 1) / n` bytes. No rank receives what
/// it has already. Extra ranks cost one more round of `m` bytes.
pub fn sag_knomial(plan: &mut PlanBuilder, group: Group, radix: u32, root: u32, data: Span) {
    let butterfly = Butterfly::new(group, radix, root);
    if !butterfly.is_extra() {
        let (vrank, root) = (butterfly.vrank(), butterfly.vrank_of(root));
        // At each level, the source is the member of the group that has the shares of all its members, if any has.
        let levels = butterfly.shares(plan, data);
        let levels = levels.iter().map(|&(level, shares)| {
            (level.group, shares, level.reach(vrank).contains(&root).then(|| level.digit(root)))
        });
        for (peers, shares, source) in levels.clone() {
            if let Some(source) = source {
                scatter::linear(plan, peers, ALL_AT_ONCE, source, shares, shares.of(peers.me));
            }
        }
        for (peers, shares, source) in levels.rev() {
            let lacking = peers.others().filter(|&peer| Some(peer) != source);
            plan.round().send_all(lacking.map(|peer| peers.rank(peer)), shares.of(peers.me));
            for peer in peers.others_backwards().filter(|_| Some(peers.me) != source) {
                plan.recv(peers.rank(peer), shares.of(peer));
            }
        }
    }
    butterfly.send_to_extra(plan, data);
}
