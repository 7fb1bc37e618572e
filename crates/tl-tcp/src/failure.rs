//! Ending a connection, and reporting its peer as failed.

use std::io::{self, ErrorKind};

use allhands_transport::{Link, PeerState, Sink};

use crate::Tcp;
use crate::liveness::{LivenessProbe, Verdict};

/// The most connections whose silence one tick checks.
const CHECKS_PER_TICK: usize = 32;

impl Tcp {
    /// Closes a peer's sockets, and drops what was not written.
    pub(crate) fn disconnect(&mut self, index: usize) {
        self.stop_connecting(index);
        self.peers[index].writer = Default::default();
        if let Some(connection) = self.peers[index].connection.take() {
            self.connected.retain(|&other| other != index);
            self.watched.retain(|&other| other != index);
            self.outside_epoll.retain(|&other| other != index);
            connection.socket.discard_input();
            self.poller.close(connection.socket);
        }
    }

    pub(crate) fn fail(&mut self, index: usize, failure: LivenessProbe, cause: String) {
        self.disconnect(index);
        let peer = &mut self.peers[index];
        if peer.failure.is_none() {
            (peer.failure, peer.cause) = (Some(failure), Some(cause));
            self.failed.push(index);
        }
    }

    /// Ends a connection, and starts to find out what has become of the peer.
    pub(crate) fn lose(&mut self, index: usize, cause: &io::Error) {
        use ErrorKind::{BrokenPipe, ConnectionReset, UnexpectedEof};
        let peer = &mut self.peers[index];
        peer.has_hung_up = matches!(cause.kind(), UnexpectedEof | ConnectionReset | BrokenPipe);
        let remote = peer.connection.as_ref().and_then(|it| it.remote);
        let addresses = peer.added.as_mut().map_or(&mut [][..], |(_, target)| &mut target.addresses);
        // The address that has worked becomes the best one.
        addresses.sort_by_key(|it| Some(it.ip()) != remote);
        let failure = addresses
            .first()
            .map_or(LivenessProbe::done(PeerState::Unreachable), |&it| LivenessProbe::start(it));
        let cause = match cause.kind() {
            ErrorKind::TimedOut => format!("its host has not answered for {} s", self.timeout.as_secs()),
            _ => cause.to_string(),
        };
        let device = self.device(Link(index as u32)).unwrap_or_default();
        self.fail(index, failure, format!("tcp/{device}: {cause}"));
    }

    /// Withdraws a failure that [`Sink::failed`] has reported, and connects again.
    /// That is done only if the peer has closed or reset the connection, and the result says whether it was.
    pub fn redial(&mut self, Link(index): Link) -> bool {
        let peer = &mut self.peers[index as usize];
        let has_hung_up = std::mem::take(&mut peer.has_hung_up);
        if has_hung_up {
            peer.failure = None;
            self.dial(index as usize);
        }
        has_hung_up
    }

    #[cold]
    pub(crate) fn report_failures(&mut self, sink: &mut impl Sink) {
        for index in self.failed.drain(..) {
            let peer = &mut self.peers[index];
            if let Some((number, _)) = peer.added
                && let Some(cause) = peer.cause.take()
            {
                sink.failed(number, &cause);
            }
        }
    }

    /// Ends the connections that have had unacknowledged data, and received nothing, for the timeout.
    pub(crate) fn check_watched(&mut self) {
        for _ in 0..self.watched.len().min(CHECKS_PER_TICK) {
            let Some(index) = self.watched.pop_front() else { return };
            let Some(connection) = &mut self.peers[index].connection else { continue };
            match connection.silence.check(&connection.socket, self.clock, self.timeout) {
                Verdict::Acknowledged => {
                    (connection.needs_watch, connection.silence) = (true, Default::default())
                }
                Verdict::Waiting => self.watched.push_back(index),
                Verdict::Lost => self.lose(index, &ErrorKind::TimedOut.into()),
            }
        }
    }
}
