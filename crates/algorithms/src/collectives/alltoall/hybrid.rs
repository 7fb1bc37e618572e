//! The hybrid alltoallv. Both ends of a block know its length, so they agree on whether it is small, though no other
//! rank knows. Small blocks travel in slots of one size through Bruck's alltoall, and large ones directly.

use super::bruck::bruck;
use crate::builder::{Blocks, PlanBuilder, Segment};
use crate::{LABEL, SCRATCH_LIMIT, Topology};

/// No longer block counts as small.
const LONGEST: usize = 256;
/// Bruck's alltoall keeps so many rows of slots.
const ROWS: usize = 4;
/// The radix of the pairwise exchange of the large blocks.
pub const LARGE_RADIX: u32 = 16;

/// The longest block for which the slots of a team of this size take at most half of a call's scratch.
pub fn longest_in_scratch(size: u32) -> usize {
    (SCRATCH_LIMIT / 2 / ROWS / size as usize).saturating_sub(LABEL) / LABEL * LABEL
}

/// The longest block that counts as small. A slot crosses the network in half of the exchanges, and all ranks of a
/// host share its link. That must not take longer than sending the message that the slot saves.
pub fn longest_small_block(topology: &Topology) -> usize {
    let (link, exchanges) = (topology.machine().between, topology.size().next_power_of_two().ilog2());
    let crossings = f64::from(topology.largest_host() * exchanges) / 2.0;
    let worthwhile =
        if topology.hosts() == 1 { LONGEST } else { (link.overhead / (crossings * link.per_byte)) as usize };
    longest_in_scratch(topology.size()).min(1 << worthwhile.clamp(LABEL, LONGEST).ilog2())
}

/// Moves the small blocks in `⌈log_k n⌉` exchanges. Each slot ends with its block's length, also if that block is
/// large and the slot empty, so that ranks whose counts differ find out.
pub fn small_blocks(plan: &mut PlanBuilder, segment: &Segment) {
    let (team, longest) = (segment.team(), longest_small_block(segment.topology));
    let slot = longest + LABEL;
    let slots = Blocks::even(plan.scratch(team.size as usize * slot), team.size, slot);
    let carried = |len: usize, peer: u32| if len <= longest && peer != team.me { len } else { 0 };
    segment.rows(|input, output| {
        plan.round();
        for peer in 0..team.size {
            let (block, into) = (input.of(peer), slots.of(peer));
            let len = carried(block.len, peer);
            plan.copy(block.part(0, len), into.part(0, len)).label(into.part(len, slot - len), block.len);
        }
        bruck(plan, team, segment.choice.radix, slots, slots);
        plan.round();
        for peer in team.others() {
            let (from, block) = (slots.of(peer), output.of(peer));
            let len = carried(block.len, peer);
            plan.expect(from.part(longest, LABEL), peer, block.len)
                .copy(from.part(0, len), block.part(0, len));
        }
    });
}

/// Moves the other blocks, and this rank's own, as the pairwise alltoall would.
pub fn large_blocks(plan: &mut PlanBuilder, segment: &Segment) {
    let longest = longest_small_block(segment.topology);
    segment.rows(|input, output| {
        super::pairwise_where(plan, segment.team(), LARGE_RADIX, (input, output), false, |len| len > longest);
    });
}
