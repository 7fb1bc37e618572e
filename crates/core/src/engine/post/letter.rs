//! The messages of point-to-point operations. Those from one peer arrive in the order in which they were sent.

use bytemuck::{Pod, Zeroable};

use crate::onesided::Address;
use crate::wire::{FIRST_LETTER, Header, Key, RawHeader};

/// Added to a kind when the payload is a [`Promise`], and the message follows as a body.
const LONG: u8 = 0x80;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Kind {
    /// A message for a receive: `index` is the sender's rank, and `name` the tag.
    Tagged,
    /// The same, in the library's own space of tags.
    Signal,
    /// A message for the handler `name`. Its first `value` bytes are the header.
    Active,
    /// A receive waits for the held body `index`.
    Pull,
    /// Nobody will take the body `index`, and that is not the sender's problem.
    Skip,
    /// Nobody will take the body `index`, since the receiver has left the team.
    Decline,
    /// An operation is stuck: is the team still well with you?
    Query,
    /// The sender has dropped the team or, if `index` is 1, is closing. It has sent all that it ever will.
    Absent,
    /// A piece of a put other than the last. If it is refused, then so is the last.
    Piece,
    /// The last piece of an implicit put. A refusal is kept for the next flush.
    Put,
    /// The last piece of a put. This and the next three are answered, in order.
    PutAndAnswer,
    /// The payload is the length.
    Get,
    /// The payload is the update.
    Atomic,
    Flush,
    /// A piece of an answer, with `value` bytes still to come. `index` is a [`Refusal`], or zero.
    Answer,
}

impl Kind {
    const ALL: [Self; 15] = {
        use Kind::*;
        [
            Tagged,
            Signal,
            Active,
            Pull,
            Skip,
            Decline,
            Query,
            Absent,
            Piece,
            Put,
            PutAndAnswer,
            Get,
            Atomic,
            Flush,
            Answer,
        ]
    };
}

/// Why a region's owner would not let it be accessed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Refusal {
    Stale = 1,
    OutOfBounds,
    Misaligned,
    /// It is our own region, which a get was to write to, that has ended.
    NoLanding,
}

impl Refusal {
    pub fn decode(code: u32) -> Option<Self> {
        [Self::Stale, Self::OutOfBounds, Self::Misaligned].get(code.checked_sub(1)? as usize).copied()
    }
}

#[derive(Clone, Copy, Debug)]
pub(super) struct Letter {
    pub kind: Kind,
    pub long: bool,
    pub team: u64,
    pub name: u64,
    /// At most 56 bits.
    pub value: usize,
    pub index: u32,
}

impl Letter {
    #[inline(always)]
    pub fn new(kind: Kind, team: u64, index: u32) -> Self {
        Self { kind, long: false, team, name: 0, value: 0, index }
    }

    #[inline(always)]
    pub fn access(kind: Kind, team: u64, at: Address) -> Self {
        Self { name: at.generation, value: at.offset, ..Self::new(kind, team, at.region) }
    }

    #[inline(always)]
    pub fn address(&self) -> Address {
        Address { region: self.index, generation: self.name, offset: self.value }
    }

    #[inline(always)]
    pub fn encode(&self) -> RawHeader {
        let kind = (FIRST_LETTER + self.kind as u8) | if self.long { LONG } else { 0 };
        let key = Key { team: self.team, seq: self.name as u32, tag: (self.name >> 32) as u32 };
        Header::letter(kind, key, self.value, self.index)
    }

    #[inline(always)]
    pub fn decode(header: &Header) -> Option<Self> {
        let Key { team, seq, tag } = header.key;
        Some(Self {
            kind: *Kind::ALL.get(usize::from((header.kind() & !LONG).checked_sub(FIRST_LETTER)?))?,
            long: header.kind() & LONG != 0,
            team,
            name: u64::from(tag) << 32 | u64::from(seq),
            value: header.remaining(),
            index: header.signature,
        })
    }
}

/// Announces a body.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub(super) struct Promise {
    pub len: u64,
    /// Counts the bodies from one peer, and may wrap.
    pub number: u32,
    /// Not zero if the body comes only when it is pulled.
    pub held: u32,
}
