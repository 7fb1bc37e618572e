//! Tagged messages.

use allhands_core::{self as core, Incoming, MemoryKind, Outgoing, RecvBuffer, Transfer};

use crate::transfer::{Boxed, Describe, bytes, bytes_mut, operation};
use crate::{Buffer, BufferMut, Element, Result, Team};

/// In place of a rank to receive from: whichever's message came first.
pub const ANY_RANK: Option<usize> = None;

/// In place of a tag to receive: whichever came first.
pub const ANY_TAG: Option<u64> = None;

/// What a receive or a probe has found.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Status {
    /// The sender's rank.
    pub source: usize,
    /// The message's tag.
    pub tag: u64,
    /// The message's length in bytes.
    pub bytes: usize,
}

impl Status {
    /// The message's length in whole elements.
    pub fn count<T: Element>(&self) -> usize {
        self.bytes.checked_div(size_of::<T>()).unwrap_or(0)
    }

    #[inline]
    pub(super) fn of(core::Status { source, tag, bytes }: core::Status) -> Self {
        Self { source, tag, bytes }
    }
}

/// Which messages a receive takes.
#[derive(Clone, Copy)]
pub(super) struct Wanted(pub Option<usize>, pub Option<u64>);

impl Wanted {
    #[inline(always)]
    pub fn of<T>(self, into: RecvBuffer, status: *mut core::Status) -> Incoming {
        Incoming { from: self.0, tag: self.1, into, element: size_of::<T>().max(1), status }
    }
}

/// Sends a tagged message.
///
/// It ends when the buffer is no longer needed. A short message needs no receive for that, while the receiver
/// has room for it; a long one may. Messages from one rank to another match receives in the order of sending.
///
/// A rank holds up to `ALLHANDS_WINDOW` of messages to itself. Beyond that, a blocking send to itself fails once
/// nothing has been received for 2 s.
#[must_use = "an operation does nothing until a team runs it"]
pub struct SendTo<B> {
    buffers: B,
    to: usize,
    tag: u64,
    synchronous: bool,
    slot: Boxed<()>,
}

impl<B: Buffer> SendTo<B> {
    /// The rank may be this one.
    #[inline]
    pub fn new(buffer: B, to: usize, tag: u64) -> Self {
        Self { buffers: buffer, to, tag, synchronous: false, slot: None }
    }

    /// Makes it end only once a receive has matched the message, however short that is. A probe is no receive.
    ///
    /// Such a message to this rank itself needs a receive that was started before, or by another thread.
    pub fn synchronous(self) -> Self {
        Self { synchronous: true, ..self }
    }
}

impl<B: Buffer> Describe for SendTo<B> {
    type Slot = ();

    #[inline(always)]
    fn memory(&self) -> MemoryKind {
        self.buffers.locate().1
    }

    #[inline(always)]
    fn describe<T>(&mut self, _: &Team, _: *mut (), then: impl FnOnce(&Transfer) -> Result<T>) -> Result<T> {
        let outgoing = Outgoing { to: self.to, tag: self.tag, data: bytes(&self.buffers) };
        then(&if self.synchronous { Transfer::SynchronousSend(outgoing) } else { Transfer::Send(outgoing) })
    }
}

operation!(SendTo<B: Buffer> holds B);

/// Receives a tagged message into the start of a buffer.
///
/// A message that is too long is discarded, with [`Error::Truncated`](crate::Error::Truncated). If a
/// [`Request`](crate::Request) is dropped before it has been seen to end, a later receive gets its message,
/// even one that is too long.
///
/// ```
/// use allhands::{ANY_RANK, RecvFrom};
///
/// # allhands::threads(2, |world| {
/// let request = world.start(RecvFrom::new(vec![0u32; 8], ANY_RANK, 7))?;
/// world.send(&[1u32, 2, 3], 1 - world.rank(), 7)?;
/// let (buffer, status) = request.wait()?;
/// assert_eq!(buffer[..status.count::<u32>()], [1, 2, 3]);
/// assert_eq!(status.source, 1 - world.rank());
/// # Ok(()) }).unwrap();
/// ```
#[must_use = "an operation does nothing until a team runs it"]
pub struct RecvFrom<B> {
    buffers: B,
    wanted: Wanted,
    slot: Boxed<core::Status>,
}

impl<B: BufferMut> RecvFrom<B> {
    /// `from` is a rank or [`ANY_RANK`], and `tag` a number or [`ANY_TAG`].
    #[inline]
    pub fn new(buffer: B, from: impl Into<Option<usize>>, tag: impl Into<Option<u64>>) -> Self {
        Self { buffers: buffer, wanted: Wanted(from.into(), tag.into()), slot: None }
    }
}

impl<B: BufferMut> Describe for RecvFrom<B> {
    type Slot = core::Status;

    #[inline(always)]
    fn memory(&self) -> MemoryKind {
        self.buffers.locate().1
    }

    #[inline(always)]
    fn describe<T>(
        &mut self,
        _: &Team,
        status: *mut core::Status,
        then: impl FnOnce(&Transfer) -> Result<T>,
    ) -> Result<T> {
        then(&Transfer::Receive(
            self.wanted.of::<B::Element>(RecvBuffer::Buffer(bytes_mut(&mut self.buffers)), status),
        ))
    }
}

operation!(
    RecvFrom<B: BufferMut> holds B,
    reports |status| -> Status { Status::of(status) },
    gives |buffer, status| -> (B, Status) { (buffer, status) }
);

/// Receives a tagged message of any length into a new vector. Otherwise it is like [`RecvFrom`].
#[must_use = "an operation does nothing until a team runs it"]
pub struct RecvVec<T> {
    #[allow(clippy::box_collection, reason = "the engine resizes the vector, which must not move meanwhile")]
    buffers: Box<Vec<T>>,
    wanted: Wanted,
    slot: Boxed<core::Status>,
}

impl<T: Element> RecvVec<T> {
    /// `from` is a rank or [`ANY_RANK`], and `tag` a number or [`ANY_TAG`].
    pub fn new(from: impl Into<Option<usize>>, tag: impl Into<Option<u64>>) -> Self {
        Self { buffers: Box::default(), wanted: Wanted(from.into(), tag.into()), slot: None }
    }
}

impl<E: Element> Describe for RecvVec<E> {
    type Slot = core::Status;

    #[inline(always)]
    fn memory(&self) -> MemoryKind {
        MemoryKind::Host
    }

    fn describe<T>(
        &mut self,
        _: &Team,
        status: *mut core::Status,
        then: impl FnOnce(&Transfer) -> Result<T>,
    ) -> Result<T> {
        then(&Transfer::Receive(self.wanted.of::<E>(RecvBuffer::Growing(&raw mut *self.buffers), status)))
    }
}

operation!(
    RecvVec<T: Element> holds Vec<T>,
    reports |status| -> Status { Status::of(status) },
    gives |vector, status| -> (Vec<T>, Status) { (vector, status) }
);

/// A [`SendTo`] and a [`RecvFrom`] at once, so that ranks can pass long messages around a ring.
#[must_use = "an operation does nothing until a team runs it"]
pub struct SendRecv<I, O> {
    buffers: (I, O),
    to: usize,
    from: Option<usize>,
    tag: u64,
    slot: Boxed<core::Status>,
}

impl<I: Buffer, O: BufferMut> SendRecv<I, O> {
    /// Both messages have this tag. `from` is a rank or [`ANY_RANK`].
    #[inline]
    pub fn new(input: I, to: usize, output: O, from: impl Into<Option<usize>>, tag: u64) -> Self {
        Self { buffers: (input, output), to, from: from.into(), tag, slot: None }
    }
}

impl<I: Buffer, O: BufferMut> Describe for SendRecv<I, O> {
    type Slot = core::Status;

    #[inline(always)]
    fn memory(&self) -> MemoryKind {
        MemoryKind::of_pair(self.buffers.0.locate().1, self.buffers.1.locate().1)
    }

    #[inline(always)]
    fn describe<T>(
        &mut self,
        _: &Team,
        status: *mut core::Status,
        then: impl FnOnce(&Transfer) -> Result<T>,
    ) -> Result<T> {
        let outgoing = Outgoing { to: self.to, tag: self.tag, data: bytes(&self.buffers.0) };
        let into = RecvBuffer::Buffer(bytes_mut(&mut self.buffers.1));
        then(&Transfer::SendReceive(
            outgoing,
            Wanted(self.from, Some(self.tag)).of::<O::Element>(into, status),
        ))
    }
}

operation!(
    SendRecv<I: Buffer, O: BufferMut> holds (I, O),
    reports |status| -> Status { Status::of(status) },
    gives |buffers, status| -> ((I, O), Status) { (buffers, status) }
);

/// Waits for a message that a receive would take, and leaves it for one.
///
/// Another thread may take it first. [`RecvVec`] has no such gap.
#[must_use = "an operation does nothing until a team runs it"]
pub struct Probe {
    buffers: (),
    wanted: Wanted,
    slot: Boxed<core::Status>,
}

impl Probe {
    /// `from` is a rank or [`ANY_RANK`], and `tag` a number or [`ANY_TAG`].
    pub fn new(from: impl Into<Option<usize>>, tag: impl Into<Option<u64>>) -> Self {
        Self { buffers: (), wanted: Wanted(from.into(), tag.into()), slot: None }
    }
}

impl Describe for Probe {
    type Slot = core::Status;

    #[inline(always)]
    fn memory(&self) -> MemoryKind {
        MemoryKind::Host
    }

    fn describe<T>(
        &mut self,
        _: &Team,
        status: *mut core::Status,
        then: impl FnOnce(&Transfer) -> Result<T>,
    ) -> Result<T> {
        then(&Transfer::Receive(self.wanted.of::<u8>(RecvBuffer::Probe, status)))
    }
}

operation!(
    Probe<> holds (),
    reports |status| -> Status { Status::of(status) },
    gives |_nothing, status| -> Status { status }
);

/// Tagged messages. They do not count as collectives, so any thread may send and receive at any time.
impl Team {
    /// Sends a message, and returns when `data` is no longer needed. See [`SendTo`].
    #[inline]
    pub fn send<T: Element>(&self, data: &[T], to: usize, tag: u64) -> Result<()> {
        self.run(SendTo::new(data, to, tag)).map(drop)
    }

    /// Sends a message, and returns when a receive has matched it. See [`SendTo::synchronous`].
    pub fn ssend<T: Element>(&self, data: &[T], to: usize, tag: u64) -> Result<()> {
        self.run(SendTo::new(data, to, tag).synchronous()).map(drop)
    }

    /// Receives a message into the start of a buffer. See [`RecvFrom`].
    #[inline]
    pub fn recv<T: Element>(
        &self,
        buffer: &mut [T],
        from: impl Into<Option<usize>>,
        tag: impl Into<Option<u64>>,
    ) -> Result<Status> {
        self.run(RecvFrom::new(buffer, from, tag)).map(|(_, status)| status)
    }

    /// Receives a message of any length. See [`RecvVec`].
    pub fn recv_vec<T: Element>(
        &self,
        from: impl Into<Option<usize>>,
        tag: impl Into<Option<u64>>,
    ) -> Result<(Vec<T>, Status)> {
        self.run(RecvVec::new(from, tag))
    }

    /// Sends and receives at once. See [`SendRecv`].
    ///
    /// ```
    /// # allhands::threads(3, |world| {
    /// let (next, previous) = ((world.rank() + 1) % 3, (world.rank() + 2) % 3);
    /// let mut received = [0];
    /// world.sendrecv(&[world.rank()], next, &mut received, previous, 0)?;
    /// assert_eq!(received, [previous]);
    /// # Ok(()) }).unwrap();
    /// ```
    #[inline]
    pub fn sendrecv<T: Element, U: Element>(
        &self,
        input: &[T],
        to: usize,
        output: &mut [U],
        from: impl Into<Option<usize>>,
        tag: u64,
    ) -> Result<Status> {
        self.run(SendRecv::new(input, to, output, from, tag)).map(|(_, status)| status)
    }

    /// Waits for a message, and leaves it. See [`Probe`].
    pub fn probe(&self, from: impl Into<Option<usize>>, tag: impl Into<Option<u64>>) -> Result<Status> {
        self.run(Probe::new(from, tag))
    }

    /// As [`probe`](Self::probe), but returns `None` at once if no such message has come yet.
    pub fn try_probe(
        &self,
        from: impl Into<Option<usize>>,
        tag: impl Into<Option<u64>>,
    ) -> Result<Option<Status>> {
        Ok(self.inner.try_probe(from.into(), tag.into())?.map(Status::of))
    }
}
