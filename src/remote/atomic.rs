//! Atomic updates of one element of a region.

use allhands_core::{self as core, MemoryKind, Transfer, UpdateKind};

use super::{Remote, offset};
use crate::transfer::{Boxed, Describe, operation};
use crate::{Element, Result, Team};

/// An element that can be updated atomically: `u32`, `i32`, `u64` or `i64`.
pub trait Word: Element + Sealed {}

pub trait Sealed {
    fn widen(self) -> u64;
    fn narrow(bits: u64) -> Self;
}

macro_rules! words {
    ($($word:ty),*) => {$(
        impl Word for $word {}

        impl Sealed for $word {
            #[inline]
            fn widen(self) -> u64 {
                self as u64
            }

            #[inline]
            fn narrow(bits: u64) -> Self {
                bits as Self
            }
        }
    )*};
}
words!(u32, i32, u64, i64);

/// What an [`Atomic`] does to its element.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Update<T> {
    /// Nothing.
    Load,
    /// Replaces it.
    Swap(T),
    /// Replaces it if it has a certain value.
    CompareExchange {
        /// The value that it must have.
        expected: T,
        /// The value that it then gets.
        new: T,
    },
    /// Adds to it, with wrapping.
    Add(T),
    /// Takes the bitwise and.
    And(T),
    /// Takes the bitwise or.
    Or(T),
    /// Takes the bitwise exclusive or.
    Xor(T),
}

impl<T: Word> Update<T> {
    #[inline(always)]
    fn on(self, remote: &core::Remote, offset: usize, previous: *mut u64) -> Transfer<'_> {
        let zero = T::zeroed();
        let (kind, operand, expected) = match self {
            Self::Load => (UpdateKind::Load, zero, zero),
            Self::Swap(new) => (UpdateKind::Swap, new, zero),
            Self::CompareExchange { expected, new } => (UpdateKind::CompareExchange, new, expected),
            Self::Add(operand) => (UpdateKind::Add, operand, zero),
            Self::And(operand) => (UpdateKind::And, operand, zero),
            Self::Or(operand) => (UpdateKind::Or, operand, zero),
            Self::Xor(operand) => (UpdateKind::Xor, operand, zero),
        };
        let update = core::Update { kind, operand: operand.widen(), expected: expected.widen() };
        Transfer::Atomic { remote, offset, update, previous }
    }
}

/// Updates one element of a region, and gives the value that it had.
///
/// It is atomic with respect to all other atomics on that element, from any rank and over any transport.
#[must_use = "an operation does nothing until a team runs it"]
pub struct Atomic<T> {
    buffers: Update<T>,
    remote: core::Remote,
    offset: usize,
    slot: Boxed<u64>,
}

impl<T: Word> Atomic<T> {
    /// The region's team must run it. A persistent operation lends the update as its buffers.
    pub fn new(update: Update<T>, at: &Remote<T>, index: usize) -> Self {
        Self { buffers: update, remote: at.inner.clone(), offset: offset::<T>(index), slot: None }
    }
}

impl<W: Word> Describe for Atomic<W> {
    type Slot = u64;

    #[inline(always)]
    fn memory(&self) -> MemoryKind {
        MemoryKind::Host
    }

    #[inline(always)]
    fn describe<T>(
        &mut self,
        _: &Team,
        previous: *mut u64,
        then: impl FnOnce(&Transfer) -> Result<T>,
    ) -> Result<T> {
        then(&self.buffers.on(&self.remote, self.offset, previous))
    }
}

operation!(
    Atomic<T: Word> holds Update<T>,
    reports |bits| -> T { T::narrow(bits) },
    gives |_update, previous| -> T { previous }
);

impl<T: Word> Remote<T> {
    /// Updates an element, and returns the value that it had. See [`Atomic`].
    ///
    /// ```
    /// use allhands::Update;
    ///
    /// # allhands::threads(3, |world| {
    /// let counter = world.window::<u64>(1)?;
    /// let mut tickets = [0; 3];
    /// world.allgather(&[counter.at(0)?.atomic(0, Update::Add(1))?], &mut tickets)?;
    /// tickets.sort();
    /// assert_eq!(tickets, [0, 1, 2]);
    /// # Ok(()) }).unwrap();
    /// ```
    #[inline]
    pub fn atomic(&self, index: usize, update: Update<T>) -> Result<T> {
        let mut previous = 0;
        // SAFETY: the variable outlasts this call.
        unsafe {
            self.team.inner.transfer(&update.on(&self.inner, offset::<T>(index), &raw mut previous), None)
        }?;
        Ok(T::narrow(previous))
    }
}
