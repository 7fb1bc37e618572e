//! The distances of Träff's circulant graphs, and the order in which a bcast's blocks travel along them.

use smallvec::SmallVec;

/// `1 = s[0] < s[1] < ... < s[q] = n`, where each is half of the next, rounded up.
pub(crate) struct Skips(SmallVec<[u32; 36]>);

impl Skips {
    pub fn new(size: u32) -> Self {
        let mut skips: SmallVec<_> =
            std::iter::successors(Some(size), |&skip| (skip > 1).then(|| skip.div_ceil(2))).collect();
        skips.reverse();
        Self(skips)
    }

    /// `q = ⌈log₂ n⌉`.
    pub fn rounds(&self) -> usize {
        self.0.len() - 1
    }

    /// Each skip below the size, from the shortest, with the gap to the next.
    pub fn iter(&self) -> impl DoubleEndedIterator<Item = (u32, u32)> {
        self.0.windows(2).map(|pair| (pair[0], pair[1] - pair[0]))
    }

    /// The block that the member at `distance > 0` from the root receives along each skip, during the first
    /// `q` rounds. Every later `q` rounds add `q`; negative blocks do not exist.
    pub fn receives(&self, distance: u32) -> SmallVec<[isize; 32]> {
        let (q, size) = (self.rounds(), self.0[self.rounds()]);
        let own = self.base(distance);
        let mut taken = 1u64 << own;
        let pick = |(skip, gap): (u32, u32)| {
            // What the sender can offer came to it from the members at these distances.
            let before = (distance + size - skip - gap) % size;
            let last = before + gap;
            let mut offered = self.bases(before + 1, last.min(size - 1));
            if last >= size {
                offered |= 1 << q | self.bases(1, last - size);
            }
            let base =
                (offered & !taken).checked_ilog2().map_or_else(|| self.base(before), |base| base as usize);
            taken |= 1 << base;
            if base == q { own as isize } else { base as isize - q as isize }
        };
        self.iter().map(pick).collect()
    }

    /// The first block that reaches a member: the last skip on its greedy path from the root.
    fn base(&self, mut distance: u32) -> usize {
        let mut base = self.rounds();
        while distance > 0 {
            base = self.longest_within(distance);
            distance -= self.0[base];
        }
        base
    }

    /// The bases of all members from `first > 0` to `last`, as a bit set.
    fn bases(&self, mut first: u32, mut last: u32) -> u64 {
        let mut set = 0;
        while first <= last {
            let index = self.longest_within(last);
            let skip = self.0[index];
            if first > skip {
                // Past a skip, the bases repeat those from the start.
                (first, last) = (first - skip, last - skip);
            } else {
                let repeated = self.0.partition_point(|&other| other <= last - skip);
                set |= 1 << index | ((1 << repeated) - 1);
                last = skip - 1;
            }
        }
        set
    }

    fn longest_within(&self, distance: u32) -> usize {
        self.0.partition_point(|&skip| skip <= distance) - 1
    }
}
