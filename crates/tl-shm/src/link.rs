//! Links to local peers: attaching them, detaching them, and reusing their slots.

use std::collections::VecDeque;
use std::io;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use allhands_transport::{Link, PeerState};

use crate::cma;
use crate::directory::{Directory, Listing};
use crate::layout::{Inbox, Layout, Outbox, PEERS, attach_layout, inbox_place, layout};
use crate::ping_pong::PingPong;
use crate::pool::{CHUNKS_PER_PEER, Pool};
use crate::queue::{Reader, Writer};
use crate::rendezvous::Rendezvous;
use crate::segment::Segment;
use crate::transport::{Address, Transport};

/// A link's index, which is also the peer's slot in our directory and the index of its inbox.
#[inline(always)]
pub(crate) fn index(link: Link) -> usize {
    link.0 as usize
}

/// This rank's private state for one peer.
pub(crate) struct Peer {
    pub address: Address,
    /// The start of the peer's segment. A free link has an alias of ours, so that no call has to check for one.
    segment: Segment,
    pub is_attached: bool,
    /// Our slot in the peer's directory and our inbox in its segment, once they are mapped and until the first send.
    found: Option<(usize, Outbox)>,
    /// Our inbox in the peer's segment, from the first send on.
    outbox: Option<Outbox>,
    /// The serial of that directory when we last searched it.
    searched: u32,
    /// Whether the peer can read our memory by cross-memory attach.
    reads_us: bool,
    pub writer: Writer,
    pub reader: Reader,
    /// The messages in flight that lie in chunks of the pool: their number and the chunk.
    pub in_flight: VecDeque<(u32, u32)>,
    pub ping_pong: PingPong,
    pub rendezvous: Rendezvous,
}

impl Peer {
    fn new(address: Address, segment: Segment, is_attached: bool, readable: bool) -> Self {
        Self {
            address,
            segment,
            is_attached,
            found: None,
            outbox: None,
            searched: 0,
            reads_us: false,
            writer: Writer::default(),
            reader: Reader::default(),
            in_flight: VecDeque::with_capacity(CHUNKS_PER_PEER),
            ping_pong: PingPong::new(),
            rendezvous: Rendezvous::new(readable),
        }
    }

    #[inline]
    pub fn layout(&self) -> &Layout {
        layout(&self.segment)
    }

    fn directory(&self) -> &Directory {
        &self.layout().control.directory
    }

    /// Whether the peer can still touch our inboxes and chunks. `listing` is our entry in its directory.
    fn is_in_use(&self, listing: Listing) -> bool {
        self.directory().lists(listing) && !self.layout().control.liveness.0.has_ended()
    }

    /// Our inbox at the peer and its writer, if there is room for a message.
    #[inline]
    pub fn room(&mut self, our_id: u64) -> Option<(&Inbox, &mut Writer)> {
        if self.outbox.is_none() {
            self.open_outbox(our_id);
        }
        let outbox = self.outbox.as_ref()?.inbox();
        self.writer.has_room(&outbox.queue).then_some((outbox, &mut self.writer))
    }

    pub fn reads_us(&mut self, our_id: u64) -> bool {
        (self.outbox.is_some() || self.open_outbox(our_id).is_some()) && self.reads_us
    }

    /// Our inbox at the peer, once a send has opened it.
    pub fn outbox(&self) -> Option<&Inbox> {
        self.outbox.as_ref().map(Outbox::inbox)
    }

    /// Maps our inbox at the peer, if the peer has given us one. It does not touch it.
    pub fn find_outbox(&mut self, our_id: u64) {
        let serial = self.directory().serial();
        if !self.is_attached || self.found.is_some() || self.outbox.is_some() || self.searched == serial {
            return;
        }
        match self.directory().find(our_id) {
            // If the address space is full, the next send tries again.
            Some(Listing { slot, .. }) => {
                self.found = Outbox::attach(self.address.segment, slot).ok().map(|it| (slot, it))
            }
            None => self.searched = serial,
        }
    }

    #[cold]
    fn open_outbox(&mut self, our_id: u64) -> Option<()> {
        self.find_outbox(our_id);
        let (slot, outbox) = self.found.take()?;
        let entry = &layout(&self.segment).control.directory.entries[slot];
        entry.used.store(true, Release);
        (self.reads_us, self.outbox) = (entry.readable.load(Relaxed), Some(outbox));
        Some(())
    }

    /// Returns to the pool the chunks of the messages that the peer has consumed.
    pub fn reclaim(&mut self, pool: &mut Pool) {
        let Some(outbox) = self.outbox.as_ref().filter(|_| !self.in_flight.is_empty()) else { return };
        self.writer.refresh(&outbox.inbox().queue);
        while let Some(&(_, chunk)) =
            self.in_flight.front().filter(|(number, _)| self.writer.is_consumed(*number))
        {
            pool.release(chunk);
            self.in_flight.pop_front();
        }
    }
}

impl Transport {
    /// Maps a peer's segment, which proves that the two share memory, and gives the peer an inbox.
    ///
    /// Attach a peer once, or again after each has detached the other.
    pub(crate) fn attach(&mut self, address: &Address) -> io::Result<Link> {
        self.free_detached();
        if self.detaching.iter().any(|&(link, _)| self.link(link).address.id == address.id) {
            return Err(io::Error::other("the peer has not yet detached its last link to this context"));
        }
        if self.free_links.is_empty() && self.links.len() == PEERS {
            return Err(io::Error::other(format!(
                "a context can have at most {PEERS} local peers at a time"
            )));
        }
        let segment = attach_layout(address.segment)?;
        if layout(&segment).control.id.load(Acquire) != address.id {
            return Err(io::Error::other("the segment belongs to another context"));
        }
        let readable = self.single_copy && cma::probe(address);
        let link = Peer::new(*address, segment, true, readable);
        let id = self.free_links.pop().unwrap_or(Link(self.links.len() as u32));
        match self.links.get_mut(index(id)) {
            Some(free) => *free = link,
            None => self.links.push(link),
        }
        self.directory().insert(index(id), address.id, readable);
        self.wake(id);
        Ok(id)
    }

    /// Ends a link, whatever state the peer is in. What the peer has sent and we have not popped is dropped, and our
    /// open rendezvous sends are withdrawn. A cooperative copy must have been cancelled first.
    ///
    /// The mapping, the slot, the inbox and the chunks are freed at once if the peer can no longer touch them: it has
    /// died, dropped its transport, detached us, or never attached us. Otherwise it sees us as closed and can still
    /// read what we sent, and a later tick or [`attach`](Self::attach) frees them.
    pub(crate) fn detach(&mut self, id: Link) {
        let (our_id, link) = self.link_mut(id);
        if !std::mem::take(&mut link.is_attached) {
            return;
        }
        link.outbox().iter().flat_map(|outbox| &outbox.rendezvous).for_each(|state| state.withdraw());
        let listing = link.directory().find(our_id);
        if let Some(listing) = listing {
            link.directory().entries[listing.slot].detached.store(true, Release);
        }
        (link.found, link.outbox) = (None, None);
        link.reader.close();
        link.ping_pong.drop_held();
        self.wake(id);
        self.peer_buffers.remove_peer(id);
        self.directory().remove(index(id));
        // Unless the peer has detached us already, it may have attached us since the search above.
        let is_done = self.directory().entries[index(id)].detached.load(Acquire);
        let link = self.link(id);
        match listing.or_else(|| link.directory().find(our_id)) {
            Some(listing) if !is_done && link.is_in_use(listing) => self.detaching.push((id, listing)),
            _ => self.free(id),
        }
    }

    /// Frees the detached links whose peers are done with them too.
    pub(crate) fn free_detached(&mut self) {
        let mut detaching = std::mem::take(&mut self.detaching);
        detaching.retain(|&(id, listing)| {
            let in_use = self.link(id).is_in_use(listing);
            if !in_use {
                self.free(id);
            }
            in_use
        });
        self.detaching = detaching;
    }

    /// Frees all that a detached link holds. Its peer must no longer touch our inboxes or chunks.
    fn free(&mut self, id: Link) {
        // SAFETY: the transport owns both the segment and the link.
        let free = Peer::new(Address::default(), unsafe { self.segment.alias() }, false, false);
        let link = std::mem::replace(&mut self.links[index(id)], free);
        let in_flight = link.in_flight.iter().map(|(_, chunk)| chunk);
        in_flight.chain(link.ping_pong.given()).for_each(|&chunk| self.pool.release(chunk));
        self.ping_pong_budget += link.ping_pong.given().len();
        if self.directory().entries[index(id)].used.swap(false, Relaxed) {
            // SAFETY: zeroes are an empty inbox. Its writer is done, and `&mut self` excludes references to it.
            unsafe { inbox_place(&self.segment, index(id)).write_bytes(0, 1) };
        }
        self.free_links.push(id);
    }

    /// Takes back the chunks in flight to a peer whose process or context has ended, and unmaps its buffers.
    ///
    /// The link stays, and what the peer sent can still be read. [`detach`](Self::detach) frees the rest.
    pub(crate) fn release_chunks_and_buffers(&mut self, link: Link) {
        self.peer_buffers.remove_peer(link);
        self.links[index(link)].in_flight.drain(..).for_each(|(_, chunk)| self.pool.release(chunk));
    }

    /// The peer's state. What it sent before it went can still be read.
    pub(crate) fn state_of(&self, id: Link) -> PeerState {
        let link = self.link(id);
        let is_linked = link.is_attached && !self.directory().entries[index(id)].detached.load(Acquire);
        if is_linked { link.layout().control.liveness.0.peer_state() } else { PeerState::Closed }
    }

    #[inline(always)]
    pub(crate) fn directory(&self) -> &Directory {
        &layout(&self.segment).control.directory
    }
}
