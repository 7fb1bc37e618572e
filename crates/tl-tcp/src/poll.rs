//! Which sockets a poll reads directly, and when it asks epoll.

use std::mem::MaybeUninit;

use allhands_transport::Sink;
use rustix::event::Timespec;
use rustix::event::epoll::{self, EventFlags};

use crate::Tcp;
use crate::peer::Token;

/// Up to this many connections are read without asking epoll first, which saves a system call for each message.
pub(crate) const READ_DIRECTLY: usize = 2;
/// Epoll is then asked once in this many polls, for new connections.
pub(crate) const EPOLL_EVERY: u32 = 64;
/// The same if there are further connections, which only epoll finds data on.
const EPOLL_FOR_OTHERS_EVERY: u32 = 8;
/// After this many polls that read all connections directly, those leave the epoll set. While a socket is in it, the
/// kernel has to update the set for every arrival.
const LEAVE_EPOLL_AFTER: u32 = 1024;

impl Tcp {
    /// Has the next poll read this peer's socket directly, unless too many are expected.
    #[inline(always)]
    pub(crate) fn expect_from(&mut self, index: usize) {
        if self.expected.len() <= READ_DIRECTLY && !self.expected.contains(&index) {
            self.expected.push(index);
        }
    }

    /// Reads and writes what can be, and returns whether anything happened.
    #[inline(always)]
    pub(crate) fn poll_sockets(&mut self, sink: &mut impl Sink) -> bool {
        let mut moved = false;
        let mut limit = EPOLL_FOR_OTHERS_EVERY;
        if self.connected.len() <= READ_DIRECTLY {
            self.expected.clone_from(&self.connected);
            limit = EPOLL_EVERY;
            self.direct_polls = self.direct_polls.saturating_add(1);
            if self.direct_polls == LEAVE_EPOLL_AFTER {
                self.leave_epoll();
            }
        } else {
            self.rejoin_epoll();
        }
        if self.since_epoll < limit
            && (1..=READ_DIRECTLY).contains(&self.expected.len())
            && self.candidates.is_empty()
        {
            self.since_epoll += 1;
        } else {
            self.since_epoll = 0;
            moved = self.poll_events(sink);
            self.expected.clone_from(&self.outside_epoll);
        }
        while let Some(index) = self.expected.pop() {
            moved |= !self.peers[index].writer.is_empty() && self.flush(index);
            moved |= self.read(index, sink);
        }
        if !self.failed.is_empty() {
            self.report_failures(sink);
            moved = true;
        }
        moved
    }

    #[inline]
    fn read(&mut self, index: usize, sink: &mut impl Sink) -> bool {
        let Some(connection) = &mut self.peers[index].connection else { return false };
        connection.reader.read(&connection.socket, &mut self.buffers, sink).unwrap_or_else(|cause| {
            self.lose(index, &cause);
            true
        })
    }

    #[cold]
    fn leave_epoll(&mut self) {
        self.outside_epoll.clone_from(&self.connected);
        for connection in self.connected.iter().flat_map(|&index| &self.peers[index].connection) {
            self.poller.remove(&connection.socket);
        }
    }

    pub(crate) fn rejoin_epoll(&mut self) {
        self.direct_polls = 0;
        while let Some(index) = self.outside_epoll.pop() {
            let Some(connection) = &self.peers[index].connection else { continue };
            if let Err(cause) = self.poller.add(&connection.socket, Token::Peer(index), connection.events()) {
                self.lose(index, &cause.into());
            }
        }
    }

    fn poll_events(&mut self, sink: &mut impl Sink) -> bool {
        let mut events = [const { MaybeUninit::uninit() }; 64];
        let Ok((events, _)) = epoll::wait(&self.poller.0, &mut events, Some(&Timespec::default())) else {
            return false;
        };
        for &mut epoll::Event { flags, data, .. } in &mut *events {
            match Token::of(data) {
                Token::Listener(index) => self.accept(index),
                Token::Candidate(key) => self.advance_candidate(key),
                Token::Peer(index) if self.peers.contains(index) => {
                    if flags.contains(EventFlags::OUT) {
                        self.flush(index);
                    }
                    if flags != EventFlags::OUT {
                        self.read(index, sink);
                    }
                }
                Token::Peer(_) => {}
            }
        }
        !events.is_empty()
    }
}
