//! Ranks that are killed or stopped, deadlines, and hosts that are cut off.

use std::time::Duration;

use allhands::{Bcast, Error, Result, Sum, Team};
use rustix::event::{PollFd, PollFlags, poll};
use rustix::io::retry_on_intr;
use rustix::process::{Pid, PidfdFlags, Signal, kill_process, pidfd_open};

use crate::assert_fails;
use crate::common::{Job, Outcome, lookup, publish, shared_file};
use crate::guest::{assert_lane, assert_lanes, has_device, job};
use crate::model::{Case, Collective};
use crate::strikes::*;

const LENGTH: usize = 1 << 20;
/// Starts a line of a rank's output that the test shows.
const MEASURED: &str = "measured: ";
const PEER_TIMEOUT: Duration = Duration::from_secs(200);

fn job_with_long_timeout(size: usize) -> Job {
    job(size).env("ALLHANDS_PEER_TIMEOUT", PEER_TIMEOUT.as_secs())
}

/// Makes the endpoints for messages and for rendezvous.
fn connect_all(world: &Team) {
    Case::new(Collective::Alltoall, 9001).check(world);
    world.barrier().unwrap();
    assert_lanes(world);
    meet(world, "connected");
}

/// Asserts that a call has failed for the loss of `victim`, and reports how long after `event` that was.
#[track_caller]
fn assert_lost(result: Result<()>, victim: usize, event: &str, what: &str) -> Duration {
    let (end, error) = (now(), result.unwrap_err());
    assert!(matches!(error, Error::PeerFailed { rank, .. } if rank == victim), "{error}");
    let delay = end.saturating_sub(moment_of(event));
    println!("{MEASURED}{what} was named after {delay:.2?}");
    delay
}

/// Stamps `exit-N` once the process of rank N has exited, which takes the emulator seconds after a kill.
fn stamp_exits(world: &Team) {
    publish(&format!("process-{}", world.rank()), std::process::id().to_le_bytes());
    for rank in (1..world.size()).filter(|_| world.rank() == 0) {
        let id = i32::from_le_bytes(lookup(&format!("process-{rank}")).try_into().unwrap());
        let process = pidfd_open(Pid::from_raw(id).unwrap(), PidfdFlags::empty()).unwrap();
        std::thread::spawn(move || {
            retry_on_intr(|| poll(&mut [PollFd::new(&process, PollFlags::IN)], None)).unwrap();
            stamp(&format!("exit-{rank}"));
        });
    }
    meet(world, "observed");
}

/// Asserts that a call has failed for the death of `victim`, and long before the peer timeout.
#[track_caller]
fn assert_killed(result: Result<()>, victim: usize, what: &str) {
    let error = result.as_ref().err().map(Error::to_string).unwrap_or_default();
    let delay = assert_lost(result, victim, &format!("exit-{victim}"), what);
    assert!(delay < PEER_TIMEOUT / 2, "{error}");
}

fn show_measurements(outcome: Option<Outcome>) {
    let outputs = outcome.map(|it| it.outputs.concat()).unwrap_or_default();
    outputs.lines().filter(|line| line.starts_with(MEASURED)).for_each(|line| println!("{line}"));
}

/// The last rank alone is no majority, so it goes on only if it is certain of the death.
#[test]
fn ranks_that_are_killed_in_mid_transfer_are_named_and_the_rest_go_on() {
    if !has_device() {
        return;
    }
    show_measurements(job_with_long_timeout(3).dies(1).dies(2).run(|world| {
        stamp_exits(world);
        connect_all(world);
        let mut data = vec![1u8; LENGTH];
        if world.rank() == 2 {
            strike_at(RECEIVING, 1, || die());
        }
        assert_killed(world.bcast(&mut data, 0).and_then(|()| world.barrier()), 2, "a killed receiver");

        let pair = world.shrink().unwrap();
        Case::new(Collective::Allreduce, 9001).check(&pair);
        assert_lane(&pair, 1 - pair.rank());
        meet(&pair, "shrunk");
        if pair.rank() == 1 {
            strike_at(SENDING, 1, || die());
        }
        assert_killed(pair.bcast(&mut data, 1).and_then(|()| pair.barrier()), 1, "a killed sender");
        data.fill(7);
        assert_eq!(pair.shrink().unwrap().size(), 1);
        world.context().close().unwrap();
        assert!(data == vec![7; LENGTH], "the buffer was written after the operation had ended");
    }));
}

#[test]
fn a_rank_that_is_killed_before_first_contact_is_named() {
    if !has_device() {
        return;
    }
    show_measurements(job_with_long_timeout(3).dies(2).run(|world| {
        stamp_exits(world);
        // The first endpoint costs the emulator seconds.
        if world.rank() != 2 {
            connect_all(&world.subset(&[0, 1]).unwrap());
            publish("ready", "");
        }
        lookup("ready");
        if world.rank() == 2 {
            die();
        }
        lookup("exit-2");
        assert_killed(world.bcast(&mut [0u8], 2), 2, "a rank that was never contacted");
        let pair = world.shrink().unwrap();
        pair.barrier().unwrap();
        assert_lane(&pair, 1 - pair.rank());
        meet(&pair, "checked");
    }));
}

/// First the receiver gives up on a stopped sender, and then the reverse.
#[test]
fn a_buffer_that_was_taken_back_is_neither_written_nor_read() {
    if !has_device() {
        return;
    }
    show_measurements(job_with_long_timeout(2).run(|world| {
        let (rank, teams) = (world.rank(), [(); 2].map(|()| world.duplicate().unwrap()));
        connect_all(world);
        for (late, team) in teams.iter().enumerate() {
            let mut data = vec![u8::from(rank == 0); 4 * LENGTH];
            if rank == late {
                strike_at([SENDING, RECEIVING][late], 1, stop);
                // The adapter goes on while this rank is stopped, and may complete the transfer.
                match team.bcast(&mut data, 0) {
                    Ok(()) => assert!(data == vec![1; 4 * LENGTH], "a result was built from a reused buffer"),
                    failed => assert_fails!(failed, Revoked, "taken back"),
                }
            } else {
                if late == 0 {
                    stopped();
                }
                let outcome = team.scope(|scope| {
                    let request = scope.start(Bcast::new(&mut data, 0))?;
                    if late == 1 {
                        stopped();
                    }
                    team.revoke("taken back");
                    request.wait().map(drop)
                });
                println!(
                    "{MEASURED}with rank {late} stopped, the transfer was cut short: {}",
                    outcome.is_err()
                );
                data.fill(7);
                let process = stopped();
                std::fs::remove_file(shared_file("stopped")).unwrap();
                kill_process(process, Signal::CONT).unwrap();
            }
            Case::new(Collective::Alltoall, 9001).check(world);
            assert!(
                rank == late || data == vec![7; 4 * LENGTH],
                "the buffer was written after the revocation"
            );
        }
        assert_lanes(world);
    }));
}

mod waiting {
    use std::process::Command;

    use super::*;

    /// Rank 2 has never been contacted when it stops, and rank 1 is in the middle of a transfer.
    #[test]
    fn ranks_that_are_stopped_for_a_minute_are_waited_for() {
        const STOP: Duration = Duration::from_secs(60);
        if !has_device() {
            return;
        }
        job(3).run(|world| {
            let mut values = vec![1u32; LENGTH / 4];
            if world.rank() == 2 {
                stamp("stopping");
                freeze(STOP);
            } else {
                let pair = world.subset(&[0, 1]).unwrap();
                connect_all(&pair);
                lookup("stopping");
                let third = (world.rank() == 0).then(|| world.start(allhands::SendTo::new(vec![5u8], 2, 0)));
                if world.rank() == 1 {
                    strike_at(RECEIVING, 1, || freeze(STOP));
                }
                pair.allreduce(&mut values, Sum).unwrap();
                third.into_iter().for_each(|send| drop(send.unwrap().wait().unwrap()));
            }
            world.allreduce(&mut values, Sum).unwrap();
            assert!(values == vec![5; LENGTH / 4]);
            assert!(world.rank() != 2 || world.recv_vec::<u8>(0, 0).unwrap().0 == [5]);
            assert_lanes(world);
        });
    }

    /// Two ranks with a link between their RDMA devices, and a cable between their network stacks.
    fn across_the_link(peer_timeout: u64) -> Job {
        let job =
            job(2).rank_env(1, "UCX_NET_DEVICES", "rxe1:1").wrap(1, &["nsenter", "--net=/run/netns/far"]);
        // UCX would look for the link's routes in the wrong namespace.
        let job = job.env("UCX_IB_ROCE_REACHABILITY_MODE", "all").env("ALLHANDS_PEER_TIMEOUT", peer_timeout);
        job.env("ALLHANDS_RENDEZVOUS", "10.77.0.1:7700").env("ALLHANDS_LAUNCHER_PID", "")
    }

    /// While this lives, packets vanish without an error.
    struct Cut(&'static str);

    impl Cut {
        const RDMA: &str = "for end in roce0 roce1; do tc qdisc $1 dev $end root netem loss 100%; done";
        const TCP: &str =
            "for tc in tc 'tc -netns far'; do $tc qdisc $1 dev cable root netem loss 100%; done";

        fn new(script: &'static str) -> Self {
            let cut = Self(script);
            cut.run("add");
            cut
        }

        fn run(&self, verb: &str) {
            assert!(Command::new("sh").args(["-ec", self.0, "sh", verb]).status().unwrap().success());
        }
    }

    impl Drop for Cut {
        fn drop(&mut self) {
            self.run("del");
        }
    }

    /// Rank 0 makes the cuts, and undoes them when it drops the result.
    fn cut(world: &Team, scripts: &[&'static str], event: &str) -> Vec<Cut> {
        if world.rank() == 0 {
            stamp("cutting");
        }
        let cuts = scripts.iter().filter(|_| world.rank() == 0).map(|&script| Cut::new(script)).collect();
        if world.rank() == 0 {
            stamp(event);
        }
        lookup(event);
        cuts
    }

    /// These jobs share the link, so they take turns in one test.
    #[test]
    fn the_peer_timeout_decides_when_a_host_that_is_cut_off_has_failed() {
        if !has_device() {
            return;
        }
        // Soft-RoCE takes seven retries for no limit. With six, at UCX's own interval, it would give up after 8 s.
        across_the_link(110).env("UCX_RC_RETRY_COUNT", 6).run(|world| {
            connect_all(world);
            let cuts = cut(world, &[Cut::RDMA, Cut::TCP], "cut");
            let request = world.start(allhands::Allreduce::new(vec![1u8; 100_000], Sum)).unwrap();
            pause(12_000);
            drop(cuts);
            assert!(request.wait().unwrap() == vec![2; 100_000]);
            assert_lanes(world);
            meet(world, "checked");
        });

        let cases = [
            ("a host that was cut off", &[Cut::RDMA, Cut::TCP][..], true),
            ("a fabric that failed before first contact", &[Cut::RDMA], false),
        ];
        for (what, scripts, is_connected) in cases {
            show_measurements(across_the_link(12).run(|world| {
                if is_connected {
                    connect_all(world);
                }
                meet(world, "ready");
                let _cuts = cut(world, scripts, "cut");
                let result = world.barrier();
                assert_fails!(result.clone(), PeerFailed, "for 12 s");
                assert_lost(result, 1 - world.rank(), "cutting", what);
                assert_fails!(world.shrink(), Excluded, "no majority");
                meet(world, "excluded");
            }));
        }
    }

    #[test]
    fn a_firewall_that_drops_tcp_draws_a_warning_and_fails_nobody() {
        const RULE: &str = "ip rule $1 pref 1 ipproto tcp dport 7810-7811 blackhole";
        if !has_device() {
            return;
        }
        let outcome =
            job(2).env("ALLHANDS_PORTS", "7810-7811").env("ALLHANDS_PEER_TIMEOUT", 20).run(|world| {
                let _cuts = cut(world, &[RULE], "cut");
                connect_all(world);
                if world.rank() == 0 {
                    pause(40_000);
                }
                world.barrier().unwrap();
                assert_lanes(world);
            });
        if let Some(Outcome { outputs, .. }) = outcome {
            assert_eq!(outputs[1].matches("ALLHANDS_PORTS").count(), 1, "{}", outputs[1]);
        }
    }
}
