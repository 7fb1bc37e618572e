//! A rank's connection to the others.

use std::fmt;

use allhands_core as core;
use allhands_core::wait::block_on;

use crate::{Builder, Oob, Result, Statistics, Team};

/// A rank's connection to the others. Threads may share it, and clones are the same context.
///
/// It closes when its last clone and its last team are dropped: its operations end, and it waits for the other
/// ranks to close too. After half a second the drop returns and that goes on in the background, unless the context
/// has the application's own [`Oob`]. An exit with status 0 waits for it, and any other exit does not. During a
/// panic it closes at once, and the other ranks get an error.
#[derive(Clone)]
pub struct Context {
    pub(crate) inner: core::Context,
}

impl Context {
    /// Joins the job that this process was started in, with the settings of the `ALLHANDS_*` variables.
    ///
    /// It knows `allhands run`, `mpirun`, `mpiexec`, `srun` and `torchrun`. Without a launcher, the process is a
    /// job of one rank.
    pub fn from_env() -> Result<Self> {
        Self::builder().build()
    }

    /// Begins a context with other settings, or another way for the ranks to meet.
    pub fn builder() -> Builder {
        Builder::new()
    }

    /// The team of all ranks of the job. With no out-of-band channel, that is this rank alone.
    pub fn world(&self) -> Team {
        Team::new(self.inner.world())
    }

    /// What other contexts need to form a team with this one. Carry it to them by any means.
    pub fn address(&self) -> &[u8] {
        self.inner.address()
    }

    /// The team of the contexts with these addresses, in this order. All of them call it with the same list.
    ///
    /// A context that has an out-of-band channel can only name members of its world.
    ///
    /// ```
    /// use allhands::{Context, Sum};
    ///
    /// let create = || Context::builder().without_oob().devices("lo").build();
    /// let contexts = [create()?, create()?];
    /// let addresses = [contexts[0].address(), contexts[1].address()];
    /// std::thread::scope(|threads| {
    ///     for context in &contexts {
    ///         threads.spawn(|| {
    ///             let mut members = [1];
    ///             context.team_from_addresses(&addresses).unwrap().allreduce(&mut members, Sum).unwrap();
    ///             assert_eq!(members, [2]);
    ///         });
    ///     }
    /// });
    /// # Ok::<(), allhands::Error>(())
    /// ```
    pub fn team_from_addresses(&self, addresses: &[impl AsRef<[u8]> + Sync]) -> Result<Team> {
        block_on(self.team_from_addresses_async(addresses))
    }

    /// As [`team_from_addresses`](Self::team_from_addresses), without blocking.
    pub async fn team_from_addresses_async(&self, addresses: &[impl AsRef<[u8]> + Sync]) -> Result<Team> {
        self.inner.team_from_addresses(addresses).await.map(Team::new)
    }

    /// The team of all ranks of a channel, in its order. The team does not need the channel afterwards.
    pub fn team_from_oob(&self, oob: &mut dyn Oob) -> Result<Team> {
        block_on(self.team_from_oob_async(oob))
    }

    /// As [`team_from_oob`](Self::team_from_oob), without blocking.
    pub async fn team_from_oob_async(&self, oob: &mut dyn Oob) -> Result<Team> {
        self.inner.team_from_oob(oob).await.map(Team::new)
    }

    /// The transport that reaches other hosts, or `None` if the context needs none.
    pub fn network(&self) -> Option<crate::Network> {
        self.inner.network().map(crate::Network::of)
    }

    /// What it has done so far.
    pub fn statistics(&self) -> Statistics {
        Statistics(self.inner.statistics())
    }

    /// [Revokes](Team::revoke) every team of this context, on all their ranks.
    ///
    /// Call it before recovering from a failure, if other ranks may wait for this one on a team that is still
    /// healthy. Teams that are made afterwards, as by [`Team::shrink`], work.
    ///
    /// ```
    /// # allhands::threads(2, |world| {
    /// let row = world.duplicate()?;
    /// match world.rank() {
    ///     0 => assert!(matches!(row.barrier(), Err(allhands::Error::Revoked { .. }))),
    ///     _ => world.context().revoke("the input is missing"),
    /// }
    /// world.shrink()?.barrier()
    /// # }).unwrap();
    /// ```
    pub fn revoke(&self, reason: &str) {
        self.inner.revoke(reason);
    }

    /// Closes it now, whatever clones and teams remain. Their later calls fail.
    ///
    /// It is closed even after an error, which no call has reported: a mismatch between ranks, or the failure of a
    /// collective whose request was dropped.
    pub fn close(self) -> Result<()> {
        block_on(self.close_async())
    }

    /// As [`close`](Self::close), without blocking. Dropping the future half way closes by force.
    pub async fn close_async(self) -> Result<()> {
        self.inner.close().await
    }
}

impl fmt::Debug for Context {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Context").field("rank", &self.inner.rank()).field("size", &self.inner.size()).finish()
    }
}
