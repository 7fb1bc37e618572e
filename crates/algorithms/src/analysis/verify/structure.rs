//! The checks that need only one rank's schedule.

use std::ops::Range;

use hashbrown::{HashMap, HashSet};

use super::Fault::{Conflict, ForbiddenWrite, Malformed};
use super::{Finding, ensure};
use crate::{Buffer, LABEL, Link, Operand, Plan, Rank, Schedule, Span, Step};

/// A read or a write. Those of one owner cannot race.
#[derive(Clone, Copy)]
struct Access {
    span: Span,
    writes: bool,
    owner: usize,
}

/// `writable` holds the sorted, separate ranges of the output that the rank may write.
pub fn check(schedule: &Schedule, rank: Rank, size: u32, writable: &[Range<usize>]) -> Result<(), Finding> {
    ensure(schedule.depth > 0, Malformed, || "the depth is zero".into())?;
    let (mut by_segment, mut owner) = (Vec::new(), 0);
    let mut numbered = HashSet::new();
    for stage in &schedule.stages {
        ensure(stage.segments > 0, Malformed, || "a stage has no segments".into())?;
        let [sent, received] = check_links(&stage.plan, rank, size)?;
        let outputs = check_rounds(&stage.plan)?;
        for segment in 0..stage.segments {
            // Messages are told apart by segment number, so two stages may share one only for different peers.
            let peers =
                sent.keys().map(|peer| (true, *peer)).chain(received.keys().map(|peer| (false, *peer)));
            for peer in peers.filter(|_| schedule.stages.len() > 1) {
                let number = stage.first + segment;
                ensure(numbered.insert((peer, number)), Malformed, || {
                    format!("segment {number} occurs twice")
                })?;
            }
            owner += 1;
            let shift = |span: Span| span.part(segment * stage.stride, span.len);
            by_segment.extend(outputs.iter().map(|access| Access {
                span: shift(access.span),
                owner,
                ..*access
            }));
        }
    }
    for span in by_segment.iter().filter(|access| access.writes).map(|access| access.span) {
        let range = writable.get(writable.partition_point(|range| range.end < span.end()));
        let is_allowed = range.is_some_and(|range| range.start <= span.offset);
        ensure(is_allowed, ForbiddenWrite, || format!("{span:?} is not part of the output"))?;
    }
    find_conflict(&mut by_segment, "segments")
}

/// Checks indices, peers and ordinals. Returns how many messages go to and come from each peer.
fn check_links(plan: &Plan, rank: Rank, size: u32) -> Result<[HashMap<Rank, u32>; 2], Finding> {
    let (mut sent, mut received) = (HashMap::new(), HashMap::new());
    let count = |counts: &mut HashMap<Rank, u32>, link: &Link| {
        let count = counts.entry(link.rank).or_default();
        *count += 1;
        let is_valid = link.rank != rank && link.rank < size && u32::from(link.ordinal) + 1 == *count;
        ensure(is_valid, Malformed, || format!("{link:?} names no peer, or is out of turn"))
    };
    let indices = |range: &Range<u32>| range.start as usize..range.end as usize;
    for step in &plan.steps {
        match step {
            Step::Send { to, .. } => {
                let links = plan.links.get(indices(to)).unwrap_or_default();
                let is_set = links.len() == 1
                    || links.iter().map(|link| link.rank).collect::<HashSet<_>>().len() == links.len().max(1);
                ensure(is_set, Malformed, || format!("{step:?} needs different receivers"))?;
                links.iter().try_for_each(|link| count(&mut sent, link))?;
            }
            Step::Recv { from, .. } => count(&mut received, from)?,
            Step::Reduce { operands, .. } => {
                let operands = plan.operands.get(indices(operands)).unwrap_or_default();
                ensure(operands.len() >= 2, Malformed, || format!("{step:?} needs two operands"))?;
                for operand in operands {
                    if let Operand::Remote(link) = operand {
                        count(&mut received, link)?;
                    }
                }
            }
            _ => {}
        }
    }
    Ok([sent, received])
}

/// Checks each round for conflicts and bounds. Returns all accesses to the output.
fn check_rounds(plan: &Plan) -> Result<Vec<Access>, Finding> {
    let covers = plan.rounds.last().map_or(0, |&end| end as usize) == plan.steps.len();
    let ascends = plan.rounds.first() != Some(&0) && plan.rounds.is_sorted_by(|a, b| a < b);
    ensure(covers && ascends, Malformed, || "the rounds do not divide the steps".into())?;

    let (mut outputs, mut accesses, mut start) = (Vec::new(), Vec::new(), 0);
    for &end in &plan.rounds {
        accesses.clear();
        for step in &plan.steps[start..end as usize] {
            for_each_access(plan, step, |span, writes| {
                accesses.extend((span.len > 0).then_some(Access { span, writes, owner: accesses.len() }));
            })?;
        }
        for &Access { span, writes, .. } in &accesses {
            ensure(span.buffer != Buffer::Input || !writes, ForbiddenWrite, || {
                format!("{span:?} is written")
            })?;
            let fits = span.buffer != Buffer::Scratch || span.end() <= plan.scratch;
            ensure(fits, Malformed, || format!("{span:?} lies beyond {} bytes of scratch", plan.scratch))?;
        }
        find_conflict(&mut accesses, "steps of one round")?;
        outputs.extend(accesses.iter().filter(|access| access.span.buffer == Buffer::Output));
        start = end as usize;
    }
    Ok(outputs)
}

/// Visits what a step reads (`false`) and writes (`true`), and checks that its lengths fit together.
fn for_each_access(plan: &Plan, step: &Step, mut visit: impl FnMut(Span, bool)) -> Result<(), Finding> {
    let mut fits = true;
    match *step {
        Step::Send { from, .. } => visit(from, false),
        Step::Recv { into, .. } | Step::Average { span: into } => visit(into, true),
        Step::Label { into, .. } => {
            fits = into.len >= LABEL;
            visit(into, true);
        }
        Step::Expect { label, .. } => {
            fits = label.len == LABEL;
            visit(label, false);
        }
        Step::Reduce { into, ref operands } => {
            visit(into, true);
            for (index, operand) in plan.operands_of(operands).iter().enumerate() {
                match *operand {
                    Operand::Local(span) if span != into || index >= 2 => {
                        fits &= span.len == into.len;
                        visit(span, false);
                    }
                    _ => {}
                }
            }
        }
        Step::Copy { from, into, repeat, from_stride, into_stride } => {
            fits = from.len == into.len;
            for run in 0..repeat {
                visit(from.part(run * from_stride, from.len), false);
                visit(into.part(run * into_stride, into.len), true);
            }
        }
        Step::Widen { from, into } | Step::Narrow { from, into } => {
            let (narrow, wide) = if matches!(step, Step::Widen { .. }) { (from, into) } else { (into, from) };
            fits = wide.len == 2 * narrow.len;
            visit(from, false);
            visit(into, true);
        }
    }
    ensure(fits, Malformed, || format!("the lengths in {step:?} do not fit together"))
}

/// Sweeps over the accesses by address, keeping those that are still open.
fn find_conflict(accesses: &mut [Access], who: &str) -> Result<(), Finding> {
    accesses.sort_unstable_by_key(|access| (access.span.buffer as u8, access.span.offset));
    let (mut reads, mut writes) = (Vec::<Access>::new(), Vec::new());
    for &access in &*accesses {
        for open in [&mut writes, &mut reads].into_iter().take(1 + usize::from(access.writes)) {
            open.retain(|other| other.span.overlaps(access.span));
            if let Some(other) = open.iter().find(|other| other.owner != access.owner) {
                return Err((Conflict, format!("two {who} race on {:?} and {:?}", other.span, access.span)));
            }
        }
        if access.writes { &mut writes } else { &mut reads }.push(access);
    }
    Ok(())
}
