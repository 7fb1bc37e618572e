//! Ranks that are killed, exit or panic.

use std::process::Command;

use allhands::{Allreduce, Bcast, Context, Sum};

use super::*;
use crate::assert_fails;
use crate::common::over_ucx;

#[test]
fn a_rank_that_dies_before_first_contact_is_named() {
    for net in [Net::Shm, Net::Tcp] {
        for (victim, only_receives) in [(0, false), (1, false), (0, true), (1, true)] {
            Job::new(2, net).dies(victim).run(|world| {
                if world.rank() == victim {
                    lookup("joined");
                    stamp("death");
                    std::process::exit(0);
                }
                stamp("joined");
                lookup("death");
                let mut value = [1f32];
                let result = if only_receives {
                    world.bcast(&mut value, victim)
                } else {
                    world.allreduce(&mut value, Sum)
                };
                assert_lost(result, victim);
            });
        }
    }
}

#[test]
fn a_death_is_named_without_an_out_of_band_channel_too() {
    for net in [Net::Shm, Net::Tcp] {
        for has_talked in [false, true] {
            Job::new(3, net).dies(1).run_bare(|rank| {
                let team = crate::endpoints::team_from_addresses(rank, 3);
                if has_talked {
                    team.allgather(&[rank], &mut [0; 3]).unwrap();
                }
                meet(&team, "ready");
                if rank == 1 {
                    die();
                }
                assert_lost(team.allreduce(&mut [1], Sum), 1);
                team.context().close().unwrap();
                assert_soon_after("death", 3 * PROMPTLY);
            });
        }
    }
}

#[test]
fn a_death_reaches_ranks_that_wait_for_others_and_spares_other_teams() {
    for net in Net::ALL {
        Job::new(6, net).dies(4).run(|world| {
            if world.rank() == 4 {
                meet(world, "start");
                pause(50);
                die();
            }
            let others = world.subset(&[0, 1, 2, 3, 5]).unwrap();
            meet(world, "start");
            let pending = world.start(Allreduce::new(vec![1u8; 100_000], Sum));
            assert_lost(world.barrier(), 4);
            assert_lost(pending.and_then(|it| it.wait()).map_err(Error::from), 4);
            assert_fails!(world.start(Bcast::new(vec![0], world.rank())), PeerFailed, "rank 4");
            assert_works(&others, &[0, 1, 2, 3, 5]);
        });
    }
}

#[test]
fn either_end_may_die_in_the_middle_of_a_transfer() {
    for (victim, states) in [(0, SENDING), (1, RECEIVING)] {
        for job in each_way(2) {
            job.dies(victim).run(|world| {
                let mut data = vec![1u8; 64 << 20];
                world.barrier().unwrap();
                meet(world, "connected");
                if world.rank() == victim {
                    strike_at(states, 1, || die());
                }
                assert_lost(world.bcast(&mut data, 0), victim);
                data.fill(7);
                world.context().close().unwrap();
                assert_soon_after("death", 3 * PROMPTLY);
                assert!(data == vec![7; 64 << 20], "the buffer was written after the operation had ended");
            });
        }
    }
}

#[test]
fn a_rank_that_only_sends_learns_of_the_death_too() {
    for net in [Net::Shm, Net::Tcp] {
        Job::new(2, net).dies(1).run(|world| {
            world.barrier().unwrap();
            meet(world, "connected");
            if world.rank() == 1 {
                die();
            }
            let results = std::iter::repeat_with(|| world.bcast(&mut [1u8], 0).inspect(|()| pause(1)));
            assert_lost(results.take(5000).collect::<Result<()>>(), 1);
        });
    }
}

#[test]
fn a_panic_fails_the_others_and_does_not_wait_for_them() {
    for net in Net::ALL {
        let outcome = Job::new(3, net).dies(1).run(|world| {
            let team = world.duplicate().unwrap();
            meet(world, "start");
            if world.rank() == 1 {
                pause(50);
                std::panic::set_hook(Box::new(|_| stamp("death")));
                panic!("on purpose");
            }
            assert_lost(team.barrier(), 1);
            assert!(assert_lost(world.barrier(), 1).to_string().contains("panicked"));
        });
        assert!(outcome.is_none_or(|it| it.statuses[1].code() == Some(101)));
    }
}

#[test]
fn a_rank_that_closes_or_drops_the_team_without_the_call_is_named() {
    for net in Net::ALL {
        // Over TCP, rank 0 has no cause to connect to rank 3, even when it closes.
        Job::new(5, net).run(|world| {
            if world.rank() == 0 {
                drop(world.subset(&[0, 2]));
                stamp("death");
            } else if let 2 | 3 = world.rank() {
                lookup("death");
                pause(100);
                assert_lost(world.subset(&[0, world.rank()]).unwrap().bcast(&mut [0], 0), 0);
            }
        });
    }
}

#[test]
fn a_rank_that_dies_while_joining_fails_the_others() {
    for net in Net::ALL {
        Job::new(3, net).dies(1).run_bare(|rank| {
            if rank == 1 {
                strike_at(&["peers attached"], 1, || die());
            }
            assert_fails!(Context::from_env(), Bootstrap, "rank 1");
            assert_soon_after("death", PROMPTLY);
        });
    }
}

#[test]
fn a_child_process_does_not_hide_its_parents_death() {
    for net in [Net::Shm, Net::Tcp] {
        for (victim, forks) in [(0, true), (1, true), (0, false), (1, false)] {
            Job::new(2, net).dies(victim).run(|world| {
                world.bcast(&mut [0], 0).unwrap();
                world.barrier().unwrap();
                meet(world, "connected");
                if world.rank() != victim {
                    assert_lost(world.barrier(), victim);
                    return assert_works(&world.shrink().unwrap(), &[1 - victim]);
                }
                // The harness ends the children with the rank's process group.
                if !forks {
                    // UCX's connections are marked close-on-exec only within half a second.
                    pause(if net == Net::Tcp && over_ucx() { 600 } else { 0 });
                    mem::forget(Command::new("sleep").arg("20").spawn().unwrap());
                // SAFETY: the child only sleeps and exits.
                } else if unsafe { libc::fork() } == 0 {
                    pause(20_000);
                    // SAFETY: it takes no pointers.
                    unsafe { libc::_exit(0) };
                }
                die();
            });
        }
    }
}
