//! The ranks that run an algorithm together.

use std::iter::StepBy;
use std::ops::Range;

use super::hierarchy::Leader;
use super::{Butterfly, powers};
use crate::builder::Source;
use crate::{Order, Rank, Span, Topology};

/// A team or a part of one, seen by one member. Algorithms compute with members' indices.
#[derive(Clone, Copy)]
pub(crate) struct Group<'a> {
    pub size: u32,
    /// This rank's index.
    pub me: u32,
    /// Member `i` is number `first + i * step` of the numbering.
    numbering: Numbering<'a>,
    first: u32,
    step: u32,
}

/// Maps the numbers that a group is cut from to the ranks of the team.
#[derive(Clone, Copy)]
pub(super) enum Numbering<'a> {
    Team,
    Positions(&'a Topology),
    Vranks(&'a Butterfly<'a>),
    CellLeaders(&'a Leader<'a>),
    HostLeaders(&'a Leader<'a>),
}

impl<'a> Group<'a> {
    pub fn team(size: u32, me: Rank) -> Self {
        Self::new(Numbering::Team, 0..size, me)
    }

    /// The ranks with these numbers in a numbering, where this one has the number `me`.
    pub(super) fn new(numbering: Numbering<'a>, numbers: Range<u32>, me: u32) -> Self {
        Self { size: numbers.len() as u32, me: me - numbers.start, numbering, first: numbers.start, step: 1 }
    }

    /// `size` members, `step` apart from `first` on. This one must be among them.
    pub fn subgroup(self, first: u32, step: u32, size: u32) -> Self {
        let me = (self.me - first) / step;
        Self {
            size,
            me,
            numbering: self.numbering,
            first: self.first + first * self.step,
            step: self.step * step,
        }
    }

    /// A member's rank in the team.
    pub fn rank(self, index: u32) -> Rank {
        let number = self.first + index * self.step;
        match self.numbering {
            Numbering::Team => number,
            Numbering::Positions(topology) => topology.rank_at(number),
            Numbering::Vranks(butterfly) => butterfly.rank_of(number),
            Numbering::CellLeaders(leader) => leader.cell_leader(number),
            Numbering::HostLeaders(leader) => leader.host_leader(number),
        }
    }

    /// `count` members from `first` on round the ring: one range, or two if they pass its end.
    pub fn arc(self, first: u32, count: u32) -> impl Iterator<Item = Range<u32>> {
        let before_end = count.min(self.size - first);
        [first..first + before_end, 0..count - before_end].into_iter().filter(|range| !range.is_empty())
    }

    /// The member `distance` places further round the ring, for a distance of at most the size.
    pub fn ahead(self, distance: u32) -> u32 {
        let to_end = self.size - self.me;
        if distance < to_end { self.me + distance } else { distance - to_end }
    }

    /// The member `distance` places back round the ring, for a distance of at most the size.
    pub fn behind(self, distance: u32) -> u32 {
        self.ahead(self.size - distance)
    }

    /// The rank of the member before this one, if it is not the first.
    pub fn predecessor(self) -> Option<Rank> {
        self.me.checked_sub(1).map(|member| self.rank(member))
    }

    /// The rank of the member after this one, if it is not the last.
    pub fn successor(self) -> Option<Rank> {
        (self.me + 1 < self.size).then(|| self.rank(self.me + 1))
    }

    /// All other members, from the next one on, so that no two members start with the same peer.
    pub fn others(self) -> impl Iterator<Item = u32> {
        (1..self.size).map(move |distance| self.ahead(distance))
    }

    /// All other members, in the order in which their [`others`](Self::others) reach this one.
    pub fn others_backwards(self) -> impl Iterator<Item = u32> {
        (1..self.size).map(move |distance| self.behind(distance))
    }

    /// The ranks of all other members.
    pub fn other_ranks(self) -> impl Iterator<Item = Rank> {
        self.others().map(move |index| self.rank(index))
    }

    /// The distances to all other members, `radix - 1` at a time.
    pub fn batches(self, radix: u32) -> impl Iterator<Item = Range<u32>> {
        let (size, batch) = (self.size, (radix - 1).min(self.size));
        (1..size).step_by(batch as usize).map(move |first| first..size.min(first + batch))
    }

    /// Each power `d` of the radix below the size, with those of the distances `d, 2 d, ... (k - 1) d` that
    /// are below it too.
    pub fn spreading(self, radix: u32) -> impl Iterator<Item = (u32, StepBy<Range<u32>>)> {
        let distances = move |d: u32| (d..self.size.min(d.saturating_mul(radix))).step_by(d as usize);
        powers(radix, self.size).map(move |d| (d, distances(d)))
    }

    /// A member's contribution to a reduction: `own` for this one, a message for any other.
    pub fn source(self, index: u32, own: Span) -> Source {
        if index == self.me { Source::Own(own) } else { Source::Rank(self.rank(index)) }
    }

    /// All contributions to a result that only this member computes. If the order is free, its own comes
    /// first, which works in place, and the others follow as they arrive.
    pub fn sources(self, own: Span, order: Order) -> impl Iterator<Item = Source> {
        (0..self.size).map(move |i| self.source(if order == Order::Any { self.behind(i) } else { i }, own))
    }
}
