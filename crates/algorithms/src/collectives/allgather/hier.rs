use super::{circulant, knomial};
use crate::builder::{Blocks, PlanBuilder, Segment};
use crate::collectives::gather;
use crate::collectives::tiers::{self, Lanes};
use crate::peers::{CELL_RADIX, Tree};
use crate::{Algorithm, Span};

/// Hierarchical allgather: each lane is gathered on its host, allgathered between the `h` hosts (k-nomial
/// with one leader, circulant with several) and broadcast on its host. `log h` rounds between hosts, in which
/// a host receives each block once.
pub fn hier(plan: &mut PlanBuilder, segment: &Segment, own: Span, all: Blocks) {
    let tiers = tiers::of(segment, own.len);
    let lanes = Lanes::over(plan, &tiers, all);
    plan.round();
    for (lane, leader) in tiers.other_lanes() {
        plan.send(leader, lanes.column(lane, own));
    }
    let (cell, first) = (tiers.cell(), tiers.cell_positions().start);
    for leader in tiers.led() {
        let row = lanes.of(leader.lane);
        plan.copy(lanes.column(leader.lane, own), row.of(first + cell.me));
        for peer in cell.others() {
            plan.recv(cell.rank(peer), row.of(first + peer));
        }
    }
    for leader in tiers.led() {
        let (cells, host_leader) = leader.cells();
        gather::climb(plan, &Tree::new(cells, CELL_RADIX, host_leader), |cells| {
            lanes.of(leader.lane).range(tiers.positions(cells))
        });
    }
    for leader in tiers.led() {
        let Some((hosts, _)) = leader.hosts() else { continue };
        match segment.choice.algorithm {
            Algorithm::Hier => knomial(plan, hosts, segment.choice.radix, lanes.by_host(leader.lane)),
            _ => circulant(plan, hosts, lanes.by_host(leader.lane)),
        }
    }
    tiers::spread_down(plan, &tiers, |lane| lanes.of(lane).whole(), None);
    lanes.drain(plan, all);
}
