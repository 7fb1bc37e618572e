//! Reference counts for the chunks of a rank's segment.

use allhands_transport::Staged;

use crate::layout::CHUNKS;

/// How many chunks are taken between checks for consumed ones. A check costs a cache miss, which these share; but
/// the fewer chunks are in rotation, the better they stay in the cache.
const ROTATION: usize = 8;

/// The most chunks in flight to one peer, so that a stopped peer cannot drain the pool.
pub(crate) const CHUNKS_PER_PEER: usize = 16;

/// The last chunks go only to peers that have none in flight, so that many stopped peers cannot drain it either.
const RESERVE: usize = 64;

#[derive(Clone, Copy, Default)]
struct Use {
    readers: u32,
    /// How often the chunk was freed.
    generation: u64,
}

pub(crate) struct Pool {
    uses: Vec<Use>,
    free: Vec<u32>,
    /// How many chunks were taken since the last check.
    taken: usize,
}

impl Pool {
    pub fn new() -> Self {
        Self { uses: vec![Use::default(); ROTATION], free: (0..ROTATION as u32).collect(), taken: 0 }
    }

    /// Adds a reader to the chunk that holds the payload, if one still does.
    #[inline]
    pub fn share(&mut self, staged: Staged) -> Option<u32> {
        let (chunk, generation) = staged.0?;
        let used = &mut self.uses[chunk as usize];
        (used.generation == generation).then(|| {
            used.readers += 1;
            chunk
        })
    }

    /// Whether it is time to check for chunks that their readers are done with.
    #[inline]
    pub fn should_reclaim(&mut self) -> bool {
        let due = self.taken >= ROTATION || self.free.is_empty() || self.is_low();
        self.taken = if due { 1 } else { self.taken + 1 };
        due
    }

    /// Whether only the reserve is left.
    #[inline]
    pub fn is_low(&self) -> bool {
        self.uses.len() - self.free.len() >= CHUNKS - RESERVE
    }

    /// The chunk that will probably be taken next.
    pub fn next(&self) -> Option<u32> {
        self.free.last().copied()
    }

    /// Takes a chunk for one reader.
    #[inline]
    pub fn take(&mut self, staged: &mut Staged) -> Option<u32> {
        let chunk = self.free.pop().or_else(|| self.grow())?;
        let used = &mut self.uses[chunk as usize];
        used.readers = 1;
        *staged = Staged(Some((chunk, used.generation)));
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
            used.generation += 1;
            self.free.push(chunk);
        }
    }
}
