//! What `ALLHANDS_REPORT=1` prints at exit: the calls that were served and those that were refused.
//!
//! Rank 0 prints its own counts. Other ranks print only if they refused something.

use std::collections::BTreeMap;
use std::sync::OnceLock;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use allhands_core::{Collective, Statistics};
use parking_lot::Mutex;

use crate::failure::print;

/// The rank in the first context, and the process, since a forked child inherits exit handlers.
static REPORTER: OnceLock<(usize, u32)> = OnceLock::new();
static SERVED: [AtomicU64; Collective::ALL.len()] = [const { AtomicU64::new(0) }; _];
static REFUSED: Mutex<BTreeMap<(Collective, String), u64>> = Mutex::new(BTreeMap::new());
/// Messages through shared memory and through UCX, once a context has closed.
static SENT: Mutex<Option<[u64; 2]>> = Mutex::new(None);

/// Returns whether a report is wanted, and arranges for it.
pub fn begin(rank: usize) -> bool {
    let value = std::env::var("ALLHANDS_REPORT").unwrap_or_default().trim().to_ascii_lowercase();
    let wanted = !["", "0", "off", "no", "n", "false"].contains(&value.as_str());
    if wanted && REPORTER.set((rank, std::process::id())).is_ok() {
        // SAFETY: the library is never unloaded, so the function stays valid.
        unsafe { libc::atexit(finish) };
    }
    wanted
}

#[cold]
pub fn served(collective: Collective) {
    SERVED[collective as usize].fetch_add(1, Relaxed);
}

pub fn refused(collective: Collective, cause: &str) {
    *REFUSED.lock().entry((collective, cause.to_owned())).or_default() += 1;
}

pub fn sent(statistics: &Statistics) {
    let mut sent = SENT.lock();
    let [shm, ucp] = sent.get_or_insert_default();
    *shm += statistics.shm_messages + statistics.single_copies;
    *ucp += statistics.ucp_messages;
}

extern "C" fn finish() {
    let Some(&(rank, _)) = REPORTER.get().filter(|(_, process)| *process == std::process::id()) else {
        return;
    };
    let refused = REFUSED.lock();
    if rank == 0 {
        let counts =
            Collective::ALL.iter().zip(&SERVED).map(|(collective, count)| (collective, count.load(Relaxed)));
        let counts: Vec<_> = counts
            .filter(|&(_, count)| count > 0)
            .map(|(collective, count)| format!("{} {count}", collective.name()))
            .collect();
        print(&format!(
            "rank 0 served: {}",
            if counts.is_empty() { "nothing".into() } else { counts.join(", ") }
        ));
        if let Some([shm, ucp]) = *SENT.lock() {
            print(&format!("rank 0 sent {shm} messages through shared memory and {ucp} through UCX"));
        }
        if refused.is_empty() {
            print("rank 0 refused: nothing");
        }
    }
    for ((collective, cause), count) in refused.iter() {
        print(&format!("rank {rank} refused: {} {count} ({cause})", collective.name()));
    }
}
