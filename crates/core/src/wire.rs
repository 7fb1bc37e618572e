//! What engines say to each other, over either transport. All hosts of a job have one byte order.

use bytemuck::{Pod, Zeroable};

use crate::call::Call;
use crate::error::{Failure, FailureKind};

/// Changes whenever ranks of different builds could misunderstand each other.
pub(crate) const PROTOCOL: u32 = 2;

/// The longest text of a failure on the wire.
const MAX_TEXT: usize = 2000;

/// Names one message of one call.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Pod, Zeroable)]
#[repr(C)]
pub(crate) struct Key {
    pub team: u64,
    /// The call's number in its team.
    pub seq: u32,
    /// The low half of the segment's number, above the message's ordinal. It may wrap, since messages with
    /// equal keys are matched in order.
    pub tag: u32,
}

#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
#[repr(C, packed(4))]
pub(crate) struct Header {
    pub key: Key,
    /// The kind in the top byte. Below it, for data, the bytes from this piece's start to the message's end,
    /// which lets one compare check both length and order.
    word: u64,
    pub signature: u32,
}

pub(crate) type RawHeader = allhands_tl_shm::Header;

const DATA: u8 = 0;
const CREDIT: u8 = 1;
const ASK: u8 = 2;
const GRANT: u8 = 3;
const PROBE: u8 = 4;
const STATUS: u8 = 5;
const REVOKE: u8 = 6;
const GOODBYE: u8 = 7;
const FAREWELL: u8 = 8;
const ACCORD: u8 = 9;
const REBUFF: u8 = 10;
const FENCE: u8 = 11;
/// The kinds from this one up are the post's.
pub(crate) const FIRST_LETTER: u8 = 32;

impl Header {
    #[inline(always)]
    pub fn letter(kind: u8, key: Key, value: usize, signature: u32) -> RawHeader {
        bytemuck::cast(Self { key, word: u64::from(kind) << 56 | value as u64 & u64::MAX >> 8, signature })
    }

    #[inline(always)]
    pub fn kind(&self) -> u8 {
        (self.word >> 56) as u8
    }

    #[inline(always)]
    pub fn is_letter(&self) -> bool {
        self.kind() >= FIRST_LETTER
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
    pub fn is_data(&self) -> bool {
        self.kind() == DATA
    }

    #[inline(always)]
    pub fn remaining(&self) -> usize {
        (self.word & (u64::MAX >> 8)) as usize
    }
}

/// How far a rank is with a call.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Stand {
    NoTeam,
    NotPosted,
    Running,
    Finished,
    /// It is closing, and will never make the call.
    Closing,
    /// It dropped the team too long ago to remember its calls.
    Dropped,
}

impl Stand {
    pub const ALL: [Self; 6] =
        [Self::NoTeam, Self::NotPosted, Self::Running, Self::Finished, Self::Closing, Self::Dropped];
}

/// A message for the engine itself.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum Control {
    /// The receiver has consumed this much, so the sender may send as much again.
    Credit(usize),
    /// The sender is out of credit for this message.
    Ask(Key),
    /// The receiver waits for this very message, so it needs no credit.
    Grant(Key),
    /// This call is stuck, or (`certain`) has met a message of another call: what do you have under its number?
    /// The key's tag is the sender's rank.
    Probe { key: Key, call: Call, certain: bool },
    /// The answer to a probe that found nothing wrong, with the latest call on the team.
    Status { key: Key, stand: Stand, latest: Option<Call> },
    /// The team has failed.
    Revoke { team: u64, failure: Failure },
    /// The sender closes, and has sent all its data. `abrupt` if it will not come to the closing barrier.
    Goodbye { abrupt: bool },
    /// All up to the goodbye has arrived.
    Farewell,
    /// The sender could not reach the receiver, and has given up on it for good.
    Rebuff,
    /// A message of the team's agreement `key.seq`, from its rank `key.tag`.
    Accord { key: Key, body: Vec<u8> },
    /// One of a pair, of which the other takes the other lane. What [vouches for data](Self::vouches_for_data)
    /// behind the data lane's waits for the service lane's, and so for the set-up data ahead of that.
    Fence { service: bool },
}

impl Control {
    /// Whether it must stay in order with the data.
    pub fn follows_data(&self) -> bool {
        !matches!(
            self,
            Self::Probe { .. } | Self::Revoke { .. } | Self::Accord { .. } | Self::Fence { service: true }
        )
    }

    /// Whether its receiver concludes that data which has not come never will.
    pub fn vouches_for_data(&self) -> bool {
        matches!(self, Self::Status { .. } | Self::Goodbye { .. })
    }

    pub fn encode(&self) -> (RawHeader, &[u8]) {
        let none = Key::default();
        let (kind, key, value, payload): (u8, Key, usize, &[u8]) = match self {
            Self::Credit(bytes) => (CREDIT, none, *bytes, &[]),
            Self::Ask(key) => (ASK, *key, 0, &[]),
            Self::Grant(key) => (GRANT, *key, 0, &[]),
            Self::Probe { key, call, certain } => {
                (PROBE, *key, usize::from(*certain), bytemuck::bytes_of(call))
            }
            Self::Status { key, stand, latest } => {
                (STATUS, *key, *stand as usize, bytemuck::cast_slice(latest.as_slice()))
            }
            Self::Revoke { team, failure: Failure { kind, rank, text } } => {
                let key = Key { team: *team, seq: 0, tag: *rank };
                (REVOKE, key, *kind as usize, &text.as_bytes()[..text.len().min(MAX_TEXT)])
            }
            Self::Goodbye { abrupt } => (GOODBYE, none, usize::from(*abrupt), &[]),
            Self::Farewell => (FAREWELL, none, 0, &[]),
            Self::Rebuff => (REBUFF, none, 0, &[]),
            Self::Accord { key, body } => (ACCORD, *key, 0, body),
            Self::Fence { service } => (FENCE, none, usize::from(*service), &[]),
        };
        (bytemuck::cast(Header { key, word: u64::from(kind) << 56 | value as u64, signature: 0 }), payload)
    }

    /// `None` for anything that `encode` does not write.
    pub fn decode(header: &Header, payload: &[u8]) -> Option<Self> {
        let (key, value) = (header.key, header.remaining());
        let call = || bytemuck::try_pod_read_unaligned::<Call>(payload).ok();
        Some(match (header.word >> 56) as u8 {
            CREDIT => Self::Credit(value),
            ASK => Self::Ask(key),
            GRANT => Self::Grant(key),
            PROBE => Self::Probe { key, call: call()?, certain: value != 0 },
            STATUS => {
                let stand = *Stand::ALL.get(value)?;
                Self::Status { key, stand, latest: call() }
            }
            REVOKE => {
                let text = String::from_utf8_lossy(payload).into_owned();
                Self::Revoke { team: key.team, failure: FailureKind::ALL.get(value)?.of(key.tag, text) }
            }
            GOODBYE => Self::Goodbye { abrupt: value != 0 },
            FAREWELL => Self::Farewell,
            REBUFF => Self::Rebuff,
            ACCORD => Self::Accord { key, body: payload.to_vec() },
            FENCE => Self::Fence { service: value != 0 },
            _ => return None,
        })
    }
}
