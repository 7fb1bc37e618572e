//! Reads `ucc_coll_args_t` into an operation.
//!
//! Which fields mean something depends on the collective, the rank and the flags. The others hold
//! garbage, so each is read only in the branch that needs it.

mod fast;
mod vector;

use std::cell::Cell;
use std::ffi::c_uint;
use std::sync::Arc;
use std::time::Duration;

use allhands_core::{Collective, Datatype, Extent, MemoryKind, Op, Operation, Reduction, Team as CoreTeam};
use allhands_frontend::{blocks, devices};

pub use self::fast::ValidOps;
use crate::abi::*;
use crate::client::{self, Client};
use crate::datatype::{self, DatatypeHandle, Generic};
use crate::failure::{Result, invalid, required, unsupported};
use crate::handle::Fields;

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
pub struct TeamInfo {
    pub rank: usize,
    pub size: usize,
    pub client: Client,
    /// Whether some member has a GPU runtime other than CUDA, so that memory of unknown type cannot be served.
    pub has_devices: bool,
    /// The kind that memory of unknown type is served as, unless `has_devices`.
    pub unknown_memory: MemoryKind,
    /// Whether ranks with a derived datatype may run a call in the MPI, while the others pass it to this library.
    pub mixes_datatypes: bool,
    /// Whether the settings ask for UCC's one-sided alltoallv.
    pub one_sided: bool,
}

/// The team of the call that is being decoded, and the kind of the buffers that have been read.
struct Reading<'a> {
    team: &'a TeamInfo,
    memory: Cell<MemoryKind>,
}

impl std::ops::Deref for Reading<'_> {
    type Target = TeamInfo;

    #[inline(always)]
    fn deref(&self) -> &TeamInfo {
        self.team
    }
}

/// A decoded call, and the storage that it points into. It is reused from call to call.
pub struct DecodedCall {
    /// Its extents borrow from the two vectors, and its reduction from `generic`.
    operation: Operation<'static>,
    sent: Vec<Extent>,
    received: Vec<Extent>,
    generic: Option<Arc<Generic>>,
}

/// One contiguous buffer.
struct Contiguous {
    start: *mut u8,
    bytes: usize,
}

pub type Args<'a> = Fields<'a, CollArgs>;

/// The client initialises these fields only for the collectives, ranks and flags that use them. Each
/// function is unsafe to call for any other.
impl<'a> Args<'a> {
    #[inline(always)]
    unsafe fn src(self) -> &'a BufferInfo {
        // SAFETY: the structure is live, and the call uses this field.
        unsafe { &(*self.as_ptr()).src.info }
    }

    #[inline(always)]
    unsafe fn dst(self) -> &'a BufferInfo {
        // SAFETY: the structure is live, and the call uses this field.
        unsafe { &(*self.as_ptr()).dst.info }
    }

    #[inline(always)]
    unsafe fn op(self) -> c_uint {
        // SAFETY: the structure is live, and the call uses this field.
        unsafe { (*self.as_ptr()).op }
    }
}

impl Args<'_> {
    #[inline(always)]
    pub fn has_flag(self, flags: u64) -> bool {
        self.flags().unwrap_or(0) & flags != 0
    }
}

/// The root as the client has numbered it, or 0 if the collective has none.
#[inline(always)]
pub fn root(args: Args, collective: Collective) -> usize {
    // SAFETY: the structure is live, and a rooted collective has a root on all ranks.
    if collective.is_rooted() { unsafe { (*args.as_ptr()).root as usize } } else { 0 }
}

#[inline(always)]
pub fn collective(args: Args) -> Result<Collective> {
    let bit = args.coll_type();
    match COLLECTIVES.get(bit.trailing_zeros() as usize) {
        Some(&collective) if bit.is_power_of_two() => Ok(collective),
        _ => invalid!("{bit:#x} is not a collective's type"),
    }
}

impl DecodedCall {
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

    /// Asks the core whether it would refuse the call.
    #[inline(never)]
    pub fn check(&self, team: &CoreTeam) -> Result {
        // SAFETY: `generic` keeps the reduction alive, and the core does not look at the buffers.
        unsafe { team.check(&self.operation) }?;
        Ok(())
    }

    /// Replaces the call. `collective` is that of `args`. `root` is a rank of the team, or 0 if there is none.
    #[inline(always)]
    pub fn decode(&mut self, args: Args, collective: Collective, root: usize, team: &TeamInfo) -> Result {
        use Collective::*;
        let team = &Reading { team, memory: Cell::default() };
        self.operation = Operation { root, ..Operation::new(collective) };
        if let Some(seconds) = args.timeout() {
            self.operation.timeout = timeout(seconds)?;
        }
        let is_root = root == team.rank;
        // Some clients set the flag on all ranks of a rooted collective, and others on the root alone.
        let in_place = args.has_flag(COLL_ARGS_FLAG_IN_PLACE) && (is_root || !collective.is_rooted());
        // SAFETY: each branch reads only the fields that its collective uses on this rank.
        unsafe {
            let input = || (!in_place).then(|| args.src());
            match collective {
                Barrier | Fanin | Fanout => {}
                Bcast => self.set_output(contiguous(args.src(), team)?),
                Reduce | Gather | Gatherv if !is_root => {
                    let Contiguous { start, bytes } = contiguous(args.src(), team)?;
                    (self.operation.input, self.operation.bytes) = (start, bytes);
                    if collective == Reduce {
                        self.reduction(args.src().datatype, args.op(), team)?;
                    }
                }
                Scatter | Scatterv if !is_root => self.set_output(contiguous(args.dst(), team)?),
                Allreduce | Reduce | ReduceScatter => {
                    let (dst, scatters) = (args.dst(), collective == ReduceScatter);
                    self.reduction(dst.datatype, args.op(), team)?;
                    self.set_output(contiguous(dst, team)?);
                    self.input(input(), if scatters { team.size } else { 1 }, team)?;
                    same_datatype(input(), dst.datatype)?;
                    if scatters && in_place {
                        self.split_into_blocks(dst.count as usize, dst.datatype.size()?, team);
                    }
                }
                Allgather | Gather | Alltoall => {
                    let output = contiguous(args.dst(), team)?;
                    self.set_output(Contiguous { bytes: block(output.bytes, "dst", team)?, ..output });
                    self.input(input(), if collective == Alltoall { team.size } else { 1 }, team)?;
                }
                Scatter if in_place => {
                    let input = contiguous(args.src(), team)?;
                    self.set_output(Contiguous { bytes: block(input.bytes, "src", team)?, ..input });
                    self.operation.in_place = true;
                }
                Scatter => {
                    self.set_output(contiguous(args.dst(), team)?);
                    self.input(input(), team.size, team)?;
                }
                _ => self.decode_vector(args, in_place, team)?,
            }
        }
        self.operation.memory = team.memory.get();
        if team.mixes_datatypes {
            client::refuse_if_ranks_may_disagree(&self.operation)?;
        }
        Ok(())
    }

    #[inline(always)]
    fn set_output(&mut self, output: Contiguous) {
        (self.operation.output, self.operation.bytes) = (output.start, output.bytes);
    }

    /// Takes `src`, which must hold that many blocks. There is none if the call is in place.
    #[inline(always)]
    fn input(&mut self, src: Option<&BufferInfo>, blocks: usize, team: &Reading) -> Result {
        let Some(src) = src else {
            self.operation.in_place = true;
            return Ok(());
        };
        let Contiguous { start, bytes } = contiguous(src, team)?;
        let wanted = self.operation.bytes.saturating_mul(blocks);
        if bytes != wanted {
            return size_mismatch(bytes, wanted);
        }
        self.operation.input = start;
        Ok(())
    }

    #[inline(always)]
    fn reduction(&mut self, handle: DatatypeHandle, op: c_uint, team: &TeamInfo) -> Result {
        let Some(datatype) = handle.predefined() else { return self.generic_reduction(handle) };
        self.operation.reduction = builtin(datatype, datatype::op(op)?, team)?;
        Ok(())
    }

    #[cold]
    fn generic_reduction(&mut self, handle: DatatypeHandle) -> Result {
        let generic = handle.generic()?;
        if !generic.can_reduce() {
            unsupported!("a generic datatype needs a callback to be reduced");
        }
        self.operation.reduction = Reduction::User(Arc::<Generic>::as_ptr(self.generic.insert(generic)));
        Ok(())
    }
}

#[inline(always)]
fn builtin(datatype: Datatype, op: Op, team: &TeamInfo) -> Result<Reduction> {
    datatype::kernel(datatype, op)?;
    if datatype == Datatype::F80 && team.client == Client::OpenMpi {
        unsupported!("Open MPI means binary128 by FLOAT128, and allhands reduces only long double");
    }
    Ok(Reduction::Builtin(datatype, op))
}

#[cold]
fn size_mismatch(bytes: usize, wanted: usize) -> Result {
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
fn note_memory(memory_type: c_uint, team: &Reading) -> Result {
    let kind = match memory_type {
        MEMORY_TYPE_HOST => MemoryKind::Host,
        MEMORY_TYPE_CUDA | MEMORY_TYPE_CUDA_MANAGED => MemoryKind::Unknown,
        MEMORY_TYPE_UNKNOWN if !team.has_devices => team.unknown_memory,
        MEMORY_TYPE_UNKNOWN => unsupported!("{}", devices::REASON),
        _ => unsupported!("allhands serves host and CUDA memory only"),
    };
    team.memory.set(MemoryKind::of_pair(team.memory.get(), kind));
    Ok(())
}

#[inline(always)]
fn bytes(count: u64, element: usize) -> Result<usize> {
    blocks::bytes(count, element).map_or_else(|| size_overflow(count, element), Ok)
}

#[cold]
fn size_overflow(count: u64, element: usize) -> Result<usize> {
    invalid!("{count} elements of {element} bytes do not fit in memory")
}

#[inline(always)]
fn contiguous(side: &BufferInfo, team: &Reading) -> Result<Contiguous> {
    let element = side.datatype.size()?;
    note_memory(side.mem_type, team)?;
    if side.count != 0 {
        required(side.buffer, "buffer")?;
    }
    Ok(Contiguous { start: side.buffer, bytes: bytes(side.count, element)? })
}

#[inline(always)]
fn block(bytes: usize, side: &str, team: &TeamInfo) -> Result<usize> {
    if !bytes.is_multiple_of(team.size) {
        invalid!(
            "{side} has {bytes} bytes, which are not {} equal blocks; its count is that of all ranks",
            team.size
        );
    }
    Ok(bytes / team.size)
}

#[inline(always)]
fn same_datatype(src: Option<&BufferInfo>, datatype: DatatypeHandle) -> Result {
    if src.is_some_and(|src| src.datatype != datatype) {
        invalid!("src and dst of a reduction have different datatypes");
    }
    Ok(())
}
