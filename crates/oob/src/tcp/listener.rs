//! Connections between processes that were started apart.
//!
//! The rendezvous' server and connector make them and check the token. After that, the two ends exchange messages
//! that mean nothing to this crate.

use std::io::{self, ErrorKind};
use std::net::{SocketAddr, TcpListener, ToSocketAddrs};
use std::time::{Duration, Instant};

use super::connect::Connector;
use super::link::Link;
use super::wire::{Fault, MAX_GATHERED, Message};
use super::{Endpoint, Server, Token};
use crate::invalid;

/// Tells a listener from the rendezvous of any job.
const JOB: u64 = u64::MAX;
/// How long a port that is in use gets to become free. A death shows in shared memory before the kernel has closed the
/// dead process's sockets.
const FREED_WITHIN: Duration = Duration::from_millis(200);

/// What a listener does with its clients. It runs on the listener's thread.
pub trait Clients: Send + 'static {
    /// Acts on a message from a client that has proved the token. Returns the connection if more are to come here.
    fn request(&mut self, client: u64, data: Vec<u8>, connection: Connection) -> Option<Connection>;

    /// The client's connection has ended.
    fn left(&mut self, client: u64);

    /// A connection was closed because it did not prove the token.
    fn turned_away(&mut self, from: SocketAddr, cause: &str);
}

/// A connection whose two ends have proved the token to each other.
pub struct Connection(pub(super) Link);

impl Connection {
    /// Sends a message. What the kernel does not take at once leaves during [`poll`](Self::poll).
    pub fn send(&mut self, data: Vec<u8>) {
        self.0.queue(&Message::Piece(data));
        self.0.flush();
    }

    /// Closes it. The other end's [`poll`](Self::poll) gets the reason, as an error of the kind `PermissionDenied`.
    pub fn refuse(mut self, reason: &str) {
        self.0.queue(&Message::Failed(Fault::Mismatch, reason.replace(char::is_control, " ")));
        self.0.flush();
    }

    /// The next message, if it has come.
    pub fn poll(&mut self) -> io::Result<Option<Vec<u8>>> {
        self.0.flush();
        match self.0.receive(MAX_GATHERED)? {
            None => Ok(None),
            Some(Message::Piece(data)) => Ok(Some(data)),
            Some(Message::Failed(_, reason)) => Err(io::Error::new(ErrorKind::PermissionDenied, reason)),
            Some(_) => Err(io::Error::new(ErrorKind::InvalidData, "it sent a message out of turn")),
        }
    }
}

/// Listens at `host:port` until the server is dropped, and returns the address that was bound.
pub fn listen(address: &str, token: &str, clients: impl Clients) -> io::Result<(Server, SocketAddr)> {
    let addresses: Vec<SocketAddr> = address
        .to_socket_addrs()
        .map_err(|cause| invalid(format!("{cause}; write host:port, as in 0.0.0.0:7000 or [::1]:0")))?
        .collect();
    if token.is_empty() && addresses.iter().any(|it| !it.ip().to_canonical().is_loopback()) {
        return Err(invalid("it is not on loopback, so it needs a token that is not empty"));
    }
    let began = Instant::now();
    let listener = loop {
        match TcpListener::bind(&addresses[..]) {
            Err(error) if error.kind() == ErrorKind::AddrInUse && began.elapsed() < FREED_WITHIN => {
                std::thread::sleep(FREED_WITHIN / 20)
            }
            outcome => break outcome?,
        }
    };
    let server = Server::start_for(vec![listener], Token(token.into()), JOB, Some(Box::new(clients)))?;
    let address = server.address();
    Ok((server, address))
}

/// Makes a connection to a listener.
pub struct Dial {
    connector: Connector,
    retries: bool,
}

impl Dial {
    /// If it `retries`, it goes on trying for all of `timeout` while nothing listens there.
    pub fn new(address: &str, token: &str, timeout: Duration, retries: bool) -> io::Result<Self> {
        let endpoint = Endpoint::parse(address).map_err(|_| {
            invalid("that is not an address; write host:port with a port from 1 to 65535, as in node01:7000")
        })?;
        let endpoint = Endpoint { job: JOB, token: Token(token.into()), token_waived: true, ..endpoint };
        // Rank 0 is the end that serves.
        Ok(Self { connector: Connector::new(endpoint, 0, 1, 2, timeout), retries })
    }

    /// Goes as far as it can without blocking. A wrong token is an error of the kind `PermissionDenied`.
    pub fn poll(&mut self) -> io::Result<Option<Connection>> {
        let (kind, text) = match self.connector.advance() {
            Ok(None) if !self.retries && self.connector.is_refused() => (
                ErrorKind::ConnectionRefused,
                format!("no listener is there ({})", self.connector.last_error),
            ),
            Ok(link) => return Ok(link.map(Connection)),
            Err(error) if error.kind() == ErrorKind::PermissionDenied => {
                (error.kind(), "the listener has another token; give both ends the same".into())
            }
            Err(error) if error.kind() == ErrorKind::TimedOut => (
                error.kind(),
                format!(
                    "no listener has answered in time ({}). Check the address, or raise ALLHANDS_BOOTSTRAP_TIMEOUT",
                    self.connector.last_error
                ),
            ),
            Err(error) => return Err(error),
        };
        Err(io::Error::new(kind, text))
    }
}
