//! Collectives of unknown lengths, on graphs, and of fused buffers.

use std::ptr;
use std::sync::{Arc, OnceLock};

use super::super::buffer::{Buffer, word};
use super::super::rank::Request;
use super::super::scenario::pick;
use super::super::team::Team;
use super::super::world;
use super::Step;
use super::collectives::Blocks;
use crate::Irregular::{AllgatherVec, AlltoallVec, BcastVec, GatherVec, SparseExchange};
use crate::buffer::{RawGrow, RawPieces};
use crate::call::Call;
use crate::coll::PlanKey;
use crate::dispatch::Subsystems;
use crate::irregular::{VectorArgs, check_graph};
use crate::requests::RequestId;
use crate::{
    Block, Collective, Datatype, Edge, Graph, Grow, Irregular, NeighbourPlan, Op, Operation, Reduction,
    Result, Strided,
};

/// Stands in for a vector that grows: a buffer that has the right length already.
struct Room(*mut u8, usize);

impl Grow for Room {
    fn grow(&mut self, bytes: usize) -> Option<*mut u8> {
        assert_eq!(bytes, self.1, "the announced length is wrong");
        Some(self.0)
    }
}

/// Puts a value into a buffer, so that it is poisoned when its operation has ended.
fn stored<T>(value: T, buffers: &mut Vec<Buffer>) -> *mut T {
    let mut buffer = Buffer::new(size_of::<T>().div_ceil(4));
    let place = buffer.as_ptr().cast::<T>();
    // SAFETY: the buffer is large enough, and aligned for pointers.
    unsafe { place.write(value) };
    buffers.push(buffer);
    place
}

fn start<'a>(
    team: &Team<'a>,
    buffers: Vec<Buffer>,
    start: impl FnOnce(&mut Subsystems) -> Result<Option<RequestId>>,
) -> Result<Request<'a>> {
    Request::new(team.rank, team.rank.engine(|engine| engine.update(|sub, _| start(sub))), buffers)
}

/// Where the blocks lie if they follow each other, and all their words.
fn joined(blocks: Vec<(usize, Vec<u32>)>) -> (Vec<Block>, Vec<u32>) {
    let mut words = Vec::new();
    let place = |(rank, block): (usize, Vec<u32>)| {
        words.extend(&block);
        Block { rank, start: words.len() - block.len(), count: block.len() }
    };
    (blocks.into_iter().map(place).collect(), words)
}

/// One collective of vectors, or now and then more than the engine polls.
pub(super) async fn vectors(mut step: Step<'_, '_>) -> Result<()> {
    let many = step.rng.u8(..6) == 0;
    for _ in 0..if many { 10 } else { 1 } {
        let len = step.length().min(if many { 1100 } else { usize::MAX });
        let kinds = [BcastVec, GatherVec, AllgatherVec, AlltoallVec, SparseExchange, SparseExchange];
        let (kind, degree) = (pick(&mut step.rng, &kinds), step.rng.usize(..=step.team.size()));
        let request = start_vectors(&step.team, kind, len, degree, &mut step.rng)?;
        step.keep_or_drop(request);
    }
    Ok(())
}

/// Blocks have up to `len` words. In a sparse exchange each rank has about `degree` destinations.
pub fn start_vectors<'a>(
    team: &Team<'a>,
    kind: Irregular,
    len: usize,
    degree: usize,
    rng: &mut fastrand::Rng,
) -> Result<Request<'a>> {
    let (own, size) = (team.own, team.size());
    let root = if matches!(kind, BcastVec | GatherVec) { rng.usize(..size) } else { 0 };
    let blocks = Blocks { name: rng.u64(..), len, is_vector: true };
    let is_edge = |from: usize, to: usize| {
        kind != SparseExchange || word(blocks.name, from * size + to) as usize % size < degree
    };
    let is_personal = matches!(kind, AlltoallVec | SparseExchange);
    let block = |from, to| blocks.block(from, if is_personal { to } else { 0 }).collect::<Vec<_>>();
    let destinations = (0..size).filter(|&to| if is_personal { is_edge(own, to) } else { to == 0 });
    let sources = (0..size).filter(|&from| match kind {
        BcastVec => from == root,
        GatherVec => own == root,
        _ => is_edge(from, own),
    });
    let (sent, words) = joined(destinations.map(|to| (to, block(own, to))).collect());
    let (table, expected) = joined(sources.map(|from| (from, block(from, own))).collect());
    let table: Vec<u32> = if kind == BcastVec { Vec::new() } else { bytemuck::cast_slice(&table).to_vec() };

    let is_source = kind == BcastVec && own == root;
    let output = if is_source { Buffer::of(&words) } else { Buffer::new(expected.len()) };
    let mut buffers = vec![Buffer::of(&words), output, Buffer::new(table.len())];
    let input = buffers[0].input();
    let [output, received] = [1, 2].map(|index| {
        let room = Room(buffers[index].as_ptr(), 4 * buffers[index].words().len());
        // SAFETY: both stay allocated until the run has ended.
        unsafe { RawGrow::new(stored(room, &mut buffers)) }
    });
    let arguments = VectorArgs { kind, root, element: 4, input, sent, output, received };
    let request = start(team, buffers, |Subsystems { base, fabric, coll, .. }| {
        let call = Call::irregular(kind, root, 4, 0);
        coll.start_procedure(base, fabric, team.slot, call, |steps| arguments.run(steps))
    })?;
    Ok(request.checking(move |buffers| {
        buffers[0].expect(0, &words, "the input of a collective");
        buffers[1].expect(0, &expected, kind.name());
        buffers[2].expect(0, &table, "the table of blocks");
        world::with(|world| world.count("vectors of unknown length"));
    }))
}

/// Makes a graph, which now and then has an edge that only one end lists, and runs an exchange on it.
pub(super) async fn neighbours(mut step: Step<'_, '_>) -> Result<()> {
    let (team, len) = (std::rc::Rc::clone(&step.team), step.length().min(3000));
    let (own, size, rng) = (team.own, team.size(), &mut step.rng);
    let blocks = Blocks { name: rng.u64(..), len, is_vector: true };
    // Each edge has its number, its two ranks, and the stride at each end.
    let edges: Vec<_> = (0..rng.usize(..3 * size))
        .map(|number| (number, [rng.usize(..size), rng.usize(..size)], [rng.usize(1..3), rng.usize(1..3)]))
        .collect();
    let [(destinations, sent, words), (mut sources, received, expected)] = [0, 1].map(|end| {
        let (mut list, mut layout, mut words) = (Vec::new(), Vec::new(), Vec::new());
        for &(number, ranks, strides) in edges.iter().filter(|(_, ranks, _)| ranks[end] == own) {
            list.push(Edge { rank: ranks[1 - end], entry: layout.len() });
            layout.push(Strided::new(words.len()..words.len() + 1, blocks.len(number, 0), strides[end]));
            words.extend(blocks.block(number, 0).flat_map(|word| [word, 0].into_iter().take(strides[end])));
        }
        (list, layout, words)
    });
    let (disagrees, odd_rank) = (rng.u8(..5) == 0, rng.usize(..size));
    sources.extend((disagrees && own == odd_rank).then_some(Edge { rank: 0, entry: 0 }));

    let (graph, found) =
        (Graph { team: team.id, number: 1, own, sources, destinations }, Arc::<OnceLock<_>>::default());
    let request = start(&team, Vec::new(), |Subsystems { base, fabric, coll, .. }| {
        let call = Call::irregular(Irregular::Graph, 0, 0, 0);
        coll.start_procedure(base, fabric, team.slot, call, |steps| {
            check_graph(&graph, steps, Arc::clone(&found))
        })
    })?;
    step.keep_or_drop(request.checking(move |_| assert_eq!(found.get().is_some(), disagrees)));
    if disagrees {
        return Ok(());
    }

    let plan = NeighbourPlan::new(
        &graph,
        PlanKey::numbered(0),
        4,
        (Some(words.len()), &sent),
        (expected.len(), &received),
    )
    .expect("the blocks are valid");
    let (mut input, mut output) = (Buffer::of(&words), Buffer::of(&vec![0; expected.len()]));
    let raw = (input.input(), output.output());
    let request = start(&team, vec![input, output], |Subsystems { base, fabric, coll, .. }| {
        coll.start_plan(base, fabric, team.slot, plan.as_call(), raw)
    })?;
    step.keep_or_drop(request.checking(move |buffers| {
        buffers[0].expect(0, &words, "the input of a neighbour exchange");
        buffers[1].expect(0, &expected, "a neighbour exchange");
        world::with(|world| world.count("neighbour exchanges"));
    }));
    Ok(())
}

/// An allreduce whose result goes to two buffers, which each rank cuts differently.
pub(super) async fn fused(mut step: Step<'_, '_>) -> Result<()> {
    let blocks = Blocks { len: step.length(), name: step.rng.u64(..), is_vector: false };
    let (team, len) = (&step.team, blocks.len);
    let cut = world::with(|world| world.rng.usize(..=len));
    let own: Vec<u32> = blocks.block(team.own, 0).collect();
    let mut buffers = vec![Buffer::of(&own), Buffer::new(cut), Buffer::new(len - cut)];
    let [packed, first, second] = [0, 1, 2].map(|index| {
        ptr::slice_from_raw_parts_mut(buffers[index].as_ptr(), 4 * buffers[index].words().len())
    });
    // SAFETY: all of it stays allocated until the run has ended.
    let pieces = unsafe { RawPieces::new(packed, stored([first, second], &mut buffers)) };
    let operation = Operation {
        output: packed.cast(),
        bytes: packed.len(),
        in_place: true,
        reduction: Reduction::Builtin(Datatype::U32, Op::Sum),
        ..Operation::new(Collective::Allreduce)
    };
    let request = team.start(operation, 0, buffers)?;
    team.rank.engine(|engine| engine.update(|sub, _| sub.coll.unpack_at_end(request.id, pieces)));
    let expected = blocks.sum(0..team.size(), 0);
    step.keep_or_drop(request.checking(move |buffers| {
        buffers[1].expect(0, &expected[..cut], "the first fused buffer");
        buffers[2].expect(0, &expected[cut..], "the second fused buffer");
        world::with(|world| world.count("fused collectives"));
    }));
    Ok(())
}
