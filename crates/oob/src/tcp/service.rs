//! The server's thread: it admits connections and carries messages to and from the sessions.

use std::collections::BTreeMap;
use std::net::TcpListener;
use std::os::fd::{AsRawFd, OwnedFd, RawFd};
use std::sync::{Arc, mpsc};
use std::time::{Duration, Instant};
use std::{io, thread};

use rustix::event::{PollFd, PollFlags, poll};
use rustix::io::Errno;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

use super::fanout::Fanout;
use super::link::Link;
use super::listener::{Clients, Connection};
use super::sessions::{Losses, Peer, Sessions};
use super::token::{self, Handshake, Prover, Token};
use super::wire::{Fault, MAX_HANDSHAKE, MAX_PIECE, Message, Nonce, VERSION};

/// How many connections may be unauthenticated at once.
const MAX_UNAUTHENTICATED: usize = 128;
/// How long a connection has to authenticate, and how long when others wait to be accepted. A rank that is
/// disconnected for this connects again.
const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(10);
const BUSY_HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(1);
/// A rank reads each result before it starts the next allgather, so more unsent messages mean a faulty client.
const MAX_BACKLOG: usize = 4;

/// What a [`Server`](super::Server) asks of its thread.
pub enum Command {
    Relay(Vec<u8>),
    FailAll(String),
    GetLosses(mpsc::Sender<Losses>),
    Stop,
}

pub struct Service {
    listeners: Vec<TcpListener>,
    token: Token,
    job: u64,
    wakeup: Arc<OwnedFd>,
    sessions: Sessions,
    fanout: Fanout,
    clients: Option<Box<dyn Clients>>,
    links: BTreeMap<Peer, Link>,
    /// The connections that have yet to authenticate, oldest first, with their arrival and challenge.
    unauthenticated: BTreeMap<Peer, (Instant, Nonce)>,
    accepted: Peer,
    accept_after: Instant,
}

impl Service {
    pub fn new(
        listeners: Vec<TcpListener>,
        token: Token,
        job: u64,
        wakeup: Arc<OwnedFd>,
        clients: Option<Box<dyn Clients>>,
    ) -> Service {
        Service {
            listeners,
            token,
            job,
            wakeup,
            sessions: Sessions::default(),
            fanout: Fanout::default(),
            clients,
            links: BTreeMap::new(),
            unauthenticated: BTreeMap::new(),
            accepted: 0,
            accept_after: Instant::now(),
        }
    }

    pub fn run(mut self, commands: &mpsc::Receiver<Command>) {
        loop {
            let now = Instant::now();
            let deadlines = [self.sessions.expire(now), self.close_unauthenticated(now, HANDSHAKE_TIMEOUT)];
            self.send();
            let pause = Some(self.accept_after).filter(|&at| at > now);
            let wake = deadlines.into_iter().chain([pause]).flatten().min();
            for peer in self.wait(wake.map(|at| at - now), pause.is_none()) {
                match self.receive(peer).map_err(|error| error.kind()) {
                    Ok(()) => {}
                    Err(io::ErrorKind::PermissionDenied) => self.reject(peer, "its token is wrong"),
                    Err(io::ErrorKind::InvalidData) => {
                        self.reject(peer, "it does not speak the protocol of allhands")
                    }
                    Err(_) => self.close(peer),
                }
            }
            (0..self.listeners.len()).for_each(|listener| self.accept(listener));
            let _ = rustix::io::read(&*self.wakeup, &mut [0; 8]);
            for command in commands.try_iter() {
                match command {
                    Command::FailAll(text) => self.sessions.fail_all(text),
                    Command::GetLosses(reply) => drop(reply.send(self.sessions.losses().clone())),
                    Command::Relay(notice) => self.sessions.relay_from_root(&Message::Notice(notice)),
                    Command::Stop => {
                        // Stops the listening even if a forked child has a copy of the socket.
                        for listener in &self.listeners {
                            let _ = rustix::net::shutdown(listener, rustix::net::Shutdown::Both);
                        }
                        return self.send();
                    }
                }
            }
        }
    }

    /// Sleeps until there is something to do, and returns the connections that are readable.
    fn wait(&self, timeout: Option<Duration>, accepting: bool) -> Vec<Peer> {
        let mut fds = Vec::with_capacity(self.links.len() + 2);
        for (&peer, link) in &self.links {
            let writing = if self.may_send(peer) { PollFlags::OUT } else { PollFlags::empty() };
            fds.push(PollFd::new(&link.stream, PollFlags::IN | writing));
        }
        fds.push(PollFd::new(&*self.wakeup, PollFlags::IN));
        fds.extend(
            self.listeners.iter().filter(|_| accepting).map(|listener| PollFd::new(listener, PollFlags::IN)),
        );
        let timeout = timeout.and_then(|timeout| timeout.try_into().ok());
        if poll(&mut fds, timeout.as_ref()).is_err() {
            thread::sleep(Duration::from_millis(1));
            return self.links.keys().copied().collect();
        }
        let polled = self.links.keys().zip(&fds);
        polled.filter(|(_, fd)| !(fd.revents() - PollFlags::OUT).is_empty()).map(|(&peer, _)| peer).collect()
    }

    /// Rank 0 gets each message last: it may exit on receiving it, which ends the server.
    fn may_send(&self, peer: Peer) -> bool {
        let flushed = |peer| self.links.get(&peer).is_none_or(Link::is_flushed);
        !flushed(peer) && self.sessions.other_members(peer).all(flushed)
    }

    fn send(&mut self) {
        for (peer, frame) in self.sessions.take_outgoing() {
            self.fanout.send(peer, frame);
        }
        for (peer, frame) in self.fanout.take_outgoing() {
            self.links.entry(peer).and_modify(|link| link.queue_frame(frame));
        }
        // A rank 0 is sent to only once its session's other connections are flushed, so it may need a second pass.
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
        let challenge = self.unauthenticated.get(&peer).map(|&(_, nonce)| nonce);
        let limit = if challenge.is_some() { MAX_HANDSHAKE } else { 1 + MAX_PIECE };
        match (link.receive(limit)?, challenge) {
            (None, _) => {}
            (Some(message), None) if self.clients.is_some() => {
                let Message::Piece(data) = message else { return Err(io::ErrorKind::InvalidData.into()) };
                let client = self.links.remove(&peer).zip(self.clients.as_mut());
                let kept = client.and_then(|(link, clients)| clients.request(peer, data, Connection(link)));
                self.links.extend(kept.map(|connection| (peer, connection.0)));
            }
            (Some(Message::Piece(data)), None) if link.backlog() <= MAX_BACKLOG => {
                if let Some((result, peers)) = self.sessions.piece(peer, data) {
                    self.fanout.distribute(result, &peers);
                }
            }
            (Some(Message::CanShare), None) => self.fanout.can_share(peer, link.stream.peer_addr()?.ip()),
            (Some(Message::Stored(location)), None) => self.fanout.stored(peer, location),
            (Some(Message::Fetched(worked)), None) => self.fanout.fetched(peer, worked),
            (Some(Message::Report(loss, ranks)), None) => self.sessions.report(peer, loss, &ranks),
            (Some(notice @ Message::Notice(_)), None) => self.sessions.relay_to_root(peer, &notice),
            (Some(Message::Hello { slot, nonce, proof }), Some(server_nonce)) => {
                let handshake = Handshake { server_nonce, rank_nonce: nonce, slot };
                if !self.token.accepts(Prover::Rank, &handshake, &proof) {
                    link.queue(&Message::Refused);
                    link.flush();
                    return Err(io::ErrorKind::PermissionDenied.into());
                }
                link.queue(&Message::Admitted { proof: self.token.prove(Prover::Server, &handshake) });
                self.unauthenticated.remove(&peer);
                if self.clients.is_none() {
                    self.sessions.join(peer, slot, Instant::now());
                }
            }
            (Some(_), _) => return Err(io::ErrorKind::InvalidData.into()),
        }
        Ok(())
    }

    fn close(&mut self, peer: Peer) {
        self.links.remove(&peer);
        self.unauthenticated.remove(&peer);
        self.fanout.leave(peer);
        self.sessions.leave(peer);
        self.clients.iter_mut().for_each(|clients| clients.left(peer));
    }

    /// Closes a connection. A listener tells both ends why.
    fn reject(&mut self, peer: Peer, cause: &str) {
        if let Some((link, clients)) = self.links.get_mut(&peer).zip(self.clients.as_mut()) {
            link.stream.peer_addr().into_iter().for_each(|from| clients.turned_away(from, cause));
            link.queue(&Message::Failed(
                Fault::Mismatch,
                format!("the listener closed this connection, because {cause}"),
            ));
            link.flush();
        }
        self.close(peer);
    }

    /// Closes connections that are unauthenticated after `timeout`, and returns when the next one is due.
    fn close_unauthenticated(&mut self, now: Instant, timeout: Duration) -> Option<Instant> {
        loop {
            let (&peer, &(since, _)) = self.unauthenticated.first_key_value()?;
            if now < since + timeout {
                return Some(since + timeout);
            }
            self.reject(peer, &format!("it has proved no token within {timeout:?}"));
        }
    }

    fn accept(&mut self, listener: usize) {
        let now = Instant::now();
        for _ in 0..MAX_UNAUTHENTICATED {
            if self.unauthenticated.len() >= MAX_UNAUTHENTICATED {
                return self.pause_accepting(now);
            }
            match self.listeners[listener].accept() {
                // A connection that cannot be set up is dropped, and its rank connects again.
                Ok((stream, _)) => drop(Link::new(stream).and_then(|link| self.challenge(link, now))),
                Err(error) if matches!(Errno::from_io_error(&error), Some(Errno::MFILE | Errno::NFILE)) => {
                    if self.unauthenticated.is_empty() {
                        self.sessions.exhausted(
                            "the process that serves the rendezvous ran out of file descriptors; it needs \
                             one for each rank, so raise the hard limit (ulimit -Hn)",
                        );
                    }
                    return self.pause_accepting(now);
                }
                Err(_) => return,
            }
        }
    }

    fn pause_accepting(&mut self, now: Instant) {
        self.close_unauthenticated(now, BUSY_HANDSHAKE_TIMEOUT);
        self.accept_after = now + Duration::from_millis(10);
    }

    fn challenge(&mut self, mut link: Link, now: Instant) -> io::Result<()> {
        keep_descriptors_spare(link.stream.as_raw_fd());
        let nonce = token::nonce()?;
        link.queue(&Message::Challenge { version: VERSION, job: self.job, nonce });
        self.accepted += 1;
        self.links.insert(self.accepted, link);
        self.unauthenticated.insert(self.accepted, (now, nonce));
        Ok(())
    }
}

/// Doubles the soft limit on descriptors, as far as the hard one allows, if half of them are in use.
fn keep_descriptors_spare(newest: RawFd) {
    let limit = getrlimit(Resource::Nofile);
    if let Some(soft) = limit.current.filter(|&soft| newest as u64 >= soft / 2 && limit.maximum != Some(soft))
    {
        let raised = limit.maximum.unwrap_or(u64::MAX).min(2 * soft);
        // If this fails, the ranks are told when the descriptors run out.
        let _ = setrlimit(Resource::Nofile, Rlimit { current: Some(raised), ..limit });
    }
}
