//! When endpoints and connections are made, where they are kept, and how they close.

use std::time::{Duration, Instant};

use allhands::{Barrier, Context, Sum, Team, Transport};

use crate::common::{
    Job, Net, by_network, count, descriptors, lookup, over_ucx, publish, shared_file, wait_until,
};
use crate::failures::strikes::{meet, on_fail_points};
use crate::model::{Case, Collective};

/// Closes the context, and returns whether this is rank 0. The others keep their endpoints until it is done, since
/// it would otherwise find some of its own gone, and have fewer to close.
fn close_rank_0_first(world: &Team) -> bool {
    let is_first = world.rank() == 0;
    let reach = move |state| {
        if state == "barrier passed" && !is_first {
            lookup("closed");
        }
    };
    on_fail_points(reach);
    world.context().close().unwrap();
    publish("closed", "");
    is_first
}

fn endpoints(team: &Team) -> u64 {
    count(team, by_network("endpoints", "tcp_connections"))
}

/// Waits for this many. A socket counts only once its handshake is over.
fn assert_endpoints(team: &Team, expected: u64) {
    wait_until(|| over_ucx() || endpoints(team) >= expected);
    assert_eq!(endpoints(team), expected);
}

pub fn team_from_addresses(rank: usize, size: usize) -> Team {
    let context = Context::builder().without_oob().build().unwrap();
    publish(&format!("address-{rank}"), context.address());
    let addresses: Vec<_> = (0..size).map(|rank| lookup(&format!("address-{rank}"))).collect();
    context.team_from_addresses(&addresses).unwrap()
}

#[test]
fn there_are_none_after_creation_and_few_after_a_barrier() {
    for size in [8, 16, 32] {
        Job::new(size, Net::Tcp).run(|world| {
            assert_eq!(endpoints(world), 0);
            let (open, exchanged) = (descriptors(), count(world, "oob_bytes"));
            assert!(open < 40, "{open} descriptors are open among {size} ranks");
            assert!((1..1024 * size as u64).contains(&exchanged), "{size} ranks exchanged {exchanged} bytes");
            meet(world, "counted");
            world.barrier().unwrap();
            // In each round a rank may talk to one peer and hear from another.
            let endpoints = endpoints(world);
            let algorithm = world.last_algorithm().unwrap();
            assert!((1..=2 * u64::from(size.ilog2())).contains(&endpoints), "{endpoints} after {algorithm}");
            // Either end may connect, and a slow answer adds a connection that watches the peer.
            assert!(descriptors() <= open + 8 + 4 * endpoints as usize, "{} after {open}", descriptors());
            assert_eq!(count(world, "oob_bytes"), exchanged);
            meet(world, "counted-again");
        });
    }
}

#[test]
fn only_teams_below_the_limit_preconnect() {
    Job::new(4, Net::Tcp).env("ALLHANDS_PRECONNECT", 5).run(|world| {
        assert_endpoints(world, 3);
        meet(world, "counted");
    });
    Job::new(4, Net::Tcp).env("ALLHANDS_PRECONNECT", 4).run(|world| {
        assert_eq!(endpoints(world), 0);
        meet(world, "counted");
        let pair = world.subset(&[world.rank() & 2, world.rank() | 1]).unwrap();
        assert_endpoints(&pair, 1);
        meet(world, "counted-again");
    });
}

#[test]
fn sockets_are_closed_gracefully_with_a_channel_and_by_force_without() {
    for has_channel in [true, false] {
        Job::new(4, Net::Tcp).env("ALLHANDS_NETWORK", "tcp").run_bare(|rank| {
            let team =
                if has_channel { Context::from_env().unwrap().world() } else { team_from_addresses(rank, 4) };
            Case::new(Collective::Alltoall, 10_000).check(&team);
            meet(&team, "done");
            if close_rank_0_first(&team) {
                let counts = ["tcp_closes_started", "tcp_closes_forced"].map(|name| count(&team, name));
                assert_eq!(counts, [3, if has_channel { 0 } else { 3 }]);
            }
        });
    }
}

#[test]
fn with_a_channel_they_are_kept_by_rank_and_closed_gracefully_at_once() {
    Job::new(4, Net::Tcp).env("ALLHANDS_NETWORK", "ucx").run(|world| {
        Case::new(Collective::Alltoall, 10_000).check(world);
        let next = world.transport((world.rank() + 1) % 4).unwrap();
        assert!(
            matches!(&next, Transport::Ucx { lanes: Some(lanes), .. } if lanes.contains("tcp")),
            "{next:?}"
        );
        if close_rank_0_first(world) {
            let names =
                ["endpoints_by_rank", "closes_started", "closes_started_before_first_wait", "closes_forced"];
            assert_eq!(names.map(|name| count(world, name)), [1, 3, 3, 0]);
        }
        assert_eq!(count(world, "closes_forced"), 0);
    });
}

#[test]
fn without_a_channel_they_are_kept_by_hash_and_closed_by_force_at_once() {
    Job::new(4, Net::Tcp).env("ALLHANDS_NETWORK", "ucx").run_bare(|rank| {
        let team = team_from_addresses(rank, 4);
        Case::new(Collective::Alltoall, 10_000).check(&team);
        meet(&team, "done");
        // The others are still there when rank 0 closes.
        if rank != 0 {
            lookup("closed");
        }
        team.context().close().unwrap();
        publish("closed", "");
        let names =
            ["endpoints_by_rank", "closes_started", "closes_started_before_first_wait", "closes_forced"];
        assert!(
            rank != 0 || names.map(|name| count(&team, name)) == [0, 3, 3, 3],
            "{:?}",
            team.context().statistics()
        );
    });
}

#[test]
fn a_fin_does_not_overtake_what_the_service_worker_carries() {
    let job = Job::new(2, Net::Tcp).choosing_network().env("ALLHANDS_SERVICE_WORKER", "on");
    job.env("ALLHANDS_SERVICE_THROTTLE", 1_000_000).run_bare(|rank| {
        for _ in 0..20 {
            let context = Context::from_env().unwrap();
            let world = context.world();
            world.split(0, 0).unwrap();
            world.barrier().unwrap();
            // Rank 1 falls asleep, and so attends to both workers. Rank 0 stays awake, and so attends to one.
            let start = Instant::now();
            while rank == 0 && start.elapsed() < Duration::from_millis(5) {
                context.statistics();
            }
            assert_eq!(world.split(0, 0).unwrap().size(), 2);
            context.close().unwrap();
        }
    });
}

#[test]
fn the_service_worker_sets_up_teams_and_is_throttled() {
    let job = Job::new(3, Net::Tcp)
        .choosing_network()
        .env("ALLHANDS_SERVICE_WORKER", "on")
        .env("ALLHANDS_SERVICE_THROTTLE", 20);
    job.env("ALLHANDS_SERVICE_TRANSPORTS", "tcp").env("ALLHANDS_SERVICE_DEVICES", "lo").run(|world| {
        let team = world.split(0, 0).unwrap();
        assert!(count(world, "service_endpoints") > 0 && count(world, "service_messages") > 0);

        let before = count(world, "service_messages");
        (0..200).for_each(|_| team.allreduce(&mut [0], Sum).unwrap());
        assert!(count(world, "service_messages") - before < 100, "it carries data too");

        // A rank that is about to sleep progresses every worker, so this one stays awake.
        if world.rank() != 0 {
            lookup("polled");
        }
        let mut request = team.start(Barrier::new()).unwrap();
        if world.rank() == 0 {
            let counts = || ["ucx_progress_calls", "service_progress_calls"].map(|name| count(world, name));
            let before = counts();
            assert!((0..20_000).all(|_| !request.test()));
            let [calls, service_calls] = std::array::from_fn(|i| counts()[i] - before[i]);
            assert!((calls / 21..calls / 10).contains(&service_calls), "{service_calls} of {calls}");
            publish("polled", "");
        }
        request.wait().unwrap();

        if close_rank_0_first(world) {
            let made = count(world, "endpoints") + count(world, "service_endpoints");
            assert_eq!(count(world, "closes_started_before_first_wait"), made);
        }
        assert_eq!(count(world, "closes_forced"), 0);
    });
    Job::new(3, Net::Tcp).run(|world| {
        world.split(0, 0).unwrap();
        assert_eq!(count(world, "service_endpoints") + count(world, "service_progress_calls"), 0);
    });
}

#[test]
fn what_was_sent_just_before_closing_still_arrives() {
    for (net, length) in [(Net::Shm, 8), (Net::Tcp, 8), (Net::Tcp, 3 << 20), (Net::Tcp, 64 << 20)] {
        Job::new(2, net).run(|world| {
            if world.rank() == 1 {
                std::thread::sleep(Duration::from_millis(200));
            }
            let mut data = vec![world.rank() as u8 + 1; length];
            world.bcast(&mut data, 0).unwrap();
            assert!(data == vec![1; length]);
        });
    }
}

#[test]
fn large_messages_can_go_by_rendezvous_except_on_ucx_1_13() {
    let is_refused = || allhands::discovery::discover().ucx.unwrap().version.starts_with("1.13.");
    let outcome = Job::new(3, Net::Tcp).choosing_network().run_bare(|_| {
        let world = Context::builder().set("ZERO_COPY", "on").build().unwrap().world();
        Collective::ALL.into_iter().for_each(|collective| Case::new(collective, 300_007).check(&world));
        assert_eq!(count(&world, "ucx_rendezvous") == 0, is_refused());
    });
    if let Some(outcome) = outcome {
        assert_eq!(outcome.outputs[0].contains("ALLHANDS_ZERO_COPY=on has no effect"), is_refused());
    }
}

#[test]
fn one_host_needs_no_ucx() {
    Job::new(3, Net::Shm).env("ALLHANDS_UCX_PATH", "none").run(|world| {
        Collective::ALL.into_iter().for_each(|collective| Case::new(collective, 30_000).check(world));
        assert_eq!(count(world, "ucx_started"), 0);
        assert!(!std::fs::read_to_string("/proc/self/maps").unwrap().contains("libucp"));
    });
    Job::new(2, Net::Shm).env("ALLHANDS_UCX_PATH", "none").run_bare(|rank| {
        Case::new(Collective::Allreduce, 3).check(&team_from_addresses(rank, 2));
    });
}

/// Makes a context in a working directory whose `ucx.conf` has this text.
fn world_with_ucx_conf(rank: usize, text: &str) -> Team {
    let folder = shared_file(&format!("directory-{rank}"));
    std::fs::create_dir(&folder).unwrap();
    std::fs::write(folder.join("ucx.conf"), text).unwrap();
    std::env::set_current_dir(folder).unwrap();
    Context::from_env().unwrap().world()
}

#[test]
fn a_ucx_conf_without_shared_memory_switches_ours_off() {
    for text in ["UCX_TLS=tcp\n", "# Site defaults\r\n[all]\r\nUCX_TLS = ^sm ; for now\r\n"] {
        Job::new(2, Net::Shm).choosing_network().run_bare(|rank| {
            let world = world_with_ucx_conf(rank, text);
            Case::new(Collective::Allreduce, 3).check(&world);
            assert!(matches!(world.transport(1 - rank).unwrap(), Transport::Ucx { .. }));
            let cause = allhands::discovery::discover().shared_memory.unwrap_err().to_string();
            assert!(cause.contains("ucx.conf"), "{cause}");
        });
    }
}

#[test]
fn reading_a_ucx_conf_does_not_load_ucx() {
    Job::new(2, Net::Shm).run_bare(|rank| {
        let world = world_with_ucx_conf(rank, "UCX_TLS=^tcp\n");
        Case::new(Collective::Allreduce, 3).check(&world);
        assert!(matches!(world.transport(1 - rank).unwrap(), Transport::SharedMemory { .. }));
        assert!(!std::fs::read_to_string("/proc/self/maps").unwrap().contains("libucs"));
    });
}
