//! From a Python object to memory that the engine can use: by the buffer protocol, or else by DLPack.

use std::ffi::{CStr, c_int};
use std::ptr;

use pyo3::prelude::*;
use pyo3::{ffi, intern};

use crate::datatype::Element;
use crate::dlpack;
use crate::error::invalid;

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
    _export: Export,
}

#[allow(dead_code, reason = "they are held for their drops")]
enum Export {
    View(View),
    Tensor(dlpack::Tensor),
}

impl Buffer {
    /// `name` is what errors call the argument.
    #[inline]
    pub fn new(name: &str, object: &Bound<'_, PyAny>, writable: bool) -> PyResult<Self> {
        // SAFETY: the object is alive, and this thread is attached.
        let exported = match unsafe { ffi::PyObject_CheckBuffer(object.as_ptr()) } {
            0 => Self::of_tensor(object),
            _ => Self::of_view(object),
        };
        match exported {
            Ok((_, true)) if writable => {
                Err(invalid(format!("`{name}` is read-only, but this call writes to it")))
            }
            Ok((buffer, _)) => Ok(buffer),
            Err(cause) => Err(invalid(format!("`{name}` cannot be used: {cause}"))),
        }
    }

    /// With whether it is read-only.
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
        Ok((Self { start, len, item, element, _export: Export::View(view) }, readonly != 0))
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
                name @ "bfloat16" => Element::of_name(name),
                _ => Element::Opaque,
            }))
        };
        Ok((strided, element().map_err(|_| error.value(py).to_string())?))
    }

    fn of_tensor(object: &Bound<'_, PyAny>) -> Result<(Self, bool), String> {
        let tensor = dlpack::Tensor::new(object).map_err(|error| error.value(object.py()).to_string())?;
        let Some(tensor) = tensor else {
            let kind = object.get_type().name().map_or_else(|_| "object".into(), |name| name.to_string());
            return Err(format!(
                "a {kind} has neither the buffer protocol nor DLPack; pass an array, or use the methods that end \
                 in _object"
            ));
        };
        if !tensor.is_on_host() {
            return Err("it is in a device's memory; copy it to the host".into());
        }
        let (element, item) = tensor.element().ok_or("its elements are not whole bytes")?;
        let count =
            tensor.contiguous_count().ok_or_else(|| format!("it is not C-contiguous; {CONTIGUOUS}"))?;
        let (start, read_only) = (tensor.start(), tensor.is_read_only());
        if start.is_null() && count > 0 {
            return Err("it has no storage".into());
        }
        Ok((Self { start, len: count * item, item, element, _export: Export::Tensor(tensor) }, read_only))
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
        let mut view = Box::new(ffi::Py_buffer::new());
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
