//! Vectors of different lengths, each for a rank or from it.

use std::fmt;

use allhands_core::Block;

use crate::Element;

/// At most one vector for each rank, in one allocation and in rank order.
///
/// It is collected from pairs of a rank and elements. Those of one rank are joined, in the order of the pairs.
///
/// ```
/// use allhands::Blocks;
///
/// let blocks: Blocks<u8> = [(7, vec![1]), (2, vec![5, 6]), (7, vec![3])].into_iter().collect();
/// assert_eq!(blocks.iter().collect::<Vec<_>>(), [(2, &[5, 6][..]), (7, &[1, 3])]);
/// assert_eq!((blocks.get(7), blocks.get(0)), (Some(&[1, 3][..]), None));
/// assert_eq!(blocks.into_elements(), [5, 6, 1, 3]);
/// ```
#[derive(Clone)]
pub struct Blocks<T> {
    pub(super) elements: Vec<T>,
    /// They lie within the elements, and their ranks ascend.
    pub(super) table: Vec<Block>,
}

impl<T> Blocks<T> {
    /// Each block with its rank, in rank order.
    pub fn iter(&self) -> impl ExactSizeIterator<Item = (usize, &[T])> + DoubleEndedIterator + Clone {
        self.table.iter().map(|block| (block.rank, self.slice(block)))
    }

    /// A rank's block, if it has one.
    pub fn get(&self, rank: usize) -> Option<&[T]> {
        let index = self.table.binary_search_by_key(&rank, |block| block.rank).ok()?;
        Some(self.slice(&self.table[index]))
    }

    /// The elements of all blocks, in rank order.
    pub fn elements(&self) -> &[T] {
        &self.elements
    }

    /// The same as a vector, with no copy.
    pub fn into_elements(self) -> Vec<T> {
        self.elements
    }

    fn slice(&self, block: &Block) -> &[T] {
        &self.elements[block.start..][..block.count]
    }
}

impl<T> Default for Blocks<T> {
    fn default() -> Self {
        Self { elements: Vec::new(), table: Vec::new() }
    }
}

impl<T: Element, V: AsRef<[T]>> FromIterator<(usize, V)> for Blocks<T> {
    fn from_iter<I: IntoIterator<Item = (usize, V)>>(pairs: I) -> Self {
        let mut pairs: Vec<(usize, V)> = pairs.into_iter().collect();
        pairs.sort_by_key(|&(rank, _)| rank);
        let mut elements = Vec::with_capacity(pairs.iter().map(|(_, vector)| vector.as_ref().len()).sum());
        let join = |same: &[(usize, V)]| {
            let start = elements.len();
            same.iter().for_each(|(_, vector)| elements.extend_from_slice(vector.as_ref()));
            Block { rank: same[0].0, start, count: elements.len() - start }
        };
        let table = pairs.chunk_by(|a, b| a.0 == b.0).map(join).collect();
        Self { elements, table }
    }
}

impl<T: PartialEq> PartialEq for Blocks<T> {
    fn eq(&self, other: &Self) -> bool {
        self.iter().eq(other.iter())
    }
}

impl<T: fmt::Debug> fmt::Debug for Blocks<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_map().entries(self.iter()).finish()
    }
}
