//! Regions, windows, keys, puts, gets, atomics, files, and the one-sided alltoall.

use std::io::{Read, Seek, SeekFrom, Write};
use std::thread::sleep;
use std::time::Duration;

use allhands::{
    Atomic, Element, Flush, Get, Put, Region, Remote, RemoteFile, Team, Update, WindowAlltoall,
    WindowAlltoallv, Word,
};
use rustix::process::{Pid, Signal, getpid, kill_process};

use crate::assert_fails;
use crate::common::{Job, Net, count, kibibytes, lookup, publish, wait_until, wanted};
use crate::failures::strikes::{die, meet};
use crate::messages::{SIZES, neighbours, pattern};

const NETS: [Net; 2] = [Net::Shm, Net::Tcp];

/// An allocated and a registered region, each with access to its like on every rank.
fn both_kinds<T: Element>(team: &Team, len: usize) -> [(Region<T>, Vec<Remote<T>>); 2] {
    [team.allocate_region(len), team.register(vec![T::zeroed(); len])].map(|region| {
        let region = region.unwrap();
        let key = region.key();
        let mut keys = vec![0; key.len() * team.size()];
        team.allgather(&key, &mut keys).unwrap();
        (region, keys.chunks(key.len()).map(|key| team.unpack(key).unwrap()).collect())
    })
}

fn contents<T: Element>(region: &Region<T>, index: usize, len: usize) -> Vec<T> {
    let mut elements = vec![T::zeroed(); len];
    region.read(index, &mut elements).unwrap();
    elements
}

#[test]
fn puts_and_gets_of_every_size_and_form_reach_any_rank_and_this_one() {
    for net in Net::ALL {
        Job::new(3, net).run(|world| {
            let (rank, (next, previous), most) = (world.rank(), neighbours(world), SIZES[9] + 3);
            let destination = world.allocate_region::<u8>(most).unwrap();
            for (region, remotes) in both_kinds::<u8>(world, most) {
                for (to, from) in [(next, previous), (rank, rank)] {
                    let remote = &remotes[to];
                    assert_eq!((remote.rank(), remote.len()), (to, most));
                    for len in SIZES {
                        let mut buffer = vec![0; len];
                        remote.put(3, &pattern(len, 1)).unwrap();
                        remote.get(3, &mut buffer).unwrap();
                        assert!(buffer == pattern(len, 1), "{len}");

                        world.start(Put::new(pattern(len, 2), remote, 2)).unwrap().wait().unwrap();
                        world.scope(|s| s.start(Get::new(&mut buffer, remote, 2)).map(drop)).unwrap();
                        assert!(buffer == pattern(len, 2), "{len}");

                        remote.put_implicit(0, &pattern(len, rank)).unwrap();
                        world.fence().unwrap();
                        remote.get_implicit(0..len, &destination, 1).unwrap();
                        if len % 2 == 0 { world.flush(to) } else { world.flush_all() }.unwrap();
                        assert!(contents(&destination, 1, len) == pattern(len, rank), "{len}");
                        world.barrier().unwrap();
                        assert!(contents(&region, 0, len) == pattern(len, from), "{len}");
                        world.barrier().unwrap();
                    }
                }
                let mut put = world.prepare(Put::new(vec![0], &remotes[next], 0)).unwrap();
                let mut get = world.prepare(Get::new(vec![0], &remotes[next], 0)).unwrap();
                for round in 0..5 {
                    put.buffers()[0] = round;
                    put.start().unwrap().wait().unwrap();
                    get.start().unwrap().wait().unwrap();
                    assert_eq!(*get.buffers(), [round]);
                }
                world.barrier().unwrap();
                assert_eq!(region.into_vec().unwrap()[0], 4);
            }
        });
    }
}

#[test]
fn a_window_within_a_host_sends_nothing() {
    Job::new(2, Net::Shm).run(|world| {
        let window = world.window::<u64>(10 + world.rank()).unwrap();
        let (other, before) = (window.at(1 - world.rank()).unwrap(), count(world, "shm_messages"));
        assert_eq!(other.len(), 11 - world.rank());
        other.put_implicit(0, &[5]).unwrap();
        world.flush_all().unwrap();
        assert_eq!(other.atomic(0, Update::Add(1)).unwrap(), 5);
        assert_eq!(count(world, "shm_messages"), before);
        // A rank that waited in the library would probe this one, whose answer is a message.
        meet(world, "counted");
        world.barrier().unwrap();
    });
}

fn exercise_atomics<T: Word + From<u8> + PartialEq + std::fmt::Debug>(world: &Team, ones: T) {
    const EACH: u8 = 50;
    for (region, remotes) in both_kinds::<T>(world, 1 + world.size()) {
        let (remote, own, number) = (&remotes[1], 1 + world.rank(), T::from);
        let steps = [
            (Update::Swap(ones), number(0)),
            (Update::Add(number(13)), ones),
            (Update::And(number(10)), number(12)),
            (Update::Or(number(3)), number(8)),
            (Update::Xor(number(6)), number(11)),
            (Update::CompareExchange { expected: number(1), new: number(2) }, number(13)),
            (Update::CompareExchange { expected: number(13), new: ones }, number(13)),
            (Update::CompareExchange { expected: ones, new: number(7) }, ones),
            (Update::Load, number(7)),
        ];
        for (update, previous) in steps {
            assert_eq!(remote.atomic(own, update).unwrap(), previous, "{update:?}");
        }
        let add = || world.start(Atomic::new(Update::Add(number(1)), remote, 0)).unwrap();
        let requests: Vec<_> = (0..EACH).map(|_| add()).collect();
        let drawn: Vec<T> = requests.into_iter().map(|request| request.wait().unwrap()).collect();
        let mut all = vec![ones; drawn.len() * world.size()];
        world.allgather(&drawn, &mut all).unwrap();
        assert!((0..4 * EACH).all(|value| all.contains(&number(value))), "{all:?}");
        if world.rank() == 1 {
            assert_eq!(region.into_vec().unwrap(), [4 * EACH, 7, 7, 7, 7].map(number));
        }
    }
}

#[test]
fn atomics_of_both_widths_agree_across_transports() {
    for net in Net::ALL {
        Job::new(4, net).run(|world| {
            exercise_atomics(world, u32::MAX);
            exercise_atomics(world, -1i32);
            exercise_atomics(world, u64::MAX);
            exercise_atomics(world, -1i64);
        });
    }
}

#[test]
fn a_fence_keeps_a_flag_behind_its_data_at_a_target_that_makes_no_call() {
    for net in NETS {
        Job::new(2, net).run(|world| {
            const LEN: usize = 100_000;
            let ([_, (data, remote_data)], flags) =
                (both_kinds::<u8>(world, LEN), world.window::<usize>(1).unwrap());
            let await_flag = |round| {
                while contents(flags.local(), 0, 1) != [round] {
                    sleep(Duration::from_micros(20));
                }
            };
            for round in 1..=30 {
                if world.rank() == 0 {
                    remote_data[1].put_implicit(0, &pattern(LEN, round)).unwrap();
                    world.fence().unwrap();
                    flags.at(1).unwrap().put_implicit(0, &[round]).unwrap();
                    await_flag(round);
                } else {
                    await_flag(round);
                    assert!(contents(&data, 0, LEN) == pattern(LEN, round));
                    flags.at(0).unwrap().put(0, &[round]).unwrap();
                }
            }
            world.barrier().unwrap();
        });
    }
}

#[test]
fn bad_keys_and_bounds_are_errors_that_spare_the_team() {
    for net in NETS {
        Job::new(2, net).run(|world| {
            let (other, stranger) = (1 - world.rank(), world.duplicate().unwrap());
            let destination = world.allocate_region::<u32>(4).unwrap();
            for (region, remotes) in both_kinds::<u32>(world, 4) {
                let (key, remote) = (region.key(), &remotes[other]);
                for len in 0..key.len() {
                    assert_fails!(
                        world.unpack::<u32>(&key[..len]),
                        InvalidArgument,
                        format!("it has {len} bytes")
                    );
                    let mut damaged = key.clone();
                    damaged[len] ^= 1;
                    assert_fails!(world.unpack::<u32>(&damaged), InvalidArgument, "damaged");
                }
                assert_fails!(world.unpack::<u64>(&key), InvalidArgument, "4 bytes, not 8");
                assert_fails!(stranger.unpack::<u32>(&key), InvalidArgument, "another team");
                assert_fails!(stranger.run(Put::new(&[1], remote, 0)), InvalidArgument, "another team");

                remote.put(4, &[]).unwrap();
                assert_fails!(remote.put(3, &[1, 1]), InvalidArgument, "2 elements from index 3", "has 4");
                for index in [4, 1 << 62, usize::MAX] {
                    assert_fails!(remote.put_implicit(index, &[1]), InvalidArgument, "out of bounds");
                    assert_fails!(remote.get(index, &mut [0]), InvalidArgument, "out of bounds");
                    assert_fails!(
                        remote.get_implicit(0..1, &destination, index),
                        InvalidArgument,
                        "out of bounds"
                    );
                    assert_fails!(remote.atomic(index, Update::Add(1)), InvalidArgument, "out of bounds");
                    assert_fails!(region.write(index, &[1]), InvalidArgument, "out of bounds");
                }
                world.barrier().unwrap();
                assert_eq!(region.into_vec().unwrap(), [0; 4]);

                // The successor takes the region's place in the table.
                let successor = world.register(vec![0u32; 4]).unwrap();
                world.barrier().unwrap();
                for stale in [remote, &world.unpack(&key).unwrap()] {
                    assert_fails!(stale.put(0, &[1]), InvalidArgument, "stale");
                    assert_fails!(stale.get(0, &mut [0]), InvalidArgument, "stale");
                    assert_fails!(stale.atomic(0, Update::Add(1)), InvalidArgument, "stale");
                    stale.put_implicit(0, &[1]).unwrap();
                    assert_fails!(world.flush(stale.rank()), InvalidArgument, "lost", "stale");
                    stale.get_implicit(0..1, &destination, 0).unwrap();
                    assert_fails!(world.flush_all(), InvalidArgument, "lost", "stale");
                    world.flush_all().unwrap();
                }
                world.barrier().unwrap();
                assert_eq!(successor.into_vec().unwrap(), [0; 4]);
            }
            assert_fails!(world.flush(2), InvalidArgument, "no rank 2");
            assert_fails!(world.register(vec![(); 3]), InvalidArgument, "0 bytes");
            assert_fails!(world.window::<u64>([1, usize::MAX][world.rank()]), InvalidArgument, "allocate");
            world.barrier().unwrap();
        });
    }
}

fn peak_memory() -> usize {
    kibibytes("/proc/self/status", "VmHWM:") << 10
}

#[test]
fn puts_to_a_stopped_target_meet_back_pressure() {
    for net in NETS {
        Job::new(2, net).run(|world| {
            const PUTS: usize = 20_000;
            let [_, (region, remotes)] = both_kinds::<usize>(world, 1024);
            let mut pid = [getpid().as_raw_nonzero().get()];
            world.bcast(&mut pid, 1).unwrap();
            let before = peak_memory();
            if world.rank() == 0 {
                let signal = |signal| kill_process(Pid::from_raw(pid[0]).unwrap(), signal).unwrap();
                signal(Signal::STOP);
                std::thread::scope(|threads| {
                    let puts = threads
                        .spawn(|| (1..=PUTS).try_for_each(|it| remotes[1].put_implicit(0, &[it; 1024])));
                    sleep(Duration::from_millis(300));
                    let held_back = !puts.is_finished();
                    signal(Signal::CONT);
                    puts.join().unwrap().unwrap();
                    assert!(held_back);
                });
                world.start(Flush::new(1)).unwrap().wait().unwrap();
            }
            world.barrier().unwrap();
            assert!(peak_memory() - before < PUTS * 8192 / 8);
            assert!(contents(&region, 0, 1024) == [PUTS * world.rank(); 1024]);
        });
    }
}

#[test]
fn a_flush_never_vouches_for_a_put_to_a_rank_that_died() {
    for net in NETS {
        Job::new(2, net).dies(1).run(|world| {
            let teams = [(); 3].map(|()| world.duplicate().unwrap());
            let ([(_a, allocated), _], [_, (_b, registered)]) =
                (both_kinds(&teams[0], 1), both_kinds(&teams[1], 1));
            let window = teams[2].window::<u64>(1).unwrap();
            if world.rank() == 1 {
                publish("pid", getpid().as_raw_nonzero().to_string());
                lookup("ready");
                die();
            }
            let threads = format!("/proc/{}/task", String::from_utf8(lookup("pid")).unwrap());
            publish("ready", "");
            wait_until(|| !std::fs::read_dir(&threads).is_ok_and(|threads| threads.count() > 1));
            for (team, remotes) in teams.iter().zip([allocated, registered]) {
                let result = remotes[1].put_implicit(0, &[1u8]).and_then(|()| team.flush_all());
                assert_fails!(result, PeerFailed, "rank 1");
            }
            // A rank that spins on a lock there learns of it too.
            let mut spin = std::iter::repeat_with(|| window.at(1).unwrap().atomic(0, Update::Load));
            assert_fails!(spin.find(Result::is_err).unwrap(), PeerFailed, "rank 1");
        });
    }
}

#[test]
fn a_region_is_a_file() {
    const FAR: i64 = 2 << 30;
    for net in NETS {
        Job::new(2, net).run(|world| {
            for len in [0, 10, 16 << 20] {
                for (region, remotes) in both_kinds::<u8>(world, len) {
                    let (mut file, end) = (RemoteFile::new(remotes[1 - world.rank()].clone()), len as u64);
                    let (bytes, mut read) = (pattern(len + 1, 4), Vec::new());
                    assert_eq!(file.write(&bytes).unwrap(), len);
                    assert_eq!((file.write(&bytes).unwrap(), file.read(&mut [0; 4]).unwrap()), (0, 0));
                    file.flush().and_then(|()| file.rewind()).unwrap();
                    assert_eq!(file.read_to_end(&mut read).unwrap(), len);
                    assert!(read == bytes[..len]);
                    let seeks = [
                        (SeekFrom::Current(-FAR), 0),
                        (SeekFrom::Current(FAR), end),
                        (SeekFrom::End(-FAR), 0),
                        (SeekFrom::End(FAR), end),
                        (SeekFrom::Current(i64::MIN), 0),
                        (SeekFrom::Start(FAR as u64), end),
                        (SeekFrom::Start(u64::MAX), end),
                        (SeekFrom::Start(4), end.min(4)),
                        (SeekFrom::Current(2), end.min(6)),
                        (SeekFrom::End(-3), end.saturating_sub(3)),
                    ];
                    for (seek, position) in seeks {
                        assert_eq!(file.seek(seek).unwrap(), position, "{seek:?}");
                    }
                    let mut tail = [0; 8];
                    let count = file.read(&mut tail).unwrap();
                    assert_eq!(tail[..count], bytes[len.saturating_sub(3)..len]);
                    world.barrier().unwrap();
                    assert!(region.into_vec().unwrap() == read);
                    world.barrier().unwrap();
                    file.rewind().unwrap();
                    assert_eq!(file.read(&mut tail).is_err(), len > 0);
                }
            }
        });
    }
}

#[test]
fn a_onesided_alltoall_ends_with_all_data_visible_and_rounds_never_mix() {
    for net in Net::ALL {
        Job::new(3, net).env("ALLHANDS_TUNE", "alltoall,alltoallv:@onesided").run(|world| {
            let rank = world.rank();
            let window = world.window::<u32>(3 << 18).unwrap();
            for (block, rounds) in [(0, 2), (1, 300), (1 << 18, wanted("SOAK_ROUNDS", 15) as usize)] {
                let mut step = world.prepare(WindowAlltoall::new(vec![0; 3 * block], &window)).unwrap();
                for round in 0..rounds {
                    let value = |from, to| (100 * round + 10 * from + to) as u32;
                    (0..3).for_each(|to| step.buffers()[to * block..][..block].fill(value(rank, to)));
                    step.start().unwrap().wait().unwrap();
                    if rank == round % 7 && block > 1 {
                        sleep(Duration::from_millis(10));
                    }
                    for from in 0..3 {
                        assert!(
                            contents(window.local(), from * block, block) == vec![value(from, rank); block]
                        );
                    }
                }
            }
            // Rank r sends r elements to each, and they arrive in reverse order with gaps.
            window.local().write(0, &[9; 6]).unwrap();
            let input = vec![rank as u32; 3 * rank];
            world.run(WindowAlltoallv::new(&input, &window, [rank; 3], [5..5, 4..5, 1..3])).unwrap();
            assert_eq!(contents(window.local(), 0, 6), [9, 2, 2, 9, 1, 9]);
            assert_eq!(world.last_algorithm().unwrap().name(), "onesided");

            let mut plain = [0; 3];
            world.alltoall(&[rank; 3], &mut plain).unwrap();
            assert_eq!(plain, [0, 1, 2]);
            assert_ne!(world.last_algorithm().unwrap().name(), "onesided");
        });
    }
}

#[test]
fn a_onesided_alltoall_reports_bad_counts_other_windows_and_deaths() {
    for net in NETS {
        Job::new(3, net).dies(2).run(|world| {
            let teams = [(); 3].map(|()| world.duplicate().unwrap());
            let windows = [0, 1, 1, 2].map(|team| teams[team].window::<u8>(6).unwrap());
            let run = |team: usize, window: usize, len| {
                teams[team].run(WindowAlltoall::new(vec![0; len], &windows[window]))
            };
            assert_fails!(run(0, 0, 4), InvalidArgument, "4 elements");
            assert_fails!(run(0, 0, 9), InvalidArgument, "has 6 elements");
            assert_fails!(run(0, 1, 3), InvalidArgument, "another team");
            run(0, 0, 6).unwrap();
            world.barrier().unwrap();
            assert_fails!(run(0, 0, [3, 6, 6][world.rank()]), Mismatch, "counts of rank");
            assert_fails!(run(1, 1 + world.rank() % 2, 3), Mismatch, "different windows");
            publish(&format!("ready-{}", world.rank()), "");
            if world.rank() == 2 {
                drop(["ready-0", "ready-1"].map(lookup));
                die();
            }
            assert_fails!(run(2, 3, 3), PeerFailed, "rank 2");
        });
    }
}
