//! A send and a receive whose other ends may be nobody.

use allhands_core::{self as core, MemoryKind, Outgoing, RecvBuffer, Transfer};

use super::tagged::Wanted;
use crate::transfer::{Boxed, Describe, bytes, bytes_mut, operation};
use crate::{Buffer, BufferMut, Neighbour, Result, Status, Team};

/// A [`SendRecv`](crate::SendRecv) between [`Neighbour`]s. With nobody on one side, it only sends or only receives.
///
/// It gives back its buffers and the status of the message that it received, unless that side has nobody.
///
/// ```
/// use allhands::Shift;
///
/// # allhands::threads(3, |world| {
/// let (rank, line) = (world.rank(), world.grid([0], [false])?);
/// let shift = Shift::new(vec![rank], line.neighbour([1]), vec![99usize], line.neighbour([-1]), 0);
/// let ((_, received), status) = world.run(shift)?;
/// assert_eq!((received[0], status.is_some()), [(99, false), (0, true), (1, true)][rank]);
/// # Ok(()) }).unwrap();
/// ```
#[must_use = "an operation does nothing until a team runs it"]
pub struct Shift<I, O> {
    buffers: (I, O),
    to: Neighbour,
    from: Neighbour,
    tag: u64,
    slot: Boxed<Received>,
}

/// A status that names no rank until a message has come.
#[derive(Clone, Copy)]
#[repr(transparent)]
pub(crate) struct Received(core::Status);

const NO_SOURCE: usize = usize::MAX;

impl Default for Received {
    fn default() -> Self {
        Self(core::Status { source: NO_SOURCE, ..core::Status::default() })
    }
}

impl<I: Buffer, O: BufferMut> Shift<I, O> {
    /// Both messages have this tag. `to` and `from` are ranks or neighbours.
    pub fn new(input: I, to: impl Into<Neighbour>, output: O, from: impl Into<Neighbour>, tag: u64) -> Self {
        Self { buffers: (input, output), to: to.into(), from: from.into(), tag, slot: None }
    }
}

impl<I: Buffer, O: BufferMut> Describe for Shift<I, O> {
    type Slot = Received;

    fn memory(&self) -> MemoryKind {
        MemoryKind::of_pair(self.buffers.0.locate().1, self.buffers.1.locate().1)
    }

    fn describe<T>(
        &mut self,
        _: &Team,
        status: *mut Received,
        then: impl FnOnce(&Transfer) -> Result<T>,
    ) -> Result<T> {
        use Neighbour::{Nobody, Rank};
        let (tag, data, into) = (self.tag, bytes(&self.buffers.0), bytes_mut(&mut self.buffers.1));
        let outgoing = |to| Outgoing { to, tag, data };
        let incoming =
            |from| Wanted(Some(from), Some(tag)).of::<O::Element>(RecvBuffer::Buffer(into), status.cast());
        then(&match (self.to, self.from) {
            (Rank(to), Rank(from)) => Transfer::SendReceive(outgoing(to), incoming(from)),
            (Rank(to), Nobody) => Transfer::Send(outgoing(to)),
            (Nobody, Rank(from)) => Transfer::Receive(incoming(from)),
            (Nobody, Nobody) => Transfer::Nothing,
        })
    }
}

operation!(
    Shift<I: Buffer, O: BufferMut> holds (I, O),
    reports |received| -> Option<Status> { (received.0.source != NO_SOURCE).then(|| Status::of(received.0)) },
    gives |buffers, status| -> ((I, O), Option<Status>) { (buffers, status) }
);
