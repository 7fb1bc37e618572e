//! Collectives whose receivers do not know the lengths, and the sparse exchange.

use allhands::{
    AllgatherVec, Allreduce, AlltoallVec, BcastVec, Blocks, Context, GatherVec, Result, SparseExchange, Sum,
};

use super::*;
use crate::assert_fails;
use crate::common::{assert_sends, kibibytes, lookup, publish};

/// Lengths from nothing up to `scale`.
fn uneven(from: usize, to: usize, scale: usize) -> Vec<u32> {
    block(from, to, (from * 3 + to + 1) % 4 * scale / 3)
}

fn from_all(world: &Team, block: impl Fn(usize) -> Vec<u32>) -> Blocks<u32> {
    (0..world.size()).map(|from| (from, block(from))).collect()
}

#[test]
fn each_collective_finds_the_lengths() {
    on_each_net(|world| {
        let (rank, size) = (world.rank(), world.size());
        for scale in [0, 3, 3000, 90_000, 6] {
            let (own, all) = (uneven(rank, 0, scale), from_all(world, |from| uneven(from, 0, scale)));
            for root in [0, size - 1] {
                let mut vector = own.clone();
                world.bcast_vec(&mut vector, root).unwrap();
                assert!(vector == uneven(root, 0, scale));
                let gathered = world.gather_vec(&own, root).unwrap();
                assert!(gathered == if rank == root { all.clone() } else { Blocks::default() });
            }
            assert!(world.allgather_vec(&own).unwrap() == all);
            let received = world.alltoall_vec((0..size).map(|to| uneven(rank, to, scale))).unwrap();
            assert!(received == from_all(world, |from| uneven(from, rank, scale)));
        }
    });
}

#[test]
fn a_sparse_exchange_finds_the_sources() {
    on_each_net(|world| {
        let (rank, size) = (world.rank(), world.size());
        let patterns: [fn(usize, usize) -> bool; 5] = [
            |_, _| false,
            |_, _| true,
            |_, to| to == 0,
            |from, _| from == 0,
            |from, to| (from * 5 + to) % 3 == 1,
        ];
        for (sends, scale) in patterns.into_iter().flat_map(|it| [(it, 3), (it, 60_000)]) {
            let messages =
                (0..size).rev().filter(|&to| sends(rank, to)).map(|to| (to, uneven(rank, to, scale)));
            let sources = (0..size).filter(|&from| sends(from, rank));
            let expected: Blocks<u32> = sources.map(|from| (from, uneven(from, rank, scale))).collect();
            assert!(world.sparse_exchange(messages).unwrap() == expected);
        }
    });
}

#[test]
fn a_sparse_exchange_sends_messages_for_its_neighbours_and_one_for_each_round() {
    const SIZE: usize = 16;
    let run = |world: &Team| {
        let rank = world.rank();
        assert_sends(world, u64::from(SIZE.ilog2()) + 1, |team| {
            let received = team.sparse_exchange([((rank + 7) % SIZE, [rank])]).unwrap();
            assert_eq!(received.elements(), [(rank + SIZE - 7) % SIZE]);
        });
        // More lengths than a round's first message holds.
        let all = world.sparse_exchange((0..SIZE).map(|to| (to, [rank + to])))?;
        assert_eq!(all.elements(), Vec::from_iter(rank..rank + SIZE));
        Ok(())
    };
    Job::new(1, Net::Shm).run_bare(|_| {
        assert_eq!(allhands::threads(SIZE, run).unwrap().len(), SIZE);
    });
}

#[test]
fn calls_of_several_steps_keep_their_place_and_end_in_any_order() {
    for (net, check) in [(Net::Shm, "off"), (Net::Tcp, "off"), (Net::Mixed, "on")] {
        Job::new(3, net).env("ALLHANDS_CHECK", check).env("ALLHANDS_WINDOW", "4k").run(|world| {
            let (rank, scale) = (world.rank(), 9000);
            let (own, all) = (uneven(rank, 0, scale), from_all(world, |from| uneven(from, 0, scale)));
            let (sent, expected) = (
                from_all(world, |to| uneven(rank, to, scale)),
                from_all(world, |from| uneven(from, rank, scale)),
            );
            let mut waits: Vec<Box<dyn FnOnce() -> bool>> = Vec::new();
            for _ in 0..3 {
                let bcast = world.start(BcastVec::new(own.clone(), 1)).unwrap();
                let sparse = world.start(SparseExchange::new(sent.clone())).unwrap();
                let sum = world.start(Allreduce::new(vec![1], Sum)).unwrap();
                drop(world.start(GatherVec::new(own.clone(), 2)).unwrap());
                let alltoall = world.start(AlltoallVec::new(sent.clone())).unwrap();
                let allgather = world.start(AllgatherVec::new(own.clone())).unwrap();
                waits.push(Box::new(|| bcast.wait().unwrap() == uneven(1, 0, scale)));
                waits.push(Box::new(|| sparse.wait().unwrap().1 == expected));
                waits.push(Box::new(|| sum.wait().unwrap() == [3]));
                waits.push(Box::new(|| alltoall.wait().unwrap().1 == expected));
                waits.push(Box::new(|| allgather.wait().unwrap().1 == all));
            }
            // The others end all their calls while this rank stays out of the library.
            if rank == 1 {
                drop([lookup("ended-0"), lookup("ended-2")]);
            }
            fastrand::Rng::with_seed(rank as u64).shuffle(&mut waits);
            assert!(waits.into_iter().all(|wait| wait()));
            publish(&format!("ended-{rank}"), "");
        });
    }
}

#[test]
fn vectors_are_scoped_awaited_and_prepared() {
    Job::new(3, Net::Mixed).run(|world| {
        let (rank, own) = (world.rank(), block(world.rank(), 0, world.rank()));
        let all = from_all(world, |from| block(from, 0, from));
        let scoped = world.scope(|s| Ok(s.start(AllgatherVec::new(&own))?.wait()?.1));
        assert_eq!(scoped.unwrap(), all);

        let runtime = tokio::runtime::Builder::new_current_thread().build().unwrap();
        let request = world.start(GatherVec::new(own, 0)).unwrap();
        assert_eq!(runtime.block_on(request).unwrap().1.iter().len(), if rank == 0 { 3 } else { 0 });

        let mut prepared = world.prepare(SparseExchange::new(Blocks::default())).unwrap();
        for (round, len) in [5000, 0, 3, 20_000].into_iter().enumerate() {
            let (to, from) = ((rank + round) % 3, (rank + 2 * round) % 3);
            prepared.buffers().0 = [(to, block(rank, to, len))].into_iter().collect();
            prepared.start().unwrap().wait().unwrap();
            assert!(prepared.buffers().1.iter().eq([(from, &block(from, rank, len)[..])]));
        }
    });
}

type Call = fn(&Team, &[u8]) -> Result<()>;

/// In each, rank 0 receives the bytes of rank 1, and no others.
const CALLS: [(&str, Call); 5] = [
    ("bcast_vec", |team, bytes| team.bcast_vec(&mut bytes.to_vec(), 1)),
    ("gather_vec", |team, bytes| team.gather_vec(bytes, 0).map(drop)),
    ("allgather_vec", |team, bytes| team.allgather_vec(bytes).map(drop)),
    ("alltoall_vec", |team, bytes| team.alltoall_vec([bytes]).map(drop)),
    ("sparse_exchange", |team, bytes| team.sparse_exchange([(0, bytes)]).map(drop)),
];

#[test]
fn a_length_past_the_limit_is_refused_before_anything_is_allocated() {
    const HUGE: usize = 1 << 30;
    for net in [Net::Shm, Net::Tcp] {
        Job::new(2, net).rank_env(0, "ALLHANDS_LENGTH_LIMIT", 1000).run(|world| {
            let bytes = |len| vec![0u8; len * world.rank()];
            for (name, call) in CALLS {
                let team = world.duplicate().unwrap();
                call(&team, &bytes(1000)).unwrap();
                let result = call(&team, &bytes(1001)).and_then(|()| team.barrier());
                let texts =
                    ["rank 0 was to receive 1001 bytes", "from rank 1", "ALLHANDS_LENGTH_LIMIT is 1000"];
                assert_fails!(result.clone(), Transport, texts[0], texts[1], texts[2]);
                assert!(world.rank() == 1 || result.unwrap_err().to_string().starts_with(name));
            }
            // Its pages are never touched.
            let (huge, before) = (bytes(HUGE), kibibytes("/proc/self/status", "VmPeak:"));
            assert_fails!(world.duplicate().unwrap().gather_vec(&huge, 0), Transport, HUGE.to_string());
            assert!(kibibytes("/proc/self/status", "VmPeak:") - before < (HUGE >> 10) / 2);
            world.barrier().unwrap();
        });
    }
}

#[test]
fn mistakes_are_named() {
    for net in [Net::Shm, Net::Tcp] {
        Job::new(2, net).run(|world| {
            let mut vector = vec![7];
            assert_fails!(world.bcast_vec(&mut vector, 2), InvalidArgument, "bcast_vec", "no rank 2");
            assert_eq!(vector, [7]);
            assert_fails!(world.sparse_exchange([(9, [1])]), InvalidArgument, "no rank 9");
            assert_fails!(world.alltoall_vec([[1], [2], [3]]), InvalidArgument, "no rank 2");
            assert_fails!(world.prepare(GatherVec::new(vec![1], 5)), InvalidArgument, "no rank 5");
            world.barrier().unwrap();

            let allgather: (&str, Call) = ("allgather_vec(1-byte elements)", CALLS[2].1);
            let others: [(&str, Call); 4] = [
                ("allgather_vec(4-byte elements)", |team, _| team.allgather_vec(&[1u32]).map(drop)),
                ("sparse_exchange(1-byte elements)", CALLS[4].1),
                ("allgather(8 bytes)", |team, _| team.allgather(&[1usize], &mut [0; 2])),
                ("sparse_exchange(refused", |team, _| {
                    team.sparse_exchange([(9, [1])]).map(drop).or_else(|_| team.barrier())
                }),
            ];
            for other in others {
                let result = [allgather, other][world.rank()].1(&world.duplicate().unwrap(), &[1; 4]);
                assert_fails!(result, Mismatch, allgather.0, other.0);
            }
            world.barrier().unwrap();
        });
    }
}

#[test]
fn a_rank_that_dies_is_named() {
    for net in Net::ALL {
        Job::new(3, net).dies(1).run_bare(|rank| {
            let world = Context::from_env().unwrap().world();
            let teams = CALLS.map(|_| world.duplicate().unwrap());
            world.barrier().unwrap();
            if rank == 1 {
                drop([lookup("met-0"), lookup("met-2")]);
                rustix::process::kill_process(rustix::process::getpid(), rustix::process::Signal::KILL)
                    .unwrap();
            }
            publish(&format!("met-{rank}"), "");
            for (team, (_, call)) in teams.iter().zip(CALLS) {
                // A rank that only sends to a gather's root may succeed.
                assert_fails!(call(team, &[1]).and_then(|()| team.barrier()), PeerFailed, "failed: rank 1 ");
            }
            publish(&format!("failed-{rank}"), "");
            lookup(&format!("failed-{}", 2 - rank));
        });
    }
}
