//! The k-nomial butterfly.
//!
//! It has `c k^e` **seats**, for the largest such number within the group's size with `c ≤ k`. The surplus
//! members share the first seats with a neighbour: one of each pair holds the seat, and the other is its
//! **guest**. At each **level**, the seats that differ in one base-`k` digit meet, lowest digit first. So
//! reductions combine ranges of consecutive members, in order.

use std::ops::Range;

use smallvec::SmallVec;

use super::group::Roster;
use super::{Group, powers};
use crate::builder::{Blocks, PlanBuilder};
use crate::{Rank, Span};

/// The number of seats.
pub(crate) fn core_size(size: u32, radix: u32) -> u32 {
    size - size % powers(radix, size).last().unwrap_or(1)
}

/// One member's place in the butterfly.
pub(crate) struct Butterfly<'a> {
    group: Group<'a>,
    radix: u32,
    /// A member that is never a guest.
    root: u32,
    pub seats: u32,
}

/// The seats that meet at one level.
#[derive(Clone, Copy)]
pub(crate) struct Level<'a> {
    pub group: Group<'a>,
    /// How many seats apart they are.
    pub distance: u32,
}

impl Level<'_> {
    /// A seat's index among those that it meets at this level.
    pub fn digit(self, seat: u32) -> u32 {
        seat / self.distance % self.group.size
    }

    /// The seats that have all heard of this one once the level is over.
    pub fn reach(self, seat: u32) -> Range<u32> {
        let length = self.distance * self.group.size;
        let start = seat - seat % length;
        start..start + length
    }
}

impl<'a> Butterfly<'a> {
    pub fn new(group: Group<'a>, radix: u32, root: u32) -> Self {
        Self { group, radix, root, seats: core_size(group.size, radix) }
    }

    /// The seat that this member holds or is a guest at.
    pub fn seat(&self) -> u32 {
        self.seat_of(self.group.me)
    }

    pub fn seat_of(&self, member: u32) -> u32 {
        member - member.div_ceil(2).min(self.pairs())
    }

    /// The members at these seats.
    pub fn members(&self, seats: Range<u32>) -> Range<u32> {
        let first = |seat: u32| seat + seat.min(self.pairs());
        first(seats.start)..first(seats.end)
    }

    pub fn holder_rank(&self, seat: u32) -> Rank {
        self.group.rank(self.holder(seat))
    }

    pub fn is_guest(&self) -> bool {
        self.holder(self.seat()) != self.group.me
    }

    /// The member that shares this one's seat.
    pub fn partner(&self) -> Option<u32> {
        (self.seat() < self.pairs()).then_some(self.group.me ^ 1)
    }

    /// The holders of all seats.
    pub fn core(&self) -> Group<'_> {
        Group::new(Roster::Seats(self), 0..self.seats, self.seat())
    }

    /// The levels, as this member's seat sees them.
    pub fn levels(&self) -> impl Iterator<Item = Level<'_>> {
        let core = self.core();
        powers(self.radix, self.seats).map(move |distance| {
            let size = self.radix.min(self.seats / distance);
            let first = core.me - core.me / distance % size * distance;
            Level { group: core.subgroup(first, distance, size), distance }
        })
    }

    /// For each level, this seat's share of `vector` from the level before, split among the seats that meet.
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

    /// Guests hand their input to their holders. Returns where the seat's sum is, or `None` to a guest.
    pub fn take_in(&self, plan: &mut PlanBuilder, input: Span, sum: Span) -> Option<Span> {
        let Some(partner) = self.partner() else { return Some(input) };
        if self.is_guest() {
            plan.round().send(self.group.rank(partner), input);
            return None;
        }
        let pair = [partner & !1, partner | 1];
        plan.round().reduce(sum, pair.map(|member| self.group.source(member, input)));
        Some(sum)
    }

    /// Holders hand the result to their guests.
    pub fn hand_out(&self, plan: &mut PlanBuilder, result: Span) {
        match self.partner().map(|partner| self.group.rank(partner)) {
            Some(holder) if self.is_guest() => plan.round().recv(holder, result),
            Some(guest) => plan.round().send(guest, result),
            None => plan,
        };
    }

    fn pairs(&self) -> u32 {
        self.group.size - self.seats
    }

    fn holder(&self, seat: u32) -> u32 {
        if self.seat_of(self.root) == seat { self.root } else { self.members(seat..seat + 1).start }
    }
}
