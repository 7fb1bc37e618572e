//! Rendezvous transfers that are under way, and the steps in which one is received.

use std::ptr;

use allhands_transport::{Link, Progress, ReadError};

use crate::handshake::CopyState;
use crate::rendezvous::Descriptor;
use crate::transport::Transport;

/// The most that one system call copies, so that other tasks and threads get their turn.
const COPY_PIECE: usize = 4 << 20;

/// A rendezvous that is under way.
#[derive(Clone, Copy)]
pub(crate) enum Open {
    Send(Link, Descriptor),
    Receive(Receive),
}

#[derive(Clone, Copy)]
pub(crate) struct Receive {
    link: Link,
    rts: Descriptor,
    /// The buffer's address, whose provenance is exposed.
    into: usize,
    done: usize,
    /// Where our part ends. If that is short of the message's end, the sender was asked to write the rest.
    until: usize,
}

impl Transport {
    /// Starts a receive. A sender that is idle is asked to write the second half.
    ///
    /// # Safety
    /// The message's length at `into` stays writable until the receive has ended or is cancelled.
    pub(crate) unsafe fn start_receive(&mut self, link: Link, rts: Descriptor, into: *mut u8) -> Receive {
        let half = (rts.size() / 2) & !63;
        let tail = ptr::slice_from_raw_parts_mut(into.wrapping_add(half), rts.size() - half);
        // SAFETY: the tail is writable until the receive ends, which first ends the cooperative copy.
        let cooperative = rts.is_cooperative() && unsafe { self.request_cooperative_copy(link, &rts, tail) };
        let until = if cooperative { half } else { rts.size() };
        Receive { link, rts, into: into.expose_provenance(), done: 0, until }
    }

    /// Copies the next piece of our part, and then checks the sender's part.
    pub(crate) fn advance_receive(&mut self, receive: &mut Receive) -> Progress {
        let Receive { link, rts, into, done, until } = *receive;
        let mut progress = Progress::Waiting;
        if done < until {
            let len = COPY_PIECE.min(until - done);
            let place = ptr::slice_from_raw_parts_mut(ptr::with_exposed_provenance_mut(into + done), len);
            // SAFETY: the place is part of the buffer, which is writable until the transfer has ended.
            if let Err(error) = unsafe { self.copy_from(link, &rts, done, place) } {
                return self.abandon_receive(receive, &error);
            }
            receive.done += len;
            progress = Progress::Advanced;
        }
        if receive.done == until && until < rts.size() {
            match self.finish_cooperative_copy(link, &rts) {
                CopyState::Writing => return progress,
                CopyState::Written => receive.done = rts.size(),
                CopyState::Declined => receive.until = rts.size(),
            }
        }
        if receive.done < rts.size() {
            return Progress::Advanced;
        }
        self.answer(link, &rts, true);
        Progress::Done
    }

    #[cold]
    fn abandon_receive(&mut self, receive: &Receive, error: &ReadError) -> Progress {
        match error {
            _ if !self.cancel_receive(receive) => Progress::Waiting,
            ReadError::Withdrawn => Progress::Withdrawn,
            ReadError::Denied(_) => {
                self.answer(receive.link, &receive.rts, false);
                Progress::UseEager
            }
        }
    }

    /// True once the sender can no longer write to the buffer.
    pub(crate) fn cancel_receive(&mut self, receive: &Receive) -> bool {
        receive.until == receive.rts.size() || self.cancel_cooperative_copy(receive.link, &receive.rts)
    }
}
