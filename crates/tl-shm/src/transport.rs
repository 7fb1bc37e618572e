//! Creating the transport, the inline and eager protocols, and waking peers.

use std::cell::RefCell;
use std::os::fd::RawFd;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Relaxed, Release, SeqCst};
use std::{io, ptr, slice};

use allhands_transport::{Header, Staged};
use bytemuck::{Pod, Zeroable};
use slab::Slab;

use crate::arena::{Allocator, Kind};
use crate::buffer::Attached;
use crate::directory::Listing;
use crate::doorbell::Doorbell;
use crate::handshake::OPEN_SENDS;
use crate::interface::Open;
use crate::layout::{CHUNK, Inbox, Layout, layout};
use crate::link::{Link, LinkId, index};
use crate::liveness::Presence;
use crate::ping_pong::{self, Place};
use crate::pool::{CHUNKS_PER_PEER, Pool};
use crate::queue::INLINE;
use crate::region::Regions;
use crate::rendezvous::Offer;
use crate::segment::Segment;
use crate::{cma, cpu};

/// The kinds of cell whose payload is elsewhere. Any other kind is the length of an inline payload.
const IN_SENDERS_PING_PONG: u8 = 0xfc;
const IN_RECEIVERS_PING_PONG: u8 = 0xfd;
const IN_CHUNK: u8 = 0xfe;
pub(crate) const RTS: u8 = 0xff;

/// The most bytes that are prefetched for the next send: about as many as a core can have in flight without stalling.
const WRITE_PREFETCH: usize = 1024;

/// The longest payload that is prefetched while its cell is polled. Beyond that, prefetching slows the sender.
const READ_PREFETCH: usize = 512;

/// All that a peer needs to attach a transport.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Pod, Zeroable)]
#[repr(C)]
pub struct Address {
    pub(crate) id: u64,
    /// Where the owner's private memory holds `id`.
    pub(crate) probe: u64,
    pub(crate) segment: i32,
    pub(crate) pid: i32,
}

/// What a message carries.
pub enum Body<'a> {
    /// The payload, in shared memory.
    Bytes(&'a [u8]),
    /// An RTS, which says where the sender has the payload.
    Offer(Offer),
}

/// One rank's end of the shared-memory transport.
pub struct Transport {
    /// The context's id. It is boxed so that peers can read it at a fixed address, to test cross-memory attach.
    id: Box<u64>,
    pub(crate) links: Vec<Link>,
    /// The links whose slots can be reused.
    pub(crate) free_links: Vec<LinkId>,
    /// The detached links whose peers still have us attached, and where they list us.
    pub(crate) detaching: Vec<(LinkId, Listing)>,
    pub(crate) segment: Arc<Segment>,
    pub(crate) pool: Pool,
    doorbell: Doorbell,
    /// Whether cross-memory attach may be used.
    pub(crate) single_copy: bool,
    /// The smallest message that is sent by cross-memory attach.
    pub(crate) single_copy_from: usize,
    pub(crate) transfers: Slab<Open>,
    pub(crate) buffers: Allocator,
    /// Boxed, because a cell inside the transport would make `peek` load the other fields again after each atomic.
    pub(crate) peer_buffers: Box<RefCell<Attached>>,
    pub(crate) regions: Regions,
    /// How many more chunks may become ping-pong buffers.
    pub(crate) ping_pong_budget: usize,
    /// The length of the last eager payload, until the next prefetch; and its link, if it left in a ping-pong buffer.
    last_staged: (usize, Option<LinkId>),
}

impl Drop for Transport {
    fn drop(&mut self) {
        if !self.segment.is_inherited() {
            self.cancel_all();
            layout(&self.segment).control.liveness.0.close();
        }
    }
}

impl Transport {
    /// Makes the segment. Peers take its owner for dead until a thread holds the returned liveness lock.
    pub fn new(id: u64, single_copy: bool) -> io::Result<(Self, Presence)> {
        if id == 0 {
            return Err(io::Error::other("a context's id must not be zero, which marks a free slot"));
        }
        let segment = Arc::new(Segment::create(size_of::<Layout>())?);
        layout(&segment).control.id.store(id, Release);
        if single_copy {
            cma::allow_peers();
        }
        let presence = Presence(Arc::clone(&segment));
        let doorbell = Doorbell::new(id)?;
        Ok((
            Self {
                id: Box::new(id),
                segment,
                links: Vec::new(),
                free_links: Vec::new(),
                detaching: Vec::new(),
                pool: Pool::new(),
                doorbell,
                single_copy,
                single_copy_from: usize::MAX,
                transfers: Slab::with_capacity(2 * OPEN_SENDS),
                ping_pong_budget: ping_pong::BUDGET,
                last_staged: (0, None),
                buffers: Allocator::new(Kind::Buffers),
                peer_buffers: Box::default(),
                regions: Regions::new(),
            },
            presence,
        ))
    }

    /// What peers pass to [`attach`](Self::attach).
    pub fn address(&self) -> Address {
        let probe = ptr::from_ref::<u64>(&self.id) as u64;
        Address { id: *self.id, probe, segment: self.segment.id(), pid: std::process::id() as i32 }
    }

    /// Our id, and a link.
    #[inline]
    pub(crate) fn link_mut(&mut self, link: LinkId) -> (u64, &mut Link) {
        (*self.id, &mut self.links[index(link)])
    }

    #[inline]
    pub(crate) fn link(&self, link: LinkId) -> &Link {
        &self.links[index(link)]
    }

    #[inline]
    pub(crate) fn inbox(&self, link: LinkId) -> &Inbox {
        &layout(&self.segment).inboxes[index(link)]
    }

    /// Sends at most [`CHUNK`] bytes, or returns false if the peer has no room now.
    ///
    /// For a payload that goes to several peers, pass the same `staged` each time, and with no other.
    #[inline(always)]
    pub fn send(&mut self, to: LinkId, header: &Header, payload: &[u8], staged: Option<&mut Staged>) -> bool {
        if payload.len() > INLINE {
            return self.send_in_chunk(to, header, payload, staged);
        }
        let (id, link) = self.link_mut(to);
        let Some((outbox, writer)) = link.room(id) else { return false };
        // SAFETY: the slot is ours alone, there is room, and the payload fits in a cell.
        unsafe {
            writer.push(&outbox.queue, payload.len() as u8, |cell| {
                cpu::copy(payload.as_ptr(), cell.payload.as_mut_ptr().cast(), payload.len());
                cell.header = *header;
            });
        }
        self.wake(to);
        true
    }

    fn send_in_chunk(
        &mut self,
        to: LinkId,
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
    fn locate(&self, link: LinkId, buffer: Place) -> *mut u8 {
        let owner = if buffer.own { layout(&self.segment) } else { self.link(link).layout() };
        owner.chunks[buffer.chunk as usize].bytes()
    }

    /// Copies the payload to a ping-pong buffer, if there is one. Returns the kind of cell and the chunk.
    #[inline(always)]
    fn fill_ping_pong(&mut self, to: LinkId, payload: &[u8]) -> Option<(u8, u32)> {
        let buffer = self.links[index(to)].ping_pong.take(|| {
            let budget = self.ping_pong_budget.checked_sub(1)?;
            self.pool.take(&mut Staged::default()).inspect(|_| self.ping_pong_budget = budget)
        })?;
        self.last_staged = (payload.len(), Some(to));
        // SAFETY: the payload fits, and only a ping-pong buffer's holder touches it.
        unsafe { ptr::copy_nonoverlapping(payload.as_ptr(), self.locate(to, buffer), payload.len()) };
        Some((if buffer.own { IN_SENDERS_PING_PONG } else { IN_RECEIVERS_PING_PONG }, buffer.chunk))
    }

    /// Copies the payload to a chunk of the pool, unless one holds it already. Returns the kind of cell and the chunk.
    fn stage(&mut self, to: LinkId, payload: &[u8], staged: &mut Staged) -> Option<(u8, u32)> {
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
            let chunk = self.pool.take(staged)?;
            self.last_staged = (payload.len(), None);
            let place = layout(&self.segment).chunks[chunk as usize].bytes();
            // SAFETY: the payload fits, and no peer reads a free chunk.
            unsafe { ptr::copy_nonoverlapping(payload.as_ptr(), place, payload.len()) };
            Some(chunk)
        })?;
        let link = &mut self.links[index(to)];
        link.in_flight.push_back((link.writer.count(), chunk));
        Some((IN_CHUNK, chunk))
    }

    /// How many messages to this peer could leave in ping-pong buffers now.
    pub fn shuttles(&self, to: LinkId) -> usize {
        self.link(to).ping_pong.available(self.ping_pong_budget)
    }

    /// Polls a peer's queue until it has a message, at most `polls` times, which are counted down.
    ///
    /// An expected payload of `len` bytes is prefetched meanwhile, so that its cache misses overlap with the cell's.
    #[inline(always)]
    pub fn look(&self, from: LinkId, polls: &mut u32, len: usize) -> bool {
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

    /// Prefetches for writing the chunk that the next eager send will use, if it is like the last one. Peers have
    /// read those cache lines, so the send would otherwise first wait for their copies to be invalidated.
    #[inline(always)]
    pub fn prime(&mut self) {
        let (len, link) = std::mem::take(&mut self.last_staged);
        if len > 0 {
            let buffer = link.and_then(|link| Some(self.locate(link, self.link(link).ping_pong.next()?)));
            let chunk = || Some(layout(&self.segment).chunks[self.pool.next()? as usize].bytes());
            buffer.or_else(chunk).inspect(|&place| cpu::prefetch_to_write(place, len.min(WRITE_PREFETCH)));
        }
    }

    /// The oldest message from a peer, which stays in place until [`pop`](Self::pop).
    #[inline(always)]
    pub fn peek(&self, from: LinkId) -> Option<(&Header, Body<'_>)> {
        let link = self.link(from);
        // SAFETY: each inbox has one link, and so one reader.
        let (kind, cell) = unsafe { link.reader.peek(&self.inbox(from).queue) }?;
        let body = match kind {
            IN_CHUNK | IN_SENDERS_PING_PONG | IN_RECEIVERS_PING_PONG => {
                let [chunk, len]: [u32; 2] = bytemuck::pod_read_unaligned(&cell.payload[0][..8]);
                let bytes = self.locate(from, Place { chunk, own: kind == IN_RECEIVERS_PING_PONG });
                // SAFETY: the range lies in the chunk, which nobody writes to until we pop.
                Body::Bytes(unsafe { slice::from_raw_parts(bytes, CHUNK.min(len as usize)) })
            }
            RTS => Body::Offer(bytemuck::pod_read_unaligned(&cell.payload[0])),
            len => Body::Bytes(&cell.payload.as_flattened()[..len as usize]),
        };
        Some((&cell.header, body))
    }

    /// Releases the message that [`peek`](Self::peek) returned.
    #[inline(always)]
    pub fn pop(&mut self, from: LinkId) {
        let inbox = &layout(&self.segment).inboxes[index(from)];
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

    /// Rings the peer's doorbell if it has said that it sleeps.
    ///
    /// No fence orders this after what we published, so the two may miss each other. The sleeper therefore polls
    /// once more, shortly after it has set its flag.
    #[inline(always)]
    pub(crate) fn wake(&self, link: LinkId) {
        let link = self.link(link);
        let asleep = &link.layout().control.asleep.0;
        if asleep.load(Relaxed) != 0 && asleep.swap(0, Relaxed) != 0 {
            self.doorbell.ring(link.address.id);
        }
    }

    /// Rings the peer's doorbell even if it has not said that it sleeps.
    pub fn ring(&self, link: LinkId) {
        self.doorbell.ring(self.link(link).address.id);
    }

    /// Sets or clears the flag that makes peers ring our doorbell when they next send or make room. Returns whether
    /// it was set.
    pub fn set_asleep(&self, asleep: bool) -> bool {
        let flag = &layout(&self.segment).control.asleep.0;
        if asleep { flag.swap(1, SeqCst) != 0 } else { flag.load(Relaxed) != 0 && flag.swap(0, Relaxed) != 0 }
    }

    /// The doorbell's socket, which is readable after a ring until [`silence`](Self::silence).
    pub fn descriptor(&self) -> RawFd {
        self.doorbell.descriptor()
    }

    /// Drains the doorbell's socket.
    pub fn silence(&self) {
        self.doorbell.drain();
    }

    /// Tells all peers that this rank starts no more operations.
    pub fn leave(&self) {
        layout(&self.segment).control.liveness.0.leave();
    }

    /// Unmaps the buffers that peers have dropped, and frees the detached links that peers are done with. Call it
    /// periodically; its cost does not depend on the number of links.
    pub fn tidy(&mut self) {
        self.peer_buffers.get_mut().remove_retired();
        self.free_detached();
    }
}
