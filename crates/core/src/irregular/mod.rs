//! Collectives whose lengths or partners are not the same on all ranks, or not known to the receivers.
//!
//! | Module | Job |
//! |---|---|
//! | [`vectors`] | The procedures that announce lengths, allocate, and then move the data. |
//! | [`routing`] | How ranks learn who sends to them, in `⌈log₂ n⌉` rounds. |
//! | [`graph`] | The procedure that compares the two ends of each edge, and the exchange along the edges. |
//! | [`grid`] | The shape of a grid. |
//! | [`messages`] | The plan for a list of sends and receives. |
//! | [`strided`] | Blocks that are not contiguous. |

mod graph;
mod grid;
mod messages;
mod routing;
mod strided;
mod vectors;

pub(crate) use self::graph::{Disagreement, check_graph};
pub use self::graph::{Edge, Graph, NeighbourPlan};
pub use self::grid::complete_shape;
pub use self::strided::Strided;
pub use self::vectors::Block;
pub(crate) use self::vectors::VectorArgs;
