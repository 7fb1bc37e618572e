//! Reduce. Ranks other than the root may use their `output` for partial sums.

mod dbt;
mod flat;
mod flat_sra;
mod hier;
mod knomial;
mod srg;

pub use {dbt::dbt, knomial::climb};

use super::unlisted;
use crate::Algorithm::*;
use crate::builder::{PlanBuilder, Segment};

pub fn write(plan: &mut PlanBuilder, segment: &Segment) {
    let (team, radix, root) = (segment.team(), segment.choice.radix, segment.shape.root);
    segment.reduce_vector(plan, |plan, input, output| match segment.choice.algorithm {
        Flat => flat::flat(plan, team, root, input, output),
        FlatSra => flat_sra::flat_sra(plan, team, root, input, output),
        Knomial => knomial::knomial(plan, team, radix, root, input, output),
        Dbt => dbt(plan, team, root, input, output),
        Srg => srg::srg(plan, team, radix, root, input, output),
        Hier | HierMulti => hier::hier(plan, segment, input, output),
        _ => unlisted(segment),
    });
}
