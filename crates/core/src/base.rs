//! The state that every subsystem works on, and what they all do with it: opening and ending operations.

use std::fmt::Display;
use std::rc::Rc;
use std::time::{Duration, Instant};

use allhands_algorithms::Rank;

use crate::channel::{Channel, Peer, PeerId};
use crate::error::{Failure, FailureKind};
use crate::log::Level;
use crate::parts::Parts;
use crate::requests::{Deferred, RequestId, Requests, Subject};
use crate::settings::Values;
use crate::teams::{TeamSlot, Teams};
use crate::wire::Control;
use crate::{Error, Result, Set, fail_points};

/// What the engine needs from its surroundings. The runtime gives it the real ones, and a simulation its own.
#[derive(Clone, Copy)]
pub(crate) struct System {
    pub now: fn() -> Instant,
    /// Lets another process have the core.
    pub yield_core: fn(),
    /// Whether the calling thread is running an active-message handler.
    pub in_handler: fn() -> bool,
}

pub(crate) struct Base {
    pub settings: Values,
    pub system: System,
    /// Whether this machine's ranks outnumber its cores.
    pub oversubscribed: bool,
    /// Whether new operations are refused.
    pub closing: bool,
    /// Set when something has happened after which pending messages and remote accesses may be unable to succeed.
    pub needs_review: bool,
    /// Whether a rank has timed out or been excluded. It may be alive and yet never come to the closing barrier.
    pub gave_up: bool,
    /// Why a collective whose request was dropped has failed while the context closed.
    pub unclaimed_failure: Option<Error>,
    /// For the launcher: the peers that an error has blamed, and those that an agreement has left out.
    pub blamed: Set<PeerId>,
    pub excluded: Set<PeerId>,
    pub channel: Channel,
    pub teams: Teams,
    pub requests: Requests,
    pub parts: Parts,
}

impl Base {
    pub fn new(settings: Values, system: System) -> Self {
        Self {
            channel: Channel::new(&settings),
            settings,
            system,
            oversubscribed: false,
            closing: false,
            needs_review: false,
            gave_up: false,
            unclaimed_failure: None,
            blamed: Set::default(),
            excluded: Set::default(),
            teams: Teams::default(),
            requests: Requests::default(),
            parts: Parts::default(),
        }
    }

    pub fn now(&self) -> Instant {
        (self.system.now)()
    }

    /// A member of a team.
    #[inline(always)]
    pub fn peer(&self, slot: TeamSlot, rank: Rank) -> &Peer {
        &self.channel[self.teams[slot].members[rank as usize]]
    }

    /// Queues a line for the log, if the settings show its level.
    pub fn log(&mut self, level: Level, line: impl FnOnce(&Self) -> String) {
        if self.settings.log >= level {
            let line = line(self);
            self.requests.deferred.push(Deferred::Log(level, line));
        }
    }

    /// Fails if the team or the context takes no more collectives.
    #[inline(always)]
    pub fn admit_collective<D: Display>(&mut self, slot: TeamSlot, call: impl FnOnce() -> D) -> Result<()> {
        if self.teams[slot].failure.is_some() || self.closing {
            Err(self.refusal(slot, &call()))
        } else {
            Ok(())
        }
    }

    /// The same for any other operation.
    #[inline(always)]
    pub fn admit<D: Display>(&mut self, slot: TeamSlot, call: impl FnOnce() -> D) -> Result<()> {
        if self.teams[slot].is_revoked() || self.closing { Err(self.refusal(slot, &call())) } else { Ok(()) }
    }

    #[cold]
    fn refusal(&mut self, slot: TeamSlot, call: &dyn Display) -> Error {
        let subject = self.teams[slot].subject(call, None);
        (!self.closing)
            .then(|| self.team_error(slot, &subject))
            .flatten()
            .unwrap_or_else(|| Error::after_close(&subject))
    }

    /// The error that `subject` ends with, if its team has been revoked.
    #[cold]
    pub fn team_error(&mut self, slot: TeamSlot, subject: &str) -> Option<Error> {
        let team = &mut self.teams[slot];
        let error = team.error(team.failure.as_ref()?, subject);
        team.failure_seen = true;
        Some(self.note_blame(slot, error))
    }

    pub fn note_blame(&mut self, slot: TeamSlot, error: Error) -> Error {
        let team = &self.teams[slot];
        if let Error::PeerFailed { rank, .. } = error {
            self.blamed.extend(team.members.get(rank).filter(|_| rank != team.rank as usize));
        }
        error
    }

    /// Opens an operation, which holds its team until it ends.
    #[inline(always)]
    pub fn open(&mut self, slot: TeamSlot, subject: Subject, timeout: Option<Duration>) -> RequestId {
        self.teams.hold(slot);
        let deadline = timeout.and_then(|limit| Some((self.now().checked_add(limit)?, limit)));
        let id = self.requests.open(slot, subject, self.teams[slot].topology.hosts() > 1, deadline);
        if let Some(observer) = &mut self.requests.observer {
            observer.started(id, &self.teams[slot], subject);
        }
        id
    }

    /// Ends an operation, whose buffers no transport or task may still use.
    #[inline(always)]
    pub fn end(&mut self, id: RequestId, error: Option<Error>) {
        let entry = &self.requests[id];
        let slot = entry.team;
        if self.closing
            && matches!(entry.subject, Subject::Collective { .. })
            && self.requests.is_detached(id)
        {
            self.unclaimed_failure = self.unclaimed_failure.take().or(error.clone());
        }
        self.requests.end(id, error);
        self.teams.release(slot);
    }

    /// Shows the observer the team's latest call, if that was refused for its arguments and so had no request.
    #[cold]
    pub fn trace_refusal(&mut self, slot: TeamSlot, error: &Error) {
        let is_refusal = matches!(error, Error::InvalidArgument { .. } | Error::Unsupported { .. });
        if let Some(call) =
            self.teams[slot].latest().filter(|_| is_refusal && self.requests.observer.is_some())
        {
            let seq = self.teams[slot].next_seq().wrapping_sub(1);
            let id = self.open(slot, Subject::Collective { call, seq }, None);
            self.end(id, Some(error.clone()));
            self.requests.take(id);
        }
    }

    /// Marks a team as failed and tells its other members. The first cause stays, unless a farm has survived it.
    /// Only the engine and the fault subsystem call this. The engine then has the other subsystems end the
    /// team's operations.
    pub fn revoke(&mut self, slot: TeamSlot, failure: Failure) {
        self.note_failed_rank(slot, &failure);
        let team = &mut self.teams[slot];
        if team.is_revoked() || team.failure.is_some() && team.survives(&failure) {
            return;
        }
        // The ranks at distances that are powers of two pass it on, so it reaches all in few steps and few new
        // connections. Peers that are connected already get it too, so that it comes before they see us leave.
        let size = team.members.len();
        for (rank, &peer) in team.members.iter().enumerate() {
            let ahead = (rank + size - team.rank as usize) % size;
            let near = ahead.is_power_of_two() || (size - ahead).is_power_of_two();
            if ahead != 0 && (near || self.channel[peer].is_watched()) {
                self.channel
                    .send_control(peer, Control::Revoke { team: team.id, failure: failure.for_others() });
            }
        }
        self.gave_up |= failure.kind == FailureKind::Timeout;
        team.failure = Some(Rc::new(failure));
        // The engine releases it once the subsystems have been told.
        self.teams.hold(slot);
        self.teams.revoked.push(slot);
        fail_points::reach("revoking");
    }
}
