//! What the ranks' ends mean for the job.

use std::os::unix::process::ExitStatusExt;
use std::process::ExitStatus;
use std::time::{Duration, Instant};

use allhands_oob::launcher::name_ranks;

/// A dying process closes its connections before it can be reaped, so its peers can fail and be reaped first.
const REORDERING: Duration = Duration::from_millis(250);

pub struct End {
    pub rank: usize,
    pub status: ExitStatus,
    pub at: Instant,
    /// Whether the supervisor had begun to stop the ranks.
    pub stopped: bool,
}

/// Completes the sentence "rank 3 ...".
pub fn describe(status: ExitStatus) -> String {
    match status.code() {
        Some(code) => format!("exited with status {code}"),
        None => format!("was killed by {}", status.to_string().replacen(':', "", 1)),
    }
}

/// The job's status and a line that explains it, given the ranks' ends in the order in which they were seen.
pub fn summarize(ends: &[End], keep_going: bool) -> (u8, Option<String>) {
    let failed: Vec<&End> = ends.iter().filter(|end| !end.status.success()).collect();
    let Some(&earliest) = failed.first() else { return (0, None) };
    let lost = |end: &End| end.status.signal().is_some() && !end.stopped;
    let named = |ends: &mut dyn Iterator<Item = &&End>| {
        let mut ranks: Vec<usize> = ends.map(|end| end.rank).collect();
        ranks.sort_unstable();
        (!ranks.is_empty()).then(|| name_ranks(ranks))
    };
    if keep_going && failed.len() < ends.len() && failed.iter().all(|end| lost(end)) {
        return (0, named(&mut failed.iter()).map(|ranks| format!("finished without {ranks}")));
    }
    let first =
        *failed.iter().find(|end| lost(end) && end.at <= earliest.at + REORDERING).unwrap_or(&earliest);
    let mut line = if first.stopped {
        "the job was interrupted".into()
    } else {
        format!("rank {} failed first: it {}", first.rank, describe(first.status))
    };
    for (stopped, what) in [(false, "failed too"), (true, "had to be stopped")] {
        let mut others =
            failed.iter().filter(|end| end.stopped == stopped && (stopped || end.rank != first.rank));
        line.extend(named(&mut others).map(|ranks| format!("; {ranks} {what}")));
    }
    let code = first.status.code().or(first.status.signal().map(|signal| 128 + signal));
    (code.unwrap_or(1) as u8, Some(line))
}
