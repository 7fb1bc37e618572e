//! A context: one engine, its transports and progress thread, and the world team.

mod address;
mod background;
mod close;
mod connect;
mod create;
mod exchange;
mod grow;
mod join;
mod listener;
mod strangers;
mod warnings;

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use allhands_oob::Oob;
use parking_lot::Mutex;

pub use self::listener::Listener;
use self::strangers::Strangers;
use super::lock::Shared;
use super::progress::ProgressThread;
use super::workers::Workers;
use crate::error::Failure;
use crate::teams::{Group, TeamSlot};
use crate::{Result, Settings, Statistics, Team};

/// A rank's connection to the others. It closes when its last clone and its last team are dropped.
#[derive(Clone)]
pub struct Context(Arc<Inner>);

struct Inner {
    shared: Arc<Shared>,
    settings: Settings,
    address: Vec<u8>,
    rank: usize,
    world: (TeamSlot, Arc<Group>),
    has_oob: bool,
    workers: Option<Arc<Workers>>,
    /// Whether a drop may leave the rest of the close to another thread.
    closes_in_background: AtomicBool,
    /// Until it is closed.
    open: Mutex<Option<Open>>,
    strangers: Mutex<Strangers>,
}

/// What closing consumes.
struct Open {
    shared: Arc<Shared>,
    oob: Option<Box<dyn Oob>>,
    progress_thread: Option<ProgressThread>,
    workers: Option<Arc<Workers>>,
}

/// The end of an operation that was started by [`Team::post`].
pub struct Finished {
    /// What it was posted with.
    pub token: usize,
    /// How it ended.
    pub result: Result<()>,
    /// Whether the next call has another.
    pub more: bool,
}

impl Context {
    pub(crate) fn shared(&self) -> &Arc<Shared> {
        &self.0.shared
    }

    /// The team of all ranks of the out-of-band channel; without one, of this rank alone.
    pub fn world(&self) -> Team {
        Team::world(self, self.0.world.0, self.0.rank, Arc::clone(&self.0.world.1))
    }

    /// This rank in the world.
    pub fn rank(&self) -> usize {
        self.0.rank
    }

    /// The world's size.
    pub fn size(&self) -> usize {
        self.0.world.1.members.len()
    }

    /// What other contexts need to form a team with this one.
    pub fn address(&self) -> &[u8] {
        &self.0.address
    }

    /// The settings that it was created with.
    pub fn settings(&self) -> &Settings {
        &self.0.settings
    }

    /// Says that the out-of-band channel may be used from any thread until the process exits. A drop then waits
    /// only briefly for the other ranks, and closing goes on in the background.
    pub fn allow_background_close(&self) {
        self.0.closes_in_background.store(true, Relaxed);
    }

    pub(crate) fn report_losses(&self) {
        self.0.open.lock().iter_mut().for_each(Open::report_losses);
    }

    /// Revokes every team of this context.
    pub fn revoke(&self, reason: &str) {
        let Ok(mut engine) = self.0.shared.enter() else { return };
        let slots = engine.base().teams.slots();
        engine.revoke(slots, |rank| Failure::revoked_by(rank, reason));
    }

    /// The transport between hosts, if one was started.
    pub fn network(&self) -> Option<crate::NetworkChoice> {
        self.0.shared.enter().ok()?.subsystems().fabric.choice.clone()
    }

    /// What it has done so far. This still works after closing.
    pub fn statistics(&self) -> Statistics {
        let Ok(engine) = self.0.shared.enter() else { return Statistics::default() };
        let sub = engine.subsystems();
        Statistics {
            split_reductions: self.0.workers.as_ref().map_or(0, |workers| workers.splits.load(Relaxed)),
            most_unexpected_bytes: sub.base.channel.most_unexpected_bytes(),
            plans_built: sub.coll.plans_built,
            peers: sub.base.channel.peer_count(),
            ..sub.fabric.statistics()
        }
    }

    /// Advances the operations that were started by [`Team::post`], and reports one that has ended.
    ///
    /// With none outstanding this is one load: the progress thread does all other work.
    #[inline]
    pub fn progress(&self) -> Option<Finished> {
        let shared = &*self.0.shared;
        if !shared.reporting.load(Relaxed) {
            return None;
        }
        let mut engine = shared.enter().ok()?;
        let moved = engine.advance(|engine| engine.base().requests.has_report());
        let Some((token, result)) = engine.requests().next_report() else {
            // The caller may spin without ever yielding to the rank that it waits for.
            if !moved && engine.should_yield() {
                drop(engine);
                std::thread::yield_now();
            }
            return None;
        };
        shared.reporting.store(engine.requests().unreported > 0, Relaxed);
        Some(Finished { token, result, more: engine.requests().has_report() })
    }
}
