//! What the ranks' ends mean for the job.

use std::collections::BTreeSet;
use std::os::unix::process::ExitStatusExt;
use std::process::ExitStatus;
use std::time::{Duration, Instant};

use allhands_oob::launcher::{Losses, name_ranks};
use serde::{Deserialize, Serialize};

/// A dying process closes its connections before it can be reaped, so its peers can fail and be reaped first.
pub const REORDERING: Duration = Duration::from_millis(250);

#[derive(Clone, Copy)]
pub struct End {
    pub rank: usize,
    pub status: ExitStatus,
    pub at: Instant,
    pub cause: Cause,
}

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
pub enum Cause {
    /// The supervisor had no part in it.
    Own,
    /// The supervisor had begun to stop the job.
    Stopped,
    /// The supervisor ended it because the others had finished without it.
    Excluded,
    /// The launcher of its host, which has this index, was lost.
    HostLost(usize),
}

impl End {
    /// Whether `--keep-going` lets the job succeed without this rank.
    fn is_loss(&self) -> bool {
        self.cause == Cause::Excluded || self.is_spontaneous() && self.status.signal().is_some()
    }

    /// Whether the rank ended before any supervisor tried to end it.
    fn is_spontaneous(&self) -> bool {
        matches!(self.cause, Cause::Own | Cause::HostLost(_))
    }

    /// Completes the sentence "rank 3 ...".
    pub fn describe(&self) -> String {
        match self.cause {
            Cause::HostLost(host) => format!("was lost with the launcher of host {host}"),
            _ => describe(self.status),
        }
    }
}

/// Completes the sentence "rank 3 ...".
pub fn describe(status: ExitStatus) -> String {
    match status.code() {
        Some(code) => format!("exited with status {code}"),
        None => format!("was killed by {}", status.to_string().replacen(':', "", 1)),
    }
}

fn failures(ends: &[End]) -> impl Iterator<Item = &End> + Clone {
    ends.iter().filter(|end| !end.status.success())
}

/// The earliest failure that neither the supervisor nor, as far as is known, another rank's has caused.
pub fn original_failure<'a>(ends: &'a [End], losses: &Losses) -> Option<&'a End> {
    let succeeded: BTreeSet<usize> =
        ends.iter().filter(|end| end.status.success()).map(|end| end.rank).collect();
    let is_original = |end: &&End| losses.failed.get(&end.rank).is_none_or(|lost| lost.is_subset(&succeeded));
    let mut own = failures(ends).filter(|end| end.is_spontaneous());
    let earliest = own.clone().find(is_original)?;
    own.find(|end| end.is_loss() && end.at <= earliest.at + REORDERING).or(Some(earliest))
}

/// Whether some ranks have finished, and each of them had left all of `running` out of its team.
pub fn finished_without(running: &BTreeSet<usize>, ends: &[End], losses: &Losses) -> bool {
    let excluded: BTreeSet<usize> = losses.excluded.values().flatten().copied().collect();
    let took_part = |end: &&End| end.status.success() || losses.excluded.contains_key(&end.rank);
    let mut finished = ends.iter().filter(|end| !excluded.contains(&end.rank)).filter(took_part).peekable();
    finished.peek().is_some()
        && finished.all(|end| losses.excluded.get(&end.rank).is_some_and(|lost| running.is_subset(lost)))
}

/// The job's status and a line that explains it, given the ranks' ends in the order in which they were seen.
pub fn summarize(ends: &[End], losses: &Losses, keep_going: bool) -> (u8, Option<String>) {
    let Some(first) = original_failure(ends, losses).or(failures(ends).next()) else { return (0, None) };
    let named = |wanted: &dyn Fn(&&End) -> bool| {
        let ranks: BTreeSet<usize> = failures(ends).filter(wanted).map(|end| end.rank).collect();
        (!ranks.is_empty()).then(|| name_ranks(ranks))
    };
    if keep_going && failures(ends).count() < ends.len() && failures(ends).all(End::is_loss) {
        return (0, named(&|_| true).map(|ranks| format!("finished without {ranks}")));
    }
    let mut line = match first.is_spontaneous() {
        true => format!("rank {} failed first: it {}", first.rank, first.describe()),
        false => "the job was interrupted".into(),
    };
    let others = named(&|end| end.is_spontaneous() && end.rank != first.rank);
    line.extend(others.map(|ranks| format!("; {ranks} failed too")));
    line.extend(named(&|end| !end.is_spontaneous()).map(|ranks| format!("; {ranks} had to be stopped")));
    let code = first.status.code().or(first.status.signal().map(|signal| 128 + signal));
    (code.unwrap_or(1) as u8, Some(line))
}
