//! Graphs, and the exchange along their edges.

use std::ops::Range;
use std::sync::Arc;

use allhands_core::{self as core, Edge, Irregular, NeighbourPlan, Strided};
use parking_lot::Mutex;
use pyo3::prelude::*;
use pyo3::types::{PyRange, PySlice, PyTuple};

use crate::arguments::{Any, bounds, natural};
use crate::buffer::Buffer;
use crate::collective::{check_same_dtype, overlap};
use crate::error::{invalid, raise};
use crate::operation::{Exports, nothing, run};
use crate::request::Request;
use crate::team::Team;

/// The shape of a grid of so many ranks, with its extents of 0 chosen.
#[pyfunction]
pub fn grid_shape(size: usize, shape: Vec<Any>) -> PyResult<Vec<usize>> {
    let mut shape: Vec<usize> = shape.iter().map(|it| natural("extent", it)).collect::<PyResult<_>>()?;
    core::complete_shape(&mut shape, size).map(|()| shape).map_err(raise)
}

/// Gives the [`Graph`] with these incoming and outgoing edges, each a rank and its entry in the layouts.
#[pyfunction]
pub fn graph(
    py: Python<'_>,
    team: &Team,
    edges: [Vec<(Any, usize)>; 2],
    entries: [usize; 2],
) -> PyResult<Request> {
    let refuse =
        |error| team.refuse(py, error, |team, cause| team.refuse_irregular(Irregular::Graph, cause, true));
    let [sources, destinations] = edges.map(|edges| {
        let edge = |(rank, entry)| Ok(Edge { rank: natural("neighbour", &rank)?, entry });
        edges.into_iter().map(edge).collect::<PyResult<Vec<_>>>()
    });
    let (sources, destinations, team) =
        (sources.map_err(refuse)?, destinations.map_err(refuse)?, team.core()?);
    Ok(Request::spawn(py, async move {
        Ok(Graph { edges: team.graph(sources, destinations).await?, entries, latest: Mutex::default() })
    }))
}

/// This rank's edges.
#[pyclass(frozen, module = "allhands._native")]
pub struct Graph {
    edges: core::Graph,
    /// How many sources and destinations it lists.
    entries: [usize; 2],
    /// A repeated exchange is planned once.
    latest: Mutex<Option<(Layouts, Arc<NeighbourPlan>)>>,
}

/// All that a plan depends on. Each side has its buffer's number of elements, and in place there is no input.
#[derive(PartialEq)]
struct Layouts {
    element: usize,
    sent: (Option<usize>, Vec<Strided>),
    received: (usize, Vec<Strided>),
}

#[pymethods]
impl Graph {
    /// Runs or starts an exchange. `team` is the one that made the graph.
    fn exchange(
        &self,
        team: &Team,
        data: &Any,
        out: Option<&Any>,
        sent: Option<&Any>,
        received: &Any,
        wait: bool,
    ) -> PyResult<Py<PyAny>> {
        let refuse =
            |team: &core::Team, cause: &str| team.refuse_irregular(Irregular::NeighbourExchange, cause, true);
        let described = self.describe(data, out, sent, received);
        let (input, output, layouts) = described.map_err(|error| team.refuse(data.py(), error, refuse))?;
        let (from, into) = (input.as_ref().map_or(&mut [][..] as *mut [u8], Buffer::bytes), output.bytes());
        let exports = Exports { buffers: [input, Some(output)], ..Exports::default() };
        run(data.py(), team, (exports, nothing), wait, |team, _| {
            let plan = self.plan(team, layouts).map_err(|cause| refuse(team, &cause))?;
            // SAFETY: the plan is for buffers of these lengths. They are apart, and `run` keeps them until the end.
            unsafe { team.start_neighbours(&plan, from, into, false) }
        })
    }
}

impl Graph {
    fn describe(
        &self,
        data: &Any,
        out: Option<&Any>,
        sent: Option<&Any>,
        received: &Any,
    ) -> PyResult<(Option<Buffer>, Buffer, Layouts)> {
        let (input, output) = match out {
            Some(out) => (Some(Buffer::new("data", data, false)?), Buffer::new("out", out, true)?),
            None => (None, Buffer::new("data", data, true)?),
        };
        if let Some(input) = &input {
            check_same_dtype(input, &output)?;
            if input.overlaps(&output) {
                return Err(overlap());
            }
        }
        let ([sources, destinations], count) = (self.entries, input.as_ref().map(Buffer::count));
        let sent = match (sent, count) {
            (Some(sent), _) => layout("sent", sent, destinations, data)?,
            (None, Some(count)) => vec![(0..count).into(); destinations],
            (None, None) => return Err(invalid("without `out`, `sent` must say which blocks to send")),
        };
        let received = (output.count(), layout("received", received, sources, out.unwrap_or(data))?);
        let layouts = Layouts { element: output.item, sent: (count, sent), received };
        Ok((input, output, layouts))
    }

    fn plan(&self, team: &core::Team, layouts: Layouts) -> Result<Arc<NeighbourPlan>, String> {
        let mut latest = self.latest.lock();
        if let Some((_, plan)) = latest.as_ref().filter(|(planned, _)| *planned == layouts) {
            return Ok(Arc::clone(plan));
        }
        let Layouts { element, sent, received } = &layouts;
        let plan =
            team.plan_neighbours(&self.edges, *element, (sent.0, &sent.1), (received.0, &received.1))?;
        Ok(Arc::clone(&latest.insert((layouts, Arc::new(plan))).1))
    }
}

/// The blocks of `array` for so many neighbours. The plan checks that they lie within it.
fn layout(name: &str, entries: &Any, neighbours: usize, array: &Any) -> PyResult<Vec<Strided>> {
    let wrong_length =
        || invalid(format!("`{name}` needs one entry for each of the {neighbours} neighbours"));
    let mut blocks: Vec<Strided> = Vec::new();
    for entry in entries.try_iter().map_err(|_| wrong_length())?.take(neighbours + 1) {
        let (entry, end) = (entry?, blocks.last().map_or(0, Strided::end));
        let block = match (entry.extract::<usize>(), entry.cast::<PyRange>()) {
            (Ok(count), _) => Some((end..end.saturating_add(count)).into()),
            (_, Ok(range)) => bounds(range).map(|(start, stop)| (start..stop).into()),
            _ => subarray(&entry, array),
        };
        blocks.push(block.ok_or_else(|| {
            invalid(format!(
                "entry {} of `{name}` is {entry:?}, but must be a count, or a range or slices of the array with step 1",
                blocks.len()
            ))
        })?);
    }
    if blocks.len() == neighbours { Ok(blocks) } else { Err(wrong_length()) }
}

/// The elements of `array[index]`, for a slice or for a tuple of slices and integers.
fn subarray(index: &Any, array: &Any) -> Option<Strided> {
    let shape: Vec<usize> = array.getattr("shape").and_then(|shape| shape.extract()).ok()?;
    let indices = match index.cast::<PyTuple>() {
        Ok(tuple) => tuple.iter().collect(),
        Err(_) => vec![index.cast::<PySlice>().ok()?.clone().into_any()],
    };
    let range =
        |(axis, &extent): (usize, &usize)| indices.get(axis).map_or(Some(0..extent), |it| along(it, extent));
    let ranges: Vec<_> = shape.iter().enumerate().map(range).collect::<Option<_>>()?;
    (indices.len() <= shape.len()).then(|| Strided::of_axes(&shape, &ranges))
}

/// What a slice or an integer selects on an axis.
fn along(index: &Any, extent: usize) -> Option<Range<usize>> {
    let extent = isize::try_from(extent).ok()?;
    let (start, len) = match index.cast::<PySlice>() {
        Ok(slice) => {
            slice.indices(extent).ok().filter(|it| it.step == 1).map(|it| (it.start, it.slicelength))?
        }
        Err(_) => index.extract::<isize>().ok().map(|at| (if at < 0 { at + extent } else { at }, 1))?,
    };
    usize::try_from(start).ok().map(|start| start..start + len)
}
