//! The allreduce of buffers in windows.

use std::marker::PhantomData;
use std::sync::Arc;

use allhands_core::{self as core, MemoryKind, Transfer};

use super::{Window, offset};
use crate::transfer::{Boxed, Describe, operation};
use crate::{Element, Operator, Result, Team};

/// An [`Allreduce`](crate::Allreduce) by the algorithm `sliding_window`: each rank gets its share of the vector from
/// all ranks' windows, reduces it, and puts the result into all ranks' windows.
///
/// No rank's windows are accessed before it has started the call, or after the call has ended there. A
/// [reproducible](Team::reproducible) team refuses it.
///
/// ```
/// use allhands::{Sum, WindowAllreduce};
///
/// # allhands::threads(3, |world| {
/// let window = world.window::<usize>(2)?;
/// window.local().write(0, &[1, world.rank()])?;
/// world.run(WindowAllreduce::new(&window, &window, 2, Sum))?;
/// let mut sums = [0; 2];
/// window.local().read(0, &mut sums)?;
/// assert_eq!(sums, [3, 3]);
/// # Ok(()) }).unwrap();
/// ```
#[must_use = "an operation does nothing until a team runs it"]
pub struct WindowAllreduce<T, R> {
    buffers: (),
    windows: [Arc<[core::Remote]>; 2],
    len: usize,
    operator: R,
    slot: Boxed<()>,
    elements: PhantomData<T>,
}

impl<T: Element, R: Operator<T>> WindowAllreduce<T, R> {
    /// Reduces the first `len` elements of `input` into those of `output`, which may be the same window. The windows'
    /// team must run it.
    pub fn new(input: &Window<T>, output: &Window<T>, len: usize, operator: R) -> Self {
        let windows = [input, output].map(|window| Arc::clone(&window.untyped));
        Self { buffers: (), windows, len, operator, slot: None, elements: PhantomData }
    }
}

impl<T: Element, R: Operator<T>> Describe for WindowAllreduce<T, R> {
    type Slot = ();

    #[inline(always)]
    fn memory(&self) -> MemoryKind {
        MemoryKind::Host
    }

    fn describe<U>(&mut self, _: &Team, _: *mut (), then: impl FnOnce(&Transfer) -> Result<U>) -> Result<U> {
        let ([input, output], reduction) = (&self.windows, self.operator.reduction());
        then(&Transfer::Allreduce { input, output, bytes: offset::<T>(self.len), reduction })
    }
}

operation!(WindowAllreduce<T: Element, R: Operator<T>> holds ());
