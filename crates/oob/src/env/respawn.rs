//! What `allhands run --respawn` and its ranks tell each other.
//!
//! The launcher reserves a TCP port on loopback, at which the ranks admit replacements. A replacement that has joined
//! says so in a datagram to the same port, and the launcher then waits for it as for any rank.

use std::io;
use std::net::{Ipv4Addr, SocketAddr, UdpSocket};
use std::os::fd::OwnedFd;

use rustix::net::{AddressFamily, SocketFlags, SocketType, bind, socket_with, sockopt};

use super::process::Vars;
use super::{JOIN, REPLACES, TOKEN};
use crate::tcp::Contact;

/// Where the ranks of `allhands run --respawn` admit replacements, and whether this process is one.
///
/// A replacement's context is a job of one rank. It calls `Context::join` with this address and token, while one of the
/// surviving ranks listens there and all of them call `Team::grow`.
#[derive(Clone)]
#[non_exhaustive]
pub struct Respawn {
    /// A port on loopback that the launcher keeps free for the job.
    pub address: String,
    /// The job's secret.
    pub token: String,
    /// The rank of the first world that this process replaces, if it is a replacement.
    pub replaces: Option<usize>,
}

impl Respawn {
    /// `None` unless the process was started by `allhands run --respawn`.
    pub fn from_env() -> Option<Self> {
        let vars = Vars::own();
        let (address, token) = (vars.get(JOIN)?.into(), vars.get(TOKEN)?.into());
        Some(Self { address, token, replaces: vars.get(REPLACES).and_then(|rank| rank.parse().ok()) })
    }
}

/// If this process is a replacement, tells its launcher that it has joined a team.
pub fn report_admission() {
    if let Some(Respawn { address, token, replaces: Some(rank), .. }) = Respawn::from_env() {
        // It fails only without descriptors or a launcher.
        let _ = UdpSocket::bind((Ipv4Addr::LOCALHOST, 0))
            .and_then(|socket| socket.send_to(format!("{token} {rank}").as_bytes(), address));
    }
}

/// The launcher's side.
pub struct RespawnPort {
    /// Bound but not listening, which keeps other programs away and still lets a rank listen.
    _reserved: OwnedFd,
    reports: UdpSocket,
    address: SocketAddr,
    token: String,
}

impl RespawnPort {
    /// The variables that a launcher sets only with `--respawn`, and so must not pass on from an outer one.
    pub const VARIABLES: [&str; 2] = [JOIN, REPLACES];

    /// Reserves a port for the job that has this rendezvous.
    pub fn new(job: &Contact) -> io::Result<Self> {
        const ATTEMPTS: usize = 20;
        let attempt = || {
            let reports = UdpSocket::bind((Ipv4Addr::LOCALHOST, 0))?;
            reports.set_nonblocking(true)?;
            let address = reports.local_addr()?;
            let reserved = socket_with(AddressFamily::INET, SocketType::STREAM, SocketFlags::CLOEXEC, None)?;
            bind(&reserved, &address)?;
            sockopt::set_socket_reuseaddr(&reserved, true)?;
            Ok(Self { _reserved: reserved, reports, address, token: job.token.0.clone() })
        };
        (1..ATTEMPTS).fold(attempt(), |port, _| port.or_else(|_| attempt()))
    }

    /// The variables for a rank, or for the replacement of one.
    pub fn variables(&self, replaces: Option<usize>) -> impl Iterator<Item = (&'static str, String)> {
        [(JOIN, self.address.to_string())]
            .into_iter()
            .chain(replaces.map(|rank| (REPLACES, rank.to_string())))
    }

    /// The ranks whose replacements have joined a team since the last call.
    pub fn admitted(&self) -> Vec<usize> {
        let mut buffer = [0; 128];
        let mut next = || {
            let len = self.reports.recv(&mut buffer).ok()?;
            let text = String::from_utf8_lossy(&buffer[..len]);
            Some(text.strip_prefix(&self.token).and_then(|rank| rank.trim().parse::<usize>().ok()))
        };
        std::iter::from_fn(&mut next).flatten().collect()
    }
}
