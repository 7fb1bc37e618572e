//! Internal to allhands: the out-of-band trait and its channels.

use std::io;

/// A channel on which the ranks of a job can meet before the library connects them.
///
/// It offers one operation, a non-blocking allgather. All ranks run the same allgathers in the same order,
/// one at a time. The library calls the channel only from the thread that creates or closes the context or
/// team. It abandons an allgather by dropping the channel, which therefore must not block.
pub trait Oob: Send + 'static {
    /// This process's rank, below [`size`](Self::size).
    fn rank(&self) -> usize;

    /// The number of ranks.
    fn size(&self) -> usize;

    /// Starts an allgather of `data`, which has the same length on all ranks.
    fn start(&mut self, data: &[u8]) -> io::Result<()>;

    /// Advances the allgather without blocking. At its end, returns all ranks' data in rank order.
    fn poll(&mut self) -> io::Result<Option<Vec<u8>>>;
}
