use std::ops::Range;

use crate::Span;
use crate::builder::{Blocks, PlanBuilder};
use crate::peers::{Group, Tree};

/// K-nomial gather: `⌈log_k n⌉` hops. Each rank sends its subtree's blocks in one message.
pub fn knomial(plan: &mut PlanBuilder, group: Group, radix: u32, root: u32, own: Span, all: Blocks) {
    let tree = Tree::new(group, radix, root);
    let (first, held) = (tree.subtree.start, tree.room(plan, own, all));
    plan.round().copy(own, held.of(group.me - first));
    climb(plan, &tree, |members| held.range(members.start - first..members.end - first));
    if group.me == root {
        plan.round().copy_blocks(group.size, (held, 0), (all, 0));
    }
}

/// Collects the children's blocks and passes them up with this rank's, given where any members' blocks lie.
pub fn climb(plan: &mut PlanBuilder, tree: &Tree, blocks: impl Fn(Range<u32>) -> Span) {
    plan.round();
    for (child, subtree) in tree.children() {
        plan.recv(child, blocks(subtree));
    }
    plan.round().send_all(tree.parent, blocks(tree.subtree.clone()));
}
