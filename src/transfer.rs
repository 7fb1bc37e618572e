//! What point-to-point operations have in common. Each only says how it becomes an untyped transfer.

use std::ptr;

use allhands_core::{self as core, MemoryKind, Transfer};

use crate::{Buffer, BufferMut, Result, Team};

pub(crate) trait Describe {
    /// What the engine writes besides the buffers.
    type Slot: Default;

    /// The kind of the buffers that it sends from and receives to. The core refuses what it cannot serve.
    fn memory(&self) -> MemoryKind;

    /// Passes the transfer to `then`. Apart from `slot`, it points only to what stays put when `self` moves.
    ///
    /// The slot is null if the transfer is only checked.
    fn describe<T>(
        &mut self,
        team: &Team,
        slot: *mut Self::Slot,
        then: impl FnOnce(&Transfer) -> Result<T>,
    ) -> Result<T>;
}

/// Where a started operation's slot is. A blocking call has it on the stack, and allocates nothing.
pub(crate) type Boxed<T> = Option<Box<T>>;

#[inline(always)]
pub(crate) fn run<D: Describe>(operation: &mut D, team: &Team) -> Result<D::Slot> {
    let (mut slot, memory) = (D::Slot::default(), operation.memory());
    // SAFETY: the buffers and the slot outlast this call, and the borrows keep them apart.
    operation.describe(team, &raw mut slot, |transfer| unsafe {
        match memory {
            MemoryKind::Host => team.inner.transfer(transfer, None),
            _ => team.inner.start_transfer_in(memory, transfer, None)?.join(),
        }
    })?;
    Ok(slot)
}

/// # Safety
/// As for [`crate::Operation::start`], and the slot lives as long.
#[inline(always)]
pub(crate) unsafe fn start<D: Describe>(
    operation: &mut D,
    team: &Team,
    slot: *mut D::Slot,
) -> Result<core::Request> {
    let memory = operation.memory();
    // SAFETY: the caller keeps the buffers and the slot, and the borrows keep them apart.
    operation.describe(team, slot, |transfer| unsafe {
        match memory {
            MemoryKind::Host => team.inner.start_transfer(transfer, None),
            _ => team.inner.start_transfer_in(memory, transfer, None),
        }
    })
}

pub(crate) fn check(operation: &mut impl Describe, team: &Team) -> Result<()> {
    // SAFETY: a reduction belongs to the operation, which is borrowed during this call.
    operation.describe(team, ptr::null_mut(), |transfer| unsafe { team.inner.check_transfer(transfer) })
}

/// The bytes may be on a device, so whoever passes them on also passes their kind of memory, or refuses it.
#[inline(always)]
pub(crate) fn bytes(buffer: &impl Buffer) -> *const [u8] {
    as_bytes(buffer.locate().0)
}

#[inline(always)]
pub(crate) fn bytes_mut(buffer: &mut impl BufferMut) -> *mut [u8] {
    as_bytes(buffer.locate_mut().0).cast_mut()
}

#[inline(always)]
pub(crate) fn as_bytes<T>(elements: *const [T]) -> *const [u8] {
    ptr::slice_from_raw_parts(elements.cast(), elements.len() * size_of::<T>())
}

/// Implements [`Operation`](crate::Operation) for a type with [`Describe`] and the fields `buffers` and `slot`.
macro_rules! operation {
    ($name:ident<$($parameter:ident: $bound:path),*> holds $buffers:ty) => {
        $crate::transfer::operation!(
            $name<$($parameter: $bound),*> holds $buffers,
            reports |_slot| -> () { },
            gives |buffers, _report| -> $buffers { buffers }
        );
    };
    (
        $name:ident<$($parameter:ident: $bound:path),*> holds $buffers:ty,
        reports |$slot:ident| -> $report:ty $reporting:block,
        gives |$held:ident, $reported:ident| -> $output:ty $giving:block
    ) => {
        impl<$($parameter: $bound),*> $crate::operation::Sealed for $name<$($parameter),*> {}

        impl<$($parameter: $bound),*> $crate::Operation for $name<$($parameter),*> {
            type Buffers = $buffers;
            type Report = $report;
            type Output = $output;

            #[inline]
            unsafe fn start(&mut self, team: &$crate::Team) -> $crate::Result<allhands_core::Request> {
                let slot = &raw mut **self.slot.get_or_insert_default();
                // SAFETY: the caller keeps `self`, which owns the slot's box, unused until the request has ended.
                unsafe { $crate::transfer::start(self, team, slot) }
            }

            fn report(&mut self, _: &allhands_core::Request) -> $report {
                let $slot = **self.slot.get_or_insert_default();
                $reporting
            }

            #[inline]
            fn run(&mut self, team: &$crate::Team) -> $crate::Result<$report> {
                $crate::transfer::run(self, team).map(|$slot| $reporting)
            }

            fn check(&mut self, team: &$crate::Team) -> $crate::Result<Option<allhands_core::Prepared>> {
                $crate::transfer::check(self, team).map(|()| None)
            }

            fn buffers(&mut self) -> &mut $buffers {
                std::borrow::BorrowMut::borrow_mut(&mut self.buffers)
            }

            fn into_buffers(self) -> $buffers {
                $crate::transfer::Unbox::unbox(self.buffers)
            }

            #[inline]
            fn into_output(self, $reported: $report) -> $output {
                let $held = self.into_buffers();
                $giving
            }
        }

        impl<$($parameter: $bound),*> std::fmt::Debug for $name<$($parameter),*> {
            fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
                f.debug_struct(stringify!($name)).finish_non_exhaustive()
            }
        }
    };
}
pub(crate) use operation;

/// Lets an operation keep its buffers in a box, if the engine must point at them and not only into them.
pub(crate) trait Unbox<T> {
    fn unbox(self) -> T;
}

impl<T> Unbox<T> for T {
    #[inline(always)]
    fn unbox(self) -> T {
        self
    }
}

impl<T> Unbox<T> for Box<T> {
    fn unbox(self) -> T {
        *self
    }
}
