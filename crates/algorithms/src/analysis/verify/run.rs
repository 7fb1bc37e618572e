//! Executes all schedules under the strictest transport that the engine may have: a message moves only while
//! its sender and all its receivers wait for it at once.

use std::ops::Range;

use hashbrown::HashMap;

use super::Fault::{Deadlock, LengthMismatch};
use super::memory::Memory;
use super::values::{Data, Expression, Piece, Values};
use super::{Finding, Violation, at, ensure};
use crate::{Buffer, LABEL, Link, Operand, Rank, Schedule, Span, Stage, Step};

/// What a rank ends with.
pub struct Outcome {
    pub memory: Memory,
    /// If asked for, a bit for each rank from which a chain of messages leads here.
    pub heard: Vec<u64>,
}

/// A sender, a receiver, a segment number and an ordinal.
type Message = (Rank, Rank, usize, u16);

#[derive(Default)]
struct Process {
    memory: Memory,
    stage: usize,
    segment: usize,
    /// The rounds of this segment that have started.
    rounds: usize,
    /// The steps of the running round, and how many of them have not ended.
    steps: Range<usize>,
    open: usize,
    /// For each of them: the receivers that a send still lacks, or a reduction's next operand and its sum.
    progress: Vec<(usize, Data)>,
    heard: Vec<u64>,
    /// `heard` as it was when the round began. The round's sends pass on only that, since they need not wait for its
    /// receives.
    heard_before: Vec<u64>,
}

struct Run<'a> {
    schedules: &'a [Schedule],
    values: &'a mut Values,
    processes: Vec<Process>,
    /// The step that waits at each end of a message.
    sends: HashMap<Message, usize>,
    receives: HashMap<Message, usize>,
    /// Sends whose receivers all wait, and ranks whose round has ended.
    ready: Vec<(Rank, usize)>,
    idle: Vec<Rank>,
}

pub fn run(
    schedules: &[Schedule],
    memories: Vec<Memory>,
    values: &mut Values,
    track_signals: bool,
) -> Result<Vec<Outcome>, Violation> {
    let size = schedules.len();
    let process = |(rank, memory): (usize, Memory)| {
        let mut heard = vec![0; if track_signals { size.div_ceil(64) } else { 0 }];
        if track_signals {
            heard[rank / 64] = 1 << (rank % 64);
        }
        Process { memory, heard, ..Process::default() }
    };
    let mut run = Run {
        schedules,
        values,
        processes: memories.into_iter().enumerate().map(process).collect(),
        sends: HashMap::new(),
        receives: HashMap::new(),
        ready: Vec::new(),
        idle: (0..size as Rank).collect(),
    };
    loop {
        if let Some((rank, step)) = run.ready.pop() {
            run.transfer(rank, step)?;
        } else if let Some(rank) = run.idle.pop() {
            run.start_round(rank).map_err(at(rank))?;
        } else {
            break;
        }
    }
    run.check_nobody_waits()?;
    Ok(run.processes.into_iter().map(|Process { memory, heard, .. }| Outcome { memory, heard }).collect())
}

impl<'a> Run<'a> {
    fn stage(&self, rank: Rank) -> &'a Stage {
        &self.schedules[rank as usize].stages[self.processes[rank as usize].stage]
    }

    /// A span as the rank's running segment means it.
    fn shifted(&self, rank: Rank, span: Span) -> Span {
        let shift = self.processes[rank as usize].segment * self.stage(rank).stride;
        if span.buffer == Buffer::Scratch { span } else { span.part(shift, span.len) }
    }

    fn read(&self, rank: Rank, span: Span) -> Result<Data, Finding> {
        self.processes[rank as usize].memory.read(self.shifted(rank, span))
    }

    fn write(&mut self, rank: Rank, span: Span, data: &Data) {
        let span = self.shifted(rank, span);
        self.processes[rank as usize].memory.write(span, data);
    }

    fn segment_number(&self, rank: Rank) -> usize {
        self.stage(rank).first + self.processes[rank as usize].segment
    }

    fn progress(&mut self, rank: Rank, step: usize) -> &mut (usize, Data) {
        let process = &mut self.processes[rank as usize];
        &mut process.progress[step - process.steps.start]
    }

    fn start_round(&mut self, rank: Rank) -> Result<(), Finding> {
        let process = &mut self.processes[rank as usize];
        let plan = loop {
            let Some(stage) = self.schedules[rank as usize].stages.get(process.stage) else { return Ok(()) };
            if process.rounds < stage.plan.rounds.len() {
                break &stage.plan;
            }
            process.memory.forget_scratch();
            (process.rounds, process.steps) = (0, 0..0);
            process.segment = (process.segment + 1) % stage.segments;
            process.stage += usize::from(process.segment == 0);
        };
        process.steps = process.steps.end..plan.rounds[process.rounds] as usize;
        process.rounds += 1;
        process.open = process.steps.len();
        process.progress.clear();
        process.progress.resize(process.open, Default::default());
        process.heard_before.clone_from(&process.heard);
        process.steps.clone().try_for_each(|step| self.start_step(rank, step))
    }

    fn start_step(&mut self, rank: Rank, step: usize) -> Result<(), Finding> {
        let plan = &self.stage(rank).plan;
        let mut convert = |from, into, operation: fn(u32) -> Expression, scale| {
            let data = self.read(rank, from)?;
            let data = self.values.map(data, operation, scale);
            self.write(rank, into, &data);
            self.end_step(rank);
            Ok(())
        };
        match plan.steps[step] {
            Step::Widen { from, into } => return convert(from, into, Expression::Widen, (2, 1)),
            Step::Narrow { from, into } => return convert(from, into, Expression::Narrow, (1, 2)),
            Step::Average { span } => return convert(span, span, Expression::Average, (1, 1)),
            Step::Reduce { .. } => return self.reduce(rank, step, None),
            Step::Recv { from, .. } => self.await_message(rank, step, from),
            Step::Send { ref to, .. } => {
                self.progress(rank, step).0 = to.len();
                for link in plan.receivers(to) {
                    let message = (rank, link.rank, self.segment_number(rank), link.ordinal);
                    self.sends.insert(message, step);
                    if self.receives.contains_key(&message) {
                        self.add_receiver(rank, step);
                    }
                }
            }
            Step::Label { into, length } => {
                let padding =
                    Piece { value: self.values.id(Expression::Padding), origin: 0, len: into.len - LABEL };
                let data = [padding, self.label(rank, length)].into_iter().filter(|it| it.len > 0).collect();
                self.write(rank, into, &data);
                self.end_step(rank);
            }
            Step::Expect { label, from, length } => {
                let detail = || format!("{label:?} does not say that rank {from} has sent {length} bytes");
                ensure(self.read(rank, label)?[..] == [self.label(from, length)], LengthMismatch, detail)?;
                self.end_step(rank);
            }
            Step::Copy { from, into, repeat, from_stride, into_stride } => {
                for run in 0..repeat {
                    let data = self.read(rank, from.part(run * from_stride, from.len))?;
                    self.write(rank, into.part(run * into_stride, into.len), &data);
                }
                self.end_step(rank);
            }
        }
        Ok(())
    }

    fn label(&mut self, writer: Rank, length: usize) -> Piece {
        Piece { value: self.values.id(Expression::Label(writer, length)), origin: 0, len: LABEL }
    }

    fn await_message(&mut self, rank: Rank, step: usize, from: Link) {
        let message = (from.rank, rank, self.segment_number(rank), from.ordinal);
        self.receives.insert(message, step);
        if let Some(&send) = self.sends.get(&message) {
            self.add_receiver(from.rank, send);
        }
    }

    /// Notes that one more receiver waits for this send.
    fn add_receiver(&mut self, sender: Rank, step: usize) {
        let lacking = &mut self.progress(sender, step).0;
        *lacking -= 1;
        if *lacking == 0 {
            self.ready.push((sender, step));
        }
    }

    fn transfer(&mut self, sender: Rank, step: usize) -> Result<(), Violation> {
        let plan = &self.stage(sender).plan;
        let Step::Send { from, ref to } = plan.steps[step] else { unreachable!("only sends become ready") };
        let data = self.read(sender, from).map_err(at(sender))?;
        let heard_before = self.processes[sender as usize].heard_before.clone();
        for &Link { rank, ordinal } in plan.receivers(to) {
            let message = (sender, rank, self.segment_number(sender), ordinal);
            self.sends.remove(&message);
            let step = self.receives.remove(&message).expect("every receiver of a ready send waits");
            self.processes[rank as usize]
                .heard
                .iter_mut()
                .zip(&heard_before)
                .for_each(|(heard, new)| *heard |= new);
            self.receive(rank, step, from.len, data.clone()).map_err(at(rank))?;
        }
        self.end_step(sender);
        Ok(())
    }

    fn receive(&mut self, rank: Rank, index: usize, len: usize, data: Data) -> Result<(), Finding> {
        let step = &self.stage(rank).plan.steps[index];
        let (Step::Recv { into, .. } | Step::Reduce { into, .. }) = *step else {
            unreachable!("only receives and reductions wait for messages")
        };
        ensure(into.len == len, LengthMismatch, || format!("{len} bytes arrive for {step:?}"))?;
        if matches!(step, Step::Reduce { .. }) {
            return self.reduce(rank, index, Some(data));
        }
        self.write(rank, into, &data);
        self.end_step(rank);
        Ok(())
    }

    /// Takes in operands, starting with one that has `arrived`, until it has to wait for a message.
    fn reduce(&mut self, rank: Rank, step: usize, mut arrived: Option<Data>) -> Result<(), Finding> {
        let plan = &self.stage(rank).plan;
        let Step::Reduce { into, ref operands } = plan.steps[step] else {
            unreachable!("called for reductions")
        };
        let (next, mut sum) = std::mem::take(self.progress(rank, step));
        for index in next..operands.len() {
            let data = match (arrived.take(), plan.operands[operands.start as usize + index]) {
                (Some(data), _) => data,
                (None, Operand::Local(span)) => self.read(rank, span)?,
                (None, Operand::Remote(link)) => {
                    *self.progress(rank, step) = (index, sum);
                    self.await_message(rank, step, link);
                    return Ok(());
                }
            };
            sum = if index == 0 { data } else { self.values.combine(&sum, &data)? };
        }
        self.write(rank, into, &sum);
        self.end_step(rank);
        Ok(())
    }

    fn end_step(&mut self, rank: Rank) {
        let process = &mut self.processes[rank as usize];
        process.open -= 1;
        if process.open == 0 {
            self.idle.push(rank);
        }
    }

    fn check_nobody_waits(&self) -> Result<(), Violation> {
        let sends = self.sends.keys().map(|&(from, to, segment, ordinal)| (from, "to", to, segment, ordinal));
        let receives =
            self.receives.keys().map(|&(from, to, segment, ordinal)| (to, "from", from, segment, ordinal));
        let Some((rank, direction, peer, segment, ordinal)) = sends.chain(receives).min() else {
            return Ok(());
        };
        Err(at(rank)((
            Deadlock,
            format!("message {ordinal} of segment {segment} {direction} rank {peer} never moves"),
        )))
    }
}
