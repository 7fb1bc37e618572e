//! Sends a large result to each host once, with no sockets and no clock.
//!
//! The first rank of a host, its *leader*, gets the result and stores a copy, which the host's other ranks are told to
//! fetch. A rank whose fetch fails is sent the result by the server. Until a rank has the result, later messages to it
//! are held back. Rank 0 gets it last, since it may then exit and end the server.

use std::collections::HashMap;
use std::mem;
use std::net::IpAddr;
use std::sync::Arc;

use super::link::Frame;
use super::sessions::Peer;
use super::wire::{Location, Message};

#[derive(Default)]
pub struct Fanout {
    /// The address of each connection that can share its next result.
    hosts: HashMap<Peer, IpAddr>,
    /// By the connection of their rank 0.
    results: HashMap<Peer, Undelivered>,
    /// For each leader that has yet to answer, the other ranks of its host.
    followers: HashMap<Peer, Vec<Peer>>,
    /// For each rank that lacks its result, its rank 0 and the messages that are held back.
    waiting: HashMap<Peer, (Peer, Vec<Frame>)>,
    outgoing: Vec<(Peer, Frame)>,
}

struct Undelivered {
    frame: Frame,
    /// How many ranks lack it, rank 0 included.
    waiting: usize,
}

impl Fanout {
    pub fn can_share(&mut self, peer: Peer, host: IpAddr) {
        self.hosts.insert(peer, host);
    }

    /// Sends a message, behind any result that the peer still lacks.
    pub fn send(&mut self, peer: Peer, frame: Frame) {
        match self.waiting.get_mut(&peer) {
            Some((_, held)) => held.push(frame),
            None => self.outgoing.push((peer, frame)),
        }
    }

    /// Sends a `Gathered` to the connections of a session, which are in rank order.
    pub fn distribute(&mut self, frame: Frame, peers: &[Peer]) {
        let Some((&root, others)) = peers.split_first() else { return };
        let mut by_host: HashMap<IpAddr, Vec<Peer>> = HashMap::new();
        self.hosts.remove(&root);
        for &peer in others {
            match self.hosts.remove(&peer) {
                Some(host) => by_host.entry(host).or_default().push(peer),
                None => self.send(peer, frame.clone()),
            }
        }
        let mut waiting = vec![root];
        for mut followers in by_host.into_values() {
            let leader = followers.remove(0);
            if !followers.is_empty() {
                self.send(leader, Arc::new(Message::Store.to_frame()));
                waiting.extend(&followers);
                self.followers.insert(leader, followers);
            }
            self.send(leader, frame.clone());
        }
        self.results.insert(root, Undelivered { frame, waiting: waiting.len() });
        self.waiting.extend(waiting.iter().map(|&peer| (peer, (root, Vec::new()))));
        if waiting.len() == 1 {
            self.release(root, true);
        }
    }

    pub fn stored(&mut self, leader: Peer, location: Option<Location>) {
        let fetch = location.map(|location| Arc::new(Message::Fetch(location).to_frame()));
        for peer in self.followers.remove(&leader).unwrap_or_default() {
            match &fetch {
                Some(fetch) => self.outgoing.push((peer, fetch.clone())),
                None => self.release(peer, true),
            }
        }
    }

    pub fn fetched(&mut self, peer: Peer, worked: bool) {
        self.release(peer, !worked);
    }

    /// Notes that a connection has ended.
    pub fn leave(&mut self, peer: Peer) {
        self.hosts.remove(&peer);
        self.stored(peer, None);
        self.release(peer, false);
    }

    /// Ends a rank's wait, and rank 0's if it was the last other one.
    fn release(&mut self, peer: Peer, needs_result: bool) {
        let Some((root, held)) = self.waiting.remove(&peer) else { return };
        let Some(result) = self.results.get_mut(&root) else { return };
        let frames = needs_result.then(|| result.frame.clone()).into_iter().chain(held);
        self.outgoing.extend(frames.map(|frame| (peer, frame)));
        result.waiting -= 1;
        match result.waiting {
            0 => drop(self.results.remove(&root)),
            1 => self.release(root, true),
            _ => {}
        }
    }

    /// The frames to send, in order.
    pub fn take_outgoing(&mut self) -> Vec<(Peer, Frame)> {
        mem::take(&mut self.outgoing)
    }
}

#[cfg(test)]
mod tests {
    use super::super::wire::HEADER;
    use super::Message::*;
    use super::*;

    const COPY: Location = Location { pid: 1, fd: 2, name: [3; 16] };

    fn result() -> Message {
        Gathered(vec![7])
    }

    /// The messages that are ready, by peer.
    fn sent(fanout: &mut Fanout) -> Vec<(Peer, Message)> {
        let mut frames = fanout.take_outgoing();
        frames.sort_by_key(|&(peer, _)| peer);
        frames.iter().map(|(peer, frame)| (*peer, Message::parse(&frame[HEADER..]).unwrap())).collect()
    }

    /// Ranks 1 to 3 share a host, and so do 4 and 5. Rank 6 cannot share.
    fn distributed() -> Fanout {
        let mut fanout = Fanout::default();
        (0..6).for_each(|peer| fanout.can_share(peer, [10, 0, 0, peer as u8 / 4].into()));
        fanout.distribute(Arc::new(result().to_frame()), &[0, 1, 2, 3, 4, 5, 6]);
        assert_eq!(sent(&mut fanout), [(1, Store), (1, result()), (4, Store), (4, result()), (6, result())]);
        fanout
    }

    #[test]
    fn each_host_gets_one_copy_and_rank_0_the_last() {
        let mut fanout = distributed();
        [1, 4].into_iter().for_each(|leader| fanout.stored(leader, Some(COPY)));
        [2, 3].into_iter().for_each(|peer| fanout.fetched(peer, true));
        assert_eq!(sent(&mut fanout), [2, 3, 5].map(|peer| (peer, Fetch(COPY))));
        fanout.fetched(5, true);
        assert_eq!(sent(&mut fanout), [(0, result())]);
        assert!(fanout.results.is_empty() && fanout.waiting.is_empty() && fanout.hosts.is_empty());
    }

    #[test]
    fn ranks_that_cannot_fetch_get_the_result_before_any_later_message() {
        let mut fanout = distributed();
        [0, 2, 5].into_iter().for_each(|peer| fanout.send(peer, Arc::new(Refused.to_frame())));
        fanout.leave(4);
        assert_eq!(sent(&mut fanout), [(5, result()), (5, Refused)]);
        fanout.leave(3);
        fanout.stored(1, Some(COPY));
        fanout.take_outgoing();
        fanout.fetched(2, false);
        assert_eq!(sent(&mut fanout), [(0, result()), (0, Refused), (2, result()), (2, Refused)]);
    }
}
