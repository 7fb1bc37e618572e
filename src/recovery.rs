//! Going on after a failure.

use std::fmt::Display;
use std::mem;

use allhands_core::wait::block_on;

use crate::{Error, Result, Team};

/// Recovery. These are collectives that also work on a revoked team, and that leave out ranks that have failed.
///
/// A rank that is certainly dead is simply left out, so one survivor is enough. One that is only out of reach,
/// or that stays silent for the team's [timeout](Self::set_timeout), is left out only if more than half of the
/// team goes on. It and any smaller group get [`Excluded`](crate::Error::Excluded), so a partition never yields
/// two teams.
impl Team {
    /// Runs `step` until it succeeds on all surviving ranks, and replaces this team with theirs after each failure.
    ///
    /// If a step fails though no rank was lost, it is not repeated. Ranks on which it failed get its error, and the
    /// others one that quotes such an error. The team is then a new one of the same ranks, and works.
    ///
    /// A step may run again after it has succeeded here, so it should return what it computes and change nothing.
    /// One that uses further teams calls [`Context::revoke`](crate::Context::revoke) when it fails.
    ///
    /// ```
    /// use allhands::{Allreduce, Sum};
    ///
    /// # allhands::threads(3, |world| {
    /// # if world.rank() == 1 { return Ok(()); }
    /// let mut team = world.clone();
    /// let ranks = team.retry(|team| team.run(Allreduce::new(vec![1], Sum)))?;
    /// assert_eq!(ranks, [team.size()]);
    /// # assert_eq!(ranks, [2]);
    /// # Ok(()) }).unwrap();
    /// ```
    pub fn retry<T, E: From<Error> + Display>(
        &mut self,
        mut step: impl FnMut(&Team) -> Result<T, E>,
    ) -> Result<T, E> {
        loop {
            // Other ranks may be waiting for this one inside the step.
            let outcome = step(self).inspect_err(|error| self.revoke(&error.to_string()));
            if self.agree(outcome.is_ok())? {
                return outcome;
            }
            let failed = mem::replace(self, self.shrink()?);
            if self.size() == failed.size() {
                let value = outcome?;
                // The step failed on another rank, so this fails with the reason that that rank gave.
                failed.barrier()?;
                return Ok(value);
            }
        }
    }

    /// Whether `flag` is true on all surviving ranks. They all get the same answer, whoever dies meanwhile.
    ///
    /// An operation that fails on one rank may have succeeded on others. This tells all of them.
    ///
    /// ```
    /// # allhands::threads(3, |world| {
    /// let step = world.barrier();
    /// assert!(world.agree(step.is_ok())?);
    /// assert!(!world.agree(world.rank() != 2)?);
    /// # Ok(()) }).unwrap();
    /// ```
    pub fn agree(&self, flag: bool) -> Result<bool> {
        block_on(self.agree_async(flag))
    }

    /// As [`agree`](Self::agree), without blocking. It starts at the call.
    pub fn agree_async(&self, flag: bool) -> impl Future<Output = Result<bool>> + Send {
        let flags = self.inner.agree(flag.into());
        async { Ok(flags.await? != 0) }
    }

    /// The team of the surviving ranks, in their order. They all get the same team, whoever dies meanwhile.
    ///
    /// A rank that dies during the call may still be a member. Then the new team fails, and can be shrunk too.
    ///
    /// A loop around this must stop when the new team is no smaller, or a step that always fails is repeated for
    /// ever. [`retry`](Self::retry) is such a loop.
    ///
    /// ```
    /// # allhands::threads(3, |world| {
    /// if world.rank() == 1 {
    ///     return Ok(());
    /// }
    /// let survivors = world.shrink()?;
    /// assert_eq!((survivors.size(), survivors.world_rank(1)), (2, Some(2)));
    /// # Ok(()) }).unwrap();
    /// ```
    pub fn shrink(&self) -> Result<Team> {
        block_on(self.shrink_async())
    }

    /// As [`shrink`](Self::shrink), without blocking. It starts at the call.
    pub fn shrink_async(&self) -> impl Future<Output = Result<Team>> + Send {
        let team = self.inner.shrink();
        async { team.await.map(Self::new) }
    }
}
