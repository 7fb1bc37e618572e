//! Bcast and fanout. The root's buffer is only read.

mod circulant;
mod dbt;
mod flat;
mod hier;
mod knomial;
mod sag_knomial;

pub use {dbt::dbt, knomial::knomial};

use super::unlisted;
use crate::Algorithm::*;
use crate::builder::{PlanBuilder, Segment};

pub fn write(plan: &mut PlanBuilder, segment: &Segment) {
    let (team, root, data) = (segment.team(), segment.shape.root, segment.data());
    match segment.choice.algorithm {
        Flat => flat::flat(plan, team, root, data),
        Knomial => knomial(plan, team, segment.choice.radix, root, data),
        SagKnomial => sag_knomial::sag_knomial(plan, team, segment.choice.radix, root, data),
        Dbt => dbt(plan, team, root, data),
        Circulant => circulant::circulant(plan, team, root, data, segment.choice.pipeline_blocks(data.len)),
        Hier | HierMulti => hier::hier(plan, segment, data),
        _ => unlisted(segment),
    }
}
