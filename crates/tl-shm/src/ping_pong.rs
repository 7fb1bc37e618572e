//! Ping-pong buffers: chunks that go back and forth between two ranks.
//!
//! A core that reads a message takes its cache lines. To write the next message to them, the sender would
//! have to fetch them back, which costs as much as the reading did. So the receiver keeps the chunk, and
//! writes its own next message to that peer there. When traffic goes one way, a link's buffers end up at
//! the receiver, and the sender falls back on its pool.

/// How many chunks of its pool a rank gives to one link.
const PER_LINK: usize = 8;
/// How many it gives to all links together, so that memory does not grow with the number of peers.
pub(crate) const BUDGET: usize = 64;

/// A chunk in one of the two ranks' segments.
#[derive(Clone, Copy)]
pub(crate) struct Place {
    pub chunk: u32,
    /// Whether it lies in the segment of the rank that holds it.
    pub own: bool,
}

/// One link's ping-pong buffers.
pub(crate) struct PingPong {
    /// Those that this rank may write to; the last has arrived last.
    held: Vec<Place>,
    /// The chunks of its pool that this rank has given to the link, whoever holds them now.
    given: [u32; PER_LINK],
    given_count: usize,
    /// The last two that left, latest first.
    sent: [Option<Place>; 2],
}

impl PingPong {
    pub fn new() -> Self {
        Self { held: Vec::with_capacity(2 * PER_LINK), given: [0; PER_LINK], given_count: 0, sent: [None; 2] }
    }

    /// How many messages could leave in these buffers now, if so much of the budget is left.
    pub fn available(&self, budget: usize) -> usize {
        (self.held.len() + budget.min(PER_LINK - self.given_count)).min(PER_LINK)
    }

    #[inline]
    pub fn next(&self) -> Option<Place> {
        self.held.last().copied()
    }

    /// Takes a buffer, or makes one of a chunk from `spare`.
    #[inline]
    pub fn take(&mut self, spare: impl FnOnce() -> Option<u32>) -> Option<Place> {
        let buffer = self.held.pop().or_else(|| {
            let chunk = (self.given_count < PER_LINK).then(spare)??;
            self.given[self.given_count] = chunk;
            self.given_count += 1;
            Some(Place { chunk, own: true })
        })?;
        self.sent = [Some(buffer), self.sent[0]];
        Some(buffer)
    }

    /// The buffer that the peer's next message probably comes in. When both send at once, that is the last but one
    /// that we sent; when they take turns, the same one leaves each time.
    #[inline]
    pub fn expected(&self) -> Option<Place> {
        self.sent[1]
    }

    #[inline]
    pub fn keep(&mut self, buffer: Place) {
        self.held.push(buffer);
    }

    /// The chunks that go back to the pool when the link is freed.
    pub fn given(&self) -> &[u32] {
        &self.given[..self.given_count]
    }

    /// Forgets the buffers that this rank may write to, since some lie in the segment of a detached peer.
    pub fn drop_held(&mut self) {
        self.held.clear();
        self.sent = [None; 2];
    }
}
