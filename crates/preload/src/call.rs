//! A decoded collective, and running it on a team, through staging buffers where its datatypes need them.

use std::sync::LazyLock;

use allhands_core::{Collective, Error, Extent, Extents, MemoryKind, Operation, Reduction, Team, cuda};
use allhands_frontend::{blocks, devices};
use smallvec::SmallVec;

use crate::Word;
use crate::channel::Members;
use crate::datatype::{Direction, Layout};
use crate::world::World;

static MEMORY: LazyLock<MemoryKind> = LazyLock::new(devices::unknown_kind);

/// Elements of one datatype in the program's memory. The default is empty.
#[derive(Clone, Copy, Default)]
pub struct Block {
    pub address: Word,
    pub count: usize,
    pub layout: Layout,
}

pub enum Buffer {
    Whole(Block),
    /// A v-collective's: a block for each rank.
    Blocks(Vec<Block>),
}

/// What a call does with its output buffer.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Access {
    Write,
    /// At the root of a bcast, and of a scatter in place. The memory may be read-only.
    Read,
    Both,
}

/// [`Operation`], with the program's own buffers.
pub struct Call {
    pub collective: Collective,
    pub root: usize,
    pub bytes: usize,
    pub in_place: bool,
    pub reduction: Reduction,
    pub input: Buffer,
    pub output: Buffer,
    pub access: Access,
    /// The output overlaps the input, so it is staged.
    pub is_aliased: bool,
    /// Set if the root's own block has different lengths in its two buffers: the one that is not `bytes`.
    pub mismatched_len: Option<usize>,
}

pub enum Failure {
    Core(Error),
    /// A staging buffer of this many bytes could not be allocated.
    NoMemory(usize),
    /// Packing or unpacking returned this code.
    Mpi(std::ffi::c_int),
    /// A copy to or from a staging buffer has failed.
    Cuda(cuda::Error),
}

impl Block {
    #[inline(always)]
    pub fn bytes(&self) -> usize {
        self.count * self.layout.size
    }

    #[inline(always)]
    fn is_dense(&self) -> bool {
        self.layout.is_dense || self.bytes() == 0
    }

    /// # Safety
    /// The block is valid, and `packed` has room for its bytes.
    unsafe fn copy(&self, members: Members, direction: Direction, packed: *mut u8) -> Result<(), Failure> {
        if self.bytes() == 0 {
            return Ok(());
        }
        if self.layout.is_dense {
            let typed = self.address as *mut u8;
            let (from, into) = if direction == Direction::Pack { (typed, packed) } else { (packed, typed) };
            // SAFETY: the block is the program's, in host or CUDA memory, and the caller has room for it at `packed`.
            return unsafe { cuda::copy_after(None, into, from, self.bytes()) }.map_err(Failure::Cuda);
        }
        let comm = World::get().map_or(members.comm, |world| world.self_comm);
        // SAFETY: the block is the program's, and the caller has room for it at `packed`.
        unsafe { self.layout.copy(members.mpi, comm, direction, self.address, self.count, packed) }
            .map_err(Failure::Mpi)
    }
}

/// A buffer as the core sees it: the program's own memory if that is dense, and otherwise a packed copy.
struct Region<'a> {
    buffer: &'a Buffer,
    start: *mut u8,
    extents: SmallVec<[Extent; 16]>,
    staging: Option<Vec<u8>>,
}

impl<'a> Region<'a> {
    fn new(buffer: &'a Buffer, must_stage: bool) -> Result<Self, Failure> {
        let extent = |block: &Block| Extent { offset: block.address, len: block.bytes() };
        let mut extents: SmallVec<_> = buffer.blocks().iter().map(extent).collect();
        if !must_stage && buffer.blocks().iter().all(Block::is_dense) {
            let start = blocks::rebase(std::ptr::null_mut(), &mut extents);
            return Ok(Self { buffer, start, extents, staging: None });
        }
        let (bytes, mut staging) = (blocks::pack(&mut extents), Vec::new());
        staging.try_reserve_exact(bytes).map_err(|_| Failure::NoMemory(bytes))?;
        Ok(Self { buffer, start: staging.as_mut_ptr(), extents, staging: Some(staging) })
    }

    /// The extents that the operation needs for this buffer: none, unless it has a block for each rank.
    fn listed(&self) -> &[Extent] {
        if matches!(self.buffer, Buffer::Blocks(_)) { &self.extents } else { &[] }
    }

    /// Fills the staging buffer, or empties it, if there is one.
    unsafe fn copy(&self, members: Members, direction: Direction) -> Result<(), Failure> {
        let blocks = self.buffer.blocks().iter().zip(&self.extents).filter(|_| self.staging.is_some());
        for (block, extent) in blocks {
            // SAFETY: the extent lies in the staging buffer, and is as long as its block.
            unsafe { block.copy(members, direction, self.start.add(extent.offset)) }?;
        }
        Ok(())
    }
}

impl Buffer {
    pub fn blocks(&self) -> &[Block] {
        match self {
            Self::Whole(block) => std::slice::from_ref(block),
            Self::Blocks(blocks) => blocks,
        }
    }

    /// Whether two blocks share memory, if they are dense.
    fn has_overlap(&self) -> bool {
        let filled = self.blocks().iter().filter(|block| block.bytes() > 0);
        let mut spans: SmallVec<[_; 16]> =
            filled.map(|it| (it.address, it.address.wrapping_add(it.bytes()))).collect();
        spans.sort_unstable();
        spans.windows(2).any(|pair| pair[0].1 > pair[1].0)
    }
}

impl Call {
    /// A call with no data, to be filled in.
    #[inline(always)]
    pub fn new(collective: Collective, root: usize) -> Self {
        Self {
            collective,
            root,
            bytes: 0,
            in_place: false,
            reduction: Reduction::None,
            input: Buffer::Whole(Block::default()),
            output: Buffer::Whole(Block::default()),
            access: Access::Write,
            is_aliased: false,
            mismatched_len: None,
        }
    }

    #[inline(always)]
    fn operation<'a>(&self, input: *const u8, output: *mut u8, extents: Extents<'a>) -> Operation<'a> {
        let Self { root, bytes, in_place, reduction, .. } = *self;
        Operation {
            root,
            input,
            output,
            bytes,
            in_place,
            extents,
            reduction,
            memory: *MEMORY,
            ..Operation::new(self.collective)
        }
    }

    /// The operation, if it can use the program's buffers as they are and lists no blocks.
    #[inline(always)]
    pub fn direct(&self) -> Option<Operation<'static>> {
        let (Buffer::Whole(input), Buffer::Whole(output)) = (&self.input, &self.output) else { return None };
        let is_plain = !self.is_aliased && self.mismatched_len.is_none();
        (is_plain && input.is_dense() && output.is_dense())
            .then(|| self.operation(input.address as _, output.address as _, Extents::default()))
    }

    /// Runs any call, with `run` for the operation itself.
    ///
    /// # Safety
    /// The call's buffers are valid as it describes them.
    #[inline(never)]
    pub unsafe fn stage(
        self,
        members: Members,
        team: &Team,
        run: &dyn Fn(&Operation) -> Result<(), Failure>,
    ) -> Result<(), Failure> {
        if let Some(other) = self.mismatched_len {
            let cause =
                format!("the root's own block has {} bytes on one side and {other} on the other", self.bytes);
            return Err(Failure::Core(team.refuse(self.collective, &cause)));
        }
        // MPI forbids receive blocks that overlap, but the MPIs let it pass, and their own tests have some.
        let must_stage = self.is_aliased || self.access != Access::Read && self.output.has_overlap();
        let (input, output) = (Region::new(&self.input, false)?, Region::new(&self.output, must_stage)?);
        // SAFETY: the program's buffers hold their blocks, and each staging buffer has room for its packed blocks.
        // The output is written only if `access` allows it.
        unsafe {
            input.copy(members, Direction::Pack)?;
            if self.access != Access::Write {
                output.copy(members, Direction::Pack)?;
            }
            let extents = match self.collective {
                Collective::Scatterv if self.in_place => Extents { input: output.listed(), output: &[] },
                _ => Extents { input: input.listed(), output: output.listed() },
            };
            run(&self.operation(input.start, output.start, extents))?;
            if self.access != Access::Read {
                output.copy(members, Direction::Unpack)?;
            }
        }
        Ok(())
    }
}
