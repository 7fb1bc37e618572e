//! The FIN handshake, by which a closing rank tells its peers that it has sent all its data, and learns that they
//! have it. Local peers see the close in shared memory instead.

use std::time::Duration;

use super::Faults;
use crate::Result;
use crate::base::Base;
use crate::channel::{Gone, PeerId};
use crate::dispatch::Subsystems;
use crate::error::listed;
use crate::teams::TeamSlot;
use crate::wire::Control;

impl Faults {
    /// Whether no operation is pending, and every unexpected message has been checked for a mismatch.
    pub fn is_settled(&mut self, sub: &mut Subsystems) -> bool {
        if sub.base.requests.pending() > 0 || sub.rma.has_native_accesses() {
            return false;
        }
        self.examine_unexpected(sub, usize::MAX);
        self.is_quiet()
    }

    /// Returns whether the close is abrupt: if it is `forced`, or a peer is lost.
    pub fn send_fin(&mut self, sub: &mut Subsystems, forced: bool) -> bool {
        let abrupt = *self.fin.insert(forced || self.has_lost_a_peer(sub));
        sub.fabric.announce_close();
        let channel = &mut sub.base.channel;
        for peer in channel.peer_ids() {
            match channel[peer].is_connected() {
                true => channel.send_control(peer, Control::Fin { abrupt }),
                false => channel[peer].fin_acked = true,
            }
        }
        abrupt
    }

    /// Sends FIN again if it was sent, since a peer that has connected later has not had it.
    pub(super) fn repeat_fin(&self, base: &mut Base, to: PeerId) {
        if let Some(abrupt) = self.fin.filter(|_| base.channel[to].route.is_network()) {
            base.channel.send_control(to, Control::Fin { abrupt });
        }
    }

    pub(super) fn receive_fin(&mut self, sub: &mut Subsystems, from: PeerId, abrupt: bool) {
        self.examine_unexpected_from(sub, from);
        let channel = &mut sub.base.channel;
        channel.send_control(from, Control::FinAck);
        channel.flush(&mut sub.fabric);
        channel.set_gone(from, Gone::closed(abrupt || channel[from].is_silent()));
    }

    /// Whether every peer has acknowledged our FIN, or never will.
    pub fn is_fin_acked(&self, base: &Base) -> bool {
        base.channel
            .peer_ids()
            .map(|peer| &base.channel[peer])
            .all(|it| it.fin_acked || it.is_silent() || !it.is_connected())
    }

    /// Only the world's ranks count, since only they come to the closing barrier.
    pub fn has_lost_a_peer(&self, sub: &mut Subsystems) -> bool {
        sub.check_local_peers();
        sub.base.teams[TeamSlot::WORLD].members.iter().any(|&peer| sub.base.channel[peer].is_silent())
    }

    /// Connects to the world's ranks at distances that are powers of two, to notice if they die during the closing
    /// barrier. One that gives up on the barrier is seen by its own neighbours, who give up in turn.
    pub fn watch_neighbours(&self, base: &mut Base, world: TeamSlot) {
        let (rank, size) = (base.teams[world].rank as usize, base.teams[world].members.len());
        for distance in (0..usize::BITS).map(|power| 1 << power).take_while(|&distance| distance < size) {
            self.repeat_fin(base, base.teams[world].members[(rank + distance) % size]);
        }
    }

    /// Logs which ranks are known not to be closing yet.
    pub fn log_long_close(&mut self, sub: &mut Subsystems, world: TeamSlot, waited: Duration) {
        self.log_long_wait(sub, world, sub.base.now(), |_, Subsystems { base, .. }| {
            let team = &base.teams[world];
            let is_late =
                |&rank: &u32| base.peer(world, rank).gone().is_none() && base.peer(world, rank).is_watched();
            let late: Vec<u32> = (0..team.members.len() as u32).filter(is_late).collect();
            let whom = if late.is_empty() {
                "ranks on other hosts".into()
            } else {
                listed(late.iter().map(|rank| format!("rank {rank}")))
            };
            format!(
                "{} has waited {waited:.1?} for {whom}{}",
                team.subject("closing the context", None),
                team.locate(late)
            )
        });
    }

    /// A failure that no call has reported.
    pub fn late_error(&self, base: &mut Base, world: TeamSlot) -> Result<()> {
        base.teams.slots().into_iter().for_each(|slot| base.teams.note_unseen_failure(slot));
        let subject = format!("an earlier call on rank {}", base.teams[world].rank);
        let mismatch = base.teams.late_failure.take().map(|failure| failure.error(&subject));
        mismatch.or(base.unclaimed_failure.take()).map_or(Ok(()), Err)
    }
}
