mod linear;
use crate::builder::{PlanBuilder, Segment};
pub use linear::linear;
pub fn write(plan: &mut PlanBuilder, segment: &Segment) {
    let team = segment.team();
    segment.distribute(|all, own| linear(plan, team, u32::MAX, segment.shape.root, all, own));
}
