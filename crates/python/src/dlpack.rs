//! The consumer's side of DLPack, by which tensors of PyTorch, JAX and others lend their memory.

use std::ffi::{CStr, c_int, c_void};
use std::ptr::{self, NonNull};
use std::slice;

use pyo3::exceptions::{PyBufferError, PyTypeError};
use pyo3::prelude::*;
use pyo3::types::PyDict;
use pyo3::{ffi, intern};

use crate::datatype::Element;

const MAJOR_VERSION: u32 = 1;
const READ_ONLY: u64 = 1;
const IS_COPIED: u64 = 2;
const COMPLEX: u8 = 5;
/// Ordinary memory, and the page-locked memory of CUDA and ROCm.
const HOST_DEVICES: [i32; 3] = [1, 3, 11];

/// `DLTensor`.
#[repr(C)]
struct Layout {
    data: *mut u8,
    device_type: i32,
    device_id: i32,
    dimensions: i32,
    code: u8,
    bits: u8,
    lanes: u16,
    shape: *const i64,
    strides: *const i64,
    byte_offset: u64,
}

/// `DLManagedTensor`, from before version 1.
#[repr(C)]
struct Unversioned {
    layout: Layout,
    manager: *mut c_void,
    deleter: Option<unsafe extern "C" fn(*mut Self)>,
}

/// `DLManagedTensorVersioned`.
#[repr(C)]
struct Versioned {
    version: [u32; 2],
    manager: *mut c_void,
    deleter: Option<unsafe extern "C" fn(*mut Self)>,
    flags: u64,
    layout: Layout,
}

/// The start of `DLPackExchangeAPI`, with which a type exports a tensor without a call of Python code.
#[repr(C)]
struct ExchangeApi {
    version: [u32; 2],
    previous: *const c_void,
    allocator: *const c_void,
    export: Option<unsafe extern "C" fn(*mut ffi::PyObject, *mut *mut Versioned) -> c_int>,
}

/// An exported tensor, which keeps its memory alive.
pub struct Tensor(Managed);

enum Managed {
    Unversioned(NonNull<Unversioned>),
    Versioned(NonNull<Versioned>),
}

impl Tensor {
    /// `None` if the object does not know DLPack.
    pub fn new(object: &Bound<'_, PyAny>) -> PyResult<Option<Self>> {
        // PyTorch conjugates lazily, and only `__dlpack__` refuses a tensor with that still to do.
        if let Some(tensor) = Self::by_exchange_api(object)?.filter(|it| it.layout().code != COMPLEX) {
            return Ok(Some(tensor));
        }
        let py = object.py();
        let Some(export) = object.getattr_opt(intern!(py, "__dlpack__"))? else { return Ok(None) };
        let options = PyDict::new(py);
        options.set_item(intern!(py, "max_version"), (MAJOR_VERSION, 0))?;
        options.set_item(intern!(py, "copy"), false)?;
        let capsule = match export.call((), Some(&options)) {
            Err(error) if error.is_instance_of::<PyTypeError>(py) => export.call0()?,
            capsule => capsule?,
        };
        if let Some(managed) = consume(&capsule, c"dltensor_versioned", c"used_dltensor_versioned") {
            return Self::versioned(managed).map(Some);
        }
        match consume(&capsule, c"dltensor", c"used_dltensor") {
            Some(managed) => Ok(Some(Self(Managed::Unversioned(managed)))),
            None => Err(PyBufferError::new_err("its __dlpack__ returned no DLPack capsule")),
        }
    }

    fn by_exchange_api(object: &Bound<'_, PyAny>) -> PyResult<Option<Self>> {
        let py = object.py();
        let capsule = object.get_type().getattr_opt(intern!(py, "__dlpack_c_exchange_api__"))?;
        let api = capsule.and_then(|capsule| pointer::<ExchangeApi>(&capsule, c"dlpack_exchange_api"));
        // SAFETY: a capsule of that name points to a static table, which starts with its version.
        let api = api.map(|api| unsafe { api.as_ref() }).filter(|api| api.version[0] == MAJOR_VERSION);
        let Some(export) = api.and_then(|api| api.export) else { return Ok(None) };
        let mut managed = ptr::null_mut();
        // SAFETY: the function belongs to the object's type, and this thread is attached.
        if unsafe { export(object.as_ptr(), &mut managed) } != 0 {
            return Err(PyErr::fetch(py));
        }
        NonNull::new(managed).map(Self::versioned).transpose()
    }

    fn versioned(managed: NonNull<Versioned>) -> PyResult<Self> {
        let tensor = Self(Managed::Versioned(managed));
        // SAFETY: the tensor is ours until it is dropped, and every version starts with these numbers.
        match unsafe { (*managed.as_ptr()).version[0] } {
            MAJOR_VERSION => Ok(tensor),
            other => Err(PyBufferError::new_err(format!("it uses version {other} of DLPack"))),
        }
    }

    fn layout(&self) -> &Layout {
        // SAFETY: the producer keeps the structure until its deleter is called.
        unsafe {
            match &self.0 {
                Managed::Unversioned(managed) => &managed.as_ref().layout,
                Managed::Versioned(managed) => &managed.as_ref().layout,
            }
        }
    }

    /// Writing to a copy would be lost, so that counts too.
    pub fn is_read_only(&self) -> bool {
        // SAFETY: as in `layout`.
        matches!(self.0, Managed::Versioned(managed) if unsafe { managed.as_ref() }.flags & (READ_ONLY | IS_COPIED) != 0)
    }

    pub fn is_on_host(&self) -> bool {
        HOST_DEVICES.contains(&self.layout().device_type)
    }

    pub fn start(&self) -> *mut u8 {
        self.layout().data.wrapping_add(self.layout().byte_offset as usize)
    }

    /// The type and the size of an element, if that is a whole number of bytes.
    pub fn element(&self) -> Option<(Element, usize)> {
        let Layout { code, bits, lanes, .. } = *self.layout();
        let bits = usize::from(bits) * usize::from(lanes);
        let element = if lanes == 1 { Element::of_dlpack(code, bits / 8) } else { Element::Opaque };
        (bits > 0 && bits.is_multiple_of(8)).then_some((element, bits / 8))
    }

    /// The number of elements, if they follow each other in row-major order.
    pub fn contiguous_count(&self) -> Option<usize> {
        let Layout { dimensions, shape, strides, .. } = *self.layout();
        let list = |start: *const i64| match start.is_null() {
            true => &[][..],
            // SAFETY: the shape and the strides have an entry for each dimension.
            false => unsafe { slice::from_raw_parts(start, dimensions as usize) },
        };
        let (shape, strides) = (list(shape), list(strides));
        if shape.contains(&0) {
            return Some(0);
        }
        let mut count = 1i64;
        for (axis, &extent) in shape.iter().enumerate().rev() {
            if extent != 1 && strides.get(axis).is_some_and(|&stride| stride != count) {
                return None;
            }
            count = count.checked_mul(extent)?;
        }
        count.try_into().ok()
    }
}

impl Drop for Tensor {
    fn drop(&mut self) {
        // SAFETY: the tensor is ours, and is deleted once.
        unsafe {
            match self.0 {
                Managed::Unversioned(it) => (*it.as_ptr()).deleter.map(|delete| delete(it.as_ptr())),
                Managed::Versioned(it) => (*it.as_ptr()).deleter.map(|delete| delete(it.as_ptr())),
            };
        }
    }
}

/// What the object points to, if it is a capsule with this name.
fn pointer<T>(capsule: &Bound<'_, PyAny>, name: &CStr) -> Option<NonNull<T>> {
    // SAFETY: the first function accepts any object, and the second cannot fail after it.
    unsafe {
        (ffi::PyCapsule_IsValid(capsule.as_ptr(), name.as_ptr()) != 0)
            .then(|| NonNull::new(ffi::PyCapsule_GetPointer(capsule.as_ptr(), name.as_ptr()).cast()))?
    }
}

/// Takes over a capsule's tensor. The new name tells the capsule not to delete it.
fn consume<T>(capsule: &Bound<'_, PyAny>, name: &CStr, used: &'static CStr) -> Option<NonNull<T>> {
    // SAFETY: the object is a capsule, and the name outlives it.
    pointer(capsule, name).inspect(|_| _ = unsafe { ffi::PyCapsule_SetName(capsule.as_ptr(), used.as_ptr()) })
}
