//! The periodic work of a transport: watching peers on RDMA lanes, and setting the options of new sockets.

use std::time::Instant;

use allhands_transport::Lane;

use super::close::Phase;
use super::{Inner, Transport};
use crate::sockets;

/// A connection may take a while to be established, so sockets are adjusted again after this many ticks.
const ADJUST_AGAIN_AFTER: u32 = 20;

const UNWATCHED: &str = "a rank on RDMA lanes cannot be watched over TCP, so its death is noticed only after \
    ALLHANDS_PEER_TIMEOUT, and it may be taken for dead if it is stopped for that long";

impl Inner {
    pub(super) fn watch_stalled(&mut self, key: u32) {
        if !matches!(self.phase, Phase::Open) || self.endpoint(key, self.resolve(Lane::Service)).is_none() {
            return;
        }
        let (Some(watch), Some(peer)) = (&mut self.watch, self.peers.get(key)) else { return };
        let over_rdma = || peer.endpoints.iter().flatten().filter(|endpoint| !endpoint.over_tcp);
        if over_rdma().next().is_some() {
            watch.note_stall(key, &peer.address.watch, || {
                over_rdma().filter_map(|it| it.start_flush()).collect()
            });
        }
    }

    pub(super) fn tick_watch(&mut self) {
        let Some(watch) = &mut self.watch else { return };
        let failures = watch.tick(Instant::now());
        if let Some(cause) = watch.obstacle.take()
            && !self.warnings.iter().any(|known| known.starts_with(UNWATCHED))
        {
            self.warnings.push(format!("{UNWATCHED}: {cause}"));
        }
        failures.into_iter().for_each(|(key, cause)| self.fail(key, cause));
    }

    /// Returns whether sockets are to be adjusted: at the first tick, after new connections in either direction, and
    /// once more half a second after the last of them.
    pub(super) fn count_tick(&mut self) -> bool {
        let connections = &self.data.shared.connections;
        connections.prune(self.peers.len());
        let quiet_ticks = if connections.take_new() { 0 } else { self.quiet_ticks };
        self.quiet_ticks = quiet_ticks.saturating_add(1);
        matches!(quiet_ticks, 0 | ADJUST_AGAIN_AFTER)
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
