//! The short way through a small plan within a host: no task, and nothing written down.
//!
//! A sprint takes the plan's steps one at a time, which is one of the orders that a plan allows. Each step
//! is done whole or not at all. At the first that cannot be done now, a task takes over from there.

use std::mem::MaybeUninit;
use std::{ptr, slice};

use allhands_algorithms::{Link, Operand, Plan, Schedule, Span, Step};
use allhands_tl_shm::{self as shm, Body, CHUNK, LinkId, Staged};

use super::cache::Compiled;
use super::io::Io;
use super::peers::{OVERHEAD, PeerId, Peers, Route};
use super::run::OWN_SCRATCH;
use crate::wire::{Header, Key};
use crate::{Operation, faults};

/// A rank that only sends cuts longer messages up, so that the receiver reads while it writes.
const ONE_WAY_LIMIT: usize = 4096;
/// The most steps in a sprint, which bounds the work of compiling one.
const MOST_STRIDES: usize = 128;
const MOST_OPERANDS: usize = 32;

/// How often a message is looked for before giving up on having it at once: about a microsecond.
pub(super) const LOOKS: u32 = 1024;

/// How long a sprint waits for its messages before a task takes over.
#[derive(Clone, Copy)]
pub(super) struct Patience {
    looks: u32,
    yields: u32,
}

impl Patience {
    /// The caller or other tasks have things to do.
    pub const NONE: Self = Self { looks: 1, yields: 0 };
    pub const SPINNING: Self = Self { looks: LOOKS, yields: 0 };
    /// The peer needs this core. Code runs cold after a switch, so it pays to come back to so little of it.
    pub const YIELDING: Self = Self { looks: 1, yields: 16 };
}

/// A place in a plan.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) struct Position {
    pub round: u32,
    /// Within the round.
    pub step: u32,
    /// How many of that step's receivers have their message.
    pub sent: u32,
}

/// One end of a message, with the way to the other.
#[derive(Clone, Copy)]
struct End {
    peer: PeerId,
    link: LinkId,
    tag: u32,
}

#[derive(Clone, Copy)]
enum Source {
    Local(Span),
    Remote(End),
}

#[derive(Clone, Copy)]
enum Stride {
    Send { from: Span, to: End, alone: bool },
    Recv { into: Span, from: End },
    Reduce { into: Span, first: u32, end: u32 },
    Copy { from: Span, into: Span },
    Stop,
}

#[derive(Default)]
pub(super) struct Sprint {
    strides: Vec<(Stride, Position)>,
    sources: Vec<Source>,
    scratch: usize,
}

impl Sprint {
    /// Resolves as many of a schedule's first steps as are small and local.
    pub fn compile(
        &mut self,
        schedule: &Schedule,
        has_kernel: bool,
        crowded: bool,
        members: &[PeerId],
        peers: &Peers,
    ) {
        self.strides.clear();
        self.sources.clear();
        self.scratch = 0;
        let stop = match &schedule.stages[..] {
            [] => None,
            [stage] if stage.segments == 1 && stage.plan.scratch <= OWN_SCRATCH => {
                self.scratch = stage.plan.scratch;
                let end = |link: Link| {
                    let (peer, tag) =
                        (members[link.rank as usize], (stage.first as u32) << 16 | u32::from(link.ordinal));
                    if let Route::Shm(link) = peers[peer].route {
                        Some(End { peer, link, tag })
                    } else {
                        None
                    }
                };
                self.resolve(&stage.plan, has_kernel, if crowded { CHUNK } else { ONE_WAY_LIMIT }, end).err()
            }
            _ => Some(Position::default()),
        };
        self.strides.extend(stop.map(|at| (Stride::Stop, at)));
    }

    fn resolve(
        &mut self,
        plan: &Plan,
        has_kernel: bool,
        one_way_limit: usize,
        end: impl Fn(Link) -> Option<End>,
    ) -> Result<(), Position> {
        let mut start = 0;
        for (round, &stop) in plan.rounds.iter().enumerate() {
            let steps = &plan.steps[std::mem::replace(&mut start, stop as usize)..stop as usize];
            let two_way = steps.iter().any(|step| matches!(step, Step::Recv { .. } | Step::Reduce { .. }));
            for (index, step) in steps.iter().enumerate() {
                let at = Position { round: round as u32, step: index as u32, sent: 0 };
                let stride = match *step {
                    _ if self.strides.len() > MOST_STRIDES => return Err(at),
                    Step::Send { from, ref to }
                        if from.len <= if two_way { CHUNK } else { one_way_limit } =>
                    {
                        for (sent, link) in to.clone().enumerate() {
                            let at = Position { sent: sent as u32, ..at };
                            self.strides.push((
                                Stride::Send {
                                    from,
                                    to: end(plan.links[link as usize]).ok_or(at)?,
                                    alone: to.len() == 1,
                                },
                                at,
                            ));
                        }
                        continue;
                    }
                    Step::Recv { into, from } if into.len <= CHUNK => {
                        Stride::Recv { into, from: end(from).ok_or(at)? }
                    }
                    Step::Reduce { into, ref operands }
                        if into.len <= CHUNK && has_kernel && operands.len() <= MOST_OPERANDS =>
                    {
                        let first = self.sources.len() as u32;
                        for operand in operands.clone() {
                            self.sources.push(match plan.operands[operand as usize] {
                                Operand::Local(span) => Source::Local(span),
                                Operand::Remote(link) => Source::Remote(end(link).ok_or(at)?),
                            });
                        }
                        Stride::Reduce { into, first, end: self.sources.len() as u32 }
                    }
                    Step::Copy { from, into, repeat: 1, .. } if from.len <= CHUNK => {
                        Stride::Copy { from, into }
                    }
                    _ => return Err(at),
                };
                self.strides.push((stride, at));
            }
        }
        Ok(())
    }
}

/// Runs a plan's sprint. Returns where a task must go on, with `io.sprint_scratch` as its scratch.
///
/// # Safety
/// The operation is the one that the plan was compiled for, and its buffers are valid.
#[inline(always)]
pub(super) unsafe fn run(
    io: &mut Io,
    plan: &Compiled,
    key: Key,
    operation: &Operation,
    mut patience: Patience,
) -> Option<Position> {
    let sprint = &plan.sprint;
    io.sprint_scratch.grow_to(sprint.scratch);
    let bases = [operation.input.cast_mut(), operation.output, io.sprint_scratch.as_mut_ptr()];
    let at = |span: Span| bases[span.buffer as usize].wrapping_add(span.offset);
    let header = |end: End, len: usize| Header::data(Key { tag: end.tag, ..key }, plan.signature, len);
    let Some(shm) = &mut io.shm else { return sprint.strides.first().map(|_| Position::default()) };
    let (peers, mut staged) = (&mut io.peers, Staged::default());

    // All unsafe code here has one reason: the verifier proves that a plan's spans lie within its buffers and
    // do not conflict, and a payload is used only if it has its span's length. No empty span is touched.
    for &(ref stride, position) in &sprint.strides {
        match *stride {
            Stride::Send { from, to, alone } => {
                let peer = &mut peers[to.peer];
                let payload = match from.len {
                    0 => &[],
                    // SAFETY: see above.
                    len => unsafe { slice::from_raw_parts(at(from), len) },
                };
                if position.sent == 0 {
                    staged = Staged::default();
                }
                if peer.credit <= 0
                    || peer.gone.is_some()
                    || faults::holds(to.peer)
                    || !shm.send(to.link, &header(to, from.len), payload, (!alone).then_some(&mut staged))
                {
                    return Some(position);
                }
                peer.credit -= (from.len + OVERHEAD) as isize;
                io.counts.shm_messages += 1;
                faults::reach("message sent");
            }
            Stride::Recv { into, from } => {
                let Some(payload) =
                    arrival(shm, peers, from, &header(from, into.len), into.len, &mut patience)
                else {
                    return Some(position);
                };
                // SAFETY: see above.
                unsafe { shm::copy(payload, at(into), into.len) };
                shm.pop(from.link);
                peers.consumed(from.peer, into.len);
            }
            Stride::Reduce { into, first, end } => {
                let (sources, Some(kernel)) = (&sprint.sources[first as usize..end as usize], plan.kernel)
                else {
                    return Some(position);
                };
                // Nothing is written before all operands are there. They stay until they are popped.
                let mut operands = [const { MaybeUninit::uninit() }; MOST_OPERANDS];
                for (source, operand) in sources.iter().zip(&mut operands) {
                    operand.write(match *source {
                        Source::Local(span) => at(span).cast_const(),
                        Source::Remote(from) => {
                            match arrival(shm, peers, from, &header(from, into.len), into.len, &mut patience)
                            {
                                Some(payload) => payload,
                                None => return Some(position),
                            }
                        }
                    });
                }
                // SAFETY: see above; and there are as many operands as sources, which is at least two.
                unsafe {
                    let mut left = operands[0].assume_init();
                    for right in operands[1..sources.len()].iter().filter(|_| into.len > 0) {
                        kernel.combine(at(into), left, right.assume_init(), into.len);
                        left = at(into);
                    }
                }
                for source in sources {
                    if let Source::Remote(from) = source {
                        shm.pop(from.link);
                        peers.consumed(from.peer, into.len);
                    }
                }
            }
            // SAFETY: see above. Foreign callers may pass one buffer as input and output, which `copy` tolerates.
            Stride::Copy { from, into } if from.len > 0 => unsafe { ptr::copy(at(from), at(into), from.len) },
            Stride::Copy { .. } => {}
            Stride::Stop => return Some(position),
        }
    }
    shm.prime();
    None
}

/// The payload of a whole message with this very header, if it is or soon becomes the peer's next.
#[inline(always)]
fn arrival(
    shm: &shm::Transport,
    peers: &Peers,
    from: End,
    header: &shm::Header,
    len: usize,
    patience: &mut Patience,
) -> Option<*const u8> {
    if !peers[from.peer].early.is_empty() {
        return None;
    }
    while !shm.look(from.link, &mut patience.looks, len) {
        patience.yields = patience.yields.checked_sub(1)?;
        std::thread::yield_now();
    }
    match shm.peek(from.link)? {
        (found, Body::Bytes(payload)) if Header::same(found, header) && payload.len() == len => {
            Some(payload.as_ptr())
        }
        _ => None,
    }
}
