//! Who talks to whom: the arithmetic that algorithms share.

mod group;

pub(crate) use group::Group;

/// `1, k, k², ...` while they are below `limit`.
pub(crate) fn powers(radix: u32, limit: u32) -> impl Iterator<Item = u32> + Clone {
    std::iter::successors(Some(1u32), move |power| power.checked_mul(radix)).take_while(move |&d| d < limit)
}
