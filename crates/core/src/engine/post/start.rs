//! Checks a transfer's arguments, and sets its parts going.

use std::ptr;
use std::time::{Duration, Instant};

use allhands_algorithms::Rank;
use smallvec::SmallVec;

use super::access::{Answer, MOST_AWAITED};
use super::letter::{Kind, Letter};
use super::line::{Message, Outgoing as Queued, is_short};
use super::matching::Posted;
use super::operations::{Cause, Part};
use crate::engine::peers::{OVERHEAD, PeerId};
use crate::engine::{Engine, TeamSlot, Ticket};
use crate::handlers::IN_HANDLER;
use crate::onesided::Remote;
use crate::transfer::{Incoming, Outgoing, Status, Summary, Transfer};
use crate::{Error, Result};

/// The longest header of an active message that travels ahead of a body. A longer one is part of the body.
const MOST_HEAD: usize = 4096;
/// How long a blocking send waits for room in the window while its receiver takes nothing.
const ROOM_WITHIN: Duration = Duration::from_secs(2);
const NOTHING: *const [u8] = &[];

impl Engine {
    /// Fails if the team or the context takes no more operations.
    #[inline(always)]
    pub(super) fn admit(&mut self, slot: TeamSlot, summary: impl FnOnce() -> Summary) -> Result<()> {
        self.post.in_use = true;
        if self.teams[slot].failure.is_some() || self.closing {
            return Err(self.refusal(slot, summary()));
        }
        Ok(())
    }

    #[cold]
    fn bad_argument(&self, slot: TeamSlot, summary: Summary, cause: String) -> Error {
        Error::invalid(format!("{} was refused: {cause}", self.teams[slot].subject(summary, None)))
    }

    #[inline(always)]
    fn check_rank(&self, slot: TeamSlot, rank: Option<usize>) -> Result<(), String> {
        let size = self.teams[slot].members.len();
        match rank {
            Some(rank) if rank >= size => {
                Err(format!("there is no rank {rank}: the team's ranks are 0 to {}", size - 1))
            }
            _ => Ok(()),
        }
    }

    #[inline(always)]
    fn check(&self, slot: TeamSlot, transfer: &Transfer) -> Result<(), String> {
        let range = |key: &crate::onesided::Key, offset, len| match key.team == self.teams[slot].id {
            true if key.holds(offset, len) => Ok(()),
            true => Err(key.overrun(offset, len)),
            false => Err("the region belongs to another team; use the team that it was made on".into()),
        };
        match *transfer {
            Transfer::Send(Outgoing { to, .. }) | Transfer::Active { to, .. } => {
                self.check_rank(slot, Some(to))
            }
            Transfer::Receive(Incoming { from: rank, .. }) | Transfer::Flush(rank) => {
                self.check_rank(slot, rank)
            }
            Transfer::SendReceive(outgoing, incoming) => {
                self.check_rank(slot, Some(outgoing.to)).and(self.check_rank(slot, incoming.from))
            }
            Transfer::Put { remote, offset, data, .. } => range(remote.key(), offset, data.len()),
            Transfer::Get { remote, offset, into } => range(remote.key(), offset, into.len()),
            Transfer::Fetch { remote, offset, len, into, at } => {
                range(remote.key(), offset, len).and(range(&into.key, at, len))
            }
            Transfer::Atomic { remote, offset, .. } => {
                range(remote.key(), offset, remote.key().element as usize)
            }
            Transfer::Exchange { .. } => Ok(()),
        }
    }

    pub fn check_transfer(&self, slot: TeamSlot, transfer: &Transfer) -> Result<()> {
        let checked = match *transfer {
            Transfer::Exchange { window, extents, .. } => self.check_exchange(slot, window, extents),
            _ => self.check(slot, transfer),
        };
        checked.map_err(|cause| self.bad_argument(slot, transfer.summary(), cause))
    }

    /// Starts a transfer. Without a ticket, it has finished already.
    ///
    /// # Safety
    /// As for [`crate::Team::start_transfer`].
    #[inline(always)]
    pub unsafe fn start_transfer(
        &mut self,
        slot: TeamSlot,
        transfer: &Transfer,
        timeout: Option<Duration>,
        blocking: bool,
    ) -> Result<Option<Ticket>> {
        self.admit(slot, || transfer.summary())?;
        self.check(slot, transfer).map_err(|cause| self.bad_argument(slot, transfer.summary(), cause))?;
        // SAFETY: the caller vouches for the buffers.
        unsafe {
            if self.finish_at_once(slot, transfer) {
                Ok(None)
            } else {
                self.launch(slot, transfer, timeout, blocking)
            }
        }
    }

    #[inline(always)]
    fn message(&self, slot: TeamSlot, transfer: &Transfer) -> Option<(usize, Message)> {
        let team = &self.teams[slot];
        let letter = |kind, name, value| Letter { name, value, ..Letter::new(kind, team.id, team.rank) };
        match *transfer {
            Transfer::Send(Outgoing { to, tag, data })
            | Transfer::SendReceive(Outgoing { to, tag, data }, _) => {
                Some((to, Message { letter: letter(Kind::Tagged, tag, 0), head: NOTHING, data }))
            }
            Transfer::Active { to, id, header, payload } => Some((
                to,
                Message {
                    letter: letter(Kind::Active, id.into(), header.len()),
                    head: header,
                    data: payload,
                },
            )),
            _ => None,
        }
    }

    /// Does a transfer that is one letter with no answer, if that can be done now.
    #[inline(always)]
    unsafe fn finish_at_once(&mut self, slot: TeamSlot, transfer: &Transfer) -> bool {
        let present =
            |rank: usize| Some(self.teams[slot].members[rank]).filter(|&it| self.io.peers[it].gone.is_none());
        match *transfer {
            Transfer::Send(_) | Transfer::Active { .. } => {
                let Some((to, message)) = self.message(slot, transfer) else { return false };
                // What this rank sends to itself must be read at once, or a sleeping receiver would be late.
                let peer = present(to).filter(|_| to != self.teams[slot].rank as usize);
                // SAFETY: the caller vouches for the buffers.
                peer.is_some_and(|peer| unsafe { self.post.send_at_once(&mut self.io, peer, &message) })
            }
            Transfer::Put { remote, offset, data, implicit: true } => {
                let key = remote.key();
                let letter = Letter::access(Kind::Put, key.team, key.at(offset));
                let Some(peer) = present(remote.rank()) else { return false };
                // SAFETY: as above.
                let sent = unsafe { self.post.put_at_once(&mut self.io, peer, &letter, data) };
                if sent {
                    self.post.issue(key.team, key.rank);
                }
                sent
            }
            _ => false,
        }
    }

    #[inline(never)]
    unsafe fn launch(
        &mut self,
        slot: TeamSlot,
        transfer: &Transfer,
        timeout: Option<Duration>,
        blocking: bool,
    ) -> Result<Option<Ticket>> {
        if let Transfer::Exchange { collective, window, input, extents } = *transfer {
            // SAFETY: the caller vouches for the input.
            return unsafe { self.start_exchange(slot, collective, window, input, extents, timeout) }
                .map(Some);
        }
        let outgoing = self.message(slot, transfer);
        if outgoing.is_some_and(|(to, _)| self.io.peers[self.teams[slot].members[to]].credit <= 0) {
            // A rank that only sends has not seen the credit that came back.
            self.look();
        }
        self.post.read_letters(&mut self.io.peers);
        let buffered_for = self
            .unwaited_peer(slot, transfer)
            .filter(|&peer| self.post.line(peer).buffered < self.settings.window);
        let buffered_for = buffered_for.filter(|&peer| {
            let ready = self.post.line(peer).outbox.is_empty() && peer == self.io.peers.myself;
            !(ready && outgoing.is_some_and(|(_, message)| is_short(&mut self.io, peer, &message)))
        });
        let mut copy = None;
        if let Some((_, message)) =
            outgoing.filter(|(_, it)| buffered_for.is_some() || it.head.len() > MOST_HEAD)
        {
            let (len, copy) = (message.head.len() + message.data.len(), copy.insert(Vec::new()));
            copy.try_reserve_exact(len).map_err(|_| {
                let subject = self.teams[slot].subject(transfer.summary(), None);
                Error::transport(format!("{subject} failed: there is no memory to copy its {len} bytes"))
            })?;
            // SAFETY: the caller vouches for the buffers.
            unsafe { [&*message.head, &*message.data] }
                .into_iter()
                .for_each(|part| copy.extend_from_slice(part));
        }
        let whole = self.open(slot, transfer.summary(), timeout);
        self.post.operations[whole.ticket].blocking = blocking;
        if let Some((to, mut message)) = outgoing {
            let owner =
                if buffered_for.is_some() { self.open(slot, transfer.summary(), timeout) } else { whole };
            if let Some(copy) = copy {
                (message.head, message.data) = (NOTHING, copy.as_slice());
                self.post.operations[owner.ticket].copy = copy;
            }
            self.send(slot, owner, to as Rank, message);
            if let Some(peer) = buffered_for {
                let record = &mut self.post.operations[owner.ticket];
                record.buffered_for = Some(peer);
                if peer == self.io.peers.myself {
                    // It is as good as delivered, however long it stays unreceived.
                    (record.deadline, record.logged) = (None, true);
                }
                let cost = record.copy.len() + OVERHEAD;
                self.post.buffered += cost;
                self.post.line(peer).buffered += cost;
                self.post.operations.end(owner, Ok(()));
                self.detach(owner.ticket, None);
            }
        }
        match *transfer {
            Transfer::Receive(incoming) | Transfer::SendReceive(_, incoming) => {
                self.receive(slot, whole, Kind::Tagged, incoming);
            }
            Transfer::Flush(rank) => self.flush_targets(slot, whole, rank),
            _ => self.access(slot, whole, transfer),
        }
        self.post.operations.end(whole, Ok(()));
        if !self.post.working.is_empty() {
            self.post.work(&mut self.io);
            self.post.read_letters(&mut self.io.peers);
        }
        self.conclude();
        Ok(Some(whole.ticket))
    }

    /// The receiver of a send that cannot wait for its receive, and so is copied: this rank may be the only one to
    /// receive what it sends to itself, and a handler could wait for a peer's handler that does the same.
    fn unwaited_peer(&self, slot: TeamSlot, transfer: &Transfer) -> Option<PeerId> {
        let peer = *self.teams[slot].members.get(self.message(slot, transfer)?.0)?;
        let from_handler = matches!(transfer, Transfer::Active { .. }) && IN_HANDLER.get();
        (peer == self.io.peers.myself || from_handler && self.io.peers[peer].gone.is_none()).then_some(peer)
    }

    /// Whether a blocking send must wait, because a window of such copies waits for its receiver already.
    #[inline(always)]
    pub fn must_wait_for_room(&mut self, slot: TeamSlot, transfer: &Transfer) -> Result<bool> {
        if self.post.buffered < self.settings.window {
            Ok(false)
        } else {
            self.is_window_full(slot, transfer)
        }
    }

    #[cold]
    fn is_window_full(&mut self, slot: TeamSlot, transfer: &Transfer) -> Result<bool> {
        self.admit(slot, || transfer.summary())?;
        let Some(peer) = self.unwaited_peer(slot, transfer) else { return Ok(false) };
        let line = self.post.line(peer);
        let full = line.buffered >= self.settings.window;
        if !full || line.full_since.get_or_insert_with(Instant::now).elapsed() < ROOM_WITHIN {
            return Ok(full);
        }
        Err(Error::transport(format!(
            "{} failed: copies of earlier sends to that rank fill the window of {} bytes, and it has received none for \
             {ROOM_WITHIN:?}. Receive them first, start the send without blocking, or raise ALLHANDS_WINDOW",
            self.teams[slot].subject(transfer.summary(), None),
            self.settings.window
        )))
    }

    /// A new part that depends on a rank, and that rank's peer. If it is gone, the part fails instead.
    fn part_for(&mut self, slot: TeamSlot, whole: Part, rank: Rank) -> Option<(Part, PeerId)> {
        let (part, peer) =
            (self.post.operations.fork(whole, Some(rank)), self.teams[slot].members[rank as usize]);
        if self.io.peers[peer].gone.is_some() {
            self.post.operations.end(part, Err(Cause::Left(Some(rank))));
            return None;
        }
        Some((part, peer))
    }

    pub(super) fn send(&mut self, slot: TeamSlot, whole: Part, to: Rank, message: Message) {
        if let Some((part, peer)) = self.part_for(slot, whole, to) {
            self.post.employ(peer).outbox.push_back(Queued::Message(part, message));
        }
    }

    #[inline(always)]
    pub(super) fn receive(&mut self, slot: TeamSlot, whole: Part, kind: Kind, incoming: Incoming) {
        let part = self.post.operations.fork(whole, incoming.from.map(|rank| rank as Rank));
        self.post.receive(&mut self.io.peers, Posted { part, kind, incoming });
        let is_gone = |rank: usize| self.io.peers[self.teams[slot].members[rank]].gone.is_some();
        self.post.unsettled |= incoming.from.is_some_and(is_gone);
    }

    /// Adds the part of a put, a get or an atomic.
    pub(super) fn access(&mut self, slot: TeamSlot, whole: Part, transfer: &Transfer) {
        let (remote, offset): (&Remote, _) = match *transfer {
            Transfer::Put { remote, offset, .. }
            | Transfer::Get { remote, offset, .. }
            | Transfer::Fetch { remote, offset, .. }
            | Transfer::Atomic { remote, offset, .. } => (remote, offset),
            _ => return,
        };
        let key = remote.key();
        let Some((part, peer)) = self.part_for(slot, whole, key.rank) else { return };
        let letter = |kind| Letter::access(kind, key.team, key.at(offset));
        let note = |kind, payload: &[u64]| Queued::Note(letter(kind), SmallVec::from_slice(payload));
        let (post, to) = (&mut self.post, (peer, key.rank));
        match *transfer {
            Transfer::Put { data, implicit: true, .. } => {
                post.issue(key.team, key.rank);
                post.employ(peer).outbox.push_back(Queued::Put {
                    part: Some(part),
                    letter: letter(Kind::Put),
                    data,
                });
            }
            Transfer::Put { data, .. } => {
                let question = Queued::Put { part: None, letter: letter(Kind::PutAndAnswer), data };
                post.ask(to, Some(part), question, Answer::Put);
            }
            Transfer::Get { into, .. } => {
                post.ask(to, Some(part), note(Kind::Get, &[into.len() as u64]), Answer::Get(into))
            }
            Transfer::Fetch { len, into, at, .. } => {
                let waits = post.line(peer).awaited.len() >= MOST_AWAITED;
                post.ask(
                    to,
                    waits.then_some(part),
                    note(Kind::Get, &[len as u64]),
                    Answer::Fetch(into.key.at(at)),
                );
                if !waits {
                    post.operations.end(part, Ok(()));
                }
            }
            Transfer::Atomic { update, previous, .. } => {
                let into = ptr::slice_from_raw_parts_mut(previous.cast(), size_of::<u64>());
                post.ask(to, Some(part), note(Kind::Atomic, &update.encode(key.element)), Answer::Get(into));
            }
            _ => {}
        }
    }

    /// The oldest message that a receive would take now. Fails if there is none and its sender is gone.
    pub fn try_probe(
        &mut self,
        slot: TeamSlot,
        from: Option<usize>,
        tag: Option<u64>,
    ) -> Result<Option<Status>> {
        let mut status = Status::default();
        let incoming =
            Incoming { from, tag, into: crate::Landing::Probe, element: 1, status: &raw mut status };
        if !self.closing {
            self.look();
        }
        // SAFETY: the probe ends or is withdrawn before this returns.
        let Some(ticket) = unsafe { self.start_transfer(slot, &Transfer::Receive(incoming), None, true) }?
        else {
            return Ok(None);
        };
        if !self.has_ended(ticket) {
            self.examine_probe(slot);
        }
        match self.take(ticket) {
            Some(result) => result.map(|()| Some(status)),
            None => {
                self.detach(ticket, None);
                Ok(None)
            }
        }
    }
}
