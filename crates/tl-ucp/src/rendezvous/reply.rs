//! Tells whether a reply endpoint is still open. UCX makes one for each sender's endpoint, and frees it without a
//! callback when it fails.
//!
//! That a rendezvous receive is pending does not show it. If the receive has given the sender a key to its buffer, UCX
//! ends it only once that key is invalidated, which is at least one progress after the endpoint has been freed. A
//! stream receive, however, ends within the call that fails or closes its endpoint. Nobody sends on a stream, so
//! nothing else ends it.

use std::rc::Rc;
use std::sync::atomic::AtomicU8;

use allhands_ucx_sys::ucp_ep_h;
use hashbrown::HashMap;

use super::parameters;
use crate::worker::{Request, Worker};

/// The buffer of all stream receives.
static UNUSED: AtomicU8 = AtomicU8::new(0);

/// One stream receive for each reply endpoint. It cannot be cancelled, so all transfers on the endpoint share it.
#[derive(Default)]
pub(super) struct ReplyEndpoints(HashMap<ucp_ep_h, Rc<Request>>);

impl ReplyEndpoints {
    /// A request that is pending for as long as the endpoint is open.
    ///
    /// # Safety
    ///
    /// The endpoint is open and belongs to `worker`.
    pub(super) unsafe fn while_open(&mut self, worker: &Rc<Worker>, endpoint: ucp_ep_h) -> Rc<Request> {
        // One that has ended was for an earlier endpoint at this address.
        if let Some(request) = self.0.get(&endpoint).filter(|it| it.outcome().is_none()) {
            return request.clone();
        }
        if self.0.len() == self.0.capacity() {
            self.0.retain(|_, request| request.outcome().is_none());
        }
        let (buffer, param) = (UNUSED.as_ptr().cast(), parameters(None));
        // SAFETY: the endpoint is open and belongs to `worker`, the buffer is a writable static, and the length is
        // written only during the call.
        let request = Rc::new(unsafe {
            Request::new(worker, worker.ucx.ucp_stream_recv_nbx(endpoint, buffer, 1, &mut 0, &param))
        });
        self.0.insert(endpoint, request.clone());
        request
    }
}
