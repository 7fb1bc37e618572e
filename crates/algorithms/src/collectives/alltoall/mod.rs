//! Alltoall and alltoallv.

mod bruck;
mod hier;
pub mod hybrid;
mod pairwise;

use pairwise::{pairwise, pairwise_where};

use super::{ALL_AT_ONCE, unlisted};
use crate::Algorithm::*;
use crate::builder::{PlanBuilder, Segment};

pub fn write(plan: &mut PlanBuilder, segment: &Segment) {
    let (team, radix, in_place) = (segment.team(), segment.choice.radix, segment.shape.in_place);
    segment.exchange(plan, |plan, input, output| match segment.choice.algorithm {
        Flat => pairwise(plan, team, ALL_AT_ONCE, input, output, in_place),
        Pairwise => pairwise(plan, team, radix, input, output, in_place),
        Bruck => bruck::bruck(plan, team, radix, input, output),
        Hier => hier::hier(plan, segment, input, output),
        _ => unlisted(segment),
    });
}
