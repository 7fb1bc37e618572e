//! Keeps the MPI's own messages moving while a rank waits in allhands.
//!
//! A peer may be unable to enter the collective until it has received what this rank began to send before.
//! Testing a request that is not complete runs the MPI's whole progress engine, which a probe need not. A
//! generalized request needs no communicator, so it also works in a program that has only sessions.

use std::ffi::c_int;
use std::pin::pin;
use std::task::Poll;
use std::thread;
use std::time::{Duration, Instant};

use allhands_core::wait::poll_once;

use crate::mpi::{Handle, Mpi, invoke};

/// The progress of one wait, on the thread that called MPI.
pub struct Progress<'a> {
    mpi: &'a Mpi,
    request: Option<Handle>,
}

impl<'a> Progress<'a> {
    #[inline(always)]
    pub fn new(mpi: &'a Mpi) -> Self {
        Self { mpi, request: None }
    }

    #[inline(never)]
    pub fn advance(&mut self) {
        extern "C" fn succeed() -> c_int {
            0
        }
        if self.request.is_none() {
            let (mut request, callback) = (Handle::default(), succeed as *const ());
            // SAFETY: the three callbacks may ignore their arguments.
            let started = unsafe {
                invoke!(self.mpi.functions.Grequest_start, callback, callback, callback, 0, &raw mut request)
            };
            self.request = started.ok().map(|()| request);
        }
        if let Some(request) = &mut self.request {
            // SAFETY: the request is ours, has no buffers, and completes only in `drop`.
            let _ = unsafe { self.mpi.test(request) };
        }
    }

    /// Runs one of the core's futures to its end.
    pub fn block_on<F: Future>(mut self, future: F) -> F::Output {
        // A rank may wait in `MPI_Finalize` for as long as another computes.
        const SLEEP_AFTER: Duration = Duration::from_millis(20);
        const SLEEP: Duration = Duration::from_micros(200);
        let (mut future, start) = (pin!(future), Instant::now());
        loop {
            if let Poll::Ready(output) = poll_once(future.as_mut()) {
                return output;
            }
            self.advance();
            if start.elapsed() < SLEEP_AFTER { thread::yield_now() } else { thread::sleep(SLEEP) }
        }
    }
}

impl Drop for Progress<'_> {
    #[inline(always)]
    fn drop(&mut self) {
        if let Some(request) = self.request {
            // SAFETY: the request is a generalized one of ours that has not been completed.
            let _ = unsafe { invoke!(self.mpi.functions.Grequest_complete, request.word()) };
            self.mpi.free(self.mpi.functions.Request_free, request);
        }
    }
}
