//! Memory of the library's, lent to Python by the buffer protocol.

use std::ffi::c_int;

use pyo3::exceptions::PyMemoryError;
use pyo3::ffi;
use pyo3::prelude::*;

use crate::handle::Handle;

/// Writable bytes. Their owner lives as long as any view of them.
#[pyclass(frozen, module = "allhands._native")]
pub struct Memory {
    address: usize,
    len: usize,
    _owner: Handle<Box<dyn Send + Sync>>,
}

impl Memory {
    /// # Safety
    /// The bytes are writable and stay in place as long as `owner` lives, which holds no reference to them.
    pub unsafe fn new(start: *mut u8, len: usize, owner: impl Send + Sync + 'static) -> Self {
        Self { address: start.expose_provenance(), len, _owner: Handle::new("memory", Box::new(owner)) }
    }
}

/// Lets forked children inherit memory that may be a part of a shared segment. They would otherwise crash on the
/// first use of an array that was made from it.
pub fn keep_across_fork(start: *mut u8, len: usize) {
    // SAFETY: `sysconf` takes no pointers, and this advice changes neither a mapping nor its contents.
    unsafe {
        let before = start.addr() % libc::sysconf(libc::_SC_PAGESIZE) as usize;
        libc::madvise(start.wrapping_sub(before).cast(), before + len, libc::MADV_DOFORK);
    }
}

impl From<Vec<u8>> for Memory {
    fn from(mut bytes: Vec<u8>) -> Self {
        // SAFETY: a vector's elements stay in place when it moves.
        unsafe { Self::new(bytes.as_mut_ptr(), bytes.len(), bytes) }
    }
}

#[pymethods]
impl Memory {
    /// Zeroed bytes. Unlike a `bytearray`'s, their pages are not touched until they are used.
    #[new]
    fn zeroed(len: usize) -> PyResult<Self> {
        let bytes = bytemuck::allocation::try_zeroed_vec(len);
        bytes.map(Self::from).map_err(|()| PyMemoryError::new_err(format!("{len} bytes cannot be allocated")))
    }

    unsafe fn __getbuffer__(this: Bound<'_, Self>, view: *mut ffi::Py_buffer, flags: c_int) -> PyResult<()> {
        let Self { address, len, .. } = *this.get();
        let start = std::ptr::with_exposed_provenance_mut(address);
        // SAFETY: Python passes a view to fill in. That takes a reference to this object, and so keeps the bytes.
        match unsafe { ffi::PyBuffer_FillInfo(view, this.as_ptr(), start, len as isize, 0, flags) } {
            0 => Ok(()),
            _ => Err(PyErr::fetch(this.py())),
        }
    }
}
