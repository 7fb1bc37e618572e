//! Where a transport can have remote memory access by UCX's keys.

use allhands_transport::Link;

use super::Transport;
use crate::Rma;
use crate::selection::Selection;
use crate::worker::is_rdma;

/// From this version of UCX on, endpoints in peer-error mode get RDMA lanes on any adapter.
const FIRST_VERSION: u32 = 20;

impl Transport {
    /// Remote memory access on this transport's RDMA devices, if it has any and UCX is recent enough.
    pub fn rma(&self) -> Option<Rma> {
        let (inner, ucx) = (&*self.inner, self.inner.data.ucx);
        let resources = inner.data.context.resources.iter().map(|(transport, _)| transport.as_str());
        let transports: Vec<_> = resources.filter(|transport| is_rdma(transport)).collect();
        let selection = Selection::new(Some(transports.join(",")), inner.selections[0].devices.clone());
        (ucx.version.minor >= FIRST_VERSION && !transports.is_empty())
            .then(|| Rma::new(ucx, inner.settings.for_traffic(&selection)))
    }

    /// Whether a peer is reached over RDMA. It connects to find out.
    pub fn is_over_rdma(&mut self, Link(key): Link) -> bool {
        self.inner.rdma_endpoint(key).is_some()
    }
}
