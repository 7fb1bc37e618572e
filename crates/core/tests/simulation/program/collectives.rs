//! Every collective, with the result that it must have.

use std::ops::Range;

use fastrand::Rng;

use super::super::buffer::{Buffer, word};
use super::super::rank::Request;
use super::super::scenario::pick;
use super::super::team::Team;
use super::super::world;
use super::Step;
use crate::{Collective, Combine, Datatype, Extent, Extents, Op, Operation, Reduction, Result};

/// The sum as a user's reduction, which the engine never runs inside a transport.
struct Sum;

impl Combine for Sum {
    fn element(&self) -> usize {
        4
    }

    fn is_commutative(&self) -> bool {
        true
    }

    unsafe fn combine(&self, into: *mut u8, left: *const u8, right: *const u8, bytes: usize) {
        for at in (0..bytes).step_by(4) {
            // SAFETY: all three hold `bytes` bytes of whole words.
            unsafe {
                let [left, right] =
                    [left, right].map(|operand| operand.add(at).cast::<u32>().read_unaligned());
                into.add(at).cast::<u32>().write_unaligned(left.wrapping_add(right));
            }
        }
    }
}

pub(super) async fn one(mut step: Step<'_, '_>) -> Result<()> {
    let (collective, len) = (pick(&mut step.rng, &Collective::ALL), step.length());
    let request = start(&step.team, collective, len, &mut step.rng)?;
    step.keep_or_drop(request);
    Ok(())
}

/// More than the engine polls, so that it parks some.
pub(super) async fn many(mut step: Step<'_, '_>) -> Result<()> {
    for _ in 0..step.rng.usize(9..20) {
        let (collective, len) = (pick(&mut step.rng, &Collective::ALL), step.length().min(1100));
        let request = start(&step.team, collective, len, &mut step.rng)?;
        step.keep_or_drop(request);
    }
    Ok(())
}

/// Blocks of these numbers of words, one after another.
pub(super) fn extents(lengths: impl Iterator<Item = usize>) -> Vec<Extent> {
    let mut end = 0;
    let extent = |words: usize| {
        end += 4 * words;
        Extent { offset: end - 4 * words, len: 4 * words }
    };
    lengths.map(extent).collect()
}

/// The data of a call: rank `from` has a block for each rank `to`, which may be the same one for all.
pub(super) struct Blocks {
    pub name: u64,
    pub len: usize,
    pub is_vector: bool,
}

impl Blocks {
    pub fn len(&self, from: usize, to: usize) -> usize {
        let quarters = if self.is_vector { word(self.name, from * 31 + to) as usize % 5 } else { 4 };
        self.len * quarters / 4
    }

    /// The first `len` words of a block.
    fn words(&self, from: usize, to: usize, len: usize) -> impl Iterator<Item = u32> + use<> {
        let name = self.name ^ (from as u64) << 40 ^ (to as u64) << 20;
        (0..len).map(move |index| word(name, index))
    }

    pub fn block(&self, from: usize, to: usize) -> impl Iterator<Item = u32> + use<> {
        self.words(from, to, self.len(from, to))
    }

    pub fn sum(&self, ranks: Range<usize>, to: usize) -> Vec<u32> {
        let mut sum = vec![0u32; self.len(0, to)];
        for from in ranks {
            let words = self.words(from, to, sum.len());
            sum.iter_mut().zip(words).for_each(|(sum, word)| *sum = sum.wrapping_add(word));
        }
        sum
    }
}

/// Starts a collective on blocks of up to `len` words. All ranks draw the same from `rng`.
pub fn start<'a>(team: &Team<'a>, collective: Collective, len: usize, rng: &mut Rng) -> Result<Request<'a>> {
    use Collective::*;
    let (own, size, name) = (team.own, team.size(), rng.u64(..));
    let root = if collective.is_rooted() { rng.usize(..size) } else { 0 };
    let blocks = Blocks { name, len, is_vector: collective.is_vector() };
    let at_root = |words: Vec<u32>| if own == root { words } else { Vec::new() };
    let gathered = |to| (0..size).flat_map(|from| blocks.block(from, to)).collect::<Vec<_>>();
    let scattered = |from| (0..size).flat_map(|to| blocks.block(from, to)).collect::<Vec<_>>();
    let single = |from, to| blocks.block(from, to).collect::<Vec<_>>();
    let (input, expected) = match collective {
        Barrier | Fanin | Fanout => (Vec::new(), Vec::new()),
        Bcast => (at_root(single(root, 0)), single(root, 0)),
        Allreduce => (single(own, 0), blocks.sum(0..size, 0)),
        Reduce => (single(own, 0), at_root(blocks.sum(0..size, 0))),
        Scan => (single(own, 0), blocks.sum(0..own + 1, 0)),
        Exscan => (single(own, 0), blocks.sum(0..own, 0)),
        Allgather | Allgatherv => (single(own, 0), gathered(0)),
        Gather | Gatherv => (single(own, 0), at_root(gathered(0))),
        Scatter | Scatterv => (at_root(scattered(root)), single(root, own)),
        Alltoall | Alltoallv => (scattered(own), gathered(own)),
        ReduceScatter | ReduceScatterv => (
            (0..size).flat_map(|to| blocks.words(own, to, blocks.len(0, to))).collect(),
            blocks.sum(0..size, own),
        ),
    };
    let sent = |from| extents((0..size).map(|to| blocks.len(from, to)));
    let received = |to| extents((0..size).map(|from| blocks.len(from, to)));
    let (inputs, outputs, words) = match collective {
        Barrier | Fanin | Fanout => (Vec::new(), Vec::new(), 0),
        Gatherv if own != root => (Vec::new(), Vec::new(), input.len()),
        Allgatherv | Gatherv => (Vec::new(), received(0), input.len()),
        Scatterv if own != root => (Vec::new(), Vec::new(), expected.len()),
        Scatterv | ReduceScatterv => (sent(root), Vec::new(), expected.len()),
        Alltoallv => (sent(own), received(own), 0),
        _ => (Vec::new(), Vec::new(), len),
    };
    let in_place =
        collective == Bcast || matches!(collective, Allreduce | Scan | Exscan | Alltoall) && rng.bool();
    let mut output = if in_place && input.len() == expected.len() {
        Buffer::of(&input)
    } else {
        Buffer::new(expected.len())
    };
    let mut source = Buffer::of(&input);
    let reduction = match collective.is_reduction() {
        true if rng.u8(..4) == 0 => Reduction::User(&Sum),
        true => Reduction::Builtin(Datatype::U32, Op::Sum),
        false => Reduction::None,
    };
    let operation = Operation {
        root,
        input: if in_place { std::ptr::null() } else { source.as_ptr() },
        output: output.as_ptr(),
        bytes: 4 * words,
        in_place,
        extents: Extents { input: &inputs, output: &outputs },
        reduction,
        ..Operation::new(collective)
    };
    let barrier = (collective == Barrier).then(|| (team.name(), name));
    barrier.inspect(|&key| world::with(|world| *world.ledger.barriers.entry(key).or_default() += 1));
    Ok(team.start(operation, 0, vec![source, output])?.checking(move |buffers| {
        buffers[0].expect(0, &input, "the input of a collective");
        if collective != Exscan || own > 0 {
            buffers[1].expect(0, &expected, collective.name());
        }
        let entered = barrier.map_or(size, |key| world::with(|world| world.ledger.barriers[&key]));
        assert_eq!(entered, size, "a barrier has ended before all ranks entered it");
    }))
}
