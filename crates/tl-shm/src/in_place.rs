//! The inline and eager protocols: sending messages, and reading them where they lie.

use std::slice;
use std::sync::atomic::Ordering::Acquire;

use allhands_transport::{Header, InPlace, Link, Payload, ReadError, Rts, Staged, copy};

use crate::cpu;
use crate::layout::{CHUNK, inbox, layout};
use crate::link::index;
use crate::ping_pong::Place;
use crate::pool::CHUNKS_PER_PEER;
use crate::queue::INLINE;
use crate::rendezvous::Descriptor;
use crate::transport::Transport;

/// The kinds of cell whose payload is elsewhere. Any other kind is the length of an inline payload.
const IN_SENDERS_PING_PONG: u8 = 0xfc;
const IN_RECEIVERS_PING_PONG: u8 = 0xfd;
const IN_CHUNK: u8 = 0xfe;
pub(crate) const RTS: u8 = 0xff;

/// The most bytes that are prefetched for the next send: about as many as a core can have in flight without stalling.
const WRITE_PREFETCH: usize = 1024;

/// The longest payload that is prefetched while its cell is polled. Beyond that, prefetching slows the sender.
const READ_PREFETCH: usize = 512;

impl InPlace for Transport {
    /// Peeking at a peer that has not sent would allocate the page of its inbox.
    #[inline(always)]
    fn has_sent(&self, from: Link) -> bool {
        self.directory().entries[index(from)].used.load(Acquire)
    }

    /// The expected payload is prefetched meanwhile, so that its cache misses overlap with the cell's.
    #[inline(always)]
    fn look(&self, from: Link, polls: &mut u32, len: usize) -> bool {
        let (reader, queue) = (&self.link(from).reader, &self.inbox(from).queue);
        let buffer =
            (INLINE + 1..=READ_PREFETCH).contains(&len).then(|| self.link(from).ping_pong.expected());
        let place = buffer.flatten().map(|buffer| self.locate(from, buffer));
        loop {
            place.inspect(|&place| cpu::prefetch_to_read(place, len));
            // SAFETY: each inbox has one link, and so one reader.
            if unsafe { reader.peek(queue) }.is_some() {
                return true;
            }
            if *polls <= 1 {
                return false;
            }
            *polls -= 1;
        }
    }

    #[inline(always)]
    fn peek(&self, from: Link) -> Option<(&Header, Payload<'_>)> {
        let link = self.link(from);
        // SAFETY: each inbox has one link, and so one reader.
        let (kind, cell) = unsafe { link.reader.peek(&self.inbox(from).queue) }?;
        let payload = match kind {
            IN_CHUNK | IN_SENDERS_PING_PONG | IN_RECEIVERS_PING_PONG => {
                let [chunk, len]: [u32; 2] = bytemuck::pod_read_unaligned(&cell.payload[0][..8]);
                let bytes = self.locate(from, Place { chunk, own: kind == IN_RECEIVERS_PING_PONG });
                // SAFETY: the range lies in the chunk, which nobody writes to until we pop.
                Payload::Eager(unsafe { slice::from_raw_parts(bytes, CHUNK.min(len as usize)) })
            }
            RTS => Payload::Rendezvous(bytemuck::pod_read_unaligned::<Descriptor>(&cell.payload[0]).into()),
            len => Payload::Eager(&cell.payload.as_flattened()[..len as usize]),
        };
        Some((&cell.header, payload))
    }

    #[inline(always)]
    fn pop(&mut self, from: Link) {
        let inbox = inbox(&self.segment, index(from));
        let link = &mut self.links[index(from)];
        // SAFETY: each inbox has one link, and so one reader.
        match unsafe { link.reader.peek(&inbox.queue) } {
            Some((kind @ (IN_SENDERS_PING_PONG | IN_RECEIVERS_PING_PONG), cell)) => {
                let chunk = bytemuck::pod_read_unaligned(&cell.payload[0][..4]);
                link.ping_pong.keep(Place { chunk, own: kind == IN_RECEIVERS_PING_PONG });
            }
            Some(_) => {}
            None => return,
        }
        link.reader.pop(&inbox.queue);
        self.wake(from);
    }

    #[inline(always)]
    fn send(&mut self, to: Link, header: &Header, payload: &[u8], staged: Option<&mut Staged>) -> bool {
        if payload.len() > INLINE {
            return self.send_in_chunk(to, header, payload, staged);
        }
        let (id, link) = self.link_mut(to);
        let Some((outbox, writer)) = link.room(id) else { return false };
        // SAFETY: the slot is ours alone, there is room, and the payload fits in a cell.
        unsafe {
            writer.push(&outbox.queue, payload.len() as u8, |cell| {
                copy(payload.as_ptr(), cell.payload.as_mut_ptr().cast(), payload.len());
                cell.header = *header;
            });
        }
        self.wake(to);
        true
    }

    /// Prefetches for writing the chunk that the next eager send will use, if it is like the last one. Peers have
    /// read those cache lines, so the send would otherwise first wait for their copies to be invalidated.
    #[inline(always)]
    fn prefetch(&mut self) {
        let (len, link) = std::mem::take(&mut self.last_staged);
        if len > 0 {
            let buffer = link.and_then(|link| Some(self.locate(link, self.link(link).ping_pong.next()?)));
            let chunk = || Some(layout(&self.segment).chunks[self.pool.next()? as usize].bytes());
            buffer.or_else(chunk).inspect(|&place| cpu::prefetch_to_write(place, len.min(WRITE_PREFETCH)));
        }
    }

    fn read(&mut self, from: Link, rts: &Rts, offset: usize, into: &mut [u8]) -> Result<(), ReadError> {
        // SAFETY: a mutable slice is valid for writing.
        unsafe { self.copy_from(from, &Descriptor::from(*rts), offset, into) }
    }

    fn map(&mut self, from: Link, rts: &Rts) -> Option<*const u8> {
        self.locate_shared(from, &Descriptor::from(*rts))
    }

    fn finish(&mut self, from: Link, rts: Rts, complete: bool) {
        self.answer(from, &rts.into(), complete);
    }

    fn announce_close(&mut self) {
        layout(&self.segment).control.liveness.0.announce_close();
    }
}

impl Transport {
    fn send_in_chunk(
        &mut self,
        to: Link,
        header: &Header,
        payload: &[u8],
        staged: Option<&mut Staged>,
    ) -> bool {
        assert!(payload.len() <= CHUNK);
        let (id, link) = self.link_mut(to);
        if link.room(id).is_none() {
            return false;
        }
        let placed = match staged {
            Some(staged) => self.stage(to, payload, staged),
            None => {
                self.fill_ping_pong(to, payload).or_else(|| self.stage(to, payload, &mut Staged::default()))
            }
        };
        let Some((kind, chunk)) = placed else { return false };
        let (outbox, writer) = self.link_mut(to).1.room(id).expect("room does not shrink by itself");
        // SAFETY: the slot is ours alone, and there is room.
        unsafe {
            writer.push(&outbox.queue, kind, |cell| {
                cell.payload[0][..8].copy_from_slice(bytemuck::bytes_of(&[chunk, payload.len() as u32]));
                cell.header = *header;
            });
        }
        self.wake(to);
        true
    }

    /// The local address of a chunk, in our segment or the peer's.
    #[inline(always)]
    fn locate(&self, link: Link, buffer: Place) -> *mut u8 {
        let owner = if buffer.own { layout(&self.segment) } else { self.link(link).layout() };
        owner.chunks[buffer.chunk as usize].bytes()
    }

    /// Copies the payload to a ping-pong buffer, if there is one. Returns the kind of cell and the chunk.
    #[inline(always)]
    fn fill_ping_pong(&mut self, to: Link, payload: &[u8]) -> Option<(u8, u32)> {
        let buffer = self.links[index(to)].ping_pong.take(|| {
            let budget = self.ping_pong_budget.checked_sub(1).filter(|_| !self.pool.is_low())?;
            self.pool.take(&mut Staged::default()).inspect(|_| self.ping_pong_budget = budget)
        })?;
        self.last_staged = (payload.len(), Some(to));
        // SAFETY: the payload fits, and only a ping-pong buffer's holder touches it.
        unsafe { copy(payload.as_ptr(), self.locate(to, buffer), payload.len()) };
        Some((if buffer.own { IN_SENDERS_PING_PONG } else { IN_RECEIVERS_PING_PONG }, buffer.chunk))
    }

    /// Copies the payload to a chunk of the pool, unless one holds it already. Returns the kind of cell and the chunk.
    fn stage(&mut self, to: Link, payload: &[u8], staged: &mut Staged) -> Option<(u8, u32)> {
        let link = &mut self.links[index(to)];
        if link.in_flight.len() == CHUNKS_PER_PEER {
            link.reclaim(&mut self.pool);
        }
        if link.in_flight.len() == CHUNKS_PER_PEER {
            return None;
        }
        let chunk = self.pool.share(*staged).or_else(|| {
            if self.pool.should_reclaim() {
                self.links.iter_mut().for_each(|link| link.reclaim(&mut self.pool));
            }
            if self.pool.is_low() && !self.links[index(to)].in_flight.is_empty() {
                return None;
            }
            let chunk = self.pool.take(staged)?;
            self.last_staged = (payload.len(), None);
            let place = layout(&self.segment).chunks[chunk as usize].bytes();
            // SAFETY: the payload fits, and no peer reads a free chunk.
            unsafe { copy(payload.as_ptr(), place, payload.len()) };
            Some(chunk)
        })?;
        let link = &mut self.links[index(to)];
        link.in_flight.push_back((link.writer.count(), chunk));
        Some((IN_CHUNK, chunk))
    }

    /// How many messages to this peer could leave in ping-pong buffers now.
    pub fn ping_pong_buffers(&self, to: Link) -> usize {
        self.link(to).ping_pong.available(self.ping_pong_budget)
    }
}
