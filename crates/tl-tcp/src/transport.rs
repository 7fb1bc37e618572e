//! The transport's state and its creation.

use std::collections::VecDeque;
use std::net::SocketAddr;
use std::time::{Duration, Instant};

use allhands_transport::Link;
use hashbrown::{HashMap, HashSet};
use rustix::event::epoll::{self, CreateFlags, EventFlags};
use slab::Slab;

use crate::address::Identity;
use crate::connect::{Candidate, random};
use crate::devices::{self, Interface, Listener};
use crate::peer::{Peer, Poller, Token};
use crate::poll::{EPOLL_EVERY, READ_DIRECTLY};
use crate::reader::Buffers;
use crate::socket::{Socket, explain};
use crate::{Config, Stats};

/// The transport over TCP sockets.
pub struct Tcp {
    pub(crate) identity: Identity,
    address: Vec<u8>,
    pub(crate) host: Vec<Interface>,
    pub(crate) listeners: Vec<Listener>,
    /// A spare descriptor. When they have run out, it is closed to accept a connection and tell the dialler so.
    pub(crate) reserve: Option<Socket>,
    pub(crate) poller: Poller,
    pub(crate) peers: Slab<Peer>,
    pub(crate) by_id: HashMap<u64, usize>,
    pub(crate) candidates: Slab<Candidate>,
    /// The candidates that have not said Hello, with the time at which each was accepted.
    pub(crate) unauthenticated: VecDeque<(usize, Duration)>,
    pub(crate) dialling: HashSet<usize>,
    pub(crate) connected: Vec<usize>,
    /// The peers on other hosts that may have unacknowledged data.
    pub(crate) watched: VecDeque<usize>,
    /// The peers whose failure the sink has yet to hear of.
    pub(crate) failed: Vec<usize>,
    pub(crate) buffers: Buffers,
    /// The peers that receives have waited for since the last poll. It stops growing beyond [`READ_DIRECTLY`].
    pub(crate) expected: Vec<usize>,
    /// How many polls have done without epoll.
    pub(crate) since_epoll: u32,
    /// How many polls have read all connections directly, since the last sleep.
    pub(crate) direct_polls: u32,
    /// The connected peers that are not in the epoll set.
    pub(crate) outside_epoll: Vec<usize>,
    pub(crate) timeout: Duration,
    /// Advances with each tick, except for time in which this process was stopped. It starts at `timeout`.
    pub(crate) clock: Duration,
    pub(crate) last_tick: Instant,
    pub(crate) is_closing: bool,
    pub(crate) stats: Stats,
}

impl Tcp {
    /// Starts to listen. The error says why that is not possible, and what to do.
    pub fn new(config: &Config) -> Result<Self, String> {
        let host = Interface::all()?;
        let chosen = devices::select(&host, config.devices.as_deref().unwrap_or("all"))?;
        let listeners = devices::listen(chosen, config.ports.clone().unwrap_or(0..=0), config.id)?;
        let poller = Poller(epoll::create(CreateFlags::CLOEXEC).map_err(explain)?);
        for (index, listener) in listeners.iter().enumerate() {
            poller.add(&listener.socket, Token::Listener(index), EventFlags::IN).map_err(explain)?;
        }
        let identity = Identity::new(config.id, random().map_err(explain)?);
        let timeout = Duration::from_secs(config.peer_timeout.as_secs().clamp(3, 30_000));
        Ok(Self {
            identity,
            address: identity.encode(&listeners),
            host,
            reserve: Some(Socket::like(listeners[0].address).map_err(explain)?),
            listeners,
            poller,
            peers: Slab::new(),
            by_id: HashMap::new(),
            candidates: Slab::new(),
            unauthenticated: VecDeque::new(),
            dialling: HashSet::new(),
            connected: Vec::new(),
            watched: VecDeque::new(),
            failed: Vec::new(),
            buffers: Buffers::default(),
            expected: Vec::with_capacity(READ_DIRECTLY + 1),
            since_epoll: EPOLL_EVERY,
            direct_polls: 0,
            outside_epoll: Vec::with_capacity(READ_DIRECTLY),
            timeout,
            clock: timeout,
            last_tick: Instant::now(),
            is_closing: false,
            stats: Stats::default(),
        })
    }

    /// What peers pass to [`add_peer`](allhands_transport::Transport::add_peer). It contains the secret that admits
    /// them.
    pub fn address(&self) -> &[u8] {
        &self.address
    }

    /// Where it listens.
    pub fn listeners(&self) -> impl Iterator<Item = (&Interface, SocketAddr)> {
        self.listeners.iter().map(|it| (&it.interface, it.address))
    }

    /// The link of the context with this id, if it was added or has connected.
    pub fn link(&self, id: u64) -> Option<Link> {
        self.by_id.get(&id).map(|&index| Link(index as u32))
    }

    /// This host's interface of a peer's connection, while there is one.
    pub fn device(&self, link: Link) -> Option<String> {
        let local = self.peers[link.0 as usize].connection.as_ref()?.local;
        let interface = self.host.iter().find(|it| it.ip == local);
        Some(interface.map_or_else(|| local.to_string(), |it| it.name.clone()))
    }

    /// What it has done so far.
    pub fn stats(&self) -> Stats {
        Stats { direct_reads: self.buffers.staging.direct_reads, ..self.stats }
    }

    /// The index of the peer with this context id. An unknown one gets an entry.
    pub(crate) fn find_or_insert(&mut self, id: u64) -> usize {
        *self.by_id.entry(id).or_insert_with(|| self.peers.insert(Peer { id, ..Peer::default() }))
    }
}
