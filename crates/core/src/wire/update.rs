//! Atomic updates of a region's elements, and their form in a packet.

/// An atomic change of one element of 32 or 64 bits.
#[derive(Clone, Copy, Debug)]
pub struct Update {
    /// What is done.
    pub kind: UpdateKind,
    /// The other operand, or the new value.
    pub operand: u64,
    /// What a compare-and-swap must find.
    pub expected: u64,
}

/// What an [`Update`] does.
#[derive(Clone, Copy, Debug)]
#[allow(missing_docs, reason = "they are named after the methods of the standard atomics")]
pub enum UpdateKind {
    Load,
    Swap,
    CompareExchange,
    Add,
    And,
    Or,
    Xor,
}

impl Update {
    pub(crate) fn encode(self, width: u32) -> [u64; 4] {
        [self.kind as u64, self.operand, self.expected, width.into()]
    }

    pub(crate) fn decode(bytes: &[u8]) -> Option<(Self, usize)> {
        use UpdateKind::*;
        let [kind, operand, expected, width]: [u64; 4] = bytemuck::try_pod_read_unaligned(bytes).ok()?;
        let kind = *[Load, Swap, CompareExchange, Add, And, Or, Xor].get(kind as usize)?;
        Some((Self { kind, operand, expected }, width as usize))
    }
}
