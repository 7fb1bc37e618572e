//! Puts and gets by UCX's remote keys, which the adapters carry out without the target's processor.
//!
//! An access with a key that has been withdrawn breaks its connection, so this has endpoints of its own. Each side has
//! its own UCP context, made at first use. The target's has no registration cache, so that a withdrawal reaches the
//! adapter at once. The origin's has one, for the buffers of puts and gets.

mod origin;
mod target;

use std::mem::ManuallyDrop;
use std::os::fd::{AsRawFd, RawFd};
use std::process;
use std::rc::Rc;

use allhands_transport::{Link, Transfer};
use allhands_ucx_sys::{UCP_FEATURE_RMA, Ucx};

use self::origin::Origin;
pub use self::origin::{Local, RemoteKey};
use self::target::Target;
use crate::log;
use crate::worker::{Context, Worker};

/// A worker with nothing under way is progressed once in this many polls. It may have a connection to accept.
const IDLE_THROTTLE: u32 = 64;

/// The settings of both contexts, on top of the transport's own.
const OVERRIDES: [(&str, &str); 3] = [
    // Without a rendezvous, UCX takes RDMA lanes also from adapters that cannot invalidate a key.
    ("RNDV_THRESH", "inf"),
    // The transport tells when a peer has failed. UCX's probes would need the peer's processor.
    ("KEEPALIVE_INTERVAL", "inf"),
    ("ZCOPY_THRESH", "auto"),
];

/// Remote memory access between the contexts of one RDMA fabric, from [`Transport::rma`](crate::Transport::rma).
///
/// Dropping it withdraws all memory and closes all connections. In a forked child, dropping it does nothing.
pub struct Rma {
    ucx: &'static Ucx,
    settings: Vec<(&'static str, String)>,
    sides: ManuallyDrop<Sides>,
    /// The polls until idle workers are progressed.
    countdown: u32,
    process: u32,
}

/// Each is made at first use. The origin is dropped first.
#[derive(Default)]
struct Sides {
    origin: Option<Origin>,
    target: Option<Target>,
}

// SAFETY: every `Rc` and every pointer into UCX is reachable only from this value, so they all move together,
// and the workers are in the mode that allows one thread at a time.
unsafe impl Send for Rma {}

impl Rma {
    pub(crate) fn new(ucx: &'static Ucx, mut settings: Vec<(&'static str, String)>) -> Self {
        settings.extend(OVERRIDES.map(|(key, value)| (key, value.into())));
        Self { ucx, settings, sides: ManuallyDrop::default(), countdown: 0, process: process::id() }
    }

    fn worker(&self, settings: &[(&'static str, &str)]) -> Result<Rc<Worker>, String> {
        let own = settings.iter().map(|&(key, value)| (key, value.into()));
        let settings: Vec<_> = self.settings.iter().cloned().chain(own).collect();
        Context::with_feature(self.ucx, &settings, UCP_FEATURE_RMA)
            .and_then(|context| Worker::new(context, Rc::default()))
            .map_err(|error| error.to_string())
    }

    /// Registers memory under the name `region`, unless that is done, and returns its key for peers.
    ///
    /// # Safety
    /// Until it is withdrawn or `self` is dropped, the memory stays valid, and may be read and written at any time.
    pub unsafe fn expose(&mut self, region: u64, memory: *mut [u8]) -> Result<&[u8], String> {
        let _capture = log::capture();
        let target = match self.sides.target.take() {
            Some(target) => target,
            None => Target::new(self.worker(&[("RCACHE_ENABLE", "n"), ("GVA_ENABLE", "off")])?)?,
        };
        // SAFETY: the caller keeps the memory valid, and open to access at any time, until it is withdrawn.
        unsafe { self.sides.target.insert(target).expose(region, memory) }
    }

    /// Ends a registration, if there is one. When this returns, no peer can reach the memory.
    pub fn withdraw(&mut self, region: u64) {
        let _capture = log::capture();
        self.sides.target.iter_mut().for_each(|target| target.withdraw(region));
    }

    /// Starts a put or a get at `offset` in a peer's region, connecting at first use. A put ends when its bytes are
    /// at the target, and an empty access when the connection is up.
    ///
    /// # Safety
    /// The local bytes stay valid until [`test`](Self::test) has given an outcome or `self` is dropped.
    pub unsafe fn start(&mut self, key: RemoteKey, offset: usize, local: Local) -> Result<Transfer, String> {
        let _capture = log::capture();
        let origin = match self.sides.origin.take() {
            Some(origin) => origin,
            None => Origin::new(self.worker(&[])?),
        };
        // SAFETY: the caller keeps the local bytes valid until the access has ended.
        unsafe { self.sides.origin.insert(origin).start(key, offset, local) }
    }

    /// How an access has ended, if it has. The transfer is then no longer valid.
    pub fn test(&mut self, transfer: Transfer) -> Option<Result<(), String>> {
        self.sides.origin.as_mut()?.test(transfer)
    }

    /// Frees what is held for a peer's region.
    pub fn forget(&mut self, link: Link, region: u64) {
        self.sides.origin.iter_mut().for_each(|origin| origin.forget(link, region));
    }

    /// Closes the connection to a peer by force. The accesses under way then end soon, even if it is stopped.
    pub fn disconnect(&mut self, link: Link) {
        let _capture = log::capture();
        self.sides.origin.iter_mut().for_each(|origin| origin.disconnect(link));
    }

    fn workers(&self) -> impl Iterator<Item = &Rc<Worker>> {
        let Sides { origin, target } = &*self.sides;
        origin.iter().map(|it| &it.worker).chain(target.iter().map(|it| &it.worker))
    }

    /// Advances accesses and connections, and returns whether anything happened.
    #[inline]
    pub fn poll(&mut self) -> bool {
        let _capture = log::capture();
        if self.countdown > 0 {
            self.countdown -= 1;
            return self.sides.origin.as_ref().is_some_and(|it| it.is_busy() && it.worker.progress());
        }
        let moved = self.workers().fold(false, |moved, worker| worker.progress() | moved);
        self.countdown = if moved { 0 } else { IDLE_THROTTLE };
        moved
    }

    /// As [`allhands_transport::Transport::arm`]. The next poll includes both workers.
    pub fn arm(&mut self, descriptors: &mut impl Extend<RawFd>) -> bool {
        let _capture = log::capture();
        self.countdown = 0;
        descriptors.extend(self.workers().map(|worker| worker.descriptor().as_raw_fd()));
        self.workers().all(|worker| worker.arm())
    }
}

impl Drop for Rma {
    fn drop(&mut self) {
        if self.process == process::id() {
            let _capture = log::capture();
            // SAFETY: they are not used again.
            unsafe { ManuallyDrop::drop(&mut self.sides) };
        }
    }
}
