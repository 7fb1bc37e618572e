//! The transports, and what all tasks share in using them.

use allhands_tl_shm::{self as shm, Body, LinkId, Standing};
use allhands_tl_ucp::{self as ucp, Lane, Sent};

use super::peers::{Gone, Parcel, PeerId, Peers, Route};
use crate::helper::Descriptors;
use crate::settings::Values;
use crate::wire::Header;

/// How many scratch buffers are kept for reuse.
const SPARE_SCRATCH: usize = 8;
/// The most messages taken from one peer in one go, so that a fast sender cannot keep us.
const MOST_DRAINED: usize = 64;

/// How a rank is reached.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Path {
    /// It is this rank.
    Myself,
    /// Through shared memory.
    Shm {
        /// Whether large messages from it are copied once, by the kernel.
        single_copy: bool,
    },
    /// Through UCX.
    Ucp {
        /// The transport and device, once the endpoint is connected.
        lanes: Option<String>,
    },
}

/// What a context has done so far.
#[derive(Clone, Debug, Default)]
pub struct Statistics {
    /// Pieces of data sent through shared memory.
    pub shm_messages: u64,
    /// Messages that local peers copied straight from our buffers.
    pub single_copies: u64,
    /// Pieces of data and whole zero-copy messages sent over UCX.
    pub ucp_messages: u64,
    /// Reductions that were shared among threads.
    pub split_reductions: u64,
    /// The most bytes that have waited here for their operation.
    pub most_early_bytes: usize,
    /// Bytes received from out-of-band channels.
    pub oob_bytes: usize,
    /// The endpoints and workers, if UCX is in use.
    pub ucp: Option<ucp::Stats>,
}

/// Memory that is aligned for any kernel.
#[derive(Default)]
pub(super) struct Scratch(Vec<Line>);

#[derive(Clone, Copy)]
#[repr(C, align(64))]
struct Line([u8; 64]);

impl Scratch {
    #[inline(always)]
    pub fn len(&self) -> usize {
        self.0.len() * size_of::<Line>()
    }

    #[inline(always)]
    pub fn as_mut_ptr(&mut self) -> *mut u8 {
        self.0.as_mut_ptr().cast()
    }

    #[inline(always)]
    pub fn grow_to(&mut self, len: usize) {
        if self.len() < len {
            self.0 = vec![Line([0; 64]); len.div_ceil(size_of::<Line>())];
        }
    }
}

pub(crate) struct Io {
    pub shm: Option<shm::Transport>,
    pub ucp: Option<ucp::Transport>,
    pub peers: Peers,
    /// The peers that are reached through shared memory.
    pub local: Vec<(PeerId, LinkId)>,
    pub counts: Statistics,
    /// Whether the transports have been released, though routes still name them.
    pub(super) is_shut: bool,
    pub(super) has_service_lane: bool,
    pub(super) single_copy_from: usize,
    /// Set when a task gets anything done.
    pub(super) moved: bool,
    /// Local peers whose next message is not the one that a task waits for.
    pub(super) obstructed: Vec<PeerId>,
    /// Where offered bytes are read to, to be reduced from there.
    pub(super) bounce: Scratch,
    pub(super) sprint_scratch: Scratch,
    spare: Vec<Scratch>,
}

impl Io {
    pub(super) fn new(settings: &Values, shm: Option<shm::Transport>) -> Self {
        Self {
            shm,
            ucp: None,
            peers: Peers::new(settings.window),
            local: Vec::new(),
            counts: Statistics::default(),
            is_shut: false,
            has_service_lane: settings.service_worker,
            single_copy_from: if settings.wants_single_copy() {
                settings.single_copy_from.max(1)
            } else {
                usize::MAX
            },
            moved: false,
            obstructed: Vec::new(),
            bounce: Scratch::default(),
            sprint_scratch: Scratch::default(),
            spare: Vec::with_capacity(SPARE_SCRATCH),
        }
    }

    #[inline(always)]
    pub(super) fn shm(&mut self) -> &mut shm::Transport {
        self.shm.as_mut().expect("a route names only transports that exist")
    }

    #[inline(always)]
    pub(super) fn ucp(&mut self) -> &mut ucp::Transport {
        self.ucp.as_mut().expect("a route names only transports that exist")
    }

    pub(super) fn take_scratch(&mut self, len: usize) -> Scratch {
        let mut scratch = self.spare.pop().unwrap_or_default();
        scratch.grow_to(len);
        scratch
    }

    pub(super) fn return_scratch(&mut self, scratch: Scratch) {
        if self.spare.len() < SPARE_SCRATCH {
            self.spare.push(scratch);
        }
    }

    /// Notes that a task cannot get at what it needs from a local peer.
    pub(super) fn obstruct(&mut self, peer: PeerId) {
        if !std::mem::replace(&mut self.peers[peer].obstructed, true) {
            self.obstructed.push(peer);
        }
    }

    /// Moves what a local peer has sent out of its queue. Returns whether there was anything.
    pub(super) fn drain(&mut self, peer: PeerId) -> bool {
        let (Route::Shm(link), Some(shm)) = (self.peers[peer].route, &mut self.shm) else { return false };
        let mut count = 0;
        while count < MOST_DRAINED
            && shm.has_sent(link)
            && let Some((header, body)) = shm.peek(link)
        {
            let header = Header::read(header);
            match body {
                Body::Bytes(payload) if header.is_data() => self.peers.keep_bytes(peer, header, payload),
                Body::Bytes(payload) => self.peers.hear(peer, &header, payload),
                Body::Offer(offer) => self.peers.keep(peer, header, Parcel::ShmOffer(offer)),
            }
            shm.pop(link);
            count += 1;
        }
        count > 0
    }

    pub(super) fn drain_all(&mut self) -> bool {
        (0..self.local.len()).fold(false, |any, index| self.drain(self.local[index].0) | any)
    }

    /// Drops an early message that no call will take.
    pub(super) fn discard(&mut self, from: PeerId, parcel: Parcel) {
        match parcel {
            Parcel::Bytes(bytes) => self.peers.recycle(from, bytes),
            Parcel::UcpOffer(offer) => self.ucp().decline(offer),
            // Its sender withdraws it on learning of the failure.
            Parcel::ShmOffer(_) => {}
        }
    }

    /// Sends the queued control messages that there is room for.
    pub(super) fn flush(&mut self) -> bool {
        let (mut sent, mut writing) = (false, std::mem::take(&mut self.peers.writing));
        writing.retain(|&to| {
            let peer = &mut self.peers[to];
            while let Some(control) = peer.outbox.front() {
                let (header, payload) = control.encode();
                let taken = match (peer.route, &mut self.shm, &mut self.ucp) {
                    _ if peer.gone.as_ref().is_some_and(|gone| gone.silent) => true,
                    (Route::Shm(link), Some(shm), _) => {
                        let taken = shm.send(link, &header, payload, None);
                        if taken && !control.follows_data() {
                            shm.ring(link);
                        }
                        taken
                    }
                    (Route::Ucp(key), _, Some(ucp)) => {
                        peer.contacted = true;
                        let lane = if control.follows_data() { Lane::Data } else { Lane::Service };
                        !matches!(ucp.send(key, lane, &header, payload), Sent::Busy)
                    }
                    _ => false,
                };
                if !taken {
                    return true;
                }
                peer.outbox.pop_front();
                sent = true;
            }
            false
        });
        self.peers.writing = writing;
        sent
    }

    /// Finds the local peers that have died or left.
    pub fn check_local_peers(&mut self) {
        self.shm.iter_mut().for_each(shm::Transport::tidy);
        for index in 0..self.local.len() {
            let (peer, link) = self.local[index];
            let standing = self.shm().standing(link);
            let silent = standing != Standing::Leaving;
            if standing == Standing::Here
                || self.peers[peer].gone.as_ref().is_some_and(|it| it.silent == silent)
            {
                continue;
            }
            // A queue holds fewer messages than one call takes.
            self.drain(peer);
            if silent {
                self.shm().forget(link);
            }
            self.peers[peer].gone = Some(match standing {
                Standing::Dead => Gone { cause: "died or exited".into(), crashed: true, silent },
                _ => Gone::closed(silent),
            });
        }
    }

    pub(super) fn prepare_to_sleep(&mut self, busy: bool, descriptors: &mut Descriptors) -> bool {
        let mut settled = true;
        if let Some(shm) = &self.shm {
            shm.silence();
            settled = shm.set_asleep(busy) || !busy;
            descriptors.push(shm.descriptor());
        }
        if let Some(ucp) = &mut self.ucp {
            match ucp.arm() {
                true => descriptors.extend(ucp.descriptors()),
                false => settled = false,
            }
        }
        settled
    }

    pub fn path(&self, peer: PeerId) -> Path {
        match self.peers[peer].route {
            Route::None => Path::Myself,
            Route::Shm(link) => {
                Path::Shm { single_copy: self.shm.as_ref().is_some_and(|shm| shm.can_read(link)) }
            }
            Route::Ucp(key) => Path::Ucp { lanes: self.ucp.as_ref().and_then(|ucp| ucp.lanes(key)) },
        }
    }

    pub fn statistics(&self) -> Statistics {
        let ucp = self.ucp.as_ref().map(ucp::Transport::stats).or(self.counts.ucp);
        Statistics { most_early_bytes: self.peers.most_early_bytes, ucp, ..self.counts }
    }

    /// Releases the transports and the memory of early messages.
    pub fn shut(&mut self) {
        for peer in self.peers.ids() {
            while let Some((_, parcel)) = self.peers[peer].early.pop_front() {
                self.discard(peer, parcel);
            }
        }
        self.counts = self.statistics();
        self.local.clear();
        (self.shm, self.ucp, self.is_shut) = (None, None, true);
    }
}

impl Gone {
    pub(super) fn closed(silent: bool) -> Self {
        Self { cause: "closed its context without making this call".into(), crashed: false, silent }
    }
}
