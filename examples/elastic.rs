//! Trains on several ranks, loses one, takes in its replacement, and ends as if nothing had happened.
//!
//! ```text
//! allhands run -n 4 --respawn target/release/examples/elastic
//! ```

use std::time::Duration;

use allhands::{Context, Respawn, Result, Sum, Team};

const SAMPLES: usize = 1000;
const STEPS: f64 = 40.0;
/// How long the survivors wait for a replacement, before they go on without one.
const JOIN_TIMEOUT: Duration = Duration::from_secs(60);

/// This rank of the world is killed at this step.
const CRASH: (usize, f64) = (2, 15.0);

/// The steps taken, a line's slope and offset, and their momentum.
type State = [f64; 5];

/// The gradient of the squared error over every `stride`-th sample from `first` on.
fn gradient([_, slope, offset, ..]: State, first: usize, stride: usize) -> [f64; 2] {
    (first..SAMPLES).step_by(stride).fold([0.0; 2], |[by_slope, by_offset], sample| {
        let x = (sample as f64).sin();
        let error = (slope * x + offset - (3.0 * x - 1.0)) / SAMPLES as f64;
        [by_slope + error * x, by_offset + error]
    })
}

fn descend([step, slope, offset, a, b]: State, gradient: [f64; 2]) -> State {
    let (a, b) = (0.8 * a - 0.2 * gradient[0], 0.8 * b - 0.2 * gradient[1]);
    [step + 1.0, slope + a, offset + b, a, b]
}

/// Gives everybody the state of rank 0. Newcomers come last in a team, so that rank has one.
fn share(team: &mut Team, state: State) -> Result<State> {
    team.retry(|team| {
        let mut shared = state;
        team.bcast(&mut shared, 0).map(|()| shared)
    })
}

/// Trains, and checks the result against one process that trains alone.
pub fn main() -> Result<()> {
    let respawn = Respawn::from_env().expect("start this with `allhands run --respawn`");
    let context = Context::from_env()?;
    let (mut team, mut state) = (context.world(), State::default());
    if let Some(rank) = respawn.replaces {
        team = context.join(&respawn.address, &respawn.token)?;
        state = share(&mut team, state)?;
        println!("the replacement of rank {rank} is rank {}, and starts at step {}", team.rank(), state[0]);
    }
    while state[0] < STEPS {
        if (context.world().rank(), state[0]) == CRASH {
            // SAFETY: it takes no pointers.
            unsafe { libc::raise(libc::SIGKILL) };
        }
        let before = team.size();
        let total = team.retry(|team| {
            let mut part = gradient(state, team.rank(), team.size());
            team.allreduce(&mut part, Sum).map(|_| part)
        })?;
        state = descend(state, total);
        if team.size() < before {
            let listener = (team.rank() == 0).then(|| context.listen(&respawn.address, &respawn.token));
            team = team.grow(listener.transpose()?.as_ref(), before - team.size(), JOIN_TIMEOUT)?;
            state = share(&mut team, state)?;
        }
    }
    let alone = (0..STEPS as usize).fold(State::default(), |state, _| descend(state, gradient(state, 0, 1)));
    assert!(state.iter().zip(alone).all(|(ours, right)| (ours - right).abs() < 1e-12), "{state:?}");
    println!("rank {} of {} has the line {:.3} x + {:.3}", team.rank(), team.size(), state[1], state[2]);
    Ok(())
}
