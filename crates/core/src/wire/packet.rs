//! Packets: the messages of point-to-point operations and of remote memory.

use bytemuck::{Pod, Zeroable};

use super::{FIRST_PACKET, Header, Key, RawHeader};

/// Added to a kind when the payload is a [`LongRts`], and the message follows as data.
const LONG: u8 = 0x80;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Kind {
    /// A message for a receive: `index` is the sender's rank, and `name` the tag.
    Tagged,
    /// A message for the handler `name`. Its first `value` bytes are the header.
    Active,
    /// Clear to send: a receive waits for the long message `index`.
    Cts,
    /// Nobody will take the long message `index`, and its send succeeds all the same.
    Skip,
    /// Nobody will take the long message `index`, since the receiver has left the team; by closing if `value` is 1.
    Decline,
    /// A piece of a put other than the last. If it is refused, then so is the last.
    Piece,
    /// The last piece of an implicit put. A refusal is kept for the next flush.
    Put,
    /// The last piece of a put. This and the next three get replies, in order.
    PutAndReply,
    /// The payload is the length.
    Get,
    /// The payload is the update.
    Atomic,
    Flush,
    /// A piece of a reply, with `value` bytes still to come. `index` is a refusal's code, or zero.
    Reply,
    /// Rank `index` is done with the receiver's window in the collective `name`.
    Signal,
    /// Asks for the adapter's key to a region.
    KeyRequest,
    /// The payload is that key, or empty if there is none.
    Key,
    /// The region has ended, and its key no longer works.
    KeyWithdrawn,
}

impl Kind {
    const ALL: [Self; 16] = {
        use Kind::*;
        [
            Tagged,
            Active,
            Cts,
            Skip,
            Decline,
            Piece,
            Put,
            PutAndReply,
            Get,
            Atomic,
            Flush,
            Reply,
            Signal,
            KeyRequest,
            Kind::Key,
            KeyWithdrawn,
        ]
    };

    #[inline(always)]
    pub fn is_remote_memory(self) -> bool {
        self as u8 >= Self::Piece as u8
    }
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Packet {
    pub kind: Kind,
    pub long: bool,
    pub team: u64,
    pub name: u64,
    /// At most 56 bits.
    pub value: usize,
    pub index: u32,
}

impl Packet {
    #[inline(always)]
    pub fn new(kind: Kind, team: u64, index: u32) -> Self {
        Self { kind, long: false, team, name: 0, value: 0, index }
    }

    #[inline(always)]
    pub fn encode(&self) -> RawHeader {
        let kind = (FIRST_PACKET + self.kind as u8) | if self.long { LONG } else { 0 };
        let key = Key { team: self.team, seq: self.name as u32, tag: (self.name >> 32) as u32 };
        Header::encode(kind, key, self.value, self.index)
    }

    #[inline(always)]
    pub fn decode(header: &Header) -> Option<Self> {
        let Key { team, seq, tag } = header.key;
        Some(Self {
            kind: *Kind::ALL.get(usize::from((header.kind() & !LONG).checked_sub(FIRST_PACKET)?))?,
            long: header.kind() & LONG != 0,
            team,
            name: u64::from(tag) << 32 | u64::from(seq),
            value: header.value(),
            index: header.signature,
        })
    }
}

/// The request to send a long message.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub(crate) struct LongRts {
    pub len: u64,
    /// Counts the long messages from one peer, and may wrap.
    pub number: u32,
    /// Not zero if the data comes only after a CTS. Otherwise it follows at once.
    pub needs_cts: u32,
}
