//! Copies that are fast at every length and alignment.
//!
//! Above about 2 KiB, `memcpy` uses the `rep movsb` instruction. On AMD's Zen 3 that is 15 times slower if the
//! destination's offset in its page is 1 to 31 bytes beyond the source's. So such a copy is cut into parts for which
//! `memcpy` uses vector instructions. That costs other processors a few percent in one of 128 alignments.

use std::ptr;

const PAGE: usize = 4096;
const PART: usize = 2048;

/// Calls `copy(from, into, len)` for the whole range, or for its parts if the addresses would make `memcpy` slow.
/// Ranges that overlap are not cut.
#[inline(always)]
pub fn in_fast_parts(
    from: *const u8,
    into: *mut u8,
    len: usize,
    mut copy: impl FnMut(*const u8, *mut u8, usize),
) {
    let is_slow = len > PART
        && (1..32).contains(&(into.addr().wrapping_sub(from.addr()) % PAGE))
        && into.addr().abs_diff(from.addr()) >= len;
    if !is_slow {
        return copy(from, into, len);
    }
    for at in (0..len).step_by(PART) {
        copy(from.wrapping_add(at), into.wrapping_add(at), PART.min(len - at));
    }
}

/// [`ptr::copy_nonoverlapping`], without a call for the shortest lengths. An empty copy may have any address.
///
/// # Safety
/// As for that function.
#[inline(always)]
pub unsafe fn copy(from: *const u8, into: *mut u8, len: usize) {
    // SAFETY: both ranges are valid for `len` bytes and do not overlap, and each part lies within them.
    unsafe {
        // The first and the last word are all of one to two words.
        let ends = |word: usize| {
            ptr::copy_nonoverlapping(from, into, word);
            ptr::copy_nonoverlapping(from.add(len - word), into.add(len - word), word);
        };
        match len {
            0 => {}
            4..8 => ends(4),
            8..16 => ends(8),
            16..=32 => ends(16),
            _ => in_fast_parts(from, into, len, |from, into, len| ptr::copy_nonoverlapping(from, into, len)),
        }
    }
}

/// Copies bytes to the start of a slice, which must be long enough.
#[inline]
pub fn copy_slice(from: &[u8], into: &mut [u8]) {
    // SAFETY: both slices hold that many bytes, and a mutable one overlaps no other.
    unsafe { copy(from.as_ptr(), into[..from.len()].as_mut_ptr(), from.len()) };
}

/// Appends bytes to a vector.
#[inline]
pub fn append(from: &[u8], into: &mut Vec<u8>) {
    into.reserve(from.len());
    // SAFETY: the vector has room for the bytes, which are initialised before its length covers them.
    unsafe {
        copy(from.as_ptr(), into.as_mut_ptr().add(into.len()), from.len());
        into.set_len(into.len() + from.len());
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_long_copies_at_a_slow_distance_are_cut() {
        let parts = |distance: usize, len| {
            let (from, mut lengths) = (ptr::without_provenance::<u8>(1 << 20), Vec::new());
            in_fast_parts(from, from.wrapping_add(distance).cast_mut(), len, |_, _, len| lengths.push(len));
            lengths
        };
        assert_eq!(parts(8 * PAGE + 16, 5000), [2048, 2048, 904]);
        for (distance, len) in [(8 * PAGE, 5000), (8 * PAGE + 32, 5000), (8 * PAGE + 16, 2048), (16, 5000)] {
            assert_eq!(parts(distance, len), [len]);
        }
    }

    #[test]
    fn every_byte_is_copied_and_no_other() {
        let original: Vec<u8> = (0..5 * PAGE).map(|index| (index % 251) as u8).collect();
        for len in (0..40).chain([2048, 2049, 4096, 5000]) {
            for at in 2 * PAGE..2 * PAGE + 40 {
                let (mut got, mut expected) = (original.clone(), original.clone());
                expected.copy_within(..len, at);
                let (from, into) = got.split_at_mut(at);
                copy_slice(&from[..len], into);
                assert!(got == expected, "{len} bytes to {at}");
            }
        }
    }
}
