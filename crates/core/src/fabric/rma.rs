//! Remote memory access by the network's own keys. Only UCX has it, on RDMA devices.

use allhands_transport::{Link, Transfer};

use super::{Fabric, Network, Route, ucp};
use crate::buffer::{RawBuf, RawBufMut};
use crate::rma::RacyBuf;

const CLOSED: &str = "the context is closed";

/// This side of an access.
pub(crate) enum Buffer {
    From(RawBuf<'static>),
    Into(RawBufMut),
    IntoRegion(RacyBuf),
}

/// The methods that are not described are those of [`ucp::Rma`].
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

    /// `None` if this rank has no such access. The caller withdraws the region before its memory is freed.
    pub fn expose(&mut self, region: u64, memory: RacyBuf) -> Option<Result<&[u8], String>> {
        let rma = self.rma.as_mut().filter(|_| !memory.as_raw().is_empty())?;
        // SAFETY: the memory tolerates access at any time, and stays valid until it is withdrawn.
        Some(unsafe { rma.expose(region, memory.as_raw()) })
    }

    pub fn withdraw(&mut self, region: u64) {
        self.rma.iter_mut().for_each(|rma| rma.withdraw(region));
    }

    /// The caller keeps the buffer until [`test_access`](Self::test_access) has given an outcome.
    pub fn start_access(
        &mut self,
        (link, region, key): (Link, u64, &[u8]),
        offset: usize,
        buffer: Buffer,
    ) -> Result<Transfer, String> {
        let local = match buffer {
            Buffer::From(bytes) => ucp::Local::From(bytes.as_ptr()),
            Buffer::Into(buffer) => ucp::Local::Into(buffer.as_const().as_ptr().cast_mut()),
            Buffer::IntoRegion(place) => ucp::Local::Into(place.as_raw()),
        };
        // SAFETY: the buffer stays valid until the access has ended.
        unsafe {
            self.rma.as_mut().ok_or(CLOSED)?.start(ucp::RemoteKey { link, region, bytes: key }, offset, local)
        }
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
