//! Closing all endpoints as one batch.
//!
//! UCX's own graceful close cannot be turned into a forced one once it has begun. So a graceful close here is a flush
//! of every endpoint, which ends when each peer has received all that was sent, followed by a forced close of them all.

use std::rc::Rc;

use super::Inner;
use crate::send_queue::SendQueue;

pub(super) enum Phase {
    Open,
    /// The send queues whose flush has not been seen to end yet.
    Flushing(Vec<Rc<SendQueue>>),
    /// The endpoints are closed. Transfers that this cancelled may still have to end.
    Closed,
}

impl Inner {
    /// Starts a close, or forces what is left of a graceful one.
    pub(super) fn start_close(&mut self, graceful: bool) {
        match (&self.phase, graceful) {
            (Phase::Open, true) => {
                let endpoints = self.peers.iter_mut().flat_map(|peer| peer.endpoints.iter().flatten());
                let queues: Vec<_> = endpoints.map(|endpoint| Rc::clone(endpoint)).collect();
                queues.iter().for_each(|queue| queue.begin_close());
                self.phase = Phase::Flushing(queues);
                self.rendezvous.stop_receiving();
            }
            (Phase::Open | Phase::Flushing(_), false) => {
                self.data.shared.closes.forcing.set(true);
                self.force_close_all();
            }
            (Phase::Flushing(_), true) | (Phase::Closed, _) => return,
        }
        self.schedule.all = true;
        self.register_workers();
    }

    /// Returns whether that closed the endpoints.
    #[inline]
    pub(super) fn advance_close(&mut self) -> bool {
        !matches!(self.phase, Phase::Open) && self.await_close()
    }

    #[cold]
    fn await_close(&mut self) -> bool {
        self.schedule.all = true;
        let Phase::Flushing(flushes) = &mut self.phase else { return false };
        // All flushes run at once, so it is enough to wait for one at a time.
        while flushes.pop_if(|queue| queue.is_flushed()).is_some() {}
        let flushed = flushes.is_empty() && self.rendezvous.is_idle();
        if flushed {
            self.force_close_all();
        }
        flushed
    }

    pub(super) fn force_close_all(&mut self) {
        self.rendezvous.stop_receiving();
        self.rendezvous.abandon(None);
        self.peers.iter_mut().for_each(|peer| peer.disconnect());
        self.phase = Phase::Closed;
    }
}
