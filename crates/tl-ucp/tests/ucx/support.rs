//! A transport with a sink that checks what arrives, driven as the engine drives it.

use std::collections::VecDeque;
use std::os::fd::{AsFd, BorrowedFd};
use std::time::{Duration, Instant};

use allhands_tl_ucp::{Config, ServiceConfig, Transport};
use allhands_transport::{HEADER, Header, Hints, Lane, Progress, Rts, Sent, Sink, Transfer};
pub use allhands_transport::{Link, Transport as _};
use rustix::event::{PollFd, PollFlags, Timespec, poll};

pub use crate::harness::*;

pub const HINTS: Hints =
    Hints { single_receiver: true, busy: false, read_in_place: false, oversubscribed: false };

pub fn config(rank: u32) -> Config {
    let (transports, devices) = (Some("tcp".into()), Some("lo".into()));
    Config { id: id(rank), ranks: Some(4), transports, devices, ..Config::default() }
}

pub fn with_service(rank: u32) -> Config {
    Config { service: Some(ServiceConfig { throttle: 8, ..ServiceConfig::default() }), ..config(rank) }
}

/// Why no transport can be made with this configuration.
pub fn error(config: &Config) -> String {
    Transport::new(config).err().expect("it was accepted").to_string()
}

pub fn id(rank: u32) -> u64 {
    0x1d00_0000_0000_0000 + u64::from(rank)
}

pub fn header(number: usize) -> Header {
    std::array::from_fn(|index| (number as u64).to_le_bytes()[index % 8])
}

pub fn number(header: &Header) -> usize {
    assert_eq!(header[..HEADER - 8], header[8..]);
    u64::from_le_bytes(*header.first_chunk().unwrap()) as usize
}

pub fn pattern(seed: usize, len: usize) -> Vec<u8> {
    let period: Vec<u8> = (0..251).map(|index| (index + seed) as u8).collect();
    let mut bytes = period.repeat(len.div_ceil(period.len()));
    bytes.truncate(len);
    bytes
}

/// A sink that checks each payload against the pattern of its header's number.
#[derive(Default)]
pub struct Seen {
    /// Source, number and length.
    pub messages: Vec<(u64, usize, usize)>,
    pub rts: VecDeque<(usize, Rts)>,
    /// Key, cause, and how many messages had come before.
    pub failures: Vec<(u32, String, usize)>,
}

impl Sink for Seen {
    fn message(&mut self, source: u64, header: &Header, payload: &[u8]) {
        assert!(payload == pattern(number(header), payload.len()), "message {} is damaged", number(header));
        self.messages.push((source, number(header), payload.len()));
    }

    fn rendezvous(&mut self, _: u64, header: &Header, rts: Rts) {
        self.rts.push_back((number(header), rts));
    }

    fn failed(&mut self, key: u32, cause: &str) {
        assert!(self.failures.iter().all(|failure| failure.0 != key), "peer {key} failed twice");
        self.failures.push((key, cause.into(), self.messages.len()));
    }
}

pub struct Rank {
    pub transport: Transport,
    pub seen: Seen,
}

impl Rank {
    pub fn new(config: &Config) -> Self {
        Self { transport: Transport::new(config).unwrap(), seen: Seen::default() }
    }

    /// Makes a rank and swaps addresses with the rank `key` at the other end of `channel`.
    pub fn joined(config: &Config, key: u32, channel: &mut Channel) -> Self {
        let mut rank = Self::new(config);
        rank.exchange_addresses(key, channel);
        rank
    }

    pub fn add_itself(&mut self, key: u32) {
        let address = self.transport.address().to_vec();
        self.transport.add_peer(key, &address).unwrap();
    }

    pub fn exchange_addresses(&mut self, key: u32, channel: &mut Channel) {
        channel.put(self.transport.address());
        self.transport.add_peer(key, &channel.get()).unwrap();
    }

    /// Progresses until `done`. It sleeps as the engine does, so a lost wake-up fails the test.
    #[track_caller]
    pub fn until(&mut self, done: impl FnMut(&mut Self) -> bool) {
        let finished = self.run(TIME_LIMIT, None, done);
        assert!(finished, "gave up after {} messages and {:?}", self.seen.messages.len(), self.seen.failures);
    }

    pub fn idle_for(&mut self, time: Duration) {
        self.run(time, None, |_| false);
    }

    /// Progresses until the other end of `channel` has signalled.
    #[track_caller]
    pub fn until_signal(&mut self, channel: &mut Channel) {
        assert!(self.run(TIME_LIMIT, Some(channel.0.as_fd()), |_| channel.is_readable()), "no signal came");
        channel.get();
    }

    fn run(
        &mut self,
        time: Duration,
        also: Option<BorrowedFd>,
        mut done: impl FnMut(&mut Self) -> bool,
    ) -> bool {
        let end = Instant::now() + time;
        while !done(self) {
            let Some(left) = end.checked_duration_since(Instant::now()) else { return false };
            let mut descriptors = Vec::new();
            if !self.transport.poll(&mut self.seen) && self.transport.arm(true, &mut descriptors) {
                // SAFETY: the transport keeps its descriptors open.
                let ours = descriptors.into_iter().map(|fd| unsafe { BorrowedFd::borrow_raw(fd) });
                let mut fds: Vec<_> =
                    ours.chain(also).map(|fd| PollFd::from_borrowed_fd(fd, PollFlags::IN)).collect();
                if done(self) {
                    break;
                }
                let _ = poll(&mut fds, Some(&Timespec::try_from(left).unwrap()));
            }
        }
        true
    }

    /// Sends message `number`, waiting while the lane is busy.
    #[track_caller]
    pub fn send(&mut self, key: u32, lane: Lane, number: usize, len: usize) -> Sent {
        let (mut payload, mut sent) = (pattern(number, len), Sent::Busy);
        self.until(|rank| {
            sent = rank.transport.try_send(Link(key), lane, &header(number), &payload);
            sent != Sent::Busy
        });
        // The receiver would see this if the transport still read the buffer.
        payload.fill(0);
        std::hint::black_box(payload);
        sent
    }

    /// Swaps one message with a peer that does the same.
    #[track_caller]
    pub fn exchange_message(&mut self, key: u32) {
        assert_eq!(self.send(key, Lane::Data, 0, 8), Sent::Done);
        self.until(|rank| !rank.seen.messages.is_empty() && !rank.transport.has_backlog());
        assert_eq!(self.seen.messages.remove(0), (id(key), 0, 8));
    }

    /// Sends full messages until the lane has been busy for a while. Returns how many were accepted.
    pub fn fill(&mut self, key: u32) -> usize {
        let (len, mut count) = (self.transport.max_payload(), 0);
        loop {
            let payload = pattern(count, len);
            let accepted = |rank: &mut Self| {
                rank.transport.try_send(Link(key), Lane::Data, &header(count), &payload) == Sent::Done
            };
            if !self.run(Duration::from_millis(200), None, accepted) {
                return count;
            }
            count += 1;
            assert!(count * len < 128 << 20, "a sender that runs ahead is not held back");
        }
    }

    #[track_caller]
    pub fn finish(&mut self, transfer: Transfer) -> Result<(), String> {
        let mut progress = Progress::Waiting;
        self.until(|rank| {
            progress = rank.transport.test(transfer);
            progress != Progress::Waiting
        });
        match progress {
            Progress::Done => Ok(()),
            Progress::Failed(cause) => Err(cause),
            other => panic!("a transfer over UCX cannot end as {other:?}"),
        }
    }

    /// Whether any message to this peer would go by rendezvous.
    pub fn uses_rendezvous(&mut self, key: u32) -> bool {
        self.transport.wants_rendezvous(
            Link(key),
            std::ptr::slice_from_raw_parts(std::ptr::null(), 1 << 40),
            HINTS,
        )
    }

    /// Waits for the failure of `key` and returns its cause.
    #[track_caller]
    pub fn failure_of(&mut self, key: u32) -> String {
        self.until(|rank| rank.seen.failures.iter().any(|failure| failure.0 == key));
        self.seen.failures.iter().find(|failure| failure.0 == key).unwrap().1.clone()
    }

    #[track_caller]
    pub fn close(&mut self, graceful: bool) {
        self.transport.begin_close(graceful);
        self.until(|rank| rank.transport.is_closed());
    }
}

pub fn is_ucx_1_13() -> bool {
    allhands_ucx_sys::load().unwrap().version.minor == 13
}

/// UCX 1.13 aborts if a rendezvous over TCP is cancelled while it connects, which is why the engine starts none there.
pub fn can_abort_rendezvous() -> bool {
    if is_ucx_1_13() {
        cannot_run("cancelling a rendezvous over TCP, which needs a newer UCX than 1.13");
    }
    !is_ucx_1_13()
}

/// The TCP sockets of a process that runs one test. They are valid until its transport is next used.
pub fn tcp_sockets() -> Vec<BorrowedFd<'static>> {
    let names = std::fs::read_dir("/proc/self/fd").unwrap().map(|entry| entry.unwrap().file_name());
    // SAFETY: a descriptor that has been closed since it was listed fails the query below.
    let open = names.map(|name| unsafe { BorrowedFd::borrow_raw(name.to_str().unwrap().parse().unwrap()) });
    open.filter(|&it| rustix::net::sockopt::socket_protocol(it) == Ok(Some(rustix::net::ipproto::TCP)))
        .collect()
}
