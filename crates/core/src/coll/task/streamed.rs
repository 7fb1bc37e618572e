//! Runs a schedule that only moves data, and whose segments are too long for host copies. Each message passes through
//! a few chunks of its own, so that none waits for another. Segments run one at a time.

use allhands_algorithms::{Buffer, Span, Step as Is};
use allhands_cuda::{Copies, Device};

use super::staged::advance_all;
use super::{Job, STAGED_HINTS, Segment};
use crate::buffer::Scratch;
use crate::channel::{Channel, Fault, Receive, Send, Step};
use crate::coll::executor::{Buffers, expect_label, write_label};
use crate::coll::layout;
use crate::fabric::Fabric;
use crate::staging::{Inbound, Outbound, Place};

/// The messages of a round share this much for one chunk each, unless that makes chunks smaller than the least.
const CHUNKS_OF_ROUND: usize = 8 << 20;
const LEAST_CHUNK: usize = 64 << 10;

#[derive(Default)]
pub(super) struct Streamed {
    /// By [`Buffer`].
    devices: [Option<&'static Device>; 3],
    /// The next round to begin: its stage, its segment's index there, and its own.
    next: (usize, usize, usize),
    sends: Vec<(Send, Outbound)>,
    receives: Vec<(Receive, Inbound)>,
    /// Messages that are whole, but not yet on the device.
    copying_in: Vec<Inbound>,
    copies: Vec<Copies>,
    /// It comes last, so that the copies have ended when it is dropped.
    scratch: Scratch,
}

impl Streamed {
    pub fn new([input, output]: [Option<&'static Device>; 2]) -> Self {
        Self { devices: [input, output, None], ..Self::default() }
    }

    /// As [`super::Task::advance`].
    pub fn advance(&mut self, job: &Job, channel: &mut Channel, fabric: &mut Fabric) -> Step<bool> {
        loop {
            advance_all(&mut self.sends, |(send, from)| from.advance(send, channel, fabric))?;
            let whole =
                advance_all(&mut self.receives, |(receive, into)| into.advance(receive, channel, fabric))?;
            self.copying_in.extend(whole.into_iter().map(|(_, into)| into));
            advance_all(&mut self.copying_in, |into| into.is_in_buffer(channel))?;
            advance_all(&mut self.copies, |copies| channel.poll_copies(copies))?;
            if self.sends.len() + self.receives.len() + self.copying_in.len() + self.copies.len() > 0 {
                return Ok(false);
            }
            if self.next.0 == job.plan.schedule.stages.len() {
                return Ok(true);
            }
            self.begin_round(job)?;
            channel.moved = true;
        }
    }

    fn begin_round(&mut self, job: &Job) -> Step<()> {
        let (stage, index, round) = self.next;
        let of = &job.plan.schedule.stages[stage];
        let (plan, shift) = (&of.plan, index * of.stride);
        self.next = match () {
            () if round + 1 < plan.rounds.len() => (stage, index, round + 1),
            () if index + 1 < of.segments => (stage, index + 1, 0),
            () => (stage + 1, 0, 0),
        };
        let scratch = self.scratch.reserve(plan.scratch).ok_or(Fault::NoMemory { bytes: plan.scratch })?;
        let buffers = Buffers::new(job.input.skip(shift), job.output.skip(shift), scratch);
        let segment = Segment { stage, number: (of.first + index) as u32, buffers };
        let steps = &plan.steps[layout::rounds(plan).nth(round).unwrap_or_default()];
        let messages = steps.iter().map(|step| if let Is::Send { to, .. } = step { to.len() } else { 1 });
        let share = CHUNKS_OF_ROUND / messages.sum::<usize>().max(1).next_power_of_two();
        let chunk_size = share.clamp(LEAST_CHUNK, Place::LARGEST_CHUNK);
        let devices = self.devices;
        let device = |buffer: Buffer| devices[buffer as usize];
        let place = |span: Span| Place::new(buffers.read(span), device(span.buffer));
        for step in steps {
            match *step {
                Is::Send { from, ref to } => {
                    for &link in &plan.links[to.start as usize..to.end as usize] {
                        let send = Send::new(
                            segment.envelope(job, link),
                            buffers.read(from),
                            STAGED_HINTS,
                            1,
                            false,
                        );
                        self.sends.push((send, Outbound::new(place(from), chunk_size)));
                    }
                }
                Is::Recv { into, from } => {
                    let inbound = Inbound::new(buffers.write(into), device(into.buffer), chunk_size);
                    self.receives.push((Receive::new(segment.envelope(job, from), into.len), inbound));
                }
                // Labels lie in scratch.
                Is::Label { into, length } => write_label(buffers.write(into), length),
                Is::Expect { label, from, length } => expect_label(buffers.read(label), from, length)?,
                // The schedule has no other steps than copies.
                _ => {
                    for (from, into) in layout::runs(step) {
                        self.copies.push(place(from).copy_to(buffers.write(into), device(into.buffer))?);
                    }
                }
            }
        }
        Ok(())
    }

    /// Gives up each message that no transport has any more.
    pub fn stop(&mut self, channel: &mut Channel, fabric: &mut Fabric) {
        self.sends.retain_mut(|(send, _)| !send.stop(channel, fabric));
        self.receives.retain_mut(|(receive, _)| !receive.stop(channel, fabric));
    }

    pub fn sends(&self) -> impl Iterator<Item = &Send> {
        self.sends.iter().map(|(send, _)| send)
    }

    pub fn receives(&self) -> impl Iterator<Item = &Receive> {
        self.receives.iter().map(|(receive, _)| receive)
    }
}
