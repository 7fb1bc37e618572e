//! Ranks that make different calls.

use allhands::{Allgatherv, Bcast, Max, Sum};

use super::*;
use crate::assert_fails;

type Call = fn(&Team) -> Result<()>;

/// Sums `N` floats that lie between guards.
fn sum<const N: usize>(team: &Team) -> Result<()> {
    let mut values = vec![1f32; N + 16];
    let result = team.allreduce(&mut values[8..N + 8], Sum);
    assert!(values[..8].iter().chain(&values[N + 8..]).all(|&guard| guard == 1.0), "a guard was overwritten");
    result
}

/// Two calls in which both ranks wait or receive, and how errors show each.
const PAIRS: [[(Call, &str); 2]; 9] = [
    [(sum::<4>, "allreduce(4 x f32"), (sum::<2>, "allreduce(2 x f32")],
    [(sum::<{ 1 << 20 }>, "(1048576 x f32"), (sum::<{ (1 << 20) - 2 }>, "(1048574 x f32")],
    [(sum::<4>, "(4 x f32"), (sum::<{ 1 << 20 }>, "(1048576 x f32")],
    [(sum::<4>, "4 x f32"), (|team| team.allreduce(&mut [1i32; 4], Sum), "4 x i32")],
    [(sum::<4>, "f32, sum"), (|team| team.allreduce(&mut [1f32; 4], Max), "f32, max")],
    [(sum::<4>, "allreduce("), (Team::barrier, "barrier()")],
    // In these, no message crosses.
    [(|team| team.bcast(&mut [0], 1), "root 1"), (|team| team.bcast(&mut [0], 0), "root 0")],
    [
        (|team| team.reduce(&mut [0], Sum, 0), "reduce(1 x i32"),
        (|team| team.bcast(&mut [0], 0), "bcast(4 bytes"),
    ],
    [(|team| team.reduce(&mut [0], Sum, 0), "root 0"), (|team| team.reduce(&mut [0], Sum, 1), "root 1")],
];

#[test]
fn both_calls_are_shown_promptly_on_both_ranks() {
    for job in each_way(2).into_iter().take(4) {
        job.run(|world| {
            for (index, pair) in PAIRS.iter().enumerate() {
                let team = world.duplicate().unwrap();
                meet(world, &index.to_string());
                assert_fails!(
                    pair[world.rank()].0(&team),
                    Mismatch,
                    pair[0].1,
                    pair[1].1,
                    "rank 0",
                    "rank 1"
                );
                assert_soon_after(&format!("{index}-{}", 1 - world.rank()), PROMPTLY);
            }
            assert_works(world, &[0, 1]);
        });
    }
}

#[test]
fn one_odd_rank_fails_a_whole_team() {
    for net in Net::ALL {
        Job::new(5, net).run(|world| {
            for (odd, pair) in PAIRS[..6].iter().enumerate() {
                let result = pair[usize::from(world.rank() == odd % 5)].0(&world.duplicate().unwrap());
                assert_fails!(result, Mismatch, pair[0].1, pair[1].1);
            }
        });
    }
}

#[test]
fn counts_of_a_vector_collective_that_differ_are_found() {
    for job in each_way(2).into_iter().take(4) {
        job.run(|world| {
            for (sent, expected) in [(3, 2), (2, 3), (0, 1), (1, 0), (200_001, 200_000)] {
                let (team, counts) = (world.duplicate().unwrap(), [[sent, 1], [expected, 1]][world.rank()]);
                let buffers = (vec![1u8; counts[world.rank()]], vec![0; counts[0] + 1]);
                let result = team.run(Allgatherv::new(buffers, counts)).map(drop);
                assert!(world.rank() == 0 || result.is_err(), "{sent} passed for {expected}");
                assert_fails!(result.and_then(|()| team.barrier()), Mismatch, "counts");
            }
        });
    }
}

#[test]
fn a_rank_that_only_sends_learns_by_a_later_call() {
    for net in [Net::Shm, Net::Tcp] {
        Job::new(2, net).run(|world| {
            meet(world, "start");
            let result = world.bcast(&mut [0], world.rank());
            let later = || (0..1000).try_for_each(|_| world.barrier().inspect(|()| pause(10)));
            assert_fails!(result.and_then(|()| later()), Mismatch, "root 0", "root 1");
            assert_soon_after(&format!("start-{}", 1 - world.rank()), PROMPTLY);
        });
    }
}

#[test]
fn a_rank_that_only_sends_learns_by_closing() {
    for net in [Net::Shm, Net::Tcp] {
        for (drops_the_team, theirs) in [(false, 0), (true, 0), (false, 1), (true, 1)] {
            Job::new(2, net).run(|world| {
                let team = world.duplicate().unwrap();
                if world.rank() == 1 {
                    lookup("sent");
                    pause(50);
                }
                let result = match world.rank() {
                    0 => team.bcast(&mut [0u8; 4], 0),
                    _ => team.run(Bcast::new(vec![0u8; 8], theirs)).map(drop),
                };
                stamp(["sent", "called"][world.rank()]);
                assert!(result.is_err() || world.rank() == 0 || theirs == 1);
                let _kept = (!drops_the_team).then_some(team);
                assert_fails!(result.and(world.context().close()), Mismatch, "4 bytes", "8 bytes");
            });
        }
    }
}

#[test]
fn checking_mode_fails_even_the_ranks_that_only_send() {
    for net in Net::ALL {
        Job::new(4, net).env("ALLHANDS_CHECK", "on").run(|world| {
            let mut values = vec![world.rank() as u8; if world.rank() == 3 { 2 } else { 4 }];
            assert_fails!(world.duplicate().unwrap().bcast(&mut values, 0), Mismatch, "4 bytes", "2 bytes");
            assert!(values.iter().all(|&value| usize::from(value) == world.rank()), "data has moved");
            assert_fails!(world.duplicate().unwrap().bcast(&mut [0], world.rank()), Mismatch, "root");
            assert_works(world, &[0, 1, 2, 3]);
        });
    }
}

#[test]
fn settings_that_differ_are_refused_on_all_ranks() {
    for (name, value) in [("CHECK", "on"), ("TUNE", "allreduce:@ring"), ("REPRODUCIBLE", "on")] {
        let name = format!("ALLHANDS_{name}");
        Job::new(3, Net::Mixed)
            .rank_env(1, &name, value)
            .run_bare(|_| assert_fails!(allhands::Context::from_env(), Settings, name, "differs"));
    }
}

#[test]
fn another_version_is_refused() {
    let context = allhands::Context::builder().devices("lo").without_oob().build().unwrap();
    let mut other = context.address().to_vec();
    other["allhands".len()] ^= 0x40;
    assert_fails!(
        context.team_from_addresses(&[context.address(), &other]),
        Settings,
        "rank 1",
        "same version"
    );
}
