//! All that lies outside the engines: virtual time, chance, the processes, and the record of a run.
//!
//! A run takes place on one thread, and its world is that thread's.

use std::cell::{Cell, RefCell};
use std::cmp::Reverse;
use std::collections::{BTreeMap, BinaryHeap};
use std::fmt::Arguments;
use std::hash::BuildHasher;
use std::time::{Duration, Instant};

use fastrand::Rng;

use super::fabric::Medium;
use super::ledger::Ledger;
use super::scenario::Scenario;
use crate::base::System;

/// Virtual time since the start of the run.
pub type Time = Duration;

thread_local! {
    static START: Instant = Instant::now();
    static NOW: Cell<Time> = const { Cell::new(Time::ZERO) };
    static WORLD: RefCell<Option<World>> = const { RefCell::new(None) };
}

pub const SYSTEM: System = System {
    now: || START.with(|start| *start + now()),
    yield_core: || spend(Duration::from_micros(1)),
    in_handler: || false,
};

pub fn now() -> Time {
    NOW.get()
}

/// Lets time pass within a rank's turn, so that messages arrive while its engine runs.
pub fn spend(time: Duration) {
    NOW.set(now() + time);
}

pub fn with<T>(action: impl FnOnce(&mut World) -> T) -> T {
    WORLD.with_borrow_mut(|world| action(world.as_mut().expect("a run is under way")))
}

/// A time up to `most`, which is mostly far shorter.
pub fn up_to(rng: &mut Rng, most: Duration) -> Duration {
    Duration::from_nanos(rng.u64(..=most.as_nanos() as u64 >> rng.clone().u32(..6)))
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Life {
    #[default]
    Open,
    /// It has announced its close to its host.
    Closing,
    Closed,
    Killed,
}

#[derive(Clone, Default)]
pub struct Process {
    pub life: Life,
    pub stopped_until: Time,
}

impl Process {
    pub fn has_ended(&self) -> bool {
        matches!(self.life, Life::Closed | Life::Killed)
    }
}

/// How often each kind of thing has happened.
pub type Counts = BTreeMap<&'static str, u64>;

pub struct World {
    pub scenario: Scenario,
    pub rng: Rng,
    pub processes: Vec<Process>,
    pub medium: Medium,
    pub ledger: Ledger,
    /// When ranks get their turns.
    turns: BinaryHeap<Reverse<(Time, u32)>>,
    /// A digest of all events, with their times.
    pub digest: u64,
    pub counts: Counts,
    prints_events: bool,
}

impl World {
    pub fn begin(scenario: &Scenario) {
        NOW.set(Time::ZERO);
        WORLD.set(Some(Self {
            scenario: scenario.clone(),
            rng: Rng::with_seed(!scenario.seed),
            processes: vec![Process::default(); scenario.hosts.len()],
            medium: Medium::new(scenario.hosts.len()),
            ledger: Ledger::default(),
            turns: BinaryHeap::new(),
            digest: 0,
            counts: Counts::new(),
            prints_events: std::env::var_os("SIMULATION_EVENTS").is_some(),
        }));
    }

    pub fn end() -> Self {
        WORLD.take().expect("a run is under way")
    }

    /// Gives a rank a turn at this time.
    pub fn wake(&mut self, rank: u32, at: Time) {
        self.turns.push(Reverse((at, rank)));
    }

    /// Moves the clock to the next turn, and returns whose it is.
    pub fn next_turn(&mut self) -> Option<u32> {
        loop {
            let Reverse((at, rank)) = self.turns.pop()?;
            let process = &self.processes[rank as usize];
            if !process.has_ended() && process.stopped_until <= now().max(at) {
                NOW.set(now().max(at));
                return Some(rank);
            }
        }
    }

    pub fn has_ended(&self, rank: u32) -> bool {
        self.processes[rank as usize].has_ended()
    }

    pub fn count(&mut self, what: &'static str) {
        *self.counts.entry(what).or_default() += 1;
    }

    /// Adds an event to the digest. The description only goes to the log of a replay.
    pub fn record(&mut self, rank: u32, event: impl std::hash::Hash, description: Arguments) {
        self.digest = foldhash::quality::FixedState::default().hash_one((self.digest, now(), rank, event));
        if self.prints_events {
            println!("{:12.7} rank {rank}: {description}", now().as_secs_f64());
        }
    }

    pub fn note(&mut self, rank: u32, event: &str) {
        self.record(rank, event, format_args!("{event}"));
    }
}
