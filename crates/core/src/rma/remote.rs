//! A region as the ranks that access it have it, and access by loads and stores within a host.

use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, fence};

use super::RegionKey;
use crate::buffer::{RawBuf, RawBufMut};
use crate::fabric::{Mapping, RacyBuf};
use crate::wire::Update;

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
pub struct Remote(Arc<(RegionKey, Option<Mapping>, Arc<Health>)>);

/// A region of this rank's.
#[derive(Clone, Copy)]
pub(crate) struct Exposed {
    pub key: RegionKey,
    pub bytes: RacyBuf,
}

/// A put, a get or an atomic. The offset is in bytes.
#[derive(Clone, Copy)]
pub(crate) struct Access<'a> {
    pub remote: &'a Remote,
    pub offset: usize,
    pub kind: AccessKind<'a>,
}

#[derive(Clone, Copy)]
pub(crate) enum AccessKind<'a> {
    /// It ends when the bytes are at the target or, if it is `implicit`, when they are no longer needed.
    Put {
        data: RawBuf<'static>,
        implicit: bool,
    },
    Get(RawBufMut),
    /// An implicit get, to the offset `at` of a region of this rank's.
    Fetch {
        len: usize,
        into: &'a Exposed,
        at: usize,
    },
    /// With the eight bytes that get the previous value.
    Atomic(Update, RawBufMut),
}

impl Remote {
    pub(crate) fn new(key: RegionKey, mapping: Option<Mapping>, health: Arc<Health>) -> Self {
        Self(Arc::new((key, mapping, health)))
    }

    /// The rank that owns the region.
    #[inline]
    pub fn rank(&self) -> usize {
        self.key().rank as usize
    }

    /// The length in bytes.
    #[inline]
    pub fn size(&self) -> usize {
        self.key().len as usize
    }

    /// Whether it is accessed by loads and stores.
    pub fn is_mapped(&self) -> bool {
        self.0.1.is_some()
    }

    #[inline(always)]
    pub(crate) fn key(&self) -> &RegionKey {
        &self.0.0
    }
}

impl Access<'_> {
    #[inline(always)]
    pub(super) fn len(&self) -> usize {
        match self.kind {
            AccessKind::Put { data, .. } => data.len(),
            AccessKind::Get(into) => into.len(),
            AccessKind::Fetch { len, .. } => len,
            AccessKind::Atomic(..) => self.remote.key().element as usize,
        }
    }

    /// Says what is wrong with it on this team.
    #[inline(always)]
    pub fn check(&self, team: u64) -> Result<(), String> {
        let range = |key: &RegionKey, offset| match key.team == team {
            true if key.holds(offset, self.len()) => Ok(()),
            true => Err(key.overrun(offset, self.len())),
            false => Err("the region belongs to another team; use the team that it was made on".into()),
        };
        range(self.remote.key(), self.offset)?;
        if let AccessKind::Fetch { into, at, .. } = self.kind { range(&into.key, at) } else { Ok(()) }
    }

    /// Does it with loads and stores, if the region is mapped and nothing is wrong. A forked child must not call this.
    #[inline(always)]
    pub fn do_directly(&self, team: u64) -> Option<()> {
        let (key, mapping, health) = &*self.remote.0;
        let mapping =
            mapping.as_ref().filter(|it| key.team == team && it.region().generation() == key.generation)?;
        let place =
            mapping.bytes().slice(self.offset, self.len()).filter(|_| !health.broken.load(Relaxed))?;
        match self.kind {
            AccessKind::Put { data, implicit } => {
                place.write(data);
                if implicit { health.stored.store(true, Relaxed) } else { fence(SeqCst) }
            }
            AccessKind::Get(into) => {
                place.read(into);
                fence(Acquire);
            }
            AccessKind::Fetch { len, into, at } => {
                into.bytes.slice(at, len).filter(|_| into.key.team == team)?.copy_from(place)
            }
            AccessKind::Atomic(update, previous) => previous.write(0, &place.update(update)?.to_ne_bytes()),
        }
        Some(())
    }
}
