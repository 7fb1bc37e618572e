//! The engine: it starts operations, makes progress on them, and passes events between the subsystems.
//!
//! It has no thread and no clock of its own. Whoever owns it calls [`Engine::advance`] or [`Engine::sweep`] to make
//! progress, and [`Engine::tick`] about every 25 ms.

use std::mem::ManuallyDrop;
use std::os::fd::RawFd;
use std::sync::Arc;
use std::time::{Duration, Instant};

use allhands_algorithms::Rank;

use crate::Result;
use crate::base::{Base, System};
use crate::coll::{Collectives, Pool};
use crate::dispatch::Subsystems;
use crate::error::Failure;
use crate::events::Events;
use crate::fabric::Fabric;
use crate::fault::{Faults, Purpose};
use crate::operation::Arguments;
use crate::p2p::Handlers;
use crate::parts::Awaits;
use crate::requests::{Notify, RequestId, Requests};
use crate::rma::RemoteMemory;
use crate::settings::Values;
use crate::staging::Staging;
use crate::teams::{Group, Team, TeamSlot};
use crate::transfer::{RecvArgs, TransferArgs};

/// Passes in one call of [`Engine::advance`], when passes are cheap and no other rank needs the core.
const BURST: u32 = 32;
/// Calls of [`Engine::advance`] that make no progress, between polls of the peers that no task waits for.
const SWEEP_EVERY: u32 = 16;

pub(crate) struct Engine {
    sub: Subsystems,
    faults: Faults,
    /// The channel's count of departures when the subsystems were last told.
    departures: u64,
    /// How many calls in a row have made no progress.
    idle: u32,
}

impl Engine {
    /// `seed` differs between contexts and between runs.
    pub fn new(
        settings: Values,
        system: System,
        fabric: Fabric,
        pool: Option<Arc<dyn Pool>>,
        seed: u64,
    ) -> Self {
        let base = Base::new(settings, system);
        let faults = Faults::new(base.now());
        Self {
            sub: Subsystems::new(fabric, base, Collectives::new(pool), RemoteMemory::new(seed)),
            faults,
            departures: 0,
            idle: 0,
        }
    }

    #[inline(always)]
    pub fn subsystems(&self) -> &Subsystems {
        &self.sub
    }

    #[inline(always)]
    pub fn base(&self) -> &Base {
        &self.sub.base
    }

    #[inline(always)]
    pub fn requests(&mut self) -> &mut Requests {
        &mut self.sub.base.requests
    }

    #[inline(always)]
    pub fn handlers(&mut self) -> &mut Handlers {
        &mut self.sub.p2p.handlers
    }

    /// Calls on subsystems directly, and then acts on the events that this has caused.
    #[inline(always)]
    pub fn update<T>(&mut self, action: impl FnOnce(&mut Subsystems, &mut Faults) -> T) -> T {
        let outcome = action(&mut self.sub, &mut self.faults);
        self.settle();
        outcome
    }

    /// Adds the world, or a team that is made from `parent` and inherits its time limit.
    pub fn add_team(
        &mut self,
        id: u64,
        parent: Option<(TeamSlot, &str)>,
        rank: Rank,
        group: Arc<Group>,
    ) -> TeamSlot {
        self.update(|sub, faults| {
            let base = &mut sub.base;
            let name =
                parent.map_or("world".into(), |(parent, origin)| base.teams[parent].child_name(origin));
            let mut team = Team::new(id, name, rank, group, &base.settings, base.now());
            if let Some((parent, _)) = parent {
                (team.timeout, team.agreed_at) = (base.teams[parent].timeout, base.teams[parent].agreed_at);
            }
            base.channel.hold(&team.members);
            if team.members.len() < base.settings.preconnect {
                team.members.iter().for_each(|&peer| sub.fabric.connect(base.channel[peer].route));
            }
            let slot = base.teams.add(team);
            sub.coll.reset_team(slot);
            faults.catch_up(sub, id);
            slot
        })
    }

    /// The application is done with a team. Its operations run on.
    pub fn drop_team(&mut self, slot: TeamSlot) {
        let id = self.base().teams[slot].id;
        self.sub.p2p.shut_team(&mut self.sub.base, id);
        self.sub.base.teams.drop_handle(slot);
        self.sub.advance_transfers();
        self.settle();
    }

    /// Starts a collective, as [`Collectives::start`] does.
    #[inline(always)]
    pub fn start(
        &mut self,
        slot: TeamSlot,
        arguments: &Arguments,
        flags: u8,
        will_wait: bool,
    ) -> Result<Option<RequestId>> {
        let Subsystems { base, fabric, coll, .. } = &mut self.sub;
        let started = coll.start(base, fabric, slot, arguments, flags, will_wait);
        match &started {
            Ok(Some(_)) if !coll.faults.is_empty() => _ = self.settle(),
            Ok(_) => {}
            Err(error) => self.sub.base.trace_refusal(slot, error),
        }
        started
    }

    /// Starts a transfer. Without a request, it has finished already. A `blocking` caller takes the result at once.
    #[inline(always)]
    pub fn start_transfer(
        &mut self,
        slot: TeamSlot,
        transfer: &TransferArgs,
        timeout: Option<Duration>,
        blocking: bool,
    ) -> Result<Option<RequestId>> {
        if !self.sub.transfer_at_once(slot, transfer, blocking)? {
            return self.open_transfer(slot, transfer, timeout, blocking, None).map(Some);
        }
        // No descriptor announces a message to this rank itself, so a sleeping receiver would not wake for it.
        if self.sub.poll_loopback() {
            self.sub.advance_transfers();
            self.settle();
        }
        Ok(None)
    }

    /// Starts a message whose buffers may be in CUDA memory.
    pub fn start_staged(
        &mut self,
        slot: TeamSlot,
        transfer: &TransferArgs,
        timeout: Option<Duration>,
        staging: Box<Staging>,
    ) -> Result<RequestId> {
        self.sub.admit_transfer(slot, transfer)?;
        self.open_transfer(slot, transfer, timeout, false, Some(staging))
    }

    #[inline(never)]
    fn open_transfer(
        &mut self,
        slot: TeamSlot,
        transfer: &TransferArgs,
        timeout: Option<Duration>,
        blocking: bool,
        staging: Option<Box<Staging>>,
    ) -> Result<RequestId> {
        let summary = transfer.summary();
        if let TransferArgs::Send(send) | TransferArgs::SendReceive(send, _) = transfer
            && self.base().peer(slot, send.to as Rank).credit <= 0
        {
            // A rank that only sends has not seen the credit that came back.
            self.poll();
            self.sub.base.admit(slot, || summary)?;
        }
        let whole = self.sub.base.open_parts(slot, summary, timeout.or(self.base().teams[slot].timeout));
        self.sub.p2p.open(whole.request, blocking);
        if let Some(staging) = staging {
            self.sub.p2p.stage(whole.request, *staging);
        }
        let added = self.sub.add_parts(slot, whole, transfer, timeout);
        self.sub.base.parts.end(whole, Ok(()));
        if added.is_err() {
            self.requests().notify(whole.request, Notify::Drop(None));
        }
        self.sub.advance_transfers();
        self.settle();
        added.map(|()| whole.request)
    }

    /// Whether a blocking transfer must wait before it starts, as [`crate::p2p::PointToPoint::must_wait_for_room`] says.
    #[inline(always)]
    pub fn must_wait_for_room(&mut self, slot: TeamSlot, transfer: &TransferArgs) -> Result<bool> {
        let (TransferArgs::Send(send) | TransferArgs::SendReceive(send, _)) = transfer else {
            return Ok(false);
        };
        self.sub.p2p.must_wait_for_room(&mut self.sub.base, slot, send, || transfer.summary())
    }

    /// Runs a probe that does not wait, and returns whether it found a message. Fails if none can come any more.
    pub fn try_probe(&mut self, slot: TeamSlot, probe: RecvArgs) -> Result<bool> {
        self.poll();
        let Some(id) = self.start_transfer(slot, &TransferArgs::Receive(probe), None, true)? else {
            return Ok(true);
        };
        if let Some(result) = self.take(id) {
            return result.map(|()| true);
        }
        self.detach(id, None);
        // The watchdog never sees this operation, so it cannot probe the peer for it.
        let awaits = probe.from.map_or(Awaits::AnyRank, |rank| Awaits::Rank(rank as Rank));
        self.update(|sub, faults| {
            let now = sub.base.now();
            faults.probe(&mut sub.base, slot, awaits, None, now)
        });
        Ok(false)
    }

    pub fn start_agreement(&mut self, slot: TeamSlot, purpose: Purpose, flags: u32) -> Result<RequestId> {
        // A decision that excludes this rank may have arrived. It must be read before its senders are found dead.
        self.faults.note_time(self.sub.base.now());
        self.sub.check_local_peers();
        self.sweep();
        self.update(|sub, faults| faults.start_agreement(sub, slot, purpose, flags))
    }

    #[inline(always)]
    pub fn has_ended(&self, id: RequestId) -> bool {
        self.base().requests.has_ended(id)
    }

    /// The result of an operation that has ended, which frees its entry.
    #[inline(always)]
    pub fn take(&mut self, id: RequestId) -> Option<Result<()>> {
        self.requests().take(id).inspect(|result| {
            if result.is_err() {
                self.sub.p2p.error_taken(id);
            }
        })
    }

    /// Gives up an operation's receive. Its message, if it has one, goes to the next receive.
    pub fn withdraw_receive(&mut self, id: RequestId) {
        if let Some((slot, failure)) = self.sub.p2p.withdraw_receive(&mut self.sub.base, id) {
            self.sub.base.revoke(slot, failure);
        }
        self.settle();
    }

    /// Gives up the result, and keeps `buffers` until the operation has ended.
    pub fn detach(&mut self, id: RequestId, buffers: Option<Box<dyn Send>>) {
        // If this panics, the operation may still use them.
        let buffers = ManuallyDrop::new(buffers);
        self.withdraw_receive(id);
        self.faults.abandon_verdict(&mut self.sub.base, id);
        self.requests().notify(id, Notify::Drop(ManuallyDrop::into_inner(buffers)));
    }

    /// Revokes teams because of what this rank did. `failure` is given its rank in each.
    pub fn revoke(&mut self, slots: impl IntoIterator<Item = TeamSlot>, failure: impl Fn(Rank) -> Failure) {
        for slot in slots {
            let rank = self.base().teams[slot].rank;
            self.sub.base.revoke(slot, failure(rank));
        }
        self.settle();
        self.sweep();
    }

    /// Revokes all teams and ends all agreements, as a death would. Further progress then ends every operation.
    pub fn abandon(&mut self, failure: impl Fn(Rank) -> Failure) {
        self.faults.abandon_agreements(&mut self.sub.base);
        self.revoke(self.base().teams.slots(), failure);
    }

    /// Refuses new operations from now on, and ends the receives that no message has matched.
    pub fn begin_close(&mut self) {
        self.update(|sub, _| (sub.base.closing, sub.base.needs_review) = (true, true));
    }

    /// Makes progress for a moment, or until `enough`. Returns whether anything happened.
    #[inline(always)]
    pub fn advance(&mut self, enough: impl Fn(&Self) -> bool) -> bool {
        let mut moved = false;
        for _ in 0..if self.base().oversubscribed || self.base().requests.remote > 0 { 1 } else { BURST } {
            if moved || enough(self) {
                self.idle = 0;
                return true;
            }
            moved = self.pass(false);
        }
        self.idle = if moved { 0 } else { self.idle.wrapping_add(1) };
        if !moved {
            moved = self.idle.is_multiple_of(SWEEP_EVERY) && self.sweep();
            std::hint::spin_loop();
        }
        moved
    }

    /// After an [`advance`](Self::advance) that made no progress: whether it is time to let another rank have the core.
    pub fn should_yield(&self) -> bool {
        self.idle.is_multiple_of(if self.base().oversubscribed { 64 } else { 4096 })
    }

    /// Polls for messages that have a handler, for a moment if that is cheap. Returns whether the caller, having
    /// found nothing for a while, should let another rank have the core.
    pub fn poll_for_handlers(&mut self) -> bool {
        let polls = if self.base().oversubscribed || self.sub.fabric.has_network() { 1 } else { BURST };
        let moved = (0..polls).any(|_| self.poll() || self.sub.p2p.handlers.due() > 0);
        self.idle = self.idle.wrapping_add(u32::from(!moved));
        !moved && self.should_yield()
    }

    /// Gives each operation a turn. If there are only a few collectives, and not `all_peers` are wanted, only the
    /// peers that they wait for are polled.
    fn pass(&mut self, all_peers: bool) -> bool {
        let sub = &mut self.sub;
        let mut moved = (all_peers || sub.base.requests.remote > 0) && sub.poll_network();
        if sub.base.channel.has_control() {
            moved |= self.settle();
        }
        let sub = &mut self.sub;
        moved |= sub.coll.progress(&mut sub.base, &mut sub.fabric);
        if all_peers || sub.base.requests.pending() > sub.coll.ready() {
            moved |= sub.poll_local(false);
        }
        moved |= self.sub.advance_transfers();
        // A message at the head of a queue that nobody has taken hides those behind it. It goes to the unexpected queue only if
        // nothing else can be done, since its receive may be about to be posted.
        let sub = &mut self.sub;
        while let Some(peer) = sub.base.channel.next_obstructed() {
            if !moved || sub.base.requests.pending() == 1 && sub.coll.len() == 1 {
                moved |= sub.drain(peer, true);
            }
        }
        self.settle() | moved
    }

    /// One pass over all peers, which leaves unexpected data in the local peers' queues.
    pub fn poll(&mut self) -> bool {
        self.pass(true)
    }

    /// Takes in all that peers have sent, and gives each operation a turn. Returns whether anything happened.
    pub fn sweep(&mut self) -> bool {
        let passed = self.pass(true);
        let drained = self.sub.poll_local(true);
        (drained && self.pass(false)) | passed | drained
    }

    /// Acts on all events, and returns whether there were any.
    #[inline(always)]
    fn settle(&mut self) -> bool {
        let Subsystems { base, coll, p2p, .. } = &self.sub;
        let queued = coll.faults.len()
            | base.teams.revoked.len()
            | base.teams.released.len()
            | base.teams.unmade.len()
            | base.requests.continued.len();
        let has_events = queued != 0
            || base.parts.has_news()
            || base.channel.has_control()
            || base.needs_review
            || base.channel.departures != self.departures
            || p2p.handlers.due() > 0;
        has_events && self.handle_events()
    }

    #[inline(never)]
    fn handle_events(&mut self) -> bool {
        Events { sub: &mut self.sub, faults: &mut self.faults, departures: &mut self.departures }.handle_all()
    }

    /// The watchdog's tick: deadlines, dead peers, stalled operations, and peers that can be freed.
    pub fn tick(&mut self, now: Instant) {
        self.faults.note_time(now);
        self.sub.fabric.tick();
        for warning in self.sub.fabric.take_warnings() {
            self.sub.base.log(crate::log::Level::Warn, |_| warning);
        }
        self.sub.check_local_peers();
        self.sweep();
        // The sweep may have taken in a task's last message together with the answer that its peer has finished. If
        // the watchdog examined the task before it has had a turn, that would look like a mismatch.
        self.sub.coll.progress(&mut self.sub.base, &mut self.sub.fabric);
        self.update(|sub, faults| faults.tick(sub, now));
        self.pass(false);
        let Subsystems { base, fabric, p2p, rma, .. } = &mut self.sub;
        for peer in base.channel.take_unused(fabric) {
            p2p.free_peer(base, peer);
            rma.free_peer(peer);
            base.channel.free(fabric, peer);
        }
    }

    /// Lists what to sleep on. False if an event could be missed, so that the sleep must be short.
    pub fn prepare_to_sleep(&mut self, descriptors: &mut impl Extend<RawFd>) -> bool {
        let Subsystems { base, fabric, coll, expects_packets, .. } = &mut self.sub;
        let waiting = base.requests.pending() > 0 || base.channel.has_control() || *expects_packets;
        let awaits_device = std::mem::take(&mut base.channel.awaits_device);
        fabric.arm(waiting, descriptors) && !awaits_device && !coll.is_stopping() && !fabric.has_loopback()
    }

    /// Releases the transports and the memory of unexpected data. No operation is pending.
    pub fn shut(&mut self) {
        let Subsystems { base, fabric, .. } = &mut self.sub;
        base.requests.observer.iter_mut().for_each(|observer| observer.flush());
        base.channel.peer_ids().for_each(|peer| base.channel.discard_unexpected(peer));
        base.channel.flush(fabric);
        base.channel.local.clear();
        fabric.shut();
    }
}
