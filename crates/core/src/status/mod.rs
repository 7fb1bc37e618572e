//! What the ranks of a job are doing, and who holds up the others.
//!
//! `fault::inquiry` collects these reports from the peers, and `runtime::status` passes them to `allhands status`.

mod diagnosis;
mod graph;
#[cfg(test)]
mod tests;

use std::time::Duration;

use serde::{Deserialize, Serialize};

pub use self::diagnosis::{Finding, FindingKind};
pub use crate::runtime::StatusSocket;

/// How long an operation must have made no progress to count as stuck.
const STUCK_AFTER: Duration = Duration::from_secs(1);

/// The ranks that one context knows. A rank's number is its place in this list.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Job {
    /// The world's ranks in their order, and then the other members of its teams, from the largest team on.
    pub ranks: Vec<Rank>,
}

/// One context of a job.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Rank {
    /// The context's id, by which reports name it.
    pub id: u64,
    /// Its host's name.
    pub host: String,
    /// Its process id there.
    pub pid: u32,
    /// What is known of it.
    pub answer: Answer,
}

/// What has come of asking a rank.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Answer {
    /// Nothing, so far.
    Silent,
    /// A signal or a debugger has stopped its process. Only its own host can tell.
    Stopped,
    /// It has closed its context.
    Closed,
    /// It is lost. The text completes the sentence "rank 3 ...".
    Lost(String),
    /// It has answered.
    Report(Report),
}

/// What a rank says about itself.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Report {
    /// Whether its context is still being created.
    pub is_joining: bool,
    /// Whether its context is being closed.
    pub is_closing: bool,
    /// Its first few pending operations, beginning with those that block a thread.
    pub waits: Vec<Wait>,
    /// How many more it has.
    pub omitted: usize,
    /// Whether those include a collective, or a receive that has matched a message.
    pub omits_matched: bool,
    /// The latest collective of its largest team.
    pub latest: Option<String>,
    /// Which of its teams has been revoked, and why.
    pub failure: Option<String>,
}

/// A pending operation.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Wait {
    /// The call with its arguments.
    pub call: String,
    /// The team's name.
    pub team: String,
    /// The team's id.
    pub team_id: u64,
    /// What it needs from the other ranks.
    pub kind: WaitKind,
    /// How long it has made no progress. A transfer counts from its start.
    pub waited: Duration,
    /// Whether a thread waits for it and for nothing else.
    pub blocks: bool,
    /// The ids of the first few contexts that it waits for.
    pub awaited: Vec<u64>,
    /// How many more it waits for.
    pub more_awaited: usize,
    /// Whether any one of them will do.
    pub is_wildcard: bool,
}

/// What an operation needs from the ranks that it waits for.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum WaitKind {
    /// They must make the team's collective of this number, counted from one.
    Collective(u64),
    /// They must take part in the team's agreement.
    Agreement,
    /// They must send or receive.
    #[default]
    Message,
    /// It has matched a message from this context, whose data is on its way.
    Receiving(u64),
    /// It is remote memory access, which their progress threads serve.
    OneSided,
}

impl Rank {
    /// What it has said, if it has.
    pub fn report(&self) -> Option<&Report> {
        if let Answer::Report(report) = &self.answer { Some(report) } else { None }
    }

    /// Its pending operations, as far as they are known.
    pub fn waits(&self) -> &[Wait] {
        self.report().map_or(&[], |report| &report.waits)
    }
}

impl Wait {
    pub(crate) fn is_stuck(&self) -> bool {
        self.waited >= STUCK_AFTER
    }

    /// A collective's number in its team.
    pub fn number(&self) -> Option<u64> {
        if let WaitKind::Collective(number) = self.kind { Some(number) } else { None }
    }
}

/// Shows the call and its team.
impl std::fmt::Display for Wait {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self.number() {
            Some(number) => write!(f, "{}, call {number} of team {}", self.call, self.team),
            None => write!(f, "{} on team {}", self.call, self.team),
        }
    }
}
