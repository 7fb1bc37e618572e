//! `allhands explain`: which algorithm a call gets on a given team, and what the others would cost.

use std::io::{self, Write};
use std::path::PathBuf;
use std::process::ExitCode;

use allhands_algorithms::{
    Collective, Explanation, LogGp, Machine, Order, Shape, TeamCall, Topology, Tuning, draw, explain,
    human_bytes, parse_bytes,
};

use crate::bench::memory;
use crate::bench::workload::{self, carries_data};
use crate::launch::{check_nodes, node_of};
use crate::{Outcome, show};

/// With at most this many ranks, all the bytes that a rank moves fit in 64 bits.
const MOST_RANKS: i64 = 1 << 20;
const MOST_BYTES: usize = 1 << 40;
/// A generous figure for the memory that the simulator takes for each message.
const BYTES_PER_MESSAGE: usize = 256;

#[derive(clap::Args)]
pub struct Args {
    /// The collective, such as allreduce or reduce_scatter
    collective: Collective,

    /// The ranks in the team
    #[arg(short = 'n', long, value_parser = clap::value_parser!(u32).range(1..=MOST_RANKS))]
    ranks: u32,

    /// The ranks on each host [default: all on one]
    #[arg(long, value_name = "RANKS", value_parser = clap::value_parser!(u32).range(1..))]
    per_node: Option<u32>,

    /// The hosts, which share the ranks as under `allhands run --nodes`
    #[arg(long, value_name = "K", conflicts_with = "per_node", value_parser = clap::value_parser!(u32).range(1..))]
    nodes: Option<u32>,

    /// The speed of the Ethernet links between the hosts [default: RDMA of 100 Gbit/s]
    #[arg(long, value_name = "MBIT/S", value_parser = clap::value_parser!(u32).range(1..))]
    link_speed: Option<u32>,

    /// The size of the vector, or of one rank's block, such as 8, 64k or 1M
    #[arg(long, default_value = "1k", value_parser = size)]
    bytes: usize,

    /// The root of a collective that has one
    #[arg(long, default_value_t = 0)]
    root: u32,

    /// The order that a reduction must keep
    #[arg(long, value_enum, default_value_t = Ordering::Any)]
    order: Ordering,

    /// Rules that choose algorithms [default: those of ALLHANDS_TUNE]
    #[arg(long, value_name = "RULES")]
    tune: Option<Tuning>,

    /// Simulate candidates until about this many messages have been played
    #[arg(long, value_name = "MESSAGES", default_value_t = 8_000_000)]
    budget: usize,

    /// Draw the chosen schedule of a small team into this file
    #[arg(long, value_name = "FILE")]
    svg: Option<PathBuf>,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum Ordering {
    /// Any order
    Any,
    /// Rank order, as for a non-commutative operation
    Ranks,
    /// The one order of the reproducible mode
    Reproducible,
}

fn size(text: &str) -> Result<usize, String> {
    Some(parse_bytes(text)?)
        .filter(|&bytes| bytes <= MOST_BYTES)
        .ok_or_else(|| "the most is 1 TiB".to_owned())
}

pub fn main(args: Args) -> Outcome {
    let topology = topology(&args)?.single_copy(true).link_speed(args.link_speed);
    let call = TeamCall::new(shape(&args)?, &topology);
    let tuning = match args.tune {
        Some(tuning) => tuning,
        None => Tuning::parse(&std::env::var("ALLHANDS_TUNE").unwrap_or_default())
            .map_err(|error| format!("ALLHANDS_TUNE: {error}"))?,
    };
    let machine = topology.machine();
    let budget = args.budget.min(memory::of_process() / BYTES_PER_MESSAGE);
    if budget < args.budget {
        allhands_frontend::print(&format!(
            "--budget is lowered to {budget}, since there is no memory for more"
        ));
    }
    let explanation = explain(&call, &tuning, &machine, budget)?;
    if let Some(path) = &args.svg {
        std::fs::write(path, draw(&call, explanation.choice)?)
            .map_err(|error| format!("cannot write {}: {error}", path.display()))?;
    }
    print(&mut io::stdout().lock(), &call, &explanation, &machine)?;
    Ok(ExitCode::SUCCESS)
}

fn topology(args: &Args) -> io::Result<Topology> {
    let Some(nodes) = args.nodes else {
        return Ok(Topology::uniform(args.ranks, args.per_node.unwrap_or(args.ranks)));
    };
    let (ranks, nodes) = (args.ranks as usize, nodes as usize);
    check_nodes(nodes, ranks)?;
    Ok(Topology::new(&Vec::from_iter((0..ranks).map(|rank| node_of(rank, ranks, nodes) as u32))))
}

fn shape(args: &Args) -> Result<Shape, String> {
    let Args { collective, ranks, root, bytes, .. } = *args;
    let plain = workload::shape(collective, if carries_data(collective) { bytes } else { 0 });
    let element = plain.element;
    if root >= ranks {
        return Err(format!("--root {root} is not in the team; use 0 to {}", ranks - 1));
    }
    if !bytes.is_multiple_of(element as usize) {
        return Err(format!("--bytes {bytes} is no whole number of elements; use a multiple of {element}"));
    }
    Ok(Shape {
        root: if collective.is_rooted() { root } else { 0 },
        in_place: collective == Collective::Bcast,
        order: match args.order {
            Ordering::Any => Order::Any,
            Ordering::Ranks => Order::Ranks,
            Ordering::Reproducible => Order::Canonical,
        },
        ..plain
    })
}

fn print(
    out: &mut impl Write,
    call: &TeamCall,
    explanation: &Explanation,
    machine: &Machine,
) -> io::Result<()> {
    let (shape, ranks, hosts) = (call.shape, call.topology.size(), call.topology.hosts());
    let (name, bytes) = (shape.collective.name(), human_bytes(shape.bytes));
    let (ranks, hosts) = (show::counted(ranks as usize, "rank"), show::counted(hosts as usize, "host"));
    writeln!(out, "{name} of {bytes} on {ranks} on {hosts}")?;
    writeln!(out, "choice: {}\n", explanation.choice)?;

    let mut row = |mark: &str, [name, rounds, segments, bytes, estimate, simulated]: [&str; 6]| {
        writeln!(
            out,
            "{mark} {name:<42} {rounds:>7} {segments:>8} {bytes:>10} {estimate:>10} {simulated:>10}"
        )
    };
    row(" ", ["algorithm", "rounds", "segments", "bytes", "estimated", "simulated"])?;
    for candidate in &explanation.candidates {
        let cells = [
            candidate.choice.to_string(),
            candidate.busiest.rounds.to_string(),
            candidate.busiest.segments.to_string(),
            human_bytes(candidate.busiest.bytes),
            duration(candidate.estimate),
            candidate.simulation.map_or_else(|| "-".to_owned(), |simulation| duration(simulation.time)),
        ];
        row(
            if candidate.choice == explanation.choice { "*" } else { " " },
            cells.each_ref().map(String::as_str),
        )?;
    }

    writeln!(out, "\nRounds (in one segment) and bytes sent are those of the busiest rank.")?;
    writeln!(
        out,
        "No time here was measured. All are simulated under LogGP, in closed form (estimated) or message"
    )?;
    writeln!(out, "by message (simulated; - if beyond --budget), on an assumed machine:")?;
    for (place, LogGp { latency, overhead, gap, per_byte }) in
        [("within", machine.within), ("between", machine.between)]
    {
        writeln!(
            out,
            "  {place:>7} hosts: L = {latency} ns, o = {overhead} ns, g = {gap} ns, G = {per_byte} ns/B"
        )?;
    }
    Ok(())
}

fn duration(nanoseconds: f64) -> String {
    match nanoseconds {
        ..1e6 => format!("{:.1} µs", nanoseconds / 1e3),
        ..1e9 => format!("{:.2} ms", nanoseconds / 1e6),
        _ => format!("{:.2} s", nanoseconds / 1e9),
    }
}
