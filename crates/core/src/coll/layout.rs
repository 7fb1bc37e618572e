//! Rewrites a schedule so that each segment works on packed host copies of the device bytes that it touches. Only
//! offsets change, so the messages and the order of the reductions stay the same.

use std::ops::Range;

use allhands_algorithms::{Buffer, Operand, Plan, Schedule, Span, Stage, Step};
use allhands_cuda::Piece;
use rangemap::RangeSet;

/// Where one segment's bytes of a device buffer lie in a chunk.
#[derive(Default, Debug, PartialEq)]
pub(super) struct Layout {
    pub size: usize,
    /// What the segment reads before it has written it.
    pub loads: Vec<Piece>,
    pub stores: Vec<Piece>,
}

/// Returns the schedule, with strides of zero, and for each stage the layouts of the input and the output.
pub(super) fn pack(schedule: &Schedule, on_device: [bool; 2]) -> (Schedule, Vec<[Layout; 2]>) {
    let pack_stage = |stage: &Stage| {
        let mut plan = with_single_copies(&stage.plan);
        let layouts = [Buffer::Input, Buffer::Output].map(|buffer| {
            if on_device[buffer as usize] { pack_buffer(&mut plan, buffer) } else { Layout::default() }
        });
        (Stage { plan, stride: 0, ..*stage }, layouts)
    };
    let (stages, layouts) = schedule.stages.iter().map(pack_stage).unzip();
    (Schedule { stages, depth: schedule.depth }, layouts)
}

/// The steps of each round.
pub(super) fn rounds(plan: &Plan) -> impl Iterator<Item = Range<usize>> + use<'_> {
    plan.rounds.iter().scan(0, |start, &end| Some(std::mem::replace(start, end as usize)..end as usize))
}

/// The source and destination of each run of a copy. Other steps have none.
pub(super) fn runs(step: &Step) -> impl Iterator<Item = (Span, Span)> + use<> {
    let copy = match *step {
        Step::Copy { from, into, repeat, from_stride, into_stride } => Some((0..repeat).map(move |run| {
            let shifted = |span: Span, stride| Span { offset: span.offset + run * stride, ..span };
            (shifted(from, from_stride), shifted(into, into_stride))
        })),
        _ => None,
    };
    copy.into_iter().flatten()
}

/// Packing changes the distances between a copy's runs, so each becomes a step.
fn with_single_copies(plan: &Plan) -> Plan {
    let (mut steps, mut ends) = (Vec::new(), Vec::new());
    for round in rounds(plan) {
        for step in &plan.steps[round] {
            let single = |(from, into)| Step::Copy { from, into, repeat: 1, from_stride: 0, into_stride: 0 };
            match step {
                Step::Copy { .. } => steps.extend(runs(step).map(single)),
                _ => steps.push(step.clone()),
            }
        }
        ends.push(steps.len() as u32);
    }
    Plan { steps, rounds: ends, links: plan.links.clone(), operands: plan.operands.clone(), ..*plan }
}

/// Calls `visit` with each span of these steps, and whether it is written. A span may come as read and as written.
fn visit_spans(steps: &mut [Step], operands: &mut [Operand], mut visit: impl FnMut(&mut Span, bool)) {
    for step in steps {
        match step {
            Step::Send { from, .. } | Step::Expect { label: from, .. } => visit(from, false),
            Step::Recv { into, .. } | Step::Label { into, .. } => visit(into, true),
            Step::Reduce { into, operands: range } => {
                for operand in &mut operands[range.start as usize..range.end as usize] {
                    if let Operand::Local(span) = operand {
                        visit(span, false);
                    }
                }
                visit(into, true);
            }
            Step::Copy { from, into, .. } | Step::Widen { from, into } | Step::Narrow { from, into } => {
                visit(from, false);
                visit(into, true);
            }
            Step::Average { span } => {
                visit(&mut span.clone(), false);
                visit(span, true);
            }
        }
    }
}

fn pack_buffer(plan: &mut Plan, buffer: Buffer) -> Layout {
    let (mut loaded, mut written) = (RangeSet::new(), RangeSet::new());
    for round in rounds(plan).collect::<Vec<_>>() {
        let mut written_now = Vec::new();
        visit_spans(&mut plan.steps[round], &mut plan.operands, |span, is_written| {
            let range = span.offset..span.offset + span.len;
            match is_written {
                _ if span.buffer != buffer || span.len == 0 => {}
                true => written_now.push(range),
                false => loaded.extend(written.gaps(&range)),
            }
        });
        written.extend(written_now);
    }
    let mut size = 0;
    let place = |range: Range<usize>| {
        let piece = Piece { in_buffer: range.start, in_chunk: size, len: range.len() };
        size += range.len();
        piece
    };
    let touched: RangeSet<usize> = loaded.iter().chain(written.iter()).cloned().collect();
    let packed: Vec<Piece> = touched.into_iter().map(place).collect();
    let in_chunk = |offset: usize| {
        let piece = packed[packed.partition_point(|it| it.in_buffer <= offset) - 1];
        piece.in_chunk + (offset - piece.in_buffer)
    };
    visit_spans(&mut plan.steps, &mut plan.operands, |span, _| {
        if span.buffer == buffer {
            span.offset = if span.len == 0 { 0 } else { in_chunk(span.offset) };
        }
    });
    let pieces = |ranges: RangeSet<usize>| {
        let piece =
            |it: Range<usize>| Piece { in_buffer: it.start, in_chunk: in_chunk(it.start), len: it.len() };
        ranges.into_iter().map(piece).collect()
    };
    Layout { size, loads: pieces(loaded), stores: pieces(written) }
}
