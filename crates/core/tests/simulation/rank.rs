//! One rank: the real engine, and what stands in for the runtime around it.
//!
//! The application is a future, which the run polls in the rank's turns. It drives the engine as `runtime` does.

use std::cell::{Cell, RefCell};
use std::future::poll_fn;
use std::sync::Arc;
use std::task::Poll;
use std::time::Duration;

use super::buffer::Buffer;
use super::fabric::{SimulatedLocal, SimulatedNetwork};
use super::scenario::{Fault, Scenario};
use super::team::Team;
use super::world::{self, Life, SYSTEM, Time, now, up_to};
use crate::Result;
use crate::engine::Engine;
use crate::error::{Failure, FailureKind};
use crate::fabric::{Fabric, Local, Network, Route};
use crate::requests::{Deferred, RequestId};
use crate::settings::Values;
use crate::teams::{Group, TeamSlot};

const TICK: Duration = Duration::from_millis(25);
const WORLD_ID: u64 = 1 << 40;

pub struct Rank {
    pub id: u32,
    engine: RefCell<Engine>,
    world: (TeamSlot, Arc<Group>),
    pub next_tick: Cell<Time>,
    /// Whether anything has happened in this turn.
    pub moved: Cell<bool>,
    /// Whether its operations get deadlines that they can hardly meet.
    pub has_short_deadlines: Cell<bool>,
    /// Set if it is to leave its program early, and how.
    pub departure: Cell<Option<Fault>>,
    /// Whether it may have dropped a team without making all the calls that the others made.
    pub skips_calls: Cell<bool>,
    /// What its application does, for the report of a hang.
    pub doing: Cell<&'static str>,
}

impl Rank {
    pub fn new(id: u32, scenario: &Scenario, settings: &Values, group: &Arc<Group>) -> Self {
        let host = scenario.hosts[id as usize];
        let local = Local::Simulated(SimulatedLocal::new(id));
        let has_network = scenario.hosts.iter().any(|&other| other != host);
        let network = has_network.then_some(Network::Simulated(SimulatedNetwork { rank: id }));
        let fabric = Fabric::new(id.into(), Some(local), network);
        let mut engine = Engine::new(settings.clone(), SYSTEM, fabric, None, u64::from(id) << 32);
        engine.update(|sub, _| {
            sub.base.oversubscribed = scenario.oversubscribed;
            for (rank, &other) in (0..).zip(&scenario.hosts) {
                let peer = sub.base.channel.enter(rank);
                let route = match other == host {
                    _ if peer == id => Ok(Route::Myself),
                    true => sub.fabric.add_local_peer(peer, &[]),
                    false => sub.fabric.add_network_peer(peer, &[]),
                };
                sub.base.channel.set_route(peer, route.unwrap(), settings.window);
            }
        });
        let slot = engine.add_team(WORLD_ID, None, id, Arc::clone(group));
        let first_tick = world::with(|world| {
            let first_tick = TICK.mul_f64(world.rng.f64());
            world.wake(id, Time::ZERO);
            world.wake(id, first_tick);
            first_tick
        });
        Self {
            id,
            engine: engine.into(),
            world: (slot, Arc::clone(group)),
            next_tick: first_tick.into(),
            moved: false.into(),
            has_short_deadlines: false.into(),
            departure: None.into(),
            skips_calls: false.into(),
            doing: "starting".into(),
        }
    }

    pub fn world(&self) -> Team<'_> {
        Team::world(self, self.world.0, WORLD_ID, Arc::clone(&self.world.1))
    }

    /// Uses the engine, and then does what it has put off.
    pub fn engine<T>(&self, action: impl FnOnce(&mut Engine) -> T) -> T {
        let mut engine = self.engine.borrow_mut();
        let outcome = action(&mut engine);
        for deferred in engine.requests().deferred.drain(..) {
            if let Deferred::Log(_, line) = deferred {
                world::with(|world| world.note(self.id, &line));
            }
        }
        outcome
    }

    /// The same for a destructor, which does nothing in a process that has ended.
    pub fn clean_up(&self, action: impl FnOnce(&mut Engine)) {
        if !std::thread::panicking() && !world::with(|world| world.has_ended(self.id)) {
            self.moved.set(true);
            self.engine(action);
        }
    }

    /// Runs the watchdog's tick, if it is due.
    pub fn tick(&self) {
        if now() >= self.next_tick.get() {
            self.tick_within(TICK);
            self.engine(|engine| engine.tick((SYSTEM.now)()));
        }
    }

    fn tick_within(&self, time: Duration) {
        self.next_tick.set(now() + time);
        world::with(|world| world.wake(self.id, now() + time));
    }

    /// The time limit of the next operation, in place of its team's.
    pub fn timeout(&self) -> Option<Duration> {
        let limit = self.has_short_deadlines.get().then(|| self.random(Duration::from_micros(100)))?;
        self.tick_within(limit);
        Some(limit)
    }

    fn random(&self, most: Duration) -> Duration {
        world::with(|world| up_to(&mut world.rng, most))
    }

    /// A choice that this rank makes by itself: true once in so many times.
    pub fn once_in(&self, times: u32) -> bool {
        world::with(|world| world.rng.u32(..times) == 0)
    }

    /// Computes for up to this long, while the progress thread acts for it.
    pub async fn pause(&self, most: Duration) {
        let until = now() + self.random(most);
        world::with(|world| world.wake(self.id, until));
        self.until(|| now() >= until).await;
    }

    /// Waits for something that the engine does not announce.
    pub async fn until(&self, mut has_happened: impl FnMut() -> bool) {
        poll_fn(|_| if has_happened() { Poll::Ready(()) } else { Poll::Pending }).await;
        self.moved.set(true);
    }

    /// Checks that a fault explains an error.
    pub fn checked<T>(&self, result: Result<T>) -> Result<T> {
        result.inspect_err(|error| {
            self.skips_calls.set(true);
            world::with(|world| {
                if matches!(error, crate::Error::Timeout { .. }) && self.has_short_deadlines.take() {
                    world.count(Fault::TimeOut.name());
                }
                world.check_error(self.id, error);
            });
        })
    }

    pub fn revoke_all(&self) {
        self.engine(|engine| {
            let slots = engine.base().teams.slots();
            engine
                .revoke(slots, |rank| FailureKind::Revoked.of(rank, format!("rank {rank} revoked the team")));
        });
    }

    /// Closes the context, by the steps and the times of `runtime::context::close`.
    pub async fn close(&self, unwinding: bool) {
        let within = |limit: u64| {
            let end = now() + Duration::from_millis(limit);
            move || now() > end
        };
        self.doing.set("closing");
        self.engine(|engine| {
            engine.begin_close();
            if unwinding {
                engine.abandon(Failure::panic_of);
            }
        });
        let is_settled = || self.engine(|engine| engine.update(|sub, faults| faults.is_settled(sub)));
        self.until(is_settled).await;
        let forced = self.engine(|engine| engine.update(|sub, faults| faults.send_fin(sub, unwinding)));
        let is_late = within(1000);
        self.until(|| self.engine(|it| it.update(|sub, faults| faults.is_fin_acked(&sub.base))) || is_late())
            .await;
        let graceful = !forced && self.closing_barrier().await;
        assert!(
            graceful
                || world::with(|world| world.ledger.closes_may_be_forced || world.scenario.has_timeout()),
            "a close without a fault was forced"
        );
        self.until(is_settled).await;
        let is_late = within(2000);
        self.until(|| !graceful || self.engine(|it| it.update(|sub, _| sub.fabric.is_closed())) || is_late())
            .await;
        let world = self.world.0;
        match self.engine(|engine| engine.update(|sub, faults| faults.late_error(&mut sub.base, world))) {
            Err(error) if self.skips_calls.get() && error.to_string().contains("none of its calls took") => {}
            result => _ = self.checked(result),
        }
        self.engine(|engine| {
            assert_eq!(engine.base().requests.pending(), 0, "an operation outlives its context");
            engine.shut();
        });
        world::with(|world| {
            world.note(self.id, "has closed");
            world.end_process(self.id, Life::Closed);
        });
    }

    /// The barrier on the out-of-band channel, which does not notice failures. Returns whether all ranks came.
    async fn closing_barrier(&self) -> bool {
        self.doing.set("in the closing barrier");
        let (size, slot) = (self.world.1.members.len(), self.world.0);
        world::with(|world| world.ledger.closing += 1);
        let all_came = || world::with(|world| world.ledger.closing == size && !world.is_cut(self.id, 0));
        let (start, mut is_watching, mut loss) = (now(), false, None);
        let has_given_up = |engine: &mut Engine, is_watching: &mut bool, loss: &mut Option<Time>| {
            let waited = now() - start;
            if waited > Duration::from_millis(250) && !std::mem::replace(is_watching, true) {
                engine.update(|sub, faults| faults.watch_neighbours(&mut sub.base, slot));
            }
            *loss = loss.or_else(|| engine.update(|sub, faults| faults.has_lost_a_peer(sub)).then(now));
            engine.base().teams[slot].timeout.is_some_and(|limit| waited > limit)
                || engine.base().gave_up && waited > Duration::from_secs(1)
                || loss.is_some_and(|at| now() - at > Duration::from_millis(500))
        };
        self.until(|| all_came() || self.engine(|engine| has_given_up(engine, &mut is_watching, &mut loss)))
            .await;
        all_came()
    }

    /// What this rank waits for.
    pub fn describe(&self) -> String {
        let pending = self.engine(|engine| {
            let base = engine.base();
            let describe = |id| base.requests[id].subject.describe(&base.teams[base.requests[id].team]);
            base.requests.all_pending().iter().copied().map(describe).collect::<Vec<_>>()
        });
        format!("rank {} is {}, with these operations pending: {pending:#?}", self.id, self.doing.get())
    }
}

/// Is given the buffers of an operation that has succeeded.
type Check = Box<dyn FnOnce(&[Buffer])>;

/// A started operation, which owns its buffers. If it is dropped, the operation runs on and the engine has them.
pub struct Request<'a> {
    rank: &'a Rank,
    pub id: Option<RequestId>,
    buffers: Vec<Buffer>,
    check: Option<Check>,
}

impl<'a> Request<'a> {
    pub fn new(rank: &'a Rank, started: Result<Option<RequestId>>, buffers: Vec<Buffer>) -> Result<Self> {
        rank.moved.set(true);
        Ok(Self { rank, id: rank.checked(started)?, buffers, check: None })
    }

    pub fn checking(mut self, check: impl FnOnce(&[Buffer]) + 'static) -> Self {
        self.check = Some(Box::new(check));
        self
    }

    /// Makes progress for a moment, and returns whether the operation has ended.
    pub fn test(&self) -> bool {
        let Some(id) = self.id else { return true };
        self.rank.engine(|engine| {
            let moved = engine.advance(|engine| engine.has_ended(id));
            self.rank.moved.set(self.rank.moved.get() | moved);
            engine.has_ended(id)
        })
    }

    /// Waits for the operation's end and checks its result. The caller releases the buffers.
    pub async fn wait(mut self) -> Result<Vec<Buffer>> {
        self.rank.until(|| self.test()).await;
        if let Some(id) = self.id.take() {
            self.rank.checked(self.rank.engine(|engine| engine.take(id)).expect("it has ended"))?;
        }
        world::with(|world| {
            world.count("operations that succeeded");
            world.note(self.rank.id, "an operation has succeeded");
        });
        self.check.take().into_iter().for_each(|check| check(&self.buffers));
        Ok(std::mem::take(&mut self.buffers))
    }
}

impl Drop for Request<'_> {
    fn drop(&mut self) {
        if let Some(id) = self.id {
            self.rank.clean_up(|engine| engine.detach(id, Some(Box::new(std::mem::take(&mut self.buffers)))));
        }
    }
}
