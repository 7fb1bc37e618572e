//! Remote memory access by the network's own keys. Only UCX has it, on RDMA devices.

use allhands_transport::{Link, Transfer};

use super::{CLOSED, Fabric, Network, Route};

/// The methods that are not described are those of [`super::ucp::Rma`].
impl Fabric {
    /// The link of a peer whose memory the adapter may be able to reach.
    #[inline(always)]
    pub fn rdma_link(&mut self, route: Route) -> Option<Link> {
        match (route, &self.rma, &mut self.network) {
            (Route::Network(link), Some(_), Some(Network::Ucp(ucp))) => {
                ucp.is_over_rdma(link).then_some(link)
            }
            _ => None,
        }
    }

    pub fn withdraw(&mut self, region: u64) {
        self.rma.iter_mut().for_each(|rma| rma.withdraw(region));
    }

    pub fn test_access(&mut self, transfer: Transfer) -> Option<Result<(), String>> {
        self.rma.as_mut().map_or(Some(Err(CLOSED.into())), |rma| rma.test(transfer))
    }

    pub fn forget_key(&mut self, route: Route, region: u64) {
        if let (Route::Network(link), Some(rma)) = (route, &mut self.rma) {
            rma.forget(link, region);
        }
    }

    /// Makes all accesses to a peer end soon.
    pub fn abort_accesses(&mut self, route: Route) {
        if let (Route::Network(link), Some(rma)) = (route, &mut self.rma) {
            rma.disconnect(link);
        }
    }
}
