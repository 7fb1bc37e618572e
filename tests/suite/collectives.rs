//! Every collective gives what its definition says: in every form, by every algorithm, on every net.

use std::collections::HashSet;
use std::thread::sleep;
use std::time::Duration;

use allhands::{Alltoallv, Barrier, Fanin, Fanout, Gather, Gatherv, Scatterv, Sum, Team};
use allhands_core::algorithms::{Order, Shape, Topology, candidates};

use crate::common::{Job, Net, by_network, count, lookup, publish, shared_file};
use crate::model::{Case, Collective, Form};

fn assert_used(world: &Team, net: Net) {
    net.assert_connects(world);
    let peers = (0..world.size()).filter(|&peer| peer != world.rank());
    let (near, far): (Vec<_>, Vec<_>) = peers.partition(|&peer| net.host(peer) == net.host(world.rank()));
    assert_eq!(count(world, "shm_messages") > 0, !near.is_empty());
    assert_eq!(count(world, by_network("ucx_messages", "tcp_messages")) > 0, !far.is_empty());
}

fn every_form(net: Net) {
    for size in [1, 2, 3, 5] {
        Job::new(size, net).run(|world| {
            for collective in Collective::ALL {
                for (turn, count) in [0, 1, size - 1, size + 1, 25, 1031, 40_009].into_iter().enumerate() {
                    for form in Form::ALL {
                        for in_place in [false, true] {
                            let root = (turn + form as usize) % size;
                            Case { root, in_place, form, ..Case::new(collective, count) }.check(world);
                        }
                    }
                }
            }
            assert_used(world, net);
        });
    }
}

fn every_algorithm(net: Net) {
    for size in [4, 7] {
        Job::new(size, net).run(|world| {
            let hosts: Vec<u32> = (0..size).map(|rank| net.host(rank) as u32).collect();
            for collective in Collective::ALL {
                let named = force_each_candidate(world, &Topology::new(&hosts), collective, Order::Any);
                assert_eq!(
                    named,
                    collective.algorithms().len(),
                    "{collective:?} has an algorithm that never ran"
                );
                if collective.is_reduction() {
                    assert!(
                        force_each_candidate(world, &Topology::new(&hosts), collective, Order::Ranks) > 1
                    );
                }
            }
            assert_used(world, net);
        });
    }
}

/// Returns how many differently named algorithms ran.
fn force_each_candidate(world: &Team, topology: &Topology, collective: Collective, order: Order) -> usize {
    let shape = Shape {
        collective,
        root: 0,
        bytes: 4,
        element: 4,
        in_place: false,
        order,
        widen: false,
        average: false,
    };
    let (mut names, mut turn) = (HashSet::new(), 0);
    for choice in candidates(&shape, topology) {
        names.insert(choice.name());
        let radix = if choice.radix == 0 { String::new() } else { format!(":radix={}", choice.radix) };
        for (cut, counts) in [("", &[0, 2, 20_011][..]), (":segment=256:depth=3", &[331])] {
            let team = world.tuned(&format!("{}:@{}{radix}{cut}", collective.name(), choice.name())).unwrap();
            for &count in counts {
                turn += 1;
                for in_place in [false, true] {
                    let (root, ordered) = (turn % world.size(), order == Order::Ranks);
                    Case { root, in_place, ordered, ..Case::new(collective, count) }.check(&team);
                    let used = team.last_algorithm().unwrap();
                    assert_eq!(
                        (used.name(), used.radix().unwrap_or(0)),
                        (choice.name(), choice.radix as usize)
                    );
                }
            }
        }
    }
    names.len()
}

macro_rules! on_each_net {
    ($($test:ident),*) => {$(
        mod $test {
            use super::Net;

            #[test]
            fn over_shared_memory() {
                super::$test(Net::Shm);
            }

            #[test]
            fn over_tcp() {
                super::$test(Net::Tcp);
            }

            #[test]
            fn over_mixed_hosts() {
                super::$test(Net::Mixed);
            }
        }
    )*};
}
on_each_net!(every_form, every_algorithm);

#[test]
fn every_rank_can_be_the_root() {
    for (size, net) in [(4, Net::Mixed), (6, Net::Tcp), (7, Net::Shm)] {
        Job::new(size, net).run(|world| {
            for team in
                [world, &world.tuned("bcast:@sag_knomial#reduce:@srg#gather,scatter:@knomial").unwrap()]
            {
                for collective in Collective::ALL.into_iter().filter(|it| it.is_rooted()) {
                    for (root, count) in
                        (0..size).flat_map(|root| [1, size - 1, size + 1, 4099].map(|n| (root, n)))
                    {
                        Case { root, ..Case::new(collective, count) }.check(team);
                    }
                }
            }
        });
    }
}

#[test]
fn every_way_to_move_a_large_message_works() {
    let ways = [
        (Net::Shm, "ALLHANDS_SINGLE_COPY", "on"),
        (Net::Shm, "ALLHANDS_SINGLE_COPY", "off"),
        (Net::Mixed, "ALLHANDS_WINDOW", "4k"),
        (Net::Mixed, "ALLHANDS_CHECK", "on"),
        (Net::Tcp, "ALLHANDS_WINDOW", "4m"),
    ];
    for (net, name, value) in ways {
        Job::new(3, net).env(name, value).run(|world| {
            for collective in Collective::ALL {
                for in_place in [false, true] {
                    Case { root: 1, in_place, ..Case::new(collective, 300_007) }.check(world);
                }
            }
            let next = world.transport((world.rank() + 1) % 3).unwrap();
            if let (Net::Shm, allhands::Transport::SharedMemory { single_copy, .. }) = (net, next) {
                assert_eq!(count(world, "single_copies") > 0, single_copy);
                assert!(value == "on" || !single_copy);
            }
        });
    }
}

#[test]
fn sixty_four_ranks_run_every_collective() {
    for net in [Net::Shm, Net::Mixed] {
        Job::new(64, net).run(|world| {
            for collective in Collective::ALL {
                for (count, in_place) in [(3, false), (521, true)] {
                    Case { root: 37, in_place, ..Case::new(collective, count) }.check(world);
                }
            }
            assert_used(world, net);
        });
    }
}

#[test]
fn barriers_fanins_and_fanouts_wait_for_the_late_rank() {
    for net in Net::ALL {
        Job::new(4, net).run(|world| {
            let arrive = |name: &str, late: usize| {
                if world.rank() == late {
                    sleep(Duration::from_millis(60));
                    publish(name, "");
                }
            };
            arrive("barrier", 2);
            world.run(Barrier::new()).unwrap();
            assert!(shared_file("barrier").exists());
            arrive("fanin", 3);
            world.run(Fanin::new(1)).unwrap();
            assert!(world.rank() != 1 || shared_file("fanin").exists());
            arrive("fanout", 1);
            world.run(Fanout::new(1)).unwrap();
            assert!(shared_file("fanout").exists());
        });
    }
}

#[test]
fn the_shorthands_do_what_their_operations_do() {
    Job::new(2, Net::Shm).run(|world| {
        let (rank, mine) = (world.rank(), [[1, 2], [10, 20]][world.rank()]);
        let after = |call: &dyn Fn(&mut [i32]) -> allhands::Result<()>, mut buffer: Vec<i32>| {
            call(&mut buffer).unwrap();
            buffer
        };
        assert_eq!(after(&|it| world.bcast(it, 1), mine.into()), [10, 20]);
        assert_eq!(after(&|it| world.allreduce(it, Sum), mine.into()), [11, 22]);
        assert_eq!(after(&|it| world.reduce(it, Sum, 1), mine.into()), [[1, 2], [11, 22]][rank]);
        assert_eq!(after(&|it| world.reduce_scatter(&mine, it, Sum), vec![0]), [[11], [22]][rank]);
        assert_eq!(after(&|it| world.allgather(&mine, it), vec![0; 4]), [1, 2, 10, 20]);
        assert_eq!(after(&|it| world.allgatherv(&mine[..=rank], it, [1, 2]), vec![0; 4]), [1, 10, 20, 0]);
        assert_eq!(after(&|it| world.gather(&mine, it, 1), vec![0; 4]), [[0; 4], [1, 2, 10, 20]][rank]);
        assert_eq!(after(&|it| world.scatter(&mine, it, 1), vec![0]), [[10], [20]][rank]);
        assert_eq!(after(&|it| world.alltoall(&mine, it), vec![0; 2]), [[1, 10], [2, 20]][rank]);
        let backward = |it: &mut [i32]| world.alltoallv(&mine, [1, 1], it, [1..2, 0..1]);
        assert_eq!(after(&backward, vec![0; 2]), [[10, 1], [20, 2]][rank]);
    });
}

#[test]
fn a_rank_with_nothing_to_exchange_stays_in_step() {
    for net in Net::ALL {
        Job::new(3, net).run(|world| {
            let (rank, counts) = (world.rank(), [[0, 0, 0], [0, 0, 1], [0, 1, 0]][world.rank()]);
            let buffers = (vec![rank as u8], vec![9]);
            assert_eq!(world.run(Alltoallv::new(buffers, counts, counts)).unwrap().1, [[9], [2], [1]][rank]);
            Case::new(Collective::Allreduce, 1).check(world);
        });
    }
}

#[test]
fn blocks_that_are_sent_may_overlap() {
    Job::new(3, Net::Mixed).run(|world| {
        let buffers = (vec![1, 2, 3], vec![0; 2]);
        let (_, mine) = world.run(Scatterv::new(buffers, [0..2, 1..3, 0..2], 0)).unwrap();
        assert_eq!(mine, [[1, 2], [2, 3], [1, 2]][world.rank()]);
    });
}

#[test]
fn a_persistent_gather_sends_what_the_buffer_holds_at_each_start() {
    for net in Net::ALL {
        Job::new(4, net).run(|world| {
            let mut step = world.prepare(Gather::new((vec![-2], vec![0; 4]), 0)).unwrap();
            for round in 0..3 {
                *step.buffers() = (vec![10 * round + world.rank() as i32], vec![-1; 4]);
                step.start().unwrap().wait().unwrap();
                let all = [0, 1, 2, 3].map(|rank| if world.rank() == 0 { 10 * round + rank } else { -1 });
                assert_eq!(step.buffers().1, all);
            }
        });
    }
}

#[test]
fn a_displacement_may_lie_past_two_gigabytes() {
    const FAR: usize = 1 << 31;
    for net in [Net::Shm, Net::Tcp] {
        Job::new(2, net).run(|world| {
            // Zeroed pages cost nothing until they are written.
            let buffers = (vec![world.rank() as u8 + 1], vec![0; FAR + 1]);
            let (_, all) = world.run(Gatherv::new(buffers, [0..1, FAR..FAR + 1], 0)).unwrap();
            assert_eq!([all[0], all[1], all[FAR]], [[1, 0, 2], [0; 3]][world.rank()]);
        });
    }
}

#[test]
fn a_sender_that_completes_and_then_sleeps_does_not_stall_its_receiver() {
    for (net, length) in [(Net::Tcp, 8), (Net::Tcp, 3 << 20), (Net::Tcp, 32 << 20), (Net::Shm, 3 << 20)] {
        Job::new(2, net).run(|world| {
            let mut data = vec![world.rank() as u8 + 1; length];
            world.bcast(&mut data, 0).unwrap();
            assert!(data == vec![1; length]);
            // The root stays out of the library for as long as the other rank needs.
            if world.rank() == 0 { drop(lookup("received")) } else { publish("received", "") }
        });
    }
}
