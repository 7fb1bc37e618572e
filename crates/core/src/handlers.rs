//! The application's handlers. They run one at a time and without the engine's lock, so they may call the library.
//!
//! A thread that calls [`Team::progress`] runs what is due. Otherwise a thread of their own does, which exists
//! while the context has handlers. It is not the helper thread, because a handler may block on that.

use std::cell::{Cell, RefCell};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::thread;

use parking_lot::ReentrantMutex;

use crate::engine::{Event, Trigger};
use crate::shared::{Locked, Shared, contain};
use crate::{Error, Result, Team, helper, wait};

/// The most handlers that one call of [`Team::progress`] runs.
const MOST_CALLS: usize = 64;
/// A buffer for long messages is kept for the next one up to this size.
const MOST_KEPT: usize = 16 << 20;

thread_local! {
    /// Set while a handler runs.
    pub(crate) static IN_HANDLER: Cell<bool> = const { Cell::new(false) };
}

/// What a handler is called for.
#[derive(Clone, Copy)]
#[allow(missing_docs, reason = "each variant describes its fields")]
pub enum Notice<'a> {
    /// An active message from the rank `source`.
    Message { source: usize, header: &'a [u8], payload: &'a [u8] },
    /// A rank has closed its context or, if it `crashed`, has died or been cut off.
    Departure { rank: usize, crashed: bool },
}

type Body = Box<dyn FnMut(Notice) + Send>;

pub(crate) struct Closure {
    team: u64,
    /// The lock is held while it runs, and it may remove itself.
    body: ReentrantMutex<RefCell<Option<Body>>>,
    removed: AtomicBool,
}

/// Where an active message lies while its handler runs. Whoever holds these has the turn to run handlers.
#[derive(Default)]
pub(crate) struct Buffers {
    pub head: Vec<u8>,
    pub body: Vec<u8>,
}

/// Keeps a handler installed. Dropping it waits for a call that is under way on another thread.
pub struct Handler {
    shared: Arc<Shared>,
    trigger: Trigger,
    closure: Arc<Closure>,
}

impl Drop for Handler {
    fn drop(&mut self) {
        let Ok(mut engine) = self.shared.enter() else { return };
        engine.remove_handler(self.closure.team, self.trigger);
        drop(engine);
        self.closure.removed.store(true, Relaxed);
        let body = self.closure.body.lock().try_borrow_mut().ok().and_then(|mut body| body.take());
        drop(body);
    }
}

impl Team {
    /// Installs the handler of the active messages with this id, or with `None` one for departures.
    pub fn handle(&self, id: Option<u32>, body: impl FnMut(Notice) + Send + 'static) -> Result<Handler> {
        static WATCHERS: AtomicU64 = AtomicU64::new(0);
        let trigger = id.map_or_else(|| Trigger::Departure(WATCHERS.fetch_add(1, Relaxed)), Trigger::Message);
        let body = ReentrantMutex::new(RefCell::new(Some(Box::new(body) as Body)));
        let closure = Arc::new(Closure { team: self.id, body, removed: AtomicBool::new(false) });
        let mut engine = self.shared.enter()?;
        if engine.post.calls.runner.is_none() {
            let shared = Arc::clone(&self.shared);
            let builder = thread::Builder::new().name("allhands-calls".into());
            let runner =
                helper::without_signals(|| builder.spawn(move || run(&shared))).map_err(|cause| {
                    Error::transport(format!("the thread for handlers cannot be started: {cause}"))
                })?;
            engine.post.calls.runner = Some(wait::waker_of(runner.thread().clone()));
        }
        engine.add_handler(self.slot, trigger, &closure)?;
        Ok(Handler { shared: Arc::clone(&self.shared), trigger, closure })
    }

    /// Serves the context's peers for a moment, and runs the handlers that are due. Returns how many ran.
    pub fn progress(&self) -> Result<usize> {
        let shared = &*self.shared;
        let mut engine = shared.enter()?;
        engine.check_health(self.slot)?;
        // What comes now is ours to run, so the handlers' own thread need not wake.
        let attended = std::mem::replace(&mut engine.post.calls.attended, true);
        let moved = engine.look_for_calls();
        let Some(mut buffers) = (engine.post.calls.len() > 0).then(|| shared.turn.try_lock()).flatten()
        else {
            if !attended {
                engine.leave_calls();
            }
            if !moved && engine.note_idleness() {
                drop(engine);
                thread::yield_now();
            }
            return Ok(0);
        };
        for count in 1..=MOST_CALLS {
            // Leaving ahead of the last call saves taking the lock again.
            let last = engine.post.calls.len() <= 1;
            engine.post.calls.attended = !last;
            call_next(shared, engine, &mut buffers);
            if last {
                return Ok(count);
            }
            engine = shared.enter()?;
        }
        engine.leave_calls();
        Ok(MOST_CALLS)
    }
}

/// The life of the handlers' own thread.
fn run(shared: &Shared) {
    loop {
        let mut buffers = shared.turn.lock();
        let mut engine = shared.lock();
        let calls = &mut engine.post.calls;
        if calls.len() > 0 {
            calls.attended = true;
            call_next(shared, engine, &mut buffers);
            continue;
        }
        calls.attended = false;
        if !calls.has_handlers() {
            calls.runner = None;
            return;
        }
        drop((engine, buffers));
        thread::park();
    }
}

fn call_next<'a>(shared: &'a Shared, mut engine: Locked<'a>, buffers: &mut Buffers) {
    // SAFETY: a ticket is waited for before the buffers are touched.
    let Some((closure, event)) = (unsafe { engine.next_call(buffers) }) else { return };
    let team = closure.team;
    match event {
        Event::Departure { rank, crashed } => {
            drop(engine);
            call(shared, closure, Notice::Departure { rank, crashed });
        }
        Event::Message { envelope, split, body } => {
            match body {
                None => drop(engine),
                Some(ticket) => match shared.wait(engine, ticket) {
                    Ok(()) => {}
                    Err(Error::Transport { .. }) => {
                        return shared.lock().blame_handler(team, "lost a message");
                    }
                    // The team has failed or the sender has gone, and other calls say so.
                    Err(_) => return,
                },
            }
            let Buffers { head, body: fetched } = buffers;
            let (whole, apart) = match body {
                Some(_) if !head.is_empty() => (fetched, &head[..]),
                Some(_) => (fetched, &[][..]),
                None => (head, &[][..]),
            };
            let parts =
                if apart.is_empty() { whole.split_at_checked(split) } else { Some((apart, &whole[..])) };
            let Some((header, payload)) = parts else { return };
            if !call(shared, closure, Notice::Message { source: envelope.status.source, header, payload }) {
                if whole.try_reserve_exact(apart.len()).is_err() {
                    return shared.lock().blame_handler(team, "lost a message");
                }
                whole.splice(..0, apart.iter().copied());
                shared.lock().return_call(envelope, split, std::mem::take(whole));
            }
        }
    }
    for buffer in [&mut buffers.head, &mut buffers.body].into_iter().filter(|it| it.capacity() > MOST_KEPT) {
        *buffer = Vec::new();
    }
}

/// Runs a handler, and returns false if it has been removed meanwhile. A panic fails its team, also one in the
/// drop of what it has captured.
fn call(shared: &Shared, closure: Arc<Closure>, notice: Notice) -> bool {
    let (team, mut exists) = (closure.team, true);
    let outer = IN_HANDLER.replace(true);
    let lock = closure.body.lock();
    let returned = contain(|| exists = lock.borrow_mut().as_mut().map(|body| body(notice)).is_some());
    IN_HANDLER.set(outer);
    let removed = closure.removed.load(Relaxed).then(|| lock.borrow_mut().take());
    drop(lock);
    if !(contain(|| drop((removed, closure))) && returned) {
        shared.lock().blame_handler(team, "panicked");
    }
    exists
}
