//! Atomic updates of memory that others may be writing at the same time.

use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicU32, AtomicU64};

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

/// Applies an update, and returns the previous value. `None` unless `place` is an aligned word.
///
/// # Safety
/// `place` is valid for `width` bytes, and nothing holds a plain reference to them.
#[inline(always)]
pub(crate) unsafe fn apply(update: Update, place: *mut u8, width: usize) -> Option<u64> {
    macro_rules! on {
        ($atomic:ty) => {{
            // SAFETY: the place is aligned, and the caller vouches for the rest.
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
    match width {
        4 if place.cast::<u32>().is_aligned() => Some(on!(AtomicU32).into()),
        8 if place.cast::<u64>().is_aligned() => Some(on!(AtomicU64)),
        _ => None,
    }
}
