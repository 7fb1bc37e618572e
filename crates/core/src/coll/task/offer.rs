//! What a rank tells the others about its buffers, so that a call can go from device to device, and the work that a
//! launcher derives from all of that.

use std::sync::Arc;

use allhands_algorithms::{Algorithm, Collective, Operand, Stage, Step};
use allhands_cuda::{self as cuda, Device, Export, Function, Gate, Mapping};
use allhands_kernels::Op;
use bytemuck::{Pod, Zeroable};

use super::Job;
use crate::buffer::RawBuf;
use crate::call::Call;
use crate::coll::cache::Compiled;
use crate::operation::{Operation, Reduction};
use crate::settings::Values;
use crate::staging::probe;
use crate::staging::ptx::Recipe;
use crate::teams::Team;

/// The largest team that uses CUDA IPC.
const MOST_RANKS: usize = 16;

/// A call that can go from device to device if all its buffers can be mapped. All ranks find the same.
#[derive(Clone, Copy)]
pub(in crate::coll) struct Candidate {
    pub(super) rank: usize,
    collective: Collective,
    root: usize,
    bytes: usize,
    in_place: bool,
    recipe: Option<Recipe>,
}

/// The elements that the host's plan has one rank reduce in one stage, and the order in which it takes the ranks.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Share {
    /// In bytes from the start of the vector, or of this rank's block.
    start: usize,
    len: usize,
    rows: usize,
    stride: usize,
    order: [u8; MOST_RANKS],
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(super) struct Offer {
    /// When its buffers were ready, on the host's monotonic clock. Zero if they cannot be mapped.
    ready_at: u64,
    gpu: [u8; 16],
    /// Where its input is, and its output. Either may be the other, or lie in it.
    buffers: [Export; 2],
    probe: Export,
    /// For the full segments, and for the last.
    shares: [Share; 2],
}

/// A launcher's work, and the mappings that it uses.
pub(super) struct Work {
    pub jobs: Vec<cuda::Job>,
    _mappings: Vec<Arc<Mapping>>,
}

/// The rank that launches for each rank, if all buffers can be mapped: of those on its GPU, the one that was ready last.
/// Processes take turns on a GPU, and that one is likely to have it still.
pub(super) fn launchers(offers: &[Offer]) -> Option<Vec<usize>> {
    let launcher = |own: &Offer| {
        let neighbours = (0..offers.len()).filter(|&rank| offers[rank].gpu == own.gpu);
        neighbours.max_by_key(|&rank| offers[rank].ready_at).filter(|_| own.ready_at != 0)
    };
    offers.iter().map(launcher).collect()
}

impl Candidate {
    #[cold]
    pub fn new(settings: &Values, team: &Team, plan: &Compiled, operation: &Operation) -> Option<Self> {
        let Operation { collective, root, bytes, in_place, .. } = *operation;
        let (size, is_flat) =
            (team.members.len(), matches!(plan.choice.algorithm, Algorithm::Flat | Algorithm::FlatSra));
        let is_local = team.topology.hosts() == 1 && (2..=MOST_RANKS).contains(&size);
        if !settings.cuda_ipc || !is_local || bytes == 0 || plan.call.has(Call::SETUP | Call::ONESIDED) {
            return None;
        }
        let recipe = match (collective, operation.reduction) {
            (Collective::Allgather | Collective::Bcast, _) => None,
            (Collective::Alltoall, _) if !in_place => None,
            // The kernels add as these algorithms do, and keep sums of 16-bit floats wide.
            (Collective::Allreduce | Collective::ReduceScatter, Reduction::Builtin(datatype, op))
                if is_flat
                    && (!datatype.is_half() || settings.wide_halves || matches!(op, Op::Min | Op::Max)) =>
            {
                Some(Recipe::new(
                    datatype,
                    op,
                    size,
                    if collective == Collective::Allreduce { size } else { 1 },
                )?)
            }
            _ => return None,
        };
        Some(Self { rank: team.rank as usize, collective, root, bytes, in_place, recipe })
    }

    /// This rank's offer, if its buffers are on one device. Mapping and compiling may wait for all streams, so there is
    /// none while we hold one back.
    pub(super) fn offer(&self, job: &Job, devices: [Option<&'static Device>; 2]) -> cuda::Result<Offer> {
        let (input, output) =
            (if job.input.is_empty() { job.output.as_const() } else { job.input }, job.output.as_const());
        let element = self.recipe.map_or(1, |it| it.reduction().0.size());
        let is_aligned = [input, output].iter().all(|it| it.as_ptr().addr().is_multiple_of(element));
        let has_one =
            |device: &&Device| job.input.is_empty() || devices[0].is_some_and(|it| std::ptr::eq(it, *device));
        let Some(device) = devices[1].filter(has_one).filter(|_| is_aligned && !Gate::any_is_closed()) else {
            return Ok(Offer::zeroed());
        };
        let own_block = |buffer: RawBuf<'static>| buffer.skip(self.rank * self.bytes);
        let [input, output] = match self.collective {
            Collective::Allgather if self.in_place => [own_block(input), output],
            Collective::ReduceScatter if self.in_place => [input, own_block(output)],
            _ => [input, output],
        }
        .map(|buffer| device.export(buffer.as_ptr().cast(), buffer.len()));
        let mut shares = job.plan.schedule.stages.iter().filter_map(|stage| self.share(stage, &job.plan));
        Ok(Offer {
            gpu: device.gpu()?,
            buffers: [input?, output?],
            probe: probe::probe(device)?,
            shares: std::array::from_fn(|_| shares.next().unwrap_or(Share::zeroed())),
            ready_at: cuda::monotonic_nanoseconds(),
        })
    }

    /// Reads a stage's one reduction. In a flat allreduce all ranks do the same one, which then counts as rank 0's.
    fn share(&self, stage: &Stage, plan: &Compiled) -> Option<Share> {
        let is_repeated =
            self.collective == Collective::Allreduce && plan.choice.algorithm == Algorithm::Flat;
        let mut steps = stage.plan.steps.iter().filter(|_| !is_repeated || self.rank == 0);
        let (into, operands) = steps.find_map(|step| match step {
            Step::Reduce { into, operands } => Some((into, operands.start as usize..operands.end as usize)),
            _ => None,
        })?;
        let narrowed = steps.find_map(|step| match step {
            Step::Narrow { from, into: narrow } => {
                Some((narrow.offset + into.offset.saturating_sub(from.offset) / 2, into.len / 2))
            }
            _ => None,
        });
        let (start, len) = narrowed.unwrap_or((into.offset, into.len));
        let mut order = [0; MOST_RANKS];
        for (rank, operand) in order.iter_mut().zip(&stage.plan.operands[operands]) {
            *rank = if let Operand::Remote(link) = operand { link.rank as u8 } else { self.rank as u8 };
        }
        Some(Share { start: start % self.bytes, len, rows: stage.segments, stride: stage.stride, order })
    }

    /// Maps all buffers, and plans the work for the ranks in `served`.
    pub(super) fn work(
        &self,
        device: &'static Device,
        offers: &[Offer],
        served: &[usize],
    ) -> Result<Work, String> {
        let function =
            probe::check(device, self.recipe, &offers.iter().map(|it| it.probe).collect::<Vec<_>>())?;
        let exports = offers.iter().flat_map(|it| &it.buffers);
        let mappings: cuda::Result<Vec<_>> = exports.clone().map(|export| device.import(export)).collect();
        let mappings = mappings.map_err(|error| error.to_string())?;
        let addresses: Vec<_> =
            mappings.iter().zip(exports).map(|(it, export)| it.address_of(export)).collect();
        let (buffers, _) = addresses.as_chunks();
        let jobs = match function.zip(self.recipe) {
            Some((function, recipe)) => self.launches(function, recipe, offers, buffers, served),
            None => served.iter().flat_map(|&rank| self.copies(buffers, rank)).collect(),
        };
        Ok(Work { jobs, _mappings: mappings })
    }

    /// The copies that fill one rank's output.
    fn copies(&self, buffers: &[[*mut u8; 2]], rank: usize) -> impl Iterator<Item = cuda::Job> {
        let (len, block) = (self.bytes, |start: *mut u8, index| start.wrapping_add(index * self.bytes));
        buffers.iter().enumerate().filter_map(move |(source, &[input, _])| {
            let (into, from) = match self.collective {
                Collective::Bcast => (source == self.root).then_some((buffers[rank][1], input))?,
                Collective::Allgather => (block(buffers[rank][1], source), input),
                _ => (block(buffers[rank][1], source), block(input, rank)),
            };
            (into != from).then_some(cuda::Job::Copy { into, from, len })
        })
    }

    fn launches(
        &self,
        function: Function,
        recipe: Recipe,
        offers: &[Offer],
        buffers: &[[*mut u8; 2]],
        served: &[usize],
    ) -> Vec<cuda::Job> {
        let is_allreduce = self.collective == Collective::Allreduce;
        let launch = |rank: usize, Share { start, len, rows, stride, order }| {
            let (block, outputs) =
                if is_allreduce { (0, buffers) } else { (rank * self.bytes, &buffers[rank..=rank]) };
            let inputs =
                order[..buffers.len()].iter().map(|&it| buffers[usize::from(it)][0].wrapping_add(block));
            let buffers =
                inputs.chain(outputs.iter().map(|it| it[1])).map(|it| it.wrapping_add(start)).collect();
            cuda::Job::Launch { function, count: len / recipe.reduction().0.size(), rows, stride, buffers }
        };
        if is_allreduce && served.len() == offers.len() && !recipe.depends_on_order() {
            let order = std::array::from_fn(|rank| rank as u8);
            return vec![launch(0, Share { start: 0, len: self.bytes, rows: 1, stride: 0, order })];
        }
        let shares = served.iter().flat_map(|&rank| offers[rank].shares.map(|share| (rank, share)));
        shares.filter(|(_, share)| share.len > 0).map(|(rank, share)| launch(rank, share)).collect()
    }
}
