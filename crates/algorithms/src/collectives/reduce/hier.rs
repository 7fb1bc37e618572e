use super::knomial::knomial;
use super::srg::srg;
use crate::builder::{PlanBuilder, Segment};
use crate::collectives::tiers;
use crate::{Algorithm, Span};

/// Hierarchical reduce: each lane is summed on its host, reduced between the `h` hosts and handed to the root.
/// One leader takes `⌈log_k h⌉` k-nomial rounds between hosts; several reduce-scatter and gather in twice as
/// many, in which the root's host receives about `2 m` bytes.
pub fn hier(plan: &mut PlanBuilder, segment: &Segment, input: Span, output: Span) {
    let (root, radix) = (segment.shape.root, segment.choice.radix);
    let tiers = tiers::of(segment, input.len);
    let (input, output) = (plan.split(input, tiers.lanes), plan.split(output, tiers.lanes));
    let partials = tiers::reduce_up(plan, &tiers, |lane| input.of(lane), |lane| output.of(lane));
    for leader in tiers.led() {
        let Some((hosts, target)) = leader.hosts() else { continue };
        let (partial, sum) = (partials[leader.lane as usize], output.of(leader.lane));
        match segment.choice.algorithm {
            Algorithm::Hier => knomial(plan, hosts, radix, target, partial, sum),
            _ => srg(plan, hosts, radix, target, partial, sum),
        }
    }
    plan.round();
    for (lane, peer) in tiers.root_links() {
        if segment.rank == root {
            plan.recv(peer, output.of(lane))
        } else {
            plan.send(peer, output.of(lane))
        };
    }
}
