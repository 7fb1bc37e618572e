//! The verifier accepts every algorithm.

use allhands_algorithms::Algorithm::{self, *};
use allhands_algorithms::Collective::{self, *};
use allhands_algorithms::{Choice, Order, SCRATCH_LIMIT, Shape, TeamCall, Topology, candidates, verify};
use rayon::prelude::*;

use crate::{choose, shape};

/// A repeatable stream of choices.
struct Random(u64);

impl Random {
    fn below(&mut self, limit: usize) -> usize {
        self.0 = self.0.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1_442_695_040_888_963_407);
        (self.0 >> 33) as usize % limit
    }

    fn pick<T: Copy>(&mut self, options: &[T]) -> T {
        options[self.below(options.len())]
    }

    /// Hosts of any sizes, in any order, some of them with domains.
    fn placement(&mut self, size: u32) -> Topology {
        let hosts = 1 + self.below(7);
        let mut places: Vec<_> =
            (0..size).map(|_| (self.below(hosts) as u32, self.below(2) as u32)).collect();
        if self.below(2) == 0 {
            places.sort_unstable();
        }
        let (hosts, domains): (Vec<_>, Vec<_>) = places.into_iter().unzip();
        match self.below(4) {
            0 => Topology::uniform(size, 1 + self.below(size as usize) as u32),
            1 => Topology::with_groups(&hosts, &domains),
            _ => Topology::new(&hosts),
        }
    }

    /// A call with any root, length and properties.
    fn call(&mut self, collective: Collective, order: Order, size: u32) -> Shape {
        let mut call = shape(collective, 1);
        if collective.is_reduction() {
            (call.order, call.widen, call.average) = (order, self.below(3) == 0, self.below(3) == 0);
            call.element = if call.widen { 2 } else { self.pick(&[1, 8, 24]) };
        }
        let n = size as usize;
        call.bytes *= call.element as usize * self.pick(&[0, 1, n - 1, n + 1, 1000, 4099]);
        call.root = if collective.is_rooted() { self.below(n) as u32 } else { 0 };
        call.in_place |= self.below(2) == 0;
        call
    }
}

pub fn prove(shape: Shape, topology: &Topology, choice: Choice, seed: Option<u64>) {
    let (calls, schedules) = TeamCall { shape, topology, seed }.build(choice);
    if let Err(violation) = verify(&calls, &schedules) {
        panic!("{violation}\n{choice} on {} ranks, seed {seed:?}\n{shape:?}\n{topology:?}", topology.size());
    }
}

fn orders(collective: Collective) -> &'static [Order] {
    if collective.is_reduction() { &[Order::Any, Order::Ranks, Order::Canonical] } else { &[Order::Any] }
}

/// Every candidate of every collective, under each order that it claims to keep.
fn prove_all(size: u32, seed: u64) {
    let mut random = Random(seed << 32 | u64::from(size));
    for collective in Collective::ALL {
        for &order in orders(collective) {
            let topology = random.placement(size);
            let choices = candidates(&Shape { order, ..shape(collective, 8) }, &topology);
            assert!(!choices.is_empty(), "nothing runs {collective:?} in order {order:?}");
            for choice in choices {
                let call = random.call(collective, order, size);
                // Whole, in a few segments, or with a short last one; the circulant bcast in many blocks.
                let most = if (collective, choice.algorithm) == (Bcast, Circulant) { 20 } else { 3 };
                let segment = call.bytes.checked_div(random.below(most + 1)).unwrap_or(0);
                prove(call, &topology, Choice { segment, depth: 2, ..choice }, Some(random.0));
            }
        }
    }
}

#[test]
fn every_algorithm_is_correct_for_1_to_64_ranks() {
    (1..=64).into_par_iter().for_each(|size| prove_all(size, 0));
}

#[test]
fn small_teams_are_correct_for_many_calls_and_placements() {
    (1..=20u64).into_par_iter().for_each(|seed| (1..=9).for_each(|size| prove_all(size, seed)));
}

#[test]
fn every_radix_is_correct() {
    let mut random = Random(1);
    for collective in Collective::ALL {
        for algorithm in collective.algorithms().iter().filter(|algorithm| algorithm.has_radix(collective)) {
            for (size, radix) in [(13, 5), (23, 7), (26, 5), (20, 6), (12, 11), (9, 1000)] {
                let (call, topology) =
                    (random.call(collective, Order::Any, size), Topology::uniform(size, 1));
                prove(
                    call,
                    &topology,
                    choose(&format!("@{algorithm}:radix={radix}"), &call, &topology),
                    Some(2),
                );
            }
        }
    }
}

#[test]
fn every_root_is_correct_on_interleaved_hosts() {
    let topology = Topology::with_groups(&[7, 3, 3, 7, 9, 3, 7, 9, 3, 3], &[0, 0, 1, 0, 0, 0, 0, 0, 1, 1]);
    for collective in Collective::ALL.into_iter().filter(|collective| collective.is_rooted()) {
        for root in 0..topology.size() {
            let call = Shape { root, ..shape(collective, 4096) };
            candidates(&call, &topology)
                .into_iter()
                .for_each(|choice| prove(call, &topology, choice, Some(3)));
        }
    }
}

#[test]
fn large_teams_are_correct() {
    let cases = Collective::ALL
        .into_iter()
        .flat_map(|collective| collective.algorithms().iter().map(move |&algorithm| (collective, algorithm)));
    cases.enumerate().par_bridge().for_each(|(index, (collective, algorithm))| {
        let mut random = Random(index as u64);
        // The work of a proof grows with the square of the team unless few messages carry few pieces.
        let is_light = !matches!(algorithm, Flat | FlatSra | Ring) && !has_blocks_everywhere(collective);
        for &size in if is_light { &[127, 300, 1025][..] } else { &[130, 257] } {
            let topology = random.placement(size);
            let order = random.pick(orders(collective));
            let any = Shape { bytes: 0, ..random.call(collective, Order::Any, size) };
            let call = Shape { bytes: shape(collective, 1032).bytes, ..any };
            let options = |call| candidates(&call, &topology).into_iter().map(move |choice| (call, choice));
            let mut options: Vec<_> = options(Shape { order, ..call }).chain(options(call)).collect();
            options.retain(|(_, choice)| choice.algorithm == algorithm);
            let (call, choice) = random.pick(&options);
            prove(call, &topology, choice, Some(random.0));
        }
    });
}

fn has_blocks_everywhere(collective: Collective) -> bool {
    matches!(collective, Allgather | Allgatherv | Alltoall | Alltoallv | ReduceScatterv)
}

#[test]
fn block_collectives_are_correct_at_1025_ranks() {
    let topology = Topology::uniform(1025, 48);
    let cases: [(Collective, Algorithm); 4] =
        [(Allgather, Bruck), (Allgather, Circulant), (Allgather, Hier), (Alltoall, Bruck)];
    for (collective, algorithm) in cases {
        let call = shape(collective, 3);
        prove(call, &topology, choose(&format!("@{algorithm}:radix=33"), &call, &topology), None);
    }
}

#[test]
fn the_circulant_bcast_is_correct_for_any_number_of_blocks() {
    (2..=200u32).into_par_iter().for_each(|size| {
        let topology = Topology::uniform(size, 1);
        for blocks in [1, 2, 5, 8, 9, 19] {
            let call = Shape { root: size / 3, ..shape(Bcast, 10 * blocks) };
            prove(call, &topology, choose("@circulant:segment=10", &call, &topology), None);
        }
    });
}

#[test]
fn default_segments_are_correct() {
    let topology = Topology::new(&[0, 1, 1, 0, 1]);
    for collective in Collective::ALL {
        for in_place in [collective == Bcast, true] {
            let call = Shape { in_place, ..shape(collective, (5 << 20) + 4) };
            candidates(&call, &topology)
                .into_iter()
                .for_each(|choice| prove(call, &topology, choice, Some(4)));
        }
    }
}

#[test]
fn offsets_beyond_32_bits_are_correct() {
    let topology = Topology::uniform(2, 2);
    for collective in Collective::ALL {
        let call = shape(collective, (1 << 32) + 8);
        prove(call, &topology, choose("segment=inf:depth=1", &call, &topology), None);
    }
}

#[test]
fn scratch_and_plans_do_not_grow_with_the_vector() {
    let mut random = Random(5);
    for (size, collective) in
        [1, 2, 3, 7, 20].into_iter().flat_map(|size| Collective::ALL.map(|it| (size, it)))
    {
        for &order in orders(collective).iter().cycle().take(6) {
            let topology = random.placement(size);
            let call =
                Shape { bytes: shape(collective, 24 << 36).bytes, ..random.call(collective, order, size) };
            for default in candidates(&call, &topology) {
                let greedy = format!("@{}:radix={}:segment=1g:depth=3", default.name(), default.radix.max(2));
                for choice in [default, choose(&greedy, &call, &topology)] {
                    for schedule in
                        (TeamCall { shape: call, topology: &topology, seed: Some(6) }).build(choice).1
                    {
                        let scratch =
                            schedule.stages.iter().map(|stage| stage.plan.scratch).max().unwrap_or(0);
                        assert!(
                            scratch * schedule.depth <= SCRATCH_LIMIT,
                            "{choice} takes {scratch} for {call:?}"
                        );
                        assert!(schedule.stages.len() <= 2 * size as usize, "{choice} unrolls {call:?}");
                        assert!(schedule.stages.iter().all(|stage| stage.plan.steps.len() < 600));
                    }
                }
            }
        }
    }
}
