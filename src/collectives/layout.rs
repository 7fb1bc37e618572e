//! Where each rank's block lies in the buffer of a v-collective.

use std::ops::Range;
use std::sync::Arc;

use allhands_core::Extent;

/// Each rank's block in a buffer, in elements: a slice, array or `Vec` with one entry for each rank.
///
/// - Entries of `usize` are **counts**, of blocks that follow each other from the buffer's start.
/// - Entries of `Range<usize>` are **ranges**, which may come in any order and leave gaps.
///
/// So `[2, 0, 3]` means the same as `[0..2, 2..2, 2..5]`. Elements outside the blocks are left alone. Blocks
/// that are received must not overlap.
#[diagnostic::on_unimplemented(
    message = "`{Self}` does not describe a buffer's blocks",
    note = "pass a slice, array or `Vec` of counts (`usize`) or of ranges (`Range<usize>`)"
)]
pub trait Layout: sealed::Sealed {
    #[doc(hidden)]
    fn ranges(&self) -> impl ExactSizeIterator<Item = Range<usize>>;
}

mod sealed {
    pub trait Sealed {}

    pub trait Entry {
        /// The block, if the one before it ended at `end`.
        fn after(&self, end: usize) -> super::Range<usize>;
    }
}
use sealed::{Entry, Sealed};

impl Entry for usize {
    fn after(&self, end: usize) -> Range<usize> {
        // A sum that wraps gives a backward range, which is refused.
        end..end.wrapping_add(*self)
    }
}

impl Entry for Range<usize> {
    fn after(&self, _: usize) -> Range<usize> {
        self.clone()
    }
}

macro_rules! lists {
    ($([$($length:tt)*] $list:ty),*) => {$(
        impl<E, $($length)*> Sealed for $list {}

        impl<E: Entry, $($length)*> Layout for $list {
            fn ranges(&self) -> impl ExactSizeIterator<Item = Range<usize>> {
                let mut end = 0;
                self.iter().map(move |entry| {
                    let range = entry.after(end);
                    end = range.end;
                    range
                })
            }
        }
    )*};
}
lists!([] [E], [const N: usize] [E; N], [] Vec<E>, [] Box<[E]>, [] Arc<[E]>);

impl<L: ?Sized> Sealed for &L {}

impl<L: Layout + ?Sized> Layout for &L {
    fn ranges(&self) -> impl ExactSizeIterator<Item = Range<usize>> {
        L::ranges(self)
    }
}

/// Checks a layout for `size` ranks against a buffer of `length` elements, and sets `extents` to its blocks.
pub(crate) fn place_blocks(
    name: &str,
    layout: &impl Layout,
    size: usize,
    (length, element): (usize, usize),
    extents: &mut Vec<Extent>,
) -> Result<(), String> {
    let ranges = layout.ranges();
    if ranges.len() != size {
        let entries = ranges.len();
        return Err(format!(
            "the {name} layout has {entries} entries; give one for each of the {size} ranks"
        ));
    }
    extents.clear();
    for (entry, range) in ranges.enumerate() {
        if range.end < range.start {
            return Err(format!(
                "{name} entry {entry} is {range:?}, which ends before it starts; look for a negative or \
                 overflowing count or displacement"
            ));
        }
        if range.end > length && !range.is_empty() {
            return Err(format!(
                "{name} entry {entry} is {range:?}, but the buffer has {length} elements; enlarge it, or \
                 correct the entry"
            ));
        }
        let start = if range.is_empty() { range.start.min(length) } else { range.start };
        extents.push(Extent { offset: start * element, len: range.len() * element });
    }
    Ok(())
}
