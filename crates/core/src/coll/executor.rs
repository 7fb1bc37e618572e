//! Does the copies and reductions of a checked schedule, and gives other callers the kernels on slices.

use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed};

use allhands_algorithms::{Buffer, LABEL, Rank, Span};
use allhands_kernels::{Datatype, Kernel, Op};

use super::cache::Compiled;
use crate::buffer::{RawBuf, RawBufMut, UserReduction};
use crate::channel::{Consumer, Fault, Step};
use crate::fabric::{Mapped, racy_kernel};

/// The most that is read from a local sender before it is reduced. It should still be in the cache then.
const READ_SIZE: usize = 128 << 10;
/// Shorter reductions are over before another thread has woken.
const SPLIT_FROM: usize = 128 << 10;
/// The bytes of a split reduction that a thread takes at a time: a multiple of every kernel's element.
const SLICE: usize = 32 << 10;

/// Threads that share large reductions.
pub(crate) trait Pool {
    /// Has up to so many threads call [`SplitReduction::take_part`]. It does not wait for them.
    fn share(&self, reduction: &Arc<SplitReduction>, most_threads: usize);

    /// Lets those threads have the core.
    fn yield_core(&self);
}

/// One reduction, whose slices go to whichever thread asks first.
pub(crate) struct SplitReduction {
    kernel: Kernel,
    /// The addresses of the result and of the two operands.
    buffers: [usize; 3],
    len: usize,
    next: AtomicUsize,
    done: AtomicUsize,
}

impl SplitReduction {
    /// Does what [`combine`] does. The calling thread reduces too, so it never waits for another to start.
    #[inline(never)]
    fn run(pool: &dyn Pool, kernel: Kernel, into: RawBufMut, left: RawBuf, right: RawBuf) {
        let len = into.len();
        let buffers = [into.as_const(), left, right].map(|it| start(it, len).expose_provenance());
        let reduction =
            Arc::new(Self { kernel, buffers, len, next: AtomicUsize::new(0), done: AtomicUsize::new(0) });
        pool.share(&reduction, len / SLICE);
        reduction.take_part();
        while reduction.done.load(Acquire) < len {
            pool.yield_core();
        }
    }

    /// Reduces slices until none is left.
    pub fn take_part(&self) {
        while let start = self.next.fetch_add(SLICE, Relaxed)
            && start < self.len
        {
            let len = SLICE.min(self.len - start);
            let [into, left, right] =
                self.buffers.map(|base| std::ptr::with_exposed_provenance_mut(base + start));
            // SAFETY: the slice lies within all three buffers and is this thread's alone, and `run` does not return
            // before it is done.
            unsafe { self.kernel.combine(into, left, right, len) };
            self.done.fetch_add(len, AcqRel);
        }
    }
}

/// A kernel for callers that have no checked schedule. It takes slices, and panics unless their lengths match.
#[derive(Clone, Copy)]
pub(crate) struct SliceKernel {
    kernel: Kernel,
    /// The bytes in an element as it is stored, and as it is reduced.
    stored: usize,
    reduced: usize,
    /// How many times longer [`widen`](Self::widen) makes the data.
    widening: usize,
}

impl SliceKernel {
    /// As [`Kernel::new`].
    pub fn new(datatype: Datatype, op: Op, wide: bool) -> Option<Self> {
        let (kernel, stored) = (Kernel::new(datatype, op, wide)?, datatype.size());
        let widening = if datatype.is_half() { 2 } else { 1 };
        Some(Self { kernel, stored, reduced: if wide { widening * stored } else { stored }, widening })
    }

    /// Sets `sum = sum op operand`.
    pub fn accumulate(self, sum: &mut [u8], operand: &[u8]) {
        assert!(sum.len() == operand.len() && sum.len().is_multiple_of(self.reduced));
        let into = sum.as_mut_ptr();
        // SAFETY: both hold equally many whole elements, and the borrows keep them apart.
        unsafe { self.kernel.combine(into, into, operand.as_ptr(), operand.len()) };
    }

    pub fn average(self, sums: &mut [u8], ranks: u32) {
        assert!(sums.len().is_multiple_of(self.reduced));
        // SAFETY: the slice holds whole elements.
        unsafe { self.kernel.average(sums.as_mut_ptr(), sums.len(), ranks) };
    }

    pub fn widen(self, into: &mut [u8], from: &[u8]) {
        assert!(into.len() == self.widening * from.len() && from.len().is_multiple_of(self.stored));
        // SAFETY: both hold equally many whole elements, and the borrows keep them apart.
        unsafe { self.kernel.widen(into.as_mut_ptr(), from.as_ptr(), from.len()) };
    }

    pub fn narrow(self, into: &mut [u8], from: &[u8]) {
        assert!(from.len() == self.widening * into.len() && into.len().is_multiple_of(self.stored));
        // SAFETY: both hold equally many whole elements, and the borrows keep them apart.
        unsafe { self.kernel.narrow(into.as_mut_ptr(), from.as_ptr(), into.len()) };
    }
}

/// The buffers that a segment's spans lie in, by [`Buffer`].
#[derive(Clone, Copy)]
pub(super) struct Buffers([RawBuf<'static>; 3]);

impl Buffers {
    pub const NONE: Self = Self([RawBuf::EMPTY; 3]);

    #[inline(always)]
    pub fn new(input: RawBuf<'static>, output: RawBufMut, scratch: RawBufMut) -> Self {
        Self([input, output.as_const(), scratch.as_const()])
    }

    #[inline(always)]
    pub fn read(&self, span: Span) -> RawBuf<'static> {
        self.0[span.buffer as usize].slice(span.offset, span.len)
    }

    #[inline(always)]
    pub fn write(&self, span: Span) -> RawBufMut {
        assert!(span.buffer != Buffer::Input || span.len == 0, "the input is never written");
        // SAFETY: the range is empty, or lies in one of the two buffers that were given as writable.
        unsafe { RawBufMut::new(self.read(span).as_ptr().cast_mut()) }
    }
}

#[inline(always)]
fn start(operand: RawBuf, len: usize) -> *const u8 {
    operand.slice(0, len).as_ptr().cast()
}

/// Sets `into = left op right`. `into` is whole elements, and is equal to or apart from each operand.
#[inline(always)]
pub(super) fn combine(kernel: Kernel, into: RawBufMut, left: RawBuf, right: RawBuf) {
    let len = into.len();
    if len > 0 {
        // SAFETY: all three hold `len` bytes. The schedule was checked for whole elements and for overlap.
        unsafe { kernel.combine(into.as_ptr(), start(left, len), start(right, len), len) };
    }
}

/// Copies past the cache, unless a C caller has passed buffers that overlap.
pub(super) fn stream(into: RawBufMut, from: RawBuf) {
    let len = into.len();
    if len == 0 || into.as_ptr().addr().abs_diff(start(from, len).addr()) < len {
        return into.copy_from(from);
    }
    // SAFETY: both hold `len` bytes, and they do not overlap.
    unsafe { allhands_kernels::copy_past_cache(into.as_ptr(), start(from, len), len) };
}

/// Writes zeroes, and then `length` as a label.
pub(super) fn write_label(into: RawBufMut, length: usize) {
    let padding = into.slice(0, into.len() - LABEL);
    // SAFETY: the range is writable, and holds that many bytes.
    unsafe { padding.as_ptr().write_bytes(0, padding.len()) };
    into.write(padding.len(), &(length as u64).to_ne_bytes());
}

pub(super) fn expect_label(label: RawBuf, rank: Rank, expected: usize) -> Step<()> {
    match bytemuck::pod_read_unaligned::<u64>(label.as_slice()) as usize {
        sent if sent == expected => Ok(()),
        sent => Fault::Length { rank, sent, expected }.raise(),
    }
}

/// How a call combines values.
#[derive(Clone, Copy)]
pub(super) struct Reducer<'a> {
    pub plan: &'a Compiled,
    pub user: &'a Option<UserReduction>,
}

impl Reducer<'_> {
    fn kernel(&self) -> Kernel {
        self.plan.kernel.expect("the schedule was checked to have a kernel")
    }

    #[inline(always)]
    pub fn combine(&self, into: RawBufMut, left: RawBuf, right: RawBuf) -> Step<()> {
        match (self.user, &self.plan.pool) {
            (Some(user), _) if into.len() > 0 && !user.combine(into, left, right) => {
                return Fault::Panicked.raise();
            }
            (Some(_), _) => {}
            (None, Some(pool)) if into.len() >= SPLIT_FROM => {
                SplitReduction::run(&**pool, self.kernel(), into, left, right)
            }
            (None, _) => combine(self.kernel(), into, left, right),
        }
        Ok(())
    }

    /// The same, past the cache where that is possible.
    #[inline(never)]
    fn combine_streaming(&self, into: RawBufMut, left: RawBuf, right: RawBuf) -> Step<()> {
        let Some(kernel) = self.plan.kernel.filter(|_| self.plan.pool.is_none()) else {
            return self.combine(into, left, right);
        };
        let len = into.len();
        // SAFETY: all three hold `len` bytes. The schedule was checked for whole elements and for overlap.
        unsafe { kernel.combine_past_cache(into.as_ptr(), start(left, len), start(right, len), len) };
        Ok(())
    }

    pub fn widen(&self, into: RawBufMut, from: RawBuf) {
        let len = into.len() / 2;
        // SAFETY: `from` holds half as many bytes as `into`. The schedule was checked to keep them apart.
        unsafe { self.kernel().widen(into.as_ptr(), start(from, len), len) };
    }

    pub fn narrow(&self, into: RawBufMut, from: RawBuf) {
        // SAFETY: `from` holds twice as many bytes as `into`. The schedule was checked to keep them apart.
        unsafe { self.kernel().narrow(into.as_ptr(), start(from, 2 * into.len()), into.len()) };
    }

    pub fn average(&self, sums: RawBufMut, ranks: u32) {
        // SAFETY: the bytes are writable, and the schedule was checked for whole elements.
        unsafe { self.kernel().average(sums.as_ptr(), sums.len(), ranks) };
    }
}

/// What a message's bytes are to a step.
#[derive(Clone, Copy)]
pub(super) enum Role {
    /// They are the result.
    Result,
    /// They are the right operand, after these values.
    After(RawBuf<'static>),
    /// They are the left operand, before these values.
    Before(RawBuf<'static>),
}

/// Where a message's bytes go.
pub(super) struct Target {
    pub into: RawBufMut,
    pub role: Role,
    /// Whether the result is written past the cache.
    pub streams: bool,
}

/// Copies or reduces a message's pieces.
pub(super) struct Accumulate<'a> {
    pub reducer: Reducer<'a>,
    pub target: &'a Target,
}

impl Consumer for Accumulate<'_> {
    fn destination(&self) -> Option<RawBufMut> {
        matches!(self.target.role, Role::Result).then_some(self.target.into)
    }

    fn read_size(&self) -> usize {
        let size = READ_SIZE * if self.reducer.plan.pool.is_some() { 8 } else { 1 };
        size - size % self.reducer.plan.grain as usize
    }

    fn wants_racy(&self) -> bool {
        self.target.streams
    }

    fn consume_racy(&self, message: Mapped, offset: usize, len: usize) -> bool {
        let (into, from) = (self.target.into.slice(offset, len).as_ptr(), message.part(offset, len));
        let (left, right) = match self.target.role {
            Role::Result => {
                // SAFETY: both hold `len` bytes, and lie in different mappings. The kernel only copies.
                return unsafe { racy_kernel(|| allhands_kernels::copy_past_cache(into, from, len)) };
            }
            Role::After(left) => (start(left.skip(offset), len), from),
            Role::Before(right) => (from, start(right.skip(offset), len)),
        };
        let Compiled { kernel: Some(kernel), pool: None, .. } = self.reducer.plan else { return false };
        // SAFETY: all three hold `len` bytes of whole elements, and `into` is equal to or apart from each operand. A
        // built-in kernel works element by element, on types for which all bits are valid.
        unsafe {
            racy_kernel(|| match self.target.streams {
                true => kernel.combine_past_cache(into, left, right, len),
                false => kernel.combine(into, left, right, len),
            })
        }
    }

    #[inline(always)]
    fn consume(&self, offset: usize, piece: &[u8]) -> Step<()> {
        let into = self.target.into.slice(offset, piece.len());
        let (left, right) = match self.target.role {
            _ if piece.is_empty() => return Ok(()),
            Role::Result if self.target.streams => {
                stream(into, piece.into());
                return Ok(());
            }
            Role::Result => return into.consume(0, piece),
            Role::After(left) => (left.skip(offset), piece.into()),
            Role::Before(right) => (piece.into(), right.skip(offset)),
        };
        if self.target.streams {
            self.reducer.combine_streaming(into, left, right)
        } else {
            self.reducer.combine(into, left, right)
        }
    }
}
