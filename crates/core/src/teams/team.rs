//! One team: its group, its sequence numbers and the history of its calls.

use std::fmt::Display;
use std::rc::Rc;
use std::sync::Arc;
use std::time::{Duration, Instant};

use allhands_algorithms::{Rank, Topology};

use super::Group;
use crate::call::Call;
use crate::channel::PeerId;
use crate::digest::digest_tuning;
use crate::error::{Failure, FailureKind, MAX_LISTED};
use crate::settings::Values;
use crate::{Error, Map, Set};

/// How many calls a team remembers.
const HISTORY: usize = 64;
/// A longer name of a team loses its middle.
const LONGEST_NAME: usize = 120;

pub(crate) struct Team {
    pub id: u64,
    pub rank: Rank,
    /// How it was made, such as `world/split 1 (colour 7)`.
    pub name: Rc<str>,
    pub group: Arc<Group>,
    /// The peer of each rank.
    pub members: Rc<[PeerId]>,
    pub topology: Topology,
    /// A digest of the rules that it was given on top of the context's, or zero.
    pub tuning_digest: u32,
    pub timeout: Option<Duration>,
    /// Why it was revoked.
    pub failure: Option<Rc<Failure>>,
    /// Whether the application has had that failure as an error.
    pub failure_seen: bool,
    /// The members that will send nothing more on it, and whether each is closing or has dropped the team.
    pub left: Map<PeerId, bool>,
    /// The members of a farm that a revocation or a broken transfer has shown to have failed.
    pub failed: Set<Rank>,
    /// Whether it joins a listener and a client. Its receives may then wait for hours.
    pub is_connection: bool,
    /// When its last agreement began. If this rank has been stopped since, the others may have excluded it.
    pub agreed_at: Instant,
    /// How many operations, handlers and unanswered probes keep it from being retired.
    pub(super) holds: usize,
    /// Whether the application has dropped it.
    pub dropped: bool,
    first: u32,
    pub(super) calls: u64,
    history: [Call; HISTORY],
    /// How many teams were derived from this one, by what they were derived with.
    children: Map<u64, u64>,
}

impl Team {
    pub fn new(
        id: u64,
        name: Rc<str>,
        rank: Rank,
        group: Arc<Group>,
        settings: &Values,
        now: Instant,
    ) -> Self {
        let (hosts, domains): (Vec<u32>, Vec<u32>) =
            group.members.iter().map(|it| (it.host, it.domain)).unzip();
        let tuned = *group.tuning != settings.tune || group.reproducible != settings.reproducible;
        Self {
            id,
            rank,
            name,
            members: group.members.iter().map(|member| member.peer).collect(),
            topology: Topology::with_groups(&hosts, &domains)
                .oversubscribed(group.oversubscribed)
                .single_copy(group.single_copy)
                .link_speed(group.link_speed),
            tuning_digest: if tuned { digest_tuning(&group.tuning, group.reproducible) } else { 0 },
            timeout: settings.timeout,
            failure: None,
            failure_seen: false,
            left: Map::default(),
            failed: Set::default(),
            is_connection: false,
            agreed_at: now,
            holds: 0,
            dropped: false,
            first: settings.first_sequence,
            calls: 0,
            history: [Call::default(); HISTORY],
            children: Map::default(),
            group,
        }
    }

    /// Gives a call its number.
    #[inline(always)]
    pub fn record(&mut self, call: Call) -> u32 {
        let seq = self.next_seq();
        self.history[seq as usize % HISTORY] = call;
        self.calls += 1;
        seq
    }

    #[inline(always)]
    pub fn next_seq(&self) -> u32 {
        self.first.wrapping_add(self.calls as u32)
    }

    /// The call with this number, while it is remembered.
    pub fn recall(&self, seq: u32) -> Option<Call> {
        let age = u64::from(self.next_seq().wrapping_sub(seq));
        (1..=self.calls.min(HISTORY as u64)).contains(&age).then(|| self.history[seq as usize % HISTORY])
    }

    pub fn latest(&self) -> Option<Call> {
        self.recall(self.next_seq().wrapping_sub(1))
    }

    /// Which call of the team, counted from one, has this number.
    pub fn ordinal(&self, seq: u32) -> u64 {
        (self.calls + 1).saturating_sub(self.next_seq().wrapping_sub(seq).into())
    }

    /// Says which call of which rank of which team a message is about.
    pub fn subject(&self, call: impl Display, seq: Option<u32>) -> String {
        let number = seq.map(|seq| format!(", call {}", self.ordinal(seq))).unwrap_or_default();
        format!("{call}{number} on rank {} of {} in team {}", self.rank, self.members.len(), self.name)
    }

    pub fn rank_of(&self, peer: PeerId) -> Option<Rank> {
        self.members.iter().position(|&member| member == peer).map(|rank| rank as Rank)
    }

    /// Says which processes these ranks are, as a clause to append.
    pub fn locate(&self, ranks: impl IntoIterator<Item = Rank>) -> String {
        let locate = |rank: Rank| {
            Some(format!("; rank {rank} is {}", self.group.members.get(rank as usize)?.identity))
        };
        ranks.into_iter().take(MAX_LISTED).filter_map(locate).collect()
    }

    /// The error that `subject` ends with. Mismatches and time-outs locate their ranks where they are found.
    pub fn error(&self, failure: &Failure, subject: &str) -> Error {
        let located = matches!(failure.kind, FailureKind::Mismatch | FailureKind::Timeout);
        let text = failure.text.clone() + &self.locate((!located).then_some(failure.rank));
        Failure { text, ..*failure }.error(subject)
    }

    /// The last few calls before `seq`, in brackets.
    pub fn calls_before(&self, seq: u32) -> String {
        let before = (1..=3).map_while(|age| self.recall(seq.wrapping_sub(age))).map(|call| call.to_string());
        match before.collect::<Vec<_>>().join(", after ") {
            calls if calls.is_empty() => calls,
            calls => format!(" (on rank {} it came after {calls})", self.rank),
        }
    }

    /// The name of a team that is made from this one.
    pub fn child_name(&self, origin: &str) -> Rc<str> {
        let name = format!("{}/{origin}", self.name);
        let cut = name.match_indices('/').map(|(at, _)| at).find(|at| name.len() - at < LONGEST_NAME);
        match cut.filter(|_| name.len() > LONGEST_NAME) {
            Some(at) => format!("world/...{}", name[at..].trim_start_matches("/...")).into(),
            None => name.into(),
        }
    }

    /// Counts one more team that is derived with this recipe, and returns the count.
    pub fn count_child(&mut self, recipe: u64) -> u64 {
        let count = self.children.entry(recipe).or_default();
        *count += 1;
        *count
    }
}
