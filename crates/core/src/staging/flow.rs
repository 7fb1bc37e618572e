//! One message that leaves or enters a device buffer through a few chunks, whatever its length. The copy of one chunk
//! overlaps the transfer of another.

use std::cell::RefCell;
use std::collections::VecDeque;

use allhands_cuda::{self as cuda, Chunk, Copies, Device, Direction, Piece};

use crate::buffer::{RawBuf, RawBufMut};
use crate::channel::{Channel, Consumer, LastPiece, Receive, Send, Step};
use crate::fabric::Fabric;

/// The chunks of one message.
const CHUNKS: usize = 3;
/// The most pieces that a message sends in one turn.
const PIECES_PER_TURN: usize = 8;
/// How much of a local rendezvous is read at once. It should still be in the cache when it is copied to a chunk.
const READ_SIZE: usize = 128 << 10;

/// Bytes in host memory, or else in a device's, where only the driver may touch them.
#[derive(Clone, Copy)]
pub(crate) struct Place {
    pub bytes: RawBuf<'static>,
    pub device: Option<&'static Device>,
}

impl Place {
    /// From this size on, a copy runs at nearly the speed of the bus.
    pub const LARGEST_CHUNK: usize = 1 << 20;

    pub fn new(bytes: RawBuf<'static>, device: Option<&'static Device>) -> Self {
        Self { bytes, device: device.filter(|_| !bytes.is_empty()) }
    }

    fn start(self) -> *mut u8 {
        self.bytes.as_ptr().cast_mut().cast()
    }

    /// Starts to copy the bytes to a buffer that is as long, in host memory or else in that device's.
    pub fn copy_to(self, into: RawBufMut, device: Option<&'static Device>) -> cuda::Result<Copies> {
        let (device, direction) = match (device, self.device) {
            (Some(device), _) => (device, Direction::ToDevice),
            (None, Some(device)) => (device, Direction::ToHost),
            (None, None) => {
                into.copy_from(self.bytes);
                return Ok(Copies::default());
            }
        };
        let (into, len) = (into.slice(0, self.bytes.len()).as_ptr(), self.bytes.len());
        // SAFETY: both are valid for `len` bytes until their operation ends, which drops the copies first.
        unsafe {
            device.copy(direction, (into != self.start()).then_some((into, self.start().cast_const(), len)))
        }
    }

    /// A copy of the bytes behind `header`, for which it waits. `None` if there is no memory for it.
    pub fn read_after(self, header: &[u8]) -> cuda::Result<Option<Vec<u8>>> {
        let Ok(mut all) = bytemuck::try_zeroed_vec(header.len() + self.bytes.len()) else { return Ok(None) };
        let (front, back) = all.split_at_mut(header.len());
        front.copy_from_slice(header);
        // SAFETY: the vector is not touched until the copy has ended.
        self.copy_to(unsafe { RawBufMut::new(back) }, None)?.wait()?;
        Ok(Some(all))
    }

    /// Starts to copy between a chunk and as many bytes from `offset` on.
    fn exchange(self, chunk: &mut Chunk, direction: Direction, offset: usize) -> cuda::Result {
        let len = self.bytes.slice(offset, chunk.bytes().len()).len();
        // SAFETY: the piece lies in the buffer, which is valid until its operation ends, and that drops the chunk
        // first. Only `Inbound` copies to the buffer, and it was made from a writable one.
        unsafe { chunk.copy(direction, self.start(), &[Piece { in_buffer: offset, in_chunk: 0, len }]) }
    }
}

/// The data of a send.
pub(crate) struct Outbound {
    from: Place,
    chunk_size: usize,
    /// How many bytes have been copied or are being copied, and how many have been given to the send.
    loaded: usize,
    given: usize,
    loading: VecDeque<Chunk>,
    sending: Option<Chunk>,
}

impl Outbound {
    pub fn new(from: Place, chunk_size: usize) -> Self {
        Self { from, chunk_size, loaded: 0, given: 0, loading: VecDeque::new(), sending: None }
    }

    /// As [`Send::advance`], for a send that was made with these bytes. Stop that before this is dropped.
    pub fn advance(&mut self, send: &mut Send, channel: &mut Channel, fabric: &mut Fabric) -> Step<bool> {
        let len = self.from.bytes.len();
        for _ in 0..PIECES_PER_TURN {
            if let (Some(device), None) = (self.from.device, &self.sending) {
                while self.loading.len() < CHUNKS && self.loaded < len {
                    let mut chunk = Chunk::new(device, self.chunk_size.min(len - self.loaded))?;
                    self.from.exchange(&mut chunk, Direction::ToHost, self.loaded)?;
                    self.loaded += chunk.bytes().len();
                    self.loading.push_back(chunk);
                }
                if !channel.poll_copies(&mut self.loading[0].copies)? {
                    break;
                }
                let window = self.loading[0].bytes();
                (self.sending, self.given) = (self.loading.pop_front(), self.given + window.len());
                // SAFETY: the chunk is filled, and is kept until the send has finished with it or has been stopped.
                send.continue_with(unsafe { RawBuf::new(window) }, len - self.given);
            }
            if send.advance(channel, fabric, &mut LastPiece::default())? {
                if self.sending.take().is_none() || self.given == len {
                    return Ok(true);
                }
            } else if send.blocked.is_some() || send.is_rendezvous() {
                break;
            }
        }
        Ok(false)
    }
}

/// The buffer of a receive.
pub(crate) struct Inbound {
    into: RawBufMut,
    device: Option<&'static Device>,
    chunk_size: usize,
    /// The chunks that are being copied, oldest first, and then the one that is being filled.
    chunks: RefCell<VecDeque<Chunk>>,
}

impl Inbound {
    pub fn new(into: RawBufMut, device: Option<&'static Device>, chunk_size: usize) -> Self {
        Self { into, device, chunk_size, chunks: RefCell::default() }
    }

    pub fn place(&self) -> Place {
        Place::new(self.into.as_const(), self.device)
    }

    /// As [`Receive::advance`]. No transport delivers to this consumer, since it calls the driver.
    pub fn advance(&self, receive: &mut Receive, channel: &mut Channel, fabric: &mut Fabric) -> Step<bool> {
        receive.advance(channel, fabric, self)
    }

    /// Once the message is whole: whether all of it is in the buffer.
    pub fn is_in_buffer(&mut self, channel: &mut Channel) -> Step<bool> {
        let chunks = self.chunks.get_mut();
        while let Some(chunk) = chunks.front_mut() {
            if !channel.poll_copies(&mut chunk.copies)? {
                return Ok(false);
            }
            chunks.pop_front();
        }
        Ok(true)
    }

    /// Waits for its copies, and frees its chunks.
    pub fn release(&mut self) {
        self.chunks.get_mut().clear();
    }
}

impl Consumer for Inbound {
    fn destination(&self) -> Option<RawBufMut> {
        self.place().device.is_none().then_some(self.into)
    }

    fn read_size(&self) -> usize {
        READ_SIZE
    }

    /// A receive cannot refuse a piece. So if all chunks are in use, this waits for one copy on our own stream.
    fn consume(&self, mut offset: usize, mut piece: &[u8]) -> Step<()> {
        let Some(device) = self.place().device else { return self.into.consume(offset, piece) };
        let mut chunks = self.chunks.borrow_mut();
        while !piece.is_empty() {
            let filled = offset % self.chunk_size;
            if filled == 0 {
                if chunks.len() == CHUNKS {
                    chunks[0].copies.wait()?;
                    chunks.pop_front();
                }
                chunks.push_back(Chunk::new(device, self.chunk_size.min(self.into.len() - offset))?);
            }
            let chunk = chunks.back_mut().expect("pieces come in order");
            let (now, later) = piece.split_at(piece.len().min(chunk.bytes().len() - filled));
            // SAFETY: no copy uses the chunk before it is full.
            unsafe { RawBufMut::new(chunk.bytes()) }.write(filled, now);
            if filled + now.len() == chunk.bytes().len() {
                self.place().exchange(chunk, Direction::ToDevice, offset - filled)?;
            }
            (offset, piece) = (offset + now.len(), later);
        }
        Ok(())
    }
}
