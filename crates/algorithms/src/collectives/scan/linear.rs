use crate::Span;
use crate::builder::{PlanBuilder, Source};
use crate::peers::Group;

/// Linear scan: the sum passes down the chain of ranks in `n - 1` hops, which segments overlap. `m` bytes.
pub fn scan(plan: &mut PlanBuilder, chain: Group, input: Span, output: Span) {
    plan.round()
        .reduce(output, chain.predecessor().map(Source::Rank).into_iter().chain([Source::Own(input)]));
    plan.round().send_all(chain.successor(), output);
}

/// Linear exscan: the same, but each rank keeps what it receives.
pub fn exscan(plan: &mut PlanBuilder, chain: Group, input: Span, output: Span) {
    match (chain.predecessor(), chain.successor()) {
        (None, next) => plan.round().send_all(next, input),
        (Some(previous), None) => plan.round().recv(previous, output),
        (Some(previous), Some(next)) => {
            let (before, sum) = (plan.scratch(input.len), plan.scratch(input.len));
            plan.round().recv(previous, before);
            plan.round().reduce(sum, [Source::Own(before), Source::Own(input)]);
            plan.round().send(next, sum).copy(before, output)
        }
    };
}
