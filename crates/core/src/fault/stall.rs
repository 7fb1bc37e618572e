//! The stall protocol. A rank whose operation makes no progress probes the peers that it waits for, and each answers
//! with its own state: so mismatched calls, revoked teams and ranks that have left are detected. A probe also
//! connects to the peer, without which its death on another host would go unnoticed.

use std::rc::Rc;
use std::time::{Duration, Instant};

use allhands_algorithms::Rank;

use super::Faults;
use crate::Map;
use crate::base::Base;
use crate::call::Call;
use crate::channel::PeerId;
use crate::dispatch::Subsystems;
use crate::error::{Failure, FailureKind};
use crate::parts::Awaits;
use crate::requests::{RequestId, Subject};
use crate::teams::{Team, TeamSlot, UNKNOWN_RANK, is_posted};
use crate::wire::{CallState, Control, Key};

/// The least time between two probes of one rank about one team.
const PROBE_EVERY: Duration = Duration::from_millis(400);
/// The same for the messages of a connection, whose peer says by itself when it has left.
const PROBE_CONNECTION_EVERY: Duration = Duration::from_secs(5);
/// The call number of a probe about a farm's messages.
const FROM_FARM: u32 = 1;
/// How long a peer gets to say what its call was, before the mismatch is reported without that.
const ANSWER_WITHIN: Duration = Duration::from_millis(600);

#[derive(Default)]
pub(super) struct TeamStalls {
    /// When each rank was last probed, about a collective and about anything else.
    probed: Map<(Awaits, bool), Instant>,
    /// What peers have answered about collectives: the call's number, their state, and their latest call.
    answers: Map<PeerId, (u32, CallState, Option<Call>)>,
}

/// A peer seems to have made another call than ours. We wait to learn which.
pub(super) struct Suspicion {
    peer: PeerId,
    key: Key,
    since: Instant,
    /// The failure to report if its call turns out to be the same. `None` if the mismatch is certain.
    otherwise: Option<Failure>,
}

impl Suspicion {
    /// What to report if the peer does not answer.
    pub fn presumption(&self, team: &Team) -> Failure {
        let seq = self.key.seq;
        self.otherwise.clone().unwrap_or_else(|| mismatch(team, team.recall(seq), self.peer, seq, None))
    }
}

/// What must follow the answer to a probe: a farm's messages outlive a revocation for a lost rank, so the prober is
/// also told that this rank will send no more.
pub(super) fn after_answer(key: Key, call: Option<Call>, answer: &Control) -> Option<Control> {
    let is_survived = matches!(answer, Control::Revoke { failure, .. } if failure.kind == FailureKind::Peer);
    let dropped = Control::Status { key, state: CallState::Dropped, latest: None };
    (is_survived && call.is_none() && key.seq == FROM_FARM).then_some(dropped)
}

/// Shows two ranks' calls of one number.
fn both_calls(ordinal: u64, sides: [(Rank, Option<Call>); 2]) -> String {
    let mut sides = sides.map(|(rank, call)| (rank, call.map_or("another call".into(), |it| it.to_string())));
    sides.sort();
    let [(a, first), (b, second)] = sides;
    let counts = if first == second { ", with counts that do not match" } else { "" };
    format!("as call {ordinal}, rank {a} made {first} but rank {b} made {second}{counts}")
}

/// The failure that shows our call `seq` beside a peer's.
fn mismatch(team: &Team, ours: Option<Call>, peer: PeerId, seq: u32, theirs: Option<Call>) -> Failure {
    let sides = [(team.rank, ours), (team.rank_of(peer).unwrap_or(team.rank), theirs)];
    let text = both_calls(team.ordinal(seq), sides)
        + &team.calls_before(seq)
        + &team.locate(sides.map(|(rank, _)| rank));
    FailureKind::Mismatch.of(team.rank, text)
}

/// The call that a key belongs to, while it has a task.
fn running_call(sub: &Subsystems, key: Key) -> Option<Call> {
    match sub.base.requests[sub.coll.find(key)?].subject {
        Subject::Collective { call, .. } => Some(call),
        _ => None,
    }
}

/// Drops data for a retired team. If the team had not failed, this shows a mismatch, which only the close can report.
fn discard_late_message(base: &mut Base, peer: PeerId, key: Key) {
    if base.teams.is_retired(key.team) {
        base.channel.discard(peer, key);
    }
    let tombstone = base.teams.tombstones.get(&key.team).filter(|it| it.failure.is_none());
    let Some(tombstone) = tombstone.filter(|_| base.teams.late_failure.is_none()) else { return };
    if let call @ Some(_) = tombstone.recall(key.seq) {
        base.channel.send_control(
            peer,
            Control::Probe { key: Key { tag: tombstone.rank, ..key }, call, certain: true },
        );
    }
    let text = format!(
        "rank {} of team {} got a message that none of its calls took",
        tombstone.rank, tombstone.name
    );
    base.teams.late_failure = Some(Rc::new(FailureKind::Mismatch.of(tombstone.rank, text)));
}

impl Faults {
    /// Probes the ranks that something waits for, unless that was done a moment ago. Returns how many it probed.
    pub fn probe(
        &mut self,
        base: &mut Base,
        slot: TeamSlot,
        awaits: Awaits,
        about: Option<(Call, u32)>,
        now: Instant,
    ) -> usize {
        let team = &base.teams[slot];
        let last = self.stalls.entry(team.id).or_default().probed.entry((awaits, about.is_some()));
        let interval =
            if team.is_connection && about.is_none() { PROBE_CONNECTION_EVERY } else { PROBE_EVERY };
        if matches!(&last, hashbrown::hash_map::Entry::Occupied(at) if now - *at.get() < interval) {
            return 0;
        }
        last.insert(now);
        let (seq, tag) = about
            .map_or((if team.group.is_farm { FROM_FARM } else { 0 }, UNKNOWN_RANK), |(_, seq)| {
                (seq, team.rank)
            });
        let probe = Control::Probe {
            key: Key { team: team.id, seq, tag },
            call: about.map(|(call, _)| call),
            certain: false,
        };
        let ranks =
            if let Awaits::Rank(rank) = awaits { rank..rank + 1 } else { 0..team.members.len() as Rank };
        for rank in ranks.clone().filter(|&rank| rank != team.rank) {
            base.channel.send_control(team.members[rank as usize], probe.clone());
        }
        ranks.len()
    }

    /// What a peer has last said about our call `seq`, and its latest call.
    pub(super) fn answer(&self, team: u64, peer: PeerId, seq: u32) -> Option<(CallState, Option<Call>)> {
        let &(asked, state, latest) = self.stalls.get(&team)?.answers.get(&peer)?;
        (asked == seq).then_some((state, latest))
    }

    /// Compares a peer's call with ours of the same number.
    pub(super) fn answer_probe(
        &mut self,
        sub: &mut Subsystems,
        from: PeerId,
        key: Key,
        theirs: Option<Call>,
        certain: bool,
    ) -> Control {
        let status = |state, latest| Control::Status { key, state, latest };
        let revoked = |failure: &Failure| Control::Revoke { team: key.team, failure: failure.for_others() };
        let differs =
            |ours: Option<Call>| certain || ours.zip(theirs).is_some_and(|(a, b)| a.agreed() != b.agreed());
        let (running, base) = (running_call(sub, key), &mut sub.base);
        let Some(slot) = base.teams.find(key.team) else {
            let Some(tombstone) = base.teams.tombstones.get_mut(&key.team) else {
                return match (base.teams.is_retired(key.team), base.closing) {
                    (true, _) => status(CallState::Dropped, None),
                    (false, true) => status(CallState::Closing, None),
                    (false, false) => status(CallState::NoTeam, None),
                };
            };
            let (rank, ours) = (tombstone.rank, tombstone.recall(key.seq));
            let posted = theirs.is_some() && is_posted(key.seq, tombstone.next_seq);
            if tombstone.failure.is_none() && posted && differs(ours) {
                let ordinal =
                    (tombstone.calls + 1).saturating_sub(tombstone.next_seq.wrapping_sub(key.seq).into());
                let text = both_calls(ordinal, [(rank, ours), (key.tag, theirs)]);
                tombstone.failure = Some(Rc::new(FailureKind::Mismatch.of(rank, text)));
                base.teams.late_failure.clone_from(&tombstone.failure);
            }
            return match &tombstone.failure {
                Some(failure) => revoked(failure),
                None if theirs.is_none() => status(CallState::Dropped, None),
                None if posted => status(CallState::Finished, None),
                None => revoked(&Failure::dropped_by(rank)),
            };
        };
        let team = &base.teams[slot];
        let (ours, posted) =
            (running.or(team.recall(key.seq)), theirs.is_some() && is_posted(key.seq, team.next_seq()));
        if posted && differs(ours) {
            let failure = mismatch(team, ours, from, key.seq, theirs);
            base.revoke(slot, failure);
        }
        // The answer must not overtake a packet that still waits in a send queue.
        let is_sending =
            || theirs.is_none() && (sub.p2p.is_sending_to(from) || sub.rma.is_sending_to(from, key.team));
        let team = &base.teams[slot];
        match (team.failure.as_ref().filter(|_| theirs.is_some() || team.is_revoked()), posted, running) {
            (Some(failure), ..) => revoked(failure),
            (None, false, _) if base.closing && !is_sending() => status(CallState::Closing, team.latest()),
            (None, false, _) if team.dropped && !is_sending() => status(CallState::Dropped, team.latest()),
            (None, false, _) => status(CallState::NotPosted, team.latest()),
            (None, true, Some(_)) => status(CallState::Running, team.latest()),
            (None, true, None) => status(CallState::Finished, team.latest()),
        }
    }

    pub(super) fn receive_status(
        &mut self,
        sub: &mut Subsystems,
        from: PeerId,
        key: Key,
        state: CallState,
        latest: Option<Call>,
    ) {
        let Some(slot) = sub.base.teams.find(key.team) else { return };
        if key.tag == UNKNOWN_RANK {
            if matches!(state, CallState::Closing | CallState::Dropped) {
                sub.base.needs_review |=
                    sub.base.teams[slot].left.insert(from, state == CallState::Closing).is_none();
            }
            return;
        }
        self.stalls.entry(key.team).or_default().answers.insert(from, (key.seq, state, latest));
        let asked = self
            .suspicions
            .get(&slot)
            .is_some_and(|it| it.peer == from && it.key == key && it.otherwise.is_some());
        match asked.then(|| self.take_suspicion(&mut sub.base, slot)?.otherwise).flatten() {
            // It has finished the same call without what we exchange with it, so the counts differ.
            Some(_) if state == CallState::Finished => self.suspect(sub, from, key),
            Some(failure) => sub.base.revoke(slot, failure),
            None => {}
        }
    }

    /// A peer has sent what our call of that number does not take. Asks for its call, to show both.
    pub(super) fn suspect(&mut self, sub: &mut Subsystems, peer: PeerId, key: Key) {
        let Some(slot) = sub.base.teams.find(key.team) else {
            return discard_late_message(&mut sub.base, peer, key);
        };
        let call = running_call(sub, key).or(sub.base.teams[slot].recall(key.seq));
        self.raise_suspicion(&mut sub.base, slot, (peer, key.seq, call), None);
    }

    fn raise_suspicion(
        &mut self,
        base: &mut Base,
        slot: TeamSlot,
        (peer, seq, call): (PeerId, u32, Option<Call>),
        otherwise: Option<Failure>,
    ) {
        let team = &base.teams[slot];
        if team.failure.is_some() || self.suspicions.contains_key(&slot) {
            return;
        }
        let key = Key { team: team.id, seq, tag: team.rank };
        if call.is_some() {
            base.channel.send_control(peer, Control::Probe { key, call, certain: otherwise.is_none() });
        }
        base.teams.hold(slot);
        self.suspicions.insert(slot, Suspicion { peer, key, since: base.now(), otherwise });
    }

    pub(super) fn take_suspicion(&mut self, base: &mut Base, slot: TeamSlot) -> Option<Suspicion> {
        self.suspicions.remove(&slot).inspect(|_| base.teams.release(slot))
    }

    /// A task needs a rank that is closing. That rank still answers, and may have made another call in place of
    /// ours. Returns whether the team's revocation waits until we know.
    pub(super) fn ask_closing_peer(&mut self, base: &mut Base, id: RequestId, failure: &Failure) -> bool {
        let (slot, Subject::Collective { call, seq }) = (base.requests[id].team, base.requests[id].subject)
        else {
            return false;
        };
        let peer =
            self.suspicions.get(&slot).map_or(base.teams[slot].members[failure.rank as usize], |it| it.peer);
        let answers = !base.channel[peer].is_silent();
        if answers {
            self.raise_suspicion(base, slot, (peer, seq, Some(call)), Some(failure.clone()));
        }
        answers
    }

    /// Revokes the teams whose suspected peer has not answered in time, or never will.
    pub(super) fn expire_suspicions(&mut self, base: &mut Base, now: Instant) {
        for (&slot, suspicion) in &self.suspicions {
            if base.channel[suspicion.peer].is_silent() || now - suspicion.since > ANSWER_WITHIN {
                base.revoke(slot, suspicion.presumption(&base.teams[slot]));
            }
        }
    }
}
