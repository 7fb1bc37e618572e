//! Jobs on the Soft-RoCE device of `benches/yardstick/softroce`.

use std::path::Path;
use std::time::Duration;

use allhands::{Team, Transport};

use crate::common::{Job, Net, skip};

/// The guest's RDMA device and port.
pub const DEVICE: &str = "rxe0:1";
/// The watchdog's time for a job. The emulator is slow, and far slower on a busy machine.
pub const LIMIT: Duration = Duration::from_secs(600);

/// Whether this is the guest. If not, it says that the test is skipped.
pub fn has_device() -> bool {
    let is_guest = Path::new("/sys/devices/virtual/infiniband/rxe0").exists() && Path::new("/.job").exists();
    if !is_guest {
        skip("it needs a Soft-RoCE device; `make rdma` runs it on one");
    }
    is_guest
}

/// A job whose ranks all reach each other over verbs.
pub fn job(size: usize) -> Job {
    job_on(size, Net::Tcp)
}

/// A job whose ranks use verbs wherever `net` would have them use TCP.
pub fn job_on(size: usize, net: Net) -> Job {
    let job = Job::new(size, net).env("ALLHANDS_NETWORK", "ucx").env("UCX_NET_DEVICES", DEVICE);
    // A backtrace takes the emulator about a minute.
    job.env("RUST_BACKTRACE", 0).limit(LIMIT)
}

/// Asserts that this rank has an endpoint to `peer`, and that `rc_verbs` carries its messages.
#[track_caller]
pub fn assert_lane(team: &Team, peer: usize) {
    let transport = team.transport(peer).unwrap();
    let is_verbs = |lanes: &str| lanes.starts_with("rc_verbs/rxe") && !lanes.contains("tcp");
    assert!(
        matches!(&transport, Transport::Ucx { lanes: Some(lanes), .. } if is_verbs(lanes)),
        "rank {peer} is reached by {transport:?}"
    );
}

/// Asserts the same of every peer that this rank has a network endpoint to, and that there is one.
#[track_caller]
pub fn assert_lanes(team: &Team) {
    let is_connected = |&peer: &usize| {
        matches!(team.transport(peer).unwrap(), Transport::Ucx { lanes: Some(_), .. } | Transport::Tcp { .. })
    };
    let peers: Vec<_> = (0..team.size()).filter(is_connected).collect();
    assert!(!peers.is_empty(), "rank {} has used no network", team.rank());
    peers.into_iter().for_each(|peer| assert_lane(team, peer));
}
