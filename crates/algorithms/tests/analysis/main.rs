//! The algorithms, their selection and the tools that verify and time them.

mod broken;
mod hybrid;
mod large_hosts;
mod model;
mod plans;
mod proofs;
mod selection;

use allhands_algorithms::{Choice, Collective, Order, Shape, Topology, Tuning, select};

/// An out-of-place call on 4-byte elements, with rank 0 as its root.
fn shape(collective: Collective, bytes: usize) -> Shape {
    use Collective::*;
    Shape {
        collective,
        root: 0,
        bytes: if matches!(collective, Barrier | Fanin | Fanout) { 0 } else { bytes },
        element: if collective.is_reduction() { 4 } else { 1 },
        in_place: collective == Bcast,
        order: Order::Any,
        widen: false,
        average: false,
    }
}

/// What these rules choose.
fn choose(rules: &str, shape: &Shape, topology: &Topology) -> Choice {
    select(shape, topology, &Tuning::parse(rules).unwrap()).unwrap()
}
