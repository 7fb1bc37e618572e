//! A rank's schedule, reduced to what takes time. A large team's must all fit in memory at once.

use crate::{Link, Machine, Operand, Plan, Rank, Schedule, Step, Topology};

/// One end of a message.
#[derive(Clone, Copy)]
pub struct Transfer {
    pub bytes: usize,
    pub peer: Rank,
    pub ordinal: u16,
    pub kind: Kind,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Kind {
    /// A send within the host, of bytes that are not yet staged.
    Stage,
    /// A send within the host, of the bytes that were staged last.
    Share,
    /// A send to another host.
    Inject,
    Receive,
}

/// Processor times are in nanoseconds.
#[derive(Clone, Copy, Default)]
pub struct Round {
    /// Just past its last transfer.
    pub end: u32,
    /// Work that needs no message.
    pub own_work: f32,
    /// The work of receiving all its messages, and that of the last one alone.
    pub receive_work: f32,
    pub last_receive_work: f32,
}

pub struct Stage {
    pub first: usize,
    pub segments: usize,
    pub rounds: Box<[Round]>,
    transfers: Box<[Transfer]>,
}

pub struct Program {
    pub stages: Box<[Stage]>,
    pub depth: usize,
}

impl Program {
    pub fn new(schedule: &Schedule, rank: Rank, topology: &Topology, machine: &Machine) -> Self {
        let host = topology.host_of(rank);
        let stages = schedule.stages.iter().map(|stage| {
            let (rounds, transfers) = summarize(&stage.plan, machine, |peer| topology.host_of(peer) == host);
            Stage {
                first: stage.first,
                segments: stage.segments,
                rounds: rounds.into(),
                transfers: transfers.into(),
            }
        });
        Self { stages: stages.collect(), depth: schedule.depth }
    }
}

impl Stage {
    pub fn transfers(&self, round: usize) -> &[Transfer] {
        let start = round.checked_sub(1).map_or(0, |before| self.rounds[before].end);
        &self.transfers[start as usize..self.rounds[round].end as usize]
    }
}

fn summarize(plan: &Plan, machine: &Machine, is_local: impl Fn(Rank) -> bool) -> (Vec<Round>, Vec<Transfer>) {
    let (mut rounds, mut transfers, mut start) = (Vec::new(), Vec::new(), 0);
    let transfer =
        |link: &Link, bytes, kind| Transfer { bytes, peer: link.rank, ordinal: link.ordinal, kind };
    for &end in &plan.rounds {
        let mut round = Round::default();
        for step in &plan.steps[start..end as usize] {
            let mut receive = |link: &Link, bytes: usize, adding: f64| {
                let taking = if is_local(link.rank) {
                    machine.local_receive(bytes as f64)
                } else {
                    machine.between.overhead
                };
                round.last_receive_work = (taking + adding) as f32;
                round.receive_work += round.last_receive_work;
                transfers.push(transfer(link, bytes, Kind::Receive));
            };
            let copied = match step {
                Step::Send { from, to } => {
                    let mut local = Kind::Stage;
                    for link in plan.receivers(to) {
                        let kind = if is_local(link.rank) {
                            std::mem::replace(&mut local, Kind::Share)
                        } else {
                            Kind::Inject
                        };
                        transfers.push(transfer(link, from.len, kind));
                    }
                    0
                }
                Step::Recv { into, from } => {
                    receive(from, into.len, 0.0);
                    0
                }
                Step::Reduce { into, operands } => {
                    let (adding, mut additions) =
                        (into.len as f64 * machine.reduce, operands.len() as f64 - 1.0);
                    for operand in plan.operands_of(operands) {
                        if let Operand::Remote(link) = operand {
                            receive(link, into.len, adding * additions.min(1.0));
                            additions = (additions - 1.0).max(0.0);
                        }
                    }
                    round.own_work += (adding * additions) as f32;
                    0
                }
                Step::Label { into: span, .. } | Step::Expect { label: span, .. } => span.len,
                Step::Copy { from, repeat, .. } => from.len * repeat,
                Step::Widen { into: span, .. } | Step::Narrow { from: span, .. } | Step::Average { span } => {
                    span.len
                }
            };
            round.own_work += (copied as f64 * machine.copy) as f32;
        }
        rounds.push(Round { end: transfers.len() as u32, ..round });
        start = end as usize;
    }
    (rounds, transfers)
}
