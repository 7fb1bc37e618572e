//! Barrier.

mod dissemination;
mod hier;

use dissemination::dissemination;

use super::{ALL_AT_ONCE, allgather, unlisted};
use crate::Algorithm::*;
use crate::builder::{Blocks, NOTHING, PlanBuilder, Segment};

pub fn write(plan: &mut PlanBuilder, segment: &Segment) {
    let (team, radix) = (segment.team(), segment.choice.radix);
    match segment.choice.algorithm {
        Flat => dissemination(plan, team, ALL_AT_ONCE),
        Dissemination => dissemination(plan, team, radix),
        // An allgather of nothing.
        Knomial => allgather::knomial(plan, team, radix, Blocks::even(NOTHING, team.size, 0)),
        Hier => hier::hier(plan, segment),
        _ => unlisted(segment),
    }
}
