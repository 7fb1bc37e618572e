use super::pairwise;
use crate::builder::{Blocks, PlanBuilder, Segment};
use crate::collectives::tiers::{self, Lanes};
use crate::collectives::{ALL_AT_ONCE, gather, scatter};

/// Alltoall aggregated by host: a leader gathers its host's input, exchanges one message with each of the
/// other `h - 1` hosts, `k - 1` at a time, and scatters what it got. With `p` ranks on a host, `p²` times
/// fewer messages cross the network, carrying the same bytes.
pub fn hier(plan: &mut PlanBuilder, segment: &Segment, input: Blocks, output: Blocks) {
    let block = input.of(0).len;
    let tiers = tiers::of(segment, block);
    let (host, size) = (tiers.host(), segment.topology.size());
    let row = size as usize * block;
    let (sent, received) = (Lanes::over(plan, &tiers, input), Lanes::over(plan, &tiers, output));
    // A leader's two matrices. No step of another rank uses them, so they take no memory there.
    let [front, back] =
        [(); 2].map(|()| Blocks::even(plan.scratch(host.size as usize * row), host.size, row));

    sent.fill(plan, input);
    gather::linear(plan, host, ALL_AT_ONCE, 0, sent.of(0).whole(), front);
    if let Some(leader) = tiers.led().next()
        && let Some((hosts, _)) = leader.hosts()
    {
        // A message holds, for each source on its host, the blocks for all ranks of the other host.
        let starts = segment.topology.host_starts();
        let messages = |matrix: Blocks| Blocks::marked(matrix.whole(), starts, host.size as usize * block);
        let first_row = Blocks::marked(front.whole(), starts, block);
        plan.round();
        for peer in 0..hosts.size {
            let from = first_row.of(peer);
            plan.copy_runs(
                host.size as usize,
                (from, row),
                (messages(back).of(peer).part(0, from.len), from.len),
            );
        }
        pairwise(plan, hosts, segment.choice.radix, messages(back), messages(front), false);
        // That leaves a row for each source in the team, with a column for each rank here.
        plan.round();
        for member in 0..host.size {
            let column = front.whole().part(member as usize * block, block);
            let into = back.of(member).part(0, block);
            plan.copy_runs(size as usize, (column, host.size as usize * block), (into, block));
        }
    }
    scatter::linear(plan, host, ALL_AT_ONCE, 0, back, received.of(0).whole());
    received.drain(plan, output);
}
