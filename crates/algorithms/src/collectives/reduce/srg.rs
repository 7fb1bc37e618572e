use crate::Span;
use crate::builder::PlanBuilder;
use crate::collectives::{ALL_AT_ONCE, gather, reduce_scatter};
use crate::peers::{Butterfly, Group};

/// K-nomial reduce-scatter, then gather: `2 ⌈log_k n⌉` rounds, in which the root receives `2 m (n - 1) / n`
/// bytes. Extra ranks cost one more round of `m` bytes.
pub fn srg(plan: &mut PlanBuilder, group: Group, radix: u32, root: u32, input: Span, output: Span) {
    let butterfly = Butterfly::new(group, radix, root);
    let Some(partial) = butterfly.reduce_into_proxy(plan, input, output) else { return };
    if group.size == 1 {
        plan.round().copy(partial, output);
    }
    let shares = butterfly.shares(plan, output);
    reduce_scatter::narrow_down(plan, partial, &shares);
    for &(level, shares) in shares.iter().rev() {
        let collector = level.digit(butterfly.vrank_of(root));
        gather::linear(plan, level.group, ALL_AT_ONCE, collector, shares.of(level.group.me), shares);
        if level.group.me != collector {
            break;
        }
    }
}
