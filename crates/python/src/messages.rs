//! Tagged and active messages.

use allhands_core::{self as core, Incoming, MemoryKind, Notice, Outgoing, RecvBuffer, Status, Transfer};
use pyo3::IntoPyObjectExt;
use pyo3::prelude::*;
use pyo3::types::PyBytes;

use crate::arguments::{Any, duration, natural, wildcard};
use crate::buffer::Buffer;
use crate::error::invalid;
use crate::handle::Handle;
use crate::memory::Memory;
use crate::operation::{Exports, Finish, Report, nothing, run};
use crate::team::Team;

/// Whether the caller waits, and the operation's time limit in seconds.
pub type Options = (bool, Option<f64>);

/// Runs or starts a transfer.
///
/// # Safety
/// The transfer points only to the exported buffers, with their lengths and within their permissions, and into the
/// report that it is made from.
#[inline]
pub unsafe fn transfer<'a>(
    py: Python<'_>,
    team: &Team,
    held: (Exports, Finish),
    (wait, timeout): Options,
    describe: impl FnOnce(*mut Report) -> Transfer<'a>,
) -> PyResult<Py<PyAny>> {
    let (timeout, memory) = (duration(timeout)?, held.0.memory());
    // SAFETY: the transfer points only to the buffers and the report, which `run` keeps until it has ended.
    run(py, team, held, wait, |team, report| unsafe {
        let transfer = describe(report);
        if memory != MemoryKind::Host {
            team.start_transfer_in(memory, &transfer, timeout)
        } else if wait {
            team.start_transfer_to_wait(&transfer, timeout)
        } else {
            team.start_transfer(&transfer, timeout)
        }
    })
}

fn tuple(Status { source, tag, bytes }: Status) -> (usize, u64, usize) {
    (source, tag, bytes)
}

fn status(py: Python<'_>, report: Report) -> PyResult<Py<PyAny>> {
    tuple(report.status).into_py_any(py)
}

fn message_and_status(py: Python<'_>, report: Report) -> PyResult<Py<PyAny>> {
    (Memory::from(report.message), tuple(report.status)).into_py_any(py)
}

/// A probe for this source and tag, which still lacks a place for its status.
fn wanted(source: Option<&Any>, tag: Option<&Any>) -> PyResult<Incoming> {
    let (from, tag) = (wildcard("source", source)?, wildcard("tag", tag)?);
    Ok(Incoming { from, tag, into: RecvBuffer::Probe, element: 1, status: std::ptr::null_mut() })
}

fn into_buffer(wanted: Incoming, out: &Buffer) -> Incoming {
    Incoming { into: RecvBuffer::Buffer(out.bytes()), element: out.item, ..wanted }
}

/// Has a receive write its status to the report.
///
/// # Safety
/// `report` points to a live report.
unsafe fn reporting(incoming: Incoming, report: *mut Report) -> Incoming {
    // SAFETY: the report is live, and only the address of its field is taken.
    Incoming { status: unsafe { &raw mut (*report).status }, ..incoming }
}

fn outgoing(data: &Buffer, to: &Any, tag: &Any) -> PyResult<Outgoing> {
    Ok(Outgoing { to: natural("receiver", to)?, tag: natural("tag", tag)?, data: data.bytes() })
}

#[pyfunction]
pub fn send(
    team: &Team,
    data: &Any,
    to: &Any,
    tag: &Any,
    synchronous: bool,
    options: Options,
) -> PyResult<Py<PyAny>> {
    let buffer = Buffer::on_any_device("data", data, false)?;
    let kind = if synchronous { Transfer::SynchronousSend } else { Transfer::Send };
    let send = kind(outgoing(&buffer, to, tag)?);
    // SAFETY: it only reads the exported buffer.
    unsafe { transfer(data.py(), team, (Exports::of(buffer), nothing), options, |_| send) }
}

/// Gives the status; or, without `out`, new memory that holds the message and the status.
#[pyfunction]
pub fn recv(
    py: Python<'_>,
    team: &Team,
    out: Option<&Any>,
    source: Option<&Any>,
    tag: Option<&Any>,
    options: Options,
) -> PyResult<Py<PyAny>> {
    let wanted = wanted(source, tag)?;
    let Some(out) = out else {
        // SAFETY: it only writes to the report.
        return unsafe {
            transfer(py, team, (Exports::default(), message_and_status), options, |report| {
                let into = RecvBuffer::Growing(&raw mut (*report).message);
                Transfer::Receive(reporting(Incoming { into, ..wanted }, report))
            })
        };
    };
    let out = Buffer::on_any_device("out", out, true)?;
    let incoming = into_buffer(wanted, &out);
    // SAFETY: it writes to the report, and to the exported buffer, which is writable.
    unsafe {
        transfer(py, team, (Exports::of(out), status), options, |it| {
            Transfer::Receive(reporting(incoming, it))
        })
    }
}

#[pyfunction]
pub fn sendrecv(
    team: &Team,
    data: &Any,
    to: &Any,
    out: &Any,
    source: Option<&Any>,
    tag: &Any,
    options: Options,
) -> PyResult<Py<PyAny>> {
    let (input, output) =
        (Buffer::on_any_device("data", data, false)?, Buffer::on_any_device("out", out, true)?);
    if input.overlaps(&output) {
        return Err(invalid("`data` and `out` overlap; pass a copy"));
    }
    let (outgoing, incoming) = (outgoing(&input, to, tag)?, into_buffer(wanted(source, Some(tag))?, &output));
    let exports = Exports { buffers: [Some(input), Some(output)], ..Exports::default() };
    // SAFETY: it reads one of the exported buffers, and writes to the other, which is writable, and to the report.
    unsafe {
        transfer(data.py(), team, (exports, status), options, |it| {
            Transfer::SendReceive(outgoing, reporting(incoming, it))
        })
    }
}

#[pyfunction]
pub fn probe(
    py: Python<'_>,
    team: &Team,
    source: Option<&Any>,
    tag: Option<&Any>,
    options: Options,
) -> PyResult<Py<PyAny>> {
    let wanted = wanted(source, tag)?;
    // SAFETY: it only writes to the report.
    unsafe {
        transfer(py, team, (Exports::default(), status), options, |it| {
            Transfer::Receive(reporting(wanted, it))
        })
    }
}

#[pyfunction]
pub fn try_probe(
    py: Python<'_>,
    team: &Team,
    source: Option<&Any>,
    tag: Option<&Any>,
) -> PyResult<Option<(usize, u64, usize)>> {
    let Incoming { from, tag, .. } = wanted(source, tag)?;
    Ok(team.handle.with(py, |team| team.try_probe(from, tag))?.map(tuple))
}

#[pyfunction]
pub fn send_active(
    team: &Team,
    header: &Any,
    payload: &Any,
    to: &Any,
    id: &Any,
    options: Options,
) -> PyResult<Py<PyAny>> {
    let buffers = [Buffer::new("header", header, false)?, Buffer::on_any_device("payload", payload, false)?];
    let (to, id) = (natural("receiver", to)?, natural("id", id)?);
    let active = Transfer::Active { to, id, header: buffers[0].bytes(), payload: buffers[1].bytes() };
    let exports = Exports { buffers: buffers.map(Some), ..Exports::default() };
    // SAFETY: it only reads the exported buffers.
    unsafe { transfer(header.py(), team, (exports, nothing), options, |_| active) }
}

/// Keeps a function installed for a team's active messages with an id, or with `None` for departures.
#[pyclass(frozen, module = "allhands._native")]
pub struct Handler(Handle<core::Handler>);

#[pymethods]
impl Handler {
    #[new]
    fn new(py: Python<'_>, team: &Team, id: Option<&Any>, function: Py<PyAny>) -> PyResult<Self> {
        let id = wildcard("id", id)?;
        let call = move |notice: Notice| {
            Python::try_attach(|py| {
                let called = match notice {
                    Notice::Message { source, header, payload } => {
                        function.call1(py, (source, PyBytes::new(py, header), PyBytes::new(py, payload)))
                    }
                    Notice::Departure { rank, crashed } => function.call1(py, (rank, crashed)),
                };
                called.map_err(|error| error.write_unraisable(py, Some(function.bind(py)))).ok()
            });
        };
        Ok(Self(Handle::new("handler", team.handle.with(py, |team| team.handle(id, call))?)))
    }

    fn close(&self, py: Python<'_>) {
        self.0.close(py);
    }
}
