//! Sweeps a collective over sizes.

use allhands::Team;
use allhands_core::Collective;
use allhands_core::algorithms::Tuning;

use super::Args;
use super::report::{Report, Row};
use super::turns::{self, Variant};
use super::workload::{Call, Workload, carries_data};
use crate::{Fallible, show};

/// What every rank runs to get the report.
pub type Sweep<'a> = Box<dyn FnOnce(&Team) -> Fallible<Report> + 'a>;

/// Checks the arguments, before any rank is started.
pub fn sweep(collective: Collective, args: &Args) -> Fallible<Sweep<'_>> {
    let sizes = if carries_data(collective) { args.sizes(args.datatype.size())? } else { vec![0] };
    let names = if args.algorithm.is_empty() { vec!["default".to_owned()] } else { args.algorithm.clone() };
    let rules: Vec<_> = names.iter().map(|name| rule(collective, name)).collect();
    for rule in &rules {
        Tuning::parse(rule)?;
    }
    Ok(Box::new(move |world| {
        let teams = rules.iter().map(|rule| world.tuned(rule)).collect::<Result<Vec<_>, _>>()?;
        let kinds = if args.shared { &[false, true][..] } else { &[false] };
        let (mut variants, mut labels) = (Vec::new(), Vec::new());
        for (team, name) in teams.iter().zip(&names) {
            for (workload, &shared) in kinds.iter().enumerate() {
                variants.push(Variant { team, workload });
                labels.push(if shared { format!("{name}, shared") } else { name.clone() });
            }
        }
        let mut rows = Vec::new();
        let call = |bytes| Call {
            in_place: args.in_place,
            memory: args.memory,
            ..Call::new(collective, args.datatype, bytes)
        };
        call(sizes[sizes.len() - 1]).check_fits(world, kinds.len())?;
        for bytes in sizes {
            let call = call(bytes);
            let workloads = kinds.iter().map(|&shared| Workload::new(world, Call { shared, ..call }));
            let mut workloads = workloads.collect::<Fallible<Vec<_>>>()?;
            let timings =
                turns::measure(world, &mut workloads, &variants, args.time * variants.len() as u32, 3)?;
            let volume = workloads[0].volume();
            rows.extend(timings.iter().zip(&labels).map(|(timing, label)| {
                Row {
                    bytes,
                    variant: label.clone(),
                    latency_us: timing.median_ns() / 1e3,
                    bandwidth_gb_s: volume as f64 / timing.median_ns(),
                    bus_bandwidth_gb_s: bus_factor(collective, world.size())
                        .map(|factor| factor * volume as f64 / timing.median_ns()),
                    messages_per_second: None,
                    algorithm: timing.algorithm.clone(),
                    samples: timing.samples(),
                }
            }));
        }
        Ok(Report {
            subject: collective.name(),
            ranks: world.size(),
            datatype: carries_data(collective).then_some(args.datatype),
            in_place: args.in_place && carries_data(collective),
            transports: show::transports(world)?,
            method: "Latency is the median of the slowest rank's times. Bandwidth counts the vector, or all blocks.",
            rows,
        })
    }))
}

/// The factor from bandwidth to bus bandwidth in nccl-tests: the share of the data that the busiest rank must
/// send or receive. It has none for scans.
fn bus_factor(collective: Collective, ranks: usize) -> Option<f64> {
    use Collective::*;
    let others = (ranks - 1) as f64 / ranks as f64;
    match collective {
        Allreduce => Some(2.0 * others),
        Bcast | Reduce => Some(1.0),
        Allgather | Allgatherv | Alltoall | Alltoallv | Gather | Gatherv | Scatter | Scatterv
        | ReduceScatter | ReduceScatterv => Some(others),
        Scan | Exscan | Barrier | Fanin | Fanout => None,
    }
}

/// The tuning rule that a value of `--algorithm` stands for.
fn rule(collective: Collective, text: &str) -> String {
    let first = text.split([':', ',']).next().unwrap_or_default();
    if text.eq_ignore_ascii_case("default") {
        String::new()
    } else if text.contains('@') || first.contains('=') || first.parse::<Collective>().is_ok() {
        text.to_owned()
    } else {
        format!("{}:@{text}", collective.name())
    }
}
