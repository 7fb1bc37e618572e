//! Where collectives enter the engine, and their callers promise that their buffers are valid.

use std::ptr;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use allhands_algorithms::{Choice, Collective, Extent, Extents};
use bytemuck::Pod;

use super::lock::{Locked, Shared};
use crate::buffer::{RawBuf, RawBufMut, RawGrow, RawPieces, UserReduction};
use crate::call::Call;
use crate::coll::PlanKey;
use crate::dispatch::Subsystems;
use crate::irregular::{NeighbourPlan, VectorArgs};
use crate::operation::Arguments;
use crate::requests::{Notify, RequestId};
use crate::{Operation, Pieces, Reduction, Request, Result, Team, Vectors};

/// A collective of this many bytes takes long enough to be worth waking the progress thread in any case.
const LONG: usize = 2 << 20;

/// Keeps the plan of an operation that will be started again, until it is dropped.
pub struct Prepared {
    shared: Arc<Shared>,
    team: u64,
    key: PlanKey,
}

impl Prepared {
    pub(super) fn new(team: &Team, key: PlanKey) -> Self {
        Self { shared: Arc::clone(&team.shared), team: team.id, key }
    }
}

impl Drop for Prepared {
    fn drop(&mut self) {
        if let Ok(mut engine) = self.shared.enter()
            && let Some(slot) = engine.base().teams.find(self.team)
        {
            engine.update(|sub, _| sub.coll.release(slot, self.key));
        }
    }
}

impl Reduction {
    /// # Safety
    /// The user's code stays valid as long as the result is used.
    #[inline(always)]
    pub(super) unsafe fn user(self) -> Option<UserReduction> {
        // SAFETY: the caller keeps it valid for that long.
        if let Self::User(user) = self { Some(unsafe { UserReduction::new(user) }) } else { None }
    }
}

impl Operation<'_> {
    /// Gives the buffers of `rank` among `size` their lengths.
    ///
    /// # Safety
    /// The reduction is valid. If the operation is started, the promises of [`Team::start`] hold.
    #[inline(always)]
    pub(crate) unsafe fn arguments(&self, rank: usize, size: usize) -> Arguments<'_> {
        let (input, output) = self.buffer_lengths(rank, size);
        // SAFETY: the caller has promised that the reduction is valid.
        let user = unsafe { self.reduction.user() };
        // SAFETY: the caller has promised that both buffers have these lengths, and stay valid until the operation has
        // ended.
        let (input, output) = unsafe {
            (
                RawBuf::new(ptr::slice_from_raw_parts(self.input, input)),
                RawBufMut::new(ptr::slice_from_raw_parts_mut(self.output, output)),
            )
        };
        Arguments { operation: self, input, output, user }
    }
}

impl Team {
    /// Starts an operation, and passes the engine and its request, unless it has finished already, to `then`.
    ///
    /// # Safety
    /// As for [`start`](Self::start).
    #[inline(always)]
    unsafe fn start_then<'a, T>(
        &'a self,
        operation: &Operation,
        flags: u8,
        will_wait: bool,
        then: impl FnOnce(Locked<'a>, Option<RequestId>) -> Result<T>,
    ) -> Result<T> {
        // SAFETY: the caller keeps the buffers and the reduction valid, and others away, until the operation has ended.
        let arguments = unsafe { operation.arguments(self.rank(), self.size()) };
        self.shared.guarded(
            self.shared.enter()?,
            #[inline(always)]
            |mut engine| {
                let id = engine.start(self.slot, &arguments, flags, will_wait)?;
                then(engine, id)
            },
        )
    }

    /// Runs an operation to its end.
    ///
    /// # Safety
    /// As for [`start`](Self::start).
    #[inline]
    pub unsafe fn run(&self, operation: &Operation) -> Result<()> {
        // SAFETY: the caller keeps the buffers and the reduction valid, and others away, until the operation has ended.
        unsafe {
            self.start_then(operation, 0, true, |engine, id| {
                id.map_or(Ok(()), |id| self.shared.wait(engine, id))
            })
        }
    }

    /// As [`run`](Self::run), but it never sleeps. Whenever it finds nothing to do it calls `idle`, without the
    /// context's lock, so that a library which must be polled keeps moving.
    ///
    /// # Safety
    /// As for [`start`](Self::start).
    #[inline]
    pub unsafe fn run_idling(&self, operation: &Operation, mut idle: impl FnMut()) -> Result<()> {
        let wait = |engine, id: Option<RequestId>| {
            id.and_then(|id| self.shared.wait_until(engine, id, None, false, &mut idle)).unwrap_or(Ok(()))
        };
        // SAFETY: the caller keeps the buffers and the reduction valid, and others away, until the operation has ended.
        unsafe { self.start_then(operation, 0, true, wait) }
    }

    /// Starts an operation, which advances even while the caller is away.
    ///
    /// # Safety
    /// The buffers are as large as the operation says, and do not overlap. Until it has ended they and its
    /// reduction stay valid for any thread, nothing else writes to them, and nothing else reads the output.
    pub unsafe fn start(&self, operation: &Operation) -> Result<Request> {
        // SAFETY: the caller keeps the buffers and the reduction valid, and others away, until the operation has ended.
        let id = unsafe { self.start_then(operation, 0, false, |_, id| Ok(id)) }?;
        if id.is_some() {
            self.leave_running(operation, false);
        }
        Ok(Request::new(&self.shared, id))
    }

    /// The first half of [`run`](Self::run), for a caller that waits at once but in its own way.
    ///
    /// # Safety
    /// As for [`start`](Self::start).
    #[inline]
    pub unsafe fn start_to_wait(&self, operation: &Operation) -> Result<Request> {
        // SAFETY: the caller keeps the buffers and the reduction valid, and others away, until the operation has ended.
        unsafe { self.start_then(operation, 0, true, |_, id| Ok(Request::new(&self.shared, id))) }
    }

    /// Starts an operation whose end [`Context::progress`](crate::Context::progress) reports with `token`. True if it
    /// has ended already; then, as after an error, there is no report. If the caller `will_wait` for it at once, this
    /// may itself wait for a moment.
    ///
    /// # Safety
    /// As for [`start`](Self::start).
    #[inline]
    pub unsafe fn post(&self, operation: &Operation, token: usize, will_wait: bool) -> Result<bool> {
        let mut engine = self.shared.enter()?;
        // SAFETY: the caller keeps the buffers and the reduction valid, and others away, until the operation has ended.
        let arguments = unsafe { operation.arguments(self.rank(), self.size()) };
        let Some(id) = engine.start(self.slot, &arguments, 0, will_wait)? else { return Ok(true) };
        engine.requests().notify(id, Notify::Report(token));
        self.shared.reporting.store(true, Relaxed);
        // Once the lock is released, another thread may end the operation and drop this team.
        self.leave_running(operation, will_wait);
        Ok(false)
    }

    #[inline(always)]
    fn leave_running(&self, operation: &Operation, will_wait: bool) {
        if operation.bytes >= LONG {
            self.shared.leave_long_running();
        } else if !will_wait {
            self.shared.leave_running();
        }
    }

    /// The algorithm that an operation would use, or why it would be refused. It uses up no call number.
    ///
    /// # Safety
    /// The operation's reduction is valid. Its buffers are not looked at.
    pub unsafe fn check(&self, operation: &Operation) -> Result<Choice> {
        // SAFETY: the reduction is valid, and the operation is not started.
        let arguments = unsafe { operation.arguments(self.rank(), self.size()) };
        self.shared.enter()?.update(|sub, _| sub.coll.choice(&mut sub.base, self.slot, &arguments))
    }

    /// As [`check`](Self::check), and keeps the operation's plan however many others the team runs meanwhile.
    ///
    /// # Safety
    /// As for `check`.
    pub unsafe fn prepare(&self, operation: &Operation) -> Result<Prepared> {
        // SAFETY: the reduction is valid, and the operation is not started.
        let arguments = unsafe { operation.arguments(self.rank(), self.size()) };
        let key =
            self.shared.enter()?.update(|sub, _| sub.coll.prepare(&mut sub.base, self.slot, &arguments))?;
        Ok(Prepared::new(self, key))
    }

    /// Starts a collective of vectors. For a `blocking` caller it also waits for the end.
    ///
    /// # Safety
    /// As for [`start_transfer`](Self::start_transfer). The blocks lie within the input.
    pub unsafe fn start_vectors(&self, vectors: &Vectors, blocking: bool) -> Result<Request> {
        let Vectors { kind, root, element, input, sent, output, received } = *vectors;
        self.validate_vectors(vectors, true)?;
        // SAFETY: the caller keeps all three valid until the operation has ended.
        let (input, output, received) =
            unsafe { (RawBuf::new(input), RawGrow::new(output), RawGrow::new(received)) };
        let arguments = VectorArgs { kind, root, element, input, sent: sent.to_vec(), output, received };
        self.launch(blocking, |engine| {
            engine.update(|Subsystems { base, fabric, coll, .. }, _| {
                let call = Call::irregular(kind, root, element, base.teams[self.slot].tuning_digest);
                coll.start_procedure(base, fabric, self.slot, call, |steps| arguments.run(steps))
            })
        })
    }

    /// Starts one of this team's plans. For a `blocking` caller it also waits for the end.
    ///
    /// # Safety
    /// As for [`start`](Self::start). The buffers [fit](NeighbourPlan::fits) the plan.
    pub unsafe fn start_neighbours(
        &self,
        plan: &NeighbourPlan,
        input: *const [u8],
        output: *mut [u8],
        blocking: bool,
    ) -> Result<Request> {
        // SAFETY: the caller keeps both valid until the operation has ended.
        let buffers = unsafe { (RawBuf::new(input), RawBufMut::new(output)) };
        self.launch(blocking, |engine| {
            engine.update(|Subsystems { base, fabric, coll, .. }, _| {
                coll.start_plan(base, fabric, self.slot, plan.as_call(), buffers)
            })
        })
    }

    /// Starts a collective whose result is copied to `pieces` before it ends. For a `blocking` caller it also waits.
    ///
    /// # Safety
    /// As for [`start`](Self::start), for the list of pieces and for each of them too. Their lengths add up to that
    /// of the packed buffer.
    pub unsafe fn start_fused(
        &self,
        operation: &Operation,
        pieces: Pieces,
        blocking: bool,
    ) -> Result<Request> {
        // SAFETY: the caller keeps the buffers, the reduction, the list and each piece valid until the operation has ended.
        let (arguments, pieces) = unsafe {
            (operation.arguments(self.rank(), self.size()), RawPieces::new(pieces.packed, pieces.buffers))
        };
        self.launch(blocking, |engine| {
            let started = engine.start(self.slot, &arguments, 0, blocking)?;
            engine.update(|sub, _| sub.coll.unpack_at_end(started, pieces));
            Ok(started)
        })
    }

    /// Starts an allgather for setting up a team, which the service worker carries if there is one.
    pub(crate) fn exchange<T: Pod + Send>(
        &self,
        own: T,
        timeout: Option<Duration>,
    ) -> impl Future<Output = Result<Vec<T>>> + Send + use<T> {
        let operation = Operation { bytes: size_of::<T>(), timeout, ..Operation::new(Collective::Allgather) };
        // SAFETY: the vector has a block for each rank.
        unsafe { self.exchange_in(vec![own; self.size()], operation) }
    }

    /// The same for data whose length may differ.
    pub(crate) async fn exchange_unequal(
        &self,
        own: &[u8],
        timeout: Option<Duration>,
    ) -> Result<Vec<Vec<u8>>> {
        let mut end = 0;
        let place = |len: usize| {
            end += len;
            Extent { offset: end - len, len }
        };
        let blocks: Vec<Extent> = self.exchange(own.len(), timeout).await?.into_iter().map(place).collect();
        let mut all = vec![0; end];
        all[blocks[self.rank()].offset..][..own.len()].copy_from_slice(own);
        let all = {
            let extents = Extents { input: &[], output: &blocks };
            let operation =
                Operation { bytes: own.len(), extents, timeout, ..Operation::new(Collective::Allgatherv) };
            // SAFETY: the vector holds all blocks.
            unsafe { self.exchange_in(all, operation) }
        };
        let all = all.await?;
        Ok(blocks.iter().map(|block| all[block.offset..][..block.len].to_vec()).collect())
    }

    /// Starts an operation in place on a vector, which the future gives back.
    ///
    /// # Safety
    /// The vector is as large as the operation says.
    unsafe fn exchange_in<T: Pod + Send>(
        &self,
        mut all: Vec<T>,
        operation: Operation,
    ) -> impl Future<Output = Result<Vec<T>>> + Send + use<T> {
        /// Hands the vector to the engine if the future is dropped early.
        struct Pending<T: Send + 'static>(Option<Request>, Vec<T>);
        impl<T: Send + 'static> Drop for Pending<T> {
            fn drop(&mut self) {
                if let Some(request) = self.0.take() {
                    request.detach(Box::new(std::mem::take(&mut self.1)));
                }
            }
        }

        let operation = Operation { output: all.as_mut_ptr().cast(), in_place: true, ..operation };
        // SAFETY: the vector is large enough, and `Pending` keeps it until the operation has ended.
        let id = unsafe { self.start_then(&operation, Call::SETUP, false, |_, id| Ok(id)) };
        let pending = id.map(|id| Pending(Some(Request::new(&self.shared, id)), all));
        async move {
            let mut pending = pending?;
            if let Some(request) = &mut pending.0 {
                request.await?;
            }
            Ok(std::mem::take(&mut pending.1))
        }
    }
}
