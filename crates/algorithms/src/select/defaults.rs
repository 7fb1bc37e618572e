//! The defaults for teams that can be measured on one machine: a single host, or a few ranks over a network.

use crate::Algorithm::{self, *};
use crate::Collective::*;
use crate::{Shape, Topology};

const KIB: usize = 1 << 10;

/// The algorithm and radix for a call, or `None` to leave it to the cost model.
pub(super) fn measured(shape: &Shape, topology: &Topology) -> Option<(Algorithm, u32)> {
    let n = topology.size() as usize;
    Some((if shape.collective == Allreduce && shape.bytes > 16 * KIB / n { FlatSra } else { Flat }, 0))
}

/// The radix of an algorithm that a rule names without one.
pub(super) fn radix(algorithm: Algorithm) -> u32 {
    match algorithm {
        Bruck => 2,
        Linear | Batched | Pairwise => 8,
        _ => 4,
    }
}

/// The bytes in a segment (0: do not cut) and how many segments run at once.
/// Selection then shortens segments that would need too much scratch.
pub(super) fn pipeline(algorithm: Algorithm, shape: &Shape, topology: &Topology) -> (usize, u32) {
    let n = topology.size() as usize;
    match (shape.collective, algorithm) {
        // Pieces that stay in the cache from the reduction to the allgather.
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
