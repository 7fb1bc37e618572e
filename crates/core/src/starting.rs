//! Starting transfers: their checks, the attempt to finish without a request, and the parts of a request.

use std::time::Duration;

use allhands_algorithms::Collective;

use crate::call::Call;
use crate::coll::SpinBudget;
use crate::dispatch::Subsystems;
use crate::parts::{Awaits, Part};
use crate::requests::{Notify, RequestId};
use crate::rma::{WindowCall, check_allreduce, check_alltoall};
use crate::teams::{TeamSlot, no_such_rank};
use crate::transfer::{RecvArgs, TransferArgs};
use crate::{Error, Result};

impl Subsystems {
    /// Finds what would make the start of a transfer fail.
    #[inline(always)]
    pub fn check_transfer(&self, slot: TeamSlot, transfer: &TransferArgs) -> Result<()> {
        let team = &self.base.teams[slot];
        let exists = |rank: Option<usize>| {
            rank.filter(|&rank| rank >= team.members.len())
                .map_or(Ok(()), |rank| Err(no_such_rank(rank, team.members.len())))
        };
        let checked = match *transfer {
            TransferArgs::Send(send) => exists(Some(send.to)),
            TransferArgs::Receive(RecvArgs { from: rank, .. }) | TransferArgs::Flush(rank) => exists(rank),
            TransferArgs::SendReceive(send, receive) => exists(Some(send.to)).and(exists(receive.from)),
            TransferArgs::Nothing => Ok(()),
            TransferArgs::Access(access) => access.check(team.id),
            TransferArgs::Alltoall { window, extents, .. } => check_alltoall(team, window, extents),
            TransferArgs::Allreduce(ref args) => check_allreduce(&self.base, slot, args).map(drop),
        };
        checked.map_err(|cause| {
            Error::invalid(format!("{} was refused: {cause}", team.subject(transfer.summary(), None)))
        })
    }

    /// Fails if a transfer may not start.
    #[inline(always)]
    pub fn admit_transfer(&mut self, slot: TeamSlot, transfer: &TransferArgs) -> Result<()> {
        self.expects_packets = true;
        self.base.admit(slot, || transfer.summary())?;
        self.check_transfer(slot, transfer).inspect_err(|_| {
            let collective = match *transfer {
                TransferArgs::Alltoall { collective, .. } => collective,
                TransferArgs::Allreduce(_) => Collective::Allreduce,
                _ => return,
            };
            self.base.teams[slot].record(Call::refused(collective));
        })
    }

    /// Admits and checks a transfer, and returns whether it could be finished at once.
    #[inline(always)]
    pub fn transfer_at_once(
        &mut self,
        slot: TeamSlot,
        transfer: &TransferArgs,
        blocking: bool,
    ) -> Result<bool> {
        self.admit_transfer(slot, transfer)?;
        let Self { base, fabric, coll, p2p, rma, .. } = self;
        Ok(base.requests.observer.is_none()
            && match transfer {
                TransferArgs::Send(send) => p2p.send_at_once(base, fabric, slot, send),
                TransferArgs::Access(access) => rma.put_at_once(base, fabric, slot, access),
                TransferArgs::Receive(receive)
                    if blocking
                        && base.parts.running == 0
                        && !p2p.has_work()
                        && !base.channel.has_control() =>
                {
                    let budget = if base.oversubscribed || coll.len() > 0 {
                        SpinBudget::NONE
                    } else {
                        SpinBudget::SPINNING
                    };
                    p2p.receive_at_once(base, fabric, slot, receive, budget.polls)
                }
                _ => false,
            })
    }

    /// Adds the parts of a transfer to its request.
    #[inline(always)]
    pub fn add_parts(
        &mut self,
        slot: TeamSlot,
        whole: Part,
        transfer: &TransferArgs,
        timeout: Option<Duration>,
    ) -> Result<()> {
        let Self { base, fabric, p2p, rma, .. } = self;
        match *transfer {
            TransferArgs::Send(send) => p2p.send(base, slot, whole, &send, transfer.summary())?,
            TransferArgs::Receive(receive) => p2p.receive(base, whole, receive),
            TransferArgs::SendReceive(send, receive) => {
                p2p.send(base, slot, whole, &send, transfer.summary())?;
                p2p.receive(base, whole, receive);
            }
            TransferArgs::Nothing => {}
            TransferArgs::Access(access) => rma.access(base, fabric, slot, whole, &access),
            TransferArgs::Flush(only) => {
                for rank in rma.flushed_ranks(whole.team, only) {
                    // Stores to a dead rank's memory succeed, so only the flush can tell.
                    self.check_liveness(self.base.teams[slot].members[rank as usize]);
                    self.rma.flush(&mut self.base, slot, whole, rank);
                }
            }
            TransferArgs::Alltoall { window, input, extents, .. } => {
                let call = WindowCall::alltoall(&base.teams[slot], whole, window, input, extents);
                self.start_window_call(slot, call, timeout)?;
            }
            TransferArgs::Allreduce(ref args) => {
                let allreduce = check_allreduce(base, slot, args).map_err(Error::invalid)?;
                let call = WindowCall::allreduce(base, slot, whole, allreduce);
                self.start_window_call(slot, call, timeout)?;
            }
        }
        Ok(())
    }

    /// Starts the first stage of a collective on windows.
    #[inline(never)]
    fn start_window_call(
        &mut self,
        slot: TeamSlot,
        mut call: WindowCall,
        timeout: Option<Duration>,
    ) -> Result<()> {
        let Self { base, fabric, coll, p2p, rma, .. } = self;
        let operation = crate::Operation { timeout, ..call.first_stage() };
        let first_stage =
            coll.start(base, fabric, slot, &call.arguments(&operation), Call::ONESIDED, false)?;
        call.whole = base.parts.fork(call.whole, Awaits::Nobody);
        base.parts.set_collective(call.whole.request);
        rma.expect_signals(base, slot, &call);
        if let Some(id) = first_stage {
            rma.await_first_stage(id, call);
            base.requests.notify(id, Notify::Continue);
        } else if let Some((slot, failure)) = rma.start_second_stage((base, fabric, p2p), call) {
            base.revoke(slot, failure);
        }
        Ok(())
    }

    /// Goes on with a collective on windows, one of whose requests has ended.
    pub fn continue_window_call(&mut self, ended: RequestId) {
        let Self { base, fabric, p2p, rma, .. } = self;
        if let Some((slot, failure)) = rma.continue_after((base, fabric, p2p), ended) {
            base.revoke(slot, failure);
        }
        self.advance_transfers();
    }

    /// Moves queued packets and long messages.
    #[inline(always)]
    pub fn advance_transfers(&mut self) -> bool {
        let Self { base, fabric, p2p, rma, .. } = self;
        let moved =
            (p2p.has_work() && p2p.progress(base, fabric)) | (rma.has_work() && rma.progress(base, fabric));
        self.poll_loopback() | moved
    }
}
