//! A team's spare requests, so that a repeated call allocates nothing.

use std::cell::UnsafeCell;

use parking_lot::Mutex;

use crate::request::Request;

pub struct Pool {
    /// Absent if the client has promised that no two threads call at the same time.
    lock: Option<Mutex<()>>,
    state: UnsafeCell<State>,
}

#[derive(Default)]
struct State {
    spare: Vec<*mut Request>,
    lent: usize,
    is_closed: bool,
}

impl Pool {
    pub fn new(is_threaded: bool) -> Self {
        Self { lock: is_threaded.then(Mutex::default), state: UnsafeCell::default() }
    }

    #[inline(always)]
    fn with<T>(&self, change: impl FnOnce(&mut State) -> T) -> T {
        let _guard = self.lock.as_ref().map(Mutex::lock);
        // SAFETY: the lock or the thread mode keeps other threads out, and no `change` calls the client.
        change(unsafe { &mut *self.state.get() })
    }

    /// Lends a request, which may hold an earlier call.
    #[inline(always)]
    pub fn take(&self) -> *mut Request {
        let spare = self.with(|state| {
            state.lent += 1;
            state.spare.pop()
        });
        spare.unwrap_or_else(Request::allocate)
    }

    /// Takes a request back. True if that was the last of a closed pool, whose team must now be freed.
    #[inline(always)]
    #[must_use]
    pub fn give_back(&self, request: *mut Request) -> bool {
        self.with(|state| {
            state.spare.push(request);
            state.lent -= 1;
            state.is_closed && state.lent == 0
        })
    }

    /// True if no request is out, so that the team can be freed at once.
    #[must_use]
    pub fn close(&self) -> bool {
        self.with(|state| {
            state.is_closed = true;
            state.lent == 0
        })
    }
}

impl Drop for Pool {
    fn drop(&mut self) {
        for &request in &self.state.get_mut().spare {
            // SAFETY: `Request::allocate` boxed it, and only the pool holds it.
            drop(unsafe { Box::from_raw(request) });
        }
    }
}
