//! Off the hot path: ends the parts that can no longer succeed, and asks why others are stuck.

use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use allhands_algorithms::Rank;
use hashbrown::{HashMap, HashSet};

use super::is_self;
use super::letter::{Kind, Letter};
use super::matching::Mailbox;
use super::operations::{Cause, Part};
use crate::engine::peers::{PeerId, Peers};
use crate::engine::teams::TeamState;
use crate::engine::{Engine, TeamSlot};
use crate::error::FailureKind;
use crate::wire::Control;

/// How long an operation waits before it asks its peers why, and the time between a team's questions.
const QUERY_AFTER: Duration = Duration::from_millis(200);
const QUERY_EVERY: Duration = Duration::from_millis(400);

/// Why no message can come from this rank, or from any.
fn silence(
    team: &TeamState,
    peers: &Peers,
    absent: &HashMap<PeerId, bool>,
    from: Option<Rank>,
) -> Option<Cause> {
    let gone = |rank: Rank| peers[team.members[rank as usize]].gone.as_ref();
    let has_left = |rank: Rank| gone(rank).is_some() || absent.contains_key(&team.members[rank as usize]);
    if let Some(rank) = from {
        return has_left(rank).then_some(Cause::Left(from));
    }
    // The message that a crashed rank never sent may be the very one that is awaited.
    let mut others = (0..team.members.len() as Rank).filter(|&rank| rank != team.rank);
    match others.clone().find(|&rank| gone(rank).is_some_and(|gone| gone.crashed)) {
        Some(rank) => Some(Cause::Left(Some(rank))),
        None => (team.members.len() > 1 && others.all(has_left)).then_some(Cause::Left(None)),
    }
}

impl Engine {
    /// The post's round of chores.
    pub(in crate::engine) fn tend_post(&mut self, now: Instant) {
        if !self.post.in_use {
            return;
        }
        let waiting = self.judge(Some(now));
        self.conclude();
        self.examine_operations(now, &waiting);
        self.serve();
    }

    /// Ends doomed parts, and drops messages that nobody will take. With the time, it also minds deadlines of
    /// receives, and returns the parts that still wait.
    #[cold]
    pub(super) fn judge(&mut self, now: Option<Instant>) -> Vec<Part> {
        // All that a peer sent before it went must have had its turn.
        self.post.read_letters(&mut self.io.peers);
        self.post.unsettled = false;
        let mut waiting = Vec::new();
        let mut wait = |part| waiting.extend(now.map(|_| part));
        self.judge_mailboxes(now, &mut wait);
        self.judge_lines(&mut wait);
        self.notice_departures();
        waiting
    }

    fn judge_mailboxes(&mut self, now: Option<Instant>, wait: &mut impl FnMut(Part)) {
        let Self { post, io, teams, closing, .. } = self;
        let (operations, mut unwanted) = (&mut post.operations, Vec::new());
        post.mailboxes.retain(|&id, mailbox| {
            let Mailbox { posted, arrived, returning, absent, targets, known, .. } = mailbox;
            let team = teams.find(id).map(|slot| &teams[slot]);
            *known |= team.is_some();
            let retired = team.is_none() && (*known || teams.is_retired(id));
            let failed = team.is_some_and(|team| team.failure.is_some());
            let over = retired || failed || *closing;
            for (&rank, target) in targets.iter() {
                let gone = team.is_some_and(|team| io.peers[team.members[rank as usize]].gone.is_some());
                target.health.broken.fetch_or(over || gone, Relaxed);
            }
            posted.retain(|receive| {
                let record = &operations[receive.part.ticket];
                let expired = now.zip(record.deadline).is_some_and(|(now, (at, _))| now >= at);
                let cause = match team {
                    _ if failed => Some(Cause::Revoked),
                    _ if *closing && !record.collective => Some(Cause::Withdrawn),
                    _ if expired => Some(Cause::Expired),
                    Some(team) if *returning == 0 => silence(team, &io.peers, absent, receive.part.rank),
                    _ => None,
                };
                let waits = cause.map(|cause| operations.end(receive.part, Err(cause))).is_none();
                if waits {
                    wait(receive.part);
                }
                waits
            });
            if over {
                // An exchange that runs on while the context closes still needs its signals.
                let (signals, rest): (Vec<_>, Vec<_>) =
                    arrived.drain(..).partition(|it| it.envelope.kind == Kind::Signal && !failed && !retired);
                arrived.extend(signals);
                unwanted.extend(rest);
            }
            !retired
        });
        for arrival in unwanted {
            post.discard(&mut io.peers, arrival);
        }
    }

    fn judge_lines(&mut self, wait: &mut impl FnMut(Part)) {
        let Self { post, io, teams, .. } = self;
        for peer in 0..post.lines.len() as PeerId {
            let silent = io.peers[peer].gone.as_ref().map(|gone| gone.silent);
            // A peer that closes in good order goes on answering.
            let mut doom = |part: Part, answered: bool| {
                if teams.find(part.team).is_none_or(|slot| teams[slot].failure.is_some()) {
                    return Some(Cause::Revoked);
                }
                if silent.is_some_and(|silent| silent || !answered) {
                    return Some(Cause::Left(part.rank));
                }
                wait(part);
                None
            };
            post.cancel_letters(peer, &mut doom);
            let line = &mut post.lines[peer as usize];
            line.bodies.cancel(&mut doom, |part, cause| post.operations.end(part, Err(cause)));
            if silent == Some(true) {
                line.outbox.clear();
                line.awaited.clear();
            }
            post.discard_unwanted(io, peer);
        }
    }

    /// Revokes the teams of overdue operations, and asks the peers of those that are stuck.
    fn examine_operations(&mut self, now: Instant, waiting: &[Part]) {
        let mut stuck: HashMap<u64, HashSet<Option<Rank>>> = HashMap::new();
        for part in waiting {
            let record = &mut self.post.operations[part.ticket];
            let Some(slot) = self.teams.find(part.team).filter(|_| record.parts > 0) else { continue };
            let (team, summary) = (&self.teams[slot], record.summary);
            let stood = now - *record.since.get_or_insert(now);
            let whom = || {
                let rank = part.rank.map_or("any rank".into(), |rank| format!("rank {rank}"));
                let hint = self.post.mailboxes.get(&part.team).and_then(Mailbox::hint).unwrap_or_default();
                rank + &hint + &team.locate(part.rank)
            };
            if stood >= QUERY_AFTER {
                stuck.entry(part.team).or_default().insert(part.rank);
            }
            let is_long = self.settings.long_wait.is_some_and(|limit| stood >= limit)
                && !std::mem::replace(&mut record.logged, true);
            let line = is_long
                .then(|| format!("{} has waited {stood:.1?} for {}", team.subject(summary, None), whom()));
            if let Some((_, limit)) = record.deadline.filter(|(at, _)| now >= *at) {
                let text = format!(
                    "rank {} gave up on {summary} after {limit:?}, waiting for {}",
                    team.rank,
                    whom()
                );
                self.revoke(slot, FailureKind::Timeout.of(team.rank, text));
            }
            line.into_iter().for_each(|line| self.log_long_wait(line));
        }
        for (team, ranks) in stuck {
            if let Some(slot) = self.teams.find(team) {
                self.query(slot, now, &ranks);
            }
        }
    }

    /// A probe that does not wait is never seen by the chores, so it is judged, and asks its peer, at once.
    pub(super) fn examine_probe(&mut self, slot: TeamSlot) {
        let team = &self.teams[slot];
        let Some(mailbox) = self.post.mailboxes.get(&team.id) else { return };
        let Some(from) = mailbox.posted.back().map(|probe| probe.part.rank) else { return };
        if silence(team, &self.io.peers, &mailbox.absent, from).is_some() {
            self.judge(None);
        } else {
            self.query(slot, Instant::now(), &HashSet::from([from]));
        }
        self.conclude();
    }

    /// Asks these ranks about a team, unless that was done a moment ago. `None` stands for all.
    fn query(&mut self, slot: TeamSlot, now: Instant, ranks: &HashSet<Option<Rank>>) {
        let next = &mut self.post.mailboxes.entry(self.teams[slot].id).or_default().next_query;
        if next.is_some_and(|next| now < next) {
            return;
        }
        *next = Some(now + QUERY_EVERY);
        match ranks.contains(&None) {
            true => self.query_members(slot),
            false => ranks.iter().flatten().for_each(|&rank| self.query_member(slot, rank as usize)),
        }
    }

    /// This also connects to them, without which the death of a rank on another host would go unnoticed.
    pub(super) fn query_members(&mut self, slot: TeamSlot) {
        (0..self.teams[slot].members.len()).for_each(|rank| self.query_member(slot, rank));
    }

    fn query_member(&mut self, slot: TeamSlot, rank: usize) {
        let (team, peers) = (&self.teams[slot], &self.io.peers);
        let peer = team.members[rank];
        // A peer that does not read, because it is stopped, must not make the queue grow.
        if !is_self(peers, peer) && peers[peer].gone.is_none() && self.post.line(peer).outbox.is_empty() {
            self.post.note(peer, Letter::new(Kind::Query, team.id, 0), &[]);
        }
    }

    #[cold]
    pub(super) fn answer_queries(&mut self) {
        for (from, team) in std::mem::take(&mut self.post.queries) {
            let tombstone = self.teams.tombstones.get(&team);
            let failure = match self.teams.find(team) {
                Some(slot) => self.teams[slot].failure.as_deref(),
                None => tombstone.and_then(|tombstone| tombstone.failure.as_deref()),
            };
            if let Some(failure) = failure {
                self.io.peers.post(from, Control::Revoke { team, failure: failure.for_others() });
            } else if self.teams.is_retired(team)
                || self.closing && !self.post.exchanges.iter().any(|it| it.whole.team == team)
            {
                self.post.note(from, Letter::new(Kind::Absent, team, self.closing.into()), &[]);
            }
            self.repeat_goodbye(from);
        }
    }
}
