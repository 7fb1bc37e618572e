//! One message on its way out: in pieces that the transport copies, or lent whole.

use std::{ptr, slice};

use allhands_algorithms::{Link, Rank};
use allhands_tl_shm::{CHUNK, LinkId, Loan, Outcome, Staged};
use allhands_tl_ucp::{Lane, Sent, Transfer};

use super::io::Io;
use super::peers::{OVERHEAD, PeerId, Route};
use super::run::{Fault, Job, Step};
use crate::faults;
use crate::wire::{Control, Header, Key, RawHeader};

/// The smallest piece of a message that is cut up for shared memory. Any element fits in it.
const LEAST_PIECE: usize = crate::operation::MAX_ELEMENT;
/// A message is cut into about this many pieces, so that the receiver reads one while we write the next.
const PIECES: usize = 4;
/// Beyond this, the buffers of an exchange crowd the shuttles out of a core's cache.
const EXCHANGE_LIMIT: usize = 128 << 10;

#[derive(Clone, Copy)]
enum State {
    /// It is large, and may be lent.
    Undecided,
    Copying,
    Lent(LinkId, Loan),
    Transferring(Transfer),
}

/// The circumstances of a send, which decide how it best reaches a local peer.
#[derive(Clone, Copy)]
pub(super) struct Manner {
    /// The payload has no other receiver.
    pub alone: bool,
    /// This rank has other work meanwhile, and so presumably has the receiver.
    pub busy: bool,
    /// The kernel's copy would not do: receivers share one copy, or reduce it, or write it past the cache.
    pub staged: bool,
}

impl Manner {
    pub const ONE_WAY: Self = Self { alone: true, busy: false, staged: false };
}

pub(super) struct Outbound {
    pub rank: Rank,
    pub peer: PeerId,
    key: Key,
    data: *const u8,
    len: usize,
    done: usize,
    state: State,
    asked: bool,
    manner: Manner,
}

/// The piece that was last written to shared memory, which further receivers can share.
pub(super) struct LastPiece(*const [u8], Staged);

impl Default for LastPiece {
    #[inline(always)]
    fn default() -> Self {
        Self(ptr::slice_from_raw_parts(ptr::null(), 0), Staged::default())
    }
}

impl Outbound {
    /// # Safety
    /// The bytes stay valid and unchanged until `advance` or `stop` returns true.
    #[inline(always)]
    pub unsafe fn new(job: &Job, key: Key, link: Link, data: *const u8, len: usize, manner: Manner) -> Self {
        let state = if len > LEAST_PIECE { State::Undecided } else { State::Copying };
        Self {
            rank: link.rank,
            peer: job.peer(link.rank),
            key,
            data,
            len,
            done: 0,
            state,
            asked: false,
            manner,
        }
    }

    /// Whether so many bytes have gone in pieces, while this rank has other work in the round.
    pub fn has_copied(&self, bytes: usize) -> bool {
        self.manner.busy && self.done >= bytes
    }

    /// Whether UCX has the message, and will end it in one way or the other.
    pub fn is_transferring(&self) -> bool {
        matches!(self.state, State::Transferring(_))
    }

    #[inline(always)]
    fn header(&self, job: &Job) -> RawHeader {
        Header::data(self.key, job.plan.signature, self.len - self.done)
    }

    /// Sends at most one piece. True once the bytes are no longer needed.
    #[inline(always)]
    pub fn advance(&mut self, io: &mut Io, job: &Job, last: &mut LastPiece) -> Step<bool> {
        match self.state {
            _ if faults::holds(self.peer) => Ok(false),
            State::Copying => self.copy_piece(io, job, last),
            _ => self.lend(io, job, last),
        }
    }

    #[inline(always)]
    fn copy_piece(&mut self, io: &mut Io, job: &Job, last: &mut LastPiece) -> Step<bool> {
        let peer = &io.peers[self.peer];
        let route = peer.route;
        if peer.gone.is_some() {
            return Err(Fault::gone(self.rank));
        }
        if peer.credit <= 0 && !self.is_granted(io) {
            return Ok(false);
        }
        let mut len = self.len - self.done;
        if len > LEAST_PIECE {
            let most = match route {
                Route::Ucp(_) => io.ucp().max_payload(),
                _ => self.local_piece(job),
            };
            len = if len > most { most - most % job.plan.grain } else { len };
        }
        let piece = match len {
            0 => &[],
            // SAFETY: the range is part of what `new`'s caller vouched for.
            _ => unsafe { slice::from_raw_parts(self.data.add(self.done), len) },
        };
        let sent = match route {
            Route::Shm(link) => {
                if !ptr::eq(last.0, piece) {
                    *last = LastPiece(piece, Staged::default());
                }
                let sent = io.shm().send(
                    link,
                    &self.header(job),
                    piece,
                    (!self.manner.alone).then_some(&mut last.1),
                );
                io.counts.shm_messages += u64::from(sent);
                sent
            }
            Route::Ucp(key) => self.send_over_ucp(io, job, key, piece),
            Route::None => false,
        };
        if !sent {
            return Ok(false);
        }
        io.moved = true;
        io.peers[self.peer].credit -= (len + OVERHEAD) as isize;
        self.done += len;
        faults::reach(if self.done == self.len { "message sent" } else { "piece sent" });
        Ok(self.done == self.len && self.stop_asking(io))
    }

    /// A receiver with nothing else to do should read one piece while we write the next.
    fn local_piece(&self, job: &Job) -> usize {
        if self.manner.busy || job.plan.crowded {
            CHUNK
        } else {
            (self.len / PIECES).next_power_of_two().clamp(LEAST_PIECE, CHUNK)
        }
    }

    /// Two copies through shuttles are faster than the kernel's one.
    fn is_better_staged(&self, io: &mut Io, job: &Job, link: LinkId) -> bool {
        let Manner { alone, busy, staged } = self.manner;
        let fits = alone && (!busy || self.len <= EXCHANGE_LIMIT && !job.plan.crowded);
        staged || fits && self.len.div_ceil(self.local_piece(job)) <= io.shm().shuttles(link)
    }

    fn send_over_ucp(&self, io: &mut Io, job: &Job, key: u64, piece: &[u8]) -> bool {
        let aside = io.has_service_lane && job.plan.is_setup();
        let lane = if aside { Lane::Service } else { Lane::Data };
        io.peers[self.peer].contacted = true;
        io.peers[self.peer].unfenced |= aside;
        let sent = matches!(io.ucp().send(key, lane, &self.header(job), piece), Sent::Done);
        io.counts.ucp_messages += u64::from(sent);
        sent
    }

    /// Out of credit: asks for this message, and says whether it may go.
    #[cold]
    fn is_granted(&mut self, io: &mut Io) -> bool {
        if io.drain(self.peer) && io.peers[self.peer].credit > 0 {
            return true;
        }
        if !std::mem::replace(&mut self.asked, true) {
            io.peers[self.peer].asked.push((self.key, false));
            io.peers.post(self.peer, Control::Ask(self.key));
            faults::reach("credit spent");
        }
        io.peers[self.peer].asked.contains(&(self.key, true))
    }

    #[inline(always)]
    fn stop_asking(&self, io: &mut Io) -> bool {
        if self.asked {
            io.peers[self.peer].asked.retain(|(key, _)| *key != self.key);
        }
        true
    }

    fn lend(&mut self, io: &mut Io, job: &Job, last: &mut LastPiece) -> Step<bool> {
        let gone = io.peers[self.peer].gone.is_some();
        let route = io.peers[self.peer].route;
        let bytes = ptr::slice_from_raw_parts(self.data, self.len);
        let single_copy_from = match (self.state, route) {
            (State::Undecided, Route::Shm(link)) if !self.is_better_staged(io, job, link) => {
                io.single_copy_from
            }
            _ => usize::MAX,
        };
        self.state = match (self.state, route) {
            (State::Lent(link, loan), _) => match io.shm().tend(link, loan) {
                Outcome::Open => return if gone { Err(Fault::gone(self.rank)) } else { Ok(false) },
                Outcome::Taken => {
                    io.counts.single_copies += 1;
                    io.moved = true;
                    return Ok(true);
                }
                Outcome::Refused => State::Copying,
            },
            (State::Transferring(transfer), _) => {
                let Some(result) = io.ucp().test(transfer) else { return Ok(false) };
                (self.state, io.moved) = (State::Copying, true);
                return result.map(|()| true).map_err(|cause| Fault::broken(self.rank, cause));
            }
            (_, Route::Shm(link)) if !gone && io.shm().can_offer(link, bytes, single_copy_from) => {
                let Some(loan) =
                    io.shm().offer(link, &self.header(job), bytes, self.manner.alone && !self.manner.busy)
                else {
                    return Ok(false);
                };
                State::Lent(link, loan)
            }
            (_, Route::Ucp(key))
                if !gone && io.ucp().rendezvous_from(key).is_some_and(|from| self.len >= from) =>
            {
                io.peers[self.peer].contacted = true;
                io.counts.ucp_messages += 1;
                // SAFETY: the bytes stay valid until the transfer has ended, which `stop` waits for too.
                State::Transferring(unsafe { io.ucp().offer(key, &self.header(job), self.data, self.len) })
            }
            _ => State::Copying,
        };
        if matches!(self.state, State::Copying) {
            return self.copy_piece(io, job, last);
        }
        faults::reach("buffer lent");
        io.moved = true;
        Ok(false)
    }

    /// Gives up. True once no peer can build a result from the bytes; until then, call it again.
    pub fn stop(&mut self, io: &mut Io) -> bool {
        match self.state {
            State::Lent(link, loan) => io.shm().withdraw(link, loan),
            State::Transferring(transfer) if io.ucp().test(transfer).is_none() => {
                io.ucp().cancel(transfer);
                return false;
            }
            _ => {}
        }
        self.stop_asking(io)
    }
}
