use crate::Span;
use crate::builder::{PlanBuilder, Source};
use crate::peers::{DoubleTree, Group};

/// Double binary tree reduce: each tree sums half of the vector over about `log₂ n` hops. `m` bytes.
pub fn dbt(plan: &mut PlanBuilder, group: Group, root: u32, input: Span, output: Span) {
    let trees = DoubleTree::both(group, root);
    let (input, output) = (plan.split(input, 2), plan.split(output, 2));
    let inner = trees.into_iter().filter(|tree| !tree.is_leaf());
    // Leaves send at once and are added first, so neither tree holds up the other.
    plan.round();
    for tree in trees.into_iter().filter(|tree| tree.is_leaf()) {
        plan.send(tree.parent(), input.of(tree.side));
    }
    for tree in inner.clone() {
        let own = Source::Own(input.of(tree.side));
        plan.reduce(output.of(tree.side), [own].into_iter().chain(tree.children().map(Source::Rank)));
    }
    for tree in inner.filter(|_| group.me != root) {
        plan.round().send(tree.parent(), output.of(tree.side));
    }
}
