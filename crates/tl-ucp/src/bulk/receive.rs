//! The receiving side of offers.

use std::cell::{Cell, RefCell};
use std::ffi::c_void;
use std::ptr;
use std::rc::Rc;

use allhands_ucx_sys::*;
use hashbrown::HashMap;

use super::stream::Stream;
use super::{Offer, PROBE, parameters};
use crate::endpoint::force_shut;
use crate::inbox::{Envelope, Inbox};
use crate::worker::{Request, Worker, started};

/// An offer that has been neither fetched nor declined.
pub(super) struct Waiting {
    descriptor: *mut c_void,
    /// UCX's own endpoint back to the sender. It vanishes without notice when the sender does.
    endpoint: ucp_ep_h,
    pub(super) len: usize,
    pub(super) source: u64,
    streamed: bool,
}

/// The offers that wait. UCX's callbacks add to them.
#[derive(Default)]
pub(crate) struct Arrivals {
    last_id: Cell<u64>,
    pub(super) refusing: Cell<bool>,
    pub(super) waiting: RefCell<HashMap<u64, Waiting>>,
}

impl Waiting {
    /// # Safety
    ///
    /// The offer arrived on `worker`.
    pub(super) unsafe fn decline(self, worker: &Worker) {
        // SAFETY: the descriptor is this worker's and is used once.
        unsafe { worker.ucx.ucp_am_data_release(worker.raw, self.descriptor) };
    }

    /// # Safety
    ///
    /// The offer arrived on `worker`. `into` has room for it until the fetch ends or is withdrawn.
    pub(super) unsafe fn fetch(
        self,
        worker: &Rc<Worker>,
        into: *mut u8,
        stream_type: ucp_datatype_t,
    ) -> Fetch {
        // SAFETY: the caller vouches for the buffer.
        let stream = self.streamed.then(|| unsafe { Stream::new(into, self.len) });
        let buffer = stream.as_ref().map_or(into.cast(), Stream::as_buffer);
        let param = parameters(self.streamed.then_some(stream_type));
        // SAFETY: the descriptor is this worker's and is used once, and the buffer is of the datatype's kind.
        let request = unsafe {
            Request::new(
                worker,
                worker.ucx.ucp_am_recv_data_nbx(worker.raw, self.descriptor, buffer, self.len, &param),
            )
        };
        Fetch { request, source: self.source, stream, endpoint: self.endpoint }
    }
}

pub(super) struct Fetch {
    pub(super) request: Request,
    pub(super) source: u64,
    pub(super) stream: Option<Rc<Stream>>,
    endpoint: ucp_ep_h,
}

impl Fetch {
    /// Forces shut the endpoint that the data comes through, so that the request ends.
    pub(super) fn abort(&self) {
        if self.request.outcome().is_some() {
            return;
        }
        let worker = &self.request.worker;
        let mut param = parameters(None);
        param.op_attr_mask |= UCP_OP_ATTR_FLAG_FORCE_IMM_CMPL;
        // SAFETY: UCX ends an endpoint's requests before it frees it, so it is still there. It may have failed or
        // been shut, though, and must then not be closed again. A send tells: it is refused with an error.
        unsafe {
            let probe =
                worker.ucx.ucp_am_send_nbx(self.endpoint, PROBE, ptr::null(), 0, ptr::null(), 0, &param);
            if matches!(started(probe), Err(UCS_OK | UCS_ERR_NO_RESOURCE)) {
                force_shut(worker, self.endpoint);
            }
        }
    }
}

impl Drop for Fetch {
    /// UCX 1.13 aborts the process if a worker is destroyed under a fetch.
    fn drop(&mut self) {
        if let Some(stream) = &self.stream {
            stream.withdraw();
        }
        self.abort();
    }
}

/// The [`Handler`](crate::inbox::Handler) of offers.
pub(super) unsafe extern "C" fn on_offer<const STREAMED: bool>(
    inbox: *mut c_void,
    header: *const c_void,
    header_length: usize,
    descriptor: *mut c_void,
    len: usize,
    param: *const ucp_am_recv_param_t,
) -> ucs_status_t {
    // SAFETY: the argument is the worker's inbox, and UCX lends the header and the parameters for this call.
    let (inbox, envelope, param) =
        unsafe { (&*inbox.cast::<Inbox>(), Envelope::read(header, header_length), &*param) };
    let (arrivals, expected) =
        (&inbox.arrivals, u64::from(UCP_AM_RECV_ATTR_FLAG_RNDV | UCP_AM_RECV_ATTR_FIELD_REPLY_EP));
    let Some(envelope) =
        envelope.filter(|_| param.recv_attr & expected == expected && !arrivals.refusing.get())
    else {
        return UCS_OK;
    };
    let id = arrivals.last_id.get() + 1;
    arrivals.last_id.set(id);
    let waiting =
        Waiting { descriptor, endpoint: param.reply_ep, len, source: envelope.source(), streamed: STREAMED };
    arrivals.waiting.borrow_mut().insert(id, waiting);
    inbox.offer(envelope, Offer { id, len });
    UCS_INPROGRESS
}
