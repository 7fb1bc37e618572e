//! A team: a handle to run operations on, and to derive further teams from.

use std::sync::Arc;
use std::time::Duration;

use allhands_algorithms::{Choice, Collective, Rank, Tuning};

use super::lock::Shared;
use crate::call::Call;
use crate::digest::digest_words;
use crate::error::{Failure, listed};
use crate::teams::{Group, TeamSlot, UNKNOWN_RANK, child_id};
use crate::{Context, Error, Path, Result};

/// An ordered set of ranks. It keeps its context alive. Dropping it is local and immediate.
///
/// Operations match across ranks by the order in which they start on the team.
pub struct Team {
    pub(crate) shared: Arc<Shared>,
    pub(crate) slot: TeamSlot,
    pub(crate) id: u64,
    rank: usize,
    pub(crate) group: Arc<Group>,
    /// The world belongs to the context, not to its handles.
    is_world: bool,
    context: Context,
}

impl Drop for Team {
    fn drop(&mut self) {
        if self.group.is_farm && std::thread::panicking() {
            // The others would take this for an orderly end.
            self.revoke_for_panic();
        }
        if !self.is_world
            && let Ok(mut engine) = self.shared.enter()
        {
            engine.drop_team(self.slot);
        }
    }
}

impl Team {
    pub(crate) fn world(context: &Context, slot: TeamSlot, rank: usize, group: Arc<Group>) -> Self {
        Self {
            shared: Arc::clone(context.shared()),
            slot,
            id: context.shared().enter().map_or(0, |engine| engine.base().teams[slot].id),
            rank,
            group,
            is_world: true,
            context: context.clone(),
        }
    }

    /// Makes the team that is derived from this one by `recipe` for the n-th time, with no communication.
    fn derive(&self, kind: &str, details: &str, recipe: u64, rank: usize, group: Arc<Group>) -> Result<Self> {
        let count = self.count_child(recipe)?;
        self.adopt(child_id(self.id, recipe, count), &format!("{kind} {count}{details}"), rank, group)
    }

    /// Counts one more team that is derived from this one with this recipe, and returns the count.
    pub(crate) fn count_child(&self, recipe: u64) -> Result<u64> {
        Ok(self.shared.enter()?.update(|sub, _| sub.base.teams[self.slot].count_child(recipe)))
    }

    /// Makes a team of this one's context, with its time limit. Its name is this one's and `origin`.
    pub(crate) fn adopt(&self, id: u64, origin: &str, rank: usize, group: Arc<Group>) -> Result<Self> {
        let slot =
            self.shared.enter()?.add_team(id, Some((self.slot, origin)), rank as Rank, Arc::clone(&group));
        Ok(Self {
            shared: Arc::clone(&self.shared),
            slot,
            id,
            rank,
            group,
            is_world: false,
            context: self.context.clone(),
        })
    }

    /// This rank.
    #[inline]
    pub fn rank(&self) -> usize {
        self.rank
    }

    /// The number of ranks.
    #[inline]
    pub fn size(&self) -> usize {
        self.group.members.len()
    }

    /// The context.
    pub fn context(&self) -> &Context {
        &self.context
    }

    /// A member's rank in the context's world. `None` if there is no such member, or it is not in the world.
    pub fn context_rank(&self, rank: usize) -> Option<usize> {
        Some(self.group.members.get(rank)?.peer as usize).filter(|&peer| peer < self.context.size())
    }

    /// How a member is reached.
    pub fn path(&self, rank: usize) -> Result<Path> {
        let peer = self.group.member(rank)?.peer;
        Ok(self.shared.enter()?.update(|sub, _| sub.fabric.path(sub.base.channel[peer].route)))
    }

    /// Whether tuning rules apply, without which no valid call is [`Error::Unsupported`].
    pub fn is_tuned(&self) -> bool {
        !self.group.tuning.is_empty()
    }

    /// The algorithm of the latest call.
    pub fn latest_algorithm(&self) -> Option<Choice> {
        self.shared.enter().ok()?.update(|sub, _| sub.coll.latest_choice(&sub.base, self.slot))
    }

    /// The error for a call that a layer above refuses. It uses up the call's number, to stay in step.
    #[cold]
    pub fn refuse(&self, collective: Collective, cause: &str) -> Error {
        match self.shared.enter() {
            Ok(mut engine) => engine.update(|sub, _| {
                let team = &mut sub.base.teams[self.slot];
                team.record(Call::refused(collective));
                Error::invalid(format!("{} was refused: {cause}", team.subject(collective.name(), None)))
            }),
            Err(error) => error,
        }
    }

    /// Sets the time after which this rank's later operations fail.
    pub fn set_timeout(&self, timeout: Option<Duration>) {
        if let Ok(mut engine) = self.shared.enter() {
            engine.update(|sub, _| sub.base.teams[self.slot].timeout = timeout);
        }
    }

    pub(crate) fn timeout(&self) -> Result<Option<Duration>> {
        Ok(self.shared.enter()?.base().teams[self.slot].timeout)
    }

    /// A team of the same ranks, on which the loss of a rank fails only the operations that need it.
    pub fn farm(&self) -> Result<Self> {
        self.copy_as_farm(true)
    }

    pub(crate) fn copy_as_farm(&self, is_farm: bool) -> Result<Self> {
        let group = Arc::new(Group { is_farm, ..Group::clone(&self.group) });
        self.derive(
            if is_farm { "farm" } else { "duplicate" },
            "",
            digest_words("farm", []),
            self.rank,
            group,
        )
    }

    /// The ranks that are known to have died, been cut off or panicked while they were in the team.
    pub fn failed(&self) -> Vec<usize> {
        let Ok(mut engine) = self.shared.enter() else { return Vec::new() };
        engine.update(|sub, _| {
            sub.check_local_peers();
            sub.base.watch_members(self.slot, 0);
        });
        engine.sweep();
        (0..self.size()).filter(|&rank| engine.base().has_failed(self.slot, rank as Rank)).collect()
    }

    /// Fails all operations on the team, running and later ones, on all ranks. Any thread may call this.
    pub fn revoke(&self, reason: &str) {
        self.fail(|rank| Failure::revoked_by(rank, reason));
    }

    /// Revokes the team because this rank is unwinding.
    pub fn revoke_for_panic(&self) {
        self.fail(Failure::panic_of);
    }

    fn fail(&self, failure: impl Fn(Rank) -> Failure) {
        if let Ok(mut engine) = self.shared.enter() {
            engine.revoke([self.slot], failure);
        }
    }

    /// The team of these ranks, in this order. Only they call it, with no communication.
    ///
    /// The n-th calls with the same list and `salt` make the same team.
    pub fn subset(&self, ranks: &[usize], salt: u64) -> Result<Self> {
        let (rank, group) = self.select(ranks)?;
        let recipe = digest_words("subset", ranks.iter().map(|&rank| rank as u64).chain([salt]));
        let details = format!(" (ranks {})", listed(ranks.iter().map(usize::to_string)));
        self.derive("subset", &details, recipe, rank, group)
    }

    /// The team of the ranks that share memory with this one, with no communication.
    pub fn local(&self) -> Result<Self> {
        let members = &self.group.members;
        let ranks: Vec<usize> =
            (0..self.size()).filter(|&rank| members[rank].host == members[self.rank].host).collect();
        let (rank, group) = self.select(&ranks)?;
        self.derive("local", "", digest_words("local", ranks.iter().map(|&rank| rank as u64)), rank, group)
    }

    /// A team of the same ranks, whose algorithms follow `rules` first. All ranks call it alike.
    pub fn tuned(&self, rules: &str, reproducible: Option<bool>) -> Result<Self> {
        let rules = Tuning::parse(rules).map_err(|cause| Error::settings(cause.to_string()))?;
        let kind = if rules.is_empty() && reproducible.is_none() { "duplicate" } else { "tuned" };
        let tuning = Arc::new(rules.then(Tuning::clone(&self.group.tuning)));
        let reproducible = reproducible.unwrap_or(self.group.reproducible);
        self.derive(
            kind,
            "",
            digest_words("tuned", []),
            self.rank,
            Arc::new(Group { tuning, reproducible, ..Group::clone(&self.group) }),
        )
    }

    /// The team of the ranks with this colour, ordered by key and then by rank. It starts at the call.
    pub fn split(&self, colour: Option<u64>, key: i64) -> impl Future<Output = Result<Option<Self>>> + Send {
        /// The split may succeed on other ranks alone. Those must not wait for this one in their new team.
        struct Unmade<'a>(&'a Shared, Option<u64>);
        impl Drop for Unmade<'_> {
            fn drop(&mut self) {
                if let Some(id) = self.1
                    && let Ok(mut engine) = self.0.enter()
                {
                    engine.update(|sub, _| {
                        sub.base.teams.abandon_unmade(id, UNKNOWN_RANK, sub.base.settings.first_sequence)
                    });
                }
            }
        }

        let count = self.count_child(digest_words("split", [])).unwrap_or(0);
        let unmade = Unmade(
            &self.shared,
            colour.map(|colour| child_id(self.id, digest_words("split", [colour]), count)),
        );
        let all = self.exchange([u64::from(colour.is_some()), colour.unwrap_or(0), key as u64], None);
        async move {
            let mut unmade = unmade;
            let all = all.await?;
            let (Some(colour), Some(id)) = (colour, unmade.1.take()) else { return Ok(None) };
            let mut ranks: Vec<usize> =
                (0..self.size()).filter(|&rank| all[rank][..2] == [1, colour]).collect();
            ranks.sort_by_key(|&rank| all[rank][2] as i64);
            let (rank, group) = self.select(&ranks)?;
            self.adopt(id, &format!("split {count} (colour {colour})"), rank, group).map(Some)
        }
    }

    /// This rank's place among `ranks`, and their group.
    pub(crate) fn select(&self, ranks: &[usize]) -> Result<(usize, Arc<Group>)> {
        self.group.select(self.rank, ranks)
    }
}
