//! Follows the ends of a job's ranks, and decides what the supervisors do about them.

use std::collections::{BTreeMap, BTreeSet};
use std::mem;
use std::ops::Range;
use std::os::unix::process::ExitStatusExt;
use std::process::ExitStatus;
use std::sync::Arc;
use std::time::Instant;

use allhands_oob::launcher::{Losses, Server, name_ranks};
use serde::{Deserialize, Serialize};

use super::status::{self, Cause, End};

/// What every supervisor of the job is to do.
#[derive(Clone, Serialize, Deserialize)]
pub enum Action {
    Print(String),
    /// Start the grace period. Ranks that outlast it end with this cause.
    Stop(Cause),
    /// All ranks have ended. Print the line and exit with the status.
    Finish(u8, Option<String>),
}

pub struct Coordinator {
    /// The rendezvous, if this process serves it.
    server: Option<Arc<Server>>,
    keep_going: bool,
    running: BTreeSet<usize>,
    ends: Vec<End>,
    /// How often each rank has been replaced, and the replacements that have yet to join a team.
    replaced: BTreeMap<usize, usize>,
    waiting: BTreeSet<usize>,
    is_stopping: bool,
    /// When to name the first failure, if ranks are still running then.
    announce_at: Option<Instant>,
    actions: Vec<Action>,
}

impl Coordinator {
    pub fn new(
        server: Option<Arc<Server>>,
        ranks: impl IntoIterator<Item = usize>,
        keep_going: bool,
    ) -> Self {
        Self {
            server,
            keep_going,
            running: ranks.into_iter().collect(),
            ends: Vec::new(),
            replaced: BTreeMap::new(),
            waiting: BTreeSet::new(),
            is_stopping: false,
            announce_at: None,
            actions: Vec::new(),
        }
    }

    /// Whether it has nothing to decide until a rank ends.
    pub fn is_idle(&self) -> bool {
        self.ends.is_empty()
    }

    pub fn is_stopping(&self) -> bool {
        self.is_stopping
    }

    /// Drops the lines that it has yet to hand out, because another coordinator has had them printed.
    pub fn forget_lines(&mut self) {
        self.actions.retain(|action| !matches!(action, Action::Print(_)));
    }

    pub fn rank_ended(&mut self, rank: usize, status: ExitStatus, cause: Cause) {
        let end = End { rank, status, at: Instant::now(), cause };
        if self.record(end) && !status.success() && cause == Cause::Own {
            self.go_on_without(format!("rank {rank} {}", end.describe()));
        }
    }

    /// Has a failed rank count as running again, if another runs that could admit its replacement.
    pub fn replace(&mut self, rank: usize, status: ExitStatus, times: usize) -> bool {
        let count = self.replaced.get(&rank).map_or(1, |count| count + 1);
        let has_others = self.running.difference(&self.waiting).any(|&other| other != rank);
        if status.success() || self.is_stopping || count > times || !has_others {
            return false;
        }
        let how = status::describe(status);
        self.server.iter().for_each(|server| server.rank_ended(rank, &how));
        self.actions.push(Action::Print(format!("rank {rank} {how}; starting a replacement")));
        self.replaced.insert(rank, count);
        self.waiting.insert(rank);
        true
    }

    pub fn is_replaced(&self, rank: usize) -> bool {
        self.replaced.contains_key(&rank)
    }

    /// A rank's replacement has joined a team.
    pub fn admitted(&mut self, rank: usize) {
        self.waiting.remove(&rank);
    }

    /// Whether all ranks that still run were shrunk away, or are replacements that nobody has admitted.
    fn are_all_left_out(&self) -> bool {
        let members: BTreeSet<usize> = self.running.difference(&self.waiting).copied().collect();
        // If a shrink has left out a rank that was replaced since, that applied to the old process only.
        members.is_empty()
            || !members.iter().any(|&rank| self.is_replaced(rank))
                && status::finished_without(&members, &self.ends, &self.losses())
    }

    /// Counts the running ranks of a host as killed, because its launcher is gone or does not answer.
    pub fn host_lost(&mut self, host: usize, ranks: Range<usize>) {
        let lost: Vec<usize> = self.running.range(ranks).copied().collect();
        let (status, cause) = (ExitStatus::from_raw(libc::SIGKILL), Cause::HostLost(host));
        for &rank in &lost {
            self.record(End { rank, status, at: Instant::now(), cause });
        }
        if !lost.is_empty() {
            self.go_on_without(format!("lost the launcher of host {host}, with {}", name_ranks(lost)));
        }
    }

    /// Returns whether the end is new.
    fn record(&mut self, end: End) -> bool {
        if !self.running.remove(&end.rank) {
            return false;
        }
        self.server.iter().for_each(|server| server.rank_ended(end.rank, &end.describe()));
        self.ends.push(end);
        if !end.status.success() && !self.keep_going && !self.is_stopping {
            self.announce_at = Some(end.at + status::REORDERING);
            self.stop(Cause::Stopped);
        }
        true
    }

    fn go_on_without(&mut self, what_happened: String) {
        if self.keep_going && !self.is_stopping && !self.running.is_empty() {
            self.actions.push(Action::Print(format!("{what_happened}; the others keep going")));
        }
    }

    pub fn stop(&mut self, cause: Cause) {
        if !mem::replace(&mut self.is_stopping, true) {
            self.actions.push(Action::Stop(cause));
        }
    }

    fn losses(&self) -> Losses {
        self.server.as_deref().map(Server::losses).unwrap_or_default()
    }

    /// What is to be done now.
    pub fn decide(&mut self) -> Vec<Action> {
        if self.running.is_empty() {
            let (status, line) = status::summarize(&self.ends, &self.losses(), self.keep_going);
            self.actions.push(Action::Finish(status, line));
        } else if self.announce_at.is_some_and(|at| at <= Instant::now()) {
            if let Some(first) = status::original_failure(&self.ends, &self.losses()) {
                self.announce_at = None;
                self.actions.push(Action::Print(format!(
                    "rank {} {}; ending the job",
                    first.rank,
                    first.describe()
                )));
            }
        } else if !self.is_stopping && !self.is_idle() && self.are_all_left_out() {
            let ranks = name_ranks(self.running.iter().copied());
            self.actions.push(Action::Print(format!(
                "ending {ranks}, which the others left out before they finished"
            )));
            self.stop(Cause::Excluded);
        }
        mem::take(&mut self.actions)
    }
}
