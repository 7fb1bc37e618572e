use crate::Span;
use crate::builder::PlanBuilder;
use crate::collectives::{bcast, reduce};
use crate::peers::Group;

/// Reduce up a double binary tree and bcast down it: about `2 log₂ n` hops and `2 m` bytes.
pub fn dbt(plan: &mut PlanBuilder, group: Group, input: Span, output: Span) {
    reduce::dbt(plan, group, 0, input, output);
    bcast::dbt(plan, group, 0, output);
}
