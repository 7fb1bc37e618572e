//! An untyped collective call, and the rules for its arguments.

use std::ptr;
use std::time::Duration;

use allhands_algorithms::{Collective, Extent, Extents};
use allhands_kernels::{Datatype, Op};

use crate::buffer::{Combine, RawBuf, RawBufMut, UserReduction};
use crate::staging::{MemoryKind, address_of};

/// The largest element that a user's operation may have, since no piece of a message splits one.
const MAX_ELEMENT: usize = allhands_transport::MIN_PIECE;

/// How an operation combines values.
#[derive(Clone, Copy, Debug)]
pub enum Reduction {
    /// It only moves data.
    None,
    /// With one of the kernels.
    Builtin(Datatype, Op),
    /// With the user's code, which lives as long as the buffers do.
    User(*const dyn Combine),
}

/// One rank's part in a collective. [`allhands_algorithms::Shape`] says what the buffers hold.
#[derive(Clone, Copy, Debug)]
pub struct Operation<'a> {
    /// The collective.
    pub collective: Collective,
    /// The root; 0 where there is none.
    pub root: usize,
    /// The input, unless in place. Offsets are added to it with wrapping, so it may be null.
    pub input: *const u8,
    /// The output, and the one buffer of a bcast or of a call in place.
    pub output: *mut u8,
    /// As [`allhands_algorithms::Shape::bytes`].
    pub bytes: usize,
    /// Whether the output holds the input. False on ranks of a rooted collective other than the root.
    pub in_place: bool,
    /// The blocks of a v-collective. They are copied at the start.
    pub extents: Extents<'a>,
    /// How values are combined.
    pub reduction: Reduction,
    /// The time from the start after which it fails, in place of the team's.
    pub timeout: Option<Duration>,
    /// Where the buffers may be.
    pub memory: MemoryKind,
}

/// An operation whose pointers are known to be valid.
pub(crate) struct Arguments<'a> {
    pub operation: &'a Operation<'a>,
    pub input: RawBuf<'static>,
    pub output: RawBufMut,
    pub user: Option<UserReduction>,
}

impl Arguments<'_> {
    /// Whether the buffers are host memory for certain.
    #[inline(always)]
    pub fn is_on_host(&self) -> bool {
        let Operation { memory, collective, input, output, .. } = self.operation;
        // A v-collective's blocks may lie far from its pointers.
        matches!(memory, MemoryKind::Host) || !collective.is_vector() && memory.is_host([*input, *output])
    }

    /// An address in the input and one in the output, or null if it is empty.
    pub fn addresses(&self) -> [*const u8; 2] {
        let Extents { input, output } = self.operation.extents;
        let output = if output.is_empty() && self.operation.in_place { input } else { output };
        [(self.input, input), (self.output.as_const(), output)].map(|(buffer, blocks)| {
            address_of(buffer.skip(blocks.iter().find(|it| it.len > 0).map_or(0, |it| it.offset)))
        })
    }
}

/// Why a call is refused whose root is not one of the `size` ranks of its team.
#[cold]
pub fn no_such_root(root: usize, size: usize) -> String {
    format!("the root is {root}, but the team's ranks are 0 to {}", size - 1)
}

impl Operation<'_> {
    /// A call with no data, to be filled in.
    #[inline]
    pub fn new(collective: Collective) -> Self {
        Self {
            collective,
            root: 0,
            input: ptr::null(),
            output: ptr::null_mut(),
            bytes: 0,
            in_place: collective == Collective::Bcast,
            extents: Extents::default(),
            reduction: Reduction::None,
            timeout: None,
            memory: MemoryKind::Host,
        }
    }

    /// The lengths of the input and the output, by the table of [`allhands_algorithms::Shape`]. A buffer with
    /// extents ends with the last of them.
    #[inline(always)]
    pub(crate) fn buffer_lengths(&self, rank: usize, size: usize) -> (usize, usize) {
        use Collective::*;
        let (one, all) = (self.bytes, self.bytes.saturating_mul(size));
        let at_root = |len| if rank == self.root { len } else { 0 };
        let (input, output) = match self.collective {
            Barrier | Fanin | Fanout => (0, 0),
            Bcast => (0, one),
            Allreduce | Scan | Exscan => (one, one),
            Reduce => (one, at_root(one)),
            Allgather => (one, all),
            Gather => (one, at_root(all)),
            Alltoall => (all, all),
            Scatter => (at_root(all), one),
            ReduceScatter => (all, one),
            Allgatherv | Gatherv => (one, end_of(self.extents.output)),
            Scatterv | ReduceScatterv => (end_of(self.extents.input), one),
            Alltoallv => (end_of(self.extents.input), end_of(self.extents.output)),
        };
        if self.in_place { (0, input.max(output)) } else { (input, output) }
    }

    /// About how many bytes the call writes, in a team of `size`.
    pub(crate) fn output_bytes(&self, size: usize) -> usize {
        match self.collective {
            Collective::Allgather | Collective::Alltoall | Collective::Gather => {
                self.bytes.saturating_mul(size)
            }
            _ => self.extents.output.iter().map(|block| block.len).fold(self.bytes, usize::saturating_add),
        }
    }

    /// Says what is wrong with the arguments of `rank` among `size`, whose elements have `element` bytes.
    pub(crate) fn validate(&self, rank: usize, size: usize, element: usize) -> Result<(), String> {
        use Collective::*;
        if self.root >= size {
            return Err(no_such_root(self.root, size));
        }
        if self.collective.is_reduction() == matches!(self.reduction, Reduction::None) {
            return Err("only reductions take an operation, and they all need one".into());
        }
        if !(1..=MAX_ELEMENT).contains(&element) {
            return Err(format!("an element has {element} bytes, but must have 1 to {MAX_ELEMENT}"));
        }
        let Extents { input, output } = self.extents;
        if input.iter().chain(output).map(|it| it.len).chain([self.bytes]).any(|len| len % element != 0) {
            return Err(format!("a length is not a whole number of elements of {element} bytes"));
        }
        let blocks = if matches!(self.collective, Allgather | Alltoall | Gather | Scatter | ReduceScatter) {
            size
        } else {
            1
        };
        if self.bytes.checked_mul(blocks).is_none_or(|total| total > isize::MAX as usize) {
            return Err(format!("{blocks} blocks of {} bytes do not fit in memory", self.bytes));
        }

        let is_root = rank == self.root;
        let has_input = match self.collective {
            Alltoallv => !self.in_place,
            other => other == ReduceScatterv || other == Scatterv && is_root,
        };
        let has_output =
            matches!(self.collective, Alltoallv | Allgatherv) || self.collective == Gatherv && is_root;
        check_side("send", input, if has_input { size } else { 0 })?;
        check_side("receive", output, if has_output { size } else { 0 })?;
        check_disjoint(if self.collective == ReduceScatterv && self.in_place { input } else { output })?;
        let own = match (input.get(rank), output.get(rank)) {
            (Some(sent), Some(received)) => Some((sent.len, received.len)),
            (Some(sent), None) => Some((sent.len, self.bytes)),
            (None, Some(received)) if self.collective != Alltoallv => Some((self.bytes, received.len)),
            _ => None,
        };
        match own {
            Some((sent, received)) if sent != received => Err(format!(
                "entry {rank}, this rank's own, has {sent} bytes to send but {received} to receive"
            )),
            _ => Ok(()),
        }
    }
}

/// Where the last of these blocks ends.
pub(crate) fn end_of(blocks: &[Extent]) -> usize {
    blocks.iter().filter(|it| it.len > 0).map(|it| it.offset.saturating_add(it.len)).max().unwrap_or(0)
}

fn check_side(side: &str, blocks: &[Extent], wanted: usize) -> Result<(), String> {
    if blocks.len() != wanted {
        return Err(format!("there are {} {side} counts, but this rank needs {wanted}", blocks.len()));
    }
    let overflows =
        |block: &Extent| block.offset.checked_add(block.len).is_none_or(|end| end > isize::MAX as usize);
    match blocks.iter().position(|block| block.len > 0 && overflows(block)) {
        Some(entry) => {
            Err(format!("{side} entry {entry} overflows: its displacement is negative or too large"))
        }
        None => Ok(()),
    }
}

fn check_disjoint(blocks: &[Extent]) -> Result<(), String> {
    let filled = || blocks.iter().enumerate().filter(|(_, block)| block.len > 0);
    if filled().is_sorted_by(|(_, a), (_, b)| a.offset + a.len <= b.offset) {
        return Ok(());
    }
    let mut sorted: Vec<_> = filled().collect();
    sorted.sort_by_key(|(_, block)| block.offset);
    match sorted.windows(2).find(|pair| pair[0].1.offset + pair[0].1.len > pair[1].1.offset) {
        Some(pair) => {
            Err(format!("receive entries {} and {} overlap; give each its own range", pair[0].0, pair[1].0))
        }
        None => Ok(()),
    }
}
