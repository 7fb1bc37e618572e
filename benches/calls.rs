//! What a call costs with no transport under it, and with one peer in a loop.

#![allow(missing_docs, reason = "criterion's macros make public functions")]

use std::hint::black_box;
use std::time::Instant;

use allhands::{Allreduce, Context, Sum};
use criterion::{Criterion, criterion_group, criterion_main};

fn alone(criterion: &mut Criterion) {
    let world = Context::from_env().unwrap().world();
    let (input, mut output) = ([1.0f32; 2], [0.0; 2]);
    criterion.bench_function("one rank/blocking", |bench| {
        bench.iter(|| world.run(Allreduce::new((black_box(&input), &mut output), Sum)).map(drop).unwrap());
    });
    criterion.bench_function("one rank/scoped", |bench| {
        bench.iter(|| world.scope(|s| s.start(Allreduce::new(&mut output, Sum))?.wait().map(drop)).unwrap());
    });
}

fn pair(criterion: &mut Criterion) {
    criterion.bench_function("two ranks/blocking", |bench| {
        bench.iter_custom(|calls| {
            let times = allhands::threads(2, |world| {
                let (input, mut output) = ([1.0f32; 2], [0.0; 2]);
                world.barrier()?;
                let start = Instant::now();
                for _ in 0..calls {
                    world.run(Allreduce::new((black_box(&input), &mut output), Sum))?;
                }
                Ok(start.elapsed())
            });
            times.unwrap()[0]
        });
    });
}

criterion_group!(benches, alone, pair);
criterion_main!(benches);
