//! Any collective with its buffers: writes an input, runs the call, and checks the result.

use std::ops::{DerefMut, Range};

use allhands::cuda::DeviceBuffer;
use allhands::{self as ah, Element, Operator, Sum, Team, bf16, f16};
use allhands_core::Collective::{self, *};
use allhands_core::algorithms::{Order, Shape};
use bytemuck::{cast_slice, cast_slice_mut};

use super::device::{self, Residence, View};
use super::memory;
use super::pattern::{Datatype, Pattern, phase};
use crate::Fallible;

/// What to call.
#[derive(Clone, Copy)]
pub struct Call {
    pub collective: Collective,
    pub datatype: Datatype,
    /// The vector, or one rank's block.
    pub bytes: usize,
    pub in_place: bool,
    /// Whether the blocks of a v-collective differ in length, with some empty.
    pub uneven: bool,
    /// Whether the buffers come from `Team::alloc`.
    pub shared: bool,
    pub memory: Residence,
}

impl Call {
    pub fn new(collective: Collective, datatype: Datatype, bytes: usize) -> Self {
        Self {
            collective,
            datatype,
            bytes,
            in_place: false,
            uneven: false,
            shared: false,
            memory: Residence::Host,
        }
    }

    /// How many times `bytes` the input and the output hold, in a team of `size`.
    fn blocks(self, size: usize) -> [usize; 2] {
        let [input, output] =
            [splits_input, splits_output].map(|splits| if splits(self.collective) { size } else { 1 });
        if self.in_place || self.collective == Bcast { [0, input.max(output)] } else { [input, output] }
    }

    /// Refuses the call if this host has no memory for so many workloads of it.
    pub fn check_fits(self, team: &Team, workloads: usize) -> Fallible {
        memory::check_fits(team, self.bytes, workloads * self.blocks(team.size()).iter().sum::<usize>())
    }
}

/// A call on `f32`, out of place and with root 0, as the selection of an algorithm sees it.
pub fn shape(collective: Collective, bytes: usize) -> Shape {
    let element = if collective.is_reduction() { size_of::<f32>() as u32 } else { 1 };
    Shape {
        collective,
        root: 0,
        bytes,
        element,
        in_place: false,
        order: Order::Any,
        widen: false,
        average: false,
    }
}

pub fn carries_data(collective: Collective) -> bool {
    !matches!(collective, Barrier | Fanin | Fanout)
}

/// Whether a whole input has a block for each rank.
fn splits_input(collective: Collective) -> bool {
    matches!(collective, Alltoall | Alltoallv | Scatter | Scatterv | ReduceScatter | ReduceScatterv)
}

/// Whether a whole output has a block from each rank.
fn splits_output(collective: Collective) -> bool {
    matches!(collective, Alltoall | Alltoallv | Gather | Gatherv | Allgather | Allgatherv)
}

/// Words, so that it is aligned for every datatype.
type Memory = Box<dyn DerefMut<Target = [u64]>>;

pub struct Workload {
    call: Call,
    rank: usize,
    /// Where each rank's block lies in a buffer that has them all, in bytes and in elements.
    blocks: Vec<Range<usize>>,
    layout: Vec<Range<usize>>,
    input: Memory,
    output: Memory,
    /// If the call runs on device memory, its input and output, of which those above are then copies.
    device: Option<[DeviceBuffer<u64>; 2]>,
    /// The outcome of the latest copy to the device.
    uploaded: ah::Result<()>,
    given: Pattern,
    expected: Pattern,
    /// Counts the calls. The data and the root change with it.
    round: usize,
}

/// This rank's part in one call. The input and the output are `None` where it has none.
struct Part {
    root: usize,
    input: Option<Range<usize>>,
    output: Option<Range<usize>>,
}

impl Workload {
    pub fn new(team: &Team, mut call: Call) -> Fallible<Self> {
        let (collective, rank, size, element) =
            (call.collective, team.rank(), team.size(), call.datatype.size());
        call.in_place |= collective == Bcast;
        call.bytes = if carries_data(collective) { call.bytes } else { 0 };
        call.check_fits(team, 1)?;

        let (count, mut end) = (call.bytes / element, 0);
        let block = |peer| {
            // The two blocks that a pair exchanges are equally long, as alltoallv needs in place.
            let kind = if collective == Alltoallv { peer + rank } else { peer };
            let start = end;
            end +=
                if call.uneven && collective.is_vector() { [count, count / 3, 0][kind % 3] } else { count };
            start..end
        };
        let layout: Vec<_> = (0..size).map(block).collect();
        let blocks = layout.iter().map(|block| block.start * element..block.end * element).collect();

        let [input, output] = call.blocks(size).map(|blocks| blocks * call.bytes);
        let most = if collective.is_reduction() { size } else { 1 };
        let terms = match collective {
            Scan => rank + 1,
            Exscan => rank,
            _ => most,
        };
        let allocate = |bytes: usize| -> Fallible<Memory> {
            let words = bytes.div_ceil(8);
            if call.shared {
                return Ok(Box::new(team.alloc::<u64>(words)?));
            }
            Ok(Box::new(memory::zeroed(words)?))
        };
        let (input, output) = (allocate(input)?, allocate(output)?);
        let on_device = call.memory == Residence::Cuda;
        Ok(Self {
            device: on_device.then(|| device::copies_of(team, [&input, &output])).transpose()?,
            uploaded: Ok(()),
            input,
            output,
            given: Pattern::sum(call.datatype, 1, most)?,
            expected: Pattern::sum(call.datatype, terms, most)?,
            call,
            rank,
            blocks,
            layout,
            round: 0,
        })
    }

    pub fn call(&self) -> Call {
        self.call
    }

    /// The bytes of the vector, or of all blocks.
    pub fn volume(&self) -> usize {
        let has_blocks = splits_input(self.call.collective) || splits_output(self.call.collective);
        self.blocks[if has_blocks { self.blocks.len() - 1 } else { 0 }].end
    }

    fn part(&self) -> Part {
        let (collective, root) = (self.call.collective, self.round % self.blocks.len());
        let (has_input, has_output) = match collective {
            Bcast | Scatter | Scatterv => (root == self.rank, true),
            Gather | Gatherv | Reduce => (true, root == self.rank),
            Exscan => (true, self.rank != 0),
            _ => (true, true),
        };
        let (all_in, all_out) =
            (has_input && splits_input(collective), has_output && splits_output(collective));
        let own = &self.blocks[self.rank];
        let side = |has_all| match has_all {
            true => 0..self.volume(),
            false if self.call.in_place && (all_in || all_out) => own.clone(),
            false => 0..own.len(),
        };
        Part { root, input: has_input.then(|| side(all_in)), output: has_output.then(|| side(all_out)) }
    }

    /// Writes the input of the next call, which differs from the last in every way that a check can see.
    pub fn refill(&mut self) {
        self.round += 1;
        let Some(range) = self.part().input else { return };
        let buffer = if self.call.in_place { &mut self.output } else { &mut self.input };
        let input = &mut cast_slice_mut(buffer)[range];
        if splits_input(self.call.collective) {
            for (peer, block) in self.blocks.iter().enumerate() {
                self.given.write(phase(self.round, self.rank, peer), &mut input[block.clone()]);
            }
        } else {
            self.given.write(phase(self.round, self.rank, 0), input);
        }
        if let Some(device) = &mut self.device {
            self.uploaded = device[usize::from(self.call.in_place)].write(buffer);
        }
    }

    /// Whether the whole result of the last call is right.
    pub fn is_right(&self) -> bool {
        let (Part { root, output: Some(range), .. }, collective) = (self.part(), self.call.collective) else {
            return true;
        };
        let Ok(downloaded) = self.device.as_ref().map(|[_, output]| output.to_vec()).transpose() else {
            return false;
        };
        let output = &cast_slice(downloaded.as_deref().unwrap_or(&self.output))[range];
        let block = if splits_input(collective) { self.rank } else { 0 };
        let came_from = |from, data| self.expected.matches(phase(self.round, from, block), data);
        match splits_output(collective) {
            true => {
                self.blocks.iter().enumerate().all(|(peer, block)| came_from(peer, &output[block.clone()]))
            }
            false => came_from(if collective.is_reduction() { 0 } else { root }, output),
        }
    }

    /// The call, ready to run, so that a clock around it sees little else.
    pub fn ready<'a>(&'a mut self, team: &'a Team) -> impl FnOnce() -> ah::Result<()> + 'a {
        let Part { root, input, output } = self.part();
        let [input, output] = [input, output].map(|side| side.map_or(0, |range| range.end));
        let Call { collective, datatype, in_place, .. } = self.call;
        let run = match datatype {
            _ if !collective.is_reduction() => transfer,
            Datatype::U8 => reduce::<u8>,
            Datatype::I32 => reduce::<i32>,
            Datatype::I64 => reduce::<i64>,
            Datatype::F16 => reduce::<f16>,
            Datatype::Bf16 => reduce::<bf16>,
            Datatype::F32 => reduce::<f32>,
            Datatype::F64 => reduce::<f64>,
        };
        // Rank 0 of an exscan has no result, but needs its buffer all the same.
        let output = if in_place || collective == Exscan { input.max(output) } else { output };
        let input = if in_place { 0 } else { input };
        // SAFETY: the closure that uses the views borrows this workload.
        let (input, output) = unsafe {
            match &mut self.device {
                Some([first, second]) => (View::of(first, input), View::of(second, output)),
                None => (View::of(&mut self.input[..], input), View::of(&mut self.output[..], output)),
            }
        };
        let uploaded = self.uploaded.clone();
        let arguments = Arguments {
            input: (!in_place).then_some(input),
            output,
            layout: if collective.is_reduction() { &self.layout } else { &self.blocks },
            root,
        };
        move || uploaded.and_then(|()| run(team, collective, arguments))
    }
}

struct Arguments<'a> {
    input: Option<View<u8>>,
    output: View<u8>,
    layout: &'a [Range<usize>],
    root: usize,
}

/// Runs an operation in place or not.
macro_rules! either {
    ($team:ident, $operation:ident($input:ident, $output:ident $(, $argument:expr)*)) => {
        match $input {
            Some(input) => $team.run(ah::$operation::new((input, $output) $(, $argument)*)).map(drop),
            None => $team.run(ah::$operation::new($output $(, $argument)*)).map(drop),
        }
    };
}

fn transfer(team: &Team, collective: Collective, arguments: Arguments) -> ah::Result<()> {
    let Arguments { input, output, layout, root } = arguments;
    match collective {
        Barrier => team.barrier(),
        Fanin => team.run(ah::Fanin::new(root)),
        Fanout => team.run(ah::Fanout::new(root)),
        Bcast => team.run(ah::Bcast::new(output, root)).map(drop),
        Allgather => either!(team, Allgather(input, output)),
        Allgatherv => either!(team, Allgatherv(input, output, layout)),
        Gather => either!(team, Gather(input, output, root)),
        Gatherv => either!(team, Gatherv(input, output, layout, root)),
        Scatter => either!(team, Scatter(input, output, root)),
        Scatterv => either!(team, Scatterv(input, output, layout, root)),
        Alltoall => either!(team, Alltoall(input, output)),
        Alltoallv => match input {
            Some(input) => team.run(ah::Alltoallv::new((input, output), layout, layout)).map(drop),
            None => team.run(ah::Alltoallv::in_place(output, layout)).map(drop),
        },
        _ => unreachable!("{collective:?} is a reduction"),
    }
}

fn reduce<T: Element>(team: &Team, collective: Collective, arguments: Arguments) -> ah::Result<()>
where
    Sum: Operator<T>,
{
    let Arguments { input, output, layout, root } = arguments;
    let (input, output) = (input.map(View::cast::<T>), output.cast::<T>());
    match collective {
        Allreduce => either!(team, Allreduce(input, output, Sum)),
        Reduce => either!(team, Reduce(input, output, Sum, root)),
        ReduceScatter => either!(team, ReduceScatter(input, output, Sum)),
        ReduceScatterv => either!(team, ReduceScatterv(input, output, layout, Sum)),
        Scan => either!(team, Scan(input, output, Sum)),
        Exscan => either!(team, Exscan(input, output, Sum)),
        _ => unreachable!("{collective:?} is no reduction"),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_stale_or_damaged_result_is_noticed() {
        let outcome = allhands::threads(3, |world| {
            for collective in Collective::ALL.into_iter().filter(|&collective| carries_data(collective)) {
                let mut work = Workload::new(world, Call::new(collective, Datatype::F32, 8192)).unwrap();
                for _ in 0..3 {
                    work.refill();
                    let output = work.part().output;
                    let is_source = collective == Bcast && work.part().input.is_some();
                    assert_eq!(
                        work.is_right(),
                        output.is_none() || is_source,
                        "{collective:?} before the call"
                    );
                    work.ready(world)()?;
                    assert!(work.is_right(), "{collective:?}");
                    if let Some(output) = output {
                        cast_slice_mut::<_, u8>(&mut work.output)[output.end - 1] ^= 1;
                        assert!(!work.is_right(), "{collective:?} with a flipped bit");
                    }
                }
            }
            Ok(())
        });
        outcome.unwrap();
    }
}
