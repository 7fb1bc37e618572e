//! Runs a team's agreements one after another: it gives each instance of [`Consensus`] its messages, its clock and
//! the liveness of its peers, and answers latecomers afterwards.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use allhands_algorithms::Rank;
use allhands_transport::PeerState;

use super::Faults;
use super::consensus::{Consensus, Decision, Liveness, MAX_RANKS, Message, Outcome, RankSet};
use crate::base::Base;
use crate::call::Call;
use crate::channel::PeerId;
use crate::digest::digest_words;
use crate::dispatch::Subsystems;
use crate::error::{Failure, FailureKind};
use crate::requests::{RequestId, Subject};
use crate::teams::{Team, TeamSlot, UNKNOWN_RANK};
use crate::wire::{Control, Key};
use crate::{Error, Map, Result, Set, fail_points};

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
    /// This rank in the old team.
    own: Rank,
}

/// How many agreements a team has had, and the outcome of the last.
#[derive(Default)]
struct History {
    count: u32,
    /// Anything but membership is final: this rank takes no further part.
    last: Option<Outcome>,
}

impl History {
    /// What to say to a request in agreement `number`, which does not run here.
    fn answer(&self, number: u32, has_left: bool) -> Option<Message> {
        match &self.last {
            Some(outcome) if number.wrapping_add(1) == self.count => Some(outcome.answer()),
            // The sender may be one ahead, and then we are about to follow.
            None | Some(Outcome::Member(_)) if number.wrapping_sub(self.count) <= 1 => {
                has_left.then_some(Message::Absent)
            }
            _ => Some(Message::Refuse),
        }
    }

    /// Why this rank takes no further part, if it does not.
    fn exclusion(&self, team: &Team) -> Option<Failure> {
        let cause = match self.last.as_ref()? {
            Outcome::Member(_) => return None,
            Outcome::Excluded(_) => "was not heard in time, and the others have gone on without it".into(),
            Outcome::NoQuorum(reached) => format!(
                "reaches only {} of the team's {} ranks, which is no majority, and the others may be going on \
                 without it",
                reached.len(),
                team.members.len()
            ),
        };
        Some(FailureKind::Excluded.of(team.rank, format!("rank {} {cause}", team.rank)))
    }

    fn verdict(&self, team: &Team, purpose: Purpose) -> Result<Verdict> {
        if let Some(Outcome::Member(Decision { members, flags })) = &self.last
            && flags & purpose.bit() != 0
        {
            let (members, id) = (
                members.iter().map(|rank| rank as usize).collect(),
                shrunk_id(team.id, self.count.wrapping_sub(1)),
            );
            return Ok(Verdict { flags: *flags as u32, members, id, number: self.count, own: team.rank });
        }
        let mismatch =
            || FailureKind::Mismatch.of(team.rank, "some ranks called agree and others shrink".into());
        Err(team.error(&self.exclusion(team).unwrap_or_else(mismatch), &team.subject(purpose.call(), None)))
    }
}

fn shrunk_id(team: u64, number: u32) -> u64 {
    digest_words("shrink", [team]).wrapping_add(number.into())
}

impl Verdict {
    /// Has the team that the others may make of it count as dropped here.
    fn abandon(&self, base: &mut Base) {
        if let Some(rank) = self.members.iter().position(|&member| member == self.own as usize) {
            base.teams.abandon_unmade(self.id, rank as Rank, base.settings.first_sequence);
        }
    }
}

/// The agreement that runs.
struct Instance {
    consensus: Consensus,
    /// Since when each awaited rank has been silent.
    silences: Map<Rank, Instant>,
    began: Instant,
    repeated: Instant,
}

#[derive(Default)]
struct PerTeam {
    history: History,
    /// The agreements that the application has asked for. The first is the one that runs.
    queue: VecDeque<(RequestId, Purpose, u32)>,
    instance: Option<Box<Instance>>,
}

#[derive(Default)]
pub(super) struct Agreements {
    /// By team id, for the teams that have had one. It outlives the team as long as its tombstone does.
    teams: Map<u64, PerTeam>,
    /// The teams whose queue is not empty.
    active: Set<TeamSlot>,
    /// The results that have not been taken yet.
    verdicts: Map<RequestId, Verdict>,
    /// What others have decided without this rank, in teams that it has yet to make.
    early: VecDeque<(PeerId, Key, Vec<u8>)>,
}

impl Agreements {
    /// This rank has been stopped, so the time for which the others seem silent must not count against them.
    pub fn forget_silences(&mut self) {
        self.teams.values_mut().filter_map(|it| it.instance.as_mut()).for_each(|it| it.silences.clear());
    }

    pub fn awaited(&self, team: u64) -> Vec<Rank> {
        self.teams
            .get(&team)
            .and_then(|it| it.instance.as_ref())
            .map_or_else(Vec::new, |it| it.consensus.awaited())
    }

    fn of(&mut self, base: &Base, slot: TeamSlot) -> &mut PerTeam {
        self.teams.entry(base.teams[slot].id).or_default()
    }
}

impl Faults {
    /// Starts an agreement, which runs once the team's earlier ones have ended.
    pub fn start_agreement(
        &mut self,
        sub: &mut Subsystems,
        slot: TeamSlot,
        purpose: Purpose,
        flags: u32,
    ) -> Result<RequestId> {
        let team = &mut sub.base.teams[slot];
        let subject = || team.subject(purpose.call(), None);
        if sub.base.closing {
            return Err(Error::after_close(&subject()));
        }
        if team.members.len() > MAX_RANKS {
            return Err(Error::unsupported(format!(
                "{} was refused: it takes at most {MAX_RANKS} ranks",
                subject()
            )));
        }
        // A rank that waits in a collective under this number then finds a mismatch, and stops waiting.
        team.record(purpose.call());
        team.failure_seen |= team.failure.is_some();
        let id = sub.base.open(slot, Subject::Agreement(purpose.call()), None);
        self.agreements.of(&sub.base, slot).queue.push_back((id, purpose, flags));
        self.agreements.active.insert(slot);
        self.proceed(sub, slot);
        Ok(id)
    }

    /// The result of an agreement that has succeeded.
    pub fn take_verdict(&mut self, id: RequestId) -> Option<Verdict> {
        self.agreements.verdicts.remove(&id)
    }

    /// Nobody will take an agreement's result, so a team that it has made counts as dropped here.
    pub fn abandon_verdict(&mut self, base: &mut Base, id: RequestId) {
        self.take_verdict(id).inspect(|verdict| verdict.abandon(base));
    }

    /// Ends all agreements as a death would.
    pub fn abandon_agreements(&mut self, base: &mut Base) {
        for slot in std::mem::take(&mut self.agreements.active) {
            let team = self.agreements.of(base, slot);
            team.instance = None;
            for (id, purpose, _) in team.queue.drain(..) {
                base.end(id, Some(Error::after_close(&base.teams[slot].subject(purpose.call(), None))));
            }
        }
    }

    /// A retired team's tombstone is gone.
    pub fn forget_agreements(&mut self, team: u64) {
        self.agreements.teams.remove(&team);
    }

    /// Sends what the running agreement has to say, ends it if it can, and begins the next.
    fn proceed(&mut self, sub: &mut Subsystems, slot: TeamSlot) {
        while let state = self.agreements.of(&sub.base, slot)
            && let Some(&(id, purpose, flags)) = state.queue.front()
        {
            if state.history.exclusion(&sub.base.teams[slot]).is_none() {
                if state.instance.is_none() {
                    self.begin_instance(sub, slot, purpose.bit() | u64::from(flags));
                }
                let Some(outcome) = self.send_agreement_messages(sub, slot) else { return };
                self.record_outcome(&mut sub.base, slot, outcome);
            }
            let state = self.agreements.of(&sub.base, slot);
            state.queue.pop_front();
            let verdict = state.history.verdict(&sub.base.teams[slot], purpose);
            let result = verdict.map(|verdict| match sub.base.requests.is_detached(id) {
                true => verdict.abandon(&mut sub.base),
                false => _ = self.agreements.verdicts.insert(id, verdict),
            });
            sub.base.end(id, result.err());
        }
        self.agreements.active.remove(&slot);
    }

    fn begin_instance(&mut self, sub: &mut Subsystems, slot: TeamSlot, flags: u64) {
        let (team, state, now) = (&sub.base.teams[slot], self.agreements.of(&sub.base, slot), sub.base.now());
        let size = team.members.len();
        let consensus = match &state.history.last {
            Some(Outcome::Member(decision)) => Consensus::new(team.rank, size, &decision.members, flags),
            _ => Consensus::new(team.rank, size, &RankSet::of(size, |_| true), flags),
        };
        state.instance = Some(Box::new(Instance {
            consensus,
            silences: Map::default(),
            began: self.watchdog.last_tick(),
            repeated: now,
        }));
        self.update_liveness(sub, slot);
    }

    fn record_outcome(&mut self, base: &mut Base, slot: TeamSlot, outcome: Outcome) {
        let state = self.agreements.of(base, slot);
        let team = &mut base.teams[slot];
        base.gave_up |= !matches!(&outcome, Outcome::Member(it) if it.members.len() == team.members.len());
        if let Outcome::Member(decision) = &outcome {
            base.excluded.extend(
                (0..)
                    .zip(team.members.iter())
                    .filter(|(rank, _)| !decision.members.contains(*rank))
                    .map(|(_, peer)| peer),
            );
        }
        state.history = History { count: state.history.count.wrapping_add(1), last: Some(outcome) };
        // A pause during this agreement still counts, since the others may have gone on to the next.
        team.agreed_at = state.instance.take().map_or(self.watchdog.last_tick(), |instance| instance.began);
        if let Some(failure) = state.history.exclusion(team) {
            base.revoke(slot, failure);
        }
    }

    /// Returns the instance's outcome, if it has one.
    fn send_agreement_messages(&mut self, sub: &mut Subsystems, slot: TeamSlot) -> Option<Outcome> {
        let state = self.agreements.of(&sub.base, slot);
        let (team, consensus) = (&sub.base.teams[slot], &mut state.instance.as_mut()?.consensus);
        let key = Key { team: team.id, seq: state.history.count, tag: team.rank };
        for (to, message) in consensus.outbox.drain(..) {
            sub.base.channel.send_control(
                team.members[to as usize],
                Control::Agreement { key, payload: message.encode() },
            );
            sub.base.channel.flush(&mut sub.fabric);
            fail_points::reach(match message {
                Message::Prepare => "agreement prepared",
                Message::Promise { .. } => "agreement promised",
                Message::Accept(_) => "agreement proposed",
                Message::Accepted => "agreement accepted",
                Message::Decided(_) => "agreement decided",
                _ => "agreement greeted",
            });
        }
        consensus.outcome().cloned()
    }

    /// Takes in a message of agreement `key.seq` from the member `key.tag`.
    pub(super) fn receive_agreement(&mut self, sub: &mut Subsystems, from: PeerId, key: Key, payload: &[u8]) {
        let base = &mut sub.base;
        let slot = base.teams.find(key.team);
        let rank =
            slot.map(|slot| base.teams[slot].rank).or(base.teams.tombstones.get(&key.team).map(|it| it.rank));
        let mut reply = |tag, message: Option<Message>| {
            if let Some(message) = message.filter(|_| Message::is_request(payload)) {
                base.channel.send_control(
                    from,
                    Control::Agreement { key: Key { tag, ..key }, payload: message.encode() },
                );
            }
        };
        let Some(rank) = rank else {
            reply(UNKNOWN_RANK, (base.closing || base.teams.is_retired(key.team)).then_some(Message::Absent));
            return self.keep_if_decision(from, key, payload);
        };
        let PerTeam { history, queue, instance } = self.agreements.teams.entry(key.team).or_default();
        let is_current = key.seq == history.count && matches!(history.last, None | Some(Outcome::Member(_)));
        let has_left = slot.is_none_or(|slot| (base.closing || base.teams[slot].dropped) && queue.is_empty());
        reply(rank, history.answer(key.seq, has_left));
        let Some(slot) = slot else { return };
        let team = &base.teams[slot];
        let sender = if key.tag == UNKNOWN_RANK { team.rank_of(from).unwrap_or(key.tag) } else { key.tag };
        let is_member = team.members.get(sender as usize) == Some(&from);
        let Some(message) = Message::decode(payload, team.members.len()).filter(|_| is_member) else {
            return;
        };
        // The others may make a team with this rank in it, and must not wait for it there.
        let new_rank = match &message {
            Message::Decided(decision) => decision.members.iter().position(|it| it == rank),
            _ => None,
        };
        match (instance, message) {
            (Some(instance), message) if is_current => {
                instance.silences.remove(&sender);
                instance.consensus.receive(sender, message);
            }
            // An excluded rank refuses later requests, which would hide that this one has certainly left.
            (None, Message::Decided(decision)) if is_current && !base.closing => {
                self.record_outcome(base, slot, Outcome::Excluded(decision))
            }
            _ => {}
        }
        self.proceed(sub, slot);
        let history = &self.agreements.of(&sub.base, slot).history;
        if let Some(rank) = new_rank
            && key.seq.wrapping_add(1) == history.count
            && !matches!(history.last, Some(Outcome::Member(_)))
        {
            sub.base.teams.abandon_unmade(
                shrunk_id(key.team, key.seq),
                rank as Rank,
                sub.base.settings.first_sequence,
            );
        }
    }

    fn keep_if_decision(&mut self, from: PeerId, key: Key, payload: &[u8]) {
        let early = &mut self.agreements.early;
        if Message::is_decision(payload) && early.iter().all(|(_, known, _)| known.team != key.team) {
            early.truncate(EARLY_DECISIONS - 1);
            early.push_front((from, key, payload.to_vec()));
        }
    }

    /// Has a new team learn what was decided in it while this rank was late.
    pub fn catch_up(&mut self, sub: &mut Subsystems, team: u64) {
        let position = self.agreements.early.iter().position(|(_, key, _)| key.team == team);
        if let Some((from, key, payload)) =
            position.and_then(|position| self.agreements.early.remove(position))
        {
            self.receive_agreement(sub, from, key, &payload);
        }
    }

    /// Tells the running instance what the transports know of its members.
    fn update_liveness(&mut self, sub: &mut Subsystems, slot: TeamSlot) {
        let team = &sub.base.teams[slot];
        let Some(instance) = &mut self.agreements.of(&sub.base, slot).instance else { return };
        if team.timeout.is_some_and(|limit| self.watchdog.longest_pause(team.agreed_at) >= limit) {
            instance.consensus.doubt();
        }
        for (rank, &peer) in (0..).zip(team.members.iter()) {
            let liveness = match sub.base.channel.liveness(&mut sub.fabric, peer) {
                PeerState::Up => continue,
                PeerState::Unreachable => Liveness::Suspected,
                _ => Liveness::Dead,
            };
            instance.consensus.lose(rank, liveness);
        }
    }

    pub(super) fn tick_agreements(&mut self, sub: &mut Subsystems, now: Instant) {
        for slot in self.agreements.active.iter().copied().collect::<Vec<_>>() {
            self.update_liveness(sub, slot);
            let timeout = sub.base.teams[slot].timeout;
            let Some(instance) = &mut self.agreements.of(&sub.base, slot).instance else { continue };
            let awaited = instance.consensus.awaited();
            instance.silences.retain(|rank, _| awaited.binary_search(rank).is_ok());
            for rank in awaited {
                let silence = now - *instance.silences.entry(rank).or_insert(now);
                if timeout.is_some_and(|limit| silence >= limit) {
                    instance.consensus.lose(rank, Liveness::Suspected);
                }
            }
            if now - instance.repeated >= timeout.map_or(REPEAT_EVERY, |limit| REPEAT_EVERY.min(limit / 4)) {
                instance.repeated = now;
                instance.consensus.repeat();
            }
            self.proceed(sub, slot);
        }
    }
}
