//! From MPI-style counts and displacements to the extents of an operation.

use allhands_core::Extent;

/// The length of `count` elements of `element` bytes, if that fits in memory.
#[inline(always)]
pub fn bytes(count: u64, element: usize) -> Option<usize> {
    isize::try_from(u128::from(count) * element as u128).ok().map(|bytes| bytes as usize)
}

/// Lays the blocks end to end, and returns their total length.
pub fn pack(blocks: &mut [Extent]) -> usize {
    blocks.iter_mut().fold(0, |offset: usize, block| {
        block.offset = offset;
        offset.saturating_add(block.len)
    })
}

/// Turns offsets that are signed displacements from `buffer` into offsets from the lowest block, and returns
/// that block's address. Displacements may be negative, or addresses themselves if the buffer is null.
pub fn rebase(buffer: *mut u8, blocks: &mut [Extent]) -> *mut u8 {
    let filled = blocks.iter().filter(|block| block.len > 0);
    let lowest = filled.map(|block| block.offset as isize).min().unwrap_or(0);
    for block in blocks {
        block.offset = if block.len > 0 { block.offset.wrapping_sub(lowest as usize) } else { 0 };
    }
    std::ptr::with_exposed_provenance_mut(buffer.expose_provenance().wrapping_add_signed(lowest))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn offsets_count_from_the_lowest_block_that_is_not_empty() {
        let mut blocks =
            [(8, 4), (-100, 0), (-16, 8)].map(|(at, len): (isize, _)| Extent { offset: at as _, len });
        assert_eq!(rebase(std::ptr::without_provenance_mut(1000), &mut blocks).addr(), 984);
        assert_eq!(blocks.map(|block| block.offset), [24, 0, 0]);
        assert_eq!(pack(&mut blocks), 12);
        assert_eq!(blocks.map(|block| block.offset), [0, 4, 4]);
    }
}
