//! Closing a context.
//!
//! A rank lets its operations end, and sends FIN behind its last data. Then, with an out-of-band channel,
//! it meets the others at a barrier, so that nobody needs it any more, and closes all endpoints gracefully.
//! Without a channel, once a peer has died, while unwinding or past a deadline, it waits only briefly for its
//! FINs to be acknowledged, and closes by force. The engine runs throughout.

use std::mem::take;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use allhands_oob::Loss;

use super::exchange::poll_channel;
use super::{Context, Inner, Open, background};
use crate::error::{Failure, PeerExit};
use crate::runtime::lock::Shared;
use crate::runtime::progress::ProgressThread;
use crate::teams::TeamSlot;
use crate::{Oob, Result, fail_points, wait};

/// How long a forced close waits for peers to confirm that they have our data.
const CONFIRM_WITHIN: Duration = Duration::from_secs(1);
/// How long the barrier may still take once a peer has gone: it may have passed the barrier first.
const AFTER_A_LOSS: Duration = Duration::from_millis(500);
/// How long the barrier may take once a rank that may be alive has timed out or been excluded.
const AFTER_GIVING_UP: Duration = Duration::from_secs(1);
/// How long the barrier waits before it connects to some silent peers, to notice if they die.
const WATCH_AFTER: Duration = Duration::from_millis(250);
/// How long a drop waits for the other ranks, before closing goes on in the background.
const DROP_WAITS: Duration = Duration::from_millis(500);
/// A drop that cannot close in the background may be delaying the program's error, so it logs its wait this soon.
const DROP_LOGS_AFTER: Duration = Duration::from_secs(1);
/// How long the network gets to close endpoints in each manner.
const CLOSE_WITHIN: Duration = Duration::from_secs(2);

impl Context {
    /// Closes the context, together with the other ranks if it has an out-of-band channel.
    ///
    /// The error, if any, is a failure that no call has reported; the context is closed all the same. Later
    /// operations fail. Dropping the future closes by force.
    pub async fn close(&self) -> Result<()> {
        self.0.shared.enter()?;
        let open = self.0.open.lock().take();
        self.close_listeners();
        match open {
            Some(open) => open.close(self.0.world.0, false, self.0.settings.values.long_wait).await,
            None => Ok(()),
        }
    }

    /// Closes as the drop of the last handle would, for a language whose handles may outlive the program.
    pub fn release(&self) {
        self.0.release();
    }

    /// Fails all teams as this rank's death would, with the cause "rank N `what`". All its operations end.
    pub fn abandon(&self, what: &str) {
        self.0.shared.end_all_operations(|rank| Failure::of_peer(rank, PeerExit::Other, what));
    }
}

impl Drop for Inner {
    fn drop(&mut self) {
        self.release();
    }
}

impl Inner {
    fn release(&self) {
        let Some(open) = self.open.lock().take() else { return };
        if self.shared.enter().is_err() {
            // A forked child must send nothing, not even by closing the channel.
            return std::mem::forget(open);
        }
        let on_progress_thread = open.progress_thread.as_ref().is_some_and(ProgressThread::is_this_thread);
        let (world, unwinding, log) = (self.world.0, std::thread::panicking(), self.settings.log());
        // A waker may have owned the context. Closing needs the progress thread, so it cannot wait for that on its thread.
        let detachable = on_progress_thread || self.closes_in_background.load(Relaxed) && !unwinding;
        let long_wait =
            self.settings.values.long_wait.map(|it| if detachable { it } else { it.min(DROP_LOGS_AFTER) });
        let mut closing: background::Closing = Box::pin(async move {
            open.close(world, unwinding, long_wait).await.unwrap_or_else(|error| log.warn(error))
        });
        if !on_progress_thread
            && wait::block_on_until(closing.as_mut(), detachable.then(|| Instant::now() + DROP_WAITS))
                .is_some()
        {
            return;
        }
        if let Err(closing) = background::finish(closing)
            && !on_progress_thread
        {
            wait::block_on(closing);
        }
    }
}

impl Open {
    /// Tells the launcher which ranks this one has lost, so that it blames the right one and waits for no rank that
    /// the others have gone on without.
    pub(super) fn report_losses(&mut self) {
        let Some((oob, Ok(mut engine))) = self.oob.as_mut().map(|oob| (oob, self.shared.enter())) else {
            return;
        };
        let losses = engine.update(|sub, _| {
            [(Loss::Failed, take(&mut sub.base.blamed)), (Loss::Excluded, take(&mut sub.base.excluded))]
        });
        drop(engine);
        for (loss, peers) in losses {
            let ranks: Vec<_> =
                peers.into_iter().map(|it| it as usize).filter(|&it| it < oob.size()).collect();
            if !ranks.is_empty() {
                oob.report(loss, &ranks);
            }
        }
    }

    async fn close(mut self, world: TeamSlot, unwinding: bool, long_wait: Option<Duration>) -> Result<()> {
        let shared = &*std::sync::Arc::clone(&self.shared);
        let limit = {
            let mut engine = shared.enter()?;
            engine.begin_close();
            if unwinding {
                engine.abandon(Failure::panic_of);
            }
            engine.base().teams[world].timeout
        };
        self.report_losses();
        let settled = || Ok(shared.enter()?.update(|sub, faults| faults.is_settled(sub)).then_some(()));
        shared.repeat(settled).await?;

        let (start, forced) = (Instant::now(), unwinding || self.oob.is_none());
        let forced = shared.enter()?.update(|sub, faults| faults.send_fin(sub, forced));
        fail_points::reach("FIN sent");
        let acked = || Ok(shared.enter()?.update(|sub, faults| faults.is_fin_acked(&sub.base)));
        shared.repeat(|| Ok((acked()? || start.elapsed() > CONFIRM_WITHIN).then_some(()))).await?;

        let graceful = match self.oob.as_mut().filter(|_| !forced) {
            Some(oob) => barrier(shared, &mut **oob, world, limit, long_wait).await?,
            None => false,
        };
        shared.repeat(settled).await?;

        fail_points::reach("barrier passed");
        shared.enter()?.update(|_, faults| faults.shut_inquiries());
        for graceful in [true, false].into_iter().filter(|&manner| graceful || !manner) {
            let start = Instant::now();
            shared.enter()?.update(|sub, _| sub.fabric.begin_close(graceful));
            let look = || {
                let closed = shared.enter()?.update(|sub, _| sub.fabric.is_closed());
                Ok((closed || start.elapsed() > CLOSE_WITHIN).then_some(closed))
            };
            if shared.repeat(look).await? {
                break;
            }
        }
        shared.enter()?.update(|sub, faults| faults.late_error(&mut sub.base, world))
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
            engine.update(|sub, faults| faults.watch_neighbours(&mut sub.base, world));
        }
        if long_wait.take_if(|limit| start.elapsed() >= *limit).is_some() {
            engine.update(|sub, faults| faults.log_long_close(sub, world, start.elapsed()));
        }
        loss = loss.or_else(|| engine.update(|sub, faults| faults.has_lost_a_peer(sub)).then(Instant::now));
        let overdue = limit
            .into_iter()
            .chain(engine.base().gave_up.then_some(AFTER_GIVING_UP))
            .any(|it| start.elapsed() > it);
        Ok((overdue || loss.is_some_and(|at| at.elapsed() > AFTER_A_LOSS)).then_some(false))
    };
    shared.repeat(look).await
}

/// However far closing has come, this ends it.
impl Drop for Open {
    fn drop(&mut self) {
        let Ok(mut engine) = self.shared.enter() else { return std::mem::forget(self.oob.take()) };
        engine.begin_close();
        let settled = engine.update(|sub, faults| sub.base.requests.pending() == 0 && faults.is_quiet());
        drop(engine);
        if !settled {
            self.shared
                .end_all_operations(|rank| Failure::of_peer(rank, PeerExit::Other, "closed its context"));
        }
        self.progress_thread = None;
        // Nobody else is left to wake these.
        self.shared.lock().fire_timers(Instant::now() + CLOSE_WITHIN);
        self.shared.lock().shut();
    }
}
