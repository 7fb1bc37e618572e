use smallvec::SmallVec;

use crate::Span;
use crate::builder::PlanBuilder;
use crate::peers::{Group, Skips};

/// Pipelined circulant bcast of `count` blocks: `count - 1 + ⌈log₂ n⌉` rounds, the fewest possible when a rank
/// sends and receives one block in each. About `m` bytes, at any team size.
pub fn circulant(plan: &mut PlanBuilder, ring: Group, root: u32, data: Span, count: u32) {
    let (skips, blocks) = (Skips::new(ring.size), plan.split(data, count));
    let q = skips.rounds();
    // The root receives nothing. Everybody sends what its receiver expects.
    let expected_by =
        |member: u32| (member != root).then(|| skips.receives((member + ring.size - root) % ring.size));
    let own = expected_by(ring.me);
    let edges: SmallVec<[_; 32]> = (skips.iter().enumerate())
        .map(|(k, (skip, _))| (skip, expected_by(ring.ahead(skip)).map(|theirs| theirs[k])))
        .collect();

    // Starting this late makes the last round use the longest skip.
    let start = (q - (count as usize - 1) % q) % q;
    for round in start..start + count as usize - 1 + q {
        let k = round % q;
        let block = |first: isize| {
            let index = u32::try_from(first + (round - k) as isize - start as isize).ok()?;
            Some(blocks.of(index.min(count - 1)))
        };
        let (skip, outgoing) = edges[k];
        plan.round();
        if let Some(block) = outgoing.and_then(block) {
            plan.send(ring.rank(ring.ahead(skip)), block);
        }
        if let Some(block) = own.as_ref().and_then(|own| block(own[k])) {
            plan.recv(ring.rank(ring.behind(skip)), block);
        }
    }
}
