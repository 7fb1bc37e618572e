//! Turns a connection's bytes into messages. A frame is the engine's header, the payload's length, and the payload.
//!
//! Short frames are read together and delivered where they lie. The rest of a longer one is read straight into its
//! destination if the sink has one, and otherwise into a buffer that all connections reuse, so that it stays in the
//! cache.

use std::io::{self, ErrorKind, IoSliceMut, Read};

use allhands_transport::{HEADER, Header, Sink, copy_slice};
use bytemuck::{Pod, Zeroable};

/// The length of what precedes a payload.
pub(crate) const PREFIX: usize = HEADER + 4;
pub(crate) const MAX_PAYLOAD: usize = 256 << 10;
/// How much is read before the next frame's length is known. Copying this much costs about one system call.
const READ_AHEAD: usize = (16 << 10) + PREFIX;
/// How many unused staging buffers are kept.
const SPARE: usize = 8;

#[inline]
pub(crate) fn prefix(header: &Header, len: usize) -> [u8; PREFIX] {
    let mut prefix = [0; PREFIX];
    prefix[..HEADER].copy_from_slice(header);
    prefix[HEADER..].copy_from_slice(&(len as u32).to_le_bytes());
    prefix
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C, align(64))]
struct CacheLine([u8; 64]);

struct Buffer(Box<[CacheLine]>);

impl Buffer {
    fn new(len: usize) -> Self {
        Self(bytemuck::zeroed_slice_box(len.div_ceil(size_of::<CacheLine>())))
    }

    #[inline]
    fn bytes(&mut self) -> &mut [u8] {
        bytemuck::cast_slice_mut(&mut self.0)
    }
}

/// The memory that the readers of one transport share.
pub(crate) struct Buffers {
    ahead: Buffer,
    pub staging: Staging,
}

#[derive(Default)]
pub(crate) struct Staging {
    spare: Vec<Buffer>,
    /// How many payloads have needed none.
    pub direct_reads: u64,
}

impl Default for Buffers {
    fn default() -> Self {
        Self { ahead: Buffer::new(PREFIX + READ_AHEAD), staging: Staging::default() }
    }
}

/// A frame whose payload has not wholly come.
struct Partial {
    header: Header,
    len: usize,
    done: usize,
    /// Whether some of it has gone to the sink's destination.
    is_direct: bool,
    staged: Option<Buffer>,
}

impl Partial {
    /// Where the rest goes. The sink is asked each time, since its receive may be posted or cancelled meanwhile.
    fn rest<'a>(&'a mut self, source: u64, staging: &mut Staging, sink: &'a mut impl Sink) -> &'a mut [u8] {
        let is_cancelled = self.is_direct && self.staged.is_some();
        if !is_cancelled && let Some(destination) = sink.destination(source, &self.header, self.len) {
            if let Some(mut staged) = self.staged.take() {
                copy_slice(&staged.bytes()[..self.done], destination);
                staging.recycle(staged);
            }
            self.is_direct = true;
            return &mut destination[self.done..self.len];
        }
        let fresh = || staging.spare.pop().unwrap_or_else(|| Buffer::new(MAX_PAYLOAD));
        &mut self.staged.get_or_insert_with(fresh).bytes()[self.done..self.len]
    }
}

impl Staging {
    fn recycle(&mut self, buffer: Buffer) {
        if self.spare.len() < SPARE {
            self.spare.push(buffer);
        }
    }
}

pub(crate) struct Reader {
    source: u64,
    /// The start of the next frame, and how much of it has come.
    prefix: ([u8; PREFIX], usize),
    partial: Option<Partial>,
}

impl Reader {
    pub fn new(source: u64) -> Self {
        Self { source, prefix: ([0; PREFIX], 0), partial: None }
    }

    /// Reads what has come, and returns whether there was anything. It stops after a long frame, so that the engine
    /// can post the receive for the next. The end of the stream is an error.
    #[inline]
    pub fn read(
        &mut self,
        mut stream: impl Read,
        buffers: &mut Buffers,
        sink: &mut impl Sink,
    ) -> io::Result<bool> {
        let Buffers { ahead, staging } = buffers;
        let mut moved = false;
        if self.partial.is_none() {
            // This offset aligns the first payload to a cache line.
            let ahead = &mut ahead.bytes()[PREFIX..][..READ_AHEAD];
            let Some(count) = available(stream.read(ahead))? else { return Ok(false) };
            self.consume(&ahead[..count], staging, sink)?;
            if count < READ_AHEAD {
                return Ok(true);
            }
            moved = true;
        }
        let Some(partial) = &mut self.partial else { return Ok(moved) };
        let (mut next, missing) = ([0; PREFIX], partial.len - partial.done);
        let mut parts = [partial.rest(self.source, staging, sink), &mut next].map(IoSliceMut::new);
        let Some(count) = available(stream.read_vectored(&mut parts))? else { return Ok(moved) };
        self.advance(count.min(missing), staging, sink);
        self.consume(&next[..count.saturating_sub(missing)], staging, sink)?;
        Ok(true)
    }

    fn consume(&mut self, mut bytes: &[u8], staging: &mut Staging, sink: &mut impl Sink) -> io::Result<()> {
        while !bytes.is_empty() {
            let (prefix, have) = &mut self.prefix;
            let start;
            (start, bytes) = bytes.split_at(bytes.len().min(PREFIX - *have));
            prefix[*have..][..start.len()].copy_from_slice(start);
            *have = (*have + start.len()) % PREFIX;
            if *have != 0 {
                break;
            }
            let header: Header = std::array::from_fn(|index| prefix[index]);
            let len = u32::from_le_bytes(std::array::from_fn(|index| prefix[HEADER + index])) as usize;
            if len > MAX_PAYLOAD {
                return Err(io::Error::other(format!("it sent a frame of {len} bytes, which no rank does")));
            }
            if let Some((payload, rest)) = bytes.split_at_checked(len) {
                sink.message(self.source, &header, payload);
                bytes = rest;
                continue;
            }
            let partial =
                self.partial.insert(Partial { header, len, done: 0, is_direct: false, staged: None });
            if !bytes.is_empty() {
                copy_slice(bytes, partial.rest(self.source, staging, sink));
                partial.done = bytes.len();
            }
            break;
        }
        Ok(())
    }

    /// Notes that more of the payload has come, and delivers it once it is whole.
    fn advance(&mut self, count: usize, staging: &mut Staging, sink: &mut impl Sink) {
        let is_whole = |partial: &mut Partial| {
            partial.done += count;
            partial.done == partial.len
        };
        let Some(Partial { header, len, is_direct, mut staged, .. }) = self.partial.take_if(is_whole) else {
            return;
        };
        match &mut staged {
            Some(buffer) if !is_direct => sink.message(self.source, &header, &buffer.bytes()[..len]),
            _ => sink.delivered(self.source, &header, len),
        }
        match staged {
            Some(buffer) => staging.recycle(buffer),
            None => staging.direct_reads += 1,
        }
    }
}

/// The count of a read, or `None` if it would have blocked.
#[inline]
pub(crate) fn available(outcome: io::Result<usize>) -> io::Result<Option<usize>> {
    match outcome {
        Ok(0) => Err(io::Error::new(ErrorKind::UnexpectedEof, "the connection was closed")),
        Ok(count) => Ok(Some(count)),
        Err(cause) if cause.kind() == ErrorKind::WouldBlock => Ok(None),
        Err(cause) => Err(cause),
    }
}
