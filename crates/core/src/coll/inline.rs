//! The inline path: a small plan within a host runs without a task and without an entry in any table.
//!
//! It takes the plan's steps one at a time, which is one of the orders that a plan allows. Each step is done whole
//! or not at all. At the first that cannot be done now, a task takes over from there.

use allhands_algorithms::{Link, Operand, Plan, Span, Step};
use allhands_transport::{self as transport, Payload, Staged};
use smallvec::SmallVec;

use super::cache::Compiled;
use super::checked::Checked;
use super::executor::{Buffers, combine};
use super::task::{OWN_SCRATCH, Position};
use crate::buffer::RawBuf;
use crate::channel::{Channel, OVERHEAD, PeerId};
use crate::fabric::Fabric;
use crate::fail_points;
use crate::teams::Team;
use crate::wire::{Header, Key, RawHeader};

/// The longest message on this path.
const LONGEST: usize = transport::IN_PLACE_PAYLOAD;
/// A rank that only sends cuts longer messages up, so that the receiver reads while it writes.
const LONGEST_ONE_WAY: usize = 4096;
/// The most inline steps, which bounds the work of compiling them.
const MAX_STEPS: usize = 128;
const MAX_OPERANDS: usize = 32;

/// How long a call waits for its messages before a task takes over.
#[derive(Clone, Copy)]
pub(crate) struct SpinBudget {
    pub polls: u32,
    yields: u32,
}

impl SpinBudget {
    /// No waiting, since the caller or other tasks have work.
    pub const NONE: Self = Self { polls: 1, yields: 0 };
    /// About a microsecond.
    pub const SPINNING: Self = Self { polls: 1024, yields: 0 };
    /// The peer needs this core. Caches are cold after a context switch, so yielding here is faster than in a task.
    pub const YIELDING: Self = Self { polls: 1, yields: 16 };
}

/// The peer of a message, its link, and the message's tag.
#[derive(Clone, Copy)]
struct End {
    peer: PeerId,
    link: transport::Link,
    tag: u32,
}

#[derive(Clone, Copy)]
enum Source {
    Local(Span),
    Remote(End),
}

#[derive(Clone, Copy)]
enum InlineStep {
    Send { from: Span, to: End, single_receiver: bool },
    Recv { into: Span, from: End },
    Reduce { into: Span, first: u32, end: u32 },
    Copy { from: Span, into: Span },
    Stop,
}

#[derive(Default)]
pub(super) struct InlinePlan {
    steps: Vec<(InlineStep, Position)>,
    sources: Vec<Source>,
    pub scratch: usize,
}

impl InlinePlan {
    /// Resolves as many of a schedule's first steps as are small and local.
    pub fn compile(&mut self, schedule: &Checked, has_kernel: bool, team: &Team, channel: &Channel) {
        self.steps.clear();
        self.sources.clear();
        self.scratch = 0;
        let stop = match &schedule.stages[..] {
            [] => None,
            [stage] if stage.segments == 1 && stage.plan.scratch <= OWN_SCRATCH => {
                self.scratch = stage.plan.scratch;
                let end = |link: Link| {
                    let (peer, tag) = (
                        team.members[link.rank as usize],
                        (stage.first as u32) << 16 | u32::from(link.ordinal),
                    );
                    Some(End { peer, link: channel[peer].route.local()?, tag })
                };
                let one_way_limit = if team.topology.is_oversubscribed() { LONGEST } else { LONGEST_ONE_WAY };
                self.resolve(&stage.plan, has_kernel, one_way_limit, end).err()
            }
            _ => Some(Position::default()),
        };
        self.steps.extend(stop.map(|at| (InlineStep::Stop, at)));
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
                let resolved = match *step {
                    _ if self.steps.len() > MAX_STEPS => return Err(at),
                    Step::Send { from, ref to }
                        if from.len <= if two_way { LONGEST } else { one_way_limit } =>
                    {
                        for (sent, link) in to.clone().enumerate() {
                            let at = Position { sent: sent as u32, ..at };
                            self.steps.push((
                                InlineStep::Send {
                                    from,
                                    to: end(plan.links[link as usize]).ok_or(at)?,
                                    single_receiver: to.len() == 1,
                                },
                                at,
                            ));
                        }
                        continue;
                    }
                    Step::Recv { into, from } if into.len <= LONGEST => {
                        InlineStep::Recv { into, from: end(from).ok_or(at)? }
                    }
                    Step::Reduce { into, ref operands }
                        if into.len <= LONGEST && has_kernel && operands.len() <= MAX_OPERANDS =>
                    {
                        let first = self.sources.len() as u32;
                        for operand in operands.clone() {
                            self.sources.push(match plan.operands[operand as usize] {
                                Operand::Local(span) => Source::Local(span),
                                Operand::Remote(link) => Source::Remote(end(link).ok_or(at)?),
                            });
                        }
                        InlineStep::Reduce { into, first, end: self.sources.len() as u32 }
                    }
                    Step::Copy { from, into, repeat: 1, .. } if from.len <= LONGEST => {
                        InlineStep::Copy { from, into }
                    }
                    _ => return Err(at),
                };
                self.steps.push((resolved, at));
            }
        }
        Ok(())
    }
}

/// Runs a plan's inline steps. Returns where a task must go on, with the same scratch.
#[inline(always)]
pub(super) fn run(
    channel: &mut Channel,
    fabric: &mut Fabric,
    plan: &Compiled,
    key: Key,
    buffers: &Buffers,
    budget: SpinBudget,
    yield_core: fn(),
) -> Option<Position> {
    let header = |end: End, len: usize| Header::data(Key { tag: end.tag, ..key }, plan.signature, len);
    let (mut staged, mut wait) = (Staged::default(), (budget, yield_core));
    for &(ref step, position) in &plan.inline.steps {
        match *step {
            InlineStep::Send { from, to, single_receiver } => {
                if position.sent == 0 {
                    staged = Staged::default();
                }
                let (peer, staged) = (&mut channel[to.peer], (!single_receiver).then_some(&mut staged));
                if peer.credit <= 0
                    || peer.gone().is_some()
                    || fail_points::holds(to.peer)
                    || !fabric.send_local(
                        to.link,
                        &header(to, from.len),
                        buffers.read(from).as_slice(),
                        staged,
                    )
                {
                    return Some(position);
                }
                peer.credit -= (from.len + OVERHEAD) as isize;
                fail_points::reach("message sent");
            }
            InlineStep::Recv { into, from } => {
                let Some(payload) =
                    arrival(channel, fabric, from, &header(from, into.len), into.len, &mut wait)
                else {
                    return Some(position);
                };
                buffers.write(into).write(0, payload);
                fabric.pop(from.link);
                channel.consumed(from.peer, into.len);
            }
            InlineStep::Reduce { into, first, end } => {
                let (sources, Some(kernel)) =
                    (&plan.inline.sources[first as usize..end as usize], plan.kernel)
                else {
                    return Some(position);
                };
                macro_rules! operand {
                    ($source:expr) => {
                        match *$source {
                            Source::Local(span) => buffers.read(span),
                            Source::Remote(from) => match arrival(
                                channel,
                                fabric,
                                from,
                                &header(from, into.len),
                                into.len,
                                &mut wait,
                            ) {
                                Some(payload) => RawBuf::from(payload),
                                None => return Some(position),
                            },
                        }
                    };
                }
                // Nothing is written before all operands are there. They stay until they are popped.
                let [first, second, rest @ ..] = sources else { return Some(position) };
                let (left, right, result) = (operand!(first), operand!(second), buffers.write(into));
                if rest.is_empty() {
                    combine(kernel, result, left, right);
                } else {
                    let mut later = SmallVec::<[RawBuf; MAX_OPERANDS]>::new();
                    for source in rest {
                        later.push(operand!(source));
                    }
                    combine(kernel, result, left, right);
                    later.iter().for_each(|&next| combine(kernel, result, result.as_const(), next));
                }
                for source in sources {
                    if let Source::Remote(from) = source {
                        fabric.pop(from.link);
                        channel.consumed(from.peer, into.len);
                    }
                }
            }
            InlineStep::Copy { from, into } => buffers.write(into).copy_from(buffers.read(from)),
            InlineStep::Stop => return Some(position),
        }
    }
    fabric.prefetch();
    None
}

/// The payload of a whole message with this very header, if it is or soon becomes the peer's next.
#[inline(always)]
fn arrival<'a>(
    channel: &Channel,
    fabric: &'a Fabric,
    from: End,
    header: &RawHeader,
    len: usize,
    (budget, yield_core): &mut (SpinBudget, fn()),
) -> Option<&'a [u8]> {
    if channel[from.peer].unexpected > 0 {
        return None;
    }
    while !fabric.look(from.link, &mut budget.polls, len) {
        budget.yields = budget.yields.checked_sub(1)?;
        yield_core();
    }
    match fabric.peek(from.link)? {
        (found, Payload::Eager(payload)) if Header::same(found, header) && payload.len() == len => {
            Some(payload)
        }
        _ => None,
    }
}
