//! Wakes a sleeping peer. A socket, unlike a futex, can be waited on together with UCX's descriptors.
//!
//! A wake-up, called a ring, carries no data, so it does not matter who else can reach the socket.

use std::io;
use std::os::fd::{AsRawFd, RawFd};
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixDatagram};

pub(crate) struct Doorbell(UnixDatagram);

fn name(id: u64) -> io::Result<SocketAddr> {
    let mut name = *b"allhands-________";
    name[9..].copy_from_slice(&id.to_le_bytes());
    SocketAddr::from_abstract_name(name)
}

impl Doorbell {
    pub fn new(id: u64) -> io::Result<Self> {
        let socket = UnixDatagram::bind_addr(&name(id)?)?;
        socket.set_nonblocking(true)?;
        Ok(Self(socket))
    }

    /// Wakes the context with this id. A failure is ignored, since sleepers also wake on a timer.
    #[cold]
    pub fn ring(&self, id: u64) {
        let _ = name(id).and_then(|name| self.0.send_to_addr(&[0], &name));
    }

    pub fn drain(&self) {
        const MOST_RINGS: usize = 64;
        let _ = (0..MOST_RINGS).try_for_each(|_| self.0.recv(&mut [0]).map(drop));
    }

    pub fn descriptor(&self) -> RawFd {
        self.0.as_raw_fd()
    }
}
