use crate::builder::PlanBuilder;
use crate::peers::{Butterfly, Group, Tree};
use crate::{Order, Span};

/// K-nomial reduce: `⌈log_k n⌉` rounds, in which a rank adds up to `k - 1` vectors. Each sends `m` bytes once.
pub fn knomial(plan: &mut PlanBuilder, group: Group, radix: u32, root: u32, input: Span, output: Span) {
    let sum = if plan.order() == Order::Canonical {
        // The canonical tree is the butterfly's, in which the proxies first add their extra ranks' inputs.
        let butterfly = Butterfly::new(group, radix, root);
        let Some(partial) = butterfly.reduce_into_proxy(plan, input, output) else { return };
        climb(plan, butterfly.participants(), radix, butterfly.vrank_of(root), partial, output)
    } else {
        climb(plan, group, radix, root, input, output)
    };
    if group.me == root {
        plan.round().copy(sum, output);
    }
}

/// Adds the children's sums to `input` and passes the result up. Returns where it is: in `sum`, or in `input`
/// if there was nothing to add.
pub fn climb(plan: &mut PlanBuilder, group: Group, radix: u32, root: u32, input: Span, sum: Span) -> Span {
    let tree = Tree::new(group, radix, root);
    let mut partial = input;
    for heads in tree.levels() {
        plan.round().reduce(sum, heads.map(|(head, _)| group.source(head, partial)));
        partial = sum;
    }
    plan.round().send_all(tree.parent, partial);
    partial
}
