//! Finds out whether a failed peer has ended, or is only out of reach.
//!
//! UCX's status does not tell: a killed peer may show as a time-out, and a living one that gave up on us during
//! a partition as a reset. So each address lists the sockets on which its worker listens, and we knock at one.
//! Only the peer's own kernel refuses a connection, and only once the worker is gone.

use std::net::SocketAddr;
use std::os::fd::OwnedFd;
use std::time::{Duration, Instant};

use rustix::io::Errno;
use rustix::net::{self, AddressFamily, SocketFlags, SocketType};

use crate::address::Address;
use crate::sockets::{Door, ip, socket_address};

/// How long a peer's host gets to refuse. A process that is being killed closes its sockets one by one.
const PATIENCE: Duration = Duration::from_secs(1);

/// What has become of a peer that failed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fate {
    /// Its process or its transport has ended.
    Ended,
    /// It may live on, out of our reach.
    Unknown,
}

pub(crate) enum Inquest {
    Open { door: SocketAddr, knock: Option<OwnedFd>, since: Instant },
    Closed(Fate),
}

impl Inquest {
    pub(crate) fn open(ours: &Address, theirs: &Address) -> Self {
        let nearness = |door: &&Door| ours.doors.iter().map(|own| (ip(own) ^ ip(door)).leading_zeros()).max();
        match ours.doors_to(theirs).max_by_key(nearness) {
            Some(door) => Self::Open { door: socket_address(door), knock: None, since: Instant::now() },
            None => Self::Closed(Fate::Unknown),
        }
    }

    /// The verdict, once there is one. It never changes.
    pub(crate) fn advance(&mut self) -> Option<Fate> {
        let (door, knock, since) = match self {
            Self::Open { door, knock, since } => (*door, knock, *since),
            Self::Closed(fate) => return Some(*fate),
        };
        let family = if door.is_ipv4() { AddressFamily::INET } else { AddressFamily::INET6 };
        let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
        let socket =
            knock.take().map_or_else(|| net::socket_with(family, SocketType::STREAM, flags, None), Ok);
        // Connecting again reports how the first attempt stands.
        match socket.and_then(|socket| net::connect(knock.insert(socket), &door)) {
            Err(Errno::CONNREFUSED) => *self = Self::Closed(Fate::Ended),
            _ if since.elapsed() > PATIENCE => *self = Self::Closed(Fate::Unknown),
            Err(Errno::INPROGRESS | Errno::ALREADY) => return None,
            _ => {
                *knock = None;
                return None;
            }
        }
        self.advance()
    }
}
