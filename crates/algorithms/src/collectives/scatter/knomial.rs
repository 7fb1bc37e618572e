use std::ops::Range;

use crate::Span;
use crate::builder::{Blocks, PlanBuilder};
use crate::peers::{Group, Tree};

/// K-nomial scatter: `⌈log_k n⌉` hops. Each rank receives its subtree's blocks in one message.
pub fn knomial(plan: &mut PlanBuilder, group: Group, radix: u32, root: u32, all: Blocks, own: Span) {
    let tree = Tree::new(group, radix, root);
    let (first, held) = (tree.subtree.start, tree.room(plan, own, all));
    if group.me == root {
        plan.round().copy_blocks(group.size, (all, 0), (held, 0));
    }
    descend(plan, &tree, |members| held.range(members.start - first..members.end - first));
    plan.copy(if group.me == root { all.of(root) } else { held.of(group.me - first) }, own);
}

/// Receives this subtree's blocks and passes on the children's, given where any members' blocks lie.
pub fn descend(plan: &mut PlanBuilder, tree: &Tree, blocks: impl Fn(Range<u32>) -> Span) {
    if let Some(parent) = tree.parent {
        plan.round().recv(parent, blocks(tree.subtree.clone()));
    }
    plan.round();
    for (child, subtree) in tree.children() {
        plan.send(child, blocks(subtree));
    }
}
