//! Prints a warning that many ranks share once for the job. Each rank sends the digests of its warnings in front of
//! its network address, and prints those that no lower rank has.

use crate::digest::digest;
use crate::log::Level;

type Digest = [u8; 8];

fn digest_of(warning: &str) -> Digest {
    digest(&[warning.as_bytes()]).to_le_bytes()
}

/// A rank that prints no warnings announces none, so that another prints them.
pub(super) fn prefix(log: Level, warnings: &[String]) -> Vec<u8> {
    let count = if log >= Level::Warn { warnings.len().min(u8::MAX.into()) } else { 0 };
    [count as u8].into_iter().chain(warnings[..count].iter().flat_map(|it| digest_of(it))).collect()
}

/// Splits what a rank has sent into the digests and the rest.
pub(super) fn split(bytes: &[u8]) -> (&[Digest], &[u8]) {
    let parts = bytes.split_first().and_then(|(&count, rest)| rest.split_at_checked(8 * usize::from(count)));
    parts.map_or((&[], &[]), |(digests, rest)| (digests.as_chunks().0, rest))
}

/// `lower` is what the lower ranks have sent.
pub(super) fn print_new(log: Level, warnings: &[String], lower: &[Vec<u8>]) {
    for warning in warnings {
        let digest = digest_of(warning);
        if !lower.iter().any(|bytes| split(bytes).0.contains(&digest)) {
            log.warn(warning);
        }
    }
}
