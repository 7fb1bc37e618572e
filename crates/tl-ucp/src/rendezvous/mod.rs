//! Large transfers by UCX's rendezvous protocol, which either side can cancel.
//!
//! UCX cannot cancel a rendezvous, except by force-closing its endpoint. So each send has an endpoint to itself,
//! from a small pool for its peer. Over TCP the sender may have completed, and reused the endpoint, while the data
//! is still on its way. A receiver there leaves the endpoint open and detaches its buffer instead.

mod pool;
mod receive;
mod reply;

use std::ptr;
use std::rc::Rc;

use allhands_transport::{Rts, Transfer};
use allhands_ucx_sys::*;
use hashbrown::HashMap;

use self::pool::Pool;
pub(crate) use self::receive::PendingRts;
use self::receive::{Receive, StoredRts, on_rts};
use self::reply::ReplyEndpoints;
use crate::Error;
use crate::endpoint::Endpoint;
use crate::generic::{self, GenericBuffer};
use crate::receive_handler::{AmHeader, on_message};
use crate::worker::{Request, Worker};

/// The active-message ids of an RTS over RDMA, of an RTS over TCP, and of an empty message that is ignored.
const RTS_CONTIGUOUS: u32 = 1;
const RTS_GENERIC: u32 = 2;
const EMPTY: u32 = 3;

enum State {
    Sending { request: Request, key: u32, endpoint: Option<Rc<Endpoint>>, am_header: Box<AmHeader> },
    Receiving(Receive),
    Ended(Result<(), String>),
}

impl State {
    fn outcome(&self) -> Option<Result<(), String>> {
        match self {
            Self::Sending { request, .. } | Self::Receiving(Receive { request, .. }) => request.outcome(),
            Self::Ended(outcome) => Some(outcome.clone()),
        }
    }
}

/// The rendezvous transfers of a transport, in both directions.
pub(crate) struct Rendezvous {
    /// The data worker, where each RTS arrives.
    receiver: Rc<Worker>,
    pub(crate) sender: Option<Rc<Worker>>,
    pub(crate) pool: Pool,
    transfers: HashMap<usize, State>,
    #[expect(clippy::vec_box, reason = "UCX is given the address of each")]
    spare_headers: Vec<Box<AmHeader>>,
    /// Cancelled receives that UCX still runs. Their data is discarded.
    detached: Vec<Receive>,
    reply_endpoints: ReplyEndpoints,
    last_transfer: usize,
    sends: usize,
    generic_type: ucp_datatype_t,
}

impl Rendezvous {
    pub(crate) fn new(receiver: Rc<Worker>, most_peers: usize) -> Result<Self, Error> {
        receiver.set_handler(RTS_CONTIGUOUS, on_rts::<false>)?;
        receiver.set_handler(RTS_GENERIC, on_rts::<true>)?;
        Ok(Self {
            generic_type: generic::datatype(receiver.ucx)?,
            receiver,
            sender: None,
            pool: Pool::new(most_peers),
            transfers: HashMap::new(),
            spare_headers: Vec::new(),
            detached: Vec::new(),
            reply_endpoints: ReplyEndpoints::default(),
            last_transfer: 0,
            sends: 0,
        })
    }

    fn pending_rts(&self) -> &PendingRts {
        &self.receiver.shared.pending_rts
    }

    /// Whether the sending worker has anything to do.
    #[inline]
    pub(crate) fn is_sending(&self) -> bool {
        self.sends > 0
    }

    pub(crate) fn is_idle(&self) -> bool {
        self.transfers.values().all(|state| state.outcome().is_some())
    }

    fn track(&mut self, state: State) -> Transfer {
        self.last_transfer += 1;
        self.transfers.insert(self.last_transfer, state);
        Transfer(self.last_transfer)
    }

    /// Returns a transfer that has failed already, for this cause.
    pub(crate) fn refuse(&mut self, cause: String) -> Transfer {
        self.track(State::Ended(Err(cause)))
    }

    fn make_sender(&self) -> Result<Rc<Worker>, Error> {
        let sender = Worker::new(self.receiver.context.clone(), self.receiver.shared.clone())?;
        // `on_message` ignores these messages, since they have no header.
        sender.set_handler(EMPTY, on_message::<0>)?;
        Ok(sender)
    }

    fn endpoint(&mut self, key: u32, address: &[u8]) -> Result<Rc<Endpoint>, String> {
        let sender = match &self.sender {
            Some(sender) => sender,
            None => self.sender.insert(self.make_sender().map_err(|error| error.to_string())?),
        };
        self.pool.remove(key, |endpoint| endpoint.failure().is_some());
        if let Some(endpoint) = self.pool.reusable(key) {
            return Ok(endpoint.clone());
        }
        let endpoint = Rc::new(Endpoint::new(sender, address, None)?);
        self.pool.add(key, endpoint.clone());
        Ok(endpoint)
    }

    /// # Safety
    ///
    /// As for [`allhands_transport::Transport::send_rendezvous`].
    pub(crate) unsafe fn send(
        &mut self,
        key: u32,
        address: &[u8],
        am_header: AmHeader,
        data: *const [u8],
    ) -> Transfer {
        let endpoint = match self.endpoint(key, address) {
            Ok(endpoint) => endpoint,
            Err(cause) => return self.refuse(cause),
        };
        let (mut boxed, len) = (self.spare_headers.pop().unwrap_or_default(), data.len());
        *boxed = am_header;
        let (worker, header) = (&endpoint.worker, ptr::from_ref(&*boxed).cast());
        // SAFETY: the caller keeps the data, and a send only reads it.
        let generic = endpoint.over_tcp.then(|| unsafe { GenericBuffer::new(data.cast_mut().cast(), len) });
        let (id, buffer) = generic
            .as_ref()
            .map_or((RTS_CONTIGUOUS, data.cast()), |it| (RTS_GENERIC, it.as_buffer().cast_const()));
        let mut param = parameters(endpoint.over_tcp.then_some(self.generic_type));
        param.op_attr_mask |= UCP_OP_ATTR_FIELD_FLAGS;
        param.flags = UCP_AM_SEND_FLAG_RNDV | UCP_AM_SEND_FLAG_REPLY;
        // SAFETY: the endpoint is open, the header is kept with the request, and the caller keeps the data.
        let request = unsafe {
            Request::new(
                worker,
                worker.ucx.ucp_am_send_nbx(endpoint.raw, id, header, AmHeader::SIZE, buffer, len, &param),
            )
        };
        self.sends += 1;
        self.track(State::Sending { request, key, endpoint: Some(endpoint), am_header: boxed })
    }

    /// # Safety
    ///
    /// As for [`allhands_transport::Transport::receive_rendezvous`].
    pub(crate) unsafe fn receive(&mut self, rts: Rts, into: *mut u8) -> Transfer {
        if rts.len == 0 {
            self.decline(rts);
            return self.track(State::Ended(Ok(())));
        }
        match self.take_rts(rts) {
            Some(pending) => {
                // SAFETY: the RTS arrived on this worker, and the caller keeps the buffer writable until the end.
                let receive = unsafe {
                    pending.receive(&self.receiver, into, self.generic_type, &mut self.reply_endpoints)
                };
                self.track(State::Receiving(receive))
            }
            None => self
                .refuse("the rendezvous was abandoned: its sender failed, or this context is closing".into()),
        }
    }

    /// The length is compared so that another transport's RTS cannot overrun a buffer.
    fn take_rts(&self, rts: Rts) -> Option<StoredRts> {
        let mut by_id = self.pending_rts().by_id.borrow_mut();
        by_id.get(&rts.descriptor[0]).filter(|it| it.len == rts.len)?;
        by_id.remove(&rts.descriptor[0])
    }

    pub(crate) fn decline(&mut self, rts: Rts) {
        if let Some(pending) = self.take_rts(rts) {
            // SAFETY: every RTS arrives on this worker.
            unsafe { pending.decline(&self.receiver) };
        }
    }

    fn decline_from(&self, chosen: impl Fn(u64) -> bool) {
        let declined: Vec<_> =
            self.pending_rts().by_id.borrow_mut().extract_if(|_, it| chosen(it.source)).collect();
        // SAFETY: every RTS arrives on this worker.
        declined.into_iter().for_each(|(_, pending)| unsafe { pending.decline(&self.receiver) });
    }

    pub(crate) fn test(&mut self, transfer: Transfer) -> Option<Result<(), String>> {
        let Some(state) = self.transfers.get(&transfer.0) else {
            return Some(Err("the transfer has already ended".into()));
        };
        let outcome = state.outcome()?;
        if let Some(State::Sending { am_header, .. }) = self.transfers.remove(&transfer.0) {
            self.spare_headers.push(am_header);
            self.sends -= 1;
        }
        Some(outcome)
    }

    pub(crate) fn cancel(&mut self, transfer: Transfer) {
        match self.transfers.get(&transfer.0).filter(|state| state.outcome().is_none()) {
            Some(State::Sending { key, endpoint: Some(endpoint), .. }) => {
                let raw = endpoint.raw;
                self.pool.remove(*key, |endpoint| endpoint.raw == raw);
                self.release_endpoints(|_, endpoint| endpoint.raw == raw);
            }
            Some(State::Receiving(Receive { generic: Some(generic), .. })) => {
                generic.detach();
                self.detached.retain(|receive| receive.request.outcome().is_none());
                let cancelled = State::Ended(Err("the transfer was cancelled".into()));
                if let Some(State::Receiving(receive)) = self.transfers.insert(transfer.0, cancelled) {
                    self.detached.push(receive);
                }
            }
            Some(State::Receiving(receive)) => receive.abort(),
            _ => {}
        }
    }

    /// Takes the chosen endpoints from the sends that use them. One that has also left its pool is force-closed.
    fn release_endpoints(&mut self, chosen: impl Fn(u32, &Endpoint) -> bool) {
        for state in self.transfers.values_mut() {
            if let State::Sending { key, endpoint, .. } = state {
                endpoint.take_if(|endpoint| chosen(*key, endpoint));
            }
        }
    }

    /// Ends all transfers with the peer that has this key and id, or with every peer.
    pub(crate) fn abandon(&mut self, peer: Option<(u32, u64)>) {
        let to = |key| peer.is_none_or(|peer| peer.0 == key);
        let from = |id| peer.is_none_or(|peer| peer.1 == id);
        match peer {
            Some((key, _)) => self.pool.remove(key, |_| true),
            None => self.pool.clear(),
        }
        self.release_endpoints(|key, _| to(key));
        self.decline_from(from);
        self.detached.retain(|receive| !from(receive.source));
        for state in self.transfers.values() {
            if let State::Receiving(receive) = state
                && from(receive.source)
            {
                receive.abort();
            }
        }
    }

    /// Declines each RTS that waits, and all that are still to come.
    pub(crate) fn stop_receiving(&mut self) {
        self.pending_rts().refusing.set(true);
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
