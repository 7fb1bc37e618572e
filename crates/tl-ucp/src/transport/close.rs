//! Closing all endpoints as one batch.
//!
//! UCX's own graceful close cannot be turned into a forced one once it has begun. So a graceful close here is a flush of every
//! endpoint, which ends when each peer has received all that was sent, followed by a forced close of them all.

use std::rc::Rc;

use super::{Inner, Transport};
use crate::log;
use crate::send_queue::SendQueue;

pub(super) enum Phase {
    Open,
    /// The send queues whose flush has not been seen to end yet.
    Flushing(Vec<Rc<SendQueue>>),
    /// The endpoints are closed. Transfers that this cancelled may still have to end.
    Closed,
}

impl Transport {
    /// Starts closing every endpoint, and declines every RTS. A graceful close waits until each living peer has
    /// received what was sent to it, and for transfers under way; calling again with `false` forces what is left.
    pub fn begin_close(&mut self, graceful: bool) {
        let _capture = log::capture();
        let inner = &mut *self.inner;
        match (&inner.phase, graceful) {
            (Phase::Open, true) => {
                let endpoints = inner.peers.iter_mut().flat_map(|peer| peer.endpoints.iter().flatten());
                let queues: Vec<_> = endpoints.map(|endpoint| Rc::clone(endpoint)).collect();
                queues.iter().for_each(|queue| queue.begin_close());
                inner.phase = Phase::Flushing(queues);
                inner.rendezvous.stop_receiving();
            }
            (Phase::Open | Phase::Flushing(_), false) => {
                inner.data.shared.closes.forcing.set(true);
                inner.force_close_all();
            }
            (Phase::Flushing(_), true) | (Phase::Closed, _) => return,
        }
        inner.schedule.all = true;
        inner.register_workers();
    }

    /// Whether the close has finished. [`Transport::progress`] advances it.
    ///
    /// Drop the transport then, or go on progressing it: a peer's own graceful close waits for one or the other.
    pub fn is_closed(&mut self) -> bool {
        let _capture = log::capture();
        self.inner.advance_close();
        matches!(self.inner.phase, Phase::Closed) && self.inner.rendezvous.is_idle()
    }
}

impl Inner {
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
