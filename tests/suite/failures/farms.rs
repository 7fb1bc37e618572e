//! Farms: only the operations that need a lost rank fail.

use allhands::{ANY_RANK, RecvVec, Sum};

use super::*;
use crate::assert_fails;

#[track_caller]
fn assert_names<T: Debug>(result: Result<T>, victim: usize) {
    assert!(matches!(result, Err(Error::PeerFailed { rank, .. }) if rank == victim), "{result:?}");
}

#[test]
fn a_death_fails_only_what_needs_the_dead_rank() {
    for job in each_net(4) {
        job.dies(2).run(|world| {
            let (farm, rank) = (world.farm().unwrap(), world.rank());
            let window = farm.window::<u64>(1).unwrap();
            meet(world, "with a window");
            if rank == 2 {
                [1, 2].into_iter().for_each(|result| farm.send(&[result], 0, 0).unwrap());
                farm.recv_vec::<u8>(0, 9).unwrap();
                die();
            }
            let other = [1, 3, 2, 0][rank];
            let pending = farm.start(RecvVec::<usize>::new([3, 0, 2, 1][rank], 1)).unwrap();
            if rank == 0 {
                farm.probe(2, 0).unwrap();
                farm.send(&[0u8], 2, 9).unwrap();
            }
            assert_names(farm.allreduce(&mut [1], Sum), 2);
            assert_names(farm.recv_vec::<u8>(2, 5), 2);
            assert_names(farm.send(&[1], 2, 0), 2);
            assert_names(farm.barrier(), 2);
            assert_eq!(farm.failed(), [2]);

            farm.send(&vec![rank; 100_000], other, 1).unwrap();
            assert_eq!(pending.wait().unwrap().0.len(), 100_000);
            window.at(other).unwrap().put(0, &[7]).unwrap();
            if rank == 0 {
                assert_eq!([0; 2].map(|_| farm.recv_vec::<i32>(ANY_RANK, 0).unwrap().0), [[1], [2]]);
                assert_names(farm.recv_vec::<i32>(ANY_RANK, 0), 2);
                let next = farm.start(RecvVec::<i32>::new(ANY_RANK, 0)).unwrap();
                farm.send(&[0u8], 1, 9).unwrap();
                assert_eq!(next.wait().unwrap().0, [3]);
            } else if rank == 1 {
                farm.recv_vec::<u8>(0, 9).unwrap();
                farm.send(&[3], 0, 0).unwrap();
            }
            assert_works(&farm.shrink().unwrap(), &[0, 1, 3]);
        });
    }
}

#[test]
fn a_death_in_the_middle_of_a_long_message_spares_the_farm() {
    for job in each_way(3) {
        brief(job).dies(2).run(|world| {
            let farm = world.farm().unwrap();
            farm.barrier().unwrap();
            meet(world, "past the barrier");
            match world.rank() {
                0 => {
                    lookup("death");
                    assert_names(farm.recv_vec::<u8>(2, 1), 2);
                    assert_names(farm.recv_vec::<u8>(2, 0), 2);
                    assert_eq!(farm.failed(), [2]);
                    farm.send(&[5], 1, 0).unwrap();
                }
                1 => assert_eq!(farm.recv_vec::<i32>(0, 0).unwrap().0, [5]),
                _ => {
                    strike_at(SENDING, 1, || die());
                    farm.send(&vec![0u8; 1 << 20], 0, 0).unwrap();
                    unreachable!("a part of the message has been sent");
                }
            }
        });
    }
}

#[test]
fn a_panic_counts_as_a_failure_and_leaving_does_not() {
    for job in each_net(4) {
        job.dies(3).run(|world| {
            let farm = world.farm().unwrap();
            farm.barrier().unwrap();
            meet(world, "past the barrier");
            match world.rank() {
                0 => {
                    assert_names(farm.recv_vec::<u8>(ANY_RANK, 0), 3);
                    assert_fails!(farm.recv_vec::<u8>(2, 0), PeerFailed, "rank 2 has");
                    assert_eq!(farm.failed(), [3]);
                    farm.send(&[5], 1, 0).unwrap();
                    // Any other revocation still ends everything.
                    assert_fails!(farm.recv_vec::<u8>(1, 0), Revoked, "enough");
                    publish("revoked", "");
                }
                1 => {
                    assert_eq!(farm.recv_vec::<i32>(0, 0).unwrap().0, [5]);
                    farm.revoke("enough");
                    lookup("revoked");
                }
                2 => farm.send(&[0u8], 0, 1).unwrap(),
                _ => panic!("in a task"),
            }
        });
    }
}

#[test]
fn a_panic_is_reported_also_from_a_handler_and_before_the_farm_exists_here() {
    for job in each_net(4) {
        job.dies(3).run(|world| {
            meet(world, "with a context");
            if world.rank() == 0 {
                drop((lookup("caught"), lookup("unwinding")));
                assert_names(world.recv_vec::<u8>(3, 0), 3);
            }
            let farm = world.farm().unwrap();
            match world.rank() {
                0 => {
                    farm.send_active(b"", b"", 1, 7).unwrap();
                    let lost = [0; 3].map(|_| match farm.recv_vec::<u8>(ANY_RANK, 0) {
                        Err(Error::PeerFailed { rank, .. }) => rank,
                        other => panic!("{other:?}"),
                    });
                    assert_eq!((lost.iter().sum::<usize>(), farm.failed()), (6, vec![1, 2, 3]));
                    publish("reported", "");
                }
                1 => {
                    let _handler = farm.on_message(7, |_| panic!("in a handler")).unwrap();
                    lookup("reported");
                }
                2 => {
                    thread::spawn(move || panic!("in a thread that has {farm:?}")).join().unwrap_err();
                    publish("caught", "");
                    lookup("reported");
                }
                _ => {
                    publish("unwinding", "");
                    panic!("before the others have the farm");
                }
            }
        });
    }
}
