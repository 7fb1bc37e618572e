//! Ranks find each other, however they were started.

use allhands::{Sum, Team};

use crate::common::{Job, Net, skip};

fn count_ranks(world: &Team, size: usize) {
    let mut ranks = vec![0; size];
    ranks[world.rank()] = 1;
    world.allreduce(&mut ranks, Sum).unwrap();
    assert_eq!(ranks, vec![1; size]);
}

#[test]
fn ranks_meet_on_each_net() {
    for net in Net::ALL {
        Job::new(4, net).run(|world| {
            count_ranks(world, 4);
            net.assert_connects(world);
        });
    }
}

#[test]
fn ranks_meet_under_mpirun() {
    if !Job::has_mpirun() {
        return skip("it needs Open MPI's mpirun, and the right to make a network namespace");
    }
    for net in [Net::Shm, Net::Tcp] {
        Job::new(3, net).under_mpirun().run(|world| {
            count_ranks(world, 3);
            net.assert_connects(world);
        });
    }
}
