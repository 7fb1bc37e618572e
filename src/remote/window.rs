//! A region on every rank, and the one-sided alltoall into it.

use std::fmt;
use std::sync::Arc;

use allhands_core::wait::block_on;
use allhands_core::{self as core, Collective, Extent, Extents, MemoryKind, Transfer};

use super::{Region, Remote};
use crate::collectives::place_blocks;
use crate::cuda::require_host;
use crate::transfer::{Boxed, Describe, bytes, operation};
use crate::{Buffer, Element, Error, Layout, Result, Team};

/// An allocated [`Region`] on each rank of a team, and every rank's access to them all.
///
/// Dropping it is local and makes the others' access to this rank fail, so meet at a barrier first.
pub struct Window<T> {
    local: Region<T>,
    remotes: Vec<Remote<T>>,
    pub(super) untyped: Arc<[core::Remote]>,
}

impl<T: Element> Window<T> {
    /// This rank's region.
    pub fn local(&self) -> &Region<T> {
        &self.local
    }

    /// A rank's region. That may be this rank.
    #[inline]
    pub fn at(&self, rank: usize) -> Result<&Remote<T>> {
        let last = self.remotes.len() - 1;
        let unknown =
            || Error::invalid(format!("there is no rank {rank}: the window's ranks are 0 to {last}"));
        self.remotes.get(rank).ok_or_else(unknown)
    }
}

impl<T: Element> fmt::Debug for Window<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Window").field("local", &self.local).finish_non_exhaustive()
    }
}

/// Windows.
impl Team {
    /// Creates a window with `len` zeroed elements on this rank. It is a collective, but lengths may differ.
    pub fn window<T: Element>(&self, len: usize) -> Result<Window<T>> {
        block_on(self.window_async(len))
    }

    /// As [`window`](Self::window), without blocking. Like any collective, it starts at the call.
    pub fn window_async<T: Element>(&self, len: usize) -> impl Future<Output = Result<Window<T>>> + Send {
        let local = self.allocate_region::<T>(len);
        let shared = self.inner.share(local.as_ref().ok().map(|region| &region.inner));
        async move {
            let shared = shared.await;
            let (local, untyped) = (local?, shared?);
            let remotes = untyped.iter().map(|remote| Remote::new(remote.clone(), self)).collect();
            Ok(Window { local, remotes, untyped: untyped.into() })
        }
    }
}

/// What both forms of the one-sided alltoall keep from run to run.
struct Exchange {
    collective: Collective,
    window: Arc<[core::Remote]>,
    extents: [Vec<Extent>; 2],
}

impl Exchange {
    fn new<T>(collective: Collective, window: &Window<T>) -> Self {
        Self { collective, window: Arc::clone(&window.untyped), extents: Default::default() }
    }

    /// `counted` says whether a refusal uses up a call of the team's.
    fn describe<B: Buffer, T>(
        &mut self,
        (team, counted): (&Team, bool),
        input: &B,
        layouts: Result<(&impl Layout, &impl Layout), String>,
        then: impl FnOnce(&Transfer) -> Result<T>,
    ) -> Result<T> {
        let (collective, element) = (self.collective, size_of::<B::Element>());
        let room = self.window.get(team.rank()).map_or(0, |own| own.size() / element);
        let [sent, received] = &mut self.extents;
        let placed = layouts.and_then(|layouts| {
            require_host(input.locate().1, "the input")?;
            place_blocks("send", layouts.0, team.size(), (input.locate().0.len(), element), sent)?;
            place_blocks("receive", layouts.1, team.size(), (room, element), received)
        });
        placed.map_err(|cause| match counted {
            true => team.inner.refuse(collective, &cause),
            false => Error::invalid(format!("{} was refused: {cause}", collective.name())),
        })?;
        let extents = Extents { input: sent, output: received };
        then(&Transfer::Exchange { collective, window: &self.window, input: bytes(input).cast(), extents })
    }
}

/// An [`Alltoall`](crate::Alltoall) by the algorithm `onesided`: each rank puts its blocks into the others' windows.
///
/// When it ends on a rank, all blocks for that rank are visible at the start of its window, in the order of their
/// senders. No block is put there before that rank has started the call, so one round never disturbs the last.
///
/// ```
/// use allhands::WindowAlltoall;
///
/// # allhands::threads(2, |world| {
/// let window = world.window::<usize>(2)?;
/// world.run(WindowAlltoall::new(&[world.rank(), 10 + world.rank()], &window))?;
/// let mut received = [0; 2];
/// window.local().read(0, &mut received)?;
/// assert_eq!(received, [[0, 1], [10, 11]][world.rank()]);
/// # Ok(()) }).unwrap();
/// ```
#[must_use = "an operation does nothing until a team runs it"]
pub struct WindowAlltoall<B> {
    buffers: B,
    exchange: Exchange,
    slot: Boxed<()>,
}

impl<B: Buffer> WindowAlltoall<B> {
    /// The input has an equal block for each rank. The window's team must run it.
    pub fn new(input: B, window: &Window<B::Element>) -> Self {
        Self { buffers: input, exchange: Exchange::new(Collective::Alltoall, window), slot: None }
    }
}

impl<B: Buffer> Describe for WindowAlltoall<B> {
    type Slot = ();

    #[inline(always)]
    fn memory(&self) -> MemoryKind {
        self.buffers.locate().1
    }

    fn describe<T>(
        &mut self,
        team: &Team,
        slot: *mut (),
        then: impl FnOnce(&Transfer) -> Result<T>,
    ) -> Result<T> {
        let (len, size) = (self.buffers.locate().0.len(), team.size());
        let counts = vec![len / size; size];
        let layouts = match len % size {
            0 => Ok((&counts, &counts)),
            _ => Err(format!("the input's {len} elements are not an equal block for each of {size} ranks")),
        };
        self.exchange.describe((team, !slot.is_null()), &self.buffers, layouts, then)
    }
}

operation!(WindowAlltoall<B: Buffer> holds B);

/// A [`WindowAlltoall`] whose blocks differ in length.
#[must_use = "an operation does nothing until a team runs it"]
pub struct WindowAlltoallv<B, S, R = S> {
    buffers: B,
    sent: S,
    received: R,
    exchange: Exchange,
    slot: Boxed<()>,
}

impl<B: Buffer, S: Layout, R: Layout> WindowAlltoallv<B, S, R> {
    /// `sent` describes the input, and `received` this rank's own region, as in [`Alltoallv`](crate::Alltoallv).
    pub fn new(input: B, window: &Window<B::Element>, sent: S, received: R) -> Self {
        Self {
            buffers: input,
            sent,
            received,
            exchange: Exchange::new(Collective::Alltoallv, window),
            slot: None,
        }
    }
}

impl<B: Buffer, S: Layout, R: Layout> Describe for WindowAlltoallv<B, S, R> {
    type Slot = ();

    #[inline(always)]
    fn memory(&self) -> MemoryKind {
        self.buffers.locate().1
    }

    fn describe<T>(
        &mut self,
        team: &Team,
        slot: *mut (),
        then: impl FnOnce(&Transfer) -> Result<T>,
    ) -> Result<T> {
        self.exchange.describe((team, !slot.is_null()), &self.buffers, Ok((&self.sent, &self.received)), then)
    }
}

operation!(WindowAlltoallv<B: Buffer, S: Layout, R: Layout> holds B);
