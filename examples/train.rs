//! Data-parallel training: each rank learns from its own samples, and all average their gradients.
//!
//! The gradient is computed a bucket at a time, and each bucket travels while the next is computed.
//!
//!     allhands run -n 4 target/release/examples/train

use allhands::{Allreduce, Avg, Context};

const WEIGHTS: usize = 256;
const BUCKET: usize = 64;
const SAMPLES_PER_RANK: usize = 1024;
const STEPS: usize = 100;
const LEARNING_RATE: f32 = 2.0;

/// Fits a linear model to samples of a known one.
pub fn main() -> allhands::Result<()> {
    let context = Context::from_env()?;
    let world = context.world();

    let truth = noise(0, WEIGHTS);
    let samples = noise(1 + world.rank() as u64, SAMPLES_PER_RANK * WEIGHTS);
    let labels: Vec<f32> = samples.chunks(WEIGHTS).map(|sample| dot(sample, &truth)).collect();

    let mut weights = noise(1000 + world.rank() as u64, WEIGHTS);
    world.bcast(&mut weights, 0)?;

    let mut gradient = vec![0.0; WEIGHTS];
    for step in 0..=STEPS {
        let predictions = samples.chunks(WEIGHTS).map(|sample| dot(sample, &weights));
        let errors: Vec<f32> =
            predictions.zip(&labels).map(|(prediction, label)| prediction - label).collect();
        let mut loss = [dot(&errors, &errors) / SAMPLES_PER_RANK as f32];

        world.scope(|s| {
            s.start(Allreduce::new(&mut loss, Avg))?;
            for (index, bucket) in gradient.chunks_mut(BUCKET).enumerate() {
                backward(&samples, &errors, index * BUCKET, bucket);
                s.start(Allreduce::new(bucket, Avg))?;
            }
            Ok(())
        })?;

        weights.iter_mut().zip(&gradient).for_each(|(weight, slope)| *weight -= LEARNING_RATE * slope);
        if world.rank() == 0 && step % 20 == 0 {
            println!("step {step:3}: loss {:.3e}", loss[0]);
        }
    }

    let distance = weights.iter().zip(&truth).map(|(found, real)| (found - real).abs()).fold(0.0, f32::max);
    assert!(distance < 1e-3, "a weight is off by {distance}");
    let mut first = weights.clone();
    world.bcast(&mut first, 0)?;
    assert!(weights == first, "this rank's model differs from rank 0's");
    if world.rank() == 0 {
        println!("{} ranks hold the same model, within {distance:.1e} of the true one", world.size());
    }
    context.close()
}

/// Fills `bucket` with the slopes of the weights from `first` on.
fn backward(samples: &[f32], errors: &[f32], first: usize, bucket: &mut [f32]) {
    bucket.fill(0.0);
    for (sample, error) in samples.chunks(WEIGHTS).zip(errors) {
        let share = error / SAMPLES_PER_RANK as f32;
        bucket.iter_mut().zip(&sample[first..]).for_each(|(slope, feature)| *slope += share * feature);
    }
}

fn dot(left: &[f32], right: &[f32]) -> f32 {
    left.iter().zip(right).map(|(a, b)| a * b).sum()
}

/// Pseudo-random numbers between -1 and 1.
fn noise(seed: u64, length: usize) -> Vec<f32> {
    let mut random = fastrand::Rng::with_seed(seed);
    (0..length).map(|_| 2.0 * random.f32() - 1.0).collect()
}
