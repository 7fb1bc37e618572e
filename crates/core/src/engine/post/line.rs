//! The line to one peer: letters leave in order, as fast as the transport takes them.

use std::collections::VecDeque;
use std::slice;

use allhands_tl_shm::CHUNK;
use allhands_tl_ucp::{Lane, Sent};
use smallvec::SmallVec;

use super::Post;
use super::access::Awaited;
use super::body::Bodies;
use super::letter::{Kind, Letter, Promise, Refusal};
use super::operations::{Cause, Part};
use crate::engine::io::Io;
use crate::engine::peers::{OVERHEAD, PeerId, Route};
use crate::onesided::{Address, copy};

/// The most letters sent to one peer in one go, so that other work gets its turn.
const MOST_SENT: usize = 32;
/// The most letters to this rank itself that wait to be read.
const MOST_LOOPED: usize = 16;

/// A tagged or active message. The head, which is short, travels in the letter in any case.
#[derive(Clone, Copy)]
pub(super) struct Message {
    pub letter: Letter,
    pub head: *const [u8],
    pub data: *const [u8],
}

pub(super) enum Outgoing {
    /// A letter that owns its payload.
    Note(Letter, SmallVec<[u64; 4]>),
    Message(Part, Message),
    /// What is left of a put, and its last letter's kind. A put that is answered has no part here.
    Put {
        part: Option<Part>,
        letter: Letter,
        data: *const [u8],
    },
    /// What is left of the answer to a get.
    Read {
        from: Address,
        len: usize,
    },
}

#[derive(Default)]
pub(super) struct Line {
    pub outbox: VecDeque<Outgoing>,
    pub bodies: Bodies,
    /// What we have asked, in the order in which it will be answered.
    pub awaited: VecDeque<Awaited>,
    /// For each team, the first of this peer's implicit puts that we have refused since its last flush.
    pub refused: Vec<(u64, Refusal)>,
    /// The bytes of the sends that wait in copies of their own, and since when a send has waited for fewer.
    pub buffered: usize,
    pub full_since: Option<std::time::Instant>,
    /// Whether it is listed in [`Post::working`].
    working: bool,
}

/// # Safety
/// The bytes are valid, or there are none.
#[inline(always)]
unsafe fn view<'a>(bytes: *const [u8]) -> &'a [u8] {
    // SAFETY: the caller vouches for them.
    if bytes.is_empty() { &[] } else { unsafe { slice::from_raw_parts(bytes.cast(), bytes.len()) } }
}

impl Io {
    /// The longest payload of a letter.
    #[inline(always)]
    fn letter_size(&mut self, to: PeerId) -> usize {
        if matches!(self.peers[to].route, Route::Ucp(_)) { self.ucp().max_payload() } else { CHUNK }
    }

    /// False if the transport has no room now.
    #[inline(always)]
    pub(super) fn send_letter(&mut self, to: PeerId, letter: &Letter, payload: &[u8]) -> bool {
        let header = letter.encode();
        match self.peers[to].route {
            Route::Shm(link) => {
                let sent = self.shm().send(link, &header, payload, None);
                self.counts.shm_messages += u64::from(sent);
                sent
            }
            Route::Ucp(key) => {
                self.peers[to].contacted = true;
                let sent = self.ucp().send(key, Lane::Data, &header, payload) == Sent::Done;
                self.counts.ucp_messages += u64::from(sent);
                sent
            }
            Route::None => {
                let room = self.peers.letters.len() < MOST_LOOPED;
                if room {
                    self.peers.hear(to, &crate::wire::Header::read(&header), payload);
                }
                room
            }
        }
    }
}

impl Post {
    #[inline(always)]
    pub(super) fn line(&mut self, peer: PeerId) -> &mut Line {
        if self.lines.len() <= peer as usize {
            self.lines.resize_with(peer as usize + 1, Line::default);
        }
        &mut self.lines[peer as usize]
    }

    /// A line that is about to be given work.
    #[inline]
    pub(super) fn employ(&mut self, peer: PeerId) -> &mut Line {
        if !std::mem::replace(&mut self.line(peer).working, true) {
            self.working.push(peer);
        }
        &mut self.lines[peer as usize]
    }

    pub(super) fn note(&mut self, to: PeerId, letter: Letter, payload: &[u64]) {
        self.employ(to).outbox.push_back(Outgoing::Note(letter, SmallVec::from_slice(payload)));
    }

    /// Sends a message in one letter if it is short, nothing is ahead of it, and there is credit and room.
    ///
    /// # Safety
    /// Its bytes are valid.
    #[inline(always)]
    pub(super) unsafe fn send_at_once(&mut self, io: &mut Io, to: PeerId, message: &Message) -> bool {
        // SAFETY: the caller vouches for the bytes.
        self.line(to).outbox.is_empty()
            && is_short(io, to, message)
            && unsafe { self.send_short(io, to, message) }
    }

    /// The same for an implicit put, which needs no credit since the target keeps nothing.
    ///
    /// # Safety
    /// The bytes are valid.
    #[inline(always)]
    pub(super) unsafe fn put_at_once(
        &mut self,
        io: &mut Io,
        to: PeerId,
        letter: &Letter,
        data: *const [u8],
    ) -> bool {
        self.line(to).outbox.is_empty()
            && data.len() <= io.letter_size(to)
            // SAFETY: the caller vouches for the bytes.
            && io.send_letter(to, letter, unsafe { view(data) })
    }

    #[inline(always)]
    unsafe fn send_short(&mut self, io: &mut Io, to: PeerId, message: &Message) -> bool {
        // SAFETY: the caller vouches for the bytes.
        let (head, data) = unsafe { (view(message.head), view(message.data)) };
        let payload = if head.is_empty() { data } else { self.join(head, data) };
        let sent = io.send_letter(to, &message.letter, payload);
        if sent {
            io.peers[to].credit -= (payload.len() + OVERHEAD) as isize;
        }
        sent
    }

    fn join(&mut self, first: &[u8], second: &[u8]) -> &[u8] {
        self.staging.clear();
        self.staging.extend_from_slice(first);
        self.staging.extend_from_slice(second);
        &self.staging
    }

    /// Gives each line that has work a turn. Returns whether anything happened.
    pub(super) fn work(&mut self, io: &mut Io) -> bool {
        let (mut moved, mut position) = (false, 0);
        if io.is_shut {
            self.working.clear();
        }
        while let Some(&peer) = self.working.get(position) {
            moved |= self.write(io, peer);
            if !self.lines[peer as usize].bodies.is_still() {
                moved |= self.move_bodies(io, peer);
            }
            let line = &mut self.lines[peer as usize];
            line.working = !(line.outbox.is_empty() && line.bodies.is_still());
            match line.working {
                true => position += 1,
                false => drop(self.working.swap_remove(position)),
            }
        }
        moved
    }

    fn write(&mut self, io: &mut Io, to: PeerId) -> bool {
        for count in 0..MOST_SENT {
            let Some(mut next) = self.lines[to as usize].outbox.pop_front() else { return count > 0 };
            // SAFETY: an operation's bytes stay valid while a part of it is in the outbox or awaits an answer.
            let finished = unsafe { self.write_letter(io, to, &mut next) };
            if finished != Some(true) {
                self.lines[to as usize].outbox.push_front(next);
            }
            if finished.is_none() {
                return count > 0;
            }
        }
        true
    }

    /// Sends one letter, and says whether it was the last. `None` if there is no room.
    unsafe fn write_letter(&mut self, io: &mut Io, to: PeerId, outgoing: &mut Outgoing) -> Option<bool> {
        match outgoing {
            Outgoing::Note(letter, payload) => {
                io.send_letter(to, letter, bytemuck::cast_slice(payload)).then_some(true)
            }
            Outgoing::Message(part, message) if is_short(io, to, message) => {
                // SAFETY: the caller vouches for the bytes.
                unsafe { self.send_short(io, to, message) }.then(|| self.operations.end(*part, Ok(())))?;
                Some(true)
            }
            Outgoing::Message(part, message) => {
                let promise: Promise = self.lines[to as usize].bodies.promise(io, to, message.data.len());
                // SAFETY: as above.
                let payload = self.join(bytemuck::bytes_of(&promise), unsafe { view(message.head) });
                io.send_letter(to, &Letter { long: true, ..message.letter }, payload).then_some(())?;
                self.lines[to as usize].bodies.promised(to, *part, promise, message.data);
                Some(true)
            }
            Outgoing::Put { part, letter, data } => {
                // SAFETY: as above.
                let all = unsafe { view(*data) };
                let (piece, rest) = all.split_at(all.len().min(io.letter_size(to)));
                let kind = if rest.is_empty() { letter.kind } else { Kind::Piece };
                io.send_letter(to, &Letter { kind, ..*letter }, piece).then_some(())?;
                letter.value += piece.len();
                *data = rest;
                if let Some(part) = part.filter(|_| rest.is_empty()) {
                    self.operations.end(part, Ok(()));
                }
                Some(rest.is_empty())
            }
            Outgoing::Read { from, len } => {
                let piece = io.letter_size(to).min(*len);
                let place = match self.regions.find(*from, *len) {
                    Ok(place) => place,
                    Err(why) => {
                        return io
                            .send_letter(to, &Letter::new(Kind::Answer, 0, why as u32), &[])
                            .then_some(true);
                    }
                };
                self.staging.resize(self.staging.len().max(piece), 0);
                // SAFETY: the region holds the range, and the staging buffer the piece.
                unsafe { copy(place, self.staging.as_mut_ptr(), piece) };
                let letter = Letter { value: *len - piece, ..Letter::new(Kind::Answer, 0, 0) };
                io.send_letter(to, &letter, &self.staging[..piece]).then_some(())?;
                (from.offset, *len) = (from.offset + piece, *len - piece);
                Some(*len == 0)
            }
        }
    }

    /// Ends the parts in a line's outbox, and those that await an answer, for which `doom` has a cause.
    pub(super) fn cancel_letters(
        &mut self,
        peer: PeerId,
        doom: &mut impl FnMut(Part, bool) -> Option<Cause>,
    ) {
        let (line, operations) = (&mut self.lines[peer as usize], &mut self.operations);
        let mut end =
            |part, answered| doom(part, answered).map(|cause| operations.end(part, Err(cause))).is_some();
        // The answered puts in the outbox are the last of those that are awaited.
        let mut puts = line.outbox.iter_mut().rev().filter_map(|outgoing| match outgoing {
            Outgoing::Put { part: None, data, .. } => Some(data),
            _ => None,
        });
        for awaited in line.awaited.iter_mut().rev() {
            let data = awaited.is_put().then(|| puts.next()).flatten();
            // The question is still asked, though with no bytes, so that answers keep their order.
            if awaited.part.take_if(|part| end(*part, true)).is_some()
                && let Some(data) = data
            {
                *data = &[];
            }
        }
        line.outbox.retain(|outgoing| match *outgoing {
            Outgoing::Message(part, _) | Outgoing::Put { part: Some(part), .. } => !end(part, false),
            _ => true,
        });
    }
}

/// Whether a message may go in one letter now.
#[inline(always)]
pub(super) fn is_short(io: &mut Io, to: PeerId, message: &Message) -> bool {
    io.peers[to].credit > 0 && message.head.len() + message.data.len() <= io.letter_size(to)
}
