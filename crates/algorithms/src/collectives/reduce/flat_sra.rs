use crate::Span;
use crate::builder::PlanBuilder;
use crate::collectives::{ALL_AT_ONCE, gather, reduce_scatter};
use crate::peers::Group;

/// Flat reduce-scatter, then flat gather: 2 rounds and `m` bytes, with the additions shared among all ranks.
pub fn flat_sra(plan: &mut PlanBuilder, group: Group, root: u32, input: Span, output: Span) {
    let (input, output) = (plan.split(input, group.size), plan.split(output, group.size));
    reduce_scatter::flat(plan, group, |rank| input.of(rank), output.of(group.me));
    gather::linear(plan, group, ALL_AT_ONCE, root, output.of(group.me), output);
}
