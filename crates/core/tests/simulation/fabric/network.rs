//! The transport between hosts. Like TCP it connects at first use, keeps each lane in order, holds messages back
//! during a partition, and gives up on a connection once that has lasted too long.

use std::collections::BTreeMap;
use std::os::fd::RawFd;
use std::time::Duration;

use allhands_transport::{
    Header, Hints, Lane, Link, PeerState, Progress, Rts, Sent, Sink, Transfer, Transport,
};

use super::super::world::{self, Time, World, now, up_to};
use super::Message;
use crate::Map;

/// How long it takes to find that a failed peer's host does not answer.
const PROBE_TAKES: Duration = Duration::from_secs(1);
/// The streams of a connection are its two lanes, and this one, which keeps no order.
const UNORDERED: usize = 2;

#[derive(Clone, Copy, Default)]
enum State {
    #[default]
    Unused,
    OpenSince(Time),
    /// The other end is gone or has given up, which this end has yet to notice. What is sent is lost.
    Reset,
    /// With when that was reported, and what the liveness probe has found.
    Failed(Time, PeerState),
}

/// One rank's connection to another.
#[derive(Default)]
struct Connection {
    state: State,
    /// When the last message of each stream arrives.
    last: [Time; 3],
    in_flight: usize,
    is_awaited: bool,
}

struct Partition {
    /// Which side each rank is on.
    sides: Vec<bool>,
    from: Time,
    until: Time,
}

/// What will arrive at a rank, by time and number: the sender, and a message or else the end of the connection.
type Inbox = BTreeMap<(Time, u64), (u32, Option<Message>)>;

pub(super) struct Network {
    connections: Map<(u32, u32), Connection>,
    inboxes: Vec<Inbox>,
    partitions: Vec<Partition>,
    sent: u64,
}

impl Network {
    pub fn new(size: usize) -> Self {
        let inboxes = (0..size).map(|_| Inbox::new()).collect();
        Self { connections: Map::default(), inboxes, partitions: Vec::new(), sent: 0 }
    }

    fn partitions(&self, a: u32, b: u32) -> impl Iterator<Item = &Partition> {
        self.partitions
            .iter()
            .filter(move |it| now() < it.until && it.sides[a as usize] != it.sides[b as usize])
    }
}

impl World {
    pub fn partition(&mut self, sides: Vec<bool>, length: Duration) {
        self.medium.network.partitions.push(Partition { sides, from: now(), until: now() + length });
    }

    pub fn is_cut(&self, a: u32, b: u32) -> bool {
        self.medium.network.partitions(a, b).next().is_some()
    }

    fn connection(&mut self, from: u32, to: u32) -> &mut Connection {
        self.medium.network.connections.entry((from, to)).or_default()
    }

    pub(super) fn has_failed(&mut self, from: u32, to: u32) -> bool {
        matches!(self.connection(from, to).state, State::Failed(..))
    }

    /// When something arrives that is sent now.
    pub(super) fn arrival(&mut self, from: u32, to: u32) -> Time {
        let leaves = self.medium.network.partitions(from, to).map(|it| it.until).fold(now(), Time::max);
        leaves + up_to(&mut self.rng, self.scenario.network.longest_delay)
    }

    fn deliver(&mut self, from: u32, to: u32, at: Time, message: Option<Message>) {
        let network = &mut self.medium.network;
        network.sent += 1;
        network.inboxes[to as usize].insert((at, network.sent), (from, message));
        self.wake(to, at);
    }

    fn transmit(&mut self, from: u32, to: u32, stream: usize, message: Message) {
        self.record_message(from, to, &message);
        let (arrival, connection) = (self.arrival(from, to), self.connection(from, to));
        connection.last[stream] = connection.last[stream].max(arrival);
        connection.in_flight += 1;
        let at = if stream == UNORDERED { arrival } else { connection.last[stream] };
        self.deliver(from, to, at, Some(message));
    }

    /// Returns whether what is sent can arrive.
    pub(super) fn connect(&mut self, from: u32, to: u32) -> bool {
        if let state @ State::Unused = &mut self.connection(from, to).state {
            *state = State::OpenSince(now());
            if self.has_ended(to) {
                self.reset(from, to);
            }
        }
        matches!(self.connection(from, to).state, State::OpenSince(_))
    }

    /// When an open connection gives up, if the partition that cuts it lasts.
    fn deadline(&mut self, from: u32, to: u32) -> Option<Time> {
        let cut = self.medium.network.partitions(from, to).map(|it| it.from).min()?;
        let State::OpenSince(opened) = self.connection(from, to).state else { return None };
        Some(cut.max(opened) + self.scenario.peer_timeout)
    }

    /// Has an open connection fail, behind all that its other end has sent, unless it gives up before.
    fn reset(&mut self, from: u32, to: u32) {
        if let State::OpenSince(_) = self.connection(from, to).state {
            let at = self.connection(to, from).last.into_iter().fold(self.arrival(to, from), Time::max);
            let at = self.deadline(from, to).map_or(at, |deadline| at.min(deadline.max(now())));
            self.connection(from, to).state = State::Reset;
            self.lose(to, from, at);
            self.deliver(to, from, at, None);
        }
    }

    /// Loses the messages on a connection that would arrive after this time.
    fn lose(&mut self, from: u32, to: u32, after: Time) {
        let inbox = &mut self.medium.network.inboxes[to as usize];
        let before = inbox.len();
        inbox.retain(|(at, _), (source, message)| *source != from || *at <= after || message.is_none());
        let (lost, connection) = (before - inbox.len(), self.connection(from, to));
        connection.in_flight -= lost;
        connection.last = connection.last.map(|at| at.min(after));
    }

    pub(super) fn end_connections(&mut self, rank: u32) {
        for peer in 0..self.processes.len() as u32 {
            let is_used = |ends| self.medium.network.connections.contains_key(&ends);
            if is_used((rank, peer)) || is_used((peer, rank)) {
                let after = now() + up_to(&mut self.rng, self.scenario.network.longest_delay);
                self.lose(rank, peer, after);
                self.reset(peer, rank);
            }
        }
    }

    /// Gives up on the connections that have been cut for too long.
    fn time_out(&mut self, rank: u32) {
        for peer in 0..self.processes.len() as u32 {
            if self.deadline(rank, peer).is_some_and(|deadline| deadline <= now()) {
                self.count("connections that timed out");
                self.lose(rank, peer, now());
                self.connection(rank, peer).state = State::Reset;
                self.deliver(peer, rank, now(), None);
                // A connection that the peer has begun since the cut may yet come about.
                let cut = self.medium.network.partitions(rank, peer).map(|it| it.from).min();
                if matches!(self.connection(peer, rank).state, State::OpenSince(since) if Some(since) <= cut)
                {
                    self.lose(peer, rank, now());
                    self.reset(peer, rank);
                }
            }
        }
    }

    /// The next message that has arrived, or the end of a connection.
    fn receive(&mut self, rank: u32) -> Option<(u32, Option<Message>)> {
        let inbox = &mut self.medium.network.inboxes[rank as usize];
        let (from, message) = inbox.first_entry().filter(|first| first.key().0 <= now())?.remove();
        if message.is_none() {
            self.note(rank, &format!("loses its connection to rank {from}"));
            self.connection(rank, from).state = State::Failed(now(), PeerState::Up);
            return Some((from, None));
        }
        let connection = self.connection(from, rank);
        connection.in_flight -= 1;
        if std::mem::take(&mut connection.is_awaited) {
            self.wake(from, now());
        }
        Some((from, message))
    }
}

pub struct SimulatedNetwork {
    pub rank: u32,
}

impl Transport for SimulatedNetwork {
    fn add_peer(&mut self, peer: u32, _address: &[u8]) -> Result<Link, String> {
        Ok(Link(peer))
    }

    fn remove_peer(&mut self, _link: Link) {
        panic!("a member of the world was freed");
    }

    fn connect(&mut self, Link(to): Link) {
        world::with(|world| world.connect(self.rank, to));
    }

    fn peer_state(&mut self, Link(to): Link) -> PeerState {
        world::with(|world| {
            let is_refused = world.has_ended(to) && !world.is_cut(self.rank, to) && world.rng.bool();
            let is_pending = world.has_ended(to) && !world.is_cut(self.rank, to);
            let State::Failed(since, found) = &mut world.connection(self.rank, to).state else {
                return PeerState::Up;
            };
            match *found {
                PeerState::Up if is_refused => *found = PeerState::Dead,
                PeerState::Up if !is_pending && now() - *since > PROBE_TAKES => {
                    *found = PeerState::Unreachable
                }
                _ => {}
            }
            *found
        })
    }

    fn max_payload(&self) -> usize {
        8192
    }

    fn piece_size(&self, _len: usize, _hints: Hints) -> usize {
        world::with(|world| world.scenario.network.piece)
    }

    fn try_send(&mut self, Link(to): Link, lane: Lane, header: &Header, payload: &[u8]) -> Sent {
        assert!(payload.len() <= self.max_payload(), "a payload is too long");
        world::with(|world| {
            if !world.connect(self.rank, to) {
                // A socket takes bytes until it learns of the reset.
                return if world.has_failed(self.rank, to) || world.rng.bool() {
                    Sent::Failed
                } else {
                    Sent::Done
                };
            }
            let (depth, connection) = (world.scenario.network.depth, world.connection(self.rank, to));
            if connection.in_flight >= depth {
                if !std::mem::replace(&mut connection.is_awaited, true) {
                    world.count("full sockets");
                }
                return Sent::Busy;
            }
            let stream = usize::from(lane == Lane::Service && world.scenario.two_lanes);
            world.transmit(self.rank, to, stream, Message::eager(header, payload));
            Sent::Done
        })
    }

    fn poll(&mut self, sink: &mut impl Sink) -> bool {
        let mut moved = false;
        while let Some((from, message)) = world::with(|world| world.receive(self.rank)) {
            moved = true;
            match message {
                Some(Message { header, rts: Some(rts), .. }) => sink.rendezvous(from.into(), &header, rts),
                Some(Message { header, bytes, .. }) => sink.message(from.into(), &header, &bytes),
                None => sink.failed(from, "the connection has ended"),
            }
            if world::with(|world| world.rng.u8(..4) == 0) {
                break;
            }
        }
        moved
    }

    fn wants_rendezvous(&mut self, Link(to): Link, bytes: *const [u8], _hints: Hints) -> bool {
        world::with(|world| world.wants_rendezvous(self.rank, to, bytes.len()))
    }

    unsafe fn send_rendezvous(
        &mut self,
        Link(to): Link,
        header: &Header,
        bytes: *const [u8],
        _hints: Hints,
    ) -> Option<Transfer> {
        world::with(|world| {
            let (transfer, message) = world.open_rendezvous(self.rank, to, header, bytes);
            if world.connect(self.rank, to) {
                world.transmit(self.rank, to, UNORDERED, message);
            }
            Some(transfer)
        })
    }

    unsafe fn receive_rendezvous(&mut self, Link(from): Link, rts: Rts, into: *mut u8) -> Transfer {
        world::with(|world| {
            world.connect(self.rank, from);
            world.accept_rendezvous(rts, into)
        })
    }

    fn decline(&mut self, rts: Rts) {
        world::with(|world| world.finish_rendezvous(rts, true));
    }

    fn test(&mut self, transfer: Transfer) -> Progress {
        world::with(|world| world.test_rendezvous(transfer))
    }

    fn cancel(&mut self, transfer: Transfer) -> bool {
        world::with(|world| world.cancel_rendezvous(transfer))
    }

    fn reject(&mut self, Link(to): Link, header: &Header) {
        world::with(|world| {
            world.count("rejections");
            world.transmit(self.rank, to, UNORDERED, Message::eager(header, &[]));
        });
    }

    fn tick(&mut self) {
        world::with(|world| {
            if !world.medium.network.partitions.is_empty() {
                world.time_out(self.rank);
            }
        });
    }

    fn arm(&mut self, _waiting: bool, _descriptors: &mut impl Extend<RawFd>) -> bool {
        true
    }

    /// Whether all that was sent has arrived. A forced close does not ask.
    fn is_closed(&mut self) -> bool {
        world::with(|world| {
            let connections = &world.medium.network.connections;
            (0..world.processes.len() as u32)
                .filter_map(|to| connections.get(&(self.rank, to)))
                .all(|it| it.last.iter().all(|&at| at <= now()))
        })
    }
}
