//! Two binary trees that hang from one root, such that no member has children in both.
//!
//! The other members are numbered from 1, and in the second tree shifted by one. A number's trailing zeros
//! give its height, so the odd numbers are the leaves.

use super::Group;
use crate::Rank;

/// One member's place in one of the two trees.
#[derive(Clone, Copy)]
pub(crate) struct DoubleTree<'a> {
    group: Group<'a>,
    root: u32,
    /// 0 or 1: which of the trees this is.
    pub side: u32,
    /// This member's number; 0 for the root.
    number: u32,
}

impl<'a> DoubleTree<'a> {
    /// Both trees of a group of at least two.
    pub fn both(group: Group<'a>, root: u32) -> [Self; 2] {
        let from_root = group.behind(root);
        [0, 1].map(|side| {
            let number = if from_root == 0 { 0 } else { (from_root - 1 + side) % (group.size - 1) + 1 };
            Self { group, root, side, number }
        })
    }

    pub fn is_leaf(self) -> bool {
        self.number % 2 == 1
    }

    /// The rank above this one, which must not be the root.
    pub fn parent(self) -> Rank {
        let mut number = self.number;
        while number != self.top() {
            let bit = 1 << number.trailing_zeros();
            number = (number ^ bit) | (bit << 1);
            if number < self.group.size {
                return self.rank(number);
            }
        }
        self.group.rank(self.root)
    }

    /// The ranks below this one, the lower child first.
    pub fn children(self) -> impl Iterator<Item = Rank> {
        let numbers = match self.number {
            0 => [Some(self.top()), None],
            number => {
                let mut steps = (0..number.trailing_zeros()).rev().map(|height| 1 << height).peekable();
                let left = steps.peek().map(|step| number - step);
                [steps.map(|step| number + step).find(|&right| right < self.group.size), left]
            }
        };
        numbers.into_iter().flatten().map(move |number| self.rank(number))
    }

    fn top(self) -> u32 {
        1 << (self.group.size - 1).ilog2()
    }

    fn rank(self, number: u32) -> Rank {
        let from_root = if number > self.side { number - self.side } else { self.group.size - 1 };
        self.group.rank((self.root + from_root) % self.group.size)
    }
}
