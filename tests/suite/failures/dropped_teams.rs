//! A rank that is done with a team holds up nobody in it, and keeps none of their credit.

use allhands::{Bcast, RecvFrom};

use super::*;
use crate::assert_fails;

#[test]
fn a_team_counts_as_dropped_while_a_receive_on_it_remains() {
    for job in each_net(2) {
        job.run(|world| {
            let teams = [(); 3].map(|()| world.duplicate().unwrap());
            if world.rank() == 0 {
                assert_fails!(teams[0].recv(&mut [0u8], 1, 0), PeerFailed, "rank 1 has dropped the team");
                teams[0].send(&[7u8], 1, 0).unwrap();
                assert_fails!(teams[1].bcast(&mut [0u8], 1), PeerFailed, "rank 1");
                assert_eq!(teams[2].shrink().unwrap().size(), 1);
                world.barrier().unwrap();
            } else {
                let [first, _second, _third] =
                    teams.map(|team| team.start(RecvFrom::new(vec![0u8], 0, 0)).unwrap());
                world.barrier().unwrap();
                assert_eq!(first.wait().unwrap().0, [7]);
            }
        });
    }
}

#[test]
fn many_outstanding_calls_do_not_delay_the_news() {
    brief(Job::new(2, Net::Shm)).run(|world| {
        let [busy, team] = [(); 2].map(|()| world.duplicate().unwrap());
        if world.rank() == 0 {
            (0..200_000).for_each(|_| drop(busy.start(Bcast::new(vec![1u8], 1)).unwrap()));
            stamp("started");
            assert_fails!(team.bcast(&mut [0u8], 1), PeerFailed, "rank 1");
            assert_soon_after("dropped", 2 * PROMPTLY);
            busy.revoke("enough");
        } else {
            lookup("started");
            pause(1000);
            stamp("dropped");
            drop(team);
        }
        world.barrier().unwrap();
    });
}

#[test]
fn credit_comes_back_from_messages_to_a_team_that_was_never_made() {
    for job in each_net(2) {
        job.run(|world| {
            let split = world.split_async(0, 0);
            if world.rank() == 1 {
                // The first message has come by the end of this barrier.
                world.barrier().unwrap();
                drop(split);
                world.barrier().unwrap();
                // A send that had no credit would wait for this receive.
                lookup("sent");
                return assert_eq!(world.recv_vec::<u8>(0, 0).unwrap().0, [7]);
            }
            let runtime = tokio::runtime::Builder::new_current_thread().build().unwrap();
            let team = runtime.block_on(split).unwrap();
            team.send(&[0u8], 1, 0).unwrap();
            (0..2).for_each(|_| world.barrier().unwrap());
            for _ in 0..1000 {
                let outcome = team.send(&[0u8; 8 << 10], 1, 0);
                assert!(matches!(outcome, Ok(()) | Err(Error::PeerFailed { rank: 1, .. })), "{outcome:?}");
            }
            pause(200);
            world.send(&[7u8], 1, 0).unwrap();
            stamp("sent");
        });
    }
}
