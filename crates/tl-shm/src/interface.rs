//! The methods that every transport has, and the choice of protocol.

use std::os::fd::RawFd;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};

use allhands_transport::{
    Header, Hints, InPlace, Lane, Link, MIN_PIECE, PeerState, Progress, Rts, Sent, Sink, Transfer,
};

use crate::layout::{CHUNK, layout};
use crate::transfer::Open;
use crate::transport::Transport;

/// The smallest message that is read in place from a shared buffer, for which its sender has to wait.
const IN_PLACE_FROM: usize = 8 << 10;
/// A message is cut into about this many pieces, so that the receiver reads one while we write the next.
const PIECES: usize = 4;
/// The longest message that a busy sender passes through ping-pong buffers. With longer ones, the user's buffers evict
/// those from the core's cache.
const EXCHANGE_LIMIT: usize = 128 << 10;

impl Transport {
    /// Whether two copies through shared memory are faster than the kernel's one.
    fn prefers_eager(&self, link: Link, len: usize, hints: Hints) -> bool {
        let fits = hints.single_receiver && (!hints.busy || len <= EXCHANGE_LIMIT && !hints.oversubscribed);
        hints.read_in_place || fits && len.div_ceil(piece_size(len, hints)) <= self.ping_pong_buffers(link)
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

    fn connect(&mut self, link: Link) {
        let (our_id, peer) = self.link_mut(link);
        peer.find_outbox(our_id);
    }

    fn peer_state(&mut self, link: Link) -> PeerState {
        let state = self.state_of(link);
        // A peer that we have removed may still read what we sent.
        if matches!(state, PeerState::Closed | PeerState::Dead) && self.link(link).is_attached {
            self.release_chunks_and_buffers(link);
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
        if !self.send(link, header, payload, None) {
            return Sent::Busy;
        }
        if lane == Lane::Service {
            self.doorbell.ring(self.link(link).address.id);
        }
        Sent::Done
    }

    #[inline(always)]
    fn poll(&mut self, _sink: &mut impl Sink) -> bool {
        false
    }

    #[inline]
    fn wants_rendezvous(&mut self, link: Link, bytes: *const [u8], hints: Hints) -> bool {
        let len = bytes.len();
        let single_copy = len >= self.single_copy_from && !self.prefers_eager(link, len, hints);
        // A receiver that only copies is served faster by pieces, which two cores copy at once.
        let gains = single_copy || hints.read_in_place || hints.oversubscribed;
        let shared = gains && len >= IN_PLACE_FROM && self.buffers.locate(bytes).is_some();
        let (id, peer) = self.link_mut(link);
        (shared || single_copy && peer.reads_us(id)) && peer.rendezvous.has_room()
    }

    unsafe fn send_rendezvous(
        &mut self,
        link: Link,
        header: &Header,
        bytes: *const [u8],
        hints: Hints,
    ) -> Option<Transfer> {
        let rts = self.send_rts(link, header, bytes, hints.single_receiver && !hints.busy)?;
        Some(Transfer(self.transfers.insert(Open::Send(link, rts))))
    }

    unsafe fn receive_rendezvous(&mut self, link: Link, rts: Rts, into: *mut u8) -> Transfer {
        // SAFETY: the caller keeps the buffer writable until the transfer has ended or `self` is dropped, which
        // cancels it.
        let receive = unsafe { self.start_receive(link, rts.into(), into) };
        Transfer(self.transfers.insert(Open::Receive(receive)))
    }

    /// The rendezvous stays open until its sender cancels it.
    fn decline(&mut self, _rts: Rts) {}

    fn test(&mut self, Transfer(key): Transfer) -> Progress {
        let progress = match self.transfers[key] {
            Open::Send(link, rts) => self.advance_send(link, rts),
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
            Open::Send(link, rts) => self.withdraw(link, rts),
            Open::Receive(receive) if !self.cancel_receive(&receive) => return false,
            Open::Receive(_) => {}
        }
        self.transfers.remove(key);
        true
    }

    /// Unmaps the buffers that peers have dropped, and frees the removed links that peers are done with.
    fn tick(&mut self) {
        self.peer_buffers.remove_retired();
        self.free_detached();
    }

    /// While `waiting`, a flag makes peers ring our doorbell when they next send or make room. They may miss a flag
    /// that has only just been set.
    fn arm(&mut self, waiting: bool, descriptors: &mut impl Extend<RawFd>) -> bool {
        self.doorbell.drain();
        descriptors.extend([self.doorbell.descriptor()]);
        let asleep = &layout(&self.segment).control.asleep.0;
        if waiting {
            return asleep.swap(1, SeqCst) != 0;
        }
        if asleep.load(Relaxed) != 0 {
            asleep.store(0, Relaxed);
        }
        true
    }
}
