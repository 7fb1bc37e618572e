//! The rounds of each algorithm, as traffic. Each formula takes logarithmic time at most.

use super::tally::{Members, Tally};
use crate::Algorithm::*;
use crate::Collective::*;
use crate::collectives::hybrid;
use crate::peers::{CELL_RADIX, Skips, lane_count, powers, virtual_size};
use crate::topology::CELL_LIMIT;
use crate::{Choice, Collective, LABEL};

/// Tallies one segment, of `width` bytes of the vector or of each block.
pub fn segment(tally: &mut Tally, collective: Collective, choice: Choice, width: usize) {
    let topology = tally.topology;
    let (n, per_host) = (topology.size(), topology.largest_host());
    let team = Members { size: n, per_host, lanes: 1, is_consecutive: topology.is_consecutive() };
    let (k, peers, far) = (if choice.radix == 0 { n } else { choice.radix }, n - 1, team.far());
    // The vector or one block; one rank's share of the vector; all blocks.
    let (m, share, all) = (width as f64, width as f64 / f64::from(n), width as f64 * f64::from(n));
    match (collective, choice.algorithm) {
        (_, Hier | HierMulti) => hierarchy(tally, collective, choice, width),

        (Allreduce | Scan | Exscan, Flat) => tally.add(team.exchange(peers, m, far).shared().reducing(true)),
        (Allreduce, FlatSra) => {
            tally.add(team.exchange(peers, share, far).reducing(true));
            tally.add(team.exchange(peers, share, far).shared());
        }
        (Allreduce, Knomial) => butterfly(tally, team, k, m),
        (Allreduce, SraKnomial) => {
            halving(tally, team, k, m, true);
            halving(tally, team, k, m, false);
        }
        (Allreduce, Ring) => [true, false].into_iter().for_each(|reduces| ring(tally, team, share, reduces)),
        (Allreduce, Circulant) => [true, false].into_iter().for_each(|up| circulant(tally, team, share, up)),
        (Allreduce, _) => [true, false].into_iter().for_each(|up| double_tree(tally, team, m, up)),

        (Bcast | Fanout, Flat | Knomial) => tree(tally, team, k, Flow::Bcast, m),
        (Bcast, SagKnomial) => scatter_allgather(tally, team, k, m, false),
        (Bcast, Circulant) => pipeline(tally, team, m, choice.pipeline_blocks(width)),
        (Reduce, Flat | Knomial) => tree(tally, team, k, Flow::Reduce, m),
        (Reduce, FlatSra) => scatter_allgather(tally, team, n, m, true),
        (Reduce, Srg) => scatter_allgather(tally, team, k, m, true),
        (Bcast | Fanout | Reduce, _) => double_tree(tally, team, m, collective == Reduce),

        (Gather | Gatherv | Fanin, Knomial) => tree(tally, team, k, Flow::Gather, m),
        (Gather | Gatherv | Fanin, _) => tally.add(team.fan_in(peers, m, far)),
        (Scatter | Scatterv, Knomial) => tree(tally, team, k, Flow::Scatter, m),
        (Scatter | Scatterv, _) => tally.add(team.fan_out(peers, m, far)),

        (Scan | Exscan, Linear) => {
            let hop = team.exchange(1, m, team.far_at(1.0)).reducing(true);
            tally.chain(f64::from(peers), hop);
            tally.load(1.0, hop);
        }
        (Scan | Exscan, _) => {
            tally.add(team.exchange(u32::from(collective == Exscan), m, team.far_at(1.0)));
            for (peers, far, _) in spreading(team, k) {
                tally.add(team.exchange(peers, m, far).shared().reducing(true));
            }
        }

        (Barrier, Knomial) => butterfly(tally, team, k, 0.0),
        (Barrier, _) => dissemination(tally, team, k),

        (Alltoall | Alltoallv, Bruck) => bruck(tally, team, k, all),
        (_, Hybrid) => {
            let longest = hybrid::longest_small_block(topology);
            bruck(tally, team, k, (longest + LABEL) as f64 * f64::from(n));
            if width > longest {
                batches(tally, team, hybrid::LARGE_RADIX, m);
            }
        }
        (Alltoall | Alltoallv, _) | (Allgather, Linear | Batched) => batches(tally, team, k, m),

        (Allgather | Allgatherv, Flat) => tally.add(team.exchange(peers, m, far).shared()),
        (Allgather, Neighbor) => {
            // The ranks at a host's edge wait for the network every other round, and hold up the rest.
            let (rounds, far) = (f64::from(n.div_ceil(2) + n % 2), team.far_at(1.0));
            tally.chain(rounds, team.exchange(1, 2.0 * m, far.max(far.ceil() / 2.0)));
            tally.load(rounds, team.exchange(1, 2.0 * m, far));
        }
        (Allgather, Sparbit) => {
            for distance in powers(2, n) {
                let messages = (n - distance).div_ceil(2 * distance);
                tally.add(team.exchange(messages, m, team.far_at(f64::from(distance))));
            }
        }
        (Allgather, Bruck) => {
            tally.copy(all);
            for (peers, far, run) in spreading(team, k) {
                let blocks = f64::from((n - run).min(peers * run)) / f64::from(peers);
                tally.add(team.exchange(peers, m * blocks, far));
            }
        }
        (ReduceScatter | ReduceScatterv, Flat) => tally.add(team.exchange(peers, m, far).reducing(true)),
        (_, Ring) => ring(tally, team, m, collective.is_reduction()),
        (Allgather | Allgatherv | ReduceScatter | ReduceScatterv, algorithm) => {
            tally.copy(if collective.is_vector() || choice.segment != 0 { all } else { 0.0 });
            match (algorithm, collective.is_reduction()) {
                (Circulant, reduces) => circulant(tally, team, m, reduces),
                (_, false) => doubling(tally, team, k, m),
                (_, true) => {
                    halving(tally, team, k, all, true);
                    tally.add(team.exchange(1, m, far));
                }
            }
        }
    }
}

/// Each level of a tree or butterfly: how many meet, how far apart, and the share of them on other hosts.
fn levels(members: Members, size: u32, radix: u32) -> impl Iterator<Item = (u32, u32, f64)> {
    powers(radix, size).map(move |distance| {
        let count = radix.min(size.div_ceil(distance));
        (
            count,
            distance,
            if count == members.size { members.far() } else { members.far_among(count, distance) },
        )
    })
}

/// Each round at distances that grow by the radix: its peers, their share on other hosts, and the nearest.
fn spreading(members: Members, radix: u32) -> impl Iterator<Item = (u32, f64, u32)> {
    levels(members, members.size, radix).map(move |(count, distance, _)| {
        let far = members.far_at(f64::from(distance) * f64::from(count) / 2.0);
        (count - 1, if count == members.size { members.far() } else { far }, distance)
    })
}

/// Adds the round between a butterfly's extra ranks and their proxies, if it has any. Returns the butterfly's levels.
fn extra_round(
    tally: &mut Tally,
    members: Members,
    radix: u32,
    bytes: f64,
    reduces: bool,
) -> impl Iterator<Item = (u32, u32, f64)> + use<> {
    let vsize = virtual_size(members.size, radix);
    if vsize < members.size {
        tally.add(members.fan_in(1, bytes, members.far_among(2, 1)).reducing(reduces));
    }
    levels(members, vsize, radix)
}

fn butterfly(tally: &mut Tally, members: Members, radix: u32, bytes: f64) {
    for (count, _, far) in extra_round(tally, members, radix, bytes, true) {
        tally.add(members.exchange(count - 1, bytes, far).shared().reducing(true));
    }
    _ = extra_round(tally, members, radix, bytes, false);
}

/// The k-nomial reduce-scatter of a vector, or the allgather that undoes it.
fn halving(tally: &mut Tally, members: Members, radix: u32, bytes: f64, reduces: bool) {
    for (count, distance, far) in extra_round(tally, members, radix, bytes, reduces) {
        let round = members.exchange(count - 1, bytes / f64::from(count * distance), far);
        tally.add(if reduces { round.reducing(true) } else { round.shared() });
    }
}

/// The k-nomial allgather of blocks.
fn doubling(tally: &mut Tally, members: Members, radix: u32, block: f64) {
    let per_vrank = block * f64::from(members.size) / f64::from(virtual_size(members.size, radix));
    for (count, distance, far) in extra_round(tally, members, radix, block, false) {
        tally.add(members.exchange(count - 1, per_vrank * f64::from(distance), far).shared());
    }
    _ = extra_round(tally, members, radix, block * f64::from(members.size), false);
}

/// A scatter and an allgather or, if it `reduces`, a reduce-scatter and a gather.
fn scatter_allgather(tally: &mut Tally, members: Members, radix: u32, bytes: f64, reduces: bool) {
    halving(tally, members, radix, bytes, reduces);
    for (count, distance, far) in levels(members, virtual_size(members.size, radix), radix) {
        // Beside the root, all vranks within `distance` of it have a share to move.
        let members = Members { lanes: members.lanes * distance.min(members.per_host), ..members };
        let fan = if reduces { Members::fan_in } else { Members::fan_out };
        tally.add(fan(members, count - 1, bytes / f64::from(count * distance), far));
    }
}

fn dissemination(tally: &mut Tally, members: Members, radix: u32) {
    for (peers, far, _) in spreading(members, radix) {
        tally.add(members.exchange(peers, 0.0, far).shared());
    }
}

fn batches(tally: &mut Tally, members: Members, radix: u32, bytes: f64) {
    let peers = members.size - 1;
    let batch = peers.min(radix - 1).max(1);
    tally.repeat(f64::from(peers / batch), members.exchange(batch, bytes, members.far()));
    tally.add(members.exchange(peers % batch, bytes, members.far()));
}

/// Bruck's alltoall of so many bytes in all.
fn bruck(tally: &mut Tally, members: Members, radix: u32, all: f64) {
    tally.copy(2.0 * all);
    for (peers, far, _) in spreading(members, radix) {
        tally.copy(2.0 * all * f64::from(peers) / f64::from(peers + 1));
        tally.add(members.exchange(peers, all / f64::from(peers + 1), far));
    }
}

fn ring(tally: &mut Tally, members: Members, block: f64, reduces: bool) {
    let (hops, hop) =
        (f64::from(members.size - 1), members.exchange(1, block, members.far_at(1.0)).reducing(reduces));
    tally.chain(hops, hop);
    tally.load(hops, hop);
}

fn circulant(tally: &mut Tally, members: Members, block: f64, reduces: bool) {
    for (skip, count) in Skips::new(members.size).iter() {
        tally.add(
            members.exchange(1, block * f64::from(count), members.far_at(f64::from(skip))).reducing(reduces),
        );
    }
}

/// The circulant bcast.
fn pipeline(tally: &mut Tally, members: Members, bytes: f64, blocks: u32) {
    let (skips, blocks) = (Skips::new(members.size), f64::from(blocks));
    for (skip, _) in skips.iter() {
        let (block, far) = (bytes / blocks, members.far_at(f64::from(skip)));
        // The first block doubles its holders in each round, so ever more of them share a link.
        let holders =
            (u64::from(members.per_host) * u64::from(skip)).div_ceil(u64::from(members.size)) as u32;
        tally.add(Members { lanes: holders, ..members }.fan_out(1, block, far));
        tally.repeat((blocks - 1.0) / skips.rounds() as f64, members.exchange(1, block, far));
    }
}

fn double_tree(tally: &mut Tally, members: Members, bytes: f64, reduces: bool) {
    let fan = if reduces { Members::fan_in } else { Members::fan_out };
    for distance in powers(2, members.size) {
        tally.delay(1.0, fan(members, 2, bytes / 2.0, members.far_at(f64::from(distance))).reducing(reduces));
    }
    // Of each tree, about one edge at each height leaves a host.
    let far = members.far_at(f64::from(2 + members.per_host.ilog2()) / 2.0);
    tally.load(1.0, members.exchange(2, bytes / 2.0, far).reducing(reduces));
}

#[derive(Clone, Copy)]
enum Flow {
    Bcast,
    Reduce,
    Gather,
    Scatter,
}

fn tree(tally: &mut Tally, members: Members, radix: u32, flow: Flow, bytes: f64) {
    for (count, distance, far) in levels(members, members.size, radix) {
        let blocks = f64::from((members.size - distance).min((count - 1) * distance)) / f64::from(count - 1);
        match flow {
            Flow::Bcast => {
                tally.delay(1.0, members.fan_out(count - 1, bytes, far).shared());
                tally.load(far, members.fan_out(count - 1, bytes, 1.0));
                // One staging serves the children of all levels.
                tally.load(f64::from(distance == 1 && far < 1.0), members.fan_out(1, bytes, 0.0));
            }
            Flow::Reduce => tally.add(members.fan_in(count - 1, bytes, far).reducing(true)),
            Flow::Gather => tally.add(members.fan_in(count - 1, bytes * blocks, far)),
            Flow::Scatter => tally.add(members.fan_out(count - 1, bytes * blocks, far)),
        }
    }
}

fn hierarchy(tally: &mut Tally, collective: Collective, choice: Choice, width: usize) {
    let topology = tally.topology;
    let (per_host, lanes) = (topology.largest_host(), lane_count(choice.algorithm, topology, width));
    let cells = Members::local(per_host.div_ceil(CELL_LIMIT));
    let cell = Members::local(per_host.div_ceil(cells.size));
    // A host with fewer ranks than lanes takes them in turns, and all other hosts wait for it.
    let turns = lanes.div_ceil(topology.smallest_host());
    let hosts =
        Members { size: topology.hosts(), per_host: 1, lanes: lanes.div_ceil(turns), is_consecutive: true };
    let (k, is_multi) = (choice.radix, choice.algorithm == HierMulti);
    // One lane of the vector or of one block; of a host's blocks; of all blocks.
    let lane = width as f64 / f64::from(lanes);
    let (host, all) = (lane * f64::from(per_host), lane * f64::from(topology.size()));

    let up = |tally: &mut Tally, flow: Flow, bytes: f64| {
        tally.repeat(f64::from(lanes - 1) / 2.0, cell.fan_out(1, bytes, 0.0));
        tree(tally, cell, CELL_LIMIT, flow, bytes);
        let per_cell = if matches!(flow, Flow::Reduce) { bytes } else { bytes * f64::from(cell.size) };
        tree(tally, cells, CELL_RADIX, flow, per_cell);
    };
    let down = |tally: &mut Tally, bytes: f64| {
        tree(tally, cells, CELL_RADIX, Flow::Bcast, bytes);
        tally.add(cell.fan_in(lanes.min(cell.size - 1), bytes, 0.0));
    };
    match collective {
        Allreduce => {
            up(tally, Flow::Reduce, lane);
            if is_multi {
                for _ in 0..turns {
                    circulant(tally, hosts, lane / f64::from(hosts.size), true);
                    circulant(tally, hosts, lane / f64::from(hosts.size), false);
                }
            } else {
                butterfly(tally, hosts, k, lane);
            }
            down(tally, lane);
        }
        Bcast | Reduce => {
            let (reduces, flow) =
                if collective == Reduce { (true, Flow::Reduce) } else { (false, Flow::Bcast) };
            if reduces {
                up(tally, flow, lane)
            } else {
                down(tally, lane)
            }
            tally.add(cell.fan_out(lanes - 1, lane, 0.0));
            if is_multi {
                (0..turns).for_each(|_| scatter_allgather(tally, hosts, k, lane, reduces))
            } else {
                tree(tally, hosts, k, flow, lane)
            }
        }
        Allgather => {
            up(tally, Flow::Gather, lane);
            if is_multi {
                (0..turns).for_each(|_| circulant(tally, hosts, host, false))
            } else {
                doubling(tally, hosts, k, host)
            }
            down(tally, all);
            let is_arranged = lanes == 1 && topology.is_consecutive() && choice.segment == 0;
            tally.copy(if is_arranged { 0.0 } else { all * f64::from(lanes) });
        }
        ReduceScatter => {
            tally.copy(all * f64::from(lanes));
            up(tally, Flow::Reduce, all);
            (0..turns).for_each(|_| circulant(tally, hosts, host, true));
            up(tally, Flow::Scatter, lane);
        }
        Alltoall => {
            tally.add(cell.fan_in(per_host - 1, all, 0.0));
            tally.copy(2.0 * all * f64::from(per_host + 1));
            batches(tally, hosts, k, host * f64::from(per_host));
            tally.add(cell.fan_out(per_host - 1, all, 0.0));
        }
        _ => {
            up(tally, Flow::Gather, 0.0);
            dissemination(tally, hosts, k);
            down(tally, 0.0);
        }
    }
}
