//! The completion table: every operation that has started has an entry here until its result is taken.
//!
//! Subsystems keep their own state for an operation in tables with the same index. Entries are reused, so a repeated
//! call allocates nothing.

use std::collections::{BTreeSet, VecDeque};
use std::ops::{Index, IndexMut};
use std::task::Waker;
use std::time::{Duration, Instant};

use allhands_algorithms::Choice;
use smallvec::SmallVec;

use crate::call::Call;
use crate::log::Level;
use crate::teams::{Team, TeamSlot};
use crate::transfer::Summary;
use crate::{Error, Result};

/// Names an operation. An entry's generation changes when it is freed, so a stale id fits no later operation.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) struct RequestId {
    index: u32,
    generation: u32,
}

impl RequestId {
    /// The operation's entry in a subsystem's own table, which grows as needed.
    #[inline(always)]
    pub fn entry_in<T: Default>(self, table: &mut Vec<T>) -> &mut T {
        if table.len() <= self.index() {
            table.resize_with(self.index() + 1, T::default);
        }
        &mut table[self.index()]
    }

    #[inline(always)]
    pub fn index(self) -> usize {
        self.index as usize
    }
}

/// What an operation is.
#[derive(Clone, Copy)]
pub(crate) enum Subject {
    Collective { call: Call, seq: u32 },
    Transfer(Summary),
    Agreement(Call),
}

impl Subject {
    /// Says which call of which rank of which team it is.
    pub fn describe(self, team: &Team) -> String {
        team.subject(self, if let Self::Collective { seq, .. } = self { Some(seq) } else { None })
    }
}

impl std::fmt::Display for Subject {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self {
            Self::Collective { call, .. } | Self::Agreement(call) => call.fmt(f),
            Self::Transfer(summary) => summary.fmt(f),
        }
    }
}

/// Follows all operations, for the timeline.
pub(crate) trait Observer {
    fn started(&mut self, id: RequestId, team: &Team, subject: Subject);
    fn chose(&mut self, id: RequestId, algorithm: Choice);
    fn ended(&mut self, id: RequestId, error: Option<&Error>);
    /// Saves what it has, since the process may end soon.
    fn flush(&mut self);
}

/// What happens when an operation ends.
#[derive(Default)]
pub(crate) enum Notify {
    /// Its result waits to be taken.
    #[default]
    Nobody,
    /// The same, and a sleeper is woken.
    Wake(Waker),
    /// The same, and the engine goes on with the operation that this one is a stage of.
    Continue,
    /// Its result is queued with this token.
    Report(usize),
    /// Its result is lost, and its buffers are dropped.
    Drop(Option<Box<dyn Send>>),
}

/// Work that runs the application's code, and so waits until the engine's lock is released.
pub(crate) enum Deferred {
    Wake(Waker),
    DropWaker(Waker),
    DropBuffers(Box<dyn Send>),
    Log(Level, String),
}

enum State {
    Free,
    /// With its position in the list of pending operations.
    Pending(usize),
    Ended(Option<Error>),
}

pub(crate) struct Entry {
    generation: u32,
    state: State,
    notify: Notify,
    /// Whether it may need the network.
    remote: bool,
    pub team: TeamSlot,
    pub subject: Subject,
    /// When it fails, and how long after its start that is.
    pub deadline: Option<(Instant, Duration)>,
    /// Since when the watchdog has seen it make no progress. Progress clears it.
    pub stalled_since: Option<Instant>,
    /// Whether its long wait has been logged, or is not to be.
    pub logged: bool,
    /// Whether a thread waits for it and for nothing else.
    pub blocks_thread: bool,
}

#[derive(Default)]
pub(crate) struct Requests {
    table: Vec<Entry>,
    free: Vec<u32>,
    pending: Vec<RequestId>,
    deadlines: BTreeSet<(Instant, RequestId)>,
    /// How many pending operations may need the network.
    pub remote: usize,
    /// How many have a waker.
    pub sleepers: usize,
    /// How many results are still to be reported, those of pending operations included.
    pub unreported: usize,
    reports: VecDeque<(usize, RequestId)>,
    /// The operations that have ended with [`Notify::Continue`].
    pub continued: Vec<RequestId>,
    pub deferred: SmallVec<[Deferred; 4]>,
    pub observer: Option<Box<dyn Observer>>,
}

impl Index<RequestId> for Requests {
    type Output = Entry;

    #[inline(always)]
    fn index(&self, id: RequestId) -> &Entry {
        let entry = &self.table[id.index()];
        assert!(entry.generation == id.generation, "a request was used after its result had been taken");
        entry
    }
}

impl IndexMut<RequestId> for Requests {
    #[inline(always)]
    fn index_mut(&mut self, id: RequestId) -> &mut Entry {
        let _ = &self[id];
        &mut self.table[id.index()]
    }
}

impl Requests {
    #[inline(always)]
    pub fn open(
        &mut self,
        team: TeamSlot,
        subject: Subject,
        remote: bool,
        deadline: Option<(Instant, Duration)>,
    ) -> RequestId {
        let index = self.free.pop().unwrap_or_else(|| self.grow(subject));
        let entry = &mut self.table[index as usize];
        let id = RequestId { index, generation: entry.generation };
        (entry.state, entry.remote, entry.team, entry.subject) =
            (State::Pending(self.pending.len()), remote, team, subject);
        (entry.deadline, entry.stalled_since, entry.logged, entry.blocks_thread) =
            (deadline, None, false, false);
        self.pending.push(id);
        self.remote += usize::from(remote);
        if let Some((at, _)) = deadline {
            self.deadlines.insert((at, id));
        }
        id
    }

    #[cold]
    fn grow(&mut self, subject: Subject) -> u32 {
        self.table.push(Entry {
            generation: 1,
            state: State::Free,
            notify: Notify::Nobody,
            remote: false,
            team: TeamSlot::default(),
            subject,
            deadline: None,
            stalled_since: None,
            logged: false,
            blocks_thread: false,
        });
        self.free.reserve(self.table.len());
        self.reports.reserve(self.table.len());
        self.table.len() as u32 - 1
    }

    /// # Panics
    /// Unless the operation is pending.
    #[inline(always)]
    pub fn end(&mut self, id: RequestId, error: Option<Error>) {
        if let Some(observer) = &mut self.observer {
            observer.ended(id, error.as_ref());
        }
        let entry = &mut self[id];
        let State::Pending(position) = entry.state else { panic!("an operation has ended twice") };
        entry.state = State::Ended(error);
        let (remote, deadline, is_awaited) =
            (entry.remote, entry.deadline, !matches!(entry.notify, Notify::Nobody));
        self.remote -= usize::from(remote);
        self.pending.swap_remove(position);
        if let Some(moved) = self.pending.get(position) {
            self.table[moved.index()].state = State::Pending(position);
        }
        if let Some((at, _)) = deadline {
            self.deadlines.remove(&(at, id));
        }
        if is_awaited {
            self.announce(id);
        }
    }

    #[inline]
    fn announce(&mut self, id: RequestId) {
        match std::mem::take(&mut self[id].notify) {
            Notify::Nobody => {}
            Notify::Wake(waker) => {
                self.sleepers -= 1;
                self.deferred.push(Deferred::Wake(waker));
            }
            Notify::Continue => self.continued.push(id),
            Notify::Report(token) => self.reports.push_back((token, id)),
            Notify::Drop(buffers) => {
                self.take(id);
                self.deferred.extend(buffers.map(Deferred::DropBuffers));
            }
        }
    }

    /// Says what happens at the operation's end, which may have come already.
    #[inline]
    pub fn notify(&mut self, id: RequestId, notify: Notify) {
        self.sleepers += usize::from(matches!(notify, Notify::Wake(_)));
        self.unreported += usize::from(matches!(notify, Notify::Report(_)));
        if let Notify::Wake(stale) = std::mem::replace(&mut self[id].notify, notify) {
            self.sleepers -= 1;
            self.deferred.push(Deferred::DropWaker(stale));
        }
        if self.has_ended(id) {
            self.announce(id);
        }
    }

    /// Whether nobody will take the operation's result.
    pub fn is_detached(&self, id: RequestId) -> bool {
        matches!(self[id].notify, Notify::Drop(_))
    }

    #[inline(always)]
    pub fn has_ended(&self, id: RequestId) -> bool {
        matches!(self[id].state, State::Ended(_))
    }

    /// The result of an operation that has ended, which frees its entry.
    #[inline(always)]
    pub fn take(&mut self, id: RequestId) -> Option<Result<()>> {
        let entry = &mut self[id];
        let State::Ended(error) = &mut entry.state else { return None };
        let result = error.take().map_or(Ok(()), Err);
        (entry.state, entry.generation) = (State::Free, entry.generation.wrapping_add(1));
        self.free.push(id.index);
        Some(result)
    }

    #[inline(always)]
    pub fn has_report(&self) -> bool {
        !self.reports.is_empty()
    }

    #[inline(always)]
    pub fn next_report(&mut self) -> Option<(usize, Result<()>)> {
        let (token, id) = self.reports.pop_front()?;
        self.unreported -= 1;
        Some((token, self.take(id)?))
    }

    #[inline(always)]
    pub fn pending(&self) -> usize {
        self.pending.len()
    }

    pub fn all_pending(&self) -> &[RequestId] {
        &self.pending
    }

    /// Whether a thread or a future sleeps until the operation has ended.
    pub fn has_sleeper(&self, id: RequestId) -> bool {
        matches!(self[id].notify, Notify::Wake(_))
    }

    /// A pending operation whose deadline has passed. Each is returned once.
    pub fn next_overdue(&mut self, now: Instant) -> Option<RequestId> {
        self.deadlines.first().filter(|(at, _)| *at <= now)?;
        self.deadlines.pop_first().map(|(_, id)| id)
    }
}
