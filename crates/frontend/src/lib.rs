//! Internal to allhands: what `libucc.so` and `liballhands_preload.so` have in common.

pub mod blocks;
pub mod devices;
pub mod report;

use std::io::Write;

/// Writes a line to stderr in one piece, so that those of several ranks do not mix.
pub fn print(line: &str) {
    // A closed stderr is no error of ours.
    let _ = std::io::stderr().write_all(format!("allhands: {line}\n").as_bytes());
}

/// Whether a variable's value switches something on: anything does but nothing and the words for no.
pub fn is_on(value: &str) -> bool {
    !["", "0", "off", "no", "n", "false"].iter().any(|off| off.eq_ignore_ascii_case(value.trim()))
}
