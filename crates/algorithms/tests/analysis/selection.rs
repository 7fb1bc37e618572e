//! Rules, and what selection makes of them.

use allhands_algorithms::Collective::{self, *};

use allhands_algorithms::{
    Order, SelectError, Shape, TeamCall, Topology, Tuning, candidates, select, simulate,
};

use crate::{choose, shape};

fn chosen(rules: &str, collective: Collective, bytes: usize, size: u32) -> String {
    choose(rules, &shape(collective, bytes), &Topology::uniform(size, size)).to_string()
}

#[test]
fn the_first_matching_rule_wins() {
    let rules = "allreduce:0-4k:[2-8,12]:@knomial:radix=3 # @RING:Allreduce,allgather:host,cuda";
    assert_eq!(chosen(rules, Allreduce, 4092, 8), "knomial:radix=3");
    assert_eq!(chosen(rules, Allreduce, 4092, 12), "knomial:radix=3");
    assert_eq!(chosen(rules, Allreduce, 4096, 8), "ring");
    assert_eq!(chosen(rules, Allreduce, 4092, 9), "ring");
    assert_eq!(chosen(rules, Bcast, 8, 8), "flat");
    assert_eq!(chosen("allreduce:cuda:@ring", Allreduce, 8, 4), "flat");
}

#[test]
fn byte_ranges_measure_all_blocks() {
    assert_eq!(chosen("1k-inf:@ring", Allgather, 256, 4), "ring");
    assert_eq!(chosen("1k-inf:@ring", Allgather, 255, 4), "flat");
    assert_eq!(chosen("1-inf:@ring", Allgatherv, 1 << 20, 4), "flat");
}

#[test]
fn indices_are_those_of_ucc() {
    assert_eq!(chosen("allreduce,allgather:@4", Allreduce, 8, 4), "ring");
    assert_eq!(chosen("allreduce,allgather:@4", Allgather, 8, 4), "sparbit");
    assert_eq!(chosen("@0", ReduceScatter, 8, 4), "ring");
    assert_eq!(chosen("@0:radix=2", Barrier, 0, 4), "knomial:radix=2");
}

#[test]
fn settings_follow_their_algorithm() {
    let rules = "when=knomial:radix=5#0-1k:@knomial#@sra_knomial:radix=3#segment=2k:depth=3";
    assert_eq!(chosen(rules, Allreduce, 8, 9), "knomial:radix=5");
    assert_eq!(chosen(rules, Allreduce, 1 << 20, 9), "sra_knomial:radix=3:segment=2k:depth=3");
    assert_eq!(chosen("when=knomial:radix=5", Allreduce, 8, 9), "flat");
}

#[test]
fn a_score_of_zero_disables_unless_an_earlier_rule_enables() {
    let topology = Topology::uniform(4, 4);
    let outcome = |tuning: &Tuning| select(&shape(Alltoall, 8), &topology, tuning);
    let off = Tuning::parse("alltoall:0").unwrap();
    let error = outcome(&off).unwrap_err();
    assert!(matches!(error, SelectError::Disabled { .. }) && error.to_string().contains("`alltoall:0`"));
    assert!(outcome(&Tuning::parse("alltoall:inf").unwrap().then(off.clone())).is_ok());
    assert!(outcome(&off.then(Tuning::parse("@bruck").unwrap())).is_err());
}

#[test]
fn a_forced_algorithm_must_keep_the_order() {
    let topology = Topology::new(&[0, 1, 0, 1, 0, 1, 0, 1, 0]);
    let outcome = |order, rules| {
        select(&Shape { order, ..shape(Allreduce, 8) }, &topology, &Tuning::parse(rules).unwrap())
    };
    for (order, rules) in [
        (Order::Ranks, "@ring"),
        (Order::Ranks, "@hier"),
        (Order::Canonical, "@flat"),
        (Order::Canonical, "@knomial:radix=2"),
    ] {
        let error = outcome(order, rules).unwrap_err();
        assert!(matches!(error, SelectError::Order { .. }));
        assert!(error.to_string().contains(rules) && error.to_string().contains("@sra_knomial"), "{error}");
    }
    assert_eq!(outcome(Order::Canonical, "radix=2#@knomial").unwrap().to_string(), "knomial:radix=8");
}

#[test]
fn an_algorithm_yields_when_the_team_is_too_large_for_it() {
    assert_eq!(chosen("@ring#@circulant", Allgather, 8, 32_768), "ring");
    assert_eq!(chosen("@ring#@circulant", Allgather, 8, 32_769), "circulant");
}

#[test]
fn errors_name_the_entry_and_the_remedy() {
    for (entry, remedy) in [
        ("alreduce:@ring", "allgather, allgatherv, allreduce"),
        ("allreduce:ring", "write `allreduce:@ring`"),
        ("bcast:@ring", "flat, knomial, sag_knomial"),
        ("@rnig", "neighbor, pairwise, ring"),
        ("allreduce:@2", "no algorithm `sliding_window`"),
        ("bcast:@3", "0 (knomial), 1 (sag_knomial), 2 (dbt)"),
        ("radix=1", "at least 2"),
        ("depth=0", "at least 1"),
        ("segment=lots", "4096, 64k or 1m"),
        ("width=3", "radix, segment, depth, when"),
        ("4k-1k:@ring", "low to high"),
        ("4k:@ring", "0-4k"),
        ("[8-2]:@ring", "at least 8"),
        ("[2-8:@ring", "closing bracket"),
        ("allreduce:0-4k", "no effect"),
        ("@ring:@dbt", "separate rules with `#`"),
        ("when=ring:@dbt:depth=2", "neither an @algorithm"),
    ] {
        let text = format!("bcast:@dbt#{entry}");
        let message = Tuning::parse(&text).unwrap_err().to_string();
        assert!(message.contains(&format!("`{entry}`")) && message.contains(remedy), "{message}");
        let (rest, warnings) = Tuning::parse_lenient(&text);
        assert_eq!((rest.to_string(), warnings.len()), ("bcast:@dbt".to_owned(), 1));
    }
}

#[test]
fn display_round_trips() {
    for text in [
        "",
        "allreduce,bcast:0-4k,1m-inf:[2-8,16,64-inf]:70:@dbt:segment=1500:depth=7#alltoall:0",
        "@0#when=hier:radix=9:segment=inf#segment=0:3-2g",
    ] {
        let tuning = Tuning::parse(text).unwrap();
        assert_eq!(Tuning::parse(&tuning.to_string()).unwrap(), tuning);
    }
}

fn teams() -> impl Iterator<Item = Topology> {
    let uniform =
        [(1, 1), (2, 2), (2, 1), (6, 1), (6, 3), (12, 12), (40, 40), (40, 1), (300, 12), (100_000, 48)];
    let uniform = uniform.into_iter().map(|(ranks, per_host)| Topology::uniform(ranks, per_host));
    let ethernet = Topology::uniform(6, 2).link_speed(Some(1000));
    uniform.chain([ethernet, Topology::new(&[0, 1, 1, 0]), Topology::uniform(30, 30).oversubscribed(true)])
}

#[test]
fn every_candidate_can_be_forced_by_what_it_prints() {
    for (topology, collective) in teams().flat_map(|team| Collective::ALL.map(|it| (team.clone(), it))) {
        let call = shape(collective, 3 << 20);
        for choice in candidates(&call, &topology) {
            assert_eq!(choose(&format!("{}:@{choice}", collective.name()), &call, &topology), choice);
        }
    }
}

#[test]
fn defaults_keep_the_order_and_use_only_what_ranks_share() {
    for (topology, collective) in teams().flat_map(|team| Collective::ALL.map(|it| (team.clone(), it))) {
        for (order, bytes) in [Order::Any, Order::Ranks, Order::Canonical]
            .into_iter()
            .flat_map(|order| [0, 8, 40 << 10, 64 << 20].map(|bytes| (order, bytes)))
        {
            let call = Shape { order, ..shape(collective, bytes) };
            let choice = choose("", &call, &topology);
            assert!(candidates(&call, &topology).contains(&choice), "{choice} for {call:?}");
            let elsewhere = Shape {
                in_place: !matches!(collective, Alltoall | Alltoallv),
                bytes: if collective.is_vector() { 12 } else { call.bytes },
                ..call
            };
            assert_eq!(choose("", &elsewhere, &topology), choice);
            assert!(topology.size() <= 32 || !choice.name().starts_with("flat"));
        }
    }
}

#[test]
fn advice_gives_way_to_a_reductions_order() {
    let (rules, topology) = (Tuning::parse("allreduce:@ring").unwrap(), Topology::uniform(4, 4));
    let ordered = Shape { order: Order::Ranks, ..shape(Allreduce, 8) };
    assert!(select(&ordered, &topology, &rules).is_err());
    assert_eq!(select(&ordered, &topology, &rules.clone().advisory()).unwrap().name(), "flat");
    assert_eq!(select(&shape(Allreduce, 8), &topology, &rules.advisory()).unwrap().name(), "ring");
}

/// A job on one host does not find out the speed of its link.
#[test]
fn on_one_host_the_link_has_no_effect() {
    for (size, domain) in [(2, 2), (7, 7), (24, 8), (96, 16), (256, 256)] {
        let domains: Vec<u32> = (0..size).map(|rank| rank / domain).collect();
        let unknown = Topology::with_groups(&vec![0; domains.len()], &domains);
        let slow = unknown.clone().link_speed(Some(1000));
        for collective in Collective::ALL {
            for (bytes, order) in [8, 4 << 10, 1 << 20]
                .into_iter()
                .flat_map(|bytes| [Order::Any, Order::Ranks, Order::Canonical].map(|order| (bytes, order)))
            {
                let order = if collective.is_reduction() { order } else { Order::Any };
                let call = Shape { order, ..shape(collective, bytes) };
                assert_eq!(choose("", &call, &unknown), choose("", &call, &slow), "{call:?} on {size} ranks");
            }
        }
    }
}

#[test]
fn on_a_slow_link_large_calls_send_little_more_than_they_must() {
    const BYTES: usize = 64 << 20;
    let fast = Topology::uniform(4, 1);
    let slow = fast.clone().link_speed(Some(1000));
    let over_bound = |topology: &Topology, collective, bytes, traffic: f64| {
        let call = shape(collective, bytes);
        let time = simulate(&TeamCall::new(call, &slow), choose("", &call, topology), &slow.machine()).time;
        time / (traffic * BYTES as f64 * slow.machine().between.per_byte)
    };
    for (collective, bytes, traffic) in [
        (Allreduce, BYTES, 1.5),
        (Allgather, BYTES / 4, 0.75),
        (Alltoall, BYTES / 4, 0.75),
        (Bcast, BYTES, 1.0),
    ] {
        let ratio = over_bound(&slow, collective, bytes, traffic);
        assert_ne!(choose("", &shape(collective, bytes), &slow).segment, 0, "{collective:?}");
        assert!(ratio < 1.05, "{collective:?} takes {ratio} times the bound");
    }
    assert!(over_bound(&fast, Bcast, BYTES, 1.0) > 1.5, "the choice for loopback would have done as well");
}
