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
    let partial = tiers::reduce_up(plan, &tiers, |lane| input.of(lane), |lane| output.of(lane));
    let (Some(lane), Some((hosts, target))) = (tiers.lane, tiers.hosts()) else { return };
    match segment.choice.algorithm {
        Algorithm::Hier => knomial(plan, hosts, radix, target, partial, output.of(lane)),
        _ => srg(plan, hosts, radix, target, partial, output.of(lane)),
    }
    plan.round();
    if segment.rank == root {
        for (lane, leader) in tiers.other_lanes() {
            plan.recv(leader, output.of(lane));
        }
    } else if tiers.shares_cell_with_root() {
        plan.send(root, output.of(lane));
    }
}
