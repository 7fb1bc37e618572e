//! A task's way through its schedule: segments side by side, each round after round.

use std::ptr;
use std::rc::Rc;

use allhands_algorithms::{self as algorithms, Buffer, Link, Plan, Rank, Span};
use allhands_kernels::Kernel;

use super::cache::Compiled;
use super::inbound::Inbound;
use super::io::{Io, Scratch};
use super::outbound::{LastPiece, Manner, Outbound};
use super::peers::PeerId;
use super::sprint::Position;
use crate::shared::{IN_CLOSURE, contain};
use crate::wire::{Header, Key};
use crate::workers::SPLIT_FROM;
use crate::{Combine, Operation, Reduction};

/// The most segments that one lane finishes in one turn, so that other tasks and threads get theirs.
const SEGMENTS_PER_TURN: usize = 4;
/// The same for pieces of one message.
const PIECES_PER_TURN: usize = 8;
/// Messages up to this size are always staged, whatever the round holds.
const LARGE: usize = 4096;
/// Scratch up to this size stays with its task. Larger buffers are shared among tasks.
pub(super) const OWN_SCRATCH: usize = 16 << 10;

/// Why a task cannot go on.
pub(super) enum Fault {
    Gone { rank: Rank },
    Length { rank: Rank, sent: usize, expected: usize },
    Broken { rank: Rank, cause: String },
    Unreadable { rank: Rank, cause: std::io::Error },
    Panicked,
}

pub(super) type Step<T> = Result<T, Box<Fault>>;

impl Fault {
    #[cold]
    pub fn gone(rank: Rank) -> Box<Self> {
        Box::new(Self::Gone { rank })
    }

    #[cold]
    pub fn broken(rank: Rank, cause: String) -> Box<Self> {
        Box::new(Self::Broken { rank, cause })
    }
}

/// One call of a plan.
pub(super) struct Job {
    pub key: Key,
    pub plan: Rc<Compiled>,
    pub user: Option<*const dyn Combine>,
    input: *const u8,
    output: *mut u8,
}

impl Job {
    #[inline(always)]
    pub fn new(key: Key, plan: Rc<Compiled>, operation: &Operation) -> Self {
        let user = if let Reduction::User(user) = operation.reduction { Some(user) } else { None };
        Self { key, plan, user, input: operation.input, output: operation.output }
    }

    #[inline(always)]
    pub fn peer(&self, rank: Rank) -> PeerId {
        self.plan.members[rank as usize]
    }

    /// How a send of this round to so many receivers travels. Its peers are taken to do as this rank does.
    fn manner(&self, round: &[algorithms::Step], len: usize, receivers: usize) -> Manner {
        let receives =
            len > LARGE && round.iter().rev().any(|step| matches!(step, algorithms::Step::Recv { .. }));
        let reduces = (self.plan.kernel.is_some() || self.user.is_some()) && !receives;
        Manner {
            alone: receivers == 1,
            busy: round.len() > 1,
            // Threads need longer pieces than chunks are.
            staged: receivers > 1 || reduces && self.plan.workers.is_none() || self.plan.streams && receives,
        }
    }

    fn kernel(&self) -> &Kernel {
        self.plan.kernel.as_ref().expect("only plans with a kernel convert or average")
    }

    /// # Safety
    /// As for [`Combine::combine`].
    #[inline(always)]
    pub unsafe fn combine(&self, into: *mut u8, left: *const u8, right: *const u8, len: usize) -> Step<()> {
        match self.user {
            _ if len == 0 => {}
            // SAFETY: the caller vouches for the buffers.
            None => unsafe {
                match self.plan.workers.as_ref().filter(|_| len >= SPLIT_FROM) {
                    Some(workers) => workers.combine(*self.kernel(), into, left, right, len),
                    None => self.kernel().combine(into, left, right, len),
                }
            },
            // SAFETY: as above, and the closure lives as long as they do.
            Some(user) => return run_closure(|| unsafe { (*user).combine(into, left, right, len) }),
        }
        Ok(())
    }
}

#[inline(never)]
fn run_closure(closure: impl FnOnce()) -> Step<()> {
    let outer = IN_CLOSURE.replace(true);
    let returned = contain(closure);
    IN_CLOSURE.set(outer);
    if returned { Ok(()) } else { Err(Box::new(Fault::Panicked)) }
}

/// Where a running segment's plan, buffers and messages are.
pub(super) struct Segment {
    stage: usize,
    number: u32,
    bases: [*mut u8; 3],
}

impl Segment {
    /// For a message that belongs to no plan.
    pub const NONE: Self = Self { stage: 0, number: 0, bases: [ptr::null_mut(); 3] };

    #[inline(always)]
    pub fn plan<'a>(&self, job: &'a Job) -> &'a Plan {
        &job.plan.schedule.stages[self.stage].plan
    }

    #[inline(always)]
    pub fn at(&self, span: Span) -> *mut u8 {
        self.bases[span.buffer as usize].wrapping_add(span.offset)
    }

    #[inline(always)]
    pub fn key(&self, job: &Job, link: Link) -> Key {
        Key { tag: self.number << 16 | u32::from(link.ordinal), ..job.key }
    }
}

/// Runs one segment at a time. Only the steps that did not end at the first try are written down.
struct Lane {
    segment: Segment,
    busy: bool,
    /// What has not begun yet.
    next: Position,
    sends: Vec<Outbound>,
    receives: Vec<Inbound>,
    scratch: Scratch,
}

impl Lane {
    fn new() -> Self {
        Self {
            segment: Segment::NONE,
            busy: false,
            next: Position::default(),
            sends: Vec::new(),
            receives: Vec::new(),
            scratch: Scratch::default(),
        }
    }

    #[inline(always)]
    fn begin(&mut self, io: &mut Io, job: &Job, stage: usize, index: usize) {
        let of = &job.plan.schedule.stages[stage];
        if of.plan.scratch > self.scratch.len() {
            self.enlarge(io, of.plan.scratch);
        }
        let shift = index * of.stride;
        let bases = [
            job.input.cast_mut().wrapping_add(shift),
            job.output.wrapping_add(shift),
            self.scratch.as_mut_ptr(),
        ];
        self.segment = Segment { stage, number: (of.first + index) as u32, bases };
        (self.busy, self.next) = (true, Position::default());
    }

    fn enlarge(&mut self, io: &mut Io, len: usize) {
        match len > OWN_SCRATCH && self.scratch.len() <= OWN_SCRATCH {
            true => self.scratch = io.take_scratch(len),
            false => self.scratch.grow_to(len),
        }
    }

    /// True once the segment has ended.
    #[inline(always)]
    fn advance(&mut self, io: &mut Io, job: &Job) -> Step<bool> {
        if !self.sends.is_empty() {
            self.resume_sends(io, job, self.receives.first().map_or(usize::MAX, |receive| receive.done))?;
        }
        let mut position = 0;
        while let Some(receive) = self.receives.get_mut(position) {
            match receive.advance(io, job, &self.segment)? {
                true => drop(self.receives.swap_remove(position)),
                false => position += 1,
            }
        }
        let plan = self.segment.plan(job);
        while self.sends.is_empty() && self.receives.is_empty() {
            let (from, round) = (self.next, self.next.round as usize);
            let Some(&end) = plan.rounds.get(round) else { return Ok(true) };
            let start = round.checked_sub(1).map_or(0, |round| plan.rounds[round]);
            self.next = Position { round: from.round + 1, ..Position::default() };
            self.begin_round(io, job, plan, &plan.steps[start as usize..end as usize], from)?;
        }
        Ok(false)
    }

    /// Gives each send a piece in turn, so that the receivers of one payload can share it.
    fn resume_sends(&mut self, io: &mut Io, job: &Job, received: usize) -> Step<()> {
        let limit = received.saturating_add(job.plan.lead);
        let mut moved = std::mem::replace(&mut io.moved, false);
        for _ in 0..PIECES_PER_TURN {
            let (mut position, mut last) = (0, LastPiece::default());
            while let Some(send) = self.sends.get_mut(position) {
                match !send.has_copied(limit) && send.advance(io, job, &mut last)? {
                    true => drop(self.sends.remove(position)),
                    false => position += 1,
                }
            }
            if !std::mem::take(&mut io.moved) {
                break;
            }
            moved = true;
        }
        io.moved = moved;
        Ok(())
    }

    // All unsafe code here has one reason. The verifier proves that a plan's spans lie within the buffers
    // that its shape describes, and that concurrent steps do not conflict. Those buffers are lent to the
    // engine until the task has ended, and it ends only when its sends and receives have.
    #[inline(always)]
    fn begin_round(
        &mut self,
        io: &mut Io,
        job: &Job,
        plan: &Plan,
        steps: &[algorithms::Step],
        begun: Position,
    ) -> Step<()> {
        use algorithms::Step::*;
        let is_last = self.next.round as usize == plan.rounds.len();
        let streams = |into: Span| job.plan.streams && is_last && into.buffer == Buffer::Output;
        for (index, step) in steps.iter().enumerate().skip(begun.step as usize) {
            let segment = &self.segment;
            match *step {
                Send { from, ref to } => {
                    let mut last = LastPiece::default();
                    let manner = job.manner(steps, from.len, to.len());
                    let sent = if index == begun.step as usize { begun.sent } else { 0 };
                    for &link in &plan.links[(to.start + sent) as usize..to.end as usize] {
                        let key = segment.key(job, link);
                        // SAFETY: see above.
                        let mut send =
                            unsafe { Outbound::new(job, key, link, segment.at(from), from.len, manner) };
                        let ended = send.advance(io, job, &mut last);
                        if !matches!(ended, Ok(true)) {
                            self.sends.push(send);
                        }
                        ended?;
                    }
                    if !self.sends.is_empty() && !matches!(steps.get(index + 1), Some(Send { .. })) {
                        self.resume_sends(io, job, 0)?;
                    }
                }
                Recv { into, from } => {
                    // SAFETY: see above.
                    self.receives
                        .push(unsafe { Inbound::receive(job, segment, segment.at(into), into.len, from) });
                    self.try_last_receive(io, job, streams(into))?;
                }
                Reduce { into, ref operands } => {
                    // SAFETY: see above.
                    self.receives.push(unsafe {
                        Inbound::reduce(job, segment, segment.at(into), into.len, operands.clone())
                    }?);
                    self.try_last_receive(io, job, streams(into))?;
                }
                Copy { from, into, repeat: 1, .. }
                    if streams(into) && segment.at(from) != segment.at(into) =>
                {
                    // SAFETY: see above.
                    unsafe {
                        allhands_kernels::copy_past_cache(segment.at(into), segment.at(from), from.len)
                    };
                }
                Copy { from, into, repeat, from_stride, into_stride } => {
                    for run in (0..repeat).filter(|_| from.len > 0) {
                        let (source, target) = (segment.at(from), segment.at(into));
                        // SAFETY: see above. Foreign callers may pass one buffer as input and output, which
                        // `copy` tolerates.
                        unsafe {
                            ptr::copy(source.add(run * from_stride), target.add(run * into_stride), from.len)
                        };
                    }
                }
                // SAFETY: see above.
                Widen { from, into } => unsafe {
                    job.kernel().widen(segment.at(into), segment.at(from), from.len)
                },
                // SAFETY: see above.
                Narrow { from, into } => unsafe {
                    job.kernel().narrow(segment.at(into), segment.at(from), into.len)
                },
                // SAFETY: see above.
                Average { span } => unsafe {
                    job.kernel().average(segment.at(span), span.len, job.plan.members.len() as u32)
                },
            }
        }
        io.moved = true;
        Ok(())
    }

    #[inline(never)]
    fn try_last_receive(&mut self, io: &mut Io, job: &Job, streams: bool) -> Step<()> {
        let Some(receive) = self.receives.last_mut() else { return Ok(()) };
        receive.streams = streams;
        if receive.advance(io, job, &self.segment)? {
            self.receives.pop();
        }
        Ok(())
    }
}

/// A rank that a task waits for.
pub(super) struct Awaited {
    pub rank: Rank,
    pub peer: PeerId,
    /// Whether UCX is moving the message, and will end it by itself.
    pub transferring: bool,
}

/// The state of a task's work. It keeps its memory from one job to the next.
#[derive(Default)]
pub(super) struct Run {
    pub job: Option<Job>,
    /// The next segment to begin: its stage, and its index there.
    next: (usize, usize),
    lanes: Vec<Lane>,
}

impl Run {
    #[inline(always)]
    pub fn begin(&mut self, job: Job) {
        while self.lanes.len() < job.plan.schedule.depth {
            self.lanes.push(Lane::new());
        }
        (self.job, self.next) = (Some(job), (0, 0));
    }

    /// Takes over from a sprint, which has left its scratch in `io`.
    pub fn skip_to(&mut self, io: &mut Io, position: Position) {
        let Some(job) = self.job.as_ref().filter(|_| position != Position::default()) else { return };
        let lane = &mut self.lanes[0];
        if job.plan.schedule.stages[0].plan.scratch > 0 {
            std::mem::swap(&mut lane.scratch, &mut io.sprint_scratch);
        }
        lane.begin(io, job, 0, 0);
        (lane.next, self.next) = (position, (1, 0));
    }

    /// Does what can be done now. True once all is done.
    pub fn pump(&mut self, io: &mut Io) -> Step<bool> {
        let Some(job) = &self.job else { return Ok(true) };
        let schedule = &job.plan.schedule;
        let mut busy = false;
        for lane in &mut self.lanes[..schedule.depth] {
            for _ in 0..SEGMENTS_PER_TURN {
                if !lane.busy {
                    let (stage, index) = self.next;
                    let Some(of) = schedule.stages.get(stage) else { break };
                    self.next = if index + 1 < of.segments { (stage, index + 1) } else { (stage + 1, 0) };
                    lane.begin(io, job, stage, index);
                }
                if !lane.advance(io, job)? {
                    busy = true;
                    break;
                }
                lane.busy = false;
            }
        }
        Ok(!busy && self.next.0 == schedule.stages.len())
    }

    /// Offers a piece that UCX has in hand to the receives.
    pub fn deliver(&mut self, from: PeerId, arrivals: u64, header: &Header, payload: &[u8]) -> bool {
        let Some(job) = &self.job else { return false };
        self.lanes
            .iter_mut()
            .flat_map(|lane| &mut lane.receives)
            .any(|it| it.deliver(job, from, arrivals, header, payload))
    }

    /// Gives up. True once nothing can touch the buffers; until then, call it again.
    #[cold]
    pub fn stop(&mut self, io: &mut Io) -> bool {
        for lane in &mut self.lanes {
            lane.sends.retain_mut(|send| !send.stop(io));
            lane.receives.retain_mut(|receive| !receive.stop(io));
            lane.busy = false;
        }
        self.awaited().next().is_none()
    }

    /// Lets go of the job, which has ended.
    #[inline(always)]
    pub fn end(&mut self, io: &mut Io) {
        self.job = None;
        for lane in self.lanes.iter_mut().filter(|lane| lane.scratch.len() > OWN_SCRATCH) {
            io.return_scratch(std::mem::take(&mut lane.scratch));
        }
    }

    pub fn awaited(&self) -> impl Iterator<Item = Awaited> {
        self.lanes.iter().flat_map(|lane| {
            let sends = lane.sends.iter().map(|it| (it.rank, it.peer, it.is_transferring()));
            let receives = lane.receives.iter().map(|it| (it.rank, it.peer, it.is_transferring()));
            sends.chain(receives).map(|(rank, peer, transferring)| Awaited { rank, peer, transferring })
        })
    }
}
