//! Going on after a failure.

use allhands_core::wait::block_on;

use crate::{Result, Team};

/// Recovery. These are collectives that also work on a revoked team, and that leave out ranks that have failed.
///
/// A rank that is certainly dead is simply left out, so one survivor is enough. One that is only out of reach,
/// or that stays silent for the team's [timeout](Self::set_timeout), is left out only if more than half of the
/// team goes on. It and any smaller group get [`Excluded`](crate::Error::Excluded), so a partition never yields
/// two teams.
impl Team {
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
    /// ```
    /// use allhands::Sum;
    ///
    /// # allhands::threads(3, |world| {
    /// # if world.rank() == 1 { return Ok(()); }
    /// let (mut team, mut ranks) = (world.clone(), [1]);
    /// while !team.agree(team.allreduce(&mut ranks, Sum).is_ok())? {
    ///     (team, ranks) = (team.shrink()?, [1]);
    /// }
    /// assert_eq!(ranks, [team.size()]);
    /// # assert_eq!(ranks, [2]);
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
