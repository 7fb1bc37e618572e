//! Synchronous sends, and shifts between neighbours.

use std::time::Duration;

use allhands::{Neighbour, RecvFrom, SendTo, Shift};

use super::*;
use crate::assert_fails;

#[test]
fn a_synchronous_send_ends_only_after_its_receive_has_begun() {
    on_each_net(|world| {
        let (rank, size) = (world.rank(), world.size());
        let (to, from) = ((rank + 1) % size, (rank + size - 1) % size);
        for len in [0, 1, 3000, 100_000] {
            let mut send = world.start(SendTo::new(block(rank, to, len), to, 5).synchronous()).unwrap();
            world.send(&[len], to, 5).unwrap();
            // After the probe and the barrier, the message has arrived, and so has any reply to it.
            assert_eq!(world.probe(from, 5).unwrap().count::<u32>(), len);
            world.barrier().unwrap();
            assert!(!send.test());
            world.barrier().unwrap();
            assert!(world.recv_vec::<u32>(from, 5).unwrap().0 == block(from, rank, len));
            assert_eq!(world.recv_vec::<usize>(from, 5).unwrap().0, [len]);
            send.wait().unwrap();

            let receive = world.start(RecvFrom::new(vec![0u32; len], from, 6)).unwrap();
            world.ssend(&block(rank, to, len), to, 6).unwrap();
            assert!(receive.wait().unwrap().0 == block(from, rank, len));
        }
    });
}

#[test]
fn a_synchronous_send_that_nobody_receives_fails() {
    for net in [Net::Shm, Net::Tcp] {
        Job::new(2, net).run(|world| {
            let (dropped, silent) = (world.duplicate().unwrap(), world.duplicate().unwrap());
            if world.rank() == 0 {
                assert_fails!(dropped.ssend(&[1], 1, 0), PeerFailed, "ssend(to rank 1", "dropped the team");
                silent.set_timeout(Some(Duration::from_millis(50)));
                assert_fails!(silent.ssend(&[1], 1, 0), Timeout, "waiting for rank 1");
            } else {
                dropped.probe(0, 0).unwrap();
                drop(dropped);
            }
            world.barrier().unwrap();
        });
    }
}

#[test]
fn a_shift_leaves_out_the_side_that_has_nobody() {
    on_each_net(|world| {
        let (rank, line) = (world.rank(), world.grid([0], [false]).unwrap());
        // This message would match if `Neighbour::Nobody` were taken for a wildcard.
        world.send(&[77u32], rank, 0).unwrap();
        for len in [1, 50_000] {
            let (to, from) = (line.neighbour([1]), line.neighbour([-1]));
            let shift = Shift::new(block(rank, 0, len), to, vec![0u32; len], from, 0);
            let ((_, received), status) = world.start(shift).unwrap().wait().unwrap();
            assert_eq!(status.map_or(Neighbour::Nobody, |it| it.source.into()), from);
            assert!(received == if rank == 0 { vec![0; len] } else { block(rank - 1, 0, len) });
        }
        assert_eq!(world.recv_vec::<u32>(rank, 0).unwrap().0, [77]);
    });
}
