//! Proves that all ranks' schedules together carry out a call.
//!
//! [`structure`] checks each schedule alone. [`run`] then executes them together on symbolic values, with no
//! buffering and one segment at a time. More buffering or more segments at once only let steps start sooner,
//! and steps that may overlap never conflict, so that run stands for all. [`contract`] says what each rank
//! starts with and must end with. Memory is tracked by ranges, so the length of a vector costs nothing.

mod contract;
mod memory;
mod run;
mod structure;
mod values;

use super::RankCall;
use crate::{Rank, Schedule};

/// The kinds of fault that the verifier finds.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fault {
    /// A schedule breaks the rules of its format.
    Malformed,
    /// Steps or segments that may run at once write what another touches.
    Conflict,
    /// A step writes the input, or bytes that are not part of the output.
    ForbiddenWrite,
    /// A step reads bytes that nobody has written.
    Unwritten,
    /// A send and its receive differ in length.
    LengthMismatch,
    /// A rank waits for ever: for a step that has no match, or in a cycle.
    Deadlock,
    /// An output holds the wrong data, or does not hold each contribution exactly once.
    WrongResult,
    /// Values are combined in an order that the call forbids, or differently on different ranks.
    WrongOrder,
    /// A rank may leave a barrier, fanin or fanout before one that it must wait for has entered.
    Unsynchronised,
}

/// A fault, and where it shows.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("rank {rank}: {fault:?}: {detail}")]
pub struct Violation {
    /// The rank at which it shows.
    pub rank: Rank,
    /// Its kind.
    pub fault: Fault,
    /// What is wrong.
    pub detail: String,
}

/// A violation whose rank the caller knows.
type Finding = (Fault, String);

fn at(rank: Rank) -> impl Fn(Finding) -> Violation {
    move |(fault, detail)| Violation { rank, fault, detail }
}

fn ensure(holds: bool, fault: Fault, detail: impl FnOnce() -> String) -> Result<(), Finding> {
    if holds { Ok(()) } else { Err((fault, detail())) }
}

/// Checks every rank's schedule against every rank's arguments, and returns the first violation.
///
/// # Panics
/// If the slices are empty or differ in length, or the calls' extents are not as [`Extents`](crate::Extents)
/// describes.
pub fn verify(calls: &[RankCall], schedules: &[Schedule]) -> Result<(), Violation> {
    assert!(!calls.is_empty() && calls.len() == schedules.len(), "every rank needs a call and a schedule");
    let contract = contract::Contract::new(calls);
    for (rank, schedule) in (0..).zip(schedules) {
        structure::check(schedule, rank, calls.len() as u32, &contract.writable(rank)).map_err(at(rank))?;
    }
    let mut values = values::Values::new(&calls[0].shape);
    let starts = (0..calls.len() as Rank).map(|rank| contract.start(rank, &mut values)).collect();
    let ends = run::run(schedules, starts, &mut values, contract.is_signal())?;
    contract.check(&ends, &mut values)
}
