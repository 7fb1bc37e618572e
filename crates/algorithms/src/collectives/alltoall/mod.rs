mod pairwise;
use crate::builder::{PlanBuilder, Segment};
pub use pairwise::pairwise;
pub fn write(plan: &mut PlanBuilder, segment: &Segment) {
    let team = segment.team();
    segment.exchange(plan, |plan, input, output| {
        pairwise(plan, team, u32::MAX, input, output, segment.shape.in_place)
    });
}
