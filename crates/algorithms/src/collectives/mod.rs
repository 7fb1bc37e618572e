//! The algorithms: a folder for each collective, which also serves its v-form, and a file for each algorithm.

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

use crate::Collective::*;
use crate::builder::{PlanBuilder, Segment};

/// Writes the plan for one segment.
pub(crate) fn write(plan: &mut PlanBuilder, segment: &Segment) {
    match segment.shape.collective {
        Allgather | Allgatherv => allgather::write(plan, segment),
        Allreduce => allreduce::write(plan, segment),
        Alltoall | Alltoallv => alltoall::write(plan, segment),
        Barrier => barrier::write(plan, segment),
        // Their buffers are empty, so all that is left of them is the signal.
        Bcast | Fanout => bcast::write(plan, segment),
        Gather | Gatherv | Fanin => gather::write(plan, segment),
        Reduce => reduce::write(plan, segment),
        ReduceScatter | ReduceScatterv => reduce_scatter::write(plan, segment),
        Scan | Exscan => scan::write(plan, segment),
        Scatter | Scatterv => scatter::write(plan, segment),
    }
}
