//! The neighbourhood collective.

use std::ops::Range;

use allhands_core::{Irregular, NeighbourPlan, Prepared, Request};

use super::irregular;
use crate::cuda::require_host;
use crate::transfer::{bytes, bytes_mut};
use crate::{Buffer, BufferMut, Buffers, Graph, Result, Strided, Team};

/// Where a neighbour's block lies in a buffer, in elements: a count (`usize`) of those that follow the block before
/// it, a `Range<usize>`, or a [`Strided`].
pub trait BlockLayout: sealed::Sealed {}

mod sealed {
    pub trait Sealed {
        /// The block, if the one before it ended at `end`.
        fn after(&self, end: usize) -> super::Strided;
    }
}
use sealed::Sealed;

impl<P: Sealed> BlockLayout for P {}

impl Sealed for usize {
    fn after(&self, end: usize) -> Strided {
        // A sum that wraps gives a backward range, which is refused.
        (end..end.wrapping_add(*self)).into()
    }
}

impl Sealed for Range<usize> {
    fn after(&self, _: usize) -> Strided {
        self.clone().into()
    }
}

impl Sealed for Strided {
    fn after(&self, _: usize) -> Strided {
        self.clone()
    }
}

impl<P: Sealed> Sealed for &P {
    fn after(&self, end: usize) -> Strided {
        P::after(self, end)
    }
}

fn lay_out(entries: impl IntoIterator<Item: BlockLayout>) -> Vec<Strided> {
    let mut end = 0;
    let place = |entry| {
        let block = Sealed::after(&entry, end);
        end = block.end();
        block
    };
    entries.into_iter().map(place).collect()
}

/// Sends a block to each destination in a [`Graph`], and receives one from each source.
///
/// All ranks of the team call it, but each waits only for its neighbours. With [`Team::prepare`] it is checked and
/// planned once.
///
/// ```
/// use allhands::NeighbourExchange;
///
/// # allhands::threads(3, |world| {
/// // Two cells of a line, with a ghost cell on either side.
/// let (rank, line) = (world.rank(), world.grid([0], [false])?.graph(&[[-1], [1]])?);
/// let cells = vec![99, 2 * rank, 2 * rank + 1, 99];
/// let cells = world.run(NeighbourExchange::new(&line, cells, [1..2, 2..3], [0..1, 3..4]))?;
/// assert_eq!(cells, [[99, 0, 1, 2], [1, 2, 3, 4], [3, 4, 5, 99]][rank]);
/// # Ok(()) }).unwrap();
/// ```
#[must_use = "an operation does nothing until a team runs it"]
pub struct NeighbourExchange<B: Buffers> {
    buffers: B,
    graph: Graph,
    /// Unless each destination gets the whole input.
    sent: Option<Vec<Strided>>,
    received: Vec<Strided>,
    /// From the first run on, with the bytes of the input that it was made for.
    plan: Option<(NeighbourPlan, usize)>,
}

impl<B: Buffers> NeighbourExchange<B> {
    /// An alltoall among neighbours. `sent` has an entry for each destination, and `received` one for each source.
    ///
    /// The two blocks of an edge have the same number of elements. Those of [`Nobody`](crate::Neighbour::Nobody) are
    /// ignored. In place, all blocks lie in the one buffer. A block that is received overlaps no other.
    pub fn new(
        graph: &Graph,
        buffers: B,
        sent: impl IntoIterator<Item: BlockLayout>,
        received: impl IntoIterator<Item: BlockLayout>,
    ) -> Self {
        Self {
            buffers,
            graph: graph.clone(),
            sent: Some(lay_out(sent)),
            received: lay_out(received),
            plan: None,
        }
    }

    /// The plan for the buffers as they are now, and their bytes; or what is wrong.
    fn describe(&mut self, team: &Team) -> Result<(&NeighbourPlan, *const [u8], *mut [u8]), String> {
        if self.buffers.pack()?.is_some() {
            return Err("a fused list has no neighbours' blocks; pass one buffer, or a pair".into());
        }
        require_host(self.buffers.locate_sides().memory, "the buffers")?;
        let (input, mut output) = self.buffers.sides();
        let (inputs, outputs) = (input.map(<[_]>::len), output.len());
        let (input, output) = (bytes(&input.unwrap_or_default()), bytes_mut(&mut output));
        let serves = |(plan, made_for): &(NeighbourPlan, usize)| {
            plan.fits(input.len(), output.len()) && (self.sent.is_some() || *made_for == input.len())
        };
        if !self.plan.as_ref().is_some_and(serves) {
            self.plan = Some((self.make_plan(team, inputs, outputs)?, input.len()));
        }
        Ok((&self.plan.as_ref().expect("it was just made").0, input, output))
    }

    /// Plans for buffers of so many elements. In place there is no input.
    fn make_plan(&self, team: &Team, input: Option<usize>, output: usize) -> Result<NeighbourPlan, String> {
        let (sources, destinations) = (self.graph.sources().len(), self.graph.destinations().len());
        let sent = self.sent.clone().unwrap_or_else(|| vec![(0..input.unwrap_or(0)).into(); destinations]);
        check_entries("send", sent.len(), "destinations", destinations)?;
        check_entries("receive", self.received.len(), "sources", sources)?;
        let (graph, element) = (&self.graph.0.edges, size_of::<B::Element>());
        team.inner.plan_neighbours(graph, element, (input, &sent), (output, &self.received))
    }

    unsafe fn launch(&mut self, team: &Team, blocking: bool) -> Result<Request> {
        let (plan, input, output) = self.describe(team).map_err(|cause| refuse(team, &cause, true))?;
        // SAFETY: the buffers fit the plan, the borrows keep them apart, and the caller keeps them. An operation is
        // only ever run by the team that made its plan.
        unsafe { team.inner.start_neighbours(plan, input, output, blocking) }
    }

    fn plan(&mut self, team: &Team) -> Result<Option<Prepared>> {
        let (plan, ..) = self.describe(team).map_err(|cause| refuse(team, &cause, false))?;
        team.inner.prepare_neighbours(plan).map(Some)
    }
}

impl<I: Buffer, O: BufferMut<Element = I::Element>> NeighbourExchange<(I, O)> {
    /// An allgather among neighbours: each destination gets the whole input.
    pub fn allgather(graph: &Graph, buffers: (I, O), received: impl IntoIterator<Item: BlockLayout>) -> Self {
        Self { buffers, graph: graph.clone(), sent: None, received: lay_out(received), plan: None }
    }
}

irregular!(NeighbourExchange<B: Buffers> holds B);

fn refuse(team: &Team, cause: &str, started: bool) -> crate::Error {
    team.inner.refuse_irregular(Irregular::NeighbourExchange, cause, started)
}

fn check_entries(side: &str, entries: usize, neighbours: &str, count: usize) -> Result<(), String> {
    match entries == count {
        true => Ok(()),
        false => Err(format!(
            "the {side} layout has {entries} entries; give one for each of the {count} {neighbours}"
        )),
    }
}
