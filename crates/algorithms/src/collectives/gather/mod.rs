//! Gather, gatherv and fanin.

mod knomial;
mod linear;

pub use {knomial::climb, linear::linear};

use super::{ALL_AT_ONCE, unlisted};
use crate::Algorithm::*;
use crate::builder::{PlanBuilder, Segment};

pub fn write(plan: &mut PlanBuilder, segment: &Segment) {
    let (team, radix, root) = (segment.team(), segment.choice.radix, segment.shape.root);
    segment.collect(|own, all| match segment.choice.algorithm {
        Flat => linear(plan, team, ALL_AT_ONCE, root, own, all),
        Linear => linear(plan, team, radix, root, own, all),
        Knomial => knomial::knomial(plan, team, radix, root, own, all),
        _ => unlisted(segment),
    });
}
