//! Remote memory. Indices count elements.

use allhands_core::{self as core, Collective, Extents, Transfer, Update, UpdateKind};
use pyo3::IntoPyObjectExt;
use pyo3::prelude::*;

use crate::arguments::{Any, block_of, extents, natural, wildcard};
use crate::buffer::Buffer;
use crate::datatype;
use crate::error::invalid;
use crate::handle::Handle;
use crate::memory::{Memory, keep_across_fork};
use crate::messages::{Options, transfer};
use crate::operation::{Exports, Report, nothing};
use crate::request::Request;
use crate::team::Team;

/// Zeroed memory of this rank's that the ranks of a team can access.
#[pyclass(frozen, module = "allhands._native")]
pub struct Region {
    handle: Handle<core::Region>,
    datatype: core::Datatype,
}

#[pymethods]
impl Region {
    #[new]
    fn new(py: Python<'_>, team: &Team, length: &Any, dtype: &Any) -> PyResult<Self> {
        let (length, datatype) = (natural("length", length)?, datatype::named(dtype)?);
        let region = team.handle.with(py, |team| match datatype.size() {
            1 => team.allocate_region::<u8>(length),
            2 => team.allocate_region::<u16>(length),
            4 => team.allocate_region::<u32>(length),
            8 => team.allocate_region::<u64>(length),
            16 => team.allocate_region::<u128>(length),
            _ => team.allocate_region::<[u128; 2]>(length),
        })?;
        Ok(Self { handle: Handle::new("region", region), datatype })
    }

    fn key(&self) -> PyResult<Vec<u8>> {
        Ok(self.handle.get()?.pack())
    }

    fn memory(&self) -> PyResult<Memory> {
        let region = self.handle.get()?;
        keep_across_fork(region.as_ptr(), region.size());
        // SAFETY: a region's bytes stay in place while it lives, and the library only uses them by raw pointers.
        Ok(unsafe { Memory::new(region.as_ptr(), region.size(), region) })
    }

    fn close(&self, py: Python<'_>) {
        self.handle.close(py);
    }
}

/// Gives a [`Remote`] for each rank's region. A rank that has none takes part, and then it fails on all.
#[pyfunction]
pub fn share(py: Python<'_>, team: &Team, own: Option<&Region>) -> PyResult<Request> {
    let (team, datatype) = (team.core()?, own.map_or(core::Datatype::U8, |own| own.datatype));
    let own = own.map(|own| own.handle.get()).transpose()?;
    Ok(Request::spawn(py, async move {
        let remotes = team.share(own.as_deref()).await?;
        Ok(remotes.into_iter().map(|remote| Remote { remote, datatype }).collect::<Vec<_>>())
    }))
}

/// A region as the ranks that access it have it.
#[pyclass(frozen, module = "allhands._native")]
pub struct Remote {
    remote: core::Remote,
    datatype: core::Datatype,
}

impl Remote {
    fn offset(&self, index: &Any) -> PyResult<usize> {
        Ok(natural::<usize>("index", index)?.saturating_mul(self.datatype.size()))
    }

    /// A buffer of the region's elements, or of their bytes.
    fn buffer(&self, name: &str, object: &Any, writable: bool) -> PyResult<Buffer> {
        let (buffer, ours) = (Buffer::new(name, object, writable)?, self.datatype);
        if buffer.item > 1 && ours != core::Datatype::U8 && buffer.element != datatype::Element::Number(ours)
        {
            let (theirs, ours) = (buffer.element.name(), datatype::name(ours));
            return Err(invalid(format!("`{name}` is {theirs}, but the region is {ours}")));
        }
        Ok(buffer)
    }
}

#[pymethods]
impl Remote {
    #[new]
    fn new(py: Python<'_>, team: &Team, key: &[u8], dtype: &Any) -> PyResult<Self> {
        let datatype = datatype::named(dtype)?;
        Ok(Self { remote: team.handle.with(py, |team| team.unpack(key, datatype.size()))?, datatype })
    }

    /// The owner's rank, the number of elements, the bytes in each, and our name for their type.
    fn describe(&self) -> (usize, usize, usize, String) {
        let item = self.datatype.size();
        (self.remote.rank(), self.remote.size() / item, item, datatype::name(self.datatype))
    }

    fn put(
        &self,
        team: &Team,
        index: &Any,
        data: &Any,
        implicit: bool,
        options: Options,
    ) -> PyResult<Py<PyAny>> {
        let (offset, buffer) = (self.offset(index)?, self.buffer("data", data, false)?);
        let put = Transfer::Put { remote: &self.remote, offset, data: buffer.bytes(), implicit };
        // SAFETY: it only reads the exported buffer.
        unsafe { transfer(data.py(), team, (Exports::of(buffer), nothing), options, |_| put) }
    }

    fn get(&self, team: &Team, index: &Any, out: &Any, options: Options) -> PyResult<Py<PyAny>> {
        let (offset, buffer) = (self.offset(index)?, self.buffer("out", out, true)?);
        let get = Transfer::Get { remote: &self.remote, offset, into: buffer.bytes() };
        // SAFETY: it only writes to the exported buffer, which is writable.
        unsafe { transfer(out.py(), team, (Exports::of(buffer), nothing), options, |_| get) }
    }

    /// Gives the bits that the element had.
    fn atomic(
        &self,
        team: &Team,
        index: &Any,
        update: (&str, u64, u64),
        options: Options,
    ) -> PyResult<Py<PyAny>> {
        let (name, operand, expected) = update;
        let kind = match name {
            "load" => UpdateKind::Load,
            "swap" => UpdateKind::Swap,
            "compare_exchange" => UpdateKind::CompareExchange,
            "add" => UpdateKind::Add,
            "and" => UpdateKind::And,
            "or" => UpdateKind::Or,
            "xor" => UpdateKind::Xor,
            _ => {
                return Err(invalid(format!(
                    "there is no atomic {name:?}; use load, swap, compare_exchange, add, and, or, xor"
                )));
            }
        };
        let (remote, offset, update) =
            (&self.remote, self.offset(index)?, Update { kind, operand, expected });
        let previous = |py: Python<'_>, report: Report| report.previous.into_py_any(py);
        // SAFETY: it only writes to the report.
        unsafe {
            transfer(index.py(), team, (Exports::default(), previous), options, |report| Transfer::Atomic {
                remote,
                offset,
                update,
                previous: &raw mut (*report).previous,
            })
        }
    }
}

#[pyfunction]
pub fn flush(py: Python<'_>, team: &Team, rank: Option<&Any>, options: Options) -> PyResult<Py<PyAny>> {
    let flush = Transfer::Flush(wildcard("rank", rank)?);
    // SAFETY: it points to nothing.
    unsafe { transfer(py, team, (Exports::default(), nothing), options, |_| flush) }
}

/// The one-sided alltoall into a window, or with `counts` the alltoallv.
#[pyfunction]
pub fn exchange(
    team: &Team,
    window: Vec<PyRef<'_, Remote>>,
    data: &Any,
    counts: Option<(Any, Any)>,
    options: Options,
) -> PyResult<Py<PyAny>> {
    let (py, size) = (data.py(), team.size);
    let collective = if counts.is_some() { Collective::Alltoallv } else { Collective::Alltoall };
    let described = (|| {
        let own = window.get(team.rank).ok_or_else(|| invalid("the window belongs to another team"))?;
        let (input, item) = (own.buffer("data", data, false)?, own.datatype.size());
        let (sent, received) = match &counts {
            Some(counts) => counts.clone(),
            None => {
                let equal = vec![block_of(&input, size)? / item; size].into_bound_py_any(py)?;
                (equal.clone(), equal)
            }
        };
        let sent = extents("send_counts", Some(&sent), size, (input.len, item))?;
        let received = extents("recv_counts", Some(&received), size, (own.remote.size(), item))?;
        Ok((input, sent, received))
    })();
    let (input, sent, received) =
        described.map_err(|error| team.refuse(py, error, |team, cause| team.refuse(collective, cause)))?;
    let window: Vec<core::Remote> = window.iter().map(|it| it.remote.clone()).collect();
    let extents = Extents { input: &sent, output: &received };
    let exchange = Transfer::Exchange { collective, window: &window, input: input.start, extents };
    // SAFETY: it only reads the exported buffer, which holds all the extents.
    unsafe { transfer(py, team, (Exports::of(input), nothing), options, |_| exchange) }
}
