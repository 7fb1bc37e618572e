//! Agreeing and shrinking.

use allhands::Sum;

use super::*;
use crate::assert_fails;

#[path = "../../../examples/recover.rs"]
mod example;
#[path = "../../released/recover.rs"]
mod released_example;

/// How long a rank may be silent in an agreement before it is left out. A rank that is only short of processor time
/// must answer sooner.
const SILENCE: Duration = PROMPTLY;

#[test]
fn the_example_loses_a_rank_and_finds_the_weights() {
    for net in Net::ALL {
        for main in [example::main, released_example::main] {
            let outcome = Job::new(5, net).dies(2).run_bare(|_| main().unwrap());
            outcome.inspect(|it| assert!(it.outputs[0].contains("4 of 5 ranks found"), "{}", it.outputs[0]));
        }
    }
}

#[test]
fn ranks_agree_on_a_sound_team_and_on_a_revoked_one() {
    for (size, net) in [(1, Net::Shm), (4, Net::Shm), (4, Net::Tcp), (5, Net::Mixed)] {
        Job::new(size, net).run(|world| {
            let all: Vec<usize> = (0..size).collect();
            for revoked in [false, true] {
                for against in 0..=size {
                    assert_eq!(world.agree(world.rank() != against).unwrap(), against == size);
                }
                assert_eq!(world.barrier().is_err(), revoked);
                assert_works(&world.shrink().unwrap(), &all);
                world.revoke("to see what still works");
            }
        });
    }
}

#[test]
fn agreements_can_be_awaited_in_any_order_or_dropped() {
    Job::new(3, Net::Mixed).run(|world| {
        tokio::runtime::Builder::new_current_thread().build().unwrap().block_on(async {
            pause(20 * world.rank() as u64);
            let (yes, no, team) = (world.agree_async(true), world.agree_async(false), world.shrink_async());
            assert_works(&team.await.unwrap(), &[0, 1, 2]);
            assert_eq!((no.await.unwrap(), yes.await.unwrap()), (false, true));

            let team = world.shrink_async();
            if world.rank() != 1 {
                let team = team.await.unwrap();
                assert_fails!(team.barrier(), PeerFailed, "rank 1 dropped the team");
                assert_works(&team.shrink_async().await.unwrap(), &[0, 2]);
            }
        });
        world.barrier().unwrap();
    });
}

#[test]
fn ranks_that_mix_up_agreements_and_collectives_are_told() {
    for net in [Net::Shm, Net::Tcp] {
        Job::new(2, net).run(|world| {
            let team = world.duplicate().unwrap();
            let result = if world.rank() == 0 { team.shrink().map(drop) } else { team.agree(true).map(drop) };
            assert_fails!(result, Mismatch, "agree", "shrink");
            if world.rank() == 1 {
                assert_fails!(world.barrier(), Mismatch, "agree()", "barrier()");
            }
            assert!(world.agree(true).unwrap());
            assert_fails!(world.barrier(), Mismatch, "agree()", "barrier()");
        });
    }
}

#[test]
fn a_team_shrinks_down_to_its_last_rank() {
    for net in Net::ALL {
        Job::new(4, net).dies(0).dies(1).dies(3).run(|world| {
            let (mut team, mut left) = (world.clone(), vec![0, 1, 2, 3]);
            meet(world, "start");
            for victims in [&[0, 3][..], &[1]] {
                if victims.contains(&world.rank()) {
                    die();
                }
                assert_fails!(team.allreduce(&mut [1], Sum), PeerFailed);
                team = team.shrink().unwrap();
                left.retain(|rank| !victims.contains(rank));
                assert_works(&team, &left);
                assert!(team.agree(true).unwrap());
            }
        });
    }
}

#[test]
fn survivors_get_one_team_wherever_a_second_rank_dies_in_the_shrink() {
    let strikes: [(usize, &[&str], usize); 8] = [
        (0, &["agreement prepared"], 1),
        (0, &["agreement proposed"], 1),
        (0, &["agreement proposed"], 3),
        (0, &["agreement decided"], 1),
        (0, &["agreement decided"], 2),
        (1, &["agreement greeted"], 1),
        (1, &["agreement promised"], 1),
        (3, &["agreement accepted"], 1),
    ];
    for net in Net::ALL {
        for (victim, state, nth) in strikes {
            Job::new(5, net).dies(2).dies(victim).run(|world| {
                let me = world.rank();
                world.barrier().unwrap();
                meet(world, "start");
                if me == 2 {
                    die();
                } else if me == victim {
                    strike_at(state, nth, || die());
                }
                assert_fails!(world.barrier(), PeerFailed);
                let mut team = world.shrink().unwrap();
                let survivors: Vec<usize> = (0..5).filter(|&rank| rank != 2 && rank != victim).collect();
                // Whoever is done waits outside the library, so only its progress thread can answer latecomers.
                let view = format!("{:?}", members(&team));
                publish(&format!("view-{me}"), &view);
                survivors
                    .iter()
                    .for_each(|rank| assert_eq!(lookup(&format!("view-{rank}")), view.as_bytes()));
                if team.size() > survivors.len() {
                    assert_fails!(team.barrier(), PeerFailed);
                    team = team.shrink().unwrap();
                }
                assert_works(&team, &survivors);
            });
        }
    }
}

#[test]
fn a_stopped_rank_is_excluded_by_a_majority_and_stays_out() {
    for (victim, outlives_the_others) in [(0, false), (2, true)] {
        Job::all_at_once(
            &Net::ALL,
            |&net| Job::new(3, net),
            |_, world| {
                let others: Vec<usize> = (0..3).filter(|&rank| rank != victim).collect();
                world.barrier().unwrap();
                meet(world, "start");
                world.set_timeout(Some(SILENCE));
                if world.rank() == victim {
                    stop();
                    assert_fails!(world.shrink(), Excluded, "cannot rejoin");
                    assert_fails!(world.agree(true), Excluded);
                    assert!(world.barrier().is_err());
                    return stamp("excluded");
                }
                stopped();
                let team = world.shrink().unwrap();
                assert_works(&team, &others);
                if outlives_the_others {
                    world.context().close().unwrap();
                    stamp(&format!("closed-{}", team.rank()));
                    lookup("closed-1");
                }
                if team.rank() == 0 {
                    wake();
                }
                lookup("excluded");
                if !outlives_the_others {
                    assert_works(&world.shrink().unwrap(), &others);
                }
            },
        );
    }
}

#[test]
fn a_rank_that_was_excluded_before_it_made_the_team_stays_out() {
    Job::all_at_once(
        &Net::ALL,
        |&net| Job::new(3, net),
        |_, world| {
            world.set_timeout(Some(SILENCE));
            if world.rank() == 2 {
                lookup("closed-0");
                lookup("closed-1");
                return assert_fails!(world.duplicate().unwrap().shrink(), Excluded);
            }
            assert_works(&world.duplicate().unwrap().shrink().unwrap(), &[0, 1]);
            world.context().close().unwrap();
            stamp(&format!("closed-{}", world.rank()));
        },
    );
}

#[test]
fn a_rank_that_was_stopped_in_one_shrink_does_not_go_on_alone_after_the_next() {
    Job::all_at_once(
        &Net::ALL,
        |&net| Job::new(3, net),
        |_, world| {
            world.barrier().unwrap();
            meet(world, "start");
            world.set_timeout(Some(SILENCE));
            if world.rank() == 2 {
                strike_at(&["agreement accepted"], 1, stop);
                return assert_fails!(world.shrink().and_then(|team| team.shrink()), Excluded);
            }
            assert_works(&world.shrink().unwrap().shrink().unwrap(), &[0, 1]);
            world.context().close().unwrap();
            stamp(&format!("closed-{}", world.rank()));
            if world.rank() == 0 {
                lookup("closed-1");
                wake();
            }
        },
    );
}

#[test]
fn nobody_waits_for_a_rank_that_did_not_finish_a_split() {
    for net in Net::ALL {
        Job::new(3, net).run(|world| {
            if world.rank() == 0 {
                drop(world.split_async(0, 9));
            } else {
                let team = world.split(0, 0).unwrap();
                let error = team.barrier().unwrap_err();
                assert!(matches!(error, Error::PeerFailed { rank: 2, .. }), "{error}");
                assert_works(&team.shrink().unwrap(), &[1, 2]);
            }
            assert!(world.agree(true).unwrap());
        });
    }
}

#[test]
fn half_of_a_team_is_no_majority() {
    for net in [Net::Shm, Net::Tcp] {
        Job::new(2, net).run(|world| {
            if world.rank() == 0 {
                world.set_timeout(Some(Duration::from_millis(200)));
                assert_fails!(world.shrink(), Excluded, "only 1 of the team's 2 ranks");
                stamp("refused");
            }
            lookup("refused");
            assert_fails!(world.shrink(), Excluded, "no majority");
            meet(world, "end");
        });
    }
}
