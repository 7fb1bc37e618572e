//! The collectives as values. Each only says how its buffers become an untyped operation; `call` checks them.

mod call;
mod layout;
mod moves;
mod reductions;
mod signals;
mod vectors;

pub use layout::Layout;
pub(crate) use layout::place_blocks;
pub use moves::{Allgather, Alltoall, Bcast, BcastFused, Gather, Scatter};
pub use reductions::{Allreduce, Exscan, Reduce, ReduceScatter, ReduceScatterv, Scan};
pub use signals::{Barrier, Fanin, Fanout};
pub use vectors::{Allgatherv, Alltoallv, Gatherv, Scatterv};

/// Implements [`Operation`](crate::Operation) for a type with a field `buffers`, given how it fills in a call.
macro_rules! collective {
    ($name:ident<$($parameter:ident: $bound:path),*> holds $($rest:tt)*) => {
        $crate::collectives::collective!($name<$($parameter: $bound),*> as $name holds $($rest)*);
    };
    (
        $name:ident<$($parameter:ident: $bound:path),*> as $collective:ident holds $buffers:ty,
        |$this:ident, $call:ident| $describe:expr
    ) => {
        const _: () = {
            use allhands_core::{Collective, Request};

            use $crate::collectives::call::{self, Call, Checked};
            use $crate::{Result, Team};

            impl<$($parameter: $bound),*> call::Describe for $name<$($parameter),*> {
                const COLLECTIVE: Collective = Collective::$collective;

                #[inline(always)]
                fn describe(&mut self, $call: &mut Call<'_>) -> Checked {
                    let $this = self;
                    $describe
                }
            }

            impl<$($parameter: $bound),*> $crate::operation::Sealed for $name<$($parameter),*> {}

            impl<$($parameter: $bound),*> $crate::Operation for $name<$($parameter),*> {
                type Buffers = $buffers;
                type Report = ();
                type Output = $buffers;

                #[inline]
                unsafe fn start(&mut self, team: &Team) -> Result<Request> {
                    // SAFETY: the caller keeps `self` and what it borrows, unused, until the request has ended.
                    unsafe { call::start(self, team) }
                }

                fn report(&mut self, _: &Request) {}

                #[inline]
                fn run(&mut self, team: &Team) -> Result<()> {
                    call::run(self, team)
                }

                fn check(&mut self, team: &Team) -> Result<Option<allhands_core::Prepared>> {
                    call::prepare(self, team).map(Some)
                }

                fn buffers(&mut self) -> &mut $buffers {
                    &mut self.buffers
                }

                fn into_buffers(self) -> $buffers {
                    self.buffers
                }

                fn into_output(self, (): ()) -> $buffers {
                    self.buffers
                }
            }
        };
    };
}
use collective;
