//! Runs a schedule's segments on host copies of their device bytes. While some segments run, later ones are copied
//! from the device, and earlier ones back to it.

use std::collections::VecDeque;
use std::rc::Rc;

use allhands_algorithms::{Buffer, Step as Is};
use allhands_cuda::{Chunk, Device, Direction};

use super::{Job, SEGMENTS_PER_TURN, Slot};
use crate::buffer::{RawBuf, RawBufMut};
use crate::channel::{Channel, Fault, Step};
use crate::coll::cache::Compiled;
use crate::coll::checked::{Checked, Limits};
use crate::coll::executor::Buffers;
use crate::coll::layout::{self, Layout};
use crate::fabric::Fabric;

/// The most host memory that a call's copies take, unless one segment needs more.
const MEMORY: usize = 32 << 20;
/// How many segments are being copied, beside those that run.
const COPYING: usize = 6;
/// A schedule that only moves data is streamed if a segment touches more device memory than this.
const STREAMED_FROM: usize = 2 << 20;

/// A plan for one combination of device and host buffers.
pub(in crate::coll) struct PackedPlan {
    pub compiled: Rc<Compiled>,
    /// By stage.
    layouts: Vec<[Layout; 2]>,
    /// How many segments may have host copies at once.
    in_flight: usize,
    /// Whether this plan is not to be used after all.
    pub is_streamed: bool,
}

impl Compiled {
    /// The plan for an input and an output of these lengths, which may be on a device.
    pub(super) fn packed(&self, on_device: [bool; 2], lengths: [usize; 2]) -> Step<Rc<PackedPlan>> {
        let cached = &self.packed_plans[usize::from(on_device[0]) * 2 + usize::from(on_device[1])];
        if let Some(plan) = cached.get() {
            return Ok(Rc::clone(plan));
        }
        let (schedule, layouts) = layout::pack(&self.schedule, on_device);
        let largest = layouts.iter().map(|[input, output]| input.size + output.size).max().unwrap_or(0);
        let only_moves =
            (schedule.stages.iter().flat_map(|stage| &stage.plan.steps)).all(|step| match step {
                Is::Label { into: span, .. } | Is::Expect { label: span, .. } => {
                    span.buffer == Buffer::Scratch
                }
                _ => matches!(step, Is::Send { .. } | Is::Recv { .. } | Is::Copy { .. }),
            });
        let [input, output] = [0, 1].map(|side| match on_device[side] {
            true => layouts.iter().map(|it| it[side].size).max().unwrap_or(0),
            false => lengths[side],
        });
        let (ranks, element) = (self.members.len(), self.grain as usize);
        let in_flight = (MEMORY / largest.max(1)).clamp(1, schedule.depth + COPYING);
        let limits = Limits { input, output, ranks, element, has_kernel: self.kernel.is_some() };
        let schedule = Checked::new(schedule, limits).map_err(|cause| {
            Fault::Device(format!("the plan for staging {cause}, which is a bug in allhands"))
        })?;
        let (compiled, is_streamed) =
            (Rc::new(self.with_schedule(schedule)), only_moves && largest > STREAMED_FROM);
        Ok(Rc::clone(
            cached.get_or_init(|| Rc::new(PackedPlan { compiled, layouts, in_flight, is_streamed })),
        ))
    }
}

/// A segment, with the host copies of its input and its output.
struct HostSegment {
    stage: usize,
    index: usize,
    chunks: [Option<Chunk>; 2],
}

impl HostSegment {
    fn is_copied(&mut self, channel: &mut Channel) -> Step<bool> {
        (self.chunks.iter_mut().flatten())
            .try_fold(true, |all, it| Ok(all && channel.poll_copies(&mut it.copies)?))
    }
}

pub(super) struct Packed {
    /// The call's own plan, which has the strides.
    whole: Rc<Compiled>,
    plan: Rc<PackedPlan>,
    devices: [Option<&'static Device>; 2],
    /// The next segment to copy: its stage, and its index there.
    next: (usize, usize),
    loading: VecDeque<HostSegment>,
    /// By slot.
    running: Vec<Option<HostSegment>>,
    storing: VecDeque<HostSegment>,
}

impl Packed {
    pub fn new(whole: Rc<Compiled>, plan: Rc<PackedPlan>, devices: [Option<&'static Device>; 2]) -> Self {
        let running = std::iter::repeat_with(|| None).take(whole.schedule.depth).collect();
        Self {
            whole,
            plan,
            devices,
            next: (0, 0),
            loading: VecDeque::new(),
            running,
            storing: VecDeque::new(),
        }
    }

    fn in_flight(&self) -> usize {
        self.loading.len() + self.running.iter().flatten().count() + self.storing.len()
    }

    /// As [`super::Task::advance`]. The job has the packed plan, and the caller's buffers.
    pub fn advance(
        &mut self,
        job: &Job,
        slots: &mut [Slot],
        channel: &mut Channel,
        fabric: &mut Fabric,
    ) -> Step<bool> {
        for (number, slot) in slots.iter_mut().enumerate().take(self.running.len()) {
            for _ in 0..SEGMENTS_PER_TURN {
                self.advance_copies(job, channel)?;
                if self.running[number].is_none() {
                    let Some(segment) = pop_copied(&mut self.loading, channel)? else { break };
                    slot.begin(channel, job, segment.stage, segment.index)?;
                    slot.segment.buffers = self.buffers(job, &segment, slot.scratch.raw());
                    self.running[number] = Some(segment);
                }
                if !slot.advance(channel, fabric, job)? {
                    break;
                }
                slot.busy = false;
                if let Some(mut segment) = self.running[number].take() {
                    self.copy(job, &mut segment, Direction::ToDevice)?;
                    self.storing.push_back(segment);
                }
            }
        }
        self.advance_copies(job, channel)?;
        channel.awaits_device |= !self.loading.is_empty() && self.running.iter().any(Option::is_none);
        Ok(self.in_flight() == 0)
    }

    /// Frees the segments that are back on the device, and starts to copy as many further ones as there is room for.
    fn advance_copies(&mut self, job: &Job, channel: &mut Channel) -> Step<()> {
        while pop_copied(&mut self.storing, channel)?.is_some() {}
        while let (stage, index) = self.next
            && let Some(of) = self.whole.schedule.stages.get(stage)
            && self.in_flight() < self.plan.in_flight
        {
            self.next = if index + 1 < of.segments { (stage, index + 1) } else { (stage + 1, 0) };
            let chunk = |side: usize| {
                self.devices[side].map(|it| Chunk::new(it, self.plan.layouts[stage][side].size)).transpose()
            };
            let mut segment = HostSegment { stage, index, chunks: [chunk(0)?, chunk(1)?] };
            self.copy(job, &mut segment, Direction::ToHost)?;
            self.loading.push_back(segment);
        }
        Ok(())
    }

    /// The caller's buffers from where a segment begins.
    fn shifted(&self, job: &Job, segment: &HostSegment) -> (RawBuf<'static>, RawBufMut) {
        let shift = segment.index * self.whole.schedule.stages[segment.stage].stride;
        (job.input.skip(shift), job.output.skip(shift))
    }

    fn copy(&self, job: &Job, segment: &mut HostSegment, direction: Direction) -> Step<()> {
        let (input, output) = self.shifted(job, segment);
        let starts = [input.as_ptr().cast_mut().cast(), output.as_ptr()];
        for ((chunk, layout), start) in
            segment.chunks.iter_mut().zip(&self.plan.layouts[segment.stage]).zip(starts)
        {
            let pieces = if direction == Direction::ToHost { &layout.loads } else { &layout.stores };
            // SAFETY: the pieces are the spans of a checked schedule, which stay in the buffers and write no input.
            // The task drops the chunks before it ends.
            chunk.iter_mut().try_for_each(|chunk| unsafe { chunk.copy(direction, start, pieces) })?;
        }
        Ok(())
    }

    fn buffers(&self, job: &Job, segment: &HostSegment, scratch: RawBufMut) -> Buffers {
        let (input, output) = self.shifted(job, segment);
        // SAFETY: the chunks are kept, and no copy uses them, until the slot has finished or has been stopped.
        let [staged_input, staged_output] = segment
            .chunks
            .each_ref()
            .map(|it| it.as_ref().map(|chunk| unsafe { RawBufMut::new(chunk.bytes()) }));
        Buffers::new(
            staged_input.map_or(input, RawBufMut::as_const),
            staged_output.unwrap_or(output),
            scratch,
        )
    }
}

/// The first segment of a queue, if its copies have ended.
fn pop_copied(queue: &mut VecDeque<HostSegment>, channel: &mut Channel) -> Step<Option<HostSegment>> {
    let is_copied = queue.front_mut().map_or(Ok(false), |segment| segment.is_copied(channel))?;
    channel.moved |= is_copied;
    Ok(is_copied.then(|| queue.pop_front()).flatten())
}
