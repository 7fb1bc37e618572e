//! Runs any collective in any form, and compares the buffers with what its definition says.

use std::ops::Range;

use allhands::*;
pub use allhands_core::Collective;

const GUARD: u32 = 0xdead_beef;
const BLANK: u32 = 0x0bad_f00d;

#[derive(Clone, Copy, Debug)]
pub enum Form {
    Blocking,
    Scoped,
    Owned,
    Persistent,
}

impl Form {
    pub const ALL: [Self; 4] = [Self::Blocking, Self::Scoped, Self::Owned, Self::Persistent];

    pub fn run<O, B>(self, team: &Team, operation: O) -> Result<B>
    where
        O: Operation<Buffers = B, Output = B> + Send + 'static,
    {
        match self {
            Self::Blocking => team.run(operation),
            Self::Scoped => team.scope(|s| s.start(operation)?.wait()),
            Self::Owned => Ok(team.start(operation)?.wait()?),
            Self::Persistent => {
                let mut step = team.prepare(operation)?;
                step.start()?.wait()?;
                Ok(step.into_buffers())
            }
        }
    }
}

/// Elements between two guards, which also keep them off any wider alignment.
struct Guarded(Vec<u32>);

impl Guarded {
    fn new(elements: &[u32]) -> Self {
        Self([&[GUARD], elements, &[GUARD]].concat())
    }

    /// The elements. It panics if a guard has changed.
    fn into_elements(self) -> Vec<u32> {
        assert_eq!([self.0[0], self.0[self.0.len() - 1]], [GUARD; 2], "a guard was overwritten");
        self.elements().to_vec()
    }
}

// SAFETY: this value owns the vector, whose elements stay in place when it moves.
unsafe impl Buffer for Guarded {
    type Element = u32;

    fn elements(&self) -> &[u32] {
        &self.0[1..self.0.len() - 1]
    }
}

// SAFETY: as for `Buffer`, and only this value can read the vector.
unsafe impl BufferMut for Guarded {
    fn elements_mut(&mut self) -> &mut [u32] {
        let end = self.0.len() - 1;
        &mut self.0[1..end]
    }
}

/// Composes the maps `x -> a x + b` modulo 2^16, which is associative but not commutative.
fn compose(first: u32, second: u32) -> u32 {
    let (a, b, c, d) = (first >> 16, first & 0xffff, second >> 16, second & 0xffff);
    (a * c) << 16 | (b * c + d) & 0xffff
}

#[derive(Clone, Copy, Debug)]
pub struct Case {
    pub collective: Collective,
    /// The elements in a vector or a block. The blocks of v-collectives have zero to two times as many.
    pub count: usize,
    pub root: usize,
    pub in_place: bool,
    pub form: Form,
    /// Whether reductions use a closure that is not commutative, and not `Sum`.
    pub ordered: bool,
}

/// Where the blocks lie in an input or an output, and its length, in elements.
struct Side {
    ranges: Vec<Range<usize>>,
    length: usize,
}

impl Case {
    pub fn new(collective: Collective, count: usize) -> Self {
        Self { collective, count, root: 0, in_place: false, form: Form::Blocking, ordered: false }
    }

    pub fn check(self, team: &Team) {
        self.attempt(team).unwrap_or_else(|error| panic!("{self:?}: {error}"));
    }

    /// The collective may fail, but must not give a wrong result.
    pub fn attempt(self, team: &Team) -> Result<()> {
        use Collective::*;
        let (me, size, kind) = (team.rank(), team.size(), self.collective);
        let is_root = me == self.root;
        let everyone = || (0..size).collect::<Vec<_>>();
        // The ranks that the input's blocks are for, and that the output's are from.
        let (to, from) = match kind {
            Barrier | Fanin | Fanout => (vec![], vec![]),
            Bcast if is_root => (vec![me], vec![me]),
            Bcast => (vec![], vec![self.root]),
            Allreduce | Scan | Exscan => (vec![me], vec![me]),
            Reduce | Gather | Gatherv if !is_root => (vec![self.root], vec![]),
            Reduce => (vec![me], vec![me]),
            Allgather | Allgatherv | Gather | Gatherv => (vec![me], everyone()),
            Scatter | Scatterv if !is_root => (vec![], vec![self.root]),
            Scatter | Scatterv => (everyone(), vec![me]),
            ReduceScatter | ReduceScatterv => (everyone(), vec![me]),
            Alltoall | Alltoallv => (everyone(), everyone()),
        };
        let sent = self.side(to.iter().map(|&to| self.length(me, to)));
        let received = self.side(from.iter().map(|&from| self.length(from, me)));
        let mut input = vec![BLANK; sent.length];
        for (range, &to) in sent.ranges.iter().zip(&to) {
            input[range.clone()].copy_from_slice(&self.block(me, to));
        }

        // In place, the one buffer is laid out like the side that has more blocks.
        let in_place = self.in_place || kind == Bcast;
        let like_input = in_place && to.len() >= from.len();
        let mut output = if like_input { input.clone() } else { vec![BLANK; received.length] };
        if in_place && !like_input && !to.is_empty() {
            output[received.ranges[me].clone()].copy_from_slice(&input);
        }
        let places = match like_input && to.len() > from.len() && !from.is_empty() {
            true => &sent.ranges[me..=me],
            false => &received.ranges[..],
        };
        let mut expected = output.clone();
        for (range, &from) in places.iter().zip(&from) {
            if let Some(block) = self.result(from, me, size) {
                expected[range.clone()].copy_from_slice(&block);
            }
        }

        let (given, output) = (Guarded::new(&input), Guarded::new(&output));
        let (sent, own) = (sent.ranges.clone(), places.first().cloned());
        let received = received.ranges.clone();
        let outcome = match kind {
            Barrier => self.form.run(team, allhands::Barrier::new()).map(|()| output),
            Fanin => self.form.run(team, allhands::Fanin::new(self.root)).map(|()| output),
            Fanout => self.form.run(team, allhands::Fanout::new(self.root)).map(|()| output),
            Bcast => self.form.run(team, allhands::Bcast::new(output, self.root)),
            Alltoallv if in_place => self.form.run(team, allhands::Alltoallv::in_place(output, received)),
            _ if in_place => self.run(team, output, sent, received),
            _ => match kind {
                Alltoallv => self.form.run(team, allhands::Alltoallv::new((given, output), sent, received)),
                _ => self.run(team, (given, output), sent, received),
            }
            .map(|(given, output)| {
                assert!(given.into_elements() == input, "{self:?} changed its input");
                output
            }),
        };
        let output = outcome?.into_elements();
        let specified = match (kind, own) {
            (ReduceScatter | ReduceScatterv, Some(own)) => own,
            _ => 0..expected.len(),
        };
        if let Some(i) = specified.into_iter().find(|&i| output[i] != expected[i]) {
            let (got, wanted, algorithm) = (output[i], expected[i], team.last_algorithm());
            panic!(
                "{self:?} by {algorithm:?} on rank {me} of {size}: element {i} is {got:#x}, not {wanted:#x}"
            );
        }
        Ok(())
    }

    fn run<B>(
        self,
        team: &Team,
        buffers: B,
        sent: Vec<Range<usize>>,
        received: Vec<Range<usize>>,
    ) -> Result<B>
    where
        B: Buffers<Element = u32> + Send + 'static,
    {
        let Self { form, root, .. } = self;
        match self.collective {
            Collective::Allgather => form.run(team, Allgather::new(buffers)),
            Collective::Allgatherv => form.run(team, Allgatherv::new(buffers, received)),
            Collective::Alltoall => form.run(team, Alltoall::new(buffers)),
            Collective::Gather => form.run(team, Gather::new(buffers, root)),
            Collective::Gatherv => form.run(team, Gatherv::new(buffers, received, root)),
            Collective::Scatter => form.run(team, Scatter::new(buffers, root)),
            Collective::Scatterv => form.run(team, Scatterv::new(buffers, sent, root)),
            _ if self.ordered => self.reduce(team, buffers, sent, Custom::ordered(compose)),
            _ => self.reduce(team, buffers, sent, Sum),
        }
    }

    fn reduce<B, R>(self, team: &Team, buffers: B, sent: Vec<Range<usize>>, operator: R) -> Result<B>
    where
        B: Buffers<Element = u32> + Send + 'static,
        R: Operator<u32> + Send + 'static,
    {
        let form = self.form;
        match self.collective {
            Collective::Allreduce => form.run(team, Allreduce::new(buffers, operator)),
            Collective::Reduce => form.run(team, Reduce::new(buffers, operator, self.root)),
            Collective::ReduceScatter => form.run(team, ReduceScatter::new(buffers, operator)),
            Collective::ReduceScatterv => form.run(team, ReduceScatterv::new(buffers, sent, operator)),
            Collective::Scan => form.run(team, Scan::new(buffers, operator)),
            Collective::Exscan => form.run(team, Exscan::new(buffers, operator)),
            other => unreachable!("{other:?} is no reduction"),
        }
    }

    /// The elements in the block from one rank to another.
    fn length(self, from: usize, to: usize) -> usize {
        let kind = match self.collective {
            Collective::Allgatherv | Collective::Gatherv => from,
            Collective::Scatterv | Collective::ReduceScatterv => to,
            Collective::Alltoallv if self.in_place => from + to,
            Collective::Alltoallv => from + 2 * to,
            _ => 0,
        };
        self.count * [1, 2, 0][kind % 3]
    }

    /// Several blocks of a v-collective lie backward, with a gap before each.
    fn side(self, lengths: impl ExactSizeIterator<Item = usize> + DoubleEndedIterator) -> Side {
        let scattered = self.collective.is_vector() && lengths.len() > 1;
        let mut end = 0;
        let place = |length| {
            end += usize::from(scattered) + length;
            end - length..end
        };
        let mut ranges: Vec<_> =
            if scattered { lengths.rev().map(place).collect() } else { lengths.map(place).collect() };
        if scattered {
            ranges.reverse();
        }
        Side { ranges, length: end }
    }

    /// The block that rank `from` contributes to the result of rank `to`.
    fn block(self, from: usize, to: usize) -> Vec<u32> {
        use Collective::*;
        let is_personal = matches!(
            self.collective,
            Alltoall | Alltoallv | Scatter | Scatterv | ReduceScatter | ReduceScatterv
        );
        let seed =
            (from as u32 + 1) << 24 ^ if is_personal { (to as u32) << 17 } else { 0 } ^ self.form as u32;
        // The last term makes each map's factor odd, so that a result of `compose` depends on all its operands.
        let value = |i: u32| (seed ^ i << 2).wrapping_mul(0x9e37_79b1).rotate_left(13) | 1 << 16;
        (0..self.length(from, to) as u32).map(value).collect()
    }

    /// The block that `me` must get, if any.
    fn result(self, from: usize, me: usize, size: usize) -> Option<Vec<u32>> {
        let contributors = match self.collective {
            Collective::Scan => 0..me + 1,
            Collective::Exscan => 0..me,
            other if other.is_reduction() => 0..size,
            _ => from..from + 1,
        };
        let combine = if self.ordered { compose } else { u32::wrapping_add };
        let blocks = contributors.map(|rank| self.block(rank, me));
        blocks.reduce(|left, right| left.into_iter().zip(right).map(|(a, b)| combine(a, b)).collect())
    }
}
