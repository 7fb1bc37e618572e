//! Turns typed buffers into an untyped operation. These checks are what keeps the engine within the buffers.

use std::cell::Cell;

use allhands_core::{self as core, Collective, Extent, Extents, Pieces};
use allhands_frontend::counted;
use allhands_frontend::errors::{indivisible, no_such_root};

use super::Layout;
use crate::transfer::as_bytes;
use crate::{Buffers, Error, Operator, Result, Team};

/// An error says why the arguments are refused.
pub(super) type Checked<T = ()> = Result<T, String>;

pub(super) trait Describe {
    const COLLECTIVE: Collective;

    fn describe(&mut self, call: &mut Call<'_>) -> Checked;
}

thread_local! {
    /// The memory of the latest v-collective's extents, for the next one.
    static SPARE: Cell<[Vec<Extent>; 2]> = const { Cell::new([Vec::new(), Vec::new()]) };
}

#[inline]
pub(super) fn run<D: Describe>(collective: &mut D, team: &Team) -> Result<()> {
    // SAFETY: `Call` has checked the lengths, the borrows keep the buffers apart, and they outlast this call.
    let run = |operation: &core::Operation, pieces| unsafe {
        match pieces {
            None => team.inner.run(operation),
            Some(pieces) => team.inner.start_fused(operation, pieces, true).map(drop),
        }
    };
    described(collective, team, run).unwrap_or_else(|cause| Err(team.inner.refuse(D::COLLECTIVE, &cause)))
}

/// # Safety
/// As for [`crate::Operation::start`].
#[inline]
pub(super) unsafe fn start<D: Describe>(collective: &mut D, team: &Team) -> Result<core::Request> {
    // SAFETY: `Call` has checked the lengths, the borrows keep the buffers apart, and the caller keeps them until
    // the request has ended.
    let start = |operation: &core::Operation, pieces| unsafe {
        match pieces {
            None => team.inner.start(operation),
            Some(pieces) => team.inner.start_fused(operation, pieces, false),
        }
    };
    described(collective, team, start).unwrap_or_else(|cause| Err(team.inner.refuse(D::COLLECTIVE, &cause)))
}

pub(super) fn prepare<D: Describe>(collective: &mut D, team: &Team) -> Result<core::Prepared> {
    // SAFETY: the operator is borrowed during this call.
    let prepare = |operation: &core::Operation, _| unsafe { team.inner.prepare(operation) };
    described(collective, team, prepare).unwrap_or_else(|cause| {
        let (name, rank, size) = (D::COLLECTIVE.name(), team.rank(), team.size());
        Err(Error::invalid(format!("{name} on rank {rank} of {size} was refused: {cause}")))
    })
}

#[inline(always)]
fn described<D: Describe, T>(
    collective: &mut D,
    team: &Team,
    then: impl FnOnce(&core::Operation, Option<Pieces>) -> T,
) -> Checked<T> {
    let is_vector = const { D::COLLECTIVE.is_vector() };
    let mut extents =
        if is_vector { SPARE.try_with(Cell::take).unwrap_or_default() } else { Default::default() };
    extents.iter_mut().for_each(Vec::clear);
    let [sent, received] = &mut extents;
    let operation = core::Operation::new(D::COLLECTIVE);
    let mut call = Call { rank: team.rank(), size: team.size(), operation, pieces: None, sent, received };
    collective.describe(&mut call)?;
    let outcome = then(
        &core::Operation { extents: Extents { input: call.sent, output: call.received }, ..call.operation },
        call.pieces,
    );
    if is_vector {
        // While the thread ends, there is no next call.
        let _ = SPARE.try_with(|spare| spare.set(extents));
    }
    Ok(outcome)
}

/// An operation that is being filled in. There is a method for each arrangement of buffers.
pub(super) struct Call<'a> {
    rank: usize,
    size: usize,
    operation: core::Operation<'static>,
    /// Where a fused list's result belongs.
    pieces: Option<Pieces>,
    sent: &'a mut Vec<Extent>,
    received: &'a mut Vec<Extent>,
}

impl Call<'_> {
    /// Sets the root, and returns whether it is this rank.
    #[inline(always)]
    pub fn root(&mut self, root: usize) -> Checked<bool> {
        if root >= self.size {
            return Err(no_such_root(root, self.size));
        }
        self.operation.root = root;
        Ok(root == self.rank)
    }

    #[inline(always)]
    pub fn reduce<T>(&mut self, operator: &impl Operator<T>) -> &mut Self {
        self.operation.reduction = operator.reduction();
        self
    }

    /// A rank that only sends: its input, or else its one buffer.
    #[inline(always)]
    pub fn send_only(&mut self, buffers: &mut impl Buffers) -> Checked {
        buffers.pack()?;
        let (input, output) = self.sides(buffers);
        let input = input.unwrap_or(output);
        (self.operation.input, self.operation.bytes) = (input.cast(), as_bytes(input).len());
        Ok(())
    }

    /// A rank that only receives.
    #[inline(always)]
    pub fn receive_only(&mut self, buffers: &mut impl Buffers) -> Checked {
        self.pieces = buffers.pack()?;
        let (_, output) = self.sides(buffers);
        (self.operation.bytes, self.operation.output) = (as_bytes(output).len(), output.cast());
        Ok(())
    }

    /// A vector in, and a vector out.
    #[inline(always)]
    pub fn one_to_one<B: Buffers>(&mut self, buffers: &mut B) -> Checked {
        let (input, output) = self.set_buffers(buffers)?;
        self.count::<B>(same_length(input, output)?)
    }

    /// A block for each rank in, and one from each rank out.
    #[inline(always)]
    pub fn all_to_all<B: Buffers>(&mut self, buffers: &mut B) -> Checked {
        let (input, output) = self.set_buffers(buffers)?;
        self.count::<B>(self.divide(same_length(input, output)?)?)
    }

    /// One block in, and one from each rank out.
    #[inline(always)]
    pub fn one_to_all<B: Buffers>(&mut self, buffers: &mut B) -> Checked {
        self.count_blocks::<B>(buffers, |input, output| (input, output, ["input", "output"]))
    }

    /// A block for each rank in, and one out.
    #[inline(always)]
    pub fn all_to_one<B: Buffers>(&mut self, buffers: &mut B) -> Checked {
        self.count_blocks::<B>(buffers, |input, output| (output, input, ["output", "input"]))
    }

    /// One block in, and the blocks of `layout` out.
    pub fn one_to_layout<B: Buffers>(&mut self, buffers: &mut B, layout: &impl Layout) -> Checked {
        let (input, output) = self.set_buffers(buffers)?;
        let own = self.lay_out::<B>(Side::Receive, layout, output)?;
        self.own_block::<B>(own, input, "input")
    }

    /// The blocks of `layout` in, and one out.
    pub fn layout_to_one<B: Buffers>(&mut self, buffers: &mut B, layout: &impl Layout) -> Checked {
        let (input, output) = self.set_buffers(buffers)?;
        let own = self.lay_out::<B>(Side::Send, layout, input.unwrap_or(output))?;
        self.own_block::<B>(own, input.map(|_| output), "output")
    }

    /// The blocks of `sent` in, unless in place, and those of `received` out.
    pub fn layout_to_layout<B: Buffers>(
        &mut self,
        buffers: &mut B,
        sent: Option<&impl Layout>,
        received: &impl Layout,
    ) -> Checked {
        let (input, output) = self.set_buffers(buffers)?;
        if let Some((layout, input)) = sent.zip(input) {
            self.lay_out::<B>(Side::Send, layout, input)?;
        }
        self.lay_out::<B>(Side::Receive, received, output).map(drop)
    }

    /// Notes the buffers' kind of memory, and returns where they are.
    #[inline(always)]
    fn sides<B: Buffers>(&mut self, buffers: &mut B) -> (Option<*const [B::Element]>, *mut [B::Element]) {
        let sides = buffers.locate_sides();
        self.operation.memory = sides.memory;
        (sides.input, sides.output)
    }

    /// Points the operation at the buffers, and returns their lengths.
    #[inline(always)]
    fn set_buffers(&mut self, buffers: &mut impl Buffers) -> Checked<(Option<usize>, usize)> {
        self.pieces = buffers.pack()?;
        let (input, output) = self.sides(buffers);
        let lengths = (input.map(|it| it.len()), output.len());
        self.operation.in_place = input.is_none();
        self.operation.input = input.map_or(std::ptr::null(), |input| input.cast());
        self.operation.output = output.cast();
        Ok(lengths)
    }

    #[inline(always)]
    fn count<B: Buffers>(&mut self, elements: usize) -> Checked {
        self.operation.bytes = elements * size_of::<B::Element>();
        Ok(())
    }

    /// `sort` is given the lengths of the input and the output. It returns that of the side with one block, that of
    /// the side with all, and their names.
    #[inline(always)]
    fn count_blocks<B: Buffers>(
        &mut self,
        buffers: &mut B,
        sort: impl FnOnce(usize, usize) -> (usize, usize, [&'static str; 2]),
    ) -> Checked {
        let (input, output) = self.set_buffers(buffers)?;
        let Some(input) = input else { return self.count::<B>(self.divide(output)?) };
        let (one, all, names) = sort(input, output);
        if one.checked_mul(self.size) != Some(all) {
            return Err(not_a_block_each(one, all, self.size, names));
        }
        self.count::<B>(one)
    }

    #[inline(always)]
    fn divide(&self, length: usize) -> Checked<usize> {
        if length.is_multiple_of(self.size) {
            Ok(length / self.size)
        } else {
            Err(indivisible(length, self.size))
        }
    }

    fn own_block<B: Buffers>(&mut self, own: usize, buffer: Option<usize>, name: &str) -> Checked {
        match buffer {
            Some(length) if length != own => Err(format!(
                "the {name} has {}, but entry {}, this rank's own, has {own}; make them equal",
                counted(length, "element"),
                self.rank
            )),
            _ => self.count::<B>(own),
        }
    }

    /// Places a layout in a buffer of `length` elements, and returns the length of this rank's block.
    fn lay_out<B: Buffers>(&mut self, side: Side, layout: &impl Layout, length: usize) -> Checked<usize> {
        let (name, extents) = match side {
            Side::Send => ("send", &mut *self.sent),
            Side::Receive => ("receive", &mut *self.received),
        };
        let element = size_of::<B::Element>();
        super::place_blocks(name, layout, self.size, (length, element), extents)?;
        Ok(layout.ranges().nth(self.rank).map_or(0, |own| own.len()))
    }
}

enum Side {
    Send,
    Receive,
}

#[inline(always)]
fn same_length(input: Option<usize>, output: usize) -> Checked<usize> {
    match input {
        Some(input) if input != output => Err(unequal(input, output)),
        _ => Ok(output),
    }
}

#[cold]
fn unequal(input: usize, output: usize) -> String {
    format!("the input has {} and the output {output}; give them the same length", counted(input, "element"))
}

#[cold]
fn not_a_block_each(one: usize, all: usize, size: usize, [single, whole]: [&str; 2]) -> String {
    let wanted = one as u128 * size as u128;
    format!(
        "the {single} has {}, so with {size} ranks the {whole} needs {wanted}, but it has {all}",
        counted(one, "element")
    )
}
