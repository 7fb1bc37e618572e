//! Memory that others may be writing at the same time. Nothing makes a reference to its bytes.

use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicU32, AtomicU64};

use crate::buffer::{RawBuf, RawBufMut};
use crate::fabric::{SharedRegion, racy_copy};

/// An atomic change of one element of 32 or 64 bits.
#[derive(Clone, Copy, Debug)]
pub struct Update {
    /// What is done.
    pub kind: UpdateKind,
    /// The other operand, or the new value.
    pub operand: u64,
    /// What a compare-and-swap must find.
    pub expected: u64,
}

/// What an [`Update`] does.
#[derive(Clone, Copy, Debug)]
#[allow(missing_docs, reason = "they are named after the methods of the standard atomics")]
pub enum UpdateKind {
    Load,
    Swap,
    CompareExchange,
    Add,
    And,
    Or,
    Xor,
}

impl Update {
    pub(crate) fn encode(self, width: u32) -> [u64; 4] {
        [self.kind as u64, self.operand, self.expected, width.into()]
    }

    pub(crate) fn decode(bytes: &[u8]) -> Option<(Self, usize)> {
        use UpdateKind::*;
        let [kind, operand, expected, width]: [u64; 4] = bytemuck::try_pod_read_unaligned(bytes).ok()?;
        let kind = *[Load, Swap, CompareExchange, Add, And, Or, Xor].get(kind as usize)?;
        Some((Self { kind, operand, expected }, width as usize))
    }
}

/// A region's bytes, or some of them.
#[derive(Clone, Copy)]
pub(crate) struct RacyBuf {
    start: *mut u8,
    len: usize,
}

// SAFETY: all access through this type is atomic or a racy copy.
unsafe impl Send for RacyBuf {}
// SAFETY: as above.
unsafe impl Sync for RacyBuf {}

/// A region in shared memory, with its length.
pub(crate) struct Mapping(pub SharedRegion, pub usize);

impl Mapping {
    /// The caller keeps the mapping as long as it uses these. A forked child has no mapping, and must not call this.
    #[inline(always)]
    pub fn bytes(&self) -> RacyBuf {
        RacyBuf { start: self.0.bytes(), len: self.1 }
    }
}

impl RacyBuf {
    /// # Safety
    /// The memory stays valid as long as this value or a copy is used, and is accessed only through them meanwhile.
    pub unsafe fn new(start: *mut u8, len: usize) -> Self {
        Self { start, len }
    }

    pub fn as_ptr(self) -> *mut u8 {
        self.start
    }

    pub fn as_raw(self) -> *mut [u8] {
        std::ptr::slice_from_raw_parts_mut(self.start, self.len)
    }

    /// Zeroed, aligned memory that is never freed.
    #[cfg(test)]
    pub fn leaked(len: usize) -> Self {
        Self { start: vec![0u64; len.div_ceil(8)].leak().as_mut_ptr().cast(), len }
    }

    /// `None` unless the range lies within the buffer.
    #[inline(always)]
    pub fn slice(self, offset: usize, len: usize) -> Option<Self> {
        offset
            .checked_add(len)
            .filter(|&end| end <= self.len)
            .map(|_| Self { start: self.start.wrapping_add(offset), len })
    }

    /// Copies all the bytes to the start of `into`.
    #[inline(always)]
    pub fn read(self, into: RawBufMut) {
        // SAFETY: this buffer is valid and tolerates races, and the checked range of `into` is writable.
        unsafe { racy_copy(self.start, into.slice(0, self.len).as_ptr(), self.len) };
    }

    #[inline(always)]
    pub fn read_into_slice(self, into: &mut [u8]) {
        // SAFETY: as above.
        unsafe { racy_copy(self.start, into[..self.len].as_mut_ptr(), self.len) };
    }

    /// Fills the buffer from the start of `from`.
    #[inline(always)]
    pub fn write(self, from: RawBuf) {
        // SAFETY: this buffer is valid and tolerates races, and the checked range of `from` is readable.
        unsafe { racy_copy(from.slice(0, self.len).as_ptr().cast(), self.start, self.len) };
    }

    #[inline(always)]
    pub fn copy_from(self, from: Self) {
        // SAFETY: both are valid for the shorter length, and tolerate races.
        unsafe { racy_copy(from.start, self.start, self.len.min(from.len)) };
    }

    /// Applies an update, and returns the previous value. `None` unless the buffer is an aligned word.
    #[inline(always)]
    pub fn update(self, update: Update) -> Option<u64> {
        let place = self.start;
        macro_rules! on {
            ($atomic:ty) => {{
                // SAFETY: the word is aligned and valid, and all other access to it is atomic or a racy copy.
                let (word, operand) = (unsafe { <$atomic>::from_ptr(place.cast()) }, update.operand as _);
                match update.kind {
                    UpdateKind::Load => word.load(SeqCst),
                    UpdateKind::Swap => word.swap(operand, SeqCst),
                    UpdateKind::CompareExchange => word
                        .compare_exchange(update.expected as _, operand, SeqCst, SeqCst)
                        .unwrap_or_else(|it| it),
                    UpdateKind::Add => word.fetch_add(operand, SeqCst),
                    UpdateKind::And => word.fetch_and(operand, SeqCst),
                    UpdateKind::Or => word.fetch_or(operand, SeqCst),
                    UpdateKind::Xor => word.fetch_xor(operand, SeqCst),
                }
            }};
        }
        match self.len {
            4 if place.cast::<u32>().is_aligned() => Some(on!(AtomicU32).into()),
            8 if place.cast::<u64>().is_aligned() => Some(on!(AtomicU64)),
            _ => None,
        }
    }
}
