mod linear;
use crate::builder::{PlanBuilder, Segment};
pub use linear::linear;
pub fn write(plan: &mut PlanBuilder, segment: &Segment) {
    let team = segment.team();
    segment.collect(|own, all| linear(plan, team, u32::MAX, segment.shape.root, own, all));
}
