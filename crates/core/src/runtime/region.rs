//! Regions: exposing memory of this rank's, and reaching that of others.

use std::any::Any;
use std::sync::Arc;
use std::sync::atomic::Ordering::{AcqRel, Acquire};
use std::sync::atomic::fence;

use bytemuck::Pod;

use super::lock::Shared;
use crate::buffer::Owned;
use crate::fabric::{Mapping, RacyBuf};
use crate::rma::{Exposed, RegionKey as Key, Remote};
use crate::transfer::Summary;
use crate::{Error, Request, Result, Team};

/// In a team of more ranks, each connects for RDMA only to those whose regions it accesses.
const CONNECT_UP_TO: usize = 64;

/// The owner of a region's memory. The region is withdrawn from the engine before this is dropped.
enum Backing {
    Shared(Mapping),
    /// An [`Owned`] vector of the region's elements.
    Private(Box<dyn Any + Send + Sync>),
}

/// Memory that the ranks of a team can access until it is dropped.
pub struct Region {
    shared: Arc<Shared>,
    pub(super) exposed: Exposed,
    backing: Backing,
}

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
        let mapping = self.shared.enter()?.update(|sub, _| sub.fabric.allocate_region(len));
        match mapping {
            Some(mapping) => self.expose(mapping.bytes(), size_of::<T>(), Backing::Shared(mapping)),
            None => self.register(bytemuck::allocation::try_zeroed_vec::<T>(count).map_err(|()| too_many())?),
        }
    }

    /// Exposes a vector's elements where they are.
    pub fn register<T: Pod + Send + Sync>(&self, vector: Vec<T>) -> Result<Region> {
        let mut vector = Box::new(Owned::new(vector));
        self.expose(vector.raw().into(), size_of::<T>(), Backing::Private(vector))
    }

    fn expose(&self, bytes: RacyBuf, element: usize, backing: Backing) -> Result<Region> {
        let element = u32::try_from(element).ok().filter(|&bytes| bytes > 0).ok_or_else(|| {
            Error::invalid(format!("a region's elements have {element} bytes, but need 1 byte to 4 GiB"))
        })?;
        let address = self.shared.enter()?.update(|sub, _| {
            sub.expects_packets = true;
            sub.base.admit(self.slot, || Summary::named("register")).map(|()| sub.rma.regions.add(bytes))
        })?;
        let (region, generation, rank) = (address.region, address.generation, self.rank() as u32);
        let (segment, offset) = match &backing {
            Backing::Shared(mapping) => {
                mapping.region().set_generation(generation);
                mapping.region().location()
            }
            Backing::Private(_) => (-1, 0),
        };
        let (len, segment_offset) = (bytes.as_raw().len() as u64, offset as u64);
        let key = Key { team: self.id, generation, len, segment_offset, rank, region, element, segment };
        Ok(Region { shared: Arc::clone(&self.shared), exposed: Exposed { key, bytes }, backing })
    }

    /// Gives every rank access to each rank's region. It is a collective, and starts at the call.
    ///
    /// A rank that has no region passes `None`, and then it fails on all ranks.
    pub fn share(&self, own: Option<&Region>) -> impl Future<Output = Result<Vec<Remote>>> + Send + use<'_> {
        let own = own.map_or(bytemuck::Zeroable::zeroed(), |region| region.exposed.key);
        let keys = self.exchange(own, None);
        async move {
            let unpack = |(rank, key): (usize, Key)| match key.generation {
                0 => Err(Error::invalid(format!(
                    "rank {rank} could not allocate its part of the window; its own error says why"
                ))),
                _ => self.remote(key, own.element as usize),
            };
            let remotes = keys.await?.into_iter().enumerate().map(unpack).collect::<Result<Vec<_>>>()?;
            for request in self.connect_natively(&remotes)? {
                // A failure shows again in the first real access.
                _ = request.await;
            }
            Ok(remotes)
        }
    }

    /// Starts an empty get from each region that is reached over RDMA, which fetches its key and connects to it.
    fn connect_natively(&self, remotes: &[Remote]) -> Result<Vec<Request>> {
        let remotes: Vec<_> = self.shared.enter()?.update(|sub, _| {
            let mut is_native = |rank| sub.fabric.rdma_link(sub.base.peer(self.slot, rank).route).is_some();
            remotes.iter().filter(|it| self.size() <= CONNECT_UP_TO && is_native(it.key().rank)).collect()
        });
        Ok(remotes.into_iter().flat_map(|remote| self.start_empty_get(remote)).collect())
    }

    /// Reads the key of a region of this team's, whose elements must have `element` bytes.
    pub fn unpack(&self, packed: &[u8], element: usize) -> Result<Remote> {
        self.remote(Key::unpack(packed).map_err(|cause| refusal(&cause))?, element)
    }

    fn remote(&self, key: Key, element: usize) -> Result<Remote> {
        if key.team != self.id || key.rank as usize >= self.size() {
            return Err(refusal("it belongs to another team"));
        }
        if key.element as usize != element || element == 0 {
            let Key { rank, element: theirs, .. } = key;
            return Err(refusal(&format!("the elements of rank {rank} have {theirs} bytes, not {element}")));
        }
        self.shared.enter()?.update(|sub, _| {
            sub.expects_packets = true;
            sub.base.admit(self.slot, || Summary::named("unpack"))?;
            let (len, location) = (key.len as usize, (key.segment, key.segment_offset as usize));
            let is_shared = key.segment >= 0 && !sub.base.peer(self.slot, key.rank).route.is_network();
            let mapping =
                is_shared.then(|| sub.fabric.attach_region(location, len, key.generation)).flatten();
            Ok(Remote::new(key, mapping, sub.rma.health(&sub.base, self.slot, key.rank)))
        })
    }
}

fn refusal(cause: &str) -> Error {
    Error::invalid(format!(
        "a region's key was refused: {cause}. Unpack all of a key, on its team and with its type of element"
    ))
}

impl Region {
    /// The length in bytes.
    pub fn size(&self) -> usize {
        self.exposed.key.len as usize
    }

    /// The first byte. Other ranks may write to the region at any time.
    pub fn as_ptr(&self) -> *mut u8 {
        self.exposed.bytes.as_ptr()
    }

    /// What a rank of the team passes to [`Team::unpack`].
    pub fn pack(&self) -> Vec<u8> {
        self.exposed.key.pack()
    }

    /// Copies bytes out.
    #[inline]
    pub fn read(&self, offset: usize, into: &mut [u8]) -> Result<()> {
        self.place(offset, into.len())?.read_into_slice(into);
        fence(Acquire);
        Ok(())
    }

    /// Copies bytes in.
    #[inline]
    pub fn write(&self, offset: usize, bytes: &[u8]) -> Result<()> {
        fence(AcqRel);
        self.place(offset, bytes.len())?.write(bytes.into());
        Ok(())
    }

    #[inline(always)]
    fn place(&self, offset: usize, len: usize) -> Result<RacyBuf> {
        if let Some(place) = self.exposed.bytes.slice(offset, len).filter(|_| !self.shared.is_inherited()) {
            return Ok(place);
        }
        self.shared.enter()?;
        Err(Error::invalid(format!(
            "access to this rank's region was refused: {}",
            self.exposed.key.overrun(offset, len)
        )))
    }

    /// Ends the region and returns its elements, which are copied unless they were registered as `T`.
    pub fn into_vec<T: Pod>(mut self) -> Result<Vec<T>> {
        self.withdraw()?;
        if let Backing::Private(vector) = &mut self.backing
            && let Some(vector) = vector.downcast_mut::<Owned<T>>()
        {
            return Ok(std::mem::replace(vector, Owned::new(Vec::new())).into_vec());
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
        self.shared.enter()?.update(|sub, _| {
            sub.rma.withdraw(&sub.base, &mut sub.fabric, self.exposed.key.at(0));
            sub.advance_transfers();
        });
        if let Backing::Shared(mapping) = &self.backing {
            mapping.region().set_generation(0);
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
