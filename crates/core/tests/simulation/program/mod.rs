//! The random program that all ranks run.
//!
//! It has phases, and each of those has steps. All ranks draw the same steps from the seed. A step may leave
//! operations outstanding, which are awaited later and in any order. It waits only for what the other ranks start in
//! that step or before it, so the program cannot deadlock by itself. After each phase the ranks agree on whether it
//! worked, and shrink their team if not.
//!
//! To add an operation, give it a line in [`STEPS`].

pub mod collectives;
pub mod farm;
pub mod irregular;
mod messages;
mod remote_memory;

use std::pin::Pin;
use std::rc::Rc;
use std::time::Duration;

use fastrand::Rng;

use super::rank::{Rank, Request};
use super::scenario::{Scenario, pick};
use super::team::Team;
use super::world;
use crate::Result;

/// No block and no message has more words. It is more than a payload holds on either transport.
const LONGEST: usize = 8400;

pub type Running<'a, T = ()> = Pin<Box<dyn Future<Output = T> + 'a>>;

type Action = for<'a, 'b> fn(Step<'a, 'b>) -> Running<'b, Result<()>>;

/// The steps, with how often each is drawn.
const STEPS: &[(u32, &str, Action)] = &[
    (8, "a collective", |step| Box::pin(collectives::one(step))),
    (1, "many collectives", |step| Box::pin(collectives::many(step))),
    (5, "tagged messages", |step| Box::pin(messages::tagged(step))),
    (1, "active messages", |step| Box::pin(messages::active(step))),
    (1, "remote access", |step| Box::pin(remote_memory::access(step))),
    (1, "a one-sided alltoall", |step| Box::pin(remote_memory::alltoall(step))),
    (2, "a split", |step| Box::pin(split(step))),
    (1, "the drop of a team", |step| Box::pin(drop_team(step))),
];

/// Further steps, for the programs of even seeds. Those of odd seeds go deeper into the others.
const IRREGULAR_STEPS: &[(u32, &str, Action)] = &[
    (6, "vectors of unknown length", |step| Box::pin(irregular::vectors(step))),
    (3, "a neighbour exchange", |step| Box::pin(irregular::neighbours(step))),
    (1, "a fused collective", |step| Box::pin(irregular::fused(step))),
    (2, "synchronous sends", |step| Box::pin(messages::synchronous(step))),
];

/// What a rank holds during a phase.
pub struct Phase<'a> {
    /// The first is the team that the phase runs on. This rank may be no member of the others, or have dropped them.
    teams: Vec<Option<Rc<Team<'a>>>>,
    outstanding: Vec<Request<'a>>,
}

pub struct Step<'a, 'b> {
    team: Rc<Team<'a>>,
    /// All ranks of the team draw the same from it.
    rng: Rng,
    phase: &'b mut Phase<'a>,
}

impl<'a> Step<'a, '_> {
    /// Keeps a request to be awaited later, or now and then drops it.
    fn keep_or_drop(&mut self, request: Request<'a>) {
        if !self.team.rank.once_in(10) {
            self.phase.outstanding.push(request);
        }
    }

    /// A number of words: none, a few, about a piece's worth, or several pieces.
    fn length(&mut self) -> usize {
        let (least, most) = pick(
            &mut self.rng,
            &[(0, 1), (1, 8), (1, 8), (1, 300), (1020, 1030), (1000, 4000), (8100, LONGEST)],
        );
        self.rng.usize(least..=most)
    }
}

async fn split(mut step: Step<'_, '_>) -> Result<()> {
    let choices: Vec<_> =
        (0..step.team.size()).map(|_| (step.rng.u32(..6).div_ceil(3), step.rng.u32(..3))).collect();
    let (colour, key) = choices[step.team.own];
    let team = step.team.split(colour, key).await?;
    *step.phase.teams.last_mut().expect("each step has a place") = team.map(Rc::new);
    Ok(())
}

async fn drop_team(step: Step<'_, '_>) -> Result<()> {
    for place in &mut step.phase.teams[1..] {
        place.take_if(|team| team.id == step.team.id);
    }
    Ok(())
}

impl<'a> Phase<'a> {
    async fn run(&mut self, rank: &'a Rank, mut rng: Rng, scenario: &Scenario) -> Result<()> {
        let all = STEPS.iter().chain(IRREGULAR_STEPS.iter().filter(|_| scenario.seed.is_multiple_of(2)));
        let table: Vec<_> = all.flat_map(|step| std::iter::repeat_n(step, step.0 as usize)).collect();
        // The places of the teams that some rank may have.
        let mut made = vec![0];
        for _ in 0..rng.usize(1..=scenario.steps) {
            let (&(_, name, action), place) = (pick(&mut rng, &table), pick(&mut rng, &made));
            let rng = rng.fork();
            made.extend((name == "a split").then_some(self.teams.len()));
            self.teams.push(None);
            if let Some(team) = self.teams[place].clone() {
                rank.doing.set(name);
                world::with(|world| {
                    world.record(rank.id, name, format_args!("begins {name} in {:x}", team.id))
                });
                action(Step { team, rng, phase: self }).await?;
            }
            if rank.once_in(3) {
                // A long pause makes the other ranks probe this one.
                rank.pause(Duration::from_micros(if rank.once_in(20) { 600_000 } else { 300 })).await;
            }
            while !self.outstanding.is_empty() && !rank.once_in(3) {
                self.wait_for_one(rank).await?;
            }
        }
        while !self.outstanding.is_empty() {
            self.wait_for_one(rank).await?;
        }
        Ok(())
    }

    async fn wait_for_one(&mut self, rank: &Rank) -> Result<()> {
        rank.doing.set("waiting for an outstanding operation");
        let index = world::with(|world| world.rng.usize(..self.outstanding.len()));
        self.outstanding.swap_remove(index).wait().await.map(drop)
    }
}

/// An error ends it, as `?` in `main` would.
pub async fn random(rank: &Rank, scenario: &Scenario) -> Result<()> {
    let (mut rng, mut team) = (Rng::with_seed(scenario.seed ^ 0x5EED), Rc::new(rank.world()));
    let recovers = rng.u8(..4) != 0;
    for phases_left in (0..scenario.phases).rev() {
        let mut phase = Phase { teams: vec![Some(Rc::clone(&team))], outstanding: Vec::new() };
        let result = phase.run(rank, rng.fork(), scenario).await;
        let (ends_unannounced, shrinks_anyway) = (rng.bool(), rng.u8(..6) == 0);
        if result.is_err() && (!recovers || rank.once_in(10)) || phases_left == 0 && ends_unannounced {
            return result;
        }
        if result.is_err() {
            rank.revoke_all();
            while !phase.outstanding.is_empty() && !rank.once_in(10) {
                _ = phase.wait_for_one(rank).await;
            }
        }
        drop(phase);
        let flags = !(2 << team.own) & !u32::from(result.is_err());
        if team.agree(flags).await? & 1 == 0 || shrinks_anyway {
            team = Rc::new(team.shrink().await?);
        }
    }
    Ok(())
}

/// What a rank that leaves early may have started just before: operations that no other rank will ever match.
pub fn start_unmatched(team: &Team) {
    if team.rank.once_in(2) {
        drop(collectives::start(team, crate::Collective::Allreduce, 1, &mut Rng::with_seed(0)));
    }
    if team.rank.once_in(2) {
        drop(messages::send(team, (team.own + 1) % team.size(), 0, None, LONGEST));
    }
}
