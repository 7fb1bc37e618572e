//! The k-nomial tree.
//!
//! The members are cut into aligned runs of 1, k, k², ... The **head** of a run is the root if that lies in
//! it, and otherwise its first member. So every subtree is a range of members, whichever is the root: data
//! needs no rotation, and reductions keep their order.

use std::ops::Range;

use smallvec::SmallVec;

use super::{Group, powers};
use crate::builder::{Blocks, PlanBuilder};
use crate::{Rank, Span};

/// One member's place in the tree.
pub(crate) struct Tree<'a> {
    group: Group<'a>,
    root: u32,
    /// The runs that this member heads, from the shortest, each with the length of the runs within it.
    headed: SmallVec<[(Range<u32>, u32); 8]>,
    /// The rank above this one, unless it is the root.
    pub parent: Option<Rank>,
    /// This member and all below it.
    pub subtree: Range<u32>,
}

impl<'a> Tree<'a> {
    pub fn new(group: Group<'a>, radix: u32, root: u32) -> Self {
        let mut tree =
            Self { group, root, headed: SmallVec::new(), parent: None, subtree: group.me..group.me + 1 };
        for inner in powers(radix, group.size) {
            let length = inner.saturating_mul(radix);
            let start = group.me - group.me % length;
            let run = start..start.saturating_add(length).min(group.size);
            if tree.head(&run) != group.me {
                tree.parent = Some(group.rank(tree.head(&run)));
                break;
            }
            tree.subtree = run.clone();
            tree.headed.push((run, inner));
        }
        tree
    }

    /// For each level at which this member has children, from the lowest: the heads that meet there, itself
    /// included, in order and with their subtrees.
    pub fn levels(&self) -> impl DoubleEndedIterator<Item = impl Iterator<Item = (u32, Range<u32>)>> {
        self.headed.iter().filter(|(run, inner)| run.len() > *inner as usize).map(move |(run, inner)| {
            run.clone().step_by(*inner as usize).map(move |start| {
                let subtree = start..start.saturating_add(*inner).min(run.end);
                (self.head(&subtree), subtree)
            })
        })
    }

    /// The children's ranks and subtrees, the largest subtrees first.
    pub fn children(&self) -> impl Iterator<Item = (Rank, Range<u32>)> {
        let heads = self.levels().rev().flatten().filter(|(head, _)| *head != self.group.me);
        heads.map(|(head, subtree)| (self.group.rank(head), subtree))
    }

    /// Packed room for the subtree's blocks, given this rank's `own` and, on the root, `all`.
    pub fn room<'b>(&self, plan: &mut PlanBuilder, own: Span, all: Blocks<'b>) -> Blocks<'b> {
        match (self.parent, self.subtree.len()) {
            (None, _) => plan.gapless(all),
            (_, 1) => Blocks::even(own, 1, own.len),
            (_, count) => Blocks::even(plan.scratch(count * own.len), count as u32, own.len),
        }
    }

    fn head(&self, run: &Range<u32>) -> u32 {
        if run.contains(&self.root) { self.root } else { run.start }
    }
}
