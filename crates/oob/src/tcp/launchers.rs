//! The channel between the launchers of a job that has one on each host.
//!
//! Host 0's launcher runs the server, for the other launchers and for all ranks. The launchers join it as ranks
//! would, and run one allgather. After that each can send notices to host 0's, and host 0's to all others.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use super::link::Link;
use super::wire::{LAUNCHERS, MAX_PIECE, Message};
use super::{Contact, Endpoint, Rendezvous, Server};
use crate::{Oob, not_started};

/// One launcher's end of the channel.
pub struct Launchers {
    link: Link,
    server: Option<Arc<Server>>,
    contact: Contact,
    on_loopback: bool,
}

/// What a launcher learns from the others.
pub enum Received {
    /// What another launcher has [sent](Launchers::send).
    Notice(Vec<u8>),
    /// The connection to this host's launcher has ended. Hosts other than 0 learn this only of host 0.
    Lost(usize),
}

impl Launchers {
    /// Waits for all `hosts` launchers, and returns the `data` of each in order. It calls `pause` between polls.
    pub(crate) fn join(
        endpoint: Endpoint,
        (host, hosts): (usize, usize),
        data: &[u8],
        timeout: Duration,
        mut pause: impl FnMut() -> io::Result<()>,
    ) -> io::Result<(Launchers, Vec<u8>)> {
        let (token, on_loopback) = (endpoint.token.clone(), endpoint.is_loopback());
        let mut channel = Rendezvous::at(endpoint, LAUNCHERS, host, hosts)?.timeout(timeout);
        channel.start(data)?;
        let all = loop {
            match channel.poll()? {
                Some(all) => break all,
                None => pause()?,
            }
        };
        let (link, server) = channel.into_parts().ok_or_else(not_started)?;
        let contact = Contact { address: link.stream.peer_addr()?, token };
        Ok((Launchers { link, server, contact, on_loopback }, all))
    }

    /// The server, on host 0.
    pub fn server(&self) -> Option<Arc<Server>> {
        self.server.clone()
    }

    /// How this host's ranks reach the server.
    pub fn contact(&self) -> Contact {
        self.contact.clone()
    }

    /// Whether the address that was given is on loopback, so that all launchers are on this machine.
    pub fn is_on_loopback(&self) -> bool {
        self.on_loopback
    }

    /// Sends up to 1 MiB without blocking: from host 0 to all others, and from any other to host 0.
    pub fn send(&mut self, notice: Vec<u8>) {
        match &self.server {
            Some(server) => server.relay(notice),
            None => self.link.queue(&Message::Notice(notice)),
        }
        self.link.flush();
    }

    /// Returns what has arrived next, without blocking. Once host 0 is lost, every call says so.
    pub fn receive(&mut self) -> Option<Received> {
        self.link.flush();
        Some(match self.link.receive(1 + MAX_PIECE).transpose()? {
            Ok(Message::Notice(notice)) => Received::Notice(notice),
            Ok(Message::Left(host)) => Received::Lost(host as usize),
            Ok(_) | Err(_) => Received::Lost(0),
        })
    }
}
