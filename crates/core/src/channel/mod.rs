//! Reliable, flow-controlled messages to and from each peer, over any route.
//!
//! A sender may have a window's worth of bytes that the receiver has not consumed. Beyond that it requests credit
//! for its current message, and the receiver grants it as soon as that receive is posted. So a slow rank
//! holds little, and since plans need no buffering, the window can never cause a deadlock.

mod control;
mod peers;
mod receive;
mod send;
mod unexpected;

use std::collections::VecDeque;
use std::ops::{Index, IndexMut};

use allhands_algorithms::Rank;
use allhands_transport::{Lane, Link, Rts};

pub(crate) use self::peers::{Gone, Peer, PeerId, PerPeer};
pub(crate) use self::receive::{Consumer, DirectPiece, Receive};
pub(crate) use self::send::{Blocked, LastPiece, Send};
use self::unexpected::Unexpected;
use crate::buffer::Scratch;
use crate::fabric::{Fabric, Route};
use crate::settings::Values;
use crate::wire::{Control, Key, Packet};
use crate::{Map, Set};

/// What a message costs in credit beyond its payload: about the memory that it takes while it waits.
pub(crate) const OVERHEAD: usize = 256;
/// How many scratch buffers are kept for reuse.
const SPARE_SCRATCH: usize = 8;
/// A longer message crosses a network in several, since a receiver with a device buffer needs host memory for each.
const LONGEST_RENDEZVOUS: usize = 32 << 20;

/// The peer of a message, and the key and signature by which it is matched.
#[derive(Clone, Copy)]
pub(crate) struct Envelope {
    /// The peer's rank in the operation's team, for errors.
    pub rank: Rank,
    pub peer: PeerId,
    pub key: Key,
    pub signature: u32,
}

/// Why a send or a receive cannot go on.
pub(crate) enum Fault {
    /// The peer has died or closed.
    Gone {
        rank: Rank,
    },
    /// The message has another length than its receive.
    Length {
        rank: Rank,
        sent: usize,
        expected: usize,
    },
    /// A rendezvous over the network has failed.
    Broken {
        rank: Rank,
        cause: String,
    },
    /// A rendezvous within the host has failed.
    Unreadable {
        rank: Rank,
        cause: String,
    },
    /// A user's reduction has panicked.
    Panicked,
    /// A call into the CUDA driver has failed.
    Device(String),
    NoMemory {
        bytes: usize,
    },
    /// A call of several steps cannot go on. The text completes the sentence "Rank 3 ...".
    GaveUp(String),
}

/// The error is boxed to keep the result in registers.
pub(crate) type Step<T> = Result<T, Box<Fault>>;

impl Fault {
    #[cold]
    pub fn raise<T>(self) -> Step<T> {
        Err(Box::new(self))
    }
}

#[derive(Default)]
pub(crate) struct Channel {
    peers: Vec<Peer>,
    by_id: Map<u64, PeerId>,
    free: Vec<PeerId>,
    /// The peers whose messages are read in place.
    pub local: Vec<(PeerId, Link)>,
    /// Whether an operation has waited for a GPU since the engine last prepared to sleep.
    pub awaits_device: bool,
    /// Counts the changes of any peer's [`Peer::gone`].
    pub departures: u64,
    /// Failed peers of which the transport is still finding out whether they have ended.
    probing: Vec<PeerId>,
    /// Peers that may be in no team any more.
    unused: Set<PeerId>,
    /// Control messages to act on.
    pub inbox: VecDeque<(PeerId, Control)>,
    /// The peers whose control queue is not empty.
    writing: Vec<PeerId>,
    /// Messages whose signature shows that their sender has made another call than this rank.
    pub strays: Vec<(PeerId, Key)>,
    /// Teams with a message that could not be kept for lack of memory.
    pub lost: Vec<u64>,
    /// Rendezvous messages that nobody will take.
    declined: Vec<(Route, Rts)>,
    unexpected: Unexpected,
    /// The messages that we have requested credit for, and whether each was granted.
    requested: Map<(PeerId, Key), bool>,
    /// Credit goes back in steps of this many bytes.
    credit_step: usize,
    /// Whether the data of team set-up takes the service lane.
    has_service_lane: bool,
    /// Set when a send or a receive gets anything done.
    pub moved: bool,
    /// Local peers whose queue has an unexpected message at its head, which hides an awaited one behind it.
    obstructed: Vec<PeerId>,
    /// Where a rendezvous message is read to, to be reduced from there.
    bounce: Scratch,
    spare_scratch: Vec<Scratch>,
}

impl Index<PeerId> for Channel {
    type Output = Peer;

    #[inline(always)]
    fn index(&self, peer: PeerId) -> &Peer {
        &self.peers[peer as usize]
    }
}

impl IndexMut<PeerId> for Channel {
    #[inline(always)]
    fn index_mut(&mut self, peer: PeerId) -> &mut Peer {
        &mut self.peers[peer as usize]
    }
}

impl Channel {
    pub fn new(settings: &Values) -> Self {
        let spare_scratch = Vec::with_capacity(SPARE_SCRATCH);
        Self {
            credit_step: settings.window / 4,
            has_service_lane: settings.service_worker,
            spare_scratch,
            ..Self::default()
        }
    }

    /// Notes that a payload of `len` bytes takes no room here any more.
    #[inline(always)]
    pub fn consumed(&mut self, from: PeerId, len: usize) {
        self[from].owed += len + OVERHEAD;
        if self[from].owed >= self.credit_step {
            let owed = std::mem::take(&mut self[from].owed);
            self.send_control(from, Control::Credit(owed));
        }
    }

    /// Sends a packet, or returns false if the transport has no room now. The caller accounts for credit.
    #[inline(always)]
    pub fn send_packet(&mut self, fabric: &mut Fabric, to: PeerId, packet: &Packet, payload: &[u8]) -> bool {
        self[to].contacted = true;
        fabric.send(self[to].route, Lane::Data, &packet.encode(), payload, None)
    }

    /// Notes that somebody waits for a message behind the one at the head of a local peer's queue.
    pub fn obstruct(&mut self, peer: PeerId) {
        if !std::mem::replace(&mut self[peer].obstructed, true) {
            self.obstructed.push(peer);
        }
    }

    #[inline(always)]
    pub fn next_obstructed(&mut self) -> Option<PeerId> {
        self.obstructed.pop().inspect(|&peer| self[peer].obstructed = false)
    }

    pub fn take_scratch(&mut self, len: usize) -> Step<Scratch> {
        let mut scratch = self.spare_scratch.pop().unwrap_or_default();
        scratch.reserve(len).map_or_else(|| Fault::NoMemory { bytes: len }.raise(), |_| Ok(scratch))
    }

    pub fn return_scratch(&mut self, scratch: Scratch) {
        if self.spare_scratch.len() < SPARE_SCRATCH {
            self.spare_scratch.push(scratch);
        }
    }
}
