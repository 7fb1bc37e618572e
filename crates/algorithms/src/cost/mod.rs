//! The LogGP cost model, and closed-form estimates under it.

mod formulas;
mod tally;

use crate::{Algorithm, Choice, Collective, Shape, Topology};

/// The costs of one kind of link, in nanoseconds.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct LogGp {
    /// `L`: the time that a message's first byte is under way.
    pub latency: f64,
    /// `o`: the processor time that a message takes at each end.
    pub overhead: f64,
    /// `g`: the least time that a message occupies the link.
    pub gap: f64,
    /// `G`: the time that a byte occupies the link.
    pub per_byte: f64,
}

impl LogGp {
    /// How long a message occupies the link.
    pub(crate) fn occupancy(&self, bytes: f64) -> f64 {
        self.gap.max(bytes * self.per_byte)
    }
}

/// A cluster, as the estimates and the simulator see it. Each rank has a processor of its own.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Machine {
    /// Shared memory. The link is the processors themselves: the sender's once for all receivers, unless the
    /// message moves by a single copy, and then each receiver's.
    pub within: LogGp,
    /// The network. All ranks of a host share one link in each direction.
    pub between: LogGp,
    /// Nanoseconds for each byte that is copied or converted.
    pub copy: f64,
    /// Nanoseconds for each byte of each operand of a reduction after the first.
    pub reduce: f64,
}

/// Assumed figures, not measured ones: 10 GB/s for a core's copies, and an RDMA network of 100 Gbit/s.
impl Default for Machine {
    fn default() -> Self {
        Self {
            within: LogGp { latency: 100.0, overhead: 40.0, gap: 0.0, per_byte: 0.1 },
            between: LogGp { latency: 1500.0, overhead: 250.0, gap: 50.0, per_byte: 0.08 },
            copy: 0.1,
            reduce: 0.05,
        }
    }
}

/// The shortest message within a host that moves by a single copy, where that works.
const SINGLE_COPY_BYTES: f64 = 65_536.0;

impl Machine {
    /// The same hosts, joined by TCP over links of so many Mbit/s. The other figures of the link are assumed.
    pub fn ethernet(speed: u32) -> Self {
        let between =
            LogGp { latency: 15_000.0, overhead: 4000.0, gap: 500.0, per_byte: 8000.0 / f64::from(speed) };
        Self { between, ..Self::default() }
    }

    /// The processor time to offer a message to any number of ranks on the same host.
    pub(crate) fn local_send(&self, bytes: f64, topology: &Topology) -> f64 {
        let is_staged = !topology.has_single_copy() || bytes < SINGLE_COPY_BYTES;
        self.within.overhead + if is_staged { self.within.occupancy(bytes) } else { 0.0 }
    }

    /// The processor time to take in a message from the same host.
    pub(crate) fn local_receive(&self, bytes: f64) -> f64 {
        self.within.overhead + self.within.occupancy(bytes)
    }
}

/// Predicts a call's time in nanoseconds, in closed form. All blocks count as `shape.bytes` long, all hosts
/// as large as the largest, and the call as out of place.
pub fn estimate(shape: &Shape, topology: &Topology, choice: Choice, machine: &Machine) -> f64 {
    let pipelines_itself = (shape.collective, choice.algorithm) == (Collective::Bcast, Algorithm::Circulant);
    let is_cut = choice.segment != 0 && !pipelines_itself;
    let width = if is_cut { choice.segment.min(shape.bytes) } else { shape.bytes };
    let segments = if width == 0 { 1.0 } else { shape.bytes as f64 / width as f64 };
    let mut tally = tally::Tally::new(machine, topology);
    if topology.size() > 1 {
        formulas::segment(&mut tally, shape.collective, choice, width << u32::from(shape.widen));
    }
    tally.total(segments, choice.depth)
}
