//! The transport's state, its creation, and waking peers.

use std::sync::Arc;
use std::sync::atomic::Ordering::{Relaxed, Release};
use std::{io, ptr, thread};

use allhands_transport::{Link, Transfer, Transport as _};
use bytemuck::{Pod, Zeroable};
use slab::Slab;

use crate::arena::{Allocator, Kind};
use crate::buffer::Attached;
use crate::directory::Listing;
use crate::doorbell::Doorbell;
use crate::handshake::OPEN_SENDS;
use crate::layout::{Inbox, SEGMENT, inbox, layout};
use crate::link::{Peer, index};
use crate::liveness::LivenessLock;
use crate::pool::Pool;
use crate::region::Regions;
use crate::segment::Segment;
use crate::transfer::Open;
use crate::{cma, ping_pong};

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

/// One rank's end of the shared-memory transport.
pub struct Transport {
    /// The context's id. It is boxed so that peers can read it at a fixed address, to test cross-memory attach.
    id: Box<u64>,
    pub(crate) links: Vec<Peer>,
    /// The links whose slots can be reused.
    pub(crate) free_links: Vec<Link>,
    /// The detached links whose peers still have us attached, and where they list us.
    pub(crate) detaching: Vec<(Link, Listing)>,
    pub(crate) segment: Arc<Segment>,
    pub(crate) pool: Pool,
    pub(crate) doorbell: Doorbell,
    /// Whether cross-memory attach may be used.
    pub(crate) single_copy: bool,
    /// The smallest message that is sent by cross-memory attach.
    pub(crate) single_copy_from: usize,
    pub(crate) transfers: Slab<Open>,
    pub(crate) buffers: Allocator,
    pub(crate) peer_buffers: Attached,
    pub(crate) regions: Regions,
    /// How many more chunks may become ping-pong buffers.
    pub(crate) ping_pong_budget: usize,
    /// The length of the last eager payload, until the next prefetch; and its link, if it left in a ping-pong buffer.
    pub(crate) last_staged: (usize, Option<Link>),
}

impl Drop for Transport {
    fn drop(&mut self) {
        if !self.segment.is_inherited() {
            // This waits at most for the system call in which a sender writes its part of a cooperative copy.
            for (key, _) in self.transfers.clone() {
                while !self.cancel(Transfer(key)) {
                    thread::yield_now();
                }
            }
            layout(&self.segment).control.liveness.0.close();
        }
    }
}

impl Transport {
    /// Makes the segment. Peers take its owner for dead until a thread holds the returned liveness lock.
    pub fn new(id: u64, single_copy: bool) -> io::Result<(Self, LivenessLock)> {
        if id == 0 {
            return Err(io::Error::other("a context's id must not be zero, which marks a free slot"));
        }
        let segment = Arc::new(Segment::create(SEGMENT)?);
        layout(&segment).control.id.store(id, Release);
        if single_copy {
            cma::allow_peers();
        }
        let lock = LivenessLock(Arc::clone(&segment));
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
                peer_buffers: Attached::default(),
                regions: Regions::new(),
            },
            lock,
        ))
    }

    /// Sets the smallest message that is sent by cross-memory attach. It starts as `usize::MAX`, which means never.
    pub fn set_single_copy_from(&mut self, len: usize) {
        self.single_copy_from = len.max(1);
    }

    /// What peers pass to [`add_peer`](Self::add_peer), as bytes.
    pub fn address(&self) -> Address {
        let probe = ptr::from_ref::<u64>(&self.id) as u64;
        Address { id: *self.id, probe, segment: self.segment.id(), pid: std::process::id() as i32 }
    }

    /// Our id, and a link.
    #[inline]
    pub(crate) fn link_mut(&mut self, link: Link) -> (u64, &mut Peer) {
        (*self.id, &mut self.links[index(link)])
    }

    #[inline]
    pub(crate) fn link(&self, link: Link) -> &Peer {
        &self.links[index(link)]
    }

    #[inline]
    pub(crate) fn inbox(&self, link: Link) -> &Inbox {
        inbox(&self.segment, index(link))
    }

    /// Rings the peer's doorbell if it has said that it sleeps.
    ///
    /// No fence orders this after what we published, so the two may miss each other. The sleeper therefore polls
    /// once more, shortly after it has set its flag.
    #[inline(always)]
    pub(crate) fn wake(&self, link: Link) {
        let link = self.link(link);
        let asleep = &link.layout().control.asleep.0;
        if asleep.load(Relaxed) != 0 && asleep.swap(0, Relaxed) != 0 {
            self.doorbell.ring(link.address.id);
        }
    }
}
