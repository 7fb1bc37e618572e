//! Going on after a failure: agreeing, and shrinking a team to its survivors.

use crate::fault::{Purpose, Verdict};
use crate::{Error, Request, Result, Team};

impl Team {
    /// The AND of the survivors' flags, the same for all of them. It starts at the call, and works on a revoked
    /// team.
    pub fn agree(&self, flags: u32) -> impl Future<Output = Result<u32>> + Send {
        let agreement = self.agreement(Purpose::Agree, flags);
        async move { Ok(agreement.await?.flags) }
    }

    /// The team of the survivors, in their order, the same for all of them. It starts at the call, and works on
    /// a revoked team.
    pub fn shrink(&self) -> impl Future<Output = Result<Self>> + Send {
        let agreement = self.agreement(Purpose::Shrink, 0);
        async move {
            let verdict = agreement.await?;
            self.context().report_losses();
            let (rank, group) = self.select(&verdict.members)?;
            self.adopt(verdict.id, &format!("shrink {}", verdict.number), rank, group)
        }
    }

    /// Starts an agreement, which runs on if the future is dropped.
    pub(crate) fn agreement(
        &self,
        purpose: Purpose,
        flags: u32,
    ) -> impl Future<Output = Result<Verdict>> + Send {
        let started =
            self.shared.enter().and_then(|mut engine| engine.start_agreement(self.slot, purpose, flags));
        let started = started.map(|id| (id, Request::new(&self.shared, Some(id))));
        async move {
            let (id, request) = started?;
            request.await?;
            self.shared
                .enter()?
                .update(|_, faults| faults.take_verdict(id))
                .ok_or_else(|| Error::after_close("an agreement"))
        }
    }
}
