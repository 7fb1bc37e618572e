//! Why a call runs the way it does.

use super::{Simulation, TeamCall, Traffic, simulate};
use crate::{Choice, Machine, Schedule, SelectError, Tuning, candidates, estimate, select};

/// The choice for a call, beside the alternatives.
#[derive(Clone, Debug)]
pub struct Explanation {
    /// What selection chooses.
    pub choice: Choice,
    /// The choice, and each other algorithm at its best radix, the fastest estimate first.
    pub candidates: Vec<Candidate>,
}

/// One way to run a call.
#[derive(Clone, Copy, Debug)]
pub struct Candidate {
    /// The algorithm and its settings.
    pub choice: Choice,
    /// The closed-form estimate, in nanoseconds.
    pub estimate: f64,
    /// The largest figures of any rank; without a simulation, of the root and the first and last ranks.
    pub busiest: Traffic,
    /// The simulation, unless it has too many messages.
    pub simulation: Option<Simulation>,
}

/// Compares the candidates for a call. It simulates the choice and then the others, the most promising first,
/// as far as a `budget` of about this many messages goes.
pub fn explain(
    call: &TeamCall,
    tuning: &Tuning,
    machine: &Machine,
    mut budget: usize,
) -> Result<Explanation, SelectError> {
    let (shape, topology) = (&call.shape, call.topology);
    let chosen = select(shape, topology, tuning)?;
    let timed = |choice| (choice, estimate(shape, topology, choice, machine));
    let mut others: Vec<_> = candidates(shape, topology).into_iter().map(timed).collect();
    others.sort_by(|a, b| a.1.total_cmp(&b.1));

    let mut listed = Vec::<Candidate>::new();
    for (choice, estimate) in [timed(chosen)].into_iter().chain(others) {
        if listed.iter().any(|candidate| candidate.choice.algorithm == choice.algorithm) {
            continue;
        }
        let (busiest, work) = sample(call, choice);
        let simulation = budget.checked_sub(work).map(|left| {
            budget = left;
            simulate(call, choice, machine)
        });
        let busiest = simulation.map_or(busiest, |simulation| simulation.busiest);
        listed.push(Candidate { choice, estimate, busiest, simulation });
    }
    listed.sort_by(|a, b| a.estimate.total_cmp(&b.estimate));
    Ok(Explanation { choice: chosen, candidates: listed })
}

/// The largest figures of a few ranks, and a guess at the work of simulating them all.
fn sample(call: &TeamCall, choice: Choice) -> (Traffic, usize) {
    let (size, mut schedule) = (call.topology.size(), Schedule::default());
    let mut look_at = |rank| {
        let arguments = call.rank(rank);
        arguments.build(call.topology, rank, choice, &mut schedule);
        let plans = schedule.stages.iter().map(|stage| (stage.segments, &stage.plan));
        let steps = plans.map(|(segments, plan)| segments * (plan.steps.len() + plan.links.len()) / 2);
        (Traffic::of(&schedule), steps.sum::<usize>() + (arguments.input.len() + arguments.output.len()) / 8)
    };
    let special = [call.shape.root, 0, size - 1].map(&mut look_at);
    // A prime stride keeps the samples out of step with hosts and radices.
    let typical = [1, 2, 3, 4, 5].map(|sample| look_at(((sample * 1_000_003) % u64::from(size)) as u32).1);
    let work = (typical.iter().sum::<usize>() / typical.len() + 1).saturating_mul(size as usize);
    (special.into_iter().fold(Traffic::default(), |most, (traffic, _)| most.max(traffic)), work)
}
