//! Adds up the cost of one segment, round by round.

use super::Machine;
use crate::Topology;

/// What the cost model knows of a group of ranks: how many they are, and how they lie on hosts.
#[derive(Clone, Copy)]
pub struct Members {
    pub size: u32,
    /// How many of its members a host holds.
    pub per_host: u32,
    /// How many groups like it use the hosts' links at the same time.
    pub lanes: u32,
    /// Whether members with close indices tend to share a host.
    pub is_consecutive: bool,
}

impl Members {
    /// A group that never leaves its host.
    pub fn local(size: u32) -> Self {
        Self { size, per_host: size, lanes: 1, is_consecutive: true }
    }

    /// The share of all pairs that lie on different hosts.
    pub fn far(self) -> f64 {
        f64::from(self.size.saturating_sub(self.per_host)) / f64::from(self.size.max(2) - 1)
    }

    /// The same for pairs that are this far apart.
    pub fn far_at(self, distance: f64) -> f64 {
        let is_near = self.is_consecutive && self.per_host < self.size;
        if is_near { (distance / f64::from(self.per_host)).min(1.0) } else { self.far() }
    }

    /// The same among `count` members that are `distance` apart and start at a multiple of their extent.
    pub fn far_among(self, count: u32, distance: u32) -> f64 {
        let is_aligned = self.is_consecutive && self.per_host.is_multiple_of(count.saturating_mul(distance));
        let mean_distance = f64::from(distance) * f64::from(count + 1) / 3.0;
        if is_aligned { 0.0 } else { self.far_at(mean_distance).min(self.far() * f64::from(count)) }
    }

    /// Every member sends and receives `peers` messages.
    pub fn exchange(self, peers: u32, bytes: f64, far: f64) -> Round {
        let (peers, active) = (f64::from(peers), f64::from(self.per_host.min(self.size) * self.lanes));
        Round { sends: peers, receives: peers, bytes, far, active, same_bytes: false, reduces: false }
    }

    /// One member of each host sends to `peers` others.
    pub fn fan_out(self, peers: u32, bytes: f64, far: f64) -> Round {
        let exchange = self.exchange(peers, bytes, far);
        Round { receives: exchange.receives.min(1.0), active: f64::from(self.lanes), ..exchange }
    }

    /// One member of each host receives from `peers` others.
    pub fn fan_in(self, peers: u32, bytes: f64, far: f64) -> Round {
        let fan_out = self.fan_out(peers, bytes, far);
        Round { sends: fan_out.receives, receives: fan_out.sends, ..fan_out }
    }
}

/// The traffic of one round, at its busiest sender and receiver.
#[derive(Clone, Copy)]
pub struct Round {
    sends: f64,
    receives: f64,
    /// In each message.
    bytes: f64,
    /// The share of the messages that cross the network.
    far: f64,
    /// How many ranks of a host have this much traffic.
    active: f64,
    same_bytes: bool,
    reduces: bool,
}

impl Round {
    /// A sender's messages all carry the same bytes.
    pub fn shared(self) -> Self {
        Self { same_bytes: true, ..self }
    }

    /// Whether the receivers add what they get.
    pub fn reducing(self, reduces: bool) -> Self {
        Self { reduces, ..self }
    }
}

/// Nanoseconds along the critical path, and of work for the busiest processor and the busiest link.
#[derive(Clone, Copy, Default)]
struct Times {
    path: f64,
    processor: f64,
    link: f64,
}

pub struct Tally<'a> {
    machine: &'a Machine,
    pub topology: &'a Topology,
    sum: Times,
}

impl<'a> Tally<'a> {
    pub fn new(machine: &'a Machine, topology: &'a Topology) -> Self {
        Self { machine, topology, sum: Times::default() }
    }

    /// The first segment takes the whole path. The others follow at the pace of the scarcest resource.
    pub fn total(self, segments: f64, depth: u32) -> f64 {
        let Times { path, processor, link } = self.sum;
        let pace = processor.max(link).max(path / f64::from(depth));
        path.max(pace) + (segments - 1.0) * pace
    }

    pub fn add(&mut self, round: Round) {
        self.repeat(1.0, round);
    }

    pub fn repeat(&mut self, count: f64, round: Round) {
        self.delay(count, round);
        self.load(count, round);
    }

    /// Rounds on the critical path, whose work falls to ranks that are otherwise idle.
    pub fn delay(&mut self, count: f64, round: Round) {
        self.sum.path += count * self.times(round).path;
    }

    /// Work for the busiest rank and link that adds nothing to the critical path.
    pub fn load(&mut self, count: f64, round: Round) {
        let times = self.times(round);
        self.sum.processor += count * times.processor;
        self.sum.link += count * times.link;
    }

    /// Rounds in which data passes from each member to the next. Only some of its hops cross the network.
    pub fn chain(&mut self, hops: f64, round: Round) {
        let alone = Round { active: 1.0, ..round };
        self.delay(hops * round.far, Round { far: 1.0, ..alone });
        self.delay(hops * (1.0 - round.far), Round { far: 0.0, ..alone });
    }

    pub fn copy(&mut self, bytes: f64) {
        self.sum.path += bytes * self.machine.copy;
        self.sum.processor += bytes * self.machine.copy;
    }

    fn times(&self, round: Round) -> Times {
        let Round { sends, receives, bytes, far, active, same_bytes, reduces } = round;
        if sends == 0.0 {
            return Times::default();
        }
        let (machine, network) = (self.machine, self.machine.between);
        let staged = if same_bytes { (sends * (1.0 - far)).min(1.0) } else { sends * (1.0 - far) };
        let sending = sends * far * network.overhead + staged * machine.local_send(bytes, self.topology);
        let adding = if reduces { bytes * machine.reduce } else { 0.0 };
        let each = far * network.overhead + (1.0 - far) * machine.local_receive(bytes) + adding;
        let link = active * sends.max(receives) * far * network.occupancy(bytes);
        let latency = if far > 0.0 { network.latency } else { machine.within.latency };
        // Either the last message is late, or the receiver has a backlog from the first one on.
        let late = sending.max(link + far * network.overhead) + latency + each;
        let backlog = sending.max(sending / sends + latency) + receives * each;
        Times { path: late.max(backlog), processor: sending + receives * each, link }
    }
}
