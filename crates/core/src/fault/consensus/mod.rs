//! One agreement among ranks that may die or be cut off. It is pure logic, with no I/O and no clock.
//!
//! This is single-decree Paxos with a failure detector. The lowest rank that is not lost leads, and its rank is
//! its ballot. A loss is never taken back, so each rank leads at most once and the protocol ends.
//!
//! 1. The leader collects a promise from every rank that it has not lost. If any had accepted a proposal, it
//!    adopts the latest one; else it proposes those ranks and the AND of their flags.
//! 2. Once all of them have accepted that, it is decided.
//!
//! Either phase needs a **quorum**: every rank that is not certainly dead, or more than half of all. Two
//! majorities share a rank, and a quorum of the first kind holds every living rank. A rank succeeds only with a
//! proposal that it has accepted itself. So no two living ranks ever hold different decisions; and as long as
//! no rank is lost on mere suspicion, neither do any two that have died since.
//!
//! Requests may be dropped, since [`Consensus::repeat`] sends them again.

mod message;
#[cfg(test)]
mod tests;

use allhands_algorithms::Rank;

pub(crate) use self::message::{Decision, Message, RankSet};

/// The largest team whose messages fit in one piece on every transport.
pub(crate) const MAX_RANKS: usize = 32_000;

/// The failure detector's view of another rank. It changes only from earlier to later variants.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Liveness {
    Trusted,
    /// It is given up on, but may live.
    Suspected,
    /// It will never take part.
    Dead,
}

/// How an agreement ends for one rank.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum Outcome {
    Member(Decision),
    /// The others have decided without this rank.
    Excluded(Decision),
    /// This rank could count only on these.
    NoQuorum(RankSet),
}

impl Outcome {
    /// What a rank that is done says to a latecomer's request.
    pub fn answer(&self) -> Message {
        match self {
            Self::Member(decision) | Self::Excluded(decision) => Message::Decided(decision.clone()),
            Self::NoQuorum(_) => Message::Refuse,
        }
    }
}

enum Role {
    Following,
    /// With each rank's flags and losses once it has promised, and the latest proposal that any had accepted.
    Preparing(Vec<Option<(u64, RankSet)>>, Option<(Rank, Decision)>),
    /// With who has accepted.
    Proposing(Vec<bool>, Decision),
    Ended(Outcome),
}

pub(crate) struct Consensus {
    rank: Rank,
    flags: u64,
    /// How many ranks a majority is counted of.
    voters: usize,
    liveness: Vec<Liveness>,
    /// Whether the others may have given up on this rank, so that their deaths prove nothing.
    doubted: bool,
    leader: Rank,
    accepted: Option<(Rank, Decision)>,
    role: Role,
    /// What is to be sent.
    pub outbox: Vec<(Rank, Message)>,
}

impl Consensus {
    /// Begins an agreement among `voters`, who are those of a team of `size` that no earlier one has excluded.
    pub fn new(rank: Rank, size: usize, voters: &RankSet, flags: u64) -> Self {
        let state = |rank| if voters.contains(rank) { Liveness::Trusted } else { Liveness::Dead };
        let mut consensus = Self {
            rank,
            flags,
            voters: voters.len(),
            liveness: (0..size as Rank).map(state).collect(),
            doubted: false,
            leader: 0,
            accepted: None,
            role: Role::Following,
            outbox: Vec::new(),
        };
        consensus.follow_next();
        consensus.advance();
        consensus
    }

    pub fn outcome(&self) -> Option<&Outcome> {
        if let Role::Ended(outcome) = &self.role { Some(outcome) } else { None }
    }

    /// The ranks that must answer before this one can go on.
    pub fn awaited(&self) -> Vec<Rank> {
        match &self.role {
            Role::Following => vec![self.leader],
            Role::Preparing(promises, _) => {
                self.trusted().filter(|&it| promises[it as usize].is_none()).collect()
            }
            Role::Proposing(accepted, _) => self.trusted().filter(|&it| !accepted[it as usize]).collect(),
            Role::Ended(_) => Vec::new(),
        }
    }

    /// Sends the open requests again.
    pub fn repeat(&mut self) {
        // Finding a rank unreachable takes long, so after the first one all possible leaders are tried at once.
        let all = matches!(self.role, Role::Following) && self.liveness.contains(&Liveness::Suspected);
        let ranks = if all { self.trusted().filter(|&it| it < self.rank).collect() } else { Vec::new() };
        let request = self.request();
        self.outbox.extend(self.awaited().into_iter().chain(ranks).map(|to| (to, request.clone())));
    }

    /// Records that the failure detector has lost a rank.
    pub fn lose(&mut self, rank: Rank, state: Liveness) {
        if rank != self.rank && self.liveness[rank as usize] < state {
            self.liveness[rank as usize] = state;
            self.advance();
        }
    }

    /// From now on only a majority is a quorum.
    pub fn doubt(&mut self) {
        self.doubted = true;
    }

    pub fn receive(&mut self, from: Rank, message: Message) {
        let trusted = self.is_trusted(from);
        let answer = match (message, &mut self.role) {
            (message, Role::Ended(outcome)) => {
                Message::is_request(&message.encode()).then(|| outcome.answer())
            }
            (Message::Decided(decision), _) => return self.end_with(decision),
            (Message::Refuse, _) => return self.lose(from, Liveness::Suspected),
            (Message::Absent, _) => return self.lose(from, Liveness::Dead),
            (Message::Hello, _) if self.leader == self.rank && trusted => Some(self.request()),
            (Message::Hello, _) => Some(if self.leader > self.rank { Message::Pass } else { Message::Wait }),
            (Message::Pass, Role::Following) if from == self.leader => {
                self.leader += 1;
                self.follow_next();
                None
            }
            (Message::Prepare | Message::Accept(_), _) if !trusted || from < self.leader => {
                Some(Message::Refuse)
            }
            (Message::Prepare, _) => {
                (self.leader, self.role) = (from, Role::Following);
                Some(Message::Promise {
                    flags: self.flags,
                    lost: self.lost(),
                    accepted: self.accepted.clone(),
                })
            }
            (Message::Accept(decision), _) => {
                (self.leader, self.role, self.accepted) = (from, Role::Following, Some((from, decision)));
                Some(Message::Accepted)
            }
            (Message::Promise { flags, lost, accepted }, Role::Preparing(promises, latest)) => {
                promises[from as usize] = Some((flags, lost));
                *latest = latest.take().into_iter().chain(accepted).max_by_key(|(ballot, _)| *ballot);
                None
            }
            (Message::Accepted, Role::Proposing(accepted, _)) => {
                accepted[from as usize] = true;
                None
            }
            (Message::Wait | Message::Pass | Message::Promise { .. } | Message::Accepted, _) => None,
        };
        self.outbox.extend(answer.map(|answer| (from, answer)));
        self.advance();
    }

    fn is_trusted(&self, rank: Rank) -> bool {
        self.liveness[rank as usize] == Liveness::Trusted
    }

    fn trusted(&self) -> impl Iterator<Item = Rank> {
        (0..self.liveness.len() as Rank).filter(|&rank| self.is_trusted(rank))
    }

    fn lost(&self) -> RankSet {
        RankSet::of(self.liveness.len(), |rank| !self.is_trusted(rank))
    }

    fn is_majority(&self, count: usize) -> bool {
        count * 2 > self.voters
    }

    fn has_quorum(&self) -> bool {
        // Of two ranks, neither can have been excluded.
        let unsure = self.doubted && self.voters > 2 || self.liveness.contains(&Liveness::Suspected);
        !unsure || self.is_majority(self.trusted().count())
    }

    fn request(&self) -> Message {
        match &self.role {
            Role::Preparing(..) => Message::Prepare,
            Role::Proposing(_, decision) => Message::Accept(decision.clone()),
            Role::Following | Role::Ended(_) => Message::Hello,
        }
    }

    fn follow_next(&mut self) {
        let Some(leader) = self.trusted().find(|&rank| rank >= self.leader) else { return self.give_up() };
        self.leader = leader;
        if leader == self.rank {
            let mut promises = vec![None; self.liveness.len()];
            promises[leader as usize] = Some((self.flags, self.lost()));
            self.role = Role::Preparing(promises, self.accepted.clone());
        }
        self.repeat();
    }

    /// Takes every step that needs no further answer.
    fn advance(&mut self) {
        loop {
            match &self.role {
                Role::Following if !self.is_trusted(self.leader) => self.follow_next(),
                Role::Following | Role::Ended(_) => return,
                _ if !self.has_quorum() => self.give_up(),
                Role::Preparing(promises, latest)
                    if self.trusted().all(|it| promises[it as usize].is_some()) =>
                {
                    let proposal =
                        latest.clone().map_or_else(|| self.propose(promises), |(_, earlier)| earlier);
                    let accepted = (0..promises.len()).map(|rank| rank == self.rank as usize).collect();
                    self.accepted = Some((self.rank, proposal.clone()));
                    self.role = Role::Proposing(accepted, proposal);
                    self.repeat();
                }
                Role::Proposing(accepted, decision) if self.trusted().all(|it| accepted[it as usize]) => {
                    self.end_with(decision.clone());
                }
                Role::Preparing(..) | Role::Proposing(..) => return,
            }
        }
    }

    /// Two ranks that have lost each other would make a team that cannot work, so one of them is left out.
    fn propose(&self, promises: &[Option<(u64, RankSet)>]) -> Decision {
        let promised = || self.trusted().filter_map(|rank| Some((rank, promises[rank as usize].as_ref()?)));
        let mut stays: Vec<bool> = (0..promises.len() as Rank).map(|rank| self.is_trusted(rank)).collect();
        let mut count = promised().count();
        for (rank, (_, lost)) in promised() {
            for other in lost.iter() {
                if stays[rank as usize] && stays[other as usize] && self.is_majority(count - 1) {
                    stays[other as usize] = false;
                    count -= 1;
                }
            }
        }
        let flags = promised().filter(|(rank, _)| stays[*rank as usize]).fold(!0, |all, (_, it)| all & it.0);
        Decision { members: RankSet::of(stays.len(), |rank| stays[rank as usize]), flags }
    }

    fn end_with(&mut self, decision: Decision) {
        let accepted = self.accepted.as_ref().is_some_and(|(_, accepted)| *accepted == decision);
        let member = accepted && decision.members.contains(self.rank);
        self.end(if member { Outcome::Member(decision) } else { Outcome::Excluded(decision) });
    }

    fn give_up(&mut self) {
        self.end(Outcome::NoQuorum(RankSet::of(self.liveness.len(), |rank| self.is_trusted(rank))));
    }

    /// A leader tells everybody who may live, so that the excluded learn it too.
    fn end(&mut self, outcome: Outcome) {
        if self.leader == self.rank {
            let living =
                (0..).zip(&self.liveness).filter(|&(to, it)| to != self.rank && *it != Liveness::Dead);
            self.outbox.extend(living.map(|(to, _)| (to, outcome.answer())));
        }
        self.role = Role::Ended(outcome);
    }
}
