//! The three tiers of a hierarchical algorithm: a cell, the cells of a host, and the hosts.
//!
//! The data is cut into **lanes**, and each lane has a **leader** of its own in every cell. The leaders of a
//! host's first cell also speak for the host. The root always leads lane 0, and its cell speaks for its host.

use std::ops::Range;

use super::Group;
use super::group::Roster;
use crate::{Algorithm, Rank, Topology};

/// The radix of the tree over a host's cells.
pub(crate) const CELL_RADIX: u32 = 8;

/// More leaders than this gain little, since they share the host's network.
const LANE_LIMIT: u32 = 8;

/// The fewest bytes of a vector or block that are worth a lane.
const SHORTEST_LANE: usize = 64;

/// How many lanes an algorithm cuts a vector or a block of `bytes` into.
pub(crate) fn lane_count(algorithm: Algorithm, topology: &Topology, bytes: usize) -> u32 {
    let most = if algorithm == Algorithm::HierMulti { LANE_LIMIT.min(topology.smallest_cell()) } else { 1 };
    (bytes / SHORTEST_LANE).clamp(1, most as usize) as u32
}

/// One rank's place in the tiers.
pub(crate) struct Hierarchy<'a> {
    pub topology: &'a Topology,
    pub lanes: u32,
    /// The lane that this rank leads.
    pub lane: Option<u32>,
    me: Place,
    root: Place,
}

#[derive(Clone, Copy)]
struct Place {
    position: u32,
    cell: u32,
    host: u32,
}

impl<'a> Hierarchy<'a> {
    pub fn new(topology: &'a Topology, rank: Rank, root: Rank, lanes: u32) -> Self {
        let place = |rank| Place {
            position: topology.position_of(rank),
            cell: topology.cell_of(rank),
            host: topology.host_of(rank),
        };
        let mut tiers = Self { topology, lanes, lane: None, me: place(rank), root: place(root) };
        tiers.lane = (0..lanes).find(|&lane| tiers.leader(lane) == rank);
        tiers
    }

    /// The ranks of this cell.
    pub fn cell(&self) -> Group<'a> {
        Group::new(Roster::Positions(self.topology), self.cell_positions(), self.me.position)
    }

    pub fn cell_positions(&self) -> Range<u32> {
        run(self.topology.cell_starts(), self.me.cell)
    }

    /// The ranks of this host.
    pub fn host(&self) -> Group<'a> {
        let positions = run(self.topology.host_starts(), self.me.host);
        Group::new(Roster::Positions(self.topology), positions, self.me.position)
    }

    /// For a leader, its lane's leaders in this host's cells, and the index of the one that speaks for the host.
    pub fn cells(&self) -> (Group<'_>, u32) {
        let cells = self.topology.cells_of_host(self.me.host);
        let speaker = self.speaking_cell(self.me.host) - cells.start;
        (Group::new(Roster::CellLeaders(self), cells, self.me.cell), speaker)
    }

    /// The positions in some of this host's cells.
    pub fn positions(&self, cells: Range<u32>) -> Range<u32> {
        let starts = &self.topology.cell_starts()[self.topology.cells_of_host(self.me.host).start as usize..];
        starts[cells.start as usize] as u32..starts[cells.end as usize] as u32
    }

    /// For a leader that speaks for its host, its lane's speakers on all hosts, and the index of the root's.
    pub fn hosts(&self) -> Option<(Group<'_>, u32)> {
        let hosts = Group::new(Roster::HostLeaders(self), 0..self.topology.hosts(), self.me.host);
        (self.lane.is_some() && self.me.cell == self.speaking_cell(self.me.host))
            .then_some((hosts, self.root.host))
    }

    /// A lane's leader in this cell.
    pub fn leader(&self, lane: u32) -> Rank {
        self.leader_in(self.me.cell, lane)
    }

    /// The lanes that other ranks of this cell lead, each with its leader.
    pub fn other_lanes(&self) -> impl Iterator<Item = (u32, Rank)> {
        (0..self.lanes).filter(|&lane| Some(lane) != self.lane).map(|lane| (lane, self.leader(lane)))
    }

    pub fn shares_cell_with_root(&self) -> bool {
        self.me.cell == self.root.cell
    }

    pub(super) fn cell_leader(&self, cell: u32) -> Rank {
        self.leader_in(cell, self.lane.expect("only leaders talk to other cells"))
    }

    pub(super) fn host_leader(&self, host: u32) -> Rank {
        self.cell_leader(self.speaking_cell(host))
    }

    fn leader_in(&self, cell: u32, lane: u32) -> Rank {
        let positions = run(self.topology.cell_starts(), cell);
        let first = if cell == self.root.cell { self.root.position - positions.start } else { 0 };
        self.topology.rank_at(positions.start + (first + lane) % positions.len() as u32)
    }

    fn speaking_cell(&self, host: u32) -> u32 {
        if host == self.root.host { self.root.cell } else { self.topology.cells_of_host(host).start }
    }
}

fn run(starts: &[usize], index: u32) -> Range<u32> {
    starts[index as usize] as u32..starts[index as usize + 1] as u32
}
