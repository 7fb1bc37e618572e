//! Watches peers on RDMA lanes over a TCP connection that carries no data.
//!
//! RDMA cannot tell why a peer is silent. The queue pairs of a killed process vanish with no notice, and UD, on
//! which UCX connects and sends its keepalives, is acknowledged by the process, so a stopped one looks dead. The
//! kernel's TCP does tell, and so UCX's own time-outs are set not to run out first.
//!
//! | What is seen | Meaning |
//! |---|---|
//! | Its port refuses a connection | The peer has exited. |
//! | Its host does not answer for the timeout | The host is cut off. |
//! | It answers pings, but a flush of its endpoints does not end for the timeout | The fabric has failed. |
//! | Its host answers and its process does not | It is stopped, and is waited for. |
//!
//! The first [`KEPT`] peers are watched from first contact, and others only while an operation is stalled on them.
//! Either end may therefore close the connection, which alone means nothing: the other end dials again.

use std::time::{Duration, Instant};

use allhands_tl_tcp::Tcp;
use allhands_transport::{HEADER, Header, Lane, Link, PeerState, Rts, Sink, Transport};
use hashbrown::HashMap;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

use crate::Config;
use crate::worker::Request;

/// How many peers are watched for good, from first contact.
const KEPT: usize = 64;
/// The length of a round. Pings, flushes and leases are checked at the end of each.
const ROUND: Duration = Duration::from_secs(1);
/// For how many rounds a peer is watched after a stall was last reported. The engine repeats that report at least every
/// five seconds.
const LEASE: u64 = 12;
const POLLS_PER_TICK: usize = 64;
/// The descriptors that are left for everything else when all ranks watch this one.
const OTHER_DESCRIPTORS: u64 = 768;

/// The first byte of a message's header. The next four are the pinging side's key for the other.
const PING: u8 = 0;
const ANSWER: u8 = 1;

struct Watched {
    /// Its link in the TCP transport, or why TCP does not reach it.
    link: Result<Link, String>,
    /// For how many more rounds it is watched. `None` if there is no limit.
    lease: Option<u64>,
    flushes: Vec<Request>,
    /// The rounds that those flushes have lasted, and those of them in which the peer answered a ping.
    rounds: u64,
    answered_rounds: u64,
    awaits_answer: bool,
    /// Once it has failed: when its state was first asked for, and that state.
    liveness: Option<(Instant, PeerState)>,
}

impl Watched {
    fn is_flushed(&self) -> bool {
        self.flushes.iter().all(|flush| flush.outcome().is_some())
    }
}

pub(crate) struct Watch {
    peers: HashMap<u32, Watched>,
    /// It is dropped last, since a refusal at its port says that the workers are gone.
    tcp: Result<Tcp, String>,
    /// The peer timeout in seconds, which is also a number of rounds.
    timeout: u64,
    last_round: Instant,
    /// Why some peer that RDMA reaches cannot be watched.
    pub(crate) obstacle: Option<String>,
}

/// What one poll has brought.
#[derive(Default)]
struct Events {
    messages: Vec<(u64, Header)>,
    losses: Vec<(u32, String)>,
}

impl Sink for Events {
    fn message(&mut self, source: u64, header: &Header, _: &[u8]) {
        self.messages.push((source, *header));
    }

    fn rendezvous(&mut self, _: u64, _: &Header, _: Rts) {}

    fn failed(&mut self, key: u32, cause: &str) {
        self.losses.push((key, cause.into()));
    }
}

impl Watch {
    /// Listens on the IP interfaces that `devices` stands for, or on all if there is none.
    pub(crate) fn new(config: &Config, devices: Option<String>, timeout: u64) -> Self {
        let (limit, needed) =
            (getrlimit(Resource::Nofile), config.ranks.unwrap_or(0) as u64 + OTHER_DESCRIPTORS);
        if config.ranks.is_some_and(|ranks| ranks > 4 * KEPT) && limit.current.is_some_and(|it| it < needed) {
            let current = Some(limit.maximum.map_or(needed, |maximum| maximum.min(needed)));
            let _ = setrlimit(Resource::Nofile, Rlimit { current, ..limit });
        }
        let listen = |devices| {
            let (ports, peer_timeout) = (config.ports.clone(), Duration::from_secs(timeout));
            Tcp::new(&allhands_tl_tcp::Config { id: config.id, devices, ports, peer_timeout })
        };
        let tcp = listen(devices).or_else(|_| listen(None));
        Self { peers: HashMap::new(), tcp, timeout, last_round: Instant::now(), obstacle: None }
    }

    /// Empty if it could not listen.
    pub(crate) fn address(&self) -> &[u8] {
        self.tcp.as_ref().map_or(&[], Tcp::address)
    }

    fn entry(&mut self, key: u32, address: &[u8]) -> &mut Watched {
        let lease = (self.peers.len() >= KEPT).then_some(LEASE);
        self.peers.entry(key).or_insert_with(|| {
            let link = match &mut self.tcp {
                Ok(_) if address.is_empty() => Err("it does not listen".into()),
                Ok(tcp) => tcp.add_peer(key, address).inspect(|&link| tcp.connect(link)),
                Err(cause) => Err(cause.clone()),
            };
            let flushes = Vec::new();
            Watched {
                link,
                lease,
                flushes,
                rounds: 0,
                answered_rounds: 0,
                awaits_answer: false,
                liveness: None,
            }
        })
    }

    /// Starts to watch a peer that has got its first endpoint, unless [`KEPT`] are watched already.
    pub(crate) fn note_contact(&mut self, key: u32, address: &[u8]) {
        if self.peers.len() < KEPT {
            self.entry(key, address);
        }
    }

    /// Watches a peer on which an operation is stalled, and renews its lease. `flush` starts a flush of each endpoint
    /// to it.
    pub(crate) fn note_stall(&mut self, key: u32, address: &[u8], flush: impl FnOnce() -> Vec<Request>) {
        let peer = self.entry(key, address);
        peer.lease = peer.lease.map(|_| LEASE);
        if peer.is_flushed() {
            let is_reached = peer.flushes.iter().any(|flush| flush.outcome() == Some(Ok(())));
            (peer.flushes, peer.rounds, peer.answered_rounds) = (flush(), 0, 0);
            let obstacle = peer.link.as_ref().err().filter(|_| is_reached).cloned();
            self.obstacle = self.obstacle.take().or(obstacle);
        }
    }

    /// Whether a peer that has failed is dead or unreachable. It takes a second at most.
    pub(crate) fn state(&mut self, key: u32, address: &[u8]) -> PeerState {
        let peer = self.entry(key, address);
        peer.lease = None;
        let (link, (since, mut state)) =
            (peer.link.clone(), peer.liveness.unwrap_or((Instant::now(), PeerState::Up)));
        if state == PeerState::Up {
            state = match (&mut self.tcp, link) {
                (Ok(tcp), Ok(link)) => match tcp.peer_state(link) {
                    PeerState::Up if since.elapsed() > ROUND => PeerState::Unreachable,
                    state => state,
                },
                _ => PeerState::Unreachable,
            };
        }
        self.entry(key, address).liveness = Some((since, state));
        state
    }

    /// Forgets the peer with this key and this context id.
    pub(crate) fn remove(&mut self, key: u32, id: u64) {
        self.peers.remove(&key);
        if let Ok(tcp) = &mut self.tcp
            && let Some(link) = tcp.link(id)
        {
            tcp.remove_peer(link);
        }
    }

    /// Returns the peers that have failed, each with the cause.
    pub(crate) fn tick(&mut self, now: Instant) -> Vec<(u32, String)> {
        let mut failures = self.poll();
        if now.saturating_duration_since(self.last_round) >= ROUND {
            self.last_round = now;
            self.end_round(&mut failures);
        }
        failures
    }

    fn poll(&mut self) -> Vec<(u32, String)> {
        let (mut events, mut failures) = (Events::default(), Vec::new());
        let Ok(tcp) = &mut self.tcp else { return failures };
        tcp.tick();
        for _ in 0..POLLS_PER_TICK {
            if !tcp.poll(&mut events) {
                break;
            }
            for (source, mut header) in events.messages.drain(..) {
                let key = u32::from_le_bytes([header[1], header[2], header[3], header[4]]);
                if std::mem::replace(&mut header[0], ANSWER) == PING {
                    tcp.link(source)
                        .into_iter()
                        .for_each(|link| _ = tcp.try_send(link, Lane::Data, &header, &[]));
                } else if let Some(peer) = self.peers.get_mut(&key) {
                    peer.awaits_answer = false;
                }
            }
            for (key, cause) in events.losses.drain(..) {
                let Some(peer) = self.peers.get_mut(&key) else { continue };
                let Ok(link) = peer.link else { continue };
                if tcp.redial(link) {
                    peer.awaits_answer = false;
                    continue;
                }
                match tcp.peer_state(link) {
                    // No connection could be made, which may be a firewall's doing.
                    PeerState::Unreachable => {
                        tcp.remove_peer(link);
                        peer.link = Err(cause);
                    }
                    PeerState::Dead => {
                        failures.push((key, format!("it has exited or closed its context: {cause}")))
                    }
                    _ => failures.push((key, cause)),
                }
            }
        }
        failures
    }

    fn end_round(&mut self, failures: &mut Vec<(u32, String)>) {
        let (timeout, mut tcp) = (self.timeout, self.tcp.as_mut().ok());
        self.peers.retain(|&key, peer| {
            let connection = tcp.as_mut().zip(peer.link.as_ref().ok());
            if peer.is_flushed() {
                peer.lease = peer.lease.map(|rounds| rounds - 1);
                if let (Some(0), Some((tcp, &link))) = (peer.lease, connection) {
                    tcp.remove_peer(link);
                }
                return peer.lease != Some(0);
            }
            peer.rounds += 1;
            if let Some((tcp, &link)) = connection
                && !std::mem::replace(&mut peer.awaits_answer, true)
            {
                peer.answered_rounds += 1;
                let mut header = [PING; HEADER];
                header[1..5].copy_from_slice(&key.to_le_bytes());
                let _ = tcp.try_send(link, Lane::Data, &header, &[]);
            }
            match &peer.link {
                Ok(_) if peer.answered_rounds > timeout => failures.push((
                    key,
                    format!(
                        "it answers over TCP, but RDMA has not reached it for {timeout} s. Check the ports of both \
                         hosts with `rdma link`, and name devices that reach each other in UCX_NET_DEVICES"
                    ),
                )),
                Err(cause) if peer.rounds > timeout => {
                    failures.push((key, format!("RDMA has not reached it for {timeout} s, nor does TCP: {cause}")));
                }
                _ => {}
            }
            true
        });
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn watch(id: u64) -> Watch {
        Watch::new(&Config { id, ..Config::default() }, Some("lo".into()), 600)
    }

    fn is_connected(watch: &Watch, id: u64) -> bool {
        let tcp = watch.tcp.as_ref().unwrap();
        tcp.link(id).and_then(|link| tcp.device(link)).is_some()
    }

    /// Polls until `done`. No round ends meanwhile, and no peer may fail.
    #[track_caller]
    fn poll_until(watches: &mut [Watch], done: impl Fn(&[Watch]) -> bool) {
        let start = Instant::now();
        while !done(watches) {
            watches.iter_mut().for_each(|watch| assert_eq!(watch.poll(), []));
            assert!(start.elapsed() < Duration::from_secs(60));
            std::thread::yield_now();
        }
    }

    #[test]
    fn peers_beyond_the_first_are_watched_only_while_they_are_awaited() {
        let mut watches = [watch(1), watch(2)];
        let addresses = watches.each_ref().map(|watch| watch.address().to_vec());
        (100..).take(KEPT).for_each(|key| watches[0].note_contact(key, &[]));
        watches[0].note_contact(1, &addresses[1]);
        assert_eq!(watches[0].peers.len(), KEPT);

        watches[0].note_stall(1, &addresses[1], Vec::new);
        watches[1].note_contact(0, &addresses[0]);
        let are_connected = |watches: &[Watch]| is_connected(&watches[0], 2) && is_connected(&watches[1], 1);
        poll_until(&mut watches, are_connected);
        (0..LEASE).for_each(|_| watches[0].end_round(&mut Vec::new()));
        assert!(watches[0].peers.len() == KEPT && !is_connected(&watches[0], 2));

        // The other end still watches, and takes the close for no failure.
        poll_until(&mut watches, are_connected);
        let [first, mut second] = watches;
        drop(first);
        let start = Instant::now();
        let polls = std::iter::repeat_with(|| second.poll()).take_while(|_| start.elapsed().as_secs() < 60);
        let (key, cause) = polls.flatten().next().unwrap();
        assert!(key == 0 && cause.contains("exited"), "{cause}");
        assert_eq!(second.state(0, &addresses[0]), PeerState::Dead);
    }
}
