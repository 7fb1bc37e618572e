//! Collectives whose lengths or partners are not the same on all ranks, or not known to the receivers.

mod blocks;
mod graph;
mod grid;
mod neighbours;
#[cfg(feature = "serde")]
pub mod value;
mod vectors;

pub use allhands_core::Strided;
pub use blocks::Blocks;
pub use graph::{Graph, Neighbour};
pub use grid::Grid;
pub use neighbours::{BlockLayout, NeighbourExchange};
pub use vectors::{AllgatherVec, AlltoallVec, BcastVec, GatherVec, SparseExchange};

/// Implements [`Operation`](crate::Operation) for a type with a field `buffers` and these methods:
///
/// - `unsafe fn launch(&mut self, &Team, blocking: bool) -> Result<Request>`, whose caller promises what that of
///   `Operation::start` does, unless the call is blocking;
/// - `fn plan(&mut self, &Team) -> Result<Option<Prepared>>`, which does what `Operation::check` does.
macro_rules! irregular {
    ($name:ident<$parameter:ident: $bound:path> holds $buffers:ty) => {
        impl<$parameter: $bound> $crate::operation::Sealed for $name<$parameter> {}

        impl<$parameter: $bound> $crate::Operation for $name<$parameter> {
            type Buffers = $buffers;
            type Report = ();
            type Output = $buffers;

            unsafe fn start(&mut self, team: &Team) -> Result<allhands_core::Request> {
                // SAFETY: the caller keeps `self` and what it borrows, unused, until the request has ended.
                unsafe { self.launch(team, false) }
            }

            fn report(&mut self, _: &allhands_core::Request) {}

            fn run(&mut self, team: &Team) -> Result<()> {
                // SAFETY: the call blocks, so `self` stays borrowed until it has ended.
                unsafe { self.launch(team, true) }.map(drop)
            }

            fn check(&mut self, team: &Team) -> Result<Option<allhands_core::Prepared>> {
                self.plan(team)
            }

            fn buffers(&mut self) -> &mut $buffers {
                std::borrow::BorrowMut::borrow_mut(&mut self.buffers)
            }

            fn into_buffers(self) -> $buffers {
                $crate::transfer::Unbox::unbox(self.buffers)
            }

            fn into_output(self, (): ()) -> $buffers {
                self.into_buffers()
            }
        }

        impl<$parameter: $bound> std::fmt::Debug for $name<$parameter> {
            fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
                f.debug_struct(stringify!($name)).finish_non_exhaustive()
            }
        }
    };
}
use irregular;
