//! Which protocol a message to a peer takes: eager in one piece or several, or rendezvous.

use allhands_transport::{Lane, Link};

use super::{Inner, Transport};
use crate::endpoint::Endpoint;
use crate::settings::Settings;
use crate::worker::{Context, is_rdma};
use crate::{Config, log};

const DEFAULT_RENDEZVOUS_FROM: usize = 32 << 10;
/// UCX itself connects each pair of ranks by RC up to this team size, so this many queue pairs are affordable.
pub(super) const DEFAULT_RENDEZVOUS_PEERS: usize = 256;
/// With the headers, this fits in a segment of RC or DC, which has 8,256 bytes. UCX would cut a longer message up, and
/// put it together again in memory from `malloc`.
const RDMA_FRAGMENT: usize = 8 << 10;

pub(super) struct Protocols {
    /// As [`Config::rendezvous`].
    rendezvous: Option<bool>,
    rendezvous_from: usize,
    /// Whether the data worker has an RDMA device, so that the protocol depends on a peer's lanes.
    has_rdma: bool,
    /// Whether it has a transport that raises no events, which is EFA's SRD.
    pub(super) must_poll: bool,
}

impl Protocols {
    pub(super) fn new(rendezvous: Option<bool>, config: &Config, data: &Context) -> Self {
        Self {
            rendezvous,
            rendezvous_from: config.rendezvous_from.unwrap_or(DEFAULT_RENDEZVOUS_FROM),
            has_rdma: data.has_transport(is_rdma),
            must_poll: data.has_transport(|transport| transport == "srd"),
        }
    }
}

impl Inner {
    /// The endpoint for messages to a peer, if it is over RDMA. It connects, since only that tells the lanes.
    #[inline]
    pub(super) fn rdma_endpoint(&mut self, key: u32) -> Option<&Endpoint> {
        if !self.protocols.has_rdma {
            return None;
        }
        let _capture = log::capture();
        self.endpoint(key, Lane::Data).filter(|endpoint| !endpoint.over_tcp)
    }

    #[inline]
    pub(super) fn fragment_size(&mut self, key: u32) -> usize {
        self.rdma_endpoint(key).map_or(usize::MAX, |_| RDMA_FRAGMENT)
    }

    pub(super) fn wants_rendezvous(&mut self, key: u32, len: usize) -> bool {
        len >= self.protocols.rendezvous_from
            && (self.protocols.rendezvous)
                .unwrap_or_else(|| self.rdma_endpoint(key).is_some_and(|endpoint| endpoint.reads_remotely))
            && self.rendezvous.pool.has_room_for(key)
    }
}

impl Transport {
    /// Whether a connected peer reads large messages straight from this process's buffers.
    pub fn uses_zero_copy(&self, Link(key): Link) -> bool {
        let inner = &*self.inner;
        let endpoint = inner.peers.get(key).and_then(|peer| peer.endpoint(Lane::Data));
        endpoint.is_some_and(|endpoint| endpoint.reads_remotely && !endpoint.over_tcp)
            && inner.protocols.rendezvous != Some(false)
            && inner.rendezvous.pool.serves(key)
            && Settings::reads_rendezvous()
    }
}
