//! Rules that override the default selection.

mod parse;

use std::fmt;
use std::ops::RangeInclusive;

pub use parse::{TuningError, parse_bytes};

use crate::{Algorithm, Collective, Shape};

/// Rules in falling priority. Each setting comes from the first rule that matches the call and has it.
///
/// The grammar is that of `UCC_TL_UCP_TUNE`, with four more fields. Rules are separated by `#`, and their
/// fields, which may come in any order, by `:`.
///
/// | Field | Example | Meaning |
/// |---|---|---|
/// | collectives | `allreduce,bcast` | all if absent |
/// | bytes | `0-4k,1m-inf` | the upper bounds are excluded |
/// | team sizes | `[2-8,16]` | the upper bounds are included |
/// | memory | `host` | a rule for other memory never matches |
/// | score | `0` | zero disables the call; any other score enables it |
/// | algorithm | `@ring`, `@0` | by name, or by UCC's index |
/// | settings | `radix=4`, `segment=64k`, `depth=2` | for the rule's algorithm, or else for any |
/// | condition | `when=knomial` | the settings hold wherever this algorithm is chosen |
///
/// ```
/// # use allhands_algorithms::Tuning;
/// let tuning = Tuning::parse("allreduce:0-4k:[2-8]:@flat#when=flat:depth=4")?;
/// assert_eq!(Tuning::parse(&tuning.to_string())?, tuning);
/// # Ok::<(), allhands_algorithms::TuningError>(())
/// ```
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Tuning {
    rules: Vec<Rule>,
}

/// Conditions, where an empty list admits everything, and then effects.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub(crate) struct Rule {
    collectives: Vec<Collective>,
    /// Pairs of an included and an excluded bound, where `usize::MAX` stands for none.
    bytes: Vec<(usize, usize)>,
    sizes: Vec<RangeInclusive<u32>>,
    pub when: Option<Algorithm>,
    pub enabled: Option<bool>,
    pub algorithm: Option<Algorithm>,
    pub radix: Option<u32>,
    pub segment: Option<usize>,
    pub depth: Option<u32>,
    /// Whether it is skipped, instead of being an error, where its algorithm cannot keep a reduction's order.
    pub is_advisory: bool,
}

impl Tuning {
    /// Reads rules, and fails on the first that is malformed or names something unknown.
    pub fn parse(text: &str) -> Result<Self, TuningError> {
        let (tuning, errors) = Self::parse_lenient(text);
        errors.into_iter().next().map_or(Ok(tuning), Err)
    }

    /// Reads rules, skipping those that cannot be served. Returns a warning for each of them.
    pub fn parse_lenient(text: &str) -> (Self, Vec<TuningError>) {
        let (mut rules, mut warnings) = (Vec::new(), Vec::new());
        for entry in text.split('#').map(str::trim).filter(|entry| !entry.is_empty()) {
            match parse::entry(entry) {
                Ok(parsed) => rules.extend(parsed),
                Err(warning) => warnings.push(warning),
            }
        }
        (Self { rules }, warnings)
    }

    /// Appends rules of lower priority.
    #[must_use]
    pub fn then(mut self, other: Self) -> Self {
        self.rules.extend(other.rules);
        self
    }

    /// Makes the rules advice: one whose algorithm cannot keep a call's order is passed over, not an error.
    #[must_use]
    pub fn advisory(mut self) -> Self {
        self.rules.iter_mut().for_each(|rule| rule.is_advisory = true);
        self
    }

    /// Whether each rule is advice, which its text does not show.
    pub fn advisory_rules(&self) -> impl Iterator<Item = bool> {
        self.rules.iter().map(|rule| rule.is_advisory)
    }

    /// Whether there are no rules.
    pub fn is_empty(&self) -> bool {
        self.rules.is_empty()
    }

    /// The rules that match a call, in falling priority.
    pub(crate) fn matching(&self, shape: &Shape, size: u32) -> impl Iterator<Item = &Rule> + Clone {
        let (collective, bytes) = (shape.collective, shape.rule_bytes(size).min(usize::MAX - 1));
        self.rules.iter().filter(move |rule| {
            (rule.collectives.is_empty() || rule.collectives.contains(&collective))
                && (rule.bytes.is_empty()
                    || rule.bytes.iter().any(|&(low, high)| (low..high).contains(&bytes)))
                && (rule.sizes.is_empty() || rule.sizes.iter().any(|sizes| sizes.contains(&size)))
                && rule.algorithm.is_none_or(|algorithm| collective.algorithms().contains(&algorithm))
        })
    }
}

impl Shape {
    /// The size that a rule's byte ranges measure: the vector, or all blocks together. It is zero for the
    /// v-collectives, whose shapes differ from rank to rank.
    pub fn rule_bytes(&self, team_size: u32) -> usize {
        use Collective::*;
        match self.collective {
            Allreduce | Bcast | Reduce | Scan | Exscan => self.bytes,
            Allgather | Alltoall | Gather | ReduceScatter | Scatter => {
                self.bytes.saturating_mul(team_size as usize)
            }
            _ => 0,
        }
    }
}

impl std::str::FromStr for Tuning {
    type Err = TuningError;

    fn from_str(text: &str) -> Result<Self, TuningError> {
        Self::parse(text)
    }
}

impl fmt::Display for Tuning {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&join(&self.rules, "#", Rule::to_string))
    }
}

impl fmt::Display for Rule {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let sizes = join(&self.sizes, ",", |sizes| match (*sizes.start(), *sizes.end()) {
            (low, u32::MAX) => format!("{low}-inf"),
            (low, high) if low == high => low.to_string(),
            (low, high) => format!("{low}-{high}"),
        });
        let fields = [
            Some(join(&self.collectives, ",", |collective| collective.name().to_owned())),
            Some(join(&self.bytes, ",", |&(low, high)| format!("{}-{}", Bytes(low), Bytes(high)))),
            (!sizes.is_empty()).then(|| format!("[{sizes}]")),
            self.enabled.map(|enabled| if enabled { "inf" } else { "0" }.to_owned()),
            self.algorithm.map(|algorithm| format!("@{algorithm}")),
            self.when.map(|algorithm| format!("when={algorithm}")),
            self.radix.map(|radix| format!("radix={radix}")),
            self.segment.map(|segment| format!("segment={}", Bytes(segment))),
            self.depth.map(|depth| format!("depth={depth}")),
        ];
        f.write_str(&join(fields.into_iter().flatten().filter(|field| !field.is_empty()), ":", |field| field))
    }
}

/// A size as rules spell it.
pub(crate) struct Bytes(pub usize);

impl fmt::Display for Bytes {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match (self.0, self.0.trailing_zeros()) {
            (0, _) => f.write_str("0"),
            (usize::MAX, _) => f.write_str("inf"),
            (bytes, 30..) => write!(f, "{}g", bytes >> 30),
            (bytes, 20..) => write!(f, "{}m", bytes >> 20),
            (bytes, 10..) => write!(f, "{}k", bytes >> 10),
            (bytes, _) => write!(f, "{bytes}"),
        }
    }
}

pub(crate) fn join<T>(
    items: impl IntoIterator<Item = T>,
    separator: &str,
    show: impl Fn(T) -> String,
) -> String {
    items.into_iter().map(show).collect::<Vec<_>>().join(separator)
}
