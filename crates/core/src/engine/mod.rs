//! The engine: it runs plans as tasks, a little at each call.
//!
//! | Module | Job |
//! |---|---|
//! | [`cache`] | turns a call into a plan, once |
//! | [`tasks`], [`run`] | a task's life, and its way through segments and rounds |
//! | [`sprint`] | small plans within a host, without a task |
//! | [`outbound`], [`inbound`] | one message's way out and in; with [`run`], all that touches buffers |
//! | [`peers`], [`io`], [`intake`] | queues, credit and transports |
//! | [`teams`], [`control`], [`watch`] | teams, and finding and spreading their failures |
//! | [`post`] | point-to-point messages and remote memory |
//! | [`council`] | agreeing on who is left |
//! | [`trace`] | the timeline |

mod cache;
mod control;
mod council;
mod inbound;
mod intake;
mod io;
mod outbound;
mod peers;
mod post;
mod run;
mod sprint;
mod tasks;
mod teams;
mod trace;
mod watch;

use std::task::Waker;
use std::time::{Duration, Instant};

use allhands_algorithms::Collective;

pub(crate) use self::council::{Claim, Purpose, Verdict};
pub use self::io::{Path, Statistics};
pub(crate) use self::peers::{PeerId, Route};
pub(crate) use self::post::{Event, Trigger};
pub(crate) use self::tasks::{Deferred, Notify, Ticket};
pub(crate) use self::teams::{Member, Roster, TeamSlot, child_id};
pub(crate) use self::trace::Trace;
pub(crate) use self::watch::listed;
use self::{
    io::Io,
    post::Post,
    run::Job,
    sprint::{Patience, Position},
    tasks::Tasks,
    teams::Teams,
};
use crate::call::Call;
use crate::helper::Descriptors;
use crate::settings::Values;
use crate::wire::Key;
use crate::{Error, Operation, Result};

/// Passes in one call of [`Engine::advance`], when passes are cheap and no other rank needs the core.
const BURST: u32 = 32;
/// Fruitless calls of [`Engine::advance`] between looks at the peers that no task waits for.
const SWEEP_EVERY: u32 = 16;

pub(crate) struct Engine {
    pub settings: Values,
    /// Whether this machine's ranks outnumber its cores.
    pub crowded: bool,
    /// Whether new operations are refused.
    pub closing: bool,
    /// Why a collective whose request was dropped has failed while the context closed.
    pub unclaimed_failure: Option<Error>,
    pub io: Io,
    pub teams: Teams,
    pub tasks: Tasks,
    pub post: Post,
    pub deferred: Deferred,
    /// Wakers to wake at a time.
    pub alarms: Vec<(Instant, Waker)>,
    pub vigil: watch::Vigil,
    pub trace: Option<Box<Trace>>,
    /// Fruitless calls in a row.
    idle: u32,
}

// SAFETY: the `Rc`s never leave the engine, so they move between threads all together. The pointers are to
// buffers and closures that `start`'s callers have lent to whichever thread runs the engine.
unsafe impl Send for Engine {}

impl Engine {
    pub fn new(settings: Values, shm: Option<allhands_tl_shm::Transport>) -> Self {
        Self {
            io: Io::new(&settings, shm),
            settings,
            crowded: false,
            closing: false,
            unclaimed_failure: None,
            teams: Teams::default(),
            tasks: Tasks::default(),
            post: Post::default(),
            deferred: Deferred::default(),
            alarms: Vec::new(),
            vigil: watch::Vigil::default(),
            trace: None,
            idle: 0,
        }
    }

    /// Starts an operation. Without a ticket, it has finished already. If the caller `will_wait` for it at
    /// once, this may itself wait for a moment.
    ///
    /// # Safety
    /// As for [`crate::Team::start`].
    #[inline(always)]
    pub unsafe fn start(
        &mut self,
        slot: TeamSlot,
        operation: &Operation,
        flags: u8,
        will_wait: bool,
    ) -> Result<Option<Ticket>> {
        if self.trace.is_some() {
            // SAFETY: the caller makes the same promise.
            return unsafe { self.start_traced(slot, operation, flags) };
        }
        let team = &mut self.teams[slot];
        // SAFETY: the caller vouches for the reduction.
        let call = unsafe { Call::new(operation, team.tuning_digest, flags) };
        if team.failure.is_some() || self.closing {
            return Err(self.refusal(slot, call));
        }
        let plan = match team.plan(call, operation, &self.settings, &self.io.peers) {
            Ok(plan) => plan,
            Err(error) => {
                team.record(Call::refused(operation.collective));
                return Err(error);
            }
        };
        let key = Key { team: team.id, seq: team.next_seq(), tag: 0 };
        let patience = match (will_wait && self.tasks.active.is_empty(), self.crowded) {
            (false, _) => Patience::NONE,
            (true, false) => Patience::SPINNING,
            (true, true) => Patience::YIELDING,
        };
        // SAFETY: the caller vouches for the buffers.
        let rest = unsafe { sprint::run(&mut self.io, &team.cache[plan], key, operation, patience) };
        team.record(call);
        let Some(position) = rest else { return Ok(None) };
        let job = Job::new(key, team.cache[plan].clone(), operation);
        let timeout = operation.timeout.or(team.timeout);
        self.start_task(slot, job, position, timeout)
    }

    #[inline(never)]
    fn start_task(
        &mut self,
        slot: TeamSlot,
        job: Job,
        from: Position,
        timeout: Option<Duration>,
    ) -> Result<Option<Ticket>> {
        let index = self.tasks.begin(slot, job);
        self.tasks[index].run.skip_to(&mut self.io, from);
        let outcome = self.tasks[index].run.pump(&mut self.io);
        if matches!(outcome, Ok(true)) {
            self.tasks.release(index, &mut self.io);
            return Ok(None);
        }
        self.teams[slot].running += 1;
        let ticket = self.tasks.activate(index, timeout);
        if let Err(fault) = outcome {
            self.fail(index, *fault);
        }
        Ok(Some(ticket))
    }

    #[cold]
    fn refusal(&mut self, slot: TeamSlot, call: impl std::fmt::Display) -> Error {
        let team = &mut self.teams[slot];
        let subject = team.subject(call, None);
        match team.failure.as_ref().filter(|_| !self.closing) {
            Some(failure) => {
                team.failure_seen = true;
                team.error(failure, &subject)
            }
            None => Error::after_close(&subject),
        }
    }

    /// Uses up a call's number, and describes the call for the error that refuses it.
    pub fn refuse(&mut self, slot: TeamSlot, collective: Collective) -> String {
        let team = &mut self.teams[slot];
        team.record(Call::refused(collective));
        team.subject(collective.name(), None)
    }

    /// Runs the tasks for a moment, or until `enough`. Returns whether anything happened.
    #[inline(always)]
    pub fn advance(&mut self, enough: impl Fn(&Self) -> bool) -> bool {
        let mut moved = false;
        for _ in 0..if self.crowded || self.tasks.remote > 0 { 1 } else { BURST } {
            if moved || enough(self) {
                self.idle = 0;
                return true;
            }
            moved = self.pass();
        }
        self.idle = if moved { 0 } else { self.idle.wrapping_add(1) };
        if !moved {
            moved = self.idle.is_multiple_of(SWEEP_EVERY) && self.sweep();
            std::hint::spin_loop();
        }
        moved
    }

    /// After a fruitless [`advance`](Self::advance): whether it is time to let another rank have the core.
    pub fn is_wasting_the_core(&self) -> bool {
        self.idle.is_multiple_of(if self.crowded { 64 } else { 4096 })
    }

    /// The same for a caller that has found nothing to do by other means.
    pub fn note_idleness(&mut self) -> bool {
        self.idle = self.idle.wrapping_add(1);
        self.is_wasting_the_core()
    }

    /// Gives each task a turn. Only the peers that they wait for are looked at.
    fn pass(&mut self) -> bool {
        let mut moved = self.tasks.remote > 0 && self.poll_network();
        if self.io.peers.has_mail() {
            self.post.busy |= !self.io.peers.letters.is_empty();
            moved |= self.handle_mail();
        }
        let mut position = 0;
        while let Some(&index) = self.tasks.active.get(position) {
            let task = &mut self.tasks[index];
            self.io.moved = false;
            let outcome = if task.error.is_none() {
                task.run.pump(&mut self.io)
            } else {
                Ok(task.run.stop(&mut self.io) && !task.watch.held)
            };
            task.watch.moved |= self.io.moved;
            moved |= self.io.moved || !matches!(outcome, Ok(false));
            match outcome {
                Ok(false) => position += 1,
                Ok(true) => self.finish(position),
                Err(fault) => self.fail(index, *fault),
            }
        }
        // What is in a task's way may be a letter.
        let served = (self.post.busy || self.post.in_use && !self.io.obstructed.is_empty()) && self.serve();
        // A message at the head of a queue that no task has taken hides those behind it.
        while let Some(peer) = self.io.obstructed.pop() {
            self.io.peers[peer].obstructed = false;
            if !served && (!moved || self.tasks.active.len() == 1) {
                self.io.drain(peer);
            }
        }
        moved | served
    }

    /// Takes in what all peers have sent, and gives each task a turn. Returns whether anything happened.
    pub fn sweep(&mut self) -> bool {
        let polled = self.tasks.remote == 0 && self.poll_network();
        self.post.busy |= self.post.in_use;
        let passed = self.pass();
        let drained = self.io.drain_all();
        (drained && self.pass()) | polled | passed | drained
    }

    fn finish(&mut self, position: usize) {
        if self.trace.is_some() {
            self.trace_end(position);
        }
        if self.closing && self.unclaimed_failure.is_none() {
            self.unclaimed_failure = self.tasks[self.tasks.active[position]].unclaimed_failure();
        }
        let slot = self.tasks.finish(position, &mut self.io, &mut self.deferred);
        self.teams[slot].running -= 1;
        self.teams.retire_if_done(slot);
    }

    #[inline(always)]
    pub fn has_ended(&self, ticket: Ticket) -> bool {
        self.tasks.has_ended(ticket)
    }

    /// The result of an operation that has ended, which spends the ticket.
    #[inline(always)]
    pub fn take(&mut self, ticket: Ticket) -> Option<Result<()>> {
        let result = self.tasks.take(ticket)?;
        if result.is_err() && self.tasks[ticket.index()].postal {
            self.post.forget_unfit_message(ticket);
        }
        Some(result)
    }

    pub fn wake_at_end(&mut self, ticket: Ticket, waker: &Waker) {
        self.tasks.notify(ticket, Notify::Wake(waker.clone()), &mut self.deferred);
    }

    /// Spends the ticket, and keeps `buffers` until the operation has ended.
    pub fn detach(&mut self, ticket: Ticket, buffers: Option<Box<dyn Send>>) {
        self.withdraw_receive(ticket);
        self.tasks.notify(ticket, Notify::Drop(buffers), &mut self.deferred);
    }

    /// Whether a thread or a future sleeps until the engine wakes it.
    pub fn is_awaited(&self) -> bool {
        self.tasks.sleepers > 0 || !self.alarms.is_empty()
    }

    /// Wakes the alarms that are due, and returns the time until the next.
    pub fn ring_alarms(&mut self, now: Instant) -> Option<Duration> {
        for (_, waker) in self.alarms.extract_if(.., |(at, _)| *at <= now) {
            self.deferred.push(Notify::Wake(waker));
        }
        self.alarms.iter().map(|(at, _)| *at - now).min()
    }

    /// Lists what to sleep on. False if an event could be missed, so that the sleep must be short.
    pub fn prepare_to_sleep(&mut self, descriptors: &mut Descriptors) -> bool {
        let busy = !self.tasks.active.is_empty() || self.io.peers.has_mail() || self.post.in_use;
        let stopping = self.tasks.active.iter().any(|&index| self.tasks[index].error.is_some());
        self.io.prepare_to_sleep(busy, descriptors) && !stopping
    }
}
