use crate::Span;
use crate::builder::PlanBuilder;
use crate::collectives::{allgather, reduce_scatter};
use crate::peers::Group;

/// Ring reduce-scatter, then ring allgather: `2 (n - 1)` rounds and `2 m (n - 1) / n` bytes.
pub fn ring(plan: &mut PlanBuilder, ring: Group, input: Span, output: Span) {
    let (input, output) = (plan.split(input, ring.size), plan.split(output, ring.size));
    reduce_scatter::ring_through(plan, ring, input, |block| output.of(block));
    allgather::ring(plan, ring, output.of(ring.me), output);
}
