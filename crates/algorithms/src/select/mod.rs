//! Chooses the algorithm for a call, as a pure function of what all ranks share.

mod defaults;

use std::fmt;

use crate::tuning::{Bytes, join};
use crate::{Algorithm, CANONICAL_RADIX, Collective, Order, Shape, Topology, Tuning, estimate};

/// The most scratch that one call holds at once, unless even segments of one element need more.
/// Selection shortens segments until they fit, also those that a rule asks for.
pub const SCRATCH_LIMIT: usize = 8 << 20;

/// The part of the limit that is set aside for alignment.
const PADDING: usize = 64 << 10;

/// The most segments that run at once.
const DEPTH_LIMIT: u32 = 64;

/// The most blocks in the pipeline of a circulant bcast.
const PIPELINE_LIMIT: usize = 256;

/// An algorithm and its settings.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Choice {
    /// The algorithm.
    pub algorithm: Algorithm,
    /// Its radix: at least 2, or 0 if it has none.
    pub radix: u32,
    /// The bytes of the vector, or of each block, in one segment. 0 if the call is not cut.
    pub segment: usize,
    /// How many segments are worth running at once.
    pub depth: u32,
}

impl Choice {
    /// What an alltoall on a window runs.
    pub const ONESIDED: Self = Self { algorithm: Algorithm::Onesided, radix: 0, segment: 0, depth: 1 };
    /// What an allreduce on windows runs.
    pub const SLIDING_WINDOW: Self = Self { algorithm: Algorithm::SlidingWindow, ..Self::ONESIDED };

    /// The algorithm's name.
    pub const fn name(&self) -> &'static str {
        self.algorithm.name()
    }

    /// How many blocks a circulant bcast cuts `bytes` into. They grow beyond a segment to bound its plan.
    pub(crate) fn pipeline_blocks(&self, bytes: usize) -> u32 {
        if self.segment == 0 { 1 } else { bytes.div_ceil(self.segment).clamp(1, PIPELINE_LIMIT) as u32 }
    }

    /// An algorithm with its default segments.
    fn new(algorithm: Algorithm, radix: u32, shape: &Shape, topology: &Topology) -> Self {
        let (segment, depth) = defaults::pipeline(algorithm, shape, topology);
        Self { algorithm, radix, segment, depth }.fitted(shape, topology)
    }

    /// Brings the settings within what the team and the scratch limit allow.
    fn fitted(mut self, shape: &Shape, topology: &Topology) -> Self {
        let has_radix = self.algorithm.has_radix(shape.collective);
        self.radix = if has_radix { self.radix.min(topology.size()).max(2) } else { 0 };
        self.depth = self.depth.min(DEPTH_LIMIT);
        let factor = self.algorithm.scratch_factor(shape, topology);
        if let Some(room) = (SCRATCH_LIMIT - PADDING).checked_div(factor * self.depth as usize)
            && (self.segment == 0 || self.segment > room)
        {
            self.segment = 1 << room.max(1).ilog2();
        }
        let is_whole = match shape.collective {
            Collective::Allgatherv | Collective::ReduceScatterv => false,
            Collective::Alltoallv => !shape.in_place,
            Collective::Gatherv | Collective::Scatterv => true,
            collective => shape.bytes <= self.segment || self.algorithm.wants_whole_blocks(collective),
        };
        if is_whole || self.segment == 0 { Self { segment: 0, depth: 1, ..self } } else { self }
    }
}

/// Shows it as the fields of a rule, such as `knomial:radix=4`.
impl fmt::Display for Choice {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut text = self.name().to_owned();
        if self.radix != 0 {
            text += &format!(":radix={}", self.radix);
        }
        if self.segment != 0 {
            text += &format!(":segment={}:depth={}", Bytes(self.segment), self.depth);
        }
        f.pad(&text)
    }
}

/// Why the rules leave no algorithm for a call.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum SelectError {
    /// A rule gives the call a score of zero.
    #[error("{} is disabled by the tuning rule `{rule}`; remove the rule to run it", .collective.name())]
    Disabled {
        /// The call's collective.
        collective: Collective,
        /// The rule.
        rule: String,
    },
    /// A rule forces an algorithm that would combine values in a way that the call forbids.
    #[error(
        "the tuning rule `{rule}` forces an algorithm that cannot keep {demand}; remove it or use one of {usable}"
    )]
    Order {
        /// The rule.
        rule: String,
        /// What the call demands.
        demand: &'static str,
        /// The algorithms that would do.
        usable: String,
    },
}

/// Chooses how to run a call. All ranks of a team get the same answer.
///
/// A rule is passed over if the team is too large for its algorithm.
pub fn select(shape: &Shape, topology: &Topology, tuning: &Tuning) -> Result<Choice, SelectError> {
    let rules = tuning.matching(shape, topology.size());
    let decider = rules.clone().find(|rule| rule.enabled.is_some() || rule.algorithm.is_some());
    if let Some(rule) = decider.filter(|rule| rule.enabled == Some(false)) {
        return Err(SelectError::Disabled { collective: shape.collective, rule: rule.to_string() });
    }

    let forced = rules.clone().find_map(|rule| {
        let algorithm = rule.algorithm.filter(|it| it.fits(topology.size()))?;
        let radix = rule.radix.unwrap_or_else(|| usual_radix(algorithm, shape));
        match algorithm.keeps_order(shape, topology, radix) {
            true => Some(Ok((algorithm, radix))),
            false => (!rule.is_advisory).then(|| Err(order_error(rule.to_string(), shape, topology))),
        }
    });
    let (algorithm, radix) = forced.unwrap_or_else(|| Ok(default(shape, topology)))?;

    let settings = rules.filter(|rule| rule.algorithm.or(rule.when).is_none_or(|named| named == algorithm));
    let mut radices = settings.clone().filter_map(|rule| rule.radix);
    let (segment, depth) = defaults::pipeline(algorithm, shape, topology);
    let choice = Choice {
        algorithm,
        radix: radices.find(|&radix| algorithm.keeps_order(shape, topology, radix)).unwrap_or(radix),
        segment: settings.clone().find_map(|rule| rule.segment).unwrap_or(segment),
        depth: settings.clone().find_map(|rule| rule.depth).unwrap_or(depth),
    };
    Ok(choice.fitted(shape, topology))
}

/// Every algorithm that can run the call, at a few radices and with its default segments.
pub fn candidates(shape: &Shape, topology: &Topology) -> Vec<Choice> {
    let mut all: Vec<_> = usable(shape, topology)
        .map(|(algorithm, radix)| Choice::new(algorithm, radix, shape, topology))
        .collect();
    all.dedup();
    all
}

/// The algorithms and radices worth trying.
fn usable(shape: &Shape, topology: &Topology) -> impl Iterator<Item = (Algorithm, u32)> {
    let algorithms = shape.collective.algorithms().iter().filter(|algorithm| algorithm.fits(topology.size()));
    algorithms
        .flat_map(|&algorithm| {
            let radices: &[u32] =
                if algorithm.has_radix(shape.collective) { &[2, 3, 4, 8, 16] } else { &[0] };
            radices.iter().map(move |&radix| (algorithm, radix))
        })
        .filter(|&(algorithm, radix)| algorithm.keeps_order(shape, topology, radix))
}

/// The measured default if there is one that keeps the order, or else what the cost model likes best.
fn default(shape: &Shape, topology: &Topology) -> (Algorithm, u32) {
    match defaults::measured(shape, topology) {
        Some((algorithm, radix)) if algorithm.keeps_order(shape, topology, radix) => (algorithm, radix),
        _ => cheapest(shape, topology),
    }
}

fn cheapest(shape: &Shape, topology: &Topology) -> (Algorithm, u32) {
    let bytes = if shape.collective.is_vector() { defaults::ASSUMED_BLOCK } else { shape.bytes };
    let (shape, machine) = (&Shape { bytes, ..*shape }, topology.machine());
    let (_, choice) = usable(shape, topology)
        .filter(|&(algorithm, _)| defaults::scales(algorithm, shape, topology))
        .map(|(algorithm, radix)| Choice::new(algorithm, radix, shape, topology))
        .map(|choice| (estimate(shape, topology, choice, &machine), choice))
        // Of equals, the larger radix has more messages in flight.
        .min_by(|a, b| a.0.total_cmp(&b.0).then(b.1.radix.cmp(&a.1.radix)))
        .expect("every collective has an algorithm for every order");
    (choice.algorithm, choice.radix)
}

/// The radix of an algorithm that a rule names without one.
fn usual_radix(algorithm: Algorithm, shape: &Shape) -> u32 {
    if shape.order == Order::Canonical { CANONICAL_RADIX } else { defaults::radix(algorithm) }
}

fn order_error(rule: String, shape: &Shape, topology: &Topology) -> SelectError {
    let mut names: Vec<_> = usable(shape, topology).map(|(algorithm, _)| algorithm).collect();
    names.dedup();
    let names = join(names, ", ", |algorithm| format!("@{algorithm}"));
    let (demand, usable) = match shape.order {
        Order::Canonical => ("the order of a reproducible reduction", format!("{names}, with no radix")),
        _ => ("the rank order that a non-commutative operation needs", names),
    };
    SelectError::Order { rule, demand, usable }
}
