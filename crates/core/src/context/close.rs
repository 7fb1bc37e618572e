//! Closing a context.
//!
//! A rank lets its operations end, and says goodbye behind its last data. Then, with an out-of-band channel,
//! it meets the others at a barrier, so that nobody needs it any more, and closes all endpoints gracefully.
//! Without a channel, once a peer has died, while unwinding or past a deadline, it waits only briefly for its
//! goodbyes to be confirmed, and closes by force. The engine runs throughout.

use std::time::{Duration, Instant};

use super::create::poll_channel;
use super::{Context, Inner, Open, background};
use crate::engine::{Engine, PeerId, Route, TeamSlot, listed};
use crate::error::FailureKind;
use crate::helper::Helper;
use crate::shared::Shared;
use crate::wire::Control;
use crate::{Oob, Result, faults, wait};

/// How long a forced close waits for peers to confirm that they have our data.
const CONFIRM_WITHIN: Duration = Duration::from_secs(1);
/// How long the barrier may still take once a peer has gone: it may have passed the barrier first.
const STRAGGLE: Duration = Duration::from_millis(500);
/// How long the barrier may take once ranks have given up on one that may live.
const IMPATIENCE: Duration = Duration::from_secs(1);
/// How long the barrier waits before it connects to some silent peers, to notice if they die.
const WATCH_AFTER: Duration = Duration::from_millis(250);
/// How long a drop waits for the other ranks, before closing goes on in the background.
const DROP_WAITS: Duration = Duration::from_millis(500);
/// A drop that cannot do that may be hiding the program's error, so it says this soon whom it waits for.
const DROP_LOGS_AFTER: Duration = Duration::from_secs(1);
/// How long UCX gets to close endpoints in each manner.
const CLOSE_WITHIN: Duration = Duration::from_secs(2);

impl Context {
    /// Closes the context, together with the other ranks if it has an out-of-band channel.
    ///
    /// The error, if any, is a failure that no call has reported; the context is closed all the same. Later
    /// operations fail. Dropping the future closes by force.
    pub async fn close(&self) -> Result<()> {
        self.0.shared.enter()?;
        let open = self.0.open.lock().take();
        match open {
            Some(open) => open.close(self.0.world.0, false, self.0.settings.values.long_wait).await,
            None => Ok(()),
        }
    }
}

impl Drop for Inner {
    fn drop(&mut self) {
        let Some(open) = self.open.get_mut().take() else { return };
        if self.shared.enter().is_err() {
            // A forked child must send nothing, not even by closing the channel.
            return std::mem::forget(open);
        }
        let on_helper = open.helper.as_ref().is_some_and(Helper::is_this_thread);
        let (world, unwinding, log) = (self.world.0, std::thread::panicking(), self.settings.log());
        // A waker may have owned the context. Closing needs the helper, so it cannot wait for that on its thread.
        let detachable = on_helper || *self.closes_in_background.get_mut() && !unwinding;
        let long_wait =
            self.settings.values.long_wait.map(|it| if detachable { it } else { it.min(DROP_LOGS_AFTER) });
        let mut closing: background::Closing = Box::pin(async move {
            open.close(world, unwinding, long_wait).await.unwrap_or_else(|error| log.warn(error))
        });
        if !on_helper
            && wait::block_on_until(closing.as_mut(), detachable.then(|| Instant::now() + DROP_WAITS))
                .is_some()
        {
            return;
        }
        if let Err(closing) = background::finish(closing)
            && !on_helper
        {
            wait::block_on(closing);
        }
    }
}

impl Open {
    async fn close(mut self, world: TeamSlot, unwinding: bool, long_wait: Option<Duration>) -> Result<()> {
        let shared = &*std::sync::Arc::clone(&self.shared);
        let (rank, limit) = {
            let mut engine = shared.enter()?;
            engine.closing = true;
            if unwinding {
                engine.abandon_teams("panicked");
            }
            (engine.teams[world].rank as usize, engine.teams[world].timeout)
        };
        shared.repeat(|| Ok(shared.enter()?.is_settled().then_some(()))).await?;

        let start = Instant::now();
        let forced = shared.enter()?.say_goodbye(unwinding || self.oob.is_none());
        faults::reach("goodbye said");
        let confirmed =
            || Ok((shared.enter()?.is_confirmed() || start.elapsed() > CONFIRM_WITHIN).then_some(()));
        shared.repeat(confirmed).await?;

        let graceful = match self.oob.as_mut().filter(|_| !forced) {
            Some(oob) => barrier(shared, &mut **oob, world, limit, long_wait).await?,
            None => false,
        };
        shared.repeat(|| Ok(shared.enter()?.is_settled().then_some(()))).await?;

        faults::reach("barrier passed");
        for graceful in [true, false].into_iter().filter(|&manner| graceful || !manner) {
            let start = Instant::now();
            shared.enter()?.io.ucp.iter_mut().for_each(|ucp| ucp.begin_close(graceful));
            let look = || {
                let closed = shared.enter()?.io.ucp.as_mut().is_none_or(|ucp| ucp.is_closed());
                Ok((closed || start.elapsed() > CLOSE_WITHIN).then_some(closed))
            };
            if shared.repeat(look).await? {
                break;
            }
        }
        shared.enter()?.late_error(rank)
    }
}

/// Returns whether all ranks came.
async fn barrier(
    shared: &Shared,
    oob: &mut dyn Oob,
    world: TeamSlot,
    limit: Option<Duration>,
    mut long_wait: Option<Duration>,
) -> Result<bool> {
    if oob.size() == 1 || oob.start(&[0]).is_err() {
        return Ok(oob.size() == 1);
    }
    let (start, mut watching, mut loss) = (Instant::now(), false, None);
    let look = || {
        match poll_channel(oob) {
            Ok(None) => {}
            outcome => return Ok(Some(outcome.is_ok())),
        }
        let mut engine = shared.enter()?;
        if start.elapsed() > WATCH_AFTER && !std::mem::replace(&mut watching, true) {
            engine.watch_neighbours(oob.rank(), oob.size());
        }
        if long_wait.take_if(|limit| start.elapsed() >= *limit).is_some() {
            engine.log_long_close(world, start.elapsed());
        }
        loss = loss.or_else(|| engine.has_lost_a_peer().then(Instant::now));
        let overdue = limit
            .into_iter()
            .chain(engine.vigil.impatient.then_some(IMPATIENCE))
            .any(|it| start.elapsed() > it);
        Ok((overdue || loss.is_some_and(|at| at.elapsed() > STRAGGLE)).then_some(false))
    };
    shared.repeat(look).await
}

/// However far closing has come, this ends it.
impl Drop for Open {
    fn drop(&mut self) {
        let Ok(mut engine) = self.shared.enter() else { return std::mem::forget(self.oob.take()) };
        engine.closing = true;
        let settled = engine.is_idle() && engine.teams.are_quiet();
        drop(engine);
        if !settled {
            self.shared.end_all_operations("closed its context");
        }
        self.shared.lock().write_trace();
        self.helper = None;
        // Nobody else is left to wake these.
        self.shared.lock().ring_alarms(Instant::now() + CLOSE_WITHIN);
        self.shared.lock().io.shut();
    }
}

impl Engine {
    pub(crate) fn abandon_teams(&mut self, what_we_did: &str) {
        for slot in self.teams.slots().collect::<Vec<_>>() {
            let rank = self.teams[slot].rank;
            self.revoke(slot, FailureKind::Peer.of(rank, format!("rank {rank} {what_we_did}")));
            self.dissolve(slot);
        }
    }

    /// Whether no operation or agreement runs, and every stray message has been looked into.
    fn is_settled(&mut self) -> bool {
        for peer in self.io.peers.ids() {
            self.examine_early_messages(peer);
        }
        self.is_idle() && self.teams.are_quiet()
    }

    /// Returns whether the close is forced.
    fn say_goodbye(&mut self, forced: bool) -> bool {
        let abrupt = forced || self.has_lost_a_peer();
        self.sweep();
        self.vigil.goodbye = Some(abrupt);
        self.io.shm.iter().for_each(allhands_tl_shm::Transport::leave);
        for peer in self.io.peers.ids() {
            if self.io.peers[peer].contacted {
                self.io.peers.post(peer, Control::Goodbye { abrupt });
            } else {
                self.io.peers[peer].farewell = true;
            }
        }
        abrupt
    }

    fn is_confirmed(&self) -> bool {
        let peers = &self.io.peers;
        peers
            .ids()
            .all(|peer| peers[peer].farewell || peers[peer].gone.as_ref().is_some_and(|gone| gone.silent))
    }

    fn has_lost_a_peer(&mut self) -> bool {
        self.io.check_local_peers();
        self.io.peers.ids().any(|peer| self.io.peers[peer].gone.as_ref().is_some_and(|gone| gone.silent))
    }

    /// Connects to the ranks at distances that are powers of two. One that gives up is seen by its watchers,
    /// who give up in turn.
    fn watch_neighbours(&mut self, rank: usize, size: usize) {
        for distance in (0..usize::BITS).map(|power| 1 << power).take_while(|&distance| distance < size) {
            let peer = ((rank + distance) % size) as PeerId;
            if matches!(self.io.peers[peer].route, Route::Ucp(_)) {
                self.io.peers.post(peer, Control::Goodbye { abrupt: false });
            }
        }
    }

    /// Says which ranks are known not to be closing yet.
    fn log_long_close(&mut self, world: TeamSlot, waited: Duration) {
        let (team, peers) = (&self.teams[world], &self.io.peers);
        let is_late = |&peer: &PeerId| {
            peers[peer].gone.is_none()
                && (peers[peer].contacted || matches!(peers[peer].route, Route::Shm(_)))
        };
        let late: Vec<PeerId> = (0..team.roster.members.len() as PeerId).filter(is_late).collect();
        let whom = match late.is_empty() {
            true => "ranks on other hosts".into(),
            false => listed(late.iter().map(|rank| format!("rank {rank}"))),
        };
        let subject = team.subject("closing the context", None);
        self.log_long_wait(format!("{subject} has waited {waited:.1?} for {whom}{}", team.locate(late)));
    }

    fn late_error(&mut self, rank: usize) -> Result<()> {
        for slot in self.teams.slots().collect::<Vec<_>>() {
            self.teams.note_unseen_failure(slot);
        }
        let mismatch = self.teams.late_failure.take();
        let mismatch = mismatch.map(|failure| failure.error(&format!("an earlier call on rank {rank}")));
        mismatch.or(self.unclaimed_failure.take()).map_or(Ok(()), Err)
    }
}
