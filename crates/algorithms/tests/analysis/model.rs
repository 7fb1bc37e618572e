//! The simulator against figures worked out on paper, and the estimates against the simulator.

use allhands_algorithms::Collective::{self, *};
use allhands_algorithms::{
    LogGp, Machine, TeamCall, Topology, Tuning, candidates, draw, estimate, explain, simulate,
};
use rayon::prelude::*;

use crate::{choose, shape};

const ROUND_FIGURES: Machine = Machine {
    within: LogGp { latency: 10.0, overhead: 3.0, gap: 0.0, per_byte: 0.5 },
    between: LogGp { latency: 1000.0, overhead: 100.0, gap: 20.0, per_byte: 1.0 },
    copy: 0.0,
    reduce: 0.25,
};

fn time(collective: Collective, bytes: usize, rules: &str, topology: Topology) -> f64 {
    let call = shape(collective, bytes);
    simulate(&TeamCall::new(call, &topology), choose(rules, &call, &topology), &ROUND_FIGURES).time
}

#[test]
fn one_message_takes_two_overheads_its_latency_and_its_bytes() {
    assert_eq!(time(Bcast, 400, "@flat", Topology::uniform(2, 1)), 100.0 + 1000.0 + 400.0 + 100.0);
    assert_eq!(time(Bcast, 400, "@flat", Topology::uniform(9, 9)), 203.0 + 10.0 + 203.0);
    let single_copy = Topology::uniform(2, 2).single_copy(true);
    assert_eq!(time(Bcast, 100_000, "@flat", single_copy), 3.0 + 10.0 + 50_003.0);
}

#[test]
fn rounds_add_up() {
    let hop = 100.0 + 1000.0 + 400.0 + 100.0;
    assert_eq!(time(Allgather, 400, "@ring", Topology::uniform(7, 1)), 6.0 * hop);
    assert_eq!(time(Allreduce, 400, "@knomial:radix=2", Topology::uniform(1024, 1)), 10.0 * (hop + 100.0));
}

#[test]
fn messages_queue_for_the_links_of_their_hosts() {
    let three_in_a_row = 100.0 + 1000.0 + 3.0 * 4000.0 + 100.0;
    assert_eq!(time(Scatter, 4000, "@flat", Topology::uniform(4, 1)), three_in_a_row);
    assert_eq!(time(Gather, 4000, "@flat", Topology::uniform(4, 1)), three_in_a_row);
    // Two ranks on each host have four messages for one link.
    assert!(time(Alltoall, 40_000, "@flat", Topology::uniform(4, 2)) > 4.0 * 40_000.0);
}

#[test]
fn segments_overlap() {
    let whole = time(Scan, 1 << 18, "@linear:segment=inf:depth=1", Topology::uniform(16, 1));
    assert!(time(Scan, 1 << 18, "@linear:segment=8k:depth=4", Topology::uniform(16, 1)) < whole / 5.0);
}

#[test]
fn estimates_are_near_the_simulator_and_choose_well() {
    let topologies = [Topology::uniform(37, 1), Topology::uniform(64, 8), Topology::uniform(120, 24)];
    let cases = Collective::ALL.into_iter().flat_map(|collective| {
        let is_vector = matches!(collective, Allreduce | Bcast | Reduce | Scan | Exscan);
        let sizes: &[usize] = match collective {
            Barrier | Fanin | Fanout => &[0],
            // Selection assumes this length.
            _ if collective.is_vector() => &[1 << 10],
            _ if is_vector => &[8, 16 << 10, 4 << 20],
            _ => &[8, 16 << 10],
        };
        topologies
            .iter()
            .flat_map(move |topology| sizes.iter().map(move |&bytes| (shape(collective, bytes), topology)))
    });
    let machine = Machine::default();
    cases.par_bridge().for_each(|(call, topology)| {
        let simulated = |choice| simulate(&TeamCall::new(call, topology), choice, &machine).time;
        let case = format!("{:?} of {} on {} ranks", call.collective, call.bytes, topology.size());
        let mut best = f64::INFINITY;
        for choice in candidates(&call, topology) {
            let time = simulated(choice);
            let ratio = estimate(&call, topology, choice, &machine) / time;
            assert!(
                (0.4..2.5).contains(&ratio),
                "{case}: the estimate for {choice} is {ratio:.2} of the simulation"
            );
            // Selection rules these out at this size.
            if !matches!((call.collective, choice.name()), (_, "flat" | "flat_sra") | (Allgather, "linear")) {
                best = best.min(time);
            }
        }
        let chosen = choose("", &call, topology);
        let regret = simulated(chosen) / best;
        assert!(regret < 1.4, "{case}: {chosen} takes {regret:.2} times the best");
    });
}

#[test]
fn a_cluster_gets_a_hierarchical_allreduce_and_an_explanation() {
    let topology = Topology::uniform(6000, 48);
    let call = TeamCall::new(shape(Allreduce, 1 << 20), &topology);
    let explanation = explain(&call, &Tuning::default(), &Machine::default(), 300_000).unwrap();
    assert_eq!(explanation.choice.name(), "hier_multi");
    assert_eq!(explanation.candidates.len(), Allreduce.algorithms().len());
    let named =
        |name| explanation.candidates.iter().find(|candidate| candidate.choice.name() == name).unwrap();
    // Each of the 125 hosts sends all but its own share, twice.
    assert_eq!(named("hier_multi").simulation.unwrap().network_bytes, 2 * 124 * (1 << 20));
    assert_eq!((named("ring").simulation, named("ring").busiest.rounds), (None, 2 * 5999));
}

#[test]
fn a_drawing_has_an_arrow_for_each_message() {
    let topology = Topology::new(&[0, 1, 1, 0, 2]);
    for collective in Collective::ALL {
        // A drawing shows one segment, and the hybrid alltoallv sends larger blocks in a second one.
        let bytes = if collective == Alltoallv { 64 } else { 512 };
        let call = TeamCall::new(shape(collective, bytes), &topology);
        for choice in candidates(&call.shape, &topology) {
            let arrows = draw(&call, choice).unwrap().matches(r#"class="message""#).count();
            assert_eq!(arrows, simulate(&call, choice, &ROUND_FIGURES).messages, "{collective:?} {choice}");
        }
    }
    let (call, large) = (shape(Barrier, 0), Topology::uniform(33, 1));
    let error = draw(&TeamCall::new(call, &large), choose("", &call, &large)).unwrap_err();
    assert!(error.to_string().contains("at most 32 ranks"));
}
