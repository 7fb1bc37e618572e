//! Finds the fastest algorithm of a cell, and confirms it on fresh samples.

use std::time::Duration;

use allhands::{Error, Team};
use allhands_core::Collective;
use allhands_core::algorithms::{Topology, candidates};
use serde::{Serialize, Serializer};

use crate::Fallible;
use crate::bench::Datatype;
use crate::bench::turns::{self, Timing, Variant};
use crate::bench::workload::{Call, Workload, shape};

/// How much faster than the default an algorithm must be to earn a rule.
const MARGIN: f64 = 1.05;
/// In what share of the last stage's turns it must be faster.
const MIN_SHARE_OF_WINS: f64 = 0.8;

/// The stages: how many alternatives each keeps, its share of the time, and its fewest turns.
///
/// The minimum of many noisy times is biased low, so only the last stage's samples decide.
const STAGES: [(usize, f64, usize); 3] = [(usize::MAX, 0.6, 3), (3, 0.3, 5), (1, 0.4, 10)];

/// An algorithm, and its radix if it has one. Its segments are left to the library.
pub type Candidate = (&'static str, Option<u32>);

#[derive(Serialize)]
pub struct Cell {
    #[serde(serialize_with = "by_name")]
    pub collective: Collective,
    pub bytes: usize,
    pub default: Measured,
    pub best: Measured,
    /// The default's time over the best one's.
    pub ratio: f64,
    /// What the table says for this cell.
    #[serde(serialize_with = "as_flag")]
    pub rule: Option<Candidate>,
}

#[derive(Clone, Default, Serialize)]
pub struct Measured {
    pub algorithm: String,
    pub latency_us: f64,
}

fn by_name<S: Serializer>(collective: &Collective, serializer: S) -> Result<S::Ok, S::Error> {
    serializer.serialize_str(collective.name())
}

fn as_flag<S: Serializer>(rule: &Option<Candidate>, serializer: S) -> Result<S::Ok, S::Error> {
    serializer.serialize_bool(rule.is_some())
}

/// A collective's candidates, each with a team that is tuned to it.
pub struct Candidates {
    collective: Collective,
    default: Team,
    alternatives: Vec<(Candidate, Team)>,
}

impl Candidates {
    pub fn new(world: &Team, collective: Collective) -> Fallible<Self> {
        // Placement changes only the candidates' segments, which each team works out for itself.
        let topology = Topology::uniform(world.size() as u32, 1);
        let mut trial = Workload::new(world, Call::new(collective, Datatype::F32, 4))?;
        let mut alternatives = Vec::new();
        for choice in candidates(&shape(collective, 4), &topology) {
            let radix = Some(choice.radix).filter(|&radix| radix != 0);
            let suffix = radix.map(|radix| format!(":radix={radix}")).unwrap_or_default();
            let team = world.tuned(&format!("{}:@{}{suffix}", collective.name(), choice.name()))?;
            match trial.ready(&team)() {
                Ok(()) => alternatives.push(((choice.name(), radix), team)),
                // It cannot keep the order of a reproducible reduction.
                Err(Error::Unsupported { .. }) => {}
                Err(error) => return Err(error.into()),
            }
        }
        Ok(Self { collective, default: world.duplicate()?, alternatives })
    }

    /// All ranks see the same timings, so they run the same stages.
    pub fn search(&self, world: &Team, bytes: usize, time: Duration) -> Fallible<Cell> {
        let mut workloads = [Workload::new(world, Call::new(self.collective, Datatype::F32, bytes))?];
        let mut left: Vec<_> = self.alternatives.iter().collect();
        let mut stages = STAGES.into_iter().peekable();
        loop {
            let (admitted, share, fewest_turns) = stages.next().expect("the last stage returns");
            left.truncate(admitted);
            let teams = [&self.default].into_iter().chain(left.iter().map(|(_, team)| team));
            let variants: Vec<_> = teams.map(|team| Variant { team, workload: 0 }).collect();
            let timings =
                turns::measure(world, &mut workloads, &variants, time.mul_f64(share), fewest_turns)?;
            let default = &timings[0];

            let mut ranking: Vec<_> = left.into_iter().zip(&timings[1..]).collect();
            ranking.retain(|(_, timing)| timing.algorithm != default.algorithm);
            ranking.sort_by_cached_key(|(_, timing)| timing.median_ns() as u64);
            let fastest = ranking.first().filter(|(_, timing)| timing.median_ns() < default.median_ns());
            let best = fastest.map_or(default, |(_, timing)| timing);
            let ratio = default.median_ns() / best.median_ns();
            if ratio < MARGIN || stages.peek().is_none() {
                let has_won = ratio >= MARGIN && best.share_of_wins(default) >= MIN_SHARE_OF_WINS;
                let rule = fastest.filter(|_| has_won).map(|((candidate, _), _)| *candidate);
                let [default, best] = [default, best].map(Measured::of);
                return Ok(Cell { collective: self.collective, bytes, default, best, ratio, rule });
            }
            left = ranking.into_iter().map(|(alternative, _)| alternative).collect();
        }
    }
}

impl Measured {
    fn of(timing: &Timing) -> Self {
        Self { algorithm: timing.algorithm.clone(), latency_us: timing.median_ns() / 1e3 }
    }
}
