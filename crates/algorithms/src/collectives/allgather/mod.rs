//! Allgather and allgatherv.

mod batched;
mod bruck;
mod circulant;
mod flat;
mod hier;
mod knomial;
mod neighbor;
mod ring;
mod sparbit;

pub use {circulant::circulant, flat::flat, knomial::knomial, ring::ring};

use super::{ALL_AT_ONCE, unlisted};
use crate::Algorithm::*;
use crate::Span;
use crate::builder::{Blocks, PlanBuilder, Segment};
use crate::peers::Group;

pub fn write(plan: &mut PlanBuilder, segment: &Segment) {
    let (team, radix) = (segment.team(), segment.choice.radix);
    segment.collect(|own, all| match segment.choice.algorithm {
        Flat => flat(plan, team, own, |rank| all.of(rank)),
        Ring => ring(plan, team, own, all),
        Linear => batched::batched(plan, team, ALL_AT_ONCE, own, all),
        Batched => batched::batched(plan, team, radix, own, all),
        Bruck => bruck::bruck(plan, team, radix, own, all),
        Sparbit => sparbit::sparbit(plan, team, own, all),
        Knomial => packed(plan, team, own, all, |plan, all| knomial(plan, team, radix, all)),
        Neighbor => packed(plan, team, own, all, |plan, all| neighbor::neighbor(plan, team, all)),
        Circulant => packed(plan, team, own, all, |plan, all| circulant(plan, team, all)),
        Hier | HierMulti => hier::hier(plan, segment, own, all),
        _ => unlisted(segment),
    });
}

/// Runs an algorithm that works in place on packed blocks.
fn packed(
    plan: &mut PlanBuilder,
    team: Group,
    own: Span,
    all: Blocks,
    run: impl FnOnce(&mut PlanBuilder, Blocks),
) {
    let row = plan.gapless(all);
    plan.round().copy(own, row.of(team.me));
    run(plan, row);
    plan.round().copy_blocks(team.size, (row, 0), (all, 0));
}
