//! Collectives over a list of buffers.

use allhands::{Allgather, Allreduce, Bcast, BcastFused, Fused, Reduce, Scatter, Sum, bf16};

use super::*;
use crate::allocation::allocations;
use crate::assert_fails;

/// Cuts a vector in a way that differs from rank to rank, with empty pieces among the others.
fn cut<T: Clone>(all: &[T], rank: usize) -> Vec<Vec<T>> {
    all.chunks(all.len() / 40 + 1 + rank).flat_map(|piece| [piece.to_vec(), Vec::new()]).collect()
}

#[test]
fn a_fused_list_gets_what_one_buffer_would() {
    on_each_net(|world| {
        let (rank, root) = (world.rank(), world.size() - 1);
        for len in [0, 12, 120_000] {
            let own: Vec<bf16> = (0..len).map(|at| bf16::from_f32((at % 97 + rank) as f32 / 7.0)).collect();
            macro_rules! compare {
                ($name:ident $fused:ident $(, $argument:expr)*) => {
                    let expected = world.run($name::new(own.clone() $(, $argument)*)).unwrap();
                    let mut list = cut(&own, rank);
                    world.run($fused::new(Fused::new(&mut list) $(, $argument)*)).unwrap();
                    assert!(list.concat() == expected, stringify!($name));
                };
            }
            compare!(Allreduce Allreduce, Sum);
            compare!(Reduce Reduce, Sum, root);
            compare!(Bcast BcastFused, root);
            compare!(Allgather Allgather);

            let mut list = cut(&own[..if rank == root { len } else { len / world.size() }], rank);
            let expected = world.run(Scatter::new(list.concat(), root)).unwrap();
            world.run(Scatter::new(Fused::new(&mut list), root)).unwrap();
            assert!(list.concat() == expected);
        }
    });
}

#[test]
fn a_fused_list_is_unpacked_however_its_call_ends() {
    for net in [Net::Shm, Net::Tcp] {
        Job::new(2, net).run(|world| {
            let mut list = cut(&[1u32; 30_000], world.rank());
            world.scope(|s| s.start(Allreduce::new(Fused::new(&mut list), Sum)).map(drop)).unwrap();
            assert!(list.concat() == [2; 30_000]);

            drop(world.start(Allreduce::new(Fused::new(list.clone()), Sum)).unwrap());
            let mut fused = world.start(Allreduce::new(Fused::new(list), Sum)).unwrap().wait().unwrap();
            assert!(fused.concat() == [4; 30_000]);
            assert_eq!(allocations(|| world.run(Allreduce::new(&mut fused, Sum)).map(drop)), 0);

            let mut prepared = world.prepare(Allreduce::new(fused, Sum)).unwrap();
            for len in [10, 50_000] {
                prepared.buffers().iter_mut().for_each(Vec::clear);
                prepared.buffers()[1] = vec![3; len];
                prepared.start().unwrap().wait().unwrap();
                assert!(prepared.buffers()[1] == vec![6; len]);
            }

            let mut list = vec![vec![1u32; 2 + world.rank()], vec![1]];
            let result = world.duplicate().unwrap().run(Allreduce::new(Fused::new(&mut list), Sum));
            assert_fails!(result, Mismatch, "3 x u32", "4 x u32");
            world.barrier().unwrap();
        });
    }
}
