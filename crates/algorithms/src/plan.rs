//! What one rank does for one call: the only thing that the engine, the verifier and the simulator share.
//!
//! A [`Schedule`] cuts a call into **segments**. Each segment runs a [`Plan`]: a list of **rounds**, each a
//! set of [`Step`]s. A round starts when the one before it has ended. Its steps run concurrently, in any
//! interleaving, so none may write what another reads or writes. A send may block until its receive runs.

use std::ops::Range;

/// A rank within the team.
pub type Rank = u32;

/// The bytes in a label: a block's length, which travels with it where the message's length does not tell.
pub const LABEL: usize = size_of::<u64>();

/// The memory that a [`Span`] lies in.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Buffer {
    /// The caller's input. Never written, and never named by the plan of an in-place call.
    Input = 0,
    /// The caller's output; also the input of an in-place call, and the one buffer of a bcast.
    Output = 1,
    /// [`Plan::scratch`] bytes that belong to the running segment. They start out unspecified.
    Scratch = 2,
}

/// A run of bytes in a buffer.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Span {
    /// The buffer.
    pub buffer: Buffer,
    /// Bytes from the buffer's start, in the stage's first segment.
    pub offset: usize,
    /// Length in bytes. An empty message is still sent and received.
    pub len: usize,
}

/// One end of a message. A send and a receive match when segment number and ordinal agree.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Link {
    /// The other rank; never the rank itself.
    pub rank: Rank,
    /// How many messages the plan has before this one, between the same ranks in the same direction.
    pub ordinal: u16,
}

/// An input of a reduction.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Operand {
    /// Local memory.
    Local(Span),
    /// A message as long as the result, which is reduced straight out of the transport.
    Remote(Link),
}

/// One action of a round.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Step {
    /// Sends the same bytes to one rank or many. Shared memory writes them once for all.
    Send {
        /// The bytes.
        from: Span,
        /// The receivers, as indices into [`Plan::links`]; at least one, all different.
        to: Range<u32>,
    },
    /// Receives a message of exactly `into.len` bytes.
    Recv {
        /// Where it lands.
        into: Span,
        /// The sender.
        from: Link,
    },
    /// `into = ((a op b) op c) op ...`, taking each operand whole before the next, with `into` as the
    /// accumulator. So a remote operand is received only after those before it, and `into` may be the very
    /// same span as the first or the second operand but overlaps no other.
    Reduce {
        /// The result.
        into: Span,
        /// At least two, as indices into [`Plan::operands`].
        operands: Range<u32>,
    },
    /// Copies `repeat` runs of `from.len` bytes. No source overlaps a destination.
    Copy {
        /// The first run's source.
        from: Span,
        /// The first run's destination.
        into: Span,
        /// The number of runs.
        repeat: usize,
        /// Bytes from one run's source to the next one's.
        from_stride: usize,
        /// Bytes from one run's destination to the next one's.
        into_stride: usize,
    },
    /// Converts 16-bit floats to `f32`.
    Widen {
        /// The narrow values.
        from: Span,
        /// Twice as long as `from`.
        into: Span,
    },
    /// Rounds `f32` to 16-bit floats.
    Narrow {
        /// The wide values.
        from: Span,
        /// Half as long as `from`.
        into: Span,
    },
    /// Divides finished sums by the team's size, before any narrowing.
    Average {
        /// The sums.
        span: Span,
    },
    /// Writes zeroes, and then a label in the last [`LABEL`] bytes.
    Label {
        /// The zeroes and the label.
        into: Span,
        /// What the label holds.
        length: usize,
    },
    /// Fails the call, as a message of the wrong length would, unless a label holds the right one.
    Expect {
        /// The label.
        label: Span,
        /// The rank that wrote it.
        from: Rank,
        /// What it must hold.
        length: usize,
    },
}

/// One rank's steps for one segment.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Plan {
    /// All steps, round after round. The engine tries a round's steps in this order, so sends come first.
    pub steps: Vec<Step>,
    /// For each round, the index just past its last step. No round is empty.
    pub rounds: Vec<u32>,
    /// The receivers of all sends.
    pub links: Vec<Link>,
    /// The operands of all reductions.
    pub operands: Vec<Operand>,
    /// Bytes of [`Buffer::Scratch`].
    pub scratch: usize,
}

/// Consecutive segments that run the same plan.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Stage {
    /// The first segment's steps.
    pub plan: Plan,
    /// The first segment's number, which its messages carry. The others count up from it.
    pub first: usize,
    /// How many segments run the plan; at least one.
    pub segments: usize,
    /// Each segment adds this many bytes to the input and output offsets of the one before it.
    pub stride: usize,
}

/// All that one rank does for one call.
///
/// Segments start in order and are independent: none writes input or output bytes that another touches.
/// So the engine may run any number at once, and ranks need not agree on that number.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Schedule {
    /// Usually the full segments and then a shorter last one. Empty when there is nothing to do.
    pub stages: Vec<Stage>,
    /// How many segments are worth running at once, each with scratch of its own; at least one.
    pub depth: usize,
}
