//! The deterministic simulation: the real engine, with no threads, on a simulated fabric in virtual time.
//!
//! A seed decides all of a run, so it replays exactly. This is compiled into the crate's unit tests, since it needs
//! the engine's private interface.
//!
//! | Module | Job |
//! |---|---|
//! | [`scenario`] | What a seed decides beforehand: hosts, settings, the fabric's properties and the faults. |
//! | [`run`] | The scheduler, which also strikes the faults and finds hangs. |
//! | [`program`] | The random program, with the results that its operations must have. |
//! | [`rank`], [`team`] | What stands in for `runtime`: requests, teams and the close. |
//! | [`fabric`] | The two transports. |
//! | [`world`] | Virtual time, chance, and the record of events. |
//! | [`buffer`], [`ledger`] | The checks of memory, errors and agreements. |
//!
//! | Variable | Effect |
//! |---|---|
//! | `SIMULATION_SEEDS` | The seeds of `random_programs_survive_random_faults`: one, or a range such as `0..500`. |
//! | `SIMULATION_FAULTS` | That test ends once so many faults have struck. |
//! | `SIMULATION_EVENTS` | If it is set, every event is printed. |

mod buffer;
mod fabric;
mod ledger;
mod program;
mod rank;
mod run;
mod scenario;
mod team;
mod world;

use std::ops::Range;
use std::sync::Mutex;
use std::thread;
use std::time::{Duration, Instant};

use fastrand::Rng;

pub(crate) use self::fabric::{SimulatedLocal, SimulatedNetwork};
use self::program::{collectives, farm, irregular};
use self::rank::Rank;
use self::scenario::{Fault, Properties, Scenario};
use self::world::{Counts, World};
use crate::{Collective, Irregular, Result};

/// About a minute's worth.
const SEEDS: Range<u64> = 0..20_000;
/// Later seeds that have found a bug. They find it again as long as the programs and the fabric draw as they did.
const REGRESSIONS: &[u64] = &[27_015];

/// What those seeds must bring about, beside each kind of fault. The test fails if one never happens.
const COVERED: &[&str] = &[
    "active messages",
    "cancelled rendezvous",
    "collectives that ended at their start",
    "connections that timed out",
    "denied copies",
    "dropped receives",
    "full local queues",
    "full sockets",
    "fused collectives",
    "local rendezvous",
    "neighbour exchanges",
    "network rendezvous",
    "rejections",
    "synchronous sends",
    "teams that shrank",
    "turns with parked collectives",
    "vectors of unknown length",
];

fn run_seed(seed: u64) -> World {
    let scenario = Scenario::new(seed);
    std::panic::catch_unwind(|| {
        run::run(&scenario, |rank, scenario| Box::pin(program::random(rank, scenario)))
    })
    .unwrap_or_else(|_| {
        panic!(
            "seed {seed} has failed, with {scenario:?}\nTo replay it:\n    SIMULATION_SEEDS={seed} \
                 SIMULATION_EVENTS=1 cargo test -p allhands-core --lib random_programs"
        )
    })
}

fn variable(name: &str) -> Option<Vec<u64>> {
    let number =
        |text: &str| text.parse().unwrap_or_else(|_| panic!("{name} has `{text}` in place of a number"));
    Some(std::env::var(name).ok()?.split("..").map(number).collect())
}

#[test]
fn random_programs_survive_random_faults() {
    let wanted = variable("SIMULATION_FAULTS").map(|numbers| numbers[0]);
    let seeds = match variable("SIMULATION_SEEDS").as_deref() {
        Some(&[first, end]) => first..end,
        Some(&[first, ..]) => first..if wanted.is_some() { u64::MAX } else { first + 1 },
        _ => SEEDS.start..if wanted.is_some() { u64::MAX } else { SEEDS.end },
    };
    let (start, counts) = (Instant::now(), Mutex::new(Counts::new()));
    let faults =
        |counts: &Counts| Fault::ALL.iter().filter_map(|fault| counts.get(fault.name())).sum::<u64>();
    let threads = thread::available_parallelism().unwrap().get();
    let run_share = |first| {
        let all = seeds.clone().chain(REGRESSIONS.iter().copied().filter(|_| seeds == SEEDS));
        for seed in all.skip(first).step_by(threads) {
            let run = run_seed(seed);
            let mut counts = counts.lock().unwrap();
            for (what, count) in run.counts.into_iter().chain([("runs", 1)]) {
                *counts.entry(what).or_default() += count;
            }
            if wanted.is_some_and(|wanted| faults(&counts) >= wanted) {
                break;
            }
        }
    };
    thread::scope(|scope| (0..threads).for_each(|first| drop(scope.spawn(move || run_share(first)))));
    let counts = counts.into_inner().unwrap();
    println!("{} simulated faults in {:.0?}: {counts:#?}", faults(&counts), start.elapsed());
    for what in COVERED.iter().copied().chain(Fault::ALL.map(Fault::name)).filter(|_| seeds == SEEDS) {
        assert!(counts.contains_key(what), "no run had {what}");
    }
}

#[test]
fn on_a_farm_only_what_needs_a_lost_rank_fails() {
    let seeds =
        variable("SIMULATION_SEEDS").map_or(0..1500, |it| it[0]..it.get(1).map_or(it[0] + 1, |end| *end));
    let spared = |seed| {
        let scenario = farm::scenario(seed);
        let run = || run::run(&scenario, |rank, scenario| Box::pin(farm::random(rank, scenario)));
        let world = std::panic::catch_unwind(run)
            .unwrap_or_else(|_| panic!("seed {seed} has failed, with {scenario:?}"));
        world.counts.get("messages after a loss").copied().unwrap_or(0)
    };
    let spared: u64 = seeds.clone().map(spared).sum();
    println!("{spared} messages succeeded after a loss");
    assert!(spared > 0 || seeds.count() < 100);
}

#[test]
fn a_seed_replays_its_run_exactly() {
    let digests = || (0..60).map(|seed| run_seed(seed).digest).collect::<Vec<_>>();
    // Another thread has other addresses, another start of time and other keys for std's hash tables.
    let (mut first, second) = (digests(), thread::spawn(digests).join().unwrap());
    assert_eq!(first, second);
    first.sort_unstable();
    first.dedup();
    assert_eq!(first.len(), second.len(), "different runs have the same digest");
}

#[test]
fn a_thousand_ranks_on_uneven_hosts_run_collectives_and_shrink() {
    const SIZE: usize = 1024;
    const VICTIM: u32 = 517;

    async fn program(rank: &Rank) -> Result<()> {
        let (world, mut rng) = (rank.world(), Rng::with_seed(0));
        for (collective, len) in
            [(Collective::Allreduce, 64), (Collective::Bcast, 3000), (Collective::Alltoall, 1)]
        {
            collectives::start(&world, collective, len, &mut rng)?.wait().await?;
        }
        irregular::start_vectors(&world, Irregular::SparseExchange, 8, 4, &mut rng)?.wait().await?;
        world.agree(1).await?;
        if rank.id == VICTIM {
            run::inflict(Fault::Kill, rank);
            std::future::pending::<()>().await;
        }
        assert!(world.barrier().await.is_err(), "a barrier has ended without a dead rank");
        let survivors = world.shrink().await?;
        assert_eq!(
            (survivors.size(), survivors.own),
            (SIZE - 1, (rank.id - u32::from(rank.id > VICTIM)) as usize)
        );
        collectives::start(&survivors, Collective::Allreduce, 8, &mut rng)?.wait().await?;
        world::with(|world| world.count("ranks that finished"));
        Ok(())
    }

    let hosts = (0..).flat_map(|host| std::iter::repeat_n(host, [1, 48, 7, 16, 33, 2][host as usize % 6]));
    let fabric = Properties {
        longest_delay: Duration::from_micros(20),
        depth: 30,
        piece: 8192,
        rendezvous_from: 8192,
    };
    let scenario = Scenario {
        hosts: hosts.take(SIZE).collect(),
        settings: Vec::new(),
        tuning: String::new(),
        local: fabric,
        network: fabric,
        oversubscribed: false,
        faults: Vec::new(),
        ..Scenario::new(0)
    };
    let world = run::run(&scenario, |rank, _| Box::pin(program(rank)));
    assert_eq!(world.counts["ranks that finished"], SIZE as u64 - 1);
}
