//! Offers: large transfers by UCX's rendezvous protocol, which either side can abandon.
//!
//! UCX cannot cancel a rendezvous, so:
//!
//! - A sender forces the endpoint shut. Each offer has one to itself, from a small pool for its peer.
//! - A receiver over RDMA waits. It reads the data itself, which ends whatever the sender's process does.
//! - A receiver over TCP has UCX write through a callback, and simply stops passing the bytes on.

use std::cell::{Cell, RefCell};
use std::ffi::c_void;
use std::ptr;
use std::rc::Rc;

use allhands_ucx_sys::*;
use hashbrown::HashMap;

use crate::Error;
use crate::endpoint::Endpoint;
use crate::inbox::{Envelope, Inbox};
use crate::worker::{Request, Worker, check};

/// The active-message ids of offers that are read over RDMA, and of those that are streamed over TCP.
const READ: u32 = 1;
const STREAMED: u32 = 2;
/// Offers to one peer beyond this many share endpoints, and so fail together when one is cancelled.
const ENDPOINTS_PER_PEER: usize = 8;
const CANCELLED: &str = "the transfer was cancelled";

/// A large message that its sender holds ready.
#[derive(Debug)]
pub struct Offer {
    id: u64,
    len: usize,
}

impl Offer {
    /// Its size in bytes.
    pub fn len(&self) -> usize {
        self.len
    }

    /// Whether it has no bytes.
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }
}

/// An offer or a fetch that is under way.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Transfer(u64);

/// An offer that has been neither fetched nor declined.
struct Waiting {
    descriptor: *mut c_void,
    len: usize,
    source: u64,
    streamed: bool,
}

/// The part of receiving that UCX's callbacks reach.
#[derive(Default)]
pub(crate) struct Arrivals {
    last_id: Cell<u64>,
    refusing: Cell<bool>,
    waiting: RefCell<HashMap<u64, Waiting>>,
    /// Where each streamed fetch writes, and how much. A cancelled one has no entry.
    landings: RefCell<HashMap<u64, (*mut u8, usize)>>,
    /// The handles that UCX holds for streamed fetches, until it finishes with them.
    streams: RefCell<HashMap<u64, Box<Stream>>>,
}

impl Arrivals {
    fn next_id(&self) -> u64 {
        self.last_id.update(|id| id + 1);
        self.last_id.get()
    }
}

/// What UCX passes to the callbacks of a streamed fetch.
struct Stream {
    arrivals: *const Arrivals,
    id: u64,
    len: usize,
}

enum State {
    Offering { request: Request, key: u64, endpoint: Option<Rc<Endpoint>>, _envelope: Box<Envelope> },
    Fetching { request: Request, source: u64, streamed: bool },
    Ended(Result<(), String>),
}

pub(crate) struct Bulk {
    /// The data worker, where offers arrive.
    receiver: Rc<Worker>,
    pub(crate) sender: Option<Rc<Worker>>,
    /// The endpoints to each peer. One that no transfer shares is idle.
    pools: HashMap<u64, Vec<Rc<Endpoint>>>,
    transfers: HashMap<u64, State>,
    offering: usize,
    stream_type: ucp_datatype_t,
}

impl Bulk {
    pub(crate) fn new(receiver: Rc<Worker>) -> Result<Self, Error> {
        receiver.receive(READ, on_offer::<false>)?;
        receiver.receive(STREAMED, on_offer::<true>)?;
        let stream_type = stream_type(receiver.ucx)?;
        Ok(Self {
            receiver,
            sender: None,
            pools: HashMap::new(),
            transfers: HashMap::new(),
            offering: 0,
            stream_type,
        })
    }

    fn arrivals(&self) -> &Arrivals {
        &self.receiver.inbox.arrivals
    }

    /// Whether the sending worker has anything to do.
    #[inline]
    pub(crate) fn is_offering(&self) -> bool {
        self.offering > 0
    }

    pub(crate) fn is_idle(&self) -> bool {
        self.transfers.values().all(|state| match state {
            State::Offering { request, .. } | State::Fetching { request, .. } => request.outcome().is_some(),
            State::Ended(_) => true,
        })
    }

    fn track(&mut self, state: State) -> Transfer {
        let id = self.arrivals().next_id();
        self.transfers.insert(id, state);
        Transfer(id)
    }

    /// A transfer that fails at once.
    pub(crate) fn refuse(&mut self, cause: String) -> Transfer {
        self.track(State::Ended(Err(cause)))
    }

    fn endpoint(&mut self, key: u64, address: &[u8]) -> Result<Rc<Endpoint>, String> {
        let sender = match &mut self.sender {
            Some(sender) => sender,
            none => {
                let worker = Worker::new(self.receiver.context.clone(), self.receiver.inbox.clone());
                none.insert(worker.map_err(|error| error.to_string())?)
            }
        };
        let pool = self.pools.entry(key).or_default();
        pool.retain(|endpoint| endpoint.failure().is_none());
        let full = pool.len() == ENDPOINTS_PER_PEER;
        let least_used = pool.iter().min_by_key(|endpoint| Rc::strong_count(endpoint));
        if let Some(endpoint) = least_used.filter(|endpoint| full || Rc::strong_count(endpoint) == 1) {
            return Ok(endpoint.clone());
        }
        let endpoint = Rc::new(Endpoint::new(sender, address, None)?);
        pool.push(endpoint.clone());
        Ok(endpoint)
    }

    /// # Safety
    ///
    /// As for [`Transport::offer`](crate::Transport::offer).
    pub(crate) unsafe fn offer(
        &mut self,
        key: u64,
        address: &[u8],
        envelope: Envelope,
        data: *const [u8],
    ) -> Transfer {
        let endpoint = match self.endpoint(key, address) {
            Ok(endpoint) => endpoint,
            Err(cause) => return self.refuse(cause),
        };
        let envelope = Box::new(envelope);
        let (worker, header) = (&endpoint.worker, ptr::from_ref(&*envelope).cast());
        let id = if endpoint.over_tcp { STREAMED } else { READ };
        let param = ucp_request_param_t {
            op_attr_mask: UCP_OP_ATTR_FIELD_FLAGS | UCP_OP_ATTR_FIELD_MEMORY_TYPE,
            flags: UCP_AM_SEND_FLAG_RNDV,
            memory_type: UCS_MEMORY_TYPE_HOST,
            ..Default::default()
        };
        // SAFETY: the endpoint is open, the envelope is kept with the request, and the caller keeps the data.
        let request = unsafe {
            let returned = worker.ucx.ucp_am_send_nbx(
                endpoint.raw,
                id,
                header,
                Envelope::SIZE,
                data.cast(),
                data.len(),
                &param,
            );
            Request::new(worker, returned)
        };
        self.offering += 1;
        self.track(State::Offering { request, key, endpoint: Some(endpoint), _envelope: envelope })
    }

    /// # Safety
    ///
    /// As for [`Transport::fetch`](crate::Transport::fetch).
    pub(crate) unsafe fn fetch(&mut self, offer: Offer, into: *mut u8) -> Transfer {
        if offer.is_empty() {
            self.decline(offer);
            return self.track(State::Ended(Ok(())));
        }
        let (worker, arrivals, Offer { id, len }) = (&self.receiver, self.arrivals(), offer);
        let waiting = arrivals.waiting.borrow_mut().extract_if(|&key, it| key == id && it.len == len).next();
        let Some((_, Waiting { descriptor, source, streamed, .. })) = waiting else {
            return self.refuse("the offer has lapsed: its sender failed, or this context is closing".into());
        };
        let mut param = ucp_request_param_t {
            op_attr_mask: UCP_OP_ATTR_FIELD_MEMORY_TYPE,
            memory_type: UCS_MEMORY_TYPE_HOST,
            ..Default::default()
        };
        let mut buffer = into.cast();
        if streamed {
            arrivals.landings.borrow_mut().insert(id, (into, len));
            let mut streams = arrivals.streams.borrow_mut();
            let stream = streams.entry(id).or_insert(Box::new(Stream { arrivals, id, len }));
            buffer = ptr::from_ref::<Stream>(stream).cast_mut().cast();
            param.op_attr_mask |= UCP_OP_ATTR_FIELD_DATATYPE;
            param.datatype = self.stream_type;
        }
        // SAFETY: the descriptor is this worker's and is used once. The caller keeps `into`, and a stream lives
        // until UCX finishes with it.
        let request = unsafe {
            Request::new(worker, worker.ucx.ucp_am_recv_data_nbx(worker.raw, descriptor, buffer, len, &param))
        };
        self.transfers.insert(id, State::Fetching { request, source, streamed });
        Transfer(id)
    }

    pub(crate) fn decline(&mut self, offer: Offer) {
        self.decline_where(|id, _| id == offer.id);
    }

    fn decline_where(&self, chosen: impl Fn(u64, &Waiting) -> bool) {
        let declined: Vec<_> =
            self.arrivals().waiting.borrow_mut().extract_if(|&id, it| chosen(id, it)).collect();
        for (_, waiting) in declined {
            // SAFETY: the descriptor is this worker's and is used once.
            unsafe { self.receiver.ucx.ucp_am_data_release(self.receiver.raw, waiting.descriptor) };
        }
    }

    pub(crate) fn test(&mut self, Transfer(id): Transfer) -> Option<Result<(), String>> {
        let outcome = match self.transfers.get(&id) {
            None => return Some(Err("the transfer has already ended".into())),
            Some(State::Ended(outcome)) => outcome.clone(),
            Some(State::Fetching { request, .. }) => {
                let outcome = request.outcome()?;
                self.arrivals().landings.borrow_mut().remove(&id);
                outcome
            }
            Some(State::Offering { request, .. }) => {
                let outcome = request.outcome()?;
                self.offering -= 1;
                outcome
            }
        };
        self.transfers.remove(&id);
        Some(outcome)
    }

    pub(crate) fn cancel(&mut self, Transfer(id): Transfer) {
        match self.transfers.get(&id) {
            Some(State::Offering { request, key, endpoint: Some(endpoint), .. })
                if request.outcome().is_none() =>
            {
                let (key, raw) = (*key, endpoint.raw);
                self.pools.entry(key).or_default().retain(|endpoint| endpoint.raw != raw);
                self.release_endpoints(|_, endpoint| endpoint.raw == raw);
            }
            Some(State::Fetching { request, streamed: true, .. }) if request.outcome().is_none() => {
                self.arrivals().landings.borrow_mut().remove(&id);
                self.transfers.insert(id, State::Ended(Err(CANCELLED.into())));
            }
            _ => {}
        }
    }

    /// Takes the chosen endpoints from the offers on them. One that has also left its pool is forced shut.
    fn release_endpoints(&mut self, chosen: impl Fn(u64, &Endpoint) -> bool) {
        for state in self.transfers.values_mut() {
            if let State::Offering { key, endpoint, .. } = state {
                endpoint.take_if(|endpoint| chosen(*key, endpoint));
            }
        }
    }

    /// Ends all transfers with the peer that has this key and id, or with every peer.
    pub(crate) fn abandon(&mut self, peer: Option<(u64, u64)>) {
        let to = |key| peer.is_none_or(|peer| peer.0 == key);
        let from = |id| peer.is_none_or(|peer| peer.1 == id);
        self.pools.retain(|&key, _| !to(key));
        self.release_endpoints(|key, _| to(key));
        self.decline_where(|_, waiting| from(waiting.source));
        let fetches = self.transfers.iter().filter_map(|(&id, state)| match state {
            State::Fetching { source, .. } if from(*source) => Some(Transfer(id)),
            _ => None,
        });
        for fetch in fetches.collect::<Vec<_>>() {
            self.cancel(fetch);
        }
    }

    /// Declines the offers that wait, and all that are still to come.
    pub(crate) fn stop_receiving(&mut self) {
        self.arrivals().refusing.set(true);
        self.decline_where(|_, _| true);
    }
}

impl Drop for Bulk {
    fn drop(&mut self) {
        self.stop_receiving();
        self.abandon(None);
    }
}

/// The [`Handler`](crate::inbox::Handler) of offers.
unsafe extern "C" fn on_offer<const STREAMED: bool>(
    inbox: *mut c_void,
    header: *const c_void,
    header_length: usize,
    descriptor: *mut c_void,
    len: usize,
    param: *const ucp_am_recv_param_t,
) -> ucs_status_t {
    // SAFETY: the argument is the worker's inbox, and UCX lends the header and the parameters for this call.
    let (inbox, envelope, attributes) =
        unsafe { (&*inbox.cast::<Inbox>(), Envelope::read(header, header_length), (*param).recv_attr) };
    let wanted = attributes & u64::from(UCP_AM_RECV_ATTR_FLAG_RNDV) != 0 && !inbox.arrivals.refusing.get();
    let Some(envelope) = envelope.filter(|_| wanted) else { return UCS_OK };
    let id = inbox.arrivals.next_id();
    let waiting = Waiting { descriptor, len, source: envelope.source(), streamed: STREAMED };
    inbox.arrivals.waiting.borrow_mut().insert(id, waiting);
    inbox.offer(envelope, Offer { id, len });
    UCS_INPROGRESS
}

/// The datatype whose "buffer" is a [`Stream`]. It is made once and kept, since abandoned fetches use it until
/// their workers are gone.
fn stream_type(ucx: &Ucx) -> Result<ucp_datatype_t, Error> {
    unsafe extern "C" fn start(_: *mut c_void, stream: *mut c_void, _: usize) -> *mut c_void {
        stream
    }

    unsafe extern "C" fn size(stream: *mut c_void) -> usize {
        // SAFETY: UCX has not finished with the stream.
        unsafe { (*stream.cast::<Stream>()).len }
    }

    unsafe extern "C" fn unpack(
        stream: *mut c_void,
        offset: usize,
        bytes: *const c_void,
        length: usize,
    ) -> ucs_status_t {
        // SAFETY: UCX has not finished with the stream, whose worker holds the inbox. A landing is writable for
        // as long as it is listed, and the copy stays within it.
        unsafe {
            let stream = &*stream.cast::<Stream>();
            match (*stream.arrivals).landings.borrow().get(&stream.id) {
                Some(&(_, len)) if offset > len || length > len - offset => return UCS_ERR_MESSAGE_TRUNCATED,
                Some(&(into, _)) => into.add(offset).copy_from_nonoverlapping(bytes.cast(), length),
                None => {}
            }
        }
        UCS_OK
    }

    unsafe extern "C" fn finish(stream: *mut c_void) {
        // SAFETY: this is UCX's last use of the stream, whose worker holds the inbox.
        unsafe {
            let Stream { arrivals, id, .. } = *stream.cast::<Stream>();
            (*arrivals).streams.borrow_mut().remove(&id);
        }
    }

    static TYPE: std::sync::OnceLock<Result<ucp_datatype_t, Error>> = std::sync::OnceLock::new();
    let create = || {
        let callbacks = ucp_generic_dt_ops_t {
            start_unpack: Some(start),
            packed_size: Some(size),
            unpack: Some(unpack),
            finish: Some(finish),
            ..Default::default()
        };
        let mut datatype = 0;
        // SAFETY: UCX copies the callbacks. Those for packing are never called, as nothing is sent this way.
        let status = unsafe { ucx.ucp_dt_create_generic(&callbacks, ptr::null_mut(), &mut datatype) };
        check(ucx, "create a datatype", status).map(|()| datatype)
    };
    TYPE.get_or_init(create).clone()
}
