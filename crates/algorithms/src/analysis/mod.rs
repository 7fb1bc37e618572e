//! Tools that look at all ranks' schedules at once.

mod call;
mod draw;
mod explain;
mod simulate;
mod verify;

use std::ops::Range;

pub use call::{RankCall, TeamCall};
pub use draw::{DrawError, draw};
pub use explain::{Candidate, Explanation, explain};
pub use simulate::{Simulation, Traffic, simulate};
pub use verify::{Fault, Violation, verify};

use crate::{Link, Operand, Plan};

impl Plan {
    /// The receivers of a [`Step::Send`](crate::Step::Send).
    fn receivers(&self, to: &Range<u32>) -> &[Link] {
        &self.links[to.start as usize..to.end as usize]
    }

    /// The operands of a [`Step::Reduce`](crate::Step::Reduce).
    fn operands_of(&self, operands: &Range<u32>) -> &[Operand] {
        &self.operands[operands.start as usize..operands.end as usize]
    }
}

/// A size for people to read, such as `1.5 MiB`.
pub fn human_bytes(bytes: usize) -> String {
    let power = (bytes.max(1).ilog2() / 10).min(4);
    let unit = ["B", "KiB", "MiB", "GiB", "TiB"][power as usize];
    let number = format!("{:.1}", bytes as f64 / (1u64 << (10 * power)) as f64);
    format!("{} {unit}", number.trim_end_matches(".0"))
}
