//! The protocol on a seeded simulated network that delays, reorders and drops messages.

use super::*;

/// Steps between repetitions of requests.
const REPEAT_EVERY: usize = 64;
const MOST_STEPS: usize = 200_000;

#[derive(Clone, Copy)]
enum Event {
    Start(Rank),
    Deliver(Rank, Rank, usize),
    Crash(Rank),
    /// The ranks in this mask lose the others.
    Partition(u32),
    /// The first rank's failure detector speaks of the second.
    Lose(Rank, Rank, Liveness),
}

struct Network {
    random: fastrand::Rng,
    flags: Vec<u64>,
    ranks: Vec<Option<Consensus>>,
    dead: Vec<bool>,
    side: u32,
    sent: Vec<Vec<u8>>,
    /// Each with the step at which it is due.
    events: Vec<(usize, Event)>,
    now: usize,
}

impl Network {
    fn new(seed: u64, sizes: std::ops::RangeInclusive<usize>) -> Self {
        let mut random = fastrand::Rng::with_seed(seed);
        let size = random.usize(sizes);
        let mut network = Self {
            random,
            flags: (0..size).map(|rank| !(1 << rank)).collect(),
            ranks: (0..size).map(|_| None).collect(),
            dead: vec![false; size],
            side: 0,
            sent: Vec::new(),
            events: Vec::new(),
            now: 0,
        };
        network.all().for_each(|rank| network.soon(Event::Start(rank)));
        network
    }

    fn all(&self) -> std::ops::Range<Rank> {
        0..self.ranks.len() as Rank
    }

    fn any(&mut self) -> Rank {
        self.random.u32(self.all())
    }

    /// Most delays are short, and a few are very long.
    fn soon(&mut self, event: Event) {
        let longest = if self.random.u8(..16) == 0 { 300 } else { 12 };
        self.events.push((self.now + self.random.usize(1..longest), event));
    }

    fn sometime(&mut self, event: Event) {
        self.events.push((self.random.usize(..250), event));
    }

    fn crash_some(&mut self, most: usize) {
        for _ in 0..self.random.usize(..=most) {
            let rank = self.any();
            self.sometime(Event::Crash(rank));
        }
    }

    fn are_apart(&self, a: Rank, b: Rank) -> bool {
        (self.side >> a ^ self.side >> b) & 1 != 0
    }

    fn apply(&mut self, event: Event) {
        match event {
            Event::Start(rank) if !self.dead[rank as usize] => {
                let (size, flags) = (self.ranks.len(), self.flags[rank as usize]);
                self.ranks[rank as usize] =
                    Some(Consensus::new(rank, size, &RankSet::of(size, |_| true), flags));
            }
            Event::Deliver(from, to, index) if !self.dead[to as usize] && !self.are_apart(from, to) => {
                let message = Message::decode(&self.sent[index], self.ranks.len()).unwrap();
                self.ranks[to as usize].iter_mut().for_each(|rank| rank.receive(from, message.clone()));
            }
            Event::Crash(rank) => {
                self.dead[rank as usize] = true;
                for other in self.all() {
                    let state =
                        if self.are_apart(rank, other) { Liveness::Suspected } else { Liveness::Dead };
                    self.soon(Event::Lose(other, rank, state));
                }
            }
            Event::Partition(side) => {
                self.side = side;
                for (a, b) in self.all().flat_map(|a| self.all().map(move |b| (a, b))).collect::<Vec<_>>() {
                    if self.are_apart(a, b) && !self.dead[b as usize] {
                        self.soon(Event::Lose(a, b, Liveness::Suspected));
                    }
                }
            }
            Event::Lose(rank, other, state) if !self.dead[rank as usize] => {
                match &mut self.ranks[rank as usize] {
                    Some(consensus) => consensus.lose(other, state),
                    None => self.soon(event),
                }
            }
            _ => {}
        }
    }

    /// Runs until every living rank is done.
    fn run(&mut self, seed: u64) {
        while self.all().any(|rank| !self.dead[rank as usize] && self.outcome(rank).is_none()) {
            assert!(self.now < MOST_STEPS, "seed {seed}: it does not end");
            let now = self.now;
            let due: Vec<_> = self.events.extract_if(.., |(at, _)| *at <= now).collect();
            due.into_iter().for_each(|(_, event)| self.apply(event));
            for from in self.all() {
                let Some(consensus) =
                    self.ranks[from as usize].as_mut().filter(|_| !self.dead[from as usize])
                else {
                    continue;
                };
                if now.is_multiple_of(REPEAT_EVERY) {
                    consensus.repeat();
                }
                for (to, message) in std::mem::take(&mut consensus.outbox) {
                    if self.random.u8(..20) != 0 {
                        self.soon(Event::Deliver(from, to, self.sent.len()));
                        self.sent.push(message.encode());
                    }
                }
            }
            self.now += 1;
        }
    }

    fn outcome(&self, rank: Rank) -> Option<&Outcome> {
        self.ranks[rank as usize].as_ref()?.outcome()
    }

    fn decision(&self, rank: Rank) -> Option<&Decision> {
        if let Outcome::Member(decision) = self.outcome(rank)? { Some(decision) } else { None }
    }

    fn living(&self) -> impl Iterator<Item = Rank> {
        self.all().filter(|&rank| !self.dead[rank as usize])
    }

    /// Checks that these ranks hold one decision between them, and that it is made of its members' flags.
    fn check_agreement(&self, ranks: impl Iterator<Item = Rank>, seed: u64) {
        let decisions: Vec<_> = ranks.filter_map(|rank| self.decision(rank)).collect();
        for decision in &decisions {
            assert_eq!(*decision, decisions[0], "seed {seed}");
            let flags = decision.members.iter().fold(!0, |all, rank| all & self.flags[rank as usize]);
            assert_eq!(decision.flags, flags, "seed {seed}");
        }
    }
}

#[test]
fn after_any_crashes_all_survivors_are_members_of_one_decision() {
    let mut leader_died_midway = 0;
    for seed in 0..20_000 {
        let mut network = Network::new(seed, 1..=9);
        network.crash_some(network.ranks.len());
        network.run(seed);
        network.check_agreement(network.all(), seed);
        assert!(network.living().all(|rank| network.decision(rank).is_some()), "seed {seed}");
        let inherited = |rank| network.decision(rank).is_some_and(|it| it.members.contains(0));
        leader_died_midway += usize::from(network.dead[0] && network.living().any(inherited));
    }
    assert!(leader_died_midway > 500, "only {leader_died_midway} runs tested a takeover");
}

#[test]
fn a_partition_from_the_start_lets_exactly_a_majority_go_on() {
    for seed in 0..5_000 {
        let mut network = Network::new(seed, 2..=9);
        let size = network.ranks.len();
        let side = network.random.u32(1..(1 << size) - 1);
        network.apply(Event::Partition(side));
        network.run(seed);
        for rank in network.all() {
            let own = RankSet::of(size, |other| !network.are_apart(rank, other));
            let wanted = (own.len() * 2 > size).then_some(&own);
            assert_eq!(network.decision(rank).map(|it| &it.members), wanted, "seed {seed}");
        }
    }
}

#[test]
fn partitions_wrong_suspicions_and_crashes_never_yield_two_teams() {
    let (mut decided, mut split) = (0, 0);
    for seed in 0..60_000 {
        let mut network = Network::new(seed, 2..=7);
        network.crash_some(network.ranks.len() - 1);
        if network.random.bool() {
            let side = network.random.u32(..);
            network.sometime(Event::Partition(side));
        }
        for _ in 0..network.random.usize(..6) {
            let event = Event::Lose(network.any(), network.any(), Liveness::Suspected);
            network.sometime(event);
        }
        network.run(seed);
        network.check_agreement(network.living(), seed);
        let members = network.living().filter(|&rank| network.decision(rank).is_some()).count();
        decided += usize::from(members > 0);
        split += usize::from(members > 0 && members < network.living().count());
    }
    assert!(decided > 20_000 && split > 5_000, "{decided} runs decided, and {split} excluded a living rank");
}

#[test]
fn a_rank_that_may_have_been_excluded_does_not_go_on_alone() {
    for (size, goes_on) in [(2, true), (3, false)] {
        let mut consensus = Consensus::new(0, size, &RankSet::of(size, |_| true), 0);
        consensus.doubt();
        (1..size as Rank).for_each(|rank| consensus.lose(rank, Liveness::Dead));
        assert_eq!(matches!(consensus.outcome().unwrap(), Outcome::Member(_)), goes_on);
    }
}

#[test]
fn of_two_ranks_that_have_lost_each_other_only_one_stays() {
    for seed in 0..200 {
        let mut network = Network::new(seed, 4..=4);
        network.all().for_each(|rank| network.apply(Event::Start(rank)));
        network.events.clear();
        network.apply(Event::Lose(2, 3, Liveness::Suspected));
        network.run(seed);
        assert_eq!(network.decision(0).unwrap().members, RankSet::of(4, |rank| rank != 3), "seed {seed}");
    }
}
