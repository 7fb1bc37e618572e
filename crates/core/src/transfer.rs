//! A point-to-point or one-sided operation as the engine takes it, and how errors and logs describe it.

use std::fmt;

use allhands_algorithms::{Collective, Extents};

use crate::buffer::{RawBuf, RawBufMut, RawCell, RawGrow};
use crate::rma::{Access, AccessKind, AllreduceArgs, Remote};

/// Where a message came from, and its size.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Status {
    /// The sender's rank.
    pub source: usize,
    /// The tag.
    pub tag: u64,
    /// The length in bytes.
    pub bytes: usize,
}

/// A tagged message, or an active one, whose `tag` is the handler's id.
#[derive(Clone, Copy)]
pub(crate) struct SendArgs {
    pub to: usize,
    pub tag: u64,
    /// Only an active message has one, though it may be empty.
    pub header: Option<RawBuf<'static>>,
    pub data: RawBuf<'static>,
    /// Whether it ends only after a receive has matched it.
    pub synchronous: bool,
}

#[derive(Clone, Copy)]
pub(crate) enum Destination {
    /// This is a probe, and the message stays.
    Nowhere,
    Buffer(RawBufMut),
    Growing(RawGrow),
}

#[derive(Clone, Copy)]
pub(crate) struct RecvArgs {
    pub from: Option<usize>,
    pub tag: Option<u64>,
    pub into: Destination,
    /// The message's length must be a multiple of this.
    pub element: usize,
    pub status: RawCell<Status>,
}

/// A [`crate::Transfer`] whose pointers are known to be valid.
#[derive(Clone, Copy)]
pub(crate) enum TransferArgs<'a> {
    Send(SendArgs),
    Receive(RecvArgs),
    SendReceive(SendArgs, RecvArgs),
    Access(Access<'a>),
    Flush(Option<usize>),
    Nothing,
    Alltoall { collective: Collective, window: &'a [Remote], input: RawBuf<'static>, extents: Extents<'a> },
    Allreduce(AllreduceArgs<'a>),
}

/// What errors and logs say of a transfer.
#[derive(Clone, Copy, Default)]
pub(crate) struct Summary {
    name: &'static str,
    rank: Option<(&'static str, usize)>,
    number: Option<(&'static str, u64)>,
}

impl Summary {
    pub const PUT: &str = "put";
    pub const GET: &str = "get";
    const ATOMIC: &str = "atomic";
    const FLUSH: &str = "flush";

    pub fn named(name: &'static str) -> Self {
        Self { name, ..Self::default() }
    }

    /// Whether it ends without any call by its target.
    pub fn is_one_sided(&self) -> bool {
        matches!(self.name, Self::PUT | Self::GET | Self::ATOMIC | Self::FLUSH)
    }
}

impl fmt::Display for Summary {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let rank = self.rank.map(|(role, rank)| format!("{role} rank {rank}"));
        let number = self.number.map(|(meaning, number)| format!("{meaning} {number}"));
        write!(f, "{}({})", self.name, rank.into_iter().chain(number).collect::<Vec<_>>().join(", "))
    }
}

impl TransferArgs<'_> {
    /// Where a message's data and its receive's buffer begin, or null. `None` for remote access.
    pub fn addresses(&self) -> Option<[*const u8; 2]> {
        let buffer = |receive: &RecvArgs| match receive.into {
            Destination::Buffer(buffer) => buffer.as_const(),
            Destination::Nowhere | Destination::Growing(_) => RawBuf::EMPTY,
        };
        let buffers = match self {
            Self::Send(send) => [send.data, RawBuf::EMPTY],
            Self::Receive(receive) => [RawBuf::EMPTY, buffer(receive)],
            Self::SendReceive(send, receive) => [send.data, buffer(receive)],
            Self::Access(_) | Self::Alltoall { .. } | Self::Allreduce(_) => return None,
            Self::Flush(_) | Self::Nothing => [RawBuf::EMPTY; 2],
        };
        Some(buffers.map(crate::staging::address_of))
    }

    #[inline(always)]
    pub fn summary(&self) -> Summary {
        let sent = |it: &SendArgs, meaning| (Some(("to", it.to)), Some((meaning, it.tag)));
        let (name, (rank, number)) = match self {
            Self::Send(send) if send.header.is_some() => ("send_active", sent(send, "id")),
            Self::Send(send) if send.synchronous => ("ssend", sent(send, "tag")),
            Self::Send(send) => ("send", sent(send, "tag")),
            Self::SendReceive(send, _) => ("sendrecv", sent(send, "tag")),
            Self::Receive(RecvArgs { from, tag, into, .. }) => (
                if matches!(into, Destination::Nowhere) { "probe" } else { "recv" },
                (from.map(|rank| ("from", rank)), tag.map(|tag| ("tag", tag))),
            ),
            Self::Access(Access { remote, offset, kind }) => {
                let (name, role) = match kind {
                    AccessKind::Put { .. } => (Summary::PUT, "to"),
                    AccessKind::Get(_) | AccessKind::Fetch { .. } => (Summary::GET, "from"),
                    AccessKind::Atomic(..) => (Summary::ATOMIC, "at"),
                };
                (name, (Some((role, remote.rank())), Some(("byte", *offset as u64))))
            }
            Self::Nothing => ("shift", (None, None)),
            Self::Flush(rank) => (Summary::FLUSH, (rank.map(|rank| ("to", rank)), None)),
            Self::Alltoall { collective, .. } => (collective.name(), (None, None)),
            Self::Allreduce(_) => (Collective::Allreduce.name(), (None, None)),
        };
        Summary { name, rank, number }
    }
}
