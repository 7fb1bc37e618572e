//! The server's decisions, with no sockets and no clock.
//!
//! A *session* is one channel's ranks from their joining to their leaving. Channel numbers recur, as when a
//! script runs two programs in turn, so a rank takes its seat in the oldest session where it has not yet sat.

use std::collections::{BTreeMap, HashMap};
use std::mem;
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::link::Frame;
use super::wire::{Fault, MAX_GATHERED, Message, Seat};
use crate::ranks;

/// How many failed sessions with nobody left in them are kept to tell latecomers what happened.
const MAX_DESERTED: usize = 256;

/// Identifies a connection.
pub type Peer = u64;

#[derive(Default)]
pub struct Hub {
    sessions: BTreeMap<u64, Session>,
    sessions_opened: u64,
    /// Each admitted connection's session and rank.
    members: HashMap<Peer, (u64, usize)>,
    /// Why no further session can succeed.
    doom: Option<String>,
    outgoing: Vec<(Peer, Frame)>,
}

struct Session {
    channel: u64,
    size: usize,
    /// The ranks that have joined, with their connections while they stay.
    seats: BTreeMap<usize, Option<Peer>>,
    /// The earliest deadline of the ranks, and the time-out that it came from.
    deadline: Option<(Instant, Duration)>,
    pieces: BTreeMap<usize, Vec<u8>>,
    failure: Option<Frame>,
}

impl Session {
    fn is_forming(&self) -> bool {
        self.seats.len() < self.size
    }

    fn peers(&self) -> impl Iterator<Item = Peer> {
        self.seats.values().flatten().copied()
    }

    fn pending_deadline(&self) -> Option<(Instant, Duration)> {
        self.deadline.filter(|_| self.is_forming() && self.failure.is_none())
    }

    fn announce(&self, message: &Message, outgoing: &mut Vec<(Peer, Frame)>) -> Frame {
        let frame = Arc::new(message.to_frame());
        outgoing.extend(self.peers().map(|peer| (peer, frame.clone())));
        frame
    }

    fn fail(&mut self, fault: Fault, text: String, outgoing: &mut Vec<(Peer, Frame)>) {
        if self.failure.is_none() {
            self.failure = Some(self.announce(&Message::Failed(fault, text), outgoing));
            self.pieces.clear();
        }
    }
}

impl Hub {
    /// Seats a connection that has proved itself.
    pub fn join(&mut self, peer: Peer, seat: Seat, now: Instant) {
        let (rank, size) = (seat.rank as usize, seat.size as usize);
        let id = self.session_for(seat);
        let session = self.sessions.entry(id).or_insert_with(|| Session {
            channel: seat.channel,
            size,
            seats: BTreeMap::new(),
            deadline: None,
            pieces: BTreeMap::new(),
            failure: None,
        });
        let outgoing = &mut self.outgoing;
        if let Some(doom) = &self.doom {
            session.fail(Fault::Lost, doom.clone(), outgoing);
        }
        let taken = session.seats.contains_key(&rank);
        if taken {
            let text = format!(
                "two processes claim to be rank {rank}; give each its own rank, and each job its own address"
            );
            session.fail(Fault::Mismatch, text, outgoing);
        } else if let Some((other, _)) = session.seats.first_key_value().filter(|_| size != session.size) {
            let text = format!(
                "rank {rank} expects {size} ranks and rank {other} expects {}; give all ranks the same size",
                session.size
            );
            session.fail(Fault::Mismatch, text, outgoing);
        }
        if !taken && rank < session.size {
            session.seats.insert(rank, Some(peer));
            self.members.insert(peer, (id, rank));
        }
        if let Some(failure) = &session.failure {
            return outgoing.push((peer, failure.clone()));
        }
        let deadline = now.checked_add(Duration::from_millis(seat.remaining_ms));
        let deadline = deadline.map(|at| (at, Duration::from_millis(seat.timeout_ms)));
        session.deadline = session.deadline.into_iter().chain(deadline).min();
        if rank == 0 {
            session.announce(&Message::Anchored, outgoing);
        } else if session.seats.contains_key(&0) {
            outgoing.push((peer, Arc::new(Message::Anchored.to_frame())));
        }
    }

    fn session_for(&mut self, seat: Seat) -> u64 {
        let open = self.sessions.iter().find(|(_, session)| {
            let been_there = session.failure.is_some() && session.seats.contains_key(&(seat.rank as usize));
            session.channel == seat.channel && session.is_forming() && !been_there
        });
        open.map(|(&id, _)| id).unwrap_or_else(|| {
            self.sessions_opened += 1;
            self.sessions_opened
        })
    }

    /// Takes a rank's part of the current allgather.
    pub fn piece(&mut self, peer: Peer, data: Vec<u8>) {
        let Some(&(id, rank)) = self.members.get(&peer) else { return };
        let Some(session) = self.sessions.get_mut(&id).filter(|s| s.failure.is_none()) else { return };
        let complaint = if session.pieces.contains_key(&rank) {
            Some(format!("rank {rank} started an out-of-band allgather before its last one ended"))
        } else if data.len().saturating_mul(session.size) > MAX_GATHERED {
            Some(format!("rank {rank} started an out-of-band allgather of over {MAX_GATHERED} bytes in all"))
        } else {
            let first = session.pieces.first_key_value();
            first.and_then(|(&other, piece)| ranks::unequal_lengths((other, piece.len()), (rank, data.len())))
        };
        if let Some(text) = complaint {
            return session.fail(Fault::Mismatch, text, &mut self.outgoing);
        }
        session.pieces.insert(rank, data);
        if session.pieces.len() == session.size {
            let pieces: Vec<_> = mem::take(&mut session.pieces).into_values().collect();
            session.announce(&Message::Gathered(pieces.concat()), &mut self.outgoing);
        }
    }

    /// Notes that a connection has ended.
    pub fn leave(&mut self, peer: Peer) {
        let Some((id, rank)) = self.members.remove(&peer) else { return };
        let Some(session) = self.sessions.get_mut(&id) else { return };
        session.seats.insert(rank, None);
        session.fail(Fault::Lost, ranks::left(rank), &mut self.outgoing);
        if session.peers().next().is_some() {
            return;
        }
        if !session.is_forming() {
            self.sessions.remove(&id);
        }
        let deserted = self.sessions.iter().rev().filter(|(_, session)| session.peers().next().is_none());
        if let Some(oldest) = deserted.map(|(&id, _)| id).nth(MAX_DESERTED) {
            self.sessions.remove(&oldest);
        }
    }

    /// Fails all sessions, present and future, because one of the job's ranks is gone for good.
    pub fn doom(&mut self, text: String) {
        let text = self.doom.get_or_insert(text);
        for session in self.sessions.values_mut() {
            session.fail(Fault::Lost, text.clone(), &mut self.outgoing);
        }
    }

    /// Fails the sessions that wait for ranks, because the server cannot take further connections.
    pub fn exhausted(&mut self, text: &str) {
        for session in self.sessions.values_mut().filter(|session| session.is_forming()) {
            session.fail(Fault::Exhausted, text.to_owned(), &mut self.outgoing);
        }
    }

    /// Fails the sessions whose ranks have not all come in time, and returns the next deadline.
    pub fn expire(&mut self, now: Instant) -> Option<Instant> {
        for session in self.sessions.values_mut() {
            if let Some((_, timeout)) = session.pending_deadline().filter(|&(at, _)| at <= now) {
                let missing = ranks::name_ranks((0..session.size).filter(|r| !session.seats.contains_key(r)));
                session.fail(Fault::Late, ranks::never_joined(&missing, timeout), &mut self.outgoing);
            }
        }
        self.sessions.values().filter_map(Session::pending_deadline).map(|(at, _)| at).min()
    }

    /// If `peer` is a rank 0, the other connections of its session.
    pub fn followers(&self, peer: Peer) -> impl Iterator<Item = Peer> {
        let led = self.members.get(&peer).filter(|(_, rank)| *rank == 0);
        let session = led.and_then(|(id, _)| self.sessions.get(id));
        session.into_iter().flat_map(Session::peers).filter(move |&other| other != peer)
    }

    /// The frames to send, in order.
    pub fn take_outgoing(&mut self) -> Vec<(Peer, Frame)> {
        mem::take(&mut self.outgoing)
    }
}
