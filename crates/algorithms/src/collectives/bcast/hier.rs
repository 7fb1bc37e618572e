use super::knomial;
use super::sag_knomial::sag_knomial;
use crate::builder::{PlanBuilder, Segment};
use crate::collectives::tiers;
use crate::{Algorithm, Span};

/// Hierarchical bcast: the root deals the lanes to its cell's leaders, which broadcast them between the `h`
/// hosts, and then each host spreads them. One leader takes `⌈log_k h⌉` k-nomial hops between hosts; several
/// scatter and allgather in twice as many rounds, in which a host sends about `2 m` bytes at most.
pub fn hier(plan: &mut PlanBuilder, segment: &Segment, data: Span) {
    let (root, radix) = (segment.shape.root, segment.choice.radix);
    let tiers = tiers::of(segment, data.len);
    let lanes = plan.split(data, tiers.lanes);
    if let (Some(lane), Some((hosts, source))) = (tiers.lane, tiers.hosts()) {
        plan.round();
        if segment.rank == root {
            for (lane, leader) in tiers.other_lanes() {
                plan.send(leader, lanes.of(lane));
            }
        } else if tiers.shares_cell_with_root() {
            plan.recv(root, lanes.of(lane));
        }
        match segment.choice.algorithm {
            Algorithm::Hier => knomial(plan, hosts, radix, source, lanes.of(lane)),
            _ => sag_knomial(plan, hosts, radix, source, lanes.of(lane)),
        }
    }
    tiers::spread_down(plan, &tiers, |lane| lanes.of(lane), Some(root));
}
