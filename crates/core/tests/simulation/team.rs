//! A team's handle, with the calls of `runtime::Team` that the programs need.

use std::cell::Cell;
use std::sync::Arc;

use allhands_algorithms::{Collective, Rank as TeamRank};

use super::buffer::Buffer;
use super::ledger::ANY_SOURCE_WITHIN;
use super::rank::{Rank, Request};
use super::world;
use crate::call::Call;
use crate::digest::digest_words;
use crate::fault::{Purpose, Verdict};
use crate::teams::{Group, TeamSlot, UNKNOWN_RANK, child_id};
use crate::transfer::{RecvArgs, TransferArgs};
use crate::{Operation, Result};

pub struct Team<'a> {
    pub rank: &'a Rank,
    pub slot: TeamSlot,
    pub id: u64,
    /// This rank in the team.
    pub own: usize,
    group: Arc<Group>,
    agreements: Cell<u32>,
    is_world: bool,
}

/// Runs a destructor's work on the engine, unless it is forgotten.
pub struct Guard<'a, F: FnMut(&mut crate::engine::Engine)>(pub &'a Rank, pub F);

impl<F: FnMut(&mut crate::engine::Engine)> Drop for Guard<'_, F> {
    fn drop(&mut self) {
        self.0.clean_up(&mut self.1);
    }
}

impl Drop for Team<'_> {
    fn drop(&mut self) {
        if !self.is_world {
            self.rank.clean_up(|engine| engine.drop_team(self.slot));
        }
    }
}

impl<'a> Team<'a> {
    pub fn world(rank: &'a Rank, slot: TeamSlot, id: u64, group: Arc<Group>) -> Self {
        Self { rank, slot, id, own: rank.id as usize, group, agreements: Cell::new(0), is_world: true }
    }

    pub fn size(&self) -> usize {
        self.group.members.len()
    }

    /// Names the team in the ledger. A rank that finds all others dead cannot know that they once shrank without it,
    /// and so makes a team with the id of theirs.
    pub fn name(&self) -> u64 {
        digest_words("members", self.group.members.iter().map(|member| member.peer.into()).chain([self.id]))
    }

    /// The team of some of this one's ranks, with no communication.
    pub fn child(&self, id: u64, origin: &str, ranks: &[usize]) -> Self {
        let (own, group) = self.group.select(self.own, ranks).unwrap();
        self.adopt(id, origin, own, group)
    }

    pub fn farm(&self) -> Self {
        let group = Arc::new(Group { is_farm: true, ..Group::clone(&self.group) });
        self.adopt(child_id(self.id, digest_words("farm", []), 1), "farm", self.own, group)
    }

    fn adopt(&self, id: u64, origin: &str, own: usize, group: Arc<Group>) -> Self {
        let parent = Some((self.slot, origin));
        let slot =
            self.rank.engine(|engine| engine.add_team(id, parent, own as TeamRank, Arc::clone(&group)));
        Self { rank: self.rank, slot, id, own, group, agreements: Cell::new(0), is_world: false }
    }

    /// Starts a collective on these buffers.
    pub fn start(&self, operation: Operation, flags: u8, buffers: Vec<Buffer>) -> Result<Request<'a>> {
        let operation = Operation { timeout: self.rank.timeout(), ..operation };
        // SAFETY: the buffers are as large as the operation says, and stay allocated until the run has ended.
        let arguments = unsafe { operation.arguments(self.own, self.size()) };
        let will_wait = self.rank.once_in(2);
        let started = self.rank.engine(|engine| engine.start(self.slot, &arguments, flags, will_wait));
        if matches!(started, Ok(None)) && self.size() > 1 {
            world::with(|world| world.count("collectives that ended at their start"));
        }
        Request::new(self.rank, started, buffers)
    }

    /// Starts a transfer on these buffers. The caller waits for a `blocking` one at once.
    pub fn transfer(
        &self,
        transfer: TransferArgs,
        blocking: bool,
        buffers: Vec<Buffer>,
    ) -> Result<Request<'a>> {
        let is_from_any = matches!(transfer, TransferArgs::Receive(RecvArgs { from: None, .. }));
        let needs_limit = is_from_any && !world::with(|world| world.scenario.has_timeout());
        let timeout = self.rank.timeout().or(needs_limit.then_some(ANY_SOURCE_WITHIN));
        let started =
            self.rank.engine(|engine| engine.start_transfer(self.slot, &transfer, timeout, blocking));
        Request::new(self.rank, started, buffers)
    }

    pub async fn barrier(&self) -> Result<()> {
        self.start(Operation::new(Collective::Barrier), 0, Vec::new())?.wait().await.map(drop)
    }

    /// The allgather that sets up teams and windows.
    pub async fn exchange<T: bytemuck::Pod>(&self, own: T) -> Result<Vec<T>> {
        let mut all = Buffer::of(bytemuck::cast_slice(&vec![own; self.size()]));
        let (output, bytes) = (all.as_ptr(), size_of::<T>());
        let operation = Operation { output, bytes, in_place: true, ..Operation::new(Collective::Allgather) };
        let all = self.start(operation, Call::SETUP, vec![all])?.wait().await?;
        Ok(bytemuck::cast_slice(all[0].words()).to_vec())
    }

    /// The team of the ranks with this colour, ordered by key. There is none for colour 0.
    pub async fn split(&self, colour: u32, key: u32) -> Result<Option<Self>> {
        let count = self.rank.engine(|it| it.update(|sub, _| sub.base.teams[self.slot].count_child(0)));
        let id = child_id(self.id, digest_words("split", [colour.into()]), count);
        let unmade = Guard(self.rank, |engine| {
            engine.update(|sub, _| {
                sub.base.teams.abandon_unmade(id, UNKNOWN_RANK, sub.base.settings.first_sequence)
            })
        });
        let all = self.exchange([colour, key]).await?;
        std::mem::forget(unmade);
        let mut ranks: Vec<usize> = (0..self.size()).filter(|&rank| all[rank][0] == colour).collect();
        ranks.sort_by_key(|&rank| all[rank][1]);
        Ok((colour != 0).then(|| self.child(id, &format!("split {count} (colour {colour})"), &ranks)))
    }

    pub async fn agree(&self, flags: u32) -> Result<u32> {
        Ok(self.agreement(Purpose::Agree, flags).await?.flags)
    }

    pub async fn shrink(&self) -> Result<Self> {
        let verdict = self.agreement(Purpose::Shrink, 0).await?;
        if verdict.members.len() < self.size() {
            world::with(|world| world.count("teams that shrank"));
        }
        Ok(self.child(verdict.id, &format!("shrink {}", verdict.number), &verdict.members))
    }

    async fn agreement(&self, purpose: Purpose, flags: u32) -> Result<Verdict> {
        self.rank.doing.set("in an agreement");
        self.agreements.set(self.agreements.get() + 1);
        world::with(|world| world.note_flags((self.name(), self.agreements.get()), self.own, flags));
        let id = self
            .rank
            .checked(self.rank.engine(|engine| engine.start_agreement(self.slot, purpose, flags)))?;
        Request::new(self.rank, Ok(Some(id)), Vec::new())?.wait().await?;
        let verdict =
            self.rank.engine(|it| it.update(|_, faults| faults.take_verdict(id))).expect("it succeeded");
        world::with(|world| world.check_verdict(self.rank.id, self.name(), &verdict));
        Ok(verdict)
    }
}
