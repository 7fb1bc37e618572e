//! The allreduce `sliding_window`, within a host and by messages. `tests/rdma` has it over RDMA.

use allhands::{Avg, Custom, Element, Max, Operator, Sum, Team, WindowAllreduce, bf16};

use crate::assert_fails;
use crate::common::{Job, Net};
use crate::failures::strikes::{die, meet};

/// Reduces these values in place, and returns the result.
fn reduced<T: Element>(team: &Team, values: &[T], operator: impl Operator<T>) -> Vec<T> {
    let (window, mut result) = (team.window(values.len()).unwrap(), values.to_vec());
    window.local().write(0, values).unwrap();
    team.run(WindowAllreduce::new(&window, &window, values.len(), operator)).unwrap();
    window.local().read(0, &mut result).unwrap();
    result
}

#[test]
fn any_length_is_reduced_from_one_window_to_another_and_rounds_never_mix() {
    // Each of three ranks has more pieces than slots, and a short last one.
    const LONG: usize = 250_001;
    for net in Net::ALL {
        Job::new(3, net).run(|world| {
            let [input, output] = [LONG, LONG + 1].map(|len| world.window::<u64>(len).unwrap());
            let value = |round: u64, rank: u64| move |index: u64| (round << 32 | index) * (rank + 1);
            for (len, rounds) in [(0, 2), (1, 20), (4, 20), (LONG, 2)] {
                let mut step = world.prepare(WindowAllreduce::new(&input, &output, len, Sum)).unwrap();
                for round in 0..rounds {
                    let own: Vec<_> = (0..len as u64).map(value(round, world.rank() as u64)).collect();
                    input.local().write(0, &own).unwrap();
                    step.start().unwrap().wait().unwrap();
                    let (mut kept, mut sums) = (vec![0; len], vec![1; len + 1]);
                    input.local().read(0, &mut kept).and(output.local().read(0, &mut sums)).unwrap();
                    assert!(kept == own);
                    assert!(sums.into_iter().eq((0..len as u64).map(value(round, 5)).chain([0])), "{len}");
                }
            }
            assert_eq!(world.last_algorithm().unwrap().name(), "sliding_window");
        });
    }
}

#[test]
fn every_kind_of_operator_works_on_more_ranks_than_one_batch() {
    Job::new(6, Net::Mixed).run(|world| {
        let rank = world.rank() as u32;
        assert_eq!(reduced(world, &[rank, 9 - rank, 3], Max), [5, 9, 3]);
        assert_eq!(reduced(world, &[f64::from(rank); 7], Avg), [2.5; 7]);
        // In 16 bits, 256 + 1 is 256.
        let halves = [bf16::from_f32([256.0, 1.0, 1.0, 1.0, 1.0, 0.0][world.rank()]); 7];
        assert_eq!(reduced(world, &halves, Sum), [bf16::from_f32(260.0); 7]);
        let append = Custom::ordered(|left: [u32; 3], right: [u32; 3]| left.map(|it| 10 * it + right[0]));
        assert_eq!(reduced(world, &[[rank + 1; 3]; 7], append), [[123_456; 3]; 7]);
        let alone = world.split(world.rank(), 0).unwrap();
        assert_eq!(reduced(&alone, &[rank], Sum), [rank]);
    });
}

#[test]
fn bad_arguments_disagreements_panics_and_deaths_are_reported() {
    for net in [Net::Shm, Net::Tcp] {
        Job::new(3, net).dies(2).run(|world| {
            let mut teams = [(); 5].map(|()| world.duplicate().unwrap());
            teams[4] = world.reproducible().unwrap();
            let windows = teams.each_ref().map(|team| team.window::<u32>(6 + world.rank()).unwrap());
            let run = |team: usize, window: usize, len| {
                teams[team].run(WindowAllreduce::new(&windows[team], &windows[window], len, Sum))
            };
            for len in [7, usize::MAX] {
                assert_fails!(run(0, 0, len), InvalidArgument, "too small on rank 0", "has 6");
            }
            assert_fails!(run(0, 1, 3), InvalidArgument, "another team");
            assert_fails!(run(4, 4, 3), InvalidArgument, "reproducible");
            run(0, 0, 6).unwrap();
            let other = teams[1].window::<u32>(6).unwrap();
            world.barrier().unwrap();

            assert_fails!(run(0, 0, [3, 6, 6][world.rank()]), Mismatch, "3 x u32", "6 x u32");
            let output = [&windows[1], &other][world.rank() % 2];
            assert_fails!(
                teams[1].run(WindowAllreduce::new(&other, output, 3, Sum)),
                Mismatch,
                "different windows"
            );
            let rank = world.rank();
            let failing =
                Custom::commutative(move |a: u32, b| if rank == 1 { panic!("on purpose") } else { a + b });
            let panicking = WindowAllreduce::new(&windows[2], &windows[2], 6, failing);
            assert_fails!(teams[2].run(panicking), PeerFailed, "panicked on rank 1");
            meet(world, "ready");
            if rank == 2 {
                die();
            }
            assert_fails!(run(3, 3, 6), PeerFailed, "rank 2");
        });
    }
}
