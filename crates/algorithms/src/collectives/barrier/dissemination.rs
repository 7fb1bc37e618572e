use crate::builder::{NOTHING, PlanBuilder};
use crate::peers::Group;

/// Dissemination barrier: `⌈log_k n⌉` rounds of up to `k - 1` empty messages, at distances that grow by `k`.
/// At radix `n` it is the flat barrier of one round.
pub fn dissemination(plan: &mut PlanBuilder, group: Group, radix: u32) {
    for (_, distances) in group.spreading(radix) {
        plan.round().send_all(distances.clone().map(|distance| group.rank(group.ahead(distance))), NOTHING);
        for distance in distances {
            plan.recv(group.rank(group.behind(distance)), NOTHING);
        }
    }
}
