use crate::Span;
use crate::builder::PlanBuilder;
use crate::peers::{Group, Tree};

/// K-nomial bcast: `⌈log_k n⌉` hops. The root sends `(k - 1) ⌈log_k n⌉ m` bytes, staged once.
pub fn knomial(plan: &mut PlanBuilder, group: Group, radix: u32, root: u32, data: Span) {
    let tree = Tree::new(group, radix, root);
    if let Some(parent) = tree.parent {
        plan.round().recv(parent, data);
    }
    plan.round().send_all(tree.children().map(|(child, _)| child), data);
}
