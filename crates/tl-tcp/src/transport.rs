//! The transport's state, and its side of [`Transport`].

use std::collections::VecDeque;
use std::io::ErrorKind;
use std::mem::MaybeUninit;
use std::net::SocketAddr;
use std::os::fd::{AsRawFd, RawFd};
use std::time::{Duration, Instant};

use allhands_transport::{
    Header, Hints, Lane, Link, PeerState, Progress, Rts, Sent, Sink, Transfer, Transport,
};
use hashbrown::{HashMap, HashSet};
use rustix::event::Timespec;
use rustix::event::epoll::{self, CreateFlags, EventFlags};
use rustix::net::{self, Shutdown};
use slab::Slab;

use crate::address::Identity;
use crate::connect::{Candidate, random};
use crate::interfaces::{self, Interface, Listener};
use crate::liveness::{Failure, Verdict};
use crate::peer::{Peer, Poller, Token};
use crate::reader::{self, Buffers, MAX_PAYLOAD, PREFIX};
use crate::socket::{Socket, explain};
use crate::{Config, Stats, writer};

/// Up to this many connections are read without asking epoll first, which saves a system call for each message.
const READ_DIRECTLY: usize = 2;
/// Epoll is then asked once in this many polls, for new connections.
const EPOLL_EVERY: u32 = 64;
/// The same if other connections are not read meanwhile.
const EPOLL_FOR_OTHERS_EVERY: u32 = 8;
/// After this many such polls the few connections leave the epoll set, since each arrival pays for being in it.
const LEAVE_EPOLL_AFTER: u32 = 1024;
/// How much is queued for a peer that is not connected yet.
const QUEUE_WHILE_DIALLING: usize = 64 << 10;
/// The most connections whose silence one tick looks into.
const LOOKS_PER_TICK: usize = 32;
/// A longer gap between two ticks means that this process was stopped, which says nothing about its peers.
const LONGEST_TICK: Duration = Duration::from_millis(500);

/// The transport over TCP sockets.
pub struct Tcp {
    pub(crate) identity: Identity,
    address: Vec<u8>,
    host: Vec<Interface>,
    pub(crate) listeners: Vec<Listener>,
    /// Closed when descriptors have run out, so that a dialler can be told.
    pub(crate) reserve: Option<Socket>,
    pub(crate) poller: Poller,
    pub(crate) peers: Slab<Peer>,
    by_id: HashMap<u64, usize>,
    pub(crate) candidates: Slab<Candidate>,
    /// The candidates that have not said Hello, with the time at which each was accepted.
    pub(crate) strangers: VecDeque<(usize, Duration)>,
    pub(crate) dialling: HashSet<usize>,
    pub(crate) connected: Vec<usize>,
    /// The peers on other hosts that may have unacknowledged data.
    watched: VecDeque<usize>,
    /// The peers whose failure the sink has yet to hear of.
    failed: Vec<usize>,
    buffers: Buffers,
    /// The peers that receives have waited for since the last poll. It stops growing beyond [`READ_DIRECTLY`].
    expected: Vec<usize>,
    /// How many polls have done without epoll.
    since_epoll: u32,
    /// How many polls have read all connections directly, since the last sleep.
    direct_polls: u32,
    /// The connected peers that are not in the epoll set.
    outside_epoll: Vec<usize>,
    pub(crate) timeout: Duration,
    /// Advances with each tick, except for time in which this process was stopped. It starts at `timeout`.
    pub(crate) clock: Duration,
    last_tick: Instant,
    is_closing: bool,
    pub(crate) stats: Stats,
}

impl Tcp {
    /// Starts to listen. The error says why that is not possible, and what to do.
    pub fn new(config: &Config) -> Result<Self, String> {
        let host = Interface::all()?;
        let chosen = interfaces::select(&host, config.devices.as_deref().unwrap_or("all"))?;
        let listeners = interfaces::listen(chosen, config.ports.clone().unwrap_or(0..=0), config.id)?;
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
            strangers: VecDeque::new(),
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

    /// What peers pass to [`Transport::add_peer`]. It contains the secret that admits them.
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

    pub(crate) fn enter(&mut self, id: u64) -> usize {
        *self.by_id.entry(id).or_insert_with(|| self.peers.insert(Peer { id, ..Peer::default() }))
    }

    /// Closes a peer's sockets, and drops what was not written.
    fn disconnect(&mut self, index: usize) {
        self.stop_connecting(index);
        self.peers[index].writer = Default::default();
        if let Some(connection) = self.peers[index].connection.take() {
            self.connected.retain(|&other| other != index);
            self.watched.retain(|&other| other != index);
            self.outside_epoll.retain(|&other| other != index);
            connection.socket.discard_input();
            self.poller.close(connection.socket);
        }
    }

    pub(crate) fn fail(&mut self, index: usize, failure: Failure, cause: String) {
        self.disconnect(index);
        let peer = &mut self.peers[index];
        if peer.failure.is_none() {
            (peer.failure, peer.cause) = (Some(failure), Some(cause));
            self.failed.push(index);
        }
    }

    /// Writes what is queued for a peer, and returns whether the socket took anything.
    pub(crate) fn flush(&mut self, index: usize) -> bool {
        let Peer { connection: Some(connection), writer, .. } = &mut self.peers[index] else { return false };
        let outcome = if writer.is_empty() { Ok(false) } else { writer.flush(&connection.socket) };
        if outcome.is_err() {
            (*writer, connection.is_shut) = (Default::default(), true);
        }
        self.after_write(index);
        outcome != Ok(false)
    }

    /// Arranges for the rest to be written, and for what was written to be watched.
    #[inline]
    fn after_write(&mut self, index: usize) {
        let Peer { connection: Some(connection), writer, .. } = &mut self.peers[index] else { return };
        if std::mem::take(&mut connection.needs_watch) {
            self.watched.push_back(index);
        }
        if connection.awaits_room == writer.is_empty() {
            connection.awaits_room = !writer.is_empty();
            self.poller.change(&connection.socket, Token::Peer(index), connection.events());
        }
        if self.is_closing && writer.is_empty() && !std::mem::replace(&mut connection.is_shut, true) {
            let _ = net::shutdown(&connection.socket, Shutdown::Write);
        }
    }

    /// Writes or queues a frame's prefix and writes what it can of the payload. Returns the rest of the payload,
    /// which the caller must give to the peer's writer before it calls `after_write`.
    #[inline]
    fn start_frame<'a>(
        &mut self,
        index: usize,
        header: &Header,
        payload: &'a [u8],
    ) -> Result<&'a [u8], Sent> {
        assert!(payload.len() <= MAX_PAYLOAD, "the engine keeps to max_payload");
        if self.peers[index].connection.is_none() && !self.is_closing {
            self.dial(index);
        }
        let Peer { connection, writer, failure: None, .. } = &mut self.peers[index] else {
            return Err(Sent::Failed);
        };
        let prefix = reader::prefix(header, payload.len());
        let written = match connection {
            _ if self.is_closing => return Err(Sent::Failed),
            Some(connection) if connection.is_shut => return Err(Sent::Failed),
            Some(connection) if writer.is_empty() => {
                let outcome = writer::write(&connection.socket, &prefix, payload);
                connection.is_shut = outcome.is_err();
                outcome.map_err(|_| Sent::Failed)?
            }
            None if !writer.is_borrowing() && writer.queued() < QUEUE_WHILE_DIALLING => 0,
            _ => return Err(Sent::Busy),
        };
        if written < PREFIX {
            writer.push(&prefix[written..]);
        }
        Ok(&payload[written.saturating_sub(PREFIX)..])
    }

    #[inline]
    fn read(&mut self, index: usize, sink: &mut impl Sink) -> bool {
        let Some(connection) = &mut self.peers[index].connection else { return false };
        connection.reader.read(&connection.socket, &mut self.buffers, sink).unwrap_or_else(|cause| {
            self.lose(index, &cause);
            true
        })
    }

    #[cold]
    fn leave_epoll(&mut self) {
        self.outside_epoll.clone_from(&self.connected);
        for connection in self.connected.iter().flat_map(|&index| &self.peers[index].connection) {
            self.poller.remove(&connection.socket);
        }
    }

    fn rejoin_epoll(&mut self) {
        self.direct_polls = 0;
        while let Some(index) = self.outside_epoll.pop() {
            let Some(connection) = &self.peers[index].connection else { continue };
            if let Err(cause) = self.poller.add(&connection.socket, Token::Peer(index), connection.events()) {
                self.lose(index, &cause.into());
            }
        }
    }

    fn poll_events(&mut self, sink: &mut impl Sink) -> bool {
        let mut events = [const { MaybeUninit::uninit() }; 64];
        let Ok((events, _)) = epoll::wait(&self.poller.0, &mut events, Some(&Timespec::default())) else {
            return false;
        };
        for &mut epoll::Event { flags, data, .. } in &mut *events {
            match Token::of(data) {
                Token::Listener(index) => self.accept(index),
                Token::Candidate(key) => self.advance_candidate(key),
                Token::Peer(index) if self.peers.contains(index) => {
                    if flags.contains(EventFlags::OUT) {
                        self.flush(index);
                    }
                    if flags != EventFlags::OUT {
                        self.read(index, sink);
                    }
                }
                Token::Peer(_) => {}
            }
        }
        !events.is_empty()
    }

    #[cold]
    fn report_failures(&mut self, sink: &mut impl Sink) {
        for index in self.failed.drain(..) {
            let peer = &mut self.peers[index];
            if let Some((number, _)) = peer.added
                && let Some(cause) = peer.cause.take()
            {
                sink.failed(number, &cause);
            }
        }
    }

    fn look_for_silence(&mut self) {
        for _ in 0..self.watched.len().min(LOOKS_PER_TICK) {
            let Some(index) = self.watched.pop_front() else { return };
            let Some(connection) = &mut self.peers[index].connection else { continue };
            match connection.silence.look(&connection.socket, self.clock, self.timeout) {
                Verdict::Acknowledged => {
                    (connection.needs_watch, connection.silence) = (true, Default::default())
                }
                Verdict::Waiting => self.watched.push_back(index),
                Verdict::Lost => self.lose(index, &ErrorKind::TimedOut.into()),
            }
        }
    }

    /// The peer whose writer has the payload of this transfer, if it still has.
    fn borrower(&mut self, Transfer(transfer): Transfer) -> Option<&mut Peer> {
        let peer = self.peers.get_mut(transfer as u32 as usize)?;
        (peer.writer.is_borrowing() && peer.borrowings == (transfer >> 32) as u32).then_some(peer)
    }
}

impl Transport for Tcp {
    fn add_peer(&mut self, number: u32, address: &[u8]) -> Result<Link, String> {
        let target =
            self.identity.decode(address, &self.host, self.listeners.iter().map(|it| &it.interface))?;
        let index = self.enter(target.identity.id);
        let peer = &mut self.peers[index];
        if peer.added.is_none() && peer.failure.is_some() {
            peer.failure = Some(Failure::probe(target.addresses[0]));
            self.failed.push(index);
        }
        peer.added.get_or_insert((number, target));
        Ok(Link(index as u32))
    }

    fn remove_peer(&mut self, link: Link) {
        let index = link.0 as usize;
        self.flush(index);
        self.disconnect(index);
        self.failed.retain(|&other| other != index);
        self.expected.clear();
        self.by_id.remove(&self.peers.remove(index).id);
    }

    fn connect(&mut self, link: Link) {
        self.dial(link.0 as usize);
    }

    fn peer_state(&mut self, link: Link) -> PeerState {
        self.peers[link.0 as usize].failure.as_mut().map_or(PeerState::Up, Failure::state)
    }

    #[inline]
    fn max_payload(&self) -> usize {
        MAX_PAYLOAD
    }

    #[inline]
    fn try_send(&mut self, link: Link, _: Lane, header: &Header, payload: &[u8]) -> Sent {
        let index = link.0 as usize;
        match self.start_frame(index, header, payload) {
            Ok(rest) => self.peers[index].writer.push(rest),
            Err(outcome) => return outcome,
        }
        self.after_write(index);
        Sent::Done
    }

    #[inline]
    unsafe fn try_send_borrowed(
        &mut self,
        link: Link,
        header: &Header,
        payload: &[u8],
    ) -> (Sent, Option<Transfer>) {
        let index = link.0 as usize;
        let rest = match self.start_frame(index, header, payload) {
            Ok(rest) => rest,
            Err(outcome) => return (outcome, None),
        };
        let peer = &mut self.peers[index];
        // SAFETY: the caller keeps the payload until `test` or `cancel` has seen the writer let go of it.
        unsafe { peer.writer.borrow(rest) };
        let transfer = peer.writer.is_borrowing().then(|| {
            peer.borrowings = peer.borrowings.wrapping_add(1);
            Transfer((peer.borrowings as usize) << 32 | index)
        });
        self.after_write(index);
        (Sent::Done, transfer)
    }

    #[inline]
    fn expect(&mut self, link: Link) {
        if self.expected.len() <= READ_DIRECTLY && !self.expected.contains(&(link.0 as usize)) {
            self.expected.push(link.0 as usize);
        }
    }

    #[inline]
    fn poll(&mut self, sink: &mut impl Sink) -> bool {
        let mut moved = false;
        let mut limit = EPOLL_FOR_OTHERS_EVERY;
        if self.connected.len() <= READ_DIRECTLY {
            self.expected.clone_from(&self.connected);
            limit = EPOLL_EVERY;
            self.direct_polls = self.direct_polls.saturating_add(1);
            if self.direct_polls == LEAVE_EPOLL_AFTER {
                self.leave_epoll();
            }
        } else {
            self.rejoin_epoll();
        }
        if self.since_epoll < limit
            && (1..=READ_DIRECTLY).contains(&self.expected.len())
            && self.candidates.is_empty()
        {
            self.since_epoll += 1;
        } else {
            self.since_epoll = 0;
            moved = self.poll_events(sink);
            self.expected.clone_from(&self.outside_epoll);
        }
        while let Some(index) = self.expected.pop() {
            moved |= !self.peers[index].writer.is_empty() && self.flush(index);
            moved |= self.read(index, sink);
        }
        if !self.failed.is_empty() {
            self.report_failures(sink);
            moved = true;
        }
        moved
    }

    #[inline]
    fn wants_rendezvous(&mut self, _: Link, _: *const [u8], _: Hints) -> bool {
        false
    }

    unsafe fn send_rendezvous(&mut self, _: Link, _: &Header, _: *const [u8], _: Hints) -> Option<Transfer> {
        unreachable!("this transport asks for no rendezvous")
    }

    unsafe fn receive_rendezvous(&mut self, _: Link, _: Rts, _: *mut u8) -> Transfer {
        unreachable!("this transport announces no rendezvous")
    }

    fn decline(&mut self, _: Rts) {}

    fn test(&mut self, transfer: Transfer) -> Progress {
        if self.borrower(transfer).is_none() {
            return Progress::Done;
        }
        self.expect(Link(transfer.0 as u32));
        Progress::Waiting
    }

    fn cancel(&mut self, transfer: Transfer) -> bool {
        if let Some(peer) = self.borrower(transfer) {
            peer.writer.release();
        }
        true
    }

    fn reject(&mut self, link: Link, header: &Header) {
        let peer = &mut self.peers[link.0 as usize];
        if peer.connection.is_some() && peer.writer.is_empty() {
            peer.writer.push(&reader::prefix(header, 0));
            self.flush(link.0 as usize);
        }
    }

    fn tick(&mut self) {
        let now = Instant::now();
        let elapsed = (now - std::mem::replace(&mut self.last_tick, now)).min(LONGEST_TICK);
        (self.clock, self.since_epoll) = (self.clock + elapsed, EPOLL_EVERY);
        for index in self.dialling.iter().copied().collect::<Vec<_>>() {
            self.advance_dial(index, elapsed);
        }
        self.drop_strangers(false);
        self.look_for_silence();
    }

    fn arm(&mut self, _waiting: bool, descriptors: &mut impl Extend<RawFd>) -> bool {
        self.since_epoll = EPOLL_EVERY;
        self.rejoin_epoll();
        descriptors.extend([self.poller.0.as_raw_fd()]);
        self.failed.is_empty()
    }

    fn begin_close(&mut self, graceful: bool) {
        if !std::mem::replace(&mut self.is_closing, true) {
            self.stats.closes_started = self.connected.len();
        }
        self.listeners.drain(..).for_each(|listener| self.poller.close(listener.socket));
        self.drop_strangers(true);
        if !graceful {
            self.stats.closes_forced += self.connected.len();
        }
        for index in self.by_id.values().copied().collect::<Vec<_>>() {
            self.flush(index);
            if !graceful {
                self.disconnect(index);
            } else if self.peers[index].writer.is_empty() {
                self.stop_connecting(index);
            }
        }
    }

    /// What the peer's kernel has acknowledged stays readable there, however the connection ends afterwards.
    fn is_closed(&mut self) -> bool {
        let is_delivered = |peer: &Peer| {
            peer.writer.is_empty()
                && peer.connection.as_ref().is_none_or(|it| !it.socket.info().has_unacknowledged)
        };
        self.dialling.is_empty() && self.connected.iter().all(|&index| is_delivered(&self.peers[index]))
    }
}
