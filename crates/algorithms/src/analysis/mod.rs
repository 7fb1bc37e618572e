//! Tools that look at all ranks' schedules at once.

mod call;
mod draw;
mod explain;
mod simulate;
mod verify;

pub use call::{RankCall, TeamCall};
pub use draw::{DrawError, draw};
pub use explain::{Candidate, Explanation, explain};
pub use simulate::{Simulation, Traffic, simulate};
pub use verify::{Fault, Violation, verify};

/// A size for people to read, such as `1.5 MiB`.
pub fn human_bytes(bytes: usize) -> String {
    let power = (bytes.max(1).ilog2() / 10).min(4);
    let unit = ["B", "KiB", "MiB", "GiB", "TiB"][power as usize];
    let number = format!("{:.1}", bytes as f64 / (1u64 << (10 * power)) as f64);
    format!("{} {unit}", number.trim_end_matches(".0"))
}
