//! Connections to targets, their unpacked keys, and the accesses that are under way.

use std::ptr;
use std::rc::Rc;

use allhands_transport::{Link, Transfer};
use allhands_ucx_sys::*;
use hashbrown::HashMap;
use hashbrown::hash_map::Entry;

use super::target::Key;
use crate::endpoint::Endpoint;
use crate::worker::{Request, Worker, to_result};

/// A region of a peer's.
#[derive(Clone, Copy)]
pub struct RemoteKey<'a> {
    /// The peer.
    pub link: Link,
    /// The name under which the peer has exposed it.
    pub region: u64,
    /// What [`Rma::expose`](super::Rma::expose) has returned there.
    pub bytes: &'a [u8],
}

/// This side of an access.
#[derive(Clone, Copy)]
pub enum Local {
    /// The bytes of a put.
    From(*const [u8]),
    /// The buffer of a get.
    Into(*mut [u8]),
}

struct Unpacked {
    worker: Rc<Worker>,
    raw: ucp_rkey_h,
}

impl Drop for Unpacked {
    fn drop(&mut self) {
        // SAFETY: its worker is alive, and every access that uses it holds it.
        unsafe { self.worker.ucx.ucp_rkey_destroy(self.raw) };
    }
}

struct Connection {
    endpoint: Endpoint,
    keys: HashMap<u64, Rc<Unpacked>>,
}

impl Connection {
    fn new(worker: &Rc<Worker>, address: &[u8]) -> Result<Self, String> {
        let endpoint = Endpoint::new(worker, address, None)?;
        // UCX would have the target's processor do the access, without any check.
        if !endpoint.reads_remotely {
            return Err(format!("UCX has no lane for RDMA among {}", endpoint.lanes));
        }
        Ok(Self { endpoint, keys: HashMap::new() })
    }

    fn unpack(&mut self, region: u64, rkey: &[u8]) -> Result<Rc<Unpacked>, String> {
        if let Some(known) = self.keys.get(&region) {
            return Ok(known.clone());
        }
        let (worker, mut raw) = (self.endpoint.worker.clone(), ptr::null_mut());
        // SAFETY: the endpoint is open, and its peer has packed these bytes.
        let status =
            unsafe { worker.ucx.ucp_ep_rkey_unpack(self.endpoint.raw, rkey.as_ptr().cast(), &mut raw) };
        to_result(worker.ucx, status)?;
        Ok(self.keys.entry(region).or_insert(Rc::new(Unpacked { worker, raw })).clone())
    }
}

struct Access {
    request: Request,
    /// A put's own request ends when its bytes have left. This one ends when they have arrived.
    flush: Option<Request>,
    _key: Rc<Unpacked>,
}

/// Fields are dropped in order: endpoints go before the requests on them.
pub(super) struct Origin {
    connections: HashMap<u32, Connection>,
    accesses: HashMap<usize, Access>,
    last_transfer: usize,
    pub worker: Rc<Worker>,
}

impl Origin {
    pub fn new(worker: Rc<Worker>) -> Self {
        Self { connections: HashMap::new(), accesses: HashMap::new(), last_transfer: 0, worker }
    }

    #[inline]
    pub fn is_busy(&self) -> bool {
        !self.accesses.is_empty()
    }

    /// # Safety
    /// As for [`super::Rma::start`].
    pub unsafe fn start(
        &mut self,
        remote: RemoteKey,
        offset: usize,
        local: Local,
    ) -> Result<Transfer, String> {
        let len = match local {
            Local::From(bytes) => bytes.len(),
            Local::Into(buffer) => buffer.len(),
        };
        let holds = |key: &Key| offset.checked_add(len).is_some_and(|end| end as u64 <= key.len);
        let key = Key::decode(remote.bytes).filter(holds).ok_or("the key does not cover the range")?;
        if self.connections.get(&remote.link.0).is_some_and(|it| it.endpoint.failure().is_some()) {
            self.disconnect(remote.link);
        }
        let connection = match self.connections.entry(remote.link.0) {
            Entry::Occupied(known) => known.into_mut(),
            Entry::Vacant(vacant) => vacant.insert(Connection::new(&self.worker, key.worker)?),
        };
        let unpacked = connection.unpack(remote.region, key.rkey)?;
        let (worker, endpoint, address) = (&self.worker, connection.endpoint.raw, key.start + offset as u64);
        let param = ucp_request_param_t {
            op_attr_mask: UCP_OP_ATTR_FIELD_MEMORY_TYPE,
            memory_type: UCS_MEMORY_TYPE_HOST,
            ..Default::default()
        };
        // SAFETY: the endpoint is open and the worker's, the key was unpacked on it and is kept with the request, and
        // the caller keeps the local bytes.
        let (request, flush) = unsafe {
            let returned = match local {
                Local::From(bytes) => {
                    worker.ucx.ucp_put_nbx(endpoint, bytes.cast(), len, address, unpacked.raw, &param)
                }
                Local::Into(buffer) => {
                    worker.ucx.ucp_get_nbx(endpoint, buffer.cast(), len, address, unpacked.raw, &param)
                }
            };
            let flush = || Request::new(worker, worker.ucx.ucp_ep_flush_nbx(endpoint, &Default::default()));
            (Request::new(worker, returned), (len == 0 || matches!(local, Local::From(_))).then(flush))
        };
        self.last_transfer += 1;
        self.accesses.insert(self.last_transfer, Access { request, flush, _key: unpacked });
        Ok(Transfer(self.last_transfer))
    }

    pub fn test(&mut self, Transfer(transfer): Transfer) -> Option<Result<(), String>> {
        let Access { request, flush, .. } = self.accesses.get(&transfer)?;
        let outcome = request.outcome()?.and(flush.as_ref().map_or(Some(Ok(())), Request::outcome)?);
        self.accesses.remove(&transfer);
        Some(outcome)
    }

    pub fn forget(&mut self, link: Link, region: u64) {
        self.connections.get_mut(&link.0).map(|connection| connection.keys.remove(&region));
    }

    pub fn disconnect(&mut self, link: Link) {
        self.connections.remove(&link.0);
    }
}
