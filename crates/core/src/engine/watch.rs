//! Chores, done off the hot path: deadlines, dead peers, stuck tasks, and messages that no call will take.

use std::rc::Rc;
use std::time::{Duration, Instant};

use allhands_algorithms::Rank;

use super::Engine;
use super::peers::{Gone, PeerId};
use super::teams::is_posted;
use crate::call::Call;
use crate::error::{Failure, FailureKind};
use crate::wire::{Control, Key, Stand};

/// How long a task stands still before it asks its peers why, and the time between questions.
const PROBE_AFTER: Duration = Duration::from_millis(200);
const PROBE_EVERY: Duration = Duration::from_millis(400);
/// How long a peer gets to say what its call was, before the mismatch is reported without that.
const ANSWER_WITHIN: Duration = Duration::from_millis(600);
/// The most calls that may follow one that still runs. Far more, and their numbers could be confused.
const MOST_OVERTAKING: u32 = 1 << 30;
/// The most ranks that one message lists.
pub(super) const MOST_LISTED: usize = 8;
/// A longer gap between two rounds of chores means that this rank was stopped or starved.
const ABSENT_AFTER: Duration = Duration::from_millis(100);

/// What the engine remembers of its own fortunes.
pub(crate) struct Vigil {
    /// Whether ranks have given up on one that may live, which may therefore never come to the closing barrier.
    pub impatient: bool,
    /// Whether the goodbye was abrupt, once it has been said.
    pub goodbye: Option<bool>,
    last_seen: Instant,
    /// A count that grows with UCX's connections, and the rounds of chores since it last did.
    connections: (usize, u32),
}

impl Default for Vigil {
    fn default() -> Self {
        Self { impatient: false, goodbye: None, last_seen: Instant::now(), connections: (0, 0) }
    }
}

/// Joins the first few parts, and counts the others.
pub(crate) fn listed(parts: impl ExactSizeIterator<Item = String>) -> String {
    let more = (parts.len() > MOST_LISTED).then(|| format!("{} more", parts.len() - MOST_LISTED));
    parts.take(MOST_LISTED).chain(more).collect::<Vec<_>>().join(", ")
}

#[derive(Default)]
pub(super) struct Watch {
    /// Whether the task has failed, and waits for its team's failure to say why.
    pub held: bool,
    /// Whether the task got anything done since the last chores.
    pub moved: bool,
    deadline: Option<(Instant, Duration)>,
    /// Since when it stands still, and when it next asks.
    stall: Option<(Instant, Instant)>,
    logged: bool,
    /// What peers have answered: how far each is, and its latest call.
    answers: Vec<(PeerId, Stand, Option<Call>)>,
}

impl Watch {
    #[inline(always)]
    pub fn reset(&mut self, deadline: Option<(Instant, Duration)>) {
        (self.moved, self.deadline, self.logged) = (true, deadline, false);
        self.answers.clear();
    }

    pub fn learn(&mut self, peer: PeerId, stand: Stand, latest: Option<Call>) {
        self.answers.retain(|(known, ..)| *known != peer);
        self.answers.push((peer, stand, latest));
    }

    fn answer(&self, peer: PeerId) -> Option<(Stand, Option<Call>)> {
        self.answers.iter().find(|(known, ..)| *known == peer).map(|&(_, stand, latest)| (stand, latest))
    }
}

impl Engine {
    pub fn chores(&mut self, now: Instant) {
        self.note_absence(now);
        self.io.check_local_peers();
        self.sweep();
        for peer in self.io.peers.ids() {
            self.examine_early_messages(peer);
            // A verdict that waited until it is needed could mistake the end of a partition for a crash.
            self.standing(peer);
        }
        self.settle_suspicions(now);
        self.tend_post(now);
        // What was taken in last must have had its turn before any task is judged.
        self.pass();
        for position in 0..self.tasks.active.len() {
            let index = self.tasks.active[position];
            if let Some(failure) = self.examine_task(index, now) {
                self.revoke(self.tasks[index].team, failure);
            }
        }
        self.pass();
        let mut previous = None;
        while let Some(slot) = self.teams.slot_after(previous) {
            previous = Some(slot);
            if self.teams[slot].council.is_busy() {
                self.tend_council(slot, now);
            }
            self.teams.retire_if_done(slot);
        }
        self.ring_alarms(now);
        self.adjust_sockets();
    }

    /// Has the options of new connections set. Some take a while to be made, so it looks twice.
    fn adjust_sockets(&mut self) {
        const SECOND_LOOK: u32 = 20;
        let Some(ucp) = &self.io.ucp else { return };
        let stats = ucp.stats();
        let contacts = self.io.peers.ids().filter(|&peer| self.io.peers[peer].contacted).count();
        let count = 1 + contacts + stats.endpoints + stats.service_endpoints;
        let (before, rounds) = self.vigil.connections;
        self.vigil.connections = (count, if count == before { rounds.saturating_add(1) } else { 0 });
        if matches!(self.vigil.connections.1, 0 | SECOND_LOOK) {
            ucp.adjust_sockets();
        }
    }

    pub(super) fn note_absence(&mut self, now: Instant) {
        let absence = now - std::mem::replace(&mut self.vigil.last_seen, now);
        if absence > ABSENT_AFTER {
            let mut previous = None;
            while let Some(slot) = self.teams.slot_after(previous) {
                previous = Some(slot);
                self.teams[slot].council.note_absence(absence);
            }
        }
    }

    /// Drops a peer's early messages and asks that no call will take. On a healthy team, those are mismatches.
    pub fn examine_early_messages(&mut self, peer: PeerId) {
        let mut position = 0;
        while let Some(&(header, _)) = self.io.peers[peer].early.get(position) {
            if !self.is_useless(peer, header.key, Some(header.signature)) {
                position += 1;
            } else if let Some((_, parcel)) = self.io.peers[peer].early.remove(position) {
                self.io.discard(peer, parcel);
            }
        }
        let mut asks = std::mem::take(&mut self.io.peers[peer].asks);
        asks.retain(|&key| !self.is_useless(peer, key, None));
        self.io.peers[peer].asks = asks;
    }

    fn is_useless(&mut self, peer: PeerId, key: Key, signature: Option<u32>) -> bool {
        let Some(slot) = self.teams.find(key.team) else {
            let Some(tombstone) = self.teams.tombstones.get(&key.team) else {
                return self.teams.is_retired(key.team);
            };
            if signature.is_some() && tombstone.failure.is_none() && self.teams.late_failure.is_none() {
                if let Some(call) = tombstone.recall(key.seq) {
                    let key = Key { tag: tombstone.rank, ..key };
                    self.io.peers.post(peer, Control::Probe { key, call, certain: true });
                }
                let text = format!(
                    "rank {} of team {} got a message that none of its calls took",
                    tombstone.rank, tombstone.name
                );
                self.teams.late_failure = Some(Rc::new(FailureKind::Mismatch.of(tombstone.rank, text)));
            }
            return true;
        };
        let team = &self.teams[slot];
        if team.failure.is_some() || !is_posted(key.seq, team.next_seq()) {
            return team.failure.is_some();
        }
        let ours = self.tasks.find(key).and_then(|task| task.run.job.as_ref()).map(|job| job.plan.signature);
        let useless = ours.is_none() || signature.is_some() && signature != ours;
        if useless && signature.is_some() {
            self.suspect(peer, key);
        }
        useless
    }

    fn settle_suspicions(&mut self, now: Instant) {
        let overdue = |engine: &Self| {
            engine.teams.slots().find_map(|slot| {
                let team = &engine.teams[slot];
                let suspicion = team.suspicion.as_ref()?;
                let silent = engine.io.peers[suspicion.peer].gone.as_ref().is_some_and(|gone| gone.silent);
                let overdue = silent || now - suspicion.since > ANSWER_WITHIN;
                overdue.then(|| (slot, team.presumption(suspicion)))
            })
        };
        while let Some((slot, failure)) = overdue(self) {
            self.revoke(slot, failure);
        }
    }

    /// Looks into why a task has not ended. Returns the failure, if it never will or must not go on.
    fn examine_task(&mut self, index: usize, now: Instant) -> Option<Failure> {
        let task = &mut self.tasks[index];
        let team = &self.teams[task.team];
        let job = task.run.job.as_ref().filter(|_| task.error.is_none())?;
        let (key, call, rank) = (Key { tag: team.rank, ..job.key }, job.plan.call, team.rank);
        if let Some((_, limit)) = task.watch.deadline.filter(|(at, _)| now >= *at) {
            let text = format!(
                "rank {rank} gave up on {call} after {limit:?}, waiting for {}",
                self.awaited_ranks(index, &team.calls_before(key.seq))
            );
            return Some(FailureKind::Timeout.of(rank, text));
        }
        if team.next_seq().wrapping_sub(key.seq) > MOST_OVERTAKING {
            let text = format!("{call} still runs on rank {rank} after {MOST_OVERTAKING} later calls");
            return Some(FailureKind::Timeout.of(rank, text));
        }
        if std::mem::take(&mut task.watch.moved) {
            task.watch.stall = Some((now, now + PROBE_AFTER));
            return None;
        }
        let (since, next_probe) = task.watch.stall.as_mut()?;
        let stood = now - *since;
        if now >= *next_probe {
            *next_probe = now + PROBE_EVERY;
            for awaited in task.run.awaited() {
                self.io.peers.post(awaited.peer, Control::Probe { key, call, certain: false });
            }
        }
        let departure = task.run.awaited().find_map(|it| match task.watch.answer(it.peer)? {
            (Stand::Closing, _) => {
                Some(FailureKind::Peer.of(it.rank, format!("rank {} {}", it.rank, Gone::closed(false).cause)))
            }
            (Stand::Dropped, _) if !it.transferring => Some(Failure::dropped_by(it.rank)),
            _ => None,
        });
        if departure.is_some() {
            return departure;
        }
        // That answer came after all the peer's data, so what we wait for will never come.
        let finished = |peer| matches!(task.watch.answer(peer), Some((Stand::Finished, _)));
        if let Some(awaited) = task.run.awaited().find(|it| !it.transferring && finished(it.peer)) {
            self.io.peers.strays.push((awaited.peer, key));
        }
        if self.settings.long_wait.is_some_and(|limit| stood >= limit)
            && !std::mem::replace(&mut task.watch.logged, true)
        {
            let subject = team.subject(call, Some(key.seq));
            self.log_long_wait(format!(
                "{subject} has waited {stood:.1?} for {}",
                self.awaited_ranks(index, "")
            ));
        }
        None
    }

    /// Logs that something has waited long. The process may be killed next, so the trace is written too.
    pub fn log_long_wait(&mut self, line: String) {
        self.settings.log.warn_aside(line);
        self.write_trace();
    }

    /// Lists the ranks that a task waits for, with what each last did, then `remark`, and then where they are.
    fn awaited_ranks(&self, index: usize, remark: &str) -> String {
        let task = &self.tasks[index];
        let mut ranks: Vec<(Rank, PeerId)> = task.run.awaited().map(|it| (it.rank, it.peer)).collect();
        ranks.sort_unstable();
        ranks.dedup();
        let describe = |&(rank, peer): &(Rank, PeerId)| match task.watch.answer(peer) {
            None => format!("rank {rank} (which has not answered)"),
            Some((Stand::NoTeam, _)) => format!("rank {rank} (which has not created the team)"),
            Some((Stand::NotPosted, None)) => format!("rank {rank} (which has made no call on the team)"),
            Some((Stand::NotPosted, Some(call))) => {
                format!("rank {rank} (which has not made this call; its last was {call})")
            }
            Some((Stand::Running, _)) => format!("rank {rank} (which waits in this call too)"),
            Some((Stand::Finished, _)) => format!("rank {rank} (which has finished this call)"),
            Some((Stand::Closing | Stand::Dropped, _)) => format!("rank {rank} (which has left)"),
        };
        let whom = if ranks.is_empty() { "its own work".into() } else { listed(ranks.iter().map(describe)) };
        whom + remark + &self.teams[task.team].locate(ranks.iter().map(|&(rank, _)| rank))
    }
}
