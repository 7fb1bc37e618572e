//! The verifier rejects schedules that were broken on purpose, and names the fault.

use allhands_algorithms::Collective::{self, *};
use allhands_algorithms::Fault::{self, *};
use allhands_algorithms::{
    Buffer, Operand, Order, Plan, Schedule, Shape, Span, Step, TeamCall, Topology, candidates, verify,
};

use crate::{choose, shape};

/// The fault that `damage` causes in schedules that are correct without it.
fn fault(call: Shape, size: u32, rules: &str, damage: impl FnOnce(&mut [Schedule])) -> Fault {
    let topology = Topology::uniform(size, 1);
    let (calls, mut schedules) = TeamCall::new(call, &topology).build(choose(rules, &call, &topology));
    verify(&calls, &schedules).unwrap();
    damage(&mut schedules);
    verify(&calls, &schedules).unwrap_err().fault
}

/// The fault in schedules that were built for another call.
fn fault_of_substitute(call: Shape, substitute: Shape, size: u32, rules: &str) -> Fault {
    let topology = Topology::uniform(size, 1);
    let (_, wrong) = TeamCall::new(substitute, &topology).build(choose(rules, &substitute, &topology));
    fault(call, size, "", |schedules| schedules.clone_from_slice(&wrong))
}

fn plan(schedule: &mut Schedule) -> &mut Plan {
    &mut schedule.stages[0].plan
}

/// The span that a step sends or writes.
fn span(step: &mut Step) -> &mut Span {
    match step {
        Step::Send { from: span, .. } | Step::Average { span } | Step::Expect { label: span, .. } => span,
        Step::Recv { into, .. }
        | Step::Reduce { into, .. }
        | Step::Copy { into, .. }
        | Step::Label { into, .. }
        | Step::Widen { into, .. }
        | Step::Narrow { into, .. } => into,
    }
}

fn remove_step(plan: &mut Plan, index: usize) {
    plan.steps.remove(index);
    plan.rounds.iter_mut().filter(|end| **end as usize > index).for_each(|end| *end -= 1);
    plan.rounds.dedup();
    plan.rounds.retain(|&end| end > 0);
}

#[test]
fn a_message_needs_both_ends_and_one_length() {
    let call = shape(Bcast, 8);
    assert_eq!(fault(call, 3, "@flat", |all| all[2].stages.clear()), Deadlock);
    assert_eq!(fault(call, 3, "@flat", |all| all[0].stages.clear()), Deadlock);
    assert_eq!(fault(call, 3, "@flat", |all| all[1].stages[0].first = 1), Deadlock);
    assert_eq!(fault(call, 3, "@flat", |all| span(&mut plan(&mut all[1]).steps[0]).len = 4), LengthMismatch);
    assert_eq!(fault(call, 3, "@flat", |all| plan(&mut all[0]).links[0].ordinal = 1), Malformed);
    assert_eq!(fault(call, 3, "@flat", |all| plan(&mut all[0]).links[0].rank = 0), Malformed);
}

#[test]
fn sending_before_receiving_deadlocks_without_buffers() {
    let send_first = |all: &mut [Schedule]| all.iter_mut().for_each(|one| plan(one).rounds.insert(0, 1));
    assert_eq!(fault(shape(Allreduce, 8), 2, "@flat", send_first), Deadlock);
}

#[test]
fn races_are_found_within_rounds_and_between_segments() {
    let merge_rounds = |all: &mut [Schedule]| _ = plan(&mut all[1]).rounds.remove(0);
    assert_eq!(fault(shape(Allreduce, 64), 4, "@ring", merge_rounds), Conflict);
    assert_eq!(
        fault(shape(Allreduce, 64), 2, "@flat:segment=16", |all| all[0].stages[0].stride = 8),
        Conflict
    );
    // The result would overwrite the third operand before that is read.
    let third_in_place = |all: &mut [Schedule]| span(&mut plan(&mut all[2]).steps[0]).buffer = Buffer::Output;
    let call = Shape { root: 2, in_place: true, order: Order::Ranks, ..shape(Reduce, 8) };
    assert_eq!(fault(call, 3, "@flat", third_in_place), Conflict);
}

#[test]
fn memory_is_used_only_as_the_call_allows() {
    let into = |buffer, offset| {
        move |all: &mut [Schedule]| {
            plan(&mut all[1]).scratch = 8;
            *span(&mut plan(&mut all[1]).steps[0]) = Span { buffer, offset, len: 8 };
        }
    };
    assert_eq!(fault(shape(Scatter, 8), 2, "@flat", into(Buffer::Input, 0)), ForbiddenWrite);
    assert_eq!(fault(shape(Scatter, 8), 2, "@flat", into(Buffer::Output, 1)), ForbiddenWrite);
    assert_eq!(fault(shape(Scatter, 8), 2, "@flat", into(Buffer::Scratch, 1)), Malformed);
    assert_eq!(fault(shape(Scatter, 8), 2, "@flat", into(Buffer::Scratch, 0)), WrongResult);
    assert_eq!(fault(shape(Gather, 8), 2, "@flat", into(Buffer::Scratch, 0)), Unwritten);
}

#[test]
fn each_contribution_counts_once_and_in_its_place() {
    let doubled = |all: &mut [Schedule]| {
        let plan = plan(&mut all[0]);
        plan.operands.push(plan.operands[0]);
        plan.steps[0] = Step::Reduce { into: *span(&mut plan.steps[0]), operands: 0..4 };
    };
    assert_eq!(fault(shape(Reduce, 8), 3, "@flat", doubled), WrongResult);
    let dropped = |all: &mut [Schedule]| {
        let plan = plan(&mut all[0]);
        plan.steps[0] = Step::Reduce { into: *span(&mut plan.steps[0]), operands: 1..3 };
    };
    assert_eq!(fault(shape(Reduce, 8), 3, "@flat", dropped), WrongResult);
    let wrong_block = |all: &mut [Schedule]| span(&mut plan(&mut all[0]).steps[0]).offset = 0;
    assert_eq!(fault(shape(Alltoall, 8), 2, "@flat", wrong_block), WrongResult);
    assert_eq!(fault(shape(ReduceScatter, 8), 2, "@flat", wrong_block), WrongResult);
}

#[test]
fn orders_are_enforced() {
    let own_first = |all: &mut [Schedule]| {
        let operands = &mut plan(&mut all[2]).operands;
        assert!(matches!(operands[2], Operand::Local(_)));
        operands.rotate_right(1);
    };
    let any = shape(Allreduce, 400);
    assert_eq!(fault(any, 3, "@flat", own_first), WrongOrder);
    let (ranks, canonical) = (Shape { order: Order::Ranks, ..any }, Shape { order: Order::Canonical, ..any });
    assert_eq!(fault_of_substitute(ranks, any, 5, "@ring"), WrongOrder);
    assert_eq!(fault_of_substitute(canonical, ranks, 4, "@knomial:radix=2"), WrongOrder);
    assert_eq!(fault_of_substitute(canonical, ranks, 10, "@flat"), WrongOrder);
}

#[test]
fn conversions_and_averages_happen_exactly_when_asked() {
    let plain = Shape { element: 2, ..shape(Allreduce, 8) };
    for special in [Shape { widen: true, ..plain }, Shape { average: true, ..plain }] {
        assert_eq!(fault_of_substitute(special, plain, 3, ""), WrongResult);
        assert_eq!(fault_of_substitute(plain, special, 3, ""), WrongResult);
    }
    assert_eq!(fault_of_substitute(Shape { element: 8, ..plain }, plain, 2, "@flat_sra"), WrongResult);
}

#[test]
fn an_incomplete_barrier_is_rejected() {
    assert_eq!(fault_of_substitute(shape(Barrier, 0), shape(Fanin, 0), 4, ""), Unsynchronised);
    assert_eq!(fault_of_substitute(shape(Fanin, 0), shape(Fanout, 0), 4, ""), Unsynchronised);
    let one_round = |all: &mut [Schedule]| all.iter_mut().for_each(|one| plan(one).rounds = vec![4]);
    assert_eq!(fault(shape(Barrier, 0), 4, "@dissemination:radix=2", one_round), Unsynchronised);
}

/// This also shows that no algorithm has a step that it could do without.
#[test]
fn no_step_of_any_algorithm_can_go_unnoticed() {
    let topology = Topology::new(&[0, 1, 0, 1, 1]);
    for collective in Collective::ALL {
        for choice in candidates(&shape(collective, 640), &topology) {
            // The hybrid alltoallv's slots carry only small blocks. Bruck's alltoall also copies a rank's own slot,
            // which nobody reads.
            let (bytes, spare) = if choice.name() == "hybrid" { (64, 1) } else { (640, 0) };
            let (calls, schedules) = TeamCall::new(shape(collective, bytes), &topology).build(choice);
            for (rank, schedule) in schedules.iter().enumerate() {
                let steps = &schedule.stages[0].plan.steps;
                let is_unnoticed = |&step: &usize| {
                    let mut damaged = schedules.clone();
                    remove_step(plan(&mut damaged[rank]), step);
                    // A check of another rank's count adds nothing to the result of a correct call.
                    !matches!(steps[step], Step::Expect { .. }) && verify(&calls, &damaged).is_ok()
                };
                let unnoticed: Vec<_> = (0..steps.len()).filter(is_unnoticed).collect();
                assert_eq!(
                    unnoticed.len(),
                    spare,
                    "{collective:?} {choice}: rank {rank}, steps {unnoticed:?}"
                );
            }
        }
    }
}
