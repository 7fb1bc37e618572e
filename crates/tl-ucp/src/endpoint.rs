//! An endpoint, and the way a message leaves through it.
//!
//! A message is first offered to UCX for immediate completion only. Over TCP that is one `sendmsg` straight
//! from the caller's buffer, after which UCX copies whatever tail the socket did not take. If UCX cannot take
//! it so, it is copied into a *parcel* and queued. Either way UCX never holds on to the caller's memory.

use std::cell::{Cell, RefCell};
use std::ffi::c_void;
use std::ptr;
use std::rc::Rc;

use allhands_ucx_sys::*;

use crate::inbox::{Envelope, Inbox, MESSAGE};
use crate::worker::{Request, Worker, printed, started, status_text};
use crate::{Sent, log};

/// An endpoint queues at most this many parcels, and takes no more once they hold this many bytes.
const QUEUED_PARCELS: usize = 64;
const QUEUED_BYTES: usize = 64 << 10;
/// A longer payload is not worth copying just because the socket is full.
const WORTH_COPYING: usize = 4 << 10;
/// How many idle parcels, and how many bytes in them, are kept for reuse.
const SPARE_PARCELS: usize = 256;
const SPARE_BYTES: usize = 4 << 20;

/// The part of an endpoint that UCX's callbacks reach.
struct Shared {
    ucx: &'static Ucx,
    inbox: Rc<Inbox>,
    /// The peer that fails when this endpoint does.
    vital_to: Option<u64>,
    status: Cell<ucs_status_t>,
    queued_parcels: Cell<usize>,
    queued_bytes: Cell<usize>,
    /// Whether a message has left, which shows that the peer was once reachable.
    reached: Cell<bool>,
}

impl Shared {
    #[cold]
    fn fail(&self, status: ucs_status_t) {
        if self.status.get() == UCS_OK {
            self.status.set(status);
            self.inbox.broken.borrow_mut().extend(self.vital_to);
        }
    }
}

/// A copy of a message, which belongs to UCX while it is queued.
#[derive(Default)]
struct Parcel {
    envelope: Envelope,
    payload: Vec<u8>,
    endpoint: Option<Rc<Shared>>,
}

/// The parcels of a transport.
#[derive(Default)]
pub(crate) struct Parcels {
    #[expect(clippy::vec_box, reason = "UCX is given the address of each")]
    spare: RefCell<Vec<Box<Parcel>>>,
    spare_bytes: Cell<usize>,
    queued: Cell<usize>,
}

impl Parcels {
    pub(crate) fn any_queued(&self) -> bool {
        self.queued.get() > 0
    }
}

impl Parcel {
    fn pack(endpoint: &Rc<Shared>, envelope: &Envelope, payload: &[u8]) -> Box<Self> {
        let parcels = &endpoint.inbox.parcels;
        let mut parcel = parcels.spare.borrow_mut().pop().unwrap_or_default();
        parcels.spare_bytes.update(|bytes| bytes - parcel.payload.capacity());
        parcels.queued.update(|count| count + 1);
        endpoint.queued_parcels.update(|count| count + 1);
        endpoint.queued_bytes.update(|bytes| bytes + payload.len());
        parcel.envelope = *envelope;
        parcel.payload.clear();
        parcel.payload.extend_from_slice(payload);
        parcel.endpoint = Some(endpoint.clone());
        parcel
    }

    fn retire(mut self: Box<Self>, status: ucs_status_t) {
        let Some(endpoint) = self.endpoint.take() else { return };
        match status {
            UCS_OK => endpoint.reached.set(true),
            error => endpoint.fail(error),
        }
        let parcels = &endpoint.inbox.parcels;
        parcels.queued.update(|count| count - 1);
        endpoint.queued_parcels.update(|count| count - 1);
        endpoint.queued_bytes.update(|bytes| bytes - self.payload.len());
        let mut spare = parcels.spare.borrow_mut();
        if spare.len() < SPARE_PARCELS && parcels.spare_bytes.get() < SPARE_BYTES {
            parcels.spare_bytes.update(|bytes| bytes + self.payload.capacity());
            spare.push(self);
        }
    }
}

/// A connection to a peer's worker. Dropping it forces it shut.
pub(crate) struct Endpoint {
    pub(crate) worker: Rc<Worker>,
    pub(crate) raw: ucp_ep_h,
    shared: Rc<Shared>,
    /// Its transports and devices, such as `tcp/lo`. The lane for messages is first.
    pub(crate) lanes: String,
    pub(crate) over_tcp: bool,
    /// The longest payload that UCX has taken at once.
    longest_direct: Cell<usize>,
}

impl Endpoint {
    /// Starts connecting. If the endpoint fails later, `vital_to` is put among the inbox's broken peers.
    ///
    /// `address` comes from an [`Address`](crate::address::Address).
    pub(crate) fn new(worker: &Rc<Worker>, address: &[u8], vital_to: Option<u64>) -> Result<Self, String> {
        let ucx = worker.ucx;
        let shared = Rc::new(Shared {
            ucx,
            inbox: worker.inbox.clone(),
            vital_to,
            status: Cell::new(UCS_OK),
            queued_parcels: Cell::new(0),
            queued_bytes: Cell::new(0),
            reached: Cell::new(false),
        });
        let fields = UCP_EP_PARAM_FIELD_REMOTE_ADDRESS
            | UCP_EP_PARAM_FIELD_ERR_HANDLING_MODE
            | UCP_EP_PARAM_FIELD_ERR_HANDLER;
        let params = ucp_ep_params_t {
            field_mask: fields.into(),
            address: address.as_ptr().cast(),
            err_mode: UCP_ERR_HANDLING_MODE_PEER,
            err_handler: ucp_err_handler_t { cb: Some(on_error), arg: Rc::as_ptr(&shared).cast_mut().cast() },
            ..Default::default()
        };
        let mut raw = ptr::null_mut();
        log::take();
        // SAFETY: the address passed its checksum, so a worker made it. UCX calls the handler only until the
        // endpoint is closed, and `shared` lives longer.
        let status = unsafe { ucx.ucp_ep_create(worker.raw, &params, &mut raw) };
        if status != UCS_OK {
            return Err(log::explain(&status_text(ucx, status)));
        }
        // SAFETY: the endpoint and the stream are open.
        let lanes = parse_lanes(&printed(|stream| unsafe { ucx.ucp_ep_print_info(raw, stream) }));
        let over_tcp = lanes.starts_with("tcp/");
        Ok(Self { worker: worker.clone(), raw, shared, lanes, over_tcp, longest_direct: Cell::new(0) })
    }

    pub(crate) fn failure(&self) -> Option<String> {
        let status = self.shared.status.get();
        (status != UCS_OK).then(|| status_text(self.worker.ucx, status))
    }

    pub(crate) fn has_reached_peer(&self) -> bool {
        self.shared.reached.get()
    }

    #[inline]
    pub(crate) fn send(&self, envelope: &Envelope, payload: &[u8]) -> Sent {
        let shared = &*self.shared;
        if shared.status.get() != UCS_OK {
            return Sent::Failed;
        }
        if shared.queued_parcels.get() == 0 {
            let param = eager(UCP_OP_ATTR_FLAG_FORCE_IMM_CMPL);
            // SAFETY: with this flag UCX makes no request, so it is done with both buffers when it returns.
            match unsafe { self.post(envelope, payload, &param) } as isize as ucs_status_t {
                UCS_OK => {
                    self.longest_direct.update(|longest| longest.max(payload.len()));
                    shared.reached.set(true);
                    return Sent::Done;
                }
                UCS_ERR_NO_RESOURCE => {}
                error => {
                    shared.fail(error);
                    return Sent::Failed;
                }
            }
        }
        self.enqueue(envelope, payload)
    }

    fn enqueue(&self, envelope: &Envelope, payload: &[u8]) -> Sent {
        let shared = &*self.shared;
        // UCX has taken this length before, so the socket is full, and UCX already waits for it to drain.
        let socket_full =
            self.over_tcp && (WORTH_COPYING..=self.longest_direct.get()).contains(&payload.len());
        if socket_full
            || shared.queued_parcels.get() >= QUEUED_PARCELS
            || shared.queued_bytes.get() >= QUEUED_BYTES
        {
            return Sent::Busy;
        }
        let parcel = Box::into_raw(Parcel::pack(&self.shared, envelope, payload));
        let mut param = eager(UCP_OP_ATTR_FIELD_CALLBACK | UCP_OP_ATTR_FIELD_USER_DATA);
        param.cb.send = Some(on_sent);
        param.user_data = parcel.cast();
        // SAFETY: the parcel lives until it is retired: by `on_sent` if UCX made a request, else here.
        unsafe {
            if let Err(status) = started(self.post(&(*parcel).envelope, &(*parcel).payload, &param)) {
                Box::from_raw(parcel).retire(status);
            }
        }
        if shared.status.get() == UCS_OK { Sent::Done } else { Sent::Failed }
    }

    /// # Safety
    ///
    /// If a request is returned, `envelope` and `payload` stay as they are until it ends.
    #[inline]
    unsafe fn post(
        &self,
        envelope: &Envelope,
        payload: &[u8],
        param: &ucp_request_param_t,
    ) -> ucs_status_ptr_t {
        let (header, data) = (ptr::from_ref(envelope).cast(), payload.as_ptr().cast());
        // SAFETY: the endpoint is open, and the caller vouches for the buffers.
        unsafe {
            self.worker.ucx.ucp_am_send_nbx(
                self.raw,
                MESSAGE,
                header,
                Envelope::SIZE,
                data,
                payload.len(),
                param,
            )
        }
    }

    /// Ends when the peer's UCX has taken in all that was sent, or the endpoint fails or is dropped.
    pub(crate) fn flush(&self) -> Request {
        // SAFETY: the endpoint is open and belongs to the worker.
        unsafe { Request::new(&self.worker, self.worker.ucx.ucp_ep_flush_nbx(self.raw, &Default::default())) }
    }
}

impl Drop for Endpoint {
    fn drop(&mut self) {
        // The parcels that this cancels are no failure of the peer.
        self.shared.status.set(UCS_ERR_CANCELED);
        // SAFETY: the endpoint is open, belongs to the worker, and is not used again.
        unsafe { force_shut(&self.worker, self.raw) };
    }
}

/// Closes an endpoint without waiting for the peer. Its requests end with an error at a later progress.
///
/// # Safety
///
/// The endpoint is open and belongs to `worker`.
pub(crate) unsafe fn force_shut(worker: &Rc<Worker>, endpoint: ucp_ep_h) {
    let param = ucp_request_param_t {
        op_attr_mask: UCP_OP_ATTR_FIELD_FLAGS,
        flags: UCP_EP_CLOSE_FLAG_FORCE,
        ..Default::default()
    };
    // SAFETY: the caller vouches for the endpoint.
    drop(unsafe { Request::new(worker, worker.ucx.ucp_ep_close_nbx(endpoint, &param)) });
}

#[inline]
fn eager(attributes: ucp_op_attr_t) -> ucp_request_param_t {
    ucp_request_param_t {
        op_attr_mask: attributes | UCP_OP_ATTR_FIELD_FLAGS | UCP_OP_ATTR_FIELD_MEMORY_TYPE,
        flags: UCP_AM_SEND_FLAG_EAGER,
        memory_type: UCS_MEMORY_TYPE_HOST,
        ..Default::default()
    }
}

unsafe extern "C" fn on_error(shared: *mut c_void, _: ucp_ep_h, status: ucs_status_t) {
    // SAFETY: `Endpoint::new` passed this, and the endpoint is still open.
    unsafe { &*shared.cast::<Shared>() }.fail(status);
}

unsafe extern "C" fn on_sent(request: *mut c_void, status: ucs_status_t, parcel: *mut c_void) {
    // SAFETY: `enqueue` gave up this box and the request, and UCX calls back once.
    unsafe {
        let parcel = Box::from_raw(parcel.cast::<Parcel>());
        if let Some(endpoint) = &parcel.endpoint {
            endpoint.ucx.ucp_request_free(request);
        }
        parcel.retire(status);
    }
}

/// Picks `tcp/lo` out of lines such as `#  lane[0]:  1:tcp/lo.0 md[1] -> md[1]/tcp/sysdev[255] am wireup`.
fn parse_lanes(info: &str) -> String {
    let mut lanes = Vec::new();
    for line in info.lines().filter(|line| line.contains(" lane[")) {
        let resource = line.split_whitespace().find(|word| word.contains('/'));
        let Some((name, _path)) = resource.and_then(|word| word.split_once(':')?.1.rsplit_once('.')) else {
            continue;
        };
        if line.split_whitespace().any(|word| word == "am") {
            lanes.retain(|lane| *lane != name);
            lanes.insert(0, name);
        } else if !lanes.contains(&name) {
            lanes.push(name);
        }
    }
    lanes.join(", ")
}

#[cfg(test)]
mod tests {
    #[test]
    fn the_lane_for_messages_comes_first() {
        let info = "#   lane[0]:  7:tcp/eth0.100.0 md[1] -> md[1]/tcp/sysdev[255] keepalive\n\
                    #   lane[1]: 12:rc_mlx5/mlx5_0:1.0 md[4] -> md[4]/ib/sysdev[255] rma_bw#0 am\n\
                    #   lane[2]: 12:rc_mlx5/mlx5_0:1.1 md[4] -> md[4]/ib/sysdev[255] rma_bw#1\n";
        assert_eq!(super::parse_lanes(info), "rc_mlx5/mlx5_0:1, tcp/eth0.100");
    }
}
