//! What the transport keeps for each context that was added or has connected, and how its sockets are polled.

use std::net::IpAddr;
use std::os::fd::OwnedFd;

use rustix::event::epoll::{self, EventData, EventFlags};
use rustix::io::Result;

use crate::address::Target;
use crate::dial::Dial;
use crate::liveness::{LivenessProbe, Silence};
use crate::reader::Reader;
use crate::socket::Socket;
use crate::writer::Writer;

#[derive(Default)]
pub(crate) struct Peer {
    pub id: u64,
    /// The engine's number for it and its addresses, once it has been added.
    pub added: Option<(u32, Target)>,
    pub dial: Option<Dial>,
    /// Its connections that are not yet established, in either direction.
    pub candidates: Vec<usize>,
    pub connection: Option<Connection>,
    pub writer: Writer,
    /// Counts the payloads that `writer` has borrowed.
    pub borrow_count: u32,
    /// Set once it has failed.
    pub failure: Option<LivenessProbe>,
    /// Whether that failure is a connection that the other end has closed or reset.
    pub has_hung_up: bool,
    /// The cause of the failure, until the sink has had it.
    pub cause: Option<String>,
}

pub(crate) struct Connection {
    pub socket: Socket,
    pub reader: Reader,
    pub local: IpAddr,
    pub remote: Option<IpAddr>,
    /// Whether the next write should start a [`Silence`] watch.
    pub needs_watch: bool,
    pub silence: Silence,
    /// Whether epoll reports room to write.
    pub awaits_room: bool,
    /// Nothing more can be written. What has come is still read.
    pub is_shut: bool,
}

impl Connection {
    /// What epoll is to report.
    pub fn events(&self) -> EventFlags {
        if self.awaits_room { EventFlags::IN | EventFlags::OUT } else { EventFlags::IN }
    }
}

/// Which socket an epoll event is for. The index may have been reused since, so handlers tolerate spurious events.
#[derive(Clone, Copy)]
pub(crate) enum Token {
    Listener(usize),
    Candidate(usize),
    Peer(usize),
}

impl Token {
    fn data(self) -> EventData {
        let (kind, index) = match self {
            Self::Listener(index) => (0, index),
            Self::Candidate(index) => (1, index),
            Self::Peer(index) => (2, index),
        };
        EventData::new_u64((index as u64) << 2 | kind)
    }

    pub fn of(data: EventData) -> Self {
        let index = (data.u64() >> 2) as usize;
        match data.u64() & 3 {
            0 => Self::Listener(index),
            1 => Self::Candidate(index),
            _ => Self::Peer(index),
        }
    }
}

/// A level-triggered epoll set.
pub(crate) struct Poller(pub OwnedFd);

impl Poller {
    pub fn add(&self, socket: &Socket, token: Token, events: EventFlags) -> Result<()> {
        epoll::add(&self.0, socket, token.data(), events)
    }

    /// This allocates nothing in the kernel, so it fails only for a socket that is not in the set.
    pub fn change(&self, socket: &Socket, token: Token, events: EventFlags) {
        let _ = epoll::modify(&self.0, socket, token.data(), events);
    }

    pub fn remove(&self, socket: &Socket) {
        let _ = epoll::delete(&self.0, socket);
    }

    /// A child that is about to `exec` may still have the socket, so closing alone would not remove it.
    pub fn close(&self, socket: Socket) {
        self.remove(&socket);
    }
}
