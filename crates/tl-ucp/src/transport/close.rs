//! Closing all endpoints as one batch.
//!
//! UCX's own graceful close cannot be hurried once it has begun. So a graceful close here is a flush of every
//! endpoint, which ends when each peer has taken in all that was sent, followed by a forced close of them all.

use std::rc::Rc;

use super::{Inner, Transport};
use crate::log;
use crate::outlet::Outlet;

pub(super) enum Phase {
    Open,
    /// The endpoints whose flush has not ended yet.
    Flushing(Vec<Rc<Outlet>>),
    /// The endpoints are shut. Transfers that this cancelled may still have to end.
    Shut,
}

impl Transport {
    /// Starts closing every endpoint, and declines all offers. A graceful close waits until each living peer has
    /// taken in what was sent to it, and for transfers under way; calling again with `false` forces what is left.
    pub fn begin_close(&mut self, graceful: bool) {
        let _capture = log::capture();
        let inner = &mut *self.inner;
        let stats = &mut inner.stats;
        match &inner.phase {
            Phase::Open => {
                let endpoints = inner.peers.iter_mut().flat_map(|peer| peer.endpoints.iter().flatten());
                if graceful {
                    let flushes: Vec<_> = endpoints.map(|endpoint| Rc::clone(endpoint)).collect();
                    flushes.iter().for_each(|outlet| _ = outlet.flush());
                    stats.closes_started = flushes.len();
                    inner.phase = Phase::Flushing(flushes);
                } else {
                    stats.closes_started = endpoints.count();
                    stats.closes_forced = stats.closes_started;
                }
                inner.bulk.stop_receiving();
            }
            Phase::Flushing(flushes) if !graceful => {
                stats.closes_forced = flushes.iter().filter(|outlet| !outlet.flush()).count();
            }
            Phase::Flushing(_) | Phase::Shut => return,
        }
        if !graceful {
            inner.shut_all();
        }
        inner.pace.all = true;
        inner.enlist_workers();
    }

    /// Whether the close has finished. [`Transport::progress`] advances it.
    ///
    /// Drop the transport then, or go on progressing it: a peer's own graceful close waits for one or the other.
    pub fn is_closed(&mut self) -> bool {
        let _capture = log::capture();
        self.inner.advance_close();
        matches!(self.inner.phase, Phase::Shut) && self.inner.bulk.is_idle()
    }
}

impl Inner {
    /// Returns whether that shut the endpoints.
    #[inline]
    pub(super) fn advance_close(&mut self) -> bool {
        !matches!(self.phase, Phase::Open) && self.await_close()
    }

    #[cold]
    fn await_close(&mut self) -> bool {
        self.pace.all = true;
        if self.stats.closes_started_before_first_wait == 0 {
            self.stats.closes_started_before_first_wait = self.stats.closes_started;
        }
        let Phase::Flushing(flushes) = &mut self.phase else { return false };
        flushes.retain(|outlet| !outlet.flush());
        let flushed = flushes.is_empty() && self.bulk.is_idle();
        if flushed {
            self.shut_all();
        }
        flushed
    }

    pub(super) fn shut_all(&mut self) {
        self.bulk.stop_receiving();
        self.bulk.abandon(None);
        self.peers.iter_mut().for_each(|peer| peer.disconnect());
        self.phase = Phase::Shut;
    }
}
