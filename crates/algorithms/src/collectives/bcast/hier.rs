use super::knomial;
use super::sag_knomial::sag_knomial;
use crate::builder::{PlanBuilder, Segment};
use crate::collectives::tiers;
use crate::{Algorithm, Span};

/// Hierarchical bcast: the root sends the lanes to their leaders on its host, which broadcast them between the `h`
/// hosts, and then each host spreads them. One leader takes `⌈log_k h⌉` k-nomial hops between hosts; several
/// scatter and allgather in twice as many rounds, in which a host sends about `2 m` bytes at most.
pub fn hier(plan: &mut PlanBuilder, segment: &Segment, data: Span) {
    let (root, radix) = (segment.shape.root, segment.choice.radix);
    let tiers = tiers::of(segment, data.len);
    let lanes = plan.split(data, tiers.lanes);
    plan.round();
    for (lane, peer) in tiers.root_links() {
        if segment.rank == root {
            plan.send(peer, lanes.of(lane))
        } else {
            plan.recv(peer, lanes.of(lane))
        };
    }
    for leader in tiers.led() {
        let Some((hosts, source)) = leader.hosts() else { continue };
        match segment.choice.algorithm {
            Algorithm::Hier => knomial(plan, hosts, radix, source, lanes.of(leader.lane)),
            _ => sag_knomial(plan, hosts, radix, source, lanes.of(leader.lane)),
        }
    }
    tiers::spread_down(plan, &tiers, |lane| lanes.of(lane), Some(root));
}
