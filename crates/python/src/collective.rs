//! From a collective's arguments to an untyped operation. These checks keep the engine within the buffers.

use allhands_core::Collective::{self, *};
use allhands_core::{Datatype, Extent, Extents, Operation};
use pyo3::prelude::*;

use crate::arguments::{block_of, duration, extents, natural};
use crate::buffer::Buffer;
use crate::datatype::{self, Element};
use crate::error::invalid;
use crate::operation::{Loan, nothing, run};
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
    dtype: Option<&str>,
    send_counts: Argument<'_, 'py>,
    recv_counts: Argument<'_, 'py>,
    wait: bool,
    timeout: Option<f64>,
) -> PyResult<Py<PyAny>> {
    let collective = Collective::ALL.into_iter().find(|it| it.name() == name);
    let collective = collective.ok_or_else(|| invalid(format!("there is no collective {name:?}")))?;
    let mut call = Call {
        rank: team.rank,
        size: team.size,
        operation: Operation::new(collective),
        sent: Vec::new(),
        received: Vec::new(),
        loan: Loan::default(),
    };
    let described = (|| {
        call.operation.timeout = duration(timeout)?;
        if collective.is_rooted() {
            call.set_root(root)?;
        }
        if matches!(collective, Barrier | Fanin | Fanout) {
            return Ok(());
        }
        let (input, output) = call.buffers(data, out, dtype)?;
        call.measure(input.as_ref(), output.as_ref(), [send_counts, recv_counts])?;
        call.loan.buffers = [input, output];
        if collective.is_reduction() { call.reduce(op) } else { Ok(()) }
    })();
    if let Err(error) = described {
        return Err(team.refuse(py, error, |team, cause| team.refuse(collective, cause)));
    }
    let Call { operation, sent, received, loan, .. } = call;
    let operation = Operation {
        extents: Extents { input: &sent, output: &received },
        memory: loan.memory(),
        ..operation
    };
    // SAFETY: `Call` has checked the buffers' lengths and that they are apart, and `run` keeps the loan, with them and
    // the reduction, until the end. Python code that uses them meanwhile has a race, as with any extension's threads.
    run(py, team, (loan, nothing), wait, |team, _| unsafe {
        if wait { team.start_to_wait(&operation) } else { team.start(&operation) }
    })
}

/// An operation that is being filled in.
struct Call {
    rank: usize,
    size: usize,
    operation: Operation<'static>,
    sent: Vec<Extent>,
    received: Vec<Extent>,
    loan: Loan,
}

impl Call {
    fn set_root(&mut self, root: Argument) -> PyResult<()> {
        let root = natural("root", root.ok_or_else(|| invalid("the root is None"))?)?;
        if root >= self.size {
            return Err(invalid(format!(
                "the root is {root}, but the team's ranks are 0 to {}",
                self.size - 1
            )));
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
        dtype: Option<&str>,
    ) -> PyResult<(Option<Buffer>, Option<Buffer>)> {
        let export = |name, object: Argument, writable| {
            let object = object.ok_or_else(|| invalid(format!("`{name}` is None")))?;
            let buffer = Buffer::on_any_device(name, object, writable)?;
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
            let may_differ =
                !self.operation.collective.is_reduction() && (is_bytes(input) || is_bytes(output));
            if (input.element, input.item) != (output.element, output.item) && !may_differ {
                let (input, output) = (input.element.name(), output.element.name());
                return Err(invalid(format!(
                    "`data` is {input} and `out` is {output}; give them the same dtype"
                )));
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
            // A rank other than the root only gives or only takes.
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
            let (name, wanted) =
                (if std::ptr::eq(other, output) { "out" } else { "data" }, part.len / other.item);
            let (input, output) = (input.map_or(0, Buffer::count), output.count());
            return Err(invalid(format!(
                "`data` has {input} elements and `out` has {output}, for which `{name}` would need {wanted}"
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
        let element = self.loan.buffers.iter().flatten().next().map_or(Element::Opaque, |it| it.element);
        (self.operation.reduction, self.loan.custom) = reduction(op, element)?;
        Ok(())
    }
}

/// The same bytes as elements of another type.
fn retyped(mut buffer: Buffer, datatype: Datatype) -> PyResult<Buffer> {
    if !buffer.len.is_multiple_of(datatype.size()) {
        return Err(invalid(format!("{} bytes are not a whole number of {datatype}", buffer.len)));
    }
    (buffer.element, buffer.item) = (Element::Number(datatype), datatype.size());
    Ok(buffer)
}

#[cold]
fn overlap() -> PyErr {
    invalid("`data` and `out` overlap; leave out `out` to work in place, or pass a copy")
}
