//! The allreduce `sliding_window`, from one window to another or in place.
//!
//! Each rank has a share of the vector. It gets that share from every rank, reduces it, and puts the result to every
//! rank, so each sends and receives `2 (n - 1) / n` of the vector. The share passes in pieces through a few **slots**,
//! which bound the memory and let transfers overlap with reductions. Each step of a slot is a request of its own.

use std::cell::Cell;
use std::ops::Range;
use std::rc::Rc;

use allhands_algorithms::{Collective, Order, Rank, Shape};

use super::collective::{Stage, Work, check_window};
use super::{Access, AccessKind, Remote, RemoteMemory, WindowCall};
use crate::base::Base;
use crate::buffer::{RawBuf, RawBufMut, Scratch, UserReduction};
use crate::call::Call;
use crate::coll::SliceKernel;
use crate::error::Failure;
use crate::fabric::Fabric;
use crate::operation::Arguments;
use crate::p2p::PointToPoint;
use crate::parts::{Awaits, Cause, Part};
use crate::requests::Notify;
use crate::teams::TeamSlot;
use crate::transfer::Summary;
use crate::{Operation, Reduction};

const SLOTS: usize = 4;
/// The most bytes in a piece.
const PIECE: usize = 128 << 10;
/// From how many ranks a slot gets a piece at a time.
const BATCH: usize = 4;

/// A rank's arguments in the first stage: the generations of its two regions, and its [`Call`].
type RankArgs = [u64; 5];

#[derive(Clone, Copy)]
pub(crate) struct AllreduceArgs<'a> {
    pub input: &'a [Remote],
    pub output: &'a [Remote],
    pub bytes: usize,
    pub reduction: Reduction,
    pub user: Option<UserReduction>,
}

pub(crate) struct Allreduce {
    input: Vec<Remote>,
    output: Vec<Remote>,
    call: Call,
    shape: Shape,
    kernel: Option<SliceKernel>,
    user: Option<UserReduction>,
}

/// A rank's share while it is being reduced.
struct Share {
    allreduce: Allreduce,
    seq: u32,
    /// The rank whose values come first.
    first: usize,
    piece: usize,
    /// The bytes that no slot has taken yet.
    left: Cell<(usize, usize)>,
}

pub(super) struct Slot {
    pub part: Part,
    share: Rc<Share>,
    /// The sum and a widened operand, of two pieces' length each, and then a batch.
    scratch: Scratch,
    /// The current piece, and the ranks that the last step has read it from, as positions in the order of reduction.
    piece: Range<usize>,
    batch: Range<usize>,
}

/// Checks the arguments, or says what is wrong with them.
pub(crate) fn check_allreduce(
    base: &Base,
    slot: TeamSlot,
    args: &AllreduceArgs,
) -> Result<Allreduce, String> {
    let (team, &AllreduceArgs { input, output, bytes, reduction, user }) = (&base.teams[slot], args);
    check_window(team, input).and(check_window(team, output))?;
    if let Some(short) = input.iter().chain(output).find(|remote| !remote.key().holds(0, bytes)) {
        return Err(format!(
            "the window is too small on rank {}: {}",
            short.rank(),
            short.key().overrun(0, bytes)
        ));
    }
    let operation = Operation { bytes, reduction, ..Operation::new(Collective::Allreduce) };
    let arguments = Arguments { operation: &operation, input: RawBuf::EMPTY, output: RawBufMut::EMPTY, user };
    let call = Call::new(&arguments, 0, 0);
    let (shape, _) = crate::coll::shape(team, call, &operation, &base.settings)?;
    if shape.order == Order::Canonical {
        return Err(
            "`sliding_window` does not keep the order of a reproducible team; use an ordinary allreduce"
                .into(),
        );
    }
    let kernel = match reduction {
        Reduction::Builtin(datatype, op) => SliceKernel::new(datatype, op, shape.widen),
        Reduction::None | Reduction::User(_) => None,
    };
    Ok(Allreduce { input: input.to_vec(), output: output.to_vec(), call, shape, kernel, user })
}

impl WindowCall {
    pub fn allreduce(base: &Base, slot: TeamSlot, whole: Part, allreduce: Allreduce) -> Self {
        let team = &base.teams[slot];
        Self::new(team, whole, &[allreduce.expected_from(team.rank as usize)], Work::Allreduce(allreduce))
    }
}

impl Allreduce {
    /// What a rank must send in the first stage to agree with this one.
    fn expected_from(&self, rank: usize) -> RankArgs {
        let (bytes, first, second) = self.call.words();
        [self.input[rank].key().generation, self.output[rank].key().generation, bytes, first, second]
    }

    pub(super) fn mismatch(&self, own: Rank, received: &[RankArgs]) -> Option<String> {
        let (rank, &[.., bytes, first, second]) =
            received.iter().enumerate().find(|&(rank, theirs)| *theirs != self.expected_from(rank))?;
        Some(match bytemuck::cast::<_, Call>([bytes, first, second]) {
            call if call == self.call => {
                format!("ranks {own} and {rank} passed different windows to an allreduce")
            }
            call => format!("rank {own} called {} on windows, but rank {rank} called {call}", self.call),
        })
    }

    /// The bytes that a rank reduces.
    pub(super) fn share_of(&self, rank: Rank) -> Range<usize> {
        let (bytes, element) = (self.shape.bytes, self.shape.element as usize);
        let each = (bytes / element).div_ceil(self.input.len()) * element;
        let start = |rank: Rank| each.saturating_mul(rank as usize).min(bytes);
        start(rank)..start(rank + 1)
    }
}

impl Slot {
    /// Where in scratch the sum of the piece lies, a widened operand, and the piece from one rank of the batch.
    fn ranges(&self, index: usize) -> [Range<usize>; 3] {
        let (room, len) = (self.share.piece, self.piece.len());
        let wide = len << u32::from(self.share.allreduce.shape.widen);
        [(0, wide), (2 * room, wide), ((4 + index) * room, len)].map(|(start, len)| start..start + len)
    }

    fn places(&mut self, index: usize) -> [RawBufMut; 3] {
        self.ranges(index).map(|range| self.scratch.raw().slice(range.start, range.len()))
    }

    /// The same, between steps, when no put or get uses the scratch.
    fn slices(&mut self, index: usize) -> [&mut [u8]; 3] {
        let ranges = self.ranges(index);
        self.scratch.as_mut_slice().get_disjoint_mut(ranges).expect("the places lie apart in scratch")
    }

    /// Adds the batch to the sum. Returns false if the user's code has panicked.
    fn add_batch(&mut self) -> bool {
        let Allreduce { kernel, user, shape, .. } = self.share.allreduce;
        self.batch.clone().enumerate().all(|(index, place)| {
            if let Some(kernel) = kernel.filter(|_| shape.widen) {
                let [_, widened, received] = self.slices(index);
                kernel.widen(widened, received);
            }
            match kernel {
                Some(kernel) if place > 0 => {
                    let [sum, widened, received] = self.slices(index);
                    kernel.accumulate(sum, if shape.widen { widened } else { received });
                }
                _ => {
                    let [sum, widened, received] = self.places(index);
                    let operand = if shape.widen { widened } else { received }.as_const();
                    if place > 0 {
                        return user.is_some_and(|it| it.combine(sum, sum.as_const(), operand));
                    }
                    sum.copy_from(operand);
                }
            }
            true
        })
    }

    /// Turns the sum of all ranks into the result.
    fn result(&mut self) -> RawBuf<'static> {
        let Allreduce { kernel, shape, ref input, .. } = self.share.allreduce;
        let (ranks, [sum, _, narrowed]) = (input.len() as u32, self.slices(0));
        if let Some(kernel) = kernel.filter(|_| shape.average) {
            kernel.average(sum, ranks);
        }
        if let Some(kernel) = kernel.filter(|_| shape.widen) {
            kernel.narrow(narrowed, sum);
        }
        let [sum, _, narrowed] = self.places(0);
        if shape.widen { narrowed } else { sum }.as_const()
    }
}

impl RemoteMemory {
    pub(super) fn start_slots(
        &mut self,
        (base, fabric, p2p): (&mut Base, &mut Fabric, &mut PointToPoint),
        (whole, seq): (Part, u32),
        allreduce: Allreduce,
    ) {
        let own = base.teams[base.requests[whole.request].team].rank;
        let (Range { start, end }, element) = (allreduce.share_of(own), allreduce.shape.element as usize);
        let piece = (PIECE - PIECE % element).min(end - start).max(1);
        // Where the order is free, each rank starts with itself, so that they do not all read from the same one.
        let first = if allreduce.shape.order == Order::Any { own as usize } else { 0 };
        let share = Rc::new(Share { allreduce, seq, first, piece, left: Cell::new((start, end)) });
        for share in std::iter::repeat_n(share, SLOTS.min((end - start).div_ceil(piece))) {
            let (part, mut scratch) = (base.parts.fork(whole, Awaits::Nobody), Scratch::default());
            let len = (4 + BATCH) * piece;
            match scratch.resize(len) {
                Some(_) => {
                    _ = self.advance_slot(
                        (base, fabric, p2p),
                        Slot { part, share, scratch, piece: 0..0, batch: 0..0 },
                    )
                }
                None => base.parts.end(part, Err(Cause::NoMemory(len))),
            }
        }
    }

    /// Starts a slot's next step, or ends the slot. Returns the team's failure if the user's code has panicked.
    pub(super) fn advance_slot(
        &mut self,
        (base, fabric, p2p): (&mut Base, &mut Fabric, &mut PointToPoint),
        mut slot: Slot,
    ) -> Option<(TeamSlot, Failure)> {
        let (team, size) = (base.requests[slot.part.request].team, slot.share.allreduce.input.len());
        let (own, has_failed) = (base.teams[team].rank, base.teams[team].failure.is_some());
        if has_failed || !slot.add_batch() {
            base.parts.end(slot.part, Err(Cause::Revoked));
            return (!has_failed).then(|| (team, Failure::of_closure(own)));
        }
        if slot.batch.is_empty() {
            let (start, end) = slot.share.left.get();
            slot.piece = start..end.min(start + slot.share.piece);
            slot.share.left.set((slot.piece.end, end));
        }
        if slot.piece.is_empty() {
            if let Some(Share { seq, .. }) = Rc::into_inner(slot.share) {
                (0..size as Rank).for_each(|rank| self.signal(base, (slot.part, seq), rank));
            }
            base.parts.end(slot.part, Ok(()));
            return None;
        }

        let (share, offset, has_all) = (Rc::clone(&slot.share), slot.piece.start, slot.batch.end == size);
        let summary = Summary::named(if has_all { Summary::PUT } else { Summary::GET });
        let step = base.open_parts(team, summary, None);
        p2p.open(step.request, false);
        base.parts.set_collective(step.request);
        base.requests.notify(step.request, Notify::Continue);
        if has_all {
            let kind = AccessKind::Put { data: slot.result(), implicit: false };
            for rank in (1..=size).map(|distance| (own as usize + distance) % size) {
                self.access_now_or_queue(
                    base,
                    fabric,
                    step,
                    &Access { remote: &share.allreduce.output[rank], offset, kind },
                );
            }
            slot.batch = 0..0;
        } else {
            slot.batch = slot.batch.end..size.min(slot.batch.end + BATCH);
            for (index, place) in slot.batch.clone().enumerate() {
                let (remote, [.., into]) =
                    (&share.allreduce.input[(share.first + place) % size], slot.places(index));
                self.access_now_or_queue(
                    base,
                    fabric,
                    step,
                    &Access { remote, offset, kind: AccessKind::Get(into) },
                );
            }
        }
        base.parts.end(step, Ok(()));
        self.stages.insert(step.request, Stage::Slot(slot));
        None
    }
}
