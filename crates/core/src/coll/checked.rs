//! Checks a schedule against its call's buffers once, when it is built.
//!
//! The algorithms are safe code, and the verifier proves them right for many shapes. This check makes sure that a
//! mistake which it has missed gives an error, and cannot corrupt memory.

use std::ops::{Deref, Range};

use allhands_algorithms::{Buffer, LABEL, Link, Operand, Plan, Schedule, Span, Stage, Step};

/// What a schedule must stay within.
#[derive(Clone, Copy)]
pub(super) struct Limits {
    pub input: usize,
    pub output: usize,
    pub ranks: usize,
    /// The bytes in an element that is reduced, or zero if the call has no reduction.
    pub element: usize,
    /// Whether that reduction is a kernel, which can also convert and average.
    pub has_kernel: bool,
}

/// A schedule whose every step stays within its buffers, writes no input, and reduces only whole elements.
#[derive(Default)]
pub(super) struct Checked(Schedule);

impl Deref for Checked {
    type Target = Schedule;

    #[inline(always)]
    fn deref(&self) -> &Schedule {
        &self.0
    }
}

type Verdict = Result<(), &'static str>;

fn ensure(holds: bool, otherwise: &'static str) -> Verdict {
    holds.then_some(()).ok_or(otherwise)
}

fn are_apart(a: Span, b: Span) -> bool {
    a.buffer != b.buffer
        || a.len == 0
        || b.len == 0
        || a.offset + a.len <= b.offset
        || b.offset + b.len <= a.offset
}

fn list<'a, T>(all: &'a [T], range: &Range<u32>) -> Result<&'a [T], &'static str> {
    all.get(range.start as usize..range.end as usize).ok_or("names a link or an operand that does not exist")
}

impl Checked {
    /// The error completes the sentence "The plan ...".
    pub fn new(schedule: Schedule, limits: Limits) -> Result<Self, &'static str> {
        ensure(schedule.depth > 0, "runs no segments")?;
        for stage in &schedule.stages {
            let Plan { steps, rounds, .. } = &stage.plan;
            let is_ordered =
                rounds.is_sorted() && rounds.last().is_none_or(|&end| end as usize <= steps.len());
            ensure(stage.segments > 0 && is_ordered, "has rounds that are out of order")?;
            steps.iter().try_for_each(|step| Check { stage, limits }.step(step))?;
        }
        Ok(Self(schedule))
    }

    pub fn into_inner(self) -> Schedule {
        self.0
    }
}

#[derive(Clone, Copy)]
struct Check<'a> {
    stage: &'a Stage,
    limits: Limits,
}

impl Check<'_> {
    fn step(self, step: &Step) -> Verdict {
        let plan = &self.stage.plan;
        match *step {
            Step::Send { from, ref to } => {
                self.read(from)?;
                list(&plan.links, to)?.iter().try_for_each(|&link| self.link(link))
            }
            Step::Recv { into, from } => self.write(into).and(self.link(from)),
            Step::Reduce { into, ref operands } => {
                let operands = list(&plan.operands, operands)?;
                self.write(into)?;
                ensure(operands.len() >= 2 && self.is_whole(into), "reduces what is not whole elements")?;
                operands.iter().try_for_each(|operand| match *operand {
                    Operand::Remote(link) => self.link(link),
                    Operand::Local(span) => {
                        self.read(span)?;
                        ensure(
                            span.len == into.len && (span == into || are_apart(span, into)),
                            "reduces ranges that overlap or differ in length",
                        )
                    }
                })
            }
            Step::Copy { from, into, repeat, from_stride, into_stride } => {
                let last = |span: Span, stride: usize| Span {
                    offset: span.offset.saturating_add(stride.saturating_mul(repeat.saturating_sub(1))),
                    ..span
                };
                ensure(from.len == into.len, "copies between ranges that differ in length")?;
                self.read(last(from, from_stride)).and(self.write(last(into, into_stride)))
            }
            Step::Label { into, .. } => {
                self.write(into).and(ensure(into.len >= LABEL, "has no room for a label"))
            }
            Step::Expect { label, from, .. } => {
                self.read(label).and(self.link(Link { rank: from, ordinal: 0 }))?;
                ensure(label.len == LABEL, "has no room for a label")
            }
            Step::Widen { from, into } => self.convert(from, into, from, into),
            Step::Narrow { from, into } => self.convert(from, into, into, from),
            Step::Average { span } => self
                .write(span)
                .and(ensure(self.limits.has_kernel && self.is_whole(span), "averages what is not numbers")),
        }
    }

    fn convert(self, from: Span, into: Span, narrow: Span, wide: Span) -> Verdict {
        self.read(from).and(self.write(into))?;
        let fits =
            self.limits.has_kernel && self.is_whole(wide) && narrow.len.checked_mul(2) == Some(wide.len);
        ensure(fits && are_apart(from, into), "converts ranges that overlap or do not match")
    }

    fn is_whole(self, span: Span) -> bool {
        self.limits.element > 0 && span.len.is_multiple_of(self.limits.element)
    }

    fn link(self, link: Link) -> Verdict {
        ensure((link.rank as usize) < self.limits.ranks, "names a rank that is not in the team")
    }

    /// Checks the span where the stage's last segment has it.
    fn read(self, span: Span) -> Verdict {
        let shift = self.stage.stride.saturating_mul(self.stage.segments - 1);
        let (shift, len, otherwise) = match span.buffer {
            Buffer::Input => (shift, self.limits.input, "reaches past the input buffer"),
            Buffer::Output => (shift, self.limits.output, "reaches past the output buffer"),
            Buffer::Scratch => (0, self.stage.plan.scratch, "reaches past its scratch buffer"),
        };
        ensure(span.len <= len.saturating_sub(span.offset.saturating_add(shift)), otherwise)
    }

    fn write(self, span: Span) -> Verdict {
        self.read(span)
            .and(ensure(span.buffer != Buffer::Input || span.len == 0, "writes to the input buffer"))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn check(step: Step, segments: usize) -> Verdict {
        let span = |offset| Operand::Local(Span { buffer: Buffer::Output, offset, len: 8 });
        let (links, operands) = (vec![Link { rank: 1, ordinal: 0 }], vec![span(0), span(8), span(4)]);
        let plan = Plan { steps: vec![step], rounds: vec![1], links, operands, scratch: 8 };
        let schedule = Schedule { stages: vec![Stage { plan, first: 0, segments, stride: 16 }], depth: 1 };
        Checked::new(schedule, Limits { input: 16, output: 32, ranks: 2, element: 4, has_kernel: true })
            .map(drop)
    }

    #[test]
    fn a_plan_that_reaches_past_its_buffers_is_refused() {
        use Buffer::*;
        let span = |buffer, offset, len| Span { buffer, offset, len };
        let receive = |into, rank| Step::Recv { into, from: Link { rank, ordinal: 0 } };
        let copy = |repeat| Step::Copy {
            from: span(Input, 0, 4),
            into: span(Output, 0, 4),
            repeat,
            from_stride: 4,
            into_stride: 8,
        };
        let reduce = |len, operands| Step::Reduce { into: span(Output, 0, len), operands };
        for (step, segments, verdict) in [
            (receive(span(Output, 0, 32), 1), 1, Ok(())),
            (receive(span(Output, 1, 32), 1), 1, Err("reaches past the output buffer")),
            (receive(span(Output, usize::MAX, 2), 1), 1, Err("reaches past the output buffer")),
            (receive(span(Output, 0, 16), 1), 2, Ok(())),
            (receive(span(Output, 0, 16), 1), 3, Err("reaches past the output buffer")),
            (receive(span(Scratch, 0, 9), 1), 1, Err("reaches past its scratch buffer")),
            (receive(span(Input, 0, 4), 1), 1, Err("writes to the input buffer")),
            (receive(span(Output, 0, 4), 2), 1, Err("names a rank that is not in the team")),
            (Step::Send { from: span(Input, 8, 9), to: 0..1 }, 1, Err("reaches past the input buffer")),
            (
                Step::Send { from: span(Input, 0, 4), to: 0..2 },
                1,
                Err("names a link or an operand that does not exist"),
            ),
            (copy(4), 1, Ok(())),
            (copy(5), 1, Err("reaches past the input buffer")),
            (reduce(8, 0..2), 1, Ok(())),
            (reduce(8, 1..3), 1, Err("reduces ranges that overlap or differ in length")),
            (reduce(6, 0..2), 1, Err("reduces what is not whole elements")),
            (
                Step::Widen { from: span(Input, 0, 8), into: span(Scratch, 0, 8) },
                1,
                Err("converts ranges that overlap or do not match"),
            ),
        ] {
            assert_eq!(check(step.clone(), segments), verdict, "{step:?} in {segments} segments");
        }
    }
}
