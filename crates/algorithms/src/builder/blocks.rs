//! Buffers seen as a row of blocks.

use std::ops::Range;

use crate::{Buffer, Extent, Span};

impl Span {
    /// `len` bytes, from `offset` bytes past this span's start.
    pub(crate) fn part(self, offset: usize, len: usize) -> Self {
        Self { buffer: self.buffer, offset: self.offset + offset, len }
    }

    pub(crate) fn end(self) -> usize {
        self.offset + self.len
    }

    pub(crate) fn overlaps(self, other: Self) -> bool {
        self.buffer == other.buffer && self.offset.max(other.offset) < self.end().min(other.end())
    }
}

/// A row of blocks. It is **packed** if each starts where the one before it ends.
#[derive(Clone, Copy)]
pub(crate) struct Blocks<'a> {
    buffer: Buffer,
    base: usize,
    count: u32,
    layout: Layout<'a>,
}

#[derive(Clone, Copy)]
enum Layout<'a> {
    /// Blocks of `len` bytes, `stride` bytes apart.
    Strided { len: usize, stride: usize },
    /// Packed blocks of `len` bytes, the first `longer` of them with one element more.
    Split { len: usize, longer: u32, element: usize },
    /// Packed blocks that reach from one mark to the next, with `scale` bytes to a unit.
    Marked { marks: &'a [usize], scale: usize },
    /// Blocks that start `base` bytes into their extents, and are as long as those that `marks` describes.
    Listed { extents: &'a [Extent], marks: &'a [usize] },
}

impl<'a> Blocks<'a> {
    /// `count` blocks like `first`, `stride` bytes apart.
    pub fn strided(first: Span, count: u32, stride: usize) -> Self {
        Self::new(first, count, Layout::Strided { len: first.len, stride })
    }

    /// `count` packed blocks of `len` bytes, from the start of `span` on.
    pub fn even(span: Span, count: u32, len: usize) -> Self {
        Self::strided(span.part(0, len), count, len)
    }

    /// Packed blocks that reach from one mark to the next, with `scale` bytes to a unit.
    pub fn marked(span: Span, marks: &'a [usize], scale: usize) -> Self {
        Self::new(span, marks.len() as u32 - 1, Layout::Marked { marks, scale })
    }

    pub(super) fn split(span: Span, count: u32, element: usize) -> Self {
        let elements = span.len / element;
        let (len, longer) = (elements / count as usize * element, (elements % count as usize) as u32);
        Self::new(span, count, Layout::Split { len, longer, element })
    }

    pub(super) fn listed(buffer: Buffer, skip: usize, extents: &'a [Extent], marks: &'a [usize]) -> Self {
        Self { buffer, base: skip, count: extents.len() as u32, layout: Layout::Listed { extents, marks } }
    }

    fn new(at: Span, count: u32, layout: Layout<'a>) -> Self {
        Self { buffer: at.buffer, base: at.offset, count, layout }
    }

    pub fn count(self) -> u32 {
        self.count
    }

    /// One block.
    pub fn of(self, index: u32) -> Span {
        let start = match self.layout {
            Layout::Strided { stride, .. } => index as usize * stride,
            Layout::Listed { extents, .. } => extents[index as usize].offset,
            _ => self.bytes_before(index),
        };
        let len = self.bytes_before(index + 1) - self.bytes_before(index);
        // An empty block may claim any offset.
        Span { buffer: self.buffer, offset: if len == 0 { 0 } else { self.base + start }, len }
    }

    /// Consecutive blocks of a packed row.
    pub fn range(self, indices: Range<u32>) -> Span {
        debug_assert!(self.is_packed());
        let (start, end) = (self.bytes_before(indices.start), self.bytes_before(indices.end));
        Span { buffer: self.buffer, offset: self.base + start, len: end - start }
    }

    /// All of a packed row.
    pub fn whole(self) -> Span {
        self.range(0..self.count)
    }

    /// The bytes in all blocks.
    pub fn total(self) -> usize {
        self.bytes_before(self.count)
    }

    pub fn is_packed(self) -> bool {
        match self.layout {
            Layout::Strided { len, stride } => len == stride,
            Layout::Listed { .. } => false,
            Layout::Split { .. } | Layout::Marked { .. } => true,
        }
    }

    /// Blocks of the same lengths, packed into `span`.
    pub fn packed_in(self, span: Span) -> Self {
        self.scaled_into(span, 1)
    }

    /// Blocks of `factor` times the lengths, packed into `span`.
    pub(super) fn scaled_into(self, span: Span, factor: usize) -> Self {
        let layout = match self.layout {
            Layout::Strided { len, .. } => Layout::Strided { len: factor * len, stride: factor * len },
            Layout::Split { len, longer, element } => {
                Layout::Split { len: factor * len, longer, element: factor * element }
            }
            Layout::Marked { marks, scale } => Layout::Marked { marks, scale: factor * scale },
            Layout::Listed { marks, .. } => Layout::Marked { marks, scale: factor },
        };
        Self::new(span, self.count, layout)
    }

    /// The distance between blocks, if they are all alike.
    pub fn stride(self) -> Option<usize> {
        match self.layout {
            Layout::Strided { stride, .. } => Some(stride),
            _ => None,
        }
    }

    fn bytes_before(self, index: u32) -> usize {
        match self.layout {
            Layout::Strided { len, .. } => index as usize * len,
            Layout::Split { len, longer, element } => {
                index as usize * len + index.min(longer) as usize * element
            }
            Layout::Marked { marks, scale } => (marks[index as usize] - marks[0]) * scale,
            Layout::Listed { marks, .. } => marks[index as usize],
        }
    }
}
