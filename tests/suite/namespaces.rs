//! Hosts that are network namespaces, joined by a virtual cable.

use std::process::Command;
use std::time::Duration;

use allhands::{Context, Error, Sum, Transport};

use crate::common::{Job, Net, Processes, is_parent, skip};
use crate::model::{Case, Collective};

/// The host of each rank.
const PLACES: [usize; 5] = [0, 1, 1, 0, 1];

/// Two namespaces that reach each other and nothing else. They last as long as this value.
#[derive(Default)]
pub struct Hosts {
    ids: [String; 2],
    _holders: Option<(Processes, tempfile::TempDir)>,
}

impl Hosts {
    /// `None` if the system does not allow it. The ranks themselves get a stand-in.
    pub fn new(script: &str) -> Option<Self> {
        const UNSHARE: [&str; 4] = ["--user", "--map-root-user", "--net", "--mount"];
        // UCX finds devices in sysfs, which shows those of the namespace that it was mounted in.
        const SYSFS: &str = "mount -t sysfs sysfs /sys";
        if !is_parent() {
            return Some(Self::default());
        }
        let probe = format!("{SYSFS} && ip link add type veth");
        let probe = Command::new("unshare").args(UNSHARE).args(["sh", "-c", &probe]).output();
        probe.ok().filter(|it| it.status.success())?;

        let folder = tempfile::tempdir().unwrap();
        let mut holders = Processes::new(folder.path());
        let mut hold = |command: &mut Command| {
            let id = holders.spawn(command.args(["sleep", "600"])).to_string();
            let is_ready = |_| {
                std::thread::sleep(Duration::from_millis(5));
                std::fs::read_to_string(format!("/proc/{id}/comm")).unwrap() == "sleep\n"
            };
            assert!((0..6000).any(is_ready), "{command:?} made no namespace");
            id
        };
        let first = hold(Command::new("unshare").args(UNSHARE));
        let second = hold(
            Command::new("nsenter").args(&Self::entrance(&first)[1..]).args(["unshare", "--net", "--mount"]),
        );
        let hosts = Self { ids: [first, second], _holders: Some((holders, folder)) };
        hosts.shell(0, &format!("ip link add cable type veth peer name cable netns {}", hosts.ids[1]));
        for host in 0..2 {
            let address = format!("ip address add 10.77.0.{}/24 dev cable", host + 1);
            hosts.shell(
                host,
                &format!("{SYSFS}; {address}; ip link set lo up; ip link set cable up; {script}"),
            );
        }
        // UCX passes over a link whose carrier the kernel has yet to notice.
        let wait = "for _ in $(seq 600); do ip link show cable | grep -q 'state UP' && exit; sleep 0.05; done; false";
        (0..2).for_each(|host| hosts.shell(host, wait));
        Some(hosts)
    }

    fn entrance(id: &str) -> [&str; 7] {
        ["nsenter", "--preserve-credentials", "--user", "--net", "--mount", "--target", id]
    }

    fn shell(&self, host: usize, script: &str) {
        let output = Command::new("nsenter")
            .args(&Self::entrance(&self.ids[host])[1..])
            .args(["sh", "-ec", script])
            .output();
        assert!(output.as_ref().unwrap().status.success(), "{script}: {output:?}");
    }

    /// Nothing tells the ranks which of them share a host, or which device to use.
    pub fn job(&self) -> Job {
        let job =
            Job::new(PLACES.len(), Net::Shm).env("UCX_NET_DEVICES", "").env("ALLHANDS_LAUNCHER_PID", "");
        let job = job.env("ALLHANDS_RENDEZVOUS", "10.77.0.1:7700");
        PLACES
            .iter()
            .enumerate()
            .fold(job, |job, (rank, &host)| job.wrap(rank, &Self::entrance(&self.ids[host])))
    }
}

pub const NEEDS: &str = "it needs iproute2, and the right to make user and network namespaces";

#[test]
fn every_collective_crosses_a_cable() {
    let Some(hosts) = Hosts::new("") else { return skip(NEEDS) };
    hosts.job().run(|world| {
        for team in [world, &world.tuned("@hier").unwrap()] {
            for collective in Collective::ALL {
                [3, 50_021]
                    .into_iter()
                    .for_each(|count| Case { root: 2, ..Case::new(collective, count) }.check(team));
            }
        }
        for peer in (0..world.size()).filter(|&peer| peer != world.rank()) {
            match (world.transport(peer).unwrap(), PLACES[peer] == PLACES[world.rank()]) {
                (Transport::SharedMemory { .. }, true) => {}
                (Transport::Ucx { lanes: Some(lanes), .. }, false) if lanes.contains("cable") => {}
                (Transport::Tcp { device: Some(device), .. }, false) if device == "cable" => {}
                other => panic!("rank {peer}: {other:?}"),
            }
        }
    });
}

#[test]
fn a_bridge_that_leads_nowhere_is_avoided_or_named() {
    let bridge = "ip link add bridge0 type bridge; ip link add stub type veth peer name end; \
                  ip link set stub master bridge0; ip address add 172.17.0.1/16 dev bridge0; \
                  for link in bridge0 stub end; do ip link set $link up; done";
    let Some(hosts) = Hosts::new(bridge) else { return skip(NEEDS) };
    hosts.job().env("ALLHANDS_PEER_TIMEOUT", "3s").run_bare(|_| {
        let mut values = vec![1u32; 1 << 18];
        match Context::from_env().and_then(|context| context.world().allreduce(&mut values, Sum)) {
            Ok(()) => assert!(values == vec![5; 1 << 18]),
            Err(error @ (Error::Transport { .. } | Error::PeerFailed { .. })) => {
                assert!(["bridge0", "DEVICES"].iter().all(|it| error.to_string().contains(it)), "{error}");
            }
            Err(other) => panic!("{other}"),
        }
    });
}
