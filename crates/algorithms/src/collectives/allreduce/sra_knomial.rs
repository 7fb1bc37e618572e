use crate::Span;
use crate::builder::PlanBuilder;
use crate::collectives::{allgather, reduce_scatter};
use crate::peers::{Butterfly, Group};

/// K-nomial reduce-scatter, then allgather: `2 ⌈log_k n⌉` rounds and `2 m (n - 1) / n` bytes.
/// Extra ranks cost two more rounds of `m` bytes.
pub fn sra_knomial(plan: &mut PlanBuilder, group: Group, radix: u32, input: Span, output: Span) {
    let butterfly = Butterfly::new(group, radix, 0);
    if let Some(partial) = butterfly.reduce_into_proxy(plan, input, output) {
        let shares = butterfly.shares(plan, output);
        reduce_scatter::narrow_down(plan, partial, &shares);
        for (level, shares) in shares.iter().rev() {
            allgather::flat(plan, level.group, shares.of(level.group.me), |peer| shares.of(peer));
        }
    }
    butterfly.send_to_extra(plan, output);
}
