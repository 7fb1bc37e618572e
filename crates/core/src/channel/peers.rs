//! The table of peers: each is known, then contacted, then gone, and is freed once it is in no team.

use std::collections::VecDeque;

use allhands_transport::PeerState;

use super::Channel;
use crate::Set;
use crate::fabric::{Fabric, Route};
use crate::wire::Control;

/// An index into the table of peers. In a context with an out-of-band channel it is the rank.
pub(crate) type PeerId = u32;

/// Why a peer sends no more data. All that it had sent has arrived.
#[derive(Clone, Debug)]
pub(crate) struct Gone {
    /// Completes the sentence "rank 3 ...".
    pub cause: String,
    /// It did not close.
    pub crashed: bool,
    /// It no longer answers, and will not come to the closing barrier.
    pub silent: bool,
}

impl Gone {
    pub const CLOSED: &str = "closed its context without making this call";

    pub fn closed(silent: bool) -> Self {
        Self { cause: Self::CLOSED.into(), crashed: false, silent }
    }

    pub fn crashed(cause: String) -> Self {
        Self { cause, crashed: true, silent: true }
    }
}

pub(crate) struct Peer {
    pub route: Route,
    /// How many more bytes we may send without a credit grant.
    pub credit: isize,
    /// Bytes that we have consumed and not yet credited.
    pub(super) owed: usize,
    /// How many of its pieces of data are in the unexpected queue, and how many of its credit requests.
    pub unexpected: u32,
    pub(super) credit_requests: u32,
    /// Counts additions to those, so that a posted receive searches the queue only after one.
    pub(super) arrivals: u64,
    pub(super) gone: Option<Gone>,
    /// Whether a message has gone to it or come from it. Only network peers need this to be exact.
    pub contacted: bool,
    /// Whether the transport has reported the end of its connection.
    disconnected: bool,
    /// Whether it has found this rank unreachable and sent `Reject`. Our own connection may stay open, so the
    /// transport cannot tell.
    pub has_rejected_us: bool,
    /// Whether a panic has made it revoke some team, so that its close is no orderly end.
    pub has_panicked: bool,
    /// Whether it has acknowledged our FIN.
    pub fin_acked: bool,
    pub(super) obstructed: bool,
    id: u64,
    /// How many teams it is in.
    teams: usize,
    /// Control messages that the transport has had no room for yet, and those of them that are not flow control.
    pub(super) controls: VecDeque<Control>,
    pub(super) queued: Set<Control>,
    /// Whether we have sent it data on the service lane since the last [`Control::Fence`].
    pub(super) unfenced: bool,
    /// How many of its fences have come on the data lane but not yet on the service lane, and the control messages
    /// that are held back until they have.
    pub(super) fenced: (i32, Vec<Control>),
}

impl Peer {
    fn new(id: u64) -> Self {
        Self {
            route: Route::Unknown,
            credit: 0,
            owed: 0,
            unexpected: 0,
            credit_requests: 0,
            arrivals: 0,
            gone: None,
            contacted: false,
            disconnected: false,
            has_rejected_us: false,
            has_panicked: false,
            fin_acked: false,
            obstructed: false,
            id,
            teams: 0,
            controls: VecDeque::new(),
            queued: Set::default(),
            unfenced: false,
            fenced: (0, Vec::new()),
        }
    }

    #[inline(always)]
    pub fn gone(&self) -> Option<&Gone> {
        self.gone.as_ref()
    }

    pub fn context_id(&self) -> u64 {
        self.id
    }

    pub fn has_crashed(&self) -> bool {
        self.gone().is_some_and(|gone| gone.crashed)
    }

    pub fn is_silent(&self) -> bool {
        self.gone().is_some_and(|gone| gone.silent)
    }

    /// Whether it has a connection with us over the network.
    pub fn is_connected(&self) -> bool {
        self.contacted && self.route.is_network()
    }

    /// Whether we learn of its death or close without connecting to it first.
    pub fn is_watched(&self) -> bool {
        self.is_connected() || self.route.local().is_some()
    }
}

impl Channel {
    /// It may include freed peers, which are neither watched nor gone.
    pub fn peer_ids(&self) -> std::ops::Range<PeerId> {
        0..self.peers.len() as PeerId
    }

    pub fn peer_count(&self) -> usize {
        self.by_id.len()
    }

    pub fn find(&self, id: u64) -> Option<PeerId> {
        self.by_id.get(&id).copied()
    }

    /// The peer with this context id, which is added if it is new.
    #[inline]
    pub fn enter(&mut self, id: u64) -> PeerId {
        *self.by_id.entry(id).or_insert_with(|| match self.free.pop() {
            Some(peer) => {
                self.peers[peer as usize].id = id;
                peer
            }
            None => {
                self.peers.push(Peer::new(id));
                self.peers.len() as PeerId - 1
            }
        })
    }

    /// Says how a peer is reached, and how far we may send ahead of it.
    pub fn set_route(&mut self, peer: PeerId, route: Route, window: usize) {
        if self[peer].route.local().is_some() {
            self.local.retain(|(known, _)| *known != peer);
        }
        self.local.extend(route.local().map(|link| (peer, link)));
        (self[peer].route, self[peer].credit) = (route, window as isize);
    }

    pub fn set_gone(&mut self, peer: PeerId, gone: Gone) {
        if gone.crashed && self[peer].gone.is_none() && self[peer].route.is_network() {
            self.probing.push(peer);
        }
        self[peer].gone = Some(gone);
        self.departures += 1;
        self.unused.insert(peer);
    }

    /// The transport has lost the peer. A FIN that came just before still waits in the inbox, and corrects the cause.
    pub fn disconnect(&mut self, peer: PeerId, cause: &str) {
        self[peer].disconnected = true;
        let crash = || Gone::crashed(format!("died, exited or cannot be reached ({cause})"));
        self.set_gone(peer, self[peer].gone.clone().map_or_else(crash, |gone| Gone { silent: true, ..gone }));
    }

    /// Whether a peer is up, certainly dead, or only unreachable. One that is closing counts as dead.
    pub fn liveness(&self, fabric: &mut Fabric, peer: PeerId) -> PeerState {
        match &self[peer] {
            Peer { gone: None, .. } => PeerState::Up,
            Peer { has_rejected_us: true, .. } => PeerState::Unreachable,
            peer if peer.has_crashed() && peer.route.is_network() => fabric.peer_state(peer.route),
            _ => PeerState::Dead,
        }
    }

    /// Advances the liveness probes of failed peers. They start at once, since a later probe could find that a peer
    /// has exited after a partition, and take the partition for a crash.
    pub fn probe_liveness(&mut self, fabric: &mut Fabric) {
        let mut probing = std::mem::take(&mut self.probing);
        probing.retain(|&peer| self[peer].gone.is_some() && self.liveness(fabric, peer) == PeerState::Up);
        self.probing = probing;
    }

    /// Keeps these peers from being freed, until they are released as often.
    pub fn hold(&mut self, peers: &[PeerId]) {
        peers.iter().for_each(|&peer| self[peer].teams += 1);
    }

    pub fn release(&mut self, peers: &[PeerId]) {
        for &peer in peers {
            self[peer].teams -= 1;
            if self[peer].teams == 0 {
                self.unused.insert(peer);
            }
        }
    }

    /// The peers that are in no team, and that can send nothing more or never have. An unreachable one stays, so
    /// that it can be rejected if it is heard again.
    pub fn take_unused(&mut self, fabric: &mut Fabric) -> Vec<PeerId> {
        let mut unused = std::mem::take(&mut self.unused);
        let mut done = Vec::new();
        unused.retain(|&id| {
            let (peer, liveness) = (&self[id], self.liveness(fabric, id));
            let has_ended = match peer.route {
                Route::Network(_) => !peer.contacted || peer.disconnected && liveness == PeerState::Dead,
                Route::Local(_) => peer.is_silent(),
                Route::Unknown => !peer.contacted || peer.is_silent(),
                Route::Myself => false,
            };
            done.extend((peer.teams == 0 && has_ended && self.find(peer.id) == Some(id)).then_some(id));
            peer.teams == 0 && peer.gone.is_some() && liveness == PeerState::Up
        });
        self.unused = unused;
        done
    }

    /// Frees a peer that [`take_unused`](Self::take_unused) has returned. Its number may be given to another.
    pub fn free(&mut self, fabric: &mut Fabric, peer: PeerId) {
        if self[peer].unexpected + self[peer].credit_requests > 0 {
            self.discard_unexpected(peer);
        }
        self.flush(fabric);
        self.writing.retain(|&known| known != peer);
        self.obstructed.retain(|&known| known != peer);
        self.inbox.retain(|(from, _)| *from != peer);
        fabric.remove_peer(self[peer].route);
        self.set_route(peer, Route::Unknown, 0);
        self.by_id.remove(&self.peers[peer as usize].id);
        self[peer] = Peer::new(0);
        self.free.push(peer);
    }
}

/// A subsystem's state for each peer, and the list of those that have work to do.
#[derive(Default)]
pub(crate) struct PerPeer<T> {
    table: Vec<(T, bool)>,
    active: Vec<PeerId>,
}

impl<T: Default> PerPeer<T> {
    #[inline(always)]
    pub fn get(&mut self, peer: PeerId) -> &mut T {
        if self.table.len() <= peer as usize {
            self.table.resize_with(peer as usize + 1, Default::default);
        }
        &mut self.table[peer as usize].0
    }

    #[inline(always)]
    pub fn find(&self, peer: PeerId) -> Option<&T> {
        self.table.get(peer as usize).map(|(state, _)| state)
    }

    /// The state of a peer that is about to be given work.
    #[inline]
    pub fn activate(&mut self, peer: PeerId) -> &mut T {
        self.get(peer);
        let (state, active) = &mut self.table[peer as usize];
        if !std::mem::replace(active, true) {
            self.active.push(peer);
        }
        state
    }

    #[inline(always)]
    pub fn has_work(&self) -> bool {
        !self.active.is_empty()
    }

    /// The peer at this position among those with work.
    #[inline(always)]
    pub fn active(&self, position: usize) -> Option<PeerId> {
        self.active.get(position).copied()
    }

    /// Takes the peer at this position off that list, and puts the last one there.
    #[inline(always)]
    pub fn deactivate(&mut self, position: usize) {
        self.table[self.active.swap_remove(position) as usize].1 = false;
    }

    pub fn ids(&self) -> std::ops::Range<PeerId> {
        0..self.table.len() as PeerId
    }

    pub fn reset(&mut self, peer: PeerId) {
        *self.get(peer) = T::default();
    }
}
