//! Who sends to whom in a neighbourhood collective.

use std::fmt;
use std::sync::Arc;

use allhands_core::wait::block_on;
use allhands_core::{self as core, Edge};

use crate::{Result, Team};

/// A rank, or nobody: what lies beyond the edge of a grid.
///
/// It is no `Option`, since `None` in place of a rank means [any rank](crate::ANY_RANK). A [`Graph`] and a
/// [`Shift`](crate::Shift) take it, and an ordinary receive does not:
///
/// ```compile_fail,E0277
/// # let world = allhands::Context::from_env().unwrap().world();
/// world.recv(&mut [0u8], allhands::Neighbour::Nobody, 0);
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Neighbour {
    /// This rank of the team.
    Rank(usize),
    /// Nothing is sent to it, and the block that would come from it stays as it is.
    Nobody,
}

impl From<usize> for Neighbour {
    fn from(rank: usize) -> Self {
        Self::Rank(rank)
    }
}

/// This rank's sources and destinations in a [`NeighbourExchange`](crate::NeighbourExchange), from [`Team::graph`]
/// or [`Grid::graph`](crate::Grid::graph). Clones are the same graph.
#[derive(Clone)]
pub struct Graph(pub(super) Arc<Lists>);

pub(super) struct Lists {
    pub edges: core::Graph,
    sources: Vec<Neighbour>,
    destinations: Vec<Neighbour>,
}

impl Graph {
    /// Starts to make a graph. Edges between the same ranks match in the order of their entries' keys.
    pub(super) fn start<K: Ord>(
        team: &Team,
        sources: Vec<(Neighbour, K)>,
        destinations: Vec<(Neighbour, K)>,
    ) -> impl Future<Output = Result<Self>> + Send {
        let [(sources, incoming), (destinations, outgoing)] = [sources, destinations].map(|list| {
            let edge = |(entry, (neighbour, _)): (usize, &(Neighbour, K))| match *neighbour {
                Neighbour::Rank(rank) => Some(Edge { rank, entry }),
                Neighbour::Nobody => None,
            };
            let mut edges: Vec<Edge> = list.iter().enumerate().filter_map(edge).collect();
            edges.sort_by_key(|edge| &list[edge.entry].1);
            (list.into_iter().map(|(neighbour, _)| neighbour).collect::<Vec<_>>(), edges)
        });
        let edges = team.inner.graph(incoming, outgoing);
        async { Ok(Self(Arc::new(Lists { edges: edges.await?, sources, destinations }))) }
    }

    /// Where each block that this rank receives comes from.
    pub fn sources(&self) -> &[Neighbour] {
        &self.0.sources
    }

    /// Where each block that this rank sends goes.
    pub fn destinations(&self) -> &[Neighbour] {
        &self.0.destinations
    }
}

impl fmt::Debug for Graph {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Graph")
            .field("sources", &self.sources())
            .field("destinations", &self.destinations())
            .finish()
    }
}

/// Graphs, for neighbourhood collectives.
impl Team {
    /// The graph in which this rank receives from `sources` and sends to `destinations`. It is a collective.
    ///
    /// Each entry is a rank or a [`Neighbour`]. A rank may list itself, and list another several times: the n-th
    /// edge to a rank is that rank's n-th edge from this one. If the two ends of any edge disagree, all ranks get an
    /// [`InvalidArgument`](crate::Error::InvalidArgument) that names it, and the team lives on.
    pub fn graph(
        &self,
        sources: impl IntoIterator<Item: Into<Neighbour>>,
        destinations: impl IntoIterator<Item: Into<Neighbour>>,
    ) -> Result<Graph> {
        block_on(self.graph_async(sources, destinations))
    }

    /// As [`graph`](Self::graph), without blocking. Like any collective, it starts at the call.
    pub fn graph_async(
        &self,
        sources: impl IntoIterator<Item: Into<Neighbour>>,
        destinations: impl IntoIterator<Item: Into<Neighbour>>,
    ) -> impl Future<Output = Result<Graph>> + Send {
        let sources = sources.into_iter().map(|it| (it.into(), ())).collect();
        Graph::start(self, sources, destinations.into_iter().map(|it| (it.into(), ())).collect())
    }
}
