//! Puts and gets, and their completion.

use std::fmt;
use std::marker::PhantomData;
use std::ops::Range;

use allhands_core::{self as core, MemoryKind, Transfer};

use super::{Region, offset};
use crate::transfer::{Boxed, Describe, bytes, bytes_mut, operation};
use crate::{Buffer, BufferMut, Element, Error, Result, Team};

/// A [`Region`] of any rank's, from [`Team::unpack`] or a [`Window`](crate::Window). It keeps its team alive.
///
/// Access needs no call by the region's owner. Out of bounds, or once the region has been dropped, it fails
/// with [`Error::InvalidArgument`], which does not revoke the team.
#[derive(Clone)]
pub struct Remote<T> {
    pub(super) inner: core::Remote,
    pub(super) team: Team,
    elements: PhantomData<T>,
}

impl<T: Element> Remote<T> {
    pub(super) fn new(inner: core::Remote, team: &Team) -> Self {
        Self { inner, team: team.clone(), elements: PhantomData }
    }

    /// The rank that owns the region.
    pub fn rank(&self) -> usize {
        self.inner.rank()
    }

    /// The number of elements.
    pub fn len(&self) -> usize {
        self.inner.size() / size_of::<T>()
    }

    /// Whether it has none.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// Copies elements to `index` and on, and returns when they are there. See [`Put`].
    #[inline]
    pub fn put(&self, index: usize, data: &[T]) -> Result<()> {
        self.write(index, data, false)
    }

    /// As [`put`](Self::put), but returns as soon as `data` is no longer needed. A [`Flush`] completes it.
    ///
    /// It waits while the target is too far behind, so any number of them take bounded memory.
    #[inline]
    pub fn put_implicit(&self, index: usize, data: &[T]) -> Result<()> {
        self.write(index, data, true)
    }

    #[inline(always)]
    fn write(&self, index: usize, data: &[T], implicit: bool) -> Result<()> {
        let put =
            Transfer::Put { remote: &self.inner, offset: offset::<T>(index), data: bytes(&data), implicit };
        // SAFETY: the slice outlasts this call.
        unsafe { self.team.inner.transfer(&put, None) }
    }

    /// Copies the elements from `index` on into a buffer. See [`Get`].
    #[inline]
    pub fn get(&self, index: usize, mut buffer: &mut [T]) -> Result<()> {
        let get =
            Transfer::Get { remote: &self.inner, offset: offset::<T>(index), into: bytes_mut(&mut buffer) };
        // SAFETY: the slice outlasts this call.
        unsafe { self.team.inner.transfer(&get, None) }
    }

    /// Starts to copy a range of elements to `at` in a region of this rank's. A [`Flush`] completes it.
    #[inline]
    pub fn get_implicit(&self, range: Range<usize>, into: &Region<T>, at: usize) -> Result<()> {
        let backward =
            || Error::invalid(format!("get was refused: the range {range:?} ends before it starts"));
        let len = offset::<T>(range.end.checked_sub(range.start).ok_or_else(backward)?);
        let (remote, into) = (&self.inner, &into.inner);
        let fetch =
            Transfer::Fetch { remote, offset: offset::<T>(range.start), len, into, at: offset::<T>(at) };
        // SAFETY: it has no raw pointers.
        unsafe { self.team.inner.transfer(&fetch, None) }
    }
}

impl<T: Element> fmt::Debug for Remote<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Remote").field("rank", &self.rank()).field("len", &self.len()).finish()
    }
}

/// Copies a buffer into a region. When it ends, the elements are there for all to see.
///
/// ```
/// use allhands::{Get, Put};
///
/// # allhands::threads(2, |world| {
/// let window = world.window::<f64>(100)?;
/// let other = window.at(1 - world.rank())?;
/// let ones = world.start(Put::new(vec![1.0; 50], other, 25))?.wait()?;
/// assert_eq!(world.run(Get::new(ones, other, 0))?[24..26], [0.0, 1.0]);
/// world.barrier()
/// # }).unwrap();
/// ```
#[must_use = "an operation does nothing until a team runs it"]
pub struct Put<B> {
    buffers: B,
    remote: core::Remote,
    offset: usize,
    slot: Boxed<()>,
}

impl<B: Buffer> Put<B> {
    /// The buffer goes to `index` and on. The region's team must run it.
    pub fn new(buffer: B, to: &Remote<B::Element>, index: usize) -> Self {
        Self { buffers: buffer, remote: to.inner.clone(), offset: offset::<B::Element>(index), slot: None }
    }
}

impl<B: Buffer> Describe for Put<B> {
    type Slot = ();

    #[inline(always)]
    fn memory(&self) -> MemoryKind {
        self.buffers.locate().1
    }

    #[inline(always)]
    fn describe<T>(&mut self, _: &Team, _: *mut (), then: impl FnOnce(&Transfer) -> Result<T>) -> Result<T> {
        then(&Transfer::Put {
            remote: &self.remote,
            offset: self.offset,
            data: bytes(&self.buffers),
            implicit: false,
        })
    }
}

operation!(Put<B: Buffer> holds B);

/// Fills a buffer from a region.
#[must_use = "an operation does nothing until a team runs it"]
pub struct Get<B> {
    buffers: B,
    remote: core::Remote,
    offset: usize,
    slot: Boxed<()>,
}

impl<B: BufferMut> Get<B> {
    /// The buffer gets the elements from `index` on. The region's team must run it.
    pub fn new(buffer: B, from: &Remote<B::Element>, index: usize) -> Self {
        Self { buffers: buffer, remote: from.inner.clone(), offset: offset::<B::Element>(index), slot: None }
    }
}

impl<B: BufferMut> Describe for Get<B> {
    type Slot = ();

    #[inline(always)]
    fn memory(&self) -> MemoryKind {
        self.buffers.locate().1
    }

    #[inline(always)]
    fn describe<T>(&mut self, _: &Team, _: *mut (), then: impl FnOnce(&Transfer) -> Result<T>) -> Result<T> {
        then(&Transfer::Get { remote: &self.remote, offset: self.offset, into: bytes_mut(&mut self.buffers) })
    }
}

operation!(Get<B: BufferMut> holds B);

/// Completes the puts, gets and atomics that this rank has started on the team.
///
/// It fails if an implicit one since the last flush was lost, or may have been.
#[must_use = "an operation does nothing until a team runs it"]
pub struct Flush {
    buffers: (),
    rank: Option<usize>,
    slot: Boxed<()>,
}

impl Flush {
    /// For the regions of one rank.
    pub fn new(rank: usize) -> Self {
        Self { buffers: (), rank: Some(rank), slot: None }
    }

    /// For the regions of all ranks.
    pub fn all() -> Self {
        Self { buffers: (), rank: None, slot: None }
    }
}

impl Describe for Flush {
    type Slot = ();

    #[inline(always)]
    fn memory(&self) -> MemoryKind {
        MemoryKind::Host
    }

    fn describe<T>(&mut self, _: &Team, _: *mut (), then: impl FnOnce(&Transfer) -> Result<T>) -> Result<T> {
        then(&Transfer::Flush(self.rank))
    }
}

operation!(Flush<> holds ());

/// Completing and ordering remote access.
impl Team {
    /// Completes this rank's access to one rank's regions. See [`Flush`].
    pub fn flush(&self, rank: usize) -> Result<()> {
        self.run(Flush::new(rank))
    }

    /// The same for all ranks.
    pub fn flush_all(&self) -> Result<()> {
        self.run(Flush::all())
    }

    /// At each rank, the puts and atomics started before this take effect ahead of any access started after it.
    pub fn fence(&self) -> Result<()> {
        self.inner.fence()
    }
}
