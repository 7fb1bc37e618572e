//! The engine's side of teams: who is in them, what they have called, and what remains of retired ones.

use std::collections::VecDeque;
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
use crate::call::{Call, digest};
use crate::error::{Failure, FailureKind};
use crate::settings::Values;
use crate::wire::Key;

/// How many calls a team remembers.
const HISTORY: usize = 64;
/// How many retired teams are remembered, to answer ranks that still wait on them.
const TOMBSTONES: usize = 4096;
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

#[derive(Clone, Copy, Debug)]
pub(crate) struct Member {
    pub peer: PeerId,
    /// Equal for members that share memory.
    pub host: u32,
    pub domain: u32,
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
    name: String,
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

    /// A number that no other team derived from this one has. Ranks that derive alike get the same.
    pub fn child_id(&mut self, recipe: u64) -> u64 {
        digest(&(self.count_child(recipe), recipe, self.id))
    }

    /// How many teams have been derived with this recipe, with one more.
    pub fn count_child(&mut self, recipe: u64) -> u64 {
        let count = self.children.entry(recipe).or_default();
        *count += 1;
        *count
    }
}

/// Whether call `seq` was made by a team whose next call is `next`. Numbers wrap.
pub(super) fn is_posted(seq: u32, next: u32) -> bool {
    next.wrapping_sub(seq) as i32 > 0
}

/// What remains of a retired team.
pub(super) struct Tombstone {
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
    pub fn add(&mut self, id: u64, rank: Rank, roster: Arc<Roster>, settings: &Values) -> TeamSlot {
        let (hosts, domains): (Vec<u32>, Vec<u32>) =
            roster.members.iter().map(|it| (it.host, it.domain)).unzip();
        let tuned = *roster.tuning != settings.tune || roster.reproducible != settings.reproducible;
        let team = TeamState {
            id,
            rank,
            timeout: settings.timeout,
            failure: None,
            failure_seen: false,
            tuning_digest: if tuned { digest(&(&roster.tuning, roster.reproducible)) as u32 } else { 0 },
            members: roster.members.iter().map(|member| member.peer).collect(),
            topology: Topology::with_groups(&hosts, &domains)
                .crowded(roster.crowded)
                .single_copy(roster.single_copy),
            cache: Cache::default(),
            suspicion: None,
            council: Council::default(),
            running: 0,
            name: if self.table.is_empty() { "world".into() } else { format!("{:08x}", id as u32) },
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
        let TeamState { id, rank, failure, calls, council, .. } = *team;
        self.bury(id, Tombstone { next_seq, rank, failure, minutes: council.minutes, calls, latest });
    }

    /// Has a team that other ranks make, and this one will not, count as dropped.
    pub(super) fn bury_unborn(&mut self, id: u64, rank: Rank, next_seq: u32) {
        let (minutes, failure) = (Minutes::default(), Some(Rc::new(Failure::dropped_by(rank))));
        self.bury(id, Tombstone { next_seq, rank, failure, minutes, calls: 0, latest: None });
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
        }
        self.burials.push_back(id);
        self.tombstones.insert(id, tombstone);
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
