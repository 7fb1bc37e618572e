//! Small windows, regions and `alloc` buffers share System V segments, of which a host has only 4,096.

use std::fs;

use allhands::Sum;
use rustix::process::{Resource, Rlimit, setrlimit};

use crate::assert_fails;
use crate::common::{Job, Net, kibibytes, segments};

/// Asserts that few segments were attached, before a fault could use up those of the host.
fn assert_few(before: usize) {
    assert!(segments() < before + 40, "{} segments are attached", segments());
}

/// KiB of memory in the segments that this process has made, whoever has touched it.
fn resident() -> usize {
    let (table, us) = (fs::read_to_string("/proc/sysvipc/shm").unwrap(), std::process::id().to_string());
    let rows = table.lines().map(|line| line.split_whitespace().collect::<Vec<_>>());
    rows.filter(|row| row[4] == us).map(|row| row[14].parse::<usize>().unwrap() >> 10).sum()
}

#[test]
fn thousands_of_windows_take_a_few_segments() {
    Job::new(2, Net::Shm).run(|world| {
        let (before, other) = (segments(), 1 - world.rank());
        let create = |number: usize| {
            let window = world.window::<usize>(2).unwrap();
            window.at(other).unwrap().put(1, &[number]).unwrap();
            number.is_multiple_of(100).then(|| assert_few(before));
            window
        };
        let windows: Vec<_> = (0..2100).map(create).collect();
        world.barrier().unwrap();
        assert!(resident() >= 2100 * 4, "the windows are not in shared memory");
        for (number, window) in windows.into_iter().enumerate() {
            let mut elements = [9; 2];
            window.local().read(0, &mut elements).unwrap();
            assert_eq!(elements, [0, number]);
        }
        assert_eq!(segments(), before);
    });
}

#[test]
fn thousands_of_buffers_take_a_few_segments_and_are_read_in_place() {
    Job::new(2, Net::Shm).run(|world| {
        let before = segments();
        let create = |number: usize| {
            number.is_multiple_of(100).then(|| assert_few(before));
            world.alloc::<u32>(4096).unwrap()
        };
        let mut buffers: Vec<_> = (0..21_000).map(create).collect();
        for (number, buffer) in buffers.iter_mut().enumerate().step_by(50) {
            assert!(buffer.iter().all(|&element| element == 0));
            buffer.fill(number as u32);
            world.allreduce(&mut *buffer, Sum).unwrap();
            assert!(buffer.iter().all(|&element| element == 2 * number as u32));
        }
        assert_few(before);
    });
}

#[test]
fn dropped_parts_give_their_memory_back_while_their_segments_live_on() {
    const LEN: usize = 256 << 10;
    Job::new(2, Net::Shm).run(|world| {
        let (mut kept, before) = (Vec::new(), segments());
        for _ in 0..200 {
            kept.push((world.window::<u8>(1).unwrap(), world.alloc::<u8>(5000).unwrap()));
            let (window, mut buffer) = (world.window::<u8>(LEN).unwrap(), world.alloc::<u8>(LEN).unwrap());
            let remote = window.at(1 - world.rank()).unwrap();
            remote.get(0, &mut buffer[LEN / 2..]).unwrap();
            assert!(buffer.iter().all(|&byte| byte == 0));
            buffer.fill(1);
            remote.put(0, &buffer).unwrap();
            world.barrier().unwrap();
        }
        assert_few(before);
        assert!(resident() < 8 << 10, "{} KiB are left of the 100 MiB that were written", resident());
    });
}

#[test]
fn a_region_too_large_for_the_memory_is_an_error() {
    for net in [Net::Shm, Net::Tcp] {
        Job::new(2, net).run(|world| {
            assert_fails!(world.window::<u8>(1 << 45), InvalidArgument, "ask for less");
            let region = world.allocate_region::<u8>(256 << 20).unwrap();
            let limit = (kibibytes("/proc/self/status", "VmSize:") as u64 + (100 << 10)) << 10;
            setrlimit(Resource::As, Rlimit { current: Some(limit), maximum: None }).unwrap();
            assert_fails!(world.allocate_region::<u8>(256 << 20), InvalidArgument, "ask for less");
            assert_fails!(world.alloc::<u8>(256 << 20), InvalidArgument, "ask for less");
            match net {
                Net::Shm => assert_fails!(region.into_vec(), InvalidArgument, "268435456 bytes", "read"),
                // It is a vector already.
                _ => assert_eq!(region.into_vec().unwrap().len(), 256 << 20),
            }
            world.barrier().unwrap();
        });
    }
}
