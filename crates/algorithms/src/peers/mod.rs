//! Who talks to whom: the arithmetic that algorithms share.

mod butterfly;
mod double_tree;
mod group;
mod hierarchy;
mod skips;
mod tree;

pub(crate) use butterfly::{Butterfly, Level, virtual_size};
pub(crate) use double_tree::DoubleTree;
pub(crate) use group::Group;
pub(crate) use hierarchy::{CELL_RADIX, Hierarchy, LANE_LIMIT, lane_count};
pub(crate) use skips::Skips;
pub(crate) use tree::Tree;

/// `1, k, k², ...` while they are below `limit`.
pub(crate) fn powers(radix: u32, limit: u32) -> impl Iterator<Item = u32> + Clone {
    std::iter::successors(Some(1u32), move |power| power.checked_mul(radix)).take_while(move |&d| d < limit)
}
