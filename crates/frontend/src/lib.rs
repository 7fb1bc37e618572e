//! Internal to allhands: what its front ends have in common, above all `libucc.so` and `liballhands_preload.so`.

pub mod blocks;
pub mod devices;
pub mod errors;
pub mod linker;
pub mod report;
pub mod statistics;
pub mod variables;

use std::hash::Hasher;
use std::io::Write;

/// Writes a line to stderr in one piece, so that those of several ranks do not mix.
pub fn print(line: &str) {
    // If stderr is closed, there is nowhere to report that.
    let _ = std::io::stderr().write_all(format!("allhands: {line}\n").as_bytes());
}

/// A count with its noun.
pub fn counted(count: usize, noun: &str) -> String {
    format!("{count} {noun}{}", if count == 1 { "" } else { "s" })
}

/// A hash that is the same in every process. It avoids the trait `Hash`, whose results may differ between compilers.
pub fn digest(numbers: impl IntoIterator<Item = u64>) -> u64 {
    let mut hasher = siphasher::sip::SipHasher13::new();
    numbers.into_iter().for_each(|number| hasher.write(&number.to_le_bytes()));
    hasher.finish()
}
