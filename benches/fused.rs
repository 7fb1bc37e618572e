//! An allreduce of 300 small bf16 tensors between two ranks: in separate calls, packed by hand, and fused.
//!
//! Packing by hand keeps its buffer from call to call. The ways take turns, and each figure is a median.

use std::time::{Duration, Instant};

use allhands::{Allreduce, Avg, Context, Fused, Result, Team, bf16};

const TENSORS: usize = 300;
const REPEATS: usize = 201;

/// One way to reduce the tensors. It may use the last argument to pack them.
type Way = fn(&Team, &mut [Vec<bf16>], &mut Vec<bf16>) -> Result<()>;

fn separately(world: &Team, tensors: &mut [Vec<bf16>], _: &mut Vec<bf16>) -> Result<()> {
    tensors.iter_mut().try_for_each(|tensor| world.allreduce(tensor, Avg))
}

fn by_hand(world: &Team, tensors: &mut [Vec<bf16>], packed: &mut Vec<bf16>) -> Result<()> {
    packed.clear();
    tensors.iter().for_each(|tensor| packed.extend_from_slice(tensor));
    world.allreduce(packed, Avg)?;
    let mut rest = &packed[..];
    for tensor in tensors {
        let own;
        (own, rest) = rest.split_at(tensor.len());
        tensor.copy_from_slice(own);
    }
    Ok(())
}

fn fused(world: &Team, tensors: &mut [Vec<bf16>], _: &mut Vec<bf16>) -> Result<()> {
    world.run(Allreduce::new(Fused::new(tensors), Avg)).map(drop)
}

/// The median microseconds of each of these ways.
fn measure<const N: usize>(world: &Team, tensors: &mut [Vec<bf16>], ways: [Way; N]) -> Result<[f64; N]> {
    let (mut times, mut packed) = (ways.map(|_| Vec::<Duration>::new()), Vec::new());
    for _ in 0..REPEATS {
        for (way, times) in ways.iter().zip(&mut times) {
            world.barrier()?;
            let start = Instant::now();
            way(world, tensors, &mut packed)?;
            times.push(start.elapsed());
        }
    }
    Ok(times.map(|mut times| times.select_nth_unstable(REPEATS / 2).1.as_secs_f64() * 1e6))
}

fn main() -> Result<()> {
    println!("transport  mean elements  separate µs  by hand µs  fused µs  fused / by hand");
    for transport in ["tcp", "shm"] {
        Context::builder().shared_memory(transport == "shm").devices("lo").threads(2, |world| {
            for mean in [32, 512, 4096] {
                let tensor = |index: usize| vec![bf16::ONE; mean * (index % 3 + 1) / 2];
                let mut tensors: Vec<_> = (0..TENSORS).map(tensor).collect();
                let [separate] = measure(world, &mut tensors, [separately])?;
                let [hand, fused] = measure(world, &mut tensors, [by_hand, fused])?;
                if world.rank() == 0 {
                    let ratio = fused / hand;
                    println!("{transport:9} {mean:14} {separate:12.1} {hand:11.1} {fused:9.1} {ratio:16.2}");
                }
            }
            Ok(())
        })?;
    }
    Ok(())
}
