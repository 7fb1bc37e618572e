//! The transport: creation, peers and sending. Progress and closing have their own files.

mod close;
mod progress;

use std::mem::ManuallyDrop;
use std::os::fd::OwnedFd;
use std::rc::Rc;
use std::{process, ptr};

use self::close::Phase;
use self::progress::{Failure, Pace};
use crate::address::{Address, network_stack};
use crate::bulk::Bulk;
use crate::endpoint::Endpoint;
use crate::inbox::{Envelope, Inbox, MESSAGE, on_message};
use crate::inquest::{Fate, Inquest};
use crate::peers::{Health, Peers};
use crate::selection::Selection;
use crate::settings::Settings;
use crate::watch::Watch;
use crate::worker::Worker;
use crate::{Config, Error, Header, Lane, Offer, Sent, Stats, Transfer, log, sockets};

/// From this size a transfer is better offered than sent, where offers are used at all.
const RENDEZVOUS_FROM: usize = 32 << 10;

/// An assertion of UCX 1.13 fails if a connection ends while its reply to a handshake is queued. Messages need
/// no such handshake, but the first offer on an endpoint does, and over TCP the reply waits for the connection.
const FRAGILE_OFFERS: &str = "ALLHANDS_ZERO_COPY=on has no effect over TCP on UCX 1.13, which would abort a rank \
    whose peer leaves at the wrong moment; use a newer UCX";

/// Messages and offers between contexts, over UCX.
///
/// Dropping it forces shut whatever is open. In a forked child, dropping it does nothing.
pub struct Transport {
    inner: ManuallyDrop<Inner>,
    process: u32,
}

// SAFETY: every `Rc` and every pointer into UCX is reachable only from this value, so they all move together,
// and the workers are in the mode that allows one thread at a time.
unsafe impl Send for Transport {}

/// Fields are dropped in order: endpoints go before the requests on them.
struct Inner {
    peers: Peers,
    phase: Phase,
    bulk: Bulk,
    /// By [`Lane`], since each may have devices of its own.
    watches: [Watch; 2],
    service: Option<Rc<Worker>>,
    data: Rc<Worker>,
    /// An epoll set of all workers but the data worker, some of which are made late.
    others: OwnedFd,
    pace: Pace,
    failures: Vec<Failure>,
    ours: Address,
    encoded: Vec<u8>,
    /// By [`Lane`].
    selections: [Selection; 2],
    settings: Settings,
    rendezvous: Option<bool>,
    stats: Stats,
    warnings: Vec<String>,
}

impl Transport {
    /// Loads UCX and makes the workers. It connects to nobody.
    pub fn new(config: &Config) -> Result<Self, Error> {
        let ucx = allhands_ucx_sys::load()?;
        log::install(ucx);
        let _capture = log::capture();
        let settings = Settings::new(ucx, config);
        let mut warnings = settings.warnings();
        let rendezvous = config.rendezvous.filter(|&forced| !forced || ucx.version.minor > 13);
        if rendezvous != config.rendezvous {
            warnings.push(FRAGILE_OFFERS.into());
        }
        let inbox = Rc::new(Inbox::default());
        let mut open = |selection: &mut Selection| {
            let worker = Worker::new(selection.open(ucx, &settings)?, inbox.clone())?;
            worker.receive(MESSAGE, on_message)?;
            for line in log::take().into_iter().map(|line| format!("UCX says: {line}")) {
                if !warnings.contains(&line) {
                    warnings.push(line);
                }
            }
            Ok::<_, Error>(worker)
        };

        let mut for_data = Selection::new(config.transports.clone(), config.devices.clone());
        let wish = config.service.clone().unwrap_or_default();
        let mut for_service = Selection::new(
            wish.transports.or(config.transports.clone()),
            wish.devices.or(config.devices.clone()),
        );
        let data = open(&mut for_data)?;
        let service = config.service.as_ref().map(|_| open(&mut for_service)).transpose()?;
        let addresses =
            [data.address()?, service.as_ref().map_or(Ok(Vec::new()), |worker| worker.address())?];
        let ours = Address {
            id: config.id,
            stack: network_stack().unwrap_or(0),
            version: ucx.version.minor.into(),
            segments: settings.segments.map(|size| size as u64),
            doors: sockets::doors_of([&addresses[0], &addresses[1]]),
            data: addresses[0].clone(),
            service: addresses[1].clone(),
        };
        let mut inner = Inner {
            peers: Peers::new(config.ranks),
            phase: Phase::Open,
            bulk: Bulk::new(data.clone())?,
            watches: [&for_data, &for_service].map(|it| Watch::new(settings.for_watching(it))),
            service,
            data,
            others: progress::epoll_set()?,
            pace: Pace::new(wish.throttle),
            failures: Vec::new(),
            encoded: ours.encode(),
            ours,
            selections: [for_data, for_service],
            settings,
            rendezvous,
            stats: Stats { by_rank: config.ranks.is_some(), ..Stats::default() },
            warnings,
        };
        inner.enlist_workers();
        sockets::enrol(config.id, inner.ours.doors.iter());
        Ok(Self { inner: ManuallyDrop::new(inner), process: process::id() })
    }

    /// What peers pass to [`Transport::add_peer`]: the workers' addresses and the settings that must match.
    pub fn address(&self) -> &[u8] {
        &self.inner.encoded
    }

    /// Checks a peer's address and stores it under `key`. It connects nothing.
    pub fn add_peer(&mut self, key: u64, address: &[u8]) -> Result<(), Error> {
        let address = Address::decode(address).ok_or(Error::BadAddress)?;
        self.inner.ours.check(&address)?;
        self.inner.peers.add(key, address)
    }

    /// Connects ahead of the first message. From now on the sink learns if the peer fails.
    pub fn connect(&mut self, key: u64, lane: Lane) {
        let _capture = log::capture();
        let lane = self.inner.resolve(lane);
        self.inner.endpoint(key, lane);
    }

    /// The largest payload for [`Transport::send`]: a multiple of 64, at least 8 KiB, and equal on all peers.
    pub fn max_payload(&self) -> usize {
        self.inner.settings.max_payload()
    }

    /// Sends a message, connecting at first use. `payload` is never referenced after this returns.
    #[inline]
    pub fn send(&mut self, key: u64, lane: Lane, header: &Header, payload: &[u8]) -> Sent {
        let _capture = log::capture();
        let inner = &mut *self.inner;
        let (lane, envelope) = (inner.resolve(lane), Envelope::new(inner.ours.id, header));
        let sent =
            inner.endpoint(key, lane).map_or(Sent::Failed, |endpoint| endpoint.send(&envelope, payload));
        match (sent, lane) {
            (Sent::Done, Lane::Data) => inner.stats.messages += 1,
            (Sent::Done, Lane::Service) => inner.stats.service_messages += 1,
            _ => {}
        }
        sent
    }

    /// The size from which a transfer to this peer should be an offer, if any should. Left to itself it says
    /// so for RDMA lanes only, and knows the lanes once the peer is connected.
    pub fn rendezvous_from(&self, key: u64) -> Option<usize> {
        let rdma = || Some(!self.inner.peers.get(key)?.endpoint(Lane::Data)?.over_tcp);
        self.inner.rendezvous.or_else(rdma)?.then_some(RENDEZVOUS_FROM)
    }

    /// Offers `len` bytes to a peer, without copying them. Offers are ordered neither with messages nor with
    /// each other. The transfer succeeds when the peer has fetched or declined it.
    ///
    /// # Safety
    ///
    /// The bytes stay readable and unchanged until [`Transport::test`] returns `Some` or `self` is dropped.
    pub unsafe fn offer(&mut self, key: u64, header: &Header, data: *const u8, len: usize) -> Transfer {
        let _capture = log::capture();
        let inner = &mut *self.inner;
        // It is the endpoint for messages that tells whether the peer is alive.
        let connected = inner.endpoint(key, Lane::Data).is_some();
        let Some(peer) = inner.peers.get(key).filter(|_| connected) else {
            return inner.bulk.refuse("the peer cannot be reached".into());
        };
        let (envelope, data) = (Envelope::new(inner.ours.id, header), ptr::slice_from_raw_parts(data, len));
        // SAFETY: the caller makes the same promise.
        let transfer = unsafe { inner.bulk.offer(key, &peer.address.data, envelope, data) };
        inner.stats.rendezvous += 1;
        inner.enlist_workers();
        transfer
    }

    /// Receives an offer.
    ///
    /// # Safety
    ///
    /// `offer.len()` bytes at `into` stay writable and otherwise untouched until [`Transport::test`] returns
    /// `Some` or `self` is dropped.
    pub unsafe fn fetch(&mut self, offer: Offer, into: *mut u8) -> Transfer {
        let _capture = log::capture();
        // SAFETY: the caller makes the same promise.
        unsafe { self.inner.bulk.fetch(offer, into) }
    }

    /// Lets an offer go unread.
    pub fn decline(&mut self, offer: Offer) {
        let _capture = log::capture();
        self.inner.bulk.decline(offer);
    }

    /// How a transfer ended, if it has. UCX has then let go of the buffer, and the handle is spent.
    pub fn test(&mut self, transfer: Transfer) -> Option<Result<(), String>> {
        self.inner.bulk.test(transfer)
    }

    /// Makes a transfer end soon, even if the peer is stopped or dead. Messages to that peer are not affected,
    /// and neither are other transfers, unless more than eight offers to it are under way.
    pub fn cancel(&mut self, transfer: Transfer) {
        let _capture = log::capture();
        self.inner.bulk.cancel(transfer);
        self.inner.enlist_workers();
    }

    /// Whether any accepted message is still waiting for UCX to take it.
    pub fn has_backlog(&self) -> bool {
        self.inner.data.inbox.backlog.any()
    }

    /// The transports and devices to a connected peer, such as `tcp/lo`.
    pub fn lanes(&self, key: u64) -> Option<String> {
        Some(self.inner.peers.get(key)?.endpoints.iter().flatten().next()?.lanes.clone())
    }

    /// Whether a peer that has failed is certainly gone. Ask again until there is an answer, which takes at
    /// most a second and then stays.
    pub fn fate(&mut self, key: u64) -> Option<Fate> {
        let inner = &mut *self.inner;
        let Some(peer) = inner.peers.get_mut(key) else { return Some(Fate::Unknown) };
        peer.inquest.get_or_insert_with(|| Inquest::open(&inner.ours, &peer.address)).advance()
    }

    /// Tries to send an empty message to a peer that has failed and is heard again. It may not know that we have
    /// given up on it, and would wait for us for ever.
    pub fn rebuff(&mut self, key: u64, header: &Header) {
        let _capture = log::capture();
        let inner = &mut *self.inner;
        let Some(peer) = inner.peers.get_mut(key).filter(|_| matches!(inner.phase, Phase::Open)) else {
            return;
        };
        if peer.rebuff.as_ref().is_none_or(|endpoint| endpoint.failure().is_some()) {
            peer.rebuff =
                Endpoint::new(&inner.data, &peer.address.data, None).map(Endpoint::for_messages).ok();
        }
        peer.rebuff.iter().for_each(|endpoint| _ = endpoint.send(&Envelope::new(inner.ours.id, header), &[]));
    }

    /// Sets the options on new connections that UCX has no settings for. It looks at all of the process's
    /// descriptors, so call it seldom: a moment after connections have been made.
    pub fn adjust_sockets(&self) {
        sockets::adjust(self.inner.ours.id, self.inner.settings.peer_timeout);
    }

    /// What has been done so far.
    pub fn stats(&self) -> Stats {
        self.inner.stats
    }

    /// The user's `UCX_*` variables that void a promise, and what UCX itself warned of. The list grows if a
    /// safeguard cannot be set up later.
    pub fn warnings(&self) -> &[String] {
        &self.inner.warnings
    }
}

impl Drop for Transport {
    fn drop(&mut self) {
        // A forked child shares its parent's sockets, and must not close connections on them.
        if self.process == process::id() {
            let _capture = log::capture();
            self.inner.shut_all();
            sockets::forget(self.inner.ours.id);
            // SAFETY: it is not used again.
            unsafe { ManuallyDrop::drop(&mut self.inner) };
        }
    }
}

impl Inner {
    #[inline]
    fn resolve(&self, lane: Lane) -> Lane {
        if self.service.is_some() { lane } else { Lane::Data }
    }

    /// The endpoint to a peer, made now if need be. Without one, the sink has been or will be told why.
    #[inline]
    fn endpoint(&mut self, key: u64, lane: Lane) -> Option<&Endpoint> {
        let usable = matches!(self.phase, Phase::Open)
            && self
                .peers
                .get(key)
                .is_some_and(|peer| peer.health == Health::Sound && peer.endpoint(lane).is_some());
        if !usable && let Err(cause) = self.open(key, lane) {
            self.fail(key, cause);
            return None;
        }
        self.peers.get(key)?.endpoint(lane)
    }

    #[cold]
    fn open(&mut self, key: u64, lane: Lane) -> Result<(), String> {
        let peer = self.peers.get_mut(key).ok_or("its address is not known")?;
        if peer.health != Health::Sound || !matches!(self.phase, Phase::Open) {
            return Err("the connection to it is closed".into());
        }
        let (worker, address, made) = match (lane, &self.service) {
            (Lane::Service, Some(service)) => {
                (service, &peer.address.service, &mut self.stats.service_endpoints)
            }
            _ => (&self.data, &peer.address.data, &mut self.stats.endpoints),
        };
        let endpoint = Endpoint::new(worker, address, Some(key))
            .map_err(|cause| self.selections[lane as usize].unreachable("any device", &cause))?;
        *made += 1;
        sockets::enrol(self.ours.id, self.ours.doors_to(&peer.address));
        if endpoint.over_tcp && peer.watch.is_none() && !self.ours.shares_stack_with(&peer.address) {
            match self.watches[lane as usize].connect(worker, key, address) {
                Ok(watch) => peer.watch = Some(watch),
                Err(error) => {
                    let warning =
                        format!("a host that is cut off may go unnoticed for many minutes: {error}");
                    if !self.warnings.iter().any(|known| known.starts_with("a host that is cut off")) {
                        self.warnings.push(warning);
                    }
                }
            }
        }
        peer.endpoints[lane as usize] = Some(endpoint.for_messages());
        self.enlist_workers();
        Ok(())
    }
}
