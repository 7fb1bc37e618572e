//! What arrives over UCX. This runs inside UCX's callbacks, so it only copies, reduces and takes notes.

use allhands_tl_ucp::{Offer, Sink};

use super::Engine;
use super::peers::{Gone, Parcel, PeerId, Peers, Route};
use super::post::Post;
use super::tasks::Tasks;
use crate::wire::{Header, RawHeader};

struct Intake<'a> {
    peers: &'a mut Peers,
    tasks: &'a mut Tasks,
    post: &'a mut Post,
}

impl Intake<'_> {
    fn sender(&mut self, source: u64) -> PeerId {
        let peer = self.peers.enter(source);
        self.peers[peer].contacted = true;
        peer
    }
}

impl Sink for Intake<'_> {
    fn message(&mut self, source: u64, header: &RawHeader, payload: &[u8]) {
        let (from, header) = (self.sender(source), Header::read(header));
        if header.is_letter() {
            return self.post.accept(self.peers, from, &header, payload);
        }
        if !header.is_data() {
            return self.peers.hear(from, &header, payload);
        }
        if let Some(task) = self.tasks.find(header.key)
            && task.run.deliver(from, self.peers[from].arrivals, &header, payload)
        {
            task.watch.moved = true;
            return self.peers.consumed(from, payload.len());
        }
        if self.post.deliver(from, self.peers[from].arrivals, &header, payload) {
            return self.peers.consumed(from, payload.len());
        }
        self.peers.keep_bytes(from, header, payload);
    }

    fn offer(&mut self, source: u64, header: &RawHeader, offer: Offer) {
        let from = self.sender(source);
        self.peers.keep(from, Header::read(header), Parcel::UcpOffer(offer));
    }

    fn failed(&mut self, key: u64, cause: &str) {
        let Some(peer) = self.peers.ids().find(|&peer| self.peers[peer].route == Route::Ucp(key)) else {
            return;
        };
        // A goodbye that has come just before this still waits in the inbox, and will correct the cause.
        let crash = || Gone {
            cause: format!("died, exited or cannot be reached ({cause})"),
            crashed: true,
            silent: true,
        };
        self.peers[peer].gone.get_or_insert_with(crash).silent = true;
    }
}

impl Engine {
    pub(super) fn poll_network(&mut self) -> bool {
        let Some(ucp) = &mut self.io.ucp else { return false };
        ucp.progress(&mut Intake { peers: &mut self.io.peers, tasks: &mut self.tasks, post: &mut self.post })
    }
}
