//! Making teams, and keeping them apart.

use std::time::Duration;

use allhands::{Bcast, Context, Sum, Team, Threads, Transport};

use crate::assert_fails;
use crate::common::{Job, Net, count, descriptors, kibibytes, lookup, publish};
use crate::model::{Case, Collective};

/// Asserts the team's world ranks, both as it tells them and as its members do.
fn assert_members(team: &Team, wanted: &[usize]) {
    let mut told = vec![0; team.size()];
    team.allgather(&[team.context().world().rank()], &mut told).unwrap();
    assert_eq!(told, wanted);
    assert!((0..=team.size()).all(|rank| team.world_rank(rank) == wanted.get(rank).copied()));
}

#[test]
fn teams_are_derived_without_the_out_of_band_channel() {
    for net in Net::ALL {
        Job::new(6, net).run(|world| {
            let (rank, before) = (world.rank(), count(world, "oob_bytes"));
            let half = world.split(rank % 2, [usize::MAX, 7, 0, 7, 1, 3][rank]).unwrap();
            assert_members(&half, &[[2, 4, 0], [5, 1, 3]][rank % 2]);
            let part = half.split(half.rank() / 2, 0).unwrap();
            assert_members(&part, [&[0][..], &[5, 1], &[2, 4], &[3], &[2, 4], &[5, 1]][rank]);

            if [4, 0, 3].contains(&rank) {
                assert_members(&world.subset(&[4, 0, 3]).unwrap(), &[4, 0, 3]);
            }
            let (local, neighbours) =
                (world.local().unwrap(), (0..6).filter(|&it| net.host(it) == net.host(rank)));
            assert_members(&local, &neighbours.collect::<Vec<_>>());
            assert!((0..local.size()).all(|peer| !matches!(
                local.transport(peer).unwrap(),
                Transport::Ucx { .. } | Transport::Tcp { .. }
            )));
            for collective in Collective::ALL {
                [&half, &part, &local].into_iter().for_each(|team| Case::new(collective, 5).check(team));
            }
            assert_eq!(count(world, "oob_bytes"), before);
        });
    }
}

#[test]
fn a_new_team_never_takes_a_dead_teams_message() {
    let recipes: [fn(&Team) -> allhands::Result<Team>; 3] =
        [Team::duplicate, |world| world.subset(&[0, 1]), |world| world.split(0, 0)];
    for net in [Net::Shm, Net::Tcp] {
        Job::new(2, net).run(|world| {
            for recipe in recipes {
                let dead = recipe(world).unwrap();
                if world.rank() == 0 {
                    drop(dead.start(Bcast::new(vec![111], 0)).unwrap());
                }
                world.barrier().unwrap();
                dead.revoke("it is replaced");
                drop(dead);
                let mut value = [[222], [0]][world.rank()];
                recipe(world).unwrap().bcast(&mut value, 0).unwrap();
                assert_eq!(value, [222]);
            }
        });
    }
}

#[test]
fn threads_share_a_context_with_a_team_each() {
    for net in Net::ALL {
        Job::new(3, net).run(|world| {
            std::thread::scope(|threads| {
                for length in [2, 10, 9001] {
                    let team = world.duplicate().unwrap();
                    threads.spawn(move || {
                        for collective in Collective::ALL.repeat(3) {
                            Case { root: length % 3, ..Case::new(collective, length) }.check(&team);
                        }
                    });
                }
            });
        });
    }
}

#[test]
fn a_team_keeps_its_context_alive_unless_that_is_closed() {
    Job::new(2, Net::Shm).run_bare(|_| {
        let team = Context::from_env().unwrap().world().duplicate().unwrap();
        Case::new(Collective::Allreduce, 3).check(&team);
        team.context().close().unwrap();
        assert_fails!(team.barrier(), Closed, "after its context was closed");
        team.context().close().unwrap();
    });
}

#[test]
fn teams_and_contexts_that_come_and_go_leave_nothing_behind() {
    let resident = || kibibytes("/proc/self/status", "VmRSS:") << 10;
    Job::new(2, Net::Shm).run(|world| {
        let churn = || (0..10_000).for_each(|_| world.duplicate().unwrap().allreduce(&mut [1], Sum).unwrap());
        churn();
        let before = resident();
        churn();
        assert!(resident() < before + (1 << 20), "it grew from {before} to {} bytes", resident());
    });
    for net in [Net::Shm, Net::Tcp] {
        Job::new(2, net).run_bare(|_| {
            let cycle = || {
                Context::from_env().unwrap().world().barrier().unwrap();
                descriptors()
            };
            let first = cycle();
            assert_eq!([(); 10].map(|()| cycle())[9], first);
        });
    }
}

#[test]
fn a_timeout_belongs_to_its_team() {
    Job::new(2, Net::Shm).run(|world| {
        let team = world.duplicate().unwrap();
        if world.rank() == 0 {
            team.set_timeout(Some(Duration::from_millis(50)));
            assert_fails!(team.barrier(), Timeout, "rank 1");
            publish("expired", "");
        }
        lookup("expired");
        world.barrier().unwrap();
    });
}

#[test]
fn contexts_with_no_channel_form_teams_from_addresses() {
    for net in Net::ALL {
        Job::new(4, net).run_bare(|rank| {
            let context = Context::builder().without_oob().build().unwrap();
            assert_eq!(context.world().size(), 1);
            publish(&format!("address-{rank}"), context.address());
            for members in
                [&[0, 1, 2, 3][..], &[3, 1, 0], &[3, 1, 0]].into_iter().filter(|it| it.contains(&rank))
            {
                let addresses: Vec<_> =
                    members.iter().map(|rank| lookup(&format!("address-{rank}"))).collect();
                let team = context.team_from_addresses(&addresses).unwrap();
                assert_eq!((members[team.rank()], team.size()), (rank, members.len()));
                if members.len() == 4 {
                    net.assert_connects(&team);
                }
                Collective::ALL.into_iter().for_each(|collective| Case::new(collective, 300).check(&team));
            }
            context.close().unwrap();
        });
    }
}

#[test]
fn a_team_may_have_a_channel_of_its_own() {
    for net in [Net::Shm, Net::Tcp] {
        Job::new(1, net).run_bare(|_| {
            std::thread::scope(|threads| {
                for mut channel in Threads::group(3) {
                    threads.spawn(move || {
                        let team =
                            Context::builder().without_oob().build().unwrap().team_from_oob(&mut channel);
                        drop(channel);
                        let team = team.unwrap();
                        Case::new(Collective::Alltoall, 300).check(&team);
                        net.assert_connects(&team);
                    });
                }
            });
        });
    }
}

#[test]
fn a_job_of_threads_reports_the_cause_and_not_its_consequences() {
    Job::new(1, Net::Shm).run_bare(|_| {
        let outcome = allhands::threads(3, |world| match world.rank() {
            2 => world.subset(&[7]).map(drop),
            _ => world.barrier(),
        });
        assert_fails!(outcome, InvalidArgument, "no rank 7");
        let panicking = |world: &Team| if world.rank() == 1 { panic!("on purpose") } else { world.barrier() };
        let panic = std::panic::catch_unwind(|| allhands::threads(3, panicking)).unwrap_err();
        assert_eq!(panic.downcast_ref(), Some(&"on purpose"));
        assert_fails!(allhands::threads(0, Team::barrier), InvalidArgument, "at least one");
    });
}
