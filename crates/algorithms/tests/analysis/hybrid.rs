//! The hybrid alltoallv: its messages, its proof on both sides of the slot's size, and counts that differ.

use allhands_algorithms::Collective::Alltoallv;
use allhands_algorithms::{Fault, SCRATCH_LIMIT, Schedule, Shape, Step, TeamCall, Topology, verify};

use crate::{choose, shape};

/// The longest block that takes a slot.
const SMALL: usize = 256;

fn on_ethernet(size: u32, per_host: u32) -> Topology {
    Topology::uniform(size, per_host).link_speed(Some(10_000))
}

/// What rank 0 does by default when all blocks are this long.
fn schedule(bytes: usize, topology: &Topology) -> Schedule {
    let (call, mut schedule) = (shape(Alltoallv, bytes), Schedule::default());
    TeamCall::new(call, topology).rank(0).build(topology, 0, choose("", &call, topology), &mut schedule);
    schedule
}

fn messages(schedule: &Schedule) -> Vec<usize> {
    let steps = schedule.stages.iter().flat_map(|stage| &stage.plan.steps);
    steps.filter_map(|step| if let Step::Send { from, .. } = step { Some(from.len) } else { None }).collect()
}

#[test]
fn small_blocks_take_logarithmically_many_messages_and_large_ones_go_directly() {
    for (size, rounds) in [(16, 4), (17, 5), (100, 7), (1024, 10)] {
        let topology = on_ethernet(size, 1);
        for bytes in [0, 1, SMALL] {
            assert_eq!(messages(&schedule(bytes, &topology)).len(), rounds);
        }
        let large = schedule(64 << 10, &topology);
        let (direct, slots): (Vec<usize>, Vec<usize>) =
            messages(&large).into_iter().partition(|&len| len == 64 << 10);
        assert_eq!((direct.len(), slots.len(), large.depth), (size as usize - 1, rounds, 2));
        assert!(slots.iter().sum::<usize>() < direct.iter().sum::<usize>() / 40);
    }
}

#[test]
fn the_slots_of_a_huge_team_fit_in_scratch() {
    for size in [3971, 3972, 65_536] {
        let schedule = schedule(8, &on_ethernet(size, 1));
        assert_eq!(messages(&schedule).len(), size.next_power_of_two().ilog2() as usize);
        assert!(schedule.stages[0].plan.scratch <= SCRATCH_LIMIT / 2 + 256);
    }
    assert_eq!(choose("@hybrid", &shape(Alltoallv, 0), &Topology::uniform(65_537, 64)).name(), "pairwise");
}

#[test]
fn slots_shrink_where_many_ranks_share_a_link() {
    let topology = on_ethernet(1024, 32);
    assert_eq!(messages(&schedule(16, &topology)), [512 * (16 + 8); 10]);
    assert_eq!(messages(&schedule(17, &topology)).len(), 10 + 1023);
}

#[test]
fn it_is_the_default_only_where_messages_are_expensive() {
    let default = |topology| choose("", &shape(Alltoallv, 0), &topology).name();
    assert_eq!(default(Topology::uniform(16, 8).oversubscribed(true)), "hybrid");
    for topology in [on_ethernet(15, 1), on_ethernet(64, 64), Topology::uniform(64, 1)] {
        assert_ne!(default(topology), "hybrid");
    }
}

#[test]
fn any_mix_of_small_and_large_blocks_is_correct() {
    for (size, radix) in [(2, 2), (3, 2), (7, 3), (16, 2), (33, 4), (50, 2)] {
        let topology = Topology::uniform(size, 1);
        for (bytes, seed) in [(SMALL, None), (SMALL + 1, None), (SMALL, Some(1)), (2 * SMALL, Some(2))] {
            for in_place in [false, true] {
                let call = Shape { in_place, ..shape(Alltoallv, bytes) };
                let choice = choose(&format!("@hybrid:radix={radix}:segment=200"), &call, &topology);
                let (calls, schedules) = TeamCall { shape: call, topology: &topology, seed }.build(choice);
                assert_eq!(verify(&calls, &schedules), Ok(()), "{call:?} on {size} ranks");
            }
        }
    }
}

#[test]
fn ranks_that_disagree_about_a_block_fail_on_its_label() {
    let topology = Topology::uniform(5, 1);
    for (sent, expected) in [(8, 7), (8, 0), (SMALL + 1, SMALL)] {
        let call = shape(Alltoallv, sent);
        let choice = choose("@hybrid", &call, &topology);
        let (mut calls, mut schedules) = TeamCall::new(call, &topology).build(choice);
        calls[4].output[1].len = expected;
        calls[4].build(&topology, 4, choice, &mut schedules[4]);
        let violation = verify(&calls, &schedules).unwrap_err();
        assert_eq!((violation.rank, violation.fault), (4, Fault::LengthMismatch));
    }
}
