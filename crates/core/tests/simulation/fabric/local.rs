//! The transport within a host: a bounded queue for each peer, which is read in place.

use std::cell::{Cell, OnceCell, RefCell};
use std::collections::{BTreeMap, VecDeque};
use std::os::fd::RawFd;
use std::rc::Rc;
use std::time::Duration;

use allhands_transport::{
    Header, Hints, IN_PLACE_PAYLOAD, InPlace, Lane, Link, Payload, PeerState, Progress, ReadError, Rts, Sent,
    Sink, Staged, Transfer, Transport,
};

use super::super::world::{self, Life, Time, World, now, spend, up_to};
use super::Message;

/// How long one look at a queue takes.
const POLL: Duration = Duration::from_nanos(5);

#[derive(Default)]
pub(super) struct Queue {
    /// Each with the time from which its receiver sees it.
    messages: RefCell<VecDeque<(Time, Message)>>,
    has_sent: Cell<bool>,
    /// Whether the sender has found it full.
    is_awaited: Cell<bool>,
}

/// By sender and receiver.
pub(super) type Queues = BTreeMap<(u32, u32), Rc<Queue>>;

struct Peer {
    rank: u32,
    inbox: Rc<Queue>,
    outbox: Rc<Queue>,
    /// The message that is being read in place.
    head: OnceCell<Message>,
}

pub struct SimulatedLocal {
    rank: u32,
    peers: Vec<Peer>,
    /// The payload that further receivers may share, and its generation.
    staged: (Vec<u8>, u64),
}

impl World {
    /// A kill loses what was still being written. All else is there for the peers by the time that they notice.
    pub(super) fn end_queues(&mut self, rank: u32, life: Life) {
        for (_, queue) in self.medium.queues.range((rank, 0)..=(rank, u32::MAX)) {
            let mut messages = queue.messages.borrow_mut();
            messages.retain(|(visible, _)| *visible <= now() || life != Life::Killed);
            messages.iter_mut().for_each(|(visible, _)| *visible = Time::ZERO);
        }
    }
}

impl SimulatedLocal {
    pub fn new(rank: u32) -> Self {
        Self { rank, peers: Vec::new(), staged: (Vec::new(), 0) }
    }

    fn peer(&self, link: Link) -> &Peer {
        &self.peers[link.0 as usize]
    }

    /// Queues a message, if there is room.
    fn push(&self, link: Link, message: impl FnOnce(&mut World) -> Message) -> bool {
        let Peer { rank: to, outbox, .. } = self.peer(link);
        world::with(|world| {
            let mut messages = outbox.messages.borrow_mut();
            if messages.len() >= world.scenario.local.depth {
                if !outbox.is_awaited.replace(true) {
                    world.count("full local queues");
                }
                return false;
            }
            let visible = now() + up_to(&mut world.rng, world.scenario.local.longest_delay);
            let (visible, message) =
                (messages.back().map_or(visible, |it| it.0.max(visible)), message(world));
            world.record_message(self.rank, *to, &message);
            world.wake(*to, visible);
            messages.push_back((visible, message));
            outbox.has_sent.set(true);
            true
        })
    }
}

impl Transport for SimulatedLocal {
    fn add_peer(&mut self, rank: u32, _address: &[u8]) -> Result<Link, String> {
        let queue = |ends| world::with(|world| Rc::clone(world.medium.queues.entry(ends).or_default()));
        let (inbox, outbox) = (queue((rank, self.rank)), queue((self.rank, rank)));
        self.peers.push(Peer { rank, inbox, outbox, head: OnceCell::new() });
        Ok(Link(self.peers.len() as u32 - 1))
    }

    fn remove_peer(&mut self, _link: Link) {
        panic!("a member of the world was freed");
    }

    fn peer_state(&mut self, link: Link) -> PeerState {
        match world::with(|world| world.processes[self.peer(link).rank as usize].life) {
            Life::Open => PeerState::Up,
            Life::Closing => PeerState::Closing,
            Life::Closed => PeerState::Closed,
            Life::Killed => PeerState::Dead,
        }
    }

    fn max_payload(&self) -> usize {
        IN_PLACE_PAYLOAD
    }

    fn piece_size(&self, _len: usize, _hints: Hints) -> usize {
        world::with(|world| world.scenario.local.piece)
    }

    fn try_send(&mut self, link: Link, _lane: Lane, header: &Header, payload: &[u8]) -> Sent {
        if self.send(link, header, payload, None) { Sent::Done } else { Sent::Busy }
    }

    fn poll(&mut self, _sink: &mut impl Sink) -> bool {
        false
    }

    fn wants_rendezvous(&mut self, link: Link, bytes: *const [u8], _hints: Hints) -> bool {
        world::with(|world| world.wants_rendezvous(self.rank, self.peer(link).rank, bytes.len()))
    }

    unsafe fn send_rendezvous(
        &mut self,
        link: Link,
        header: &Header,
        bytes: *const [u8],
        _hints: Hints,
    ) -> Option<Transfer> {
        let mut transfer = None;
        self.push(link, |world| {
            let (opened, message) = world.open_rendezvous(self.rank, self.peer(link).rank, header, bytes);
            transfer = Some(opened);
            message
        });
        transfer
    }

    unsafe fn receive_rendezvous(&mut self, _link: Link, rts: Rts, into: *mut u8) -> Transfer {
        world::with(|world| world.accept_rendezvous(rts, into))
    }

    /// As in shared memory, the rendezvous stays open until its sender cancels it.
    fn decline(&mut self, rts: Rts) {
        world::with(|world| world.claim_rendezvous(rts));
    }

    fn test(&mut self, transfer: Transfer) -> Progress {
        world::with(|world| world.test_rendezvous(transfer))
    }

    fn cancel(&mut self, transfer: Transfer) -> bool {
        world::with(|world| world.cancel_rendezvous(transfer))
    }

    fn arm(&mut self, _waiting: bool, _descriptors: &mut impl Extend<RawFd>) -> bool {
        true
    }
}

impl InPlace for SimulatedLocal {
    fn has_sent(&self, link: Link) -> bool {
        self.peer(link).inbox.has_sent.get()
    }

    fn look(&self, link: Link, polls: &mut u32, _len: usize) -> bool {
        while *polls > 0 && self.peek(link).is_none() {
            let skipped = (*polls).min(128);
            spend(POLL * skipped);
            *polls -= skipped;
        }
        self.peek(link).is_some()
    }

    fn peek(&self, link: Link) -> Option<(&Header, Payload<'_>)> {
        let Peer { inbox, head, .. } = self.peer(link);
        if head.get().is_none() {
            let mut messages = inbox.messages.borrow_mut();
            let visible = messages.front()?.0;
            spend(POLL);
            let (_, message) = (visible <= now()).then(|| messages.pop_front())??;
            head.get_or_init(|| message);
        }
        head.get().map(|message| (&message.header, message.payload()))
    }

    fn pop(&mut self, link: Link) {
        let peer = &mut self.peers[link.0 as usize];
        let mut message = peer.head.take().expect("a message is read before it is released");
        std::hint::black_box(&mut message.bytes).fill(0xDD);
        if peer.inbox.is_awaited.take() {
            world::with(|world| world.wake(peer.rank, now()));
        }
    }

    fn send(&mut self, link: Link, header: &Header, payload: &[u8], staged: Option<&mut Staged>) -> bool {
        assert!(payload.len() <= self.max_payload(), "a payload is too long");
        let Some(staged) = staged else { return self.push(link, |_| Message::eager(header, payload)) };
        if staged.0 != Some((0, self.staged.1)) {
            self.staged = (payload.to_vec(), self.staged.1 + 1);
            staged.0 = Some((0, self.staged.1));
        }
        self.push(link, |_| Message::eager(header, &self.staged.0))
    }

    fn read(&mut self, _link: Link, rts: &Rts, offset: usize, into: &mut [u8]) -> Result<(), ReadError> {
        world::with(|world| world.read_rendezvous(rts, offset, into))
    }

    fn finish(&mut self, _link: Link, rts: Rts, complete: bool) {
        world::with(|world| world.finish_rendezvous(rts, complete));
    }

    fn announce_close(&mut self) {
        world::with(|world| {
            world.processes[self.rank as usize].life = Life::Closing;
            world.end_queues(self.rank, Life::Closing);
        });
    }
}
