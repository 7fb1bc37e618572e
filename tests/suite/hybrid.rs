//! The alltoallv of small blocks.

use allhands::Team;

use crate::assert_fails;
use crate::common::{Job, Net, assert_sends};

/// Runs an alltoallv whose block from one rank to another is `len(from, to)` long, and checks the result.
fn exchange(team: &Team, len: impl Fn(usize, usize) -> usize) {
    let (rank, size) = (team.rank(), team.size());
    let block = |from: usize, to: usize| (0..len(from, to)).map(move |at| (31 * from + 7 * to + at) as u8);
    let input = Vec::from_iter((0..size).flat_map(|to| block(rank, to)));
    let wanted = Vec::from_iter((0..size).flat_map(|from| block(from, rank)));
    let sent = Vec::from_iter((0..size).map(|to| len(rank, to)));
    let received = Vec::from_iter((0..size).map(|from| len(from, rank)));
    let mut output = vec![0; wanted.len()];
    team.alltoallv(&input, &sent, &mut output, &received).unwrap();
    assert_eq!(output, wanted);
}

#[test]
fn sixteen_ranks_send_four_messages_each() {
    Job::new(16, Net::Mixed).env("ALLHANDS_LINK_SPEED", 10_000).run(|world| {
        assert_sends(world, 4, |team| exchange(team, |from, to| (from * 17 + to * 29) % 257));
        exchange(world, |from, to| [0, 1, 256, 257, 70_000][(from + 2 * to) % 5]);
    });
}

#[test]
fn counts_that_differ_are_a_mismatch_on_either_side_of_the_slot() {
    for net in [Net::Shm, Net::Tcp] {
        Job::new(4, net).env("ALLHANDS_TUNE", "alltoallv:@hybrid").run(|world| {
            for (sent, expected) in [(8, 7), (0, 8), (300, 8), (8, 300)] {
                let team = world.duplicate().unwrap();
                let (mut to, mut from) = ([8; 4], [8; 4]);
                match team.rank() {
                    0 => to[3] = sent,
                    3 => from[0] = expected,
                    _ => {}
                }
                let result =
                    team.alltoallv(&[0u8; 400], to, &mut [0; 400], from).and_then(|()| team.barrier());
                let cause = format!("rank 0 sent {sent} bytes where the counts of rank 3 expect {expected}");
                assert_fails!(result, Mismatch, cause);
                world.barrier().unwrap();
            }
        });
    }
}
