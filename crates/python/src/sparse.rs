//! The sparse exchange, in which each rank names only its destinations.

use allhands_core::{Block, Irregular, Vectors};
use pyo3::IntoPyObjectExt;
use pyo3::prelude::*;
use pyo3::types::PyMapping;

use crate::arguments::natural;
use crate::buffer::Buffer;
use crate::memory::Memory;
use crate::operation::{Exports, Report, run};
use crate::team::Team;

/// Sends each buffer of a mapping to its rank. Gives all that has come, and the rank, start and length of each block.
#[pyfunction]
pub fn sparse_exchange(team: &Team, messages: &Bound<'_, PyAny>, wait: bool) -> PyResult<Py<PyAny>> {
    let (py, kind) = (messages.py(), Irregular::SparseExchange);
    let (packed, sent) = pack(messages)
        .map_err(|error| team.refuse(py, error, |team, cause| team.refuse_irregular(kind, cause, true)))?;
    let input = packed.bytes();
    // SAFETY: the blocks lie within the input, and `run` keeps that and the report until the end.
    run(py, team, (Exports::of(packed), received), wait, |team, report| unsafe {
        let (output, received) = (&raw mut (*report).message, &raw mut (*report).blocks);
        team.start_vectors(
            &Vectors { kind, root: 0, element: 1, input, sent: &sent, output, received },
            false,
        )
    })
}

/// The buffers one after another, and their blocks by ascending rank.
fn pack(messages: &Bound<'_, PyAny>) -> PyResult<(Buffer, Vec<Block>)> {
    let (mut parts, mut blocks, mut start) = (Vec::new(), Vec::new(), 0);
    for item in messages.cast::<PyMapping>()?.items()? {
        let (rank, data): (Bound<'_, PyAny>, Bound<'_, PyAny>) = item.extract()?;
        let (rank, data) = (natural("destination", &rank)?, Buffer::new("messages", &data, false)?);
        blocks.push(Block { rank, start, count: data.len });
        start += data.len;
        parts.push(data);
    }
    blocks.sort_by_key(|block| block.rank);
    Ok((Buffer::joined(messages.py(), &parts)?, blocks))
}

fn received(py: Python<'_>, report: Report) -> PyResult<Py<PyAny>> {
    let blocks: Vec<_> = report.blocks.iter().map(|block| (block.rank, block.start, block.count)).collect();
    (Memory::from(report.message), blocks).into_py_any(py)
}
