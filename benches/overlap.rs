//! How much of a started allreduce is hidden behind the application's own work, between two ranks.
//!
//! The work takes as long as the allreduce does by itself, and never calls the library. It either sleeps, as
//! a host does that waits for an accelerator, or spins. Spinning hides nothing unless cores are left for the
//! library's threads.

use std::time::{Duration, Instant};

use allhands::{Allreduce, Context, Result, Sum, Team};

const REPEATS: usize = 21;

/// The median time of an allreduce with `work` between its start and the wait, and that of the work.
fn measure(world: &Team, values: &mut [f32], work: impl Fn()) -> Result<(Duration, Duration)> {
    let (mut wholes, mut works) = (Vec::new(), Vec::new());
    for _ in 0..REPEATS {
        world.barrier()?;
        let start = Instant::now();
        world.scope(|s| {
            let request = s.start(Allreduce::new(&mut *values, Sum))?;
            let started = Instant::now();
            work();
            works.push(started.elapsed());
            request.wait().map(drop)
        })?;
        wholes.push(start.elapsed());
    }
    wholes.sort();
    works.sort();
    Ok((wholes[REPEATS / 2], works[REPEATS / 2]))
}

fn spin(time: Duration) {
    let start = Instant::now();
    while start.elapsed() < time {}
}

fn main() -> Result<()> {
    println!("transport  MiB  work   alone ms  work ms  both ms  hidden");
    for transport in ["shm", "tcp"] {
        Context::builder().shared_memory(transport == "shm").devices("lo").threads(2, |world| {
            for mebibytes in [4, 64] {
                let mut values = vec![0.0; mebibytes << 18];
                let (alone, _) = measure(world, &mut values, || {})?;
                for (name, work) in [("sleep", std::thread::sleep as fn(Duration)), ("spin", spin)] {
                    let (both, work) = measure(world, &mut values, || work(alone))?;
                    let [alone, work, both] = [alone, work, both].map(|time| time.as_secs_f64() * 1e3);
                    let hidden = 100.0 * (1.0 - (both - work) / alone);
                    if world.rank() == 0 {
                        println!("{transport:9} {mebibytes:4}  {name:5} {alone:9.2} {work:8.2} {both:8.2} {hidden:6.0}%");
                    }
                }
            }
            Ok(())
        })?;
    }
    Ok(())
}
