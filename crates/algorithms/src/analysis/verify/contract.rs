//! What each collective must compute, stated with no reference to any algorithm.

use std::ops::Range;

use hashbrown::HashSet;

use super::Fault::{Unsynchronised, WrongOrder, WrongResult};
use super::memory::Memory;
use super::run::Outcome;
use super::values::{Expression, Id, Piece, Values, align};
use super::{Finding, Violation, at, ensure};
use crate::Collective::*;
use crate::analysis::RankCall;
use crate::{Buffer, CANONICAL_RADIX, Extent, Order, Rank, Shape, Span};

/// A span of the output, which must hold the inputs of these ranks from byte `origin` on, combined.
struct Expected {
    span: Span,
    ranks: Range<Rank>,
    origin: usize,
}

pub struct Contract<'a> {
    calls: &'a [RankCall],
    /// The properties that all ranks share.
    shape: Shape,
    size: u32,
    /// For each rank, the blocks of its input, each with the bytes in those before it.
    inputs: Vec<Vec<(Span, usize)>>,
}

impl<'a> Contract<'a> {
    pub fn new(calls: &'a [RankCall]) -> Self {
        let mut contract =
            Self { calls, shape: calls[0].shape, size: calls.len() as u32, inputs: Vec::new() };
        let with_origins = |blocks: Vec<Span>| {
            let running =
                |total: &mut usize, span: Span| Some((span, std::mem::replace(total, *total + span.len)));
            blocks.into_iter().scan(0, running).collect()
        };
        contract.inputs = (0..contract.size).map(|rank| with_origins(contract.input_blocks(rank))).collect();
        contract
    }

    pub fn is_signal(&self) -> bool {
        matches!(self.shape.collective, Barrier | Fanin | Fanout)
    }

    /// A rank's memory before the call.
    pub fn start(&self, rank: Rank, values: &mut Values) -> Memory {
        let (mut memory, value) = (Memory::default(), values.id(Expression::Input(rank)));
        for &(span, origin) in &self.inputs[rank as usize] {
            memory.write(span, &[Piece { value, origin, len: span.len }]);
        }
        memory
    }

    /// The sorted, separate ranges of its output that a rank may write.
    pub fn writable(&self, rank: Rank) -> Vec<Range<usize>> {
        let in_place = self.calls[rank as usize].shape.in_place;
        let mut spans: Vec<Span> = match self.shape.collective {
            ReduceScatter | ReduceScatterv if in_place => self.input_blocks(rank),
            Bcast | Scatter | Scatterv if in_place && rank == self.shape.root => Vec::new(),
            _ => self.expected_outputs(rank).into_iter().map(|expected| expected.span).collect(),
        };
        spans.retain(|span| span.len > 0);
        spans.sort_unstable_by_key(|span| span.offset);
        spans
            .chunk_by(|a, b| a.end() == b.offset)
            .map(|run| run[0].offset..run[run.len() - 1].end())
            .collect()
    }

    pub fn check(&self, outcomes: &[Outcome], values: &mut Values) -> Result<(), Violation> {
        let mut proved = HashSet::new();
        for (rank, outcome) in (0..).zip(outcomes) {
            self.check_signals(rank, &outcome.heard).map_err(at(rank))?;
            for expected in self.expected_outputs(rank) {
                self.check_span(&expected, &outcome.memory, values, &mut proved).map_err(at(rank))?;
                if self.shape.collective == Allreduce {
                    same_trees(expected.span, &outcomes[0].memory, &outcome.memory).map_err(at(rank))?;
                }
            }
        }
        Ok(())
    }

    fn row(&self, rank: Rank, buffer: Buffer, extents: &[Extent]) -> Vec<Span> {
        let len = self.calls[rank as usize].shape.bytes;
        let block = |index: usize| match self.shape.collective.is_vector() {
            true => Span { buffer, offset: extents[index].offset, len: extents[index].len },
            false => Span { buffer, offset: index * len, len },
        };
        (0..self.size as usize).map(block).collect()
    }

    fn input_blocks(&self, rank: Rank) -> Vec<Span> {
        let RankCall { shape, input, output } = &self.calls[rank as usize];
        let buffer = if shape.in_place { Buffer::Output } else { Buffer::Input };
        match (shape.collective, rank == shape.root) {
            (Barrier | Fanin | Fanout, _) | (Bcast | Scatter | Scatterv, false) => Vec::new(),
            (Allgather | Allgatherv, _) | (Gather | Gatherv, true) if shape.in_place => {
                vec![self.row(rank, buffer, output)[rank as usize]]
            }
            (Alltoallv, _) if shape.in_place => self.row(rank, buffer, output),
            (Alltoall | Alltoallv | ReduceScatter | ReduceScatterv | Scatter | Scatterv, _) => {
                self.row(rank, buffer, input)
            }
            _ => vec![Span { buffer, offset: 0, len: shape.bytes }],
        }
    }

    fn expected_outputs(&self, rank: Rank) -> Vec<Expected> {
        let RankCall { shape, output, .. } = &self.calls[rank as usize];
        let (all, root) = (0..self.size, shape.root);
        let single = Span { buffer: Buffer::Output, offset: 0, len: shape.bytes };
        let vector = |ranks| vec![Expected { span: single, ranks, origin: 0 }];
        let own_block = |ranks: Range<Rank>, holder: Rank| {
            let (block, origin) = self.inputs[holder as usize][rank as usize];
            vec![Expected {
                span: if shape.in_place && holder == rank { block } else { single },
                ranks,
                origin,
            }]
        };
        let from_each = |block: Rank| {
            let expected = |(from, span): (Rank, Span)| Expected {
                span,
                ranks: from..from + 1,
                origin: self.inputs[from as usize][block as usize].1,
            };
            (0..).zip(self.row(rank, Buffer::Output, output)).map(expected).collect()
        };
        match shape.collective {
            Barrier | Fanin | Fanout => Vec::new(),
            Gather | Gatherv | Reduce if rank != root => Vec::new(),
            Exscan if rank == 0 => Vec::new(),
            Bcast => vector(root..root + 1),
            Allreduce | Reduce => vector(all),
            Scan => vector(0..rank + 1),
            Exscan => vector(0..rank),
            ReduceScatter | ReduceScatterv => own_block(all, rank),
            Scatter | Scatterv => own_block(root..root + 1, root),
            Allgather | Allgatherv | Gather | Gatherv => from_each(0),
            Alltoall | Alltoallv => from_each(rank),
        }
    }

    fn check_signals(&self, rank: Rank, heard: &[u64]) -> Result<(), Finding> {
        let mut awaited = match self.shape.collective {
            Barrier => 0..self.size,
            Fanin if rank == self.shape.root => 0..self.size,
            Fanout => self.shape.root..self.shape.root + 1,
            _ => 0..0,
        };
        match awaited.find(|&other| heard[other as usize / 64] >> (other % 64) & 1 == 0) {
            Some(other) => Err((Unsynchronised, format!("it may leave before rank {other} has entered"))),
            None => Ok(()),
        }
    }

    fn check_span(
        &self,
        expected: &Expected,
        memory: &Memory,
        values: &mut Values,
        proved: &mut HashSet<(Id, Range<Rank>)>,
    ) -> Result<(), Finding> {
        let Expected { span, ranks, mut origin } = Expected { ranks: expected.ranks.clone(), ..*expected };
        for piece in memory.read(span).map_err(|(_, detail)| (WrongResult, detail))? {
            let detail = || format!("{span:?} holds input byte {} in place of {origin}", piece.origin);
            ensure(piece.origin == origin, WrongResult, detail)?;
            origin += piece.len;
            if proved.insert((piece.value, ranks.clone())) {
                self.check_value(piece.value, ranks.clone(), values)
                    .map_err(|(fault, detail)| (fault, format!("{span:?} {detail}")))?;
            }
        }
        Ok(())
    }

    /// The value must be `narrow(average(sum of widen(input)))`, with each wrapper there if the call has it.
    fn check_value(&self, mut sum: Id, ranks: Range<Rank>, values: &mut Values) -> Result<(), Finding> {
        // Alone, a rank's input is its result: converting it there and back, or dividing by one, is no change.
        let (widen, average) = (self.shape.widen && self.size > 1, self.shape.average && self.size > 1);
        let misshapen =
            || (WrongResult, "is not widened, averaged and narrowed once each, as asked".to_owned());
        if widen {
            let Expression::Narrow(inner) = values.expression(sum) else { return Err(misshapen()) };
            sum = inner;
        }
        if average {
            let Expression::Average(inner) = values.expression(sum) else { return Err(misshapen()) };
            sum = inner;
        }

        let (mut terms, mut stack) = (Vec::new(), vec![sum]);
        while let Some(id) = stack.pop().filter(|_| terms.len() <= ranks.len()) {
            let input = match values.expression(id) {
                Expression::Combine(left, right) => {
                    stack.extend([right, left]);
                    continue;
                }
                Expression::Widen(inner) if widen => inner,
                _ if widen => return Err(misshapen()),
                _ => id,
            };
            let Expression::Input(rank) = values.expression(input) else { return Err(misshapen()) };
            terms.push((rank, id));
        }
        let in_order = terms.is_sorted();
        terms.sort_unstable();
        let found = || terms.iter().map(|&(rank, _)| rank);
        let detail = || format!("holds the inputs of ranks {:?}, not {ranks:?}", found().collect::<Vec<_>>());
        ensure(found().eq(ranks.clone()), WrongResult, detail)?;

        ensure(in_order || self.shape.order == Order::Any, WrongOrder, || "is not in rank order".into())?;
        let terms: Vec<Id> = terms.into_iter().map(|(_, id)| id).collect();
        let is_scan = matches!(self.shape.collective, Scan | Exscan);
        let is_canonical = self.shape.order != Order::Canonical || sum == canonical(terms, is_scan, values);
        ensure(is_canonical, WrongOrder, || "does not follow the canonical tree".into())
    }
}

/// The canonical sum. Terms are added in groups of eight, from left to right, then those sums likewise.
/// A scan counts its groups from the last term. Any other reduction first adds as many pairs, from the first
/// term on, as leave a multiple of the largest power of eight below the count.
fn canonical(mut terms: Vec<Id>, is_scan: bool, values: &mut Values) -> Id {
    let radix = CANONICAL_RADIX as usize;
    let mut add =
        |group: &[Id]| group[1..].iter().fold(group[0], |a, &b| values.id(Expression::Combine(a, b)));
    if !is_scan && terms.len() > 1 {
        let (paired, rest) = terms.split_at(2 * (terms.len() % radix.pow((terms.len() - 1).ilog(radix))));
        terms = paired.chunks(2).chain(rest.chunks(1)).map(&mut add).collect();
    }
    while terms.len() > 1 {
        terms = match is_scan {
            true => terms.rchunks(radix).rev().map(&mut add).collect(),
            false => terms.chunks(radix).map(&mut add).collect(),
        };
    }
    terms[0]
}

fn same_trees(span: Span, first: &Memory, other: &Memory) -> Result<(), Finding> {
    let is_same = align(&first.read(span)?, &other.read(span)?).all(|(a, b)| a == b);
    ensure(is_same, WrongOrder, || "its sums are grouped differently from rank 0's".into())
}
