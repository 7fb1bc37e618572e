//! The application's memory, which shows any access out of bounds or after its operation has ended.

use std::ptr;

use super::world;
use crate::buffer::{RawBuf, RawBufMut};

const POISON: u32 = 0xDEAD_BEEF;
/// The words of poison on either side.
const GUARD: usize = 4;

/// Words of 32 bits, aligned like those of 64. Once it is dropped, it is poisoned and kept until the run ends.
pub struct Buffer {
    memory: Vec<u64>,
    len: usize,
}

pub struct Released(Vec<u64>);

/// The word at this index of the data that has this name.
pub fn word(name: u64, index: usize) -> u32 {
    (name.wrapping_add(index as u64).wrapping_mul(0x9E37_79B9_7F4A_7C15) >> 32) as u32
}

impl Buffer {
    /// A buffer of poison.
    pub fn new(len: usize) -> Self {
        world::with(|world| world.ledger.buffers += 1);
        Self { memory: vec![bytemuck::cast([POISON; 2]); len.div_ceil(2) + GUARD], len }
    }

    pub fn of(words: &[u32]) -> Self {
        let mut buffer = Self::new(words.len());
        bytemuck::cast_slice_mut(&mut buffer.memory)[GUARD..][..words.len()].copy_from_slice(words);
        buffer
    }

    pub fn words(&self) -> &[u32] {
        &bytemuck::cast_slice(&self.memory)[GUARD..][..self.len]
    }

    pub fn as_ptr(&mut self) -> *mut u8 {
        self.memory.as_mut_ptr().cast::<u32>().wrapping_add(GUARD).cast()
    }

    /// For an operation whose request is then given this buffer.
    pub fn output(&mut self) -> RawBufMut {
        // SAFETY: the memory stays allocated until the run has ended, and no engine runs after that.
        unsafe { RawBufMut::new(ptr::slice_from_raw_parts_mut(self.as_ptr(), self.len * 4)) }
    }

    pub fn input(&mut self) -> RawBuf<'static> {
        self.output().as_const()
    }

    #[track_caller]
    pub fn expect(&self, from: usize, expected: &[u32], what: &str) {
        let found = &self.words()[from..][..expected.len()];
        if found != expected {
            let index = found.iter().zip(expected).position(|(a, b)| a != b).unwrap_or(0);
            panic!("{what}: word {} is {:#x}, not {:#x}", from + index, found[index], expected[index]);
        }
    }
}

impl Drop for Buffer {
    fn drop(&mut self) {
        if std::thread::panicking() {
            return;
        }
        let words: &mut [u32] = bytemuck::cast_slice_mut(&mut self.memory);
        let mut guards = words[..GUARD].iter().chain(&words[GUARD + self.len..]);
        assert!(guards.all(|&word| word == POISON), "something wrote outside a buffer");
        words.fill(POISON);
        let range = words.as_ptr_range();
        world::with(|world| {
            assert!(
                !world.medium.transfers.touch(range.start.addr()..range.end.addr()),
                "a transport still has the buffer of an operation that has ended"
            );
            world.ledger.buffers -= 1;
            world.ledger.released.push(Released(std::mem::take(&mut self.memory)));
        });
    }
}

impl Released {
    pub fn is_untouched(&self) -> bool {
        self.0.iter().fold(true, |all, &pair| all & (pair == bytemuck::cast([POISON; 2])))
    }
}
