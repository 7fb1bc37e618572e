//! Internal to allhands: plans, algorithms, selection, verifier and simulator.
//!
//! [`select()`] chooses an algorithm for a call, and [`build`] writes one rank's [`Schedule`] for it.
//!
//! The words used throughout: a **block** is one rank's share of a buffer; a **segment** is a slice of the
//! vector, or the same slice of every block; a **round** is a set of concurrent steps. Costs are stated for
//! `n` ranks, radix `k`, a vector of `m` bytes and blocks of `b` bytes; "bytes" are those that one rank sends.

#![forbid(unsafe_code)]

mod algorithm;
#[cfg(feature = "analysis")]
mod analysis;
mod builder;
mod collectives;
mod cost;
mod peers;
mod plan;
mod select;
mod shape;
mod topology;
mod tuning;

pub use algorithm::{Algorithm, CANONICAL_RADIX};
#[cfg(feature = "analysis")]
pub use analysis::*;
pub use builder::build;
pub use cost::{LogGp, Machine, estimate};
pub use plan::{Buffer, LABEL, Link, Operand, Plan, Rank, Schedule, Span, Stage, Step};
pub use select::{Choice, SCRATCH_LIMIT, SelectError, candidates, select};
pub use shape::{Collective, Extent, Extents, Order, Shape};
pub use topology::Topology;
pub use tuning::{Tuning, TuningError, parse_bytes};
