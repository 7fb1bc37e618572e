mod flat;
mod flat_sra;
use crate::builder::{PlanBuilder, Segment};
pub use flat::flat;
pub use flat_sra::flat_sra;
pub fn write(plan: &mut PlanBuilder, segment: &Segment) {
    let team = segment.team();
    segment.reduce_vector(plan, |plan, input, output| match segment.choice.algorithm {
        crate::Algorithm::Flat => flat(plan, team, input, output),
        _ => flat_sra(plan, team, input, output),
    });
}
