//! Blocks that are not contiguous.

use std::ops::Range;

use smallvec::SmallVec;

/// Evenly spaced runs of a buffer's elements, such as a column of a matrix or a face of a box.
///
/// They travel in the order in which they lie in the buffer, and only their number must match the other end's. A
/// mistake in the description is reported by the operation that is given it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Strided(Result<Runs, String>);

/// Runs that ascend and do not overlap. Sums saturate, so one that overflows reaches past any buffer.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(super) struct Runs {
    start: usize,
    /// The length of each run.
    pub len: usize,
    /// How often all before it is repeated, and at what distance.
    levels: SmallVec<[(usize, usize); 2]>,
}

impl Strided {
    /// `count` runs like `first`, each of which starts `stride` elements after the start of the one before.
    ///
    /// Column `c` of a row-major matrix is `Strided::new(c..c + 1, rows, columns)`.
    pub fn new(first: Range<usize>, count: usize, stride: usize) -> Self {
        Self(Self::from(first).0.and_then(|runs| match count > 1 && stride < runs.len {
            true => Err(format!("has a stride of {stride}, so its runs of {} elements overlap", runs.len)),
            false => Ok(runs.repeat(count, stride)),
        }))
    }

    /// The elements with these indices in a row-major array of this shape, which begins at the buffer's start.
    ///
    /// The same column is `Strided::subarray([rows, columns], [0..rows, c..c + 1])`.
    pub fn subarray<const D: usize>(shape: [usize; D], indices: [Range<usize>; D]) -> Self {
        Self::of_axes(&shape, &indices)
    }

    /// The same, for a number of axes that is known only at run time.
    #[doc(hidden)]
    pub fn of_axes(shape: &[usize], indices: &[Range<usize>]) -> Self {
        let (mut runs, mut pitch) = (Runs { len: 1, ..Runs::default() }, 1usize);
        for (axis, (&extent, range)) in shape.iter().zip(indices).enumerate().rev() {
            if range.start > range.end || range.end > extent {
                return Self(Err(format!("has the indices {range:?} on axis {axis} of the shape {shape:?}")));
            }
            runs.start = runs.start.saturating_add(range.start.saturating_mul(pitch));
            runs = runs.repeat(range.len(), pitch);
            pitch = pitch.saturating_mul(extent);
        }
        Self(Ok(runs))
    }

    /// The index after its last element, or after its start if it has none.
    #[doc(hidden)]
    pub fn end(&self) -> usize {
        self.0.as_ref().map_or(0, Runs::end)
    }

    /// Its bytes in a buffer of `length` elements. The error completes the sentence "The block ...".
    pub(super) fn place(&self, length: usize, element: usize) -> Result<Runs, String> {
        let runs = self.0.as_ref()?;
        if runs.len == 0 {
            return Ok(Runs::default());
        }
        if runs.end() > length {
            let stride = runs.levels.last().map(|(_, stride)| format!(" with its stride of {stride}"));
            let (last, stride) = (runs.end() - 1, stride.unwrap_or_default());
            return Err(format!("reaches element {last}{stride}, but the buffer has {length} elements"));
        }
        let levels = runs.levels.iter().map(|&(count, stride)| (count, stride * element)).collect();
        Ok(Runs { start: runs.start * element, len: runs.len * element, levels })
    }
}

impl From<Range<usize>> for Strided {
    fn from(range: Range<usize>) -> Self {
        Self(match range.start <= range.end {
            true => Ok(Runs::one(range.start, range.len())),
            false => Err(format!("is {range:?}, which ends before it starts")),
        })
    }
}

impl Runs {
    pub fn one(start: usize, len: usize) -> Self {
        Self { start, len, ..Self::default() }
    }

    fn repeat(mut self, count: usize, stride: usize) -> Self {
        match count {
            _ if count == 0 || self.len == 0 => return Self::one(self.start, 0),
            1 => {}
            _ if self.levels.is_empty() && stride == self.len => self.len = self.len.saturating_mul(count),
            _ => self.levels.push((count, stride)),
        }
        self
    }

    pub fn end(&self) -> usize {
        let gaps = self.levels.iter().map(|&(count, stride)| stride.saturating_mul(count - 1));
        gaps.fold(self.start.saturating_add(self.len), usize::saturating_add)
    }

    /// The length of all runs together.
    pub fn total(&self) -> usize {
        self.levels.iter().fold(self.len, |total, (count, _)| total * count)
    }

    /// Where it starts, if it is one run.
    pub fn contiguous(&self) -> Option<usize> {
        self.levels.is_empty().then_some(self.start)
    }

    /// Its rows of evenly spaced runs: how many runs each has, their stride, and where each row starts.
    pub fn rows(&self) -> (usize, usize, Vec<usize>) {
        let (count, stride) = self.levels.first().copied().unwrap_or((1, 0));
        let starts = self.levels.iter().skip(1).fold(vec![self.start], |inner, &(count, stride)| {
            (0..count).flat_map(|index| inner.iter().map(move |start| start + index * stride)).collect()
        });
        (count, stride, starts)
    }

    pub fn ranges(&self) -> impl Iterator<Item = Range<usize>> + use<> {
        let (len, (count, stride, starts)) = (self.len, self.rows());
        let starts = starts.into_iter().flat_map(move |row| (0..count).map(move |run| row + run * stride));
        starts.map(move |start| start..start + len).filter(|range| !range.is_empty())
    }
}
