//! Non-blocking TCP sockets that no child process keeps.
//!
//! A peer learns of a death when the kernel closes the dead process's connections, which it does not while a child
//! still has them. So all sockets are close-on-exec, and a fork handler closes them in a forked child.

use std::cell::Cell;
use std::io::{self, IoSlice, IoSliceMut, Read};
use std::mem::ManuallyDrop;
use std::net::SocketAddr;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd, RawFd};
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};
use std::sync::{Mutex, MutexGuard, Once, PoisonError};

use rustix::io::{Errno, Result};
use rustix::net::{self, AddressFamily, RecvFlags, SendFlags, SocketFlags, SocketType, sockopt};

const FLAGS: SocketFlags = SocketFlags::CLOEXEC.union(SocketFlags::NONBLOCK);

type Registry = MutexGuard<'static, Vec<bool>>;

/// Whether each descriptor is a [`Socket`]. The lock is held while one is opened or closed, and across a fork.
static OPEN: Mutex<Vec<bool>> = Mutex::new(Vec::new());
/// How many forks lie between the first process and this one.
static FORKS: AtomicU32 = AtomicU32::new(0);

fn registry() -> Registry {
    OPEN.lock().unwrap_or_else(PoisonError::into_inner)
}

fn install_fork_handlers() {
    thread_local!(static HELD: Cell<Option<ManuallyDrop<Registry>>> = const { Cell::new(None) });
    extern "C" fn before() {
        HELD.set(Some(ManuallyDrop::new(registry())));
    }
    extern "C" fn in_parent() {
        drop(HELD.take().map(ManuallyDrop::into_inner));
    }
    extern "C" fn in_child() {
        let Some(mut open) = HELD.take().map(ManuallyDrop::into_inner) else { return };
        FORKS.fetch_add(1, Relaxed);
        for (descriptor, is_open) in open.iter_mut().enumerate() {
            if std::mem::take(is_open) {
                // SAFETY: the descriptor is open, since the lock was held across the fork. The child does not use
                // its parent's transports, and dropping their sockets closes nothing now that `FORKS` has changed.
                unsafe { rustix::io::close(descriptor as RawFd) };
            }
        }
    }
    static INSTALLED: Once = Once::new();
    INSTALLED.call_once(|| {
        // SAFETY: the child's handler neither allocates nor waits for a lock.
        unsafe { libc::pthread_atfork(Some(before), Some(in_parent), Some(in_child)) };
    });
}

pub(crate) struct Socket {
    descriptor: ManuallyDrop<OwnedFd>,
    forks: u32,
}

/// What the kernel knows of a connection.
pub(crate) struct Info {
    /// Whether the peer's kernel has yet to acknowledge something that was written.
    pub has_unacknowledged: bool,
    /// The milliseconds since the last valid segment came.
    pub quiet: u32,
    /// How many segments have come, including probes. Zero if the kernel does not count them.
    pub segments: u32,
}

impl Socket {
    fn open(make: impl FnOnce() -> Result<OwnedFd>) -> Result<Self> {
        install_fork_handlers();
        let mut open = registry();
        let descriptor = make()?;
        let index = descriptor.as_raw_fd() as usize;
        if open.len() <= index {
            open.resize(index + 1, false);
        }
        open[index] = true;
        Ok(Self { descriptor: ManuallyDrop::new(descriptor), forks: FORKS.load(Relaxed) })
    }

    /// An unconnected socket of the same family as `address`.
    pub fn like(address: SocketAddr) -> Result<Self> {
        let family = if address.is_ipv4() { AddressFamily::INET } else { AddressFamily::INET6 };
        Self::open(|| net::socket_with(family, SocketType::STREAM, FLAGS, None))
    }

    pub fn listen(address: SocketAddr) -> Result<Self> {
        let socket = Self::like(address)?;
        // A port of a fixed range may still have connections of an earlier job in TIME-WAIT.
        sockopt::set_socket_reuseaddr(&socket, address.port() != 0)?;
        net::bind(&socket, &address)?;
        net::listen(&socket, i32::MAX)?;
        Ok(socket)
    }

    pub fn accept(&self) -> Result<Self> {
        Self::open(|| net::accept_with(self, FLAGS))
    }

    /// Starts to connect. Until that has succeeded, sending gives `AGAIN` or the cause of the failure.
    pub fn dial(address: SocketAddr) -> Result<Self> {
        let socket = Self::like(address)?;
        match net::connect(&socket, &address) {
            Ok(()) | Err(Errno::INPROGRESS) => Ok(socket),
            Err(cause) => Err(cause),
        }
    }

    pub fn local_address(&self) -> Result<SocketAddr> {
        net::getsockname(self)?.try_into()
    }

    pub fn peer_address(&self) -> Result<SocketAddr> {
        net::getpeername(self)?.ok_or(Errno::NOTCONN)?.try_into()
    }

    #[inline]
    pub fn send(&self, bytes: &[u8]) -> Result<usize> {
        net::send(self, bytes, SendFlags::NOSIGNAL)
    }

    #[inline]
    pub fn send_both(&self, first: &[u8], second: &[u8]) -> Result<usize> {
        let parts = [IoSlice::new(first), IoSlice::new(second)];
        net::sendmsg(self, &parts, &mut Default::default(), SendFlags::NOSIGNAL)
    }

    /// Drops what has come. Closing a socket with unread bytes would reset it, and lose what is still to be sent.
    pub fn discard_input(&self) {
        /// Enough for the largest receive buffers, and a bound for a peer that goes on sending.
        const MOST_READS: usize = 4096;
        // With this flag the kernel copies nothing.
        let mut unused = [0; 16 << 10];
        (0..MOST_READS).all(|_| net::recv(self, &mut unused, RecvFlags::TRUNC).is_ok_and(|(_, len)| len > 0));
    }

    pub fn info(&self) -> Info {
        // Fields of Linux's `struct tcp_info`, in 32-bit words. The C library's declaration ends too early.
        const UNACKED: usize = 6;
        const LAST_DATA_RECV: usize = 13;
        const LAST_ACK_RECV: usize = 14;
        const SEGS_IN: usize = 35;
        const NOTSENT_BYTES: usize = 36;
        let mut words = [0_u32; NOTSENT_BYTES + 1];
        let (descriptor, mut len) = (self.as_fd().as_raw_fd(), size_of_val(&words) as libc::socklen_t);
        // SAFETY: the kernel writes at most `len` bytes to `words`. If it fails, they stay zero.
        unsafe {
            libc::getsockopt(
                descriptor,
                libc::IPPROTO_TCP,
                libc::TCP_INFO,
                words.as_mut_ptr().cast(),
                &mut len,
            )
        };
        Info {
            has_unacknowledged: words[UNACKED] != 0 || words[NOTSENT_BYTES] != 0,
            quiet: words[LAST_DATA_RECV].min(words[LAST_ACK_RECV]),
            segments: words[SEGS_IN],
        }
    }
}

impl Read for &Socket {
    #[inline]
    fn read(&mut self, into: &mut [u8]) -> io::Result<usize> {
        Ok(net::recv(self, into, RecvFlags::empty())?.0)
    }

    #[inline]
    fn read_vectored(&mut self, parts: &mut [IoSliceMut]) -> io::Result<usize> {
        Ok(net::recvmsg(self, parts, &mut Default::default(), RecvFlags::empty())?.bytes)
    }
}

impl AsFd for Socket {
    #[inline]
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.descriptor.as_fd()
    }
}

impl Drop for Socket {
    fn drop(&mut self) {
        if self.forks == FORKS.load(Relaxed) {
            let mut open = registry();
            open[self.descriptor.as_raw_fd() as usize] = false;
            // SAFETY: the descriptor is not used again, and no fork handler has closed it.
            unsafe { ManuallyDrop::drop(&mut self.descriptor) };
        }
    }
}

/// Describes a failed system call, with the remedy if there is one.
pub(crate) fn explain(cause: impl Into<io::Error>) -> String {
    let cause = cause.into();
    match Errno::from_io_error(&cause) {
        Some(Errno::MFILE | Errno::NFILE) => format!("{cause}; raise the limit on open files (ulimit -n)"),
        _ => cause.to_string(),
    }
}
