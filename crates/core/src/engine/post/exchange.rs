//! The one-sided alltoall, in three stages.
//!
//! 1. In a small alltoall each rank tells every other where its block goes. That also says that the rank has
//!    made the call, and so no longer reads what the last one left in its window.
//! 2. Each rank puts its blocks, and sends a signal behind each.
//! 3. It ends when its puts have been answered, and it has a signal from every rank.

use std::ptr;
use std::time::Duration;

use allhands_algorithms::{Collective, Extent, Extents, Rank};

use super::letter::{Kind, Letter};
use super::line::Message;
use super::operations::{Cause, Part};
use crate::call::Call;
use crate::engine::{Engine, TeamSlot, Ticket};
use crate::error::FailureKind;
use crate::onesided::{Remote, access_directly};
use crate::transfer::{Incoming, Landing, Status, Summary, Transfer};
use crate::{Error, Operation, Result};

/// Where a rank wants a block: the generation of its region, the offset and the length.
type Berth = [u64; 3];

/// An exchange in its first stage.
pub(super) struct Exchange {
    pub whole: Part,
    slot: TeamSlot,
    /// The number of the call, which is the tag of its signals.
    seq: u32,
    berthing: Option<Ticket>,
    /// Ours for each rank, and then each rank's for us.
    berths: Vec<Berth>,
    window: Vec<Remote>,
    input: *const u8,
    blocks: Vec<Extent>,
}

impl Engine {
    /// # Safety
    /// The input holds its extents until the operation has ended.
    pub(super) unsafe fn start_exchange(
        &mut self,
        slot: TeamSlot,
        collective: Collective,
        window: &[Remote],
        input: *const u8,
        extents: Extents,
        timeout: Option<Duration>,
    ) -> Result<Ticket> {
        if let Err(cause) = self.check_exchange(slot, window, extents) {
            return Err(Error::invalid(format!("{} was refused: {cause}", self.refuse(slot, collective))));
        }
        let team = &self.teams[slot];
        let (seq, generation) = (team.next_seq(), window[team.rank as usize].key().generation);
        let ours = extents.output.iter().map(|block| [generation, block.offset as u64, block.len as u64]);
        let mut berths: Vec<Berth> = ours.chain(window.iter().map(|_| Berth::default())).collect();
        let first = berths.as_mut_ptr();
        let operation = Operation {
            input: first.cast(),
            output: first.wrapping_add(window.len()).cast(),
            bytes: size_of::<Berth>(),
            timeout,
            ..Operation::new(Collective::Alltoall)
        };
        // SAFETY: each half of the vector has a block for each rank, and it is kept until the alltoall ends.
        let berthing = unsafe { self.start(slot, &operation, Call::ONESIDED, false) }?;
        let whole = self.open(slot, Summary::named(collective.name()), timeout);
        self.post.operations[whole.ticket].collective = true;
        let (window, blocks) = (window.to_vec(), extents.input.to_vec());
        self.post.exchanges.push(Exchange { whole, slot, seq, berthing, berths, window, input, blocks });
        self.serve();
        Ok(whole.ticket)
    }

    pub(super) fn check_exchange(
        &self,
        slot: TeamSlot,
        window: &[Remote],
        extents: Extents,
    ) -> Result<(), String> {
        let team = &self.teams[slot];
        let (rank, size) = (team.rank as usize, team.members.len());
        if window.len() != size || window.iter().any(|remote| remote.key().team != team.id) {
            return Err("the window belongs to another team; use the team that it was made on".into());
        }
        Operation { extents, ..Operation::new(Collective::Alltoallv) }.validate(rank, size, 1)?;
        let own = window[rank].key();
        match extents.output.iter().find(|block| block.len > 0 && !own.holds(block.offset, block.len)) {
            Some(block) => Err(format!("the window is too small: {}", own.overrun(block.offset, block.len))),
            None => Ok(()),
        }
    }

    /// Moves on the exchanges whose first stage has ended. Returns whether there were any.
    pub(super) fn advance_exchanges(&mut self) -> bool {
        let is_ready = |engine: &Self| {
            engine
                .post
                .exchanges
                .iter()
                .position(|it| it.berthing.is_none_or(|ticket| engine.has_ended(ticket)))
        };
        let mut moved = false;
        while let Some(position) = is_ready(self) {
            let exchange = self.post.exchanges.remove(position);
            // If it has failed, then so has the team.
            exchange.berthing.and_then(|ticket| self.take(ticket));
            self.compare_berths(&exchange);
            let healthy = self.teams[exchange.slot].failure.is_none();
            if healthy {
                self.put_blocks(&exchange);
            }
            self.post.operations.end(exchange.whole, if healthy { Ok(()) } else { Err(Cause::Revoked) });
            moved = true;
        }
        moved
    }

    fn compare_berths(&mut self, Exchange { slot, berths, window, blocks, .. }: &Exchange) {
        let own = self.teams[*slot].rank;
        let disagreement = (0..window.len()).find_map(|rank| {
            let ([generation, offset, len], key) = (berths[window.len() + rank], window[rank].key());
            let sent = blocks[rank].len;
            if generation != key.generation || len > 0 && !key.holds(offset as usize, len as usize) {
                return Some(format!("ranks {own} and {rank} passed different windows to an alltoall"));
            }
            (sent as u64 != len)
                .then(|| format!("rank {own} sent {sent} bytes where the counts of rank {rank} expect {len}"))
        });
        if let Some(text) = disagreement {
            self.revoke(*slot, FailureKind::Mismatch.of(own, text));
        }
    }

    fn put_blocks(&mut self, exchange: &Exchange) {
        let Exchange { whole, slot, seq, ref berths, ref window, input, ref blocks, .. } = *exchange;
        let (own, size) = (self.teams[slot].rank, window.len());
        let letter = Letter { name: seq.into(), ..Letter::new(Kind::Signal, whole.team, own) };
        let nothing = ptr::slice_from_raw_parts_mut(ptr::null_mut(), 0);
        // Each rank starts with its neighbour, so that they do not all write to the same one.
        for rank in (1..=size).map(|step| (own as usize + step) % size) {
            let data = ptr::slice_from_raw_parts(input.wrapping_add(blocks[rank].offset), blocks[rank].len);
            let offset = berths[size + rank][1] as usize;
            let put = Transfer::Put { remote: &window[rank], offset, data, implicit: false };
            // SAFETY: the input is the operation's, and a forked child never runs the engine.
            if !data.is_empty() && !unsafe { access_directly(whole.team, &put) } {
                self.access(slot, whole, &put);
            }
            if rank != own as usize && !data.is_empty() {
                self.send(slot, whole, rank as Rank, Message { letter, head: nothing, data: nothing });
            }
            if rank != own as usize && berths[rank][2] > 0 {
                let (from, tag, status) = (Some(rank), Some(seq.into()), ptr::null_mut::<Status>());
                let signal = Incoming { from, tag, into: Landing::Buffer(nothing), element: 1, status };
                self.receive(slot, whole, Kind::Signal, signal);
            }
        }
    }
}
