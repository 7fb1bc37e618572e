//! Farms: teams on which the loss of a rank fails only the operations that need it.
//!
//! Collectives need every rank, and their failure spreads as a revocation does on any team. But on a farm, a failure
//! that names another rank spares messages and remote access.

use allhands_algorithms::Rank;

use super::{Team, TeamSlot, UNKNOWN_RANK};
use crate::base::Base;
use crate::channel::PeerId;
use crate::error::{Failure, FailureKind, PeerExit};
use crate::parts::{Cause, Part};
use crate::wire::{CallState, Control, Key};

impl Team {
    /// Whether this failure leaves messages and remote access working.
    pub fn survives(&self, failure: &Failure) -> bool {
        self.group.is_farm
            && failure.kind == FailureKind::Peer
            && (failure.rank != self.rank || failure.exit == PeerExit::Orderly)
    }

    /// Whether all operations fail, and not only collectives.
    #[inline(always)]
    pub fn is_revoked(&self) -> bool {
        self.failure.as_ref().is_some_and(|failure| !self.survives(failure))
    }

    /// Whether this is a farm that the peer has left, so that nothing is sent to it any more.
    #[inline(always)]
    pub fn is_farm_without(&self, peer: PeerId) -> bool {
        !self.left.is_empty() && self.group.is_farm && self.left.contains_key(&peer)
    }
}

impl Base {
    /// Whether a rank is known to have died, been cut off or panicked while it was in the team.
    pub fn has_failed(&self, slot: TeamSlot, rank: Rank) -> bool {
        let team = &self.teams[slot];
        let peer = self.peer(slot, rank);
        team.failed.contains(&rank)
            || peer.has_panicked && peer.gone().is_some()
            || peer.has_crashed() && !team.left.contains_key(&team.members[rank as usize])
    }

    /// Why a part cannot end if it still needs its peer: the farm is revoked there, and all that it sent has come.
    #[inline]
    pub fn abandonment(&self, part: Part, peer: PeerId) -> Option<Cause> {
        let team = &self.teams[self.requests[part.request].team];
        let rank = part.rank().filter(|rank| team.is_farm_without(peer) && team.failed.contains(rank))?;
        Some(Cause::Left(Some(rank)))
    }

    /// Remembers the rank that a team's failure names, unless that rank has only left.
    pub fn note_failed_rank(&mut self, slot: TeamSlot, failure: &Failure) {
        let (team, rank) = (&mut self.teams[slot], failure.rank);
        let Some(&peer) = team.members.get(rank as usize) else { return };
        self.channel[peer].has_panicked |= failure.exit == PeerExit::Panic;
        if team.survives(failure) && failure.exit != PeerExit::Orderly {
            self.needs_review |= team.failed.insert(rank);
        }
    }

    /// Connects to the members from rank `first` on. Their deaths are then noticed, and they are not freed while they
    /// live, so that their probes are answered after the team is dropped.
    pub fn watch_members(&mut self, slot: TeamSlot, first: usize) {
        for &peer in &self.teams[slot].members[first..] {
            if self.channel[peer].route.is_network() && !self.channel[peer].contacted {
                self.channel.send_control(peer, Control::Credit(0));
            }
        }
    }

    /// Tells the members that this rank talks to that it has retired a farm, as it would answer their next probes.
    pub fn announce_retirement(&mut self, team: &Team) {
        let key = Key { team: team.id, seq: 0, tag: UNKNOWN_RANK };
        for &peer in team.members.iter().filter(|_| team.group.is_farm) {
            if self.channel[peer].is_watched() {
                self.channel
                    .send_control(peer, Control::Status { key, state: CallState::Dropped, latest: None });
            }
        }
    }
}
