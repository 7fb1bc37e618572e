//! Every collective gives the same bits on any memory as on the host's.

use allhands::*;
use allhands_core::Collective;

use crate::common::{Net, kibibytes};
use crate::driver::{self, HeldStream, job};
use crate::memory::{Kind, Memory};

/// Values whose sums depend on the order in which they are added.
pub fn values(rank: usize, len: usize) -> Vec<f32> {
    let period: Vec<f32> =
        (0..1009).map(|index| ((index * 31 + rank * 977) % 1013) as f32 / 7.0 - 60.0).collect();
    let mut all = period.repeat(len.div_ceil(period.len()));
    all.truncate(len);
    all
}

pub fn same_bits<T: Element>(first: &[T], second: &[T]) -> bool {
    bytemuck::cast_slice::<T, u8>(first) == bytemuck::cast_slice::<T, u8>(second)
}

#[derive(Clone, Copy, Debug)]
pub struct Case {
    pub collective: Collective,
    pub count: usize,
    pub in_place: bool,
}

impl Case {
    /// The blocks of a v-collective: uneven, one of them empty, in reverse order and with gaps.
    fn blocks(self, team: &Team) -> Vec<std::ops::Range<usize>> {
        let other = if self.collective == Collective::Alltoallv { team.rank() } else { 0 };
        let start = |rank| (team.size() - 1 - rank) * (self.count + 3) + 1;
        let len = |rank: usize| [self.count, self.count / 2, 0][(rank + other) % 3];
        (0..team.size()).map(|rank| start(rank)..start(rank) + len(rank)).collect()
    }

    /// Runs it, and returns the part of the output that is specified.
    pub fn run(self, team: &Team, [input, output]: [Kind; 2]) -> Vec<f32> {
        use Collective as C;
        let (me, blocks, root) = (team.rank(), self.blocks(team), team.size() - 1);
        let (one, all) = match self.collective.is_vector() {
            true => (blocks[me].len(), team.size() * (self.count + 3)),
            false => (self.count, team.size() * self.count),
        };
        let at_root = |len| if me == root { len } else { 0 };
        let (sent, received) = match self.collective {
            C::Allgather | C::Allgatherv => (one, all),
            C::Gather | C::Gatherv => (one, at_root(all)),
            C::Scatter | C::Scatterv => (at_root(all), one),
            C::ReduceScatter | C::ReduceScatterv => (all, one),
            C::Alltoall | C::Alltoallv => (all, all),
            _ => (one, one),
        };
        if self.in_place || self.collective == C::Bcast {
            let mut buffer = Memory::new(output, &values(me, sent.max(received)));
            match self.collective {
                C::Bcast => team.run(Bcast::new(&mut buffer, root)).map(drop),
                C::Alltoallv => team.run(Alltoallv::in_place(&mut buffer, &blocks)).map(drop),
                _ => self.call(team, &mut buffer, &blocks),
            }
            .unwrap();
            let own = match self.collective {
                C::ReduceScatter => me * one..(me + 1) * one,
                C::ReduceScatterv => blocks[me].clone(),
                _ => 0..sent.max(received),
            };
            return buffer.read()[own].to_vec();
        }
        let (input, mut output) =
            (Memory::new(input, &values(me, sent)), Memory::new(output, &values(9, received)));
        match self.collective {
            C::Alltoallv => team.run(Alltoallv::new((&input, &mut output), &blocks, &blocks)).map(drop),
            _ => self.call(team, (&input, &mut output), &blocks),
        }
        .unwrap();
        assert!(same_bits(&input.read(), &values(me, sent)), "{self:?} changed its input");
        output.read()
    }

    fn call(
        self,
        team: &Team,
        buffers: impl Buffers<Element = f32>,
        blocks: &[std::ops::Range<usize>],
    ) -> Result<()> {
        let root = team.size() - 1;
        match self.collective {
            Collective::Allgather => team.run(Allgather::new(buffers)).map(drop),
            Collective::Allgatherv => team.run(Allgatherv::new(buffers, blocks)).map(drop),
            Collective::Allreduce => team.run(Allreduce::new(buffers, Sum)).map(drop),
            Collective::Alltoall => team.run(Alltoall::new(buffers)).map(drop),
            Collective::Gather => team.run(Gather::new(buffers, root)).map(drop),
            Collective::Gatherv => team.run(Gatherv::new(buffers, blocks, root)).map(drop),
            Collective::Reduce => team.run(Reduce::new(buffers, Avg, root)).map(drop),
            Collective::ReduceScatter => team.run(ReduceScatter::new(buffers, Sum)).map(drop),
            Collective::ReduceScatterv => team.run(ReduceScatterv::new(buffers, blocks, Sum)).map(drop),
            Collective::Scatter => team.run(Scatter::new(buffers, root)).map(drop),
            Collective::Scatterv => team.run(Scatterv::new(buffers, blocks, root)).map(drop),
            Collective::Scan => team.run(Scan::new(buffers, Sum)).map(drop),
            Collective::Exscan => team.run(Exscan::new(buffers, Sum)).map(drop),
            other => unreachable!("{other:?} takes other arguments"),
        }
    }

    pub fn compare(self, team: &Team, kinds: [Kind; 2]) {
        let (expected, got) = (self.run(team, [Kind::Host; 2]), self.run(team, kinds));
        assert!(same_bits(&expected, &got), "{self:?} differs on {kinds:?}, by {:?}", team.last_algorithm());
    }
}

fn cases(count: usize) -> impl Iterator<Item = Case> {
    let has_data =
        |it: &Collective| !matches!(it, Collective::Barrier | Collective::Fanin | Collective::Fanout);
    (Collective::ALL.into_iter().filter(has_data))
        .flat_map(move |collective| [false, true].map(|in_place| Case { collective, count, in_place }))
}

/// Kinds that differ between ranks, between input and output, and from one turn to the next.
fn kinds(team: &Team, turn: usize) -> [Kind; 2] {
    [turn + team.rank(), turn / 6 + turn + 2 * team.rank()].map(|index| Kind::ALL[index % Kind::ALL.len()])
}

#[test]
fn every_collective_has_the_same_bits_on_every_kind_of_memory() {
    for (size, net) in [(1, Net::Shm), (3, Net::Shm), (4, Net::Mixed)] {
        job(size, net).run(|world| {
            for (turn, case) in [0, 1, 1000].into_iter().flat_map(cases).enumerate() {
                case.compare(world, [Kind::Device; 2]);
                case.compare(world, kinds(world, turn));
            }
        });
    }
}

/// Reductions have many segments here, and the others' messages are streamed. Each job has half of the cases.
#[test]
fn long_collectives_have_the_same_bits_as_on_the_host() {
    for (size, net, single_copy) in [(2, Net::Shm, "on"), (3, Net::Mixed, "off")] {
        job(size, net).env("ALLHANDS_SINGLE_COPY", single_copy).env("ALLHANDS_WINDOW", "256 KiB").run(
            |world| {
                for (turn, case) in
                    cases(600_001).enumerate().filter(|(turn, _)| (turn / 2 + turn + size).is_multiple_of(2))
                {
                    let is_host = (turn / 2 + world.rank()).is_multiple_of(3);
                    case.compare(world, if is_host { [Kind::Host, Kind::Device] } else { [Kind::Device; 2] });
                }
            },
        );
    }
}

#[test]
fn every_algorithm_in_short_segments_has_the_same_bits_as_on_the_host() {
    job(5, Net::Mixed).env("ALLHANDS_CHECK", "on").run(|world| {
        for (turn, case) in cases(700).enumerate() {
            for algorithm in case.collective.algorithms().iter().skip(turn % 2).step_by(2) {
                let rule = format!("{}:@{algorithm}:segment=1k:depth=2", case.collective.name());
                case.compare(&world.tuned(&rule).unwrap(), [Kind::Device; 2]);
            }
        }
    });
}

#[test]
fn halves_and_closures_are_reduced_as_on_the_host() {
    job(3, Net::Shm).run(|world| {
        let mut halves: Vec<bf16> = values(world.rank(), 70_001).into_iter().map(bf16::from_f32).collect();
        let device = world.run(Allreduce::new(Memory::new(Kind::Device, &halves), Avg)).unwrap();
        world.allreduce(&mut halves, Avg).unwrap();
        assert!(same_bits(&device.read(), &halves));

        let digits = Memory::new(Kind::Device, &[[world.rank() as u32 + 1, 10]]);
        let append = Custom::ordered(|a: [u32; 2], b: [u32; 2]| [a[0] * b[1] + b[0], a[1] * b[1]]);
        assert_eq!(world.run(Allreduce::new(digits, append)).unwrap().read(), [[123, 1000]]);
    });
}

#[test]
fn a_collective_waits_for_its_stream_and_holds_up_no_other() {
    job(2, Net::Shm).run(|world| {
        for kind in [Kind::Device, Kind::Managed, Kind::Pinned] {
            let (other, held) = (Memory::new(Kind::Device, &[1u32]), HeldStream::new());
            let (late, _source) = Memory::written_late(kind, &[100u32; 9], &[3; 9], &held);
            let first = world.start(Allreduce::new(late, Sum)).unwrap();
            let other = world.run(Allreduce::new(other, Sum)).unwrap();
            held.release();
            assert_eq!((first.wait().unwrap().read(), other.read()), (vec![6; 9], vec![2]));
        }
    });
}

#[test]
fn many_collectives_end_in_any_order_while_a_rank_stays_outside_the_library() {
    job(2, Net::Shm).run(|world| {
        let start =
            |index| world.start(Allreduce::new(Memory::new(Kind::Device, &[index; 300]), Sum)).unwrap();
        let requests: Vec<_> = (0..40u32).map(start).collect();
        if world.rank() == 1 {
            crate::common::lookup("done");
        }
        for (index, request) in requests.into_iter().enumerate().rev() {
            assert_eq!(request.wait().unwrap().read(), [2 * index as u32; 300]);
        }
        crate::common::publish("done", "");
    });
}

#[test]
fn staging_is_pipelined_and_takes_little_memory() {
    const LEN: usize = 64 << 20;
    if !driver::has_standin() {
        return;
    }
    job(2, Net::Shm).run(|world| {
        let (peer, mut data) = (1 - world.rank(), Memory::new(Kind::Device, &vec![1u64; LEN / 8]));
        let counts = || ["pageable bytes", "copied bytes", "copies behind another"].map(driver::count);
        // An allreduce copies each byte to the host and back. The others copy it one way.
        for (operation, copies) in [("allreduce", 2), ("bcast", 1), ("message", 1)] {
            let before = counts();
            match (operation, world.rank()) {
                ("allreduce", _) => world.run(Allreduce::new(&mut data, Sum)).map(drop),
                ("bcast", _) => world.run(Bcast::new(&mut data, 0)).map(drop),
                (_, 0) => world.run(SendTo::new(&data, peer, 0)).map(drop),
                _ => world.run(RecvFrom::new(&mut data, peer, 0)).map(drop),
            }
            .unwrap();
            let [pageable, copied, overlapped] = std::array::from_fn(|it| counts()[it] - before[it]);
            assert_eq!((pageable, copied), (0, copies * LEN), "in the {operation}");
            assert!(overlapped > 0, "the {operation} queued one copy at a time");
        }
        assert!(driver::count("registered bytes") <= 8 << 20);
        assert!(kibibytes("/proc/self/status", "RssAnon:") < (LEN / 2) >> 10);
        assert!(data.read() == vec![2; LEN / 8]);
    });
}

#[test]
fn staging_works_where_no_memory_can_be_registered() {
    if driver::has_standin() {
        job(2, Net::Shm).run(|world| {
            driver::fail("cuMemHostRegister_v2", 0, 2);
            for collective in [Collective::Allreduce, Collective::Bcast] {
                Case { collective, count: 600_001, in_place: true }.compare(world, [Kind::Device; 2]);
            }
            assert_eq!(driver::count("registered bytes"), 0);
        });
    }
}
