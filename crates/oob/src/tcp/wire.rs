//! The messages of the rendezvous.
//!
//! A frame is a length (four bytes, little-endian like all numbers here) and a body: one tag byte and the
//! message's fields. The server speaks first, so a rank never sends a byte to a service of another kind.
//!
//! ```text
//! server: Challenge          Admitted | Refused   RootJoined        Gathered | Failed ...
//! rank:              Hello                                  Piece                     ...
//! ```

use std::io::{self, Read};
use std::iter;

const MAGIC: [u8; 8] = *b"allhands";
pub const VERSION: u16 = 1;

/// The bytes of a frame before its body.
pub const HEADER: usize = 4;
/// The longest body that is read from an unauthenticated connection.
pub const MAX_HANDSHAKE: usize = 128;
/// The longest body of a `Failed`.
pub const MAX_FAILURE: usize = 4096;
/// The most that one rank may give to an allgather.
pub const MAX_PIECE: usize = 1 << 20;
/// The most that all ranks together may give to an allgather.
pub const MAX_GATHERED: usize = 1 << 30;
pub const MAX_RANKS: usize = 1 << 24;
/// The channel whose members are the launchers of a job's hosts.
pub const LAUNCHERS: u64 = u64::MAX;

pub type Nonce = [u8; 16];
pub type Proof = [u8; 32];

#[derive(Clone, Debug, PartialEq)]
pub enum Message {
    /// `job` tells apart servers that could hold the same port. The layout is the same in all versions.
    Challenge {
        version: u16,
        job: u64,
        nonce: Nonce,
    },
    Hello {
        slot: Slot,
        nonce: Nonce,
        proof: Proof,
    },
    Admitted {
        proof: Proof,
    },
    /// The proof in `Hello` was wrong.
    Refused,
    /// Rank 0 has joined this channel, so a server in its process stays for as long as it does.
    RootJoined,
    Piece(Vec<u8>),
    Gathered(Vec<u8>),
    Failed(Fault, String),
    /// A rank tells `allhands run` that it has lost these ranks. It may come at any time, and has no answer.
    Report(Loss, Vec<u32>),
    /// On the channel [`LAUNCHERS`], after its allgather: data for host 0's launcher, or from it.
    Notice(Vec<u8>),
    /// Tells host 0's launcher that the connection of this host's has ended.
    Left(u32),
    /// Before a `Piece`: this rank can exchange the result with others of its host, by the next four messages.
    CanShare,
    /// Before a `Gathered`: keep a copy for the other ranks of this host, and answer with `Stored`.
    Store,
    /// Where the copy is, if it could be made.
    Stored(Option<Location>),
    /// In place of a `Gathered`: read the result there, and answer with `Fetched`.
    Fetch(Location),
    /// Whether that worked. If not, `Gathered` follows.
    Fetched(bool),
}

/// An open file of another process on the same host.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Location {
    pub pid: u32,
    pub fd: u32,
    /// The random part of the file's name.
    pub name: Nonce,
}

impl Location {
    fn to_bytes(self) -> Vec<u8> {
        [&self.pid.to_le_bytes()[..], &self.fd.to_le_bytes(), &self.name].concat()
    }

    fn parse(fields: &mut Fields) -> Option<Location> {
        let (pid, fd) = (u32::from_le_bytes(fields.take()?), u32::from_le_bytes(fields.take()?));
        Some(Location { pid, fd, name: fields.take()? })
    }
}

/// How a rank has lost another.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Loss {
    /// An operation failed because the other rank had died or left.
    Failed = 0,
    /// A shrink left the other rank out.
    Excluded = 1,
}

/// The channel and rank that a connection asks for.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Slot {
    pub channel: u64,
    pub rank: u32,
    pub size: u32,
    /// How long the rank waits for the others in all, and how much of that is left.
    pub timeout_ms: u64,
    pub remaining_ms: u64,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Fault {
    Lost = 0,
    Late = 1,
    Mismatch = 2,
    Exhausted = 3,
}

impl Slot {
    pub fn to_bytes(self) -> Vec<u8> {
        let Slot { channel, rank, size, timeout_ms, remaining_ms } = self;
        let numbers = [channel, u64::from(rank) | u64::from(size) << 32, timeout_ms, remaining_ms];
        numbers.map(u64::to_le_bytes).concat()
    }

    fn parse(fields: &mut Fields) -> Option<Slot> {
        let slot = Slot {
            channel: u64::from_le_bytes(fields.take()?),
            rank: u32::from_le_bytes(fields.take()?),
            size: u32::from_le_bytes(fields.take()?),
            timeout_ms: u64::from_le_bytes(fields.take()?),
            remaining_ms: u64::from_le_bytes(fields.take()?),
        };
        (slot.rank < slot.size && slot.size as usize <= MAX_RANKS).then_some(slot)
    }
}

impl Message {
    /// The whole frame.
    pub fn to_frame(&self) -> Vec<u8> {
        let frame = |tag: u8, fields: &[&[u8]]| {
            let length = 1 + fields.iter().map(|field| field.len()).sum::<usize>();
            [&[&(length as u32).to_le_bytes()[..], &[tag]], fields].concat().concat()
        };
        match self {
            Message::Challenge { version, job, nonce } => {
                frame(1, &[&MAGIC, &version.to_le_bytes(), &job.to_le_bytes(), nonce])
            }
            Message::Hello { slot, nonce, proof } => frame(2, &[&slot.to_bytes(), nonce, proof]),
            Message::Admitted { proof } => frame(3, &[proof]),
            Message::Refused => frame(4, &[]),
            Message::RootJoined => frame(5, &[]),
            Message::Piece(data) => frame(6, &[data]),
            Message::Gathered(data) => frame(7, &[data]),
            Message::Failed(fault, text) => frame(8, &[&[*fault as u8], text.as_bytes()]),
            Message::CanShare => frame(12, &[]),
            Message::Store => frame(13, &[]),
            Message::Stored(location) => frame(14, &[&location.map(Location::to_bytes).unwrap_or_default()]),
            Message::Fetch(location) => frame(15, &[&location.to_bytes()]),
            Message::Fetched(worked) => frame(16, &[&[u8::from(*worked)]]),
            Message::Notice(data) => frame(10, &[data]),
            Message::Left(host) => frame(11, &[&host.to_le_bytes()]),
            Message::Report(loss, ranks) => {
                frame(9, &[&[*loss as u8], &Vec::from_iter(ranks.iter().flat_map(|rank| rank.to_le_bytes()))])
            }
        }
    }

    /// Reads a frame's body. Returns `None` if it is no message.
    pub fn parse(body: &[u8]) -> Option<Message> {
        let mut fields = Fields(body);
        let message = match fields.take()? {
            [1] if fields.take()? == MAGIC => Message::Challenge {
                version: u16::from_le_bytes(fields.take()?),
                job: u64::from_le_bytes(fields.take()?),
                nonce: fields.take()?,
            },
            [2] => Message::Hello {
                slot: Slot::parse(&mut fields)?,
                nonce: fields.take()?,
                proof: fields.take()?,
            },
            [3] => Message::Admitted { proof: fields.take()? },
            [4] => Message::Refused,
            [5] => Message::RootJoined,
            [6] => Message::Piece(fields.rest()),
            [7] => Message::Gathered(fields.rest()),
            [8] => {
                let faults = [Fault::Lost, Fault::Late, Fault::Mismatch, Fault::Exhausted];
                let fault = *faults.get(usize::from(u8::from_le_bytes(fields.take()?)))?;
                // The text ends up on the user's terminal.
                let text = String::from_utf8(fields.rest()).ok().filter(|t| !t.contains(char::is_control))?;
                Message::Failed(fault, text)
            }
            [9] => {
                let loss =
                    *[Loss::Failed, Loss::Excluded].get(usize::from(u8::from_le_bytes(fields.take()?)))?;
                Message::Report(loss, iter::from_fn(|| fields.take().map(u32::from_le_bytes)).collect())
            }
            [10] => Message::Notice(fields.rest()),
            [11] => Message::Left(u32::from_le_bytes(fields.take()?)),
            [12] => Message::CanShare,
            [13] => Message::Store,
            [14] if fields.0.is_empty() => Message::Stored(None),
            [14] => Message::Stored(Some(Location::parse(&mut fields)?)),
            [15] => Message::Fetch(Location::parse(&mut fields)?),
            [16] => Message::Fetched(*[false, true].get(usize::from(u8::from_le_bytes(fields.take()?)))?),
            _ => return None,
        };
        fields.0.is_empty().then_some(message)
    }
}

struct Fields<'a>(&'a [u8]);

impl Fields<'_> {
    fn take<const N: usize>(&mut self) -> Option<[u8; N]> {
        let (field, rest) = self.0.split_first_chunk()?;
        self.0 = rest;
        Some(*field)
    }

    fn rest(&mut self) -> Vec<u8> {
        std::mem::take(&mut self.0).to_vec()
    }
}

/// Assembles messages from a byte stream that may stall anywhere.
#[derive(Default)]
pub struct Reader {
    frame: Vec<u8>,
}

impl Reader {
    /// Returns the next message, or `None` if `source` would block first.
    ///
    /// Reads no further than the message's end, and refuses a body over `limit` bytes before reading it.
    /// Memory grows with what has arrived, not with what the header announces.
    pub fn next(&mut self, source: &mut impl Read, limit: usize) -> io::Result<Option<Message>> {
        let garbled =
            || io::Error::new(io::ErrorKind::InvalidData, "it does not speak the rendezvous protocol");
        loop {
            let announced = self.frame.first_chunk().map(|header| u32::from_le_bytes(*header) as usize);
            let length = announced.unwrap_or(0);
            if length > limit {
                return Err(garbled());
            }
            let missing = HEADER + length - self.frame.len();
            if missing == 0 {
                let frame = std::mem::take(&mut self.frame);
                return Message::parse(&frame[HEADER..]).map(Some).ok_or_else(garbled);
            }
            match source.take(missing as u64).read_to_end(&mut self.frame) {
                Ok(read) if read == missing => {}
                Ok(_) => {
                    return Err(io::Error::new(io::ErrorKind::UnexpectedEof, "it closed the connection"));
                }
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => return Ok(None),
                Err(error) => return Err(error),
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::collection::vec;
    use proptest::prelude::*;

    use super::*;

    fn message() -> impl Strategy<Value = Message> {
        let slot = (any::<[u64; 3]>(), 0..1000u32, 1..1000u32).prop_map(|([channel, a, b], rank, more)| {
            Slot { channel, rank, size: rank + more, timeout_ms: a, remaining_ms: b }
        });
        let fault = prop::sample::select(&[Fault::Lost, Fault::Late, Fault::Mismatch, Fault::Exhausted][..]);
        let location = || any::<(u32, u32, Nonce)>().prop_map(|(pid, fd, name)| Location { pid, fd, name });
        prop_oneof![
            Just(Message::CanShare),
            Just(Message::Store),
            prop::option::of(location()).prop_map(Message::Stored),
            location().prop_map(Message::Fetch),
            any::<bool>().prop_map(Message::Fetched),
            any::<(u16, u64, Nonce)>().prop_map(|(version, job, nonce)| Message::Challenge {
                version,
                job,
                nonce
            }),
            (slot, any::<(Nonce, Proof)>()).prop_map(|(slot, (nonce, proof))| Message::Hello {
                slot,
                nonce,
                proof
            }),
            any::<Proof>().prop_map(|proof| Message::Admitted { proof }),
            Just(Message::Refused),
            any::<Vec<u8>>().prop_map(Message::Notice),
            any::<u32>().prop_map(Message::Left),
            (prop::sample::select(&[Loss::Failed, Loss::Excluded][..]), any::<Vec<u32>>())
                .prop_map(|(loss, ranks)| Message::Report(loss, ranks)),
            Just(Message::RootJoined),
            any::<Vec<u8>>().prop_map(Message::Piece),
            any::<Vec<u8>>().prop_map(Message::Gathered),
            (fault, "[ -~]{0,40}").prop_map(|(fault, text)| Message::Failed(fault, text)),
        ]
    }

    /// A stream that stalls after every `burst` bytes.
    struct Stalling<'a> {
        bytes: &'a [u8],
        burst: usize,
        allowance: usize,
    }

    impl Read for Stalling<'_> {
        fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
            if self.allowance == 0 {
                self.allowance = self.burst;
                return Err(io::ErrorKind::WouldBlock.into());
            }
            let read = (&mut self.bytes).take(self.allowance as u64).read(buffer)?;
            self.allowance -= read;
            Ok(read)
        }
    }

    proptest! {
        #[test]
        fn messages_survive_any_fragmentation(messages in vec(message(), 0..8), burst in 1..100usize) {
            let bytes: Vec<u8> = messages.iter().flat_map(Message::to_frame).collect();
            let mut stream = Stalling { bytes: &bytes, burst, allowance: 0 };
            let (mut reader, mut read) = (Reader::default(), Vec::new());
            while let Ok(message) = reader.next(&mut stream, MAX_FAILURE) {
                read.extend(message);
            }
            prop_assert_eq!(read, messages);
        }

        #[test]
        fn a_damaged_body_is_refused_or_means_exactly_its_bytes(
            message in message(), at: prop::sample::Index, byte: u8, cut in 0..3usize, extra in vec(any::<u8>(), 0..2),
        ) {
            let mut body = message.to_frame().split_off(HEADER);
            *at.get_mut(&mut body) = byte;
            body.truncate(body.len().saturating_sub(cut));
            body.extend(extra);
            if let Some(parsed) = Message::parse(&body) {
                prop_assert_eq!(&parsed.to_frame()[HEADER..], body);
            }
        }

        #[test]
        fn a_long_body_is_refused_unread(length in MAX_HANDSHAKE as u32 + 1.., body in vec(any::<u8>(), 0..300)) {
            let bytes = [&length.to_le_bytes()[..], &body].concat();
            let mut stream = &bytes[..];
            let error = Reader::default().next(&mut stream, MAX_HANDSHAKE).unwrap_err();
            prop_assert_eq!((error.kind(), stream.len()), (io::ErrorKind::InvalidData, body.len()));
        }
    }
}
