//! UCX's TCP sockets, found by their addresses, and kept out of child processes.
//!
//! A peer learns of a death when the kernel closes the dead process's connections. It does not while a child
//! still has them, and UCX lets every child inherit them. So a forked child closes its copies, and for children
//! that are spawned without a fork handler they are marked close-on-exec.

use std::collections::BTreeSet;
use std::mem::MaybeUninit;
use std::net::{IpAddr, Ipv6Addr, SocketAddr};
use std::os::fd::{AsRawFd, BorrowedFd};
use std::sync::{Mutex, Once, PoisonError};

use rustix::fs::{Mode, OFlags, RawDir};
use rustix::io::{FdFlags, fcntl_setfd};
use rustix::net::{self, SocketAddrAny, sockopt};

/// The size of the receive buffer of the watch's sockets, by which they are known.
pub(crate) const WATCH_BUFFER: usize = 7777;

/// Where a worker listens: sixteen bytes of IPv6 address and two of port.
pub(crate) type Door = [u8; 18];

/// The doors of this process's transports and of their peers, each with the id of the transport that knows it.
/// Every socket of UCX has one of them at one end.
static DOORS: Mutex<BTreeSet<(Door, u64)>> = Mutex::new(BTreeSet::new());

pub(crate) fn ip(door: &Door) -> u128 {
    u128::from_be_bytes(std::array::from_fn(|index| door[index]))
}

pub(crate) fn socket_address(door: &Door) -> SocketAddr {
    SocketAddr::new(Ipv6Addr::from_bits(ip(door)).to_canonical(), u16::from_be_bytes([door[16], door[17]]))
}

fn door_at(address: SocketAddrAny) -> Option<Door> {
    let address = SocketAddr::try_from(address).ok()?;
    let wide = match address.ip() {
        IpAddr::V4(ip) => ip.to_ipv6_mapped(),
        IpAddr::V6(ip) => ip,
    };
    let mut door = [0; 18];
    door[..16].copy_from_slice(&wide.octets());
    door[16..].copy_from_slice(&address.port().to_be_bytes());
    Some(door)
}

/// Visits this process's TCP sockets, each with its own end. It does not allocate, so a forked child may call it.
fn each_socket(mut visit: impl FnMut(BorrowedFd, Door)) {
    let Ok(folder) = rustix::fs::open(c"/proc/self/fd", OFlags::DIRECTORY | OFlags::CLOEXEC, Mode::empty())
    else {
        return;
    };
    let mut buffer = [MaybeUninit::uninit(); 2048];
    let mut entries = RawDir::new(folder, &mut buffer);
    while let Some(Ok(entry)) = entries.next() {
        let Some(number) = entry.file_name().to_str().ok().and_then(|name| name.parse().ok()) else {
            continue;
        };
        // SAFETY: if another thread has closed the descriptor meanwhile, these queries fail or describe some
        // other socket. Callers change only sockets that turn out to be UCX's.
        let socket = unsafe { BorrowedFd::borrow_raw(number) };
        if sockopt::socket_protocol(socket) == Ok(Some(net::ipproto::TCP))
            && let Some(door) = net::getsockname(socket).ok().and_then(door_at)
        {
            visit(socket, door);
        }
    }
}

fn each_socket_of_ucx(doors: &BTreeSet<(Door, u64)>, visit: impl Fn(BorrowedFd)) {
    let is_known = |door: Door| doors.range((door, 0)..=(door, u64::MAX)).next().is_some();
    if !doors.is_empty() {
        each_socket(|socket, own| {
            if is_known(own)
                || net::getpeername(socket).ok().flatten().and_then(door_at).is_some_and(is_known)
            {
                visit(socket);
            }
        });
    }
}

/// The listening sockets of this process that these workers' addresses mention. UCX has no call that lists them.
pub(crate) fn doors_of(workers: [&[u8]; 2]) -> Vec<Door> {
    let mut doors = Vec::new();
    each_socket(|socket, door| {
        let (host, is_v4) = (socket_address(&door).ip(), socket_address(&door).is_ipv4());
        let names_it = |worker: &[u8]| {
            let mentions = |bytes: &[u8]| worker.windows(bytes.len()).any(|window| window == bytes);
            mentions(&door[16..]) && (host.is_loopback() || mentions(&door[if is_v4 { 12 } else { 0 }..16]))
        };
        if sockopt::socket_acceptconn(socket) == Ok(true)
            && !host.is_unspecified()
            && workers.into_iter().any(names_it)
        {
            doors.push(door);
        }
    });
    doors
}

/// Notes that connections to these doors are those of the transport `id`.
pub(crate) fn enrol<'a>(id: u64, doors: impl Iterator<Item = &'a Door>) {
    extern "C" fn forked() {
        if let Ok(doors) = DOORS.try_lock() {
            // SAFETY: a forked child never uses its parent's transports.
            each_socket_of_ucx(&doors, |socket| unsafe { rustix::io::close(socket.as_raw_fd()) });
        }
    }
    static HANDLER: Once = Once::new();
    // SAFETY: the handler neither blocks nor allocates.
    HANDLER.call_once(|| _ = unsafe { libc::pthread_atfork(None, None, Some(forked)) });
    DOORS.lock().unwrap_or_else(PoisonError::into_inner).extend(doors.map(|&door| (door, id)));
}

pub(crate) fn forget(id: u64) {
    DOORS.lock().unwrap_or_else(PoisonError::into_inner).retain(|&(_, owner)| owner != id);
}

/// Marks the sockets of the transport `id` close-on-exec, and gives those of the watch a time limit.
///
/// The kernel sends no keepalive probes while data is unacknowledged. Without the limit, a cut that catches the
/// end of a watch's handshake would go unnoticed for a quarter of an hour.
pub(crate) fn adjust(id: u64, peer_timeout: u64) {
    // A fork during the search must find the lock free.
    let doors = DOORS
        .lock()
        .unwrap_or_else(PoisonError::into_inner)
        .iter()
        .filter(|it| it.1 == id)
        .copied()
        .collect();
    each_socket_of_ucx(&doors, |socket| {
        let _ = fcntl_setfd(socket, FdFlags::CLOEXEC);
        // The kernel doubles the size that it is given.
        if sockopt::socket_recv_buffer_size(socket) == Ok(2 * WATCH_BUFFER) {
            let _ = sockopt::set_tcp_user_timeout(socket, peer_timeout as u32 * 1000);
        }
    });
}
