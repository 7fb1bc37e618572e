//! A sample sort: the ranks agree on splitters, and one alltoallv takes each key to the rank that it belongs on.
//!
//!     allhands run -n 4 target/release/examples/sort

use allhands::{Context, Exscan, Max, Result, Sum, Team};

const KEYS_PER_RANK: usize = 200_000;
const SAMPLES_PER_RANK: usize = 100;

/// Sorts random keys, so that each rank's come after those of the ranks below it.
pub fn main() -> Result<()> {
    let context = Context::from_env()?;
    let world = context.world();

    let mut random = fastrand::Rng::with_seed(world.rank() as u64);
    let mut keys: Vec<u64> = (0..KEYS_PER_RANK).map(|_| random.u64(..)).collect();
    let before = fingerprint(&world, &keys)?;
    keys.sort_unstable();

    let own_samples: Vec<u64> = keys.iter().step_by(KEYS_PER_RANK / SAMPLES_PER_RANK).copied().collect();
    let mut samples = vec![0; SAMPLES_PER_RANK * world.size()];
    world.allgather(&own_samples, &mut samples)?;
    samples.sort_unstable();

    let splitters = samples.iter().step_by(SAMPLES_PER_RANK);
    let mut starts: Vec<usize> =
        splitters.map(|splitter| keys.partition_point(|key| key < splitter)).collect();
    starts.push(keys.len());
    let sent: Vec<usize> = starts.windows(2).map(|pair| pair[1] - pair[0]).collect();
    let mut received = vec![0; world.size()];
    world.alltoall(&sent, &mut received)?;

    let mut sorted = vec![0; received.iter().sum()];
    world.alltoallv(&keys, &sent, &mut sorted, &received)?;
    sorted.sort();

    let mut highest_below = [0];
    world.run(Exscan::new((&[sorted.last().copied().unwrap_or(0)], &mut highest_below), Max))?;
    assert!(highest_below.iter().chain(&sorted).is_sorted(), "a key is on the wrong rank");
    assert_eq!(fingerprint(&world, &sorted)?, before, "keys were lost or changed");
    if world.rank() == 0 {
        println!("sorted {} keys on {} ranks", before[0], world.size());
    }
    context.close()
}

/// The number of all ranks' keys, and their wrapped sum.
fn fingerprint(world: &Team, keys: &[u64]) -> Result<[u64; 2]> {
    let mut totals = [keys.len() as u64, keys.iter().copied().fold(0, u64::wrapping_add)];
    world.allreduce(&mut totals, Sum)?;
    Ok(totals)
}
