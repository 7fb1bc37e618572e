//! How ranks learn who sends to them, with nothing that grows with the team but `⌈log₂ n⌉` rounds.
//!
//! Each sender writes a notice for each destination, and the notices travel as blocks do in Bruck's alltoall: in the
//! round of distance `2^k`, those whose remaining distance has that bit move on. Every message has a known sender, so
//! a rank that is missing or dead is named as in any collective.

use std::iter::once;

use allhands_algorithms::Extent;
use bytemuck::{Pod, Zeroable};

use crate::buffer::{Owned, RawBuf, RawBufMut};
use crate::call::Phase;
use crate::coll::{Outcome, Steps};

/// The notices in a round's first message. With their count they fill one cell of a shared-memory queue.
const IN_FIRST_MESSAGE: usize = 5;

/// Rank `from` has so many things for rank `to`.
#[derive(Clone, Copy, Default, Pod, Zeroable)]
#[repr(C)]
struct Notice {
    from: u32,
    to: u32,
    count: u64,
}

impl Steps {
    /// 1, 2, 4 and so on, below the team's size.
    pub(super) fn distances(&self) -> impl Iterator<Item = usize> + use<> {
        (0..self.size.next_power_of_two().ilog2()).map(|power| 1 << power)
    }

    /// Sends to the rank that is `distance` ahead, and receives from the one that is so far behind.
    pub(super) async fn shift(
        &self,
        phase: Phase,
        distance: usize,
        input: RawBuf<'static>,
        output: RawBufMut,
    ) -> Outcome {
        let whole = |rank: usize, len| once((rank % self.size, Extent { offset: 0, len }));
        let (to, from) = (self.rank + distance, self.rank + self.size - distance);
        self.exchange(phase, (input, whole(to, input.len())), (output, whole(from, output.len()))).await
    }

    /// Tells each destination its count. Returns the sources of this rank with theirs, in rank order.
    pub(super) async fn announce(
        &self,
        destinations: impl Iterator<Item = (usize, usize)>,
    ) -> Outcome<Vec<(usize, usize)>> {
        const FIRST_BYTES: usize = (1 + IN_FIRST_MESSAGE) * size_of::<Notice>();
        let notice = |(to, count)| Notice { from: self.rank as u32, to: to as u32, count: count as u64 };
        let mut held: Vec<Notice> = destinations.map(notice).collect();
        for distance in self.distances() {
            let moves =
                |it: &mut Notice| ((it.to as usize + self.size - self.rank) % self.size) & distance != 0;
            // The first entry only holds the number of the others.
            let mut leaving: Vec<Notice> =
                once(Notice::default()).chain(held.extract_if(.., moves)).collect();
            leaving[0].count = leaving.len() as u64 - 1;
            leaving.resize(leaving.len().max(1 + IN_FIRST_MESSAGE), Notice::default());
            let mut leaving = Owned::new(leaving);
            let sent = leaving.raw().as_const();

            let mut first = Owned::new(vec![Notice::default(); 1 + IN_FIRST_MESSAGE]);
            self.shift(Phase::Lengths, distance, sent.slice(0, FIRST_BYTES), first.raw()).await?;
            let first = first.into_vec();
            let count = first[0].count as usize;
            let (mut rest, bytes) = (
                Owned::default(),
                count.saturating_sub(IN_FIRST_MESSAGE).saturating_mul(size_of::<Notice>()),
            );
            let room = rest.resize(bytes).ok_or_else(|| format!("has no memory for {count} lengths"))?;
            self.shift(Phase::MoreLengths, distance, sent.skip(FIRST_BYTES), room).await?;
            held.extend(first.into_iter().skip(1).take(count).chain(rest.into_vec()));
        }
        held.sort_unstable_by_key(|notice| notice.from);
        Ok(held.iter().map(|notice| (notice.from as usize, notice.count as usize)).collect())
    }
}
