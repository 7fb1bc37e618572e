//! The table of teams, and what is remembered of those that were dropped.

mod farm;
mod group;
mod team;

use std::collections::{BTreeMap, VecDeque};
use std::ops::{Index, IndexMut};
use std::rc::Rc;

use allhands_algorithms::Rank;
use slab::Slab;

pub(crate) use self::group::{Group, Member, child_id, no_such_rank};
pub(crate) use self::team::Team;
use crate::Map;
use crate::call::Call;
use crate::error::{Failure, FailureKind};

/// How many retired teams keep a tombstone, from which ranks that still wait on them get a full answer.
const TOMBSTONES: usize = 4096;
/// How many runs of consecutive ids are remembered of the teams that were retired before those.
const FORGOTTEN_RUNS: usize = 1 << 16;
/// Stands for the sender's rank in a message about a team whose order it does not know. The receiver looks it up.
pub(crate) const UNKNOWN_RANK: Rank = Rank::MAX;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub(crate) struct TeamSlot(pub usize);

impl TeamSlot {
    /// The world is a context's first team, and is never retired.
    pub const WORLD: Self = Self(0);
}

/// Whether call `seq` was made by a team whose next call is `next`. Numbers wrap.
pub(crate) fn is_posted(seq: u32, next: u32) -> bool {
    next.wrapping_sub(seq) as i32 > 0
}

/// What remains of a retired team.
pub(crate) struct Tombstone {
    pub name: Rc<str>,
    pub next_seq: u32,
    pub rank: Rank,
    pub failure: Option<Rc<Failure>>,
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
    table: Slab<Box<Team>>,
    by_id: Map<u64, TeamSlot>,
    pub tombstones: Map<u64, Tombstone>,
    /// Their ids, oldest first.
    tombstone_order: VecDeque<u64>,
    /// The first and last ids of runs of teams whose tombstones are gone.
    forgotten: BTreeMap<u64, u64>,
    /// Events for the engine: teams that have been revoked, that may be ready to retire, that will never be made,
    /// and whose tombstone is gone.
    pub revoked: Vec<TeamSlot>,
    pub released: Vec<TeamSlot>,
    pub unmade: Vec<u64>,
    pub expired: Vec<u64>,
    /// A mismatch that was found when no call was left to report it.
    pub late_failure: Option<Rc<Failure>>,
}

impl Index<TeamSlot> for Teams {
    type Output = Team;

    #[inline(always)]
    fn index(&self, slot: TeamSlot) -> &Team {
        &self.table[slot.0]
    }
}

impl IndexMut<TeamSlot> for Teams {
    #[inline(always)]
    fn index_mut(&mut self, slot: TeamSlot) -> &mut Team {
        &mut self.table[slot.0]
    }
}

impl Teams {
    pub fn add(&mut self, team: Team) -> TeamSlot {
        let slot = TeamSlot(self.table.vacant_key());
        self.by_id.insert(team.id, slot);
        self.table.insert(Box::new(team));
        slot
    }

    pub fn find(&self, id: u64) -> Option<TeamSlot> {
        self.by_id.get(&id).copied()
    }

    pub fn slots(&self) -> Vec<TeamSlot> {
        self.table.iter().map(|(index, _)| TeamSlot(index)).collect()
    }

    /// How many slots there are, free ones included.
    pub fn capacity(&self) -> usize {
        self.table.capacity()
    }

    /// The slot with this index, unless it is free.
    pub fn slot_at(&self, index: usize) -> Option<TeamSlot> {
        self.table.contains(index).then_some(TeamSlot(index))
    }

    /// Keeps a team from being retired, until it is released as often.
    #[inline(always)]
    pub fn hold(&mut self, slot: TeamSlot) {
        self[slot].holds += 1;
    }

    #[inline(always)]
    pub fn release(&mut self, slot: TeamSlot) {
        let team = &mut self[slot];
        team.holds -= 1;
        if team.dropped && team.holds == 0 {
            self.released.push(slot);
        }
    }

    /// The application is done with the team. Its operations run on.
    pub fn drop_handle(&mut self, slot: TeamSlot) {
        self[slot].dropped = true;
        self.released.push(slot);
    }

    /// Replaces a team by its tombstone and returns it, if it is dropped and nothing holds it.
    pub fn retire(&mut self, slot: TeamSlot) -> Option<Box<Team>> {
        self.table.get(slot.0).filter(|team| team.dropped && team.holds == 0)?;
        self.note_unseen_failure(slot);
        let team = self.table.remove(slot.0);
        self.by_id.remove(&team.id);
        let (name, failure) = (team.name.clone(), team.failure.clone());
        let (next_seq, rank, calls, latest) = (team.next_seq(), team.rank, team.calls, team.latest());
        self.add_tombstone(team.id, Tombstone { name, next_seq, rank, failure, calls, latest });
        Some(team)
    }

    /// Has a team that other ranks make, and this one will not, count as dropped.
    pub fn abandon_unmade(&mut self, id: u64, rank: Rank, next_seq: u32) {
        let failure = Some(Rc::new(Failure::dropped_by(rank)));
        self.unmade.push(id);
        self.add_tombstone(
            id,
            Tombstone { name: "".into(), next_seq, rank, failure, calls: 0, latest: None },
        );
    }

    fn add_tombstone(&mut self, id: u64, tombstone: Tombstone) {
        if self.tombstone_order.len() == TOMBSTONES
            && let Some(oldest) = self.tombstone_order.pop_front()
        {
            self.tombstones.remove(&oldest);
            self.expired.push(oldest);
            self.forget(oldest);
        }
        self.tombstone_order.push_back(id);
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
    pub fn is_retired(&self, id: u64) -> bool {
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
}
