//! The arguments of irregular and fused collectives, and the graphs and plans of neighbour exchanges.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, OnceLock};

use crate::buffer::Grow;
use crate::call::{Call, Irregular};
use crate::coll::PlanKey;
use crate::digest::digest_words;
use crate::dispatch::Subsystems;
use crate::engine::Engine;
use crate::irregular::{Block, Disagreement, Edge, Graph, NeighbourPlan, Strided, check_graph};
use crate::requests::RequestId;
use crate::teams::no_such_rank;
use crate::{Error, Prepared, Request, Result, Team};

/// One rank's part in a collective of vectors whose lengths the receivers do not know.
#[derive(Clone, Copy, Debug)]
pub struct Vectors<'a> {
    /// A bcast, gather, allgather or alltoall of vectors, or a sparse exchange.
    pub kind: Irregular,
    /// The root; 0 where there is none.
    pub root: usize,
    /// The bytes in an element: at least one, and the same on all ranks.
    pub element: usize,
    /// This rank's vector. That of a bcast is its output, which on the root is grown to the length that it has.
    pub input: *const [u8],
    /// The blocks of the input, by ascending rank, in an alltoall or a sparse exchange. They are copied at the start.
    pub sent: &'a [Block],
    /// Gets all that this rank receives, in rank order.
    pub output: *mut dyn Grow,
    /// Gets a [`Block`] of the output for each source, once all data has come. A bcast leaves it empty.
    pub received: *mut dyn Grow,
}

/// The buffers that a fused collective's one buffer was packed from.
#[derive(Clone, Copy, Debug)]
pub struct Pieces {
    /// The collective's buffer.
    pub packed: *const [u8],
    /// Where its bytes belong, one buffer after another.
    pub buffers: *const [*mut [u8]],
}

impl Team {
    /// Starts a call. For a `blocking` caller it also waits, and returns a request that has ended.
    pub(super) fn launch(
        &self,
        blocking: bool,
        start: impl FnOnce(&mut Engine) -> Result<Option<RequestId>>,
    ) -> Result<Request> {
        let running = self.shared.guarded(self.shared.enter()?, |mut engine| match start(&mut engine)? {
            Some(id) if blocking => self.shared.wait(engine, id).map(|()| None),
            started => Ok(started),
        })?;
        if running.is_some() {
            self.shared.leave_running();
        }
        Ok(Request::new(&self.shared, running))
    }

    /// The error for an irregular call's arguments. One that was `started` uses up its number, to stay in step.
    #[cold]
    pub fn refuse_irregular(&self, kind: Irregular, cause: &str, started: bool) -> Error {
        let refuse = |sub: &mut Subsystems| {
            let team = &mut sub.base.teams[self.slot];
            started.then(|| team.record(Call::refused_irregular(kind)));
            Error::invalid(format!("{} was refused: {cause}", team.subject(kind.name(), None)))
        };
        self.shared.enter().map_or_else(|error| error, |mut engine| engine.update(|sub, _| refuse(sub)))
    }

    /// Finds what would make a start fail, without counting as a call.
    pub fn check_vectors(&self, vectors: &Vectors) -> Result<()> {
        self.validate_vectors(vectors, false)
    }

    pub(super) fn validate_vectors(&self, vectors: &Vectors, started: bool) -> Result<()> {
        let mut ranks = vectors.sent.iter().map(|block| block.rank).chain([vectors.root]);
        match ranks.find(|&rank| rank >= self.size()) {
            Some(rank) => Err(self.refuse_irregular(vectors.kind, &no_such_rank(rank, self.size()), started)),
            None => Ok(()),
        }
    }

    /// The graph with these edges of this rank. It is a collective, which starts at the call.
    ///
    /// If the ends of any edge disagree, all ranks get the same error, and the team lives on.
    pub fn graph(
        &self,
        sources: Vec<Edge>,
        destinations: Vec<Edge>,
    ) -> impl Future<Output = Result<Graph>> + Send {
        let number = self.count_child(digest_words("graph", [])).unwrap_or(0) as u32;
        let graph = Graph { team: self.id, number, own: self.rank(), sources, destinations };
        let found = Arc::<OnceLock<Disagreement>>::default();
        let request = self.launch(false, |engine| {
            engine.update(|Subsystems { base, fabric, coll, .. }, _| {
                let check = |steps| check_graph(&graph, steps, Arc::clone(&found));
                coll.start_procedure(
                    base,
                    fabric,
                    self.slot,
                    Call::irregular(Irregular::Graph, 0, 0, 0),
                    check,
                )
            })
        });
        async move {
            request?.await?;
            match found.get() {
                Some(found) => {
                    Err(self.refuse_irregular(Irregular::Graph, &found.describe(self.size()), false))
                }
                None => Ok(graph),
            }
        }
    }

    /// Plans an exchange on one of this team's graphs, between buffers of so many elements, or says what is wrong.
    /// In place there is no input.
    ///
    /// # Panics
    /// Unless the layouts have the entries that the graph's edges name.
    pub fn plan_neighbours(
        &self,
        graph: &Graph,
        element: usize,
        sent: (Option<usize>, &[Strided]),
        received: (usize, &[Strided]),
    ) -> Result<NeighbourPlan, String> {
        static PLANS: AtomicU64 = AtomicU64::new(0);
        if (graph.team, graph.own) != (self.id, self.rank()) {
            return Err("the graph belongs to another team; use the team that it was made on".into());
        }
        NeighbourPlan::new(graph, PlanKey::numbered(PLANS.fetch_add(1, Relaxed)), element, sent, received)
    }

    /// Keeps one of this team's plans compiled.
    pub fn prepare_neighbours(&self, plan: &NeighbourPlan) -> Result<Prepared> {
        self.shared
            .enter()?
            .update(|sub, _| sub.coll.prepare_plan(&mut sub.base, self.slot, plan.as_call(), plan.lengths))?;
        Ok(Prepared::new(self, plan.key))
    }
}
