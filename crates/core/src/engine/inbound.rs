//! A receive or a reduction: it takes its messages one after another, straight out of the transport.

use std::ops::Range;
use std::ptr;

use allhands_algorithms::{Link, Operand, Rank};
use allhands_tl_shm::{self as shm, Body, Help, LinkId, ReadError};
use allhands_tl_ucp::{self as ucp, Transfer};

use super::io::{Io, Scratch};
use super::peers::{Parcel, PeerId, Route};
use super::run::{Fault, Job, Segment, Step};
use crate::faults;
use crate::wire::{Header, Key};

/// The most that one system call copies, so that other tasks and threads get their turn.
const COPY_PIECE: usize = 4 << 20;
/// The most that is read before it is reduced. It should still be in the cache then.
const REDUCE_PIECE: usize = 128 << 10;

/// What becomes of a message's bytes.
#[derive(Clone, Copy)]
enum Mode {
    Copy,
    /// They are the right operand, after these values.
    After(*const u8),
    /// They are the left operand, before these values.
    Before(*const u8),
}

enum State {
    /// It waits for a piece or an offer.
    Waiting,
    /// It copies from a local sender, up to `until`. If that is short of the end, the sender was invited.
    Reading {
        link: LinkId,
        offer: shm::Offer,
        until: usize,
    },
    /// UCX writes the message, to `staging` if it is to be reduced.
    Fetching {
        transfer: Transfer,
        staging: Option<Scratch>,
    },
    /// What came is of no use. The team's failure, which is on its way, ends the wait.
    Void,
    Arrived,
}

pub(super) struct Inbound {
    pub rank: Rank,
    pub peer: PeerId,
    key: Key,
    into: *mut u8,
    len: usize,
    pub done: usize,
    mode: Mode,
    state: State,
    /// The peer's count of early messages when we last searched them.
    searched: u64,
    /// The operands after the current one.
    rest: Range<u32>,
    /// Whether the result is written past the cache.
    pub streams: bool,
}

/// Does what [`Inbound::put`] does, past the cache.
///
/// # Safety
/// `into`, and the other operand from `done` on, are as long as the piece.
#[inline(never)]
unsafe fn stream(job: &Job, mode: Mode, done: usize, piece: &[u8], into: *mut u8) -> Step<()> {
    let (left, right) = match mode {
        Mode::Copy => {
            // SAFETY: the caller vouches for the length, and the piece is not in the caller's buffers.
            unsafe { allhands_kernels::copy_past_cache(into, piece.as_ptr(), piece.len()) };
            return Ok(());
        }
        Mode::After(left) => (left.wrapping_add(done), piece.as_ptr()),
        Mode::Before(right) => (piece.as_ptr(), right.wrapping_add(done)),
    };
    // SAFETY: the caller vouches for the lengths.
    unsafe {
        match job.plan.kernel.filter(|_| job.plan.workers.is_none()) {
            Some(kernel) => kernel.combine_past_cache(into, left, right, piece.len()),
            None => job.combine(into, left, right, piece.len())?,
        }
    }
    Ok(())
}

impl Inbound {
    #[inline(always)]
    fn new(into: *mut u8, len: usize, rest: Range<u32>) -> Self {
        let (key, mode, state) = (Key::default(), Mode::Copy, State::Arrived);
        Self { rank: 0, peer: 0, key, into, len, done: 0, mode, state, searched: 0, rest, streams: false }
    }

    /// # Safety
    /// `into` is ours to write until `advance` or `stop` returns true.
    #[inline(always)]
    pub unsafe fn receive(job: &Job, segment: &Segment, into: *mut u8, len: usize, from: Link) -> Self {
        let mut inbound = Self::new(into, len, 0..0);
        inbound.expect(job, segment, from, Mode::Copy);
        inbound
    }

    /// # Safety
    /// As for `receive`, and the local operands stay valid as long.
    #[inline(always)]
    pub unsafe fn reduce(
        job: &Job,
        segment: &Segment,
        into: *mut u8,
        len: usize,
        operands: Range<u32>,
    ) -> Step<Self> {
        let all = &segment.plan(job).operands;
        let first = operands.start as usize;
        let mut inbound = Self::new(into, len, operands.start + 2..operands.end);
        match (all[first], all[first + 1]) {
            (Operand::Local(left), Operand::Local(right)) => {
                // SAFETY: the caller vouches for all three, and the plan for how they may overlap.
                unsafe { job.combine(into, segment.at(left), segment.at(right), len) }?;
            }
            (Operand::Local(left), Operand::Remote(from)) => {
                inbound.expect(job, segment, from, Mode::After(segment.at(left)))
            }
            (Operand::Remote(from), Operand::Local(right)) => {
                inbound.expect(job, segment, from, Mode::Before(segment.at(right)))
            }
            (Operand::Remote(from), Operand::Remote(_)) => {
                inbound.rest.start -= 1;
                inbound.expect(job, segment, from, Mode::Copy);
            }
        }
        Ok(inbound)
    }

    #[inline(always)]
    fn expect(&mut self, job: &Job, segment: &Segment, from: Link, mode: Mode) {
        (self.rank, self.peer, self.key) = (from.rank, job.peer(from.rank), segment.key(job, from));
        (self.done, self.mode, self.state, self.searched) = (0, mode, State::Waiting, 0);
    }

    /// Whether UCX has the message, and will end it in one way or the other.
    pub fn is_transferring(&self) -> bool {
        matches!(self.state, State::Fetching { .. })
    }

    /// Takes what has come. True once the result is whole.
    #[inline(always)]
    pub fn advance(&mut self, io: &mut Io, job: &Job, segment: &Segment) -> Step<bool> {
        loop {
            if matches!(self.state, State::Waiting) {
                self.collect(io, job)?;
            }
            match self.state {
                State::Arrived => {}
                State::Waiting | State::Void if io.peers[self.peer].gone.is_some() => {
                    return Err(Fault::gone(self.rank));
                }
                State::Waiting | State::Void => return Ok(false),
                State::Reading { .. } | State::Fetching { .. } => {
                    if !self.borrow(io, job)? {
                        return Ok(false);
                    }
                }
            }
            let Some(next) = self.rest.next() else { return Ok(true) };
            match segment.plan(job).operands[next as usize] {
                Operand::Remote(from) => self.expect(job, segment, from, Mode::After(self.into)),
                Operand::Local(right) => {
                    // SAFETY: `reduce`'s caller vouches for both, and the plan keeps them apart.
                    unsafe { job.combine(self.into, self.into, segment.at(right), self.len) }?
                }
            }
        }
    }

    /// Takes the pieces that came early, and then those in a local peer's queue.
    #[inline(always)]
    fn collect(&mut self, io: &mut Io, job: &Job) -> Step<()> {
        let peer = &io.peers[self.peer];
        let route = peer.route;
        if std::mem::replace(&mut self.searched, peer.arrivals) != peer.arrivals && !peer.early.is_empty() {
            self.collect_early(io, job)?;
        }
        while let (Route::Shm(link), State::Waiting, Some(shm)) = (route, &self.state, &mut io.shm)
            && let Some((header, body)) = shm.peek(link)
        {
            let header = Header::read(header);
            match body {
                Body::Bytes(payload) if self.is_next(job, &header, payload) => {
                    self.put(job, payload)?;
                    io.peers.consumed(self.peer, payload.len());
                    shm.pop(link);
                }
                Body::Bytes(payload) if !header.is_data() && !header.is_letter() => {
                    io.peers.hear(self.peer, &header, payload);
                    shm.pop(link);
                    continue;
                }
                Body::Offer(offer) if self.is_next(job, &header, &[]) && offer.size() == self.len => {
                    shm.pop(link);
                    self.start_reading(shm, link, offer);
                }
                _ => {
                    io.obstruct(self.peer);
                    break;
                }
            }
            io.moved = true;
        }
        io.peers.grant(self.peer, self.key);
        Ok(())
    }

    fn collect_early(&mut self, io: &mut Io, job: &Job) -> Step<()> {
        let mut from = 0;
        while let (State::Waiting, early) = (&self.state, &mut io.peers[self.peer].early)
            && let Some(skipped) = early.range(from..).position(|(header, _)| { header.key } == self.key)
        {
            from += skipped;
            let (header, parcel) = early.remove(from).expect("it was just found");
            io.moved = true;
            match (parcel, io.peers[self.peer].route) {
                (Parcel::Bytes(bytes), _) if self.is_next(job, &header, &bytes) => {
                    let put = self.put(job, &bytes);
                    io.peers.recycle(self.peer, bytes);
                    put?;
                }
                (Parcel::ShmOffer(offer), Route::Shm(link))
                    if self.is_next(job, &header, &[]) && offer.size() == self.len =>
                {
                    self.start_reading(io.shm(), link, offer);
                }
                (Parcel::UcpOffer(offer), _)
                    if self.is_next(job, &header, &[]) && offer.len() == self.len =>
                {
                    self.start_fetching(io, offer);
                }
                (parcel, _) => {
                    io.discard(self.peer, parcel);
                    self.state = State::Void;
                    if header.signature == job.plan.signature {
                        let sent = self.done + header.remaining();
                        return Err(Box::new(Fault::Length { rank: self.rank, sent, expected: self.len }));
                    }
                    io.peers.strays.push((self.peer, self.key));
                }
            }
        }
        Ok(())
    }

    /// Whether this is the piece that we wait for, from the same call, and it fits.
    #[inline(always)]
    fn is_next(&self, job: &Job, header: &Header, payload: &[u8]) -> bool {
        let remaining = self.len - self.done;
        ({ header.key } == self.key)
            && header.is_data()
            && header.signature == job.plan.signature
            && header.remaining() == remaining
            && payload.len() <= remaining
    }

    /// Takes a piece inside a UCX callback, if it is the next and no earlier message could come before it.
    pub fn deliver(
        &mut self,
        job: &Job,
        from: PeerId,
        arrivals: u64,
        header: &Header,
        payload: &[u8],
    ) -> bool {
        self.peer == from
            && matches!(self.state, State::Waiting)
            && self.searched == arrivals
            && (job.user.is_none() || matches!(self.mode, Mode::Copy))
            && self.is_next(job, header, payload)
            && self.put(job, payload).is_ok()
    }

    /// Copies or reduces the next bytes of the message.
    #[inline(always)]
    fn put(&mut self, job: &Job, piece: &[u8]) -> Step<()> {
        let (done, len) = (self.done, piece.len());
        assert!(len <= self.len - done);
        let into = self.into.wrapping_add(done);
        // SAFETY: the piece fits in what the constructor's caller vouched for, and lies in memory of the
        // transport's or the engine's own.
        unsafe {
            match self.mode {
                _ if len == 0 => {}
                mode if self.streams && self.rest.is_empty() => stream(job, mode, done, piece, into)?,
                Mode::Copy => ptr::copy_nonoverlapping(piece.as_ptr(), into, len),
                Mode::After(left) => job.combine(into, left.add(done), piece.as_ptr(), len)?,
                Mode::Before(right) => job.combine(into, piece.as_ptr(), right.add(done), len)?,
            }
        }
        self.done += len;
        faults::reach("piece taken");
        if self.done == self.len {
            self.state = State::Arrived;
        }
        Ok(())
    }

    fn start_reading(&mut self, shm: &mut shm::Transport, link: LinkId, offer: shm::Offer) {
        let half = (self.len / 2) & !63;
        let tail = ptr::slice_from_raw_parts_mut(self.into.wrapping_add(half), self.len - half);
        // SAFETY: the tail is ours to write, and we settle or cancel the invitation before we end.
        let shared = offer.is_helpful()
            && matches!(self.mode, Mode::Copy)
            && unsafe { shm.invite(link, &offer, tail) };
        self.state = State::Reading { link, offer, until: if shared { half } else { self.len } };
    }

    fn start_fetching(&mut self, io: &mut Io, offer: ucp::Offer) {
        let mut staging = (!matches!(self.mode, Mode::Copy)).then(|| io.take_scratch(self.len));
        let into = staging.as_mut().map_or(self.into, Scratch::as_mut_ptr);
        // SAFETY: either place holds the offer's length, and stays ours until the transfer has ended.
        self.state = State::Fetching { transfer: unsafe { io.ucp().fetch(offer, into) }, staging };
    }

    /// Advances a message that its sender has lent. True once it has arrived.
    fn borrow(&mut self, io: &mut Io, job: &Job) -> Step<bool> {
        faults::reach("buffer borrowed");
        match &mut self.state {
            &mut State::Reading { link, offer, until } => self.read(io, job, link, offer, until)?,
            State::Fetching { transfer, staging } => {
                let Some(result) = io.ucp().test(*transfer) else { return Ok(false) };
                let staging = staging.take();
                (self.state, io.moved) = (State::Arrived, true);
                result.map_err(|cause| Fault::broken(self.rank, cause))?;
                if let Some(mut staging) = staging {
                    // SAFETY: UCX has filled this much of it, and has let go.
                    self.put(job, unsafe { std::slice::from_raw_parts(staging.as_mut_ptr(), self.len) })?;
                    io.return_scratch(staging);
                }
            }
            _ => {}
        }
        Ok(matches!(self.state, State::Arrived))
    }

    fn read(&mut self, io: &mut Io, job: &Job, link: LinkId, offer: shm::Offer, until: usize) -> Step<()> {
        if self.done < until {
            let copying = matches!(self.mode, Mode::Copy);
            let piece = REDUCE_PIECE * if job.plan.workers.is_some() { 8 } else { 1 };
            let most = if copying { COPY_PIECE } else { piece - piece % job.plan.grain };
            let len = most.min(until - self.done);
            if !copying {
                io.bounce.grow_to(piece);
            }
            let place = if copying { self.into.wrapping_add(self.done) } else { io.bounce.as_mut_ptr() };
            let place = ptr::slice_from_raw_parts_mut(place, len);
            // SAFETY: the place is part of the result, or fits in the bounce buffer.
            match unsafe { io.shm().read(link, &offer, self.done, place) } {
                Ok(()) if copying => self.done += len,
                // SAFETY: the kernel has just filled it.
                Ok(()) => self.put(job, unsafe { &*place })?,
                Err(error) => return self.give_up_reading(io, link, offer, error),
            }
            io.moved = true;
        }
        if self.done == until && until < self.len {
            match io.shm().settle(link, &offer) {
                Help::Writing if io.peers[self.peer].gone.is_some() => return Err(Fault::gone(self.rank)),
                Help::Writing => return Ok(()),
                Help::Written => self.done = self.len,
                Help::Declined => self.state = State::Reading { link, offer, until: self.len },
            }
            io.moved = true;
        }
        if self.done == self.len {
            io.shm().answer(link, &offer, true);
            self.state = State::Arrived;
        }
        Ok(())
    }

    #[cold]
    fn give_up_reading(
        &mut self,
        io: &mut Io,
        link: LinkId,
        offer: shm::Offer,
        error: ReadError,
    ) -> Step<()> {
        if !self.stop(io) {
            return Ok(());
        }
        match error {
            ReadError::Withdrawn => {}
            // Copies can be repeated, and a reduction has not begun: the sender may start over, in pieces.
            ReadError::Denied(_) if self.done == 0 || matches!(self.mode, Mode::Copy) => {
                io.shm().answer(link, &offer, false);
                (self.done, self.state) = (0, State::Waiting);
            }
            ReadError::Denied(cause) => return Err(Box::new(Fault::Unreadable { rank: self.rank, cause })),
        }
        Ok(())
    }

    /// Gives up. True once nothing can write to the result; until then, call it again.
    pub fn stop(&mut self, io: &mut Io) -> bool {
        match self.state {
            State::Reading { link, offer, until } if until < self.len && !io.shm().cancel(link, &offer) => {
                return false;
            }
            State::Fetching { transfer, .. } if io.ucp().test(transfer).is_none() => {
                io.ucp().cancel(transfer);
                return false;
            }
            _ => self.state = State::Void,
        }
        true
    }
}
