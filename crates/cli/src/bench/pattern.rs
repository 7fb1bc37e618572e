//! Test data: sequences of small whole numbers, whose sums are exact in any order.

use std::fmt;

use allhands::{bf16, f16};
use bytemuck::bytes_of;
use clap::ValueEnum;

use crate::Fallible;

/// A prime, so that data which is misplaced by a power of two differs from what belongs there.
const PERIOD: usize = 1021;

#[derive(Clone, Copy, ValueEnum, serde::Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Datatype {
    U8,
    I32,
    I64,
    F16,
    Bf16,
    F32,
    F64,
}

impl Datatype {
    pub fn size(self) -> usize {
        match self {
            Self::U8 => 1,
            Self::F16 | Self::Bf16 => 2,
            Self::I32 | Self::F32 => 4,
            Self::I64 | Self::F64 => 8,
        }
    }

    /// The type represents all whole numbers up to this one exactly.
    fn exact(self) -> u32 {
        match self {
            Self::U8 | Self::Bf16 => 255,
            Self::F16 => 2047,
            _ => (1 << 24) - 1,
        }
    }

    fn append(self, value: u32, bytes: &mut Vec<u8>) {
        match self {
            Self::U8 => bytes.push(value as u8),
            Self::I32 => bytes.extend(value.to_ne_bytes()),
            Self::I64 => bytes.extend(i64::from(value).to_ne_bytes()),
            Self::F16 => bytes.extend(bytes_of(&f16::from_f32(value as f32))),
            Self::Bf16 => bytes.extend(bytes_of(&bf16::from_f32(value as f32))),
            Self::F32 => bytes.extend((value as f32).to_ne_bytes()),
            Self::F64 => bytes.extend(f64::from(value).to_ne_bytes()),
        }
    }
}

impl fmt::Display for Datatype {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.to_possible_value().unwrap_or_default().get_name())
    }
}

/// An endless, periodic sequence of elements. A *phase* is a place in it.
pub struct Pattern {
    /// Two periods, so that one from any phase lies in one piece.
    bytes: Vec<u8>,
    element: usize,
}

/// The phase of what rank `from` contributes to block `block` in a round.
pub fn phase(round: usize, from: usize, block: usize) -> usize {
    round + from * 389 + block * 97
}

impl Pattern {
    /// The sum of what the first `terms` ranks contribute, in a team that adds up to `most` of them.
    pub fn sum(datatype: Datatype, terms: usize, most: usize) -> Fallible<Self> {
        let largest = datatype.exact() / most as u32;
        if largest == 0 {
            return Err(format!("{datatype} cannot hold a sum over {most} ranks exactly; use f32").into());
        }
        let value = |phase: usize| {
            let hash = ((phase % PERIOD + 1) as u64).pow(2).wrapping_mul(0x9e37_79b9_7f4a_7c15);
            (hash >> 32) as u32 % (largest + 1)
        };
        let mut bytes = Vec::new();
        for index in 0..PERIOD {
            datatype.append((0..terms).map(|from| value(phase(index, from, 0))).sum(), &mut bytes);
        }
        Ok(Self { bytes: bytes.repeat(2), element: datatype.size() })
    }

    pub fn write(&self, phase: usize, buffer: &mut [u8]) {
        let period = self.period(phase);
        buffer.chunks_mut(period.len()).for_each(|chunk| chunk.copy_from_slice(&period[..chunk.len()]));
    }

    pub fn matches(&self, phase: usize, buffer: &[u8]) -> bool {
        let period = self.period(phase);
        buffer.chunks(period.len()).all(|chunk| period.starts_with(chunk))
    }

    fn period(&self, phase: usize) -> &[u8] {
        &self.bytes[phase % PERIOD * self.element..][..PERIOD * self.element]
    }
}
