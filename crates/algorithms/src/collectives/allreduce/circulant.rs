use crate::Span;
use crate::builder::PlanBuilder;
use crate::collectives::{allgather, reduce_scatter};
use crate::peers::Group;

/// Circulant reduce-scatter, then allgather: `2 ⌈log₂ n⌉` rounds and `2 m (n - 1) / n` bytes at any team size.
pub fn circulant(plan: &mut PlanBuilder, ring: Group, input: Span, output: Span) {
    let (input, output) = (plan.split(input, ring.size), plan.split(output, ring.size));
    reduce_scatter::circulant_through(plan, ring, input, output, output.of(ring.me));
    allgather::circulant(plan, ring, output);
}
