mod flat;
use crate::builder::{PlanBuilder, Segment};
pub use flat::flat;
pub fn write(plan: &mut PlanBuilder, segment: &Segment) {
    let team = segment.team();
    flat(plan, team, segment.shape.root, segment.data());
}
