//! Finds out whether a failed peer has ended, or is only out of reach.
//!
//! UCX's status does not tell: a killed peer may show as a time-out, and a living one that gave up on us during
//! a partition as a reset. So each address lists the sockets on which its worker listens, and we knock at one.
//! Only the peer's own kernel refuses a connection, and only once the worker is gone.

use std::fs;
use std::net::{IpAddr, Ipv6Addr, SocketAddr};
use std::os::fd::{BorrowedFd, OwnedFd};
use std::time::{Duration, Instant};

use rustix::io::Errno;
use rustix::net::{self, AddressFamily, SocketFlags, SocketType, sockopt};

use crate::address::Address;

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

/// A socket address as sixteen bytes of IPv6 and two of port.
pub(crate) type Door = [u8; 18];

pub(crate) enum Inquest {
    Open { door: SocketAddr, knock: Option<OwnedFd>, since: Instant },
    Closed(Fate),
}

impl Inquest {
    pub(crate) fn open(ours: &Address, theirs: &Address) -> Self {
        // Across hosts, an address that we have too (loopback, or a container bridge) would lead back to us.
        let leads_there = |door: &&Door| {
            ours.shares_stack_with(theirs)
                || !socket_address(door).ip().is_loopback()
                    && ours.doors.iter().all(|own| ip(own) != ip(door))
        };
        let nearness = |door: &&Door| ours.doors.iter().map(|own| (ip(own) ^ ip(door)).leading_zeros()).max();
        match theirs.doors.iter().filter(leads_there).max_by_key(nearness) {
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

fn ip(door: &Door) -> u128 {
    u128::from_be_bytes(std::array::from_fn(|index| door[index]))
}

fn socket_address(door: &Door) -> SocketAddr {
    SocketAddr::new(Ipv6Addr::from_bits(ip(door)).to_canonical(), u16::from_be_bytes([door[16], door[17]]))
}

/// The listening sockets of this process that a worker's address mentions. UCX has no call that lists them.
pub(crate) fn doors_of(worker: &[u8]) -> Vec<Door> {
    let mentions = |bytes: &[u8]| worker.windows(bytes.len()).any(|window| window == bytes);
    let door = |entry: fs::DirEntry| {
        // SAFETY: the descriptor is only queried. If another thread has closed it meanwhile, the queries fail
        // or describe some other socket.
        let socket = unsafe { BorrowedFd::borrow_raw(entry.file_name().to_str()?.parse().ok()?) };
        sockopt::socket_acceptconn(socket).ok().filter(|&listens| listens)?;
        let address = SocketAddr::try_from(net::getsockname(socket).ok()?).ok()?;
        let (named, wide) = match address.ip() {
            IpAddr::V4(ip) => (mentions(&ip.octets()), ip.to_ipv6_mapped()),
            IpAddr::V6(ip) => (mentions(&ip.octets()), ip),
        };
        let port = address.port().to_be_bytes();
        let ours = mentions(&port) && (named || address.ip().is_loopback()) && !address.ip().is_unspecified();
        [&wide.octets()[..], &port].concat().try_into().ok().filter(|_| ours)
    };
    fs::read_dir("/proc/self/fd").into_iter().flatten().flatten().filter_map(door).collect()
}
