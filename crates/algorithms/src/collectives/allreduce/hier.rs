use super::circulant::circulant;
use super::knomial::knomial;
use crate::builder::{PlanBuilder, Segment};
use crate::collectives::tiers;
use crate::{Algorithm, Span};

/// Hierarchical allreduce: each lane is summed on its host, allreduced between the `h` hosts and broadcast on
/// its host. One leader takes `⌈log_k h⌉` k-nomial rounds between hosts; several take `2 ⌈log₂ h⌉` circulant
/// ones, in which a host sends less than `2 m` bytes.
pub fn hier(plan: &mut PlanBuilder, segment: &Segment, input: Span, output: Span) {
    let tiers = tiers::of(segment, input.len);
    let (input, output) = (plan.split(input, tiers.lanes), plan.split(output, tiers.lanes));
    let partials = tiers::reduce_up(plan, &tiers, |lane| input.of(lane), |lane| output.of(lane));
    for leader in tiers.led() {
        let Some((hosts, _)) = leader.hosts() else { continue };
        let (partial, sum) = (partials[leader.lane as usize], output.of(leader.lane));
        match segment.choice.algorithm {
            Algorithm::Hier => knomial(plan, hosts, segment.choice.radix, partial, sum),
            _ => circulant(plan, hosts, partial, sum),
        }
    }
    tiers::spread_down(plan, &tiers, |lane| output.of(lane), None);
}
