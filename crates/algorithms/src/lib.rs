//! Internal to allhands: plans, algorithms, selection, verifier and simulator.

#![forbid(unsafe_code)]

mod plan;
mod shape;

pub use plan::{Buffer, Link, Operand, Plan, Rank, Schedule, Span, Stage, Step};
pub use shape::{Collective, Extent, Extents, Order, Shape};
