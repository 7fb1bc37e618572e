//! From a Python object to memory that the engine can use: by the buffer protocol, or else by DLPack, or else by
//! `__cuda_array_interface__`.

use std::ffi::{CStr, c_int};
use std::hint::black_box;
use std::ptr;

use allhands_core::{Datatype, MemoryKind, cuda};
use pyo3::exceptions::PyMemoryError;
use pyo3::prelude::*;
use pyo3::{IntoPyObjectExt, ffi, intern};

use crate::cuda_array::{self, CudaArray};
use crate::datatype::Element;
use crate::dlpack;
use crate::error::invalid;
use crate::memory::Memory;

const CONTIGUOUS: &str = "pass a copy, as from numpy.ascontiguousarray or Tensor.contiguous";

/// An object's contiguous memory, which stays valid and in place until this is dropped.
///
/// It is neither `Send` nor `Sync`, since it must be dropped while attached to the interpreter.
pub struct Buffer {
    pub start: *mut u8,
    /// In bytes.
    pub len: usize,
    /// The bytes in an element: at least 1, and a divisor of `len`.
    pub item: usize,
    pub element: Element,
    pub memory: MemoryKind,
    _export: Export,
}

#[allow(dead_code, reason = "they are held for their drops")]
enum Export {
    View(View),
    Tensor(dlpack::Tensor),
    Array(Py<PyAny>),
}

impl Buffer {
    /// A buffer in host memory. `name` is what errors call the argument.
    #[inline]
    pub fn new(name: &str, object: &Bound<'_, PyAny>, writable: bool) -> PyResult<Self> {
        let buffer = Self::on_any_device(name, object, writable)?;
        if buffer.memory != MemoryKind::Host {
            return Err(invalid(format!("`{name}` is in a device's memory, but must be in the host's")));
        }
        Ok(buffer)
    }

    /// The same in host or CUDA memory.
    #[inline]
    pub fn on_any_device(name: &str, object: &Bound<'_, PyAny>, writable: bool) -> PyResult<Self> {
        // SAFETY: the object is alive, and this thread is attached.
        let exported = match unsafe { ffi::PyObject_CheckBuffer(object.as_ptr()) } {
            0 => Self::of_tensor(name, object),
            // The types of CuPy and JAX have the buffer protocol, which fails for an array on a GPU.
            _ => Self::of_view(object).or_else(|cause| match cuda_array::interface(object) {
                Ok(Some(_)) => Self::of_tensor(name, object),
                _ => Err(cause),
            }),
        };
        match exported {
            Ok((_, true)) if writable => Err(invalid(format!(
                "`{name}` is read-only, but this call writes to it; pass a writable array"
            ))),
            Ok((buffer, _)) => Ok(buffer),
            Err(cause) => Err(invalid(format!("`{name}` cannot be used: {cause}"))),
        }
    }

    /// New memory with the bytes of these buffers one after another.
    ///
    /// # Panics
    /// If one is in a device's memory.
    pub fn joined(py: Python<'_>, parts: &[Self]) -> PyResult<Self> {
        let mut bytes = Vec::new();
        let len = parts.iter().fold(0, |len, part| part.len.saturating_add(len));
        bytes.try_reserve_exact(len).map_err(|cause| PyMemoryError::new_err(cause.to_string()))?;
        for part in parts.iter().filter(|part| part.len > 0) {
            assert_eq!(part.memory, MemoryKind::Host);
            // SAFETY: the export keeps these bytes readable.
            bytes.extend_from_slice(unsafe { &*part.bytes() });
        }
        Self::new("copy", &Memory::from(bytes).into_bound_py_any(py)?, true)
    }

    /// Exports by the buffer protocol, and also returns whether the buffer is read-only.
    #[inline]
    fn of_view(object: &Bound<'_, PyAny>) -> Result<(Self, bool), String> {
        let (view, element) = match View::new(object, ffi::PyBUF_ND | ffi::PyBUF_FORMAT) {
            Ok(view) => {
                let element = Element::of_format(view.format(), view.0.itemsize as usize);
                (view, element)
            }
            Err(error) => Self::without_format(object, &error)?,
        };
        let element = element.ok_or("it holds Python objects; use the methods that end in _object")?;
        let ffi::Py_buffer { buf, len, itemsize, readonly, .. } = *view.0;
        let (start, len, item) = (buf.cast(), len as usize, (itemsize as usize).max(1));
        Ok((
            Self { start, len, item, element, memory: MemoryKind::Host, _export: Export::View(view) },
            readonly != 0,
        ))
    }

    /// NumPy has no format for dates, nor for the types of extensions such as bfloat16.
    #[cold]
    fn without_format(object: &Bound<'_, PyAny>, error: &PyErr) -> Result<(View, Option<Element>), String> {
        let py = object.py();
        let strided = View::new(object, ffi::PyBUF_INDIRECT).map_err(|error| error.value(py).to_string())?;
        // SAFETY: the view is filled in.
        if unsafe { ffi::PyBuffer_IsContiguous(&*strided.0, b'C' as _) } == 0 {
            return Err(format!("it is not C-contiguous; {CONTIGUOUS}"));
        }
        let element = || {
            let dtype = object.getattr(intern!(py, "dtype"))?;
            let is_plain = !dtype.getattr(intern!(py, "hasobject"))?.is_truthy()?;
            let name = dtype.getattr(intern!(py, "name"))?;
            PyResult::Ok(is_plain.then_some(match name.extract()? {
                "bfloat16" => Element::Number(Datatype::Bf16),
                _ => Element::Opaque,
            }))
        };
        Ok((strided, element().map_err(|_| error.value(py).to_string())?))
    }

    fn of_tensor(name: &str, object: &Bound<'_, PyAny>) -> Result<(Self, bool), String> {
        let text = |error: PyErr| error.value(object.py()).to_string();
        let Some(tensor) = dlpack::Tensor::new(object).map_err(text)? else {
            if let Some(interface) = cuda_array::interface(object).map_err(text)? {
                let CudaArray { start, is_read_only, count, item, element, stream } =
                    CudaArray::new(&interface).map_err(text)?;
                let export = Export::Array(object.clone().unbind());
                return Ok((
                    Self::of_elements(start, count, (element, item), MemoryKind::cuda(stream), export)?,
                    is_read_only,
                ));
            }
            let kind = object.get_type().name().map_or_else(|_| "object".into(), |it| it.to_string());
            let advice = match (name, kind.as_str()) {
                ("out", "int" | "str") => "pass `root` and `op` by keyword",
                _ => "pass an array, or use the methods that end in _object",
            };
            return Err(format!("the type {kind} has neither the buffer protocol nor DLPack; {advice}"));
        };
        let memory =
            tensor.memory().ok_or("it is in a device's memory, and not CUDA's; copy it to the host")?;
        let element = tensor.element().ok_or("its elements are not whole bytes")?;
        let (start, count, read_only) = (tensor.start(), tensor.contiguous_count(), tensor.is_read_only());
        Ok((Self::of_elements(start, count, element, memory, Export::Tensor(tensor))?, read_only))
    }

    /// There is a `count` if the elements are contiguous.
    #[inline]
    fn of_elements(
        start: *mut u8,
        count: Option<usize>,
        (element, item): (Element, usize),
        memory: MemoryKind,
        export: Export,
    ) -> Result<Self, String> {
        let count = count.ok_or_else(|| format!("it is not C-contiguous; {CONTIGUOUS}"))?;
        if memory != MemoryKind::Host && !cuda::is_loaded() {
            return Err("it claims to be in CUDA memory, but this process has no CUDA driver".into());
        }
        if start.is_null() && count > 0 {
            return Err("it has no storage".into());
        }
        Ok(Self { start, len: count * item, item, element, memory, _export: export })
    }

    #[inline]
    pub fn bytes(&self) -> *mut [u8] {
        ptr::slice_from_raw_parts_mut(self.start, self.len)
    }

    /// The number of elements.
    #[inline]
    pub fn count(&self) -> usize {
        self.len / self.item
    }

    #[inline]
    pub fn overlaps(&self, other: &Self) -> bool {
        let (ours, theirs) = (self.start.addr(), other.start.addr());
        ours.max(theirs) < (ours + self.len).min(theirs + other.len)
    }
}

/// An export by the buffer protocol. It is boxed because an exporter may point into it.
struct View(Box<ffi::Py_buffer>);

impl View {
    #[inline]
    fn new(object: &Bound<'_, PyAny>, flags: c_int) -> PyResult<Self> {
        // The compiler would turn a box of zeros into `calloc`, which takes a lock where `malloc` does not.
        let mut view = Box::write(black_box(Box::new_uninit()), ffi::Py_buffer::new());
        // SAFETY: the object is alive, the view is writable, and this thread is attached.
        match unsafe { ffi::PyObject_GetBuffer(object.as_ptr(), &mut *view, flags) } {
            0 => Ok(Self(view)),
            _ => Err(PyErr::fetch(object.py())),
        }
    }

    #[inline]
    fn format(&self) -> &[u8] {
        // SAFETY: a format is a C string that lives as long as its export.
        if self.0.format.is_null() { b"B" } else { unsafe { CStr::from_ptr(self.0.format) }.to_bytes() }
    }
}

impl Drop for View {
    #[inline]
    fn drop(&mut self) {
        // SAFETY: the view is filled in and released once. It is not `Send`, so its thread is still attached.
        unsafe { ffi::PyBuffer_Release(&mut *self.0) }
    }
}
