//! Requests may be waited for in any order, dropped, forgotten or unwound past.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Arc, mpsc};

use allhands::*;

use crate::assert_fails;
use crate::common::{Job, Net, lookup, publish};

const LONG: usize = 1 << 20;

/// Runs `early` on rank 0 before rank 1 does anything, and then `late` on rank 1.
fn one_then_the_other(world: &Team, name: &str, early: impl FnOnce(), late: impl FnOnce()) {
    if world.rank() == 0 {
        early();
        publish(name, "");
    } else {
        lookup(name);
        late();
    }
}

/// A buffer that tells what it held when it was dropped.
struct ReportsOnDrop(Vec<u8>, mpsc::Sender<Vec<u8>>);

// SAFETY: the elements are in a vector that only this value reaches.
unsafe impl Buffer for ReportsOnDrop {
    type Element = u8;

    fn elements(&self) -> &[u8] {
        &self.0
    }
}

// SAFETY: as above.
unsafe impl BufferMut for ReportsOnDrop {
    fn elements_mut(&mut self) -> &mut [u8] {
        &mut self.0
    }
}

impl Drop for ReportsOnDrop {
    fn drop(&mut self) {
        self.1.send(std::mem::take(&mut self.0)).expect("nobody listens");
    }
}

#[test]
fn handles_and_owned_requests_may_cross_threads() {
    fn shared<T: Send + Sync + 'static>() {}
    shared::<Context>();
    shared::<Team>();
    shared::<Failed<Vec<f32>>>();
    shared::<Request<Allreduce<Vec<f32>, Sum>>>();
    shared::<Persistent<Allreduce<Vec<f32>, Sum>>>();
    Job::new(2, Net::Shm).run(|world| {
        let buffers = (Arc::<[u8]>::from([1, 2]), Box::<[u8]>::from([0, 0]));
        let request = world.start(Allreduce::new(buffers, Sum)).unwrap();
        assert_eq!(*std::thread::spawn(|| request.wait()).join().unwrap().unwrap().1, [2, 4]);
    });
}

#[test]
fn a_dropped_request_runs_on_and_keeps_its_buffer_until_the_end() {
    for net in [Net::Shm, Net::Tcp] {
        Job::new(2, net).run(|world| {
            let (sender, dropped) = mpsc::channel();
            let bcast = || Bcast::new(ReportsOnDrop(vec![0; LONG], sender.clone()), 1);
            let abandon = || {
                drop(world.start(bcast()).unwrap());
                world.prepare(bcast()).unwrap().start().unwrap();
                std::mem::forget(world.start(bcast()).unwrap());
                assert!(dropped.try_recv().is_err());
            };
            let send = || (0..3).for_each(|_| world.bcast(&mut vec![7u8; LONG], 1).unwrap());
            one_then_the_other(world, "abandoned", abandon, send);
            // This rank makes no further call, so the progress thread does it all.
            assert!(world.rank() == 1 || dropped.iter().take(2).all(|held| held == vec![7; LONG]));
        });
    }
}

#[test]
fn a_scope_waits_for_dropped_and_forgotten_requests() {
    for net in [Net::Shm, Net::Tcp] {
        Job::new(2, net).run(|world| {
            if world.rank() == 1 {
                lookup("abandoned");
                return (0..3).for_each(|_| world.bcast(&mut vec![7u8; LONG], 1).unwrap());
            }
            let (sender, owned) = mpsc::channel();
            let (mut dropped, mut forgotten) = (vec![0u8; LONG], vec![0u8; LONG]);
            let outcome = world.scope(|s| {
                drop(s.start(Bcast::new(&mut dropped, 1))?);
                drop(s.start(Bcast::new(ReportsOnDrop(vec![0; LONG], sender), 1))?);
                std::mem::forget(s.start(Bcast::new(&mut forgotten, 1))?);
                publish("abandoned", "");
                Ok(())
            });
            outcome.unwrap();
            assert!([dropped, forgotten, owned.try_recv().unwrap()].iter().all(|it| *it == vec![7; LONG]));
        });
    }
}

#[test]
fn a_scope_reports_a_failure_that_nobody_waited_for() {
    Job::new(2, Net::Shm).run(|world| {
        let team = world.duplicate().unwrap();
        if world.rank() == 1 {
            lookup("started");
            return team.revoke("enough");
        }
        let outcome = team.scope(|s| s.start(Barrier::new()).map(|_| publish("started", "")));
        assert_fails!(outcome, Revoked, "rank 1", "enough");
    });
}

#[test]
fn a_panic_in_a_scope_revokes_the_team_and_frees_the_buffer() {
    for net in [Net::Shm, Net::Tcp] {
        Job::new(2, net).run(|world| {
            let (team, mut buffer) = (world.duplicate().unwrap(), vec![0u8; LONG]);
            let panic = || {
                let body = || {
                    team.scope::<()>(|s| {
                        std::mem::forget(s.start(Bcast::new(&mut buffer, 1))?);
                        panic!("on purpose")
                    })
                };
                assert_eq!(
                    catch_unwind(AssertUnwindSafe(body)).unwrap_err().downcast_ref(),
                    Some(&"on purpose")
                );
            };
            let send = || {
                let outcome = team.bcast(&mut vec![7u8; LONG], 1).and_then(|()| team.barrier());
                assert_fails!(outcome, PeerFailed, "rank 0 panicked");
            };
            one_then_the_other(world, "caught", panic, send);
            world.barrier().unwrap();
            assert!(buffer == vec![0; LONG]);
        });
    }
}

#[test]
fn a_buffer_whose_destructor_panics_disturbs_no_other_call() {
    Job::new(2, Net::Shm).run(|world| {
        let send = || world.bcast(&mut [7u8], 1).unwrap();
        let abandon = || drop(world.start(Bcast::new(ReportsOnDrop(vec![0], mpsc::channel().0), 1)).unwrap());
        one_then_the_other(world, "abandoned", abandon, send);
        assert!(world.run(Allreduce::new(vec![1u8; LONG], Sum)).unwrap() == vec![2; LONG]);
    });
}

#[test]
fn a_failure_hands_owned_buffers_back() {
    Job::new(2, Net::Shm).run(|world| {
        let team = world.duplicate().unwrap();
        let give_up = || {
            let request = team.start(Allreduce::new((vec![1, 2], vec![0; 2]), Sum)).unwrap();
            let mut step = team.prepare(Bcast::new(vec![3], 1)).unwrap();
            assert_fails!(step.wait(), InvalidArgument, "start it first");
            step.start().unwrap();
            team.revoke("enough");
            let failed = request.wait().unwrap_err();
            assert_eq!(failed.buffers.0, [1, 2]);
            assert_fails!(Err::<(), _>(failed), Revoked, "enough");
            assert_fails!(step.wait(), Revoked);
            assert_fails!(step.start(), Revoked);
            assert_eq!(step.into_buffers(), [3]);
            assert_eq!(team.start(Bcast::new(vec![4], 0)).unwrap_err().buffers, [4]);
        };
        one_then_the_other(world, "revoked", give_up, || assert_fails!(team.barrier(), Revoked, "enough"));
    });
}

#[test]
fn requests_of_all_kinds_are_waited_for_together() {
    for net in [Net::Shm, Net::Tcp] {
        Job::new(2, net).run(|world| {
            let teams = [(); 3].map(|()| world.duplicate().unwrap());
            if world.rank() == 1 {
                for index in [2, 0, 1] {
                    lookup(&format!("send-{index}"));
                    teams[index].bcast(&mut [index + 10], 1).unwrap();
                }
                return;
            }
            let mut borrowed = [0usize];
            let outcome = teams[0].scope(|s| {
                let mut scoped = s.start(Bcast::new(&mut borrowed, 1))?;
                let mut owned = teams[1].start(Bcast::new(vec![0usize], 1))?;
                let mut step = teams[2].prepare(Bcast::new(vec![0usize], 1))?;
                step.start()?;
                assert!(!scoped.test() && !owned.test() && !step.test());
                let mut all: [&mut dyn Pending; 3] = [&mut scoped, &mut owned, &mut step];
                for index in [2, 0] {
                    publish(&format!("send-{index}"), "");
                    assert_eq!(wait_any(&mut all[..=index.max(1)]), Some(index));
                }
                publish("send-1", "");
                wait_all(&mut all)?;
                assert_eq!(wait_any(&mut all[..0]), None);
                assert!(scoped.test() && owned.test() && step.test());
                Ok([scoped.wait()?[0], owned.wait()?[0], step.buffers()[0]])
            });
            assert_eq!(outcome.unwrap(), [10, 11, 12]);
        });
    }
}

#[test]
fn many_operations_are_waited_for_in_any_order() {
    for net in Net::ALL {
        // The calls' numbers wrap half way.
        Job::new(3, net).env("ALLHANDS_FIRST_SEQUENCE", u32::MAX - 150).run(|world| {
            let length = |call: usize| [1, 300, 20_000][call % 3];
            let start = |call| (call, world.start(Allreduce::new(vec![call; length(call)], Sum)).unwrap());
            let mut requests: Vec<_> = (0..300).map(start).collect();
            while !requests.is_empty() {
                let (call, request) =
                    requests.swap_remove([0, requests.len() - 1, requests.len() / 2][world.rank()]);
                assert!(request.wait().unwrap() == vec![3 * call; length(call)]);
            }
        });
    }
}

#[test]
fn two_oversized_operations_on_two_teams_finish_in_either_order() {
    for (net, single_copy) in [(Net::Shm, "on"), (Net::Shm, "off"), (Net::Tcp, "on")] {
        Job::new(2, net).env("ALLHANDS_SINGLE_COPY", single_copy).run(|world| {
            let teams = [(); 2].map(|()| world.duplicate().unwrap());
            let sum = |team: usize| Allreduce::new(vec![team as u32 + 1; 6 << 20], Sum);
            let assert_sums =
                |team: usize, sums: Vec<u32>| assert!(sums == vec![2 * team as u32 + 2; 6 << 20]);
            for order in [[0, 1], [1, 0]] {
                // One rank starts both. The other does not even start its second before its first has ended.
                if world.rank() == 0 {
                    let requests = [0, 1].map(|team| teams[team].start(sum(team)).unwrap());
                    requests
                        .into_iter()
                        .enumerate()
                        .for_each(|(team, it)| assert_sums(team, it.wait().unwrap()));
                } else {
                    order.into_iter().for_each(|team| assert_sums(team, teams[team].run(sum(team)).unwrap()));
                }
            }
        });
    }
}

#[test]
fn an_operation_advances_while_its_rank_is_away() {
    for net in Net::ALL {
        Job::new(3, net).run(|world| {
            let request = world.start(Allreduce::new(vec![1u32; 3 * LONG], Sum)).unwrap();
            if world.rank() != 0 {
                lookup("ended");
            }
            assert!(request.wait().unwrap() == vec![3; 3 * LONG]);
            publish("ended", "");
        });
    }
}
