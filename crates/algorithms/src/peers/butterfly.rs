//! The k-nomial butterfly.
//!
//! It has `c k^e` **virtual ranks** (vranks), for the largest such number within the group's size with `c ≤ k`. Each of
//! the first vranks stands for a pair of neighbours, so that all members have one. As in UCC, one of the pair is the
//! **proxy**, which takes part in the butterfly, and the other is an **extra** rank, which talks only to its proxy. At
//! each **level**, the vranks that differ in one base-`k` digit exchange data, lowest digit first. So reductions
//! combine ranges of consecutive members, in order.

use std::ops::Range;

use smallvec::SmallVec;

use super::group::Numbering;
use super::{Group, powers};
use crate::builder::{Blocks, PlanBuilder};
use crate::{Rank, Span};

/// The number of vranks in a group of this size.
pub(crate) fn virtual_size(size: u32, radix: u32) -> u32 {
    size - size % powers(radix, size).last().unwrap_or(1)
}

/// One member's place in the butterfly.
pub(crate) struct Butterfly<'a> {
    group: Group<'a>,
    radix: u32,
    /// A member that is never an extra rank.
    root: u32,
    /// The number of vranks.
    pub vsize: u32,
}

/// The vranks that exchange data at one level.
#[derive(Clone, Copy)]
pub(crate) struct Level<'a> {
    pub group: Group<'a>,
    /// How many vranks apart they are.
    pub distance: u32,
}

impl Level<'_> {
    /// A vrank's index in its group at this level.
    pub fn digit(self, vrank: u32) -> u32 {
        vrank / self.distance % self.group.size
    }

    /// The vranks that this one's data has reached once the level is over.
    pub fn reach(self, vrank: u32) -> Range<u32> {
        let length = self.distance * self.group.size;
        let start = vrank - vrank % length;
        start..start + length
    }
}

impl<'a> Butterfly<'a> {
    pub fn new(group: Group<'a>, radix: u32, root: u32) -> Self {
        Self { group, radix, root, vsize: virtual_size(group.size, radix) }
    }

    /// This member's vrank. An extra rank has its proxy's.
    pub fn vrank(&self) -> u32 {
        self.vrank_of(self.group.me)
    }

    pub fn vrank_of(&self, member: u32) -> u32 {
        member - member.div_ceil(2).min(self.pairs())
    }

    /// The members that have these vranks, extra ranks included.
    pub fn members(&self, vranks: Range<u32>) -> Range<u32> {
        let first = |vrank: u32| vrank + vrank.min(self.pairs());
        first(vranks.start)..first(vranks.end)
    }

    pub fn rank_of(&self, vrank: u32) -> Rank {
        self.group.rank(self.member_of(vrank))
    }

    pub fn is_extra(&self) -> bool {
        self.member_of(self.vrank()) != self.group.me
    }

    /// This member's proxy or its extra rank, if it has either.
    pub fn partner(&self) -> Option<u32> {
        (self.vrank() < self.pairs()).then_some(self.group.me ^ 1)
    }

    /// All members but the extra ranks, indexed by vrank.
    pub fn participants(&self) -> Group<'_> {
        Group::new(Numbering::Vranks(self), 0..self.vsize, self.vrank())
    }

    /// The levels, each with the group that this member's vrank is in.
    pub fn levels(&self) -> impl Iterator<Item = Level<'_>> {
        let participants = self.participants();
        powers(self.radix, self.vsize).map(move |distance| {
            let size = self.radix.min(self.vsize / distance);
            let first = participants.me - participants.me / distance % size * distance;
            Level { group: participants.subgroup(first, distance, size), distance }
        })
    }

    /// For each level, this vrank's share of `vector` from the level before, split among the level's group.
    pub fn shares(
        &self,
        plan: &PlanBuilder,
        mut vector: Span,
    ) -> SmallVec<[(Level<'_>, Blocks<'static>); 4]> {
        let share_out = |level: Level<'_>| {
            let shares = plan.split(vector, level.group.size);
            vector = shares.of(level.group.me);
            shares
        };
        self.levels().zip(self.levels().map(share_out)).collect()
    }

    /// Each extra rank sends its input to its proxy, which adds it to its own. Returns where the vrank's sum is, or
    /// `None` on an extra rank.
    pub fn reduce_into_proxy(&self, plan: &mut PlanBuilder, input: Span, sum: Span) -> Option<Span> {
        let Some(partner) = self.partner() else { return Some(input) };
        if self.is_extra() {
            plan.round().send(self.group.rank(partner), input);
            return None;
        }
        let pair = [partner & !1, partner | 1];
        plan.round().reduce(sum, pair.map(|member| self.group.source(member, input)));
        Some(sum)
    }

    /// Each proxy sends the result to its extra rank.
    pub fn send_to_extra(&self, plan: &mut PlanBuilder, result: Span) {
        match self.partner().map(|partner| self.group.rank(partner)) {
            Some(proxy) if self.is_extra() => plan.round().recv(proxy, result),
            Some(extra) => plan.round().send(extra, result),
            None => plan,
        };
    }

    fn pairs(&self) -> u32 {
        self.group.size - self.vsize
    }

    /// The member that takes part in the butterfly under this vrank.
    fn member_of(&self, vrank: u32) -> u32 {
        if self.vrank_of(self.root) == vrank { self.root } else { self.members(vrank..vrank + 1).start }
    }
}
