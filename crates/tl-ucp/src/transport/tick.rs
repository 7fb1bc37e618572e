//! The periodic work of a transport: setting the options of new sockets.

use super::{Inner, Transport};
use crate::sockets;

/// A connection may take a while to be established, so sockets are adjusted again after this many ticks.
const SECOND_LOOK: u32 = 20;

impl Inner {
    /// Returns whether sockets are to be adjusted: at the first tick, after new connections in either direction, and
    /// once more half a second after the last of them.
    pub(super) fn count_tick(&mut self) -> bool {
        let connections = &self.data.shared.connections;
        connections.prune(self.peers.len());
        let quiet_ticks = if connections.take_new() { 0 } else { self.quiet_ticks };
        self.quiet_ticks = quiet_ticks.saturating_add(1);
        matches!(quiet_ticks, 0 | SECOND_LOOK)
    }
}

impl Transport {
    /// Sets the socket options that UCX has no settings for. It lists all of the process's descriptors, so leave it
    /// to [`tick`](allhands_transport::Transport::tick).
    pub fn adjust_sockets(&self) {
        let inner = &*self.inner;
        let workers = inner.other_workers().into_iter().flatten().chain([&inner.data]);
        sockets::close_on_exec(workers.map(|worker| &**worker), &inner.ours.listen_addresses);
        for worker in inner.keepalives.iter().flat_map(|keepalive| &keepalive.worker) {
            sockets::set_user_timeout(worker, inner.settings.peer_timeout);
        }
    }
}
