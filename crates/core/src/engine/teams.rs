//! The engine's side of teams: who is in them, what they have called, and what remains of retired ones.

use std::collections::{BTreeMap, VecDeque};
use std::fmt::Display;
use std::ops::{Index, IndexMut};
use std::rc::Rc;
use std::sync::Arc;
use std::time::{Duration, Instant};

use allhands_algorithms::{Rank, Topology, Tuning};
use hashbrown::HashMap;

use super::cache::Cache;
use super::council::{Claims, Council, Minutes};
use super::peers::PeerId;
use super::watch::MOST_LISTED;
use crate::Error;
use crate::call::Call;
use crate::digest::{digest_tuning, digest_words};
use crate::error::{Failure, FailureKind};
use crate::process::Identity;
use crate::settings::Values;
use crate::wire::Key;

/// How many calls a team remembers.
const HISTORY: usize = 64;
/// How many retired teams are remembered, to answer ranks that still wait on them.
const TOMBSTONES: usize = 4096;
/// How many runs of consecutive ids are remembered of the teams that were retired before those.
const FORGOTTEN_RUNS: usize = 1 << 16;
/// A longer name of a team loses its middle.
const LONGEST_NAME: usize = 120;
/// What a rank calls itself in a team that it never made, and whose order it never learnt. Members know better.
pub(super) const UNKNOWN_RANK: Rank = Rank::MAX;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct TeamSlot(usize);

/// A team's members, and all that they agree on.
#[derive(Clone, Debug)]
pub(crate) struct Roster {
    pub members: Vec<Member>,
    pub crowded: bool,
    pub single_copy: bool,
    pub reproducible: bool,
    pub tuning: Arc<Tuning>,
}

#[derive(Clone, Debug)]
pub(crate) struct Member {
    pub peer: PeerId,
    /// Equal for members that share memory.
    pub host: u32,
    pub domain: u32,
    pub identity: Arc<Identity>,
}

/// A peer seems to have made another call than ours. We wait to learn which.
pub(super) struct Suspicion {
    pub peer: PeerId,
    pub key: Key,
    pub since: Instant,
    /// The failure if it has not, where that is possible.
    pub otherwise: Option<Failure>,
}

pub(crate) struct TeamState {
    pub id: u64,
    pub rank: Rank,
    pub roster: Arc<Roster>,
    pub timeout: Option<Duration>,
    pub failure: Option<Rc<Failure>>,
    /// Whether the application has had the failure as an error.
    pub failure_seen: bool,
    pub tuning_digest: u32,
    pub(super) members: Rc<[PeerId]>,
    pub(super) topology: Topology,
    pub(super) cache: Cache,
    pub(super) suspicion: Option<Suspicion>,
    pub(super) council: Council,
    /// How many of its tasks and agreements are under way.
    pub(super) running: usize,
    /// How it was made, such as `world/split 1 (colour 7)`.
    pub(super) name: Rc<str>,
    first: u32,
    calls: u64,
    history: [Call; HISTORY],
    /// How many teams were derived from this one, by what they were derived with.
    children: HashMap<u64, u64>,
    dropped: bool,
}

impl TeamState {
    /// Gives a call its number.
    #[inline(always)]
    pub(super) fn record(&mut self, call: Call) -> u32 {
        let seq = self.next_seq();
        self.history[seq as usize % HISTORY] = call;
        self.calls += 1;
        seq
    }

    #[inline(always)]
    pub(super) fn next_seq(&self) -> u32 {
        self.first.wrapping_add(self.calls as u32)
    }

    /// The call with this number, while it is remembered.
    pub(super) fn recall(&self, seq: u32) -> Option<Call> {
        let age = u64::from(self.next_seq().wrapping_sub(seq));
        (1..=self.calls.min(HISTORY as u64)).contains(&age).then(|| self.history[seq as usize % HISTORY])
    }

    pub(super) fn latest(&self) -> Option<Call> {
        self.recall(self.next_seq().wrapping_sub(1))
    }

    /// Which call of the team, counted from one, has this number.
    pub(super) fn ordinal(&self, seq: u32) -> u64 {
        (self.calls + 1).saturating_sub(self.next_seq().wrapping_sub(seq).into())
    }

    /// Says which call of which rank of which team a message is about.
    pub fn subject(&self, call: impl Display, seq: Option<u32>) -> String {
        let number = seq.map(|seq| format!(", call {}", self.ordinal(seq))).unwrap_or_default();
        format!("{call}{number} on rank {} of {} in team {}", self.rank, self.members.len(), self.name)
    }

    pub(super) fn rank_of(&self, peer: PeerId) -> Option<Rank> {
        self.members.iter().position(|&member| member == peer).map(|rank| rank as Rank)
    }

    /// Says which processes these ranks are, as a clause to append.
    pub fn locate(&self, ranks: impl IntoIterator<Item = Rank>) -> String {
        let locate = |rank: Rank| {
            Some(format!("; rank {rank} is {}", self.roster.members.get(rank as usize)?.identity))
        };
        ranks.into_iter().take(MOST_LISTED).filter_map(locate).collect()
    }

    /// The error that `subject` ends with. Mismatches and time-outs locate their ranks where they are found.
    pub(super) fn error(&self, failure: &Failure, subject: &str) -> Error {
        let located = matches!(failure.kind, FailureKind::Mismatch | FailureKind::Timeout);
        let text = failure.text.clone() + &self.locate((!located).then_some(failure.rank));
        Failure { text, ..*failure }.error(subject)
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

    /// How many teams have been derived with this recipe, with one more.
    pub fn count_child(&mut self, recipe: u64) -> u64 {
        let count = self.children.entry(recipe).or_default();
        *count += 1;
        *count
    }
}

/// The id of the `count`-th team that is derived from `parent` by `recipe`. Ranks that derive alike get the same.
/// Successive teams have consecutive ids, so remembering many that were dropped takes little memory.
pub(crate) fn child_id(parent: u64, recipe: u64, count: u64) -> u64 {
    digest_words("child", [parent, recipe]).wrapping_add(count)
}

/// Whether call `seq` was made by a team whose next call is `next`. Numbers wrap.
pub(super) fn is_posted(seq: u32, next: u32) -> bool {
    next.wrapping_sub(seq) as i32 > 0
}

/// What remains of a retired team.
pub(super) struct Tombstone {
    pub name: Rc<str>,
    pub next_seq: u32,
    pub rank: Rank,
    pub failure: Option<Rc<Failure>>,
    pub minutes: Minutes,
    /// How many calls it made, and the last of them.
    pub calls: u64,
    pub latest: Option<Call>,
}

impl Tombstone {
    /// The call with this number, if it was the last.
    pub fn recall(&self, seq: u32) -> Option<Call> {
        self.latest.filter(|_| seq.wrapping_add(1) == self.next_seq)
    }
}

#[derive(Default)]
pub(crate) struct Teams {
    table: Vec<Option<Box<TeamState>>>,
    free: Vec<usize>,
    by_id: HashMap<u64, TeamSlot>,
    pub(super) tombstones: HashMap<u64, Tombstone>,
    burials: VecDeque<u64>,
    /// The first and last ids of runs of teams whose tombstones are gone.
    forgotten: BTreeMap<u64, u64>,
    pub(super) claims: Claims,
    /// A mismatch that came to light when no call was left to report it.
    pub late_failure: Option<Rc<Failure>>,
}

impl Index<TeamSlot> for Teams {
    type Output = TeamState;

    #[inline(always)]
    fn index(&self, slot: TeamSlot) -> &TeamState {
        self.table[slot.0].as_ref().expect("a team stays while it has a handle or a task")
    }
}

impl IndexMut<TeamSlot> for Teams {
    #[inline(always)]
    fn index_mut(&mut self, slot: TeamSlot) -> &mut TeamState {
        self.table[slot.0].as_mut().expect("a team stays while it has a handle or a task")
    }
}

impl Teams {
    pub fn add(
        &mut self,
        id: u64,
        name: Rc<str>,
        rank: Rank,
        roster: Arc<Roster>,
        settings: &Values,
    ) -> TeamSlot {
        let (hosts, domains): (Vec<u32>, Vec<u32>) =
            roster.members.iter().map(|it| (it.host, it.domain)).unzip();
        let tuned = *roster.tuning != settings.tune || roster.reproducible != settings.reproducible;
        let team = TeamState {
            id,
            rank,
            timeout: settings.timeout,
            failure: None,
            failure_seen: false,
            tuning_digest: if tuned { digest_tuning(&roster.tuning, roster.reproducible) } else { 0 },
            members: roster.members.iter().map(|member| member.peer).collect(),
            topology: Topology::with_groups(&hosts, &domains)
                .crowded(roster.crowded)
                .single_copy(roster.single_copy),
            cache: Cache::default(),
            suspicion: None,
            council: Council::default(),
            running: 0,
            name,
            first: settings.first_sequence,
            calls: 0,
            history: [Call::default(); HISTORY],
            children: HashMap::new(),
            dropped: false,
            roster,
        };
        let index = self.free.pop().unwrap_or_else(|| {
            self.table.push(None);
            self.table.len() - 1
        });
        self.table[index] = Some(Box::new(team));
        self.by_id.insert(id, TeamSlot(index));
        TeamSlot(index)
    }

    pub(super) fn find(&self, id: u64) -> Option<TeamSlot> {
        self.by_id.get(&id).copied()
    }

    pub fn slots(&self) -> impl Iterator<Item = TeamSlot> {
        self.table.iter().enumerate().filter(|(_, team)| team.is_some()).map(|(index, _)| TeamSlot(index))
    }

    /// Steps through [`slots`](Self::slots) without borrowing or allocating, so teams may retire meanwhile.
    pub(super) fn slot_after(&self, previous: Option<TeamSlot>) -> Option<TeamSlot> {
        let first = previous.map_or(0, |slot| slot.0 + 1);
        (first..self.table.len()).find(|&index| self.table[index].is_some()).map(TeamSlot)
    }

    /// The application is done with the team. Its tasks run on.
    pub fn drop_handle(&mut self, slot: TeamSlot) {
        self[slot].dropped = true;
        self.retire_if_done(slot);
    }

    #[inline(always)]
    pub(super) fn retire_if_done(&mut self, slot: TeamSlot) {
        if self[slot].dropped && self[slot].running == 0 && self[slot].suspicion.is_none() {
            self.retire(slot);
        }
    }

    #[cold]
    fn retire(&mut self, slot: TeamSlot) {
        self.note_unseen_failure(slot);
        let Some(team) = self.table[slot.0].take() else { return };
        self.free.push(slot.0);
        self.by_id.remove(&team.id);
        let (next_seq, latest) = (team.next_seq(), team.latest());
        let TeamState { id, name, rank, failure, calls, council, .. } = *team;
        self.bury(id, Tombstone { name, next_seq, rank, failure, minutes: council.minutes, calls, latest });
    }

    /// Has a team that other ranks make, and this one will not, count as dropped.
    pub(super) fn bury_unborn(&mut self, id: u64, rank: Rank, next_seq: u32) {
        let (minutes, failure) = (Minutes::default(), Some(Rc::new(Failure::dropped_by(rank))));
        self.bury(
            id,
            Tombstone { name: "".into(), next_seq, rank, failure, minutes, calls: 0, latest: None },
        );
    }

    /// The same, if this rank does not know its place there.
    pub fn bury_unknown(&mut self, id: u64, next_seq: u32) {
        self.bury_unborn(id, UNKNOWN_RANK, next_seq);
    }

    fn bury(&mut self, id: u64, tombstone: Tombstone) {
        if self.burials.len() == TOMBSTONES
            && let Some(oldest) = self.burials.pop_front()
        {
            self.tombstones.remove(&oldest);
            self.forget(oldest);
        }
        self.burials.push_back(id);
        self.tombstones.insert(id, tombstone);
    }

    fn forget(&mut self, id: u64) {
        let before = self.forgotten.range(..id).next_back().filter(|(_, last)| **last == id - 1);
        let first = before.map_or(id, |(first, _)| *first);
        let last = id.checked_add(1).and_then(|next| self.forgotten.remove(&next)).unwrap_or(id);
        if first == id && self.forgotten.len() == FORGOTTEN_RUNS {
            self.forgotten.pop_first();
        }
        self.forgotten.insert(first, last);
    }

    /// Whether this rank has dropped the team, however long ago.
    pub(super) fn is_retired(&self, id: u64) -> bool {
        self.tombstones.contains_key(&id)
            || self.forgotten.range(..=id).next_back().is_some_and(|(_, last)| id <= *last)
    }

    /// Keeps a mismatch that the application has not heard of for the context's close to report.
    pub fn note_unseen_failure(&mut self, slot: TeamSlot) {
        let team = &self[slot];
        let failure =
            team.failure.clone().filter(|it| !team.failure_seen && it.kind == FailureKind::Mismatch);
        self.late_failure = self.late_failure.take().or(failure);
    }

    /// Whether no team waits for a peer's answer.
    pub fn are_quiet(&self) -> bool {
        self.slots().all(|slot| self[slot].suspicion.is_none() && !self[slot].council.is_busy())
    }
}
