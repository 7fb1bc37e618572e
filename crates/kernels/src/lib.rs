//! Internal to allhands: datatypes and reduction kernels.
//!
//! A [`Kernel`] reduces untyped bytes with the widest vector instructions that the processor has.
//! Ranks on different processors must agree bit for bit, so every result is pinned down:
//!
//! - Integers wrap. Their average is the wrapped sum, divided and rounded toward zero.
//! - Logical operations give 0 or 1.
//! - Floats round to nearest even, and multiplications are never fused with additions.
//! - `Min` and `Max` are IEEE 754-2019's `minimum` and `maximum`: a NaN wins, and -0 is below +0.
//! - Wherever `combine` or `average` yields a NaN, it is the positive quiet NaN without payload.
//! - `MinLoc` and `MaxLoc` return one of the two pairs unchanged. A NaN wins, and the lower index
//!   wins among values that compare equal or are both NaN.

mod element;
mod halves;
mod isa;
mod loops;
mod stream;
mod table;
#[cfg(test)]
mod tests;
mod types;
#[cfg(target_arch = "x86_64")]
mod x87;

use table::{Entry, Table};
pub use types::{Datatype, Located, Op};

const CACHE_LINE: usize = 64;
/// From this many bytes on, it pays to start the vector loop on a cache line of the output.
const ALIGN_FROM: usize = 2048;

/// The code for one operation on one datatype.
#[derive(Clone, Copy, Debug)]
pub struct Kernel(&'static Entry);

impl Kernel {
    /// Looks up the kernel, or returns `None` if the pair has no meaning.
    ///
    /// With `wide`, which only [`Datatype::is_half`] types have, [`combine`](Self::combine) and
    /// [`average`](Self::average) work on `f32`.
    #[inline]
    pub fn new(datatype: Datatype, op: Op, wide: bool) -> Option<Kernel> {
        Table::best().find(datatype, op, wide).map(Kernel)
    }

    /// Sets `into[i] = left[i] op right[i]`. [`Op::Avg`] sums.
    ///
    /// # Safety
    /// All three point to `bytes` valid bytes, a whole number of elements, at any alignment.
    /// `into` either equals an input or does not overlap it.
    #[inline]
    pub unsafe fn combine(&self, into: *mut u8, left: *const u8, right: *const u8, bytes: usize) {
        // SAFETY: each buffer holds `bytes` of whole elements, `into` equals an input or is apart from it, and the
        // table has only kernels that this processor can run.
        unsafe {
            if bytes < ALIGN_FROM {
                (self.0.combine)(into, left, right, bytes);
            } else {
                self.combine_large(into, left, right, bytes);
            }
        }
    }

    #[inline(never)]
    unsafe fn combine_large(&self, into: *mut u8, left: *const u8, right: *const u8, bytes: usize) {
        // SAFETY: as for `combine`; every part is a whole number of elements within the buffers.
        unsafe {
            if bytes >= stream::FROM {
                return self.combine_past_cache(into, left, right, bytes);
            }
            let part = |place, at, length| (self.0.combine)(place, left.add(at), right.add(at), length);
            // A vector store that straddles two cache lines costs as much as two.
            let head = (into.addr().wrapping_neg() % CACHE_LINE) & !(self.0.element_size - 1);
            part(into, 0, head);
            part(into.add(head), head, bytes - head);
        }
    }

    /// [`combine`](Self::combine) for a piece of an output that no cache will hold.
    ///
    /// # Safety
    /// As for `combine`.
    pub unsafe fn combine_past_cache(&self, into: *mut u8, left: *const u8, right: *const u8, bytes: usize) {
        // SAFETY: as for `combine`; every part is a whole number of elements within the buffers.
        unsafe {
            let part = |place, at, length| (self.0.combine)(place, left.add(at), right.add(at), length);
            stream::fill(into, bytes, self.0.element_size, [(left, CACHE_LINE), (right, CACHE_LINE)], part);
        }
    }

    /// Divides every element by `ranks`, which turns a sum into an average. Leaves pairs alone.
    ///
    /// # Safety
    /// `data` points to `bytes` valid bytes, a whole number of elements, at any alignment.
    #[inline]
    pub unsafe fn average(&self, data: *mut u8, bytes: usize, ranks: u32) {
        // SAFETY: `data` holds `bytes` of whole elements, and the table has only kernels that this processor can run.
        unsafe { (self.0.average)(data, bytes, ranks.max(1)) }
    }

    /// Converts 16-bit floats to `f32`, exactly. Other datatypes are copied.
    ///
    /// # Safety
    /// `from` points to `narrow_bytes` valid bytes and `into` to as many converted elements, at
    /// any alignment. They do not overlap.
    pub unsafe fn widen(&self, into: *mut u8, from: *const u8, narrow_bytes: usize) {
        // SAFETY: both buffers hold that many elements and are apart, every part lies within them, and the table has
        // only kernels that this processor can run.
        unsafe {
            if narrow_bytes < stream::FROM / 2 || !self.0.is_half {
                return (self.0.widen)(into, from, narrow_bytes);
            }
            let part = |place, at, length| (self.0.widen)(place, from.add(at / 2), length / 2);
            stream::fill(into, 2 * narrow_bytes, size_of::<f32>(), [(from, CACHE_LINE / 2)], part);
        }
    }

    /// Rounds `f32` to 16-bit floats, to nearest even. Other datatypes are copied.
    ///
    /// # Safety
    /// `into` points to `narrow_bytes` valid bytes and `from` to as many unconverted elements, at
    /// any alignment. They do not overlap.
    pub unsafe fn narrow(&self, into: *mut u8, from: *const u8, narrow_bytes: usize) {
        // SAFETY: both buffers hold that many elements and are apart, every part lies within them, and the table has
        // only kernels that this processor can run.
        unsafe {
            if narrow_bytes < stream::FROM || !self.0.is_half {
                return (self.0.narrow)(into, from, narrow_bytes);
            }
            let part = |place, at: usize, length| (self.0.narrow)(place, from.add(2 * at), length);
            stream::fill(into, narrow_bytes, size_of::<u16>(), [(from, 2 * CACHE_LINE)], part);
        }
    }
}

/// Copies to a piece of an output that no cache will hold.
///
/// # Safety
/// As for [`std::ptr::copy_nonoverlapping`].
pub unsafe fn copy_past_cache(into: *mut u8, from: *const u8, bytes: usize) {
    // SAFETY: every part lies within the buffers.
    unsafe {
        let part = |place, at, length| std::ptr::copy_nonoverlapping(from.add(at), place, length);
        stream::fill(into, bytes, 1, [(from, CACHE_LINE)], part);
    }
}

/// Names the instructions that kernels use here: `avx512`, `avx2`, `sse2`, `neon` or `portable`.
pub fn instruction_set() -> &'static str {
    Table::best().name
}
