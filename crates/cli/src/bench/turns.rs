//! Times variants of a call against each other.
//!
//! A machine's speed drifts from one second to the next, so the variants take turns in short bursts. Each call
//! gets a fresh input, starts from a barrier, and has its whole result checked.

use std::time::{Duration, Instant};

use allhands::{LogicalOr, Max, Team};

use super::workload::Workload;
use crate::{Fallible, show};

const MOST_SAMPLES: usize = 1 << 20;

/// One way to make the call.
#[derive(Clone, Copy)]
pub struct Variant<'a> {
    /// The team whose tuning it follows.
    pub team: &'a Team,
    /// The index of its buffers.
    pub workload: usize,
}

/// What a variant took. All ranks have the same.
#[derive(Default)]
pub struct Timing {
    pub algorithm: String,
    /// For each turn, the slowest rank's nanoseconds in each call.
    turns: Vec<Vec<f64>>,
}

impl Timing {
    pub fn samples(&self) -> usize {
        self.turns.iter().map(Vec::len).sum()
    }

    pub fn median_ns(&self) -> f64 {
        median(self.turns.concat())
    }

    /// In what share of the turns it was faster than another variant of the same measurement.
    pub fn share_of_wins(&self, other: &Self) -> f64 {
        let pairs = self.turns.iter().zip(&other.turns);
        let wins = pairs.filter(|(own, other)| median(own.to_vec()) < median(other.to_vec()));
        wins.count() as f64 / self.turns.len() as f64
    }
}

fn median(mut values: Vec<f64>) -> f64 {
    let middle = values.len() / 2;
    *values.select_nth_unstable_by(middle, f64::total_cmp).1
}

/// Measures all variants for about `time` together, and at least `fewest_turns` times. It is a collective on `world`.
pub fn measure(
    world: &Team,
    workloads: &mut [Workload],
    variants: &[Variant],
    time: Duration,
    fewest_turns: usize,
) -> Fallible<Vec<Timing>> {
    let burst = match workloads[0].volume() {
        0..=0x1_0000 => 16,
        0x1_0001..=0x20_0000 => 6,
        _ => 2,
    };
    let mut timings: Vec<_> = variants.iter().map(|_| Timing::default()).collect();
    let began = Instant::now();
    for turn in 1.. {
        let mut order: Vec<_> = (0..variants.len()).collect();
        // A new order each turn, the same on every rank, so that no variant always follows another.
        order
            .sort_by_key(|index| (((index + 1) * (index + turn)) as u64).wrapping_mul(0x9e37_79b9_7f4a_7c15));
        for index in order {
            let Variant { team, workload } = variants[index];
            let calls = (0..burst / 2 + burst).map(|_| time_call(world, team, &mut workloads[workload]));
            // The first calls warm the caches.
            let mut times = calls.collect::<Fallible<Vec<_>>>()?.split_off(burst / 2);
            timings[index].algorithm = algorithm(team);
            world.allreduce(&mut times, Max)?;
            timings[index].turns.push(times);
        }
        let is_done = world.allreduce_one(turn >= fewest_turns && began.elapsed() >= time, LogicalOr)?;
        if is_done || turn * burst >= MOST_SAMPLES {
            break;
        }
    }
    Ok(timings)
}

/// The algorithm of the team's latest call, as the fields of a rule.
pub fn algorithm(team: &Team) -> String {
    team.last_algorithm().map(|algorithm| algorithm.to_string()).unwrap_or_default()
}

fn time_call(world: &Team, team: &Team, workload: &mut Workload) -> Fallible<f64> {
    workload.refill();
    let call = workload.ready(team);
    // Ranks come to the first barrier at any time, and some from sleep. They leave the second together.
    world.barrier()?;
    world.barrier()?;
    let start = Instant::now();
    call()?;
    let took = start.elapsed();
    // Checking would take processor time and memory bandwidth from ranks that are still at work.
    world.barrier()?;
    if !workload.is_right() {
        let call = workload.call();
        let (name, size, rank) = (call.collective.name(), show::bytes(call.bytes), world.rank());
        return Err(format!(
            "{name} of {size} by {} gave rank {rank} a wrong result; `allhands check` tests all collectives",
            algorithm(team)
        )
        .into());
    }
    Ok(took.as_nanos().max(1) as f64)
}
