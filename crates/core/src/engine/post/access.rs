//! Remote memory at the origin: questions to the target, their answers, and what a flush must wait for.

use std::ptr;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::fence;

use allhands_algorithms::Rank;
use allhands_tl_shm::Standing;

use super::Post;
use super::letter::{Kind, Letter, Refusal};
use super::line::Outgoing;
use super::operations::{Cause, Part};
use crate::Result;
use crate::engine::peers::{PeerId, Route};
use crate::engine::{Engine, TeamSlot};
use crate::onesided::{Address, Health};
use crate::transfer::Summary;

/// With this many answers outstanding from a peer, an implicit get waits for its own.
pub(super) const MOST_AWAITED: usize = 256;

/// What this rank has done to the memory of one rank of a team.
#[derive(Default)]
pub(super) struct Target {
    pub health: Arc<Health>,
    /// How many accesses have gone by letter, and how many of the first are known to have ended.
    issued: u64,
    confirmed: u64,
    flushes: usize,
    /// Why an implicit access has failed. It stays until all flushes that were under way have reported it.
    lost: Option<Refusal>,
}

#[derive(Clone, Copy)]
pub(super) enum Answer {
    Put,
    /// What is left of a buffer.
    Get(*mut [u8]),
    /// The next place in a region of ours.
    Fetch(Address),
    Flush,
}

pub(super) struct Awaited {
    /// `None` if nobody waits for it.
    pub part: Option<Part>,
    team: u64,
    rank: Rank,
    serial: u64,
    answer: Answer,
}

impl Awaited {
    pub fn is_put(&self) -> bool {
        matches!(self.answer, Answer::Put)
    }
}

impl Post {
    #[inline]
    fn target(&mut self, team: u64, rank: Rank) -> &mut Target {
        self.mailboxes.entry(team).or_default().targets.entry(rank).or_default()
    }

    /// Counts an access that goes by letter, and returns its number.
    #[inline]
    pub(super) fn issue(&mut self, team: u64, rank: Rank) -> u64 {
        let target = self.target(team, rank);
        target.issued += 1;
        target.issued
    }

    /// Sends a question, and notes what to do with its answer.
    pub(super) fn ask(
        &mut self,
        (peer, rank): (PeerId, Rank),
        part: Option<Part>,
        question: Outgoing,
        answer: Answer,
    ) {
        let (Outgoing::Note(letter, _) | Outgoing::Put { letter, .. }) = &question else { return };
        let team = letter.team;
        let serial = self.issue(team, rank);
        let line = self.employ(peer);
        line.outbox.push_back(question);
        line.awaited.push_back(Awaited { part, team, rank, serial, answer });
    }

    pub(super) fn take_answer(&mut self, from: PeerId, letter: &Letter, payload: &[u8]) {
        let Some(line) = self.lines.get_mut(from as usize) else { return };
        let Some(awaited) = line.awaited.front_mut() else { return };
        let mut refusal = Refusal::decode(letter.index);
        match &mut awaited.answer {
            Answer::Get(into) if awaited.part.is_some() && !payload.is_empty() => {
                let len = payload.len().min(into.len());
                // SAFETY: the buffer is the operation's while it has this part.
                unsafe { ptr::copy_nonoverlapping(payload.as_ptr(), into.cast(), len) };
                *into = ptr::slice_from_raw_parts_mut(into.cast::<u8>().wrapping_add(len), into.len() - len);
            }
            Answer::Fetch(at) => {
                refusal = refusal.or(self.regions.write(*at, payload).err().map(|_| Refusal::NoLanding));
                at.offset += payload.len();
            }
            _ => {}
        }
        let Some(Awaited { part, team, rank, serial, answer }) =
            (letter.value == 0).then(|| line.awaited.pop_front()).flatten()
        else {
            return;
        };
        let target = self.target(team, rank);
        let cause = match answer {
            Answer::Flush => {
                let lost = target.lost.or(refusal);
                target.flushes = target.flushes.saturating_sub(1);
                target.lost = lost.filter(|_| target.flushes > 0);
                target.confirmed = serial;
                lost.map(|refusal| Cause::Lost(rank, refusal))
            }
            Answer::Fetch(_) if refusal.is_some() => {
                target.lost = target.lost.or(refusal);
                None
            }
            _ => {
                target.confirmed += u64::from(serial == target.confirmed + 1);
                refusal.map(|refusal| Cause::Refused(rank, refusal))
            }
        };
        if let Some(part) = part {
            self.operations.end(part, cause.map_or(Ok(()), Err));
        }
    }
}

impl Engine {
    /// # Safety
    /// The memory stays valid until it is removed from the table, and nothing holds a plain reference to it.
    pub unsafe fn expose(&mut self, slot: TeamSlot, memory: *mut [u8]) -> Result<Address> {
        self.admit(slot, || Summary::named("register"))?;
        // SAFETY: the caller makes the same promise.
        Ok(unsafe { self.post.regions.add(memory) })
    }

    /// What loads and stores to a rank's memory consult, and whether that rank is on this host.
    pub fn health(&mut self, slot: TeamSlot, rank: Rank) -> Result<(Arc<Health>, bool)> {
        self.admit(slot, || Summary::named("unpack"))?;
        let team = &self.teams[slot];
        let peer = &self.io.peers[team.members[rank as usize]];
        let health = Arc::clone(&self.post.target(team.id, rank).health);
        health.broken.fetch_or(peer.gone.is_some(), Relaxed);
        Ok((health, !matches!(peer.route, Route::Ucp(_))))
    }

    /// The ranks of this host that letters may not have reached yet.
    pub fn overtakable(&mut self, slot: TeamSlot) -> Result<Vec<usize>> {
        self.admit(slot, || Summary::named("fence"))?;
        let team = &self.teams[slot];
        let targets = self.post.mailboxes.get(&team.id).into_iter().flat_map(|mailbox| &mailbox.targets);
        let is_local = |rank: usize| !matches!(self.io.peers[team.members[rank]].route, Route::Ucp(_));
        let waiting = targets.filter(|(_, it)| it.issued > it.confirmed).map(|(&rank, _)| rank as usize);
        Ok(waiting.filter(|&rank| is_local(rank)).collect())
    }

    /// Adds the parts of a flush, for one rank or for all that were ever accessed.
    pub(super) fn flush_targets(&mut self, slot: TeamSlot, whole: Part, only: Option<usize>) {
        fence(SeqCst);
        let known = self.post.mailboxes.get(&whole.team).filter(|_| only.is_none());
        let ranks: smallvec::SmallVec<[Rank; 16]> = known
            .into_iter()
            .flat_map(|it| it.targets.keys().copied())
            .chain(only.map(|it| it as Rank))
            .collect();
        for rank in ranks {
            let peer = self.teams[slot].members[rank as usize];
            if let Route::Shm(link) = self.io.peers[peer].route
                && self.io.shm().standing(link) != Standing::Here
            {
                self.io.check_local_peers();
            }
            let gone = self.io.peers[peer].gone.as_ref();
            let (crashed, silent) = gone.map_or((false, false), |gone| (gone.crashed, gone.silent));
            let target = self.post.target(whole.team, rank);
            let (stored, asked) = (target.health.stored.load(Relaxed), target.issued > target.confirmed);
            if stored && crashed || asked && silent {
                let part = self.post.operations.fork(whole, Some(rank));
                self.post.operations.end(part, Err(Cause::Left(Some(rank))));
                continue;
            }
            target.health.stored.store(false, Relaxed);
            if asked {
                target.flushes += 1;
                let part = self.post.operations.fork(whole, Some(rank));
                let question = Outgoing::Note(Letter::new(Kind::Flush, whole.team, 0), Default::default());
                self.post.ask((peer, rank), Some(part), question, Answer::Flush);
            }
        }
    }
}
