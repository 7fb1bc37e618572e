//! Memory that this rank exposes.

use std::fmt;
use std::marker::PhantomData;

use allhands_core as core;

use super::{Remote, offset};
use crate::{Element, Result, Team};

/// Elements that the ranks of a team can read and write until it is dropped. It keeps its team alive.
///
/// Since they may do so at any time, it lends no slice: its owner copies in and out too. Access that overlaps
/// with a write, unless both are atomics, may see or leave any mixture of the bytes.
///
/// ```
/// # allhands::threads(2, |world| {
/// let other = 1 - world.rank();
/// let region = world.register(vec![0u32; 4])?;
/// world.send(&region.key(), other, 0)?;
/// let remote = world.unpack::<u32>(&world.recv_vec(other, 0)?.0)?;
/// remote.put(1, &[7, 8])?;
/// world.barrier()?;
/// assert_eq!(region.into_vec()?, [0, 7, 8, 0]);
/// # Ok(()) }).unwrap();
/// ```
///
/// Registering takes the memory away:
///
/// ```compile_fail,E0382
/// # let world = allhands::Context::from_env().unwrap().world();
/// let vector = vec![0u8; 8];
/// let region = world.register(vector);
/// vector[0];
/// ```
///
/// And a region is no buffer:
///
/// ```compile_fail,E0308
/// # let world = allhands::Context::from_env().unwrap().world();
/// let slice: &[u8] = &world.register(vec![0u8; 8]).unwrap();
/// ```
pub struct Region<T> {
    pub(super) inner: core::Region,
    team: Team,
    elements: PhantomData<T>,
}

impl<T: Element> Region<T> {
    pub(super) fn new(inner: core::Region, team: &Team) -> Self {
        Self { inner, team: team.clone(), elements: PhantomData }
    }

    /// The number of elements.
    pub fn len(&self) -> usize {
        self.inner.size() / size_of::<T>()
    }

    /// Whether it has none.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// The bytes that give a rank of the team access, through [`Team::unpack`].
    pub fn key(&self) -> Vec<u8> {
        self.inner.pack()
    }

    /// Copies the elements from `index` on into a buffer.
    #[inline]
    pub fn read(&self, index: usize, buffer: &mut [T]) -> Result<()> {
        self.inner.read(offset::<T>(index), bytemuck::cast_slice_mut(buffer))
    }

    /// Copies elements to `index` and on.
    #[inline]
    pub fn write(&self, index: usize, data: &[T]) -> Result<()> {
        self.inner.write(offset::<T>(index), bytemuck::cast_slice(data))
    }

    /// Ends the region, so that its keys are stale, and returns its elements: a registered vector, or a copy.
    ///
    /// If there is no memory for the copy, it fails and the region ends all the same. [`read`](Self::read) needs none.
    pub fn into_vec(self) -> Result<Vec<T>> {
        self.inner.into_vec()
    }
}

impl<T: Element> fmt::Debug for Region<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Region").field("len", &self.len()).field("team", &self.team).finish()
    }
}

/// Remote memory. None of these involves another rank.
impl Team {
    /// Exposes `len` zeroed elements. Ranks of this host reach them by plain loads and stores.
    pub fn allocate_region<T: Element>(&self, len: usize) -> Result<Region<T>> {
        Ok(Region::new(self.inner.allocate_region::<T>(len)?, self))
    }

    /// Exposes a vector's elements where they are. All ranks reach them by messages.
    pub fn register<T: Element>(&self, vector: Vec<T>) -> Result<Region<T>> {
        Ok(Region::new(self.inner.register(vector)?, self))
    }

    /// Reads the [key](Region::key) of a region of this team's, which may be this rank's own.
    ///
    /// A key that is damaged or cut short is refused here, and a stale one when it is used.
    pub fn unpack<T: Element>(&self, key: &[u8]) -> Result<Remote<T>> {
        Ok(Remote::new(self.inner.unpack(key, size_of::<T>())?, self))
    }
}
