//! Tagged and active messages to and from CUDA memory.

use std::sync::mpsc;

use allhands::*;

use crate::assert_fails;
use crate::collectives::{same_bits, values};
use crate::common::{Net, count, kibibytes, over_ucx, skip};
use crate::driver::{HeldStream, job};
use crate::memory::{Kind, Memory};

const LONG: usize = 900_001;

#[test]
fn messages_pass_between_all_kinds_of_memory() {
    for (size, net) in [(1, Net::Shm), (2, Net::Shm), (2, Net::Tcp)] {
        job(size, net).env("ALLHANDS_WINDOW", "256 KiB").run(|world| {
            let (me, peer) = (world.rank(), (world.rank() + 1) % size);
            let pairs =
                |kinds: &'static [Kind]| kinds.iter().flat_map(|&a| kinds.iter().map(move |&b| (a, b)));
            let short = [0, 1, 5000].into_iter().flat_map(|len| pairs(&Kind::ALL).map(move |it| (len, it)));
            for (len, (from, into)) in short.chain(pairs(&Kind::ALL[..2]).map(|it| (LONG, it))) {
                let (input, mut output) =
                    (Memory::new(from, &values(me, len)), Memory::new(into, &vec![0.5; len + 2]));
                let (_, status) = world.run(SendRecv::new(&input, peer, &mut output, peer, 3)).unwrap();
                assert_eq!((status.source, status.tag, status.count::<f32>()), (peer, 3, len));
                let expected = [values(peer, len), vec![0.5; 2]].concat();
                assert!(same_bits(&output.read(), &expected), "{len} from {from:?} to {into:?}");
            }
        });
    }
}

#[test]
fn a_message_waits_for_its_streams_and_keeps_its_place() {
    job(2, Net::Shm).run(|world| {
        for (len, kind) in [(3, Kind::Device), (LONG, Kind::Device), (3, Kind::Pinned)] {
            let held = HeldStream::new();
            let fresh = vec![world.rank() as u32 + 1; len];
            let (late, _source) = Memory::written_late(kind, &vec![9; len], &fresh, &held);
            if world.rank() == 0 {
                let first = world.start(SendTo::new(late, 1, 0)).unwrap();
                world.send(&[7u32], 1, 0).unwrap();
                world.barrier().unwrap();
                held.release();
                first.wait().unwrap();
                continue;
            }
            let first = world.start(RecvFrom::new(late, 0, 0)).unwrap();
            assert_eq!(world.recv_vec::<u32>(0, 0).unwrap().0, [7]);
            world.barrier().unwrap();
            held.release();
            assert!(first.wait().unwrap().0.read() == vec![1; len]);
        }
        // A short message from the host is there before the stream has finished writing to its buffer.
        let held = HeldStream::new();
        let (late, _source) = Memory::written_late(Kind::Device, &[9u32], &[8], &held);
        let receive = world.start(RecvFrom::new(late, ANY_RANK, 0)).unwrap();
        world.send(&[5u32], 1 - world.rank(), 0).unwrap();
        world.barrier().unwrap();
        held.release();
        assert_eq!(receive.wait().unwrap().0.read(), [5]);
    });
}

#[test]
fn a_dropped_receive_gives_its_message_back_and_a_short_buffer_is_left_alone() {
    job(2, Net::Shm).run(|world| {
        for len in [2, LONG] {
            if world.rank() == 0 {
                (0..2).for_each(|_| world.send(&values(0, len), 1, 0).unwrap());
                world.barrier().unwrap();
                continue;
            }
            let mut short = Memory::new(Kind::Device, &[0.5f32]);
            assert_fails!(world.run(RecvFrom::new(&mut short, 0, 0)), Truncated);
            assert_eq!(short.read(), [0.5]);
            let dropped =
                world.start(RecvFrom::new(Memory::new(Kind::Device, &vec![0f32; len]), 0, 0)).unwrap();
            world.barrier().unwrap();
            drop(dropped);
            let (again, _) =
                world.run(RecvFrom::new(Memory::new(Kind::Device, &vec![0f32; len]), 0, 0)).unwrap();
            assert!(same_bits(&again.read(), &values(0, len)));
        }
    });
}

#[test]
fn a_handler_gets_a_device_payload_in_host_memory() {
    job(2, Net::Shm).run(|world| {
        let (sender, received) = mpsc::channel();
        let _handler = world
            .on_message(1, move |it| sender.send((it.header.len(), it.payload.to_vec())).unwrap())
            .unwrap();
        for (header, len) in [(4, 2), (4, LONG), (5000, 2)] {
            let payload = Memory::new(Kind::Device, &values(0, len));
            world.run(SendActive::new(vec![0u8; header], payload, 1 - world.rank(), 1)).unwrap();
            let (header_len, payload) = loop {
                world.progress().unwrap();
                if let Ok(message) = received.try_recv() {
                    break message;
                }
            };
            assert!(header_len == header && payload == bytemuck::cast_slice::<f32, u8>(&values(0, len)));
            world.barrier().unwrap();
        }
    });
}

#[test]
fn a_zero_copy_message_to_a_device_takes_bounded_host_memory() {
    const LEN: usize = 251 * 401_100;
    if !over_ucx() || discovery::discover().ucx.unwrap().version.starts_with("1.13.") {
        return skip("it needs ALLHANDS_NETWORK=ucx, and a later UCX than 1.13");
    }
    job(2, Net::Tcp).env("ALLHANDS_ZERO_COPY", "on").run(|world| {
        // Its period does not divide the length of a rendezvous.
        let message = || (0..251).collect::<Vec<u8>>().repeat(LEN / 251);
        if world.rank() == 0 {
            (0..2).for_each(|_| world.send(&message(), 1, 0).unwrap());
            return assert!(count(world, "ucx_rendezvous") > 0);
        }
        let mut on_device = Memory::new(Kind::Device, &vec![0u8; LEN]);
        let before = kibibytes("/proc/self/status", "RssAnon:");
        world.run(RecvFrom::new(&mut on_device, 0, 0)).unwrap();
        // The library keeps the memory that a rendezvous has needed.
        assert!(kibibytes("/proc/self/status", "RssAnon:") < before + (48 << 10));
        let mut on_host = vec![0u8; LEN];
        world.recv(&mut on_host, 0, 0).unwrap();
        assert!(on_host == message() && on_device.read() == on_host);
    });
}
