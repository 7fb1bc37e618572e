//! Collectives: a call finds its plan, tries the inline path, and otherwise becomes a task.
//!
//! A few tasks are polled in every pass. Beyond those, a task that makes no progress is *parked*, and is made ready
//! again by the message, the credit or the room that it lacks. So a pass costs the same however many calls are
//! outstanding.

mod cache;
mod checked;
mod executor;
mod inline;
mod layout;
mod procedure;
mod task;

use std::collections::VecDeque;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use allhands_algorithms::Choice;

use self::cache::{Cache, Planner};
pub(crate) use self::cache::{PlanKey, shape};
use self::executor::Buffers;
pub(crate) use self::executor::{Pool, SliceKernel, SplitReduction};
pub(crate) use self::inline::SpinBudget;
use self::procedure::Continuation;
pub(crate) use self::procedure::{Outcome, Steps, Work};
pub(crate) use self::task::Awaited;
use self::task::{Candidate, Job, Position, Staged, Task};
use crate::base::Base;
use crate::buffer::{RawBufMut, Scratch};
use crate::call::Call;
use crate::channel::{Blocked, Channel, DirectPiece, Fault, PeerId};
use crate::fabric::Fabric;
use crate::log::Level;
use crate::operation::Arguments;
use crate::requests::{RequestId, Subject};
use crate::teams::TeamSlot;
use crate::wire::{Header, Key};
use crate::{Map, Result, Set};

/// How many tasks are polled even if they make no progress.
const POLLED: usize = 8;

#[derive(Clone, Copy, Default, PartialEq, Eq)]
enum State {
    #[default]
    Running,
    /// It has met a fault, and waits for its team to be revoked, which gives it its error.
    Halted,
    /// Its team has been revoked. It ends once it has let go of its buffers.
    Failing,
}

#[derive(Default)]
struct Entry {
    task: Task,
    continuation: Option<Continuation>,
    id: RequestId,
    state: State,
    is_ready: bool,
    /// Its neighbours in the list of its team's tasks.
    older: Option<RequestId>,
    newer: Option<RequestId>,
}

#[derive(Default)]
struct PerTeam {
    cache: Cache,
    oldest: Option<RequestId>,
    newest: Option<RequestId>,
}

#[derive(Default)]
pub(crate) struct Collectives {
    teams: Vec<PerTeam>,
    /// By request.
    tasks: Vec<Entry>,
    /// The tasks by team id and sequence number.
    by_call: Map<(u64, u32), RequestId>,
    /// The tasks that are not parked.
    ready: VecDeque<RequestId>,
    /// The parked tasks that have a send to each peer, in the order in which they were parked.
    blocked: Map<(PeerId, Blocked), VecDeque<usize>>,
    /// All entries of those queues, so that none is there twice.
    listed: Set<(PeerId, Blocked, usize)>,
    /// Events for the engine: tasks that cannot go on.
    pub faults: Vec<(RequestId, Fault)>,
    inline_scratch: Scratch,
    pool: Option<Arc<dyn Pool>>,
    pub plans_built: u64,
    has_warned_of_ipc: bool,
}

impl Collectives {
    pub fn new(pool: Option<Arc<dyn Pool>>) -> Self {
        Self { pool, ..Self::default() }
    }

    /// Empties a team's slot, for a new team or after a retired one.
    pub fn reset_team(&mut self, slot: TeamSlot) {
        self.teams.resize_with(self.teams.len().max(slot.0 + 1), PerTeam::default);
        self.teams[slot.0] = PerTeam::default();
    }

    /// The algorithm that a call would use, or why it would be refused.
    pub fn choice(&mut self, base: &mut Base, slot: TeamSlot, arguments: &Arguments) -> Result<Choice> {
        let call = Call::new(arguments, base.teams[slot].tuning_digest, 0);
        let planner = Planner { base, slot, pool: &self.pool, built: &mut self.plans_built };
        self.teams[slot.0].cache.plan(call, arguments, || planner).map(|plan| plan.choice)
    }

    /// Keeps a call's plan until it is [released](Self::release).
    pub fn prepare(&mut self, base: &mut Base, slot: TeamSlot, arguments: &Arguments) -> Result<PlanKey> {
        let call = Call::new(arguments, base.teams[slot].tuning_digest, 0);
        let planner = Planner { base, slot, pool: &self.pool, built: &mut self.plans_built };
        self.teams[slot.0].cache.prepare(call, arguments, planner)
    }

    pub fn release(&mut self, slot: TeamSlot, key: PlanKey) {
        self.teams[slot.0].cache.release(key);
    }

    /// The algorithm of a team's latest call, while its plan is kept.
    pub fn latest_choice(&self, base: &Base, slot: TeamSlot) -> Option<Choice> {
        self.teams[slot.0].cache.choice(base.teams[slot].latest()?)
    }

    /// Starts a collective. Without a request, it has finished already. If the caller `will_wait` for it at once,
    /// this may itself wait for a moment.
    #[inline(always)]
    pub fn start(
        &mut self,
        base: &mut Base,
        fabric: &mut Fabric,
        slot: TeamSlot,
        arguments: &Arguments,
        flags: u8,
        will_wait: bool,
    ) -> Result<Option<RequestId>> {
        let call = Call::new(arguments, base.teams[slot].tuning_digest, flags);
        base.admit_collective(slot, || call)?;
        let found = self.teams[slot.0].cache.plan(call, arguments, || Planner {
            base,
            slot,
            pool: &self.pool,
            built: &mut self.plans_built,
        });
        let plan = match found {
            Ok(plan) => plan,
            Err(error) => {
                base.teams[slot].record(Call::refused(arguments.operation.collective));
                return Err(error);
            }
        };
        let team = &mut base.teams[slot];
        let key = Key { team: team.id, seq: team.next_seq(), tag: 0 };
        let budget = match (will_wait && self.by_call.is_empty(), base.oversubscribed) {
            (false, _) => SpinBudget::NONE,
            (true, false) => SpinBudget::SPINNING,
            (true, true) => SpinBudget::YIELDING,
        };
        let (input, output) = (arguments.input, arguments.output);
        if (!arguments.is_on_host() | base.settings.cuda_ipc)
            && let Some(staged) =
                Staged::new(arguments, Candidate::new(&base.settings, team, plan, arguments.operation))
        {
            let job = Job { key, plan: Rc::clone(plan), user: arguments.user, input, output };
            return Ok(self.start_staged(base, fabric, slot, job, staged, arguments.operation.timeout));
        }
        // An observer must see every call, and the inline path opens no request.
        let rest = match self
            .inline_scratch
            .reserve(plan.inline.scratch)
            .filter(|_| base.requests.observer.is_none())
        {
            Some(scratch) => inline::run(
                &mut base.channel,
                fabric,
                plan,
                key,
                &Buffers::new(input, output, scratch),
                budget,
                base.system.yield_core,
            ),
            None => Some(Position::default()),
        };
        team.record(call);
        let Some(position) = rest else { return Ok(None) };
        let job = Job { key, plan: Rc::clone(plan), user: arguments.user, input, output };
        let timeout = arguments.operation.timeout.or(team.timeout);
        let id = base.open(slot, Subject::Collective { call, seq: key.seq }, timeout);
        Ok(self.start_task(base, fabric, id, job, position))
    }

    #[cold]
    fn start_staged(
        &mut self,
        base: &mut Base,
        fabric: &mut Fabric,
        slot: TeamSlot,
        job: Job,
        staged: Box<Staged>,
        timeout: Option<Duration>,
    ) -> Option<RequestId> {
        let (call, team) = (job.plan.call, &mut base.teams[slot]);
        let (seq, timeout) = (team.record(call), timeout.or(team.timeout));
        let id = base.open(slot, Subject::Collective { call, seq }, timeout);
        id.entry_in(&mut self.tasks).task.staged = Some(staged);
        self.start_task(base, fabric, id, job, Position::default())
    }

    #[inline(never)]
    fn start_task(
        &mut self,
        base: &mut Base,
        fabric: &mut Fabric,
        id: RequestId,
        job: Job,
        from: Position,
    ) -> Option<RequestId> {
        if let Some(observer) = &mut base.requests.observer {
            observer.chose(id, job.plan.choice);
        }
        let team = &mut self.teams[base.requests[id].team.0];
        let older = team.newest.replace(id);
        match older {
            Some(older) => self.tasks[older.index()].newer = Some(id),
            None => team.oldest = Some(id),
        }
        let (entry, key) = (id.entry_in(&mut self.tasks), job.key);
        (entry.id, entry.state, entry.is_ready, entry.older, entry.newer) =
            (id, State::Running, false, older, None);
        let begun = entry.task.begin(&mut base.channel, job, from, &mut self.inline_scratch);
        let outcome = begun.and_then(|()| entry.task.advance(&mut base.channel, fabric));
        match self.follow_up(base, fabric, id, outcome) {
            Ok(true) => {
                self.end(base, id);
                base.requests.take(id);
                return None;
            }
            Ok(false) => {}
            Err(fault) => self.halt(id, *fault),
        }
        self.by_call.insert((key.team, key.seq), id);
        self.make_ready(id);
        Some(id)
    }

    #[cold]
    fn halt(&mut self, id: RequestId, fault: Fault) {
        self.tasks[id.index()].state = State::Halted;
        self.faults.push((id, fault));
    }

    #[inline(always)]
    fn end(&mut self, base: &mut Base, id: RequestId) {
        let (entry, slot) = (&mut self.tasks[id.index()], base.requests[id].team);
        entry.task.end(&mut base.channel);
        // Dropping the staged state waits for its device copies.
        if let Some(cause) = entry.task.staged.take().and_then(|staged| staged.obstacle)
            && !std::mem::replace(&mut self.has_warned_of_ipc, true)
        {
            base.log(Level::Warn, |_| {
                format!("CUDA IPC could not be used, so such calls are staged: {cause}")
            });
        }
        entry.continuation = None;
        let (older, newer, failed) = (entry.older, entry.newer, entry.state == State::Failing);
        let team = &mut self.teams[slot.0];
        *older.map_or(&mut team.oldest, |older| &mut self.tasks[older.index()].newer) = newer;
        *newer.map_or(&mut team.newest, |newer| &mut self.tasks[newer.index()].older) = older;
        let error =
            failed.then(|| base.team_error(slot, &base.requests[id].subject.describe(&base.teams[slot])));
        base.end(id, error.flatten());
    }

    #[inline(always)]
    fn make_ready(&mut self, id: RequestId) {
        if !std::mem::replace(&mut self.tasks[id.index()].is_ready, true) {
            self.ready.push_back(id);
        }
    }

    /// Gives each ready task a turn. Returns whether anything happened.
    #[inline(always)]
    pub fn progress(&mut self, base: &mut Base, fabric: &mut Fabric) -> bool {
        if !self.blocked.is_empty() {
            self.wake_senders(&base.channel);
        }
        let mut moved = false;
        for _ in 0..self.ready.len() {
            let id = self.ready[0];
            let entry = &mut self.tasks[id.index()];
            base.channel.moved = false;
            let outcome = match entry.state {
                State::Running => entry.task.advance(&mut base.channel, fabric),
                state => Ok(entry.task.stop(&mut base.channel, fabric) && state == State::Failing),
            };
            let outcome = self.follow_up(base, fabric, id, outcome);
            self.ready.pop_front();
            moved |= base.channel.moved || !matches!(outcome, Ok(false));
            match outcome {
                Ok(true) => {
                    let job = self.tasks[id.index()].task.job.as_ref();
                    job.map(|job| self.by_call.remove(&(job.key.team, job.key.seq)));
                    self.end(base, id);
                    continue;
                }
                Ok(false) if base.channel.moved => base.requests[id].stalled_since = None,
                Ok(false) if self.ready.len() >= POLLED && self.park(id) => continue,
                Ok(false) => {}
                Err(fault) => self.halt(id, *fault),
            }
            self.ready.push_back(id);
        }
        moved
    }

    /// Stops polling a task, unless a transport has one of its buffers, or it waits for a GPU.
    fn park(&mut self, id: RequestId) -> bool {
        let entry = &mut self.tasks[id.index()];
        if entry.task.awaited().any(|it| it.is_rendezvous)
            || entry.task.staged.as_ref().is_some_and(|it| it.awaits_device)
        {
            return false;
        }
        entry.is_ready = false;
        for (peer, reason) in entry.task.sends().filter_map(|send| Some((send.to.peer, send.blocked?))) {
            if self.listed.insert((peer, reason, id.index())) {
                self.blocked.entry((peer, reason)).or_default().push_back(id.index());
            }
        }
        true
    }

    /// Makes the first task of each queue of blocked senders ready. It stays the first until its send has gone.
    fn wake_senders(&mut self, channel: &Channel) {
        self.blocked.retain(|&(peer, reason), queue| {
            while let Some(&index) = queue.front() {
                let entry = &mut self.tasks[index];
                if entry.task.sends().any(|send| send.to.peer == peer && send.blocked == Some(reason)) {
                    if (reason == Blocked::Room || channel[peer].credit > 0)
                        && !std::mem::replace(&mut entry.is_ready, true)
                    {
                        self.ready.push_back(entry.id);
                    }
                    return true;
                }
                self.listed.remove(&(peer, reason, index));
                queue.pop_front();
            }
            false
        });
    }

    /// The task of the call that a key belongs to.
    #[inline]
    pub fn find(&self, key: Key) -> Option<RequestId> {
        self.by_call.get(&(key.team, key.seq)).copied()
    }

    /// Makes that task ready, since something has come for it.
    pub fn wake(&mut self, key: Key) {
        self.find(key).into_iter().for_each(|id| self.make_ready(id));
    }

    /// Makes the tasks ready that wait for a peer which is gone, so that they notice.
    pub fn wake_after_departure(&mut self, channel: &Channel) {
        for &id in self.by_call.values() {
            let entry = &mut self.tasks[id.index()];
            if !entry.is_ready && entry.task.awaited().any(|it| channel[it.envelope.peer].gone().is_some()) {
                entry.is_ready = true;
                self.ready.push_back(id);
            }
        }
    }

    /// Passes a piece in a transport's memory to its task. Returns whether that took it.
    #[inline]
    pub fn deliver(&mut self, base: &mut Base, from: PeerId, header: &Header, piece: &[u8]) -> bool {
        let Some(id) = self.find(header.key) else { return false };
        let taken = self.tasks[id.index()].task.deliver(&mut base.channel, from, header, piece);
        if taken {
            base.requests[id].stalled_since = None;
            self.make_ready(id);
        }
        taken
    }

    /// As [`Task::place`].
    pub fn place(&mut self, base: &mut Base, piece: &DirectPiece) -> Option<RawBufMut> {
        let id = self.find(piece.header.key)?;
        let place = self.tasks[id.index()].task.place(&base.channel, piece)?;
        base.requests[id].stalled_since = None;
        self.make_ready(id);
        Some(place)
    }

    /// Ends the tasks of a team that has been revoked, each once it has let go of its buffers.
    pub fn fail_team(&mut self, base: &mut Base, fabric: &mut Fabric, slot: TeamSlot) {
        let mut next = self.teams[slot.0].oldest;
        while let Some(id) = next {
            let entry = &mut self.tasks[id.index()];
            (entry.state, next) = (State::Failing, entry.newer);
            entry.task.stop(&mut base.channel, fabric);
            base.teams[slot].failure_seen = true;
            self.make_ready(id);
        }
    }

    /// How many tasks there are.
    #[inline(always)]
    pub fn len(&self) -> usize {
        self.by_call.len()
    }

    /// How many of them are polled.
    #[inline(always)]
    pub fn ready(&self) -> usize {
        self.ready.len()
    }

    /// Whether a task waits for a transport to let go of its buffers, which no event announces.
    pub fn is_stopping(&self) -> bool {
        self.ready.iter().any(|id| self.tasks[id.index()].state != State::Running)
    }

    pub fn is_running(&self, id: RequestId) -> bool {
        self.tasks[id.index()].state == State::Running
    }

    /// What a task's messages carry.
    pub fn signature(&self, id: RequestId) -> u32 {
        self.tasks[id.index()].task.job.as_ref().map_or(0, |job| job.plan.signature)
    }

    /// A team's oldest task.
    pub fn oldest(&self, slot: TeamSlot) -> Option<RequestId> {
        self.teams[slot.0].oldest
    }

    /// Whether a task is its team's oldest.
    pub fn is_oldest(&self, id: RequestId) -> bool {
        self.tasks[id.index()].older.is_none()
    }

    pub fn awaited(&self, id: RequestId) -> impl Iterator<Item = Awaited> {
        self.tasks[id.index()].task.awaited()
    }
}
