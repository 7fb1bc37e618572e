mod flat;
use crate::builder::{PlanBuilder, Segment};
pub use flat::flat;
pub fn write(plan: &mut PlanBuilder, segment: &Segment) {
    let team = segment.team();
    segment.reduce_blocks(plan, |plan, input, output| flat(plan, team, input, output));
}
