//! Tagged messages: matching, every size and form, flow control, and failures.

use std::sync::mpsc;
use std::thread::sleep;
use std::time::Duration;

use allhands::{ANY_RANK, ANY_TAG, Probe, RecvFrom, RecvVec, SendRecv, SendTo, Sum, Team, wait_all};

use crate::assert_fails;
use crate::common::{Job, Net, count, lookup, publish};
use crate::failures::strikes::{die, meet};

#[path = "../../examples/halo.rs"]
mod halo;
#[path = "../../examples/hash_table.rs"]
mod hash_table;

/// On both sides of each boundary: a cell, a chunk, a single copy, a TCP segment, and the window.
pub const SIZES: [usize; 10] =
    [0, 1, 96, 97, 32 << 10, (32 << 10) + 1, 70_001, 256 << 10, (256 << 10) + 1, (5 << 20) + 3];
pub const LONG: usize = 6 << 20;

/// Bytes that differ with their place and their seed.
pub fn pattern(len: usize, seed: usize) -> Vec<u8> {
    let period: Vec<u8> = (0..251).map(|index| (index + 7 * seed) as u8).collect();
    let mut bytes = period.repeat(len / 251 + 1);
    bytes.truncate(len);
    bytes
}

/// A job for each way that a long message can take.
pub fn each_way(size: usize) -> [Job; 4] {
    [
        Job::new(size, Net::Shm),
        Job::new(size, Net::Shm).env("ALLHANDS_SINGLE_COPY", "off").env("ALLHANDS_WINDOW", "64k"),
        Job::new(size, Net::Tcp),
        Job::new(size, Net::Tcp).env("ALLHANDS_ZERO_COPY", "on"),
    ]
}

pub fn neighbours(team: &Team) -> (usize, usize) {
    ((team.rank() + 1) % team.size(), (team.rank() + team.size() - 1) % team.size())
}

#[test]
fn every_size_goes_around_a_ring_in_every_form() {
    for job in each_way(3) {
        job.run(|world| {
            let (rank, (next, previous)) = (world.rank(), neighbours(world));
            for len in SIZES {
                let (sent, expected) = (pattern(len, rank), pattern(len, previous));
                let mut buffer = vec![0xee; len + 5];
                let status = world.sendrecv(&sent, next, &mut buffer, previous, u64::MAX).unwrap();
                assert_eq!((status.source, status.tag, status.bytes), (previous, u64::MAX, len));
                assert!(buffer[..len] == expected && buffer[len..] == [0xee; 5], "{len}");

                // Unknown length, with the send under way during a probe and a collective.
                let send = world.start(SendTo::new(sent.clone(), next, 1)).unwrap();
                assert_eq!(world.probe(ANY_RANK, 1).unwrap().bytes, len);
                assert_eq!(world.try_probe(previous, ANY_TAG).unwrap().map(|it| it.tag), Some(1));
                world.allreduce(&mut [1u8], Sum).unwrap();
                assert!(world.recv_vec::<u8>(previous, 1).unwrap().0 == expected, "{len}");
                assert_eq!(world.try_probe(ANY_RANK, 1).unwrap(), None);
                world.barrier().unwrap();
                send.wait().unwrap();

                let mut own = vec![0; len];
                let overlapped = world.scope(|s| {
                    s.start(RecvFrom::new(&mut own, rank, 2))?;
                    s.start(SendTo::new(&sent, rank, 2))?.wait()
                });
                assert!(*overlapped.unwrap() == own, "{len}");
            }
            let mut step =
                world.prepare(SendRecv::new(vec![0; 9000], next, vec![0; 9000], previous, 3)).unwrap();
            for round in 0..20 {
                step.buffers().0.fill(round + rank);
                assert_eq!(step.start().unwrap().wait().unwrap().count::<usize>(), 9000);
                assert!(step.buffers().1 == [round + previous; 9000]);
            }
            let runtime = tokio::runtime::Builder::new_current_thread().build().unwrap();
            let (probe, receive) =
                (world.start(Probe::new(previous, 4)), world.start(RecvVec::<f64>::new(previous, 4)));
            world.send(&[0.5, 1.5], next, 4).unwrap();
            assert_eq!(runtime.block_on(probe.unwrap()).unwrap().count::<f64>(), 2);
            assert_eq!(runtime.block_on(receive.unwrap()).unwrap().0, [0.5, 1.5]);
        });
    }
}

#[test]
fn each_sender_and_tag_keeps_its_order_and_teams_stay_apart() {
    for net in Net::ALL {
        Job::new(4, net).run(|world| {
            const EACH: usize = 300;
            let (other, len) =
                (world.duplicate().unwrap(), |number: usize| if number % 10 == 3 { 20_000 } else { 1 });
            if world.rank() > 0 {
                other.send(&[usize::MAX], 0, 0).unwrap();
                let send = |number| world.start(SendTo::new(vec![number; len(number)], 0, number as u64 % 2));
                wait_all(&mut (0..EACH).map(|number| send(number).unwrap()).collect::<Vec<_>>()).unwrap();
            } else {
                for tag in [1, 0] {
                    let mut due = [tag; 4];
                    for _ in 0..3 * EACH / 2 {
                        let (values, status) = world.recv_vec::<usize>(ANY_RANK, tag as u64).unwrap();
                        assert!(values == vec![due[status.source]; len(due[status.source])]);
                        due[status.source] += 2;
                    }
                }
                (1..4).for_each(|from| assert_eq!(other.recv_vec::<usize>(from, 0).unwrap().0, [usize::MAX]));
            }
            world.barrier().unwrap();
            net.assert_connects(world);
        });
    }
}

#[test]
fn a_message_that_does_not_fit_gives_both_sizes_and_spares_the_team() {
    for job in each_way(2) {
        job.run(|world| {
            let other = 1 - world.rank();
            for len in [11, 100_000, LONG] {
                let result = world.sendrecv(&pattern(len, 0), other, &mut [0u8; 10], other, 0);
                assert_fails!(result, Truncated, format!("has {len} bytes"), "only 10");
            }
            assert_fails!(
                world.sendrecv(&[0u8; 6], other, &mut [0u32; 2], other, 0),
                Truncated,
                "elements of 4"
            );
            assert_fails!(world.send(&[0], 2, 0), InvalidArgument, "no rank 2");
            assert_fails!(world.prepare(RecvFrom::new(vec![0], 9, 0)), InvalidArgument, "no rank 9");
            let mut buffer = vec![0; LONG];
            world.sendrecv(&pattern(LONG, 1), other, &mut buffer, other, 0).unwrap();
            assert!(buffer == pattern(LONG, 1));
        });
    }
}

#[test]
fn a_dropped_receive_loses_no_message_and_keeps_the_order() {
    for job in each_way(2) {
        job.run(|world| {
            // It is dropped before its message comes, while it comes, and after it has come.
            for (len, delay) in [(8, None), (8, Some(0)), (8, Some(30)), (LONG, Some(0)), (LONG, Some(30))] {
                if world.rank() == 0 {
                    world.barrier().unwrap();
                    let send = |len, seed| world.start(SendTo::new(pattern(len, seed), 1, 0)).unwrap();
                    wait_all(&mut [send(len, 1), send(8, 2)]).unwrap();
                    continue;
                }
                let start = || world.start(RecvFrom::new(vec![0u8; len], 0, 0)).unwrap();
                drop(start());
                world.barrier().unwrap();
                if let Some(delay) = delay {
                    world.probe(0, 0).unwrap();
                    let request = start();
                    sleep(Duration::from_millis(delay));
                    drop(request);
                }
                assert!(world.recv_vec::<u8>(0, 0).unwrap().0 == pattern(len, 1), "{len} {delay:?}");
                assert!(world.recv_vec::<u8>(0, 0).unwrap().0 == pattern(8, 2), "{len} {delay:?}");
            }
            // Neither of these may keep a context from closing.
            std::mem::forget(world.start(RecvFrom::new(vec![0], ANY_RANK, 5)));
            drop(world.start(SendTo::new(pattern(LONG, 0), 1 - world.rank(), 6)));
        });
    }
}

#[test]
fn a_slow_receiver_holds_one_window_and_can_take_the_last_message_first() {
    for net in [Net::Shm, Net::Tcp] {
        Job::new(2, net).env("ALLHANDS_WINDOW", "64k").run(|world| {
            const MESSAGES: usize = 3000;
            if world.rank() == 0 {
                let send =
                    |number| world.start(SendTo::new(pattern(4000, number), 1, (number == MESSAGES).into()));
                wait_all(&mut (0..=MESSAGES).map(|number| send(number).unwrap()).collect::<Vec<_>>())
                    .unwrap();
                (0..MESSAGES).for_each(|number| world.send(&pattern(4000, number), 1, 0).unwrap());
                return;
            }
            assert!(world.recv_vec::<u8>(0, 1).unwrap().0 == pattern(4000, MESSAGES));
            for _ in 0..2 {
                sleep(Duration::from_millis(50));
                (0..MESSAGES).for_each(|number| {
                    assert!(world.recv_vec::<u8>(0, 0).unwrap().0 == pattern(4000, number))
                });
            }
            let most = count(world, "most_early_bytes");
            assert!((4000..100_000).contains(&most), "{most}");
        });
    }
}

#[test]
fn messages_outlive_a_sender_that_closes() {
    for net in [Net::Shm, Net::Tcp] {
        Job::new(3, net).run(|world| match world.rank() {
            0 => [8, 30_000].into_iter().for_each(|len| world.send(&pattern(len, 0), 1, 0).unwrap()),
            1 => {
                let (told, news) = mpsc::channel();
                let _handler =
                    world.on_departure(move |it| told.send((it.rank, it.failed)).unwrap()).unwrap();
                assert_eq!(news.recv().unwrap(), (0, false));
                for len in [8, 30_000] {
                    assert!(world.recv_vec::<u8>(0, 0).unwrap().0 == pattern(len, 0));
                }
                assert_fails!(world.recv(&mut [0], 0, 0), PeerFailed, "rank 0 has closed");
                assert_fails!(world.try_probe(0, 0), PeerFailed, "rank 0 has closed");
                assert_fails!(world.send(&[0], 0, 0), PeerFailed, "rank 0 has closed");
                // The team still works among the others.
                world.send(&[5], 2, 0).unwrap();
                assert_fails!(world.recv(&mut [0], ANY_RANK, 0), PeerFailed, "all other ranks");
                assert_eq!(news.recv().unwrap(), (2, false));
            }
            _ => {
                assert_eq!(world.recv_vec::<i32>(1, 0).unwrap().0, [5]);
                // Over TCP these two have never spoken.
                assert_fails!(world.recv(&mut [0], 0, 0), PeerFailed, "rank 0 has closed");
            }
        });
    }
}

#[test]
fn a_death_fails_whoever_needs_the_rank_and_whoever_waits_for_them() {
    for job in each_way(3) {
        job.dies(2).run(|world| {
            let teams = [(); 4].map(|()| world.duplicate().unwrap());
            world.barrier().unwrap();
            meet(world, "past the barrier");
            if world.rank() == 2 {
                let _never_received = teams[3].start(SendTo::new(pattern(LONG, 0), 0, 0));
                lookup("waiting");
                die();
            }
            if world.rank() == 1 {
                assert_fails!(teams[0].recv(&mut [0], 0, 0), PeerFailed, "rank 2");
                assert_fails!(teams[1].recv(&mut [0], ANY_RANK, 0), PeerFailed, "rank 2");
                return publish("done", "");
            }
            let (told, news) = mpsc::channel();
            let _handler =
                world.on_departure(move |it| told.send((it.rank, it.failed)).unwrap_or_default()).unwrap();
            teams[3].probe(2, 0).unwrap();
            let send = teams[2].start(SendTo::new(pattern(LONG, 0), 2, 0)).unwrap();
            publish("waiting", "");
            assert_fails!(teams[0].recv(&mut [0], 2, 0), PeerFailed, "recv(from rank 2", "rank 2 died");
            assert_fails!(send.wait(), PeerFailed, "rank 2");
            assert_fails!(teams[3].recv_vec::<u8>(2, 0), PeerFailed, "rank 2");
            assert_eq!(news.recv().unwrap(), (2, true));
            lookup("done");
        });
    }
}

#[test]
fn revocation_deadlines_and_dropped_teams_end_the_wait() {
    for net in [Net::Shm, Net::Tcp] {
        Job::new(2, net).run(|world| {
            let [revoked, timed, dropped] = [(); 3].map(|()| world.duplicate().unwrap());
            if world.rank() == 0 {
                let send = revoked.start(SendTo::new(pattern(LONG, 0), 1, 0)).unwrap();
                assert_fails!(revoked.recv(&mut [0], 1, 0), Revoked, "enough");
                assert_fails!(send.wait(), Revoked, "enough");
                assert_fails!(revoked.send(&[0], 1, 0), Revoked, "enough");

                timed.set_timeout(Some(Duration::from_millis(50)));
                assert_fails!(timed.recv(&mut [0], 1, 0), Timeout, "50ms");
                timed.send(&[1], 0, 0).unwrap();
                assert_fails!(timed.send(&pattern(LONG, 0), 1, 0), Timeout, "waiting for rank 1");

                assert_fails!(
                    dropped.send(&pattern(LONG, 0), 1, 0),
                    PeerFailed,
                    "rank 1 has dropped the team"
                );
                assert_fails!(dropped.recv(&mut [0], 1, 0), PeerFailed, "rank 1 has dropped the team");
            } else {
                revoked.probe(0, 0).unwrap();
                revoked.revoke("enough");
                assert_fails!(timed.recv(&mut [0], 0, 9), Timeout, "rank 0 gave up");
                drop(dropped);
            }
            // Other teams are unharmed.
            let mut buffer = vec![0; LONG];
            world.sendrecv(&pattern(LONG, 1), 1 - world.rank(), &mut buffer, ANY_RANK, 0).unwrap();
            assert!(buffer == pattern(LONG, 1));
        });
    }
}

#[test]
fn threads_share_a_team_while_collectives_run() {
    for net in [Net::Shm, Net::Tcp] {
        Job::new(2, net).run(|world| {
            std::thread::scope(|threads| {
                for tag in 0..2 {
                    threads.spawn(move || {
                        for round in 0..200 {
                            let (len, other) = (SIZES[round % 8], 1 - world.rank());
                            let mut buffer = vec![0; len];
                            world
                                .sendrecv(&pattern(len, round + tag), other, &mut buffer, other, tag as u64)
                                .unwrap();
                            assert!(buffer == pattern(len, round + tag));
                        }
                    });
                }
                for round in 0..500 {
                    let mut values = [round; 3];
                    world.allreduce(&mut values, Sum).unwrap();
                    assert_eq!(values, [2 * round; 3]);
                }
            });
        });
    }
}

#[test]
fn the_halo_exchange_and_the_hash_table_check_their_answers() {
    for (main, last_words) in [(halo::main as fn() -> _, "of exact"), (hash_table::main, "right count")] {
        for (size, net) in [(1, Net::Shm), (2, Net::Tcp), (4, Net::Mixed)] {
            if let Some(outcome) = Job::new(size, net).run_bare(|_| main().unwrap()) {
                assert!(outcome.outputs[0].contains(last_words), "{}", outcome.outputs[0]);
            }
        }
    }
}
