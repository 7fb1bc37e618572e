//! Calls that take more than one plan, because a later plan depends on what an earlier one has received.
//!
//! Such a call is a *procedure*: an `async` function that awaits one *step* after another. It has one number in its
//! team's sequence, one signature and one task. When the task has run a step's plan, the engine resumes the function
//! and gives the same task the next plan. So deadlines, probes and revocation treat it like any other collective.

use std::cell::Cell;
use std::future::poll_fn;
use std::pin::Pin;
use std::rc::Rc;
use std::task::{Context, Poll, Waker};

use allhands_algorithms::{Extent, Extents, Plan};

use super::cache::{Compiled, PlanKey, Planner};
use super::task::{Job, Position};
use super::{Collectives, State};
use crate::base::Base;
use crate::buffer::{RawBuf, RawBufMut, RawPieces};
use crate::call::{Call, Phase};
use crate::channel::{self, Fault};
use crate::fabric::Fabric;
use crate::operation::Arguments;
use crate::requests::{RequestId, Subject};
use crate::teams::TeamSlot;
use crate::wire::Key;
use crate::{Operation, Result};

/// What a step runs.
pub(crate) enum Work {
    /// A collective that only moves data, with the extents of its input and its output.
    Collective(Operation<'static>, [Vec<Extent>; 2]),
    Plan(Plan),
}

pub(super) struct Step {
    phase: Phase,
    work: Work,
    input: RawBuf<'static>,
    output: RawBufMut,
}

/// A procedure's place in its team, and its way to run steps.
pub(crate) struct Steps {
    pub rank: usize,
    pub size: usize,
    /// The most bytes that it may allocate for lengths that other ranks have announced.
    pub length_limit: usize,
    next: Rc<Cell<Option<Step>>>,
}

impl Steps {
    /// Returns when the step has ended well. Otherwise the procedure is dropped here, once its buffers are free.
    pub async fn run(&self, phase: Phase, work: Work, input: RawBuf<'static>, output: RawBufMut) {
        let mut step = Some(Step { phase, work, input, output });
        poll_fn(|_| {
            let Some(step) = step.take() else { return Poll::Ready(()) };
            self.next.set(Some(step));
            Poll::Pending
        })
        .await
    }
}

/// An error revokes the team. It completes the sentence "Rank 3 ...".
pub(crate) type Outcome<T = ()> = Result<T, String>;

/// What a task does when its plan has ended.
pub(super) enum Continuation {
    Procedure {
        call: Call,
        body: Pin<Box<dyn Future<Output = Outcome>>>,
        next: Rc<Cell<Option<Step>>>,
    },
    /// Copies a fused collective's result to the buffers that it was packed from.
    Unpack(RawPieces),
}

impl Collectives {
    /// Starts a procedure. Without a request, it has finished already.
    pub fn start_procedure<F: Future<Output = Outcome> + 'static>(
        &mut self,
        base: &mut Base,
        fabric: &mut Fabric,
        slot: TeamSlot,
        call: Call,
        procedure: impl FnOnce(Steps) -> F,
    ) -> Result<Option<RequestId>> {
        base.admit_collective(slot, || call)?;
        let (team, next) = (&base.teams[slot], Rc::default());
        let steps = Steps {
            rank: team.rank as usize,
            size: team.members.len(),
            length_limit: base.settings.length_limit,
            next: Rc::clone(&next),
        };
        let continuation = Continuation::Procedure { call, body: Box::pin(procedure(steps)), next };
        // The first plan is empty, or holds the barrier of checking mode.
        let plan = self.planner(base, slot).adopt(call, Plan::default(), [0, 0])?;
        Ok(self.start_compiled(
            base,
            fabric,
            slot,
            plan,
            (RawBuf::EMPTY, RawBufMut::EMPTY),
            Some(continuation),
        ))
    }

    /// Starts a call whose plan the caller has written. Without a request, it has finished already.
    pub fn start_plan(
        &mut self,
        base: &mut Base,
        fabric: &mut Fabric,
        slot: TeamSlot,
        (call, key, plan): (Call, PlanKey, &Plan),
        (input, output): (RawBuf<'static>, RawBufMut),
    ) -> Result<Option<RequestId>> {
        base.admit_collective(slot, || call)?;
        let plan = match self.teams[slot.0].cache.prepared(key) {
            Some(plan) => plan,
            None => self.planner(base, slot).adopt(call, plan.clone(), [input.len(), output.len()])?,
        };
        Ok(self.start_compiled(base, fabric, slot, plan, (input, output), None))
    }

    /// Keeps such a plan, for buffers of at least these lengths, until it is [released](Self::release).
    pub fn prepare_plan(
        &mut self,
        base: &mut Base,
        slot: TeamSlot,
        (call, key, plan): (Call, PlanKey, &Plan),
        lengths: [usize; 2],
    ) -> Result<()> {
        let plan = self.planner(base, slot).adopt(call, plan.clone(), lengths)?;
        self.teams[slot.0].cache.keep(key, plan);
        Ok(())
    }

    /// Has a collective that was just started unpack its result before it ends.
    pub fn unpack_at_end(&mut self, started: Option<RequestId>, pieces: RawPieces) {
        match started {
            Some(id) => self.tasks[id.index()].continuation = Some(Continuation::Unpack(pieces)),
            None => pieces.unpack(),
        }
    }

    fn planner<'a>(&'a mut self, base: &'a mut Base, slot: TeamSlot) -> Planner<'a> {
        Planner { base, slot, pool: &self.pool, built: &mut self.plans_built }
    }

    fn start_compiled(
        &mut self,
        base: &mut Base,
        fabric: &mut Fabric,
        slot: TeamSlot,
        plan: Rc<Compiled>,
        (input, output): (RawBuf<'static>, RawBufMut),
        continuation: Option<Continuation>,
    ) -> Option<RequestId> {
        let (team, call) = (&mut base.teams[slot], plan.call);
        let (key, timeout) = (Key { team: team.id, seq: team.record(call), tag: 0 }, team.timeout);
        let id = base.open(slot, Subject::Collective { call, seq: key.seq }, timeout);
        id.entry_in(&mut self.tasks).continuation = continuation;
        self.start_task(base, fabric, id, Job { key, plan, user: None, input, output }, Position::default())
    }

    /// Passes on the outcome of a task's turn. If its plan has ended and something follows, it goes on with that.
    #[inline(always)]
    pub(super) fn follow_up(
        &mut self,
        base: &mut Base,
        fabric: &mut Fabric,
        id: RequestId,
        outcome: channel::Step<bool>,
    ) -> channel::Step<bool> {
        let entry = &self.tasks[id.index()];
        match outcome {
            Ok(true) if entry.continuation.is_some() && entry.state == State::Running => {
                self.resume(base, fabric, id)
            }
            _ => outcome,
        }
    }

    /// Runs steps until one has to wait. True once the call has ended.
    #[inline(never)]
    fn resume(&mut self, base: &mut Base, fabric: &mut Fabric, id: RequestId) -> channel::Step<bool> {
        loop {
            let entry = &mut self.tasks[id.index()];
            let (call, step) = match &mut entry.continuation {
                Some(Continuation::Procedure { call, body, next }) => {
                    match body.as_mut().poll(&mut Context::from_waker(Waker::noop())) {
                        Poll::Pending => (*call, next.take().expect("a procedure awaits only its steps")),
                        Poll::Ready(outcome) => {
                            return outcome.map_or_else(|cause| Fault::GaveUp(cause).raise(), |()| Ok(true));
                        }
                    }
                }
                Some(Continuation::Unpack(pieces)) => {
                    pieces.unpack();
                    return Ok(true);
                }
                None => return Ok(true),
            };
            let key = entry.task.job.as_ref().expect("a task keeps its job until it ends").key;
            let (input, output) = (step.input, step.output);
            let plan = match self.plan_step(base, base.requests[id].team, call, step) {
                Ok(plan) => plan,
                Err(error) => return Fault::GaveUp(format!("could not go on ({error})")).raise(),
            };
            if let Some(observer) = &mut base.requests.observer {
                observer.chose(id, plan.choice);
            }
            let (task, job) =
                (&mut self.tasks[id.index()].task, Job { key, plan, user: None, input, output });
            task.begin(&mut base.channel, job, Position::default(), &mut self.inline_scratch)?;
            let has_ended = task.advance(&mut base.channel, fabric)?;
            base.channel.moved = true;
            if !has_ended {
                return Ok(false);
            }
        }
    }

    fn plan_step(&mut self, base: &mut Base, slot: TeamSlot, call: Call, step: Step) -> Result<Rc<Compiled>> {
        let Step { phase, work, input, output } = step;
        match work {
            Work::Plan(plan) => {
                self.planner(base, slot).adopt(call.step(phase, None), plan, [input.len(), output.len()])
            }
            Work::Collective(operation, [sent, received]) => {
                let operation =
                    Operation { extents: Extents { input: &sent, output: &received }, ..operation };
                let arguments = Arguments { operation: &operation, input, output, user: None };
                let planner = Planner { base, slot, pool: &self.pool, built: &mut self.plans_built };
                let call = call.step(phase, Some(&operation));
                self.teams[slot.0].cache.plan(call, &arguments, || planner).cloned()
            }
        }
    }
}
