//! Allreduce.

mod circulant;
mod dbt;
mod flat;
mod flat_sra;
mod hier;
mod knomial;
mod ring;
mod sra_knomial;

use super::unlisted;
use crate::Algorithm::*;
use crate::builder::{PlanBuilder, Segment};

pub fn write(plan: &mut PlanBuilder, segment: &Segment) {
    let (team, radix) = (segment.team(), segment.choice.radix);
    segment.reduce_vector(plan, |plan, input, output| match segment.choice.algorithm {
        Flat => flat::flat(plan, team, input, output),
        FlatSra => flat_sra::flat_sra(plan, team, input, output),
        Knomial => knomial::knomial(plan, team, radix, input, output),
        SraKnomial => sra_knomial::sra_knomial(plan, team, radix, input, output),
        Dbt => dbt::dbt(plan, team, input, output),
        Ring => ring::ring(plan, team, input, output),
        Circulant => circulant::circulant(plan, team, input, output),
        Hier | HierMulti => hier::hier(plan, segment, input, output),
        _ => unlisted(segment),
    });
}
