//! From a collective's arguments to an untyped operation. These checks keep the engine within the buffers.

use allhands_core::Collective::{self, *};
use allhands_core::{Datatype, Extent, Extents, Operation};
use allhands_frontend::errors::no_such_root;
use pyo3::prelude::*;
use pyo3::types::PyList;

use crate::arguments::{block_of, duration, extents, natural};
use crate::buffer::Buffer;
use crate::datatype::{self, Element};
use crate::error::invalid;
use crate::fused::Fused;
use crate::operation::{Exports, nothing, run};
use crate::reduction::reduction;
use crate::team::Team;

type Argument<'a, 'py> = Option<&'a Bound<'py, PyAny>>;

/// Runs or starts the collective with this name. Arguments that it does not have are `None`.
#[pyfunction]
#[allow(clippy::too_many_arguments, reason = "positional arguments are the cheapest to pass")]
pub fn collective<'py>(
    py: Python<'py>,
    team: &Team,
    name: &str,
    data: Argument<'_, 'py>,
    out: Argument<'_, 'py>,
    root: Argument<'_, 'py>,
    op: Argument<'_, 'py>,
    dtype: Argument<'_, 'py>,
    send_counts: Argument<'_, 'py>,
    recv_counts: Argument<'_, 'py>,
    wait: bool,
    timeout: Option<f64>,
) -> PyResult<Py<PyAny>> {
    let mut call = Call::new(team, name)?;
    let described = duration(timeout).and_then(|timeout| {
        call.operation.timeout = timeout;
        call.describe([data, out], root, op, dtype, [send_counts, recv_counts])
    });
    let collective = call.operation.collective;
    match described {
        Ok(()) => call.run(py, team, wait),
        Err(error) => Err(team.refuse(py, error, |team, cause| team.refuse(collective, cause))),
    }
}

/// Runs a collective if its arguments are usable as they are, and returns whether it did. If not, nothing is sent
/// and no sequence number is used up, so the caller may try again with copies.
///
/// An alltoall in place is declined, since the other ranks may be working out of place.
#[pyfunction]
pub fn try_collective(
    py: Python<'_>,
    team: &Team,
    name: &str,
    data: Argument,
    out: Argument,
    root: Argument,
    op: Argument,
) -> PyResult<bool> {
    let mut call = Call::new(team, name)?;
    let is_usable = call.describe([data, out], root, op, None, [None; 2]).is_ok()
        && !(call.operation.collective == Alltoall && call.operation.in_place);
    if is_usable { call.run(py, team, true).map(|_| true) } else { Ok(false) }
}

/// An operation that is being filled in.
struct Call {
    rank: usize,
    size: usize,
    operation: Operation<'static>,
    sent: Vec<Extent>,
    received: Vec<Extent>,
    exports: Exports,
}

impl Call {
    #[inline(always)]
    fn new(team: &Team, name: &str) -> PyResult<Self> {
        let collective = Collective::ALL.iter().find(|it| it.name() == name);
        let collective = collective.ok_or_else(|| invalid(format!("there is no collective {name:?}")))?;
        Ok(Self {
            rank: team.rank,
            size: team.size,
            operation: Operation::new(*collective),
            sent: Vec::new(),
            received: Vec::new(),
            exports: Exports::default(),
        })
    }

    #[inline(always)]
    fn describe(
        &mut self,
        [data, out]: [Argument; 2],
        root: Argument,
        op: Argument,
        dtype: Argument,
        counts: [Argument; 2],
    ) -> PyResult<()> {
        let collective = self.operation.collective;
        if collective.is_rooted() {
            self.set_root(root)?;
        }
        if matches!(collective, Barrier | Fanin | Fanout) {
            return Ok(());
        }
        let (input, output) = self.buffers(data, out, dtype)?;
        self.measure(input.as_ref(), output.as_ref(), counts)?;
        self.exports.buffers = [input, output];
        if collective.is_reduction() { self.reduce(op) } else { Ok(()) }
    }

    /// For a call that has been described without an error.
    #[inline(always)]
    fn run(self, py: Python<'_>, team: &Team, wait: bool) -> PyResult<Py<PyAny>> {
        let Self { operation, sent, received, exports, .. } = self;
        let extents = Extents { input: &sent, output: &received };
        let operation = Operation { extents, memory: exports.memory(), ..operation };
        let pieces = exports.fused.as_deref().map(Fused::pieces);
        // SAFETY: `describe` has checked the buffers' lengths and that they do not overlap. `run` keeps the
        // buffers, the pieces and the reduction until the end. Python code that uses the buffers meanwhile has a race,
        // as with any extension's threads.
        run(py, team, (exports, nothing), wait, |team, _| unsafe {
            match pieces {
                Some(pieces) => team.start_fused(&operation, pieces, false),
                None if wait => team.start_to_wait(&operation),
                None => team.start(&operation),
            }
        })
    }

    fn set_root(&mut self, root: Argument) -> PyResult<()> {
        let root = natural("root", root.ok_or_else(|| invalid("the root is None"))?)?;
        if root >= self.size {
            return Err(invalid(no_such_root(root, self.size)));
        }
        self.operation.root = root;
        Ok(())
    }

    /// The input and the output, as far as this rank has them. In place there is only an output.
    #[inline]
    fn buffers(
        &mut self,
        data: Argument,
        out: Argument,
        dtype: Argument,
    ) -> PyResult<(Option<Buffer>, Option<Buffer>)> {
        let mut export = |name, object: Argument, writable| {
            let object = object.ok_or_else(|| invalid(format!("`{name}` is None")))?;
            let buffer = if object.is_instance_of::<PyList>() {
                let (packed, fused) = Fused::pack(name, object.cast()?, writable)?;
                // A call writes only to the last buffer that it exports.
                self.exports.fused = writable.then_some(fused);
                packed
            } else {
                Buffer::on_any_device(name, object, writable)?
            };
            match dtype {
                Some(dtype) => retyped(buffer, datatype::named(dtype)?).map(Some),
                None => Ok(Some(buffer)),
            }
        };
        let is_root = self.rank == self.operation.root;
        let (input, output) = match (self.operation.collective, out) {
            (Reduce | Gather | Gatherv, _) if !is_root => (export("data", data, false)?, None),
            (Scatter | Scatterv, None) if !is_root => (None, export("data", data, true)?),
            (Scatter | Scatterv, _) if !is_root => (None, export("out", out, true)?),
            (collective, None) => {
                self.operation.in_place = true;
                let is_only_read = is_root && matches!(collective, Bcast | Scatter | Scatterv);
                (None, export("data", data, !is_only_read)?)
            }
            _ => (export("data", data, false)?, export("out", out, true)?),
        };
        if let (Some(input), Some(output)) = (&input, &output) {
            let is_bytes = |it: &Buffer| it.element == Element::Number(Datatype::U8);
            if self.operation.collective.is_reduction() || !(is_bytes(input) || is_bytes(output)) {
                check_same_dtype(input, output)?;
            }
        }
        self.operation.input = input.as_ref().map_or(std::ptr::null(), |it| it.start);
        self.operation.output = output.as_ref().map_or(std::ptr::null_mut(), |it| it.start);
        Ok((input, output))
    }

    /// Sets the lengths, by the table of `allhands_algorithms::Shape`.
    #[inline]
    fn measure(
        &mut self,
        input: Option<&Buffer>,
        output: Option<&Buffer>,
        counts: [Argument; 2],
    ) -> PyResult<()> {
        let (collective, rank, size) = (self.operation.collective, self.rank, self.size);
        let (input, output) = match (input, output) {
            (input, Some(output)) if input.is_some() || self.operation.in_place => (input, output),
            // A rank other than the root only sends or only receives.
            (input, output) => {
                self.operation.bytes = input.or(output).map_or(0, |it| it.len);
                return Ok(());
            }
        };
        let blocks =
            |name, side: usize, buffer: &Buffer| extents(name, counts[side], size, (buffer.len, buffer.item));
        let equal = |buffer: &Buffer| block_of(buffer, size).map(|len| Extent { offset: rank * len, len });
        // One buffer has a block for each rank. The other, if there are two, must be as long as `part` of it.
        let (whole, other) = match (collective, input) {
            (Scatter | Scatterv | ReduceScatter | ReduceScatterv, Some(input)) => (input, Some(output)),
            _ => (output, input),
        };
        let part = match collective {
            Allgather | Gather | Scatter | ReduceScatter => equal(whole)?,
            Allgatherv | Gatherv => {
                self.received = blocks("counts", 1, whole)?;
                self.received[rank]
            }
            Scatterv | ReduceScatterv => {
                self.sent = blocks("counts", 0, whole)?;
                self.sent[rank]
            }
            Alltoallv => {
                self.received = blocks("recv_counts", 1, whole)?;
                let Some(input) = input else { return Ok(()) };
                self.sent = blocks("send_counts", 0, input)?;
                return if input.overlaps(output) { Err(overlap()) } else { Ok(()) };
            }
            _ => Extent { offset: 0, len: whole.len },
        };
        self.operation.bytes = if collective == Alltoall { block_of(whole, size)? } else { part.len };
        let Some(other) = other else { return Ok(()) };
        if other.len != part.len {
            let (input, output) = (input.map_or(0, Buffer::count), output.count());
            let (name, wanted) = match collective {
                Allgather | Gather => ("out", size * other.len / whole.item),
                Allgatherv | Gatherv => ("data", part.len / other.item),
                Scatter | Scatterv | ReduceScatter | ReduceScatterv => ("out", part.len / other.item),
                _ => ("out", other.len / whole.item),
            };
            return Err(invalid(format!(
                "`data` has {input} elements and `out` has {output}, but `{name}` needs {wanted} in a team of {size}"
            )));
        }
        if other.overlaps(whole) {
            // A reduce_scatter in place would overwrite the rest of its input.
            if other.start != whole.start.wrapping_add(part.offset)
                || matches!(collective, ReduceScatter | ReduceScatterv)
            {
                return Err(overlap());
            }
            (self.operation.in_place, self.operation.output) = (true, whole.start);
        }
        Ok(())
    }

    #[inline]
    fn reduce(&mut self, op: Argument) -> PyResult<()> {
        let op = op.ok_or_else(|| invalid("the op is None"))?;
        let element = self.exports.buffers.iter().flatten().next().map_or(Element::Opaque, |it| it.element);
        (self.operation.reduction, self.exports.custom) = reduction(op, element)?;
        Ok(())
    }
}

/// The same bytes as elements of another type.
fn retyped(mut buffer: Buffer, datatype: Datatype) -> PyResult<Buffer> {
    if !buffer.len.is_multiple_of(datatype.size()) {
        let name = datatype::name(datatype);
        return Err(invalid(format!("{} bytes are not a whole number of {name}", buffer.len)));
    }
    (buffer.element, buffer.item) = (Element::Number(datatype), datatype.size());
    Ok(buffer)
}

#[inline]
pub fn check_same_dtype(input: &Buffer, output: &Buffer) -> PyResult<()> {
    if (input.element, input.item) == (output.element, output.item) {
        return Ok(());
    }
    let (input, output) = (input.element.name(), output.element.name());
    Err(invalid(format!("`data` is {input} and `out` is {output}; give them the same dtype")))
}

#[cold]
pub fn overlap() -> PyErr {
    invalid("`data` and `out` overlap; leave out `out` to work in place, or pass a copy")
}
