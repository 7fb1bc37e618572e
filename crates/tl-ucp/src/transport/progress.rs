//! Progress, sleeping, and the reporting of failed peers.

use std::os::fd::OwnedFd;
use std::rc::Rc;

use allhands_transport::{Lane, Sink};
use rustix::event::epoll;

use super::Inner;
use crate::Error;
use crate::peers::ConnectionState;
use crate::worker::Worker;

/// Every worker is progressed at least once in this many calls, but for the service worker, which has its own
/// throttle.
const IDLE_THROTTLE: u64 = 1024;
/// A failure is reported once the workers are idle, or after this many calls if other peers keep them busy.
/// Each call reads from every socket that has data.
const DRAIN_CALLS: u64 = 1024;

/// Which workers the next progress includes.
pub(super) struct Schedule {
    throttle: u32,
    countdown: u32,
    /// The next progress includes them all.
    pub(super) all: bool,
    /// The workers beside the data worker may have work that no descriptor will signal.
    others_busy: bool,
    /// Whether each of [`Inner::other_workers`] is in the epoll set.
    registered: [bool; 4],
}

impl Schedule {
    pub(super) fn new(throttle: u32) -> Self {
        let throttle = throttle.max(1);
        Self { throttle, countdown: throttle, all: false, others_busy: false, registered: [false; 4] }
    }
}

/// A failure that has not been reported to the sink yet.
pub(super) struct Failure {
    pub(super) key: u32,
    cause: String,
    /// The number of the progress call by which it is reported, even if the workers are not idle.
    due: u64,
}

pub(super) fn epoll_set() -> Result<OwnedFd, Error> {
    epoll::create(epoll::CreateFlags::CLOEXEC)
        .map_err(|error| Error::Ucx { action: "get a descriptor", cause: error.to_string() })
}

impl Inner {
    /// Returns whether the next event will make a descriptor readable.
    pub(super) fn arm_workers(&mut self) -> bool {
        self.schedule.all = true;
        !self.schedule.others_busy
            && self.failures.is_empty()
            && self.data.shared.failed_keys.borrow().is_empty()
            && !self.data.shared.handler.has_deferred()
            && self.data.arm()
            && self.other_workers().into_iter().flatten().all(|worker| worker.arm())
    }

    pub(super) fn other_workers(&self) -> [Option<&Rc<Worker>>; 4] {
        let [data_keepalive, service_keepalive] =
            self.keepalives.each_ref().map(|keepalive| keepalive.worker.as_ref());
        [self.service.as_ref(), self.rendezvous.sender.as_ref(), data_keepalive, service_keepalive]
    }

    /// Adds new workers to the epoll set, and keeps the caller awake until they have been progressed. It follows
    /// any call that may have created a worker, or given one work.
    pub(super) fn register_workers(&mut self) {
        let mut registered = self.schedule.registered;
        for (worker, registered) in self.other_workers().into_iter().zip(&mut registered) {
            if let (Some(worker), false) = (worker, *registered) {
                let (data, events) = (epoll::EventData::new_u64(0), epoll::EventFlags::IN);
                *registered = epoll::add(&self.others, worker.descriptor(), data, events).is_ok();
            }
        }
        self.schedule.registered = registered;
        self.schedule.others_busy = registered.contains(&true);
    }

    pub(super) fn progress(&mut self, sink: &mut dyn Sink) -> bool {
        self.stats.progress_calls += 1;
        self.schedule.countdown -= 1;
        let all = std::mem::take(&mut self.schedule.all);
        let idle_too = all || self.stats.progress_calls.is_multiple_of(IDLE_THROTTLE);
        let due = [
            all || self.schedule.countdown == 0,
            idle_too || self.rendezvous.is_sending(),
            idle_too,
            idle_too,
        ];
        if due[0] {
            self.schedule.countdown = self.schedule.throttle;
            self.stats.service_progress_calls += u64::from(self.service.is_some());
        }

        let mut others_moved = false;
        let moved = self.data.shared.handler.deliver(sink, || {
            let moved = self.data.progress();
            for (worker, due) in self.other_workers().into_iter().zip(due) {
                others_moved |= due && worker.is_some_and(|worker| worker.progress());
            }
            moved || others_moved
        });
        let moved = moved | self.data.shared.backlog.advance();
        self.schedule.others_busy = others_moved || (self.schedule.others_busy && !all);

        let any_failed = !self.failures.is_empty() || !self.data.shared.failed_keys.borrow().is_empty();
        if any_failed {
            self.report_failures(sink, all && !moved);
        }
        moved | any_failed | self.advance_close()
    }

    /// Marks a peer as failed, unless it already is.
    #[cold]
    pub(super) fn fail(&mut self, key: u32, cause: String) {
        match self.peers.get_mut(key) {
            Some(peer) if peer.state == ConnectionState::Up => peer.state = ConnectionState::Draining,
            None if self.failures.iter().all(|failure| failure.key != key) => {}
            _ => return,
        }
        self.failures.push_back(Failure { key, cause, due: self.stats.progress_calls + DRAIN_CALLS });
        self.schedule.all = true;
    }

    /// A failed peer's other connections may still hold messages, so it is reported only after a later progress
    /// has found every worker `idle`.
    #[cold]
    fn report_failures(&mut self, sink: &mut dyn Sink, idle: bool) {
        self.schedule.all = true;
        // The failures that are found below have not had their idle progress yet.
        let mut drained = if idle { self.failures.len() } else { 0 };
        for key in self.data.shared.failed_keys.take() {
            self.fail(key, self.diagnose(key));
        }
        while self.failures.front().is_some_and(|first| drained > 0 || first.due <= self.stats.progress_calls)
            && let Some(Failure { key, cause, .. }) = self.failures.pop_front()
        {
            drained = drained.saturating_sub(1);
            if let Some(peer) = self.peers.get_mut(key) {
                peer.state = ConnectionState::Failed;
                peer.disconnect();
                self.rendezvous.abandon(Some((key, peer.address.id)));
                self.register_workers();
            }
            sink.failed(key, &cause);
        }
    }

    /// The error text for a peer whose endpoint has failed.
    fn diagnose(&self, key: u32) -> String {
        let Some(peer) = self.peers.get(key) else { return String::new() };
        let keepalive_failure = || peer.keepalive.as_ref()?.failure();
        let endpoints =
            || [Lane::Data, Lane::Service].into_iter().filter_map(|lane| Some((lane, peer.endpoint(lane)?)));
        let failed = endpoints().find(|(_, endpoint)| endpoint.failure().is_some());
        let Some((lane, endpoint)) = failed.or_else(|| endpoints().next()) else {
            return "the connection to it was lost".into();
        };
        let (lanes, status) =
            (&endpoint.lanes, endpoint.failure().or_else(keepalive_failure).unwrap_or_default());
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
