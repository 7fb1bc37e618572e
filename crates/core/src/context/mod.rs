//! A context: one engine, its transports and helper thread, and the world team.

mod address;
mod background;
mod close;
mod create;
mod join;

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use allhands_oob::Oob;
use parking_lot::Mutex;

use crate::engine::{Roster, TeamSlot};
use crate::error::FailureKind;
use crate::helper::Helper;
use crate::shared::Shared;
use crate::{Result, Settings, Statistics, Team};

/// A rank's connection to the others. It closes when its last clone and its last team are dropped.
#[derive(Clone)]
pub struct Context(Arc<Inner>);

struct Inner {
    shared: Arc<Shared>,
    settings: Settings,
    address: Vec<u8>,
    rank: usize,
    world: (TeamSlot, Arc<Roster>),
    has_oob: bool,
    /// Whether a drop may leave the rest of the close to another thread.
    closes_in_background: AtomicBool,
    /// Until it is closed.
    open: Mutex<Option<Open>>,
}

/// What closing consumes.
struct Open {
    shared: Arc<Shared>,
    oob: Option<Box<dyn Oob>>,
    helper: Option<Helper>,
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

    /// Revokes every team of this context.
    pub fn revoke(&self, reason: &str) {
        let Ok(mut engine) = self.0.shared.enter() else { return };
        for slot in engine.teams.slots().collect::<Vec<_>>() {
            let rank = engine.teams[slot].rank;
            engine.revoke(
                slot,
                FailureKind::Revoked.of(rank, format!("rank {rank} revoked the team: {reason}")),
            );
        }
        engine.sweep();
    }

    /// What it has done so far. This still works after closing.
    pub fn statistics(&self) -> Statistics {
        let Ok(engine) = self.0.shared.enter() else { return Statistics::default() };
        let split_reductions =
            engine.settings.workers.as_ref().map_or(0, |workers| workers.splits.load(Relaxed));
        Statistics { split_reductions, ..engine.io.statistics() }
    }

    /// Advances the operations that were started by [`Team::post`], and reports one that has ended.
    ///
    /// With none outstanding this is one load: the helper thread does all other work.
    #[inline]
    pub fn progress(&self) -> Option<Finished> {
        let shared = &*self.0.shared;
        if !shared.reporting.load(Relaxed) {
            return None;
        }
        let mut engine = shared.enter().ok()?;
        let moved = engine.advance(|engine| engine.tasks.has_report());
        let Some((token, result)) = engine.tasks.next_report() else {
            // The caller may spin without ever yielding to the rank that it waits for.
            if !moved && engine.is_wasting_the_core() {
                drop(engine);
                std::thread::yield_now();
            }
            return None;
        };
        shared.reporting.store(engine.tasks.unreported > 0, Relaxed);
        Some(Finished { token, result, more: engine.tasks.has_report() })
    }
}
