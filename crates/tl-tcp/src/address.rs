//! What a context tells others so that they can connect to it. Whoever has these bytes is admitted.

use std::net::{IpAddr, Ipv6Addr, SocketAddr};

use bytemuck::{Pod, Zeroable};

use crate::devices::{Interface, Listener, MAX_ADDRESSES};
use crate::handshake::Secret;

const MAGIC: [u8; 8] = *b"ah-tcp\x00\x01";

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(crate) struct Identity {
    magic: [u8; 8],
    pub id: u64,
    /// Equal for contexts that share a network stack.
    stack: u64,
    pub secret: Secret,
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C, packed)]
struct Endpoint {
    ip: [u8; 16],
    port: u16,
    is_bridge: u8,
}

impl Endpoint {
    fn address(&self) -> SocketAddr {
        SocketAddr::new(Ipv6Addr::from(self.ip).to_canonical(), self.port)
    }
}

/// What is needed to dial a peer.
pub(crate) struct Target {
    pub identity: Identity,
    /// At least one, in the order in which they are tried.
    pub addresses: Vec<SocketAddr>,
}

impl Identity {
    pub fn new(id: u64, secret: Secret) -> Self {
        Self { magic: MAGIC, id, stack: allhands_transport::network_stack().unwrap_or(id), secret }
    }

    pub fn encode(&self, listeners: &[Listener]) -> Vec<u8> {
        let mut bytes = bytemuck::bytes_of(self).to_vec();
        for Listener { address, interface, .. } in listeners {
            let ip = match address.ip() {
                IpAddr::V4(ip) => ip.to_ipv6_mapped().octets(),
                IpAddr::V6(ip) => ip.octets(),
            };
            let endpoint = Endpoint { ip, port: address.port(), is_bridge: interface.is_bridge.into() };
            bytes.extend(bytemuck::bytes_of(&endpoint));
        }
        bytes.extend(checksum(&bytes));
        bytes
    }

    /// Reads a peer's address. `host` has all interfaces of this host, and `ours` those that this context uses.
    pub fn decode<'a>(
        &self,
        bytes: &[u8],
        host: &[Interface],
        ours: impl Iterator<Item = &'a Interface> + Clone,
    ) -> Result<Target, String> {
        let (identity, offered) =
            split(bytes).ok_or("its address is damaged, or is not for ALLHANDS_NETWORK=tcp")?;
        if identity.id == self.id {
            return Err("its address is this context's own".into());
        }
        // Another host's loopback, or a bridge with the same address as ours, would lead back to this host.
        let leads_back = |ip: IpAddr| ip.is_loopback() || host.iter().any(|it| it.ip == ip);
        let mut usable = offered.to_vec();
        usable.retain(|it| identity.stack == self.stack || !leads_back(it.address().ip()));
        usable.sort_by_key(|it| {
            (it.is_bridge, !ours.clone().any(|own| own.subnet_contains(it.address().ip())))
        });
        if usable.is_empty() {
            let offered: Vec<_> = offered.iter().map(|it| it.address().ip().to_string()).collect();
            return Err(format!(
                "it is on another host, but listens only on {}, which this host has too. Name a device that all \
                 hosts share in ALLHANDS_DEVICES or UCX_NET_DEVICES",
                offered.join(", ")
            ));
        }
        Ok(Target { identity, addresses: usable.iter().map(Endpoint::address).collect() })
    }
}

fn split(bytes: &[u8]) -> Option<(Identity, &[Endpoint])> {
    let (body, _) = bytes.split_last_chunk().filter(|(body, sum)| checksum(body) == **sum)?;
    let (identity, endpoints) = body.split_at_checked(size_of::<Identity>())?;
    let endpoints = bytemuck::try_cast_slice(endpoints).ok()?;
    let is_valid = identity.starts_with(&MAGIC) && (1..=MAX_ADDRESSES).contains(&endpoints.len());
    is_valid.then(|| (bytemuck::pod_read_unaligned(identity), endpoints))
}

fn checksum(bytes: &[u8]) -> [u8; 4] {
    let [a, b, c, d, ..] = hmac_sha256::Hash::hash(bytes);
    [a, b, c, d]
}
