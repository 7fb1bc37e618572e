//! Running an operation on Python's buffers: to its end, or as a request that keeps them alive.

use std::time::{Duration, Instant};

use allhands_core::{self as core, Block, MemoryKind, Status};
use pyo3::IntoPyObjectExt;
use pyo3::prelude::*;

use crate::buffer::Buffer;
use crate::error::raise;
use crate::fused::Fused;
use crate::reduction::Custom;
use crate::request::{Request, SIGNALS_EVERY};
use crate::team::Team;

/// How long an interrupted call may take to end by itself, before its team is revoked.
const GRACE: Duration = Duration::from_millis(100);

/// What an operation borrows from Python.
///
/// A request holds it as a Python object. Whichever thread drops that, PyO3 defers the release of the buffers until
/// one is attached, so the engine's threads never wait for the interpreter.
#[pyclass(frozen)]
#[derive(Default)]
pub struct Exports {
    pub buffers: [Option<Buffer>; 2],
    pub custom: Option<Box<Custom>>,
    /// The list that the output was packed from.
    pub fused: Option<Box<Fused>>,
}

// SAFETY: Python's buffers may be released by any thread that is attached. This is dropped either by the call
// that made it, or as a Python object.
unsafe impl Send for Exports {}
// SAFETY: nothing is read through a shared reference.
unsafe impl Sync for Exports {}

impl Exports {
    pub fn of(buffer: Buffer) -> Self {
        Self { buffers: [Some(buffer), None], ..Self::default() }
    }

    /// The kind of its buffers, of which the first is the input. One buffer alone gives its kind to both sides.
    #[inline]
    pub fn memory(&self) -> MemoryKind {
        let [input, output] =
            self.buffers.each_ref().map(|it| it.as_ref().map_or(MemoryKind::Host, |it| it.memory));
        MemoryKind::of_pair(input, output)
    }
}

/// What the engine writes besides the buffers.
#[derive(Default)]
pub struct Report {
    pub status: Status,
    /// A message of any length.
    pub message: Vec<u8>,
    /// Where each rank's part of it lies, after a sparse exchange.
    pub blocks: Vec<Block>,
    /// What an atomic found.
    pub previous: u64,
}

/// Makes an operation's value for Python.
pub type Finish = fn(Python<'_>, Report) -> PyResult<Py<PyAny>>;

pub fn nothing(py: Python<'_>, _: Report) -> PyResult<Py<PyAny>> {
    Ok(py.None())
}

/// Carries raw pointers into [`Python::detach`], whose bound is there to keep Python's objects out.
struct SameThread<T>(T);

// SAFETY: `detach` runs its closure on the calling thread.
unsafe impl<T> Send for SameThread<T> {}

impl<T> SameThread<T> {
    fn into_inner(self) -> T {
        self.0
    }
}

/// Gives the operation's value if the caller will `wait`, and otherwise a [`Request`] for it.
///
/// `start` runs detached, and must not use Python's objects. The exports, and the report that `start` is
/// given, stay valid until the operation has ended.
#[inline]
pub fn run(
    py: Python<'_>,
    team: &Team,
    (exports, finish): (Exports, Finish),
    wait: bool,
    start: impl FnOnce(&core::Team, *mut Report) -> core::Result<core::Request>,
) -> PyResult<Py<PyAny>> {
    if wait {
        let mut report = Report::default();
        let place = &raw mut report;
        block(py, team, |team| start(team, place))?;
        drop(exports);
        return finish(py, report);
    }
    let (exports, mut report) = (Py::new(py, exports)?, Box::<Report>::default());
    let place = &raw mut *report;
    let start = SameThread(|team: &core::Team| start(team, place));
    let request = team.handle.with(py, |team| start.into_inner()(team))?;
    Request::of_operation(request, exports, report, finish).into_py_any(py)
}

/// Returns only when the operation has ended, also if a signal's handler raises an exception.
#[inline]
fn block(
    py: Python<'_>,
    team: &Team,
    start: impl FnOnce(&core::Team) -> core::Result<core::Request>,
) -> PyResult<()> {
    let wait = |request: &mut core::Request, time| request.wait_until(Some(Instant::now() + time), || ());
    let start = SameThread(start);
    let running = py.detach(|| {
        let team = team.core()?;
        let mut request = start.into_inner()(&team).map_err(raise)?;
        // A short call has ended already, and needs no clock.
        match request.test().or_else(|| wait(&mut request, SIGNALS_EVERY)) {
            Some(result) => result.map(|()| None).map_err(raise),
            None => Ok(Some((team, request))),
        }
    })?;
    let Some(mut running) = running else { return Ok(()) };
    let outcome = loop {
        let (team, request) = &mut running;
        if let Err(interruption) = py.check_signals() {
            let reason = format!("it was interrupted by {interruption}");
            py.detach(|| {
                request.cancel_receive();
                if wait(request, GRACE).is_none() {
                    team.revoke(reason.trim_end_matches([':', ' ']));
                    _ = request.join();
                }
            });
            break Err(interruption);
        }
        if let Some(result) = py.detach(|| wait(request, SIGNALS_EVERY)) {
            break result.map_err(raise);
        }
    };
    py.detach(|| drop(running));
    outcome
}
