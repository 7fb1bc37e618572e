//! Reads the arguments of MPI's collectives into a [`Call`].
//!
//! An argument that is not significant on this rank may be garbage, so each is read only where it is. Nothing
//! is declined for its datatype or size unless it is a reduction, where those are the same on all ranks. A bad
//! argument is declined too, so that the MPI reports it in its own way.

use std::ffi::c_int;

use allhands_core::Collective::{self, *};
use allhands_core::Reduction;
use allhands_frontend::blocks;

use crate::call::{Access, Block, Buffer, Call};
use crate::communicator::{BAD_ARGUMENT, Place};
use crate::datatype::Layout;
use crate::mpi::{Handle, Mpi};
use crate::world::World;
use crate::{Reason, Word};

type Result<T> = std::result::Result<T, Reason>;

/// No buffer lies below this address. `MPI_BOTTOM` is 0, and needs a datatype or displacement that is not.
const FIRST_PAGE: Word = 4096;

/// A buffer with its count and datatype.
#[derive(Clone, Copy)]
pub struct Plain(pub Word, pub Word, pub Word);

/// A buffer with its counts, displacements and datatype, or array of datatypes.
#[derive(Clone, Copy)]
pub struct Vector(pub Word, pub Word, pub Word, pub Word);

/// Every method that takes arguments is unsafe: they must be as the MPI standard describes them.
#[derive(Clone, Copy)]
pub struct Decoder {
    pub mpi: &'static Mpi,
    pub place: Place,
    /// Whether counts and displacements have 64 bits, as in the functions that end in `_c`.
    pub is_large: bool,
}

impl Decoder {
    #[inline(always)]
    fn count(&self, argument: Word) -> Result<usize> {
        let count = if self.is_large { argument as isize } else { argument as c_int as isize };
        count.try_into().map_err(|_| BAD_ARGUMENT)
    }

    /// An entry of an array of counts or displacements.
    #[inline(always)]
    unsafe fn entry(&self, array: Word, rank: usize) -> Result<Word> {
        // SAFETY: an array that is not null has an entry for each rank.
        unsafe {
            match array {
                0 => Err(BAD_ARGUMENT),
                _ if self.is_large => Ok((array as *const Word).add(rank).read_unaligned()),
                _ => Ok((array as *const c_int).add(rank).read_unaligned() as Word),
            }
        }
    }

    #[inline(always)]
    fn root(&self, argument: Word) -> Result<usize> {
        Some(argument as u32 as usize).filter(|&root| root < self.place.size).ok_or(BAD_ARGUMENT)
    }

    #[inline(always)]
    fn is_in_place(&self, buffer: Word) -> bool {
        buffer == self.mpi.abi.in_place
    }

    #[inline(always)]
    fn layout(&self, datatype: Handle) -> Result<Layout> {
        Layout::of(self.mpi, datatype).ok_or(BAD_ARGUMENT)
    }

    #[inline(always)]
    fn block(&self, buffer: Word, offset: Word, count: usize, layout: Layout) -> Result<Block> {
        let address = buffer.wrapping_add(offset);
        match blocks::bytes(count as u64, layout.size) {
            Some(0) => Ok(Block::default()),
            Some(_) if !(self.is_in_place(buffer) || layout.is_dense && address < FIRST_PAGE) => {
                Ok(Block { address, count, layout })
            }
            _ => Err(BAD_ARGUMENT),
        }
    }

    /// A buffer of `times` blocks with this count each, and the length of one block in bytes.
    #[inline(always)]
    unsafe fn whole(&self, Plain(buffer, count, datatype): Plain, times: usize) -> Result<(Block, usize)> {
        let count = self.count(count)?;
        // MPICH does not look at the datatype of an empty buffer.
        if count == 0 {
            return Ok((Block::default(), 0));
        }
        // SAFETY: the program has passed this datatype.
        let layout = self.layout(unsafe { self.mpi.handle(datatype) })?;
        Ok((
            self.block(buffer, 0, count.checked_mul(times).ok_or(BAD_ARGUMENT)?, layout)?,
            count * layout.size,
        ))
    }

    /// A block for each rank. With `each_typed`, as in alltoallw, displacements are in bytes.
    unsafe fn blocks(
        &self,
        Vector(buffer, counts, displacements, types): Vector,
        each_typed: bool,
    ) -> Result<Vec<Block>> {
        let (mut blocks, mut latest) = (Vec::with_capacity(self.place.size), None::<Layout>);
        for rank in 0..self.place.size {
            // SAFETY: the program's arrays have an entry for each rank.
            blocks.push(unsafe {
                let (count, displacement) =
                    (self.count(self.entry(counts, rank)?)?, self.entry(displacements, rank)?);
                let datatype = match each_typed {
                    _ if count == 0 => None,
                    true if types == 0 => return Err(BAD_ARGUMENT),
                    true => Some(self.mpi.handle_at(types, rank)),
                    false => Some(self.mpi.handle(types)),
                };
                match datatype {
                    None => Block::default(),
                    Some(datatype) => {
                        let known = latest.filter(|layout| layout.handle == datatype);
                        let layout = *latest.insert(known.map_or_else(|| self.layout(datatype), Ok)?);
                        let unit = if each_typed { 1 } else { layout.extent as Word };
                        self.block(buffer, displacement.wrapping_mul(unit), count, layout)?
                    }
                }
            });
        }
        Ok(blocks)
    }

    #[inline(always)]
    unsafe fn reduction(&self, datatype: Word, op: Word) -> Result<(Reduction, Layout)> {
        const OTHER_TYPE: Reason = "a reduction that has no kernel for its datatype";
        // SAFETY: the program has passed both.
        let (datatype, op) = unsafe { (self.mpi.handle(datatype), self.mpi.handle(op)) };
        let op = self.mpi.tables.operation(op).ok_or("a user-defined operation")?;
        let named = self.mpi.tables.datatype(datatype).ok_or(OTHER_TYPE)?;
        let layout = named.layout(self.mpi, datatype).ok_or(BAD_ARGUMENT)?;
        Ok((named.class.reduction(layout.size, op).ok_or(OTHER_TYPE)?, layout))
    }

    /// Whether `sent` is `received`, which MPI forbids. Where the MPI checks for it, it gets the call.
    #[inline(always)]
    fn is_aliased(&self, collective: Collective, sent: &Block, received: &Block) -> Result<bool> {
        if sent.address != received.address
            || sent.bytes() == 0
            || sent.layout.handle != received.layout.handle
        {
            return Ok(false);
        }
        let refuses = |world: &World| match collective.is_reduction() {
            true => world.refuses_aliased_reductions,
            false => world.refuses_aliased_moves,
        };
        if World::get().is_some_and(refuses) { Err(BAD_ARGUMENT) } else { Ok(true) }
    }

    /// This rank's part of a buffer that has equal parts for all.
    #[inline(always)]
    fn own_part(&self, all: Block) -> Block {
        let count = all.count / self.place.size;
        let offset = (count * self.place.rank).wrapping_mul(all.layout.extent as Word);
        Block { address: all.address.wrapping_add(offset), count, ..all }
    }

    #[inline(always)]
    pub fn barrier(&self) -> Result<Call> {
        Ok(Call::new(Barrier, 0))
    }

    #[inline(always)]
    pub unsafe fn bcast(&self, buffer: Plain, root: Word) -> Result<Call> {
        // SAFETY: both are significant on all ranks.
        let (root, (block, bytes)) = (self.root(root)?, unsafe { self.whole(buffer, 1) }?);
        let access = if root == self.place.rank { Access::Read } else { Access::Write };
        Ok(Call { bytes, in_place: true, output: Buffer::Whole(block), access, ..Call::new(Bcast, root) })
    }

    /// Allreduce, reduce, the scans, and reduce_scatter_block. `root` is 0 if there is none.
    #[inline(always)]
    pub unsafe fn reduce(
        &self,
        collective: Collective,
        send: Word,
        receive: Plain,
        op: Word,
        root: Word,
    ) -> Result<Call> {
        let (Plain(receive, count, datatype), Place { rank, size }) = (receive, self.place);
        // SAFETY: both are significant on all ranks.
        let (reduction, layout) = unsafe { self.reduction(datatype, op) }?;
        let (count, root) = (self.count(count)?, self.root(root)?);
        let sent =
            if collective == ReduceScatter { count.checked_mul(size).ok_or(BAD_ARGUMENT)? } else { count };
        let mut call =
            Call { bytes: count.wrapping_mul(layout.size), reduction, ..Call::new(collective, root) };
        let has_result = !(collective == Reduce && rank != root || collective == Exscan && rank == 0);
        if self.is_in_place(send) && (has_result || collective == Exscan) {
            let output = Buffer::Whole(self.block(receive, 0, count, layout)?);
            // In place, the core leaves a reduce-scatter's result at the rank's own block, and may overwrite
            // the others. The MPIs put it first, and programs rely on finding the rest unchanged.
            if collective == ReduceScatter {
                let input = Buffer::Whole(self.block(receive, 0, sent, layout)?);
                return Ok(Call { input, output, is_aliased: true, ..call });
            }
            let access = if has_result { Access::Both } else { Access::Read };
            return Ok(Call { in_place: true, output, access, ..call });
        }
        let input = self.block(send, 0, sent, layout)?;
        if has_result {
            let output = self.block(receive, 0, count, layout)?;
            (call.is_aliased, call.output) =
                (self.is_aliased(collective, &input, &output)?, Buffer::Whole(output));
        } else if collective == Exscan {
            self.is_aliased(collective, &input, &Block { address: receive, ..input })?;
        }
        Ok(Call { input: Buffer::Whole(input), ..call })
    }

    pub unsafe fn reduce_scatter(&self, send: Word, receive: Plain, op: Word) -> Result<Call> {
        let Plain(receive, counts, datatype) = receive;
        // SAFETY: both are significant on all ranks.
        let (reduction, layout) = unsafe { self.reduction(datatype, op) }?;
        let in_place = self.is_in_place(send);
        let (buffer, mut offset, mut blocks) =
            (if in_place { receive } else { send }, 0, Vec::with_capacity(self.place.size));
        for rank in 0..self.place.size {
            // SAFETY: there is a count for each rank.
            let count = self.count(unsafe { self.entry(counts, rank) }?)?;
            blocks.push(self.block(buffer, offset, count, layout)?);
            offset = count.wrapping_mul(layout.extent as Word).wrapping_add(offset);
        }
        let own = blocks[self.place.rank];
        let call = Call { bytes: own.bytes(), reduction, ..Call::new(ReduceScatterv, 0) };
        // A rank with no result must come to the same conclusion as the others.
        let start = |address| Block { address, count: usize::from(offset != 0), layout };
        let is_aliased = in_place || self.is_aliased(ReduceScatterv, &start(send), &start(receive))?;
        let output = Buffer::Whole(self.block(receive, 0, own.count, layout)?);
        Ok(Call { input: Buffer::Blocks(blocks), output, is_aliased, ..call })
    }

    /// Gather, allgather and scatter. `own` is this rank's block, and `all` has a block for each rank.
    #[inline(always)]
    pub unsafe fn gather(&self, collective: Collective, own: Plain, all: Plain, root: Word) -> Result<Call> {
        // SAFETY: `with_own_block` asks for `all` only where it is significant.
        unsafe {
            self.with_own_block(collective, own, root, || {
                let (all, _) = self.whole(all, self.place.size)?;
                Ok((Buffer::Whole(all), self.own_part(all)))
            })
        }
    }

    /// The same for gatherv, allgatherv and scatterv.
    pub unsafe fn gatherv(
        &self,
        collective: Collective,
        own: Plain,
        all: Vector,
        root: Word,
    ) -> Result<Call> {
        // SAFETY: `with_own_block` asks for `all` only where it is significant.
        unsafe {
            self.with_own_block(collective, own, root, || {
                let all = self.blocks(all, false)?;
                let part = all[self.place.rank];
                Ok((Buffer::Blocks(all), part))
            })
        }
    }

    /// `all` gives the buffer with every rank's block, and this rank's part of it.
    #[inline(always)]
    unsafe fn with_own_block(
        &self,
        collective: Collective,
        own: Plain,
        root: Word,
        all: impl FnOnce() -> Result<(Buffer, Block)>,
    ) -> Result<Call> {
        let mut call = Call::new(collective, self.root(root)?);
        let scatters = matches!(collective, Scatter | Scatterv);
        let has_all = !collective.is_rooted() || call.root == self.place.rank;
        let (all, part) = if has_all { all()? } else { (Buffer::Whole(Block::default()), Block::default()) };
        if has_all && self.is_in_place(own.0) {
            let access = if scatters { Access::Read } else { Access::Both };
            return Ok(Call { bytes: part.bytes(), in_place: true, output: all, access, ..call });
        }
        // SAFETY: unless it is in place, the own block is significant on all ranks.
        let (own, bytes) = unsafe { self.whole(own, 1) }?;
        if has_all && part.bytes() != bytes {
            // The other ranks of a rooted call see nothing wrong, and are not in the MPI's collective.
            call.mismatched_len =
                Some(if collective == Allgather { return Err(BAD_ARGUMENT) } else { part.bytes() });
        }
        call.is_aliased = has_all && self.is_aliased(collective, &own, &part)?;
        let (input, output) = if scatters { (all, Buffer::Whole(own)) } else { (Buffer::Whole(own), all) };
        Ok(Call { bytes, input, output, ..call })
    }

    #[inline(always)]
    pub unsafe fn alltoall(&self, send: Plain, receive: Plain) -> Result<Call> {
        // SAFETY: the receiving side is always significant.
        let (output, bytes) = unsafe { self.whole(receive, self.place.size) }?;
        let call = Call { bytes, output: Buffer::Whole(output), ..Call::new(Alltoall, 0) };
        if self.is_in_place(send.0) {
            return Ok(Call { in_place: true, access: Access::Both, ..call });
        }
        // SAFETY: out of place, so is the sending side.
        match unsafe { self.whole(send, self.place.size) }? {
            (input, sent) if sent == bytes => Ok(Call {
                is_aliased: self.is_aliased(Alltoall, &input, &output)?,
                input: Buffer::Whole(input),
                ..call
            }),
            _ => Err(BAD_ARGUMENT),
        }
    }

    /// Alltoallv, and with `each_typed` alltoallw.
    pub unsafe fn alltoallv(&self, send: Vector, receive: Vector, each_typed: bool) -> Result<Call> {
        // SAFETY: the receiving side is always significant.
        let output = unsafe { self.blocks(receive, each_typed) }?;
        let call = Call::new(Alltoallv, 0);
        if self.is_in_place(send.0) {
            return Ok(Call { in_place: true, output: Buffer::Blocks(output), access: Access::Both, ..call });
        }
        // SAFETY: out of place, so is the sending side.
        let input = unsafe { self.blocks(send, each_typed) }?;
        // One buffer may hold both sides at different displacements. MPICH objects only if the arrays are one.
        let is_aliased = send.0 == receive.0 && send.0 != 0;
        if is_aliased && send.1 == receive.1 && send.2 == receive.2 {
            input.iter().zip(&output).try_for_each(|(a, b)| self.is_aliased(Alltoallv, a, b).map(drop))?;
        }
        Ok(Call { input: Buffer::Blocks(input), output: Buffer::Blocks(output), is_aliased, ..call })
    }
}
