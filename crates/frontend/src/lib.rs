//! Internal to allhands: what its front ends have in common, above all `libucc.so` and `liballhands_preload.so`.

pub mod blocks;
pub mod devices;
pub mod errors;
pub mod linker;
pub mod report;
pub mod statistics;
pub mod variables;

use std::hash::{Hash, Hasher};
use std::io::Write;

/// Writes a line to stderr in one piece, so that those of several ranks do not mix.
pub fn print(line: &str) {
    // If stderr is closed, there is nowhere to report that.
    let _ = std::io::stderr().write_all(format!("allhands: {line}\n").as_bytes());
}

/// A hash that is the same in every process.
pub fn digest(value: &impl Hash) -> u64 {
    let mut hasher = siphasher::sip::SipHasher13::new();
    value.hash(&mut hasher);
    hasher.finish()
}
