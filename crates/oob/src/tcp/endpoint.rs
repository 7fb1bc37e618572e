//! The address of the rendezvous, and how rank 0 comes to serve there.

use std::collections::BTreeSet;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, TcpListener};
use std::sync::{Arc, Weak};
use std::{fmt, io};

use parking_lot::Mutex;

use super::{Server, Token};
use crate::invalid;
use crate::ranks::Terms;

/// Who runs the server.
#[derive(Clone, Copy, PartialEq)]
pub enum ServedBy {
    /// Rank 0, while it has a channel open. The others may come first.
    RankZero,
    /// Rank 0, which was listening already when it published the address.
    Published,
    /// `allhands run`, which was listening before it started the ranks.
    Launcher,
}

#[derive(Clone)]
pub struct Endpoint {
    pub name: String,
    /// The addresses of `name`, if no lookup is needed.
    pub ips: Vec<IpAddr>,
    /// Rank 0 takes the first of these that is free, and the others try them all.
    pub ports: Vec<u16>,
    /// Tells this job's server from another's on one of the same ports.
    pub job: u64,
    pub served_by: ServedBy,
    pub token: Token,
    pub token_waived: bool,
}

impl Endpoint {
    pub fn new(name: &str, ports: Vec<u16>) -> Endpoint {
        let name = name.trim_start_matches('[').trim_end_matches(']');
        let ip = if name == "localhost" { Some(Ipv4Addr::LOCALHOST.into()) } else { name.parse().ok() };
        Endpoint {
            name: name.to_owned(),
            ips: ip.into_iter().collect(),
            ports,
            job: 0,
            served_by: ServedBy::RankZero,
            token: Token::default(),
            token_waived: false,
        }
    }

    /// Reads `host:port`, with an IPv6 address in brackets.
    pub fn parse(address: &str) -> io::Result<Endpoint> {
        let is_host = |host: &str| match host.strip_prefix('[').and_then(|host| host.strip_suffix(']')) {
            Some(inner) => inner.parse::<Ipv6Addr>().is_ok(),
            None => !host.is_empty() && host.chars().all(|c| c.is_ascii_alphanumeric() || "-._".contains(c)),
        };
        match address.rsplit_once(':').map(|(host, port)| (host, port.parse())) {
            Some((host, Ok(port @ 1..))) if is_host(host) => Ok(Endpoint::new(host, vec![port])),
            _ => Err(invalid(format!(
                "{address:?} is not a rendezvous address; write host:port with a port from 1 to 65535, as \
                 in node01:29400 or [::1]:29400"
            ))),
        }
    }

    /// Whether the address is known, without a lookup, to be on loopback.
    pub fn is_loopback(&self) -> bool {
        self.ips.first().is_some_and(|ip| ip.to_canonical().is_loopback())
    }

    pub(super) fn may_leave_loopback(&self) -> bool {
        self.token.is_secret() || self.token_waived
    }

    /// Keeps those of the endpoint's addresses that the token rule allows.
    pub(super) fn permitted(&self, mut ips: Vec<IpAddr>) -> io::Result<Vec<IpAddr>> {
        ips.retain(|ip| self.may_leave_loopback() || ip.to_canonical().is_loopback());
        if ips.is_empty() {
            let message = format!(
                "the rendezvous at {self} is not on loopback, so it needs a token: give all ranks the same \
                 secret in ALLHANDS_TOKEN (or Rendezvous::token), or admit anybody who can reach it with \
                 ALLHANDS_NO_TOKEN=1 (or Rendezvous::without_token)"
            );
            return Err(io::Error::new(io::ErrorKind::PermissionDenied, message));
        }
        Ok(ips)
    }

    /// Serves on `ips`, or with none on all interfaces. Channels of this process to the same endpoint share the
    /// server.
    pub(super) fn serve(&self, ips: &[IpAddr], terms: &Terms) -> io::Result<Arc<Server>> {
        static SERVERS: Mutex<Vec<(String, Weak<Server>)>> = Mutex::new(Vec::new());
        let key = format!("{self} {}", self.job);
        let mut servers = SERVERS.lock();
        servers.retain(|(_, server)| server.strong_count() > 0);
        if let Some(server) =
            servers.iter().filter(|(k, _)| *k == key).find_map(|(_, server)| server.upgrade())
        {
            return Ok(server);
        }
        let mut listeners = Err(io::ErrorKind::AddrNotAvailable.into());
        for &port in &self.ports {
            listeners = listeners.or_else(|_| Endpoint::listen_on_each(ips, port));
        }
        let listeners = listeners.map_err(|error| {
            let Terms { member, address, .. } = terms;
            let message = format!(
                "{member} 0 cannot listen at {self}: {error}. Choose a free port on rank 0's host, in {address}"
            );
            io::Error::new(error.kind(), message)
        })?;
        let server = Arc::new(Server::start(listeners, self.token.clone(), self.job)?);
        servers.push((key, Arc::downgrade(&server)));
        Ok(server)
    }

    /// The other ranks may know any one of a name's addresses, so the port must be free on all that this host has.
    fn listen_on_each(ips: &[IpAddr], port: u16) -> io::Result<Vec<TcpListener>> {
        if ips.is_empty() {
            return Ok(vec![Endpoint::listen(None, port)?]);
        }
        let (mut listeners, mut unusable) = (Vec::new(), None);
        for ip in BTreeSet::from_iter(ips.iter().map(IpAddr::to_canonical)) {
            match Endpoint::listen(Some(ip), port) {
                Ok(listener) => listeners.push(listener),
                Err(error) if error.kind() == io::ErrorKind::AddrInUse => return Err(error),
                Err(error) => unusable = Some(error),
            }
        }
        unusable.filter(|_| listeners.is_empty()).map_or(Ok(listeners), Err)
    }

    /// Listens on `ip`, or on all interfaces.
    pub fn listen(ip: Option<IpAddr>, port: u16) -> io::Result<TcpListener> {
        use rustix::net::{AddressFamily, SocketFlags, SocketType, bind, listen, socket_with, sockopt};
        if let Some(ip) = ip {
            return TcpListener::bind((ip, port));
        }
        let both_families = || -> io::Result<TcpListener> {
            let socket = socket_with(AddressFamily::INET6, SocketType::STREAM, SocketFlags::CLOEXEC, None)?;
            sockopt::set_ipv6_v6only(&socket, false)?;
            sockopt::set_socket_reuseaddr(&socket, true)?;
            bind(&socket, &SocketAddr::from((Ipv6Addr::UNSPECIFIED, port)))?;
            listen(&socket, 1)?;
            Ok(socket.into())
        };
        both_families().or_else(|_| TcpListener::bind((Ipv4Addr::UNSPECIFIED, port)))
    }
}

impl fmt::Display for Endpoint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let ports: Vec<String> = self.ports.iter().map(u16::to_string).collect();
        let (open, close) = if self.name.contains(':') { ("[", "]") } else { ("", "") };
        write!(f, "{open}{}{close}:{}", self.name, ports.join("/"))
    }
}
