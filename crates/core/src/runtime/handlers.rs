//! The application's handlers. They run one at a time and without the engine's lock, so they may call the library.
//!
//! A thread that calls [`Team::progress`] runs what is due. Otherwise a thread of their own does, which exists
//! while the context has handlers. It is not the progress thread, because a handler may block on that.

use std::cell::{Cell, RefCell};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::thread;

use parking_lot::ReentrantMutex;

use super::lock::{Locked, Shared};
use super::{os, wait};
use crate::error::FailureKind;
use crate::foreign::contain;
use crate::p2p::{self, Event, Trigger};
use crate::parts::Awaits;
use crate::transfer::Summary;
use crate::{Error, Result, Team};

/// The most handlers that one call of [`Team::progress`] runs.
const MAX_CALLS: usize = 64;
/// A buffer for long messages is kept for the next one up to this size.
const MAX_KEPT: usize = 16 << 20;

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

struct Closure {
    team: u64,
    /// The lock is held while it runs, and it may remove itself.
    body: ReentrantMutex<RefCell<Option<Body>>>,
    removed: AtomicBool,
}

/// Where an active message lies while its handler runs. Only the thread that holds these runs handlers.
#[derive(Default)]
pub(crate) struct Buffers {
    /// What came in its packet, and the data of a long message.
    packet: Vec<u8>,
    fetched: Vec<u8>,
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
        engine.update(|sub, _| sub.p2p.remove_handler(&mut sub.base, self.closure.team, self.trigger));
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
        if engine.subsystems().p2p.handlers.runner.is_none() {
            let shared = Arc::clone(&self.shared);
            let builder = thread::Builder::new().name("allhands-calls".into());
            let runner = os::without_signals(|| builder.spawn(move || run(&shared))).map_err(|cause| {
                Error::transport(format!("the thread for handlers cannot be started: {cause}"))
            })?;
            engine.handlers().runner = Some(wait::waker_of(runner.thread().clone()));
        }
        engine.update(|sub, faults| {
            sub.expects_packets = true;
            if id.is_none() {
                // Only a peer that we are connected to is seen to leave.
                let now = sub.base.now();
                faults.probe(&mut sub.base, self.slot, Awaits::AnyRank, None, now);
            }
            sub.p2p.add_handler(&mut sub.base, self.slot, trigger, closure.clone())
        })?;
        Ok(Handler { shared: Arc::clone(&self.shared), trigger, closure })
    }

    /// Serves the context's peers for a moment, and runs the handlers that are due. Returns how many ran.
    pub fn progress(&self) -> Result<usize> {
        let shared = &*self.shared;
        let mut engine = shared.enter()?;
        engine.update(|sub, _| {
            sub.expects_packets = true;
            sub.base.admit(self.slot, || Summary::named("progress"))
        })?;
        if engine.subsystems().only_awaits_active()
            && let Some(mut buffers) = shared.handler_buffers.try_lock()
            && let Some(next) = engine.update(|sub, _| sub.await_active(&mut buffers.packet))
        {
            make_call(shared, engine, next, &mut buffers);
            return Ok(1);
        }
        // What comes now is ours to run, so the handlers' own thread need not wake.
        let attended = std::mem::replace(&mut engine.handlers().attended, true);
        let should_yield = engine.poll_for_handlers();
        let Some(mut buffers) =
            (engine.handlers().due() > 0).then(|| shared.handler_buffers.try_lock()).flatten()
        else {
            engine.update(|sub, _| sub.p2p.handlers.attended = attended);
            drop(engine);
            if should_yield {
                thread::yield_now();
            }
            return Ok(0);
        };
        for count in 1..=MAX_CALLS {
            // Leaving ahead of the last call saves taking the lock again.
            let last = engine.handlers().due() <= 1;
            engine.handlers().attended = !last;
            call_next(shared, engine, &mut buffers);
            if last {
                return Ok(count);
            }
            engine = shared.enter()?;
        }
        engine.update(|sub, _| sub.p2p.handlers.attended = false);
        Ok(MAX_CALLS)
    }
}

/// The life of the handlers' own thread.
fn run(shared: &Shared) {
    loop {
        let mut buffers = shared.handler_buffers.lock();
        let mut engine = shared.lock();
        let handlers = engine.handlers();
        handlers.attended = handlers.due() > 0;
        if handlers.attended {
            call_next(shared, engine, &mut buffers);
            continue;
        }
        if !handlers.exist() {
            handlers.runner = None;
            return;
        }
        drop((engine, buffers));
        thread::park();
    }
}

/// Fails a team, if it still exists, because of what one of its handlers did.
fn fail_team(shared: &Shared, team: u64, what: &str) {
    let mut engine = shared.lock();
    let slot = engine.base().teams.find(team);
    engine.revoke(slot, |rank| FailureKind::Peer.of(rank, format!("a handler on rank {rank} {what}")));
}

fn call_next<'a>(shared: &'a Shared, mut engine: Locked<'a>, buffers: &mut Buffers) {
    let next =
        engine.update(|sub, _| sub.p2p.next_call(&mut sub.base, &mut buffers.packet, &mut buffers.fetched));
    if let Some(next) = next {
        make_call(shared, engine, next, buffers);
    }
}

fn make_call<'a>(
    shared: &'a Shared,
    engine: Locked<'a>,
    (closure, event): (p2p::Closure, Event),
    Buffers { packet, fetched }: &mut Buffers,
) {
    let Ok(closure) = closure.downcast::<Closure>() else { return };
    let team = closure.team;
    let result = match event {
        Event::Message { fetch: Some(id), .. } => {
            let result = shared.guarded(engine, |engine| shared.wait(engine, id));
            *fetched = shared.lock().handlers().take_fetched();
            result
        }
        _ => {
            drop(engine);
            Ok(())
        }
    };
    match (event, result) {
        (Event::Lost, _) | (_, Err(Error::Transport { .. })) => fail_team(shared, team, "lost a message"),
        // The team has failed or the sender has gone, and other calls say so.
        (_, Err(_)) => {}
        (Event::Departure { rank, crashed }, _) => {
            _ = call(shared, closure, Notice::Departure { rank, crashed })
        }
        (Event::Message { arrival, fetch }, _) => {
            // A short header comes with the RTS of a long message. Any other lies in front of the payload.
            let (whole, apart) =
                if fetch.is_some() { (&mut *fetched, &packet[..]) } else { (&mut *packet, &[][..]) };
            let parts = if apart.is_empty() {
                whole.split_at_checked(arrival.header_len)
            } else {
                Some((apart, &whole[..]))
            };
            let Some((header, payload)) = parts else { return };
            if !call(shared, closure, Notice::Message { source: arrival.status.source, header, payload }) {
                if whole.try_reserve_exact(apart.len()).is_err() {
                    return fail_team(shared, team, "lost a message");
                }
                whole.splice(..0, apart.iter().copied());
                shared
                    .lock()
                    .update(|sub, _| sub.p2p.return_call(&mut sub.base, arrival, std::mem::take(whole)));
            }
        }
    }
    for buffer in [packet, fetched].into_iter().filter(|it| it.capacity() > MAX_KEPT) {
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
        fail_team(shared, team, "panicked");
    }
    exists
}
