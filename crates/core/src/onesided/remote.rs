//! A region as the ranks that access it have it.

use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, fence};

use allhands_tl_shm::SharedRegion;

use super::{Key, apply, copy};
use crate::{Error, Result, Team, Transfer};

/// What loads and stores, which take no lock, share with the engine. There is one for each rank of a team.
#[derive(Default)]
pub(crate) struct Health {
    /// Set once the team has failed, the rank is gone or this context closes.
    pub broken: AtomicBool,
    /// Whether anything was stored that no flush has confirmed.
    pub stored: AtomicBool,
}

/// An unpacked key. It keeps neither its team nor its context alive.
#[derive(Clone)]
pub struct Remote(Arc<Reach>);

struct Reach {
    key: Key,
    mapping: Option<SharedRegion>,
    health: Arc<Health>,
}

impl Team {
    /// Reads the key of a region of this team's, whose elements must have `element` bytes.
    pub fn unpack(&self, packed: &[u8], element: usize) -> Result<Remote> {
        self.reach(Key::unpack(packed).map_err(|cause| refusal(&cause))?, element)
    }

    pub(super) fn reach(&self, key: Key, element: usize) -> Result<Remote> {
        if key.team != self.id || key.rank as usize >= self.size() {
            return Err(refusal("it belongs to another team"));
        }
        if key.element as usize != element || element == 0 {
            let Key { rank, element: theirs, .. } = key;
            return Err(refusal(&format!("the elements of rank {rank} have {theirs} bytes, not {element}")));
        }
        let mut engine = self.shared.enter()?;
        let (health, local) = engine.health(self.slot, key.rank)?;
        let location = (key.segment, key.segment_offset as usize);
        let shm = engine.io.shm.as_mut().filter(|_| local && key.segment >= 0);
        let mapping = shm.and_then(|shm| shm.attach_region(location, key.len as usize, key.generation));
        Ok(Remote(Arc::new(Reach { key, mapping, health })))
    }
}

fn refusal(cause: &str) -> Error {
    Error::invalid(format!(
        "a region's key was refused: {cause}. Unpack all of a key, on its team and with its type of element"
    ))
}

impl Remote {
    /// The rank that owns the region.
    #[inline]
    pub fn rank(&self) -> usize {
        self.0.key.rank as usize
    }

    /// The length in bytes.
    #[inline]
    pub fn size(&self) -> usize {
        self.0.key.len as usize
    }

    /// Whether it is accessed by loads and stores.
    pub fn is_mapped(&self) -> bool {
        self.0.mapping.is_some()
    }

    #[inline(always)]
    pub(crate) fn key(&self) -> &Key {
        &self.0.key
    }

    /// Where the range is mapped, if it is and nothing is wrong.
    #[inline(always)]
    fn place(&self, team: u64, offset: usize, len: usize) -> Option<*mut u8> {
        let Reach { key, mapping, health } = &*self.0;
        let mapping = mapping.as_ref()?;
        (key.team == team
            && key.holds(offset, len)
            && mapping.generation() == key.generation
            && !health.broken.load(Relaxed))
        .then(|| mapping.bytes().wrapping_add(offset))
    }
}

/// Does a transfer with loads and stores. False if it is not one that can be done so.
///
/// # Safety
/// The transfer's buffers are valid, and this is not a forked child.
#[inline(always)]
pub(crate) unsafe fn access_directly(team: u64, transfer: &Transfer) -> bool {
    match *transfer {
        Transfer::Put { remote, offset, data, implicit } => {
            let Some(place) = remote.place(team, offset, data.len()) else { return false };
            // SAFETY: the place lies in the mapping, and the caller vouches for the data.
            unsafe { copy(data.cast(), place, data.len()) };
            if implicit { remote.0.health.stored.store(true, Relaxed) } else { fence(SeqCst) }
        }
        Transfer::Get { remote, offset, into } => {
            let Some(place) = remote.place(team, offset, into.len()) else { return false };
            // SAFETY: as above.
            unsafe { copy(place, into.cast(), into.len()) };
            fence(Acquire);
        }
        Transfer::Fetch { remote, offset, len, into, at } => {
            let from = remote.place(team, offset, len);
            let Some((from, into)) = from.zip(into.place_in(team, at, len)) else { return false };
            // SAFETY: both ranges have been checked.
            unsafe { copy(from, into, len) };
        }
        Transfer::Atomic { remote, offset, update, previous } => {
            let width = remote.0.key.element as usize;
            // SAFETY: the place lies in the mapping, to which there are no references.
            let update = |place| unsafe { apply(update, place, width) };
            let Some(value) = remote.place(team, offset, width).and_then(update) else { return false };
            // SAFETY: the caller vouches for it.
            unsafe { previous.write(value) };
        }
        _ => return false,
    }
    true
}
