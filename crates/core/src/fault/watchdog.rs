//! The watchdog's tick, which is off the hot path. It examines a bounded number of operations and of unexpected
//! messages, in rotation, so that its cost does not grow with the work that is outstanding.

use std::time::{Duration, Instant};

use super::Faults;
use crate::channel::{Gone, PeerId};
use crate::dispatch::Subsystems;
use crate::error::{Failure, FailureKind, PeerExit, listed};
use crate::log::Level;
use crate::p2p::PointToPoint;
use crate::parts::{Awaits, Cause};
use crate::requests::{RequestId, Subject};
use crate::teams::{TeamSlot, is_posted};
use crate::wire::{CallState, Key};

/// How long an operation makes no progress before it probes its peers.
const PROBE_AFTER: Duration = Duration::from_millis(200);
/// The most operations and unexpected messages that one tick examines, and about the most probes that it sends.
const EXAMINED_PER_TICK: usize = 512;
const PROBES_PER_TICK: usize = 32;
/// The most teams that log a long wait within one `ALLHANDS_LONG_WAIT`. Each logs one line in that time.
const LOGGING_TEAMS: usize = 8;
/// The most calls that may follow one that still runs. With far more, sequence numbers would wrap around to its own.
const MAX_OVERTAKING: u32 = 1 << 30;
/// A longer gap between two ticks means that this rank was stopped or starved.
const PAUSE_FROM: Duration = Duration::from_millis(100);

/// A position in a table of which each tick visits a part, so that all entries are visited in turn.
#[derive(Default)]
struct Cursor(usize);

impl Cursor {
    /// Moves to the next of `len` positions, and returns it. `None` if there are none.
    fn advance(&mut self, len: usize) -> Option<usize> {
        self.0 = (self.0 + 1).checked_rem(len)?;
        Some(self.0)
    }
}

/// State that the watchdog keeps between its ticks.
pub(super) struct Watchdog {
    last_tick: Instant,
    /// When this rank's pauses ended, and their lengths. Each is longer than all later ones.
    pauses: Vec<(Instant, Duration)>,
    /// The teams that have lately logged a long wait, and when.
    logged: Vec<(u64, Instant)>,
    operations: Cursor,
    teams: Cursor,
    unexpected: Cursor,
}

impl Watchdog {
    pub fn new(now: Instant) -> Self {
        Self {
            last_tick: now,
            pauses: Vec::new(),
            logged: Vec::new(),
            operations: Cursor(0),
            teams: Cursor(0),
            unexpected: Cursor(0),
        }
    }

    pub fn last_tick(&self) -> Instant {
        self.last_tick
    }

    /// The longest that this rank has been stopped since then.
    pub fn longest_pause(&self, since: Instant) -> Duration {
        self.pauses.iter().find(|(end, _)| *end > since).map_or(Duration::ZERO, |(_, length)| *length)
    }
}

impl Faults {
    /// Notes that the engine is running, and for how long it was not.
    pub fn note_time(&mut self, now: Instant) {
        let gap = now - std::mem::replace(&mut self.watchdog.last_tick, now);
        if gap > PAUSE_FROM {
            self.watchdog.pauses.retain(|(_, length)| *length > gap);
            self.watchdog.pauses.push((now, gap));
            self.agreements.forget_silences();
        }
    }

    /// The caller has first delivered all messages that have arrived, and given each task a turn.
    pub fn tick(&mut self, sub: &mut Subsystems, now: Instant) {
        sub.base.channel.probe_liveness(&mut sub.fabric);
        self.examine_unexpected(sub, EXAMINED_PER_TICK);
        self.expire_suspicions(&mut sub.base, now);
        while let Some(id) = sub.base.requests.next_overdue(now) {
            self.expire(sub, id);
        }
        self.examine_operations(sub, now);
        self.tick_agreements(sub, now);
    }

    /// Examines the next pending operations. Of a team's collectives only the oldest counts, and among very many
    /// operations the cursor would seldom come to it. So in that case those are first found by way of their teams.
    fn examine_operations(&mut self, sub: &mut Subsystems, now: Instant) {
        let (mut probes, pending, teams) = (0, sub.base.requests.pending(), sub.base.teams.capacity());
        if pending > EXAMINED_PER_TICK {
            for _ in 0..teams.min(EXAMINED_PER_TICK) {
                let slot = self.watchdog.teams.advance(teams).and_then(|index| sub.base.teams.slot_at(index));
                if let Some(id) = slot.and_then(|slot| sub.coll.oldest(slot))
                    && probes < PROBES_PER_TICK / 2
                {
                    probes += self.examine(sub, id, now);
                }
            }
        }
        for _ in 0..pending.min(EXAMINED_PER_TICK) {
            if probes < PROBES_PER_TICK
                && let Some(index) = self.watchdog.operations.advance(sub.base.requests.pending())
            {
                probes += self.examine(sub, sub.base.requests.all_pending()[index], now);
            }
        }
    }

    /// Acts on a deadline. A receive that no message has matched just ends, and anything else revokes its team.
    fn expire(&mut self, sub: &mut Subsystems, id: RequestId) {
        let entry = &sub.base.requests[id];
        let (slot, subject, Some((_, limit))) = (entry.team, entry.subject, entry.deadline) else { return };
        sub.p2p.cancel_receive(&mut sub.base, id, Cause::Expired);
        let waits = if let Subject::Transfer(_) = subject {
            sub.base.parts.has_open_parts(id)
        } else {
            sub.coll.is_running(id)
        };
        let team = &sub.base.teams[slot];
        if waits && !sub.base.is_revoked_for(id) {
            let before = if let Subject::Collective { seq, .. } = subject {
                team.calls_before(seq)
            } else {
                String::new()
            };
            let whom = self.describe_wait(sub, id, &before);
            let text = format!("rank {} gave up on {subject} after {limit:?}, waiting for {whom}", team.rank);
            sub.base.revoke(slot, FailureKind::Timeout.of(team.rank, text));
        }
    }

    /// Logs and probes for an operation that has stalled. Returns how many probes it sent.
    fn examine(&mut self, sub: &mut Subsystems, id: RequestId, now: Instant) -> usize {
        let is_healthy = !sub.base.is_revoked_for(id);
        let entry = &mut sub.base.requests[id];
        let (slot, subject) = (entry.team, entry.subject);
        entry.logged |= sub.base.teams[slot].is_connection && matches!(subject, Subject::Transfer(_));
        // The later collectives of a team wait for the same ranks, or will be examined when their turn comes.
        let (is_examined, about) = match subject {
            Subject::Collective { call, seq } => {
                (is_healthy && sub.coll.is_oldest(id) && sub.coll.is_running(id), Some((call, seq)))
            }
            Subject::Transfer(_) => (is_healthy, None),
            Subject::Agreement(_) => (true, None),
        };
        if !is_examined {
            return 0;
        }
        let (stalled, mut probes) = (now - *entry.stalled_since.get_or_insert(now), 0);
        if sub.base.settings.long_wait.is_some_and(|limit| stalled >= limit)
            && !std::mem::replace(&mut entry.logged, true)
        {
            self.log_long_wait(sub, slot, now, |faults, sub| {
                let (subject, whom) =
                    (subject.describe(&sub.base.teams[slot]), faults.describe_wait(sub, id, ""));
                format!("{subject} has waited {stalled:.1?} for {whom}")
            });
        }
        if let Some(limit) = sub.base.settings.long_wait.filter(|&limit| stalled >= limit) {
            self.search_for_deadlock(sub, now, limit);
        }
        // An agreement repeats its own requests.
        if stalled >= PROBE_AFTER && !matches!(subject, Subject::Agreement(_)) {
            for awaits in self.awaited(sub, id) {
                probes += self.probe(&mut sub.base, slot, awaits, about, now);
            }
            if let Some(failure) = about.and_then(|(_, seq)| self.examine_answers(sub, id, seq)) {
                sub.base.revoke(slot, failure);
            }
        }
        probes
    }

    /// The failure of a stalled collective, if its peers' answers show that it can never end. An answer comes behind
    /// all of that peer's data, except for a rendezvous over the network.
    fn examine_answers(&self, sub: &mut Subsystems, id: RequestId, seq: u32) -> Option<Failure> {
        let (team, channel) = (&sub.base.teams[sub.base.requests[id].team], &mut sub.base.channel);
        if team.next_seq().wrapping_sub(seq) > MAX_OVERTAKING {
            let text = format!(
                "{} still runs on rank {} after {MAX_OVERTAKING} later calls",
                sub.base.requests[id].subject, team.rank
            );
            return Some(FailureKind::Timeout.of(team.rank, text));
        }
        for awaited in sub.coll.awaited(id) {
            let (rank, peer) = (awaited.envelope.rank, awaited.envelope.peer);
            match self.answer(team.id, peer, seq).map(|(state, _)| state) {
                Some(CallState::Closing) => {
                    return Some(Failure::of_peer(rank, PeerExit::Orderly, Gone::CLOSED));
                }
                _ if awaited.is_rendezvous && channel[peer].route.is_network() => {}
                Some(CallState::Dropped) => return Some(Failure::dropped_by(rank)),
                Some(CallState::Finished) => channel.strays.push((peer, awaited.envelope.key)),
                _ => {}
            }
        }
        None
    }

    /// Logs that something has waited long. The process may be killed next, so the trace is saved too.
    pub fn log_long_wait(
        &mut self,
        sub: &mut Subsystems,
        slot: TeamSlot,
        now: Instant,
        line: impl FnOnce(&Self, &Subsystems) -> String,
    ) {
        let (team, logged) = (sub.base.teams[slot].id, &mut self.watchdog.logged);
        logged.retain(|(_, at)| sub.base.settings.long_wait.is_some_and(|limit| now - *at < limit));
        if logged.len() < LOGGING_TEAMS && logged.iter().all(|(known, _)| *known != team) {
            logged.push((team, now));
            let line = line(self, sub);
            sub.base.log(Level::Warn, |_| line);
            sub.base.requests.observer.iter_mut().for_each(|observer| observer.flush());
        }
    }

    /// Whom an operation waits for, in order.
    pub(super) fn awaited(&self, sub: &Subsystems, id: RequestId) -> Vec<Awaits> {
        let entry = &sub.base.requests[id];
        let mut all: Vec<Awaits> = match entry.subject {
            Subject::Collective { .. } => {
                sub.coll.awaited(id).map(|it| Awaits::Rank(it.envelope.rank)).collect()
            }
            Subject::Transfer(_) => sub.base.parts.awaited(id).collect(),
            Subject::Agreement(_) => {
                self.agreements.awaited(sub.base.teams[entry.team].id).into_iter().map(Awaits::Rank).collect()
            }
        };
        all.sort_unstable();
        all.dedup();
        all
    }

    /// Lists the ranks that an operation waits for, with what each last did, then `remark`, and then where they are.
    fn describe_wait(&self, sub: &Subsystems, id: RequestId, remark: &str) -> String {
        let (slot, subject) = (sub.base.requests[id].team, sub.base.requests[id].subject);
        let (team, awaited) = (&sub.base.teams[slot], self.awaited(sub, id));
        let describe = |awaits: &Awaits| {
            let Awaits::Rank(rank) = *awaits else { return "any rank".into() };
            let Subject::Collective { seq, .. } = subject else { return format!("rank {rank}") };
            let state = match self.answer(team.id, team.members[rank as usize], seq) {
                None => "has not answered".into(),
                Some((CallState::NoTeam, _)) => "has not created the team".into(),
                Some((CallState::NotPosted, None)) => "has made no call on the team".into(),
                Some((CallState::NotPosted, Some(call))) => {
                    format!("has not made this call; its last was {call}")
                }
                Some((CallState::Running, _)) => "waits in this call too".into(),
                Some((CallState::Finished, _)) => "has finished this call".into(),
                Some((CallState::Closing | CallState::Dropped, _)) => "has left".into(),
            };
            format!("rank {rank} (which {state})")
        };
        let whom =
            if awaited.is_empty() { "its own work".into() } else { listed(awaited.iter().map(describe)) };
        let hint = matches!(subject, Subject::Transfer(_)).then(|| sub.p2p.hint(&sub.base, slot)).flatten();
        let ranks = awaited.iter().filter_map(|it| it.rank());
        whom + &hint.unwrap_or_default() + remark + &team.locate(ranks)
    }

    /// Drops unexpected messages that no call will take, among so many. On a healthy team, those are mismatches.
    pub fn examine_unexpected(&mut self, sub: &mut Subsystems, count: usize) {
        let capacity = sub.base.channel.unexpected_capacity();
        for _ in 0..capacity.min(count) {
            if let Some(index) = self.watchdog.unexpected.advance(capacity)
                && let Some((peer, key, signature)) = sub.base.channel.unexpected_at(index)
                && self.is_useless(sub, peer, key, signature)
            {
                sub.base.channel.discard(peer, key);
            }
        }
    }

    /// The same for all that one peer has sent.
    pub(super) fn examine_unexpected_from(&mut self, sub: &mut Subsystems, peer: PeerId) {
        for (key, signature) in sub.base.channel.unexpected_from(peer) {
            if self.is_useless(sub, peer, key, signature) {
                sub.base.channel.discard(peer, key);
            }
        }
    }

    /// A credit request has no signature.
    fn is_useless(&mut self, sub: &mut Subsystems, peer: PeerId, key: Key, signature: Option<u32>) -> bool {
        if PointToPoint::owns(key) {
            return sub.p2p.is_unwanted(peer, key);
        }
        let Some(slot) = sub.base.teams.find(key.team) else {
            if signature.is_some() {
                self.suspect(sub, peer, key);
            }
            return sub.base.teams.is_retired(key.team);
        };
        let team = &sub.base.teams[slot];
        if team.failure.is_some() || !is_posted(key.seq, team.next_seq()) {
            return team.failure.is_some();
        }
        let ours = sub.coll.find(key).map(|id| sub.coll.signature(id));
        let useless = ours.is_none() || signature.is_some() && signature != ours;
        if useless && signature.is_some() {
            self.suspect(sub, peer, key);
        }
        useless
    }
}
