//! Non-temporal stores: writing an output that no cache holds without first reading it in, as large copies do.

use crate::CACHE_LINE;

/// Outputs of this size leave the cache before anybody can use them.
pub const FROM: usize = 16 << 20;

/// An input buffer, and how many of its bytes make one cache line of output.
pub type Input = (*const u8, usize);

/// Fills `bytes` at `into` by calls of `produce(place, offset, length)`, which writes that part
/// of the output to `place`.
///
/// # Safety
/// `into` is valid for `bytes`, a multiple of `element_size`, which is a power of two up to 32.
#[cfg(target_arch = "x86_64")]
#[inline(always)]
pub unsafe fn fill<const N: usize>(
    into: *mut u8,
    bytes: usize,
    element_size: usize,
    inputs: [Input; N],
    produce: impl Fn(*mut u8, usize, usize),
) {
    use std::arch::x86_64::*;
    const PIECE: usize = 4 * CACHE_LINE;
    const LINES_AHEAD: usize = 32;
    /// The hardware prefetches within a page, so several places at once keep more reads in flight.
    const STREAMS: usize = 4;
    #[repr(align(64))]
    struct Piece([__m128i; PIECE / size_of::<__m128i>()]);

    let in_place = inputs.iter().any(|&(input, _)| input == into.cast_const());
    if !into.addr().is_multiple_of(element_size) {
        return produce(into, 0, bytes);
    }
    let head = (into.addr().wrapping_neg() % CACHE_LINE).min(bytes);
    let per_stream = (bytes - head) / (STREAMS * PIECE) * PIECE;
    let tail = head + STREAMS * per_stream;
    produce(into, 0, head);
    // SAFETY: every piece lies within the output and starts on a cache line. Prefetches do not
    // fault. The fence orders the streamed stores before whatever publishes them.
    unsafe {
        let mut piece = Piece([_mm_setzero_si128(); _]);
        for start in (head..head + per_stream).step_by(PIECE) {
            for at in (0..STREAMS).map(|i| start + i * per_stream) {
                for (input, bytes_per_line) in inputs {
                    let ahead = input.wrapping_add((at / CACHE_LINE + LINES_AHEAD) * bytes_per_line);
                    for offset in (0..PIECE / CACHE_LINE * bytes_per_line).step_by(CACHE_LINE) {
                        _mm_prefetch::<_MM_HINT_T1>(ahead.wrapping_add(offset).cast());
                    }
                }
                if in_place {
                    produce(into.add(at), at, PIECE);
                    continue;
                }
                produce(piece.0.as_mut_ptr().cast(), at, PIECE);
                for (i, &vector) in piece.0.iter().enumerate() {
                    _mm_stream_si128(into.add(at).cast::<__m128i>().add(i), vector);
                }
            }
        }
        _mm_sfence();
        produce(into.add(tail), tail, bytes - tail);
    }
}

/// Other processors notice by themselves that whole lines are being written.
#[cfg(not(target_arch = "x86_64"))]
pub unsafe fn fill<const N: usize>(
    into: *mut u8,
    bytes: usize,
    element_size: usize,
    _inputs: [Input; N],
    produce: impl Fn(*mut u8, usize, usize),
) {
    debug_assert!(element_size <= CACHE_LINE);
    produce(into, 0, bytes);
}
