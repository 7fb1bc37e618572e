//! Plans have the rounds, bytes and sizes that their algorithms promise.

use allhands_algorithms::Collective::{self, *};
use allhands_algorithms::{
    Extent, Extents, Fault, Machine, RankCall, Schedule, Shape, Step, TeamCall, Topology, Traffic, build,
    candidates, simulate, verify,
};

use crate::{choose, shape};

/// The most rounds and bytes of any rank.
fn traffic(collective: Collective, bytes: usize, size: u32, rules: &str) -> (usize, usize) {
    let (call, topology) = (shape(collective, bytes), Topology::uniform(size, 1));
    let (_, schedules) = TeamCall::new(call, &topology).build(choose(rules, &call, &topology));
    let most = schedules.iter().map(Traffic::of).fold(Traffic::default(), Traffic::max);
    (most.rounds, most.bytes)
}

#[test]
fn circulant_algorithms_are_optimal_at_any_size() {
    for n in 2..=40usize {
        let (size, q) = (n as u32, n.next_power_of_two().ilog2() as usize);
        assert_eq!(traffic(Allgather, 8, size, "@circulant"), (q, (n - 1) * 8));
        assert_eq!(traffic(ReduceScatter, 8, size, "@circulant"), (q, (n - 1) * 8));
        assert_eq!(traffic(Allreduce, n * 8, size, "@circulant"), (2 * q, 2 * (n - 1) * 8));
        assert_eq!(traffic(Bcast, 80, size, "@circulant:segment=8"), (10 - 1 + q, (10 - 1 + q) * 8));
    }
}

#[test]
fn the_radix_sets_the_rounds() {
    assert_eq!(traffic(Allreduce, 8, 27, "@knomial:radix=3"), (3, 3 * 2 * 8));
    assert_eq!(traffic(Allreduce, 8, 28, "@knomial:radix=3").0, 5);
    assert_eq!(traffic(Allreduce, 64, 16, "@sra_knomial:radix=4"), (4, 2 * 60));
    assert_eq!(traffic(Allgather, 8, 26, "@bruck:radix=5"), (3, 25 * 8));
    assert_eq!(traffic(Alltoall, 8, 25, "@bruck:radix=5"), (2, 2 * 20 * 8));
    assert_eq!(traffic(Alltoall, 8, 10, "@pairwise:radix=4"), (3, 9 * 8));
    assert_eq!(traffic(Barrier, 0, 17, "@dissemination:radix=4"), (3, 0));
}

#[test]
fn flat_forms_take_one_round_and_no_scratch() {
    let topology = Topology::uniform(5, 5);
    for collective in Collective::ALL {
        let call = shape(collective, 4096);
        for schedule in TeamCall::new(call, &topology).build(choose("@flat", &call, &topology)).1 {
            let [stage] = &schedule.stages[..] else { panic!("{collective:?} has several stages") };
            assert_eq!((stage.plan.rounds.len(), stage.plan.scratch), (1, 0), "{collective:?}");
        }
    }
}

#[test]
fn flat_sra_in_place_copies_nothing() {
    let (call, topology) = (Shape { in_place: true, ..shape(Allreduce, 2 << 30) }, Topology::uniform(5, 5));
    for schedule in TeamCall::new(call, &topology).build(choose("@flat_sra", &call, &topology)).1 {
        for plan in schedule.stages.iter().map(|stage| &stage.plan) {
            assert_eq!((plan.rounds.len(), plan.scratch), (2, 0));
            assert!(!plan.steps.iter().any(|step| matches!(step, Step::Copy { .. })));
        }
    }
}

#[test]
fn hierarchies_keep_traffic_off_the_network() {
    let topology = Topology::new(&[0, 1, 1, 0, 1, 0, 1]);
    let network_bytes = |collective, rules| {
        let call = shape(collective, 4096);
        simulate(&TeamCall::new(call, &topology), choose(rules, &call, &topology), &Machine::default())
            .network_bytes
    };
    for rules in ["@hier", "@hier_multi"] {
        assert_eq!(network_bytes(Allreduce, rules), 2 * 4096);
        assert_eq!(network_bytes(Allgather, rules), 7 * 4096);
        assert_eq!(network_bytes(ReduceScatter, rules), 7 * 4096);
    }
    assert_eq!((network_bytes(Bcast, "@hier"), network_bytes(Reduce, "@hier")), (4096, 4096));
}

#[test]
fn logarithmic_plans_stay_small_at_a_million_ranks() {
    let (topology, mut schedule) = (Topology::uniform(1_000_000, 48), Schedule::default());
    for collective in [Allgather, Allreduce, Barrier, Bcast, Gather, Reduce, ReduceScatter, Scan, Scatter] {
        let call = shape(collective, 1 << 20);
        for choice in candidates(&call, &topology) {
            if !["flat", "flat_sra", "linear", "batched"].contains(&choice.name()) {
                for rank in [0, 123_456, 999_999] {
                    build(&call, Extents::default(), &topology, rank, choice, &mut schedule);
                    let steps = schedule.stages[0].plan.steps.len();
                    assert!(steps < 400, "{collective:?} {choice} has {steps} steps");
                }
            }
        }
    }
}

#[test]
fn rebuilding_keeps_the_memory_and_nothing_else() {
    let (topology, mut schedule) = (Topology::uniform(6, 6), Schedule::default());
    let rebuild = |call: Shape, rules, schedule: &mut Schedule| {
        build(&call, Extents::default(), &topology, 2, choose(rules, &call, &topology), schedule);
        schedule.stages[0].plan.steps.as_ptr()
    };
    let before = rebuild(shape(Allreduce, 1000), "@ring:segment=96", &mut schedule);
    assert_eq!(rebuild(shape(Alltoall, 8), "@flat", &mut schedule), before);
    let mut fresh = Schedule::default();
    rebuild(shape(Alltoall, 8), "@flat", &mut fresh);
    assert_eq!(schedule, fresh);
}

/// Whole segments alone would agree, and leave one rank waiting for more.
#[test]
fn ranks_that_disagree_about_a_block_fail_on_a_length_mismatch() {
    let topology = Topology::uniform(2, 2);
    for (collective, bytes) in [(Alltoallv, [0, 0]), (Allgatherv, [32, 64])] {
        let arguments = [0, 1].map(|rank| RankCall {
            shape: Shape { in_place: true, ..shape(collective, bytes[rank]) },
            input: Vec::new(),
            output: [0, 64].map(|offset| Extent { offset, len: 32 << rank }).into(),
        });
        let schedules = [0, 1].map(|rank| {
            let (call, mut schedule) = (&arguments[rank as usize], Schedule::default());
            call.build(&topology, rank, choose("segment=16", &call.shape, &topology), &mut schedule);
            schedule
        });
        assert_eq!(verify(&arguments, &schedules).unwrap_err().fault, Fault::LengthMismatch);
    }
}
