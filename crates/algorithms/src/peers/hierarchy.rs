//! The three tiers of a hierarchical algorithm: a cell, the cells of a host, and the hosts.
//!
//! The data is cut into **lanes**, and each lane has a **leader** of its own in every cell. In a cell with fewer ranks
//! than lanes, a rank leads several, one after the other. One of a lane's leaders on each host is its **host leader**,
//! which talks to the other hosts. The host leaders are spread over the host's cells. The root leads lane 0, and is the
//! host leader of every lane that it leads.

use std::ops::Range;

use super::Group;
use super::group::Numbering;
use crate::{Algorithm, Rank, Topology};

/// The radix of the tree over a host's cells.
pub(crate) const CELL_RADIX: u32 = 8;

/// More leaders than this gain little, since they share the host's network.
pub(crate) const LANE_LIMIT: u32 = 8;

/// The fewest bytes of a vector or block that are worth a lane.
const SHORTEST_LANE: usize = 64;

/// How many lanes an algorithm cuts a vector or a block of `bytes` into.
pub(crate) fn lane_count(algorithm: Algorithm, topology: &Topology, bytes: usize) -> u32 {
    let most = if algorithm == Algorithm::HierMulti { LANE_LIMIT.min(topology.median_cell()) } else { 1 };
    (bytes / SHORTEST_LANE).clamp(1, most as usize) as u32
}

/// One rank's place in the tiers.
#[derive(Clone, Copy)]
pub(crate) struct Hierarchy<'a> {
    pub topology: &'a Topology,
    pub lanes: u32,
    me: Place,
    /// Rank 0 in a call that has no root.
    root: Place,
    is_rooted: bool,
}

#[derive(Clone, Copy)]
struct Place {
    position: u32,
    cell: u32,
    host: u32,
}

/// A rank as the leader of one lane in its cell.
pub(crate) struct Leader<'a> {
    tiers: Hierarchy<'a>,
    pub lane: u32,
}

impl<'a> Hierarchy<'a> {
    pub fn new(topology: &'a Topology, rank: Rank, root: Option<Rank>, lanes: u32) -> Self {
        let place = |rank| Place {
            position: topology.position_of(rank),
            cell: topology.cell_of(rank),
            host: topology.host_of(rank),
        };
        Self { topology, lanes, me: place(rank), root: place(root.unwrap_or(0)), is_rooted: root.is_some() }
    }

    /// The ranks of this cell.
    pub fn cell(&self) -> Group<'a> {
        Group::new(Numbering::Positions(self.topology), self.cell_positions(), self.me.position)
    }

    pub fn cell_positions(&self) -> Range<u32> {
        run(self.topology.cell_starts(), self.me.cell)
    }

    /// The ranks of this host.
    pub fn host(&self) -> Group<'a> {
        let positions = run(self.topology.host_starts(), self.me.host);
        Group::new(Numbering::Positions(self.topology), positions, self.me.position)
    }

    /// The positions in some of this host's cells.
    pub fn positions(&self, cells: Range<u32>) -> Range<u32> {
        let starts = &self.topology.cell_starts()[self.topology.cells_of_host(self.me.host).start as usize..];
        starts[cells.start as usize] as u32..starts[cells.end as usize] as u32
    }

    /// The lanes that this rank leads. All ranks take theirs in this order, so none waits for another in a circle.
    pub fn led(&self) -> impl Iterator<Item = Leader<'a>> {
        (0..self.lanes).filter(|&lane| self.leads(self.me, lane)).map(|lane| Leader { tiers: *self, lane })
    }

    /// The lanes that other ranks of this cell lead, each with its leader.
    pub fn other_lanes(&self) -> impl Iterator<Item = (u32, Rank)> {
        let others = (0..self.lanes).filter(|&lane| !self.leads(self.me, lane));
        others.map(|lane| (lane, self.leader_in(self.me.cell, lane)))
    }

    /// The lanes that pass between the root and another rank of its host that is their host leader. On the root, each
    /// comes with that leader; on such a leader, with the root.
    pub fn root_links(&self) -> impl Iterator<Item = (u32, Rank)> {
        let [me, root] = [self.me, self.root].map(|place| self.topology.rank_at(place.position));
        (0..self.lanes).filter_map(move |lane| match self.host_leader(self.root.host, lane) {
            host_leader if host_leader == root => None,
            host_leader if me == root => Some((lane, host_leader)),
            host_leader => (me == host_leader).then_some((lane, root)),
        })
    }

    fn leads(&self, place: Place, lane: u32) -> bool {
        self.leading_position(place.cell, lane) == place.position
    }

    fn leader_in(&self, cell: u32, lane: u32) -> Rank {
        self.topology.rank_at(self.leading_position(cell, lane))
    }

    fn leading_position(&self, cell: u32, lane: u32) -> u32 {
        let positions = run(self.topology.cell_starts(), cell);
        let first = if cell == self.root.cell { self.root.position - positions.start } else { 0 };
        positions.start + (first + lane) % positions.len() as u32
    }

    fn host_leader(&self, host: u32, lane: u32) -> Rank {
        self.leader_in(self.host_leader_cell(host, lane), lane)
    }

    /// The cell of a lane's host leader. The lanes are spaced evenly over the host's cells. If a cell has too few ranks
    /// to give the lane a leader of its own, the largest cell is taken instead.
    fn host_leader_cell(&self, host: u32, lane: u32) -> u32 {
        if self.is_rooted && host == self.root.host && self.leads(self.root, lane) {
            return self.root.cell;
        }
        let (cells, size) =
            (self.topology.cells_of_host(host), |cell| run(self.topology.cell_starts(), cell).len());
        let first = if host == self.root.host { self.root.cell - cells.start } else { 0 };
        let count = cells.len() as u32;
        let cell = cells.start + (first + lane * count / self.lanes) % count;
        if size(cell) > lane as usize { cell } else { cells.max_by_key(|&cell| size(cell)).unwrap_or(cell) }
    }
}

impl Leader<'_> {
    /// The lane's leaders in this host's cells, and the index of the host leader among them.
    pub fn cells(&self) -> (Group<'_>, u32) {
        let Hierarchy { topology, me, .. } = self.tiers;
        let cells = topology.cells_of_host(me.host);
        let host_leader = self.tiers.host_leader_cell(me.host, self.lane) - cells.start;
        (Group::new(Numbering::CellLeaders(self), cells, me.cell), host_leader)
    }

    /// If this rank is the lane's host leader: those of all hosts, and the index of the one on the root's host.
    pub fn hosts(&self) -> Option<(Group<'_>, u32)> {
        let Hierarchy { topology, me, root, .. } = self.tiers;
        let hosts = Group::new(Numbering::HostLeaders(self), 0..topology.hosts(), me.host);
        (me.cell == self.tiers.host_leader_cell(me.host, self.lane)).then_some((hosts, root.host))
    }

    pub(super) fn cell_leader(&self, cell: u32) -> Rank {
        self.tiers.leader_in(cell, self.lane)
    }

    pub(super) fn host_leader(&self, host: u32) -> Rank {
        self.tiers.host_leader(host, self.lane)
    }
}

fn run(starts: &[usize], index: u32) -> Range<u32> {
    starts[index as usize] as u32..starts[index as usize + 1] as u32
}
