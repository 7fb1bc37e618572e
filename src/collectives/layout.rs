//! Where each rank's block lies in the buffer of a v-collective.

use std::ops::Range;
use std::sync::Arc;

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
