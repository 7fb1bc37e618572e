//! Scatter and scatterv.

mod knomial;
mod linear;

pub use {knomial::descend, linear::linear};

use super::{ALL_AT_ONCE, unlisted};
use crate::Algorithm::*;
use crate::builder::{PlanBuilder, Segment};

pub fn write(plan: &mut PlanBuilder, segment: &Segment) {
    let (team, radix, root) = (segment.team(), segment.choice.radix, segment.shape.root);
    segment.distribute(|all, own| match segment.choice.algorithm {
        Flat => linear(plan, team, ALL_AT_ONCE, root, all, own),
        Linear => linear(plan, team, radix, root, all, own),
        Knomial => knomial::knomial(plan, team, radix, root, all, own),
        _ => unlisted(segment),
    });
}
