//! Trains a linear model on several ranks, loses one of them half way, and still finds the right weights.
//!
//! ```text
//! allhands run -n 5 --keep-going target/release/examples/recover
//! ```

use allhands::{Context, Result, Sum, Team};

const TRUTH: [f64; 4] = [2.0, -3.0, 0.5, 1.0];
const SAMPLES: usize = 1000;
const STEPS: usize = 200;
const RATE: f64 = 1.0;

/// This rank of the world is killed at this step.
const CRASH: (usize, usize) = (2, STEPS / 2);

/// Any rank can make any sample, as it could read any part of a data set.
fn sample(index: usize) -> ([f64; 4], f64) {
    let features = [1.0, 2.0, 3.0, 5.0].map(|frequency: f64| (frequency * index as f64).sin());
    (features, dot(&features, &TRUTH))
}

fn dot(a: &[f64; 4], b: &[f64; 4]) -> f64 {
    a.iter().zip(b).map(|(a, b)| a * b).sum()
}

/// The gradient over all samples, which the team's ranks share out among themselves.
fn gradient(team: &Team, weights: &[f64; 4]) -> Result<[f64; 4]> {
    let mut gradient = [0.0; 4];
    for (features, label) in (team.rank()..SAMPLES).step_by(team.size()).map(sample) {
        let error = (dot(&features, weights) - label) / SAMPLES as f64;
        gradient.iter_mut().zip(features).for_each(|(sum, feature)| *sum += error * feature);
    }
    team.allreduce(&mut gradient, Sum)?;
    Ok(gradient)
}

/// Trains, and repeats on the survivors any step that fails.
pub fn main() -> Result<()> {
    let world = Context::from_env()?.world();
    let (mut team, mut weights, mut step) = (world.clone(), [0.0; 4], 0);
    while step < STEPS {
        if (world.rank(), step) == CRASH {
            // SAFETY: it takes no pointers.
            unsafe { libc::raise(libc::SIGKILL) };
        }
        // A step may fail on some ranks and succeed on others. It counts only if it worked for all.
        let outcome = gradient(&team, &weights);
        if team.agree(outcome.is_ok())? {
            weights.iter_mut().zip(outcome?).for_each(|(weight, slope)| *weight -= RATE * slope);
            step += 1;
        } else {
            team = team.shrink()?;
            if team.rank() == 0 {
                outcome.err().inspect(|error| println!("{error}"));
                println!("repeating step {step} on {} ranks", team.size());
            }
        }
    }
    assert!(weights.iter().zip(TRUTH).all(|(weight, truth)| (weight - truth).abs() < 1e-9), "{weights:?}");
    if team.rank() == 0 {
        println!("{} of {} ranks found the weights {weights:.6?}", team.size(), world.size());
    }
    Ok(())
}
