//! The datatype of offers over TCP, with which UCX reaches the caller's buffer only through our callbacks.
//!
//! That lets a receiver withdraw its buffer at any time, and keeps UCX off its zero-copy path for TCP, which
//! crashes a rank whose peer dies.

use std::cell::Cell;
use std::ffi::c_void;
use std::ptr;
use std::rc::Rc;
use std::sync::OnceLock;

use allhands_ucx_sys::*;

use crate::Error;
use crate::worker::check;

/// What UCX is given in place of a buffer. It holds a reference from the start of a transfer to its finish.
pub(super) struct Stream {
    /// Null once withdrawn.
    buffer: Cell<*mut u8>,
    len: usize,
}

impl Stream {
    /// # Safety
    ///
    /// `len` bytes at `buffer` can be read by a send, or written by a receive, until UCX finishes with the
    /// stream or it is withdrawn.
    pub(super) unsafe fn new(buffer: *mut u8, len: usize) -> Rc<Self> {
        Rc::new(Self { buffer: Cell::new(buffer), len })
    }

    /// The pointer that goes with [`datatype`].
    pub(super) fn as_buffer(self: &Rc<Self>) -> *mut c_void {
        Rc::as_ptr(self).cast_mut().cast()
    }

    /// Makes a receive drop whatever else arrives. A send is never withdrawn, since the peer would take what
    /// it got for the data.
    pub(super) fn withdraw(&self) {
        self.buffer.set(ptr::null_mut());
    }
}

/// It is made once and kept, because abandoned transfers use it until their workers are gone.
pub(super) fn datatype(ucx: &Ucx) -> Result<ucp_datatype_t, Error> {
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

unsafe extern "C" fn start_pack(context: *mut c_void, stream: *const c_void, count: usize) -> *mut c_void {
    // SAFETY: UCX calls the two alike.
    unsafe { start_unpack(context, stream.cast_mut(), count) }
}

unsafe extern "C" fn start_unpack(_: *mut c_void, stream: *mut c_void, _: usize) -> *mut c_void {
    // SAFETY: UCX calls this from within the call that was given `Stream::as_buffer`.
    unsafe { Rc::increment_strong_count(stream.cast::<Stream>()) };
    stream
}

unsafe extern "C" fn packed_size(stream: *mut c_void) -> usize {
    // SAFETY: UCX holds a reference.
    unsafe { (*stream.cast::<Stream>()).len }
}

unsafe extern "C" fn pack(stream: *mut c_void, offset: usize, into: *mut c_void, room: usize) -> usize {
    // SAFETY: UCX holds a reference and has `room` bytes at `into`, and the copy stays within the buffer.
    unsafe {
        let stream = &*stream.cast::<Stream>();
        let length = room.min(stream.len.saturating_sub(offset));
        if length > 0 {
            stream.buffer.get().add(offset).copy_to_nonoverlapping(into.cast(), length);
        }
        length
    }
}

unsafe extern "C" fn unpack(
    stream: *mut c_void,
    offset: usize,
    bytes: *const c_void,
    length: usize,
) -> ucs_status_t {
    // SAFETY: UCX holds a reference.
    let stream = unsafe { &*stream.cast::<Stream>() };
    if offset > stream.len || length > stream.len - offset {
        return UCS_ERR_MESSAGE_TRUNCATED;
    }
    if !stream.buffer.get().is_null() {
        // SAFETY: UCX lends `length` bytes, and the copy stays within a buffer that has not been withdrawn.
        unsafe { stream.buffer.get().add(offset).copy_from_nonoverlapping(bytes.cast(), length) };
    }
    UCS_OK
}

unsafe extern "C" fn finish(stream: *mut c_void) {
    // SAFETY: UCX gives up the reference that it took at the start.
    unsafe { Rc::decrement_strong_count(stream.cast::<Stream>()) };
}
