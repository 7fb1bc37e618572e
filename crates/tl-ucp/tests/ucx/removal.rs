//! Removing peers.

use std::fs;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use allhands_tl_ucp::Config;
use allhands_transport::{Lane, PeerState, Sent};

use crate::messages::LIVE_BYTES;
use crate::support::*;

fn without_ranks(rank: u32) -> Config {
    Config { ranks: None, ..config(rank) }
}

/// `TL_UCP_TEST_PEERS=2000` makes it longer.
#[test]
fn memory_and_descriptors_stay_flat_over_many_short_lived_peers() {
    const WARM_UP: u32 = 20;
    /// UCX itself keeps about 150 bytes for each worker that it has been connected to.
    const UCX_BYTES_PER_PEER: usize = 256;
    let peers: u32 = std::env::var("TL_UCP_TEST_PEERS").map_or(200, |count| count.parse().unwrap());

    /// Our own heap, the heap with UCX's, and the open descriptors.
    fn usage(rank: &mut Rank) -> [usize; 3] {
        rank.idle_for(Duration::from_millis(100));
        // SAFETY: it only reads the allocator's counters.
        let heap = unsafe { libc::mallinfo2() };
        [
            LIVE_BYTES.load(Relaxed),
            heap.uordblks + heap.hblkhd,
            fs::read_dir("/proc/self/fd").unwrap().count(),
        ]
    }
    role(1, |channel| {
        for key in 1..=WARM_UP + peers {
            let mut rank = Rank::joined(&without_ranks(key), 0, channel);
            rank.exchange_message(0);
            rank.until_signal(channel);
        }
    });
    alone(&[], || {
        let mut other = spawn(1);
        let mut rank = Rank::new(&without_ranks(0));
        let mut before = [0; 3];
        for key in 1..=WARM_UP + peers {
            rank.exchange_addresses(key, &mut other.channel);
            rank.exchange_message(key);
            other.channel.signal();
            // Every other peer is removed before its exit has been noticed.
            if key % 2 == 0 {
                rank.failure_of(key);
                rank.transport.peer_state(Link(key));
                rank.transport.reject(Link(key), &header(0));
            }
            rank.transport.remove_peer(Link(key));
            rank.transport.tick();
            rank.seen = Seen::default();
            if key == WARM_UP {
                before = usage(&mut rank);
            }
        }
        other.join();
        let after = usage(&mut rank);
        let allowed = [4096, (64 << 10) + UCX_BYTES_PER_PEER * peers as usize, 0];
        assert!((0..3).all(|i| after[i] <= before[i] + allowed[i]), "{before:?}, then {after:?}");
    });
}

#[test]
fn a_removed_peer_is_not_reported_and_its_key_can_be_used_again() {
    role(1, |channel| {
        let mut rank = Rank::joined(&config(1), 0, channel);
        rank.exchange_message(0);
        rank.until_signal(channel);
    });
    for config in [config(0), without_ranks(0)] {
        let mut rank = Rank::new(&config);
        for _ in 0..2 {
            let mut other = spawn(1);
            rank.exchange_addresses(1, &mut other.channel);
            rank.exchange_message(1);
            other.kill();
            // A send finds the failure, which is reported only by a later progress.
            while rank.transport.try_send(Link(1), Lane::Data, &header(0), &[]) == Sent::Done {}
            rank.transport.remove_peer(Link(1));
            rank.transport.remove_peer(Link(1));
            assert_eq!(
                (rank.transport.lanes(Link(1)), rank.transport.peer_state(Link(1))),
                (None, PeerState::Unreachable)
            );
            rank.idle_for(Duration::from_millis(50));
            assert!(rank.seen.failures.is_empty() && !rank.transport.has_backlog());
        }
    }
}
