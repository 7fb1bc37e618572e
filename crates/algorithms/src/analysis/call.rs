//! A call as the whole team makes it.

use rayon::prelude::*;

use crate::{Choice, Collective, Extent, Extents, Rank, Schedule, Shape, Topology, build};

/// One rank's arguments.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct RankCall {
    /// The sizes and properties.
    pub shape: Shape,
    /// See [`Extents::input`].
    pub input: Vec<Extent>,
    /// See [`Extents::output`].
    pub output: Vec<Extent>,
}

impl RankCall {
    /// Overwrites `schedule` with this rank's.
    pub fn build(&self, topology: &Topology, rank: Rank, choice: Choice, schedule: &mut Schedule) {
        build(
            &self.shape,
            Extents { input: &self.input, output: &self.output },
            topology,
            rank,
            choice,
            schedule,
        );
    }
}

/// Makes up matching arguments for every rank of a team.
#[derive(Clone, Copy, Debug)]
pub struct TeamCall<'a> {
    /// The call. In a v-collective, `bytes` is the length of the longest block.
    pub shape: Shape,
    /// The team.
    pub topology: &'a Topology,
    /// With a seed, the blocks of a v-collective differ in length, order and gaps, and only some ranks of an
    /// in-place call are in place. Without one, all are alike.
    pub seed: Option<u64>,
}

impl<'a> TeamCall<'a> {
    /// A call in which all ranks and blocks are alike.
    pub fn new(shape: Shape, topology: &'a Topology) -> Self {
        Self { shape, topology, seed: None }
    }

    /// One rank's arguments.
    pub fn rank(&self, rank: Rank) -> RankCall {
        use Collective::*;
        let Shape { collective, root, in_place, .. } = self.shape;
        let in_place = match collective {
            Bcast => true,
            Alltoall | Alltoallv => in_place,
            _ if collective.is_rooted() => in_place && rank == root,
            _ => in_place && self.random([0, rank, 0]).is_none_or(|random| random % 3 != 0),
        };
        let shared = || self.extents(rank, |block| self.len(block, block));
        let (input, output) = match collective {
            Allgatherv => (Vec::new(), shared()),
            Gatherv if rank == root => (Vec::new(), shared()),
            ReduceScatterv => (shared(), Vec::new()),
            Scatterv if rank == root => (shared(), Vec::new()),
            Alltoallv if in_place => {
                (Vec::new(), self.extents(rank, |peer| self.len(rank.min(peer), rank.max(peer))))
            }
            Alltoallv => (
                self.extents(rank, |peer| self.len(rank, peer)),
                self.extents(!rank, |peer| self.len(peer, rank)),
            ),
            _ => (Vec::new(), Vec::new()),
        };
        let bytes = match collective {
            Alltoallv | Barrier | Fanin | Fanout => 0,
            _ if collective.is_vector() => self.len(rank, rank),
            _ => self.shape.bytes,
        };
        RankCall { shape: Shape { bytes, in_place, ..self.shape }, input, output }
    }

    /// Every rank's arguments and schedule.
    pub fn build(&self, choice: Choice) -> (Vec<RankCall>, Vec<Schedule>) {
        let one = |rank| {
            let (call, mut schedule) = (self.rank(rank), Schedule::default());
            call.build(self.topology, rank, choice, &mut schedule);
            (call, schedule)
        };
        (0..self.topology.size()).into_par_iter().with_min_len(256).map(one).unzip()
    }

    /// The length of the block that goes from one rank to another. A quarter of the seeded ones are empty.
    fn len(&self, from: Rank, to: Rank) -> usize {
        let element = self.shape.element as usize;
        match self.random([1, from, to]) {
            None => self.shape.bytes,
            Some(random) if random % 4 == 0 => 0,
            Some(random) => random / 4 % (self.shape.bytes / element + 1) * element,
        }
    }

    fn extents(&self, salt: u32, len: impl Fn(Rank) -> usize) -> Vec<Extent> {
        let mut order: Vec<Rank> = (0..self.topology.size()).collect();
        order.sort_by_key(|&block| self.random([2, salt, block]));
        let (mut extents, mut end) = (vec![Extent::default(); order.len()], 0);
        for block in order {
            let offset = end + self.random([3, salt, block]).unwrap_or(0) % 3 * self.shape.element as usize;
            extents[block as usize] = Extent { offset, len: len(block) };
            end = offset + len(block);
        }
        extents
    }

    /// A number that depends on the seed and the key alone.
    fn random(&self, key: [u32; 3]) -> Option<usize> {
        let mix = |state: u64, word: u32| {
            let product = (state ^ u64::from(word)).wrapping_add(1).wrapping_mul(0x9e37_79b9_7f4a_7c15);
            product ^ product >> 29
        };
        self.seed.map(|seed| (key.into_iter().fold(seed, mix) >> 16) as usize)
    }
}
