//! Answers peers' questions, and spreads a team's failure to all its members.

use std::rc::Rc;
use std::time::Instant;

use allhands_algorithms::Rank;

use super::Engine;
use super::peers::{Gone, PeerId, Route};
use super::run::Fault;
use super::teams::{Suspicion, TeamSlot, TeamState, UNKNOWN_RANK, is_posted};
use crate::call::Call;
use crate::consensus::Standing;
use crate::error::{Failure, FailureKind};
use crate::faults;
use crate::wire::{Control, Key, Stand};

/// Shows two ranks' calls of one number.
fn both_calls(ordinal: u64, sides: [(Rank, Option<Call>); 2]) -> String {
    let mut sides = sides.map(|(rank, call)| (rank, call.map_or("another call".into(), |it| it.to_string())));
    sides.sort();
    let [(a, first), (b, second)] = sides;
    let counts = if first == second { ", with counts that do not match" } else { "" };
    format!("as call {ordinal}, rank {a} made {first} but rank {b} made {second}{counts}")
}

impl TeamState {
    /// What to report of a suspicion that the peer has not cleared up.
    pub(super) fn presumption(&self, suspicion: &Suspicion) -> Failure {
        let seq = suspicion.key.seq;
        suspicion
            .otherwise
            .clone()
            .unwrap_or_else(|| self.mismatch(self.recall(seq), suspicion.peer, seq, None))
    }

    /// The failure that shows our call `seq` beside a peer's.
    fn mismatch(&self, ours: Option<Call>, peer: PeerId, seq: u32, theirs: Option<Call>) -> Failure {
        let sides = [(self.rank, ours), (self.rank_of(peer).unwrap_or(self.rank), theirs)];
        let ranks = sides.map(|(rank, _)| rank);
        let text = both_calls(self.ordinal(seq), sides) + &self.calls_before(seq) + &self.locate(ranks);
        FailureKind::Mismatch.of(self.rank, text)
    }

    /// The last few calls before `seq`, in brackets.
    pub(super) fn calls_before(&self, seq: u32) -> String {
        let before = (1..=3).map_while(|age| self.recall(seq.wrapping_sub(age))).map(|call| call.to_string());
        match before.collect::<Vec<_>>().join(", after ") {
            calls if calls.is_empty() => calls,
            calls => format!(" (on rank {} it came after {calls})", self.rank),
        }
    }
}

impl Engine {
    /// Acts on control messages, and sends those that wait. Returns whether anything happened.
    #[cold]
    pub(super) fn handle_mail(&mut self) -> bool {
        let heard = !self.io.peers.inbox.is_empty();
        while let Some((from, control)) = self.io.peers.inbox.pop_front() {
            self.act(from, control);
        }
        while let Some((from, key)) = self.io.peers.strays.pop() {
            self.suspect(from, key);
        }
        self.io.flush() | heard
    }

    fn act(&mut self, from: PeerId, control: Control) {
        if control != Control::Rebuff
            && self.standing(from) == Standing::Suspected
            && let (Route::Ucp(key), Some(ucp)) = (self.io.peers[from].route, &mut self.io.ucp)
        {
            ucp.rebuff(key, &Control::Rebuff.encode().0);
        }
        match control {
            Control::Rebuff => {
                let cause = "could not be reached for a while, and has given up on that connection".into();
                self.io.peers[from].gone.get_or_insert(Gone { cause, crashed: true, silent: true });
            }
            Control::Probe { key, call, certain } => {
                let answer = self.answer(from, key, call, certain);
                self.io.peers.post(from, answer);
                self.repeat_goodbye(from);
            }
            Control::Accord { key, body } => {
                self.hear_accord(from, key, &body);
                self.repeat_goodbye(from);
            }
            Control::Status { key, stand, latest } => {
                if let Some(task) = self.tasks.find(key) {
                    task.watch.learn(from, stand, latest);
                }
                self.hear_last_word(from, key, stand);
            }
            Control::Revoke { team, failure } => {
                match (self.teams.find(team), self.teams.tombstones.get_mut(&team)) {
                    (Some(slot), _) if failure.rank == UNKNOWN_RANK => {
                        if let Some(rank) = self.teams[slot].rank_of(from) {
                            let text =
                                format!("rank {rank} failed or gave up in the split that made the team");
                            self.revoke(slot, FailureKind::Peer.of(rank, text));
                        }
                    }
                    (Some(slot), _) => self.revoke(slot, failure),
                    (None, Some(tombstone)) if tombstone.failure.is_none() => {
                        let failure = Rc::clone(tombstone.failure.insert(Rc::new(failure)));
                        if failure.kind == FailureKind::Mismatch {
                            self.teams.late_failure = Some(failure);
                        }
                    }
                    // Once the team exists here and stalls, a probe fetches the failure.
                    _ => {}
                }
            }
            Control::Goodbye { abrupt } => {
                self.examine_early_messages(from);
                let silent = self.io.peers[from].gone.as_ref().is_some_and(|gone| gone.silent);
                self.io.peers.post(from, Control::Farewell);
                self.io.flush();
                self.io.peers[from].gone = Some(Gone::closed(silent || abrupt));
            }
            Control::Farewell => self.io.peers[from].farewell = true,
            Control::Credit(_) | Control::Ask(_) | Control::Grant(_) | Control::Fence { .. } => {}
        }
    }

    /// A peer that first turns to us after our goodbye has not heard it.
    pub(super) fn repeat_goodbye(&mut self, to: PeerId) {
        if let (Some(abrupt), Route::Ucp(_)) = (self.vigil.goodbye, self.io.peers[to].route) {
            self.io.peers.post(to, Control::Goodbye { abrupt });
        }
    }

    /// Compares a peer's call with ours of the same number.
    fn answer(&mut self, from: PeerId, key: Key, theirs: Call, certain: bool) -> Control {
        let status = |stand, latest| Control::Status { key, stand, latest };
        let revoked = |failure: &Failure| Control::Revoke { team: key.team, failure: failure.for_others() };
        let differs =
            |ours: Option<Call>| certain || ours.is_some_and(|ours| ours.agreed() != theirs.agreed());
        let Some(slot) = self.teams.find(key.team) else {
            let Some(tombstone) = self.teams.tombstones.get_mut(&key.team) else {
                return match (self.teams.is_retired(key.team), self.closing) {
                    (true, _) => status(Stand::Dropped, None),
                    (false, true) => status(Stand::Closing, None),
                    (false, false) => status(Stand::NoTeam, None),
                };
            };
            let (rank, ours) = (tombstone.rank, tombstone.recall(key.seq));
            let posted = is_posted(key.seq, tombstone.next_seq);
            if tombstone.failure.is_none() && posted && differs(ours) {
                let age = tombstone.next_seq.wrapping_sub(key.seq);
                let ordinal = (tombstone.calls + 1).saturating_sub(age.into());
                let text = both_calls(ordinal, [(rank, ours), (key.tag, Some(theirs))]);
                tombstone.failure = Some(Rc::new(FailureKind::Mismatch.of(rank, text)));
                self.teams.late_failure.clone_from(&tombstone.failure);
            }
            return match &tombstone.failure {
                Some(failure) => revoked(failure),
                None if posted => status(Stand::Finished, None),
                None => revoked(&Failure::dropped_by(rank)),
            };
        };
        let team = &self.teams[slot];
        let running = self.tasks.find(key).and_then(|task| task.run.job.as_ref()).map(|job| job.plan.call);
        let ours = running.or(team.recall(key.seq));
        let posted = is_posted(key.seq, team.next_seq());
        if posted && differs(ours) {
            let failure = team.mismatch(ours, from, key.seq, Some(theirs));
            self.revoke(slot, failure);
        }
        let team = &self.teams[slot];
        match (&team.failure, posted, running) {
            (Some(failure), ..) => revoked(failure),
            (None, false, _) if self.closing => status(Stand::Closing, team.latest()),
            (None, false, _) => status(Stand::NotPosted, team.latest()),
            (None, true, Some(_)) => status(Stand::Running, team.latest()),
            (None, true, None) => status(Stand::Finished, team.latest()),
        }
    }

    /// A peer has sent what our call of that number does not take. Asks for its call, to show both.
    pub(super) fn suspect(&mut self, peer: PeerId, key: Key) {
        let Some(slot) = self.teams.find(key.team) else { return };
        let running = self.tasks.find(key).and_then(|task| task.run.job.as_ref()).map(|job| job.plan.call);
        let team = &mut self.teams[slot];
        if team.failure.is_some() || team.suspicion.is_some() {
            return;
        }
        team.suspicion = Some(Suspicion { peer, key, since: Instant::now(), otherwise: None });
        if let Some(call) = running.or(team.recall(key.seq)) {
            self.io
                .peers
                .post(peer, Control::Probe { key: Key { tag: team.rank, ..key }, call, certain: true });
        }
    }

    /// A task needs a rank that is closing. That rank still answers, and may have made another call in place of
    /// ours. Returns whether the task is held until we know.
    fn ask_last_word(&mut self, index: usize, failure: &Failure) -> bool {
        let task = &mut self.tasks[index];
        let team = &mut self.teams[task.team];
        let peer = team.suspicion.as_ref().map_or(team.members[failure.rank as usize], |it| it.peer);
        let answers = self.io.peers[peer].gone.as_ref().is_none_or(|gone| !gone.silent);
        let Some(job) = task.run.job.as_ref().filter(|_| answers && team.failure.is_none()) else {
            return false;
        };
        let (key, call) = (Key { tag: team.rank, ..job.key }, job.plan.call);
        if team.suspicion.is_none() {
            team.suspicion =
                Some(Suspicion { peer, key, since: Instant::now(), otherwise: Some(failure.clone()) });
            self.io.peers.post(peer, Control::Probe { key, call, certain: false });
        }
        (task.error, task.watch.held) = (Some(team.error(failure, &team.subject(call, Some(key.seq)))), true);
        true
    }

    fn hear_last_word(&mut self, from: PeerId, key: Key, stand: Stand) {
        let Some(slot) = self.teams.find(key.team) else { return };
        let asked = |it: &mut Suspicion| it.peer == from && it.key == key && it.otherwise.is_some();
        match self.teams[slot].suspicion.take_if(asked).and_then(|it| it.otherwise) {
            // It has finished the same call without what we exchange with it, so the counts differ.
            Some(_) if stand == Stand::Finished => self.suspect(from, key),
            Some(failure) => self.revoke(slot, failure),
            None => {}
        }
    }

    /// Turns a task's fault into its team's failure.
    #[cold]
    pub(super) fn fail(&mut self, index: usize, fault: Fault) {
        // The peer's last words, or another's death, may be the true cause.
        self.io.check_local_peers();
        self.io.drain_all();
        self.handle_mail();
        let slot = self.tasks[index].team;
        let own = self.teams[slot].rank;
        let failure = match fault {
            Fault::Gone { rank } => {
                let failure = self.departure(slot, rank, "is gone");
                if self.ask_last_word(index, &failure) {
                    return;
                }
                failure
            }
            Fault::Broken { rank, cause } => self.departure(slot, rank, &format!("broke off a transfer ({cause})")),
            Fault::Length { rank, sent, expected } => FailureKind::Mismatch
                .of(own, format!("rank {rank} sent {sent} bytes where the counts of rank {own} expect {expected}")),
            Fault::Unreadable { rank, cause } => FailureKind::Transport.of(
                own,
                format!("rank {own} could not read the buffer of rank {rank} ({cause}); ALLHANDS_SINGLE_COPY=off avoids that"),
            ),
            Fault::Panicked => FailureKind::Peer.of(own, format!("the reduction's closure panicked on rank {own}")),
        };
        self.revoke(slot, failure);
    }

    /// The failure for a rank that is gone. One that only closed may have done so because another crashed.
    fn departure(&self, slot: TeamSlot, rank: Rank, otherwise: &str) -> Failure {
        let team = &self.teams[slot];
        if let Some(suspicion) = &team.suspicion {
            return team.presumption(suspicion);
        }
        let gone = |rank: Rank| self.io.peers[team.members[rank as usize]].gone.as_ref();
        let crashed = |rank: &Rank| gone(*rank).is_some_and(|gone| gone.crashed);
        let rank = std::iter::once(rank).chain(0..team.members.len() as Rank).find(crashed).unwrap_or(rank);
        FailureKind::Peer
            .of(rank, format!("rank {rank} {}", gone(rank).map_or(otherwise, |gone| &gone.cause)))
    }

    /// Fails the team's operations, now and from now on, and tells the other members. The first cause stays.
    pub fn revoke(&mut self, slot: TeamSlot, failure: Failure) {
        let team = &mut self.teams[slot];
        if team.failure.is_some() {
            return;
        }
        for position in 0..self.tasks.active.len() {
            let index = self.tasks.active[position];
            let task = &mut self.tasks[index];
            if let Some(job) = task.run.job.as_ref().filter(|_| task.team == slot) {
                task.error = Some(team.error(&failure, &team.subject(job.plan.call, Some(job.key.seq))));
                task.watch.held = false;
                task.run.stop(&mut self.io);
                team.failure_seen = true;
            }
        }
        // Those at distances that are powers of two pass it on, so it reaches all in few steps and few new
        // connections. Those that we talk to anyway must hear it before they see us leave.
        let size = team.members.len();
        for (rank, &peer) in team.members.iter().enumerate() {
            let ahead = (rank + size - team.rank as usize) % size;
            let near = ahead.is_power_of_two() || (size - ahead).is_power_of_two();
            let known = self.io.peers[peer].contacted || matches!(self.io.peers[peer].route, Route::Shm(_));
            if ahead != 0 && (near || known) {
                self.io.peers.post(peer, Control::Revoke { team: team.id, failure: failure.for_others() });
            }
        }
        self.vigil.impatient |= failure.kind == FailureKind::Timeout;
        (team.failure, team.suspicion) = (Some(Rc::new(failure)), None);
        self.post.unsettle();
        faults::reach("revoking");
        self.io.flush();
    }
}
