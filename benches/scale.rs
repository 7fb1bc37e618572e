//! The memory of a huge reduction, the time of a job of many ranks, and the cost of reproducible sums.

#[path = "../tests/common/mod.rs"]
mod common;
#[allow(dead_code, reason = "the tests use the rest")]
#[path = "../tests/suite/model.rs"]
mod model;

use std::time::Instant;

use allhands::{Sum, Team};
use common::{Job, Net, Outcome, kibibytes};
use model::{Case, Collective};

fn main() {
    for net in [Net::Shm, Net::Tcp] {
        show(Job::new(2, net).run(|world| huge_allreduce(world, net)));
    }
    for net in Net::ALL {
        let start = Instant::now();
        let every_collective =
            |world: &Team| Collective::ALL.into_iter().for_each(|it| Case::new(it, 16).check(world));
        if Job::new(64, net).run(every_collective).is_some() {
            println!("64 ranks, {net:?}: start, check every collective and close in {:.2?}", start.elapsed());
        }
    }
    for (size, net) in [(2, Net::Shm), (4, Net::Shm), (6, Net::Tcp), (6, Net::Mixed)] {
        show(Job::new(size, net).run(|world| cost_of_reproducible_sums(world, net)));
    }
}

fn show(outcome: Option<Outcome>) {
    outcome.inspect(|outcome| print!("{}", outcome.outputs[0]));
}

fn huge_allreduce(world: &Team, net: Net) {
    let mut values = vec![1f32; (2 << 30) / size_of::<f32>()];
    let before = kibibytes("/proc/self/status", "VmRSS:");
    world.allreduce(&mut values, Sum).unwrap();
    let mut extra = [kibibytes("/proc/self/status", "VmHWM:").saturating_sub(before) as f64 / 1024.0];
    assert!(values.iter().all(|&value| value == world.size() as f32));
    world.allreduce(&mut extra, allhands::Max).unwrap();
    println!(
        "2 GiB allreduce in place, 2 ranks, {net:?}: at most {:.1} MiB beyond a rank's buffer",
        extra[0]
    );
}

fn cost_of_reproducible_sums(world: &Team, net: Net) {
    let teams = [world.clone(), world.reproducible().unwrap()];
    for (bytes, calls) in [(8, 200), (64 << 10, 40), (4 << 20, 2)] {
        let mut values = vec![0f32; bytes / size_of::<f32>()];
        let mut series = |team: &Team| {
            team.barrier().unwrap();
            let start = Instant::now();
            (0..calls).for_each(|_| team.allreduce(&mut values, Sum).unwrap());
            start.elapsed() / calls
        };
        let rounds: Vec<_> = (0..9).map(|_| teams.each_ref().map(&mut series)).collect();
        let [usual, reproducible] = [0, 1].map(|team| {
            let mut times: Vec<_> = rounds.iter().map(|round| round[team]).collect();
            times.sort();
            times[times.len() / 2]
        });
        let size = world.size();
        println!(
            "{bytes} B allreduce, {size} ranks, {net:?}: median {usual:.1?}, reproducible {reproducible:.1?}"
        );
    }
}
