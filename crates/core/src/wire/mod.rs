//! What engines say to each other, over any transport. All hosts of a job have one byte order.
//!
//! A header's kind tells three families apart: a piece of data, a [`Control`] message, or a [`Packet`].

mod control;
mod packet;
mod update;

pub(crate) use allhands_transport::Header as RawHeader;
use bytemuck::{Pod, Zeroable};

pub(crate) use self::control::{CallState, Control};
pub(crate) use self::packet::{Kind, LongRts, Packet};
pub use self::update::{Update, UpdateKind};

/// Changes whenever ranks of different builds could misunderstand each other.
pub(crate) const PROTOCOL: u32 = 3;

const DATA: u8 = 0;
/// The kinds from this one up are packets.
const FIRST_PACKET: u8 = 32;

/// Names one message of one call.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Pod, Zeroable)]
#[repr(C)]
pub(crate) struct Key {
    pub team: u64,
    /// The call's sequence number in its team.
    pub seq: u32,
    /// The low half of the segment's number, above the message's ordinal. It may wrap, since messages with
    /// equal keys are matched in order.
    pub tag: u32,
}

#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
#[repr(C, packed(4))]
pub(crate) struct Header {
    pub key: Key,
    /// The kind in the top byte, and a value below it. For data that is the bytes from this piece's start to the
    /// message's end, which lets one compare check both length and order.
    word: u64,
    /// A digest of the call that the data belongs to.
    pub signature: u32,
}

impl Header {
    #[inline(always)]
    fn encode(kind: u8, key: Key, value: usize, signature: u32) -> RawHeader {
        bytemuck::cast(Self { key, word: u64::from(kind) << 56 | value as u64 & u64::MAX >> 8, signature })
    }

    #[inline(always)]
    pub fn data(key: Key, signature: u32, remaining: usize) -> RawHeader {
        bytemuck::cast(Self { key, word: remaining as u64, signature })
    }

    #[inline(always)]
    pub fn read(raw: &RawHeader) -> Self {
        bytemuck::cast(*raw)
    }

    /// Compares field by field, so that a header that was just put together need not pass through memory.
    #[inline(always)]
    pub fn same(a: &RawHeader, b: &RawHeader) -> bool {
        let (a, b) = (Self::read(a), Self::read(b));
        ({ a.key }, { a.word }, a.signature) == ({ b.key }, { b.word }, b.signature)
    }

    #[inline(always)]
    fn kind(&self) -> u8 {
        (self.word >> 56) as u8
    }

    #[inline(always)]
    pub fn is_data(&self) -> bool {
        self.kind() == DATA
    }

    #[inline(always)]
    pub fn is_packet(&self) -> bool {
        self.kind() >= FIRST_PACKET
    }

    #[inline(always)]
    pub fn value(&self) -> usize {
        (self.word & (u64::MAX >> 8)) as usize
    }
}
