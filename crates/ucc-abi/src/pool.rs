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
    /// The head of a list.
    spare: *mut Request,
    lent: usize,
    is_closed: bool,
}

impl State {
    #[inline(always)]
    fn keep(&mut self, request: &mut Request) {
        request.retire(self.spare);
        (self.spare, self.lent) = (request, self.lent - 1);
    }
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

    /// The state, if reaching it takes no lock.
    #[inline(always)]
    fn unshared(&self) -> Option<*mut State> {
        self.lock.is_none().then(|| self.state.get())
    }

    /// Lends a request, which may hold an earlier call.
    pub fn take(&self) -> *mut Request {
        self.with(|state| {
            let request = if state.spare.is_null() { Request::allocate() } else { state.spare };
            // SAFETY: the request is new, or only the pool holds it.
            state.spare = unsafe { (*request).next_spare };
            state.lent += 1;
            request
        })
    }

    /// Lends a spare request, if that takes no lock and `fill` succeeds on it. `fill` calls nothing.
    #[inline(always)]
    pub fn take_quickly(&self, fill: impl FnOnce(&mut Request) -> Option<()>) -> Option<*mut Request> {
        // SAFETY: the thread mode keeps other threads out, and only the pool holds a spare request.
        let (state, request) = unsafe {
            let state = &mut *self.unshared()?;
            let request = state.spare.as_mut()?;
            (state, request)
        };
        fill(request)?;
        (state.spare, state.lent) = (request.next_spare, state.lent + 1);
        Some(request)
    }

    /// Takes a request back. True if that was the last of a closed pool, whose team must now be freed.
    #[must_use]
    pub fn give_back(&self, request: &mut Request) -> bool {
        self.with(|state| {
            state.keep(request);
            state.is_closed && state.lent == 0
        })
    }

    /// Takes a request back, if that takes no lock and the team lives on.
    #[inline(always)]
    pub fn give_back_quickly(&self, request: &mut Request) -> Option<()> {
        // SAFETY: the thread mode keeps other threads out.
        let state = unsafe { &mut *self.unshared()? };
        (!state.is_closed).then(|| state.keep(request))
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
        let mut next = self.state.get_mut().spare;
        while !next.is_null() {
            // SAFETY: `Request::allocate` boxed it, and only the pool holds it.
            next = unsafe { Box::from_raw(next) }.next_spare;
        }
    }
}
