//! A team: a handle to run operations on, and to derive further teams from.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use allhands_algorithms::{Choice, Collective, Rank, Tuning};
use bytemuck::Pod;

use crate::call::Call;
use crate::digest::digest_words;
use crate::engine::{Member, Roster, TeamSlot, child_id, listed};
use crate::error::FailureKind;
use crate::shared::Shared;
use crate::{Context, Error, Operation, Path, Request, Result};

/// An ordered set of ranks. It keeps its context alive. Dropping it is local and immediate.
///
/// Operations match across ranks by the order in which they start on the team.
pub struct Team {
    pub(crate) shared: Arc<Shared>,
    pub(crate) slot: TeamSlot,
    pub(crate) id: u64,
    rank: usize,
    roster: Arc<Roster>,
    /// The world belongs to the context, not to its handles.
    is_world: bool,
    context: Context,
}

impl Drop for Team {
    fn drop(&mut self) {
        if !self.is_world
            && let Ok(mut engine) = self.shared.enter()
        {
            engine.teams.drop_handle(self.slot);
        }
    }
}

impl Team {
    pub(crate) fn world(context: &Context, slot: TeamSlot, rank: usize, roster: Arc<Roster>) -> Self {
        Self {
            shared: Arc::clone(context.shared()),
            slot,
            id: context.shared().enter().map_or(0, |engine| engine.teams[slot].id),
            rank,
            roster,
            is_world: true,
            context: context.clone(),
        }
    }

    /// Makes the team that is derived from this one by `recipe` for the n-th time, with no communication.
    fn derive(
        &self,
        kind: &str,
        details: &str,
        recipe: u64,
        rank: usize,
        roster: Arc<Roster>,
    ) -> Result<Self> {
        let count = self.shared.enter()?.teams[self.slot].count_child(recipe);
        self.adopt(child_id(self.id, recipe, count), &format!("{kind} {count}{details}"), rank, roster)
    }

    /// Makes a team of this one's context, with its time limit. Its name is this one's and `origin`.
    pub(crate) fn adopt(&self, id: u64, origin: &str, rank: usize, roster: Arc<Roster>) -> Result<Self> {
        let mut guard = self.shared.enter()?;
        let engine = &mut *guard;
        let name = engine.teams[self.slot].child_name(origin);
        let slot = engine.teams.add(id, name, rank as Rank, Arc::clone(&roster), &engine.settings);
        engine.teams[slot].timeout = engine.teams[self.slot].timeout;
        engine.catch_up(slot, self.slot);
        engine.preconnect(&roster);
        Ok(Self {
            shared: Arc::clone(&self.shared),
            slot,
            id,
            rank,
            roster,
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
        self.roster.members.len()
    }

    /// The context.
    pub fn context(&self) -> &Context {
        &self.context
    }

    /// A member's rank in the context's world. `None` if there is no such member, or it is not in the world.
    pub fn context_rank(&self, rank: usize) -> Option<usize> {
        Some(self.roster.members.get(rank)?.peer as usize).filter(|&peer| peer < self.context.size())
    }

    /// How a member is reached.
    pub fn path(&self, rank: usize) -> Result<Path> {
        let member = self.member(rank)?;
        Ok(self.shared.enter()?.io.path(member.peer))
    }

    fn member(&self, rank: usize) -> Result<Member> {
        let unknown = || {
            Error::invalid(format!("there is no rank {rank}: the team's ranks are 0 to {}", self.size() - 1))
        };
        self.roster.members.get(rank).cloned().ok_or_else(unknown)
    }

    /// Runs an operation to its end.
    ///
    /// # Safety
    /// As for [`start`](Self::start).
    #[inline]
    pub unsafe fn run(&self, operation: &Operation) -> Result<()> {
        self.shared.guarded(
            self.shared.enter()?,
            #[inline(always)]
            |mut engine| {
                // SAFETY: the caller vouches for the buffers.
                match unsafe { engine.start(self.slot, operation, 0, true) }? {
                    None => Ok(()),
                    Some(ticket) => self.shared.wait(engine, ticket),
                }
            },
        )
    }

    /// As [`run`](Self::run), but it never sleeps. Whenever it finds nothing to do it calls `idle`, without the
    /// context's lock, so that a library which must be polled keeps moving.
    ///
    /// # Safety
    /// As for [`start`](Self::start).
    #[inline]
    pub unsafe fn run_idling(&self, operation: &Operation, mut idle: impl FnMut()) -> Result<()> {
        self.shared.guarded(
            self.shared.enter()?,
            #[inline(always)]
            |mut engine| {
                // SAFETY: the caller vouches for the buffers.
                match unsafe { engine.start(self.slot, operation, 0, true) }? {
                    None => Ok(()),
                    Some(ticket) => self
                        .shared
                        .wait_until(engine, ticket, None, false, &mut idle)
                        .expect("it has no deadline"),
                }
            },
        )
    }

    /// Starts an operation, which advances even while the caller is away.
    ///
    /// # Safety
    /// The buffers are as large as the operation says, and do not overlap. Until it has ended they and its
    /// reduction stay valid for any thread, nothing else writes to them, and nothing else reads the output.
    pub unsafe fn start(&self, operation: &Operation) -> Result<Request> {
        let ticket = self.shared.guarded(self.shared.enter()?, |mut engine| {
            // SAFETY: the caller vouches for the buffers.
            unsafe { engine.start(self.slot, operation, 0, false) }
        })?;
        if ticket.is_some() {
            self.shared.leave_running();
        }
        Ok(Request::new(&self.shared, ticket))
    }

    /// Starts an operation whose end [`Context::progress`] reports with `token`. True if it has ended
    /// already; then, as after an error, there is no report. If the caller `will_wait` for it at once, this
    /// may itself wait for a moment.
    ///
    /// # Safety
    /// As for [`start`](Self::start).
    #[inline]
    pub unsafe fn post(&self, operation: &Operation, token: usize, will_wait: bool) -> Result<bool> {
        let mut engine = self.shared.enter()?;
        // SAFETY: the caller vouches for the buffers.
        let Some(ticket) = unsafe { engine.start(self.slot, operation, 0, will_wait) }? else {
            return Ok(true);
        };
        engine.tasks.report(ticket, token);
        self.shared.reporting.store(true, Relaxed);
        // Once the lock is released, another thread may end the operation and drop this team.
        if !will_wait {
            self.shared.leave_running();
        }
        Ok(false)
    }

    /// The algorithm that an operation would use, or why it would be refused. It uses up no call number.
    ///
    /// # Safety
    /// The operation's reduction is valid. Its buffers are not looked at.
    pub unsafe fn check(&self, operation: &Operation) -> Result<Choice> {
        let mut guard = self.shared.enter()?;
        let engine = &mut *guard;
        let team = &mut engine.teams[self.slot];
        // SAFETY: the caller vouches for the reduction.
        team.choice(
            unsafe { Call::new(operation, team.tuning_digest, 0) },
            operation,
            &engine.settings,
            &engine.io.peers,
        )
    }

    /// Whether tuning rules apply, without which no valid call is [`Error::Unsupported`].
    pub fn is_tuned(&self) -> bool {
        !self.roster.tuning.is_empty()
    }

    /// The algorithm of the latest call.
    pub fn latest_algorithm(&self) -> Option<Choice> {
        self.shared.enter().ok()?.teams[self.slot].latest_choice()
    }

    /// The error for a call that a layer above refuses. It uses up the call's number, to stay in step.
    #[cold]
    pub fn refuse(&self, collective: Collective, cause: &str) -> Error {
        match self.shared.enter() {
            Ok(mut engine) => {
                Error::invalid(format!("{} was refused: {cause}", engine.refuse(self.slot, collective)))
            }
            Err(error) => error,
        }
    }

    /// Sets the time after which this rank's later operations fail.
    pub fn set_timeout(&self, timeout: Option<Duration>) {
        if let Ok(mut engine) = self.shared.enter() {
            engine.teams[self.slot].timeout = timeout;
        }
    }

    /// Fails all operations on the team, running and later ones, on all ranks. Any thread may call this.
    pub fn revoke(&self, reason: &str) {
        self.fail(FailureKind::Revoked, format!("rank {} revoked the team: {reason}", self.rank));
    }

    /// Revokes the team because this rank is unwinding.
    pub fn revoke_for_panic(&self) {
        self.fail(FailureKind::Peer, format!("rank {} panicked", self.rank));
    }

    fn fail(&self, kind: FailureKind, text: String) {
        if let Ok(mut engine) = self.shared.enter() {
            engine.revoke(self.slot, kind.of(self.rank as Rank, text));
            engine.sweep();
        }
    }

    /// The team of these ranks, in this order. Only they call it, with no communication.
    ///
    /// The n-th calls with the same list and `salt` make the same team.
    pub fn subset(&self, ranks: &[usize], salt: u64) -> Result<Self> {
        let (rank, roster) = self.select(ranks)?;
        let recipe = digest_words("subset", ranks.iter().map(|&rank| rank as u64).chain([salt]));
        let details = format!(" (ranks {})", listed(ranks.iter().map(usize::to_string)));
        self.derive("subset", &details, recipe, rank, roster)
    }

    /// The team of the ranks that share memory with this one, with no communication.
    pub fn local(&self) -> Result<Self> {
        let members = &self.roster.members;
        let ranks: Vec<usize> =
            (0..self.size()).filter(|&rank| members[rank].host == members[self.rank].host).collect();
        let (rank, roster) = self.select(&ranks)?;
        self.derive("local", "", digest_words("local", ranks.iter().map(|&rank| rank as u64)), rank, roster)
    }

    /// A team of the same ranks, whose algorithms follow `rules` first. All ranks call it alike.
    pub fn tuned(&self, rules: &str, reproducible: Option<bool>) -> Result<Self> {
        let rules = Tuning::parse(rules).map_err(|cause| Error::settings(cause.to_string()))?;
        let tuning = Arc::new(rules.then(Tuning::clone(&self.roster.tuning)));
        let reproducible = reproducible.unwrap_or(self.roster.reproducible);
        self.derive(
            "tuned",
            "",
            digest_words("tuned", []),
            self.rank,
            Arc::new(Roster { tuning, reproducible, ..Roster::clone(&self.roster) }),
        )
    }

    /// The team of the ranks with this colour, ordered by key and then by rank. It starts at the call.
    pub fn split(&self, colour: Option<u64>, key: i64) -> impl Future<Output = Result<Option<Self>>> + Send {
        /// The split may succeed on other ranks alone. Those must not wait for this one in their new team.
        struct Unborn<'a>(&'a Shared, Option<u64>);
        impl Drop for Unborn<'_> {
            fn drop(&mut self) {
                if let Some(id) = self.1
                    && let Ok(mut engine) = self.0.enter()
                {
                    let first = engine.settings.first_sequence;
                    engine.teams.bury_unknown(id, first);
                }
            }
        }

        let count = self
            .shared
            .enter()
            .map_or(0, |mut engine| engine.teams[self.slot].count_child(digest_words("split", [])));
        let unborn = Unborn(
            &self.shared,
            colour.map(|colour| child_id(self.id, digest_words("split", [colour]), count)),
        );
        let all = self.exchange([u64::from(colour.is_some()), colour.unwrap_or(0), key as u64], None);
        async move {
            let mut unborn = unborn;
            let all = all.await?;
            let (Some(colour), Some(id)) = (colour, unborn.1.take()) else { return Ok(None) };
            let mut ranks: Vec<usize> =
                (0..self.size()).filter(|&rank| all[rank][..2] == [1, colour]).collect();
            ranks.sort_by_key(|&rank| all[rank][2] as i64);
            let (rank, roster) = self.select(&ranks)?;
            self.adopt(id, &format!("split {count} (colour {colour})"), rank, roster).map(Some)
        }
    }

    /// Starts an allgather for setting up a team, which the service worker carries if there is one.
    pub(crate) fn exchange<T: Pod + Send>(
        &self,
        own: T,
        timeout: Option<Duration>,
    ) -> impl Future<Output = Result<Vec<T>>> + Send + use<T> {
        /// Hands the vector to the engine if the future is dropped early.
        struct Pending<T: Send + 'static>(Option<Request>, Vec<T>);
        impl<T: Send + 'static> Drop for Pending<T> {
            fn drop(&mut self) {
                if let Some(request) = self.0.take() {
                    request.detach(Box::new(std::mem::take(&mut self.1)));
                }
            }
        }

        let mut all = vec![own; self.size()];
        let (output, bytes) = (all.as_mut_ptr().cast(), size_of::<T>());
        let operation =
            Operation { output, bytes, in_place: true, timeout, ..Operation::new(Collective::Allgather) };
        // SAFETY: the vector has a block for each rank, and `Pending` keeps it until the operation has ended.
        let ticket = self
            .shared
            .enter()
            .and_then(|mut engine| unsafe { engine.start(self.slot, &operation, Call::SETUP, false) });
        let pending = ticket.map(|ticket| Pending(Some(Request::new(&self.shared, ticket)), all));
        async move {
            let mut pending = pending?;
            if let Some(request) = &mut pending.0 {
                request.await?;
            }
            Ok(std::mem::take(&mut pending.1))
        }
    }

    /// This rank's place among `ranks`, and their roster.
    pub(crate) fn select(&self, ranks: &[usize]) -> Result<(usize, Arc<Roster>)> {
        let members = ranks.iter().map(|&rank| self.member(rank)).collect::<Result<Vec<_>>>()?;
        let mut sorted = ranks.to_vec();
        sorted.sort_unstable();
        if let Some(pair) = sorted.windows(2).find(|pair| pair[0] == pair[1]) {
            return Err(Error::invalid(format!(
                "rank {} is listed twice; a team has each rank once",
                pair[0]
            )));
        }
        let absent =
            || Error::invalid(format!("rank {} is not in the list; only members create a team", self.rank));
        let rank = ranks.iter().position(|&rank| rank == self.rank).ok_or_else(absent)?;
        Ok((rank, Arc::new(Roster { members, tuning: Arc::clone(&self.roster.tuning), ..*self.roster })))
    }
}
