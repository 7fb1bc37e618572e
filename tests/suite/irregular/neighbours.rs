//! Graphs, grids, and exchanges on them.

use std::ops::Range;

use allhands::{
    Allreduce, Fused, Neighbour, NeighbourExchange, Startable, Strided, Sum, start_all, wait_all,
};

use super::*;
use crate::allocation::allocations;
use crate::assert_fails;
use crate::common::{count, lookup, publish};

#[test]
fn blocks_follow_the_edges_in_order() {
    on_each_net(|world| {
        let (rank, size) = (world.rank(), world.size());
        // Loops and double edges are among them, and the last rank has none unless it is alone.
        let ring = (size - 1).max(1);
        let edges: Vec<_> =
            (0..ring).flat_map(|it| [1, 0, 2, 1].map(|step| (it, (it + step) % ring))).collect();
        let numbered = || edges.iter().copied().enumerate();
        let outgoing: Vec<_> = numbered().filter(|(_, (from, _))| *from == rank).collect();
        let incoming: Vec<_> = numbered().filter(|(_, (_, to))| *to == rank).collect();
        let graph = world.graph(incoming.iter().map(|it| it.1.0), outgoing.iter().map(|it| it.1.1)).unwrap();
        for scale in [1, 20_000] {
            let [sent, expected] = [&outgoing, &incoming].map(|edges| {
                edges.iter().map(|&(number, _)| block(number, 0, number % 3 * scale)).collect::<Vec<_>>()
            });
            let buffers = (sent.concat(), vec![0; expected.concat().len()]);
            let exchange = NeighbourExchange::new(
                &graph,
                buffers,
                sent.iter().map(Vec::len),
                expected.iter().map(Vec::len),
            );
            assert!(world.run(exchange).unwrap().1 == expected.concat());

            let expected: Vec<_> =
                incoming.iter().map(|&(_, (from, _))| block(from, 0, from * scale)).collect();
            let (own, mut all) = (block(rank, 0, rank * scale), vec![0; expected.concat().len()]);
            let allgather =
                NeighbourExchange::allgather(&graph, (&own, &mut all), expected.iter().map(Vec::len));
            world.scope(|s| s.start(allgather).map(drop)).unwrap();
            assert!(all == expected.concat());
        }
    });
}

#[test]
fn a_box_gets_its_faces_edges_and_corners() {
    const INNER: [usize; 3] = [3, 70, 40];
    let shape = INNER.map(|extent| extent + 2);
    let offsets: Vec<[isize; 3]> =
        (0..27).map(|it| [it / 9 - 1, it / 3 % 3 - 1, it % 3 - 1]).filter(|&it| it != [0; 3]).collect();
    let layer = |offset: &[isize; 3], depth: usize| {
        let range = |axis: usize| match offset[axis] {
            -1 => depth..depth + 1,
            0 => 1..INNER[axis] + 1,
            _ => INNER[axis] + 1 - depth..INNER[axis] + 2 - depth,
        };
        Strided::subarray(shape, [0, 1, 2].map(range))
    };
    on_each_net(|world| {
        for periodic in [[true; 3], [false, true, false]] {
            let grid = world.grid([0; 3], periodic).unwrap();
            // A cell's place in the whole, or zeroes for a ghost beyond an edge.
            let cell = |at: usize, ghosts: bool| {
                let index = [at / shape[2] / shape[1], at / shape[2] % shape[1], at % shape[2]];
                let place = [0, 1, 2].map(|axis| {
                    let whole = grid.shape()[axis] * INNER[axis];
                    let place = grid.coordinates()[axis] * INNER[axis] + index[axis];
                    let is_known = (1..=INNER[axis]).contains(&index[axis])
                        || ghosts && (periodic[axis] || (1..=whole).contains(&place));
                    if is_known { ((place + whole - 1) % whole + 1) as u16 } else { 0 }
                });
                if place.contains(&0) { [0; 3] } else { place }
            };
            let cells = |ghosts| (0..shape.iter().product()).map(|at| cell(at, ghosts)).collect::<Vec<_>>();
            let (sent, received) =
                (offsets.iter().map(|it| layer(it, 1)), offsets.iter().map(|it| layer(it, 0)));
            let exchange =
                NeighbourExchange::new(&grid.graph(&offsets).unwrap(), cells(false), sent, received);
            assert!(world.start(exchange).unwrap().wait().unwrap() == cells(true));
        }
    });
}

#[test]
fn a_prepared_exchange_is_planned_once_and_waits_only_for_neighbours() {
    for net in Net::ALL {
        Job::new(3, net).run(|world| {
            let rank = world.rank();
            let other = [Neighbour::Rank(1), Neighbour::Rank(0), Neighbour::Nobody][rank];
            let graph = world.graph([other], [other]).unwrap();
            let column = |index| [Strided::new(index..index + 1, 500, 2)];
            let exchange = NeighbourExchange::new(&graph, vec![0; 1000], column(0), column(1));
            let mut exchange = world.prepare(exchange).unwrap();
            let mut sum = world.prepare(Allreduce::new(vec![1], Sum)).unwrap();
            let plans = count(world, "plans_built");
            if rank == 2 {
                lookup("exchanged");
            }
            for round in 0..3 {
                exchange.buffers().fill(round + rank);
                exchange.start().unwrap().wait().unwrap();
                assert_eq!(*exchange.buffers(), [round + rank, round + [1, 0, 2][rank]].repeat(500));
            }
            publish("exchanged", "");
            let mut both: [&mut dyn Startable; 2] = [&mut exchange, &mut sum];
            assert_eq!(
                allocations(|| start_all(&mut both)
                    .and_then(|()| wait_all(&mut both))
                    .and_then(|()| world.barrier())),
                0
            );
            // Only the barrier has built a new plan.
            assert_eq!(count(world, "plans_built"), plans + 1);

            sum.buffers()[0] = 1;
            exchange.buffers().truncate(999);
            let started = start_all::<&mut dyn Startable>(&mut [&mut exchange, &mut sum]);
            if rank < 2 {
                assert_fails!(started, InvalidArgument, "reaches element 999");
            }
            assert_eq!(*sum.try_buffers().unwrap(), [3]);
        });
    }
}

#[test]
fn all_ranks_learn_which_edge_its_ends_disagree_on() {
    for net in Net::ALL {
        Job::new(5, net).run(|world| {
            let rank = world.rank();
            let with = |odd_rank: usize, sources: &[usize], destinations: &[usize]| {
                let extra =
                    |list: &[usize]| list.iter().copied().filter(|_| rank == odd_rank).collect::<Vec<_>>();
                world.graph(
                    [vec![(rank + 4) % 5], extra(sources)].concat(),
                    [vec![(rank + 1) % 5], extra(destinations)].concat(),
                )
            };
            let texts =
                ["from rank 1 to rank 4", "1 in the destinations of rank 1", "0 in the sources of rank 4"];
            assert_fails!(with(1, &[], &[4]), InvalidArgument, texts[0], texts[1], texts[2]);
            assert_fails!(with(3, &[2], &[]), InvalidArgument, "from rank 2 to rank 3", "2 in the sources");
            assert_fails!(with(0, &[0], &[]), InvalidArgument, "from rank 0 to rank 0");
            assert_fails!(with(4, &[], &[usize::MAX]), InvalidArgument, "rank 4 lists rank 18446", "0 to 4");
            assert_fails!(with(2, &[5], &[]), InvalidArgument, "rank 2 lists rank 5");
            let line = world.grid([5], [rank == 0]).unwrap();
            assert_fails!(line.graph(&[[-1], [1]]), InvalidArgument, "from rank 0 to rank 4");

            let graph = world.graph_async([(rank + 4) % 5], [(rank + 1) % 5]);
            world.barrier().unwrap();
            let graph =
                tokio::runtime::Builder::new_current_thread().build().unwrap().block_on(graph).unwrap();
            let exchange = NeighbourExchange::allgather(&graph, (vec![rank], vec![9]), [1]);
            assert_eq!(world.run(exchange).unwrap().1, [(rank + 4) % 5]);
        });
    }
}

#[test]
fn bad_blocks_are_refused_and_disturb_nobody() {
    Job::new(2, Net::Shm).run(|world| {
        let graph = world.graph([1 - world.rank(); 2], [1 - world.rank(); 2]).unwrap();
        let prepare = |sent: Strided, received: Strided| {
            let layouts = ([(0..1).into(), sent], [(1..2).into(), received]);
            world.prepare(NeighbourExchange::new(&graph, vec![0u32; 100], layouts.0, layouts.1))
        };
        let (fine, column) = (|| Strided::from(2..3), |first| Strided::new(first..first + 1, 10, 10));
        // Only this rank makes the mistakes.
        if world.rank() == 0 {
            prepare(column(8), column(9)).unwrap();
            let backward = Range { start: 5, end: 4 };
            for (block, text) in [
                (column(10), "reaches element 100 with its stride of 10, but the buffer has 100"),
                (Strided::new(5..6, usize::MAX, usize::MAX), "but the buffer has 100"),
                (Strided::new(5..6, 1 << 60, 1), "but the buffer has 100"),
                (Strided::new(5..8, 1 << 60, 0), "a stride of 0, so its runs of 3 elements overlap"),
                (Strided::subarray([10, 10], [1..2, 5..11]), "5..11 on axis 1 of the shape [10, 10]"),
                (Strided::subarray([usize::MAX; 3], [1..2, 0..2, 0..1]), "but the buffer has 100"),
                (backward.into(), "5..4, which ends before it starts"),
            ] {
                assert_fails!(prepare(block.clone(), fine()), InvalidArgument, "send entry 1", text);
                assert_fails!(prepare(fine(), block), InvalidArgument, "receive entry 1", text);
            }
            assert_fails!(prepare(fine(), column(1)), InvalidArgument, "receive entry 0 and receive entry 1");
            assert_fails!(prepare(column(3), (90..95).into()), InvalidArgument, "and send entry 1 overlap");
            let exchange = |sent: &[usize]| NeighbourExchange::new(&graph, (vec![0], vec![0]), sent, [0, 1]);
            assert_fails!(world.prepare(exchange(&[1])), InvalidArgument, "1 entries", "2 destinations");
            assert_fails!(
                world.subset(&[0]).unwrap().run(exchange(&[0, 1])),
                InvalidArgument,
                "another team"
            );
            let fused = NeighbourExchange::new(&graph, Fused::new([vec![0]]), [0, 0], [0, 0]);
            assert_fails!(world.prepare(fused), InvalidArgument, "a fused list");
            assert_fails!(world.grid([3, 0], [false; 2]), InvalidArgument, "[3, 0]", "2 ranks");
            assert_fails!(world.grid([1, 1], [false; 2]), InvalidArgument, "[1, 1]");
        }
        let own = world.graph([world.rank()], [world.rank()]).unwrap();
        let exchange = NeighbourExchange::new(&own, (vec![0u8; 2], vec![0; 3]), [2], [3]);
        assert_fails!(world.run(exchange), InvalidArgument, "2 bytes to itself where it expects 3");
        world.barrier().unwrap();
    });
}

#[test]
fn neighbours_that_differ_in_a_length_or_a_graph_are_told() {
    for net in [Net::Shm, Net::Tcp] {
        Job::new(2, net).run(|world| {
            let rank = world.rank();
            for (graph, len, text) in [(0, 1 + rank, "bytes where the counts"), (rank, 1, "graph 2")] {
                let team = world.duplicate().unwrap();
                let graphs = [(); 2].map(|()| team.graph([1 - rank], [1 - rank]).unwrap());
                let exchange =
                    NeighbourExchange::allgather(&graphs[graph], (vec![0; len], vec![0; len]), [len]);
                assert_fails!(team.run(exchange), Mismatch, text);
                world.barrier().unwrap();
            }
        });
    }
}
