mod flat;
use crate::builder::{PlanBuilder, Segment};
pub use flat::flat;
pub fn write(plan: &mut PlanBuilder, segment: &Segment) {
    let team = segment.team();
    segment.reduce_vector(plan, |plan, input, output| flat(plan, team, segment.shape.root, input, output));
}
