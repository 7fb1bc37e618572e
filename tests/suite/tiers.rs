//! The ways that data takes within a host: ping-pong buffers, single copies, shared buffers, past the cache, and threads.

use allhands::{Allgather, Allreduce, Alltoall, ReduceScatter, Sum, Team};

use crate::common::{Job, Net, assert_sends, count, segments, skip, wait_until};

fn value(rank: usize, index: usize) -> u32 {
    (index as u32).wrapping_mul(2_654_435_761) ^ rank as u32
}

fn fill(world: &Team, values: &mut [u32]) {
    values.iter_mut().enumerate().for_each(|(index, it)| *it = value(world.rank(), index));
}

fn assert_sums(world: &Team, first: usize, sums: &[u32]) {
    let sum = |index| (0..world.size()).map(|rank| value(rank, index)).fold(0, u32::wrapping_add);
    assert!(sums.iter().copied().eq((first..first + sums.len()).map(sum)), "{} sums", sums.len());
}

/// Runs the collectives whose large messages take different ways, on blocks of `len` elements.
fn exercise(world: &Team, input: &mut [u32], output: &mut [u32], len: usize) {
    let (rank, size) = (world.rank(), world.size());
    let (input, output) = (&mut input[..len * size], &mut output[..len * size]);
    fill(world, input);
    world.run(Allreduce::new((&*input, &mut *output), Sum)).unwrap();
    assert_sums(world, 0, output);
    world.run(ReduceScatter::new((&*input, &mut output[..len]), Sum)).unwrap();
    assert_sums(world, rank * len, &output[..len]);
    world.run(Alltoall::new((&*input, &mut *output))).unwrap();
    assert!(output.iter().copied().eq((0..len * size).map(|at| value(at / len, rank * len + at % len))));
    world.run(Allgather::new((&input[..len], &mut *output))).unwrap();
    assert!(output.iter().copied().eq((0..len * size).map(|at| value(at / len, at % len))));
    world.bcast(&mut *input, size - 1).unwrap();
    assert!(input.iter().copied().eq((0..len * size).map(|at| value(size - 1, at))));
}

#[test]
fn unaligned_buffers_are_right_at_the_edges_of_every_tier() {
    for (size, single_copy) in [(2, "on"), (2, "off"), (3, "on"), (3, "off")] {
        Job::new(size, Net::Shm).env("ALLHANDS_SINGLE_COPY", single_copy).run(|world| {
            let edges = [24, 1024, 8192, 16_384, 32_768, 65_536, 1 << 20];
            let room = ((1 << 20) + 1) * world.size() + 3;
            let (mut input, mut output) = (vec![0; room], vec![0; room]);
            for len in edges.into_iter().flat_map(|edge| [edge - 1, edge, edge + 1]) {
                exercise(world, &mut input[1..], &mut output[3..], len);
            }
        });
    }
}

#[test]
fn by_default_the_kernel_copies_where_that_is_measured_to_be_faster() {
    Job::new(2, Net::Shm).env("ALLHANDS_SINGLE_COPY", "").run(|world| {
        exercise(world, &mut vec![0; 1 << 19], &mut vec![0; 1 << 19], 1 << 18);
        let mut is_faster = [u8::from(allhands::discovery::discover().single_copy.is_ok())];
        world.allreduce(&mut is_faster, allhands::Min).unwrap();
        assert_eq!(count(world, "single_copies") > 0, is_faster == [1]);
    });
}

#[test]
fn a_root_that_runs_out_of_ping_pong_buffers_goes_on_and_gets_them_back() {
    Job::new(2, Net::Shm).run(|world| {
        let mut values = vec![0; 32 << 10];
        let mut bcast = |root: usize, round: u32| {
            values.fill(if world.rank() == root { round } else { 0 });
            world.bcast(&mut values, root).unwrap();
            assert!(values.iter().all(|&it| it == round));
        };
        (1..=20).for_each(|round| bcast(0, round));
        let copies = count(world, "single_copies");
        (1..=20).for_each(|round| bcast(round as usize % 2, round));
        assert_eq!(count(world, "single_copies"), copies, "alternating roots need no single copy");
        assert_eq!(copies > 0, world.rank() == 0);
    });
}

#[test]
fn shared_buffers_are_read_in_place_and_freed_everywhere() {
    // Ranks that share a core read even those messages in place that they only copy.
    let allowed = rustix::thread::sched_getaffinity(None).unwrap();
    let core = (0..).find(|&core| allowed.is_set(core)).unwrap().to_string();
    let job = (0..3).fold(Job::new(3, Net::Shm), |job, rank| job.wrap(rank, &["taskset", "-c", &core]));
    job.env("ALLHANDS_SINGLE_COPY", "off").run(|world| {
        let before = segments();
        let run = |team: &Team, len| {
            let (mut input, mut output) = (team.alloc(3 * len).unwrap(), team.alloc(3 * len).unwrap());
            assert!(output.iter().all(|&it| it == 0));
            exercise(team, &mut input, &mut output, len);
        };
        for len in [0, 1] {
            let sent = count(world, "shm_messages");
            run(world, len);
            assert!(count(world, "shm_messages") > sent, "{len}");
        }
        for len in [10_001, 300_001, 800_001] {
            assert_sends(world, 0, |team| run(team, len));
        }
        assert!(count(world, "single_copies") > 0);
        wait_until(|| segments() <= before);
        crate::assert_fails!(world.alloc::<u64>(usize::MAX / 4), InvalidArgument, "ask for fewer");
        crate::assert_fails!(world.alloc::<u8>(usize::MAX / 4), InvalidArgument, "ask for less");
    });
}

#[test]
fn shared_buffers_are_ordinary_memory_between_hosts() {
    for net in [Net::Tcp, Net::Mixed] {
        Job::new(3, net).run(|world| {
            exercise(world, &mut world.alloc(90_000).unwrap(), &mut world.alloc(90_000).unwrap(), 30_000);
        });
    }
}

#[test]
fn threads_share_large_reductions_only_when_asked_to() {
    if std::thread::available_parallelism().unwrap().get() < 2 {
        return skip("this machine has one core");
    }
    for threads in ["1", "2"] {
        Job::new(2, Net::Shm).env("ALLHANDS_THREADS", threads).run(|world| {
            let len = 700_001;
            exercise(world, &mut vec![0; 2 * len], &mut vec![0; 2 * len], len);
            assert_eq!(count(world, "split_reductions") > 0, threads == "2");
        });
    }
}
