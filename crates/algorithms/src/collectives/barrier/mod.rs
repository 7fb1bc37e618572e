mod dissemination;
use crate::builder::{PlanBuilder, Segment};
pub use dissemination::dissemination;
pub fn write(plan: &mut PlanBuilder, segment: &Segment) {
    let team = segment.team();
    dissemination(plan, team, u32::MAX);
}
