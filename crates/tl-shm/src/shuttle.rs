//! Chunks that go back and forth between two ranks.
//!
//! A core that reads a message takes its cache lines. To write the next message to them, the sender would
//! have to fetch them back, which costs as much as the reading did. So the receiver keeps the chunk, and
//! writes its own next message to that peer there. When traffic goes one way, a link's shuttles end up at
//! the receiver, and the sender falls back on its pool.

/// How many chunks of its pool a rank gives to one link.
const PER_LINK: usize = 8;
/// How many it gives to all links together, so that memory does not grow with the number of peers.
pub(crate) const BUDGET: usize = 64;

/// A chunk in one of the two ranks' segments.
#[derive(Clone, Copy)]
pub(crate) struct Shuttle {
    pub chunk: u32,
    /// Whether it lies in the segment of the rank that holds it.
    pub own: bool,
}

pub(crate) struct Shuttles {
    /// Those that this rank may write to; the last has arrived last.
    held: Vec<Shuttle>,
    /// How many this rank has given to the link.
    given: usize,
    /// The last two that left, latest first.
    sent: [Option<Shuttle>; 2],
}

impl Shuttles {
    pub fn new() -> Self {
        Self { held: Vec::with_capacity(2 * PER_LINK), given: 0, sent: [None; 2] }
    }

    /// How many messages could leave in shuttles now, if so much of the budget is left.
    pub fn available(&self, budget: usize) -> usize {
        (self.held.len() + budget.min(PER_LINK - self.given)).min(PER_LINK)
    }

    #[inline]
    pub fn next(&self) -> Option<Shuttle> {
        self.held.last().copied()
    }

    /// Takes a shuttle, or makes one of a chunk from `spare`.
    #[inline]
    pub fn take(&mut self, spare: impl FnOnce() -> Option<u32>) -> Option<Shuttle> {
        let shuttle = self.held.pop().or_else(|| {
            let chunk = (self.given < PER_LINK).then(spare)??;
            self.given += 1;
            Some(Shuttle { chunk, own: true })
        })?;
        self.sent = [Some(shuttle), self.sent[0]];
        Some(shuttle)
    }

    /// The one that the peer's next message probably comes in. In an exchange it crosses the latest that left,
    /// and in a ping-pong the same one leaves each time.
    #[inline]
    pub fn expected(&self) -> Option<Shuttle> {
        self.sent[1]
    }

    #[inline]
    pub fn keep(&mut self, shuttle: Shuttle) {
        self.held.push(shuttle);
    }
}
