//! Keepalive connections, which detect a TCP peer whose host has become unreachable.
//!
//! The connection that carries messages cannot do that. The kernel sends keepalive probes only while no
//! data is outstanding, and otherwise retransmits for a quarter of an hour. `TCP_USER_TIMEOUT` would shorten
//! that, but it also kills a connection whose reader is merely stopped. So each such peer gets a second
//! connection that never carries anything. Its probes are answered by the peer's kernel, whatever the process
//! is doing, and go unanswered only when the host is out of reach.

use std::rc::Rc;

use crate::Error;
use crate::endpoint::Endpoint;
use crate::worker::{Context, Worker};

/// The worker of the keepalive connections, and the settings with which it is created at first use.
pub(crate) struct Keepalive {
    keys: Vec<(&'static str, String)>,
    pub(crate) worker: Option<Rc<Worker>>,
}

impl Keepalive {
    pub(crate) fn new(keys: Vec<(&'static str, String)>) -> Self {
        Self { keys, worker: None }
    }

    /// Opens the idle connection to the worker at `address`. The peer `key` fails when it does.
    pub(crate) fn connect(&mut self, like: &Worker, key: u32, address: &[u8]) -> Result<Endpoint, Error> {
        let worker = match &mut self.worker {
            Some(worker) => worker,
            none => none.insert(Worker::new(Context::new(like.ucx, &self.keys)?, like.shared.clone())?),
        };
        Endpoint::new(worker, address, Some(key)).map_err(|cause| Error::Ucx { action: "connect", cause })
    }
}
