//! Offers: large transfers by UCX's rendezvous protocol, which either side can abandon.
//!
//! UCX cannot cancel a rendezvous, except by forcing its endpoint shut. So each offer has an endpoint to itself,
//! from a small pool for its peer. Over TCP the sender may be done, and have reused the endpoint, while the data
//! is still on its way. A receiver there leaves the endpoint alone and withdraws its buffer instead.

mod receive;
mod stream;

use std::ptr;
use std::rc::Rc;

use allhands_ucx_sys::*;
use hashbrown::HashMap;

pub(crate) use self::receive::Arrivals;
use self::receive::{Fetch, Waiting, on_offer};
use self::stream::Stream;
use crate::Error;
use crate::endpoint::Endpoint;
use crate::inbox::{Envelope, on_message};
use crate::worker::{Request, Worker};

/// The active-message ids of offers over RDMA, of offers over TCP, and of an empty message that is ignored.
const DIRECT: u32 = 1;
const STREAMED: u32 = 2;
const PROBE: u32 = 3;
/// Offers to one peer beyond this many share endpoints, and so fail together when one is cancelled.
const ENDPOINTS_PER_PEER: usize = 8;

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

enum State {
    Offering { request: Request, key: u64, endpoint: Option<Rc<Endpoint>>, _envelope: Box<Envelope> },
    Fetching(Fetch),
    Ended(Result<(), String>),
}

impl State {
    fn outcome(&self) -> Option<Result<(), String>> {
        match self {
            Self::Offering { request, .. } | Self::Fetching(Fetch { request, .. }) => request.outcome(),
            Self::Ended(outcome) => Some(outcome.clone()),
        }
    }
}

pub(crate) struct Bulk {
    /// The data worker, where offers arrive.
    receiver: Rc<Worker>,
    pub(crate) sender: Option<Rc<Worker>>,
    /// The endpoints to each peer. One that no transfer shares is idle.
    pools: HashMap<u64, Vec<Rc<Endpoint>>>,
    transfers: HashMap<Transfer, State>,
    /// Cancelled fetches that UCX still runs, into nothing.
    withdrawn: Vec<Fetch>,
    last_transfer: u64,
    offering: usize,
    stream_type: ucp_datatype_t,
}

impl Bulk {
    pub(crate) fn new(receiver: Rc<Worker>) -> Result<Self, Error> {
        receiver.receive(DIRECT, on_offer::<false>)?;
        receiver.receive(STREAMED, on_offer::<true>)?;
        Ok(Self {
            stream_type: stream::datatype(receiver.ucx)?,
            receiver,
            sender: None,
            pools: HashMap::new(),
            transfers: HashMap::new(),
            withdrawn: Vec::new(),
            last_transfer: 0,
            offering: 0,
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
        self.transfers.values().all(|state| state.outcome().is_some())
    }

    fn track(&mut self, state: State) -> Transfer {
        self.last_transfer += 1;
        self.transfers.insert(Transfer(self.last_transfer), state);
        Transfer(self.last_transfer)
    }

    /// A transfer that fails at once.
    pub(crate) fn refuse(&mut self, cause: String) -> Transfer {
        self.track(State::Ended(Err(cause)))
    }

    fn make_sender(&self) -> Result<Rc<Worker>, Error> {
        let sender = Worker::new(self.receiver.context.clone(), self.receiver.inbox.clone())?;
        // It ignores a message without an envelope.
        sender.receive(PROBE, on_message)?;
        Ok(sender)
    }

    fn endpoint(&mut self, key: u64, address: &[u8]) -> Result<Rc<Endpoint>, String> {
        let sender = match &self.sender {
            Some(sender) => sender,
            None => self.sender.insert(self.make_sender().map_err(|error| error.to_string())?),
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
        let (envelope, len) = (Box::new(envelope), data.len());
        let (worker, header) = (&endpoint.worker, ptr::from_ref(&*envelope).cast());
        // SAFETY: the caller keeps the data, and a send only reads it.
        let stream = endpoint.over_tcp.then(|| unsafe { Stream::new(data.cast_mut().cast(), len) });
        let (id, buffer) =
            stream.as_ref().map_or((DIRECT, data.cast()), |it| (STREAMED, it.as_buffer().cast_const()));
        let mut param = parameters(endpoint.over_tcp.then_some(self.stream_type));
        param.op_attr_mask |= UCP_OP_ATTR_FIELD_FLAGS;
        param.flags = UCP_AM_SEND_FLAG_RNDV | UCP_AM_SEND_FLAG_REPLY;
        // SAFETY: the endpoint is open, the envelope is kept with the request, and the caller keeps the data.
        let request = unsafe {
            Request::new(
                worker,
                worker.ucx.ucp_am_send_nbx(endpoint.raw, id, header, Envelope::SIZE, buffer, len, &param),
            )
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
        match self.claim(offer) {
            Some(waiting) => {
                // SAFETY: offers arrive on this worker, and the caller vouches for the buffer.
                let fetch = unsafe { waiting.fetch(&self.receiver, into, self.stream_type) };
                self.track(State::Fetching(fetch))
            }
            None => self.refuse("the offer has lapsed: its sender failed, or this context is closing".into()),
        }
    }

    /// The length is compared so that another transport's offer cannot overrun a buffer.
    fn claim(&self, offer: Offer) -> Option<Waiting> {
        let mut waiting = self.arrivals().waiting.borrow_mut();
        waiting.get(&offer.id).filter(|it| it.len == offer.len)?;
        waiting.remove(&offer.id)
    }

    pub(crate) fn decline(&mut self, offer: Offer) {
        if let Some(waiting) = self.claim(offer) {
            // SAFETY: offers arrive on this worker.
            unsafe { waiting.decline(&self.receiver) };
        }
    }

    fn decline_from(&self, chosen: impl Fn(u64) -> bool) {
        let declined: Vec<_> =
            self.arrivals().waiting.borrow_mut().extract_if(|_, it| chosen(it.source)).collect();
        // SAFETY: offers arrive on this worker.
        declined.into_iter().for_each(|(_, waiting)| unsafe { waiting.decline(&self.receiver) });
    }

    pub(crate) fn test(&mut self, transfer: Transfer) -> Option<Result<(), String>> {
        let Some(state) = self.transfers.get(&transfer) else {
            return Some(Err("the transfer has already ended".into()));
        };
        let outcome = state.outcome()?;
        if let Some(State::Offering { .. }) = self.transfers.remove(&transfer) {
            self.offering -= 1;
        }
        Some(outcome)
    }

    pub(crate) fn cancel(&mut self, transfer: Transfer) {
        match self.transfers.get(&transfer).filter(|state| state.outcome().is_none()) {
            Some(State::Offering { key, endpoint: Some(endpoint), .. }) => {
                let raw = endpoint.raw;
                self.pools.entry(*key).or_default().retain(|endpoint| endpoint.raw != raw);
                self.release_endpoints(|_, endpoint| endpoint.raw == raw);
            }
            Some(State::Fetching(Fetch { stream: Some(stream), .. })) => {
                stream.withdraw();
                self.withdrawn.retain(|fetch| fetch.request.outcome().is_none());
                let cancelled = State::Ended(Err("the transfer was cancelled".into()));
                if let Some(State::Fetching(fetch)) = self.transfers.insert(transfer, cancelled) {
                    self.withdrawn.push(fetch);
                }
            }
            Some(State::Fetching(fetch)) => fetch.abort(),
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
        self.decline_from(from);
        self.withdrawn.retain(|fetch| !from(fetch.source));
        for state in self.transfers.values() {
            if let State::Fetching(fetch) = state
                && from(fetch.source)
            {
                fetch.abort();
            }
        }
    }

    /// Declines the offers that wait, and all that are still to come.
    pub(crate) fn stop_receiving(&mut self) {
        self.arrivals().refusing.set(true);
        self.decline_from(|_| true);
    }
}

/// The parameters for host memory, as plain bytes or of a given datatype.
fn parameters(datatype: Option<ucp_datatype_t>) -> ucp_request_param_t {
    ucp_request_param_t {
        op_attr_mask: UCP_OP_ATTR_FIELD_MEMORY_TYPE | datatype.map_or(0, |_| UCP_OP_ATTR_FIELD_DATATYPE),
        memory_type: UCS_MEMORY_TYPE_HOST,
        datatype: datatype.unwrap_or_default(),
        ..Default::default()
    }
}
