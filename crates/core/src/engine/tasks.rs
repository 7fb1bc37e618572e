//! A task's life: begun, active, ended, and claimed. The table reuses its entries, so it seldom allocates.

use std::collections::VecDeque;
use std::ops::{Index, IndexMut};
use std::task::Waker;
use std::time::{Duration, Instant};

use smallvec::SmallVec;

use super::io::Io;
use super::run::{Job, Run};
use super::teams::TeamSlot;
use super::watch::Watch;
use crate::shared::contain;
use crate::wire::Key;
use crate::{Error, Result};

/// Names a task until its result is taken or it is detached.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Ticket(usize);

impl Ticket {
    #[inline(always)]
    pub(super) fn index(self) -> usize {
        self.0
    }
}

/// What happens when a task ends.
#[derive(Default)]
pub(crate) enum Notify {
    /// It waits for its ticket.
    #[default]
    Nobody,
    /// It wakes a sleeper, and waits for its ticket.
    Wake(Waker),
    /// Its result is queued with this token.
    Report(usize),
    /// Its result is lost, and its buffers are dropped.
    Drop(#[allow(dead_code, reason = "held to be dropped")] Option<Box<dyn Send>>),
}

/// Wakers and buffers. Waking and dropping them runs foreign code, so that waits until the lock is released.
#[derive(Default)]
pub(crate) struct Deferred(SmallVec<[(Notify, bool); 4]>);

impl Deferred {
    #[inline(always)]
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub(super) fn push(&mut self, notify: Notify) {
        self.0.push((notify, true));
    }

    /// Drops a waker without waking it.
    pub(super) fn discard(&mut self, waker: Waker) {
        self.0.push((Notify::Wake(waker), false));
    }

    #[cold]
    pub fn run(self) {
        for entry in self.0 {
            let has_destructor = matches!(entry.0, Notify::Drop(Some(_)));
            contain(move || match entry {
                (Notify::Wake(waker), true) => waker.wake(),
                other => drop(other),
            });
            if has_destructor {
                // If it slept, it may have used up a wake-up that was meant for our caller.
                std::thread::current().unpark();
            }
        }
    }
}

#[derive(Default)]
pub(crate) struct Task {
    pub(super) run: Run,
    pub(super) team: TeamSlot,
    /// Once this is set, the task only lets go of its buffers.
    pub(super) error: Option<Error>,
    pub(super) watch: Watch,
    ended: bool,
    remote: bool,
    /// Whether it stands for an operation of the post, and so has no job and is never among the active ones.
    pub(super) postal: bool,
    notify: Notify,
}

impl Task {
    /// Its error, if nobody is left to take it.
    pub(super) fn unclaimed_failure(&self) -> Option<Error> {
        self.error.clone().filter(|_| matches!(self.notify, Notify::Drop(_)))
    }
}

#[derive(Default)]
pub(crate) struct Tasks {
    table: Vec<Task>,
    free: Vec<usize>,
    /// The tasks that have not ended, oldest first.
    pub active: VecDeque<usize>,
    /// How many of them use UCX.
    pub(super) remote: usize,
    /// How many of them have a waker.
    pub(super) sleepers: usize,
    /// How many results are still to be reported, those of active tasks included.
    pub unreported: usize,
    /// The tasks that have ended with a token.
    reports: VecDeque<(usize, Ticket)>,
}

impl Index<usize> for Tasks {
    type Output = Task;

    #[inline(always)]
    fn index(&self, index: usize) -> &Task {
        &self.table[index]
    }
}

impl IndexMut<usize> for Tasks {
    #[inline(always)]
    fn index_mut(&mut self, index: usize) -> &mut Task {
        &mut self.table[index]
    }
}

impl Tasks {
    #[inline(always)]
    pub(super) fn begin(&mut self, team: TeamSlot, job: Job) -> usize {
        let index = self.free.pop().unwrap_or_else(|| self.grow());
        let task = &mut self.table[index];
        (task.team, task.remote) = (team, job.plan.remote);
        task.run.begin(job);
        index
    }

    #[cold]
    fn grow(&mut self) -> usize {
        self.table.push(Task::default());
        self.free.reserve(self.table.len());
        self.active.reserve(self.table.len());
        self.reports.reserve(self.table.len());
        self.table.len() - 1
    }

    /// Frees a task that has ended at its first turn.
    #[inline(always)]
    pub(super) fn release(&mut self, index: usize, io: &mut Io) {
        self.table[index].run.end(io);
        self.free.push(index);
    }

    #[inline(always)]
    pub(super) fn activate(&mut self, index: usize, timeout: Option<Duration>) -> Ticket {
        let task = &mut self.table[index];
        (task.ended, task.postal) = (false, false);
        task.watch.reset(timeout.and_then(|limit| Some((Instant::now().checked_add(limit)?, limit))));
        self.remote += usize::from(task.remote);
        self.active.push_back(index);
        Ticket(index)
    }

    /// A ticket for an operation of the post.
    #[inline(always)]
    pub(super) fn open(&mut self, remote: bool) -> Ticket {
        let index = self.free.pop().unwrap_or_else(|| self.grow());
        let task = &mut self.table[index];
        (task.ended, task.postal, task.remote) = (false, true, remote);
        self.remote += usize::from(remote);
        Ticket(index)
    }

    /// Ends an operation of the post.
    #[inline(always)]
    pub(super) fn close(&mut self, Ticket(index): Ticket, error: Option<Error>, deferred: &mut Deferred) {
        self.table[index].error = error;
        self.end(index, deferred);
    }

    /// Ends the task at this position among the active ones, and returns its team.
    #[inline(always)]
    pub(super) fn finish(&mut self, position: usize, io: &mut Io, deferred: &mut Deferred) -> TeamSlot {
        let index = if position == 0 { self.active.pop_front() } else { self.active.remove(position) };
        let index = index.expect("the task is active");
        let task = &mut self.table[index];
        task.run.end(io);
        let team = task.team;
        self.end(index, deferred);
        team
    }

    #[inline(always)]
    fn end(&mut self, index: usize, deferred: &mut Deferred) {
        let task = &mut self.table[index];
        task.ended = true;
        self.remote -= usize::from(task.remote);
        match task.notify {
            Notify::Nobody => {}
            Notify::Report(token) => {
                task.notify = Notify::Nobody;
                self.reports.push_back((token, Ticket(index)));
            }
            _ => self.announce(index, deferred),
        }
    }

    fn announce(&mut self, index: usize, deferred: &mut Deferred) {
        let notify = std::mem::take(&mut self.table[index].notify);
        match notify {
            Notify::Wake(_) => self.sleepers -= 1,
            _ => drop(self.take(Ticket(index))),
        }
        deferred.push(notify);
    }

    /// Says what happens at the task's end, which may have come already.
    pub(super) fn notify(&mut self, Ticket(index): Ticket, notify: Notify, deferred: &mut Deferred) {
        self.sleepers += usize::from(matches!(notify, Notify::Wake(_)));
        if let Notify::Wake(stale) = std::mem::replace(&mut self.table[index].notify, notify) {
            self.sleepers -= 1;
            deferred.discard(stale);
        }
        if self.table[index].ended {
            self.announce(index, deferred);
        }
    }

    /// Has the result of an active task queued with `token`, which spends the ticket.
    #[inline(always)]
    pub fn report(&mut self, Ticket(index): Ticket, token: usize) {
        self.table[index].notify = Notify::Report(token);
        self.unreported += 1;
    }

    #[inline(always)]
    pub fn has_report(&self) -> bool {
        !self.reports.is_empty()
    }

    #[inline(always)]
    pub fn next_report(&mut self) -> Option<(usize, Result<()>)> {
        let (token, ticket) = self.reports.pop_front()?;
        self.unreported -= 1;
        Some((token, self.take(ticket)?))
    }

    #[inline(always)]
    pub(super) fn has_ended(&self, Ticket(index): Ticket) -> bool {
        self.table[index].ended
    }

    #[inline(always)]
    pub(super) fn take(&mut self, Ticket(index): Ticket) -> Option<Result<()>> {
        let task = &mut self.table[index];
        task.ended.then(|| {
            self.free.push(index);
            task.error.take().map_or(Ok(()), Err)
        })
    }

    /// The active task of the call that `key` belongs to.
    pub(super) fn find(&mut self, key: Key) -> Option<&mut Task> {
        let is_it = |job: &Job| job.key.team == key.team && job.key.seq == key.seq;
        let index =
            *self.active.iter().find(|&&index| self.table[index].run.job.as_ref().is_some_and(is_it))?;
        Some(&mut self.table[index])
    }
}
