//! One run: it gives the ranks their turns, strikes the faults, and makes the last checks.

use std::future::poll_fn;
use std::sync::Arc;
use std::task::{Context, Poll, Waker};
use std::time::Duration;

use super::program::{self, Running};
use super::rank::Rank;
use super::scenario::{Fault, Scenario, pick};
use super::world::{self, Life, World, now, up_to};
use crate::Result;
use crate::process::Identity;
use crate::settings::Values;
use crate::teams::{Group, Member};

/// A rank that has not closed by this virtual time waits for ever.
const LONGEST_RUN: Duration = Duration::from_secs(300);
/// The same for turns of each rank, since ranks that keep each other busy let little time pass.
const MOST_TURNS: u64 = 500_000;

pub type Program = for<'a> fn(&'a Rank, &'a Scenario) -> Running<'a, Result<()>>;

fn world_group(scenario: &Scenario, settings: &Values) -> Group {
    let member = |(peer, &host): (u32, &u32)| {
        let identity = Identity { world_rank: Some(peer as usize), process: bytemuck::Zeroable::zeroed() };
        Member { peer, host, domain: 0, identity: Arc::new(identity) }
    };
    Group {
        members: (0..).zip(&scenario.hosts).map(member).collect(),
        oversubscribed: scenario.oversubscribed,
        link_speed: None,
        single_copy: scenario.local.rendezvous_from < usize::MAX,
        reproducible: false,
        is_farm: false,
        tuning: Arc::new(settings.tune.clone()),
    }
}

/// A process's life: its program until that ends or the rank leaves, and then the close.
async fn main(rank: &Rank, scenario: &Scenario, program: Program) {
    // No program uses this team, and it is never dropped.
    let spare = rank.world().child(1, "duplicate", &(0..scenario.hosts.len()).collect::<Vec<_>>());
    let mut running = program(rank, scenario);
    let poll = |context: &mut Context| match rank.departure.get() {
        None => running.as_mut().poll(context).map(|result| (result.is_ok(), None)),
        departure => Poll::Ready((false, departure)),
    };
    let (has_finished, departure) = poll_fn(poll).await;
    rank.departure.set(Some(Fault::Leave));
    drop(running);
    if departure.is_some() {
        program::start_unmatched(&spare);
    }
    rank.skips_calls.set(rank.skips_calls.get() || !has_finished);
    world::with(|world| world.ledger.has_left_early |= !has_finished);
    rank.close(departure == Some(Fault::Panic)).await;
}

/// Returns whether the fault has struck. A time-out counts only once its deadline has passed.
fn strike(fault: Fault, rank: &Rank) -> bool {
    let is_running = rank.departure.get().is_none();
    match fault {
        Fault::Kill => world::with(|world| world.end_process(rank.id, Life::Killed)),
        Fault::Stop => world::with(|world| {
            let length = Duration::from_millis(pick(&mut world.rng, &[5, 150, 700, 2500, 5000]));
            world.processes[rank.id as usize].stopped_until = now() + length;
            world.wake(rank.id, now() + length);
        }),
        Fault::Partition => {
            return world::with(|world| {
                let (hosts, others) = (world.scenario.hosts.clone(), world.rng.u128(..) & world.rng.u128(..));
                let is_cut_off =
                    |&host: &u32| host == hosts[rank.id as usize] || others >> (host % 128) & 1 == 1;
                let sides: Vec<bool> = hosts.iter().map(is_cut_off).collect();
                let length =
                    Duration::from_millis(pick(&mut world.rng, &[50, 1000, 3100, 3600, 5000, 1 << 30]));
                world.note(rank.id, &format!("the sides are {sides:?}, for {length:?}"));
                sides.contains(&false).then(|| world.partition(sides, length)).is_some()
            });
        }
        Fault::TimeOut => rank.has_short_deadlines.set(true),
        Fault::Leave | Fault::Panic if is_running => rank.departure.set(Some(fault)),
        Fault::Revoke if is_running => rank.revoke_all(),
        Fault::Leave | Fault::Panic | Fault::Revoke => return false,
    }
    fault != Fault::TimeOut
}

pub fn inflict(fault: Fault, rank: &Rank) {
    world::with(|world| {
        world.note(rank.id, &format!("suffers {fault:?}"));
        // A stopped rank is waited for. One that is stopped as it closes may miss the end of the barrier.
        world.ledger.errors_are_due |= fault != Fault::Stop;
        world.ledger.closes_may_be_forced = true;
        world
            .ledger
            .lost
            .extend(matches!(fault, Fault::Kill | Fault::Leave | Fault::Panic).then_some(rank.id));
        world.wake(rank.id, now());
    });
    if strike(fault, rank) {
        world::with(|world| world.count(fault.name()));
    }
}

/// Gives a rank a turn, and returns whether anything happened.
fn turn(rank: &Rank, application: &mut Running) -> bool {
    rank.tick();
    if application.as_mut().poll(&mut Context::from_waker(Waker::noop())).is_ready() {
        return true;
    }
    // A waiting thread spins for a while. Then, or while the application computes, the progress thread takes over.
    let moved = rank.moved.take();
    let is_awake = moved || rank.once_in(3) || rank.engine(|engine| engine.sweep());
    let is_parking = rank.engine(|engine| engine.subsystems().coll.len() > engine.subsystems().coll.ready());
    world::with(|world| {
        if is_parking {
            world.count("turns with parked collectives");
        }
        if is_awake {
            let delay = up_to(&mut world.rng, world.scenario.longest_turn);
            world.wake(rank.id, now() + delay);
        }
    });
    moved
}

/// Runs a program on all ranks until each has closed or was killed, and returns the world as it is then.
///
/// # Panics
/// If any check fails.
pub fn run(scenario: &Scenario, program: Program) -> World {
    World::begin(scenario);
    world::with(|world| world.ledger.errors_are_due = scenario.has_timeout());
    let (settings, size) = (scenario.settings().values, scenario.hosts.len());
    let group = Arc::new(world_group(scenario, &settings));
    let ranks: Vec<Rank> = (0..size as u32).map(|id| Rank::new(id, scenario, &settings, &group)).collect();
    let mut applications: Vec<Running> =
        ranks.iter().map(|rank| Box::pin(main(rank, scenario, program)) as Running).collect();

    let (mut faults, mut busy_turns, mut turns) = (scenario.faults.iter().peekable(), 0, 0);
    while let Some(id) = world::with(World::next_turn) {
        turns += 1;
        if now() > LONGEST_RUN || turns > MOST_TURNS * size as u64 {
            let waiting = ranks.iter().filter(|rank| !world::with(|world| world.has_ended(rank.id)));
            panic!(
                "ranks wait for ever:\n{}",
                waiting.take(16).map(Rank::describe).collect::<Vec<_>>().join("\n")
            );
        }
        busy_turns += u64::from(turn(&ranks[id as usize], &mut applications[id as usize]));
        if let Some(&(_, fault)) = faults.next_if(|(after, _)| busy_turns >= *after) {
            busy_turns = 0;
            // The rank that has just had its turn may be in the middle of telling the others something.
            let victim =
                world::with(|world| if world.rng.bool() { id } else { world.rng.u32(..size as u32) });
            if !world::with(|world| world.has_ended(victim)) {
                inflict(fault, &ranks[victim as usize]);
            }
        }
    }
    let all_closed = world::with(|world| {
        assert!(world.processes.iter().all(|it| it.has_ended()), "a rank has had no tick");
        world.processes.iter().all(|it| it.life == Life::Closed)
    });
    // The engines are still there, so a buffer that one has not given back shows.
    drop(applications);
    assert!(!all_closed || world::with(|world| world.ledger.buffers) == 0, "an operation has never ended");
    drop(ranks);
    let world = World::end();
    assert!(
        world.ledger.released.iter().all(|it| it.is_untouched()),
        "a buffer was written after its operation"
    );
    world
}
