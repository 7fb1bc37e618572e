use super::dissemination;
use crate::builder::{Blocks, NOTHING, PlanBuilder, Segment};
use crate::collectives::{ALL_AT_ONCE, gather, tiers};
use crate::peers::{CELL_RADIX, Tree};

/// Hierarchical barrier: fan in on each host, `⌈log_k h⌉` rounds of dissemination between the `h` hosts, and
/// fan out on each host.
pub fn hier(plan: &mut PlanBuilder, segment: &Segment) {
    let tiers = tiers::of(segment, 0);
    let cell = tiers.cell();
    gather::linear(plan, cell, ALL_AT_ONCE, 0, NOTHING, Blocks::even(NOTHING, cell.size, 0));
    for leader in tiers.led() {
        let (cells, host_leader) = leader.cells();
        gather::climb(plan, &Tree::new(cells, CELL_RADIX, host_leader), |_| NOTHING);
        if let Some((hosts, _)) = leader.hosts() {
            dissemination(plan, hosts, segment.choice.radix);
        }
    }
    tiers::spread_down(plan, &tiers, |_| NOTHING, None);
}
