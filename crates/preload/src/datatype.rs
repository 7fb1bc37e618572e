//! How a datatype lies in memory, and copying between that and packed bytes.
//!
//! Ranks may pass different types of equal signature, so only packed bytes travel.

use std::ffi::c_int;

use parking_lot::Mutex;

use crate::Word;
use crate::abi::Family;
use crate::mpi::{Handle, Mpi, Status, invoke};
use crate::predefined::Named;
use crate::world::World;

/// How much one call of `MPI_Pack` copies, whose sizes are `int`s.
const CHUNK: usize = 1 << 30;

#[derive(Clone, Copy, Default)]
pub struct Layout {
    pub handle: Handle,
    /// The packed bytes of an element.
    pub size: usize,
    /// The distance from one element to the next.
    pub extent: isize,
    /// Whether elements lie from the buffer's address on just as they would if packed.
    pub is_dense: bool,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Direction {
    Pack,
    Unpack,
}

impl Named {
    #[inline(always)]
    pub fn layout(&self, mpi: &Mpi, handle: Handle) -> Option<Layout> {
        *self.layout.get_or_init(|| Layout::ask(mpi, handle).ok())
    }
}

impl Layout {
    /// `None` if the MPI would refuse the type: it is null or invalid, or has not been committed.
    #[inline(always)]
    pub fn of(mpi: &Mpi, handle: Handle) -> Option<Self> {
        match mpi.tables.datatype(handle) {
            Some(named) => named.layout(mpi, handle),
            None => Self::of_derived(mpi, handle),
        }
    }

    #[inline(never)]
    fn of_derived(mpi: &Mpi, handle: Handle) -> Option<Self> {
        if handle == mpi.datatype_null || handle.word() == 0 {
            return None;
        }
        if let Some(world) = World::get() {
            let (mut nothing, mut position) = (0u8, 0 as c_int);
            let nothing = &raw mut nothing;
            // SAFETY: no element is packed. The MPI only checks the type, and returns what it finds.
            unsafe {
                invoke!(
                    mpi.functions.Pack,
                    nothing,
                    0,
                    handle.word(),
                    nothing,
                    1,
                    &raw mut position,
                    world.self_comm.word()
                )
            }
            .ok()?;
        }
        Self::ask(mpi, handle).ok()
    }

    fn ask(mpi: &Mpi, handle: Handle) -> Status<Self> {
        let [mut size, mut bound, mut extent, mut first, mut span] = [0isize; 5];
        // SAFETY: each answer is an `MPI_Count`, which has 64 bits.
        unsafe {
            invoke!(mpi.functions.Type_size_x, handle.word(), &raw mut size)?;
            invoke!(mpi.functions.Type_get_extent_x, handle.word(), &raw mut bound, &raw mut extent)?;
            invoke!(mpi.functions.Type_get_true_extent_x, handle.word(), &raw mut first, &raw mut span)?;
        }
        let is_dense = first == 0 && size == span && size == extent && is_in_order(mpi, handle)?;
        Ok(Self { handle, size: size as usize, extent, is_dense })
    }

    /// Copies `count` elements at `typed` to or from `packed`, by way of the MPI, which raises its errors on `comm`.
    ///
    /// # Safety
    /// Both hold that many elements, and do not overlap.
    pub unsafe fn copy(
        &self,
        mpi: &Mpi,
        comm: Handle,
        direction: Direction,
        typed: Word,
        count: usize,
        packed: *mut u8,
    ) -> Status {
        let (datatype, comm) = (self.handle.word(), comm.word());
        // SAFETY: each call copies some of the caller's elements.
        unsafe {
            let at_once = (CHUNK / self.size).max(1);
            for done in (0..count).step_by(at_once) {
                let typed = typed.wrapping_add_signed(self.extent.wrapping_mul(done as isize));
                let (packed, count, mut position) =
                    (packed.add(done * self.size), at_once.min(count - done), 0);
                let (bytes, position) = (count * self.size, std::ptr::from_mut::<c_int>(&mut position));
                match direction {
                    _ if bytes > c_int::MAX as usize => self.copy_huge(mpi, direction, typed, packed)?,
                    Direction::Pack => {
                        invoke!(mpi.functions.Pack, typed, count, datatype, packed, bytes, position, comm)?
                    }
                    Direction::Unpack => {
                        invoke!(mpi.functions.Unpack, packed, bytes, position, typed, count, datatype, comm)?
                    }
                }
            }
        }
        Ok(())
    }

    /// Copies one element that is too long for `MPI_Pack`, as a message to this rank itself.
    #[cold]
    unsafe fn copy_huge(&self, mpi: &Mpi, direction: Direction, typed: Word, packed: *mut u8) -> Status {
        static ONE_AT_A_TIME: Mutex<()> = Mutex::new(());
        let comm = World::get().ok_or(mpi.abi.errors.other)?.self_comm.word();
        let (functions, mut chunk, mut whole) = (&mpi.functions, Handle::default(), Handle::default());
        let lengths = [self.size / CHUNK, self.size % CHUNK].map(|length| length as c_int);
        let offsets = [0, self.size / CHUNK * CHUNK];
        let _guard = ONE_AT_A_TIME.lock();
        // SAFETY: the arrays have two entries of the ABI's types, and `whole` describes the packed element.
        unsafe {
            invoke!(functions.Type_contiguous, CHUNK, mpi.packed.word(), &raw mut chunk)?;
            let (wide, narrow) = ([chunk, mpi.packed], [chunk, mpi.packed].map(|it| it.word() as u32));
            let parts =
                if mpi.abi.family == Family::Mpich { narrow.as_ptr() as Word } else { wide.as_ptr() as Word };
            invoke!(
                functions.Type_create_struct,
                2,
                lengths.as_ptr(),
                offsets.as_ptr(),
                parts,
                &raw mut whole
            )?;
            invoke!(functions.Type_commit, &raw mut whole)?;
            let (typed, packed) = ((typed, self.handle.word()), (packed as Word, whole.word()));
            let (from, to) = if direction == Direction::Pack { (typed, packed) } else { (packed, typed) };
            let status = mpi.abi.status_ignore;
            let result =
                invoke!(functions.Sendrecv, from.0, 1, from.1, 0, 0, to.0, 1, to.1, 0, 0, comm, status);
            [whole, chunk].into_iter().for_each(|it| mpi.free(functions.Type_free, it));
            result
        }
    }
}

/// Whether a type that starts at its buffer and has no gaps also lists its bytes in ascending order.
///
/// That holds for a dense type that is repeated at a constant stride. Other constructors are not looked into.
fn is_in_order(mpi: &Mpi, handle: Handle) -> Status<bool> {
    let Some((combiner, [integers, addresses, counts])) = envelope(mpi, handle)? else { return Ok(true) };
    const MOST: usize = 4;
    if !mpi.abi.combiners.strided.contains(&combiner) || integers.max(addresses).max(counts) > MOST {
        return Ok(false);
    }
    let (mut ignored, mut inner, datatype) = ([[0usize; MOST]; 3], Handle::default(), handle.word());
    let [a, b, c] = ignored.each_mut().map(|array| array.as_mut_ptr());
    // SAFETY: the arrays are as long as the envelope says, and these combiners have one inner type.
    unsafe {
        match mpi.functions.Type_get_contents_c {
            Some(function) => {
                invoke!(function, datatype, integers, addresses, counts, 1, a, b, c, &raw mut inner)?
            }
            None => invoke!(
                mpi.functions.Type_get_contents,
                datatype,
                integers,
                addresses,
                1,
                a,
                b,
                &raw mut inner
            )?,
        }
    }
    if let Some(named) = mpi.tables.datatype(inner) {
        return Ok(named.layout(mpi, inner).is_some_and(|layout| layout.is_dense));
    }
    let layout = Layout::ask(mpi, inner)?;
    if envelope(mpi, inner)?.is_some() {
        mpi.free(mpi.functions.Type_free, inner);
    }
    Ok(layout.is_dense)
}

/// A derived type's combiner, and how many integers, addresses and large counts it was made from.
fn envelope(mpi: &Mpi, handle: Handle) -> Status<Option<(c_int, [usize; 3])>> {
    // Where an answer is an `int`, it fills the lower half.
    let (mut lengths, mut combiner) = ([0usize; 4], 0 as c_int);
    let [integers, addresses, counts, types] = lengths.each_mut().map(std::ptr::from_mut);
    // SAFETY: each answer has a place that is wide enough.
    unsafe {
        match mpi.functions.Type_get_envelope_c {
            Some(function) => {
                invoke!(function, handle.word(), integers, addresses, counts, types, &raw mut combiner)?
            }
            None => invoke!(
                mpi.functions.Type_get_envelope,
                handle.word(),
                integers,
                addresses,
                types,
                &raw mut combiner
            )?,
        }
    }
    let is_derived = combiner != mpi.abi.combiners.named && !mpi.abi.combiners.f90.contains(&combiner);
    Ok(is_derived.then_some((combiner, [lengths[0], lengths[1], lengths[2]])))
}
