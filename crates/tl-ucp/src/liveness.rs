//! The liveness probe: finds out whether a failed peer has exited, or is only unreachable.
//!
//! UCX's status does not tell. A killed peer may show as a time-out, and a living one that gave up on us during a
//! partition as a reset. So each address lists the sockets on which its worker listens, and the probe connects to
//! one. Only the peer's own kernel refuses a connection, and only once the worker has been destroyed.

use std::net::SocketAddr;
use std::os::fd::OwnedFd;
use std::time::{Duration, Instant};

use allhands_transport::PeerState;
use rustix::io::Errno;
use rustix::net::{self, AddressFamily, SocketFlags, SocketType};

use crate::address::Address;
use crate::sockets::{ListenAddress, ip, socket_address};

/// How long the probe keeps trying. A process that is being killed closes its sockets one by one.
const TIME_LIMIT: Duration = Duration::from_secs(1);

pub(crate) enum LivenessProbe {
    Running { listener: SocketAddr, attempt: Option<OwnedFd>, since: Instant },
    Done(PeerState),
}

impl LivenessProbe {
    /// Probes the listen address that shares the longest prefix with one of ours, as the likeliest to be routed.
    pub(crate) fn start(ours: &Address, theirs: &Address) -> Self {
        let common_prefix = |listener: &&ListenAddress| {
            ours.listen_addresses.iter().map(|own| (ip(own) ^ ip(listener)).leading_zeros()).max()
        };
        match ours.listen_addresses_of(theirs).max_by_key(common_prefix) {
            Some(listener) => {
                Self::Running { listener: socket_address(listener), attempt: None, since: Instant::now() }
            }
            None => Self::Done(PeerState::Unreachable),
        }
    }

    /// [`PeerState::Up`] until there is a result, which never changes.
    pub(crate) fn advance(&mut self) -> PeerState {
        let (listener, attempt, since) = match self {
            Self::Running { listener, attempt, since } => (*listener, attempt, *since),
            Self::Done(result) => return *result,
        };
        let family = if listener.is_ipv4() { AddressFamily::INET } else { AddressFamily::INET6 };
        let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
        let socket =
            attempt.take().map_or_else(|| net::socket_with(family, SocketType::STREAM, flags, None), Ok);
        // Connecting again reports the state of the first attempt.
        match socket.and_then(|socket| net::connect(attempt.insert(socket), &listener)) {
            Err(Errno::CONNREFUSED) => *self = Self::Done(PeerState::Dead),
            _ if since.elapsed() > TIME_LIMIT => *self = Self::Done(PeerState::Unreachable),
            Err(Errno::INPROGRESS | Errno::ALREADY) => return PeerState::Up,
            _ => {
                *attempt = None;
                return PeerState::Up;
            }
        }
        self.advance()
    }
}
