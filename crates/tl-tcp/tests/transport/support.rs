//! A transport with a sink that checks what arrives, driven as the engine drives it.

use std::net::SocketAddr;
use std::os::fd::BorrowedFd;
use std::time::{Duration, Instant};

pub use allhands_tl_tcp::{Config, Tcp};
use allhands_transport::{Header, Lane, Link, Rts, Sink};
pub use allhands_transport::{PeerState, Sent, Transport};
use rustix::event::{PollFd, PollFlags, Timespec, poll};

pub use crate::harness::*;

pub const TIMEOUT: Duration = Duration::from_secs(3);
const TICK: Duration = Duration::from_millis(25);

pub fn config(id: u64) -> Config {
    Config { id, devices: Some("lo".into()), ports: None, peer_timeout: TIMEOUT }
}

pub fn header(number: u8) -> Header {
    [number; _]
}

pub fn payload(number: u8, len: usize) -> Vec<u8> {
    let mut bytes = Vec::from_iter((0..251).map(|at: u8| at ^ number)).repeat(len / 251 + 1);
    bytes.truncate(len);
    bytes
}

#[derive(Default)]
pub struct Seen {
    /// Source, number and length.
    pub messages: Vec<(u64, u8, usize)>,
    /// The cause, and how many messages had come before.
    pub failure: Option<(String, usize)>,
    /// The buffer of a posted receive.
    pub posted: Option<Vec<u8>>,
    /// How many payloads came for a receive that was cancelled meanwhile.
    pub dropped: usize,
}

impl Sink for Seen {
    fn message(&mut self, source: u64, header: &Header, bytes: &[u8]) {
        assert!(*header == self::header(header[0]) && bytes == payload(header[0], bytes.len()));
        self.messages.push((source, header[0], bytes.len()));
    }

    fn destination(&mut self, _: u64, _: &Header, len: usize) -> Option<&mut [u8]> {
        self.posted.as_deref_mut().filter(|buffer| buffer.len() == len)
    }

    fn delivered(&mut self, source: u64, header: &Header, _: usize) {
        match self.posted.take() {
            Some(buffer) => self.message(source, header, &buffer),
            None => self.dropped += 1,
        }
    }

    fn rendezvous(&mut self, _: u64, _: &Header, _: Rts) {
        panic!("every message is eager");
    }

    fn failed(&mut self, _: u32, cause: &str) {
        assert_eq!(self.failure.replace((cause.into(), self.messages.len())), None, "{cause}");
    }
}

/// A rank that talks to the peer that it added last.
pub struct Rank {
    pub tcp: Tcp,
    pub seen: Seen,
    pub link: Link,
    ticked: Instant,
}

impl Rank {
    pub fn new(config: &Config) -> Self {
        Self { tcp: Tcp::new(config).unwrap(), seen: Seen::default(), link: Link(!0), ticked: Instant::now() }
    }

    /// Two ranks in this process that have added each other.
    pub fn pair() -> [Self; 2] {
        let [mut low, mut high] = [1, 2].map(|id| Self::new(&config(id)));
        low.add(high.tcp.address());
        high.add(low.tcp.address());
        [low, high]
    }

    /// A rank that has swapped addresses with the one at the other end of `channel`.
    pub fn joined(config: &Config, channel: &mut Channel) -> Self {
        let mut rank = Self::new(config);
        channel.put(rank.tcp.address());
        rank.add(&channel.get());
        rank
    }

    pub fn add(&mut self, address: &[u8]) {
        self.link = self.tcp.add_peer(7, address).unwrap();
    }

    pub fn listens_at(&self) -> SocketAddr {
        self.tcp.listeners().next().unwrap().1
    }

    pub fn step(&mut self) -> bool {
        if self.ticked.elapsed() >= TICK {
            self.ticked = Instant::now();
            self.tcp.tick();
        }
        self.tcp.poll(&mut self.seen)
    }

    /// Polls, and sleeps when nothing happens, until `done` or for `time`. Returns whether it is done.
    pub fn run(&mut self, time: Duration, mut done: impl FnMut(&mut Self) -> bool) -> bool {
        let start = Instant::now();
        while start.elapsed() < time {
            if done(self) {
                return true;
            }
            let mut descriptors = Vec::new();
            if !self.step() && self.tcp.arm(true, &mut descriptors) {
                // SAFETY: the transport keeps it open.
                let descriptor = unsafe { BorrowedFd::borrow_raw(descriptors[0]) };
                let limit = Timespec::try_from(TICK).unwrap();
                let _ = poll(&mut [PollFd::new(&descriptor, PollFlags::IN)], Some(&limit));
            }
        }
        false
    }

    #[track_caller]
    pub fn until(&mut self, done: impl FnMut(&mut Self) -> bool) {
        assert!(
            self.run(TIME_LIMIT, done),
            "gave up after {:?}, {:?}",
            self.seen.messages,
            self.seen.failure
        );
    }

    #[track_caller]
    pub fn until_signal(&mut self, channel: &mut Channel) {
        self.until(|_| channel.is_readable());
        channel.get();
    }

    pub fn send(&mut self, number: u8, len: usize) -> Sent {
        self.tcp.try_send(self.link, Lane::Data, &header(number), &payload(number, len))
    }

    /// Swaps one message with a peer that does the same.
    #[track_caller]
    pub fn exchange(&mut self) {
        assert_eq!(self.send(0, 8), Sent::Done);
        self.until(|rank| !rank.seen.messages.is_empty());
        self.seen.messages.remove(0);
    }

    /// Sends full messages until there has been no room for a while, and returns how many were accepted.
    pub fn fill(&mut self) -> usize {
        let len = self.tcp.max_payload();
        let is_refused =
            |&count: &usize| !self.run(8 * TICK, |rank| rank.send(count as u8, len) == Sent::Done);
        (0..512).find(is_refused).expect("a sender that runs ahead is held back")
    }

    /// Waits for the peer to fail, and for its state to be known.
    #[track_caller]
    pub fn failure(&mut self) -> (PeerState, String) {
        self.until(|rank| rank.seen.failure.is_some() && rank.tcp.peer_state(rank.link) != PeerState::Up);
        assert_eq!(self.send(0, 0), Sent::Failed);
        (self.tcp.peer_state(self.link), self.seen.failure.clone().unwrap().0)
    }
}

/// Polls ranks of this process in turn.
#[track_caller]
pub fn drive<const N: usize>(ranks: &mut [Rank; N], mut done: impl FnMut(&mut [Rank; N]) -> bool) {
    let start = Instant::now();
    while !done(ranks) {
        assert!(start.elapsed() < TIME_LIMIT, "gave up");
        if !ranks.iter_mut().fold(false, |moved, rank| rank.step() | moved) {
            std::thread::sleep(Duration::from_micros(100));
        }
    }
}

/// A pair that has its connection.
pub fn connected() -> [Rank; 2] {
    let mut ranks = Rank::pair();
    ranks[0].tcp.connect(ranks[0].link);
    drive(&mut ranks, |ranks| ranks.iter().all(|rank| rank.tcp.device(rank.link).is_some()));
    ranks
}
