//! Memory that this rank exposes.

use std::any::Any;
use std::ptr;
use std::sync::Arc;
use std::sync::atomic::Ordering::{AcqRel, Acquire};
use std::sync::atomic::fence;

use allhands_tl_shm::SharedRegion;
use bytemuck::Pod;

use super::{Key, Remote, copy};
use crate::shared::Shared;
use crate::{Error, Result, Team};

enum Backing {
    Shared(SharedRegion),
    /// A vector of the region's elements.
    Private(Box<dyn Any + Send + Sync>),
}

/// Memory that the ranks of a team can access until it is dropped.
pub struct Region {
    shared: Arc<Shared>,
    pub(crate) key: Key,
    base: *mut u8,
    backing: Backing,
}

// SAFETY: the pointer is to memory that the region owns, and all access to it tolerates races.
unsafe impl Send for Region {}
// SAFETY: as above.
unsafe impl Sync for Region {}

impl Team {
    /// Exposes `count` zeroed elements, in shared memory if there is any.
    pub fn allocate_region<T: Pod + Send + Sync>(&self, count: usize) -> Result<Region> {
        let too_many = || {
            let element = size_of::<T>();
            Error::invalid(format!(
                "a region of {count} elements of {element} bytes cannot be allocated; ask for less"
            ))
        };
        let len = count.checked_mul(size_of::<T>()).ok_or_else(too_many)?;
        let mapping = self.shared.enter()?.io.shm.as_mut().and_then(|shm| shm.allocate_region(len).ok());
        match mapping {
            Some(mapping) => self.expose(mapping.bytes(), len, size_of::<T>(), Backing::Shared(mapping)),
            None => self.register(bytemuck::allocation::try_zeroed_vec::<T>(count).map_err(|()| too_many())?),
        }
    }

    /// Exposes a vector's elements where they are.
    pub fn register<T: Pod + Send + Sync>(&self, mut vector: Vec<T>) -> Result<Region> {
        let (base, len) = (vector.as_mut_ptr().cast(), vector.len() * size_of::<T>());
        self.expose(base, len, size_of::<T>(), Backing::Private(Box::new(vector)))
    }

    fn expose(&self, base: *mut u8, len: usize, element: usize, backing: Backing) -> Result<Region> {
        let element = u32::try_from(element).ok().filter(|&bytes| bytes > 0).ok_or_else(|| {
            Error::invalid(format!("a region's elements have {element} bytes, but need 1 byte to 4 GiB"))
        })?;
        // SAFETY: the region owns the memory, and withdraws it before it lets go.
        let address =
            unsafe { self.shared.enter()?.expose(self.slot, ptr::slice_from_raw_parts_mut(base, len)) }?;
        let (region, generation, rank) = (address.region, address.generation, self.rank() as u32);
        let (segment, offset) = match &backing {
            Backing::Shared(mapping) => {
                mapping.set_generation(generation);
                mapping.location()
            }
            Backing::Private(_) => (-1, 0),
        };
        let (len, segment_offset) = (len as u64, offset as u64);
        let key = Key { team: self.id, generation, len, segment_offset, rank, region, element, segment };
        Ok(Region { shared: Arc::clone(&self.shared), key, base, backing })
    }

    /// Gives every rank access to each rank's region. It is a collective, and starts at the call.
    ///
    /// A rank that has no region passes `None`, and then it fails on all ranks.
    pub fn share(&self, own: Option<&Region>) -> impl Future<Output = Result<Vec<Remote>>> + Send + use<'_> {
        let own = own.map_or(bytemuck::Zeroable::zeroed(), |region| region.key);
        let keys = self.exchange(own, None);
        async move {
            let reach = |(rank, key): (usize, Key)| match key.generation {
                0 => Err(Error::invalid(format!(
                    "rank {rank} could not allocate its part of the window; its own error says why"
                ))),
                _ => self.reach(key, own.element as usize),
            };
            keys.await?.into_iter().enumerate().map(reach).collect()
        }
    }
}

impl Region {
    /// The length in bytes.
    pub fn size(&self) -> usize {
        self.key.len as usize
    }

    /// What a rank of the team passes to [`Team::unpack`].
    pub fn pack(&self) -> Vec<u8> {
        self.key.pack()
    }

    /// Copies bytes out.
    #[inline]
    pub fn read(&self, offset: usize, into: &mut [u8]) -> Result<()> {
        // SAFETY: `place` has checked the range.
        unsafe { copy(self.place(offset, into.len())?, into.as_mut_ptr(), into.len()) };
        fence(Acquire);
        Ok(())
    }

    /// Copies bytes in.
    #[inline]
    pub fn write(&self, offset: usize, bytes: &[u8]) -> Result<()> {
        fence(AcqRel);
        // SAFETY: `place` has checked the range.
        unsafe { copy(bytes.as_ptr(), self.place(offset, bytes.len())?, bytes.len()) };
        Ok(())
    }

    #[inline(always)]
    fn place(&self, offset: usize, len: usize) -> Result<*mut u8> {
        if self.key.holds(offset, len) && !self.shared.is_inherited() {
            return Ok(self.base.wrapping_add(offset));
        }
        self.shared.enter()?;
        Err(Error::invalid(format!(
            "access to this rank's region was refused: {}",
            self.key.overrun(offset, len)
        )))
    }

    /// Where a range is, if the region holds it and is this rank's on that team.
    pub(crate) fn place_in(&self, team: u64, offset: usize, len: usize) -> Option<*mut u8> {
        (self.key.team == team && self.key.holds(offset, len)).then(|| self.base.wrapping_add(offset))
    }

    /// Ends the region and returns its elements, which are copied unless they were registered as `T`.
    pub fn into_vec<T: Pod>(mut self) -> Result<Vec<T>> {
        self.withdraw()?;
        if let Backing::Private(vector) = &mut self.backing
            && let Some(vector) = vector.downcast_mut::<Vec<T>>()
        {
            return Ok(std::mem::take(vector));
        }
        let mut vector = bytemuck::allocation::try_zeroed_vec(self.size() / size_of::<T>()).map_err(|()| {
            Error::invalid(format!(
                "the region has ended, but there is no memory for a copy of its {} bytes; where memory is short, \
                 take a region's elements in pieces with `read`",
                self.size()
            ))
        })?;
        self.read(0, bytemuck::cast_slice_mut(&mut vector))?;
        Ok(vector)
    }

    fn withdraw(&self) -> Result<()> {
        self.shared.enter()?.post.regions.remove(self.key.at(0));
        if let Backing::Shared(mapping) = &self.backing {
            mapping.set_generation(0);
        }
        Ok(())
    }
}

impl Drop for Region {
    fn drop(&mut self) {
        if self.withdraw().is_err() {
            // The engine may still use the memory; or this is a forked child, which has no such segment.
            std::mem::forget(std::mem::replace(&mut self.backing, Backing::Private(Box::new(()))));
        }
    }
}

impl Key {
    /// Describes a range that the region does not hold.
    #[cold]
    pub(crate) fn overrun(&self, offset: usize, len: usize) -> String {
        let [offset, len, all] = [offset as u64, len as u64, self.len].map(|it| it / u64::from(self.element));
        format!("{len} elements from index {offset} on are out of bounds, since the region has {all}")
    }
}
