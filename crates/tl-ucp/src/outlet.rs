//! The way a message leaves through an endpoint.
//!
//! A message is first given to UCX for immediate completion only. Over TCP that is one `sendmsg` straight from
//! the caller's buffer, after which UCX copies whatever tail the socket did not take. Otherwise it is copied into
//! a *parcel*, so UCX never holds on to the caller's memory.
//!
//! Over RDMA, parcels wait in UCX's queue. Over TCP they wait here while the connection is being made or the
//! socket is full: UCX 1.13 starts a handshake for anything that it has to queue, and aborts the process if the
//! peer dies at the wrong moment of it.

use std::cell::{Cell, RefCell};
use std::collections::VecDeque;
use std::ffi::c_void;
use std::ptr;
use std::rc::{Rc, Weak};

use allhands_ucx_sys::*;

use crate::Sent;
use crate::inbox::{Envelope, Inbox, MESSAGE};
use crate::worker::{Request, Worker, started, status_text};

/// An outlet has at most this many parcels, and takes no more once they hold this many bytes.
const MOST_PARCELS: usize = 64;
const MOST_BYTES: usize = 64 << 10;
/// A longer payload is not worth copying just because the socket is full.
const WORTH_COPYING: usize = 4 << 10;
/// How many idle parcels, and how many bytes in them, are kept for reuse.
const SPARE_PARCELS: usize = 256;
const SPARE_BYTES: usize = 4 << 20;

/// A copy of a message.
#[derive(Default)]
struct Parcel {
    envelope: Envelope,
    payload: Vec<u8>,
    /// Set while UCX has the parcel.
    outlet: Option<Rc<Outlet>>,
}

/// The parcels of a transport.
#[derive(Default)]
pub(crate) struct Backlog {
    count: Cell<usize>,
    /// The outlets in which parcels wait.
    holding: RefCell<Vec<Weak<Outlet>>>,
    #[expect(clippy::vec_box, reason = "UCX is given the address of each")]
    spare: RefCell<Vec<Box<Parcel>>>,
    spare_bytes: Cell<usize>,
}

impl Backlog {
    pub(crate) fn any(&self) -> bool {
        self.count.get() > 0
    }

    /// Passes on the waiting parcels that UCX can take now. Returns whether there were any.
    #[inline]
    pub(crate) fn advance(&self) -> bool {
        let (before, mut holding) = (self.count.get(), self.holding.borrow_mut());
        if !holding.is_empty() {
            holding.retain(|outlet| outlet.upgrade().is_some_and(|outlet| !outlet.release()));
        }
        self.count.get() != before
    }
}

/// What became of an attempt to send without a copy.
enum Attempt {
    /// It was sent, or the outlet has failed.
    Settled,
    /// The TCP connection is not ready for it, and will raise an event when it is.
    Later,
    /// Only UCX's queue can take it.
    NeedsQueue,
}

/// The sending side of an endpoint, which UCX's callbacks also reach.
pub(crate) struct Outlet {
    ucx: &'static Ucx,
    worker: Weak<Worker>,
    inbox: Rc<Inbox>,
    /// The peer that fails when this outlet does.
    vital_to: Option<u64>,
    /// Valid once the outlet is open, for as long as `status` is `UCS_OK`.
    endpoint: Cell<ucp_ep_h>,
    status: Cell<ucs_status_t>,
    /// A flush that ends when the TCP connection stands.
    connecting: RefCell<Option<Request>>,
    /// The flush of a graceful close.
    closing: RefCell<Option<Request>>,
    /// Payloads shorter than this are refused only by a full socket. It starts at zero where that is not known.
    direct_below: Cell<usize>,
    /// Whether a message has left, which shows that the peer was once reachable.
    reached: Cell<bool>,
    /// The parcels that wait here, behind any in UCX's queue.
    held: RefCell<VecDeque<Box<Parcel>>>,
    /// The parcels in both places.
    parcels: Cell<usize>,
    bytes: Cell<usize>,
}

impl Outlet {
    pub(crate) fn new(worker: &Rc<Worker>, vital_to: Option<u64>) -> Rc<Self> {
        Rc::new(Self {
            ucx: worker.ucx,
            worker: Rc::downgrade(worker),
            inbox: worker.inbox.clone(),
            vital_to,
            endpoint: Cell::new(ptr::null_mut()),
            status: Cell::new(UCS_OK),
            connecting: RefCell::default(),
            closing: RefCell::default(),
            direct_below: Cell::new(0),
            reached: Cell::new(false),
            held: RefCell::default(),
            parcels: Cell::new(0),
            bytes: Cell::new(0),
        })
    }

    /// Comes before any send or flush.
    ///
    /// # Safety
    ///
    /// `endpoint` belongs to `worker`, and stays open until [`Outlet::shut`].
    pub(crate) unsafe fn open(&self, worker: &Worker, endpoint: ucp_ep_h, over_tcp: bool) {
        self.endpoint.set(endpoint);
        if over_tcp {
            self.connecting.replace(self.start_flush());
            // UCX stops taking payloads directly once the process has allocated memory on an accelerator.
            self.direct_below.set(if worker.context.has_accelerators() { 0 } else { usize::MAX });
        }
    }

    /// Gives up the endpoint. The parcels that this cancels are no failure of the peer.
    pub(crate) fn shut(&self) {
        self.status.set(UCS_ERR_CANCELED);
        self.held.take().into_iter().for_each(|parcel| self.retire(parcel));
        self.connecting.take();
        self.closing.take();
    }

    #[cold]
    pub(crate) fn fail(&self, status: ucs_status_t) {
        if self.is_sound() {
            self.status.set(status);
            self.inbox.broken.borrow_mut().extend(self.vital_to);
        }
    }

    #[inline]
    fn is_sound(&self) -> bool {
        self.status.get() == UCS_OK
    }

    pub(crate) fn failure(&self) -> Option<String> {
        (!self.is_sound()).then(|| status_text(self.ucx, self.status.get()))
    }

    pub(crate) fn has_reached_peer(&self) -> bool {
        self.reached.get()
    }

    #[inline]
    pub(crate) fn send(self: &Rc<Self>, envelope: &Envelope, payload: &[u8]) -> Sent {
        let attempt = match self.parcels.get() {
            0 => self.attempt(envelope, payload),
            _ if self.held.borrow().is_empty() => Attempt::NeedsQueue,
            _ => Attempt::Later,
        };
        let full = self.parcels.get() >= MOST_PARCELS || self.bytes.get() >= MOST_BYTES;
        match attempt {
            _ if !self.is_sound() => return Sent::Failed,
            Attempt::Settled => {}
            _ if full => return Sent::Busy,
            Attempt::Later if payload.len() >= WORTH_COPYING && self.reached.get() => return Sent::Busy,
            Attempt::Later => self.hold(self.pack(envelope, payload)),
            Attempt::NeedsQueue => self.enqueue(self.pack(envelope, payload)),
        }
        if self.is_sound() { Sent::Done } else { Sent::Failed }
    }

    #[inline]
    fn attempt(&self, envelope: &Envelope, payload: &[u8]) -> Attempt {
        if !self.is_sound() {
            return Attempt::Settled;
        }
        if !self.is_connected() {
            return Attempt::Later;
        }
        if self.post_now(Some(envelope), payload) {
            return Attempt::Settled;
        }
        if payload.len() >= self.direct_below.get() {
            return Attempt::NeedsQueue;
        }
        // An empty message, which receivers ignore, tells a full socket from a payload that the user's settings
        // make too long. A socket that has carried nothing is not full.
        if self.reached.get() && !self.post_now(None, &[]) {
            return Attempt::Later;
        }
        self.direct_below.set(if self.reached.get() { payload.len() } else { 0 });
        Attempt::NeedsQueue
    }

    #[inline]
    fn is_connected(&self) -> bool {
        let mut connecting = self.connecting.borrow_mut();
        connecting.take_if(|flush| flush.outcome().is_some());
        connecting.is_none()
    }

    /// Returns whether the message was sent or the outlet failed. It is sound and open.
    #[inline]
    fn post_now(&self, envelope: Option<&Envelope>, payload: &[u8]) -> bool {
        // SAFETY: with this flag UCX makes no request, so it is done with both buffers when it returns.
        let returned = unsafe { self.post(envelope, payload, &eager(UCP_OP_ATTR_FLAG_FORCE_IMM_CMPL)) };
        match returned as isize as ucs_status_t {
            UCS_ERR_NO_RESOURCE => return false,
            UCS_OK => self.reached.set(true),
            error => self.fail(error),
        }
        true
    }

    /// # Safety
    ///
    /// The outlet is open and not shut. If a request is returned, the buffers stay as they are until it ends.
    #[inline]
    unsafe fn post(
        &self,
        envelope: Option<&Envelope>,
        payload: &[u8],
        param: &ucp_request_param_t,
    ) -> ucs_status_ptr_t {
        let (header, length) =
            envelope.map_or((ptr::null(), 0), |it| (ptr::from_ref(it).cast(), Envelope::SIZE));
        let data = payload.as_ptr().cast();
        // SAFETY: the caller vouches for the endpoint and the buffers.
        unsafe {
            self.ucx.ucp_am_send_nbx(self.endpoint.get(), MESSAGE, header, length, data, payload.len(), param)
        }
    }

    fn pack(&self, envelope: &Envelope, payload: &[u8]) -> Box<Parcel> {
        let backlog = &self.inbox.backlog;
        let mut parcel = backlog.spare.borrow_mut().pop().unwrap_or_default();
        backlog.spare_bytes.update(|bytes| bytes - parcel.payload.capacity());
        backlog.count.update(|count| count + 1);
        self.parcels.update(|count| count + 1);
        self.bytes.update(|bytes| bytes + payload.len());
        parcel.envelope = *envelope;
        parcel.payload.clear();
        parcel.payload.extend_from_slice(payload);
        parcel
    }

    fn retire(&self, parcel: Box<Parcel>) {
        let backlog = &self.inbox.backlog;
        backlog.count.update(|count| count - 1);
        self.parcels.update(|count| count - 1);
        self.bytes.update(|bytes| bytes - parcel.payload.len());
        let mut spare = backlog.spare.borrow_mut();
        if spare.len() < SPARE_PARCELS && backlog.spare_bytes.get() < SPARE_BYTES {
            backlog.spare_bytes.update(|bytes| bytes + parcel.payload.capacity());
            spare.push(parcel);
        }
    }

    fn hold(self: &Rc<Self>, parcel: Box<Parcel>) {
        let mut held = self.held.borrow_mut();
        if held.is_empty() {
            self.inbox.backlog.holding.borrow_mut().push(Rc::downgrade(self));
        }
        held.push_back(parcel);
    }

    /// Passes on held parcels, in order. Returns whether none is left.
    fn release(self: &Rc<Self>) -> bool {
        let mut held = self.held.borrow_mut();
        while let Some(parcel) = held.pop_front() {
            let behind_queued = self.is_sound() && self.parcels.get() > held.len() + 1;
            match if behind_queued {
                Attempt::NeedsQueue
            } else {
                self.attempt(&parcel.envelope, &parcel.payload)
            } {
                Attempt::Settled => self.retire(parcel),
                Attempt::NeedsQueue => self.enqueue(parcel),
                Attempt::Later => {
                    held.push_front(parcel);
                    return false;
                }
            }
        }
        true
    }

    /// Puts a parcel in UCX's queue. The outlet is open and not shut.
    fn enqueue(self: &Rc<Self>, mut parcel: Box<Parcel>) {
        parcel.outlet = Some(self.clone());
        let parcel = Box::into_raw(parcel);
        let mut param = eager(UCP_OP_ATTR_FIELD_CALLBACK | UCP_OP_ATTR_FIELD_USER_DATA);
        param.cb.send = Some(on_sent);
        param.user_data = parcel.cast();
        // SAFETY: the parcel lives until `on_sent`, which UCX calls if it made a request.
        unsafe {
            if let Err(status) = started(self.post(Some(&(*parcel).envelope), &(*parcel).payload, &param)) {
                on_sent(ptr::null_mut(), status, parcel.cast());
            }
        }
    }

    /// Starts a flush, as soon as no parcel is held. Returns whether the peer's UCX has taken in all that was
    /// sent, or never will.
    pub(crate) fn flush(&self) -> bool {
        let mut closing = self.closing.borrow_mut();
        if closing.is_none() && self.held.borrow().is_empty() {
            *closing = self.start_flush();
        }
        !self.is_sound() || closing.as_ref().is_some_and(|flush| flush.outcome().is_some())
    }

    fn start_flush(&self) -> Option<Request> {
        let worker = self.worker.upgrade().filter(|_| self.is_sound())?;
        // SAFETY: the outlet is sound, so the endpoint is open. It belongs to the worker.
        Some(unsafe {
            Request::new(&worker, self.ucx.ucp_ep_flush_nbx(self.endpoint.get(), &Default::default()))
        })
    }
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

unsafe extern "C" fn on_sent(request: *mut c_void, status: ucs_status_t, parcel: *mut c_void) {
    // SAFETY: `enqueue` gave up this box, and it comes back once.
    let mut parcel = unsafe { Box::from_raw(parcel.cast::<Parcel>()) };
    let Some(outlet) = parcel.outlet.take() else { return };
    if !request.is_null() {
        // SAFETY: nobody else frees it.
        unsafe { outlet.ucx.ucp_request_free(request) };
    }
    match status {
        UCS_OK => outlet.reached.set(true),
        error => outlet.fail(error),
    }
    outlet.retire(parcel);
}
