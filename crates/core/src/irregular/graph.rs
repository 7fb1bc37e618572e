//! Graphs: the check that both ends of each edge list it, and the plan of an exchange along the edges.

use std::collections::BTreeMap;
use std::sync::{Arc, OnceLock};

use allhands_algorithms::{Buffer, Plan};
use bytemuck::{Pod, Zeroable};

use super::messages::{self, Message};
use super::strided::Strided;
use crate::buffer::Owned;
use crate::call::{Call, Irregular, Phase};
use crate::coll::{Outcome, PlanKey, Steps};

/// This rank's end of an edge.
#[derive(Clone, Copy, Debug)]
pub struct Edge {
    /// The rank at the other end.
    pub rank: usize,
    /// Which entry of a layout describes its block.
    pub entry: usize,
}

/// This rank's edges, which their other ends have confirmed. Edges between the same ranks match in order.
#[derive(Debug)]
pub struct Graph {
    pub(crate) team: u64,
    /// Counts the team's graphs from one.
    pub(crate) number: u32,
    pub(crate) own: usize,
    pub(crate) sources: Vec<Edge>,
    pub(crate) destinations: Vec<Edge>,
}

/// Rank `from` lists `to` so often as a destination, and `to` lists it so often as a source. Or `to` does not exist.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Pod, Zeroable)]
#[repr(C)]
pub(crate) struct Disagreement {
    from: usize,
    to: usize,
    sent: usize,
    expected: usize,
}

impl Disagreement {
    /// It sorts after all real ones.
    const NONE: Self = Self { from: usize::MAX, to: 0, sent: 0, expected: 0 };

    pub fn describe(self, size: usize) -> String {
        let Self { from, to, sent, expected } = self;
        if to >= size {
            return format!("rank {from} lists rank {to}, but the team's ranks are 0 to {}", size - 1);
        }
        format!(
            "its ends disagree: the edges from rank {from} to rank {to} number {sent} in the destinations of rank \
             {from}, but {expected} in the sources of rank {to}. List each edge at both of its ends"
        )
    }
}

/// The procedure that finds the first disagreement in a graph, and gives all ranks the same.
pub(crate) fn check_graph(
    graph: &Graph,
    steps: Steps,
    found: Arc<OnceLock<Disagreement>>,
) -> impl Future<Output = Outcome> + use<> {
    let count = |edges: &[Edge]| {
        let mut counts = BTreeMap::<usize, usize>::new();
        edges.iter().for_each(|edge| *counts.entry(edge.rank).or_default() += 1);
        counts
    };
    let (mut expected, mut sent) = (count(&graph.sources), count(&graph.destinations));
    async move {
        let absent =
            sent.split_off(&steps.size).into_keys().chain(expected.split_off(&steps.size).into_keys());
        let absent = absent.map(|to| Disagreement { from: steps.rank, to, sent: 0, expected: 0 });
        let announced: BTreeMap<_, _> = steps.announce(sent.into_iter()).await?.into_iter().collect();
        let edges = announced.keys().chain(expected.keys()).map(|&from| {
            let [sent, expected] =
                [&announced, &expected].map(|counts| counts.get(&from).copied().unwrap_or(0));
            Disagreement { from, to: steps.rank, sent, expected }
        });
        let own = edges.filter(|edge| edge.sent != edge.expected).chain(absent).min();

        // A minimum may count a rank twice, so the rounds of a dissemination barrier spread it.
        let mut first = own.unwrap_or(Disagreement::NONE);
        for distance in steps.distances() {
            let (mut ours, mut theirs) = (Owned::new(vec![first]), Owned::new(vec![first]));
            steps.shift(Phase::Data, distance, ours.raw().as_const(), theirs.raw()).await?;
            first = first.min(theirs.into_vec()[0]);
        }
        if first != Disagreement::NONE {
            found.get_or_init(|| first);
        }
        Ok(())
    }
}

/// One rank's exchange of blocks along the edges of a graph.
#[derive(Debug)]
pub struct NeighbourPlan {
    call: Call,
    pub(crate) key: PlanKey,
    plan: Plan,
    /// How many bytes the input and the output must have.
    pub(crate) lengths: [usize; 2],
}

impl NeighbourPlan {
    /// Plans for buffers of so many elements, or says what is wrong with the blocks. In place there is no input.
    ///
    /// # Panics
    /// Unless the layouts have the entries that the graph's edges name.
    pub(crate) fn new(
        graph: &Graph,
        key: PlanKey,
        element: usize,
        (input, sent): (Option<usize>, &[Strided]),
        (output, received): (usize, &[Strided]),
    ) -> Result<Self, String> {
        let place = |side: &str, edges: &[Edge], layout: &[Strided], length| {
            let message = |&Edge { rank, entry }: &Edge| match layout[entry].place(length, element) {
                Ok(runs) => Ok((rank, runs)),
                Err(flaw) => Err(format!("{side} entry {entry} {flaw}")),
            };
            edges.iter().map(message).collect::<Result<Vec<Message>, String>>()
        };
        let sends = place("send", &graph.destinations, sent, input.unwrap_or(output))?;
        let receives = place("receive", &graph.sources, received, output)?;
        let read = if input.is_some() { &[] } else { &sends[..] };
        check_apart([(&graph.destinations, read), (&graph.sources, &receives)])?;

        let end = |messages: &[Message]| messages.iter().map(|(_, runs)| runs.end()).max().unwrap_or(0);
        let (source, lengths) = match input {
            Some(_) => (Buffer::Input, [end(&sends), end(&receives)]),
            None => (Buffer::Output, [0, end(&sends).max(end(&receives))]),
        };
        let plan = messages::plan(graph.own, source, &sends, &receives)?;
        let call = Call::irregular(Irregular::NeighbourExchange, graph.number as usize, element, 0);
        Ok(Self { call, key, plan, lengths })
    }

    pub(crate) fn as_call(&self) -> (Call, PlanKey, &Plan) {
        (self.call, self.key, &self.plan)
    }

    /// Whether buffers of so many bytes hold its blocks.
    pub fn fits(&self, input: usize, output: usize) -> bool {
        input >= self.lengths[0] && output >= self.lengths[1]
    }
}

/// Of the blocks that are sent from a buffer and those that are received into it, only the first may overlap.
fn check_apart(sides: [(&[Edge], &[Message]); 2]) -> Result<(), String> {
    const NAMES: [&str; 2] = ["send", "receive"];
    let mut all = Vec::new();
    for (side, (edges, messages)) in sides.into_iter().enumerate() {
        for (edge, (_, runs)) in edges.iter().zip(messages) {
            all.extend(runs.ranges().map(|range| (range.start, range.end, side, edge.entry)));
        }
    }
    // This sort merges the blocks, whose runs ascend already.
    all.sort();
    // For each side, the furthest end so far and its entry.
    let mut furthest = [(0, 0); 2];
    for (start, end, side, entry) in all {
        if let Some(other) = (1 - side..2).find(|&other| furthest[other].0 > start) {
            return Err(format!(
                "{} entry {} and {} entry {entry} overlap; give each block that is received its own elements",
                NAMES[other], furthest[other].1, NAMES[side]
            ));
        }
        furthest[side] = furthest[side].max((end, entry));
    }
    Ok(())
}
