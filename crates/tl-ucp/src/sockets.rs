//! Finds UCX's TCP sockets, keeps them out of child processes, and sets the options that UCX has no settings for.
//!
//! A peer learns of a death when the kernel closes the dead process's connections. It does not while a child still
//! has them, and UCX lets every child inherit them. So a forked child closes its copies, and for children that are
//! spawned without fork handlers the sockets are marked close-on-exec.
//!
//! Another thread may close a descriptor, and reuse its number, between our check and our change. Working on a
//! duplicate does not solve that: close-on-exec belongs to the number and not to the socket, and closing the
//! duplicate of a file releases the process's POSIX locks on it. So we change only sockets that are proved to belong
//! to the calling transport's own workers. UCX closes those only within calls on that transport, and none runs
//! meanwhile. All other descriptors are only queried.

use std::cell::Cell;
use std::collections::BTreeMap;
use std::fs;
use std::mem::{ManuallyDrop, MaybeUninit};
use std::net::{IpAddr, Ipv6Addr, SocketAddr};
use std::os::fd::{AsRawFd, BorrowedFd, RawFd};
use std::sync::{Mutex, MutexGuard, Once, PoisonError};

use rustix::fs::{FileType, Mode, OFlags, RawDir, fstat};
use rustix::io::{FdFlags, fcntl_setfd};
use rustix::net::{self, SocketAddrAny, sockopt};

use crate::worker::Worker;

/// Where a worker listens: sixteen bytes of IPv6 address and two of port.
pub(crate) type ListenAddress = [u8; 18];

/// The listen addresses of this process's transports and of their connected peers, each with the number of its
/// registrations. Every socket of ours has one of them at one end.
type Registry = BTreeMap<ListenAddress, usize>;

static REGISTRY: Mutex<Registry> = Mutex::new(BTreeMap::new());

thread_local! {
    /// The thread that forks holds the lock across the fork, so that the child finds the registry consistent.
    static HELD_FOR_FORK: Cell<Option<ManuallyDrop<MutexGuard<'static, Registry>>>> = const { Cell::new(None) };
}

pub(crate) fn ip(listener: &ListenAddress) -> u128 {
    u128::from_be_bytes(std::array::from_fn(|index| listener[index]))
}

pub(crate) fn socket_address(listener: &ListenAddress) -> SocketAddr {
    SocketAddr::new(
        Ipv6Addr::from_bits(ip(listener)).to_canonical(),
        u16::from_be_bytes([listener[16], listener[17]]),
    )
}

fn encode(address: SocketAddrAny) -> Option<ListenAddress> {
    let address = SocketAddr::try_from(address).ok()?;
    let wide = match address.ip() {
        IpAddr::V4(ip) => ip.to_ipv6_mapped(),
        IpAddr::V6(ip) => ip,
    };
    let mut listener = [0; 18];
    listener[..16].copy_from_slice(&wide.octets());
    listener[16..].copy_from_slice(&address.port().to_be_bytes());
    Some(listener)
}

/// The inode of a socket, which identifies it whatever its descriptor's number.
fn socket_inode(descriptor: BorrowedFd) -> Option<u64> {
    let status = fstat(descriptor).ok()?;
    FileType::from_raw_mode(status.st_mode).is_socket().then_some(status.st_ino)
}

/// Visits this process's TCP sockets, each with its local address. It does not allocate, so a forked child may
/// call it. By the time of the visit, another thread may have reused the descriptor of a socket that it owns.
fn each_socket(mut visit: impl FnMut(BorrowedFd, ListenAddress)) {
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
        // SAFETY: the number is not -1. The queries change nothing, and the two inodes show whether they all
        // described one socket. Callers change it only if its address proves that it cannot be closed meanwhile.
        let socket = unsafe { BorrowedFd::borrow_raw(number) };
        if let Some(inode) = socket_inode(socket)
            && sockopt::socket_protocol(socket) == Ok(Some(net::ipproto::TCP))
            && let Some(local) = net::getsockname(socket).ok().and_then(encode)
            && socket_inode(socket) == Some(inode)
        {
            visit(socket, local);
        }
    }
}

/// The descriptors in an epoll set, each with its inode where the kernel gives it. Other descriptors have none.
fn epoll_members(set: RawFd) -> Vec<(RawFd, Option<u64>)> {
    // A line is `tfd:       12 events:       19 data:     55d0c0a8  pos:0 ino:3e1f sdev:8`.
    let member = |line: &str| {
        let mut words = line.strip_prefix("tfd:")?.split_whitespace();
        let number = words.next()?.parse().ok()?;
        Some((number, words.find_map(|word| u64::from_str_radix(word.strip_prefix("ino:")?, 16).ok())))
    };
    let info = fs::read_to_string(format!("/proc/self/fdinfo/{set}")).unwrap_or_default();
    info.lines().filter_map(member).collect()
}

/// Visits the connections of a worker. Its event descriptor is an epoll set that holds the epoll set of each TCP
/// interface in use, and that holds the interface's sockets.
fn each_connection(worker: &Worker, visit: impl Fn(BorrowedFd)) {
    let interfaces = epoll_members(worker.descriptor().as_raw_fd());
    for (number, inode) in interfaces.into_iter().flat_map(|(interface, _)| epoll_members(interface)) {
        // SAFETY: the worker owns the socket, and closes it only within a call on its transport. The caller has
        // borrowed that transport, which no other thread can share.
        let socket = unsafe { BorrowedFd::borrow_raw(number) };
        if socket_inode(socket).is_some_and(|actual| inode.is_none_or(|listed| listed == actual)) {
            visit(socket);
        }
    }
}

/// The addresses on which this process listens for TCP connections.
pub(crate) fn listeners() -> Vec<ListenAddress> {
    let mut found = Vec::new();
    each_socket(|socket, local| {
        if sockopt::socket_acceptconn(socket) == Ok(true) && !socket_address(&local).ip().is_unspecified() {
            found.push(local);
        }
    });
    found
}

/// The listen addresses of the workers with these UCX addresses. UCX has no call that lists them, so they are
/// taken to be the [`listeners`] that did not exist `before` the workers, and that a worker's address mentions.
pub(crate) fn listen_addresses_of(workers: [&[u8]; 2], before: &[ListenAddress]) -> Vec<ListenAddress> {
    let is_mentioned = |listener: &ListenAddress, worker: &[u8]| {
        let host = socket_address(listener).ip();
        let mentions = |bytes: &[u8]| worker.windows(bytes.len()).any(|window| window == bytes);
        mentions(&listener[16..])
            && (host.is_loopback() || mentions(&listener[if host.is_ipv4() { 12 } else { 0 }..16]))
    };
    let mut found = listeners();
    found.retain(|listener| {
        !before.contains(listener) && workers.iter().any(|worker| is_mentioned(listener, worker))
    });
    found
}

/// Marks close-on-exec the sockets of one transport, given its workers and its listen addresses.
pub(crate) fn close_on_exec<'a>(
    workers: impl Iterator<Item = &'a Worker>,
    listen_addresses: &[ListenAddress],
) {
    let mark = |socket: BorrowedFd| _ = fcntl_setfd(socket, FdFlags::CLOEXEC);
    workers.for_each(|worker| each_connection(worker, mark));
    // This finds the listening sockets, and the connections accepted by an interface that is not in use yet.
    each_socket(|socket, local| {
        if listen_addresses.contains(&local) {
            mark(socket);
        }
    });
}

/// Sets `TCP_USER_TIMEOUT` on the connections of a keepalive worker.
///
/// The kernel sends no keepalive probes while data is unacknowledged. Without the limit, a partition that begins
/// at the end of UCX's handshake would go unnoticed for a quarter of an hour.
pub(crate) fn set_user_timeout(worker: &Worker, seconds: u64) {
    each_connection(worker, |socket| _ = sockopt::set_tcp_user_timeout(socket, seconds as u32 * 1000));
}

/// While this lives, a forked child closes the sockets that have one of these addresses at either end.
pub(crate) struct Registration(Vec<ListenAddress>);

impl Registration {
    pub(crate) fn new<'a>(addresses: impl Iterator<Item = &'a ListenAddress>) -> Self {
        static HANDLERS: Once = Once::new();
        HANDLERS.call_once(|| {
            // SAFETY: the child's handler neither blocks nor allocates. No holder of the lock waits for anything
            // that a forking thread holds while the first handler runs.
            unsafe { libc::pthread_atfork(Some(before_fork), Some(in_parent), Some(in_child)) };
        });
        let (addresses, mut registry) = (Vec::from_iter(addresses.copied()), lock_registry());
        addresses.iter().for_each(|&address| *registry.entry(address).or_default() += 1);
        Self(addresses)
    }
}

impl Drop for Registration {
    fn drop(&mut self) {
        let mut registry = lock_registry();
        for &address in &self.0 {
            if let Some(count @ 2..) = registry.remove(&address) {
                registry.insert(address, count - 1);
            }
        }
    }
}

fn lock_registry() -> MutexGuard<'static, Registry> {
    REGISTRY.lock().unwrap_or_else(PoisonError::into_inner)
}

extern "C" fn before_fork() {
    HELD_FOR_FORK.set(Some(ManuallyDrop::new(lock_registry())));
}

extern "C" fn in_parent() {
    drop(HELD_FOR_FORK.take().map(ManuallyDrop::into_inner));
}

extern "C" fn in_child() {
    let registry = HELD_FOR_FORK.take().map(ManuallyDrop::into_inner);
    let Some(registry) = registry.filter(|registry| !registry.is_empty()) else { return };
    each_socket(|socket, local| {
        let remote = net::getpeername(socket).ok().flatten().and_then(encode);
        if [Some(local), remote].iter().flatten().any(|address| registry.contains_key(address)) {
            // SAFETY: the child has one thread, so the number still is this socket. It never uses its parent's
            // transports, so nothing uses the number again.
            unsafe { rustix::io::close(socket.as_raw_fd()) };
        }
    });
}
