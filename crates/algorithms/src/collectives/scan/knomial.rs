use crate::Span;
use crate::builder::{PlanBuilder, Source};
use crate::peers::Group;

/// K-nomial scan, after Hillis and Steele: `⌈log_k n⌉` rounds of `(k - 1) m` bytes. Each makes the run of
/// ranks that a partial sum covers `k` times as long.
pub fn scan(plan: &mut PlanBuilder, group: Group, radix: u32, input: Span, output: Span) {
    let (me, place) = (group.me, plan.alternating(output));
    let mut to_come = group.spreading(radix).filter(|&(run, _)| run <= me).count();
    let mut partial = input;
    for (run, distances) in group.spreading(radix) {
        let later = distances.take_while(|distance| me + distance < group.size);
        plan.round().send_all(later.map(|distance| group.rank(me + distance)), partial);
        if run <= me {
            to_come -= 1;
            let earlier =
                (0..=(me / run).min(radix - 1)).rev().map(|runs| group.source(me - runs * run, partial));
            plan.reduce(place(to_come), earlier);
            partial = place(to_come);
        }
    }
    plan.copy(partial, output);
}

/// K-nomial exscan: one round that moves each input to the next rank, and then a scan without the first.
pub fn exscan(plan: &mut PlanBuilder, group: Group, radix: u32, input: Span, output: Span) {
    plan.round().send_all(group.successor(), input);
    if let Some(previous) = group.predecessor() {
        plan.reduce(output, [Source::Rank(previous)]);
        scan(plan, group.subgroup(1, 1, group.size - 1), radix, output, output);
    }
}
