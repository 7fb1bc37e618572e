//! Slow and stopped ranks, deadlines, and giving up from another thread.

use std::time::Instant;

use allhands::Sum;

use super::*;
use crate::assert_fails;

const DEADLINE: Duration = Duration::from_millis(300);
const LENGTH: usize = 32 << 20;

#[test]
fn a_stopped_rank_is_waited_for() {
    Job::all_at_once(
        &Net::ALL,
        |&net| Job::new(3, net),
        |_, world| {
            if world.rank() == 1 {
                strike_at(RECEIVING, 1, || freeze(Duration::from_millis(1300)));
            }
            let mut values = vec![1u32; 4 << 20];
            world.allreduce(&mut values, Sum).unwrap();
            assert!(values == vec![3; 4 << 20]);
        },
    );
}

/// The sender stops with its message half out, and goes on after the receiver has taken its buffer back.
#[test]
fn a_late_sender_writes_nothing_after_the_deadline() {
    for job in each_way(2).into_iter().take(4) {
        job.run(|world| {
            let (team, mut data) = (world.duplicate().unwrap(), vec![1u8; LENGTH]);
            world.barrier().unwrap();
            meet(world, "connected");
            if world.rank() == 0 {
                strike_at(SENDING, 1, stop);
                // With a single copy, the receiver can read the whole buffer by itself.
                let result = team.bcast(&mut data, 0).and_then(|()| team.barrier());
                assert!(matches!(result, Ok(()) | Err(Error::Timeout { .. })), "{result:?}");
                return world.barrier().unwrap();
            }
            stopped();
            team.set_timeout(Some(DEADLINE));
            let start = Instant::now();
            let result = team.bcast(&mut data, 0).and_then(|()| team.barrier());
            assert_fails!(result, Timeout, "300ms", "rank 0 (which has not answered)");
            assert!((DEADLINE..DEADLINE + PROMPTLY).contains(&start.elapsed()), "{:?}", start.elapsed());
            data.fill(7);
            wake();
            world.barrier().unwrap();
            pause(100);
            assert!(data == vec![7; LENGTH], "the buffer was written after the operation had ended");
        });
    }
}

/// The receiver stops with the message half in, and goes on after the sender has reused its buffer.
#[test]
fn a_late_receiver_builds_no_result_from_a_buffer_that_was_taken_back() {
    let job = |&way: &usize| each_way(2).into_iter().nth(way).unwrap();
    Job::all_at_once(&[0, 1, 2, 3], job, |_, world| {
        let (team, mut data) = (world.duplicate().unwrap(), vec![1 - world.rank() as u8; LENGTH]);
        world.barrier().unwrap();
        meet(world, "connected");
        if world.rank() == 1 {
            strike_at(RECEIVING, 1, stop);
            assert_fails!(team.bcast(&mut data, 0), Timeout, "rank 0 gave up");
        } else {
            // Rank 1 stops only if it has begun to receive by then.
            team.set_timeout(Some(PROMPTLY));
            assert_fails!(team.bcast(&mut data, 0), Timeout, "rank 1");
            data.fill(7);
            wake();
        }
        assert_works(world, &[0, 1]);
    });
}

#[test]
fn another_thread_can_revoke() {
    for net in Net::ALL {
        Job::new(4, net).run(|world| {
            let team = world.duplicate().unwrap();
            meet(world, "start");
            if world.rank() != 3 {
                thread::scope(|threads| {
                    if world.rank() == 2 {
                        threads.spawn(|| {
                            pause(50);
                            stamp("revocation");
                            team.revoke("enough");
                        });
                    }
                    assert_fails!(team.barrier(), Revoked, "rank 2", "enough");
                    assert_soon_after("revocation", PROMPTLY);
                });
            }
            assert_works(world, &[0, 1, 2, 3]);
            assert_fails!(team.barrier(), Revoked, "enough");
        });
    }
}
