//! Reads one entry of a tuning string.

use std::ops::RangeInclusive;

use super::{Rule, join};
use crate::{Algorithm, Collective};

/// A rule that cannot be used.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("tuning rule `{entry}`: {problem}")]
pub struct TuningError {
    entry: String,
    problem: String,
}

/// Reads a size such as `4096`, `64k` or `1MiB`. All units are powers of 1,024.
pub fn parse_bytes(text: &str) -> Result<usize, String> {
    let bytes = parse_size::Config::new().with_binary().parse_size(text.trim()).ok();
    bytes
        .and_then(|bytes| usize::try_from(bytes).ok())
        .ok_or_else(|| format!("`{text}` is not a size; write it like 4096, 64k or 1m"))
}

impl std::str::FromStr for Collective {
    type Err = String;

    fn from_str(name: &str) -> Result<Self, String> {
        Self::ALL.into_iter().find(|known| known.name().eq_ignore_ascii_case(name)).ok_or_else(|| {
            let known = join(Self::ALL, ", ", |known| known.name().to_owned());
            format!("unknown collective `{name}`; use one of {known}")
        })
    }
}

const MEMORY_TYPES: [&str; 5] = ["host", "cuda", "cuda_managed", "rocm", "rocm_managed"];

/// UCC's algorithms in the order of its indices, including those that have no counterpart here.
fn ucc_algorithms(collective: Collective) -> &'static [&'static str] {
    use Collective::*;
    match collective {
        Allreduce => &["knomial", "sra_knomial", "sliding_window", "dbt", "ring"],
        Allgather => &["knomial", "ring", "neighbor", "bruck", "sparbit", "linear", "batched"],
        Allgatherv | ReduceScatter => &["ring", "knomial"],
        Alltoall => &["pairwise", "bruck", "onesided"],
        Alltoallv => &["pairwise", "hybrid", "onesided"],
        Bcast => &["knomial", "sag_knomial", "dbt"],
        Reduce => &["knomial", "dbt", "srg"],
        ReduceScatterv => &["ring"],
        Barrier | Fanin | Fanout | Gather | Scatter | Scan | Exscan => &["knomial"],
        Gatherv | Scatterv => &["linear"],
    }
}

/// The rules that one entry stands for: none if it is for device memory, several if it has an index.
pub(super) fn entry(text: &str) -> Result<Vec<Rule>, TuningError> {
    rules(text).map_err(|problem| TuningError { entry: text.to_owned(), problem })
}

fn rules(text: &str) -> Result<Vec<Rule>, String> {
    let mut rule = Rule::default();
    let (mut collectives, mut bytes, mut sizes) = (None, None, None);
    let (mut algorithm, mut when, mut for_host) = (None, None, None);
    let text = text.to_ascii_lowercase();
    for field in text.split(':').map(str::trim).filter(|field| !field.is_empty()) {
        let items = || field.split(',').map(str::trim);
        let repeated = if let Some(name) = field.strip_prefix('@') {
            algorithm.replace(name).is_some()
        } else if let Some((key, value)) = field.split_once('=') {
            match (key.trim(), value.trim()) {
                ("radix", value) => rule.radix.replace(at_least(2, "radix", value)?).is_some(),
                ("depth", value) => rule.depth.replace(at_least(1, "depth", value)?).is_some(),
                ("segment", value) => rule.segment.replace(byte_bound(value)?).is_some(),
                ("when", value) => when.replace(value).is_some(),
                _ => return Err(format!("unknown setting `{key}`; use one of radix, segment, depth, when")),
            }
        } else if let Some(list) = field.strip_prefix('[') {
            let list =
                list.strip_suffix(']').ok_or_else(|| format!("`{field}` lacks its closing bracket"))?;
            sizes.replace(list.split(',').map(team_sizes).collect::<Result<_, _>>()?).is_some()
        } else if field == "inf" || field.bytes().all(|byte| byte.is_ascii_digit()) {
            rule.enabled.replace(field.bytes().any(|byte| byte != b'0')).is_some()
        } else if field.starts_with(|first: char| first.is_ascii_digit()) {
            bytes.replace(items().map(byte_range).collect::<Result<_, _>>()?).is_some()
        } else if items().all(|item| MEMORY_TYPES.contains(&item)) {
            for_host.replace(items().any(|item| item == "host")).is_some()
        } else if Collective::ALL.iter().flat_map(|any| any.algorithms()).any(|known| known.name() == field) {
            let marked = join(text.split(':'), ":", |it| {
                if it.trim() == field { format!("@{field}") } else { it.to_owned() }
            });
            return Err(format!("`{field}` is an algorithm, which needs an `@`; write `{marked}`"));
        } else {
            collectives.replace(items().map(str::parse).collect::<Result<_, _>>()?).is_some()
        };
        if repeated {
            return Err(format!("`{field}` repeats a field; separate rules with `#`"));
        }
    }
    rule.collectives = collectives.unwrap_or_default();
    rule.bytes = bytes.unwrap_or_default();
    rule.sizes = sizes.unwrap_or_default();

    let has_settings = rule.radix.is_some() || rule.segment.is_some() || rule.depth.is_some();
    if when.is_some() && (algorithm.is_some() || rule.enabled.is_some() || !has_settings) {
        return Err("`when=` takes a radix, segment or depth, and neither an @algorithm nor a score".into());
    }
    if algorithm.is_none() && rule.enabled.is_none() && !has_settings {
        return Err("it has no effect; add an @algorithm, a score, or radix=, segment= or depth=".into());
    }
    if for_host == Some(false) {
        return Ok(Vec::new());
    }
    rule.when = when.map(|name| named(name, &rule.collectives)).transpose()?;
    match algorithm.map(|name| (name, name.parse::<usize>())) {
        None => Ok(vec![rule]),
        Some((name, Err(_))) => Ok(vec![Rule { algorithm: Some(named(name, &rule.collectives)?), ..rule }]),
        Some((_, Ok(index))) => by_index(&rule, index),
    }
}

/// One rule for each collective, since an index means something else in each.
fn by_index(rule: &Rule, index: usize) -> Result<Vec<Rule>, String> {
    let collectives = if rule.collectives.is_empty() { &Collective::ALL[..] } else { &rule.collectives };
    let resolve = |&collective: &Collective| {
        let names = ucc_algorithms(collective);
        let name = names.get(index).ok_or_else(|| {
            let known = join(names.iter().enumerate(), ", ", |(index, name)| format!("{index} ({name})"));
            format!("{} has no algorithm {index}; the indices are {known}", collective.name())
        })?;
        Ok(Rule {
            collectives: vec![collective],
            algorithm: Some(named(name, &[collective])?),
            ..rule.clone()
        })
    };
    collectives.iter().map(resolve).collect()
}

/// An algorithm that each of the collectives has or, if none is listed, that any has.
fn named(name: &str, collectives: &[Collective]) -> Result<Algorithm, String> {
    let is_alltoall =
        |collective: &Collective| matches!(collective, Collective::Alltoall | Collective::Alltoallv);
    if name == Algorithm::Onesided.name() && collectives.iter().all(is_alltoall) {
        return Ok(Algorithm::Onesided);
    }
    if name == Algorithm::SlidingWindow.name() {
        return Err(format!("rules have no algorithm `{name}`, which is for the Rust API's windows"));
    }
    let find = |owner: &str, known: &[Algorithm]| {
        known.iter().copied().find(|known| known.name() == name).ok_or_else(|| {
            format!(
                "{owner} has no algorithm `{name}`; use one of {}",
                join(known, ", ", Algorithm::to_string)
            )
        })
    };
    for collective in collectives {
        find(collective.name(), collective.algorithms())?;
    }
    let mut all: Vec<_> = Collective::ALL.iter().flat_map(|any| any.algorithms()).copied().collect();
    all.sort_unstable_by_key(|algorithm| algorithm.name());
    all.dedup();
    find("allhands", &all)
}

fn at_least(least: u32, what: &str, text: &str) -> Result<u32, String> {
    let value = text.trim().parse().ok().filter(|&value| value >= least);
    value.ok_or_else(|| format!("the {what} must be a whole number of at least {least}, not `{text}`"))
}

fn byte_bound(text: &str) -> Result<usize, String> {
    if text.trim() == "inf" { Ok(usize::MAX) } else { parse_bytes(text) }
}

fn byte_range(text: &str) -> Result<(usize, usize), String> {
    let malformed = || format!("`{text}` is not a range of bytes; write it like 0-4k or 1m-inf, low to high");
    let (low, high) = text.split_once('-').ok_or_else(malformed)?;
    Some((parse_bytes(low)?, byte_bound(high)?)).filter(|(low, high)| low < high).ok_or_else(malformed)
}

fn team_sizes(text: &str) -> Result<RangeInclusive<u32>, String> {
    let (low, high) = text.split_once('-').unwrap_or((text, text));
    let low = at_least(0, "team size", low)?;
    Ok(low..=if high.trim() == "inf" { u32::MAX } else { at_least(low, "upper team size", high)? })
}
