//! A rank's end of the TCP channel.

use std::fs::File;
use std::io::{self, ErrorKind};
use std::sync::Arc;
use std::time::Duration;
use std::{fmt, mem, process};

use super::connect::Connector;
use super::link::Link;
use super::wire::{Fault, Loss, MAX_FAILURE, MAX_GATHERED, MAX_PIECE, MAX_RANKS, Message};
use super::{Endpoint, ServedBy, Server, Token, host_copy};
use crate::{Oob, already_started, invalid, not_started};

/// A result of this many bytes is worth the further round trips of sending it to each host only once.
const SHARE_FROM: usize = 32 << 10;

/// The channel for ranks that know the TCP address of rank 0.
///
/// Rank 0 listens at the address and the others connect to it, in any order. Nothing is opened before the
/// first allgather, which gives all ranks [a limited time](Self::timeout) to join. After that a slow rank is
/// waited for without limit, and one that ends or drops its channel fails the others' allgathers at once.
///
/// An address that is not on loopback needs a [token](Self::token). An address serves one channel at a time.
/// A rank can give up to 1 MiB to an allgather, and all together up to 1 GiB.
pub struct Rendezvous {
    // Before `connector`, which may own the server, so that the server sees this rank leave.
    link: Option<Link>,
    connector: Option<Connector>,
    endpoint: Endpoint,
    channel: u64,
    rank: usize,
    size: usize,
    timeout: Duration,
    /// This rank's part of the allgather that is under way.
    piece: Option<Vec<u8>>,
    /// Whether the loss of the connection means the loss of rank 0. Until then, it may only mean that rank 0
    /// has closed its previous channel.
    root_joined: bool,
    /// Whether the server has asked for a copy of the next result, for the other ranks of this host.
    stores_next: bool,
    /// That copy, until the next result shows that they have read it.
    host_copy: Option<File>,
    failure: Option<(ErrorKind, String)>,
    owner: u32,
}

impl Rendezvous {
    /// Describes `rank` of `size` ranks whose rendezvous is at `address`: `host:port`, where the host is rank 0's.
    pub fn new(address: &str, rank: usize, size: usize) -> io::Result<Rendezvous> {
        Rendezvous::at(Endpoint::parse(address)?, 0, rank, size)
    }

    pub(crate) fn at(endpoint: Endpoint, channel: u64, rank: usize, size: usize) -> io::Result<Rendezvous> {
        if rank >= size || size > MAX_RANKS {
            return Err(invalid(format!(
                "there is no rank {rank} of {size}: ranks count from 0, and the size is 1 to {MAX_RANKS}"
            )));
        }
        Ok(Rendezvous {
            link: None,
            connector: None,
            endpoint,
            channel,
            rank,
            size,
            timeout: Duration::from_secs(60),
            piece: None,
            root_joined: false,
            stores_next: false,
            host_copy: None,
            failure: None,
            owner: process::id(),
        })
    }

    /// Admits only ranks that hold the same secret. It is never sent, but an eavesdropper can test guesses
    /// at it, so make it long and random. An empty token counts as none.
    #[must_use]
    pub fn token(mut self, token: impl Into<String>) -> Rendezvous {
        self.endpoint.token = Token(token.into());
        self
    }

    /// Allows an address off loopback with no token. Anybody who can reach it can then pose as a rank.
    #[must_use]
    pub fn without_token(mut self) -> Rendezvous {
        self.endpoint.token_waived = true;
        self
    }

    /// Sets how long the first allgather waits for all ranks to join. The default is 60 seconds.
    #[must_use]
    pub fn timeout(mut self, timeout: Duration) -> Rendezvous {
        self.timeout = timeout;
        self
    }

    /// Gives up the connection of a channel that has joined, and the server if this rank runs it.
    pub(super) fn into_parts(self) -> Option<(Link, Option<Arc<Server>>)> {
        Some((self.link?, self.connector?.server()))
    }

    fn check(&self) -> io::Result<()> {
        match &self.failure {
            _ if process::id() != self.owner => {
                Err(invalid("a forked child cannot use its parent's channel"))
            }
            Some((kind, message)) => Err(io::Error::new(*kind, message.clone())),
            None => Ok(()),
        }
    }

    fn advance(&mut self) -> io::Result<Option<Vec<u8>>> {
        let (Some(connector), Some(piece)) = (&mut self.connector, &self.piece) else { return Ok(None) };
        let link = match &mut self.link {
            Some(link) => link,
            None => {
                let Some(link) = connector.advance()? else { return Ok(None) };
                let link = self.link.insert(link);
                queue_piece(link, piece, self.size, &self.endpoint);
                link
            }
        };
        link.flush();
        let expected = piece.len() * self.size;
        loop {
            match link.receive(MAX_FAILURE.max(1 + expected)) {
                Ok(None) => return Ok(None),
                Ok(Some(Message::RootJoined)) => self.root_joined = true,
                Ok(Some(Message::Gathered(all))) if all.len() == expected => {
                    (self.piece, self.host_copy) = (None, None);
                    if mem::take(&mut self.stores_next) {
                        let (file, location) = host_copy::store(&all).unzip();
                        self.host_copy = file;
                        link.queue(&Message::Stored(location));
                        link.flush();
                    }
                    return Ok(Some(all));
                }
                Ok(Some(Message::Store)) => self.stores_next = true,
                Ok(Some(Message::Fetch(location))) => {
                    let all = host_copy::fetch(location).filter(|all| all.len() == expected);
                    link.queue(&Message::Fetched(all.is_some()));
                    link.flush();
                    if all.is_some() {
                        self.piece = None;
                        return Ok(all);
                    }
                }
                Ok(Some(Message::Failed(fault, text))) => return Err(io::Error::new(kind_of(fault), text)),
                Ok(Some(_)) => {
                    return Err(connector.server_lost(&io::Error::other("it sent an unexpected message")));
                }
                Err(error) if self.root_joined => return Err(connector.server_lost(&error)),
                Err(_) => {
                    self.link = None;
                    return Ok(None);
                }
            }
        }
    }
}

fn queue_piece(link: &mut Link, piece: &[u8], size: usize, endpoint: &Endpoint) {
    // Sharing saves no network traffic when the launcher is on loopback, and that launcher may be of an older release
    // that does not know `CanShare`.
    let is_local_launcher = endpoint.served_by == ServedBy::Launcher && endpoint.is_loopback();
    if piece.len() * size >= SHARE_FROM && !is_local_launcher {
        link.queue(&Message::CanShare);
    }
    link.queue(&Message::Piece(piece.to_vec()));
}

fn kind_of(fault: Fault) -> ErrorKind {
    match fault {
        Fault::Lost => ErrorKind::ConnectionAborted,
        Fault::Late => ErrorKind::TimedOut,
        Fault::Mismatch => ErrorKind::InvalidInput,
        Fault::Exhausted => ErrorKind::Other,
    }
}

impl Oob for Rendezvous {
    fn rank(&self) -> usize {
        self.rank
    }

    fn size(&self) -> usize {
        self.size
    }

    fn start(&mut self, data: &[u8]) -> io::Result<()> {
        self.check()?;
        if self.piece.is_some() {
            return Err(already_started());
        }
        let limit = MAX_PIECE.min(MAX_GATHERED / self.size);
        if data.len() > limit {
            let length = data.len();
            return Err(invalid(format!("the rendezvous carries up to {limit} bytes a rank, not {length}")));
        }
        self.piece = Some(data.to_vec());
        if let Some(link) = &mut self.link {
            queue_piece(link, data, self.size, &self.endpoint);
            link.flush();
        } else {
            let connector =
                Connector::new(self.endpoint.clone(), self.channel, self.rank, self.size, self.timeout);
            self.connector = Some(connector);
        }
        Ok(())
    }

    fn poll(&mut self) -> io::Result<Option<Vec<u8>>> {
        self.check()?;
        if self.piece.is_none() {
            return Err(not_started());
        }
        self.advance().inspect_err(|error| {
            self.failure = Some((error.kind(), error.to_string()));
            self.link = None;
        })
    }

    fn report(&mut self, loss: Loss, ranks: &[usize]) {
        let is_wanted = self.endpoint.served_by == ServedBy::Launcher && self.check().is_ok();
        let Some(link) = self.link.as_mut().filter(|_| is_wanted) else { return };
        for ranks in ranks.chunks(MAX_PIECE / 8) {
            link.queue(&Message::Report(loss, ranks.iter().map(|&rank| rank as u32).collect()));
        }
        link.flush();
    }
}

impl fmt::Debug for Rendezvous {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Rendezvous(rank {} of {} at {})", self.rank, self.size, self.endpoint)
    }
}
