mod flat;
use crate::builder::{PlanBuilder, Segment};
pub use flat::flat;
pub fn write(plan: &mut PlanBuilder, segment: &Segment) {
    let team = segment.team();
    segment.collect(|own, all| flat(plan, team, own, all));
}
