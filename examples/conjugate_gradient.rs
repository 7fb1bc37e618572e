//! Solves a sparse linear system by conjugate gradients. Each rank holds a band of the rows.
//!
//!     allhands run -n 4 target/release/examples/conjugate_gradient

use std::ops::Range;

use allhands::{Context, Max, Result, Sum, Team};

/// The matrix is the five-point Laplacian on a square grid of this side.
const SIDE: usize = 47;
const UNKNOWNS: usize = SIDE * SIDE;

/// Solves a system whose solution is known.
pub fn main() -> Result<()> {
    let context = Context::from_env()?;
    let world = context.world();

    let edge = |rank| rank * UNKNOWNS / world.size();
    let bands: Vec<Range<usize>> = (0..world.size()).map(|rank| edge(rank)..edge(rank + 1)).collect();
    let rows = &bands[world.rank()];
    let truth: Vec<f64> = (0..UNKNOWNS).map(|row| (row as f64).sin()).collect();

    let mut solution = vec![0.0; rows.len()];
    let mut residual = multiply(rows, &truth);
    let mut direction = residual.clone();
    let mut whole_direction = vec![0.0; UNKNOWNS];
    let mut square = dot(&world, &residual, &residual)?;
    let mut iterations = 0;
    // All ranks get the same bits from a reduction, so all leave the loop together.
    while square > 1e-20 && iterations < UNKNOWNS {
        world.allgatherv(&direction, &mut whole_direction, &bands)?;
        let image = multiply(rows, &whole_direction);
        let step = square / dot(&world, &direction, &image)?;
        solution.iter_mut().zip(&direction).for_each(|(x, d)| *x += step * d);
        residual.iter_mut().zip(&image).for_each(|(r, i)| *r -= step * i);
        let previous = std::mem::replace(&mut square, dot(&world, &residual, &residual)?);
        direction.iter_mut().zip(&residual).for_each(|(d, r)| *d = r + square / previous * *d);
        iterations += 1;
    }

    let errors = solution.iter().zip(&truth[rows.clone()]).map(|(found, real)| (found - real).abs());
    let mut worst = [errors.max_by(f64::total_cmp).unwrap_or(0.0)];
    world.allreduce(&mut worst, Max)?;
    assert!(worst[0] < 1e-8, "an unknown is off by {}", worst[0]);
    if world.rank() == 0 {
        println!("solved for {UNKNOWNS} unknowns in {iterations} iterations, within {:.1e}", worst[0]);
    }
    context.close()
}

/// These rows of the matrix times `vector`.
fn multiply(rows: &Range<usize>, vector: &[f64]) -> Vec<f64> {
    let at = |x: usize, y: usize| if x < SIDE && y < SIDE { vector[y * SIDE + x] } else { 0.0 };
    let row = |(x, y): (usize, usize)| {
        4.0 * at(x, y) - at(x.wrapping_sub(1), y) - at(x + 1, y) - at(x, y.wrapping_sub(1)) - at(x, y + 1)
    };
    rows.clone().map(|index| row((index % SIDE, index / SIDE))).collect()
}

/// The dot product of two vectors, of which this rank has a band each.
fn dot(world: &Team, left: &[f64], right: &[f64]) -> Result<f64> {
    let mut sum = [left.iter().zip(right).map(|(a, b)| a * b).sum::<f64>()];
    world.allreduce(&mut sum, Sum)?;
    Ok(sum[0])
}
