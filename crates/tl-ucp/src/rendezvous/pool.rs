//! The endpoints on which rendezvous transfers are sent, and their limits.
//!
//! An endpoint stays open until its peer goes or a transfer on it is cancelled. None is closed to make room for
//! another: an alltoall would then connect anew for every message.

use std::rc::Rc;

use hashbrown::HashMap;

use crate::endpoint::Endpoint;

/// Sends to one peer beyond this many share endpoints, and so fail together when one is cancelled.
const PER_PEER: usize = 8;
/// The most endpoints, over all peers, beyond the first of each.
const FURTHER: usize = 64;
/// The most sends that are open to one peer. The engine polls each of them in every pass.
const OPEN_SENDS: usize = 64;

pub(crate) struct Pool {
    /// The endpoints to each peer that has any. One that no transfer shares is idle.
    by_peer: HashMap<u32, Vec<Rc<Endpoint>>>,
    /// How many there are in all.
    len: usize,
    most_peers: usize,
}

impl Pool {
    pub(super) fn new(most_peers: usize) -> Self {
        Self { by_peer: HashMap::new(), len: 0, most_peers }
    }

    pub(crate) fn len(&self) -> usize {
        self.len
    }

    fn to(&self, key: u32) -> &[Rc<Endpoint>] {
        self.by_peer.get(&key).map_or(&[], Vec::as_slice)
    }

    /// Whether a peer has an endpoint, or could get one.
    pub(crate) fn serves(&self, key: u32) -> bool {
        self.by_peer.contains_key(&key) || self.by_peer.len() < self.most_peers
    }

    /// Whether a further send to a peer stays within the limits.
    pub(crate) fn has_room_for(&self, key: u32) -> bool {
        let endpoints = self.to(key);
        if endpoints.is_empty() {
            return self.serves(key);
        }
        endpoints.iter().map(sends_on).sum::<usize>() < OPEN_SENDS
            && (self.reusable(key).is_some() || self.len - self.by_peer.len() < FURTHER)
    }

    /// The endpoint for a peer's next send, unless that needs a new one.
    pub(super) fn reusable(&self, key: u32) -> Option<&Rc<Endpoint>> {
        let endpoints = self.to(key);
        let least_used = endpoints.iter().min_by_key(|endpoint| sends_on(endpoint))?;
        (sends_on(least_used) == 0 || endpoints.len() == PER_PEER).then_some(least_used)
    }

    pub(super) fn add(&mut self, key: u32, endpoint: Rc<Endpoint>) {
        self.by_peer.entry(key).or_default().push(endpoint);
        self.len += 1;
    }

    /// Lets go of the chosen endpoints to a peer. Each is force-closed once no send has it either.
    pub(super) fn remove(&mut self, key: u32, chosen: impl Fn(&Endpoint) -> bool) {
        let Some(endpoints) = self.by_peer.get_mut(&key) else { return };
        self.len -= endpoints.extract_if(.., |endpoint| chosen(endpoint)).count();
        if endpoints.is_empty() {
            self.by_peer.remove(&key);
        }
    }

    pub(super) fn clear(&mut self) {
        *self = Self::new(self.most_peers);
    }
}

fn sends_on(endpoint: &Rc<Endpoint>) -> usize {
    Rc::strong_count(endpoint) - 1
}
