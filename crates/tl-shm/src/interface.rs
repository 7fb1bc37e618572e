//! The engine's interface: the choice of protocol, and rendezvous transfers on both sides.

use std::os::fd::RawFd;
use std::ptr;

use allhands_transport::{
    Header, Hints, InPlace, Lane, Link, MIN_PIECE, Payload, PeerState, Progress, ReadError, Rts, Sent, Sink,
    Staged, Transfer,
};

use crate::handshake::{Help, Outcome};
use crate::layout::CHUNK;
use crate::liveness::Standing;
use crate::rendezvous::{Loan, Offer};
use crate::transport::{Body, Transport};

/// A message is cut into about this many pieces, so that the receiver reads one while we write the next.
const PIECES: usize = 4;
/// Beyond this length, the buffers of an exchange crowd the ping-pong buffers out of a core's cache.
const EXCHANGE_LIMIT: usize = 128 << 10;
/// The most that one system call copies, so that other tasks and threads get their turn.
const COPY_PIECE: usize = 4 << 20;

/// A rendezvous that is under way.
#[derive(Clone, Copy)]
pub(crate) enum Open {
    Send(Link, Loan),
    Receive(Receive),
}

#[derive(Clone, Copy)]
pub(crate) struct Receive {
    link: Link,
    offer: Offer,
    /// The buffer's address, whose provenance is exposed.
    into: usize,
    done: usize,
    /// Where our part ends. If that is short of the message's end, the sender was asked to write the rest.
    until: usize,
}

impl Transport {
    /// Sets the smallest message that is sent by cross-memory attach. It starts as `usize::MAX`, which means never.
    pub fn set_single_copy_from(&mut self, len: usize) {
        self.single_copy_from = len.max(1);
    }

    /// Whether two copies through shared memory are faster than the kernel's one.
    fn prefers_eager(&self, link: Link, len: usize, hints: Hints) -> bool {
        let fits = hints.single_receiver && (!hints.busy || len <= EXCHANGE_LIMIT && !hints.oversubscribed);
        hints.read_in_place || fits && len.div_ceil(piece_size(len, hints)) <= self.shuttles(link)
    }

    /// Copies the next piece of our part, and then sees how the sender's part stands.
    fn advance_receive(&mut self, receive: &mut Receive) -> Progress {
        let Receive { link, offer, into, done, until } = *receive;
        let mut progress = Progress::Waiting;
        if done < until {
            let len = COPY_PIECE.min(until - done);
            let place = ptr::slice_from_raw_parts_mut(ptr::with_exposed_provenance_mut(into + done), len);
            // SAFETY: the place is part of the buffer, which is writable until the transfer has ended.
            if let Err(error) = unsafe { Self::read(self, link, &offer, done, place) } {
                return self.abandon_receive(receive, &error);
            }
            receive.done += len;
            progress = Progress::Advanced;
        }
        if receive.done == until && until < offer.size() {
            match self.settle(link, &offer) {
                Help::Writing => return progress,
                Help::Written => receive.done = offer.size(),
                Help::Declined => receive.until = offer.size(),
            }
        }
        if receive.done < offer.size() {
            return Progress::Advanced;
        }
        self.answer(link, &offer, true);
        Progress::Done
    }

    #[cold]
    fn abandon_receive(&mut self, receive: &Receive, error: &ReadError) -> Progress {
        match error {
            _ if !self.cancel_receive(receive) => Progress::Waiting,
            ReadError::Withdrawn => Progress::Withdrawn,
            ReadError::Denied(_) => {
                self.answer(receive.link, &receive.offer, false);
                Progress::UseEager
            }
        }
    }

    /// True once the sender can no longer write to the buffer.
    fn cancel_receive(&mut self, receive: &Receive) -> bool {
        receive.until == receive.offer.size() || Self::cancel(self, receive.link, &receive.offer)
    }

    /// Ends all transfers. This waits at most for the system call that a sender is in.
    pub(crate) fn cancel_all(&mut self) {
        for (key, _) in self.transfers.clone() {
            while !allhands_transport::Transport::cancel(self, Transfer(key)) {
                std::thread::yield_now();
            }
        }
    }
}

/// A receiver with nothing else to do should read one piece while we write the next.
#[inline]
fn piece_size(len: usize, hints: Hints) -> usize {
    if hints.busy || hints.oversubscribed {
        CHUNK
    } else {
        (len / PIECES).next_power_of_two().clamp(MIN_PIECE, CHUNK)
    }
}

impl allhands_transport::Transport for Transport {
    fn add_peer(&mut self, _peer: u32, address: &[u8]) -> Result<Link, String> {
        let address = bytemuck::try_pod_read_unaligned(address)
            .map_err(|_| format!("{} bytes are not a shared-memory address", address.len()))?;
        self.attach(&address).map_err(|error| error.to_string())
    }

    fn remove_peer(&mut self, link: Link) {
        self.detach(link);
    }

    fn peer_state(&mut self, link: Link) -> PeerState {
        let state = match self.standing(link) {
            Standing::Here => return PeerState::Up,
            Standing::Leaving => return PeerState::Closing,
            Standing::Left => PeerState::Closed,
            Standing::Dead => PeerState::Dead,
        };
        // A peer that we have removed may still read what we sent.
        if self.link(link).is_attached {
            self.forget(link);
        }
        state
    }

    #[inline]
    fn max_payload(&self) -> usize {
        CHUNK
    }

    #[inline]
    fn piece_size(&self, len: usize, hints: Hints) -> usize {
        piece_size(len, hints)
    }

    #[inline]
    fn try_send(&mut self, link: Link, lane: Lane, header: &Header, payload: &[u8]) -> Sent {
        if !Self::send(self, link, header, payload, None) {
            return Sent::Busy;
        }
        if lane == Lane::Service {
            self.ring(link);
        }
        Sent::Done
    }

    #[inline(always)]
    fn poll(&mut self, _sink: &mut impl Sink) -> bool {
        false
    }

    #[inline]
    fn wants_rendezvous(&mut self, link: Link, bytes: *const [u8], hints: Hints) -> bool {
        let from =
            if self.prefers_eager(link, bytes.len(), hints) { usize::MAX } else { self.single_copy_from };
        self.can_offer(link, bytes, from)
    }

    unsafe fn send_rendezvous(
        &mut self,
        link: Link,
        header: &Header,
        bytes: *const [u8],
        hints: Hints,
    ) -> Option<Transfer> {
        let loan = self.offer(link, header, bytes, hints.single_receiver && !hints.busy)?;
        Some(Transfer(self.transfers.insert(Open::Send(link, loan))))
    }

    unsafe fn receive_rendezvous(&mut self, link: Link, rts: Rts, into: *mut u8) -> Transfer {
        let (offer, half) = (Offer::from(rts), (rts.len / 2) & !63);
        let tail = ptr::slice_from_raw_parts_mut(into.wrapping_add(half), rts.len - half);
        // SAFETY: the tail is writable until the transfer ends, which first ends the cooperative copy.
        let cooperative = offer.is_helpful() && unsafe { self.invite(link, &offer, tail) };
        let until = if cooperative { half } else { rts.len };
        let receive = Receive { link, offer, into: into.expose_provenance(), done: 0, until };
        Transfer(self.transfers.insert(Open::Receive(receive)))
    }

    /// The rendezvous stays open until its sender cancels it.
    fn decline(&mut self, _rts: Rts) {}

    fn test(&mut self, Transfer(key): Transfer) -> Progress {
        let progress = match self.transfers[key] {
            Open::Send(link, loan) => match self.tend(link, loan) {
                Outcome::Open => Progress::Waiting,
                Outcome::Taken => Progress::Done,
                Outcome::Refused => Progress::UseEager,
            },
            Open::Receive(mut receive) => {
                let progress = self.advance_receive(&mut receive);
                self.transfers[key] = Open::Receive(receive);
                progress
            }
        };
        if !matches!(progress, Progress::Waiting | Progress::Advanced) {
            self.transfers.remove(key);
        }
        progress
    }

    fn cancel(&mut self, Transfer(key): Transfer) -> bool {
        let open = self.transfers[key];
        match open {
            Open::Send(link, loan) => self.withdraw(link, loan),
            Open::Receive(receive) if !self.cancel_receive(&receive) => return false,
            Open::Receive(_) => {}
        }
        self.transfers.remove(key);
        true
    }

    fn tick(&mut self) {
        self.tidy();
    }

    fn arm(&mut self, waiting: bool, descriptors: &mut impl Extend<RawFd>) -> bool {
        self.silence();
        descriptors.extend([self.descriptor()]);
        self.set_asleep(waiting) || !waiting
    }
}

impl InPlace for Transport {
    #[inline(always)]
    fn has_sent(&self, link: Link) -> bool {
        Self::has_sent(self, link)
    }

    #[inline(always)]
    fn look(&self, link: Link, polls: &mut u32, len: usize) -> bool {
        Self::look(self, link, polls, len)
    }

    #[inline(always)]
    fn peek(&self, link: Link) -> Option<(&Header, Payload<'_>)> {
        Some(match Self::peek(self, link)? {
            (header, Body::Bytes(bytes)) => (header, Payload::Eager(bytes)),
            (header, Body::Offer(offer)) => (header, Payload::Rendezvous(offer.into())),
        })
    }

    #[inline(always)]
    fn pop(&mut self, link: Link) {
        Self::pop(self, link);
    }

    #[inline(always)]
    fn send(&mut self, link: Link, header: &Header, payload: &[u8], staged: Option<&mut Staged>) -> bool {
        Self::send(self, link, header, payload, staged)
    }

    #[inline(always)]
    fn prefetch(&mut self) {
        self.prime();
    }

    fn read(&mut self, link: Link, rts: &Rts, offset: usize, into: &mut [u8]) -> Result<(), ReadError> {
        // SAFETY: a mutable slice is valid for writing.
        unsafe { Self::read(self, link, &Offer::from(*rts), offset, into) }
    }

    fn finish(&mut self, link: Link, rts: Rts, complete: bool) {
        self.answer(link, &rts.into(), complete);
    }

    fn announce_close(&mut self) {
        self.leave();
    }
}
