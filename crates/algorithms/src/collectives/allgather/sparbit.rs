use crate::Span;
use crate::builder::{Blocks, PlanBuilder};
use crate::peers::Group;

/// Sparbit allgather: `⌈log₂ n⌉` rounds in which the distance halves, so most data goes to near ranks.
/// `(n - 1) b` bytes, one block to a message.
pub fn sparbit(plan: &mut PlanBuilder, group: Group, own: Span, all: Blocks) {
    plan.round().copy(own, all.of(group.me));
    for distance in (0..group.size.next_power_of_two().ilog2()).rev().map(|level| 1 << level) {
        // A rank holds the blocks at even multiples of the distance behind it, and lacks the odd ones.
        let lacking = (distance..group.size).step_by(2 * distance as usize);
        plan.round();
        for behind in lacking.clone() {
            plan.send(group.rank(group.ahead(distance)), all.of(group.behind(behind - distance)));
        }
        for behind in lacking {
            plan.recv(group.rank(group.behind(distance)), all.of(group.behind(behind)));
        }
    }
}
