//! The server's thread: it admits connections and carries messages to and from the hub.

use std::collections::BTreeMap;
use std::net::{Ipv4Addr, SocketAddr, TcpListener};
use std::os::fd::OwnedFd;
use std::sync::{Arc, mpsc};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};
use std::{io, mem, process};

use rustix::event::{EventfdFlags, PollFd, PollFlags, eventfd, poll};
use rustix::io::Errno;

use super::hub::{Hub, Peer};
use super::link::Link;
use super::token::{self, Handshake, Prover, Token};
use super::wire::{MAX_GREETING, MAX_PIECE, Message, Nonce, VERSION};

/// How many connections may be waiting to prove themselves.
const MAX_STRANGERS: usize = 128;
/// How long a stranger may stay silent, and how long when others wait for its place. A real rank that is
/// turned out dials again.
const PATIENCE: Duration = Duration::from_secs(10);
const CROWDED_PATIENCE: Duration = Duration::from_secs(1);
/// A rank reads each result before it starts the next allgather, so more unsent messages mean a fraud.
const MAX_BACKLOG: usize = 4;

/// A rendezvous server, running on its own thread until it is dropped.
pub struct Server {
    address: SocketAddr,
    token: Token,
    orders: mpsc::Sender<Order>,
    bell: Arc<OwnedFd>,
    thread: Option<JoinHandle<()>>,
    owner: u32,
}

enum Order {
    Doom(String),
    Stop,
}

impl Server {
    /// Serves on a free loopback port, with a fresh token.
    pub fn on_loopback() -> io::Result<Server> {
        Server::start(TcpListener::bind((Ipv4Addr::LOCALHOST, 0))?, Token::fresh()?, 0)
    }

    pub(crate) fn start(listener: TcpListener, token: Token, job: u64) -> io::Result<Server> {
        listener.set_nonblocking(true)?;
        // All ranks may dial at once. The kernel lowers the backlog to its own limit.
        rustix::net::listen(&listener, i32::MAX)?;
        let address = listener.local_addr()?;
        let bell = Arc::new(eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?);
        let (orders, inbox) = mpsc::channel();
        let service = Service {
            listener,
            token: token.clone(),
            job,
            bell: bell.clone(),
            hub: Hub::default(),
            links: BTreeMap::new(),
            strangers: BTreeMap::new(),
            accepted: 0,
            accept_after: Instant::now(),
        };
        let thread = thread::Builder::new().name("allhands-oob".into()).spawn(move || service.run(&inbox))?;
        Ok(Server { address, token, orders, bell, thread: Some(thread), owner: process::id() })
    }

    /// Reports that a rank's process is gone, so that nobody waits for it to join. `how` completes the
    /// sentence "rank 3 ...".
    pub fn rank_ended(&self, rank: usize, how: &str) {
        self.order(Order::Doom(format!("rank {rank} has left: it {how}")));
    }

    pub(crate) fn address(&self) -> SocketAddr {
        self.address
    }

    pub(crate) fn token(&self) -> &Token {
        &self.token
    }

    fn order(&self, order: Order) {
        // Both fail only if the thread has ended or has been rung already.
        let _ = self.orders.send(order);
        let _ = rustix::io::write(&*self.bell, &1u64.to_ne_bytes());
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        let thread = self.thread.take();
        if process::id() != self.owner {
            // The thread does not exist in a forked child.
            return mem::forget(thread);
        }
        // The thread blocks only on the bell, so the wait is short, and the port is free after it.
        self.order(Order::Stop);
        thread.map(JoinHandle::join);
    }
}

struct Service {
    listener: TcpListener,
    token: Token,
    job: u64,
    bell: Arc<OwnedFd>,
    hub: Hub,
    links: BTreeMap<Peer, Link>,
    /// The connections that have yet to prove themselves, oldest first, with their arrival and challenge.
    strangers: BTreeMap<Peer, (Instant, Nonce)>,
    accepted: Peer,
    accept_after: Instant,
}

impl Service {
    fn run(mut self, orders: &mpsc::Receiver<Order>) {
        loop {
            let now = Instant::now();
            let deadlines = [self.hub.expire(now), self.evict_silent(now, PATIENCE)];
            self.send();
            let pause = Some(self.accept_after).filter(|&at| at > now);
            let wake = deadlines.into_iter().chain([pause]).flatten().min();
            for peer in self.wait(wake.map(|at| at - now), pause.is_none()) {
                if self.receive(peer).is_err() {
                    self.close(peer);
                }
            }
            self.accept();
            let _ = rustix::io::read(&*self.bell, &mut [0; 8]);
            for order in orders.try_iter() {
                match order {
                    Order::Doom(text) => self.hub.doom(text),
                    Order::Stop => {
                        // Stops the listening even if a forked child has a copy of the socket.
                        let _ = rustix::net::shutdown(&self.listener, rustix::net::Shutdown::Both);
                        return self.send();
                    }
                }
            }
        }
    }

    /// Sleeps until there is something to do, and returns the connections that have news.
    fn wait(&self, timeout: Option<Duration>, accepting: bool) -> Vec<Peer> {
        let mut fds = Vec::with_capacity(self.links.len() + 2);
        for (&peer, link) in &self.links {
            let writing = if self.may_send(peer) { PollFlags::OUT } else { PollFlags::empty() };
            fds.push(PollFd::new(&link.stream, PollFlags::IN | writing));
        }
        fds.push(PollFd::new(&*self.bell, PollFlags::IN));
        fds.extend(accepting.then(|| PollFd::new(&self.listener, PollFlags::IN)));
        let timeout = timeout.and_then(|timeout| timeout.try_into().ok());
        if poll(&mut fds, timeout.as_ref()).is_err() {
            thread::sleep(Duration::from_millis(1));
            return self.links.keys().copied().collect();
        }
        let polled = self.links.keys().zip(&fds);
        polled.filter(|(_, fd)| !(fd.revents() - PollFlags::OUT).is_empty()).map(|(&peer, _)| peer).collect()
    }

    /// Rank 0 hears everything last: it may exit on hearing it, and take the server along.
    fn may_send(&self, peer: Peer) -> bool {
        let flushed = |peer| self.links.get(&peer).is_none_or(Link::is_flushed);
        !flushed(peer) && self.hub.followers(peer).all(flushed)
    }

    fn send(&mut self) {
        for (peer, frame) in self.hub.take_outgoing() {
            self.links.entry(peer).and_modify(|link| link.queue_frame(frame));
        }
        // The second pass is for the ranks 0 that the first has released.
        for _ in 0..2 {
            let ready: Vec<Peer> = self.links.keys().copied().filter(|&peer| self.may_send(peer)).collect();
            for peer in ready {
                self.links.entry(peer).and_modify(Link::flush);
            }
        }
    }

    /// Takes at most one message, so that no connection can keep the others waiting.
    fn receive(&mut self, peer: Peer) -> io::Result<()> {
        let Some(link) = self.links.get_mut(&peer) else { return Ok(()) };
        let challenge = self.strangers.get(&peer).map(|&(_, nonce)| nonce);
        let limit = if challenge.is_some() { MAX_GREETING } else { 1 + MAX_PIECE };
        match (link.receive(limit)?, challenge) {
            (None, _) => {}
            (Some(Message::Piece(data)), None) if link.backlog() <= MAX_BACKLOG => self.hub.piece(peer, data),
            (Some(Message::Hello { seat, nonce, proof }), Some(server_nonce)) => {
                let handshake = Handshake { server_nonce, rank_nonce: nonce, seat };
                if !self.token.accepts(Prover::Rank, &handshake, &proof) {
                    link.queue(&Message::Refused);
                    link.flush();
                    return Err(io::ErrorKind::PermissionDenied.into());
                }
                link.queue(&Message::Admitted { proof: self.token.prove(Prover::Server, &handshake) });
                self.strangers.remove(&peer);
                self.hub.join(peer, seat, Instant::now());
            }
            (Some(_), _) => return Err(io::ErrorKind::InvalidData.into()),
        }
        Ok(())
    }

    fn close(&mut self, peer: Peer) {
        self.links.remove(&peer);
        self.strangers.remove(&peer);
        self.hub.leave(peer);
    }

    /// Turns out the strangers that have been silent for `patience`, and returns when the next one is due.
    fn evict_silent(&mut self, now: Instant, patience: Duration) -> Option<Instant> {
        loop {
            let (&peer, &(since, _)) = self.strangers.first_key_value()?;
            if now < since + patience {
                return Some(since + patience);
            }
            self.close(peer);
        }
    }

    fn accept(&mut self) {
        let now = Instant::now();
        for _ in 0..MAX_STRANGERS {
            if self.strangers.len() >= MAX_STRANGERS {
                return self.make_room(now);
            }
            match self.listener.accept() {
                // A connection that cannot be set up is dropped, and its rank dials again.
                Ok((stream, _)) => drop(Link::new(stream).and_then(|link| self.challenge(link, now))),
                Err(error) if matches!(Errno::from_io_error(&error), Some(Errno::MFILE | Errno::NFILE)) => {
                    if self.strangers.is_empty() {
                        self.hub.exhausted(
                            "the process that serves the rendezvous ran out of file descriptors; it needs \
                             one for each rank, so raise `ulimit -n`",
                        );
                    }
                    return self.make_room(now);
                }
                Err(_) => return,
            }
        }
    }

    fn make_room(&mut self, now: Instant) {
        self.evict_silent(now, CROWDED_PATIENCE);
        self.accept_after = now + Duration::from_millis(10);
    }

    fn challenge(&mut self, mut link: Link, now: Instant) -> io::Result<()> {
        let nonce = token::nonce()?;
        link.queue(&Message::Challenge { version: VERSION, job: self.job, nonce });
        self.accepted += 1;
        self.links.insert(self.accepted, link);
        self.strangers.insert(self.accepted, (now, nonce));
        Ok(())
    }
}
