//! Heat flows on the wall of a tube whose ends are kept cold. Each rank owns a tile, inside a frame of ghost cells.
//!
//! The rows of the frame are contiguous and its columns are strided. One prepared exchange fills all four.
//!
//!     allhands run -n 4 target/release/examples/halo_2d

use std::f64::consts::{PI, TAU};

use allhands::{Context, Max, NeighbourExchange, Result, Strided};

const ROWS: usize = 12;
const COLUMNS: usize = 20;
/// With the frame.
const WIDTH: usize = COLUMNS + 2;
const STEPS: i32 = 100;

/// Lets a wave fade, and compares it with the exact solution.
pub fn main() -> Result<()> {
    let context = Context::from_env()?;
    let world = context.world();
    // Only the second axis wraps around. Beyond the first there is nobody, so those ghost cells stay at zero.
    let grid = world.grid([0, 0], [false, true])?;
    let graph = grid.graph(&[[-1, 0], [1, 0], [0, -1], [0, 1]])?;

    let ([tiles_along, tiles_around], [tile_row, tile_column]) = (grid.shape(), grid.coordinates());
    let (along, around) = (PI / (tiles_along * ROWS + 1) as f64, TAU / (tiles_around * COLUMNS) as f64);
    let wave = |cell: usize| {
        let (row, column) = (tile_row * ROWS + cell / WIDTH, tile_column * COLUMNS + cell % WIDTH);
        (along * row as f64).sin() * (around * column as f64).cos()
    };
    let own_cells = || (1..=ROWS).flat_map(|row| (1..=COLUMNS).map(move |column| row * WIDTH + column));
    let mut next = vec![0.0; (ROWS + 2) * WIDTH];
    own_cells().for_each(|cell| next[cell] = wave(cell));

    let row = |row| Strided::subarray([ROWS + 2, WIDTH], [row..row + 1, 1..COLUMNS + 1]);
    let column = |column| Strided::subarray([ROWS + 2, WIDTH], [1..ROWS + 1, column..column + 1]);
    let edges = [row(1), row(ROWS), column(1), column(COLUMNS)];
    let ghosts = [row(0), row(ROWS + 1), column(0), column(COLUMNS + 1)];
    let mut halo = world.prepare(NeighbourExchange::new(&graph, next.clone(), edges, ghosts))?;

    for _ in 0..STEPS {
        let heat = halo.start()?.try_buffers()?;
        for cell in own_cells() {
            let beside = heat[cell - WIDTH] + heat[cell + WIDTH] + heat[cell - 1] + heat[cell + 1];
            next[cell] = (4.0 * heat[cell] + beside) / 8.0;
        }
        std::mem::swap(heat, &mut next);
    }

    let (heat, fading) = (halo.try_into_buffers()?, ((2.0 + along.cos() + around.cos()) / 4.0).powi(STEPS));
    let mut error = [own_cells().map(|cell| (heat[cell] - fading * wave(cell)).abs()).fold(0.0, f64::max)];
    world.allreduce(&mut error, Max)?;
    assert!(error[0] < 1e-12, "the error is {}", error[0]);
    if world.rank() == 0 {
        println!(
            "on {tiles_along} x {tiles_around} tiles the wave has faded to {fading:.4}, within {:.1e} of exact",
            error[0]
        );
    }
    Ok(())
}
