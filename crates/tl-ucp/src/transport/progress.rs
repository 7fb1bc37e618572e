//! Progress, sleeping, and the way a failure reaches the sink.

use std::os::fd::{AsRawFd, OwnedFd, RawFd};
use std::rc::Rc;

use rustix::event::epoll;

use super::{Inner, Transport};
use crate::peers::Health;
use crate::worker::Worker;
use crate::{Error, Lane, Sink, log};

/// Every worker is progressed at least once in this many calls, but for the service worker, which has its own
/// throttle.
const IDLE_THROTTLE: u64 = 1024;
/// A failure is reported once the workers are idle, or after this many calls if other peers keep them busy.
/// Each call reads from every socket that has data.
const DRAIN_CALLS: u32 = 1024;

/// Which workers the next progress includes.
pub(super) struct Pace {
    throttle: u32,
    countdown: u32,
    /// The next progress includes them all.
    pub(super) all: bool,
    /// The workers beside the data worker may have work that no descriptor will signal.
    unsettled: bool,
    /// Whether each of [`Inner::other_workers`] is in the epoll set.
    enlisted: [bool; 4],
}

impl Pace {
    pub(super) fn new(throttle: u32) -> Self {
        let throttle = throttle.max(1);
        Self { throttle, countdown: throttle, all: false, unsettled: false, enlisted: [false; 4] }
    }
}

/// A failure that the sink has yet to hear of.
pub(super) struct Failure {
    key: u64,
    cause: String,
    patience: u32,
}

pub(super) fn epoll_set() -> Result<OwnedFd, Error> {
    epoll::create(epoll::CreateFlags::CLOEXEC)
        .map_err(|error| Error::Ucx { action: "get a descriptor", cause: error.to_string() })
}

impl Transport {
    /// Advances everything and tells `sink` what happened. Returns whether anything did.
    ///
    /// If the sink panics, the panic resumes from here once UCX has returned, and nothing else is lost.
    #[inline]
    pub fn progress(&mut self, sink: &mut impl Sink) -> bool {
        let _capture = log::capture();
        self.inner.progress(sink)
    }

    /// What to `poll` for input after [`Transport::arm`]. They stay the same for the transport's life.
    pub fn descriptors(&self) -> [RawFd; 2] {
        [self.inner.data.descriptor().as_raw_fd(), self.inner.others.as_raw_fd()]
    }

    /// Prepares to sleep, after a progress in which nothing happened. On `false`, progress again instead.
    /// Either way the next progress includes every worker.
    pub fn arm(&mut self) -> bool {
        let _capture = log::capture();
        let inner = &mut *self.inner;
        inner.pace.all = true;
        !inner.pace.unsettled
            && inner.failures.is_empty()
            && !inner.data.inbox.has_news()
            && inner.data.arm()
            && inner.other_workers().into_iter().flatten().all(|worker| worker.arm())
    }
}

impl Inner {
    fn other_workers(&self) -> [Option<&Rc<Worker>>; 4] {
        let [data_watch, service_watch] = self.watches.each_ref().map(|watch| watch.worker.as_ref());
        [self.service.as_ref(), self.bulk.sender.as_ref(), data_watch, service_watch]
    }

    /// Follows any call that may have made a worker, or given one something to do.
    pub(super) fn enlist_workers(&mut self) {
        let mut enlisted = self.pace.enlisted;
        for (worker, enlisted) in self.other_workers().into_iter().zip(&mut enlisted) {
            if let (Some(worker), false) = (worker, *enlisted) {
                let (data, events) = (epoll::EventData::new_u64(0), epoll::EventFlags::IN);
                *enlisted = epoll::add(&self.others, worker.descriptor(), data, events).is_ok();
            }
        }
        self.pace.enlisted = enlisted;
        self.pace.unsettled = enlisted.contains(&true);
    }

    fn progress(&mut self, sink: &mut dyn Sink) -> bool {
        self.stats.progress_calls += 1;
        self.pace.countdown -= 1;
        let all = std::mem::take(&mut self.pace.all);
        let idle_too = all || self.stats.progress_calls.is_multiple_of(IDLE_THROTTLE);
        let due = [all || self.pace.countdown == 0, idle_too || self.bulk.is_offering(), idle_too, idle_too];
        if due[0] {
            self.pace.countdown = self.pace.throttle;
            self.stats.service_progress_calls += u64::from(self.service.is_some());
        }

        let mut others_moved = false;
        let moved = self.data.inbox.deliver(sink, || {
            let moved = self.data.progress();
            for (worker, due) in self.other_workers().into_iter().zip(due) {
                others_moved |= due && worker.is_some_and(|worker| worker.progress());
            }
            moved || others_moved
        });
        let moved = moved | self.data.inbox.backlog.advance();
        self.pace.unsettled = others_moved || (self.pace.unsettled && !all);

        let troubled = !self.failures.is_empty() || !self.data.inbox.broken.borrow().is_empty();
        if troubled {
            self.see_to_failures(sink, all && !moved);
        }
        moved | troubled | self.advance_close()
    }

    /// Marks a peer as failed, unless it already is.
    #[cold]
    pub(super) fn fail(&mut self, key: u64, cause: String) {
        match self.peers.get_mut(key) {
            Some(peer) if peer.health == Health::Sound => peer.health = Health::Draining,
            None if self.failures.iter().all(|failure| failure.key != key) => {}
            _ => return,
        }
        self.failures.push(Failure { key, cause, patience: DRAIN_CALLS });
        self.pace.all = true;
    }

    /// A failed peer's other connections may still hold messages, so it is reported only after a later progress
    /// has found every worker `idle`.
    #[cold]
    fn see_to_failures(&mut self, sink: &mut dyn Sink, idle: bool) {
        self.pace.all = true;
        for failure in &mut self.failures {
            failure.patience = if idle { 0 } else { failure.patience.saturating_sub(1) };
        }
        for key in self.data.inbox.broken.take() {
            self.fail(key, self.diagnose(key));
        }
        while let Some(index) = self.failures.iter().position(|failure| failure.patience == 0) {
            let Failure { key, cause, .. } = self.failures.remove(index);
            if let Some(peer) = self.peers.get_mut(key) {
                peer.health = Health::Gone;
                peer.disconnect();
                self.bulk.abandon(Some((key, peer.address.id)));
                self.enlist_workers();
            }
            sink.failed(key, &cause);
        }
    }

    fn diagnose(&self, key: u64) -> String {
        let Some(peer) = self.peers.get(key) else { return String::new() };
        let watched = || peer.watch.as_ref()?.failure();
        let endpoints =
            || [Lane::Data, Lane::Service].into_iter().filter_map(|lane| Some((lane, peer.endpoint(lane)?)));
        let failed = endpoints().find(|(_, endpoint)| endpoint.failure().is_some());
        let Some((lane, endpoint)) = failed.or_else(|| endpoints().next()) else {
            return "the connection to it was lost".into();
        };
        let (lanes, status) = (&endpoint.lanes, endpoint.failure().or_else(watched).unwrap_or_default());
        if !endpoint.has_reached_peer() {
            self.selections[lane as usize].unreachable(lanes, &status)
        } else if self.ours.shares_stack_with(&peer.address) {
            format!("it has exited or closed its context (over {lanes}: {status})")
        } else {
            let seconds = self.settings.peer_timeout;
            format!("it has exited, or its host has not answered for {seconds} s (over {lanes}: {status})")
        }
    }
}
