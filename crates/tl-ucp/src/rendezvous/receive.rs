//! The receiving side of a rendezvous.

use std::cell::{Cell, RefCell};
use std::ffi::c_void;
use std::ptr;
use std::rc::Rc;

use allhands_transport::Rts;
use allhands_ucx_sys::*;
use hashbrown::HashMap;

use super::reply::ReplyEndpoints;
use super::{EMPTY, parameters};
use crate::endpoint::force_close;
use crate::generic::GenericBuffer;
use crate::receive_handler::AmHeader;
use crate::shared::Shared;
use crate::worker::{Request, Worker, started};

/// An RTS that has been neither accepted nor declined.
pub(super) struct StoredRts {
    descriptor: *mut c_void,
    /// UCX's own endpoint back to the sender. UCX frees it, without telling us, when the sender disconnects.
    endpoint: ucp_ep_h,
    pub(super) len: usize,
    pub(super) source: u64,
    is_generic: bool,
}

/// The RTSs that wait for the caller, by the id that is the first word of [`Rts::descriptor`]. UCX's callbacks add to
/// them.
#[derive(Default)]
pub(crate) struct PendingRts {
    last_id: Cell<u64>,
    pub(super) refusing: Cell<bool>,
    pub(super) by_id: RefCell<HashMap<u64, StoredRts>>,
}

impl StoredRts {
    /// # Safety
    ///
    /// The RTS arrived on `worker`.
    pub(super) unsafe fn decline(self, worker: &Worker) {
        // SAFETY: the descriptor is this worker's and is used once.
        unsafe { worker.ucx.ucp_am_data_release(worker.raw, self.descriptor) };
    }

    /// # Safety
    ///
    /// The RTS arrived on `worker`. `into` has room for the data until the receive ends or is detached.
    pub(super) unsafe fn receive(
        self,
        worker: &Rc<Worker>,
        into: *mut u8,
        generic_type: ucp_datatype_t,
        reply_endpoints: &mut ReplyEndpoints,
    ) -> Receive {
        // SAFETY: the caller keeps `len` bytes at `into` writable until the receive ends or is detached.
        let generic = self.is_generic.then(|| unsafe { GenericBuffer::new(into, self.len) });
        let buffer = generic.as_ref().map_or(into.cast(), GenericBuffer::as_buffer);
        let param = parameters(self.is_generic.then_some(generic_type));
        // SAFETY: the descriptor is this worker's and is used once, and the buffer is of the datatype's kind.
        let request = unsafe {
            Request::new(
                worker,
                worker.ucx.ucp_am_recv_data_nbx(worker.raw, self.descriptor, buffer, self.len, &param),
            )
        };
        let can_outlast_endpoint = !self.is_generic && request.outcome().is_none();
        // SAFETY: UCX has just looked the endpoint up by its id, and would have ended the request if it were gone.
        let while_open =
            can_outlast_endpoint.then(|| unsafe { reply_endpoints.while_open(worker, self.endpoint) });
        Receive { request, source: self.source, generic, endpoint: self.endpoint, while_open }
    }
}

/// A rendezvous receive that has started.
pub(super) struct Receive {
    pub(super) request: Request,
    pub(super) source: u64,
    pub(super) generic: Option<Rc<GenericBuffer>>,
    endpoint: ucp_ep_h,
    /// A request that is pending while the endpoint is open. A receive into a generic buffer needs none: it gives out
    /// no key, so its own request ends before the endpoint is freed.
    while_open: Option<Rc<Request>>,
}

impl Receive {
    /// Force-closes the endpoint that the data comes through, so that the request ends.
    pub(super) fn abort(&self) {
        if self.request.outcome().is_some()
            || self.while_open.as_ref().is_some_and(|it| it.outcome().is_some())
        {
            return;
        }
        let worker = &self.request.worker;
        let mut param = parameters(None);
        param.op_attr_mask |= UCP_OP_ATTR_FLAG_FORCE_IMM_CMPL;
        // SAFETY: UCX ends one of those requests before it frees the endpoint, so it is still there. It may have failed
        // or been closed, though, and must then not be closed again. A send tells: it is refused with an error.
        unsafe {
            let returned =
                worker.ucx.ucp_am_send_nbx(self.endpoint, EMPTY, ptr::null(), 0, ptr::null(), 0, &param);
            if matches!(started(returned), Err(UCS_OK | UCS_ERR_NO_RESOURCE)) {
                force_close(worker, self.endpoint);
            }
        }
    }
}

impl Drop for Receive {
    /// UCX 1.13 aborts the process if a worker is destroyed during a rendezvous receive.
    fn drop(&mut self) {
        if let Some(generic) = &self.generic {
            generic.detach();
        }
        self.abort();
    }
}

/// The [`Handler`](crate::receive_handler::Handler) of an RTS. `GENERIC` says whether the sender uses the generic
/// datatype.
pub(super) unsafe extern "C" fn on_rts<const GENERIC: bool>(
    shared: *mut c_void,
    header: *const c_void,
    header_length: usize,
    descriptor: *mut c_void,
    len: usize,
    param: *const ucp_am_recv_param_t,
) -> ucs_status_t {
    // SAFETY: the argument is the worker's `Shared`, and UCX lends the header and the parameters for this call.
    let (shared, am_header, param) =
        unsafe { (&*shared.cast::<Shared>(), AmHeader::read(header, header_length), &*param) };
    let (pending_rts, expected) =
        (&shared.pending_rts, u64::from(UCP_AM_RECV_ATTR_FLAG_RNDV | UCP_AM_RECV_ATTR_FIELD_REPLY_EP));
    let Some(am_header) =
        am_header.filter(|_| param.recv_attr & expected == expected && !pending_rts.refusing.get())
    else {
        return UCS_OK;
    };
    let id = pending_rts.last_id.get() + 1;
    pending_rts.last_id.set(id);
    let rts = StoredRts {
        descriptor,
        endpoint: param.reply_ep,
        len,
        source: am_header.source(),
        is_generic: GENERIC,
    };
    pending_rts.by_id.borrow_mut().insert(id, rts);
    shared.connections.note_incoming(am_header.source(), param.reply_ep.addr());
    shared.handler.rts(am_header, Rts { len, descriptor: [id, 0, 0, 0] });
    UCS_INPROGRESS
}
