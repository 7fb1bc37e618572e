//! Rendezvous on both transports. The receiver copies from the sender's buffer a piece at a time, so a buffer that
//! is given back too early shows in the result.

use std::ops::Range;
use std::ptr;

use allhands_transport::{Header, Progress, ReadError, Rts, Transfer};

use super::super::world::{Life, Time, World, now};
use super::Message;

/// The most sends that are open to one peer.
const OPEN_SENDS: usize = 4;

struct Rendezvous {
    from: u32,
    to: u32,
    is_local: bool,
    len: usize,
    /// Each side's buffer, while its transport has it.
    source: Option<*const u8>,
    target: Option<*mut u8>,
    /// Whether the RTS has been received or declined.
    is_claimed: bool,
    is_denied: bool,
    done: usize,
    /// When the next piece comes.
    next_piece: Time,
    /// What the sender learns, and when.
    answer: Option<(Time, Progress)>,
}

/// All of a run's. A sender's [`Transfer`] is twice the index, and a receiver's is one more.
#[derive(Default)]
pub struct Transfers(Vec<Rendezvous>);

impl Transfers {
    /// Whether a transport has a buffer among these addresses.
    pub fn touch(&self, addresses: Range<usize>) -> bool {
        let mut buffers = self.0.iter().flat_map(|it| [it.source, it.target.map(<*mut u8>::cast_const)]);
        buffers.any(|buffer| buffer.is_some_and(|it| addresses.contains(&it.addr())))
    }

    pub(super) fn end_process(&mut self, rank: u32, life: Life) {
        for it in &mut self.0 {
            let was_open = it.source.take_if(|_| it.from == rank).is_some()
                | it.target.take_if(|_| it.to == rank).is_some();
            assert!(!was_open || life == Life::Killed, "rank {rank} has closed during a rendezvous");
        }
    }

    fn of(&mut self, rts: &Rts) -> &mut Rendezvous {
        &mut self.0[rts.descriptor[0] as usize]
    }
}

fn rts(index: usize, len: usize) -> Rts {
    Rts { len, descriptor: [index as u64, 0, 0, 0] }
}

impl World {
    fn is_local(&self, a: u32, b: u32) -> bool {
        self.scenario.hosts[a as usize] == self.scenario.hosts[b as usize]
    }

    pub(super) fn wants_rendezvous(&mut self, from: u32, to: u32, len: usize) -> bool {
        let properties = if self.is_local(from, to) { self.scenario.local } else { self.scenario.network };
        let open =
            self.medium.transfers.0.iter().filter(|it| (it.from, it.to) == (from, to) && it.source.is_some());
        len >= properties.rendezvous_from && open.count() < OPEN_SENDS
    }

    /// Returns the sender's transfer and the RTS.
    pub(super) fn open_rendezvous(
        &mut self,
        from: u32,
        to: u32,
        header: &Header,
        bytes: *const [u8],
    ) -> (Transfer, Message) {
        let (index, is_local) = (self.medium.transfers.0.len(), self.is_local(from, to));
        self.count(if is_local { "local rendezvous" } else { "network rendezvous" });
        self.medium.transfers.0.push(Rendezvous {
            from,
            to,
            is_local,
            len: bytes.len(),
            source: Some(bytes.cast()),
            target: None,
            is_claimed: false,
            is_denied: is_local && self.scenario.denies_copies && self.rng.bool(),
            done: 0,
            next_piece: Time::ZERO,
            answer: None,
        });
        (
            Transfer(2 * index),
            Message { header: *header, bytes: Vec::new(), rts: Some(rts(index, bytes.len())) },
        )
    }

    pub(super) fn claim_rendezvous(&mut self, rts: Rts) {
        let was_claimed = std::mem::replace(&mut self.medium.transfers.of(&rts).is_claimed, true);
        assert!(!was_claimed, "an RTS was received or declined twice");
    }

    pub(super) fn accept_rendezvous(&mut self, rts: Rts, into: *mut u8) -> Transfer {
        self.claim_rendezvous(rts);
        self.medium.transfers.of(&rts).target = Some(into);
        Transfer(2 * rts.descriptor[0] as usize + 1)
    }

    pub(super) fn finish_rendezvous(&mut self, rts: Rts, complete: bool) {
        self.claim_rendezvous(rts);
        self.answer(&rts, if complete { Progress::Done } else { Progress::UseEager });
    }

    fn answer(&mut self, rts: &Rts, outcome: Progress) {
        let &mut Rendezvous { from, to, is_local, .. } = self.medium.transfers.of(rts);
        let at = if is_local { now() } else { self.arrival(to, from) };
        self.medium.transfers.of(rts).answer = Some((at, outcome));
        self.wake(from, at);
    }

    pub(super) fn read_rendezvous(
        &mut self,
        rts: &Rts,
        offset: usize,
        into: &mut [u8],
    ) -> Result<(), ReadError> {
        let it = self.medium.transfers.of(rts);
        assert!(offset + into.len() <= it.len, "a read reaches past its message");
        let Some(source) = it.source else {
            // A real transport finds out only after it has copied.
            into.fill(0xEE);
            return Err(ReadError::Withdrawn);
        };
        if it.is_denied {
            self.count("denied copies");
            return Err(ReadError::Denied(std::io::ErrorKind::PermissionDenied.into()));
        }
        // SAFETY: the sender has promised that its `len` bytes stay readable until its transfer has ended.
        unsafe { ptr::copy_nonoverlapping(source.add(offset), into.as_mut_ptr(), into.len()) };
        Ok(())
    }

    pub(super) fn test_rendezvous(&mut self, Transfer(number): Transfer) -> Progress {
        let (index, is_send) = (number / 2, number.is_multiple_of(2));
        let progress = if is_send { self.test_send(index) } else { self.test_receive(index) };
        if !matches!(progress, Progress::Waiting | Progress::Advanced) {
            let it = &mut self.medium.transfers.0[index];
            if is_send { it.source = None } else { it.target = None }
        }
        progress
    }

    fn test_send(&mut self, index: usize) -> Progress {
        let Rendezvous { from, to, is_local, source, ref answer, .. } = self.medium.transfers.0[index];
        assert!(source.is_some(), "a send was tested after its end");
        let is_reachable = !self.is_cut(from, to);
        match answer.clone() {
            Some((at, outcome)) if at <= now() => outcome,
            Some(_) if is_reachable => Progress::Waiting,
            _ if !is_local && (self.has_failed(from, to) || self.has_ended(to) && is_reachable) => {
                Progress::Failed("the connection has ended".into())
            }
            _ => Progress::Waiting,
        }
    }

    fn test_receive(&mut self, index: usize) -> Progress {
        let Rendezvous { from, to, is_local, len, source, target, done, next_piece, .. } =
            self.medium.transfers.0[index];
        let (target, rts) = (target.expect("a receive was tested after its end"), rts(index, len));
        if !is_local {
            if self.has_failed(to, from) || source.is_none() && !self.is_cut(from, to) {
                return Progress::Failed("the connection has ended".into());
            }
            if self.is_cut(from, to) || now() < next_piece {
                return Progress::Waiting;
            }
            let next_piece = self.arrival(from, to);
            self.medium.transfers.0[index].next_piece = next_piece;
            self.wake(to, next_piece);
        }
        let piece = self.rng.usize(1..=2 * len).min(len - done);
        // SAFETY: the receiver has promised that its `len` bytes stay writable until its transfer has ended.
        let into = unsafe { std::slice::from_raw_parts_mut(target.add(done), piece) };
        match self.read_rendezvous(&rts, done, into) {
            Ok(()) => self.medium.transfers.0[index].done += piece,
            Err(ReadError::Withdrawn) => return Progress::Withdrawn,
            Err(ReadError::Denied(_)) => {
                self.answer(&rts, Progress::UseEager);
                return Progress::UseEager;
            }
        }
        if done + piece < len {
            return Progress::Advanced;
        }
        self.answer(&rts, Progress::Done);
        Progress::Done
    }

    /// It may take several calls, and a receive's buffer is written to until the last.
    pub(super) fn cancel_rendezvous(&mut self, Transfer(number): Transfer) -> bool {
        let (it, has_ended) = (&mut self.medium.transfers.0[number / 2], self.rng.bool());
        let rank = if number.is_multiple_of(2) {
            assert!(it.source.is_some(), "a send was cancelled after its end");
            it.source.take_if(|_| has_ended);
            it.from
        } else {
            let target = it.target.expect("a receive was cancelled after its end");
            // SAFETY: the receiver has promised that its `len` bytes stay writable until its transfer has ended.
            unsafe { target.write_bytes(0xEE, it.len) };
            it.target.take_if(|_| has_ended);
            it.to
        };
        self.count("cancelled rendezvous");
        self.wake(rank, now());
        has_ended
    }
}
