//! Collectives of vectors whose lengths the receivers do not know. The lengths travel first, and then the data.

use allhands_algorithms::{Collective, Extent};
use bytemuck::{Pod, Zeroable};

use crate::Operation;
use crate::buffer::{Owned, RawBuf, RawBufMut, RawGrow};
use crate::call::{Irregular, Phase};
use crate::coll::{Outcome, Steps, Work};

/// The elements of a vector that go to one rank, or have come from it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Pod, Zeroable)]
#[repr(C)]
pub struct Block {
    /// That rank.
    pub rank: usize,
    /// The index of the first element.
    pub start: usize,
    /// The number of elements.
    pub count: usize,
}

/// A [`crate::Vectors`] whose pointers and blocks are known to be valid.
pub(crate) struct VectorArgs {
    pub kind: Irregular,
    pub root: usize,
    pub element: usize,
    pub input: RawBuf<'static>,
    pub sent: Vec<Block>,
    pub output: RawGrow,
    pub received: RawGrow,
}

impl VectorArgs {
    /// The procedure.
    pub async fn run(self, steps: Steps) -> Outcome {
        let received = match self.kind {
            Irregular::BcastVec => self.bcast(&steps).await,
            Irregular::GatherVec => self.collect(&steps, Collective::Gather, Collective::Gatherv).await,
            Irregular::AllgatherVec => {
                self.collect(&steps, Collective::Allgather, Collective::Allgatherv).await
            }
            Irregular::AlltoallVec => self.collect(&steps, Collective::Alltoall, Collective::Alltoallv).await,
            _ => self.exchange_sparsely(&steps).await,
        }?;
        let table = bytemuck::cast_slice(&received);
        grow(self.received, table.len()).map(|room| room.write(0, table))
    }

    async fn bcast(&self, steps: &Steps) -> Outcome<Vec<Block>> {
        let mut count = Owned::new(vec![self.input.len() / self.element]);
        let lengths = self.work(Collective::Bcast, count.len(), Default::default());
        steps.run(Phase::Lengths, lengths, RawBuf::EMPTY, count.raw()).await;
        let output = match steps.rank == self.root {
            true => grow(self.output, self.input.len())?,
            false => self.allocate(steps, [(self.root, count.into_vec()[0])])?.0,
        };
        let data = self.work(Collective::Bcast, output.len(), Default::default());
        steps.run(Phase::Data, data, RawBuf::EMPTY, output).await;
        Ok(Vec::new())
    }

    /// Runs one collective on the counts, and then its v-collective on the data.
    async fn collect(&self, steps: &Steps, lengths: Collective, data: Collective) -> Outcome<Vec<Block>> {
        let (mut ours, mut sent, mut own_bytes) =
            (vec![self.input.len() / self.element], Vec::new(), self.input.len());
        if data == Collective::Alltoallv {
            (ours, sent, own_bytes) = (vec![0; steps.size], vec![Extent::default(); steps.size], 0);
            for (block, (rank, extent)) in self.sent.iter().zip(self.extents(&self.sent)) {
                (ours[rank], sent[rank]) = (block.count, extent);
            }
        }
        let sources = if data == Collective::Gatherv && steps.rank != self.root { 0 } else { steps.size };
        let (mut ours, mut theirs) = (Owned::new(ours), Owned::new(vec![0usize; sources]));
        let lengths = self.work(lengths, size_of::<usize>(), Default::default());
        steps.run(Phase::Lengths, lengths, ours.raw().as_const(), theirs.raw()).await;

        let (output, received) = self.allocate(steps, theirs.into_vec().into_iter().enumerate())?;
        let extents = [sent, self.extents(&received).map(|(_, extent)| extent).collect()];
        steps.run(Phase::Data, self.work(data, own_bytes, extents), self.input, output).await;
        Ok(received)
    }

    async fn exchange_sparsely(&self, steps: &Steps) -> Outcome<Vec<Block>> {
        let counts = steps.announce(self.sent.iter().map(|block| (block.rank, block.count))).await?;
        let (output, received) = self.allocate(steps, counts)?;
        let (sends, receives) = (self.extents(&self.sent), self.extents(&received));
        steps.exchange(Phase::Data, (self.input, sends), (output, receives)).await?;
        Ok(received)
    }

    fn work(&self, collective: Collective, bytes: usize, extents: [Vec<Extent>; 2]) -> Work {
        Work::Collective(Operation { root: self.root, bytes, ..Operation::new(collective) }, extents)
    }

    fn extents(&self, blocks: &[Block]) -> impl Iterator<Item = (usize, Extent)> {
        let extent = |it: &Block| Extent { offset: it.start * self.element, len: it.count * self.element };
        blocks.iter().map(move |block| (block.rank, extent(block)))
    }

    /// Makes the output fit the counts that these ranks have announced, unless that passes the limit.
    fn allocate(
        &self,
        steps: &Steps,
        counts: impl IntoIterator<Item = (usize, usize)>,
    ) -> Outcome<(RawBufMut, Vec<Block>)> {
        let mut end = 0usize;
        let place = |(rank, count)| {
            let start = end;
            end = end.saturating_add(count);
            Block { rank, start, count }
        };
        let blocks: Vec<Block> = counts.into_iter().map(place).collect();
        let (bytes, limit) = (end.saturating_mul(self.element), steps.length_limit);
        match blocks.iter().max_by_key(|block| block.count).filter(|_| bytes > limit) {
            Some(Block { rank, count, .. }) => Err(format!(
                "was to receive {bytes} bytes, {} of them from rank {rank}, but its ALLHANDS_LENGTH_LIMIT is \
                 {limit}; raise that, or send less",
                count.saturating_mul(self.element)
            )),
            None => Ok((grow(self.output, bytes)?, blocks)),
        }
    }
}

fn grow(memory: RawGrow, bytes: usize) -> Outcome<RawBufMut> {
    memory.grow(bytes).ok_or_else(|| format!("has no memory for the {bytes} bytes that it was to receive"))
}
