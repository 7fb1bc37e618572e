//! The send queue of an endpoint, which carries eager messages.
//!
//! A message is first given to UCX for immediate completion only. Over TCP that is one `sendmsg` straight from the
//! caller's buffer, after which UCX copies whatever tail the socket did not take. If that is refused, the message
//! is copied into a *packet*, so UCX never keeps a pointer to the caller's memory.
//!
//! Over RDMA, UCX takes only the shortest messages that way. A longer one is *lent*: UCX copies it from the caller's
//! buffer into a registered one, and we copy it into the packet only if UCX has to put it in its pending queue.
//!
//! Over TCP, packets are held here while the connection is being made or the socket is full: UCX 1.13 starts a wireup
//! handshake for anything that it has to queue, and aborts the process if the peer dies at the wrong moment of it.

use std::cell::{Cell, RefCell};
use std::collections::VecDeque;
use std::ffi::c_void;
use std::ptr;
use std::rc::{Rc, Weak};

use allhands_transport::Sent;
use allhands_ucx_sys::*;

use crate::generic::{self, GenericBuffer};
use crate::receive_handler::{AmHeader, MESSAGE};
use crate::shared::Shared;
use crate::worker::{Request, Worker, started, status_text};

/// A send queue has at most this many packets, and takes no more once they hold this many bytes.
const MAX_PACKETS: usize = 64;
const MAX_BYTES: usize = 64 << 10;
/// A longer payload is not worth copying just because the socket or the adapter's queue is full.
const WORTH_COPYING: usize = 4 << 10;
/// How many idle packets, and how many bytes in them, are kept for reuse.
const SPARE_PACKETS: usize = 256;
const SPARE_BYTES: usize = 4 << 20;

/// A copy of a message.
#[derive(Default)]
struct Packet {
    am_header: AmHeader,
    payload: Vec<u8>,
    /// Where UCX finds the payload of a message that was lent.
    lent: Rc<GenericBuffer>,
    /// Set while UCX has the packet.
    send_queue: Option<Rc<SendQueue>>,
}

/// Accounts for the packets in all send queues of a transport, and keeps a pool of free ones.
#[derive(Default)]
pub(crate) struct Backlog {
    count: Cell<usize>,
    /// The send queues that hold packets which UCX has not been given yet.
    holding: RefCell<Vec<Weak<SendQueue>>>,
    #[expect(clippy::vec_box, reason = "UCX is given the address of each")]
    spare: RefCell<Vec<Box<Packet>>>,
    spare_bytes: Cell<usize>,
}

impl Backlog {
    pub(crate) fn any(&self) -> bool {
        self.count.get() > 0
    }

    /// Passes on the waiting packets that UCX can take now. Returns whether there were any.
    #[inline]
    pub(crate) fn advance(&self) -> bool {
        let (before, mut holding) = (self.count.get(), self.holding.borrow_mut());
        if !holding.is_empty() {
            holding.retain(|send_queue| send_queue.upgrade().is_some_and(|send_queue| !send_queue.release()));
        }
        self.count.get() != before
    }
}

/// The result of an attempt to send without a copy.
enum Attempt {
    /// It was sent, or the endpoint has failed.
    Done,
    /// The TCP connection is not ready for it, and will raise an event when it is.
    Later,
    /// Only UCX's queue can take it.
    NeedsQueue,
}

/// The sending side of an endpoint, which UCX's callbacks also reach.
pub(crate) struct SendQueue {
    ucx: &'static Ucx,
    worker: Weak<Worker>,
    shared: Rc<Shared>,
    /// The peer that fails when this endpoint does.
    peer_key: Option<u32>,
    /// Valid once the queue is open, for as long as `status` is `UCS_OK`.
    endpoint: Cell<ucp_ep_h>,
    status: Cell<ucs_status_t>,
    /// A flush that ends when the TCP connection is established.
    connecting: RefCell<Option<Request>>,
    close_started: Cell<bool>,
    /// The flush of a graceful close. It is issued once no packet is held.
    closing: RefCell<Option<Request>>,
    /// Payloads shorter than this are refused only by a full socket. It starts at zero where that is not known.
    direct_below: Cell<usize>,
    /// The datatype with which messages are lent. There is none over TCP.
    lending_type: Cell<Option<ucp_datatype_t>>,
    /// Whether a message has been sent, which shows that the peer was once reachable.
    reached: Cell<bool>,
    /// The packets that wait here, behind any in UCX's queue.
    held: RefCell<VecDeque<Box<Packet>>>,
    /// The number of packets here and in UCX's queue.
    packets: Cell<usize>,
    /// The bytes of payload in them.
    bytes: Cell<usize>,
}

impl SendQueue {
    pub(crate) fn new(worker: &Rc<Worker>, peer_key: Option<u32>) -> Rc<Self> {
        Rc::new(Self {
            ucx: worker.ucx,
            worker: Rc::downgrade(worker),
            shared: worker.shared.clone(),
            peer_key,
            endpoint: Cell::new(ptr::null_mut()),
            status: Cell::new(UCS_OK),
            connecting: RefCell::default(),
            close_started: Cell::new(false),
            closing: RefCell::default(),
            direct_below: Cell::new(0),
            lending_type: Cell::new(None),
            reached: Cell::new(false),
            held: RefCell::default(),
            packets: Cell::new(0),
            bytes: Cell::new(0),
        })
    }

    /// Starts to use the endpoint. Call it before any send or flush.
    ///
    /// # Safety
    ///
    /// `endpoint` belongs to `worker`, and stays open until [`SendQueue::close`].
    pub(crate) unsafe fn open(&self, worker: &Worker, endpoint: ucp_ep_h, over_tcp: bool) {
        self.endpoint.set(endpoint);
        if over_tcp {
            self.connecting.replace(self.start_flush());
            // UCX stops taking payloads directly once the process has allocated memory on an accelerator.
            self.direct_below.set(if worker.context.has_accelerators() { 0 } else { usize::MAX });
        } else {
            self.lending_type.set(generic::datatype(self.ucx).ok());
        }
    }

    /// Stops using the endpoint, which is about to be force-closed. The sends that this cancels do not count as a
    /// failure of the peer.
    pub(crate) fn close(&self) {
        let closes = &self.shared.closes;
        let is_data_or_service = self.peer_key.is_some() && !self.endpoint.get().is_null();
        if closes.forcing.get() && is_data_or_service {
            let was_started = self.close_started.replace(true);
            if !was_started {
                closes.count_start();
            }
            closes.forced.update(|count| count + usize::from(!(was_started && self.is_flushed())));
        }
        self.status.set(UCS_ERR_CANCELED);
        self.held.take().into_iter().for_each(|packet| self.recycle(packet));
        self.connecting.take();
        self.closing.take();
    }

    #[cold]
    pub(crate) fn fail(&self, status: ucs_status_t) {
        if self.is_ok() {
            self.status.set(status);
            self.shared.failed_keys.borrow_mut().extend(self.peer_key);
        }
    }

    #[inline]
    fn is_ok(&self) -> bool {
        self.status.get() == UCS_OK
    }

    pub(crate) fn failure(&self) -> Option<String> {
        (!self.is_ok()).then(|| status_text(self.ucx, self.status.get()))
    }

    pub(crate) fn has_reached_peer(&self) -> bool {
        self.reached.get()
    }

    #[inline]
    pub(crate) fn send(self: &Rc<Self>, am_header: &AmHeader, payload: &[u8]) -> Sent {
        let attempt = match self.packets.get() {
            0 => self.attempt(am_header, payload),
            _ if self.held.borrow().is_empty() => Attempt::NeedsQueue,
            _ => Attempt::Later,
        };
        let full = self.packets.get() >= MAX_PACKETS || self.bytes.get() >= MAX_BYTES;
        let can_wait = || payload.len() >= WORTH_COPYING && self.reached.get();
        match attempt {
            _ if !self.is_ok() => return Sent::Failed,
            Attempt::Done => {}
            _ if full => return Sent::Busy,
            Attempt::Later if can_wait() => return Sent::Busy,
            Attempt::Later => self.hold(self.pack(am_header, payload)),
            Attempt::NeedsQueue => match self.lending_type.get().filter(|_| !payload.is_empty()) {
                Some(_) if self.packets.get() > 0 && can_wait() => return Sent::Busy,
                Some(datatype) => self.lend(am_header, payload, datatype),
                None => self.enqueue(self.pack(am_header, payload)),
            },
        }
        if self.is_ok() { Sent::Done } else { Sent::Failed }
    }

    #[inline]
    fn attempt(&self, am_header: &AmHeader, payload: &[u8]) -> Attempt {
        if !self.is_ok() {
            return Attempt::Done;
        }
        if !self.is_connected() {
            return Attempt::Later;
        }
        if self.post_now(Some(am_header), payload) {
            return Attempt::Done;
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

    /// Returns whether the message was sent or the endpoint failed. The queue must be open and not have failed.
    #[inline]
    fn post_now(&self, am_header: Option<&AmHeader>, payload: &[u8]) -> bool {
        // SAFETY: with this flag UCX makes no request, so it is done with both buffers when it returns.
        let returned = unsafe { self.post(am_header, payload, &eager(UCP_OP_ATTR_FLAG_FORCE_IMM_CMPL)) };
        match returned as isize as ucs_status_t {
            UCS_ERR_NO_RESOURCE => return false,
            UCS_OK => self.reached.set(true),
            error => self.fail(error),
        }
        true
    }

    /// # Safety
    ///
    /// The queue is open and has not been closed. If a request is returned, the buffers stay as they are until it ends.
    #[inline]
    unsafe fn post(
        &self,
        am_header: Option<&AmHeader>,
        payload: *const [u8],
        param: &ucp_request_param_t,
    ) -> ucs_status_ptr_t {
        let (header, length) =
            am_header.map_or((ptr::null(), 0), |it| (ptr::from_ref(it).cast(), AmHeader::SIZE));
        let data = payload.cast();
        // SAFETY: the caller guarantees that the endpoint is open, and that the buffers outlive any request.
        unsafe {
            self.ucx.ucp_am_send_nbx(self.endpoint.get(), MESSAGE, header, length, data, payload.len(), param)
        }
    }

    fn pack(&self, am_header: &AmHeader, payload: &[u8]) -> Box<Packet> {
        let backlog = &self.shared.backlog;
        let mut packet = backlog.spare.borrow_mut().pop().unwrap_or_default();
        backlog.spare_bytes.update(|bytes| bytes - packet.payload.capacity());
        backlog.count.update(|count| count + 1);
        self.packets.update(|count| count + 1);
        packet.am_header = *am_header;
        self.fill(&mut packet.payload, payload);
        packet
    }

    fn fill(&self, copy: &mut Vec<u8>, payload: &[u8]) {
        self.bytes.update(|bytes| bytes + payload.len());
        copy.clear();
        copy.extend_from_slice(payload);
    }

    fn recycle(&self, packet: Box<Packet>) {
        let backlog = &self.shared.backlog;
        backlog.count.update(|count| count - 1);
        self.packets.update(|count| count - 1);
        self.bytes.update(|bytes| bytes - packet.payload.len());
        let mut spare = backlog.spare.borrow_mut();
        if spare.len() < SPARE_PACKETS && backlog.spare_bytes.get() < SPARE_BYTES {
            backlog.spare_bytes.update(|bytes| bytes + packet.payload.capacity());
            spare.push(packet);
        }
    }

    fn hold(self: &Rc<Self>, packet: Box<Packet>) {
        let mut held = self.held.borrow_mut();
        if held.is_empty() {
            self.shared.backlog.holding.borrow_mut().push(Rc::downgrade(self));
        }
        held.push_back(packet);
    }

    /// Passes on held packets, in order. Returns whether none is left.
    fn release(self: &Rc<Self>) -> bool {
        let mut held = self.held.borrow_mut();
        while let Some(packet) = held.pop_front() {
            let behind_queued = self.is_ok() && self.packets.get() > held.len() + 1;
            match if behind_queued {
                Attempt::NeedsQueue
            } else {
                self.attempt(&packet.am_header, &packet.payload)
            } {
                Attempt::Done => self.recycle(packet),
                Attempt::NeedsQueue => self.enqueue(packet),
                Attempt::Later => {
                    held.push_front(packet);
                    return false;
                }
            }
        }
        if self.close_started.get() {
            self.closing.replace(self.start_flush());
        }
        true
    }

    /// Puts a packet in UCX's pending queue. This send queue must be open, and not closed.
    fn enqueue(self: &Rc<Self>, packet: Box<Packet>) {
        let payload = ptr::from_ref(packet.payload.as_slice());
        // SAFETY: the payload is the packet's own.
        unsafe { self.submit(packet, payload, eager(0)) };
    }

    /// Sends from the caller's buffer, and copies it only if UCX queues the message. The queue is open and has not been
    /// closed.
    fn lend(self: &Rc<Self>, am_header: &AmHeader, payload: &[u8], datatype: ucp_datatype_t) {
        let packet = self.pack(am_header, &[]);
        let buffer = ptr::slice_from_raw_parts(packet.lent.as_buffer().cast(), payload.len());
        // SAFETY: UCX reads the payload only within our calls, and before the next one it is pointed at the packet's
        // copy. A queued packet lives until a later call runs `on_sent`.
        unsafe {
            packet.lent.point_at(payload);
            let param = ucp_request_param_t { datatype, ..eager(UCP_OP_ATTR_FIELD_DATATYPE) };
            if let Some(queued) = self.submit(packet, buffer, param) {
                self.fill(&mut (*queued).payload, payload);
                (*queued).lent.point_at(&(*queued).payload);
            }
        }
    }

    /// Gives a packet to UCX, and returns it if UCX has queued it.
    ///
    /// # Safety
    ///
    /// The queue is open and has not been closed. `buffer` suits the datatype in `param`, and lives as long as the packet.
    unsafe fn submit(
        self: &Rc<Self>,
        mut packet: Box<Packet>,
        buffer: *const [u8],
        mut param: ucp_request_param_t,
    ) -> Option<*mut Packet> {
        packet.send_queue = Some(self.clone());
        let packet = Box::into_raw(packet);
        param.op_attr_mask |= UCP_OP_ATTR_FIELD_CALLBACK | UCP_OP_ATTR_FIELD_USER_DATA;
        param.cb.send = Some(on_sent);
        param.user_data = packet.cast();
        // SAFETY: the packet lives until `on_sent`, which UCX calls if it made a request.
        unsafe {
            let Err(status) = started(self.post(Some(&(*packet).am_header), buffer, &param)) else {
                return Some(packet);
            };
            on_sent(ptr::null_mut(), status, packet.cast());
        }
        None
    }

    /// Starts a graceful close: a flush, which follows the packets that are held. Nothing is sent after this.
    pub(crate) fn begin_close(&self) {
        self.close_started.set(true);
        self.shared.closes.count_start();
        if self.held.borrow().is_empty() {
            self.closing.replace(self.start_flush());
        }
    }

    /// Whether the peer's UCX has received all that was sent before the close, or never will.
    pub(crate) fn is_flushed(&self) -> bool {
        !self.is_ok() || self.closing.borrow().as_ref().is_some_and(|flush| flush.outcome().is_some())
    }

    pub(crate) fn start_flush(&self) -> Option<Request> {
        let worker = self.worker.upgrade().filter(|_| self.is_ok())?;
        // SAFETY: the status is `UCS_OK`, so the endpoint is open. It belongs to the worker.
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

unsafe extern "C" fn on_sent(request: *mut c_void, status: ucs_status_t, packet: *mut c_void) {
    // SAFETY: `submit` gave up this box, and it comes back once.
    let mut packet = unsafe { Box::from_raw(packet.cast::<Packet>()) };
    let Some(send_queue) = packet.send_queue.take() else { return };
    if !request.is_null() {
        // SAFETY: nobody else frees it.
        unsafe { send_queue.ucx.ucp_request_free(request) };
    }
    match status {
        UCS_OK => send_queue.reached.set(true),
        error => send_queue.fail(error),
    }
    send_queue.recycle(packet);
}
