//! The steps within a host that the hierarchical algorithms share.

use super::{bcast, reduce};
use crate::builder::{Blocks, NOTHING, PlanBuilder, Segment};
use crate::peers::{CELL_RADIX, Hierarchy, LANE_LIMIT, lane_count};
use crate::{Rank, Span, Topology};

/// The tiers for a segment whose vector, or each of whose blocks, has `bytes`.
pub fn of<'a>(segment: &Segment<'a>, bytes: usize) -> Hierarchy<'a> {
    let lanes = lane_count(segment.choice.algorithm, segment.topology, bytes);
    let root = segment.shape.collective.is_rooted().then_some(segment.shape.root);
    Hierarchy::new(segment.topology, segment.rank, root, lanes)
}

/// Sums each lane over the host. Returns where this rank's sum of each lane is, which only the lane's host leader uses.
pub fn reduce_up(
    plan: &mut PlanBuilder,
    tiers: &Hierarchy,
    input: impl Fn(u32) -> Span,
    sums: impl Fn(u32) -> Span,
) -> [Span; LANE_LIMIT as usize] {
    plan.round();
    for (lane, leader) in tiers.other_lanes() {
        plan.send(leader, input(lane));
    }
    let mut partials = [NOTHING; LANE_LIMIT as usize];
    for lane in tiers.led().map(|leader| leader.lane) {
        partials[lane as usize] = input(lane);
        if tiers.cell().size > 1 {
            plan.reduce(sums(lane), tiers.cell().sources(input(lane), plan.order()));
            partials[lane as usize] = sums(lane);
        }
    }
    for leader in tiers.led() {
        let ((cells, host_leader), partial) = (leader.cells(), &mut partials[leader.lane as usize]);
        *partial = reduce::climb(plan, cells, CELL_RADIX, host_leader, *partial, sums(leader.lane));
    }
    partials
}

/// Takes each lane from its host leader to all ranks of the host, except one that `has_it` already.
pub fn spread_down(
    plan: &mut PlanBuilder,
    tiers: &Hierarchy,
    data: impl Fn(u32) -> Span,
    has_it: Option<Rank>,
) {
    let cell = tiers.cell();
    plan.round();
    for leader in tiers.led() {
        let (cells, host_leader) = leader.cells();
        bcast::knomial(plan, cells, CELL_RADIX, host_leader, data(leader.lane));
    }
    // The bcast's last round stays open, so the other cells and this one are served together.
    for leader in tiers.led() {
        plan.send_all(cell.other_ranks().filter(|&rank| Some(rank) != has_it), data(leader.lane));
    }
    if Some(cell.rank(cell.me)) != has_it {
        for (lane, leader) in tiers.other_lanes() {
            plan.recv(leader, data(lane));
        }
    }
}

/// A row of blocks rearranged for the tiers: lane after lane, and within a lane in the order of positions.
/// So what a cell or a host has of a lane is one span.
#[derive(Clone, Copy)]
pub struct Lanes<'a> {
    topology: &'a Topology,
    area: Span,
    /// How each block is cut.
    columns: Blocks<'static>,
}

impl<'a> Lanes<'a> {
    /// Lanes in scratch, for blocks as long as `block`.
    pub fn new(plan: &mut PlanBuilder, tiers: &Hierarchy<'a>, block: Span) -> Self {
        let area = plan.scratch(tiers.topology.size() as usize * block.len);
        Self { topology: tiers.topology, area, columns: plan.split(Span { offset: 0, ..block }, tiers.lanes) }
    }

    /// Lanes for these blocks: the blocks themselves if they are arranged that way already.
    pub fn over(plan: &mut PlanBuilder, tiers: &Hierarchy<'a>, blocks: Blocks) -> Self {
        let lanes = Self::new(plan, tiers, blocks.of(0));
        let is_arranged = tiers.lanes == 1 && tiers.topology.is_consecutive() && blocks.is_packed();
        if is_arranged { Self { area: blocks.whole(), ..lanes } } else { lanes }
    }

    /// A lane, with a block for each position.
    pub fn of(self, lane: u32) -> Blocks<'static> {
        let (size, column) = (self.topology.size(), self.columns.range(lane..lane + 1));
        Blocks::even(self.area.part(size as usize * column.offset, 0), size, column.len)
    }

    /// A lane, with a block for each host.
    pub fn by_host(self, lane: u32) -> Blocks<'a> {
        Blocks::marked(self.of(lane).whole(), self.topology.host_starts(), self.columns.of(lane).len)
    }

    /// The part of a block that belongs to a lane.
    pub fn column(self, lane: u32, block: Span) -> Span {
        let column = self.columns.of(lane);
        block.part(column.offset, column.len)
    }

    /// A round that copies evenly spaced blocks into the lanes.
    pub fn fill(self, plan: &mut PlanBuilder, blocks: Blocks) {
        plan.round();
        self.for_each_run(blocks, |repeat, in_blocks, in_lanes| {
            _ = plan.copy_runs(repeat, in_blocks, in_lanes)
        });
    }

    /// A round that copies the lanes out to evenly spaced blocks.
    pub fn drain(self, plan: &mut PlanBuilder, blocks: Blocks) {
        plan.round();
        self.for_each_run(blocks, |repeat, in_blocks, in_lanes| {
            _ = plan.copy_runs(repeat, in_lanes, in_blocks)
        });
    }

    /// Visits each lane's columns, in runs of positions that hold consecutive ranks.
    fn for_each_run(self, blocks: Blocks, mut visit: impl FnMut(usize, (Span, usize), (Span, usize))) {
        let stride = blocks.stride().expect("the v-collectives have no hierarchical algorithms");
        for positions in self.topology.consecutive_runs() {
            let block = blocks.of(self.topology.rank_at(positions.start));
            for lane in 0..self.columns.count() {
                let in_lane = self.of(lane).of(positions.start);
                visit(positions.len(), (self.column(lane, block), stride), (in_lane, in_lane.len));
            }
        }
    }
}
