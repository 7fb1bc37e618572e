//! The server's decisions, with no sockets and no clock.
//!
//! A *session* is one channel's ranks from their joining to their leaving. Channel numbers recur, as when a
//! script runs two programs in turn, so a rank takes its slot in the oldest session that it has not yet joined.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::mem;
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::link::Frame;
use super::terms;
use super::wire::{Fault, LAUNCHERS, Loss, MAX_GATHERED, Message, Slot};
use crate::ranks::{self, Terms};

/// How many failed sessions with nobody left in them are kept to tell late ranks what happened.
const MAX_EMPTY: usize = 256;

/// Identifies a connection.
pub type Peer = u64;

/// What ranks have reported about each other. Each map goes from a rank to those that it has lost.
#[derive(Clone, Default)]
pub struct Losses {
    /// Those whose death or departure failed one of its operations.
    pub failed: BTreeMap<usize, BTreeSet<usize>>,
    /// Those that its shrinks have left out, since all ranks last took part in an allgather.
    pub excluded: BTreeMap<usize, BTreeSet<usize>>,
}

#[derive(Default)]
pub struct Sessions {
    losses: Losses,
    by_id: BTreeMap<u64, Session>,
    opened: u64,
    /// Each admitted connection's session and rank.
    members: HashMap<Peer, (u64, usize)>,
    /// Why no further session can succeed.
    job_failure: Option<String>,
    outgoing: Vec<(Peer, Frame)>,
}

struct Session {
    channel: u64,
    size: usize,
    /// The ranks that have joined, with their connections while they stay.
    slots: BTreeMap<usize, Option<Peer>>,
    /// The earliest deadline of the ranks, and the time-out that it came from.
    deadline: Option<(Instant, Duration)>,
    pieces: BTreeMap<usize, Vec<u8>>,
    failure: Option<Frame>,
    /// Whether these are launchers that have finished their allgather. They go on whoever fails.
    relays: bool,
}

impl Session {
    fn is_forming(&self) -> bool {
        self.slots.len() < self.size
    }

    fn peers(&self) -> impl Iterator<Item = Peer> {
        self.slots.values().flatten().copied()
    }

    fn pending_deadline(&self) -> Option<(Instant, Duration)> {
        self.deadline.filter(|_| self.is_forming() && self.failure.is_none())
    }

    fn broadcast(&self, message: &Message, outgoing: &mut Vec<(Peer, Frame)>) -> Frame {
        let frame = Arc::new(message.to_frame());
        outgoing.extend(self.peers().map(|peer| (peer, frame.clone())));
        frame
    }

    fn fail(&mut self, fault: Fault, text: String, outgoing: &mut Vec<(Peer, Frame)>) {
        if self.failure.is_none() && !self.relays {
            self.failure = Some(self.broadcast(&Message::Failed(fault, text), outgoing));
            self.pieces.clear();
        }
    }
}

impl Sessions {
    /// Adds an authenticated connection to its session.
    pub fn join(&mut self, peer: Peer, slot: Slot, now: Instant) {
        let (rank, size) = (slot.rank as usize, slot.size as usize);
        let id = self.session_for(slot);
        let session = self.by_id.entry(id).or_insert_with(|| Session {
            channel: slot.channel,
            size,
            slots: BTreeMap::new(),
            deadline: None,
            pieces: BTreeMap::new(),
            failure: None,
            relays: false,
        });
        let outgoing = &mut self.outgoing;
        if let Some(job_failure) = &self.job_failure {
            session.fail(Fault::Lost, job_failure.clone(), outgoing);
        }
        let Terms { member, index, size: size_name, .. } = terms(slot.channel);
        let taken = session.slots.contains_key(&rank);
        if taken {
            let text = format!(
                "two processes claim to be {member} {rank}; give each its own {index}, and each job its own address"
            );
            session.fail(Fault::Mismatch, text, outgoing);
        } else if let Some((other, _)) = session.slots.first_key_value().filter(|_| size != session.size) {
            let text = format!(
                "{member} {rank} expects {size} {member}s and {member} {other} expects {}; give all {member}s the \
                 same {size_name}",
                session.size
            );
            session.fail(Fault::Mismatch, text, outgoing);
        }
        if !taken && rank < session.size {
            session.slots.insert(rank, Some(peer));
            self.members.insert(peer, (id, rank));
        }
        if let Some(failure) = &session.failure {
            return outgoing.push((peer, failure.clone()));
        }
        let deadline = now.checked_add(Duration::from_millis(slot.remaining_ms));
        let deadline = deadline.map(|at| (at, Duration::from_millis(slot.timeout_ms)));
        session.deadline = session.deadline.into_iter().chain(deadline).min();
        if rank == 0 {
            session.broadcast(&Message::RootJoined, outgoing);
        } else if session.slots.contains_key(&0) {
            outgoing.push((peer, Arc::new(Message::RootJoined.to_frame())));
        }
    }

    fn session_for(&mut self, slot: Slot) -> u64 {
        let open = self.by_id.iter().find(|(_, session)| {
            let joined_before =
                session.failure.is_some() && session.slots.contains_key(&(slot.rank as usize));
            session.channel == slot.channel && session.is_forming() && !joined_before
        });
        open.map(|(&id, _)| id).unwrap_or_else(|| {
            self.opened += 1;
            self.opened
        })
    }

    /// Takes a rank's part of the current allgather. After the last, returns the result and who is to get it.
    pub fn piece(&mut self, peer: Peer, data: Vec<u8>) -> Option<(Frame, Vec<Peer>)> {
        let &(id, rank) = self.members.get(&peer)?;
        let session = self.by_id.get_mut(&id).filter(|session| session.failure.is_none())?;
        let mismatch = if session.pieces.contains_key(&rank) {
            Some(format!("rank {rank} started an out-of-band allgather before its last one ended"))
        } else if data.len().saturating_mul(session.size) > MAX_GATHERED {
            Some(format!("rank {rank} started an out-of-band allgather of over {MAX_GATHERED} bytes in all"))
        } else {
            let first = session.pieces.first_key_value();
            first.and_then(|(&other, piece)| ranks::unequal_lengths((other, piece.len()), (rank, data.len())))
        };
        if let Some(text) = mismatch {
            session.fail(Fault::Mismatch, text, &mut self.outgoing);
            return None;
        }
        session.pieces.insert(rank, data);
        if session.pieces.len() < session.size {
            return None;
        }
        session.relays = session.channel == LAUNCHERS;
        self.losses.excluded.clear();
        let pieces: Vec<_> = mem::take(&mut session.pieces).into_values().collect();
        Some((Arc::new(Message::Gathered(pieces.concat()).to_frame()), session.peers().collect()))
    }

    /// Notes that the rank at `peer` has lost `ranks`.
    pub fn report(&mut self, peer: Peer, loss: Loss, ranks: &[u32]) {
        let Some(&(id, reporter)) = self.members.get(&peer) else { return };
        let size = self.by_id.get(&id).map_or(0, |session| session.size);
        let reports = match loss {
            Loss::Failed => &mut self.losses.failed,
            Loss::Excluded => &mut self.losses.excluded,
        };
        let others = ranks.iter().map(|&rank| rank as usize).filter(|&rank| rank < size && rank != reporter);
        reports.entry(reporter).or_default().extend(others);
    }

    /// Passes a message about the launcher at `peer` to host 0's.
    pub fn relay_to_root(&mut self, peer: Peer, message: &Message) {
        let session = self.members.get(&peer).and_then(|(id, _)| self.by_id.get(id));
        let root = session.filter(|session| session.relays).and_then(|session| *session.slots.get(&0)?);
        self.outgoing.extend(root.map(|root| (root, Arc::new(message.to_frame()))));
    }

    /// Sends a message to the launchers of all hosts but host 0.
    pub fn relay_from_root(&mut self, message: &Message) {
        let frame = Arc::new(message.to_frame());
        for session in self.by_id.values().filter(|session| session.relays) {
            self.outgoing
                .extend(session.slots.range(1..).filter_map(|(_, &peer)| Some((peer?, frame.clone()))));
        }
    }

    pub fn losses(&self) -> &Losses {
        &self.losses
    }

    /// Notes that a connection has ended.
    pub fn leave(&mut self, peer: Peer) {
        let Some(&(id, rank)) = self.members.get(&peer) else { return };
        self.relay_to_root(peer, &Message::Left(rank as u32));
        self.members.remove(&peer);
        let Some(session) = self.by_id.get_mut(&id) else { return };
        session.slots.insert(rank, None);
        session.fail(Fault::Lost, ranks::left(terms(session.channel), rank), &mut self.outgoing);
        if session.peers().next().is_some() {
            return;
        }
        if !session.is_forming() {
            self.by_id.remove(&id);
        }
        let empty = self.by_id.iter().rev().filter(|(_, session)| session.peers().next().is_none());
        if let Some(oldest) = empty.map(|(&id, _)| id).nth(MAX_EMPTY) {
            self.by_id.remove(&oldest);
        }
    }

    /// Fails all sessions, present and future, because one of the job's ranks is gone for good.
    pub fn fail_all(&mut self, text: String) {
        let text = self.job_failure.get_or_insert(text);
        for session in self.by_id.values_mut() {
            session.fail(Fault::Lost, text.clone(), &mut self.outgoing);
        }
    }

    /// Fails the sessions that wait for ranks, because the server cannot take further connections.
    pub fn exhausted(&mut self, text: &str) {
        for session in self.by_id.values_mut().filter(|session| session.is_forming()) {
            session.fail(Fault::Exhausted, text.to_owned(), &mut self.outgoing);
        }
    }

    /// Fails the sessions whose ranks have not all come in time, and returns the next deadline.
    pub fn expire(&mut self, now: Instant) -> Option<Instant> {
        for session in self.by_id.values_mut() {
            if let Some((_, timeout)) = session.pending_deadline().filter(|&(at, _)| at <= now) {
                let missing = (0..session.size).filter(|rank| !session.slots.contains_key(rank));
                let terms = terms(session.channel);
                let text = ranks::never_joined(terms, &ranks::name_members(terms, missing), timeout);
                session.fail(Fault::Late, text, &mut self.outgoing);
            }
        }
        self.by_id.values().filter_map(Session::pending_deadline).map(|(at, _)| at).min()
    }

    /// If `peer` is a rank 0, the other connections of its session.
    pub fn other_members(&self, peer: Peer) -> impl Iterator<Item = Peer> {
        let root = self.members.get(&peer).filter(|(_, rank)| *rank == 0);
        let session = root.and_then(|(id, _)| self.by_id.get(id));
        session.into_iter().flat_map(Session::peers).filter(move |&other| other != peer)
    }

    /// The frames to send, in order.
    pub fn take_outgoing(&mut self) -> Vec<(Peer, Frame)> {
        mem::take(&mut self.outgoing)
    }
}
