//! Ports that are down, too little locked memory, and devices that only some hosts have.

use allhands::{Context, Transport};
use rustix::process::{Resource, Rlimit, setrlimit};

use crate::assert_fails;
use crate::common::{Job, Outcome, count};
use crate::model::{Case, Collective};
use crate::rig::{assert_lanes, has_device, job};

/// A job that is told neither the network nor a device.
fn unconfigured() -> Job {
    job(2).choosing_network().env("UCX_NET_DEVICES", "").env("ALLHANDS_UCX_PATH", "")
}

/// Hides all RDMA devices but these from a rank.
fn with_devices(job: Job, rank: usize, devices: &str) -> Job {
    let script = format!(
        "mount -t tmpfs none /sys/class/infiniband; \
         for name in {devices}; do ln -s /sys/devices/virtual/infiniband/$name /sys/class/infiniband; done; exec \"$@\""
    );
    job.wrap(rank, &["unshare", "--mount", "sh", "-ec", &script, "sh"])
}

/// Gives a rank limits on locked memory, as `SOFT:HARD` in bytes, and takes away root's exemption from them.
fn with_locked_memory(job: Job, rank: usize, limits: &str) -> Job {
    job.wrap(rank, &["prlimit", &format!("--memlock={limits}"), "setpriv", "--bounding-set", "-ipc_lock"])
}

#[track_caller]
fn assert_falls_back(job: Job, texts: &[&str]) {
    let outcome = job.run(|world| {
        Case::new(Collective::Allreduce, 3001).check(world);
        assert!(matches!(world.transport(1 - world.rank()).unwrap(), Transport::Tcp { .. }));
    });
    assert_one_warning(outcome, texts);
}

#[track_caller]
fn assert_one_warning(outcome: Option<Outcome>, texts: &[&str]) {
    let Some(output) = outcome.map(|it| it.outputs.concat()) else { return };
    let is_warning = |line: &&str| line.starts_with("allhands: ") && !line.contains("has waited");
    let warnings: Vec<_> = output.lines().filter(is_warning).collect();
    assert!(matches!(warnings[..], [only] if texts.iter().all(|text| only.contains(text))), "{output}");
}

#[test]
fn a_job_that_cannot_use_rdma_says_why_once_and_uses_tcp() {
    if !has_device() {
        return;
    }
    let unplugged = (0..2).fold(unconfigured(), |job, rank| with_devices(job, rank, "rxe2"));
    assert_falls_back(unplugged, &["rxe2:1 is DOWN", "cable"]);
    assert_falls_back(
        with_devices(unconfigured(), 1, ""),
        &["rank 1, there is no RDMA device", "rank 0 has"],
    );
    assert_falls_back(with_locked_memory(unconfigured(), 1, "65536"), &["rank 1", "64 KiB", "ulimit -l"]);
}

#[test]
fn a_device_that_was_asked_for_and_cannot_be_used_fails_all_ranks() {
    if !has_device() {
        return;
    }
    job(2).rank_env(1, "UCX_NET_DEVICES", "rxe2:1").run_bare(|_| {
        assert_fails!(Context::from_env(), Transport, "rank 1", "rxe2:1 is DOWN", "rc_verbs/rxe0:1");
    });
    with_locked_memory(job(2), 1, "65536").run_bare(|_| {
        assert_fails!(Context::from_env(), Transport, "rank 1", "64 KiB", "ulimit -l");
    });
}

#[test]
fn with_little_locked_memory_on_one_rank_large_messages_are_copied() {
    if !has_device() {
        return;
    }
    let outcome = with_locked_memory(job(2), 1, &(256 << 20).to_string()).run(|world| {
        Case::new(Collective::Alltoall, 9001).check(world);
        assert_lanes(world);
        assert_eq!(count(world, "ucx_rendezvous"), 0);
    });
    assert_one_warning(outcome, &["large messages are copied", "ulimit -l"]);
}

/// The soft limit is too low from the start, and is raised. Later the hard one leaves no room for a second worker.
#[test]
fn locked_memory_that_runs_out_later_is_named() {
    if !has_device() {
        return;
    }
    with_locked_memory(job(2), 1, &format!("65536:{}", 8u64 << 30)).run(|world| {
        world.barrier().unwrap();
        assert_lanes(world);
        if world.rank() == 1 {
            let limit = Some(150 << 20);
            setrlimit(Resource::Memlock, Rlimit { current: limit, maximum: limit }).unwrap();
        }
        let team = world.duplicate().unwrap();
        let error = team.bcast(&mut vec![0u8; 1 << 18], 1).unwrap_err().to_string();
        assert!(error.contains("pinned already") && error.contains("ulimit -l"), "{error}");
        world.barrier().unwrap();
    });
}
