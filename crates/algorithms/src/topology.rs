//! Where the ranks of a team run.
//!
//! Ranks are sorted by host and then by domain; a rank's place in that order is its **position**. Each domain
//! is cut into **cells**, which are small enough for every member to talk to every other.

use std::ops::Range;

use hashbrown::HashMap;

use crate::{Machine, Rank};

/// The most ranks in a cell, which bounds the fan-in within a host.
pub(crate) const CELL_LIMIT: u32 = 16;

/// The placement of a team, and what its ranks agree on about their hosts.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Topology {
    /// The rank at each position. Empty when the two are equal.
    ranks: Vec<Rank>,
    /// The inverse of `ranks`.
    positions: Vec<u32>,
    /// Each cell's first position, and then the size.
    cell_starts: Vec<usize>,
    /// Each host's first position, and then the size.
    host_starts: Vec<usize>,
    /// Each host's first cell, and then the number of cells.
    host_cells: Vec<u32>,
    /// How many cells there are of each size.
    cell_sizes: [u32; CELL_LIMIT as usize + 1],
    smallest_host: u32,
    largest_host: u32,
    oversubscribed: bool,
    single_copy: bool,
    link_speed: Option<u32>,
}

impl Topology {
    /// Places rank `r` on the host labelled `hosts[r]`. Ranks with equal labels share memory.
    pub fn new(hosts: &[u32]) -> Self {
        Self::with_groups(hosts, hosts)
    }

    /// Like [`new`](Self::new), with a label for each rank's cache or NUMA domain within its host.
    ///
    /// # Panics
    /// If the slices differ in length.
    pub fn with_groups(hosts: &[u32], domains: &[u32]) -> Self {
        assert_eq!(hosts.len(), domains.len(), "every rank needs a host and a domain");
        // Hosts and domains go by their lowest rank, so that the labels' values do not matter.
        let (mut host_names, mut domain_names) = (HashMap::new(), HashMap::new());
        let mut places: Vec<(Rank, Rank, Rank)> = (0..)
            .zip(hosts.iter().zip(domains))
            .map(|(rank, (host, domain))| {
                let first_of_host = *host_names.entry(host).or_insert(rank);
                (first_of_host, *domain_names.entry((host, domain)).or_insert(rank), rank)
            })
            .collect();
        places.sort_unstable();

        let mut topology = Self::empty();
        for host in places.chunk_by(|a, b| a.0 == b.0) {
            topology.push_host(host.chunk_by(|a, b| a.1 == b.1).map(|domain| domain.len() as u32));
        }
        if !places.is_sorted_by_key(|place| place.2) {
            topology.ranks = places.iter().map(|place| place.2).collect();
            topology.positions = vec![0; places.len()];
            for (position, &rank) in (0..).zip(&topology.ranks) {
                topology.positions[rank as usize] = position;
            }
        }
        topology
    }

    /// Fills one host after another with `per_host` consecutive ranks (at least one).
    pub fn uniform(ranks: u32, per_host: u32) -> Self {
        let per_host = per_host.max(1);
        let mut topology = Self::empty();
        for first in (0..ranks).step_by(per_host as usize) {
            topology.push_host([per_host.min(ranks - first)]);
        }
        topology
    }

    /// Says whether ranks outnumber cores, so that fewer rounds matter most.
    #[must_use]
    pub fn oversubscribed(self, oversubscribed: bool) -> Self {
        Self { oversubscribed, ..self }
    }

    /// Says whether large messages within a host move by one cross-process copy.
    #[must_use]
    pub fn single_copy(self, single_copy: bool) -> Self {
        Self { single_copy, ..self }
    }

    /// Says that hosts are joined by Ethernet links of so many Mbit/s, as opposed to RDMA or loopback.
    #[must_use]
    pub fn link_speed(self, link_speed: Option<u32>) -> Self {
        Self { link_speed, ..self }
    }

    /// The costs that selection assumes.
    pub fn machine(&self) -> Machine {
        self.link_speed.map_or_else(Machine::default, Machine::ethernet)
    }

    pub(crate) fn is_ethernet(&self) -> bool {
        self.link_speed.is_some()
    }

    /// Whether an Ethernet link takes longer to carry this many bytes than a message takes to cross it.
    pub(crate) fn is_bound_by_link(&self, bytes: usize) -> bool {
        let link = self.machine().between;
        self.is_ethernet() && link.occupancy(bytes as f64) > link.latency + 2.0 * link.overhead
    }

    /// The number of ranks.
    pub fn size(&self) -> u32 {
        self.host_starts[self.host_starts.len() - 1] as u32
    }

    /// The number of hosts.
    pub fn hosts(&self) -> u32 {
        self.host_starts.len() as u32 - 1
    }

    /// The index of a rank's host. Hosts are numbered in the order of their lowest ranks.
    pub fn host_of(&self, rank: Rank) -> u32 {
        containing(&self.host_starts, self.position_of(rank))
    }

    /// What [`oversubscribed`](Self::oversubscribed) set.
    pub fn is_oversubscribed(&self) -> bool {
        self.oversubscribed
    }

    /// What [`single_copy`](Self::single_copy) set.
    pub fn has_single_copy(&self) -> bool {
        self.single_copy
    }

    /// Whether every host and domain holds consecutive ranks.
    pub(crate) fn is_consecutive(&self) -> bool {
        self.ranks.is_empty()
    }

    /// All positions, in the longest runs that hold consecutive ranks.
    pub(crate) fn consecutive_runs(&self) -> impl Iterator<Item = Range<u32>> {
        let lengths = self.ranks.chunk_by(|a, b| a + 1 == *b).map(|run| run.len() as u32);
        lengths.chain(self.is_consecutive().then(|| self.size())).scan(0, |end, length| {
            *end += length;
            Some(*end - length..*end)
        })
    }

    pub(crate) fn rank_at(&self, position: u32) -> Rank {
        self.ranks.get(position as usize).copied().unwrap_or(position)
    }

    pub(crate) fn position_of(&self, rank: Rank) -> u32 {
        self.positions.get(rank as usize).copied().unwrap_or(rank)
    }

    pub(crate) fn cell_of(&self, rank: Rank) -> u32 {
        containing(&self.cell_starts, self.position_of(rank))
    }

    pub(crate) fn cells_of_host(&self, host: u32) -> Range<u32> {
        self.host_cells[host as usize]..self.host_cells[host as usize + 1]
    }

    pub(crate) fn cell_starts(&self) -> &[usize] {
        &self.cell_starts
    }

    pub(crate) fn host_starts(&self) -> &[usize] {
        &self.host_starts
    }

    /// The largest size that at least half of the cells have.
    pub(crate) fn median_cell(&self) -> u32 {
        let (cells, mut counted) = (self.cell_starts.len() as u32 - 1, 0);
        let is_enough = |&size: &u32| {
            counted += self.cell_sizes[size as usize];
            2 * counted >= cells
        };
        (1..=CELL_LIMIT).rev().find(is_enough).unwrap_or(1)
    }

    pub(crate) fn smallest_host(&self) -> u32 {
        self.smallest_host
    }

    pub(crate) fn largest_host(&self) -> u32 {
        self.largest_host
    }

    fn empty() -> Self {
        Self {
            ranks: Vec::new(),
            positions: Vec::new(),
            cell_starts: vec![0],
            host_starts: vec![0],
            host_cells: vec![0],
            cell_sizes: Default::default(),
            smallest_host: u32::MAX,
            largest_host: 1,
            oversubscribed: false,
            single_copy: false,
            link_speed: None,
        }
    }

    /// Appends a host, given the sizes of its domains.
    fn push_host(&mut self, domains: impl IntoIterator<Item = u32>) {
        let start = self.size();
        let mut end = start;
        for size in domains {
            let cells = size.div_ceil(CELL_LIMIT);
            for cell in 0..cells {
                let len = size / cells + u32::from(cell < size % cells);
                end += len;
                self.cell_sizes[len as usize] += 1;
                self.cell_starts.push(end as usize);
            }
        }
        self.host_starts.push(end as usize);
        self.host_cells.push(self.cell_starts.len() as u32 - 1);
        self.smallest_host = self.smallest_host.min(end - start);
        self.largest_host = self.largest_host.max(end - start);
    }
}

/// The index of the run that holds `position`.
fn containing(starts: &[usize], position: u32) -> u32 {
    starts.partition_point(|&start| start <= position as usize) as u32 - 1
}
