//! Reads `ucc_coll_args_t` into an operation.
//!
//! Which fields mean something depends on the collective, the rank and the flags. The others hold
//! garbage, so each is read only in the branch that needs it.

mod quick;

use std::ffi::{c_uint, c_void};
use std::sync::Arc;
use std::time::Duration;

use allhands_core::kernels::Kernel;
use allhands_core::{Collective, Datatype, Extent, Extents, Op, Operation, Reduction};

pub use self::quick::Reducible;
use crate::abi::*;
use crate::client::{self, Client};
use crate::datatype::{self, Generic};
use crate::failure::{Result, invalid, required, unsupported};

/// The collectives of the C API, in the order of their bits.
pub const COLLECTIVES: [Collective; 16] = {
    use Collective::*;
    [
        Allgather,
        Allgatherv,
        Allreduce,
        Alltoall,
        Alltoallv,
        Barrier,
        Bcast,
        Fanin,
        Fanout,
        Gather,
        Gatherv,
        Reduce,
        ReduceScatter,
        ReduceScatterv,
        Scatter,
        Scatterv,
    ]
};

/// What decoding must know about the team. All members have the same, but for the rank.
#[derive(Clone, Copy)]
pub struct Seat {
    pub rank: usize,
    pub size: usize,
    pub client: Client,
    /// Whether some member has a GPU runtime, so that memory of unknown type may be a device's.
    pub has_devices: bool,
    /// Whether some ranks may keep a call from this library that others offer.
    pub mixes_datatypes: bool,
    /// Whether the settings ask for UCC's one-sided alltoallv.
    pub one_sided: bool,
}

/// A decoded call, and the storage that it points into. It is reused from call to call.
pub struct Call {
    /// Its extents borrow from the two vectors, and its reduction from `generic`.
    operation: Operation<'static>,
    sent: Vec<Extent>,
    received: Vec<Extent>,
    generic: Option<Arc<Generic>>,
}

/// One contiguous buffer.
struct Whole {
    start: *mut u8,
    bytes: usize,
}

#[inline(always)]
pub unsafe fn collective(args: *const CollArgs) -> Result<Collective> {
    // SAFETY: the caller passes valid arguments, which always have a type.
    let bit = unsafe { (*args).coll_type };
    match COLLECTIVES.get(bit.trailing_zeros() as usize) {
        Some(&collective) if bit.is_power_of_two() => Ok(collective),
        _ => invalid!("{bit:#x} is not a collective's type"),
    }
}

impl Call {
    pub fn new() -> Self {
        Self {
            operation: Operation::new(Collective::Barrier),
            sent: Vec::new(),
            received: Vec::new(),
            generic: None,
        }
    }

    #[inline(always)]
    pub fn operation(&self) -> &Operation<'_> {
        &self.operation
    }

    /// Replaces the call. `root` is a rank of the seat's team, and 0 if the collective has none.
    ///
    /// # Safety
    /// `args` is valid in the fields that the collective uses on this rank.
    #[inline(always)]
    pub unsafe fn decode(
        &mut self,
        args: *const CollArgs,
        collective: Collective,
        root: usize,
        seat: &Seat,
    ) -> Result {
        use Collective::*;
        self.operation = Operation { root, ..Operation::new(collective) };
        // SAFETY: each branch reads the fields that its collective uses.
        unsafe {
            let flags = if (*args).mask & COLL_ARGS_FIELD_FLAGS != 0 { (*args).flags } else { 0 };
            if flags & COLL_ARGS_FLAG_TIMEOUT != 0 {
                self.operation.timeout = timeout((*args).timeout)?;
            }
            let (src, dst) = (&raw const (*args).src.info, &raw const (*args).dst.info);
            let is_root = root == seat.rank;
            // Some clients set the flag on all ranks of a rooted collective, and others on the root alone.
            let in_place = flags & COLL_ARGS_FLAG_IN_PLACE != 0 && (is_root || !collective.is_rooted());
            match collective {
                Barrier | Fanin | Fanout => {}
                Bcast => self.only_output(whole(src, seat)?),
                Reduce | Gather | Gatherv if !is_root => {
                    let Whole { start, bytes } = whole(src, seat)?;
                    (self.operation.input, self.operation.bytes) = (start, bytes);
                    if collective == Reduce {
                        self.reduction((*src).datatype, (*args).op, seat)?;
                    }
                }
                Scatter | Scatterv if !is_root => self.only_output(whole(dst, seat)?),
                Allreduce | Reduce => {
                    self.reduction((*dst).datatype, (*args).op, seat)?;
                    self.only_output(whole(dst, seat)?);
                    self.input(src, 1, in_place, seat)?;
                    same_datatype(src, (*dst).datatype, in_place)?;
                }
                Allgather | Gather | Alltoall => {
                    let output = whole(dst, seat)?;
                    self.only_output(Whole { bytes: block(output.bytes, "dst", seat)?, ..output });
                    self.input(src, if collective == Alltoall { seat.size } else { 1 }, in_place, seat)?;
                }
                Scatter if in_place => {
                    let input = whole(src, seat)?;
                    self.only_output(Whole { bytes: block(input.bytes, "src", seat)?, ..input });
                    self.operation.in_place = true;
                }
                Scatter => {
                    self.only_output(whole(dst, seat)?);
                    self.input(src, seat.size, false, seat)?;
                }
                ReduceScatter => {
                    self.reduction((*dst).datatype, (*args).op, seat)?;
                    self.only_output(whole(dst, seat)?);
                    self.input(src, seat.size, in_place, seat)?;
                    same_datatype(src, (*dst).datatype, in_place)?;
                    if in_place {
                        self.share_out((*dst).count as usize, datatype::size((*dst).datatype)?, seat);
                    }
                }
                _ => self.decode_vector(args, flags, in_place, seat)?,
            }
        }
        if seat.mixes_datatypes {
            client::refuse_if_ranks_may_disagree(&self.operation)?;
        }
        Ok(())
    }

    #[inline(always)]
    fn only_output(&mut self, output: Whole) {
        (self.operation.output, self.operation.bytes) = (output.start, output.bytes);
    }

    /// Takes `src`, which must hold that many blocks, unless the call is in place.
    #[inline(always)]
    unsafe fn input(&mut self, src: *const BufferInfo, blocks: usize, in_place: bool, seat: &Seat) -> Result {
        if in_place {
            self.operation.in_place = true;
            return Ok(());
        }
        // SAFETY: out of place, the caller's `src` is valid.
        let Whole { start, bytes } = unsafe { whole(src, seat)? };
        let wanted = self.operation.bytes.saturating_mul(blocks);
        if bytes != wanted {
            return misfit(bytes, wanted);
        }
        self.operation.input = start;
        Ok(())
    }

    #[inline(always)]
    unsafe fn reduction(&mut self, handle: u64, op: c_uint, seat: &Seat) -> Result {
        let Some(&datatype) = datatype::PREDEFINED.get(datatype::number(handle)) else {
            // SAFETY: the caller passes a live datatype.
            return unsafe { self.generic_reduction(handle) };
        };
        self.operation.reduction = builtin(datatype, datatype::op(op)?, seat)?;
        Ok(())
    }

    #[cold]
    unsafe fn generic_reduction(&mut self, handle: u64) -> Result {
        // SAFETY: the caller passes a live datatype.
        let generic = unsafe { Generic::from_handle(handle)? };
        if !generic.can_reduce() {
            unsupported!("a generic datatype needs a callback to be reduced");
        }
        self.operation.reduction = Reduction::User(Arc::<Generic>::as_ptr(self.generic.insert(generic)));
        Ok(())
    }

    /// Cuts the `count` elements of an in-place reduce_scatter into blocks. Low ranks get the remainder.
    fn share_out(&mut self, count: usize, element: usize, seat: &Seat) {
        let length = |rank| (count / seat.size + usize::from(rank < count % seat.size)) * element;
        self.operation.bytes = length(seat.rank);
        if !count.is_multiple_of(seat.size) {
            self.operation.collective = Collective::ReduceScatterv;
            self.received.clear();
            self.sent.clear();
            self.sent.extend((0..seat.size).map(|rank| Extent { offset: 0, len: length(rank) }));
            pack(&mut self.sent);
            self.lend_extents();
        }
    }

    /// Decodes a v-collective on a rank that has arrays.
    #[inline(never)]
    unsafe fn decode_vector(
        &mut self,
        args: *const CollArgs,
        flags: u64,
        in_place: bool,
        seat: &Seat,
    ) -> Result {
        self.sent.clear();
        self.received.clear();
        // SAFETY: each branch reads the fields that its collective uses.
        unsafe {
            let (src, dst) = (&raw const (*args).src, &raw const (*args).dst);
            match self.operation.collective {
                Collective::Alltoallv => {
                    if seat.one_sided && flags & COLL_ARGS_FLAG_MEM_MAPPED_BUFFERS != 0 {
                        unsupported!("the one-sided alltoallv gives displacements another meaning");
                    }
                    self.operation.output = scattered(dst.cast(), flags, seat, &mut self.received)?;
                    if !in_place {
                        self.operation.input = scattered(src.cast(), flags, seat, &mut self.sent)?;
                    }
                }
                Collective::Scatterv => {
                    let start = scattered(src.cast(), flags, seat, &mut self.sent)?;
                    if in_place {
                        self.only_output(Whole { start, bytes: self.sent[seat.rank].len });
                    } else {
                        self.operation.input = start;
                        self.only_output(whole(dst.cast(), seat)?);
                    }
                }
                Collective::ReduceScatterv => {
                    self.reduction((*dst).info_v.datatype, (*args).op, seat)?;
                    lengths(dst.cast(), flags, seat, &mut self.sent)?;
                    let total = pack(&mut self.sent);
                    self.only_output(Whole { start: (*dst).info_v.buffer, bytes: self.sent[seat.rank].len });
                    if (if in_place { total } else { self.operation.bytes }) > 0 {
                        required(self.operation.output, "buffer")?;
                    }
                    if !in_place {
                        same_datatype(src.cast(), (*dst).info_v.datatype, false)?;
                        let Whole { start, bytes } = whole(src.cast(), seat)?;
                        if bytes != total {
                            return misfit(bytes, total);
                        }
                        self.operation.input = start;
                    }
                }
                _ => {
                    let start = scattered(dst.cast(), flags, seat, &mut self.received)?;
                    self.only_output(Whole { start, bytes: self.received[seat.rank].len });
                    self.input(src.cast(), 1, in_place, seat)?;
                }
            }
        }
        self.operation.in_place = in_place;
        self.lend_extents();
        Ok(())
    }

    fn lend_extents(&mut self) {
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

#[inline(always)]
fn builtin(datatype: Datatype, op: Op, seat: &Seat) -> Result<Reduction> {
    if Kernel::new(datatype, op, false).is_none() {
        unsupported!("{op} has no meaning for {datatype}");
    }
    if datatype == Datatype::F80 && seat.client == Client::OpenMpi {
        unsupported!("Open MPI means binary128 by FLOAT128, and allhands reduces only long double");
    }
    Ok(Reduction::Builtin(datatype, op))
}

#[cold]
fn misfit(bytes: usize, wanted: usize) -> Result {
    invalid!("src has {bytes} bytes, but {wanted} would fit dst; correct the counts or the datatypes")
}

#[cold]
fn timeout(seconds: f64) -> Result<Option<Duration>> {
    const YEAR: f64 = 365.0 * 86_400.0;
    match seconds {
        YEAR.. => Ok(None),
        0.0.. => Ok(Some(Duration::from_secs_f64(seconds))),
        _ => invalid!("the timeout is {seconds}, but must be a number of seconds from 0 up"),
    }
}

#[inline(always)]
fn host_memory(memory_type: c_uint, seat: &Seat) -> Result {
    match memory_type {
        MEMORY_TYPE_HOST => Ok(()),
        MEMORY_TYPE_UNKNOWN if !seat.has_devices => Ok(()),
        MEMORY_TYPE_UNKNOWN => unsupported!(
            "a rank has a GPU runtime loaded, so buffers of unknown type may be device memory; \
             if none is, set ALLHANDS_UNKNOWN_MEMORY=host"
        ),
        _ => unsupported!("allhands serves host memory only"),
    }
}

#[inline(always)]
fn bytes(count: u64, element: usize) -> Result<usize> {
    match isize::try_from(u128::from(count) * element as u128) {
        Ok(bytes) => Ok(bytes as usize),
        Err(_) => too_many(count, element),
    }
}

#[cold]
fn too_many(count: u64, element: usize) -> Result<usize> {
    invalid!("{count} elements of {element} bytes do not fit in memory")
}

#[inline(always)]
unsafe fn whole(side: *const BufferInfo, seat: &Seat) -> Result<Whole> {
    // SAFETY: the caller passes a side that the collective uses.
    let (side, element) = unsafe { (*side, datatype::size((*side).datatype)?) };
    host_memory(side.mem_type, seat)?;
    if side.count != 0 {
        required(side.buffer, "buffer")?;
    }
    Ok(Whole { start: side.buffer, bytes: bytes(side.count, element)? })
}

#[inline(always)]
fn block(bytes: usize, side: &str, seat: &Seat) -> Result<usize> {
    if !bytes.is_multiple_of(seat.size) {
        invalid!(
            "{side} has {bytes} bytes, which are not {} equal blocks; its count is that of all ranks",
            seat.size
        );
    }
    Ok(bytes / seat.size)
}

#[inline(always)]
unsafe fn same_datatype(src: *const BufferInfo, datatype: u64, in_place: bool) -> Result {
    // SAFETY: out of place, the caller's `src` is valid.
    if !in_place && unsafe { (*src).datatype } != datatype {
        invalid!("src and dst of a reduction have different datatypes");
    }
    Ok(())
}

/// Reads the counts into `blocks`, and returns the size of an element.
unsafe fn lengths(
    side: *const BufferInfoV,
    flags: u64,
    seat: &Seat,
    blocks: &mut Vec<Extent>,
) -> Result<usize> {
    // SAFETY: the caller passes a side that the collective uses, with a count for each rank.
    unsafe {
        let (counts, element) = ((*side).counts, datatype::size((*side).datatype)?);
        host_memory((*side).mem_type, seat)?;
        required(counts, "array of counts")?;
        for rank in 0..seat.size {
            let count = match flags & COLL_ARGS_FLAG_COUNT_64BIT {
                0 => item::<u32>(counts, rank).into(),
                _ => item::<u64>(counts, rank),
            };
            blocks.push(Extent { offset: 0, len: bytes(count, element)? });
        }
        Ok(element)
    }
}

/// Reads counts and displacements into `blocks`, and returns the address that their offsets count
/// from. That is the lowest block's, since displacements may be negative, or addresses themselves.
unsafe fn scattered(
    side: *const BufferInfoV,
    flags: u64,
    seat: &Seat,
    blocks: &mut Vec<Extent>,
) -> Result<*mut u8> {
    // SAFETY: the caller passes a side that the collective uses.
    let (element, buffer, displacements) =
        unsafe { (lengths(side, flags, seat, blocks)?, (*side).buffer, (*side).displacements) };
    required(displacements, "array of displacements")?;
    let mut lowest = None;
    for (rank, block) in blocks.iter_mut().enumerate().filter(|(_, block)| block.len > 0) {
        // SAFETY: there is a displacement for each rank.
        let displacement = unsafe {
            match flags & COLL_ARGS_FLAG_DISPLACEMENTS_64BIT {
                0 => item::<i32>(displacements, rank) as isize,
                _ => item::<i64>(displacements, rank) as isize,
            }
        };
        let Some(offset) = displacement.checked_mul(element as isize) else {
            invalid!("displacement {rank} is {displacement} elements of {element} bytes, which overflows");
        };
        block.offset = offset as usize;
        lowest = Some(offset.min(lowest.unwrap_or(offset)));
    }
    let Some(lowest) = lowest else { return Ok(buffer) };
    for block in blocks.iter_mut().filter(|block| block.len > 0) {
        block.offset = block.offset.wrapping_sub(lowest as usize);
    }
    let start =
        std::ptr::with_exposed_provenance_mut::<u8>(buffer.expose_provenance().wrapping_add_signed(lowest));
    required(start, "buffer")?;
    Ok(start)
}

unsafe fn item<T>(array: *const c_void, index: usize) -> T {
    // SAFETY: the caller's array is long enough.
    unsafe { array.cast::<T>().add(index).read_unaligned() }
}

/// Lays the blocks end to end, and returns their total length.
fn pack(blocks: &mut [Extent]) -> usize {
    blocks.iter_mut().fold(0, |offset: usize, block| {
        block.offset = offset;
        offset.saturating_add(block.len)
    })
}
