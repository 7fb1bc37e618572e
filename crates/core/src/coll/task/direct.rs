//! A call that goes from device to device within a host, by CUDA IPC. The ranks exchange three small messages:
//!
//! 1. Each sends its offer to all. Unless all buffers can be mapped, the call is staged instead.
//! 2. One rank on each GPU, its *launcher*, maps them. Each rank tells the launchers whether they may go ahead.
//! 3. If all may, they queue their copies and kernels, and wait for those on the host. Then they tell all the outcome.
//!
//! A rank that has said yes cannot take its buffers back. So even a call that fails waits for the third message, and
//! every rank that might be a launcher sends one.

use allhands_algorithms::Rank;
use allhands_cuda::{Copies, Device};
use bytemuck::{Pod, Zeroable};

use super::offer::{self, Candidate, Offer, Work};
use super::staged::advance_all;
use super::{Job, STAGED_HINTS};
use crate::buffer::{Owned, RawBufMut};
use crate::channel::{Channel, Envelope, Fault, LastPiece, Receive, Send, Step};
use crate::fabric::Fabric;
use crate::wire::Key;

/// The tag of the first message. No plan has so many messages between two ranks in its last possible segment.
const FIRST_TAG: u32 = 0xffff_8000;

/// The values of the second and third messages.
const FAILED: u8 = 0;
const NO: u8 = 1;
const YES: u8 = 2;

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Phase {
    Offers,
    Votes,
    Working,
    Outcomes,
}

/// How a call has ended.
#[derive(PartialEq, Eq)]
pub(super) enum Ending {
    Done,
    /// No buffer was touched, and all ranks stage the call.
    Declined,
}

pub(super) struct Direct {
    candidate: Candidate,
    device: Option<&'static Device>,
    phase: Phase,
    sends: Vec<Send>,
    receives: Vec<(Receive, RawBufMut)>,
    /// By rank. They hold the messages of the phases.
    offers: Owned<Offer>,
    votes: Owned,
    outcomes: Owned,
    /// By rank, once they are known.
    launchers: Vec<usize>,
    /// It is dropped before the mappings that it uses.
    running: Copies,
    work: Option<Work>,
    /// Why this rank has kept the call from going ahead, if that is worth a warning.
    pub obstacle: Option<String>,
}

impl Direct {
    /// The caller's stream is ready.
    pub fn new(candidate: Candidate, job: &Job, devices: [Option<&'static Device>; 2]) -> Box<Self> {
        let size = job.plan.members.len();
        let mut direct = Box::new(Self {
            candidate,
            device: devices[1],
            phase: Phase::Offers,
            sends: Vec::new(),
            receives: Vec::new(),
            offers: Owned::new(vec![Offer::zeroed(); size]),
            votes: Owned::new(vec![FAILED; size]),
            outcomes: Owned::new(vec![FAILED; size]),
            launchers: Vec::new(),
            running: Copies::default(),
            work: None,
            obstacle: None,
        });
        let offer = candidate.offer(job, devices).map_err(|error| direct.obstacle = Some(error.to_string()));
        let table = direct.offers.raw();
        direct.exchange(job, table, offer.unwrap_or(Offer::zeroed()), |_| true, |_| true);
        direct
    }

    /// Starts the messages of the current phase. `table` has room for one from each rank.
    fn exchange<T: Pod>(
        &mut self,
        job: &Job,
        table: RawBufMut,
        own: T,
        sends_to: impl Fn(usize) -> bool,
        receives_from: impl Fn(usize) -> bool,
    ) {
        let (me, entry) =
            (self.candidate.rank, |rank: usize| table.slice(rank * size_of::<T>(), size_of::<T>()));
        entry(me).write(0, bytemuck::bytes_of(&own));
        for (rank, &peer) in job.plan.members.iter().enumerate().filter(|&(rank, _)| rank != me) {
            let key = Key { tag: FIRST_TAG + self.phase as u32, ..job.key };
            let envelope = Envelope { rank: rank as Rank, peer, key, signature: job.plan.signature };
            self.sends.extend(
                sends_to(rank).then(|| Send::new(envelope, entry(me).as_const(), STAGED_HINTS, 1, false)),
            );
            self.receives
                .extend(receives_from(rank).then(|| (Receive::new(envelope, size_of::<T>()), entry(rank))));
        }
    }

    fn launches(&self) -> bool {
        self.launchers.contains(&self.candidate.rank)
    }

    pub fn advance(&mut self, job: &Job, channel: &mut Channel, fabric: &mut Fabric) -> Step<Option<Ending>> {
        loop {
            advance_all(&mut self.sends, |send| send.advance(channel, fabric, &mut LastPiece::default()))?;
            advance_all(&mut self.receives, |(receive, into)| receive.advance(channel, fabric, into))?;
            if !self.sends.is_empty()
                || !self.receives.is_empty()
                || !channel.poll_copies(&mut self.running)?
            {
                return Ok(None);
            }
            channel.moved = true;
            match self.phase {
                Phase::Offers => match offer::launchers(bytemuck::cast_slice(self.offers.as_mut_slice())) {
                    Some(launchers) => self.vote(job, launchers),
                    None => return Ok(Some(Ending::Declined)),
                },
                Phase::Votes => match (self.work.as_ref().zip(self.device), self.votes.as_mut_slice()) {
                    (Some((work, device)), votes) if votes.iter().all(|&vote| vote == YES) => {
                        // SAFETY: the jobs stay within the buffers that the ranks have offered for this same call,
                        // which are mapped, and which no rank takes back before it has this launcher's outcome.
                        self.running = unsafe { device.run(&work.jobs) }?;
                        self.phase = Phase::Working;
                    }
                    _ => self.report(job, NO, true),
                },
                Phase::Working => self.report(job, YES, true),
                Phase::Outcomes => return self.conclude().map(Some),
            }
        }
    }

    fn vote(&mut self, job: &Job, launchers: Vec<usize>) {
        let served: Vec<_> =
            (0..launchers.len()).filter(|&it| launchers[it] == self.candidate.rank).collect();
        if let Some(device) = self.device.filter(|_| !served.is_empty()) {
            let work = self.candidate.work(device, bytemuck::cast_slice(self.offers.as_mut_slice()), &served);
            self.work = work.map_err(|cause| self.obstacle = Some(cause)).ok();
        }
        self.phase = Phase::Votes;
        let (table, vote) = (self.votes.raw(), if self.obstacle.is_none() { YES } else { NO });
        self.exchange(job, table, vote, |rank| launchers.contains(&rank), |_| !served.is_empty());
        self.launchers = launchers;
    }

    /// Sends this rank's outcome if it may be a launcher, and awaits those of the others if it `must_wait`.
    fn report(&mut self, job: &Job, outcome: u8, must_wait: bool) {
        let sends = self.phase == Phase::Offers || self.launches();
        self.phase = Phase::Outcomes;
        let (table, launchers) = (self.outcomes.raw(), self.launchers.clone());
        self.exchange(job, table, outcome, |_| sends, |rank| must_wait && launchers.contains(&rank));
    }

    fn conclude(&mut self) -> Step<Ending> {
        let outcomes = self.outcomes.as_mut_slice();
        match self.launchers.iter().map(|&rank| (outcomes[rank], rank as Rank)).min() {
            Some((YES, _)) => Ok(Ending::Done),
            Some((FAILED, rank)) => {
                Fault::Broken { rank, cause: "it has given up on the call".into() }.raise()
            }
            _ => Ok(Ending::Declined),
        }
    }

    /// Gives up. Once all its messages have ended, no launcher uses the buffers any more.
    pub fn stop(&mut self, job: &Job, channel: &mut Channel, fabric: &mut Fabric) {
        if self.phase < Phase::Outcomes {
            // They are short, so they stop at once.
            self.sends.drain(..).for_each(|mut send| _ = send.stop(channel, fabric));
            self.receives.clear();
            self.running = Copies::default();
            self.report(job, FAILED, self.obstacle.is_none());
        }
        let goes_on = |outcome: Step<bool>| matches!(outcome, Ok(false));
        self.sends.retain_mut(|send| goes_on(send.advance(channel, fabric, &mut LastPiece::default())));
        self.receives.retain_mut(|(receive, into)| goes_on(receive.advance(channel, fabric, into)));
    }

    pub fn sends(&self) -> impl Iterator<Item = &Send> {
        self.sends.iter()
    }

    pub fn receives(&self) -> impl Iterator<Item = &Receive> {
        self.receives.iter().map(|(receive, _)| receive)
    }
}
