//! Our UCP generic datatype. With it, UCX reaches the caller's buffer only through our pack and unpack callbacks,
//! so the buffer can be exchanged while UCX has the request.
//!
//! An eager message over RDMA that UCX has to queue is moved to a copy that way. In a rendezvous over TCP, a receiver
//! can detach its buffer at any time, and UCX stays off its zero-copy path, which crashes a rank whose peer dies.

use std::cell::Cell;
use std::ffi::c_void;
use std::ptr;
use std::rc::Rc;
use std::sync::OnceLock;

use allhands_ucx_sys::*;

use crate::Error;
use crate::worker::check;

/// What UCX is given in place of a buffer. UCX holds a reference to it from the start of a transfer to its finish.
#[derive(Default)]
pub(crate) struct GenericBuffer {
    /// Null once detached.
    buffer: Cell<*mut u8>,
    len: Cell<usize>,
}

impl GenericBuffer {
    /// # Safety
    ///
    /// `len` bytes at `buffer` can be read by a send, or written by a receive, until UCX finishes with the
    /// transfer or the buffer is detached.
    pub(crate) unsafe fn new(buffer: *mut u8, len: usize) -> Rc<Self> {
        Rc::new(Self { buffer: Cell::new(buffer), len: Cell::new(len) })
    }

    /// Makes a send read from `bytes`.
    ///
    /// # Safety
    ///
    /// They stay readable until UCX finishes with the send or this is called again.
    #[inline]
    pub(crate) unsafe fn point_at(&self, bytes: &[u8]) {
        self.buffer.set(bytes.as_ptr().cast_mut());
        self.len.set(bytes.len());
    }

    /// The pointer that goes with [`datatype`].
    pub(crate) fn as_buffer(self: &Rc<Self>) -> *mut c_void {
        Rc::as_ptr(self).cast_mut().cast()
    }

    /// Makes a receive drop whatever else arrives. A send is never detached, since the peer would take what
    /// it got for the data.
    pub(crate) fn detach(&self) {
        self.buffer.set(ptr::null_mut());
    }
}

/// It is made once and kept, because abandoned transfers use it until their workers are gone.
pub(crate) fn datatype(ucx: &Ucx) -> Result<ucp_datatype_t, Error> {
    static DATATYPE: OnceLock<Result<ucp_datatype_t, Error>> = OnceLock::new();
    let create = || {
        let callbacks = ucp_generic_dt_ops_t {
            start_pack: Some(start_pack),
            start_unpack: Some(start_unpack),
            packed_size: Some(packed_size),
            pack: Some(pack),
            unpack: Some(unpack),
            finish: Some(finish),
        };
        let mut datatype = 0;
        // SAFETY: UCX copies the callbacks.
        let status = unsafe { ucx.ucp_dt_create_generic(&callbacks, ptr::null_mut(), &mut datatype) };
        check(ucx, "create a datatype", status).map(|()| datatype)
    };
    DATATYPE.get_or_init(create).clone()
}

unsafe extern "C" fn start_pack(context: *mut c_void, generic: *const c_void, count: usize) -> *mut c_void {
    // SAFETY: UCX calls this under the same conditions as `start_unpack`.
    unsafe { start_unpack(context, generic.cast_mut(), count) }
}

unsafe extern "C" fn start_unpack(_: *mut c_void, generic: *mut c_void, _: usize) -> *mut c_void {
    // SAFETY: UCX calls this from within the call that was given `GenericBuffer::as_buffer`.
    unsafe { Rc::increment_strong_count(generic.cast::<GenericBuffer>()) };
    generic
}

unsafe extern "C" fn packed_size(generic: *mut c_void) -> usize {
    // SAFETY: UCX holds a reference.
    unsafe { (*generic.cast::<GenericBuffer>()).len.get() }
}

unsafe extern "C" fn pack(generic: *mut c_void, offset: usize, into: *mut c_void, room: usize) -> usize {
    // SAFETY: UCX holds a reference and has `room` bytes at `into`, and the copy stays within the buffer.
    unsafe {
        let generic = &*generic.cast::<GenericBuffer>();
        let length = room.min(generic.len.get().saturating_sub(offset));
        if length > 0 {
            allhands_transport::copy(generic.buffer.get().add(offset), into.cast(), length);
        }
        length
    }
}

unsafe extern "C" fn unpack(
    generic: *mut c_void,
    offset: usize,
    bytes: *const c_void,
    length: usize,
) -> ucs_status_t {
    // SAFETY: UCX holds a reference.
    let generic = unsafe { &*generic.cast::<GenericBuffer>() };
    if offset > generic.len.get() || length > generic.len.get() - offset {
        return UCS_ERR_MESSAGE_TRUNCATED;
    }
    if !generic.buffer.get().is_null() {
        // SAFETY: UCX lends `length` bytes, and the copy stays within a buffer that has not been detached.
        unsafe { generic.buffer.get().add(offset).copy_from_nonoverlapping(bytes.cast(), length) };
    }
    UCS_OK
}

unsafe extern "C" fn finish(generic: *mut c_void) {
    // SAFETY: UCX gives up the reference that it took at the start.
    unsafe { Rc::decrement_strong_count(generic.cast::<GenericBuffer>()) };
}
