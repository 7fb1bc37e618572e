//! The catalogue: which algorithms each collective has, and what selection must know about them.

use std::fmt;

use crate::collectives::hybrid;
use crate::{Collective, Order, Shape, Topology};

/// The radix of the tree of [`Order::Canonical`]. Teams up to this size simply add from left to right.
pub const CANONICAL_RADIX: u32 = 8;

/// A communication pattern. [`Collective::algorithms`] says which collectives have it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Algorithm {
    /// Each rank sends directly to all that need its data, in one round.
    Flat,
    /// A flat reduce-scatter, then a flat allgather or gather.
    FlatSra,
    /// A tree or butterfly of any radix.
    Knomial,
    /// A k-nomial reduce-scatter, then a k-nomial allgather.
    SraKnomial,
    /// A k-nomial scatter, then a k-nomial allgather.
    SagKnomial,
    /// A k-nomial reduce-scatter, then a k-nomial gather.
    Srg,
    /// Two binary trees that carry half of the data each.
    Dbt,
    /// Each rank passes data to the next.
    Ring,
    /// Exchanges with the left and the right neighbour in turn.
    Neighbor,
    /// Bruck's algorithms, at any radix.
    Bruck,
    /// An allgather whose distances halve as its data doubles.
    Sparbit,
    /// A separate message for each peer.
    Linear,
    /// Like linear, a few peers at a time.
    Batched,
    /// An alltoall that serves a few peers at a time.
    Pairwise,
    /// An alltoallv that sends small blocks by Bruck's alltoall, and large ones pairwise.
    Hybrid,
    /// Träff's algorithms: logarithmic rounds and optimal volume at any team size.
    Circulant,
    /// A barrier of logarithmic rounds at any team size.
    Dissemination,
    /// Within hosts and between them, through one leader on each.
    Hier,
    /// Within hosts and between them, through several leaders on each.
    HierMulti,
    /// An alltoall that puts its blocks into windows. It has no plan, so it is never selected for other buffers.
    Onesided,
    /// An allreduce that gets from windows and puts into them. It has no plan either.
    SlidingWindow,
}

impl Collective {
    /// The algorithms that implement it.
    pub const fn algorithms(self) -> &'static [Algorithm] {
        use {Algorithm::*, Collective::*};
        match self {
            Allgather => {
                &[Flat, Knomial, Ring, Neighbor, Bruck, Sparbit, Linear, Batched, Circulant, Hier, HierMulti]
            }
            Allgatherv | ReduceScatterv => &[Flat, Ring, Knomial, Circulant],
            Allreduce => &[Flat, FlatSra, Knomial, SraKnomial, Dbt, Ring, Circulant, Hier, HierMulti],
            Alltoall => &[Flat, Pairwise, Bruck, Hier],
            Alltoallv => &[Flat, Pairwise, Hybrid],
            Barrier => &[Flat, Knomial, Dissemination, Hier],
            Bcast => &[Flat, Knomial, SagKnomial, Dbt, Circulant, Hier, HierMulti],
            Fanin | Fanout => &[Flat, Knomial],
            Gather | Scatter | Scan | Exscan => &[Flat, Knomial, Linear],
            Gatherv | Scatterv => &[Flat, Linear],
            Reduce => &[Flat, FlatSra, Knomial, Dbt, Srg, Hier, HierMulti],
            ReduceScatter => &[Flat, Ring, Knomial, Circulant, Hier, HierMulti],
        }
    }
}

impl Algorithm {
    /// The name in settings and messages.
    pub const fn name(self) -> &'static str {
        match self {
            Self::Flat => "flat",
            Self::FlatSra => "flat_sra",
            Self::Knomial => "knomial",
            Self::SraKnomial => "sra_knomial",
            Self::SagKnomial => "sag_knomial",
            Self::Srg => "srg",
            Self::Dbt => "dbt",
            Self::Ring => "ring",
            Self::Neighbor => "neighbor",
            Self::Bruck => "bruck",
            Self::Sparbit => "sparbit",
            Self::Linear => "linear",
            Self::Batched => "batched",
            Self::Pairwise => "pairwise",
            Self::Hybrid => "hybrid",
            Self::Circulant => "circulant",
            Self::Dissemination => "dissemination",
            Self::Hier => "hier",
            Self::HierMulti => "hier_multi",
            Self::Onesided => "onesided",
            Self::SlidingWindow => "sliding_window",
        }
    }

    /// Whether the radix changes what it does in this collective.
    pub const fn has_radix(self, collective: Collective) -> bool {
        use {Algorithm::*, Collective::*};
        match self {
            Knomial | SraKnomial | SagKnomial | Srg | Bruck | Batched | Pairwise | Hybrid | Dissemination => {
                true
            }
            Linear => collective.is_rooted(),
            Hier => !matches!(collective, ReduceScatter),
            HierMulti => matches!(collective, Bcast | Reduce),
            Flat | FlatSra | Dbt | Ring | Neighbor | Sparbit | Circulant | Onesided | SlidingWindow => false,
        }
    }

    /// Whether it needs whole blocks side by side, so that cutting them would only add copies.
    pub(crate) fn wants_whole_blocks(self, collective: Collective) -> bool {
        collective == Collective::Allgather
            && matches!(self, Self::Knomial | Self::Neighbor | Self::Circulant)
    }

    /// Whether it has a plan for a team of this size: one whose messages between a pair of ranks can all be numbered,
    /// and whose slots fit in scratch.
    pub(crate) fn fits(self, size: u32) -> bool {
        self != Self::Onesided
            && (self != Self::Hybrid || hybrid::longest_in_scratch(size) > 0)
            && (!matches!(self, Self::Ring | Self::Neighbor | Self::Sparbit) || size <= 1 << 15)
    }

    /// Whether, at this radix, it combines values as the call demands.
    pub(crate) fn keeps_order(self, shape: &Shape, topology: &Topology, radix: u32) -> bool {
        use Algorithm::*;
        let size = topology.size();
        if !shape.collective.is_reduction() || size == 1 {
            return true;
        }
        match (shape.order, self) {
            (Order::Any, _) | (Order::Ranks, Flat | FlatSra | Linear | Knomial | SraKnomial | Srg) => true,
            (Order::Ranks, Hier) => {
                topology.is_consecutive() && shape.collective != Collective::ReduceScatter
            }
            (Order::Canonical, Flat | FlatSra | Linear) => size <= CANONICAL_RADIX,
            (Order::Canonical, Knomial | SraKnomial | Srg) => radix.min(size) == CANONICAL_RADIX.min(size),
            _ => false,
        }
    }

    /// An upper bound on any rank's scratch, in segments' lengths. Zero if it needs none.
    pub(crate) fn scratch_factor(self, shape: &Shape, topology: &Topology) -> usize {
        use {Algorithm::*, Collective::*};
        let n = topology.size() as usize;
        let plain = match (shape.collective, self) {
            (Allreduce, FlatSra | Flat) | (Scan | Exscan, Flat) => 1,
            (Allreduce | Reduce | Scan | Exscan, _) => 3,
            (ReduceScatter | ReduceScatterv, Flat) => 1,
            (ReduceScatter | ReduceScatterv, Ring) => 2,
            (ReduceScatter | ReduceScatterv, _) => 2 * n,
            (Allgather, Bruck | Hier | HierMulti) | (Allgatherv, Knomial | Circulant) => n,
            (Gather | Scatter, Knomial) => n,
            (Alltoall, Bruck) => 4 * n,
            (Alltoall, Hier) => (2 * topology.largest_host() as usize + 3) * n,
            (Alltoall, _) if shape.in_place => n,
            // The slots of the small blocks may take as much again.
            (Alltoallv, Hybrid) => 2 * usize::from(shape.in_place),
            (Alltoallv, _) => usize::from(shape.in_place),
            _ => 0,
        };
        match shape.collective {
            ReduceScatter | ReduceScatterv if shape.widen => 2 * (plain + n),
            _ if shape.widen => 2 * (plain + 1),
            _ => plain,
        }
    }
}

impl fmt::Display for Algorithm {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}
