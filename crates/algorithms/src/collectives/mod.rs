//! The algorithms: a folder for each collective, which also serves its v-form, and a file for each algorithm.
//!
//! An algorithm runs on a group, so the larger ones are composed of the smaller.

mod allgather;
mod allreduce;
mod alltoall;
mod barrier;
mod bcast;
mod gather;
mod reduce;
mod reduce_scatter;
mod scan;
mod scatter;
mod tiers;

pub(crate) use alltoall::hybrid;

use crate::Collective::*;
use crate::builder::{PlanBuilder, Segment};

/// The radix at which an algorithm serves all peers in one round.
const ALL_AT_ONCE: u32 = u32::MAX;

/// Writes the plan for one segment.
pub(crate) fn write(plan: &mut PlanBuilder, segment: &Segment) {
    match segment.shape.collective {
        Allgather | Allgatherv => allgather::write(plan, segment),
        Allreduce => allreduce::write(plan, segment),
        Alltoall | Alltoallv => alltoall::write(plan, segment),
        Barrier => barrier::write(plan, segment),
        // Fanout and fanin are a bcast and a gather of nothing.
        Bcast | Fanout => bcast::write(plan, segment),
        Gather | Gatherv | Fanin => gather::write(plan, segment),
        Reduce => reduce::write(plan, segment),
        ReduceScatter | ReduceScatterv => reduce_scatter::write(plan, segment),
        Scan | Exscan => scan::write(plan, segment),
        Scatter | Scatterv => scatter::write(plan, segment),
    }
}

fn unlisted(segment: &Segment) -> ! {
    unreachable!("{} has no algorithm {}", segment.shape.collective.name(), segment.choice.name())
}
