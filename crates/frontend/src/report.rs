//! What `ALLHANDS_REPORT` prints at exit: the calls that were served, and those that were not.
//!
//! Rank 0 prints its own counts. With the value `all`, every rank does.

use std::collections::BTreeMap;
use std::sync::OnceLock;
use std::time::Duration;

use allhands_core::{Statistics, parse_switch};
use parking_lot::Mutex;

use crate::print;

/// What becomes of a call that is not served.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Otherwise {
    /// The caller gets a refusal. Ranks may differ in this, so each reports its own.
    Refused,
    /// It goes to the MPI, on all ranks of the communicator alike.
    PassedOn,
}

struct Reporter {
    rank: usize,
    /// Whether this rank prints its whole report.
    in_full: bool,
    otherwise: Otherwise,
    /// A forked child inherits exit handlers, and must not report.
    process: u32,
}

#[derive(Default)]
struct Tally {
    calls: u64,
    time: Option<Duration>,
}

struct Counts {
    served: BTreeMap<&'static str, Tally>,
    /// By call, and then by reason.
    unserved: BTreeMap<&'static str, BTreeMap<String, Tally>>,
    /// Messages through shared memory, UCX and our own sockets, once a context has closed.
    sent: Option<[u64; 3]>,
}

static REPORTER: OnceLock<Option<Reporter>> = OnceLock::new();
static COUNTS: Mutex<Counts> =
    Mutex::new(Counts { served: BTreeMap::new(), unserved: BTreeMap::new(), sent: None });

/// Returns whether a report is wanted, and arranges for it. The first call's rank counts.
pub fn begin(rank: usize, otherwise: Otherwise) -> bool {
    let reporter = REPORTER.get_or_init(|| {
        // Any value asks for a report, except the spellings of off.
        let is_on = |value: &str| !value.is_empty() && parse_switch(value) != Ok(false);
        let value = std::env::var("ALLHANDS_REPORT").ok().filter(|value| is_on(value.trim()))?;
        // SAFETY: the libraries are never unloaded, so the function stays valid.
        unsafe { libc::atexit(finish) };
        let in_full = rank == 0 || value.trim().eq_ignore_ascii_case("all");
        Some(Reporter { rank, in_full, otherwise, process: std::process::id() })
    });
    reporter.is_some()
}

/// True until [`begin`] has found that no report is wanted.
#[inline(always)]
pub fn may_be_wanted() -> bool {
    !matches!(REPORTER.get(), Some(None))
}

/// Counts a served call, and its time if that was taken.
#[cold]
pub fn served(call: &'static str, time: Option<Duration>) {
    COUNTS.lock().served.entry(call).or_default().add(time);
}

/// Counts a call that was not served, and its time if that was taken.
#[cold]
pub fn unserved(call: &'static str, reason: &str, time: Option<Duration>) {
    COUNTS.lock().unserved.entry(call).or_default().entry(reason.to_owned()).or_default().add(time);
}

/// Counts the messages of a context that is about to close.
pub fn sent(statistics: &Statistics) {
    let mut counts = COUNTS.lock();
    let [shm, ucp, tcp] = counts.sent.get_or_insert_default();
    *shm += statistics.shm_messages + statistics.single_copies;
    *ucp += statistics.ucp_messages;
    *tcp += statistics.tcp_messages;
}

impl Tally {
    fn add(&mut self, time: Option<Duration>) {
        self.calls += 1;
        self.time = time.map(|time| time + self.time.unwrap_or_default());
    }
}

extern "C" fn finish() {
    let Some(Some(Reporter { rank, in_full, otherwise, process })) = REPORTER.get() else { return };
    if *process != std::process::id() || !in_full && *otherwise == Otherwise::PassedOn {
        return;
    }
    let counts = COUNTS.lock();
    let verb = if *otherwise == Otherwise::Refused { "refused" } else { "passed on" };
    if *in_full {
        let served: Vec<_> = counts.served.iter().map(|(call, it)| format!("{call} {}", it.calls)).collect();
        print(&format!(
            "rank {rank} served: {}",
            if served.is_empty() { "nothing".into() } else { served.join(", ") }
        ));
        let timed = || counts.served.iter().filter_map(|(call, it)| Some((call, it.time?)));
        if let Some(total) = timed().map(|(_, time)| time).reduce(|a, b| a + b) {
            let times: Vec<_> = timed().map(|(call, time)| format!("{call} {time:.1?}")).collect();
            print(&format!("rank {rank} spent {total:.1?} in those: {}", times.join(", ")));
        }
        if let Some([shm, ucp, tcp]) = counts.sent {
            let sockets = if tcp > 0 { format!(", and {tcp} through TCP sockets") } else { String::new() };
            print(&format!(
                "rank {rank} sent {shm} messages through shared memory and {ucp} through UCX{sockets}"
            ));
        }
        if counts.unserved.is_empty() {
            print(&format!("rank {rank} {verb}: nothing"));
        }
    }
    for (call, reasons) in &counts.unserved {
        for (reason, Tally { calls, time }) in reasons {
            let time = time.map(|time| format!(", {time:.1?}")).unwrap_or_default();
            print(&format!("rank {rank} {verb}: {call} {calls} ({reason}){time}"));
        }
    }
}
