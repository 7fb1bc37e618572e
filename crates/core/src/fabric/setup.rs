//! What lies outside the transports' common interface: creating them, describing them, and shared allocations.

use std::io;
use std::net::IpAddr;

use allhands_tl_shm as shm;
pub(crate) use allhands_tl_shm::{Address as LocalAddress, LivenessLock, host_key};

use super::{Fabric, Local, Network, NetworkChoice, NetworkKind, Preference, Route, SharedBuffer, tcp, ucp};
use crate::settings::Values;

/// How a rank is reached.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Path {
    /// It is this rank.
    Myself,
    /// Through shared memory.
    Shm {
        /// Whether large messages from it are copied once, by the kernel.
        single_copy: bool,
    },
    /// Through UCX.
    Ucp {
        /// The transport and device, once the endpoint is connected.
        lanes: Option<String>,
        /// Whether it reads large messages straight from our buffers, by RDMA.
        zero_copy: bool,
    },
    /// Through our own sockets.
    Tcp {
        /// This host's interface, once there is a connection.
        device: Option<String>,
    },
}

/// What a context has done so far.
#[derive(Clone, Debug, Default)]
pub struct Statistics {
    /// Pieces of data sent through shared memory.
    pub shm_messages: u64,
    /// Messages that local peers copied straight from our buffers.
    pub single_copies: u64,
    /// Pieces of data and whole zero-copy messages sent over UCX.
    pub ucp_messages: u64,
    /// Pieces of data sent over our own sockets.
    pub tcp_messages: u64,
    /// Puts and gets that an RDMA adapter has carried out.
    pub native_accesses: u64,
    /// Reductions that were shared among threads.
    pub split_reductions: u64,
    /// The most bytes of unexpected messages that were held at one time.
    pub most_unexpected_bytes: usize,
    /// Bytes received from out-of-band channels.
    pub oob_bytes: usize,
    /// Plans that were built.
    pub plans_built: u64,
    /// Collectives that went from device to device.
    pub cuda_ipc_calls: u64,
    /// The contexts that this one keeps state for, itself included.
    pub peers: usize,
    /// The endpoints and workers, if UCX is in use.
    pub ucp: Option<ucp::Stats>,
    /// The connections, if our own sockets are.
    pub tcp: Option<tcp::Stats>,
}

/// How many ranks a job has.
#[derive(Clone, Copy)]
pub(crate) struct JobSize {
    pub ranks: usize,
    pub ranks_on_machine: usize,
}

impl Local {
    /// Creates the transport within the host, unless the settings rule it out. Peers take this rank for dead until
    /// a thread holds the lock.
    pub fn create(id: u64, settings: &Values) -> io::Result<Option<(Self, LocalAddress, LivenessLock)>> {
        if !(settings.shm && transports_allow_shm(settings)) {
            return Ok(None);
        }
        let (mut shm, lock) = shm::Transport::new(id, settings.wants_single_copy())?;
        shm.set_single_copy_from(if settings.wants_single_copy() {
            settings.single_copy_from.max(1)
        } else {
            usize::MAX
        });
        let address = shm.address();
        Ok(Some((Self::Shm(shm), address, lock)))
    }
}

/// A user who takes shared memory away from UCX means to take it from us too.
fn transports_allow_shm(settings: &Values) -> bool {
    let Some(list) = settings.transports.clone().or_else(|| Some(ucp::user_setting("TLS")?.value)) else {
        return true;
    };
    let names =
        |wanted: &[&str]| list.trim_start_matches('^').split(',').any(|name| wanted.contains(&name.trim()));
    match list.starts_with('^') {
        true => !names(&["sm", "shm", "mm"]),
        false => list.is_empty() || names(&["all", "sm", "shm", "mm", "posix", "sysv", "xpmem"]),
    }
}

fn ucp_config(settings: &Values) -> ucp::Config {
    let service = settings.service_worker.then(|| ucp::ServiceConfig {
        transports: settings.service_transports.clone(),
        devices: settings.service_devices.clone(),
        throttle: settings.service_throttle,
    });
    let (transports, devices) = (settings.transports.clone(), settings.devices.clone());
    ucp::Config { transports, devices, service, ports: settings.ports.clone(), ..Default::default() }
}

fn tcp_config(id: u64, settings: &Values) -> tcp::Config {
    let devices = settings.devices.clone().or_else(|| Some(ucp::user_setting("NET_DEVICES")?.value));
    tcp::Config { id, devices, ports: settings.ports.clone(), peer_timeout: settings.peer_timeout }
}

/// The speed of this host's Ethernet link in Mbit/s, or 0 if other hosts are reached by RDMA or only by loopback.
pub(crate) fn link_speed(settings: &Values, preference: Preference) -> u32 {
    match settings.link_speed {
        0 if preference.may_use_rdma() => 0,
        0 => tcp::link_speed(tcp_config(0, settings).devices.as_deref()),
        given => given,
    }
}

/// Attaches one transport to another of this process, and returns whether it can read that one's memory.
pub(crate) fn probe_local(id: u64) -> Result<bool, String> {
    let create = |id| shm::Transport::new(id, true).map(|(shm, _)| shm).map_err(|cause| cause.to_string());
    let (mut fabric, other) = (Fabric::new(id, Some(Local::Shm(create(id)?)), None), create(!id)?);
    let route = fabric.add_local_peer(1, bytemuck::bytes_of(&other.address()))?;
    Ok(fabric.can_read(route))
}

/// Starts our own sockets, and returns the interfaces and addresses at which they listen.
pub(crate) fn probe_sockets(settings: &Values) -> Result<Vec<(String, IpAddr)>, String> {
    Ok(tcp::Tcp::new(&tcp_config(0, settings))?.listeners().map(|(it, _)| (it.name.clone(), it.ip)).collect())
}

/// Starts UCX, and returns its warnings.
pub(crate) fn probe_ucx(settings: &Values) -> Result<Vec<String>, String> {
    ucp::Transport::new(&ucp_config(settings))
        .map(|ucp| ucp.warnings().to_vec())
        .map_err(|cause| cause.to_string())
}

impl Fabric {
    /// Starts the transport between hosts, for a job of this size or for any peers. Returns its address.
    pub fn start_network(
        &mut self,
        choice: NetworkChoice,
        settings: &Values,
        size: Option<JobSize>,
    ) -> Result<Vec<u8>, String> {
        if self.choice.insert(choice).kind == NetworkKind::Tcp {
            let tcp = tcp::Tcp::new(&tcp_config(self.id, settings))?;
            let address = tcp.address().to_vec();
            self.network = Some(Network::Tcp(tcp));
            return Ok(address);
        }
        let config = ucp::Config {
            id: self.id,
            ranks: size.map(|size| size.ranks),
            ranks_on_machine: size.map(|size| size.ranks_on_machine),
            peer_timeout: settings.peer_timeout,
            rendezvous: settings.rendezvous,
            rendezvous_from: Some(settings.rendezvous_from),
            rendezvous_peers: Some(settings.rendezvous_peers),
            ..ucp_config(settings)
        };
        let ucp = ucp::Transport::new(&config)
            .map_err(|cause| format!("{cause}. ALLHANDS_NETWORK=tcp does without UCX"))?;
        let address = ucp.address().to_vec();
        self.rma = ucp.rma().filter(|_| settings.native_rma);
        self.network = Some(Network::Ucp(ucp));
        Ok(address)
    }

    /// What the transport between hosts has to warn of since the previous call.
    pub fn take_warnings(&mut self) -> Vec<String> {
        let Some(Network::Ucp(ucp)) = &mut self.network else { return Vec::new() };
        ucp.take_warnings()
    }

    /// The transport between hosts and its address, if it has been started.
    pub fn network_address(&self) -> Option<(NetworkKind, &[u8])> {
        match &self.network {
            Some(Network::Ucp(ucp)) => Some((NetworkKind::Ucx, ucp.address())),
            Some(Network::Tcp(tcp)) => Some((NetworkKind::Tcp, tcp.address())),
            _ => None,
        }
    }

    /// Adds the transport within the host to a fabric that has none.
    pub fn set_local(&mut self, local: Local) {
        self.local = Some(local);
    }

    pub(super) fn shm(&mut self) -> Option<&mut shm::Transport> {
        let Some(Local::Shm(shm)) = &mut self.local else { return None };
        Some(shm)
    }

    /// Whether the kernel copies from this peer's memory for us.
    pub fn can_read(&mut self, route: Route) -> bool {
        route.local().zip(self.shm()).is_some_and(|(link, shm)| shm.can_read(link))
    }

    /// A buffer that local peers read in place, if one can be had.
    pub fn allocate_buffer(&mut self, len: usize) -> Option<SharedBuffer> {
        self.shm()?.allocate(len).ok()
    }

    pub fn path(&mut self, route: Route) -> Path {
        match (route, &self.network) {
            (Route::Myself | Route::Unknown, _) => Path::Myself,
            (Route::Local(_), _) => Path::Shm { single_copy: self.can_read(route) },
            (Route::Network(link), Some(Network::Ucp(ucp))) => {
                Path::Ucp { lanes: ucp.lanes(link), zero_copy: ucp.uses_zero_copy(link) }
            }
            (Route::Network(link), Some(Network::Tcp(tcp))) => Path::Tcp { device: tcp.device(link) },
            // The transport has been shut.
            (Route::Network(_), _) if self.choice.as_ref().is_some_and(|it| it.kind == NetworkKind::Tcp) => {
                Path::Tcp { device: None }
            }
            (Route::Network(_), _) => Path::Ucp { lanes: None, zero_copy: false },
        }
    }

    pub fn statistics(&self) -> Statistics {
        match &self.network {
            Some(Network::Ucp(ucp)) => Statistics { ucp: Some(ucp.stats()), ..self.statistics },
            Some(Network::Tcp(tcp)) => Statistics { tcp: Some(tcp.stats()), ..self.statistics },
            _ => self.statistics.clone(),
        }
    }
}
