//! Keeps count of who still reads which of a rank's chunks.

use std::collections::VecDeque;

use crate::layout::CHUNKS;

/// Chunks in rotation from the start. Finding free ones costs a cache miss, which this many share.
const FIRST_CHUNKS: usize = 16;

/// Remembers where a payload was staged, so that sending it to further ranks does not copy it again.
#[derive(Clone, Copy, Debug, Default)]
pub struct Staged(Option<(u32, u64)>);

#[derive(Clone, Copy, Default)]
struct Use {
    readers: u32,
    /// How often the chunk was freed.
    turn: u64,
}

pub(crate) struct Pool {
    uses: Vec<Use>,
    free: VecDeque<u32>,
}

impl Pool {
    pub fn new() -> Self {
        Self { uses: vec![Use::default(); FIRST_CHUNKS], free: (0..FIRST_CHUNKS as u32).collect() }
    }

    /// Adds a reader to the chunk that holds the payload, if one still does.
    #[inline]
    pub fn share(&mut self, staged: Staged) -> Option<u32> {
        let (chunk, turn) = staged.0?;
        let used = &mut self.uses[chunk as usize];
        (used.turn == turn).then(|| {
            used.readers += 1;
            chunk
        })
    }

    pub fn is_dry(&self) -> bool {
        self.free.is_empty()
    }

    /// Takes a chunk for one reader.
    #[inline]
    pub fn take(&mut self, staged: &mut Staged) -> Option<u32> {
        let chunk = self.free.pop_front().or_else(|| self.grow())?;
        let used = &mut self.uses[chunk as usize];
        used.readers = 1;
        *staged = Staged(Some((chunk, used.turn)));
        Some(chunk)
    }

    #[cold]
    fn grow(&mut self) -> Option<u32> {
        (self.uses.len() < CHUNKS).then(|| {
            self.uses.push(Use::default());
            self.free.reserve(self.uses.len());
            self.uses.len() as u32 - 1
        })
    }

    /// One reader is done with the chunk.
    pub fn release(&mut self, chunk: u32) {
        let used = &mut self.uses[chunk as usize];
        used.readers -= 1;
        if used.readers == 0 {
            used.turn += 1;
            self.free.push_back(chunk);
        }
    }
}
