//! Which transport ranks choose between hosts, and what only the one over sockets offers.

use allhands::{Context, Team, Transport};

use crate::assert_fails;
use crate::common::{Job, Net, count, lookup, publish, skip};
use crate::model::{Case, Collective};
use crate::namespaces::{Hosts, NEEDS};

fn automatic() -> Job {
    Job::new(2, Net::Tcp).choosing_network().env("ALLHANDS_UCX_PATH", "")
}

#[track_caller]
fn assert_chosen(world: &Team, name: &str, reason: &str) {
    Case::new(Collective::Allreduce, 3).check(world);
    let network = world.context().network().unwrap();
    assert!(network.name == name && network.reason.contains(reason), "{network}");
    let is_ucx = matches!(world.transport(1 - world.rank()).unwrap(), Transport::Ucx { .. });
    assert_eq!((is_ucx, count(world, "ucx_messages") > 0), (name == "ucx", name == "ucx"));
}

#[test]
fn several_hosts_need_no_ucx() {
    Job::new(3, Net::Mixed).choosing_network().env("ALLHANDS_UCX_PATH", "none").run(|world| {
        Collective::ALL.into_iter().for_each(|collective| Case::new(collective, 30_000).check(world));
        assert!(count(world, "tcp_started") == 1 && count(world, "ucx_started") == 0);
        assert!(!std::fs::read_to_string("/proc/self/maps").unwrap().contains("libucs"));
    });
}

#[test]
fn one_rank_that_asks_for_ucx_decides_for_all_unless_the_network_is_named() {
    for (name, value) in [("UCX_TLS", "tcp"), ("ALLHANDS_TRANSPORTS", "tcp"), ("ALLHANDS_ZERO_COPY", "off")] {
        automatic().rank_env(1, name, value).run(|world| {
            assert_chosen(world, "ucx", if world.rank() == 1 { name } else { "rank 1" });
        });
    }
    let job = automatic().env("UCX_TLS", "tcp").env("ALLHANDS_NETWORK", "tcp");
    job.run(|world| assert_chosen(world, "tcp", "ALLHANDS_NETWORK"));
    Job::new(2, Net::Shm).run(|world| assert_eq!(world.context().network(), None));
}

#[test]
fn ucx_is_chosen_only_if_all_hosts_have_an_rdma_device() {
    if Hosts::new("").is_none() {
        return skip(NEEDS);
    }
    // Each rank sees a folder of device classes that has loopback and what the test puts there.
    let with = |devices| {
        format!(
            "lo=$(readlink -f /sys/class/net/lo); mount -t tmpfs none /sys/class; \
             mkdir -p /sys/class/net /sys/class/infiniband/{devices}; ln -s $lo /sys/class/net; exec \"$@\""
        )
    };
    for (devices, name, reason) in [(["a", "b"], "ucx", "all hosts"), (["a", ""], "tcp", "rank 1")] {
        let wrap = |job: Job, rank: usize| {
            job.wrap(
                rank,
                &["unshare", "--map-root-user", "--mount", "sh", "-ec", &with(devices[rank]), "sh"],
            )
        };
        (0..2).fold(automatic(), wrap).run(|world| assert_chosen(world, name, reason));
    }
}

#[test]
fn ranks_that_name_different_networks_all_fail() {
    let job = || Job::new(2, Net::Tcp).env("ALLHANDS_NETWORK", "tcp").rank_env(1, "ALLHANDS_NETWORK", "ucx");
    job().run_bare(|_| assert_fails!(Context::from_env(), Settings, "ALLHANDS_NETWORK"));
    job().run_bare(|rank| {
        let context = Context::builder().without_oob().build().unwrap();
        publish(&format!("address-{rank}"), context.address());
        let addresses = ["address-0", "address-1"].map(lookup);
        assert_fails!(context.team_from_addresses(&addresses), Settings, "ALLHANDS_NETWORK");
    });
}

#[test]
fn long_messages_are_read_straight_into_their_buffers() {
    Job::new(2, Net::Tcp).env("ALLHANDS_NETWORK", "tcp").run(|world| {
        // These exceed the window, so that most of each is sent after its receive was posted.
        let mut bytes = vec![world.rank() as u8 + 1; 16 << 20];
        world.bcast(&mut bytes, 0).unwrap();
        match world.rank() {
            0 => drop(world.recv(&mut bytes, 1, 7).unwrap()),
            _ => world.send(&bytes, 0, 7).unwrap(),
        }
        assert!(bytes == vec![1; 16 << 20] && count(world, "tcp_direct_reads") > 32);
    });
}

#[test]
fn a_firewall_need_only_admit_the_range_of_ports() {
    let rules = "nft add table inet wall; nft add chain inet wall in '{ type filter hook input priority 0; }'; \
                 nft add rule inet wall in iifname cable tcp flags == syn tcp dport != '{ 7700, 7800-7802 }' drop";
    let Some(hosts) = Hosts::new(rules) else { return skip(NEEDS) };
    let job = hosts.job().env("ALLHANDS_NETWORK", "tcp").env("ALLHANDS_PEER_TIMEOUT", "3s");
    job.env("ALLHANDS_PORTS", "7800-7802").run(|world| Case::new(Collective::Alltoall, 10_000).check(world));
    let job = hosts.job().env("ALLHANDS_NETWORK", "tcp").env("ALLHANDS_PORTS", "7800-7801");
    job.run_bare(|_| assert_fails!(Context::from_env(), Transport, "ALLHANDS_PORTS"));
}

#[test]
fn a_warning_that_ranks_share_is_printed_once() {
    let job = Job::new(4, Net::Tcp).env("ALLHANDS_NETWORK", "ucx").env("UCX_ZCOPY_THRESH", "16m");
    let job = job.rank_env(0, "ALLHANDS_LOG", "off").rank_env(3, "UCX_TCP_KEEPCNT", 9);
    let Some(outcome) = job.run(|world| world.barrier().unwrap()) else { return };
    let counts = |name| outcome.outputs.iter().map(|output| output.matches(name).count()).collect::<Vec<_>>();
    assert_eq!([counts("UCX_ZCOPY_THRESH"), counts("UCX_TCP_KEEPCNT")], [[0, 1, 0, 0], [0, 0, 0, 1]]);
}
