//! Finding failures, and going on after them.
//!
//! | Module | Job |
//! |---|---|
//! | [`watchdog`] | Each tick: deadlines, stalled operations, long waits, and messages that no call will take. |
//! | [`stall`] | The stall protocol: probes and their answers, which find mismatches and ranks that have left. |
//! | [`agreement`], [`consensus`] | `agree` and `shrink`. |
//! | [`inquiry`], [`report`] | Asking peers what they are doing, for `allhands status` and to log deadlocks. |
//! | [`close`] | The FIN handshake. |

mod agreement;
mod close;
pub(crate) mod consensus;
mod inquiry;
mod report;
mod stall;
mod watchdog;

use std::rc::Rc;
use std::time::Instant;

use allhands_algorithms::Rank;
use allhands_transport::PeerState;

use self::agreement::Agreements;
pub(crate) use self::agreement::{Purpose, Verdict};
use self::inquiry::Inquiries;
use self::stall::{Suspicion, TeamStalls};
use self::watchdog::Watchdog;
use crate::Map;
use crate::base::Base;
use crate::channel::{Fault, Gone, PeerId};
use crate::dispatch::Subsystems;
use crate::error::{Failure, FailureKind, PeerExit};
use crate::requests::RequestId;
use crate::teams::{TeamSlot, UNKNOWN_RANK};
use crate::wire::Control;

pub(crate) struct Faults {
    watchdog: Watchdog,
    /// By team id, for the teams in which an operation has stalled.
    stalls: Map<u64, TeamStalls>,
    /// Each holds its team.
    suspicions: Map<TeamSlot, Suspicion>,
    agreements: Agreements,
    inquiries: Inquiries,
    /// Whether our FIN was abrupt, once it has been sent.
    fin: Option<bool>,
}

impl Faults {
    pub fn new(now: Instant) -> Self {
        Self {
            watchdog: Watchdog::new(now),
            stalls: Map::default(),
            suspicions: Map::default(),
            agreements: Agreements::default(),
            inquiries: Inquiries::default(),
            fin: None,
        }
    }

    /// Acts on the control messages that have come, and on what the channel has found. Returns whether there was any.
    pub fn handle_control(&mut self, sub: &mut Subsystems) -> bool {
        let any = !sub.base.channel.inbox.is_empty();
        while let Some((from, control)) = sub.base.channel.inbox.pop_front() {
            self.handle(sub, from, control);
        }
        while let Some((from, key)) = sub.base.channel.strays.pop() {
            self.suspect(sub, from, key);
        }
        while let Some(team) = sub.base.channel.lost.pop() {
            // A team that does not exist yet cannot be told, so all others are.
            for slot in sub.base.teams.find(team).map_or_else(|| sub.base.teams.slots(), |slot| vec![slot]) {
                let rank = sub.base.teams[slot].rank;
                let text =
                    format!("rank {rank} has no memory for an unexpected message; lower ALLHANDS_WINDOW");
                sub.base.revoke(slot, FailureKind::Transport.of(rank, text));
            }
        }
        any
    }

    fn handle(&mut self, sub: &mut Subsystems, from: PeerId, control: Control) {
        let channel = &mut sub.base.channel;
        if control != Control::Reject && channel.liveness(&mut sub.fabric, from) == PeerState::Unreachable {
            sub.fabric.reject(channel[from].route, &Control::Reject.encode().0);
        }
        match control {
            Control::Reject if channel[from].gone().is_none() => {
                channel[from].has_rejected_us = true;
                channel.set_gone(
                    from,
                    Gone::crashed(
                        "could not be reached for a while, and has given up on that connection".into(),
                    ),
                );
            }
            Control::Probe { key, call, certain } => {
                let answer = self.answer_probe(sub, from, key, call, certain);
                let next = stall::after_answer(key, call, &answer);
                [answer].into_iter().chain(next).for_each(|it| sub.base.channel.send_control(from, it));
                self.repeat_fin(&mut sub.base, from);
            }
            Control::Status { key, state, latest } => self.receive_status(sub, from, key, state, latest),
            Control::Agreement { key, payload } => {
                self.receive_agreement(sub, from, key, &payload);
                self.repeat_fin(&mut sub.base, from);
            }
            Control::Revoke { team, failure } => receive_revocation(&mut sub.base, from, team, failure),
            Control::Inquiry(number) => self.answer_inquiry(sub, from, number),
            Control::Report { number, payload } => self.receive_report(sub, from, number, &payload),
            Control::Fin { abrupt } => self.receive_fin(sub, from, abrupt),
            Control::FinAck => channel[from].fin_acked = true,
            _ => {}
        }
    }

    /// Turns a task's fault into its team's failure. The caller has first taken in all that peers have sent, since
    /// their last messages, or another's death, may be the true cause.
    #[cold]
    pub fn task_failed(&mut self, sub: &mut Subsystems, id: RequestId, fault: Fault) {
        let slot = sub.base.requests[id].team;
        let own = sub.base.teams[slot].rank;
        let failure = match fault {
            Fault::Gone { rank } => {
                let failure = self.departure(&sub.base, slot, rank, "is gone");
                if self.ask_closing_peer(&mut sub.base, id, &failure) {
                    return;
                }
                failure
            }
            Fault::Broken { rank, cause } => {
                self.departure(&sub.base, slot, rank, &format!("broke off a transfer ({cause})"))
            }
            Fault::Length { rank, sent, expected } => {
                let text =
                    format!("rank {rank} sent {sent} bytes where the counts of rank {own} expect {expected}");
                FailureKind::Mismatch.of(own, text + &sub.base.teams[slot].locate([rank, own]))
            }
            Fault::Unreadable { rank, cause } => {
                let text = format!("rank {own} could not read the buffer of rank {rank} ({cause})");
                FailureKind::Transport.of(own, text + "; ALLHANDS_SINGLE_COPY=off avoids that")
            }
            Fault::Device(cause) => Failure::of_device(own, &cause),
            Fault::Panicked => Failure::of_closure(own),
            Fault::GaveUp(cause) => FailureKind::Transport.of(own, format!("rank {own} {cause}")),
            Fault::NoMemory { bytes } => FailureKind::Transport
                .of(own, format!("rank {own} has no memory for {bytes} bytes of scratch")),
        };
        sub.base.revoke(slot, failure);
    }

    /// The failure for a rank that is gone. One that only closed may have done so because another crashed.
    fn departure(&self, base: &Base, slot: TeamSlot, rank: Rank, otherwise: &str) -> Failure {
        let team = &base.teams[slot];
        if let Some(suspicion) = self.suspicions.get(&slot) {
            return suspicion.presumption(team);
        }
        let crashed = |&rank: &Rank| base.peer(slot, rank).has_crashed();
        let rank = std::iter::once(rank).chain(0..team.members.len() as Rank).find(crashed).unwrap_or(rank);
        match base.peer(slot, rank).gone() {
            Some(gone) if !gone.crashed => Failure::of_peer(rank, PeerExit::Orderly, &gone.cause),
            gone => Failure::of_peer(rank, PeerExit::Other, gone.map_or(otherwise, |gone| &gone.cause)),
        }
    }

    pub fn team_revoked(&mut self, base: &mut Base, slot: TeamSlot) {
        self.take_suspicion(base, slot);
    }

    pub fn retire_team(&mut self, team: u64) {
        self.stalls.remove(&team);
    }

    /// Whether no team waits for a peer's answer.
    pub fn is_quiet(&self) -> bool {
        self.suspicions.is_empty()
    }
}

fn receive_revocation(base: &mut Base, from: PeerId, team: u64, failure: Failure) {
    match (base.teams.find(team), base.teams.tombstones.get_mut(&team)) {
        (Some(slot), _) if failure.rank == UNKNOWN_RANK => {
            if let Some(rank) = base.teams[slot].rank_of(from) {
                let text = format!("rank {rank} failed or gave up in the split that made the team");
                base.revoke(slot, FailureKind::Peer.of(rank, text));
            }
        }
        (Some(slot), _) => base.revoke(slot, failure),
        (None, Some(tombstone)) if tombstone.failure.is_none() => {
            let failure = Rc::clone(tombstone.failure.insert(Rc::new(failure)));
            if failure.kind == FailureKind::Mismatch {
                base.teams.late_failure = Some(failure);
            }
        }
        // Once the team exists here and stalls, a probe fetches the failure.
        _ => {}
    }
}
