//! Connects a rank to the server: look up the name, connect, answer the challenge, and start over when that fails.

use std::io::{self, ErrorKind};
use std::net::{IpAddr, Ipv4Addr, SocketAddr, TcpStream, ToSocketAddrs};
use std::sync::{Arc, mpsc};
use std::time::{Duration, Instant};
use std::{mem, thread};

use rustix::io::Errno;
use rustix::net::{AddressFamily, SocketFlags, SocketType, socket_with, sockopt};

use super::link::Link;
use super::token::{self, Handshake, Prover};
use super::wire::{MAX_HANDSHAKE, Message, Slot, VERSION};
use super::{Endpoint, ServedBy, Server};
use crate::ranks::{self, Terms};

/// How long a server that has got our `Hello` may take past the deadline. It knows who is missing.
const REPORT_GRACE: Duration = Duration::from_secs(5);

pub struct Connector {
    endpoint: Endpoint,
    slot: Slot,
    timeout: Duration,
    began: Instant,
    state: State,
    /// The addresses that are left to try in this round, last first.
    untried: Vec<SocketAddr>,
    rounds: u32,
    /// How many attempts got no answer.
    unanswered: u32,
    /// Why the last attempt failed.
    pub last_error: String,
    /// The server, if this rank runs it.
    server: Option<Arc<Server>>,
}

enum State {
    Backoff { until: Instant },
    Resolving(mpsc::Receiver<io::Result<Vec<IpAddr>>>),
    Connecting { link: Link, to: SocketAddr, since: Instant },
    HelloSent { link: Link, handshake: Handshake },
}

impl Connector {
    pub fn new(endpoint: Endpoint, channel: u64, rank: usize, size: usize, timeout: Duration) -> Connector {
        let timeout_ms = milliseconds(timeout);
        let slot =
            Slot { channel, rank: rank as u32, size: size as u32, timeout_ms, remaining_ms: timeout_ms };
        let began = Instant::now();
        Connector {
            endpoint,
            slot,
            timeout,
            began,
            state: State::Backoff { until: began },
            untried: Vec::new(),
            rounds: 0,
            unanswered: 0,
            last_error: "no answer".into(),
            server: None,
        }
    }

    /// Goes as far as it can without blocking. Returns the connection once the server has admitted it.
    pub fn advance(&mut self) -> io::Result<Option<Link>> {
        let now = Instant::now();
        self.state = match mem::replace(&mut self.state, State::Backoff { until: now }) {
            State::Backoff { until } if now < until => State::Backoff { until },
            State::Backoff { .. } => self.begin_round()?,
            State::Resolving(answer) => match answer.try_recv() {
                Ok(Ok(ips)) => self.try_all(ips)?,
                Ok(Err(error)) => self.retry(format!("its name does not resolve ({error})"))?,
                Err(_) => State::Resolving(answer),
            },
            State::Connecting { link, to, since } => self.await_challenge(link, to, since)?,
            State::HelloSent { mut link, handshake } => {
                link.flush();
                match link.receive(MAX_HANDSHAKE) {
                    Ok(None) => State::HelloSent { link, handshake },
                    Ok(Some(Message::Admitted { proof }))
                        if self.endpoint.token.accepts(Prover::Server, &handshake, &proof) =>
                    {
                        return Ok(Some(link));
                    }
                    Ok(Some(Message::Failed(_, reason))) => self.retry(reason)?,
                    Ok(Some(_)) => return Err(self.wrong_token()),
                    Err(error) => self.retry(error.to_string())?,
                }
            }
        };
        // A server that is known to be there gets the time to say who is missing, however late this rank is.
        let expected = self.server.is_some() || self.endpoint.served_by != ServedBy::RankZero;
        let grace = if expected || matches!(self.state, State::HelloSent { .. }) {
            REPORT_GRACE
        } else {
            Duration::ZERO
        };
        if now - self.began > self.timeout.saturating_add(grace) {
            return Err(self.unreachable());
        }
        Ok(None)
    }

    /// The server, if this rank runs it.
    pub fn server(&self) -> Option<Arc<Server>> {
        self.server.clone()
    }

    /// Whether all addresses have been tried, and have failed by more than silence.
    pub fn is_refused(&self) -> bool {
        self.rounds > self.unanswered
    }

    fn terms(&self) -> &'static Terms {
        super::terms(self.slot.channel)
    }

    fn serves(&self) -> bool {
        self.slot.rank == 0 && self.endpoint.served_by == ServedBy::RankZero
    }

    fn begin_round(&mut self) -> io::Result<State> {
        if !self.endpoint.ips.is_empty() {
            return self.try_all(self.endpoint.ips.clone());
        }
        if self.serves() && self.endpoint.may_leave_loopback() {
            // A host's name often means loopback to itself and something else to the others.
            return self.serve(&[]);
        }
        // The lookup can block for seconds, and is repeated because its answer can change.
        let (sender, answer) = mpsc::channel();
        let name = self.endpoint.name.clone();
        thread::Builder::new().name("allhands-dns".into()).spawn(move || {
            let _ = sender.send((name, 0).to_socket_addrs().map(|all| all.map(|one| one.ip()).collect()));
        })?;
        Ok(State::Resolving(answer))
    }

    fn try_all(&mut self, ips: Vec<IpAddr>) -> io::Result<State> {
        let ips = self.endpoint.permitted(ips)?;
        if self.serves() {
            return self.serve(&ips);
        }
        let ports = self.endpoint.ports.iter();
        self.untried = ports.flat_map(|&port| ips.iter().map(move |&ip| (ip, port).into())).rev().collect();
        self.try_next()
    }

    fn serve(&mut self, ips: &[IpAddr]) -> io::Result<State> {
        let mut address = self.server.insert(self.endpoint.serve(ips, self.terms())?).address();
        if address.ip().is_unspecified() {
            address.set_ip(Ipv4Addr::LOCALHOST.into());
        }
        self.untried = vec![address];
        self.try_next()
    }

    fn try_next(&mut self) -> io::Result<State> {
        let now = Instant::now();
        let Some(to) = self.untried.pop() else {
            self.rounds += 1;
            return Ok(State::Backoff { until: now + Duration::from_millis(1 << self.rounds.min(8)) });
        };
        match connect(to) {
            Ok(link) => Ok(State::Connecting { link, to, since: now }),
            Err(error) => self.connect_failed(to, &error),
        }
    }

    fn await_challenge(&mut self, mut link: Link, to: SocketAddr, since: Instant) -> io::Result<State> {
        // With nowhere else to try, connecting again would only lose this rank's position in a busy server's queue.
        let only_choice = self.endpoint.ips.len() == 1 && self.endpoint.ports.len() == 1;
        let timeout = Duration::from_millis(500 << self.unanswered.min(4));
        match link.receive(MAX_HANDSHAKE) {
            Ok(None) if link.stream.local_addr().is_ok_and(|local| local == to) => {
                // TCP can connect a socket to itself, which would keep rank 0 from its port.
                sockopt::set_socket_linger(&link.stream, Some(Duration::ZERO))?;
                self.retry(format!("nothing listens on {to}"))
            }
            Ok(None) if only_choice || since.elapsed() < timeout => Ok(State::Connecting { link, to, since }),
            Ok(None) => {
                // The port may belong to a service that waits for its client to speak.
                self.unanswered += 1;
                self.retry(format!("{to} does not answer"))
            }
            Ok(Some(Message::Challenge { version, job, nonce })) if job == self.endpoint.job => {
                if version != VERSION {
                    return Err(io::Error::other(format!(
                        "the rendezvous at {to} speaks protocol {version} and this rank speaks {VERSION}; \
                         use one version of allhands for the launcher and all ranks"
                    )));
                }
                let remaining_ms = milliseconds(self.timeout.saturating_sub(self.began.elapsed()));
                let slot = Slot { remaining_ms, ..self.slot };
                let handshake = Handshake { server_nonce: nonce, rank_nonce: token::nonce()?, slot };
                let proof = self.endpoint.token.prove(Prover::Rank, &handshake);
                link.queue(&Message::Hello { slot, nonce: handshake.rank_nonce, proof });
                link.flush();
                Ok(State::HelloSent { link, handshake })
            }
            Ok(Some(_)) => self.retry(format!("{to} belongs to another job")),
            Err(error) => self.connect_failed(to, &error),
        }
    }

    fn connect_failed(&mut self, to: SocketAddr, error: &io::Error) -> io::Result<State> {
        if Errno::from_io_error(error) == Some(Errno::MFILE) {
            return Err(io::Error::other(format!("{error}. Raise the limit on descriptors (ulimit -n)")));
        }
        let was_listening = self.endpoint.served_by != ServedBy::RankZero && self.endpoint.ips.len() == 1;
        if was_listening && error.kind() == ErrorKind::ConnectionRefused {
            return Err(self.server_lost(error));
        }
        self.retry(format!("{to}: {error}"))
    }

    fn retry(&mut self, last_error: String) -> io::Result<State> {
        self.last_error = last_error;
        self.try_next()
    }

    /// The error for a server that was there and is gone.
    pub fn server_lost(&self, cause: &io::Error) -> io::Error {
        let who = match self.endpoint.served_by {
            ServedBy::Launcher => {
                "the launcher is gone, or ALLHANDS_RENDEZVOUS is left over from another job".into()
            }
            ServedBy::RankZero | ServedBy::Published => ranks::left(self.terms(), 0),
        };
        io::Error::new(
            ErrorKind::ConnectionAborted,
            format!("{who} (rendezvous at {}: {cause})", self.endpoint),
        )
    }

    fn wrong_token(&self) -> io::Error {
        let member = self.terms().member;
        let message = format!(
            "{member} {} and the rendezvous at {} hold different tokens; give all {member}s the same ALLHANDS_TOKEN \
             (or Rendezvous::token), and check that no other job uses that address",
            self.slot.rank, self.endpoint
        );
        io::Error::new(ErrorKind::PermissionDenied, message)
    }

    fn unreachable(&self) -> io::Error {
        let Terms { member, address, .. } = self.terms();
        let who = if self.endpoint.served_by == ServedBy::Launcher {
            "the launcher".into()
        } else {
            format!("{member} 0")
        };
        let message = format!(
            "{member} {} could not reach {who} at {} within {:?}: {}. Check that it is running and that this \
             address leads to it ({address} sets another), or allow more time with \
             ALLHANDS_BOOTSTRAP_TIMEOUT",
            self.slot.rank, self.endpoint, self.timeout, self.last_error
        );
        io::Error::new(ErrorKind::TimedOut, message)
    }
}

fn milliseconds(duration: Duration) -> u64 {
    duration.as_millis().try_into().unwrap_or(u64::MAX)
}

/// Starts to connect. Reading reports how that went.
fn connect(to: SocketAddr) -> io::Result<Link> {
    let family = if to.is_ipv4() { AddressFamily::INET } else { AddressFamily::INET6 };
    let socket = socket_with(family, SocketType::STREAM, SocketFlags::CLOEXEC | SocketFlags::NONBLOCK, None)?;
    match rustix::net::connect(&socket, &to) {
        Ok(()) | Err(Errno::INPROGRESS) => Link::new(TcpStream::from(socket)),
        Err(error) => Err(error.into()),
    }
}
