//! Reduce_scatter and reduce_scatterv.

mod circulant;
mod flat;
mod hier;
mod knomial;
mod ring;

pub use {circulant::circulant_through, flat::flat, knomial::narrow_down, ring::ring_through};

use super::unlisted;
use crate::Algorithm::*;
use crate::builder::{PlanBuilder, Segment};

pub fn write(plan: &mut PlanBuilder, segment: &Segment) {
    let team = segment.team();
    segment.reduce_blocks(plan, |plan, input, output| match segment.choice.algorithm {
        Flat => flat(plan, team, |rank| input.of(rank), output),
        Ring => ring::ring(plan, team, input, output),
        Knomial => knomial::knomial(plan, team, segment.choice.radix, input, output),
        Circulant => circulant::circulant(plan, team, input, output),
        Hier | HierMulti => hier::hier(plan, segment, input, output),
        _ => unlisted(segment),
    });
}
