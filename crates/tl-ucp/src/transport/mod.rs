//! The transport: its state, its creation and its endpoints. The interface, the choice of protocol, progress,
//! the tick and closing have their own files.

mod close;
mod interface;
mod progress;
mod protocol;
mod rma;
mod tick;

use std::collections::VecDeque;
use std::mem::ManuallyDrop;
use std::os::fd::OwnedFd;
use std::process;
use std::rc::Rc;

use allhands_transport::{Lane, Link};

use self::close::Phase;
use self::progress::{Failure, Schedule};
use self::protocol::{DEFAULT_RENDEZVOUS_PEERS, Protocols};
use crate::address::Address;
use crate::endpoint::Endpoint;
use crate::keepalive::Keepalive;
use crate::peers::{ConnectionState, Peers};
use crate::receive_handler::{Handler, MESSAGE, on_message};
use crate::rendezvous::Rendezvous;
use crate::selection::Selection;
use crate::settings::Settings;
use crate::shared::Shared;
use crate::sockets::Registration;
use crate::watch::Watch;
use crate::worker::Worker;
use crate::{Config, Error, Stats, log, rdma, sockets};

/// An assertion of UCX 1.13 fails if a connection ends while its reply to a wireup handshake is queued. Eager
/// messages need no such handshake, but the first rendezvous on an endpoint does, and over TCP the reply waits for
/// the connection.
const NO_TCP_RENDEZVOUS: &str = "ALLHANDS_ZERO_COPY=on has no effect over TCP on UCX 1.13, which would abort a rank \
    whose peer leaves at the wrong moment; use a newer UCX";

/// Eager messages and rendezvous transfers between contexts, over UCX.
///
/// Dropping it force-closes its endpoints. In a forked child, dropping it does nothing.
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
    rendezvous: Rendezvous,
    /// By [`Lane`], since each may have devices of its own.
    keepalives: [Keepalive; 2],
    service: Option<Rc<Worker>>,
    data: Rc<Worker>,
    /// An epoll set of all workers but the data worker, some of which are made late.
    others: OwnedFd,
    schedule: Schedule,
    /// Oldest first.
    failures: VecDeque<Failure>,
    /// The ticks since the last one that saw a new connection.
    quiet_ticks: u32,
    _registration: Registration,
    ours: Address,
    encoded: Vec<u8>,
    /// By [`Lane`].
    selections: [Selection; 2],
    settings: Settings,
    protocols: Protocols,
    stats: Stats,
    warnings: Vec<String>,
    warnings_taken: usize,
    /// Present if any worker has an RDMA device.
    watch: Option<Watch>,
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
            warnings.push(NO_TCP_RENDEZVOUS.into());
        }
        let shared = Rc::new(Shared::default());
        let earlier_listeners = sockets::listeners();
        let mut open = |selection: &mut Selection, handler: Handler| {
            let worker = Worker::new(selection.open(ucx, &settings)?, shared.clone())?;
            worker.set_handler(MESSAGE, handler)?;
            for line in log::take().into_iter().map(|line| format!("UCX says: {line}")) {
                if !warnings.contains(&line) {
                    warnings.push(line);
                }
            }
            Ok::<_, Error>(worker)
        };

        let mut for_data = Selection::new(config.transports.clone(), config.devices.clone());
        let service_config = config.service.clone().unwrap_or_default();
        let mut for_service = Selection::new(
            service_config.transports.or(config.transports.clone()),
            service_config.devices.or(config.devices.clone()),
        );
        let data = open(&mut for_data, on_message::<{ Lane::Data as usize }>)?;
        let service = config
            .service
            .as_ref()
            .map(|_| open(&mut for_service, on_message::<{ Lane::Service as usize }>))
            .transpose()?;
        let addresses =
            [data.address()?, service.as_ref().map_or(Ok(Vec::new()), |worker| worker.address())?];
        warnings.extend(for_data.warning());
        let watch = (for_data.has_rdma || for_service.has_rdma)
            .then(|| Watch::new(config, for_data.device_list(), settings.peer_timeout));
        let obstacle = rdma::zero_copy_obstacle().filter(|_| for_data.has_rdma);
        warnings.extend(obstacle.clone());
        let ours = Address {
            id: config.id,
            stack: allhands_transport::network_stack().unwrap_or(0),
            version: ucx.version.minor.into(),
            can_register: obstacle.is_none(),
            segments: settings.segments.map(|size| size as u64),
            listen_addresses: sockets::listen_addresses_of(
                [&addresses[0], &addresses[1]],
                &earlier_listeners,
            ),
            watch: watch.as_ref().map_or(&[][..], Watch::address).into(),
            data: addresses[0].clone(),
            service: addresses[1].clone(),
        };
        let mut inner = Inner {
            peers: Peers::new(config.ranks),
            phase: Phase::Open,
            protocols: Protocols::new(rendezvous, config, &data.context),
            rendezvous: Rendezvous::new(
                data.clone(),
                config.rendezvous_peers.unwrap_or(DEFAULT_RENDEZVOUS_PEERS),
            )?,
            keepalives: [&for_data, &for_service].map(|it| Keepalive::new(settings.for_keepalive(it))),
            service,
            data,
            others: progress::epoll_set()?,
            schedule: Schedule::new(service_config.throttle),
            failures: VecDeque::new(),
            quiet_ticks: 0,
            _registration: Registration::new(ours.listen_addresses.iter()),
            encoded: ours.encode(),
            ours,
            selections: [for_data, for_service],
            settings,
            stats: Stats::default(),
            warnings,
            warnings_taken: 0,
            watch,
        };
        inner.register_workers();
        Ok(Self { inner: ManuallyDrop::new(inner), process: process::id() })
    }

    /// What peers pass to [`add_peer`](allhands_transport::Transport::add_peer): the workers' addresses and the
    /// settings that must match.
    pub fn address(&self) -> &[u8] {
        &self.inner.encoded
    }

    /// Whether any accepted message is still waiting for UCX to take it.
    pub fn has_backlog(&self) -> bool {
        self.inner.data.shared.backlog.any()
    }

    /// The transports and devices to a connected peer, such as `tcp/lo`.
    pub fn lanes(&self, Link(key): Link) -> Option<String> {
        Some(self.inner.peers.get(key)?.endpoints.iter().flatten().next()?.lanes.clone())
    }

    /// What has been done so far.
    pub fn stats(&self) -> Stats {
        let closes = &self.inner.data.shared.closes;
        Stats {
            by_rank: matches!(self.inner.peers, Peers::ByRank(_)),
            rendezvous_endpoints: self.inner.rendezvous.pool.len(),
            closes_started: closes.started.get(),
            closes_started_before_first_wait: closes.started_before_first_wait.get(),
            closes_forced: closes.forced.get(),
            ..self.inner.stats
        }
    }

    /// The user's UCX settings that break a guarantee, and what UCX itself warned of. The list grows if a
    /// safeguard cannot be set up later.
    pub fn warnings(&self) -> &[String] {
        &self.inner.warnings
    }

    /// Those of the [`warnings`](Self::warnings) that no earlier call has returned.
    pub fn take_warnings(&mut self) -> Vec<String> {
        let inner = &mut *self.inner;
        inner.warnings[std::mem::replace(&mut inner.warnings_taken, inner.warnings.len())..].to_vec()
    }
}

impl Drop for Transport {
    fn drop(&mut self) {
        // A forked child shares its parent's sockets, and must not close connections on them.
        if self.process == process::id() {
            let _capture = log::capture();
            self.inner.force_close_all();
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
    fn endpoint(&mut self, key: u32, lane: Lane) -> Option<&Endpoint> {
        let usable = matches!(self.phase, Phase::Open)
            && self
                .peers
                .get(key)
                .is_some_and(|peer| peer.state == ConnectionState::Up && peer.endpoint(lane).is_some());
        if !usable && let Err(cause) = self.open(key, lane) {
            self.fail(key, cause);
            return None;
        }
        self.peers.get(key)?.endpoint(lane)
    }

    #[cold]
    fn open(&mut self, key: u32, lane: Lane) -> Result<(), String> {
        let peer = self.peers.get_mut(key).ok_or("its address is not known")?;
        if peer.state != ConnectionState::Up || !matches!(self.phase, Phase::Open) {
            return Err("the connection to it is closed".into());
        }
        let (worker, address, made) = match (lane, &self.service) {
            (Lane::Service, Some(service)) => {
                (service, &peer.address.service, &mut self.stats.service_endpoints)
            }
            _ => (&self.data, &peer.address.data, &mut self.stats.endpoints),
        };
        let mut endpoint = Endpoint::new(worker, address, Some(key))
            .map_err(|cause| self.selections[lane as usize].unreachable("any device", &cause))?;
        *made += 1;
        endpoint.reads_remotely &= self.ours.can_register && peer.address.can_register;
        if endpoint.over_tcp && peer.keepalive.is_none() && !self.ours.shares_stack_with(&peer.address) {
            match self.keepalives[lane as usize].connect(worker, key, address) {
                Ok(keepalive) => peer.keepalive = Some(keepalive),
                Err(error) => {
                    let warning =
                        format!("a host that is cut off may go unnoticed for many minutes: {error}");
                    if !self.warnings.iter().any(|known| known.starts_with("a host that is cut off")) {
                        self.warnings.push(warning);
                    }
                }
            }
        }
        if let Some(watch) = self.watch.as_mut().filter(|_| !endpoint.over_tcp) {
            watch.note_contact(key, &peer.address.watch);
        }
        peer.endpoints[lane as usize] = Some(endpoint.for_messages());
        peer.register(&self.ours);
        self.register_workers();
        Ok(())
    }
}
