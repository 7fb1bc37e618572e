//! Withdrawing a receive whose request was dropped. A message that it has matched goes to the next receive.

use super::PointToPoint;
use super::receive::{Arrival, Message};
use crate::base::Base;
use crate::buffer::{Owned, RawBuf, try_concat};
use crate::error::{Failure, FailureKind};
use crate::parts::Cause;
use crate::requests::RequestId;
use crate::teams::TeamSlot;

/// The message that a receive has taken, in case its request is dropped and it must be given back.
#[derive(Clone, Copy)]
pub(super) struct Receipt {
    pub arrival: Arrival,
    pub bytes: RawBuf<'static>,
    /// Whether all its bytes have arrived.
    pub whole: bool,
    /// Whether the request was dropped before that.
    pub abandoned: bool,
}

impl PointToPoint {
    /// Lets the posted receives choose again, once no message is on its way back any more.
    pub(super) fn resume_matching(&mut self, base: &mut Base, team: u64) {
        let Some(queues) = self.teams.get_mut(&team) else { return };
        queues.returning -= 1;
        if queues.returning == 0 {
            let is_shut = queues.is_shut;
            queues.posted.take_all().into_iter().for_each(|(number, posted)| self.post(base, number, posted));
            if is_shut {
                self.shut_team(base, team);
            }
        }
    }

    /// Passes a received message on to the next receive. Returns false if there is no memory to keep it.
    pub(super) fn give_back(
        &mut self,
        base: &mut Base,
        id: RequestId,
        Receipt { arrival, bytes, .. }: Receipt,
    ) -> bool {
        let record = &mut self.records[id.index()];
        let (mut kept, mut bytes) = (std::mem::take(&mut record.unfit.0), bytes);
        if record.stages_receive() {
            let Some(copy) = record.read_received() else { return false };
            kept = Owned::new(copy);
            bytes = kept.raw().as_const();
        }
        let Some(queues) = self.teams.get_mut(&arrival.team) else { return true };
        if let Some(posted) = queues.match_posted(base, &arrival) {
            self.fill(base, posted, arrival, bytes.as_slice(), None);
            return true;
        }
        let bytes = if kept.len() == bytes.len() {
            Some(Owned::into_vec(kept))
        } else {
            try_concat(&[bytes.as_slice()])
        };
        bytes
            .map(|bytes| self.keep_unexpected(base, Message { arrival, bytes, long: None, credited: false }))
            .is_some()
    }

    /// Takes back the receive of an operation whose result nobody wants, so that no message is lost. If one is lost
    /// all the same, this returns the failure of its team.
    #[cold]
    pub fn withdraw_receive(&mut self, base: &mut Base, id: RequestId) -> Option<(TeamSlot, Failure)> {
        let record = self.record(id)?;
        match &mut record.receipt {
            None => self.cancel_receive(base, id, Cause::Cancelled),
            Some(Receipt { abandoned: true, .. }) => {}
            Some(Receipt { whole: false, abandoned, arrival, .. }) => {
                let team = arrival.team;
                *abandoned = true;
                self.teams.entry(team).or_default().returning += 1;
            }
            Some(_) => {
                let receipt = record.receipt.take()?;
                let slot =
                    (!self.give_back(base, id, receipt)).then(|| base.teams.find(receipt.arrival.team))??;
                let rank = base.teams[slot].rank;
                let text = format!("rank {rank} has no memory to keep the message of a dropped receive");
                return Some((slot, FailureKind::Transport.of(rank, text)));
            }
        }
        None
    }
}
