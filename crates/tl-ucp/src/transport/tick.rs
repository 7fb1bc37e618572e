//! The periodic work of a transport: setting the options of new sockets.

use super::Transport;
use crate::sockets;

/// A connection may take a while to be established, so sockets are adjusted again after this many ticks.
const SECOND_LOOK: u32 = 20;

impl Transport {
    /// Call this every 25 ms. It runs [`Transport::adjust_sockets`] at the first tick, after new connections in
    /// either direction, and once more half a second after the last of them. Any other tick takes constant time.
    pub fn tick(&mut self) {
        let inner = &mut *self.inner;
        let connections = &inner.data.shared.connections;
        connections.prune(inner.peers.len());
        let quiet_ticks = if connections.take_new() { 0 } else { inner.quiet_ticks };
        inner.quiet_ticks = quiet_ticks.saturating_add(1);
        if matches!(quiet_ticks, 0 | SECOND_LOOK) {
            self.adjust_sockets();
        }
    }

    /// Sets the socket options that UCX has no settings for. It lists all of the process's descriptors, so leave it
    /// to [`Transport::tick`].
    pub fn adjust_sockets(&self) {
        let inner = &*self.inner;
        let workers = inner.other_workers().into_iter().flatten().chain([&inner.data]);
        sockets::close_on_exec(workers.map(|worker| &**worker), &inner.ours.listen_addresses);
        for worker in inner.keepalives.iter().flat_map(|keepalive| &keepalive.worker) {
            sockets::set_user_timeout(worker, inner.settings.peer_timeout);
        }
    }
}
