use super::circulant_through;
use crate::Span;
use crate::builder::{Blocks, PlanBuilder, Segment};
use crate::collectives::scatter;
use crate::collectives::tiers::{self, Lanes};
use crate::peers::{CELL_RADIX, Tree};

/// Hierarchical reduce-scatter: each lane is summed on its host, reduce-scattered between the `h` hosts in
/// `⌈log₂ h⌉` circulant rounds, and scattered on its host. A host sends each foreign block once.
pub fn hier(plan: &mut PlanBuilder, segment: &Segment, input: Blocks, output: Span) {
    let tiers = tiers::of(segment, output.len);
    let lanes = Lanes::new(plan, &tiers, output);
    lanes.fill(plan, input);
    let whole = |lane| lanes.of(lane).whole();
    tiers::reduce_up(plan, &tiers, whole, whole);
    for leader in tiers.led() {
        let Some((hosts, _)) = leader.hosts() else { continue };
        let by_host = lanes.by_host(leader.lane);
        circulant_through(plan, hosts, by_host, by_host, by_host.of(hosts.me));
    }
    for leader in tiers.led() {
        let (cells, host_leader) = leader.cells();
        scatter::descend(plan, &Tree::new(cells, CELL_RADIX, host_leader), |cells| {
            lanes.of(leader.lane).range(tiers.positions(cells))
        });
    }
    let (cell, first) = (tiers.cell(), tiers.cell_positions().start);
    for leader in tiers.led() {
        let row = lanes.of(leader.lane);
        for peer in cell.others() {
            plan.send(cell.rank(peer), row.of(first + peer));
        }
        plan.copy(row.of(first + cell.me), lanes.column(leader.lane, output));
    }
    for (lane, leader) in tiers.other_lanes() {
        plan.recv(leader, lanes.column(lane, output));
    }
}
