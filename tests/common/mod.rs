//! Runs a test's body as the ranks of a job, each in a process of its own.
//!
//! ```text
//! #[test]
//! fn ranks_are_counted() {
//!     for net in Net::ALL {
//!         Job::new(3, net).run(|world| {
//!             let mut ranks = [1];
//!             world.allreduce(&mut ranks, Sum).unwrap();
//!             assert_eq!(ranks, [3]);
//!         });
//!     }
//! }
//! ```
//!
//! Each rank is this test binary, running this one test again. It passes over the test's earlier jobs, runs the
//! body of its own, and exits. So the code around the jobs runs in every rank too: it must reach the same jobs
//! in the same order, and should leave side effects to [`is_parent`].

#![allow(dead_code, reason = "each binary that includes the harness uses a part of it")]

mod job;
mod processes;

use std::io::Write;
use std::path::PathBuf;
use std::time::{Duration, Instant};

use allhands::{Context, Listener, Team, Transport};
use rustix::time::{ClockId, clock_gettime};
#[allow(unused_imports, reason = "as above")]
pub use {
    job::{Job, Outcome, in_world},
    processes::Processes,
};

const JOB: &str = "HARNESS_JOB";
const FOLDER: &str = "HARNESS_FOLDER";
const NETWORK: &str = "ALLHANDS_NETWORK";

/// How a job's ranks are connected.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Net {
    /// All share memory.
    Shm,
    /// All use TCP on loopback.
    Tcp,
    /// They play the hosts A, B, B, A, C, A, B, B, A, C and so on: uneven, and out of order.
    Mixed,
}

impl Net {
    pub const ALL: [Self; 3] = [Self::Shm, Self::Tcp, Self::Mixed];

    /// Equal for world ranks that share memory.
    pub fn host(self, rank: usize) -> usize {
        match self {
            Self::Shm => 0,
            Self::Tcp => rank,
            Self::Mixed => [0, 1, 1, 0, 2][rank % 5],
        }
    }

    /// Asserts that each rank is reached as this net promises.
    pub fn assert_connects(self, world: &Team) {
        for peer in 0..world.size() {
            let (transport, near) =
                (world.transport(peer).unwrap(), self.host(peer) == self.host(world.rank()));
            let is_right = match &transport {
                Transport::Myself => peer == world.rank(),
                Transport::SharedMemory { .. } => near,
                Transport::Ucx { lanes, .. } => {
                    !near && over_ucx() && lanes.as_ref().is_none_or(|it| it.contains("tcp"))
                }
                Transport::Tcp { .. } => !near && !over_ucx(),
                _ => false,
            };
            assert!(is_right, "under {self:?}, rank {peer} is reached by {transport:?}");
        }
    }
}

/// Whether jobs cross hosts through UCX, or else through the library's own sockets. Tests take the latter unless
/// they are run with `ALLHANDS_NETWORK=ucx`, and `scripts/test` runs them both ways.
pub fn over_ucx() -> bool {
    std::env::var(NETWORK).is_ok_and(|name| name == "ucx")
}

/// The first name under UCX, and the second otherwise.
pub fn by_network(ucx: &'static str, tcp: &'static str) -> &'static str {
    if over_ucx() { ucx } else { tcp }
}

/// Whether this process is the test itself, and not one of its ranks.
pub fn is_parent() -> bool {
    std::env::var_os(JOB).is_none()
}

/// A file in a folder that the ranks of the running job share, and that is removed after it.
pub fn shared_file(name: &str) -> PathBuf {
    PathBuf::from(std::env::var_os(FOLDER).expect("only ranks have a folder")).join(name)
}

/// Tells the job's other ranks something, without using the library.
pub fn publish(name: &str, data: impl AsRef<[u8]>) {
    let draft = shared_file(&format!("{name}.{}", std::process::id()));
    std::fs::write(&draft, data).unwrap();
    std::fs::rename(draft, shared_file(name)).unwrap();
}

/// Sleeps, outside the library, until a rank has published `name`.
pub fn lookup(name: &str) -> Vec<u8> {
    wait_until(|| shared_file(name).exists());
    std::fs::read(shared_file(name)).unwrap()
}

/// Sleeps, outside the library, until `rank` has printed a line that has all these parts.
pub fn await_line(rank: usize, parts: &[&str]) {
    wait_until(|| {
        let output = std::fs::read(shared_file(&processes::log_name(rank))).unwrap_or_default();
        String::from_utf8_lossy(&output).lines().any(|line| parts.iter().all(|part| line.contains(part)))
    });
}

/// Polls a condition. If it never holds, the job's time limit ends the wait.
pub fn wait_until(mut condition: impl FnMut() -> bool) {
    while !condition() {
        std::thread::sleep(Duration::from_millis(2));
    }
}

/// Repeats a measurement until it is acceptable, for at most ten seconds. The error is the last one.
///
/// It suits resources that a background thread frees a moment after their last use.
pub fn settle<T>(mut measure: impl FnMut() -> T, is_acceptable: impl Fn(&T) -> bool) -> Result<T, T> {
    let start = Instant::now();
    loop {
        match measure() {
            value if is_acceptable(&value) => return Ok(value),
            value if start.elapsed() > Duration::from_secs(10) => return Err(value),
            _ => std::thread::sleep(Duration::from_millis(20)),
        }
    }
}

/// The token of the listener that [`listen`] makes.
pub const TOKEN: &str = "a secret";

/// A context that belongs to no job.
pub fn stranger() -> Context {
    Context::builder().without_oob().devices("lo").build().unwrap()
}

/// Listens on loopback, and tells the job's other ranks where.
pub fn listen(context: &Context) -> Listener {
    let listener = context.listen("127.0.0.1:0", TOKEN).unwrap();
    publish("listener", listener.address().to_string());
    listener
}

/// Waits until a rank has called [`listen`], and returns the address.
pub fn listener_address() -> String {
    String::from_utf8(lookup("listener")).unwrap()
}

/// One of the statistics of a team's context.
pub fn count(team: &Team, name: &str) -> u64 {
    team.context().statistics().get(name).unwrap_or_else(|| panic!("there is no count named {name}"))
}

/// Asserts that each rank sends exactly `expected` messages in `work`, which gets a new duplicate of the team.
///
/// A rank that waits long for a peer probes it, and probes and their answers count as messages too. So on a busy
/// machine `work` may be repeated, until a run has had none.
#[track_caller]
pub fn assert_sends(team: &Team, expected: u64, work: impl Fn(&Team)) {
    let total =
        || ["shm_messages", "ucx_messages", "tcp_messages"].map(|name| count(team, name)).iter().sum::<u64>();
    let mut sent = vec![0; team.size()];
    for _ in 0..10 {
        let fresh = team.duplicate().unwrap();
        let before = total();
        work(&fresh);
        team.allgather(&[total() - before], &mut sent).unwrap();
        assert!(sent.iter().all(|&it| it >= expected), "the ranks sent {sent:?} messages, not {expected}");
        if sent.iter().all(|&it| it == expected) {
            return;
        }
    }
    panic!("the ranks sent {sent:?} messages, not {expected}");
}

/// A size from a file such as `/proc/meminfo`.
pub fn kibibytes(file: &str, field: &str) -> usize {
    let text = std::fs::read_to_string(file).unwrap();
    let line = text.lines().find_map(|line| line.strip_prefix(field)).unwrap();
    line.trim().trim_end_matches(" kB").parse().unwrap()
}

/// How many descriptors this process has open, with the one that lists them.
pub fn descriptors() -> usize {
    std::fs::read_dir("/proc/self/fd").unwrap().count()
}

/// How many System V segments this process has attached, its own and its peers'.
pub fn segments() -> usize {
    std::fs::read_to_string("/proc/self/maps").unwrap().matches("/SYSV").count()
}

/// The processor time that this process has used so far.
pub fn processor_time() -> Duration {
    clock_gettime(ClockId::ProcessCPUTime).try_into().unwrap()
}

/// The number in one of `scripts/soak`'s variables, or else the one for a short run.
pub fn wanted(variable: &str, short: u64) -> u64 {
    std::env::var(variable).map_or(short, |number| number.parse().unwrap())
}

/// Says that this test cannot run here, in a way that the test runner does not hide.
pub fn skip(why: &str) {
    let test = std::thread::current().name().unwrap_or_default().to_owned();
    std::io::stderr().write_all(format!("\nSKIPPED {test}: {why}\n").as_bytes()).unwrap();
}

/// Asserts that a result is this variant of `Error`, with each of these texts in its message.
#[macro_export]
macro_rules! assert_fails {
    ($result:expr, $variant:ident $(, $text:expr)* $(,)?) => {{
        let error = allhands::Error::from($result.err().expect("the call must fail"));
        assert!(matches!(error, allhands::Error::$variant { .. }), "not {}: {error}", stringify!($variant));
        $(assert!(error.to_string().contains(&*$text), "{:?} is missing from: {error}", $text);)*
    }};
}
