//! The ranks that run an algorithm together.

use std::iter::StepBy;
use std::ops::Range;

use super::powers;
use crate::builder::Source;
use crate::{Order, Rank, Span};

/// A team or a part of one, seen by one member. Algorithms compute with members' indices.
#[derive(Clone, Copy)]
pub(crate) struct Group<'a> {
    pub size: u32,
    /// This rank's index.
    pub me: u32,
    rank_of: &'a dyn Fn(u32) -> Rank,
}

impl<'a> Group<'a> {
    pub fn team(size: u32, me: Rank) -> Self {
        Self { size, me, rank_of: &|index| index }
    }

    pub fn new(size: u32, me: u32, rank_of: &'a dyn Fn(u32) -> Rank) -> Self {
        Self { size, me, rank_of }
    }

    /// A member's rank in the team.
    pub fn rank(self, index: u32) -> Rank {
        (self.rank_of)(index)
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

    /// For each power `d` of the radix below the size, the distances `d, 2 d, ... (k - 1) d` that are so too.
    pub fn spreading(self, radix: u32) -> impl Iterator<Item = StepBy<Range<u32>>> {
        powers(radix, self.size).map(move |d| (d..self.size.min(d.saturating_mul(radix))).step_by(d as usize))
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
