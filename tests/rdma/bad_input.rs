//! Ports that are down, too little locked memory, and devices that only some hosts have.

use allhands::{Bcast, Context, Team, Transport};
use rustix::process::{Resource, Rlimit, setrlimit};

use crate::assert_fails;
use crate::common::{Job, Outcome, count, shared_file};
use crate::guest::{assert_lanes, has_device, job};
use crate::model::{Case, Collective};
use crate::strikes::{die, meet, stamp, stop, stopped, strike_at, wake};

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

/// A job whose rank 1 can register no further buffer, once the endpoints for rendezvous are made.
fn run_out_of_locked_memory(job: Job, body: impl FnOnce(&Team)) {
    with_locked_memory(job, 1, &(8u64 << 30).to_string()).run(|world| {
        Case::new(Collective::Alltoall, 9001).check(world);
        world.barrier().unwrap();
        assert_lanes(world);
        if world.rank() == 1 {
            setrlimit(Resource::Memlock, Rlimit { current: Some(0), maximum: Some(0) }).unwrap();
        }
        meet(world, "limited");
        body(world);
    });
}

#[test]
fn a_buffer_that_cannot_be_registered_is_sent_by_copying_and_is_named_at_a_receiver() {
    if !has_device() {
        return;
    }
    run_out_of_locked_memory(job(2), |world| {
        let (rank, before) = (world.rank(), count(world, "ucx_rendezvous"));
        let mut data = vec![rank as u8; 1 << 20];
        world.bcast(&mut data, 1).unwrap();
        assert!(data == vec![1; 1 << 20]);
        assert_eq!(count(world, "ucx_rendezvous"), before + rank as u64);

        meet(world, "sent");
        let error = world.bcast(&mut data, 0).and_then(|()| world.barrier()).unwrap_err().to_string();
        assert!(error.contains("ulimit -l"), "{error}");
    });
}

/// The receiver cannot read such a buffer, and asks for the data. UCX ends that request only after it has freed the
/// endpoint.
#[test]
fn a_receive_from_an_unregistered_buffer_can_be_revoked_and_can_lose_its_sender() {
    if !has_device() {
        return;
    }
    run_out_of_locked_memory(job(2).dies(1), |world| {
        // This is more than the adapter's queue holds, so the send cannot end without its receiver.
        let (team, mut data) = (world.duplicate().unwrap(), vec![0u8; 16 << 20]);
        meet(world, "duplicated");
        if world.rank() == 1 {
            strike_at(&["rendezvous sent"], 1, stop);
            assert_fails!(team.bcast(&mut data, 1), Revoked, "taken back");
        } else {
            stopped();
            strike_at(&["rendezvous received"], 1, || stamp("receiving"));
            let outcome = team.scope(|scope| {
                let mut request = scope.start(Bcast::new(&mut data, 1))?;
                while !shared_file("receiving").exists() {
                    assert!(!request.test());
                }
                team.revoke("taken back");
                request.wait().map(drop)
            });
            assert_fails!(outcome, Revoked, "taken back");
            wake();
        }

        // This makes a new endpoint, on which the next RTS leaves at once.
        data.truncate(1 << 18);
        world.bcast(&mut data, 1).unwrap();
        world.barrier().unwrap();
        meet(world, "reconnected");
        if world.rank() == 1 {
            strike_at(&["rendezvous sent"], 1, || die());
        }
        assert_fails!(world.bcast(&mut data, 1), PeerFailed, "rank 1");
    });
}

#[test]
fn read_only_memory_is_sent() {
    static READ_ONLY: [u8; 1 << 16] = [1; 1 << 16];
    if !has_device() {
        return;
    }
    job(2).run(|world| {
        if world.rank() == 0 {
            world.send(&READ_ONLY, 1, 0).unwrap();
            assert_eq!(count(world, "ucx_rendezvous"), 1);
        } else {
            assert!(world.recv_vec::<u8>(0, 0).unwrap().0 == READ_ONLY);
        }
        world.barrier().unwrap();
        assert_lanes(world);
    });
}
