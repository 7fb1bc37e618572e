mod flat;
use crate::builder::{PlanBuilder, Segment};
pub use flat::flat;
pub fn write(plan: &mut PlanBuilder, segment: &Segment) {
    let team = segment.team();
    let inclusive = segment.shape.collective == crate::Collective::Scan;
    segment.reduce_vector(plan, |plan, input, output| flat(plan, team, inclusive, input, output));
}
