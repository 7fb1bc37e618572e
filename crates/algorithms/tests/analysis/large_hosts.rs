//! Hierarchies on made-up hosts with many cache domains, or with very unequal ones.

use std::collections::BTreeSet;

use allhands_algorithms::Collective::{self, *};
use allhands_algorithms::{Rank, Shape, TeamCall, Topology};

use crate::proofs::prove;
use crate::{choose, shape};

const WITH_LANES: [Collective; 5] = [Allgather, Allreduce, Bcast, Reduce, ReduceScatter];

/// Hosts with domains of these sizes, and each rank's domain.
fn placed(hosts: &[&[usize]]) -> (Topology, Vec<u32>) {
    let domains = (0..).zip(hosts).flat_map(|(host, sizes)| sizes.iter().map(move |&size| (host, size)));
    let places =
        (0..).zip(domains).flat_map(|(domain, (host, size))| std::iter::repeat_n((host, domain), size));
    let (hosts, domains): (Vec<_>, Vec<_>) = places.unzip();
    (Topology::with_groups(&hosts, &domains), domains)
}

/// The ranks of a host that exchange data with other hosts under `hier_multi`.
fn host_leaders(call: Shape, topology: &Topology, host: u32) -> BTreeSet<Rank> {
    let (_, schedules) = TeamCall::new(call, topology).build(choose("@hier_multi", &call, topology));
    let links = (0..).zip(&schedules).flat_map(|(rank, schedule)| {
        schedule.stages.iter().flat_map(|stage| &stage.plan.links).map(move |link| [rank, link.rank])
    });
    let crossing = links.filter(|&[from, to]| topology.host_of(from) != topology.host_of(to));
    crossing.flatten().filter(|&rank| topology.host_of(rank) == host).collect()
}

#[test]
fn a_host_of_256_ranks_in_16_domains_has_each_host_leader_in_another_domain() {
    let (topology, domains) = placed(&[&[16; 16], &[16; 16]]);
    for collective in WITH_LANES {
        let call = Shape { root: if collective.is_rooted() { 250 } else { 0 }, ..shape(collective, 4096) };
        for host in 0..2 {
            let host_leaders = host_leaders(call, &topology, host);
            let used: BTreeSet<_> = host_leaders.iter().map(|&rank| domains[rank as usize] / 2).collect();
            assert_eq!((host_leaders.len(), used.len()), (8, 8), "{collective:?}: {host_leaders:?}");
        }
    }
}

#[test]
fn a_rank_that_is_alone_in_its_domain_or_on_its_host_leaves_the_others_all_lanes() {
    let cases: [(&[&[usize]], _); 3] =
        [(&[&[16, 1], &[16]], [8, 8]), (&[&[1, 8, 8], &[8, 8]], [8, 8]), (&[&[16], &[1], &[16]], [8, 1])];
    for (hosts, expected) in cases {
        for collective in [Allgather, Allreduce, ReduceScatter] {
            let (call, (topology, _)) = (shape(collective, 4096), placed(hosts));
            let counts = [0, 1].map(|host| host_leaders(call, &topology, host).len());
            assert_eq!(counts, expected, "{collective:?} on {hosts:?}");
        }
    }
}

#[test]
fn ranks_that_lead_several_lanes_are_correct_for_every_root() {
    let (topology, _) = placed(&[&[1, 8, 3], &[1], &[9, 2, 8], &[8]]);
    for collective in WITH_LANES {
        for root in 0..if collective.is_rooted() { topology.size() } else { 1 } {
            let call = shape(collective, 1000);
            let call = Shape { root, in_place: call.in_place || root % 2 == 1, ..call };
            prove(call, &topology, choose("@hier_multi", &call, &topology), Some(root.into()));
        }
    }
}
