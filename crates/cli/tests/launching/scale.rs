//! What the rendezvous costs rank 0 in a large job. `--nocapture` shows the figures.

use std::time::Duration;
use std::{env, fs, thread};

use allhands_oob::{Oob, Rendezvous};

use crate::shell::sh;

/// About the size of a UCX worker's address.
const PIECE: usize = 1000;

/// Runs an allgather on the channels of the ranks from `TEST_RANKS`: the first, the last and the job's size.
#[test]
fn program() {
    let ranks = env::var("TEST_RANKS").unwrap_or("0 0 1".into());
    let [first, last, size] = Vec::from_iter(ranks.split(' ').map(|number| number.parse().unwrap()))[..]
    else {
        panic!("TEST_RANKS is {ranks}")
    };
    let port = std::net::TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().port();
    let address = format!("127.0.0.1:{}", if size == 1 { port } else { 29400 });
    let mut channels =
        Vec::from_iter((first..=last).map(|rank| Rendezvous::new(&address, rank, size).unwrap()));
    // The second allgather keeps all ranks connected until the first has ended everywhere.
    for length in [PIECE, 0] {
        let piece = |rank: usize| vec![(rank % 251) as u8; length];
        let expected = Vec::from_iter((0..size).flat_map(piece));
        channels.iter_mut().for_each(|channel| channel.start(&piece(channel.rank())).unwrap());
        let mut pending = Vec::from_iter(&mut channels);
        while !pending.is_empty() {
            pending.retain_mut(|channel| {
                channel.poll().unwrap().inspect(|all| assert!(*all == expected)).is_none()
            });
            thread::sleep(Duration::from_millis(1));
        }
        if first == 0 && length > 0 {
            eprintln!("descriptors: {}", fs::read_dir("/proc/self/fd").unwrap().count());
        }
    }
}

fn ranks(first: usize, last: usize, size: usize) -> String {
    format!("env TEST_RANKS='{first} {last} {size}' ${{RANK_PROGRAM/rank::/scale::}}")
}

#[test]
fn ranks_that_cannot_share_a_result_get_it_from_rank_0() {
    let [root, some, others] = [ranks(0, 0, 64), ranks(1, 31, 64), ranks(32, 63, 64)];
    for obstacle in ["unshare --pid --fork --mount-proc", "prlimit --fsize=1000"] {
        sh(&format!("{root} & root=$!; {obstacle} {some} & {others} && wait $! && wait $root"))
            .exits(0)
            .says(3, "1 passed");
    }
}

#[test]
fn a_hard_limit_that_is_too_low_is_named() {
    sh(&format!("(ulimit -n 32; {} > /dev/null 2>&1) & {}; wait $!", ranks(0, 0, 64), ranks(1, 63, 64)))
        .exits(101)
        .says(1, "raise the hard limit");
}

#[test]
fn rank_0_needs_no_raised_limit_and_sends_a_result_once_to_each_host() {
    for size in [64, 256, 1024] {
        let [root, some, others] =
            [ranks(0, 0, size), ranks(1, size / 2, size), ranks(size / 2 + 1, size - 1, size)];
        let run = sh(&format!(
            "(ulimit -Sn 64; {root}) & root=$!; {some} & {others} && wait $! && wait $root &&
             awk '/lo:/ {{ print \"bytes: \" $2 }}' /proc/net/dev"
        ))
        .exits(0);
        let figure = |name| -> usize {
            run.lines.iter().find_map(|line| line.split_once(name)).unwrap().1.parse().unwrap()
        };
        let (bytes, descriptors) = (figure("bytes: "), figure("descriptors: "));
        println!("{size} ranks: {bytes} bytes on the network, {descriptors} descriptors on rank 0");
        // The pieces, the result for rank 0 and for one other, and the handshakes with their headers.
        assert!(bytes < size * 12 * PIECE, "{bytes} bytes for {size} ranks");
        assert!(descriptors < size + 16, "{descriptors} descriptors for {size} ranks");
    }
}
