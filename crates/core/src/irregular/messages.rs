//! The plan for a list of sends and receives: it packs the strided blocks, runs all messages at once, and unpacks.

use allhands_algorithms::{Buffer, Extent, Link, Plan, Rank, Span, Step};

use super::strided::Runs;
use crate::Map;
use crate::buffer::{RawBuf, RawBufMut};
use crate::call::Phase;
use crate::coll::{Outcome, Steps, Work};

/// The rank at the other end, and the bytes at this one.
pub(super) type Message = (usize, Runs);

/// The n-th send from one rank to another matches that rank's n-th receive from it. The sends are read from
/// `source`, and the receives are written to the output.
pub(super) fn plan(
    own: usize,
    source: Buffer,
    sends: &[Message],
    receives: &[Message],
) -> Result<Plan, String> {
    let mut plan = Plan::default();
    let (mut packing, mut moving, mut unpacking) = (Vec::new(), Vec::new(), Vec::new());
    let mut place = |buffer, runs: &Runs| match runs.contiguous() {
        Some(offset) => Span { buffer, offset, len: runs.total() },
        None => {
            plan.scratch += runs.total();
            Span { buffer: Buffer::Scratch, offset: plan.scratch - runs.total(), len: runs.total() }
        }
    };
    let (mut ordinals, mut to_self) = (Map::default(), Vec::new());
    for (rank, runs) in sends {
        let from = place(source, runs);
        if from.buffer == Buffer::Scratch {
            packing.extend(rows(source, runs, from).map(Row::pack));
        }
        if *rank == own {
            to_self.push(from);
        } else {
            plan.links.push(link(&mut ordinals, *rank)?);
            moving.push(Step::Send { from, to: plan.links.len() as u32 - 1..plan.links.len() as u32 });
        }
    }
    let (mut ordinals, mut from_self) = (Map::default(), to_self.into_iter());
    for (rank, runs) in receives {
        if *rank == own {
            let (sent, expected) = (from_self.next(), runs.total());
            let Some(packed) = sent.filter(|sent| sent.len == expected) else {
                let sent = sent.map_or(0, |sent| sent.len);
                return Err(format!("this rank sends {sent} bytes to itself where it expects {expected}"));
            };
            unpacking.extend(rows(Buffer::Output, runs, packed).map(Row::unpack));
            continue;
        }
        let into = place(Buffer::Output, runs);
        moving.push(Step::Recv { into, from: link(&mut ordinals, *rank)? });
        if into.buffer == Buffer::Scratch {
            unpacking.extend(rows(Buffer::Output, runs, into).map(Row::unpack));
        }
    }
    for round in [packing, moving, unpacking].into_iter().filter(|round| !round.is_empty()) {
        plan.steps.extend(round);
        plan.rounds.push(plan.steps.len() as u32);
    }
    Ok(plan)
}

/// The next link with a rank. `ordinals` counts those that there are.
fn link(ordinals: &mut Map<usize, usize>, rank: usize) -> Result<Link, String> {
    let count = ordinals.entry(rank).or_default();
    let ordinal =
        u16::try_from(*count).map_err(|_| format!("rank {rank} is listed more than {count} times"))?;
    *count += 1;
    Ok(Link { rank: rank as Rank, ordinal })
}

/// A row of runs, and the place where they follow each other.
struct Row {
    spread: Span,
    packed: Span,
    repeat: usize,
    stride: usize,
}

fn rows(buffer: Buffer, runs: &Runs, packed: Span) -> impl Iterator<Item = Row> {
    let (len, (repeat, stride, starts)) = (runs.len, runs.rows());
    starts.into_iter().enumerate().map(move |(row, offset)| Row {
        spread: Span { buffer, offset, len },
        packed: Span { offset: packed.offset + row * repeat * len, len, ..packed },
        repeat,
        stride,
    })
}

impl Row {
    fn pack(self) -> Step {
        let Self { spread, packed, repeat, stride } = self;
        Step::Copy { from: spread, into: packed, repeat, from_stride: stride, into_stride: packed.len }
    }

    fn unpack(self) -> Step {
        let Self { spread, packed, repeat, stride } = self;
        Step::Copy { from: packed, into: spread, repeat, from_stride: packed.len, into_stride: stride }
    }
}

impl Steps {
    /// Sends blocks of the input and receives blocks of the output, all at once. Empty ones are left out.
    pub(super) async fn exchange(
        &self,
        phase: Phase,
        (input, sends): (RawBuf<'static>, impl Iterator<Item = (usize, Extent)>),
        (output, receives): (RawBufMut, impl Iterator<Item = (usize, Extent)>),
    ) -> Outcome {
        let message = |(rank, block): (usize, Extent)| {
            (block.len > 0).then(|| (rank, Runs::one(block.offset, block.len)))
        };
        let (sends, receives): (Vec<_>, Vec<_>) =
            (sends.filter_map(message).collect(), receives.filter_map(message).collect());
        if !sends.is_empty() || !receives.is_empty() {
            let plan = plan(self.rank, Buffer::Input, &sends, &receives)?;
            self.run(phase, Work::Plan(plan), input, output).await;
        }
        Ok(())
    }
}
