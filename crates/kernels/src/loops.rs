//! The loops over buffers. Each is compiled once for every instruction set that inlines it.
//!
//! Their safety conditions are those of the [`Kernel`](crate::Kernel) method of the same name.

use std::mem::MaybeUninit;

use crate::element::{Divide, Operator};
use crate::halves::Half;

/// Stops the compiler from vectorising across iterations, with gathers and overlap checks, a loop
/// whose body is vector code already.
#[inline(always)]
fn keep_loop() {
    #[cfg(all(any(target_arch = "x86_64", target_arch = "aarch64"), not(miri)))]
    // SAFETY: there is no instruction.
    unsafe {
        std::arch::asm!("", options(nomem, nostack, preserves_flags));
    }
}

/// Combines whole blocks of `BLOCK` bytes from offset `at` on, and returns where it stopped.
///
/// A block is read completely before any of it is written. So the compiler needs no proof that
/// the output is apart from the inputs, and the same vector code serves in place.
#[inline(always)]
unsafe fn combine_blocks<T: Copy, O: Operator<T>, const BLOCK: usize>(
    into: *mut u8,
    left: *const u8,
    right: *const u8,
    mut at: usize,
    bytes: usize,
) -> usize {
    while bytes - at >= BLOCK {
        let mut block = MaybeUninit::<[u8; BLOCK]>::uninit();
        // SAFETY: the block lies within all three buffers. Elements fill it, since their size is
        // a power of two and at most `BLOCK`. No access assumes alignment.
        unsafe {
            let (left, right) = (left.add(at).cast::<T>(), right.add(at).cast::<T>());
            for i in 0..BLOCK / size_of::<T>() {
                let result = O::apply(left.add(i).read_unaligned(), right.add(i).read_unaligned());
                block.as_mut_ptr().cast::<T>().add(i).write_unaligned(result);
            }
            into.add(at).copy_from_nonoverlapping(block.as_ptr().cast(), BLOCK);
        }
        at += BLOCK;
        keep_loop();
    }
    at
}

/// For elements of at most 16 bytes.
#[inline(always)]
pub unsafe fn combine<T: Copy, O: Operator<T>>(
    into: *mut u8,
    left: *const u8,
    right: *const u8,
    bytes: usize,
) {
    const { assert!(size_of::<T>() <= 16) };
    // SAFETY: the three steps cover consecutive parts of the caller's buffers.
    unsafe {
        let mut at = 0;
        if bytes >= 16 {
            at = combine_blocks::<T, O, 128>(into, left, right, at, bytes);
            at = combine_blocks::<T, O, 16>(into, left, right, at, bytes);
        }
        combine_singly::<T, O>(into.add(at), left.add(at), right.add(at), bytes % 16);
    }
}

/// For the ends of buffers, and for elements that vector instructions cannot handle.
#[inline(always)]
pub unsafe fn combine_singly<T: Copy, O: Operator<T>>(
    into: *mut u8,
    left: *const u8,
    right: *const u8,
    bytes: usize,
) {
    let (into, left, right) = (into.cast::<T>(), left.cast::<T>(), right.cast::<T>());
    for i in 0..bytes / size_of::<T>() {
        // SAFETY: element `i` lies within all three buffers.
        unsafe {
            into.add(i).write_unaligned(O::apply(left.add(i).read_unaligned(), right.add(i).read_unaligned()))
        }
    }
}

#[inline(always)]
unsafe fn map<A, B>(into: *mut u8, from: *const u8, count: usize, convert: impl Fn(A) -> B) {
    for i in 0..count {
        // SAFETY: the callers pass buffers of `count` elements each.
        unsafe { into.cast::<B>().add(i).write_unaligned(convert(from.cast::<A>().add(i).read_unaligned())) }
    }
}

#[inline(always)]
pub unsafe fn average<T: Divide>(data: *mut u8, bytes: usize, ranks: u32) {
    // SAFETY: the caller's buffer holds that many elements.
    unsafe { map(data, data, bytes / size_of::<T>(), |sum: T| sum.divide(ranks)) }
}

#[inline(always)]
pub unsafe fn widen<H: Half>(into: *mut u8, from: *const u8, narrow_bytes: usize) {
    // SAFETY: the caller's buffers hold that many elements.
    unsafe { map(into, from, narrow_bytes / size_of::<H>(), H::widen) }
}

#[inline(always)]
pub unsafe fn narrow<H: Half>(into: *mut u8, from: *const u8, narrow_bytes: usize) {
    // SAFETY: the caller's buffers hold that many elements.
    unsafe { map(into, from, narrow_bytes / size_of::<H>(), H::narrow) }
}

pub unsafe fn copy(into: *mut u8, from: *const u8, bytes: usize) {
    // SAFETY: the caller's buffers are that long and apart.
    unsafe { into.copy_from_nonoverlapping(from, bytes) }
}
