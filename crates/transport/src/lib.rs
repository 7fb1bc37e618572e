//! Internal to allhands: the interface between the engine and its transports.
//!
//! A transport carries messages between contexts. A message is a [`Header`], which the transport does not look
//! into, and a payload. An *eager* message is copied and is at most [`Transport::max_payload`] bytes long. A
//! *rendezvous* message is announced by an [`Rts`], and stays in the sender's buffer until the receiver asks for it.
//!
//! No method blocks, and only one thread calls a transport at a time. Flow control, matching and time-outs are the
//! engine's job.

mod copy;
mod in_place;
mod stack;

use std::os::fd::RawFd;

pub use copy::{append, copy, copy_slice, in_fast_parts};
pub use in_place::{IN_PLACE_PAYLOAD, InPlace, Payload, ReadError, Staged};
pub use stack::network_stack;

/// The size of a [`Header`].
pub const HEADER: usize = 28;

/// What the engine attaches to each message.
pub type Header = [u8; HEADER];

/// The least that [`Transport::piece_size`] returns. Any element of a reduction fits in it.
pub const MIN_PIECE: usize = 4096;

/// A transport's name for a peer. It may name another peer after [`Transport::remove_peer`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Link(pub u32);

/// Which of two ordered streams carries a message. A transport may use one stream for both.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Lane {
    /// Data, and the control messages that must stay in order with it.
    Data,
    /// Control messages that may overtake data. They must wake a receiver that waits for nothing.
    Service,
}

/// The outcome of [`Transport::try_send`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[must_use]
pub enum Sent {
    /// The message was accepted, and its payload is no longer needed.
    Done,
    /// Nothing was sent. Try again after a poll.
    Busy,
    /// The peer cannot be reached. [`Sink::failed`] has said so, or will.
    Failed,
}

/// What a transport knows of a peer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum PeerState {
    /// It runs or is stopped, or it has failed and the transport is still finding out how.
    Up,
    /// It has [announced](InPlace::announce_close) that it is closing, and still answers.
    Closing,
    /// It has closed its context.
    Closed,
    /// Its process or its transport has certainly ended.
    Dead,
    /// The connection is lost for good, but the peer may live on.
    Unreachable,
}

/// The circumstances of a long send, from which a transport chooses its protocol and the size of its pieces.
#[derive(Clone, Copy, Debug)]
pub struct Hints {
    /// No other rank receives the same bytes.
    pub single_receiver: bool,
    /// The sender has other work meanwhile, and so presumably has the receiver.
    pub busy: bool,
    /// The receiver gains from reading the bytes in the transport's memory: it reduces them, writes them past the
    /// cache, or shares them with other receivers.
    pub read_in_place: bool,
    /// Ranks outnumber cores, so a sender and its receiver seldom run at once.
    pub oversubscribed: bool,
}

/// A request to send: the receiver's handle on a rendezvous message. It must be received or declined once.
#[derive(Clone, Copy, Debug)]
pub struct Rts {
    /// The message's length.
    pub len: usize,
    /// Whatever the transport needs to find the message.
    pub descriptor: [u64; 4],
}

/// Names a rendezvous that is under way, on either side, until [`Transport::test`] or [`Transport::cancel`] ends it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Transfer(pub usize);

/// The state of a rendezvous. All but the first two end it, and the transport has then let go of the buffer.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Progress {
    /// Nothing has happened.
    Waiting,
    /// Some bytes have moved.
    Advanced,
    /// The whole message has moved, or its receiver has declined it.
    Done,
    /// This protocol does not work here. Both sides learn that, and the message is then sent eagerly.
    UseEager,
    /// The sender has cancelled it or is gone.
    Withdrawn,
    /// It broke off, for this cause.
    Failed(String),
}

/// Where [`Transport::poll`] delivers what has happened. It does not call the transport.
pub trait Sink {
    /// An eager message from the context with the id `source`, which need not be a peer yet. The payload lies in the
    /// transport's memory, at any alignment.
    fn message(&mut self, source: u64, header: &Header, payload: &[u8]);

    /// Where the `len` bytes of an eager message's payload belong, if its receive is posted and takes them unchanged.
    /// A transport that gets a payload in parts asks again for each. Once it has had an answer, `None` means that
    /// the receive was cancelled, and the rest is dropped.
    fn destination(&mut self, _source: u64, _header: &Header, _len: usize) -> Option<&mut [u8]> {
        None
    }

    /// Takes the place of [`message`](Self::message) for a payload that had a [`destination`](Self::destination).
    fn delivered(&mut self, _source: u64, _header: &Header, _len: usize) {}

    /// A rendezvous message is ready. It is ordered neither with eager messages nor with other rendezvous messages.
    fn rendezvous(&mut self, source: u64, header: &Header, rts: Rts);

    /// The connection to the peer that was added as `peer` has ended. This comes once, after all its messages, and
    /// only for a peer that was connected or sent to. A peer that is merely slow or stopped never fails.
    fn failed(&mut self, peer: u32, cause: &str);
}

/// A way to reach other contexts. The methods with a default are optional.
pub trait Transport {
    /// Checks and stores a peer's address. It need not connect. `peer` is the engine's number for it, which in a
    /// context with an out-of-band channel is its rank.
    fn add_peer(&mut self, peer: u32, address: &[u8]) -> Result<Link, String>;

    /// Frees all that a peer holds. It has no rendezvous under way.
    fn remove_peer(&mut self, link: Link);

    /// Connects ahead of the first message.
    fn connect(&mut self, _link: Link) {}

    /// Says that something is stalled on this peer. It is repeated at least every five seconds, for the sake of a
    /// transport that does not watch all its peers for failure all the time.
    fn watch(&mut self, _link: Link) {}

    /// A peer's state. The engine asks an [`InPlace`] transport at every tick, and any other after
    /// [`Sink::failed`] until the answer is no longer [`PeerState::Up`], which should take a second at most.
    fn peer_state(&mut self, link: Link) -> PeerState;

    /// The longest eager payload: at least 8 KiB or [`IN_PLACE_PAYLOAD`], and equal on all peers.
    fn max_payload(&self) -> usize;

    /// The size of the pieces in which a message of `len` bytes is best sent eagerly.
    fn piece_size(&self, _len: usize, _hints: Hints) -> usize {
        self.max_payload()
    }

    /// The longest payload that reaches this peer without being cut up and put together again, which costs a copy. It
    /// is at least 8 KiB, and finding it out may connect.
    fn fragment_size(&mut self, _link: Link) -> usize {
        usize::MAX
    }

    /// Sends an eager message, connecting at first use. Those of one lane arrive in order.
    fn try_send(&mut self, link: Link, lane: Lane, header: &Header, payload: &[u8]) -> Sent;

    /// Like [`try_send`](Self::try_send) on the data lane, but a transport that would have to copy a part of the
    /// payload may keep reading it instead. It then returns a transfer, which [`test`](Self::test) or
    /// [`cancel`](Self::cancel) ends. The message is sent whole either way.
    ///
    /// # Safety
    /// The payload stays readable and unchanged until that transfer has ended or `self` is dropped.
    unsafe fn try_send_borrowed(
        &mut self,
        link: Link,
        header: &Header,
        payload: &[u8],
    ) -> (Sent, Option<Transfer>) {
        (self.try_send(link, Lane::Data, header, payload), None)
    }

    /// Says that a receive waits for this peer, so that the next poll may look there first.
    fn expect(&mut self, _link: Link) {}

    /// Advances everything, and returns whether anything happened. An [`InPlace`] transport leaves its messages for
    /// [`InPlace::peek`].
    fn poll(&mut self, sink: &mut impl Sink) -> bool;

    /// Whether these bytes should go by rendezvous now. The engine polls each open rendezvous in every pass, so a
    /// transport limits how many it has with one peer.
    fn wants_rendezvous(&mut self, link: Link, bytes: *const [u8], hints: Hints) -> bool;

    /// Starts a rendezvous that [`wants_rendezvous`](Self::wants_rendezvous) has asked for. `None` if there is no
    /// room now.
    ///
    /// # Safety
    /// The bytes stay readable and unchanged until the transfer has ended or `self` is dropped.
    unsafe fn send_rendezvous(
        &mut self,
        link: Link,
        header: &Header,
        bytes: *const [u8],
        hints: Hints,
    ) -> Option<Transfer>;

    /// Starts to receive a rendezvous message from this peer.
    ///
    /// # Safety
    /// `rts.len` bytes at `into` stay writable and otherwise untouched until the transfer has ended or `self` is
    /// dropped.
    unsafe fn receive_rendezvous(&mut self, link: Link, rts: Rts, into: *mut u8) -> Transfer;

    /// Drops a rendezvous message without receiving it.
    fn decline(&mut self, rts: Rts);

    /// Advances a rendezvous.
    fn test(&mut self, transfer: Transfer) -> Progress;

    /// Ends a rendezvous soon, even if the peer is stopped. Returns true once nothing can write to the buffer or
    /// build a result from it; until then the engine polls and calls this again. Other traffic is not disturbed.
    fn cancel(&mut self, transfer: Transfer) -> bool;

    /// Tries to send a header to an [unreachable](PeerState::Unreachable) peer that is heard again, and would
    /// otherwise wait for us for ever.
    fn reject(&mut self, _link: Link, _header: &Header) {}

    /// Periodic work, about every 25 ms. Its cost must not grow with the number of peers.
    fn tick(&mut self) {}

    /// Prepares to sleep, after a poll in which nothing happened, and adds the descriptors that become readable at
    /// the next event. They stay open until `self` is dropped. Unless the engine is `waiting` for something, only the
    /// service lane has to wake it. Returns false if an event could be missed, so that the sleep must be short.
    fn arm(&mut self, waiting: bool, descriptors: &mut impl Extend<RawFd>) -> bool;

    /// Starts to close all connections at once. A graceful close lets each living peer take in what was sent;
    /// calling this again with `false` forces what is left.
    fn begin_close(&mut self, _graceful: bool) {}

    /// Whether that close has finished. [`poll`](Self::poll) advances it.
    fn is_closed(&mut self) -> bool {
        true
    }
}
