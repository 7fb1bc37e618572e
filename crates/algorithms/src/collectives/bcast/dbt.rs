use crate::Span;
use crate::builder::PlanBuilder;
use crate::peers::{DoubleTree, Group};

/// Double binary tree bcast: each tree carries half of the data over about `log₂ n` hops. `m` bytes.
pub fn dbt(plan: &mut PlanBuilder, group: Group, root: u32, data: Span) {
    let (trees, halves) = (DoubleTree::both(group, root), plan.split(data, 2));
    // A rank waits only for the half that it passes on, so neither tree holds up the other.
    plan.round();
    for tree in trees.into_iter().filter(|tree| !tree.is_leaf() && group.me != root) {
        plan.recv(tree.parent(), halves.of(tree.side));
    }
    plan.round();
    for tree in trees {
        for child in tree.children() {
            plan.send(child, halves.of(tree.side));
        }
    }
    for tree in trees.into_iter().filter(|tree| tree.is_leaf()) {
        plan.recv(tree.parent(), halves.of(tree.side));
    }
}
