//! Decodes the collectives whose blocks differ in length.

use std::ffi::c_void;

use allhands_core::{Collective, Extent, Extents};
use allhands_frontend::blocks::{self, pack};

use super::{
    Args, Contiguous, DecodedCall, Reading, TeamInfo, bytes, contiguous, note_memory, same_datatype,
    size_mismatch,
};
use crate::abi::*;
use crate::failure::{Result, invalid, required, unsupported};

impl DecodedCall {
    /// Cuts the `count` elements of an in-place reduce_scatter into blocks. Low ranks get the remainder.
    pub(super) fn split_into_blocks(&mut self, count: usize, element: usize, team: &TeamInfo) {
        let length = |rank| (count / team.size + usize::from(rank < count % team.size)) * element;
        self.operation.bytes = length(team.rank);
        if !count.is_multiple_of(team.size) {
            self.operation.collective = Collective::ReduceScatterv;
            self.received.clear();
            self.sent.clear();
            self.sent.extend((0..team.size).map(|rank| Extent { offset: 0, len: length(rank) }));
            pack(&mut self.sent);
            self.set_extents();
        }
    }

    /// Decodes a v-collective.
    ///
    /// # Safety
    /// This rank has arrays: it is the root, or the collective has none.
    #[inline(never)]
    pub(super) unsafe fn decode_vector(&mut self, args: Args, in_place: bool, team: &Reading) -> Result {
        let flags = args.flags().unwrap_or(0);
        self.sent.clear();
        self.received.clear();
        // SAFETY: each branch reads only the fields that its collective uses.
        unsafe {
            let (src, dst) = (&raw const (*args.as_ptr()).src.info_v, &raw const (*args.as_ptr()).dst.info_v);
            let input = || (!in_place).then(|| args.src());
            match self.operation.collective {
                Collective::Alltoallv => {
                    if team.one_sided && flags & COLL_ARGS_FLAG_MEM_MAPPED_BUFFERS != 0 {
                        unsupported!("the one-sided alltoallv gives displacements another meaning");
                    }
                    self.operation.output = read_blocks(dst, flags, team, &mut self.received)?;
                    if !in_place {
                        self.operation.input = read_blocks(src, flags, team, &mut self.sent)?;
                    }
                }
                Collective::Scatterv => {
                    let start = read_blocks(src, flags, team, &mut self.sent)?;
                    if in_place {
                        self.set_output(Contiguous { start, bytes: self.sent[team.rank].len });
                    } else {
                        self.operation.input = start;
                        self.set_output(contiguous(args.dst(), team)?);
                    }
                }
                Collective::ReduceScatterv => {
                    self.reduction((*dst).datatype, args.op(), team)?;
                    read_counts(dst, flags, team, &mut self.sent)?;
                    let total = pack(&mut self.sent);
                    self.set_output(Contiguous { start: (*dst).buffer, bytes: self.sent[team.rank].len });
                    if (if in_place { total } else { self.operation.bytes }) > 0 {
                        required(self.operation.output, "buffer")?;
                    }
                    same_datatype(input(), (*dst).datatype)?;
                    if let Some(src) = input() {
                        let Contiguous { start, bytes } = contiguous(src, team)?;
                        if bytes != total {
                            return size_mismatch(bytes, total);
                        }
                        self.operation.input = start;
                    }
                }
                _ => {
                    let start = read_blocks(dst, flags, team, &mut self.received)?;
                    self.set_output(Contiguous { start, bytes: self.received[team.rank].len });
                    self.input(input(), 1, team)?;
                }
            }
        }
        self.operation.in_place = in_place;
        self.set_extents();
        Ok(())
    }

    fn set_extents(&mut self) {
        // SAFETY: the vectors change only in `decode`, after it has replaced the operation, and
        // `operation()` shortens the lifetime to that of a borrow of `self`.
        self.operation.extents = unsafe {
            Extents {
                input: &*std::ptr::from_ref(&self.sent[..]),
                output: &*std::ptr::from_ref(&self.received[..]),
            }
        };
    }
}

/// Reads the counts into `blocks`, and returns the size of an element.
///
/// # Safety
/// The collective uses this side on this rank.
unsafe fn read_counts(
    side: *const BufferInfoV,
    flags: u64,
    team: &Reading,
    blocks: &mut Vec<Extent>,
) -> Result<usize> {
    // SAFETY: the fields are initialised, and the array has a count for each rank, of the width that the flags say.
    unsafe {
        let (counts, element) = ((*side).counts, (*side).datatype.size()?);
        note_memory((*side).mem_type, team)?;
        required(counts, "array of counts")?;
        for rank in 0..team.size {
            let count = item::<u32, u64>(counts, rank, flags & COLL_ARGS_FLAG_COUNT_64BIT != 0);
            blocks.push(Extent { offset: 0, len: bytes(count, element)? });
        }
        Ok(element)
    }
}

/// Reads counts and displacements into `blocks`, and returns the address that their offsets count
/// from. That is the lowest block's, since displacements may be negative, or addresses themselves.
///
/// # Safety
/// The collective uses this side, and its displacements, on this rank.
unsafe fn read_blocks(
    side: *const BufferInfoV,
    flags: u64,
    team: &Reading,
    blocks: &mut Vec<Extent>,
) -> Result<*mut u8> {
    // SAFETY: the collective uses this side, so its fields are initialised.
    let (element, buffer, displacements) =
        unsafe { (read_counts(side, flags, team, blocks)?, (*side).buffer, (*side).displacements) };
    required(displacements, "array of displacements")?;
    for (rank, block) in blocks.iter_mut().enumerate().filter(|(_, block)| block.len > 0) {
        let is_wide = flags & COLL_ARGS_FLAG_DISPLACEMENTS_64BIT != 0;
        // SAFETY: the array has a displacement for each rank, of the width that the flags say.
        let displacement = unsafe { item::<i32, i64>(displacements, rank, is_wide) } as isize;
        let Some(offset) = displacement.checked_mul(element as isize) else {
            invalid!("displacement {rank} is {displacement} elements of {element} bytes, which overflows");
        };
        block.offset = offset as usize;
    }
    let start = blocks::rebase(buffer, blocks);
    if blocks.iter().any(|block| block.len > 0) {
        required(start, "buffer")?;
    }
    Ok(start)
}

/// # Safety
/// The array has more than `index` entries, at any alignment, of the wide type or else the narrow one.
unsafe fn item<Narrow: Into<Wide>, Wide>(array: *const c_void, index: usize, is_wide: bool) -> Wide {
    // SAFETY: the entry lies in the array.
    unsafe {
        match is_wide {
            true => array.cast::<Wide>().add(index).read_unaligned(),
            false => array.cast::<Narrow>().add(index).read_unaligned().into(),
        }
    }
}
