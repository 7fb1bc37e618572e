//! The consumer's side of `__cuda_array_interface__`, by which Numba and others describe CUDA memory.

use allhands_core::cuda::Stream;
use pyo3::exceptions::PyBufferError;
use pyo3::intern;
use pyo3::prelude::*;

use crate::datatype::{Element, code};
use crate::dlpack;

/// An array's description. Its memory and its stream stay valid while the array lives.
pub struct CudaArray {
    pub start: *mut u8,
    pub is_read_only: bool,
    /// The number of elements, if they follow each other in row-major order.
    pub count: Option<usize>,
    pub item: usize,
    pub element: Element,
    pub stream: Stream,
}

/// The description that an object gives of itself, if it is in CUDA memory.
pub fn interface<'py>(object: &Bound<'py, PyAny>) -> PyResult<Option<Bound<'py, PyAny>>> {
    object.getattr_opt(intern!(object.py(), "__cuda_array_interface__"))
}

impl CudaArray {
    pub fn new(interface: &Bound<'_, PyAny>) -> PyResult<Self> {
        let field = |name: &str| interface.call_method1("get", (name,));
        if !field("mask")?.is_none() {
            return Err(PyBufferError::new_err("it has a mask"));
        }
        let typestr: String = field("typestr")?.extract()?;
        let (element, item) = element(&typestr).ok_or_else(|| {
            PyBufferError::new_err(format!("its typestr {typestr:?} is not that of plain data"))
        })?;
        let (start, is_read_only): (usize, bool) = field("data")?.extract()?;
        let (shape, strides): (Vec<i64>, Option<Vec<i64>>) =
            (field("shape")?.extract()?, field("strides")?.extract()?);
        let count = dlpack::contiguous_count(&shape, &strides.unwrap_or_default(), item);
        let stream: Option<usize> = field("stream")?.extract()?;
        // SAFETY: the interface promises a stream that lives as long as the array, or the handle of a default one.
        let stream = stream.map_or(Stream::DEFAULT, |handle| unsafe { Stream::from_raw(handle as _) });
        Ok(Self { start: start as _, is_read_only, count, item, element, stream })
    }
}

/// The type and the size of an element, from a string such as `<f4`.
fn element(typestr: &str) -> Option<(Element, usize)> {
    let (&[order, kind], size) = typestr.as_bytes().split_first_chunk::<2>()?;
    let size: usize = str::from_utf8(size).ok()?.split('[').next()?.parse().ok().filter(|&size| size > 0)?;
    let foreign = if cfg!(target_endian = "little") { b'>' } else { b'<' };
    let element = match kind {
        b'O' | b'U' => return None,
        _ if order == foreign && size > 1 => Element::Opaque,
        b'i' => Element::of_dlpack(code::INT, size),
        b'u' => Element::of_dlpack(code::UINT, size),
        b'f' => Element::of_dlpack(code::FLOAT, size),
        b'c' => Element::of_dlpack(code::COMPLEX, size),
        b'b' => Element::of_dlpack(code::BOOL, size),
        _ => Element::Opaque,
    };
    Some((element, size))
}
