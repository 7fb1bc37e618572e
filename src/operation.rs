//! What all operations have in common.

use allhands_core as core;

use crate::{Result, Team};

/// One rank's part in some communication, with its buffers. Nothing happens until a [`Team`] runs it.
pub trait Operation: Sealed + Sized {
    /// The buffers, as they were given.
    type Buffers;
    /// What a run has to tell besides what it wrote: `()` for collectives.
    type Report;
    /// What a finished operation gives back: for collectives, the buffers.
    type Output;

    /// Starts it.
    ///
    /// # Safety
    /// Until the request has ended, `self` is not used or dropped, what it borrows stays borrowed, and it moves
    /// only inside a `MaybeUninit`. After an error nothing refers to it.
    #[doc(hidden)]
    unsafe fn start(&mut self, team: &Team) -> Result<core::Request>;

    /// The report of a run whose request has ended well.
    #[doc(hidden)]
    fn report(&mut self, request: &core::Request) -> Self::Report;

    /// Runs it to its end.
    #[doc(hidden)]
    fn run(&mut self, team: &Team) -> Result<Self::Report> {
        // SAFETY: `self` stays borrowed until the request has ended.
        let mut request = unsafe { self.start(team) }?;
        request.join().map(|()| self.report(&request))
    }

    /// Finds what would make a start fail, without counting as a call of the team. A collective returns its plan.
    #[doc(hidden)]
    fn check(&mut self, team: &Team) -> Result<Option<core::Prepared>>;

    #[doc(hidden)]
    fn buffers(&mut self) -> &mut Self::Buffers;

    #[doc(hidden)]
    fn into_buffers(self) -> Self::Buffers;

    #[doc(hidden)]
    fn into_output(self, report: Self::Report) -> Self::Output;
}

pub trait Sealed {}
