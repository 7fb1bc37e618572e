//! Links to local peers, and the two tiers that copy through shared memory.

use std::cell::RefCell;
use std::collections::VecDeque;
use std::os::fd::RawFd;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::{io, ptr, slice};

use bytemuck::{Pod, Zeroable};

use crate::arena::{Allocator, Kind};
use crate::buffer::Attached;
use crate::cpu;
use crate::cross::{self, Crossing, Offer};
use crate::doorbell::Doorbell;
use crate::layout::{CHUNK, Inbox, Layout, PEERS};
use crate::pool::{Pool, Staged};
use crate::presence::{Presence, Standing};
use crate::queue::{Header, INLINE, Reader, Writer};
use crate::region::Regions;
use crate::segment::Segment;
use crate::shuttle::{self, Shuttle, Shuttles};

/// The kinds of cell, beyond those whose kind is the length of their inline payload.
const IN_SENDERS_SHUTTLE: u8 = 0xfc;
const IN_RECEIVERS_SHUTTLE: u8 = 0xfd;
const IN_CHUNK: u8 = 0xfe;
pub(crate) const OFFERED: u8 = 0xff;

/// The most chunks that one peer may hold, so that a stopped peer cannot drain the pool.
const CHUNKS_PER_PEER: usize = 16;

/// About as many bytes as a core can have on their way without waiting.
const PRIMED: usize = 1024;

/// The longest payload that is fetched while its cell is awaited. Beyond that, this holds up the sender.
const FETCHED_AHEAD: usize = 512;

/// All that a peer needs to attach a transport.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Pod, Zeroable)]
#[repr(C)]
pub struct Address {
    pub(crate) id: u64,
    /// Where the owner's private memory holds `id`.
    pub(crate) probe: u64,
    segment: i32,
    pub(crate) pid: i32,
}

/// Names an attached peer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct LinkId(u32);

/// What a message carries.
pub enum Body<'a> {
    /// The payload, in shared memory.
    Bytes(&'a [u8]),
    /// Where the sender has the payload.
    Offer(Offer),
}

pub(crate) struct Link {
    pub address: Address,
    segment: Segment,
    /// Our index in the peer's directory, once it has attached us.
    seat: Option<usize>,
    /// Whether the peer has told that it can read our memory.
    reads_us: bool,
    pub writer: Writer,
    reader: Reader,
    /// The messages in flight that lie in chunks: their number and the chunk.
    lent: VecDeque<(u32, u32)>,
    shuttles: Shuttles,
    pub crossing: Crossing,
}

/// One rank's end of the shared-memory transport.
pub struct Transport {
    id: Box<u64>,
    segment: Arc<Segment>,
    links: Vec<Link>,
    pool: Pool,
    doorbell: Doorbell,
    single_copy: bool,
    pub(crate) buffers: Allocator,
    pub(crate) peer_buffers: RefCell<Attached>,
    pub(crate) regions: Regions,
    /// How many more chunks may become shuttles.
    shuttle_budget: usize,
    /// The length of the payload that was last staged, until it has been used for priming; and its link,
    /// if it left in a shuttle.
    last_staged: (usize, Option<LinkId>),
}

#[inline]
pub(crate) fn layout(segment: &Segment) -> &Layout {
    debug_assert_eq!(segment.size(), size_of::<Layout>());
    // SAFETY: callers pass segments of this size, which start on a page. Zeroes are a valid `Layout`, and all
    // of it is atomics or cells.
    unsafe { segment.base().cast().as_ref() }
}

impl Link {
    #[inline]
    pub fn layout(&self) -> &Layout {
        layout(&self.segment)
    }

    /// Our inbox at the peer and its writer, if there is room for a message.
    #[inline]
    pub fn room(&mut self, our_id: u64) -> Option<(&Inbox, &mut Writer)> {
        let seat = self.seat.or_else(|| self.find_seat(our_id))?;
        let outbox = &layout(&self.segment).inboxes[seat];
        self.writer.has_room(&outbox.queue).then_some((outbox, &mut self.writer))
    }

    pub fn reads_us(&mut self, our_id: u64) -> bool {
        self.seat.or_else(|| self.find_seat(our_id)).is_some() && self.reads_us
    }

    pub fn outbox(&self) -> Option<&Inbox> {
        self.seat.map(|seat| &self.layout().inboxes[seat])
    }

    #[cold]
    fn find_seat(&mut self, our_id: u64) -> Option<usize> {
        let front = &layout(&self.segment).front;
        let mut entries = front.directory.iter().take(front.peers.load(Acquire) as usize).enumerate();
        let (seat, entry) = entries.find(|(_, entry)| entry.id.load(Relaxed) == our_id)?;
        entry.used.store(1, Release);
        self.reads_us = entry.readable.load(Relaxed) != 0;
        self.seat = Some(seat);
        self.seat
    }

    fn reclaim(&mut self, pool: &mut Pool) {
        let Some(seat) = self.seat.filter(|_| !self.lent.is_empty()) else { return };
        self.writer.refresh(&layout(&self.segment).inboxes[seat].queue);
        while let Some(&(_, chunk)) = self.lent.front().filter(|(number, _)| self.writer.is_consumed(*number))
        {
            pool.release(chunk);
            self.lent.pop_front();
        }
    }
}

impl Transport {
    /// Makes the segment. Peers take its owner for dead until the presence is held.
    pub fn new(id: u64, single_copy: bool) -> io::Result<(Self, Presence)> {
        let segment = Arc::new(Segment::create(size_of::<Layout>())?);
        layout(&segment).front.id.store(id, Release);
        if single_copy {
            cross::allow_peers();
        }
        let presence = Presence(Arc::clone(&segment));
        let doorbell = Doorbell::new(id)?;
        Ok((
            Self {
                id: Box::new(id),
                segment,
                links: Vec::new(),
                pool: Pool::new(),
                doorbell,
                single_copy,
                shuttle_budget: shuttle::BUDGET,
                last_staged: (0, None),
                buffers: Allocator::new(Kind::Buffers),
                peer_buffers: RefCell::default(),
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

    /// Attaches a peer, which proves that the two share memory. Attach each peer once.
    pub fn attach(&mut self, address: &Address) -> io::Result<LinkId> {
        let index = self.links.len();
        if index == PEERS {
            return Err(io::Error::other(format!("a context can have at most {PEERS} local peers")));
        }
        let segment = Segment::attach(address.segment, size_of::<Layout>())?;
        if layout(&segment).front.id.load(Acquire) != address.id {
            return Err(io::Error::other("the segment belongs to another context"));
        }
        let readable = self.single_copy && cross::probe(address);
        let front = &layout(&self.segment).front;
        front.directory[index].id.store(address.id, Relaxed);
        front.directory[index].readable.store(readable.into(), Relaxed);
        front.peers.store(index as u32 + 1, Release);
        self.links.push(Link {
            address: *address,
            segment,
            seat: None,
            reads_us: false,
            writer: Writer::default(),
            reader: Reader::default(),
            lent: VecDeque::with_capacity(CHUNKS_PER_PEER),
            shuttles: Shuttles::new(),
            crossing: Crossing::new(readable),
        });
        self.alert(LinkId(index as u32));
        Ok(LinkId(index as u32))
    }

    /// Our id, and a link.
    #[inline]
    pub(crate) fn link_mut(&mut self, link: LinkId) -> (u64, &mut Link) {
        (*self.id, &mut self.links[link.0 as usize])
    }

    #[inline]
    pub(crate) fn link(&self, link: LinkId) -> &Link {
        &self.links[link.0 as usize]
    }

    #[inline]
    pub(crate) fn inbox(&self, link: LinkId) -> &Inbox {
        &layout(&self.segment).inboxes[link.0 as usize]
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
        // SAFETY: the seat is ours alone, there is room, and the payload fits in a cell.
        unsafe {
            writer.push(&outbox.queue, payload.len() as u8, |cell| {
                cpu::copy(payload.as_ptr(), cell.payload.as_mut_ptr().cast(), payload.len());
                cell.header = *header;
            });
        }
        self.alert(to);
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
                self.load_shuttle(to, payload).or_else(|| self.stage(to, payload, &mut Staged::default()))
            }
        };
        let Some((kind, chunk)) = placed else { return false };
        let (outbox, writer) = self.link_mut(to).1.room(id).expect("room does not shrink by itself");
        // SAFETY: the seat is ours alone, and there is room.
        unsafe {
            writer.push(&outbox.queue, kind, |cell| {
                cell.payload[0][..8].copy_from_slice(bytemuck::bytes_of(&[chunk, payload.len() as u32]));
                cell.header = *header;
            });
        }
        self.alert(to);
        true
    }

    #[inline(always)]
    fn place(&self, link: LinkId, shuttle: Shuttle) -> *mut u8 {
        let home = if shuttle.own { layout(&self.segment) } else { self.link(link).layout() };
        home.chunks[shuttle.chunk as usize].bytes()
    }

    /// Puts the payload in a shuttle, if there is one. Returns the kind of cell and the chunk.
    #[inline(always)]
    fn load_shuttle(&mut self, to: LinkId, payload: &[u8]) -> Option<(u8, u32)> {
        let shuttle = self.links[to.0 as usize].shuttles.take(|| {
            self.shuttle_budget = self.shuttle_budget.checked_sub(1)?;
            self.pool.take(&mut Staged::default())
        })?;
        self.last_staged = (payload.len(), Some(to));
        // SAFETY: the payload fits, and only a shuttle's holder touches it.
        unsafe { ptr::copy_nonoverlapping(payload.as_ptr(), self.place(to, shuttle), payload.len()) };
        Some((if shuttle.own { IN_SENDERS_SHUTTLE } else { IN_RECEIVERS_SHUTTLE }, shuttle.chunk))
    }

    /// Lends the peer a chunk of the pool that holds the payload. Returns the kind of cell and the chunk.
    fn stage(&mut self, to: LinkId, payload: &[u8], staged: &mut Staged) -> Option<(u8, u32)> {
        let link = &mut self.links[to.0 as usize];
        if link.lent.len() == CHUNKS_PER_PEER {
            link.reclaim(&mut self.pool);
        }
        if link.lent.len() == CHUNKS_PER_PEER {
            return None;
        }
        let chunk = self.pool.share(*staged).or_else(|| {
            if self.pool.wants_returns() {
                self.links.iter_mut().for_each(|link| link.reclaim(&mut self.pool));
            }
            let chunk = self.pool.take(staged)?;
            self.last_staged = (payload.len(), None);
            let place = layout(&self.segment).chunks[chunk as usize].bytes();
            // SAFETY: the payload fits, and no peer reads a free chunk.
            unsafe { ptr::copy_nonoverlapping(payload.as_ptr(), place, payload.len()) };
            Some(chunk)
        })?;
        let link = &mut self.links[to.0 as usize];
        link.lent.push_back((link.writer.count(), chunk));
        Some((IN_CHUNK, chunk))
    }

    /// How many messages to this peer alone could now be written to memory that this core has at hand.
    pub fn shuttles(&self, to: LinkId) -> usize {
        self.link(to).shuttles.available(self.shuttle_budget)
    }

    /// Whether the peer has ever sent. Peeking at one that has not would allocate its inbox.
    pub fn has_sent(&self, from: LinkId) -> bool {
        layout(&self.segment).front.directory[from.0 as usize].used.load(Acquire) != 0
    }

    /// Whether a peer has a message for us, or sends one within so many looks, which are counted down.
    ///
    /// A short payload of `len` bytes is fetched meanwhile, so that its cache misses do not follow the cell's.
    #[inline(always)]
    pub fn look(&self, from: LinkId, looks: &mut u32, len: usize) -> bool {
        let (reader, queue) = (&self.link(from).reader, &self.inbox(from).queue);
        let shuttle =
            (INLINE + 1..=FETCHED_AHEAD).contains(&len).then(|| self.link(from).shuttles.expected());
        let place = shuttle.flatten().map(|shuttle| self.place(from, shuttle));
        loop {
            place.inspect(|&place| cpu::fetch(place, len));
            // SAFETY: each inbox has one link, and so one reader.
            if unsafe { reader.peek(queue) }.is_some() {
                return true;
            }
            if *looks <= 1 {
                return false;
            }
            *looks -= 1;
        }
    }

    /// Fetches the lines that the next message will be staged in, if it is like the last one. Peers
    /// have read those lines, so writing them would otherwise first wait for the peers' caches.
    #[inline(always)]
    pub fn prime(&mut self) {
        let (len, link) = std::mem::take(&mut self.last_staged);
        if len > 0 {
            let shuttle = link.and_then(|link| Some(self.place(link, self.link(link).shuttles.next()?)));
            let chunk = || Some(layout(&self.segment).chunks[self.pool.next()? as usize].bytes());
            shuttle.or_else(chunk).inspect(|&place| cpu::claim(place, len.min(PRIMED)));
        }
    }

    /// The oldest message from a peer, which stays in place until [`pop`](Self::pop).
    #[inline(always)]
    pub fn peek(&self, from: LinkId) -> Option<(&Header, Body<'_>)> {
        let link = self.link(from);
        // SAFETY: each inbox has one link, and so one reader.
        let (kind, cell) = unsafe { link.reader.peek(&self.inbox(from).queue) }?;
        let body = match kind {
            IN_CHUNK | IN_SENDERS_SHUTTLE | IN_RECEIVERS_SHUTTLE => {
                let [chunk, len]: [u32; 2] = bytemuck::pod_read_unaligned(&cell.payload[0][..8]);
                let bytes = self.place(from, Shuttle { chunk, own: kind == IN_RECEIVERS_SHUTTLE });
                // SAFETY: the range lies in the chunk, which nobody writes to until we pop.
                Body::Bytes(unsafe { slice::from_raw_parts(bytes, CHUNK.min(len as usize)) })
            }
            OFFERED => Body::Offer(bytemuck::pod_read_unaligned(&cell.payload[0])),
            len => Body::Bytes(&cell.payload.as_flattened()[..len as usize]),
        };
        Some((&cell.header, body))
    }

    /// Releases the message that [`peek`](Self::peek) returned.
    #[inline(always)]
    pub fn pop(&mut self, from: LinkId) {
        let inbox = &layout(&self.segment).inboxes[from.0 as usize];
        let link = &mut self.links[from.0 as usize];
        // SAFETY: each inbox has one link, and so one reader.
        match unsafe { link.reader.peek(&inbox.queue) } {
            Some((kind @ (IN_SENDERS_SHUTTLE | IN_RECEIVERS_SHUTTLE), cell)) => {
                let chunk = bytemuck::pod_read_unaligned(&cell.payload[0][..4]);
                link.shuttles.keep(Shuttle { chunk, own: kind == IN_RECEIVERS_SHUTTLE });
            }
            Some(_) => {}
            None => return,
        }
        link.reader.pop(&inbox.queue);
        self.alert(from);
    }

    /// Wakes the peer if it asked for that.
    ///
    /// No fence orders this after what we published. The sleeper makes up for it: it looks once more,
    /// shortly after it has asked.
    #[inline(always)]
    pub(crate) fn alert(&self, link: LinkId) {
        let link = self.link(link);
        let asleep = &link.layout().front.asleep.0;
        if asleep.load(Relaxed) != 0 && asleep.swap(0, Relaxed) != 0 {
            self.doorbell.ring(link.address.id);
        }
    }

    /// Wakes the peer even if it waits for nothing.
    pub fn ring(&self, link: LinkId) {
        self.doorbell.ring(self.link(link).address.id);
    }

    /// Asks peers to ring when they next send or make room, or no longer. True if that was asked already.
    pub fn set_asleep(&self, asleep: bool) -> bool {
        let flag = &layout(&self.segment).front.asleep.0;
        if asleep { flag.swap(1, SeqCst) != 0 } else { flag.load(Relaxed) != 0 && flag.swap(0, Relaxed) != 0 }
    }

    /// Readable after a ring, until [`silence`](Self::silence).
    pub fn descriptor(&self) -> RawFd {
        self.doorbell.descriptor()
    }

    /// Forgets the rings so far.
    pub fn silence(&self) {
        self.doorbell.silence();
    }

    /// How a peer stands. What it sent before it went can still be read.
    pub fn standing(&self, link: LinkId) -> Standing {
        self.link(link).layout().front.beacon.0.standing()
    }

    /// Tells all peers that this rank starts no more operations.
    pub fn leave(&self) {
        layout(&self.segment).front.beacon.0.leave();
    }

    /// Lets go of the buffers that peers have dropped.
    pub fn tidy(&mut self) {
        self.peer_buffers.get_mut().remove_retired();
    }

    /// Takes back the chunks of a peer whose process or context has ended, and lets go of its buffers.
    pub fn forget(&mut self, link: LinkId) {
        self.peer_buffers.get_mut().remove_peer(link);
        self.links[link.0 as usize].lent.drain(..).for_each(|(_, chunk)| self.pool.release(chunk));
    }
}
