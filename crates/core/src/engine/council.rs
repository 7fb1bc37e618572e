//! Runs a team's agreements one after another: it gives [`Consensus`] its messages, its clock and its verdicts
//! on peers, and answers latecomers afterwards.

use std::collections::VecDeque;
use std::task::{Poll, Waker};
use std::time::{Duration, Instant};

use allhands_algorithms::Rank;
use allhands_tl_ucp::Fate;
use hashbrown::HashMap;

use super::peers::{PeerId, Route};
use super::teams::{TeamSlot, TeamState, UNKNOWN_RANK};
use super::{Engine, Notify};
use crate::call::Call;
use crate::consensus::{Consensus, Decision, MOST_RANKS, Message, Outcome, RankSet, Standing};
use crate::digest::digest_words;
use crate::error::{Failure, FailureKind};
use crate::faults;
use crate::wire::{Control, Key};
use crate::{Error, Result};

/// The longest time between repetitions of a request.
const REPEAT_EVERY: Duration = Duration::from_millis(200);
/// How many decisions are kept for teams that do not exist here yet.
const EARLY_DECISIONS: usize = 256;

/// Why ranks agree. Each purpose has a bit above the application's flags, so their AND shows a mismatch.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Purpose {
    Agree,
    Shrink,
}

impl Purpose {
    fn bit(self) -> u64 {
        1 << (32 + self as u32)
    }

    fn call(self) -> Call {
        Call::recovery(self == Self::Shrink)
    }
}

/// What an agreement gives each of its members.
pub(crate) struct Verdict {
    pub flags: u32,
    pub members: Vec<usize>,
    /// The id for a team of them.
    pub id: u64,
    /// Which of the team's agreements it was, counted from one.
    pub number: u32,
}

/// Names an agreement until its result is taken or it is given up.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub(crate) struct Claim(u64);

/// The results that the application waits for.
#[derive(Default)]
pub(super) struct Claims {
    last: Claim,
    open: HashMap<Claim, Option<Waker>>,
    settled: HashMap<Claim, Result<Verdict>>,
    /// What others have decided without this rank, in teams that it has yet to make.
    early: VecDeque<(PeerId, Key, Vec<u8>)>,
}

/// What a team's past agreements leave behind.
#[derive(Default)]
pub(super) struct Minutes {
    count: u32,
    /// Anything but membership is final: this rank takes no further part.
    last: Option<Outcome>,
}

impl Minutes {
    /// What to say to a request in agreement `number`, which does not run here.
    fn answer(&self, number: u32, dropped: bool) -> Option<Message> {
        match &self.last {
            Some(outcome) if number.wrapping_add(1) == self.count => Some(outcome.answer()),
            None | Some(Outcome::Member(_)) if number == self.count => dropped.then_some(Message::Absent),
            // The sender is one ahead, and we are about to follow.
            None | Some(Outcome::Member(_)) if number == self.count.wrapping_add(1) => None,
            _ => Some(Message::Refuse),
        }
    }
}

#[derive(Default)]
pub(super) struct Council {
    pub minutes: Minutes,
    /// The longest that this rank's engine has stood still since the last agreement began.
    pub absence: Duration,
    /// The agreements that the application has asked for. The first is the one that runs.
    agenda: VecDeque<(Claim, Purpose, u32)>,
    sitting: Option<Box<Sitting>>,
}

struct Sitting {
    consensus: Consensus,
    /// Since when each awaited rank has been silent.
    silences: HashMap<Rank, Instant>,
    /// The longest that this rank's engine has stood still in it. The others may have gone on to the next.
    absence: Duration,
    began: Instant,
    repeated: Instant,
    logged: bool,
}

impl Council {
    pub fn is_busy(&self) -> bool {
        !self.agenda.is_empty()
    }

    /// This rank has stood still, so it is no fault of the others that it has not heard them.
    pub fn note_absence(&mut self, absence: Duration) {
        self.absence = self.absence.max(absence);
        if let Some(sitting) = &mut self.sitting {
            sitting.absence = sitting.absence.max(absence);
            sitting.silences.clear();
        }
    }
}

fn shrunk_id(team: u64, number: u32) -> u64 {
    digest_words("shrink", [team]).wrapping_add(number.into())
}

impl TeamState {
    /// Why this rank takes no further part, if it does not.
    fn banishment(&self) -> Option<Failure> {
        let cause = match self.council.minutes.last.as_ref()? {
            Outcome::Member(_) => return None,
            Outcome::Excluded(_) => "was not heard in time, and the others have gone on without it".into(),
            Outcome::NoQuorum(reached) => format!(
                "reaches only {} of the team's {} ranks, which is no majority, and the others may be going on \
                 without it",
                reached.len(),
                self.members.len()
            ),
        };
        Some(FailureKind::Excluded.of(self.rank, format!("rank {} {cause}", self.rank)))
    }

    fn verdict(&self, purpose: Purpose) -> Result<Verdict> {
        let Minutes { count, last } = &self.council.minutes;
        let failure = match last {
            Some(Outcome::Member(Decision { members, flags })) if flags & purpose.bit() != 0 => {
                let members = members.iter().map(|rank| rank as usize).collect();
                return Ok(Verdict {
                    flags: *flags as u32,
                    members,
                    number: *count,
                    id: shrunk_id(self.id, count.wrapping_sub(1)),
                });
            }
            _ => self.banishment().unwrap_or_else(|| {
                FailureKind::Mismatch.of(self.rank, "some ranks called agree and others shrink".into())
            }),
        };
        Err(self.error(&failure, &self.subject(purpose.call(), None)))
    }
}

impl Engine {
    /// Starts an agreement, once the team's earlier ones have ended.
    pub fn convene(&mut self, slot: TeamSlot, purpose: Purpose, flags: u32) -> Result<Claim> {
        // Word of an exclusion may wait here, and must count before the deaths of those who sent it.
        self.note_absence(Instant::now());
        self.io.check_local_peers();
        self.sweep();
        let team = &mut self.teams[slot];
        if self.closing {
            return Err(Error::after_close(&team.subject(purpose.call(), None)));
        }
        if team.members.len() > MOST_RANKS {
            let subject = team.subject(purpose.call(), None);
            return Err(Error::unsupported(format!(
                "{subject} was refused: it takes at most {MOST_RANKS} ranks"
            )));
        }
        // A rank that waits in a collective under this number then finds a mismatch, and stops waiting.
        team.record(purpose.call());
        team.failure_seen |= team.failure.is_some();
        team.running += 1;
        let claims = &mut self.teams.claims;
        claims.last.0 += 1;
        let claim = claims.last;
        claims.open.insert(claim, None);
        self.teams[slot].council.agenda.push_back((claim, purpose, flags));
        self.proceed(slot);
        Ok(claim)
    }

    /// The result, which spends the claim. Until there is one, `waker` is kept to be woken.
    pub fn collect(&mut self, claim: Claim, waker: Option<&Waker>) -> Poll<Result<Verdict>> {
        let claims = &mut self.teams.claims;
        if let Some(result) = claims.settled.remove(&claim) {
            return Poll::Ready(result);
        }
        let stale = claims.open.insert(claim, waker.cloned()).flatten();
        stale.into_iter().for_each(|waker| self.deferred.discard(waker));
        Poll::Pending
    }

    /// Spends the claim. The agreement runs on, and a team that it makes counts as dropped here.
    pub fn waive(&mut self, slot: TeamSlot, claim: Claim) {
        let stale = self.teams.claims.open.remove(&claim).flatten();
        stale.into_iter().for_each(|waker| self.deferred.discard(waker));
        if let Some(Ok(verdict)) = self.teams.claims.settled.remove(&claim) {
            self.forgo(slot, &verdict);
        }
    }

    /// Ends the team's agreements as a death would.
    pub fn dissolve(&mut self, slot: TeamSlot) {
        self.teams[slot].council.sitting = None;
        while let Some((claim, purpose, _)) = self.teams[slot].council.agenda.pop_front() {
            let error = Error::after_close(&self.teams[slot].subject(purpose.call(), None));
            self.settle(slot, claim, Err(error));
        }
    }

    fn forgo(&mut self, slot: TeamSlot, verdict: &Verdict) {
        let own = self.teams[slot].rank as usize;
        if let Some(rank) = verdict.members.iter().position(|&member| member == own) {
            self.teams.bury_unborn(verdict.id, rank as Rank, self.settings.first_sequence);
        }
    }

    fn settle(&mut self, slot: TeamSlot, claim: Claim, result: Result<Verdict>) {
        self.teams[slot].running -= 1;
        match (self.teams.claims.open.remove(&claim), result) {
            (Some(waker), result) => {
                self.teams.claims.settled.insert(claim, result);
                waker.into_iter().for_each(|waker| self.deferred.push(Notify::Wake(waker)));
            }
            (None, Ok(verdict)) => self.forgo(slot, &verdict),
            (None, Err(_)) => {}
        }
    }

    /// Sends what the running agreement has to say, ends it if it can, and begins the next.
    fn proceed(&mut self, slot: TeamSlot) {
        while let Some(&(claim, purpose, flags)) = self.teams[slot].council.agenda.front() {
            if self.teams[slot].banishment().is_none() {
                if self.teams[slot].council.sitting.is_none() {
                    self.open_sitting(slot, purpose.bit() | u64::from(flags));
                }
                self.speak(slot);
                let sitting = self.teams[slot].council.sitting.as_ref();
                let Some(outcome) = sitting.and_then(|it| it.consensus.outcome().cloned()) else { return };
                self.minute(slot, outcome);
            }
            self.teams[slot].council.agenda.pop_front();
            self.settle(slot, claim, self.teams[slot].verdict(purpose));
        }
    }

    fn open_sitting(&mut self, slot: TeamSlot, flags: u64) {
        let team = &mut self.teams[slot];
        let size = team.members.len();
        let consensus = match &team.council.minutes.last {
            Some(Outcome::Member(decision)) => Consensus::new(team.rank, size, &decision.members, flags),
            _ => Consensus::new(team.rank, size, &RankSet::of(size, |_| true), flags),
        };
        let now = Instant::now();
        let sitting = Sitting {
            consensus,
            silences: HashMap::new(),
            absence: Duration::ZERO,
            began: now,
            repeated: now,
            logged: false,
        };
        team.council.sitting = Some(Box::new(sitting));
        self.judge_members(slot);
    }

    fn minute(&mut self, slot: TeamSlot, outcome: Outcome) {
        let team = &mut self.teams[slot];
        self.vigil.impatient |=
            !matches!(&outcome, Outcome::Member(it) if it.members.len() == team.members.len());
        let council = &mut team.council;
        council.minutes = Minutes { count: council.minutes.count.wrapping_add(1), last: Some(outcome) };
        council.absence = council.sitting.take().map_or(Duration::ZERO, |sitting| sitting.absence);
        if let Some(failure) = team.banishment() {
            self.revoke(slot, failure);
        }
    }

    fn speak(&mut self, slot: TeamSlot) {
        let team = &mut self.teams[slot];
        let key = Key { team: team.id, seq: team.council.minutes.count, tag: team.rank };
        for (to, message) in team.council.sitting.iter_mut().flat_map(|it| it.consensus.outbox.drain(..)) {
            self.io.peers.post(team.members[to as usize], Control::Accord { key, body: message.encode() });
            self.io.flush();
            faults::reach(match message {
                Message::Prepare => "agreement prepared",
                Message::Promise { .. } => "agreement promised",
                Message::Accept(_) => "agreement proposed",
                Message::Accepted => "agreement accepted",
                Message::Decided(_) => "agreement decided",
                _ => "agreement greeted",
            });
        }
    }

    /// Takes in a message of agreement `key.seq` from the member `key.tag`.
    pub(super) fn hear_accord(&mut self, from: PeerId, key: Key, body: &[u8]) {
        let slot = self.teams.find(key.team);
        let (minutes, rank) = match (slot, self.teams.tombstones.get(&key.team)) {
            (Some(slot), _) => (&self.teams[slot].council.minutes, self.teams[slot].rank),
            (None, Some(tombstone)) => (&tombstone.minutes, tombstone.rank),
            (None, None)
                if Message::is_request(body) && (self.closing || self.teams.is_retired(key.team)) =>
            {
                let key = Key { tag: UNKNOWN_RANK, ..key };
                return self.io.peers.post(from, Control::Accord { key, body: Message::Absent.encode() });
            }
            (None, None) => return self.keep_if_decision(from, key, body),
        };
        let current = key.seq == minutes.count && matches!(minutes.last, None | Some(Outcome::Member(_)));
        let has_left = slot.is_none_or(|slot| self.closing && !self.teams[slot].council.is_busy());
        let answer = minutes.answer(key.seq, has_left).filter(|_| Message::is_request(body));
        if let Some(answer) = answer {
            self.io
                .peers
                .post(from, Control::Accord { key: Key { tag: rank, ..key }, body: answer.encode() });
        }
        let Some(slot) = slot else { return };
        let team = &mut self.teams[slot];
        let sender = if key.tag == UNKNOWN_RANK { team.rank_of(from).unwrap_or(key.tag) } else { key.tag };
        let member = team.members.get(sender as usize) == Some(&from);
        let Some(message) = Message::decode(body, team.members.len()).filter(|_| member) else { return };
        // The others may make a team with this rank in it, and must not wait for it there.
        let left_out = match &message {
            Message::Decided(decision) => decision.members.iter().position(|it| it == rank),
            _ => None,
        };
        match (&mut team.council.sitting, message) {
            (Some(sitting), message) if current => {
                sitting.silences.remove(&sender);
                sitting.consensus.receive(sender, message);
            }
            (None, Message::Decided(decision)) if current => self.minute(slot, Outcome::Excluded(decision)),
            _ => {}
        }
        self.proceed(slot);
        let minutes = &self.teams[slot].council.minutes;
        if let Some(rank) = left_out
            && key.seq.wrapping_add(1) == minutes.count
            && !matches!(minutes.last, Some(Outcome::Member(_)))
        {
            self.teams.bury_unborn(shrunk_id(key.team, key.seq), rank as Rank, self.settings.first_sequence);
        }
    }

    fn keep_if_decision(&mut self, from: PeerId, key: Key, body: &[u8]) {
        let early = &mut self.teams.claims.early;
        if Message::is_decision(body) && early.iter().all(|(_, known, _)| known.team != key.team) {
            early.truncate(EARLY_DECISIONS - 1);
            early.push_front((from, key, body.to_vec()));
        }
    }

    /// Has a new team learn what may have happened in it while this rank was late or away.
    pub fn catch_up(&mut self, slot: TeamSlot, parent: TeamSlot) {
        self.teams[slot].council.absence = self.teams[parent].council.absence;
        let (id, early) = (self.teams[slot].id, &mut self.teams.claims.early);
        let position = early.iter().position(|(_, key, _)| key.team == id);
        if let Some((from, key, body)) = position.and_then(|position| early.remove(position)) {
            self.hear_accord(from, key, &body);
        }
    }

    /// How a peer stands, as far as the transports know.
    pub(super) fn standing(&mut self, peer: PeerId) -> Standing {
        let peer = &self.io.peers[peer];
        match (&peer.gone, peer.route, &mut self.io.ucp) {
            (None, ..) => Standing::Trusted,
            (Some(gone), Route::Ucp(key), Some(ucp)) if gone.crashed => match ucp.fate(key) {
                None => Standing::Trusted,
                Some(Fate::Unknown) => Standing::Suspected,
                Some(Fate::Ended) => Standing::Dead,
            },
            (Some(_), ..) => Standing::Dead,
        }
    }

    fn judge_members(&mut self, slot: TeamSlot) {
        let members = self.teams[slot].members.clone();
        let standings: Vec<Standing> = members.iter().map(|&peer| self.standing(peer)).collect();
        let team = &mut self.teams[slot];
        let Some(sitting) = &mut team.council.sitting else { return };
        if team.timeout.is_some_and(|limit| team.council.absence >= limit) {
            sitting.consensus.doubt();
        }
        (0..).zip(standings).for_each(|(rank, standing)| sitting.consensus.lose(rank, standing));
    }

    /// The chores of a team with an agreement under way.
    pub(super) fn tend_council(&mut self, slot: TeamSlot, now: Instant) {
        self.judge_members(slot);
        let team = &mut self.teams[slot];
        let Some(sitting) = &mut team.council.sitting else { return };
        let awaited = sitting.consensus.awaited();
        sitting.silences.retain(|rank, _| awaited.binary_search(rank).is_ok());
        for &rank in &awaited {
            let silence = now - *sitting.silences.entry(rank).or_insert(now);
            if team.timeout.is_some_and(|limit| silence >= limit) {
                sitting.consensus.lose(rank, Standing::Suspected);
            }
        }
        if now - sitting.repeated >= team.timeout.map_or(REPEAT_EVERY, |limit| REPEAT_EVERY.min(limit / 4)) {
            sitting.repeated = now;
            sitting.consensus.repeat();
        }
        let waited = now - sitting.began;
        if self.settings.long_wait.is_some_and(|limit| waited >= limit)
            && !std::mem::replace(&mut sitting.logged, true)
            && let Some((_, purpose, _)) = team.council.agenda.front()
        {
            let ranks = super::watch::listed(awaited.iter().map(|rank| format!("rank {rank}")));
            let subject = team.subject(purpose.call(), None);
            let line = format!("{subject} has waited {waited:.1?} for {ranks}{}", team.locate(awaited));
            self.log_long_wait(line);
        }
        self.proceed(slot);
    }
}
