//! How time and memory grow with the number of outstanding operations, and what a rank uses while it does nothing.

#[path = "../tests/common/mod.rs"]
mod common;
#[path = "../tests/suite/outstanding/loads.rs"]
mod loads;

use std::io;
use std::time::{Duration, Instant};

use allhands::{Context, Max, Oob, Team};
use common::{Job, Net, Outcome, is_parent, kibibytes};
use loads::{Order, duplicates};

const COUNTS: [usize; 2] = [10_000, 100_000];
/// How many jobs each figure is the median of.
const ROUNDS: usize = 3;
/// How many teams the collectives are spread over, if they are to be started in reverse.
const TEAMS: usize = 1000;
/// How long a rank stays blocked. It exceeds the five seconds in which the watchdog checks 200,000 operations.
const BLOCKED: Duration = Duration::from_secs(8);

#[derive(Clone, Copy, Debug)]
enum Load {
    Collectives,
    Receives,
    Unexpected,
}

fn main() {
    // By default the window holds 10,000 short messages but not 100,000. The larger one holds both.
    for (net, window) in [(Net::Shm, "4M"), (Net::Shm, "64M"), (Net::Tcp, "4M"), (Net::Tcp, "64M")] {
        for load in [Load::Collectives, Load::Receives, Load::Unexpected] {
            for order in [Order::Forward, Order::Reversed] {
                let job = |count| {
                    let job = Job::new(2, net).env("ALLHANDS_WINDOW", window);
                    job.run(|world| time_and_memory(world, load, order, count)).map(figures)
                };
                let rounds: Vec<_> = (0..ROUNDS).map(|_| COUNTS.map(job)).collect();
                if is_parent() {
                    let [[few, small], [many, large]] = [0, 1].map(|count| {
                        [0, 1].map(|figure| {
                            median(rounds.iter().flat_map(|it| &it[count]).map(|it| it[figure]))
                        })
                    });
                    println!(
                        "{net:?}, window {window}, {load:?}, {order:?}: {few:.1} and {many:.1} ms ({:.1} times), \
                         {small:.1} and {large:.1} MiB",
                        many / few
                    );
                }
            }
        }
    }
    Job::side_by_side(
        &[(Net::Shm, 1), (Net::Shm, TEAMS), (Net::Tcp, 1), (Net::Tcp, TEAMS)],
        1,
        |&(net, _)| Job::new(2, net),
        |&(_, teams), _| {
            let world = Context::from_env().unwrap().world();
            loads::blocked_with_work_pending(&world, &duplicates(&world, teams), COUNTS[1], BLOCKED)
                .inspect(|share| println!("{}", 100.0 * share));
        },
        |(net, teams), mut outcome| {
            outcome.outputs.remove(0);
            let share = figures(outcome)[0];
            println!(
                "{net:?}, blocked with {} of each pending, in {teams} teams: {share:.2}% of a core",
                COUNTS[1]
            );
        },
    );
    for (ranks, teams) in [(10, 10), (10_000, 10), (10, 10_000)] {
        if let Some(outcome) = Job::new(1, Net::Tcp).run_bare(|_| idle(ranks, teams)) {
            println!(
                "idle in a job of {ranks} ranks, with {teams} teams: {:.2}% of a core",
                figures(outcome)[0]
            );
        }
    }
}

/// The numbers that the first rank has printed.
fn figures(outcome: Outcome) -> Vec<f64> {
    outcome.outputs[0].split_whitespace().map(|it| it.parse().expect(&outcome.outputs[0])).collect()
}

fn median(values: impl Iterator<Item = f64>) -> f64 {
    let mut values: Vec<_> = values.collect();
    values.sort_by(f64::total_cmp);
    values[values.len() / 2]
}

/// Prints the milliseconds from the first start to the last result, and the most MiB that a rank took for it.
fn time_and_memory(world: &Team, load: Load, order: Order, count: usize) {
    let teams = duplicates(world, if order == Order::Reversed { TEAMS } else { 1 });
    // This builds the plans and makes the connection.
    loads::collectives(world, &teams, teams.len(), Order::Forward);
    let before = kibibytes("/proc/self/status", "VmRSS:");
    world.barrier().unwrap();
    let start = Instant::now();
    match load {
        Load::Collectives => loads::collectives(world, &teams, count, order),
        Load::Receives => loads::receives(world, count as u64, order),
        Load::Unexpected => loads::unexpected_messages(world, count as u64, order),
    }
    world.barrier().unwrap();
    let milliseconds = start.elapsed().as_secs_f64() * 1e3;
    let mut memory = [kibibytes("/proc/self/status", "VmHWM:").saturating_sub(before) as f64 / 1024.0];
    world.allreduce(&mut memory, Max).unwrap();
    println!("{milliseconds} {}", memory[0]);
}

/// Prints the percentage of a core that a context uses while the application sleeps.
fn idle(ranks: usize, teams: usize) {
    let world = Context::builder().oob(Absent { ranks, all: None }).build().unwrap().world();
    assert_eq!(common::count(&world, "peers"), ranks as u64);
    let _teams = duplicates(&world, teams);
    println!("{}", 100.0 * loads::share_of_a_core(|| std::thread::sleep(Duration::from_secs(2))));
}

/// An out-of-band channel that simulates all other ranks of a job. Each answers as rank 0 does, but has another
/// context id, and so another host. They are known to the context, which never has a reason to contact them.
struct Absent {
    ranks: usize,
    all: Option<Vec<u8>>,
}

impl Oob for Absent {
    fn rank(&self) -> usize {
        0
    }

    fn size(&self) -> usize {
        self.ranks
    }

    fn start(&mut self, data: &[u8]) -> io::Result<()> {
        // The id is the third word of a context's address.
        let id = data.starts_with(b"allhands").then(|| &data[16..24]);
        let word = |rank: u64, word: &[u8]| match id == Some(word) {
            true => (bytemuck::pod_read_unaligned::<u64>(word) ^ rank).to_ne_bytes().to_vec(),
            false => word.to_vec(),
        };
        let answer = |rank| data.chunks(8).flat_map(move |it| word(rank, it));
        self.all = Some((0..self.ranks as u64).flat_map(answer).collect());
        Ok(())
    }

    fn poll(&mut self) -> io::Result<Option<Vec<u8>>> {
        Ok(self.all.take())
    }
}
