//! What RDMA needs of this host, and the time-outs of UCX's RDMA transports.

use std::fs;
use std::path::PathBuf;

use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use rustix::thread::{CapabilitySet, capabilities};

use crate::Error;
use crate::settings::user;

/// Room for the buffers that UCX registers for one worker on one device, which are 75 MiB on Soft-RoCE.
const WORKER_MEMORY: u64 = 96 << 20;
/// Room for two workers, and for their pools to grow.
const LEAST_LOCKED_MEMORY: u64 = 256 << 20;
const LOCKED_MEMORY_FOR_ZERO_COPY: u64 = 4 << 30;

/// Why none of this host's RDMA devices can be used, and the remedy.
pub fn rdma_obstacle() -> Option<String> {
    let ports = ports();
    match ports.iter().any(|(_, state)| state == "ACTIVE") {
        true => locked_memory_obstacle(),
        false => inactive_ports(),
    }
}

/// Each RDMA port of this host, with its state.
fn ports() -> Vec<(String, String)> {
    let list = |folder: PathBuf| fs::read_dir(folder).into_iter().flatten().flatten();
    let mut found = Vec::new();
    for device in list("/sys/class/infiniband".into()) {
        for port in list(device.path().join("ports")) {
            // The file holds a line such as `4: ACTIVE`.
            let state = fs::read_to_string(port.path().join("state")).unwrap_or_default();
            let name = format!("{}:{}", device.file_name().display(), port.file_name().display());
            found.push((name, state.split_whitespace().last().unwrap_or("unknown").into()));
        }
    }
    found.sort();
    found
}

/// Names the ports that are not active, if there are any, and the remedy.
pub(crate) fn inactive_ports() -> Option<String> {
    let inactive = ports().into_iter().filter(|(_, state)| state != "ACTIVE");
    let list = inactive.map(|(name, state)| format!("the RDMA port {name} is {state}")).collect::<Vec<_>>();
    (!list.is_empty()).then(|| {
        format!(
            "{} (check the cable, the interface and the subnet manager; `rdma link` shows the state)",
            list.join(", ")
        )
    })
}

/// The hard limit on locked memory in bytes, if this process is subject to one.
fn locked_memory_limit() -> Option<u64> {
    let is_exempt = || capabilities(None).is_ok_and(|sets| sets.effective.contains(CapabilitySet::IPC_LOCK));
    getrlimit(Resource::Memlock).maximum.filter(|_| !is_exempt())
}

fn describe_limit(bytes: u64) -> String {
    format!(
        "locked memory is limited to {} KiB (set `ulimit -l unlimited`, in /etc/security/limits.conf or by \
         LimitMEMLOCK of the service that starts the ranks)",
        bytes >> 10
    )
}

/// Names a limit on locked memory that is too low to begin with, and the remedy.
pub(crate) fn locked_memory_obstacle() -> Option<String> {
    let limit = locked_memory_limit().filter(|&limit| limit < LEAST_LOCKED_MEMORY)?;
    Some(format!("RDMA needs {} KiB, but {}", LEAST_LOCKED_MEMORY >> 10, describe_limit(limit)))
}

/// The warning for a limit under which messages are not registered in place. A receive fails if that does.
pub(crate) fn zero_copy_obstacle() -> Option<String> {
    let limit = locked_memory_limit().filter(|&limit| limit < LOCKED_MEMORY_FOR_ZERO_COPY)?;
    Some(format!("large messages are copied, which is slower, because {}", describe_limit(limit)))
}

/// Adds the limit on locked memory, if there is one, to the cause of a failure that it may explain.
pub(crate) fn with_locked_memory_limit(cause: String) -> String {
    match locked_memory_limit() {
        Some(limit) => format!("{cause}; {}", describe_limit(limit)),
        None => cause,
    }
}

/// Refuses a further worker if the limit leaves no room for its buffers, which UCX would try to get for ever.
pub(crate) fn check_room_for_worker() -> Result<(), Error> {
    let Some(limit) = locked_memory_limit() else { return Ok(()) };
    let status = fs::read_to_string("/proc/self/status").unwrap_or_default();
    let field = status.lines().find_map(|line| line.strip_prefix("VmPin:")?.split_whitespace().next());
    let pinned: u64 = field.and_then(|kibibytes| kibibytes.parse().ok()).unwrap_or(0);
    match (pinned << 10) + WORKER_MEMORY <= limit {
        true => Ok(()),
        false => Err(Error::Rdma(format!("{pinned} KiB are pinned already, and {}", describe_limit(limit)))),
    }
}

/// Raises the soft limit on locked memory to the hard one, which any process may.
pub(crate) fn raise_locked_memory() {
    let limit = getrlimit(Resource::Memlock);
    let _ = setrlimit(Resource::Memlock, Rlimit { current: limit.maximum, ..limit });
}

/// The settings that keep UCX from giving up on a peer before the [`Watch`](crate::watch::Watch) does. Each is left
/// out if the user has set it under any of its names.
pub(crate) fn timeouts(peer_timeout: u64) -> impl Iterator<Item = (&'static str, String)> {
    // A queue pair retries seven times, at an interval of 4,096 ns times a power of two. UCX's own is 2^18.
    let interval = (peer_timeout * 1_000_000_000 / 7 / 4096).next_power_of_two().max(1 << 18) * 4096;
    let settings = [(&RC_TIMEOUTS[..], format!("{}us", interval / 1000)), (&UD_TIMEOUTS, "10000000s".into())];
    let is_ours = |(names, _): &(&[&str], String)| names.iter().all(|name| user(name).is_none());
    settings.into_iter().filter(is_ours).map(|(names, value)| (names[0], value))
}

const RC_TIMEOUTS: [&str; 4] = ["RC_TIMEOUT", "RC_VERBS_TIMEOUT", "RC_MLX5_TIMEOUT", "DC_MLX5_TIMEOUT"];
pub(crate) const UD_TIMEOUTS: [&str; 3] = ["UD_TIMEOUT", "UD_VERBS_TIMEOUT", "UD_MLX5_TIMEOUT"];
