//! Element types, operators, closures, and the guarantees about rounding.

use std::fmt::Debug;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::thread::sleep;
use std::time::Duration;

use allhands::*;
use allhands_core::Collective;
use bytemuck::{Pod, Zeroable};

use crate::assert_fails;
use crate::common::{Job, Net};

/// Reduces `value(rank, index)`, and compares with a fold from the left that `finish` is applied to.
fn check<T: Element + PartialEq + Debug>(
    team: &Team,
    operator: impl Operator<T> + Copy,
    value: fn(usize, usize) -> T,
    fold: fn(T, T) -> T,
    finish: fn(T) -> T,
) {
    compare(team, &|values| team.allreduce(values, operator), value, fold, finish);
}

/// The part of `check` that is compiled once for each type, and not for each operator.
#[inline(never)]
fn compare<T: Element + PartialEq + Debug>(
    team: &Team,
    reduce: &dyn Fn(&mut [T]) -> Result<()>,
    value: fn(usize, usize) -> T,
    fold: fn(T, T) -> T,
    finish: fn(T) -> T,
) {
    let mut values: Vec<T> = (0..131).map(|i| value(team.rank(), i)).collect();
    reduce(&mut values).unwrap();
    for (i, &got) in values.iter().enumerate() {
        let wanted = (0..team.size()).map(|rank| value(rank, i)).reduce(fold).unwrap();
        assert_eq!(got, finish(wanted), "element {i} of {}", std::any::type_name::<T>());
    }
}

fn noise(rank: usize, index: usize) -> u128 {
    let seed = (rank * 1_000_003 + index + 1) as u128;
    seed.wrapping_mul(0x9e37_79b9_7f4a_7c15_f39c_c060_5ced_c835).rotate_left(71)
}

/// Floats of many magnitudes, whose sum depends on the order.
fn mixed_float(rank: usize, index: usize) -> f32 {
    let bits = noise(rank, index);
    bits as i32 as f32 * 2f32.powi((bits >> 40) as i32 % 12)
}

fn bits(values: &[f32]) -> Vec<u32> {
    values.iter().map(|value| value.to_bits()).collect()
}

#[test]
fn every_integer_type_has_every_operator() {
    Job::new(3, Net::Mixed).run(|world| {
        macro_rules! integers {
            ($($int:ty),*) => {$({
                let value = |rank: usize, i: usize| if i >> rank & 1 == 0 { noise(rank, i) as $int } else { 0 };
                let same = |value: $int| value;
                check(world, Sum, value, <$int>::wrapping_add, same);
                check(world, Avg, value, <$int>::wrapping_add, |sum| sum / 3);
                check(world, Product, value, <$int>::wrapping_mul, same);
                check(world, Min, value, <$int>::min, same);
                check(world, Max, value, <$int>::max, same);
                check(world, BitAnd, value, |a, b| a & b, same);
                check(world, BitOr, value, |a, b| a | b, same);
                check(world, BitXor, value, |a, b| a ^ b, same);
                check(world, LogicalAnd, value, |a, b| (a != 0 && b != 0).into(), same);
                check(world, LogicalOr, value, |a, b| (a != 0 || b != 0).into(), same);
                check(world, LogicalXor, value, |a, b| ((a != 0) != (b != 0)).into(), same);
            })*};
        }
        integers!(i8, i16, i32, i64, i128, isize, u8, u16, u32, u64, u128, usize);
    });
}

#[test]
fn floats_complex_numbers_and_pairs_have_their_operators() {
    Job::new(3, Net::Mixed).run(|world| {
        // Sums and products of these are exact in every type, so the order does not matter.
        fn small(rank: usize, i: usize) -> i8 { (noise(rank, i) % 11) as i8 - 5 }
        macro_rules! floats {
            ($($float:ty),*) => {$({
                let value = |rank, i| <$float>::from(small(rank, i));
                check(world, Sum, value, |a, b| a + b, |it| it);
                check(world, Avg, value, |a, b| a + b, |sum| sum / <$float>::from(3i8));
                check(world, Product, value, |a, b| a * b, |it| it);
                check(world, Min, value, <$float>::min, |it| it);
                check(world, Max, value, <$float>::max, |it| it);
            })*};
        }
        floats!(f16, bf16, f32, f64);
        macro_rules! complex {
            ($($float:ty),*) => {$({
                type C = Complex<$float>;
                let value = |rank, i| C { re: small(rank, i).into(), im: small(rank, i + 500).into() };
                let add = |a: C, b: C| C { re: a.re + b.re, im: a.im + b.im };
                let multiply = |a: C, b: C| C { re: a.re * b.re - a.im * b.im, im: a.re * b.im + a.im * b.re };
                check(world, Sum, value, add, |it| it);
                check(world, Avg, value, add, |sum| C { re: sum.re / 3.0, im: sum.im / 3.0 });
                check(world, Product, value, multiply, |it| it);
            })*};
        }
        complex!(f32, f64);
        macro_rules! pairs {
            ($($value:ty => $index:ty),*) => {$({
                // Indices fall as ranks rise, so a tie goes to the right.
                let value = |rank, i| Located { value: small(rank, i) as $value, index: 9 - rank as $index };
                check(world, MinLoc, value, |a, b| if a.value < b.value { a } else { b }, |it| it);
                check(world, MaxLoc, value, |a, b| if a.value > b.value { a } else { b }, |it| it);
            })*};
        }
        pairs!(i32 => u32, u32 => u32, f32 => u32, i64 => u64, u64 => u64, f64 => u64);
    });
}

#[test]
fn sixteen_bit_floats_are_rounded_once_unless_told_otherwise() {
    for net in Net::ALL {
        Job::new(5, net).run(|world| {
            let mine = bf16::from_f32(if world.rank() == 0 { 256.0 } else { 1.0 });
            for name in Collective::Allreduce.algorithms() {
                let team = world.tuned(&format!("allreduce:@{name}")).unwrap();
                for length in [1, 40_001] {
                    let (mut sum, mut average) = (vec![mine; length], vec![f16::from_f32(60_000.0); length]);
                    team.allreduce(&mut sum, Sum).unwrap();
                    team.allreduce(&mut average, Avg).unwrap();
                    assert!(sum.iter().all(|it| it.to_f32() == 260.0), "{name}");
                    assert!(average.iter().all(|it| it.to_f32() == 60_000.0), "{name}");
                }
            }
            let (mut block, mut at_root) = ([bf16::ZERO], [mine]);
            world.reduce_scatter(&[mine; 5], &mut block, Sum).unwrap();
            world.reduce(&mut at_root, Sum, 0).unwrap();
            let [prefix] = world.run(Scan::new(vec![mine], Sum)).unwrap()[..] else { unreachable!() };
            assert_eq!([block[0], at_root[0]].map(bf16::to_f32), [260.0, [260.0, 1.0][world.rank().min(1)]]);
            assert_eq!(prefix, bf16::from_f32(256.0 + world.rank() as f32));
        });
    }
    Job::new(5, Net::Shm).env("ALLHANDS_WIDE_HALVES", "off").env("ALLHANDS_TUNE", "allreduce:@flat").run(
        |world| {
            let mut sum = [bf16::from_f32(if world.rank() == 0 { 256.0 } else { 1.0 })];
            world.allreduce(&mut sum, Sum).unwrap();
            assert_eq!(sum[0].to_f32(), 256.0);
        },
    );
}

#[test]
fn all_ranks_get_the_same_bits_whoever_is_late() {
    for net in Net::ALL {
        Job::new(5, net).run(|world| {
            for name in Collective::Allreduce.algorithms() {
                let team = world.tuned(&format!("allreduce:@{name}")).unwrap();
                for length in [4, 30_011] {
                    let mut first = None;
                    for late in 0..5 {
                        let mut values: Vec<f32> =
                            (0..length).map(|i| mixed_float(world.rank(), i)).collect();
                        values[0] = [33_554_432.0, 1.0, -33_554_432.0, 3.0, 0.0][world.rank()];
                        if world.rank() == late {
                            sleep(Duration::from_millis(1));
                        }
                        team.allreduce(&mut values, Sum).unwrap();
                        let first = first.get_or_insert_with(|| {
                            let mut of_rank_0 = bits(&values);
                            world.bcast(&mut of_rank_0, 0).unwrap();
                            of_rank_0
                        });
                        assert!(bits(&values) == *first, "{name} at length {length}, with rank {late} late");
                    }
                }
            }
        });
    }
}

#[test]
fn reproducible_sums_depend_on_nothing_but_the_values() {
    // Above eight ranks, the order is a tree.
    for size in [5, 11] {
        let printed = Net::ALL.map(|net| {
            let job = Job::new(size, net).env("ALLHANDS_REPRODUCIBLE", net == Net::Tcp);
            let outcome = job.run(|world| {
                let team = if net == Net::Tcp { world.clone() } else { world.reproducible().unwrap() };
                let mine: Vec<f32> = (0..64).map(|i| mixed_float(world.rank(), i)).collect();
                let sum = |copies| team.run(Allreduce::new(mine.repeat(copies), Sum)).unwrap();
                let alone = bits(&sum(1));
                for copies in [100, 1 << 14] {
                    assert!(bits(&sum(copies)) == alone.repeat(copies), "{:?}", team.last_algorithm());
                }
                let (mut block, mut at_root) = ([0.0; 64], mine.clone());
                team.reduce_scatter(&mine.repeat(size), &mut block, Sum).unwrap();
                team.reduce(&mut at_root, Sum, 3).unwrap();
                assert_eq!(bits(&block), alone);
                assert!(world.rank() != 3 || bits(&at_root) == alone);

                let backward = |i| (0..size).rev().map(|rank| mixed_float(rank, i)).sum::<f32>().to_bits();
                assert!((0..64).any(|i| backward(i) != alone[i]), "these values do not show the order");
                println!("sums: {alone:x?}");
            });
            outcome.map(|it| it.outputs[0].split_once("sums: ").unwrap().1.lines().next().unwrap().to_owned())
        });
        assert!(printed.iter().flatten().all(|sums| Some(sums) == printed[0].as_ref()), "{printed:#?}");
    }
}

#[test]
fn an_algorithm_that_cannot_keep_the_order_is_refused() {
    Job::new(3, Net::Shm).run(|world| {
        let ring = world.tuned("allreduce:@ring").unwrap();
        assert_fails!(
            ring.reproducible().unwrap().allreduce(&mut [1.0], Sum),
            Unsupported,
            "@ring",
            "reproducible"
        );
        assert_fails!(
            ring.allreduce(&mut [1], Custom::ordered(|a: u8, _| a)),
            Unsupported,
            "@ring",
            "rank order"
        );
        check(&ring, &Custom::commutative(u8::max), |rank, i| (rank * i) as u8, u8::max, |it| it);
        assert_eq!(ring.last_algorithm().unwrap().name(), "ring");
    });
}

#[test]
fn closures_take_elements_of_any_size_and_alignment_and_may_borrow() {
    #[derive(Clone, Copy, Debug, PartialEq, Pod, Zeroable)]
    #[repr(C, align(128))]
    struct Aligned([u64; 16]);

    for net in Net::ALL {
        Job::new(3, net).run(|world| {
            let add = |a: Aligned, b: Aligned| Aligned(std::array::from_fn(|i| a.0[i] + b.0[i]));
            check(world, &Custom::commutative(add), |rank, i| Aligned([(rank + i) as u64; 16]), add, |it| it);

            // Seven bytes divide no piece of a message.
            let (calls, cut) = (AtomicUsize::new(0), 3);
            let splice = Custom::ordered(|left: [u8; 7], right: [u8; 7]| {
                calls.fetch_add(1, Relaxed);
                std::array::from_fn(|i| if i < cut { left[i] } else { right[i] })
            });
            let value = |rank: usize, i: usize| (i * 3 + rank) as u8;
            let mut values: Vec<[u8; 7]> = (0..100_003).map(|i| [value(world.rank(), i); 7]).collect();
            world.scope(|s| s.start(Allreduce::new(&mut values, &splice)).map(drop)).unwrap();
            let wanted = |i| [0, 0, 0, 2, 2, 2, 2].map(|rank| value(rank, i));
            assert!(values.iter().enumerate().all(|(i, &got)| got == wanted(i)));
            let mut calls = [calls.load(Relaxed)];
            world.allreduce(&mut calls, Sum).unwrap();
            assert!(calls[0] >= 2 * values.len());
        });
    }
}

#[test]
fn a_closure_that_panics_or_calls_the_library_fails_only_its_team() {
    for net in [Net::Shm, Net::Tcp] {
        Job::new(2, net).env("ALLHANDS_TUNE", "allreduce:@flat").run(|world| {
            let team = world.duplicate().unwrap();
            let failed =
                team.start(Allreduce::new(vec![1], Custom::commutative(|_: u8, _| panic!("on purpose"))));
            let failed = failed.and_then(Request::wait).unwrap_err();
            assert!(failed.to_string().contains("panicked") && failed.buffers.len() == 1, "{failed}");

            let calling = Custom::commutative(|a: u8, b| a + b + u8::from(world.barrier().is_ok()));
            assert_eq!(world.run(Allreduce::new(vec![1], calling)).unwrap(), [2]);
        });
    }
}

#[test]
fn arrays_are_reduced_place_by_place() {
    Job::new(3, Net::Mixed).run(|world| {
        let point = |rank: usize, index: usize| [rank as f64, index as f64, 1.0];
        let input: Vec<_> = (0..30_003).map(|index| point(world.rank(), index)).collect();
        let mut own = vec![[0.0; 3]; 10_001];
        world.run(ReduceScatter::new((&input, &mut own), Avg)).unwrap();
        assert!(own.iter().zip(10_001 * world.rank()..).all(|(&got, index)| got == point(1, index)));

        let mut corners = [[world.rank() as i8, -(world.rank() as i8)]];
        world.allreduce(&mut corners, Max).unwrap();
        assert_eq!(corners, [[2, 0]]);
    });
}
