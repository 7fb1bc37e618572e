//! Answers peers' questions, and spreads a team's failure to all its members.

use std::rc::Rc;
use std::time::Instant;

use allhands_algorithms::Rank;

use super::Engine;
use super::peers::{Gone, PeerId, Route};
use super::run::Fault;
use super::teams::{Suspicion, TeamSlot, TeamState, is_posted};
use crate::call::Call;
use crate::error::{Failure, FailureKind};
use crate::wire::{Control, Key, Stand};

impl TeamState {
    /// The failure that shows our call `seq` beside a peer's.
    pub(super) fn mismatch(&self, peer: PeerId, seq: u32, theirs: Option<Call>) -> Failure {
        self.mismatch_of(self.recall(seq), peer, seq, theirs)
    }

    fn mismatch_of(&self, ours: Option<Call>, peer: PeerId, seq: u32, theirs: Option<Call>) -> Failure {
        let show = |call: Option<Call>| call.map_or("another call".into(), |call| call.to_string());
        let mut sides = [(self.rank, show(ours)), (self.rank_of(peer).unwrap_or(self.rank), show(theirs))];
        sides.sort();
        let [(a, first), (b, second)] = sides;
        let counts = if first == second { ", with counts that do not match" } else { "" };
        let before = (1..=3).map_while(|age| self.recall(seq.wrapping_sub(age))).map(|call| call.to_string());
        let before = match before.collect::<Vec<_>>().join(", after ") {
            calls if calls.is_empty() => calls,
            calls => format!(" (on rank {} it came after {calls})", self.rank),
        };
        let text = format!(
            "as call {}, rank {a} made {first} but rank {b} made {second}{counts}{before}",
            self.ordinal(seq)
        );
        FailureKind::Mismatch.of(self.rank, text)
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
        match control {
            Control::Probe { key, call, certain } => {
                let answer = self.answer(from, key, call, certain);
                self.io.peers.post(from, answer);
            }
            Control::Status { key, stand, latest } => {
                if let Some(task) = self.tasks.find(key) {
                    task.watch.learn(from, stand, latest);
                }
            }
            Control::Revoke { team, failure } => {
                match (self.teams.find(team), self.teams.tombstones.get_mut(&team)) {
                    (Some(slot), _) => self.revoke(slot, failure),
                    (None, Some(tombstone)) if tombstone.failure.is_none() => {
                        let failure = Rc::clone(tombstone.failure.insert(Rc::new(failure)));
                        if failure.kind == FailureKind::Mismatch {
                            self.teams.late_failure.get_or_insert(failure);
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
            Control::Credit(_) | Control::Ask(_) | Control::Grant(_) => {}
        }
    }

    /// Compares a peer's call with ours of the same number.
    fn answer(&mut self, from: PeerId, key: Key, theirs: Call, certain: bool) -> Control {
        let status = |stand, latest| Control::Status { key, stand, latest };
        let revoked = |failure: &Failure| Control::Revoke { team: key.team, failure: failure.clone() };
        let Some(slot) = self.teams.find(key.team) else {
            let Some(tombstone) = self.teams.tombstones.get(&key.team) else {
                return status(Stand::NoTeam, None);
            };
            let rank = tombstone.rank;
            return match &tombstone.failure {
                Some(failure) => revoked(failure),
                None if is_posted(key.seq, tombstone.next_seq) => status(Stand::Finished, None),
                None => revoked(
                    &FailureKind::Peer
                        .of(rank, format!("rank {rank} dropped the team without making this call")),
                ),
            };
        };
        let team = &self.teams[slot];
        let running = self.tasks.find(key).and_then(|task| task.run.job.as_ref()).map(|job| job.plan.call);
        let ours = running.or(team.recall(key.seq));
        let posted = is_posted(key.seq, team.next_seq());
        if posted && (certain || ours.is_some_and(|ours| ours.agreed() != theirs.agreed())) {
            let failure = team.mismatch_of(ours, from, key.seq, Some(theirs));
            self.revoke(slot, failure);
        }
        let team = &self.teams[slot];
        match (&team.failure, posted, running) {
            (Some(failure), ..) => revoked(failure),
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
        team.suspicion = Some(Suspicion { peer, key, since: Instant::now() });
        if let Some(call) = running.or(team.recall(key.seq)) {
            self.io.peers.post(peer, Control::Probe { key, call, certain: true });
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
            Fault::Gone { rank } => self.departure(slot, rank, "is gone"),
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
            return team.mismatch(suspicion.peer, suspicion.key.seq, None);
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
                task.error = Some(failure.error(&team.subject(job.plan.call, Some(job.key.seq))));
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
                self.io.peers.post(peer, Control::Revoke { team: team.id, failure: failure.clone() });
            }
        }
        (team.failure, team.suspicion) = (Some(Rc::new(failure)), None);
        self.post.unsettle();
        self.io.flush();
    }
}
