//! What a transport within a host offers beyond [`Transport`].

use crate::{Header, Link, Rts, Transport};

/// The least [`Transport::max_payload`] of an [`InPlace`] transport. The engine sends this much without asking.
pub const IN_PLACE_PAYLOAD: usize = 32 << 10;

/// What a message carries.
#[derive(Clone, Copy)]
pub enum Payload<'a> {
    /// The bytes, in the transport's memory.
    Eager(&'a [u8]),
    /// Where the sender has them.
    Rendezvous(Rts),
}

/// Remembers where a payload was written, so that sending it to further ranks does not copy it again: a buffer's
/// number and its generation.
#[derive(Clone, Copy, Debug, Default)]
pub struct Staged(pub Option<(u32, u64)>);

/// Why a rendezvous message could not be read.
#[derive(Debug)]
pub enum ReadError {
    /// The sender has cancelled it, or is gone.
    Withdrawn,
    /// The kernel refused.
    Denied(std::io::Error),
}

/// A transport with a queue for each peer, whose messages the engine reads where they lie and when it chooses.
pub trait InPlace: Transport {
    /// Whether the peer has ever sent. The engine does not look at the queues of the others.
    fn has_sent(&self, link: Link) -> bool;

    /// Polls a peer's queue until it has a message, at most `polls` times, which are counted down. `len` is the
    /// expected length of its payload, which may be prefetched.
    fn look(&self, link: Link, polls: &mut u32, len: usize) -> bool;

    /// The oldest message from a peer, which stays in place until [`pop`](Self::pop). What a peer has sent can still
    /// be read after it has gone.
    fn peek(&self, link: Link) -> Option<(&Header, Payload<'_>)>;

    /// Releases that message.
    fn pop(&mut self, link: Link);

    /// Sends eagerly on the data lane, or returns false if there is no room. For a payload that goes to several
    /// peers, pass the same `staged` each time, and with no other payload.
    fn send(&mut self, link: Link, header: &Header, payload: &[u8], staged: Option<&mut Staged>) -> bool;

    /// Prepares for a send like the last one, while the caller has nothing else to do.
    fn prefetch(&mut self) {}

    /// Copies a part of a rendezvous message. On success the bytes are the sender's, unchanged.
    fn read(&mut self, link: Link, rts: &Rts, offset: usize, into: &mut [u8]) -> Result<(), ReadError>;

    /// The address of an open rendezvous message, if it lies in memory that this process maps. That stays mapped
    /// until the next call. The sender may cancel and overwrite it at any moment, so what was read counts only if a
    /// later [`read`](Self::read), which may be empty, succeeds.
    fn map(&mut self, _link: Link, _rts: &Rts) -> Option<*const u8> {
        None
    }

    /// Ends a rendezvous that was read in parts. Unless it is `complete`, the sender sends the message eagerly.
    fn finish(&mut self, link: Link, rts: Rts, complete: bool);

    /// Makes peers see this context as [closing](crate::PeerState::Closing).
    fn announce_close(&mut self);
}
