//! The addresses of this host that a context listens on.

use std::cmp::Reverse;
use std::fs;
use std::net::{IpAddr, SocketAddr};
use std::ops::RangeInclusive;
use std::path::Path;

use if_addrs::IfAddr;
use rustix::io::Errno;

use crate::socket::{Socket, explain};

/// The most addresses that a context listens on. Each costs a descriptor.
pub(crate) const MAX_ADDRESSES: usize = 16;

/// One address of a network interface.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Interface {
    /// The interface's name.
    pub name: String,
    /// The address.
    pub ip: IpAddr,
    /// The speed that the interface reports, in Mbit/s.
    pub speed: Option<u32>,
    /// The length of its subnet's prefix.
    pub(crate) prefix: u8,
    /// A bridge is often a container's, which leads to no other host.
    pub(crate) is_bridge: bool,
}

impl Interface {
    /// The addresses of all interfaces that are up, the most promising first.
    pub(crate) fn all() -> Result<Vec<Self>, String> {
        let found = if_addrs::get_if_addrs()
            .map_err(|cause| format!("the network interfaces cannot be listed: {}", explain(cause)))?;
        // A link-local IPv6 address means nothing without the name that the peer has for the link.
        let is_usable =
            |it: &if_addrs::Interface| it.is_oper_up() && !(it.is_link_local() && it.ip().is_ipv6());
        let mut all: Vec<_> = found.into_iter().filter(is_usable).map(Self::new).collect();
        all.sort_by_key(|it| (!it.ip.is_loopback(), it.is_bridge, Reverse(it.speed), it.ip.is_ipv6()));
        all.dedup_by(|later, first| later.ip.is_loopback() && first.ip.is_loopback());
        Ok(all)
    }

    fn new(found: if_addrs::Interface) -> Self {
        let folder = Path::new("/sys/class/net").join(&found.name);
        Self {
            ip: found.ip(),
            speed: fs::read_to_string(folder.join("speed")).ok().and_then(|text| text.trim().parse().ok()),
            prefix: match &found.addr {
                IfAddr::V4(address) => address.prefixlen,
                IfAddr::V6(address) => address.prefixlen,
            },
            is_bridge: folder.join("bridge").exists(),
            name: found.name,
        }
    }

    pub(crate) fn subnet_contains(&self, ip: IpAddr) -> bool {
        let common = match (self.ip, ip) {
            (IpAddr::V4(own), IpAddr::V4(other)) => (own.to_bits() ^ other.to_bits()).leading_zeros(),
            (IpAddr::V6(own), IpAddr::V6(other)) => (own.to_bits() ^ other.to_bits()).leading_zeros(),
            _ => return false,
        };
        common >= self.prefix.into()
    }
}

/// Applies a list in the form of `UCX_NET_DEVICES`: `all`, names, or `^` and the names to leave out. A name may be
/// that of an RDMA device, which stands for its IP interfaces. As in UCX, a list may name devices of other hosts.
pub(crate) fn select(all: &[Interface], list: &str) -> Result<Vec<Interface>, String> {
    let is_listed = |interface: &Interface| {
        list.trim_start_matches('^').split(',').map(str::trim).any(|name| {
            let device = name.split(':').next().unwrap_or(name);
            let of_rdma = format!("/sys/class/infiniband/{device}/device/net/{}", interface.name);
            name == "all" || name == interface.name || Path::new(&of_rdma).exists()
        })
    };
    let chosen: Vec<_> = all.iter().filter(|it| is_listed(it) != list.starts_with('^')).cloned().collect();
    if !chosen.is_empty() {
        return Ok(chosen);
    }
    let mut names: Vec<_> = all.iter().map(|it| it.name.as_str()).collect();
    names.sort_unstable();
    names.dedup();
    Err(match names.is_empty() {
        true => "no network interface is up and has an address".into(),
        false => format!(
            "no network device matches `{list}`; set ALLHANDS_DEVICES or UCX_NET_DEVICES to some of: {}",
            names.join(", ")
        ),
    })
}

/// The speed in Mbit/s of the fastest listed device that leads to other hosts, or 0 if there is none. A virtual
/// device often reports no speed, and then counts as 10 Gbit/s.
pub fn link_speed(devices: Option<&str>) -> u32 {
    let chosen = Interface::all().and_then(|all| select(&all, devices.unwrap_or("all"))).unwrap_or_default();
    chosen.iter().find(|it| !it.ip.is_loopback()).map_or(0, |it| it.speed.unwrap_or(10_000))
}

pub(crate) struct Listener {
    pub socket: Socket,
    pub address: SocketAddr,
    pub interface: Interface,
}

/// Listens on each interface. The search for a free port starts at a place that depends on `seed`, so that the
/// ranks of a host do not all try the same ones.
pub(crate) fn listen(
    interfaces: Vec<Interface>,
    ports: RangeInclusive<u16>,
    seed: u64,
) -> Result<Vec<Listener>, String> {
    let (mut listeners, first) = (Vec::new(), seed as usize % ports.len().max(1));
    for interface in interfaces.into_iter().take(MAX_ADDRESSES) {
        let outcome = (ports.clone().cycle().skip(first).take(ports.len()))
            .map(|port| Socket::listen(SocketAddr::new(interface.ip, port)))
            .find(|outcome| !matches!(outcome, Err(Errno::ADDRINUSE)))
            .unwrap_or(Err(Errno::ADDRINUSE))
            .and_then(|socket| Ok((socket.local_address()?, socket)));
        let place = format!("{} ({})", interface.name, interface.ip);
        match outcome {
            Ok((address, socket)) => listeners.push(Listener { socket, address, interface }),
            // An IPv6 address that is still tentative, or one that has just been removed.
            Err(Errno::ADDRNOTAVAIL) => {}
            Err(Errno::ADDRINUSE) if *ports.start() != 0 => {
                let (low, high) = ports.into_inner();
                return Err(format!(
                    "no port from {low} to {high} is free on {place}; ALLHANDS_PORTS needs one for each rank of a host"
                ));
            }
            Err(cause) => return Err(format!("listening on {place} failed: {}", explain(cause))),
        }
    }
    match listeners.is_empty() {
        true => Err("none of the network devices has an address that is ready for use".into()),
        false => Ok(listeners),
    }
}
