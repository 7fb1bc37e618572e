//! The collectives that carry no data.

use super::collective;

/// Ends on each rank only once all ranks have started it.
#[derive(Debug, Default)]
#[must_use = "an operation does nothing until a team runs it"]
pub struct Barrier {
    buffers: (),
}

impl Barrier {
    /// A barrier.
    pub fn new() -> Self {
        Self::default()
    }
}

collective!(Barrier<> holds (), |_this, _call| Ok(()));

/// Ends on the root only once all ranks have started it.
#[derive(Debug)]
#[must_use = "an operation does nothing until a team runs it"]
pub struct Fanin {
    buffers: (),
    root: usize,
}

impl Fanin {
    /// All ranks name the same root.
    pub fn new(root: usize) -> Self {
        Self { buffers: (), root }
    }
}

collective!(Fanin<> holds (), |this, call| call.root(this.root).map(drop));

/// Ends on each rank only once the root has started it.
#[derive(Debug)]
#[must_use = "an operation does nothing until a team runs it"]
pub struct Fanout {
    buffers: (),
    root: usize,
}

impl Fanout {
    /// All ranks name the same root.
    pub fn new(root: usize) -> Self {
        Self { buffers: (), root }
    }
}

collective!(Fanout<> holds (), |this, call| call.root(this.root).map(drop));
