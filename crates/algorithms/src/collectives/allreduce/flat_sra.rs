use crate::Span;
use crate::builder::PlanBuilder;
use crate::collectives::{allgather, reduce_scatter};
use crate::peers::Group;

/// Flat reduce-scatter straight into the output, then flat allgather: 2 rounds, `2 m (n - 1) / n` bytes.
pub fn flat_sra(plan: &mut PlanBuilder, group: Group, input: Span, output: Span) {
    let (input, output) = (plan.split(input, group.size), plan.split(output, group.size));
    reduce_scatter::flat(plan, group, |rank| input.of(rank), output.of(group.me));
    allgather::flat(plan, group, output.of(group.me), |rank| output.of(rank));
}
