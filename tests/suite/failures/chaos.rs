//! Seeded chaos: ranks are killed, stopped and delayed while they run random collectives and recover.
//!
//! `SOAK_FAULTS` says how many faults must have struck, and `SOAK_SEED` is the first job's seed. A seed fixes a
//! job's calls and faults, though not how the system schedules them.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};
use std::time::Instant;

use allhands::{Allreduce, Sum};
use allhands_core::faults::{self, Hooks};
use fastrand::Rng;

use super::*;
use crate::common::wanted;
use crate::model::{Case, Collective, Form};

const ROUNDS: usize = 16;
/// The team's timeout in the jobs that exclude a stopped rank.
const TIMEOUT: Duration = Duration::from_millis(500);

const STATES: [&str; 15] = [
    "message sent",
    "piece sent",
    "piece taken",
    "rendezvous sent",
    "rendezvous received",
    "credit spent",
    "revoking",
    "agreement greeted",
    "agreement prepared",
    "agreement promised",
    "agreement proposed",
    "agreement accepted",
    "agreement decided",
    "FIN sent",
    "barrier passed",
];
const ANY_MOMENT: &str = "a random moment";

#[derive(Clone, Copy, Debug, PartialEq)]
enum Harm {
    Kill,
    Stop(Duration),
    Delay(Duration),
}

#[derive(Clone, Copy, Debug)]
struct Fault {
    rank: usize,
    harm: Harm,
    /// It is armed from this round on.
    round: usize,
    /// It strikes in this state, or else after `wait`.
    state: &'static str,
    wait: Duration,
}

impl Fault {
    fn strike(self, state: &str) {
        let name = match self.harm {
            Harm::Kill => "kill",
            Harm::Stop(_) => "stop",
            Harm::Delay(_) => "delay",
        };
        println!("fault: {name} at {state}");
        match self.harm {
            Harm::Kill => die(),
            Harm::Stop(time) => freeze(time),
            Harm::Delay(time) => thread::sleep(time),
        }
    }
}

#[derive(Debug)]
struct Script {
    seed: u64,
    size: usize,
    faults: Vec<Fault>,
    /// Whether the team has a timeout, which the first fault outlasts.
    has_timeout: bool,
}

impl Script {
    fn new(seed: u64) -> Self {
        let mut random = Rng::with_seed(seed);
        let (size, has_timeout) = (random.usize(2..=6), seed % 8 == 7);
        let mut ranks: Vec<usize> = (0..size).collect();
        random.shuffle(&mut ranks);
        let kills = if has_timeout { 0 } else { random.usize(1..size) };
        let fault = |index: usize| {
            let time = Duration::from_millis(if random.u8(..8) == 0 { 300 } else { random.u64(1..40) });
            let (rank, harm) = match index {
                0 if has_timeout => (ranks[0], Harm::Stop(TIMEOUT * 3)),
                _ if index < kills => (ranks[index], Harm::Kill),
                _ => (random.usize(..size), if random.bool() { Harm::Stop(time) } else { Harm::Delay(time) }),
            };
            let state = if random.u8(..3) == 0 { ANY_MOMENT } else { random.choice(STATES).unwrap() };
            let wait = Duration::from_micros(random.u64(..3000));
            Fault { rank, harm, round: random.usize(..ROUNDS - 2), state, wait }
        };
        Self { seed, size, faults: (0..kills + 2).map(fault).collect(), has_timeout }
    }

    fn is_victim(&self, rank: usize) -> bool {
        self.faults.iter().any(|fault| fault.rank == rank && fault.harm == Harm::Kill)
    }

    fn job(&self) -> Job {
        let mut random = Rng::with_seed(!self.seed);
        let mut job = Job::new(self.size, Net::ALL[self.seed as usize % 3]).env("SOAK_JOB", self.seed);
        for (name, value) in [
            ("ALLHANDS_WINDOW", "32k"),
            ("ALLHANDS_SINGLE_COPY", "off"),
            ("ALLHANDS_ZERO_COPY", "on"),
            ("ALLHANDS_SERVICE_WORKER", "on"),
            ("ALLHANDS_TUNE", "@hier"),
        ] {
            job = if random.u8(..4) == 0 { job.env(name, value) } else { job };
        }
        (0..self.size).filter(|&rank| self.is_victim(rank)).fold(job, Job::dies)
    }

    fn play(&self, world: &Team) {
        println!("process: {}", std::process::id());
        // SAFETY: this only restores what a C program starts with.
        unsafe { libc::signal(libc::SIGPIPE, libc::SIG_DFL) };
        let armed = Arc::new(Mutex::new(Vec::<Fault>::new()));
        let waiting = Arc::clone(&armed);
        let reach = move |state| {
            let due: Vec<_> = waiting.lock().unwrap().extract_if(.., |fault| fault.state == state).collect();
            due.into_iter().for_each(|fault| fault.strike(state));
        };
        on_fail_points(reach);
        meet(world, "start");
        world.set_timeout(self.has_timeout.then_some(TIMEOUT));
        let mut timers = Vec::new();
        let outcome = self.run_rounds(world, |round| {
            for &fault in self.faults.iter().filter(|it| it.rank == world.rank() && it.round == round) {
                match (fault.state, fault.harm) {
                    (ANY_MOMENT, Harm::Delay(_)) => fault.strike(ANY_MOMENT),
                    (ANY_MOMENT, _) => timers.push(thread::spawn(move || {
                        thread::sleep(fault.wait);
                        fault.strike(ANY_MOMENT);
                    })),
                    _ => armed.lock().unwrap().push(fault),
                }
            }
        });
        match outcome {
            Ok(history) => println!("history: {history:?}"),
            Err(error) => assert!(self.has_timeout && matches!(error, Error::Excluded { .. }), "{error}"),
        }
        timers.into_iter().for_each(|timer| timer.join().unwrap());
        world.context().close().unwrap();
        // A victim whose state never came has not been put to the test, so this death is not counted.
        if self.is_victim(world.rank()) {
            die();
        }
    }

    /// Returns the rounds after which the team shrank, and to whom.
    fn run_rounds(&self, world: &Team, mut arm: impl FnMut(usize)) -> Result<Vec<(usize, Vec<usize>)>> {
        let (mut team, mut history) = (world.clone(), Vec::new());
        for round in 0..ROUNDS {
            arm(round);
            let result = exercise(&team, &mut Rng::with_seed(self.seed << 8 | round as u64));
            let is_fair = |error: &Error| match *error {
                Error::PeerFailed { rank, .. } if self.is_victim(members(&team)[rank]) => true,
                _ => self.has_timeout && !matches!(error, Error::Mismatch { .. }),
            };
            assert!(result.as_ref().err().is_none_or(is_fair), "round {round}: {result:?}\n{self:?}");
            let worked = team.agree(result.is_ok())?;
            assert!(result.is_ok() || !worked, "the agreement has overlooked {result:?}");
            if !worked {
                team = team.shrink()?;
                history.push((round, members(&team)));
                let is_kept = |rank| self.is_victim(rank) || members(&team).contains(&rank);
                assert!(
                    self.has_timeout || (0..self.size).all(is_kept),
                    "a living rank was left out: {history:?}"
                );
            }
        }
        Ok(history)
    }
}

/// Runs random collectives, while another is pending. Any result that is wrong panics.
fn exercise(team: &Team, random: &mut Rng) -> Result<()> {
    let length = |random: &mut Rng| {
        let most = 1 << random.u32(..18);
        random.usize(..=most)
    };
    let (value, count) = (random.u64(..1 << 32), length(random));
    let pending = team.start(Allreduce::new(vec![value; count], Sum))?;
    for _ in 0..2 {
        let case = Case::new(random.choice(Collective::ALL).unwrap(), length(random));
        let (root, form) = (random.usize(..team.size()), random.choice(Form::ALL).unwrap());
        Case { root, form, ..case }.attempt(team)?;
    }
    assert!(pending.wait()? == vec![value * team.size() as u64; count], "a sum is wrong");
    Ok(())
}

/// What follows `label` on the lines of these outputs.
fn entries<'a>(outputs: &'a [String], label: &'a str) -> impl Iterator<Item = &'a str> {
    outputs.iter().flat_map(|output| output.lines()).filter_map(move |line| line.strip_prefix(label))
}

#[test]
fn no_fault_causes_a_hang_a_crash_a_wrong_result_or_a_leftover() {
    let (start, first, least) = (Instant::now(), wanted("SOAK_SEED", 0), wanted("SOAK_FAULTS", 60));
    let (mut struck, mut seed) = (BTreeMap::<String, u64>::new(), first);
    while struck.values().sum::<u64>() < least {
        let script = Script::new(seed);
        seed += 1;
        let Some(outcome) = script.job().run(|world| script.play(world)) else { continue };
        let outputs = &outcome.outputs;
        entries(outputs, "fault: ").for_each(|fault| *struck.entry(fault.into()).or_default() += 1);
        let killed = |rank: usize| std::os::unix::process::ExitStatusExt::signal(&outcome.statuses[rank]);
        assert!(
            (0..script.size).all(|rank| killed(rank) == script.is_victim(rank).then_some(9)),
            "{outputs:#?}"
        );

        let histories: Vec<_> = entries(outputs, "history: ").collect();
        assert!(histories.windows(2).all(|pair| pair[0] == pair[1]), "{script:?}: {histories:#?}");
        let segments = fs::read_to_string("/proc/sysvipc/shm").unwrap();
        for process in entries(outputs, "process: ") {
            let is_its = |line: &str| line.split_whitespace().nth(4) == Some(process);
            assert!(!segments.lines().any(is_its), "{script:?} left a segment: {segments}");
            assert!(!fs::exists(format!("/proc/{process}")).unwrap(), "{script:?} left a process");
        }
    }
    struck.iter().for_each(|(fault, times)| println!("{times:5} x {fault}"));
    println!("{} faults in {} jobs, {:.0?}", struck.values().sum::<u64>(), seed - first, start.elapsed());
}

/// Each peer's messages are held back now and then, so that they come late and overtake those of others.
#[test]
fn results_are_right_when_messages_are_delayed_and_reordered() {
    static HELD: AtomicUsize = AtomicUsize::new(0);
    for (seed, job) in (wanted("SOAK_SEED", 0)..).zip(each_way(5)) {
        job.env("ALLHANDS_WINDOW", if seed % 2 == 0 { "16k" } else { "" }).run(|world| {
            let gates = Mutex::new((Rng::with_seed(seed << 8 | world.rank() as u64), [Instant::now(); 5]));
            let holds = move |peer: u32| {
                let (random, opens) = &mut *gates.lock().unwrap();
                let (now, opens) = (Instant::now(), &mut opens[peer as usize]);
                if now >= *opens && random.u8(..8) == 0 {
                    *opens = now + Duration::from_micros(random.u64(1..1000));
                    HELD.fetch_add(1, Relaxed);
                }
                now < *opens
            };
            faults::install(Hooks { reach: Box::new(|_| {}), holds: Box::new(holds) });
            thread::scope(|threads| {
                for (index, rules) in (0..).zip(["", "@hier"]) {
                    let (team, mut random) = (world.tuned(rules).unwrap(), Rng::with_seed(seed * 2 + index));
                    threads.spawn(move || (0..25).for_each(|_| exercise(&team, &mut random).unwrap()));
                }
            });
            assert!(HELD.load(Relaxed) > 10);
        });
    }
}
