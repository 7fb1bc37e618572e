//! Heat flows along a ring of cells. Each rank owns a stretch of them, with a ghost entry on either side.
//!
//!     allhands run -n 4 target/release/examples/halo

use std::f64::consts::TAU;

use allhands::{Context, Max, RecvFrom, Result, SendTo};

const CELLS_PER_RANK: usize = 50;
const STEPS: i32 = 300;
const LEFTWARD: u64 = 0;
const RIGHTWARD: u64 = 1;

fn diffuse(cells: &[f64]) -> f64 {
    (cells[0] + 2.0 * cells[1] + cells[2]) / 4.0
}

/// Lets a sine wave fade, and compares it with the exact solution.
pub fn main() -> Result<()> {
    let context = Context::from_env()?;
    let world = context.world();
    let (rank, size) = (world.rank(), world.size());
    let (left, right) = ((rank + size - 1) % size, (rank + 1) % size);

    let angle = TAU / (CELLS_PER_RANK * size) as f64;
    let wave = |cell: usize| (angle * (rank * CELLS_PER_RANK + cell) as f64).sin();
    let mut heat: Vec<f64> = (0..CELLS_PER_RANK + 2).map(wave).collect();
    let mut next = heat.clone();

    for _ in 0..STEPS {
        let (left_ghost, rest) = heat.split_at_mut(1);
        let (own, right_ghost) = rest.split_at_mut(CELLS_PER_RANK);
        world.scope(|s| {
            s.start(RecvFrom::new(left_ghost, left, RIGHTWARD))?;
            s.start(RecvFrom::new(right_ghost, right, LEFTWARD))?;
            s.start(SendTo::new(&own[..1], left, LEFTWARD))?;
            s.start(SendTo::new(&own[CELLS_PER_RANK - 1..], right, RIGHTWARD))?;
            // The inner cells need no ghosts, so they are done while those travel.
            next[2..].iter_mut().zip(own.windows(3)).for_each(|(cell, around)| *cell = diffuse(around));
            Ok(())
        })?;
        for edge in [1, CELLS_PER_RANK] {
            next[edge] = diffuse(&heat[edge - 1..]);
        }
        std::mem::swap(&mut heat, &mut next);
    }

    let fading = (angle / 2.0).cos().powi(2 * STEPS);
    let errors = (1..=CELLS_PER_RANK).map(|cell| (heat[cell] - fading * wave(cell)).abs());
    let mut error = [errors.fold(0.0, f64::max)];
    world.allreduce(&mut error, Max)?;
    assert!(error[0] < 1e-12, "the error is {}", error[0]);
    if rank == 0 {
        println!("after {STEPS} steps the wave has faded to {fading:.4}, within {:.1e} of exact", error[0]);
    }
    Ok(())
}
