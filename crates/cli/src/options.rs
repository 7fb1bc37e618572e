//! Parsers for the values of options that several subcommands have.

use std::time::Duration;

/// A time in seconds.
pub fn seconds(text: &str) -> Result<Duration, &'static str> {
    let seconds = text.parse().ok().filter(|seconds| (0.0..=1e6).contains(seconds));
    seconds.map(Duration::from_secs_f64).ok_or("give a number of seconds from 0 to 1000000")
}

/// The same, but not 0.
pub fn positive_seconds(text: &str) -> Result<Duration, &'static str> {
    seconds(text)
        .ok()
        .filter(|time| !time.is_zero())
        .ok_or("give a positive number of seconds, up to 1000000")
}
