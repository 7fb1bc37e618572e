//! How long selection, planning and simulation take: `cargo bench -p allhands-algorithms [-- plan|simulate]`.

use std::hint::black_box;
use std::time::{Duration, Instant};

use allhands_algorithms::Algorithm::{Batched, Flat, FlatSra, Hier, Linear, Pairwise};
use allhands_algorithms::Collective::{self, *};
use allhands_algorithms::{
    Extents, Machine, Order, Schedule, Shape, TeamCall, Topology, Tuning, build, candidates, human_bytes,
    select, simulate,
};

fn main() {
    let parts: Vec<_> = std::env::args().skip(1).filter(|argument| !argument.starts_with('-')).collect();
    let wants = |part: &str| parts.is_empty() || parts.iter().any(|wanted| wanted == part);
    if wants("plan") {
        small_teams();
        a_million_ranks();
    }
    if wants("simulate") {
        simulations();
    }
}

fn shape(collective: Collective, bytes: usize) -> Shape {
    Shape {
        collective,
        root: 0,
        bytes: if collective == Barrier { 0 } else { bytes },
        element: if collective.is_reduction() { 4 } else { 1 },
        in_place: collective == Bcast,
        order: Order::Any,
        widen: false,
        average: false,
    }
}

/// The median over five batches of the time for one run.
fn time(runs: u32, mut work: impl FnMut()) -> Duration {
    let mut batches = [(); 5].map(|()| {
        let start = Instant::now();
        (0..runs).for_each(|_| work());
        start.elapsed() / runs
    });
    batches.sort();
    batches[2]
}

fn small_teams() {
    println!("A plan-cache miss, for an allreduce of 1 KiB");
    let (call, tuning, mut schedule) = (shape(Allreduce, 1024), Tuning::default(), Schedule::default());
    for (ranks, per_host) in [(2, 2), (8, 8), (6, 1), (6000, 48)] {
        let topology = Topology::uniform(ranks, per_host);
        let choose = || select(black_box(&call), &topology, &tuning).expect("there are no rules");
        let (choice, selecting) = (choose(), time(1000, || _ = black_box(choose())));
        let building = time(1000, || build(&call, Extents::default(), &topology, 1, choice, &mut schedule));
        println!(
            "  {ranks:>4} ranks, {per_host:>2} to a host: select {selecting:>8.1?}, build {building:>8.1?} ({choice})"
        );
    }
}

fn a_million_ranks() {
    let topology = Topology::uniform(1_000_000, 48);
    println!(
        "1,000,000 ranks, 48 to a host: the topology takes {:.1?}",
        time(1, || _ = black_box(Topology::uniform(1_000_000, 48)))
    );
    println!(
        "One rank's plan for 1 MiB, from an empty schedule: the slowest of all radices and of three ranks"
    );
    for collective in
        [Allgather, Allreduce, Alltoall, Barrier, Bcast, Gather, Reduce, ReduceScatter, Scan, Scatter]
    {
        let call = shape(collective, 1 << 20);
        for choices in candidates(&call, &topology).chunk_by(|a, b| a.algorithm == b.algorithm) {
            let algorithm = choices[0].algorithm;
            if matches!(algorithm, Flat | FlatSra | Linear | Batched | Pairwise)
                || (collective, algorithm) == (Alltoall, Hier)
            {
                continue;
            }
            let plan = |choice, rank| {
                time(1, || {
                    build(
                        &call,
                        Extents::default(),
                        &topology,
                        rank,
                        choice,
                        black_box(&mut Schedule::default()),
                    )
                })
            };
            let times =
                choices.iter().flat_map(|&choice| [0, 123_456, 999_999].map(|rank| plan(choice, rank)));
            println!("  {:<15} {algorithm:<14} {:>9.1?}", collective.name(), times.max().unwrap_or_default());
        }
    }
}

fn simulations() {
    println!("Simulating the default choice for 65,536 ranks");
    for collective in [Allreduce, Bcast] {
        for (per_host, bytes) in [(64, 8), (64, 1 << 20), (1, 8), (1, 1 << 20)] {
            let (call, topology) = (shape(collective, bytes), Topology::uniform(65_536, per_host));
            let choice = select(&call, &topology, &Tuning::default()).expect("there are no rules");
            let start = Instant::now();
            let outcome = simulate(&TeamCall::new(call, &topology), choice, &Machine::default());
            println!(
                "  {:<9} {:>5}, {per_host:>2} to a host: took {:>7.2?} for {:>8} messages; simulated {:>6.1} µs ({choice})",
                collective.name(),
                human_bytes(bytes),
                start.elapsed(),
                outcome.messages,
                outcome.time / 1e3,
            );
        }
    }
}
