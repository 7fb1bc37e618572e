//! A call, as far as planning needs to know it: sizes and properties, but no pointers and no datatype.

use crate::Rank;

macro_rules! collectives {
    ($($variant:ident = $name:literal,)*) => {
        /// The collectives.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
        #[allow(missing_docs, reason = "the names are MPI's and UCC's")]
        pub enum Collective { $($variant,)* }

        impl Collective {
            /// Every collective, in the order of the discriminants.
            pub const ALL: [Self; [$($name),*].len()] = [$(Self::$variant),*];

            /// The name in settings and messages.
            pub const fn name(self) -> &'static str {
                [$($name),*][self as usize]
            }
        }
    };
}

collectives! {
    Allgather = "allgather",
    Allgatherv = "allgatherv",
    Allreduce = "allreduce",
    Alltoall = "alltoall",
    Alltoallv = "alltoallv",
    Barrier = "barrier",
    Bcast = "bcast",
    Fanin = "fanin",
    Fanout = "fanout",
    Gather = "gather",
    Gatherv = "gatherv",
    Reduce = "reduce",
    ReduceScatter = "reduce_scatter",
    ReduceScatterv = "reduce_scatterv",
    Scatter = "scatter",
    Scatterv = "scatterv",
    Scan = "scan",
    Exscan = "exscan",
}

impl Collective {
    /// Whether it has a root.
    pub const fn is_rooted(self) -> bool {
        use Collective::*;
        matches!(self, Bcast | Fanin | Fanout | Gather | Gatherv | Reduce | Scatter | Scatterv)
    }

    /// Whether it combines values.
    pub const fn is_reduction(self) -> bool {
        use Collective::*;
        matches!(self, Allreduce | Reduce | ReduceScatter | ReduceScatterv | Scan | Exscan)
    }

    /// Whether its blocks are described by [`Extents`].
    pub const fn is_vector(self) -> bool {
        use Collective::*;
        matches!(self, Allgatherv | Alltoallv | Gatherv | ReduceScatterv | Scatterv)
    }
}

/// The freedom that an algorithm has in combining values. All ranks get the same bits under each.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub enum Order {
    /// Any order and grouping.
    #[default]
    Any,
    /// Rank order, in any grouping: the operation is not commutative.
    Ranks,
    /// One tree over the ranks in order, which depends on nothing but the team's size.
    Canonical,
}

/// A call's sizes and properties. With the extents, it is the key of the plan cache.
///
/// With `n` ranks and `b` for `bytes`, the buffers of rank `r` are:
///
/// | Collective | Input | Output | In place, the output alone |
/// |---|---|---|---|
/// | bcast | | `b` | always |
/// | allreduce, scan, exscan | `b` | `b` | holds the input; exscan leaves rank 0's untouched |
/// | reduce | `b` | root: `b` | root: holds the input |
/// | allgather, gather | `b` | `n b` (gather: root) | holds the input at block `r` |
/// | alltoall | `n b` | `n b` | holds the input |
/// | scatter | root: `n b` | `b` | root: holds the input, and is only read |
/// | reduce_scatter | `n b` | `b` | holds the input; the result lands at block `r`, the rest is unspecified |
///
/// The v-collectives are alike, with the blocks that [`Extents`] describes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Shape {
    /// The collective.
    pub collective: Collective,
    /// The root; 0 where there is none.
    pub root: Rank,
    /// The vector of bcast, allreduce, reduce and the scans, else one rank's block. In allgatherv, gatherv,
    /// scatterv and reduce_scatterv it is this rank's own block, and in alltoallv 0.
    pub bytes: usize,
    /// A reduction is cut only at multiples of this many bytes. 1 for collectives that only move data.
    pub element: u32,
    /// There is no input buffer. Ranks may differ in this, except in alltoall and alltoallv.
    pub in_place: bool,
    /// How values may be combined.
    pub order: Order,
    /// The buffers hold 16-bit floats, which travel and accumulate as `f32`.
    pub widen: bool,
    /// The sums are divided by the team's size.
    pub average: bool,
}

/// Where one rank's block lies in a buffer, in bytes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Extent {
    /// From the buffer's start.
    pub offset: usize,
    /// The block's length.
    pub len: usize,
}

/// The blocks of a v-collective, one for each rank, or none on a side that has a single block.
///
/// They describe the same side in place: `input` for scatterv (root) and reduce_scatterv, `output` for
/// allgatherv, gatherv (root) and alltoallv. Alltoallv has both unless it is in place.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Extents<'a> {
    /// The blocks that are sent.
    pub input: &'a [Extent],
    /// The blocks that are received.
    pub output: &'a [Extent],
}
