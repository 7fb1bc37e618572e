//! Acts on the events that subsystems have queued: faults, revocations, departures, ended parts and dropped teams.

use crate::dispatch::Subsystems;
use crate::fault::Faults;
use crate::parts::Cause;

/// The engine's state, while it acts on events.
pub(crate) struct Events<'a> {
    pub sub: &'a mut Subsystems,
    pub faults: &'a mut Faults,
    /// The channel's count of departures when the subsystems were last told.
    pub departures: &'a mut u64,
}

impl Events<'_> {
    /// Acts on events until none is left, and returns whether there were any.
    #[inline(always)]
    pub fn handle_all(&mut self) -> bool {
        let mut any = false;
        while self.sub.base.channel.has_control() && self.faults.handle_control(self.sub)
            || self.handle_next()
        {
            any = true;
        }
        let Subsystems { base, fabric, p2p, .. } = &mut *self.sub;
        p2p.handlers.alert(&mut base.requests);
        (base.channel.has_control() && base.channel.flush(fabric)) | any
    }

    /// Acts on one event. Causes come before their effects, so that an error names the first.
    fn handle_next(&mut self) -> bool {
        let Subsystems { base, fabric, coll, p2p, rma, expects_packets, .. } = &mut *self.sub;
        if let Some((id, fault)) = coll.faults.pop() {
            self.take_in_everything();
            self.faults.task_failed(self.sub, id, fault);
        } else if let Some(slot) = base.teams.revoked.pop() {
            coll.fail_team(base, fabric, slot);
            self.faults.team_revoked(base, slot);
            p2p.fail_receives(base, base.teams[slot].id);
            base.teams.release(slot);
            // What is kept by peer is reviewed once for all the teams that fail together.
            if *expects_packets && base.teams.revoked.is_empty() {
                p2p.fail_with_peers(base);
                rma.fail_pending(base, fabric);
            }
        } else if std::mem::replace(self.departures, base.channel.departures) != base.channel.departures {
            coll.wake_after_departure(&base.channel);
            base.needs_review = true;
        } else if std::mem::take(&mut base.needs_review) {
            if *expects_packets {
                p2p.fail_pending(base);
                rma.fail_pending(base, fabric);
            }
        } else if let Some((id, cause)) = base.parts.failed.pop() {
            if matches!(cause, Cause::Left(_) | Cause::Declined { .. } | Cause::Broken(..)) {
                self.take_in_everything();
            }
            let base = &mut self.sub.base;
            base.escalate(id, &cause)
                .into_iter()
                .for_each(|failure| base.revoke(base.requests[id].team, failure));
        } else if let Some(id) = base.parts.ended.pop() {
            base.end_parts(id, p2p.parts_ended(id));
        } else if let Some(id) = base.requests.continued.pop() {
            base.requests.take(id);
            self.sub.continue_window_call(id);
        } else if let Some(slot) = base.teams.released.pop() {
            if let Some(team) = base.teams.retire(slot) {
                coll.reset_team(slot);
                p2p.retire_team(base, team.id);
                rma.retire_team(team.id);
                self.faults.retire_team(team.id);
                base.announce_retirement(&team);
                base.channel.release(&team.members);
            }
            base.teams.expired.drain(..).for_each(|team| self.faults.forget_agreements(team));
        } else if let Some(team) = base.teams.unmade.pop() {
            p2p.retire_team(base, team);
        } else {
            return false;
        }
        true
    }

    /// Before a failure is reported: a peer's last messages, or another's death, may be its true cause.
    #[cold]
    fn take_in_everything(&mut self) {
        self.sub.check_local_peers();
        self.sub.poll_local(true);
        self.faults.handle_control(self.sub);
    }
}
