//! Where irregular and fused collectives enter the engine, and their callers promise that their buffers are valid.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, OnceLock};

use crate::buffer::{Grow, RawBuf, RawBufMut, RawGrow, RawPieces};
use crate::call::{Call, Irregular};
use crate::coll::PlanKey;
use crate::digest::digest_words;
use crate::dispatch::Subsystems;
use crate::engine::Engine;
use crate::irregular::{Block, Disagreement, Edge, Graph, NeighbourPlan, Strided, VectorArgs, check_graph};
use crate::requests::RequestId;
use crate::teams::no_such_rank;
use crate::{Error, Operation, Prepared, Request, Result, Team};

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

impl Vectors<'_> {
    fn validate(&self, size: usize) -> Result<(), String> {
        match self.sent.iter().map(|block| block.rank).chain([self.root]).find(|&rank| rank >= size) {
            Some(rank) => Err(no_such_rank(rank, size)),
            None => Ok(()),
        }
    }
}

impl Team {
    /// Starts a call. For a `blocking` caller it also waits, and returns a request that has ended.
    fn launch(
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
        vectors.validate(self.size()).map_err(|cause| self.refuse_irregular(vectors.kind, &cause, false))
    }

    /// Starts a collective of vectors. For a `blocking` caller it also waits for the end.
    ///
    /// # Safety
    /// As for [`start_transfer`](Self::start_transfer). The blocks lie within the input.
    pub unsafe fn start_vectors(&self, vectors: &Vectors, blocking: bool) -> Result<Request> {
        let Vectors { kind, root, element, input, sent, output, received } = *vectors;
        vectors.validate(self.size()).map_err(|cause| self.refuse_irregular(kind, &cause, true))?;
        // SAFETY: the caller keeps all three valid until the operation has ended.
        let (input, output, received) =
            unsafe { (RawBuf::new(input), RawGrow::new(output), RawGrow::new(received)) };
        let arguments = VectorArgs { kind, root, element, input, sent: sent.to_vec(), output, received };
        self.launch(blocking, |engine| {
            engine.update(|Subsystems { base, fabric, coll, .. }, _| {
                let call = Call::irregular(kind, root, element, base.teams[self.slot].tuning_digest);
                coll.start_procedure(base, fabric, self.slot, call, |steps| arguments.run(steps))
            })
        })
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

    /// Starts one of this team's plans. For a `blocking` caller it also waits for the end.
    ///
    /// # Safety
    /// As for [`start`](Self::start). The buffers [fit](NeighbourPlan::fits) the plan.
    pub unsafe fn start_neighbours(
        &self,
        plan: &NeighbourPlan,
        input: *const [u8],
        output: *mut [u8],
        blocking: bool,
    ) -> Result<Request> {
        // SAFETY: the caller keeps both valid until the operation has ended.
        let buffers = unsafe { (RawBuf::new(input), RawBufMut::new(output)) };
        self.launch(blocking, |engine| {
            engine.update(|Subsystems { base, fabric, coll, .. }, _| {
                coll.start_plan(base, fabric, self.slot, plan.as_call(), buffers)
            })
        })
    }

    /// Starts a collective whose result is copied to `pieces` before it ends. For a `blocking` caller it also waits.
    ///
    /// # Safety
    /// As for [`start`](Self::start), for the list of pieces and for each of them too. Their lengths add up to that
    /// of the packed buffer.
    pub unsafe fn start_fused(
        &self,
        operation: &Operation,
        pieces: Pieces,
        blocking: bool,
    ) -> Result<Request> {
        // SAFETY: the caller makes these promises.
        let (arguments, pieces) = unsafe {
            (operation.arguments(self.rank(), self.size()), RawPieces::new(pieces.packed, pieces.buffers))
        };
        self.launch(blocking, |engine| {
            let started = engine.start(self.slot, &arguments, 0, blocking)?;
            engine.update(|sub, _| sub.coll.unpack_at_end(started, pieces));
            Ok(started)
        })
    }
}
