//! Messages meet receives: each takes the oldest of the other kind that fits.

use std::collections::VecDeque;
use std::ptr;
use std::time::Instant;

use allhands_algorithms::Rank;
use allhands_tl_shm as shm;
use hashbrown::HashMap;

use super::Post;
use super::access::Target;
use super::letter::{Kind, Letter, Promise};
use super::operations::{Cause, Part};
use crate::engine::peers::{PeerId, Peers, Route};
use crate::engine::sprint::LOOKS;
use crate::engine::{Engine, TeamSlot, Ticket};
use crate::transfer::{Grow, Incoming, Landing, Status};
use crate::wire::Header;

/// All about a message but its bytes.
#[derive(Clone, Copy)]
pub(crate) struct Envelope {
    pub(super) kind: Kind,
    pub team: u64,
    pub from: PeerId,
    pub status: Status,
    /// Its place in the order of arrival.
    serial: u64,
}

/// A message that came before anybody asked for it.
pub(super) struct Arrival {
    pub envelope: Envelope,
    /// What came in the letter.
    pub bytes: Vec<u8>,
    pub body: Option<Promise>,
    /// How long an active message's header is.
    pub split: usize,
    /// Whether its sender has spent credit on it.
    pub credited: bool,
}

impl Arrival {
    /// Gives up the room that it takes.
    #[inline]
    pub fn release(self, peers: &mut Peers) {
        match self.credited {
            true => peers.recycle(self.envelope.from, self.bytes),
            false => peers.spare_buffer(self.bytes),
        }
    }
}

/// A receive or a probe that waits.
#[derive(Clone, Copy)]
pub(super) struct Posted {
    pub part: Part,
    pub kind: Kind,
    pub incoming: Incoming,
}

impl Posted {
    #[inline(always)]
    fn takes(&self, envelope: &Envelope) -> bool {
        self.kind == envelope.kind && envelope.fits(self.incoming.from, self.incoming.tag)
    }

    #[inline(always)]
    fn is_probe(&self) -> bool {
        matches!(self.incoming.into, Landing::Probe)
    }
}

impl Envelope {
    #[inline(always)]
    pub fn fits(&self, from: Option<usize>, tag: Option<u64>) -> bool {
        from.is_none_or(|rank| rank == self.status.source) && tag.is_none_or(|tag| tag == self.status.tag)
    }
}

/// The message that a receive has taken, in case its request is dropped and it must be given back.
#[derive(Clone, Copy)]
pub(super) struct Receipt {
    envelope: Envelope,
    bytes: *const u8,
    whole: bool,
    abandoned: bool,
}

/// The post's side of a team.
#[derive(Default)]
pub(super) struct Mailbox {
    pub posted: VecDeque<Posted>,
    /// Active messages stay here only while they have no handler.
    pub arrived: VecDeque<Arrival>,
    /// How many messages are on their way to receives that were dropped. Until they are back in their place
    /// nothing is matched, since it could overtake them.
    pub returning: usize,
    /// The peers that have left the team, and whether each did so by closing.
    pub absent: HashMap<PeerId, bool>,
    pub targets: HashMap<Rank, Target>,
    /// When stuck operations next ask their peers.
    pub next_query: Option<Instant>,
    /// Whether the team has ever existed here.
    pub known: bool,
}

impl Mailbox {
    /// Mentions a message that nobody has asked for. A wrong tag leaves one, and so do ranks that all send first.
    pub fn hint(&self) -> Option<String> {
        let oldest = self.arrived.iter().find(|it| it.envelope.kind == Kind::Tagged)?;
        let Status { source, tag, .. } = oldest.envelope.status;
        Some(format!(" (a message from rank {source} with tag {tag} waits here for a receive)"))
    }

    /// Puts a message back in the order of arrival.
    pub fn insert(&mut self, arrival: Arrival) {
        let position = self.arrived.partition_point(|it| it.envelope.serial < arrival.envelope.serial);
        self.arrived.insert(position, arrival);
    }
}

impl Post {
    #[inline(always)]
    pub(super) fn arrive(&mut self, peers: &mut Peers, from: PeerId, letter: &Letter, payload: &[u8]) {
        let (mut payload, mut body) = (payload, None);
        if letter.long {
            let Some((promise, head)) = payload.split_at_checked(size_of::<Promise>()) else { return };
            let promise: Promise = bytemuck::pod_read_unaligned(promise);
            self.line(from).bodies.expect(promise);
            (payload, body) = (head, Some(promise));
        }
        let bytes = body.map_or(payload.len(), |promise| promise.len as usize);
        let status = Status { source: letter.index as usize, tag: letter.name, bytes };
        self.arrivals += 1;
        let envelope = Envelope { kind: letter.kind, team: letter.team, from, status, serial: self.arrivals };
        let credited = body.is_none();

        let mailbox = self.mailboxes.entry(letter.team).or_default();
        while mailbox.returning == 0
            && let Some(position) = mailbox.posted.iter().position(|posted| posted.takes(&envelope))
            && let Some(posted) = mailbox.posted.remove(position)
        {
            if posted.is_probe() {
                // SAFETY: the status is the operation's until its part ends.
                unsafe { posted.incoming.status.write(status) };
                self.operations.end(posted.part, Ok(()));
                continue;
            }
            if credited {
                peers.consumed(from, payload.len());
            }
            return self.fill(peers.myself, posted, envelope, payload, body);
        }
        let bytes = if credited { peers.hold(payload) } else { peers.copy_of(payload) };
        let arrival = Arrival { envelope, bytes, body, split: letter.value, credited };
        mailbox.arrived.extend(self.calls.offer(arrival));
    }

    /// Has a receive take the oldest message that fits, or else wait.
    #[inline(always)]
    pub(super) fn receive(&mut self, peers: &mut Peers, posted: Posted) {
        let mailbox = self.mailboxes.entry(posted.part.team).or_default();
        let found = mailbox.arrived.iter().position(|arrival| posted.takes(&arrival.envelope));
        let Some(position) = found.filter(|_| mailbox.returning == 0) else {
            return mailbox.posted.push_back(posted);
        };
        if posted.is_probe() {
            // SAFETY: the status is the operation's until its part ends.
            unsafe { posted.incoming.status.write(mailbox.arrived[position].envelope.status) };
            self.operations.end(posted.part, Ok(()));
        } else if let Some(arrival) = mailbox.arrived.remove(position) {
            self.fill(peers.myself, posted, arrival.envelope, &arrival.bytes, arrival.body);
            arrival.release(peers);
        }
    }

    /// Moves a message into a receive: these bytes, or else the body.
    #[inline(always)]
    pub(super) fn fill(
        &mut self,
        myself: PeerId,
        posted: Posted,
        envelope: Envelope,
        bytes: &[u8],
        body: Option<Promise>,
    ) {
        let Posted { part, incoming: Incoming { into, element, status, .. }, .. } = posted;
        let (message, len) = (envelope.status, envelope.status.bytes);
        let unfit = |room| Err(Cause::Unfit { message, room, element });
        let ragged = !len.is_multiple_of(element);
        let place = match into {
            Landing::Buffer(buffer) if len <= buffer.len() && !ragged => Ok(buffer.cast::<u8>()),
            Landing::Buffer(buffer) => unfit(buffer.len()),
            // SAFETY: it is the operation's until its part ends.
            Landing::Growing(memory) if !ragged => unsafe { (*memory).grow(len) }.ok_or(Cause::NoMemory(len)),
            _ => unfit(len),
        };
        let place = match place.or_else(|cause| self.keep_unfit_message(part, envelope, cause)) {
            Ok(place) => place,
            Err(cause) => {
                // Keeping it would leave its sender waiting, perhaps in a sendrecv that has failed likewise.
                body.into_iter().for_each(|promise| self.refuse_body(envelope.from, promise, Kind::Skip));
                return self.operations.end(part, Err(cause));
            }
        };
        if envelope.kind == Kind::Tagged {
            let receipt = Receipt {
                envelope,
                bytes: place,
                whole: body.is_none() || envelope.from == myself,
                abandoned: false,
            };
            self.operations[part.ticket].receipt = Some(receipt);
        }
        // SAFETY: the status and the place, which holds the message, are the operation's until its part ends.
        unsafe {
            if let Some(status) = status.as_mut() {
                *status = message;
            }
            if let Some(promise) = body {
                if envelope.from == myself {
                    let outcome = self.copy_own_body(myself, promise, place);
                    self.operations[part.ticket].receipt.take_if(|_| outcome.is_err());
                    return self.operations.end(part, outcome);
                }
                let part = Part { rank: Some(message.source as Rank), ..part };
                return self.receive_body(envelope.from, part, promise, place);
            }
            if len > 0 {
                ptr::copy_nonoverlapping(bytes.as_ptr(), place, len);
            }
        }
        self.operations.end(part, Ok(()));
    }

    /// Finds a place for a message that does not fit its receive, if that receive's request may yet be dropped.
    #[cold]
    fn keep_unfit_message(&mut self, part: Part, envelope: Envelope, cause: Cause) -> Result<*mut u8, Cause> {
        let record = &mut self.operations[part.ticket];
        let droppable = !record.blocking && envelope.kind == Kind::Tagged;
        let place =
            droppable.then(|| record.unfit.0.grow(envelope.status.bytes)).flatten().ok_or(cause.clone())?;
        record.unfit.1 = Some(cause);
        Ok(place)
    }

    /// The receive's error has been taken, so its message is discarded.
    pub(in crate::engine) fn forget_unfit_message(&mut self, ticket: Ticket) {
        self.operations[ticket].unfit.0 = Vec::new();
    }

    /// Ends a receive whose body has arrived or has failed.
    pub(super) fn end_receive(&mut self, peers: &mut Peers, part: Part, outcome: Result<(), Cause>) {
        let record = &mut self.operations[part.ticket];
        match record.receipt.take() {
            Some(receipt) if receipt.abandoned => {
                self.mailboxes.entry(part.team).or_default().returning -= 1;
                if let Err(cause) = self.give_back(peers, part, outcome.is_ok().then_some(receipt)) {
                    // Other ranks cannot know that the message is lost, so the team has to fail.
                    self.operations[part.ticket].collective = true;
                    return self.operations.end(part, Err(cause));
                }
            }
            receipt => {
                record.receipt = receipt.filter(|_| outcome.is_ok()).map(|it| Receipt { whole: true, ..it })
            }
        }
        self.operations.end(part, outcome);
    }

    /// Puts a received message back in its place, and lets the waiting receives choose again.
    fn give_back(&mut self, peers: &mut Peers, part: Part, receipt: Option<Receipt>) -> Result<(), Cause> {
        let mut copy = std::mem::take(&mut self.operations[part.ticket].unfit.0);
        let Some(mailbox) = self.mailboxes.get_mut(&part.team) else { return Ok(()) };
        if let Some(Receipt { envelope, bytes, .. }) = receipt {
            let len = envelope.status.bytes;
            if copy.len() < len {
                copy.try_reserve_exact(len).map_err(|_| Cause::NoMemory(len))?;
                // SAFETY: the receive has filled them, and nobody has had its result.
                copy.extend_from_slice(unsafe { std::slice::from_raw_parts(bytes, len) });
            }
            mailbox.insert(Arrival { envelope, bytes: copy, body: None, split: 0, credited: false });
        }
        for posted in std::mem::take(&mut mailbox.posted) {
            self.receive(peers, posted);
        }
        Ok(())
    }

    /// Drops a message that nobody will take.
    pub(super) fn discard(&mut self, peers: &mut Peers, arrival: Arrival) {
        if let Some(promise) = arrival.body {
            self.refuse_body(arrival.envelope.from, promise, Kind::Decline);
        }
        arrival.release(peers);
    }
}

impl Engine {
    /// Does a receive without opening an operation, if the post is idle and a short message that fits is here or
    /// comes in a moment. Only for a caller that takes the result at once, since nothing is kept to give back.
    ///
    /// # Safety
    /// The receive's memory is valid.
    #[inline]
    pub unsafe fn receive_at_once(&mut self, slot: TeamSlot, incoming: &Incoming) -> bool {
        let Self { post, io, teams, .. } = self;
        let team = &teams[slot];
        let Landing::Buffer(buffer) = incoming.into else { return false };
        if post.busy || io.peers.has_mail() || team.failure.is_some() || self.closing {
            return false;
        }
        let take = |status: Status, bytes: &[u8]| {
            let fits = bytes.len() <= buffer.len() && bytes.len().is_multiple_of(incoming.element);
            if fits {
                // SAFETY: the caller vouches for both, and the bytes fit.
                unsafe {
                    shm::copy(bytes.as_ptr(), buffer.cast(), bytes.len());
                    incoming.status.as_mut().into_iter().for_each(|place| *place = status);
                }
            }
            fits
        };
        let Some(Mailbox { arrived, .. }) = post.mailboxes.get_mut(&team.id) else { return false };
        let fits =
            |it: &Arrival| it.envelope.kind == Kind::Tagged && it.envelope.fits(incoming.from, incoming.tag);
        if let Some(position) = arrived.iter().position(fits) {
            let arrival = &arrived[position];
            let taken = arrival.body.is_none() && take(arrival.envelope.status, &arrival.bytes);
            return taken && arrived.remove(position).map(|it| it.release(&mut io.peers)).is_some();
        }

        let Some((source, &peer)) = incoming.from.and_then(|rank| Some((rank, team.members.get(rank)?)))
        else {
            return false;
        };
        let (Route::Shm(link), Some(shm)) = (io.peers[peer].route, &mut io.shm) else { return false };
        let mut looks = if self.crowded || !self.tasks.active.is_empty() { 1 } else { LOOKS };
        let next = (shm.has_sent(link) && shm.look(link, &mut looks, 0)).then(|| shm.peek(link)).flatten();
        let Some((header, shm::Body::Bytes(payload))) = next else { return false };
        let taken = Letter::decode(&Header::read(header)).is_some_and(
            |Letter { kind, long, team: id, name, .. }| {
                (kind, long, id) == (Kind::Tagged, false, team.id)
                    && incoming.tag.is_none_or(|tag| tag == name)
                    && take(Status { source, tag: name, bytes: payload.len() }, payload)
            },
        );
        if taken {
            io.peers.consumed(peer, payload.len());
            shm.pop(link);
        }
        taken
    }

    /// Takes back the receive of an operation whose result nobody wants, so that no message is lost.
    #[cold]
    pub fn withdraw_receive(&mut self, ticket: Ticket) {
        if !self.tasks[ticket.index()].postal {
            return;
        }
        let Self { post, io, teams, .. } = self;
        let record = &mut post.operations[ticket];
        match &mut record.receipt {
            Some(receipt) if receipt.whole => {
                let (team, receipt) = (receipt.envelope.team, record.receipt.take());
                if post.give_back(&mut io.peers, Part { ticket, team, rank: None }, receipt).is_err()
                    && let Some(slot) = teams.find(team)
                {
                    let rank = teams[slot].rank;
                    let text = format!("rank {rank} has no memory to keep the message of a dropped receive");
                    self.revoke(slot, crate::error::FailureKind::Transport.of(rank, text));
                }
            }
            Some(Receipt { abandoned: true, .. }) => {}
            Some(receipt) => {
                receipt.abandoned = true;
                post.mailboxes.entry(receipt.envelope.team).or_default().returning += 1;
            }
            None => self.cancel_receive(ticket),
        }
        self.conclude();
    }

    /// Ends an operation's receive if no message has matched it.
    fn cancel_receive(&mut self, ticket: Ticket) {
        let record = &self.post.operations[ticket];
        if record.parts == 0 || record.collective {
            return;
        }
        let posted = &mut self.post.mailboxes.entry(self.teams[record.slot].id).or_default().posted;
        let position = posted.iter().position(|it| it.part.ticket.index() == ticket.index());
        if let Some(receive) = position.and_then(|position| posted.remove(position)) {
            self.post.operations.end(receive.part, Err(Cause::Withdrawn));
        }
        self.conclude();
    }
}
