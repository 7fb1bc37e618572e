//! Bodies: long messages, which move like the data of a collective, with its tiers, credit and cancellation.

use std::collections::VecDeque;
use std::rc::Rc;

use allhands_algorithms::Link;
use hashbrown::{HashMap, HashSet};

use super::Post;
use super::letter::{Kind, Letter, Promise};
use super::operations::{Cause, Part};
use crate::engine::cache::Compiled;
use crate::engine::inbound::Inbound;
use crate::engine::io::Io;
use crate::engine::outbound::{LastPiece, Manner, Outbound};
use crate::engine::peers::PeerId;
use crate::engine::run::{Fault, Job, Segment};
use crate::wire::{Header, Key};
use crate::{Collective, Operation};

/// What the keys of bodies have in place of a team's id.
const NO_TEAM: u64 = u64::from_be_bytes(*b"ah-body.");
/// The most bodies under way to one peer: this many that went unasked, and as many that were pulled.
const AT_ONCE: usize = 4;
/// The most pieces that one body sends in one turn.
const PIECES_PER_TURN: usize = 8;
/// A body's job knows one rank: the peer.
const PEER: Link = Link { rank: 0, ordinal: 0 };

/// A body that is under way.
struct Moving<T> {
    part: Part,
    job: Job,
    way: T,
    pulled: bool,
    /// Once this is set, it only lets go of its buffer.
    outcome: Option<Result<(), Cause>>,
}

#[derive(Default)]
pub(super) struct Bodies {
    plan: Option<Rc<Compiled>>,
    /// The number of the next body that we promise, and of the next that the peer does.
    next: [u32; 2],
    held: HashMap<u32, (Part, *const [u8])>,
    /// Held bodies that have been pulled, and wait for their turn.
    pulled: VecDeque<u32>,
    sending: Vec<Moving<Outbound>>,
    receiving: Vec<Moving<Inbound>>,
    /// The peer's bodies that are still wanted.
    wanted: HashSet<u32>,
}

impl Bodies {
    #[inline(always)]
    pub fn is_still(&self) -> bool {
        self.sending.is_empty() && self.receiving.is_empty() && self.pulled.is_empty()
    }

    fn job(&mut self, peer: PeerId, number: u32) -> Job {
        let plan = Rc::clone(self.plan.get_or_insert_with(|| Rc::new(Compiled::bare(peer))));
        Job::new(Key { team: NO_TEAM, seq: number, tag: 0 }, plan, &Operation::new(Collective::Bcast))
    }

    pub fn promise(&self, io: &Io, to: PeerId, len: usize) -> Promise {
        let held = to == io.peers.myself
            || io.peers[to].credit <= 0
            || self.sending.len() >= AT_ONCE
            || !self.pulled.is_empty();
        Promise { len: len as u64, number: self.next[0], held: held.into() }
    }

    /// Takes on a body whose promise has been sent.
    pub fn promised(&mut self, to: PeerId, part: Part, promise: Promise, data: *const [u8]) {
        self.next[0] = promise.number.wrapping_add(1);
        match promise.held {
            0 => self.send(to, part, promise.number, data, false),
            _ => drop(self.held.insert(promise.number, (part, data))),
        }
    }

    fn send(&mut self, to: PeerId, part: Part, number: u32, data: *const [u8], pulled: bool) {
        let job = self.job(to, number);
        // SAFETY: the bytes stay valid until the part ends, which it does only after the body has let go.
        let way = unsafe { Outbound::new(&job, job.key, PEER, data.cast(), data.len(), Manner::ONE_WAY) };
        self.sending.push(Moving { part, job, way, pulled, outcome: None });
    }

    /// Notes the peer's promise.
    pub fn expect(&mut self, promise: Promise) {
        self.next[1] = promise.number.wrapping_add(1);
        self.wanted.insert(promise.number);
    }

    /// Whether a piece belongs to a body that was promised and that nobody will take.
    fn is_unwanted(&self, key: Key) -> bool {
        key.team == NO_TEAM
            && self.next[1].wrapping_sub(key.seq) as i32 > 0
            && !self.wanted.contains(&key.seq)
    }

    /// Stops the bodies for which `doom` has a cause. Those under way find out by themselves if the peer is gone.
    pub fn cancel(
        &mut self,
        doom: &mut impl FnMut(Part, bool) -> Option<Cause>,
        mut end: impl FnMut(Part, Cause),
    ) {
        self.held.retain(|_, (part, _)| doom(*part, false).map(|cause| end(*part, cause)).is_none());
        let sending = self.sending.iter_mut().map(|it| (it.part, &mut it.outcome));
        for (part, outcome) in sending.chain(self.receiving.iter_mut().map(|it| (it.part, &mut it.outcome))) {
            if let Some(cause @ Cause::Revoked) = doom(part, false) {
                *outcome = Some(Err(cause));
            }
        }
    }
}

fn cause_of(fault: &Fault, part: Part) -> Cause {
    let rank = part.rank.unwrap_or_default();
    match fault {
        Fault::Gone { .. } => Cause::Left(Some(rank)),
        Fault::Broken { cause, .. } => Cause::Broken(rank, cause.clone()),
        Fault::Unreadable { cause, .. } => {
            Cause::Broken(rank, format!("{cause}; ALLHANDS_SINGLE_COPY=off avoids that"))
        }
        _ => Cause::Broken(rank, "it was not as long as announced".into()),
    }
}

impl Post {
    /// Starts to receive a body.
    ///
    /// # Safety
    /// `into` is valid for the promised length until the part ends.
    pub(super) unsafe fn receive_body(&mut self, from: PeerId, part: Part, promise: Promise, into: *mut u8) {
        if promise.held != 0 {
            self.note(from, Letter::new(Kind::Pull, part.team, promise.number), &[]);
        }
        let bodies = &mut self.employ(from).bodies;
        let job = bodies.job(from, promise.number);
        // SAFETY: the caller vouches for the buffer, and the part ends only after the body has let go.
        let way = unsafe { Inbound::receive(&job, &Segment::NONE, into, promise.len as usize, PEER) };
        bodies.receiving.push(Moving { part, job, way, pulled: false, outcome: None });
    }

    /// Copies a body that this rank has promised to itself. It is gone if its send was cancelled.
    ///
    /// # Safety
    /// `into` is valid for the promised length.
    pub(super) unsafe fn copy_own_body(
        &mut self,
        myself: PeerId,
        promise: Promise,
        into: *mut u8,
    ) -> Result<(), Cause> {
        let bodies = &mut self.line(myself).bodies;
        bodies.wanted.remove(&promise.number);
        let (send, data) = bodies.held.remove(&promise.number).ok_or(Cause::Revoked)?;
        if !data.is_empty() {
            // SAFETY: the bytes are valid until the send ends, and the caller vouches for the place.
            unsafe { std::ptr::copy(data.cast(), into, data.len()) };
        }
        self.operations.end(send, Ok(()));
        Ok(())
    }

    /// Tells the sender, with a letter of this kind, that nobody will take a body.
    pub(super) fn refuse_body(&mut self, from: PeerId, promise: Promise, kind: Kind) {
        self.line(from).bodies.wanted.remove(&promise.number);
        self.note(from, Letter::new(kind, 0, promise.number), &[]);
    }

    pub(super) fn hear_of_body(&mut self, from: PeerId, letter: &Letter) {
        let bodies = &mut self.employ(from).bodies;
        let outcome =
            |part: Part| if letter.kind == Kind::Skip { Ok(()) } else { Err(Cause::Left(part.rank)) };
        if letter.kind == Kind::Pull {
            bodies.pulled.push_back(letter.index);
        } else if let Some((part, _)) = bodies.held.remove(&letter.index) {
            self.operations.end(part, outcome(part));
        } else if let Some(body) = bodies.sending.iter_mut().find(|it| it.job.key.seq == letter.index) {
            body.outcome.get_or_insert(outcome(body.part));
        }
    }

    /// Offers a piece that UCX has in hand to the bodies that are being received.
    #[inline]
    pub(in crate::engine) fn deliver(
        &mut self,
        from: PeerId,
        arrivals: u64,
        header: &Header,
        payload: &[u8],
    ) -> bool {
        self.lines.get_mut(from as usize).is_some_and(|line| {
            let mut bodies = line.bodies.receiving.iter_mut().filter(|it| it.outcome.is_none());
            bodies.any(|it| it.way.deliver(&it.job, from, arrivals, header, payload))
        })
    }

    pub(super) fn move_bodies(&mut self, io: &mut Io, peer: PeerId) -> bool {
        let (bodies, operations) = (&mut self.lines[peer as usize].bodies, &mut self.operations);
        while bodies.sending.iter().filter(|it| it.pulled).count() < AT_ONCE
            && let Some(number) = bodies.pulled.pop_front()
        {
            if let Some((part, data)) = bodies.held.remove(&number) {
                bodies.send(peer, part, number, data, true);
            }
        }
        let mut moved = false;
        bodies.sending.retain_mut(|body| {
            for _ in 0..if body.outcome.is_none() { PIECES_PER_TURN } else { 0 } {
                io.moved = false;
                match body.way.advance(io, &body.job, &mut LastPiece::default()) {
                    Ok(true) => {
                        operations.end(body.part, Ok(()));
                        return false;
                    }
                    Ok(false) if io.moved => moved = true,
                    Ok(false) => break,
                    Err(fault) => {
                        body.outcome = Some(Err(cause_of(&fault, body.part)));
                        break;
                    }
                }
            }
            // A receiver that has refused a body also declines UCX's offer of it. To cancel that instead would
            // force an endpoint shut, perhaps while it connects.
            let refused = matches!(body.outcome, Some(Ok(()) | Err(Cause::Left(_))));
            if refused
                && body.way.is_transferring()
                && io.peers[peer].gone.is_none()
                && matches!(body.way.advance(io, &body.job, &mut LastPiece::default()), Ok(false))
            {
                return true;
            }
            body.outcome.take_if(|_| body.way.stop(io)).map(|it| operations.end(body.part, it)).is_none()
        });

        let mut position = 0;
        while let Some(body) = self.lines[peer as usize].bodies.receiving.get_mut(position) {
            io.moved = false;
            let mut whole = false;
            if body.outcome.is_none() {
                match body.way.advance(io, &body.job, &Segment::NONE) {
                    Ok(arrived) => whole = arrived,
                    Err(fault) => body.outcome = Some(Err(cause_of(&fault, body.part))),
                }
            }
            moved |= io.moved;
            let outcome = if whole { Some(Ok(())) } else { body.outcome.take_if(|_| body.way.stop(io)) };
            let Some(outcome) = outcome else {
                position += 1;
                continue;
            };
            let bodies = &mut self.lines[peer as usize].bodies;
            let body = bodies.receiving.remove(position);
            bodies.wanted.remove(&body.job.key.seq);
            self.end_receive(&mut io.peers, body.part, outcome);
        }
        moved
    }

    /// Drops what has come of bodies that nobody will take.
    pub(super) fn discard_unwanted(&mut self, io: &mut Io, peer: PeerId) {
        let bodies = &self.lines[peer as usize].bodies;
        io.peers[peer].asks.retain(|&key| !bodies.is_unwanted(key));
        let mut position = 0;
        while let Some(&(header, _)) = io.peers[peer].early.get(position) {
            if !bodies.is_unwanted(header.key) {
                position += 1;
            } else if let Some((_, parcel)) = io.peers[peer].early.remove(position) {
                io.discard(peer, parcel);
            }
        }
    }
}
