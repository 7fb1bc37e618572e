//! What a healthy job does: collectives, messages, remote memory, the service worker and closing.

use allhands::{Context, SendTo, Sum, Team, Update};

use crate::assert_fails;
use crate::common::{Net, count, lookup, publish};
use crate::guest::{assert_lanes, has_device, job, job_on};
use crate::model::{Case, Collective};
use crate::strikes::meet;

/// In elements of four bytes: one eager piece, two, and a rendezvous.
const COUNTS: [usize; 3] = [3, 2501, 9001];

fn pattern(len: usize, seed: usize) -> Vec<u32> {
    (0..len).map(|index| (index * 31 + seed) as u32).collect()
}

fn pass_messages_around(world: &Team) {
    let (rank, size) = (world.rank(), world.size());
    let (next, previous) = ((rank + 1) % size, (rank + size - 1) % size);
    for len in COUNTS.into_iter().chain([0, 50_021]) {
        let mut buffer = vec![0; len];
        world.sendrecv(&pattern(len, rank), next, &mut buffer, previous, 1).unwrap();
        assert!(buffer == pattern(len, previous), "{len}");

        // This one arrives before its receive is posted.
        let send = world.start(SendTo::new(pattern(len, rank + 9), next, 2)).unwrap();
        assert_eq!(world.probe(previous, 2).unwrap().bytes, 4 * len);
        assert!(world.recv_vec::<u32>(previous, 2).unwrap().0 == pattern(len, previous + 9), "{len}");
        send.wait().unwrap();
    }
}

fn access_remote_memory(world: &Team) {
    let (rank, size) = (world.rank(), world.size());
    let window = world.window::<u32>(1 + COUNTS[2]).unwrap();
    let next = window.at((rank + 1) % size).unwrap();
    for len in COUNTS {
        let mut buffer = vec![0; len];
        next.put(1, &pattern(len, rank)).unwrap();
        next.get(1, &mut buffer).unwrap();
        assert!(buffer == pattern(len, rank), "{len}");
    }
    let mut previous = [window.at(0).unwrap().atomic(0, Update::Add(1)).unwrap()];
    world.allreduce(&mut previous, Sum).unwrap();
    assert_eq!(previous, [(0..size as u32).sum()]);
}

fn use_everything(world: &Team) {
    for collective in Collective::ALL {
        for count in COUNTS {
            Case { root: 1, ..Case::new(collective, count) }.check(world);
        }
    }
    pass_messages_around(world);
    access_remote_memory(world);
}

#[test]
fn collectives_messages_and_remote_memory_work_and_the_close_is_graceful() {
    if !has_device() {
        return;
    }
    // A third of the longest vector, which is what some algorithms send, is then a rendezvous too.
    job(3).env("ALLHANDS_ZERO_COPY_FROM", "11k").run(|world| {
        use_everything(world);
        assert!(count(world, "ucx_rendezvous") > 0);
        assert_lanes(world);
        world.context().close().unwrap();
        assert_eq!(count(world, "closes_forced"), 0);
    });
}

/// `scripts/rdma` names the older UCX.
#[test]
fn ucx_1_20_and_1_22_work_together_over_verbs_and_are_refused_over_tcp() {
    if !has_device() {
        return;
    }
    let mixed = || job(2).rank_env(0, "ALLHANDS_UCX_PATH", std::env::var("OLDER_UCX").unwrap());
    mixed().run(|world| {
        use_everything(world);
        assert_lanes(world);
    });
    // This also shows that the ranks have loaded those versions.
    mixed().env("UCX_NET_DEVICES", "lo").run_bare(|_| {
        assert_fails!(Context::from_env(), Transport, "1.20", "1.22", "ALLHANDS_UCX_PATH");
    });
}

/// Ranks 1 and 2 share memory.
#[test]
fn the_service_worker_sets_up_teams_beside_shared_memory() {
    if !has_device() {
        return;
    }
    job_on(3, Net::Mixed).choosing_network().env("ALLHANDS_SERVICE_WORKER", "on").run(|world| {
        let team = world.split(0, 0).unwrap();
        COUNTS.into_iter().for_each(|count| Case::new(Collective::Alltoall, count).check(&team));
        assert!(world.rank() != 0 || count(world, "service_messages") > 0);
        assert_lanes(world);
    });
}

#[test]
fn without_a_channel_the_close_is_forced_and_loses_nothing() {
    if !has_device() {
        return;
    }
    job(2).run_bare(|rank| {
        let context = Context::builder().without_oob().build().unwrap();
        publish(&format!("address-{rank}"), context.address());
        let team = context.team_from_addresses(&["address-0", "address-1"].map(lookup)).unwrap();
        Case::new(Collective::Alltoall, COUNTS[2]).check(&team);
        assert_lanes(&team);
        meet(&team, "connected");
        if rank == 0 {
            team.send(&pattern(COUNTS[0], 5), 1, 0).unwrap();
            context.close().unwrap();
            assert_eq!(count(&team, "closes_forced"), 1);
            return publish("closed", "");
        }
        lookup("closed");
        assert_eq!(team.recv_vec::<u32>(0, 0).unwrap().0, pattern(COUNTS[0], 5));
        context.close().unwrap();
    });
}
