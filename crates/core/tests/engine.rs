//! The engine with threads for ranks, over each way that a message can take. Valgrind runs these too.

use std::sync::mpsc;
use std::time::Duration;

use allhands_core::oob::Threads;
use allhands_core::wait::block_on;
use allhands_core::{Collective, Context, Datatype, Error, Op, Operation, Reduction, Settings, Team};

const WAYS: &[&[(&str, &str)]] = &[
    &[("SINGLE_COPY", "on")],
    &[("SINGLE_COPY", "off"), ("WINDOW", "4k")],
    &[("SHM", "off"), ("NETWORK", "tcp")],
    &[("SHM", "off"), ("NETWORK", "ucx")],
    &[("SHM", "off"), ("WINDOW", "4k"), ("SERVICE_WORKER", "on")],
    &[("SHM", "off"), ("ZERO_COPY", "on")],
];

fn each_way(size: usize, body: fn(&Team)) {
    for way in WAYS {
        let (done, results) = mpsc::channel();
        for oob in Threads::group(size) {
            let done = done.clone();
            std::thread::spawn(move || {
                let mut settings = Settings::default();
                for (name, value) in way.iter().chain(&[("DEVICES", "lo"), ("SERVICE_DEVICES", "lo")]) {
                    settings.set(name, value).unwrap();
                }
                let context = block_on(Context::new(settings, Box::new(oob))).unwrap();
                body(&context.world());
                done.send(block_on(context.close())).unwrap();
            });
        }
        drop(done);
        for _ in 0..size {
            results
                .recv_timeout(Duration::from_secs(120))
                .unwrap_or_else(|why| panic!("{way:?}: {why}"))
                .unwrap();
        }
    }
}

fn sum(team: &Team, values: &mut [u32]) -> Result<(), Error> {
    let (output, bytes) = (values.as_mut_ptr().cast(), size_of_val(values));
    let reduction = Reduction::Builtin(Datatype::U32, Op::Sum);
    // SAFETY: the slice is borrowed until the call returns.
    unsafe {
        team.run(&Operation {
            output,
            bytes,
            in_place: true,
            reduction,
            ..Operation::new(Collective::Allreduce)
        })
    }
}

#[test]
fn every_tier_carries_reductions_and_copies() {
    for size in [2, 3] {
        each_way(size, |team| {
            let (rank, size) = (team.rank() as u32, team.size() as u32);
            for count in [0, 1, 24, 25, 1025, 20_000, 700_001] {
                let mut values: Vec<u32> = (0..count).map(|i| i + rank).collect();
                sum(team, &mut values).unwrap();
                assert!(
                    values.iter().copied().eq((0..count).map(|i| i * size + size * (size - 1) / 2)),
                    "{count}"
                );

                let mut values: Vec<u32> = (0..count).map(|i| i ^ rank).collect();
                let (output, bytes) = (values.as_mut_ptr().cast(), size_of_val(&values[..]));
                // SAFETY: the vector outlives the call.
                unsafe {
                    team.run(&Operation { output, bytes, root: 1, ..Operation::new(Collective::Bcast) })
                }
                .unwrap();
                assert!(values.iter().copied().eq((0..count).map(|i| i ^ 1)), "{count}");
            }
        });
    }
}

#[test]
fn a_mismatch_shows_both_calls_and_spares_other_teams() {
    each_way(2, |world| {
        for counts in [[4, 2], [4, 1 << 18]] {
            let team = block_on(world.split(Some(0), 0)).unwrap().unwrap();
            let error = sum(&team, &mut vec![1; counts[team.rank()]]).unwrap_err();
            assert!(matches!(error, Error::Mismatch { .. }), "{error}");
            assert!(
                counts.iter().all(|count| error.to_string().contains(&format!("({count} x u32"))),
                "{error}"
            );
        }
        let mut values = [1];
        sum(world, &mut values).unwrap();
        assert_eq!(values, [2]);
    });
}
