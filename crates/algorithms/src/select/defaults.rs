//! The defaults for teams that can be measured on one machine: a single host, or a few ranks over a network.

use crate::Algorithm::{self, *};
use crate::Collective::*;
use crate::{Shape, Topology};

const KIB: usize = 1 << 10;

/// The largest team in which every rank talks to every other by default.
const FLAT_LIMIT: u32 = 16;

/// The same when ranks outnumber cores, so that every round costs a time slice.
const OVERSUBSCRIBED_FLAT_LIMIT: u32 = 32;

/// The largest team over a network that is not left to the cost model.
const NETWORK_LIMIT: u32 = 8;

/// The smallest team over a network whose alltoallv is hybrid. Its logarithmic rounds are then few beside the
/// messages of large blocks, which they cannot replace.
const HYBRID_FROM: u32 = 16;

/// What the cost model assumes for the blocks of a v-collective, whose lengths selection must not use.
pub(super) const ASSUMED_BLOCK: usize = KIB;

/// The algorithm and radix for a call, or `None` to leave it to the cost model.
pub(super) fn measured(shape: &Shape, topology: &Topology) -> Option<(Algorithm, u32)> {
    let (n, hosts) = (topology.size(), topology.hosts());
    let flat_limit = if topology.is_oversubscribed() { OVERSUBSCRIBED_FLAT_LIMIT } else { FLAT_LIMIT };
    match hosts {
        1 if n <= flat_limit => Some(one_host(shape, n as usize, topology.is_oversubscribed())),
        1 => by_tiers(shape),
        _ if shape.collective == Alltoallv && wants_hybrid(topology) => Some((Hybrid, 2)),
        _ if n > NETWORK_LIMIT => None,
        // The rules below were measured on loopback, where only the processors' time counts. The cost model does
        // not know that an allgather needs segments on a slow link, which its other algorithms lack.
        _ if n > 2 && !shape.collective.is_vector() && topology.is_bound_by_link(shape.bytes) => {
            (shape.collective == Allgather && hosts == n).then_some((Flat, 0))
        }
        _ if hosts < n => by_tiers(shape).or(Some(network(shape, n, topology.is_oversubscribed()))),
        _ => Some(network(shape, n, topology.is_oversubscribed())),
    }
}

/// Whether messages cost so much processor time that saving them is worth the copies. With RDMA they do not.
fn wants_hybrid(topology: &Topology) -> bool {
    let n = topology.size();
    n >= HYBRID_FROM && Hybrid.fits(n) && (topology.is_ethernet() || topology.is_oversubscribed())
}

fn one_host(shape: &Shape, n: usize, oversubscribed: bool) -> (Algorithm, u32) {
    match shape.collective {
        // A second round costs oversubscribed ranks another turn on the core.
        Allreduce if shape.bytes > 32 * KIB / if oversubscribed { 2 } else { n } => (FlatSra, 0),
        Reduce if shape.bytes > if n == 2 { 256 * KIB } else { 64 * KIB } => (FlatSra, 0),
        Scan if n == 2 && shape.bytes > 128 * KIB => (Knomial, 2),
        Scan if n > 2 && shape.bytes > 128 * KIB * if oversubscribed { 1 } else { n } => (Linear, 0),
        Scan if n > 3 && shape.bytes > 32 * KIB => (Knomial, 2),
        _ => (Flat, 0),
    }
}

/// A large host, or a few hosts with several ranks.
fn by_tiers(shape: &Shape) -> Option<(Algorithm, u32)> {
    match shape.collective {
        Allreduce | Reduce if shape.bytes > 32 * KIB => Some((HierMulti, 4)),
        Allreduce | Reduce | Bcast | Barrier => Some((Hier, 4)),
        _ => None,
    }
}

/// A few ranks over TCP, where each message costs microseconds of processor time.
fn network(shape: &Shape, n: u32, oversubscribed: bool) -> (Algorithm, u32) {
    match shape.collective {
        Allreduce if n == 2 && shape.bytes > 256 * KIB => (FlatSra, 0),
        _ if n == 2 => (Flat, 0),
        Allreduce if shape.bytes > 64 * KIB => (FlatSra, 0),
        Allreduce | Barrier => (Knomial, 2),
        Bcast if shape.bytes > 64 * KIB => (Knomial, 3),
        Reduce if shape.bytes > 64 * KIB => (Knomial, 2),
        // When ranks take turns on the cores, the number of messages counts, and not that of rounds.
        Allgather | ReduceScatter | Bcast if oversubscribed && n > 4 && shape.bytes <= 4 * KIB => {
            (Knomial, 2)
        }
        Allgather if shape.bytes <= 8 * KIB => (Bruck, 2),
        ReduceScatter if shape.bytes <= 8 * KIB => (Circulant, 0),
        Alltoall if shape.bytes > 256 * KIB => (Pairwise, 2),
        Alltoall if n > 4 && shape.bytes <= KIB => (Bruck, 2),
        _ => (Flat, 0),
    }
}

/// Whether the cost model may choose an algorithm. It knows nothing of the connections, the memory and the
/// contention that talking to all ranks at once takes.
pub(super) fn scales(algorithm: Algorithm, shape: &Shape, topology: &Topology) -> bool {
    let all_at_once = matches!((shape.collective, algorithm), (_, Flat | FlatSra) | (Allgather, Linear));
    !all_at_once || topology.size() <= FLAT_LIMIT
}

/// The radix of an algorithm that a rule names without one.
pub(super) fn radix(algorithm: Algorithm) -> u32 {
    match algorithm {
        Bruck | Hybrid => 2,
        Linear | Batched | Pairwise => 8,
        _ => 4,
    }
}

/// The bytes in a segment (0: do not cut) and how many segments run at once.
/// Selection then shortens segments that would need too much scratch.
pub(super) fn pipeline(algorithm: Algorithm, shape: &Shape, topology: &Topology) -> (usize, u32) {
    let n = topology.size() as usize;
    let is_staged = topology.hosts() == 1 && !topology.has_single_copy();
    match (shape.collective, algorithm) {
        // Pieces that stay in the cache from the reduction to the allgather.
        (Allreduce, FlatSra) if topology.hosts() == 1 => (64 * KIB * n, 1),
        (ReduceScatter | ReduceScatterv, Flat) if topology.hosts() == 1 => (64 * KIB, 1),
        (Allgather, Flat) if topology.hosts() == 1 && n > 2 => (128 * KIB, 1),
        // The kernel copies best in one go, but chunks should be read while they are in the cache.
        (Allgather, Flat) if is_staged && n == 2 => (32 * KIB, 1),
        (Alltoall, Flat) if is_staged && n > 1 => (64 * KIB, 1),
        (Bcast, Flat) if topology.hosts() == 1 && topology.is_oversubscribed() && n > 2 => (128 * KIB, 1),
        // Long messages to several hosts at once would fill the links' queues, and TCP shares those unevenly.
        (Allgather, Flat | Linear | Batched) | (Alltoall, Flat | Pairwise)
            if topology.hosts() > 2 && topology.is_bound_by_link(shape.bytes) =>
        {
            (256 * KIB, 2)
        }
        // Sockets then hold no more than the cache does.
        (Alltoall, Pairwise) if topology.is_oversubscribed() => (256 * KIB, 1),
        (Allreduce | Reduce, FlatSra) => (256 * KIB * n, 2),
        // These cut each segment up further, so they want long ones.
        (Allreduce | Reduce, SraKnomial | Srg | Ring | Circulant | HierMulti) => (1024 * KIB, 2),
        (Bcast, Flat | SagKnomial) => (0, 1),
        (Bcast, Circulant) => (32 * KIB, 1),
        (Bcast, HierMulti) => (1024 * KIB, 4),
        (Allreduce | Bcast | Reduce, Dbt) | (Scan | Exscan, Linear) => (128 * KIB, 16),
        (Allreduce | Bcast | Reduce | Scan | Exscan | ReduceScatter | ReduceScatterv, _) => (256 * KIB, 4),
        (Allgather, Hier | HierMulti) => (256 * KIB, 2),
        (Alltoall, _) if shape.in_place => (256 * KIB, 2),
        (Alltoallv, _) => (256 * KIB, 8),
        _ => (0, 1),
    }
}
