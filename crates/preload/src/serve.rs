//! Runs a collective on a team or passes it to the MPI, and hands a failure to the error handler.

use std::ffi::c_int;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::Ordering::Relaxed;
use std::time::Instant;

use allhands_core::{Error, Operation, Team};
use allhands_frontend::{errors, print, report};

use crate::call::{Call, Failure};
use crate::channel::Members;
use crate::communicator::Communicator;
use crate::decode::Decoder;
use crate::mpi::{Handle, Mpi};
use crate::progress::Progress;
use crate::{Reason, Word, world};

/// A wait starts to progress the MPI only after this many idle polls, so that short waits never do.
const IDLE_POLLS: u32 = 64;
/// One in this many calls advances the MPI anyway: a program may loop on collectives until a message arrives.
const ADVANCE_EVERY: u32 = 64;

const REVOKED: &str = "the communicator was revoked";

enum Outcome {
    Served,
    PassOn(Reason),
    /// The code for the error handler.
    Failed(c_int),
    /// The MPI has raised this code on the communicator.
    Raised(c_int),
}

/// Serves the collective `name`, or has `pass_on` give it to the MPI.
///
/// # Safety
/// `comm` and what `decode` reads are the arguments of such a call by the program.
#[inline(always)]
pub unsafe fn collective(
    name: &'static str,
    comm: Word,
    is_large: bool,
    decode: impl FnOnce(Decoder) -> Result<Call, Reason>,
    pass_on: impl FnOnce() -> c_int,
) -> c_int {
    let Some(mpi) = Mpi::get() else { return pass_on() };
    // SAFETY: the program has passed this communicator.
    let comm = unsafe { mpi.handle(comm) };
    let start = report::may_be_wanted().then(Instant::now);
    // Error handlers and user operations run outside of this, since they may throw C++ exceptions.
    // SAFETY: `comm` is a live communicator, and `decode` reads the arguments of a call on it.
    let outcome = catch_unwind(AssertUnwindSafe(|| unsafe { attempt(name, mpi, comm, is_large, decode) }));
    match outcome.unwrap_or(Outcome::Failed(mpi.abi.errors.other)) {
        Outcome::Served => {
            start.inspect(|start| report::served(name, Some(start.elapsed())));
            0
        }
        Outcome::PassOn(reason) => timed(name, reason, start, pass_on),
        Outcome::Failed(code) => mpi.raise(comm, code),
        Outcome::Raised(code) => code,
    }
}

/// Gives the MPI a kind of call that is never served, and counts it for the report.
#[inline(always)]
pub fn unserved(name: &'static str, reason: Reason, pass_on: impl FnOnce() -> c_int) -> c_int {
    timed(name, reason, report::may_be_wanted().then(Instant::now), pass_on)
}

#[inline(always)]
fn timed(
    name: &'static str,
    reason: Reason,
    start: Option<Instant>,
    pass_on: impl FnOnce() -> c_int,
) -> c_int {
    let code = pass_on();
    start.inspect(|start| report::unserved(name, reason, Some(start.elapsed())));
    code
}

/// # Safety
/// As for [`collective`].
#[inline(always)]
unsafe fn attempt(
    name: &'static str,
    mpi: &'static Mpi,
    comm: Handle,
    is_large: bool,
    decode: impl FnOnce(Decoder) -> Result<Call, Reason>,
) -> Outcome {
    if world::is_finalized() {
        return Outcome::PassOn("MPI_Finalize has been called");
    }
    let mut hold = None;
    let state = Communicator::of(mpi, comm, &mut hold);
    let place = match state.place(mpi, comm) {
        Ok(place) => place,
        Err(reason) => return Outcome::PassOn(reason),
    };
    let call = match decode(Decoder { mpi, place, is_large }) {
        Ok(call) => call,
        Err(reason) => return Outcome::PassOn(reason),
    };
    if mpi.is_revoked(comm) {
        state.existing_team().inspect(|team| team.revoke(REVOKED));
        return Outcome::PassOn(REVOKED);
    }
    let members = Members { mpi, comm, place };
    let team = match state.team(members, if call.collective.is_vector() { 0 } else { call.bytes }) {
        Ok(Ok(team)) => team,
        Ok(Err(reason)) => return Outcome::PassOn(reason),
        Err(code) => return Outcome::Raised(code),
    };
    // SAFETY: the call was decoded from the program's arguments, whose buffers it has lent until we return.
    let result = unsafe {
        match call.direct() {
            Some(operation) => run(mpi, comm, team, &operation),
            None => call.stage(members, team, &|operation| run(mpi, comm, team, operation)),
        }
    };
    if let Err(failure) = result {
        return fail(name, mpi, state, team, failure);
    }
    let calls = state.served_calls.load(Relaxed).wrapping_add(1);
    state.served_calls.store(calls, Relaxed);
    if calls.is_multiple_of(ADVANCE_EVERY) {
        Progress::new(mpi).advance();
    }
    Outcome::Served
}

/// Runs the operation, and progresses the MPI while it waits.
///
/// # Safety
/// The operation's buffers are valid as it describes them.
#[inline(never)]
unsafe fn run(mpi: &Mpi, comm: Handle, team: &Team, operation: &Operation) -> Result<(), Failure> {
    let (mut progress, mut idle_polls) = (Progress::new(mpi), IDLE_POLLS);
    let idle = || {
        if idle_polls > 0 {
            return idle_polls -= 1;
        }
        progress.advance();
        if mpi.is_revoked(comm) {
            team.revoke(REVOKED);
        }
    };
    // SAFETY: the buffers have the lengths that the operation says, and nothing else uses them until this returns.
    unsafe { team.run_idling(operation, idle) }.map_err(Failure::Core)
}

/// Prints a failure and finds its error class. Other ranks may have begun the call, so it cannot go to the MPI.
#[cold]
fn fail(name: &str, mpi: &Mpi, state: &Communicator, team: &Team, failure: Failure) -> Outcome {
    let classes = &mpi.abi.errors;
    let on_this_rank = |code, cause: String| {
        team.revoke(&cause);
        (code, cause)
    };
    let (code, cause) = match failure {
        // All ranks have the same rules, and nothing has been sent.
        Failure::Core(Error::Unsupported { .. }) => return Outcome::PassOn("a tuning rule excludes it"),
        Failure::Core(error) => {
            let code = match error {
                Error::InvalidArgument { .. } => classes.arg,
                Error::Mismatch { .. } => classes.truncate,
                Error::PeerFailed { .. } => classes.proc_failed,
                Error::Revoked { .. } => classes.revoked,
                _ => classes.other,
            };
            (code, errors::message(&error))
        }
        Failure::NoMemory(bytes) => {
            on_this_rank(classes.no_mem, format!("there is no memory to pack {bytes} bytes"))
        }
        Failure::Cuda(error) => on_this_rank(classes.other, error.to_string()),
        Failure::Mpi(code) => {
            on_this_rank(code, format!("the MPI could not pack or unpack a buffer: error {code}"))
        }
    };
    // Later calls on a failed team fail with the same cause.
    if code == classes.arg || !state.has_failed.swap(true, Relaxed) {
        print(&format!("MPI_{}{}: {cause}", name[..1].to_uppercase(), &name[1..]));
    }
    Outcome::Failed(code)
}
