//! A task whose buffers may be in CUDA memory. It waits for the caller's stream, and goes from device to device if
//! it can. Otherwise it runs the ordinary schedule: segments on host copies, or, if they are long and only move data,
//! message by message.

use std::rc::Rc;

use allhands_cuda as cuda;

use super::direct::{Direct, Ending};
use super::offer::Candidate;
use super::packed::Packed;
use super::streamed::Streamed;
use super::{Job, Task};
use crate::channel::{Channel, Fault, Receive, Send, Step};
use crate::fabric::Fabric;
use crate::operation::Arguments;
use crate::staging::Staging;

/// How the call runs.
enum Method {
    /// The driver has refused the start.
    Failed(cuda::Error),
    /// It waits for the work on the caller's stream.
    Waiting(Option<Candidate>),
    Direct(Box<Direct>),
    Packed(Packed),
    Streamed(Streamed),
}

pub(in crate::coll) struct Staged {
    /// Dropping it waits for its copies, which must come before `staging` lets the caller's stream go on.
    method: Method,
    staging: Staging,
    /// Whether its last turn left it waiting for a device, so that it must not be parked.
    pub awaits_device: bool,
    /// Why this rank has kept the call from using CUDA IPC, if that is worth a warning.
    pub obstacle: Option<String>,
}

impl Staged {
    /// `None` if the call can run like any other.
    #[cold]
    pub fn new(arguments: &Arguments, candidate: Option<Candidate>) -> Option<Box<Self>> {
        let (method, staging) = match Staging::new(arguments.operation.memory, arguments.addresses()) {
            // Its peers need its answer, even if it has only host memory.
            Ok(staging) => (Method::Waiting(candidate), staging.or(candidate.map(|_| Staging::default()))?),
            Err(error) => (Method::Failed(error), Staging::default()),
        };
        Some(Box::new(Self { method, staging, awaits_device: false, obstacle: None }))
    }

    fn advance(&mut self, task: &mut Task, channel: &mut Channel, fabric: &mut Fabric) -> Step<bool> {
        let Some(job) = &mut task.job else { return Ok(true) };
        loop {
            self.method = match &mut self.method {
                Method::Failed(error) => return Err(error.clone().into()),
                Method::Waiting(_) if !self.staging.is_ready(channel)? => {
                    return fail_after_crash(job, channel);
                }
                Method::Waiting(Some(candidate)) => {
                    Method::Direct(Direct::new(*candidate, job, self.staging.devices))
                }
                Method::Waiting(None) => self.choose_method(job)?,
                Method::Direct(direct) => match direct.advance(job, channel, fabric)? {
                    None => return Ok(false),
                    Some(Ending::Done) => {
                        fabric.statistics.cuda_ipc_calls += 1;
                        return Ok(true);
                    }
                    Some(Ending::Declined) => {
                        self.obstacle = direct.obstacle.take();
                        Method::Waiting(None)
                    }
                },
                Method::Packed(packed) => return packed.advance(job, &mut task.slots, channel, fabric),
                Method::Streamed(streamed) => return streamed.advance(job, channel, fabric),
            }
        }
    }

    fn choose_method(&self, job: &mut Job) -> Step<Method> {
        let devices = self.staging.devices;
        let plan = job.plan.packed(devices.map(|it| it.is_some()), [job.input.len(), job.output.len()])?;
        Ok(match plan.is_streamed {
            true => Method::Streamed(Streamed::new(devices)),
            false => {
                let whole = std::mem::replace(&mut job.plan, Rc::clone(&plan.compiled));
                Method::Packed(Packed::new(whole, plan, devices))
            }
        })
    }

    /// As [`Task::stop`].
    pub fn stop(&mut self, job: &Job, channel: &mut Channel, fabric: &mut Fabric) {
        match &mut self.method {
            Method::Direct(direct) => direct.stop(job, channel, fabric),
            Method::Streamed(streamed) => streamed.stop(channel, fabric),
            _ => {}
        }
    }

    /// The methods whose messages are in none of the task's slots.
    fn with_messages(&self) -> (Option<&Direct>, Option<&Streamed>) {
        match &self.method {
            Method::Direct(direct) => (Some(direct), None),
            Method::Streamed(streamed) => (None, Some(streamed)),
            _ => (None, None),
        }
    }

    pub fn sends(&self) -> impl Iterator<Item = &Send> {
        let (direct, streamed) = self.with_messages();
        direct.into_iter().flat_map(Direct::sends).chain(streamed.into_iter().flat_map(Streamed::sends))
    }

    pub fn receives(&self) -> impl Iterator<Item = &Receive> {
        let (direct, streamed) = self.with_messages();
        direct.into_iter().flat_map(Direct::receives).chain(streamed.into_iter().flat_map(Streamed::receives))
    }
}

/// Removes the items for which `advance` returns true, and returns them.
pub(super) fn advance_all<T>(
    items: &mut Vec<T>,
    mut advance: impl FnMut(&mut T) -> Step<bool>,
) -> Step<Vec<T>> {
    let (mut position, mut ended) = (0, Vec::new());
    while let Some(item) = items.get_mut(position) {
        match advance(item)? {
            true => ended.push(items.remove(position)),
            false => position += 1,
        }
    }
    Ok(ended)
}

/// The caller's stream may take any time, and a member's death should not have to wait for that.
fn fail_after_crash(job: &Job, channel: &Channel) -> Step<bool> {
    let mut members = job.plan.members.iter().take_while(|_| channel.departures > 0);
    match members.position(|&peer| channel[peer].has_crashed()) {
        Some(rank) => Fault::Gone { rank: rank as u32 }.raise(),
        None => Ok(false),
    }
}

impl Task {
    #[inline(never)]
    pub(super) fn advance_staged(&mut self, channel: &mut Channel, fabric: &mut Fabric) -> Step<bool> {
        let Some(mut staged) = self.staged.take() else { return Ok(true) };
        let others_await = std::mem::take(&mut channel.awaits_device);
        let outcome = staged.advance(self, channel, fabric);
        staged.awaits_device = channel.awaits_device;
        channel.awaits_device |= others_await;
        self.staged = Some(staged);
        outcome
    }
}
