//! Going on after a failure: agreeing, and shrinking a team to its survivors.

use std::pin::Pin;
use std::task::{Context, Poll};

use crate::engine::{Claim, Purpose, Verdict};
use crate::{Result, Team, wait};

impl Team {
    /// The AND of the survivors' flags, the same for all of them. It starts at the call, and works on a revoked
    /// team.
    pub fn agree(&self, flags: u32) -> impl Future<Output = Result<u32>> + Send {
        let agreement = Agreement::start(self, Purpose::Agree, flags);
        async move { Ok(agreement?.await?.flags) }
    }

    /// The team of the survivors, in their order, the same for all of them. It starts at the call, and works on
    /// a revoked team.
    pub fn shrink(&self) -> impl Future<Output = Result<Self>> + Send {
        let agreement = Agreement::start(self, Purpose::Shrink, 0);
        async move {
            let verdict = agreement?.await?;
            let (rank, roster) = self.select(&verdict.members)?;
            self.adopt(verdict.id, &format!("shrink {}", verdict.number), rank, roster)
        }
    }
}

/// A claim on the end of an agreement, which runs on if this is dropped.
struct Agreement<'a> {
    team: &'a Team,
    claim: Claim,
}

impl<'a> Agreement<'a> {
    fn start(team: &'a Team, purpose: Purpose, flags: u32) -> Result<Self> {
        let claim = team.shared.enter()?.convene(team.slot, purpose, flags)?;
        Ok(Self { team, claim })
    }
}

impl Future for Agreement<'_> {
    type Output = Result<Verdict>;

    fn poll(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Self::Output> {
        let shared = &self.team.shared;
        let waker = Some(context.waker()).filter(|_| !wait::is_polling());
        let mut engine = shared.enter()?;
        engine.sweep();
        let verdict = engine.collect(self.claim, waker);
        drop(engine);
        if verdict.is_pending() && waker.is_some() {
            shared.summon();
        }
        verdict
    }
}

impl Drop for Agreement<'_> {
    fn drop(&mut self) {
        if let Ok(mut engine) = self.team.shared.enter() {
            engine.waive(self.team.slot, self.claim);
        }
    }
}
