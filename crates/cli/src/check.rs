//! `allhands check`: tests every collective on the user's own hardware.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use allhands::{Gatherv, Team};
use allhands_core::Collective;
use serde::{Deserialize, Serialize};

use crate::bench::workload::{Call, Workload};
use crate::bench::{Datatype, turns};
use crate::options::seconds;
use crate::ranks::Ranks;
use crate::{Fallible, Outcome, show};

/// A small, a medium and a large size, so that each protocol is used. None is a power of two.
const SIZES: [usize; 3] = [20, 20_004, 1_200_004];
/// The most bytes for all blocks together. A host may have hundreds of ranks, with two such buffers each.
const MAX_TOTAL_BYTES: usize = 8 << 20;

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    ranks: Ranks,

    /// Count a call as failed if it takes longer than this. 0 waits for ever
    #[arg(long, value_name = "SECONDS", default_value = "60", value_parser = seconds)]
    timeout: Duration,

    /// Print JSON instead of tables
    #[arg(long)]
    json: bool,
}

#[derive(Serialize)]
struct Report {
    passed: bool,
    /// The transport between hosts and why it was chosen, if one is in use.
    network: Option<String>,
    tests: Vec<Test>,
    ranks: Vec<Rank>,
}

#[derive(Serialize, Deserialize)]
struct Test {
    name: String,
    algorithms: BTreeSet<String>,
    /// What went wrong, on each rank where something did.
    failures: Vec<String>,
}

#[derive(Serialize, Deserialize)]
struct Rank {
    host: String,
    /// The other ranks, by the transport that reaches them.
    peers: BTreeMap<String, Vec<usize>>,
}

pub fn main(args: Args) -> Outcome {
    args.ranks.run(|world| {
        world.set_timeout(Some(args.timeout).filter(|timeout| !timeout.is_zero()));
        // Each test has its own team, since a failure revokes it.
        let collectives = Collective::ALL.map(|collective| (collective.name(), collective, ""));
        let pairs = ("every pair", Collective::Alltoall, "alltoall:@pairwise");
        let mut tests = Vec::new();
        for (name, collective, rules) in collectives.into_iter().chain([pairs]) {
            let mut algorithms = BTreeSet::new();
            let outcome = exercise(&world.tuned(rules)?, collective, &mut algorithms);
            let failures = outcome.err().map(|cause| format!("rank {}: {cause}", world.rank()));
            tests.push(Test { name: name.into(), algorithms, failures: Vec::from_iter(failures) });
        }
        let Some(report) = collect(world, tests)? else { return Ok(true) };
        show::print(&report, args.json, Report::text)?;
        Ok(report.passed)
    })
}

/// Runs a collective at each size, in place and not, and notes the algorithms that served.
fn exercise(team: &Team, collective: Collective, algorithms: &mut BTreeSet<String>) -> Fallible {
    let mut wrong = Vec::new();
    for (bytes, in_place) in SIZES.into_iter().flat_map(|bytes| [(bytes, false), (bytes, true)]) {
        let bytes = bytes.min(MAX_TOTAL_BYTES / team.size() / 4 * 4);
        let call = Call { in_place, uneven: true, ..Call::new(collective, Datatype::F32, bytes) };
        let mut workload = Workload::new(team, call)?;
        workload.refill();
        workload.ready(team)()?;
        algorithms.extend(team.last_algorithm().map(|algorithm| algorithm.name().to_owned()));
        if !workload.is_right() {
            let place = if in_place { " in place" } else { "" };
            wrong.push(format!("{}{place} by {}", show::bytes(bytes), turns::algorithm(team)));
        }
    }
    if wrong.is_empty() { Ok(()) } else { Err(format!("wrong results for {}", wrong.join(", ")).into()) }
}

/// Brings all ranks' findings to rank 0.
fn collect(world: &Team, mut tests: Vec<Test>) -> Fallible<Option<Report>> {
    let mut own = Rank { host: show::host_name(), peers: BTreeMap::new() };
    for peer in (0..world.size()).filter(|&peer| peer != world.rank()) {
        own.peers.entry(show::transport(world, peer)?).or_default().push(peer);
    }
    let own = serde_json::to_vec(&(own, &tests))?;
    let lengths = world.allgather_one(own.len())?;
    let all = vec![0; if world.rank() == 0 { lengths.iter().sum() } else { 0 }];
    let (_, all) = world.run(Gatherv::new((own, all), lengths, 0))?;
    if world.rank() != 0 {
        return Ok(None);
    }

    tests.iter_mut().for_each(|test| test.failures.clear());
    let mut ranks = Vec::new();
    for findings in serde_json::Deserializer::from_slice(&all).into_iter::<(Rank, Vec<Test>)>() {
        let (rank, theirs) =
            findings.map_err(|cause| format!("a rank's findings arrived damaged: {cause}"))?;
        tests.iter_mut().zip(theirs).for_each(|(test, theirs)| test.failures.extend(theirs.failures));
        ranks.push(rank);
    }
    let network = world.context().network().map(|network| network.to_string());
    Ok(Some(Report { passed: tests.iter().all(|test| test.failures.is_empty()), network, tests, ranks }))
}

impl Report {
    fn text(&self) -> String {
        let tests = self.tests.iter().map(|test| {
            let result = if test.failures.is_empty() { "ok" } else { "FAILED" };
            [test.name.clone(), result.into(), Vec::from_iter(test.algorithms.clone()).join(", ")]
        });
        let ranks = self.ranks.iter().enumerate().map(|(index, rank)| {
            let peers = rank.peers.iter().map(|(transport, peers)| format!("{} by {transport}", runs(peers)));
            [index.to_string(), rank.host.clone(), Vec::from_iter(peers).join("; ")]
        });
        let mut parts = vec![
            show::table(["test", "result", "algorithms"], tests),
            show::table([">rank", "host", "reaches"], ranks),
        ];
        parts.extend(self.network.iter().map(|network| format!("Between hosts: {network}.")));
        let failures: Vec<_> = self
            .tests
            .iter()
            .filter_map(|test| {
                let ranks = show::counted(test.failures.len(), "rank");
                Some(format!("{} failed on {ranks}, first on {}", test.name, test.failures.first()?))
            })
            .collect();
        parts.push(match self.passed {
            true => format!(
                "All {} tests passed on {}.",
                self.tests.len(),
                show::counted(self.ranks.len(), "rank")
            ),
            false => failures.join("\n"),
        });
        parts.join("\n\n")
    }
}

/// Rising ranks as `0-3,8`.
fn runs(ranks: &[usize]) -> String {
    let runs = ranks.chunk_by(|a, b| a + 1 == *b).map(|run| match run {
        [first, .., last] => format!("{first}-{last}"),
        _ => run[0].to_string(),
    });
    Vec::from_iter(runs).join(",")
}
