use super::flat::flat;
use crate::Span;
use crate::builder::PlanBuilder;
use crate::peers::{Butterfly, Group};

/// K-nomial allreduce: `⌈log_k n⌉` rounds, each a flat allreduce among `k` ranks, of `(k - 1) m` bytes.
/// Extra ranks cost two more rounds.
pub fn knomial(plan: &mut PlanBuilder, group: Group, radix: u32, input: Span, output: Span) {
    let butterfly = Butterfly::new(group, radix, 0);
    let place = plan.alternating(output);
    let mut to_come = butterfly.levels().count();
    if let Some(mut partial) = butterfly.reduce_into_proxy(plan, input, place(to_come)) {
        for level in butterfly.levels() {
            to_come -= 1;
            flat(plan, level.group, partial, place(to_come));
            partial = place(to_come);
        }
        plan.round().copy(partial, output);
    }
    butterfly.send_to_extra(plan, output);
}
