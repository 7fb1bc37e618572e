//! The consumer's side of DLPack, by which tensors of PyTorch, JAX and others lend their memory.

use std::ffi::{CStr, c_int, c_void};
use std::ptr::{self, NonNull};
use std::slice;

use allhands_core::MemoryKind;
use allhands_core::cuda::Stream;
use pyo3::exceptions::{PyBufferError, PyTypeError};
use pyo3::prelude::*;
use pyo3::types::IntoPyDict;
use pyo3::{ffi, intern};

use crate::datatype::Element;
use crate::datatype::code::COMPLEX;

const MAJOR_VERSION: u32 = 1;
const READ_ONLY: u64 = 1;
const IS_COPIED: u64 = 2;
/// Ordinary memory, and the page-locked memory of CUDA and ROCm.
const HOST_DEVICES: [i32; 3] = [1, 3, 11];
/// CUDA's device memory and managed memory.
const CUDA_DEVICES: [i32; 2] = [2, 13];
/// What `__dlpack__` calls CUDA's legacy default stream.
const DEFAULT_STREAM: i32 = 1;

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

/// `DLPackExchangeAPI`, with which a type exports a tensor without a call of Python code.
#[repr(C)]
struct ExchangeApi {
    version: [u32; 2],
    previous: *const c_void,
    allocator: *const c_void,
    export: Option<unsafe extern "C" fn(*mut ffi::PyObject, *mut *mut Versioned) -> c_int>,
    import: *const c_void,
    borrow: *const c_void,
    current_stream: Option<unsafe extern "C" fn(i32, i32, *mut *mut c_void) -> c_int>,
}

/// An exported tensor, which keeps its memory alive, and the stream that an operation on it must wait for.
pub struct Tensor(Managed, Stream);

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
        let Some(export) = object.getattr_opt(intern!(object.py(), "__dlpack__"))? else { return Ok(None) };
        // Only a CUDA tensor may be asked to have a stream wait for it, and an export is the quickest way to tell.
        match Self::by_method(&export, None)? {
            tensor if tensor.is_cuda() => Self::by_method(&export, Some(DEFAULT_STREAM)).map(Some),
            tensor => Ok(Some(tensor)),
        }
    }

    fn by_method(export: &Bound<'_, PyAny>, stream: Option<i32>) -> PyResult<Self> {
        let py = export.py();
        let with_stream = || stream.map(|it| (intern!(py, "stream"), it)).into_py_dict(py);
        let options = with_stream()?;
        options.set_item(intern!(py, "max_version"), (MAJOR_VERSION, 0))?;
        options.set_item(intern!(py, "copy"), false)?;
        let capsule = match export.call((), Some(&options)) {
            Err(error) if error.is_instance_of::<PyTypeError>(py) => {
                export.call((), Some(&with_stream()?))?
            }
            capsule => capsule?,
        };
        if let Some(managed) = consume(&capsule, c"dltensor_versioned", c"used_dltensor_versioned") {
            return Self::versioned(managed);
        }
        match consume(&capsule, c"dltensor", c"used_dltensor") {
            Some(managed) => Ok(Self(Managed::Unversioned(managed), Stream::DEFAULT)),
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
        let Some(mut tensor) = NonNull::new(managed).map(Self::versioned).transpose()? else {
            return Ok(None);
        };
        if tensor.is_cuda() {
            // This export orders nothing, so the operation waits for the producer's current stream.
            let Some(current_stream) = api.and_then(|api| api.current_stream) else { return Ok(None) };
            let (layout, mut stream) = (tensor.layout(), ptr::null_mut());
            // SAFETY: the function is the producer's, and this thread is attached. A current stream is valid.
            unsafe {
                if current_stream(layout.device_type, layout.device_id, &mut stream) != 0 {
                    return Err(PyErr::fetch(py));
                }
                tensor.1 = Stream::from_raw(stream);
            }
        }
        Ok(Some(tensor))
    }

    fn versioned(managed: NonNull<Versioned>) -> PyResult<Self> {
        let tensor = Self(Managed::Versioned(managed), Stream::DEFAULT);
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

    /// A tensor that was exported as a copy counts as read-only, since a write to it would be lost.
    pub fn is_read_only(&self) -> bool {
        // SAFETY: the producer keeps the structure until its deleter is called.
        matches!(self.0, Managed::Versioned(managed) if unsafe { managed.as_ref() }.flags & (READ_ONLY | IS_COPIED) != 0)
    }

    fn is_cuda(&self) -> bool {
        CUDA_DEVICES.contains(&self.layout().device_type)
    }

    /// `None` for the memory of other makers' devices.
    pub fn memory(&self) -> Option<MemoryKind> {
        let host = HOST_DEVICES.contains(&self.layout().device_type).then_some(MemoryKind::Host);
        host.or(self.is_cuda().then(|| MemoryKind::cuda(self.1)))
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
        contiguous_count(list(shape), list(strides), 1)
    }
}

/// The same for any array, whose strides count `unit` for each element. Without strides it is contiguous.
pub fn contiguous_count(shape: &[i64], strides: &[i64], unit: usize) -> Option<usize> {
    if shape.contains(&0) {
        return Some(0);
    }
    let mut step = i64::try_from(unit).ok()?;
    for (axis, &extent) in shape.iter().enumerate().rev() {
        if extent != 1 && strides.get(axis).is_some_and(|&stride| stride != step) {
            return None;
        }
        step = step.checked_mul(extent)?;
    }
    Some(usize::try_from(step).ok()? / unit)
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
