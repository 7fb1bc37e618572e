//! A team's free requests, so that a repeated call allocates nothing. The pool also decides when its
//! team is freed, since a request may outlive the team's handle.

use std::cell::UnsafeCell;

use parking_lot::Mutex;

use super::state::{Idle, Request};
use crate::failure::Result;
use crate::handle::Owned;
use crate::team::Team;

pub struct Pool {
    /// Absent if the client has promised that no two threads call at the same time.
    lock: Option<Mutex<()>>,
    state: UnsafeCell<State>,
}

#[derive(Default)]
struct State {
    /// The first free request. Each links to the next.
    free: Option<Idle>,
    in_use: usize,
    /// The pool's own team, if the client has destroyed it while requests were in use.
    destroyed: Option<Owned<Team>>,
}

impl State {
    #[inline(always)]
    fn pop(&mut self) -> Option<Idle> {
        let mut request = self.free.take()?;
        self.free = request.next_free.take();
        Some(request)
    }

    #[inline(always)]
    fn put_back(&mut self, mut request: Idle) {
        request.mark_finalized();
        request.next_free = self.free.take();
        (self.free, self.in_use) = (Some(request), self.in_use - 1);
    }

    /// The team, if it is time to drop it. That must happen outside the lock, which is part of it.
    fn take_unused_team(&mut self) -> Option<Owned<Team>> {
        self.destroyed.take_if(|_| self.in_use == 0)
    }
}

impl Pool {
    pub fn new(is_threaded: bool) -> Self {
        Self { lock: is_threaded.then(Mutex::default), state: UnsafeCell::default() }
    }

    #[inline(always)]
    fn with<T>(&self, change: impl FnOnce(&mut State) -> T) -> T {
        let _guard = self.lock.as_ref().map(Mutex::lock);
        // SAFETY: the lock or the thread mode keeps other threads out. No `change` calls the client or the pool.
        change(unsafe { &mut *self.state.get() })
    }

    /// The same, if that takes no lock.
    #[inline(always)]
    fn without_lock<T>(&self, change: impl FnOnce(&mut State) -> Option<T>) -> Option<T> {
        // SAFETY: the thread mode keeps other threads out. No `change` calls the client or the pool.
        if self.lock.is_none() { change(unsafe { &mut *self.state.get() }) } else { None }
    }

    /// Takes a free request, which may hold an earlier call, or else a new one.
    pub(super) fn take(&self, allocate: impl FnOnce() -> Idle) -> Idle {
        let free = self.with(|state| {
            state.in_use += 1;
            state.pop()
        });
        free.unwrap_or_else(allocate)
    }

    /// Takes a free request, if that takes no lock and `fill` succeeds on it. `fill` calls nothing.
    #[inline(always)]
    pub(super) fn take_fast(&self, fill: impl FnOnce(&mut Request) -> Option<()>) -> Option<Idle> {
        self.without_lock(|state| {
            let request = state.free.as_mut()?;
            fill(request)?;
            state.in_use += 1;
            state.pop()
        })
    }
}

impl Drop for Pool {
    fn drop(&mut self) {
        while let Some(request) = self.state.get_mut().pop() {
            drop(request.into_box());
        }
    }
}

/// Returns a request to its pool, and frees a destroyed team with its last request.
#[inline(always)]
pub(super) fn release(mut request: Idle) {
    request.derived = None;
    // SAFETY: the request is still in use, so its team lives. It is dropped only after this borrow's last use.
    let unused = unsafe { request.team.as_ref() }.pool.with(|state| {
        state.put_back(request);
        state.take_unused_team()
    });
    drop(unused);
}

/// Returns a request to its pool, if that takes no lock and frees nothing.
#[inline(always)]
pub(super) fn release_fast(request: Idle) -> Option<()> {
    // SAFETY: the request is still in use, so its team lives, and this does not free it.
    unsafe { request.team.as_ref() }.pool.without_lock(|state| {
        (request.derived.is_none() && state.destroyed.is_none()).then(|| state.put_back(request))
    })
}

/// Frees a team now, or else with its last request.
pub fn destroy_team(team: Owned<Team>) -> Result {
    let pool = &raw const team.get("team")?.pool;
    // SAFETY: `team` keeps it alive, and is dropped only after this borrow's last use.
    let unused = unsafe { &*pool }.with(|state| {
        state.destroyed = Some(team);
        state.take_unused_team()
    });
    drop(unused);
    Ok(())
}
