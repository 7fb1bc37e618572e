//! The guarantees of `Threads` and `Rendezvous`. One thread polls all ranks, so no call can have blocked.

use std::io::{self, ErrorKind, Read, Write};
use std::net::{Ipv4Addr, TcpListener, TcpStream};
use std::sync::atomic::{AtomicU8, Ordering};
use std::time::{Duration, Instant};
use std::{process, thread};

use allhands_oob::{Oob, Rendezvous, Threads};

const WATCHDOG: Duration = Duration::from_secs(30);

/// A free port on a loopback address that no other test or process uses.
fn address() -> String {
    static NEXT: AtomicU8 = AtomicU8::new(1);
    let [_, _, high, low] = process::id().to_be_bytes();
    let ip = Ipv4Addr::new(127, NEXT.fetch_add(1, Ordering::Relaxed), high, low);
    TcpListener::bind((ip, 0)).unwrap().local_addr().unwrap().to_string()
}

fn tcp(address: &str, rank: usize, size: usize) -> Rendezvous {
    Rendezvous::new(address, rank, size).unwrap().token("secret")
}

fn boxed(group: impl IntoIterator<Item = impl Oob>) -> Vec<Box<dyn Oob>> {
    group.into_iter().map(|member| Box::new(member) as _).collect()
}

fn both_kinds(size: usize) -> [Vec<Box<dyn Oob>>; 2] {
    let address = address();
    [boxed(Threads::group(size)), boxed((0..size).map(|rank| tcp(&address, rank, size)))]
}

fn piece(rank: usize, length: usize) -> Vec<u8> {
    (0..length).map(|at| (rank * 31 + at % 251) as u8).collect()
}

fn gathered(size: usize, length: usize) -> Vec<u8> {
    (0..size).flat_map(|rank| piece(rank, length)).collect()
}

fn start(group: &mut [impl Oob], length: usize) {
    group.iter_mut().for_each(|member| member.start(&piece(member.rank(), length)).unwrap());
}

fn finish(group: &mut [impl Oob]) -> Vec<io::Result<Vec<u8>>> {
    let began = Instant::now();
    let mut outcomes: Vec<_> = group.iter().map(|_| None).collect();
    while outcomes.iter().any(Option::is_none) {
        assert!(began.elapsed() < WATCHDOG, "the allgather hangs");
        for (member, outcome) in group.iter_mut().zip(&mut outcomes).filter(|(_, outcome)| outcome.is_none())
        {
            *outcome = member.poll().transpose();
        }
        thread::sleep(Duration::from_micros(200));
    }
    outcomes.into_iter().flatten().collect()
}

fn stays_pending(group: &mut [impl Oob], milliseconds: u64) {
    let began = Instant::now();
    while began.elapsed() < Duration::from_millis(milliseconds) {
        group.iter_mut().for_each(|member| assert_eq!(member.poll().unwrap(), None));
        thread::sleep(Duration::from_millis(1));
    }
}

#[track_caller]
fn all_succeed(group: &mut [impl Oob], length: usize) {
    let expected = gathered(group[0].size(), length);
    assert!(finish(group).into_iter().all(|outcome| outcome.unwrap() == expected));
}

#[track_caller]
fn allgather(group: &mut [impl Oob], length: usize) {
    start(group, length);
    all_succeed(group, length);
}

#[track_caller]
fn all_fail(group: &mut [impl Oob], kind: ErrorKind, words: &str) {
    for error in finish(group).into_iter().map(Result::unwrap_err) {
        assert!(error.kind() == kind && error.to_string().contains(words), "{error:?}");
    }
}

#[test]
fn allgathers_return_all_data_in_rank_order() {
    for mut group in [1, 2, 5, 200].into_iter().flat_map(both_kinds) {
        for length in [1, 0, 1024, 3] {
            allgather(&mut group, length);
        }
    }
}

#[test]
fn a_rank_that_leaves_is_named_to_pending_and_later_allgathers() {
    for leaver in [0, 2] {
        for mut group in both_kinds(3) {
            allgather(&mut group, 8);
            let leaving = group.remove(leaver);
            start(&mut group[..1], 8);
            drop(leaving);
            let words = format!("rank {leaver} has left");
            all_fail(&mut group[..1], ErrorKind::ConnectionAborted, &words);
            start(&mut group[1..], 8);
            all_fail(&mut group[1..], ErrorKind::ConnectionAborted, &words);
        }
    }
}

#[test]
fn a_finished_allgather_reaches_everybody_though_each_leaves_at_once() {
    // The larger result does not fit into the sockets' buffers.
    for (size, length) in [(3, 1), (12, 1 << 20)] {
        for group in both_kinds(size) {
            thread::scope(|scope| {
                for member in group {
                    scope.spawn(move || {
                        let mut own = [member];
                        allgather(&mut own, 1);
                        start(&mut own, length);
                        if own[0].rank() == 1 {
                            // Long enough to send its part, then away while rank 0 could finish and leave.
                            let early = (0..20).find_map(|_| own[0].poll().unwrap());
                            if let Some(all) = early {
                                return assert!(all == gathered(size, length));
                            }
                            thread::sleep(Duration::from_millis(500));
                        }
                        all_succeed(&mut own, length);
                    });
                }
            });
        }
    }
}

#[test]
fn unequal_lengths_fail_all_ranks() {
    for mut group in both_kinds(3) {
        start(&mut group[..2], 4);
        start(&mut group[2..], 5);
        all_fail(&mut group, ErrorKind::InvalidInput, "rank 2 gave 5");
    }
}

#[test]
fn calls_out_of_order_are_refused_and_harmless() {
    for mut group in both_kinds(2) {
        assert!(group[0].poll().unwrap_err().to_string().contains("start one"));
        start(&mut group, 2);
        assert!(group[0].start(&[0, 0]).unwrap_err().to_string().contains("still under way"));
        all_succeed(&mut group, 2);
    }
}

#[test]
fn rank_0_may_come_last() {
    let [_, mut group] = both_kinds(3);
    start(&mut group[1..], 4);
    stays_pending(&mut group[1..], 200);
    start(&mut group[..1], 4);
    all_succeed(&mut group, 4);
}

#[test]
fn ranks_that_never_join_are_named_on_every_rank() {
    let (address, timeout) = (address(), Duration::from_secs(2));
    let mut group = [0, 2].map(|rank| tcp(&address, rank, 6).timeout(timeout));
    start(&mut group, 1);
    all_fail(&mut group, ErrorKind::TimedOut, "ranks 1, 3-5 did not join within 2s");

    let mut latecomer = [tcp(&address, 1, 6)];
    start(&mut latecomer, 1);
    all_fail(&mut latecomer, ErrorKind::TimedOut, "ranks 1, 3-5 did not join");
}

#[test]
fn a_missing_rank_0_is_named() {
    let address = address();
    let mut group = [tcp(&address, 1, 2).timeout(Duration::from_millis(200))];
    start(&mut group, 1);
    all_fail(&mut group, ErrorKind::TimedOut, &format!("could not reach rank 0 at {address}"));
}

#[test]
fn a_rank_that_has_joined_may_be_slower_than_the_timeout() {
    let address = address();
    let mut group = [0, 1].map(|rank| tcp(&address, rank, 2).timeout(Duration::from_secs(2)));
    allgather(&mut group, 1);
    start(&mut group[..1], 1);
    stays_pending(&mut group[..1], 2500);
    start(&mut group[1..], 1);
    all_succeed(&mut group, 1);
}

#[test]
fn an_address_serves_one_channel_after_another() {
    let address = &address();
    thread::scope(|scope| {
        for rank in 0..3 {
            scope.spawn(move || (0..100).for_each(|_| allgather(&mut [tcp(address, rank, 3)], 16)));
        }
    });
}

#[test]
fn ranks_that_disagree_on_who_they_are_all_fail() {
    for (ranks, words) in
        [([(0, 3), (1, 3), (1, 3)], "claim to be rank 1"), ([(0, 3), (1, 3), (3, 4)], "expects 4")]
    {
        let address = address();
        let mut group = ranks.map(|(rank, size)| tcp(&address, rank, size));
        start(&mut group, 1);
        all_fail(&mut group, ErrorKind::InvalidInput, words);
    }
}

#[test]
fn a_wrong_token_is_refused_and_takes_no_slot() {
    let address = address();
    let mut group = [0, 1].map(|rank| tcp(&address, rank, 2));
    start(&mut group[..1], 4);
    stays_pending(&mut group[..1], 20);
    let mut intruders = ["guess", ""].map(|token| tcp(&address, 1, 2).token(token));
    start(&mut intruders, 4);
    all_fail(&mut intruders, ErrorKind::PermissionDenied, "different tokens");
    start(&mut group[1..], 4);
    all_succeed(&mut group, 4);
}

#[test]
fn garbage_and_silent_connections_do_not_keep_ranks_out() {
    let address = address();
    let mut group = [0, 1].map(|rank| tcp(&address, rank, 2));
    start(&mut group[..1], 4);
    stays_pending(&mut group[..1], 20);

    let piece_without_hello = b"\x05\0\0\0\x06evil";
    for garbage in [&b"GET / HTTP/1.1\r\n\r\n"[..], &[0xff; 4], &[0; 4], piece_without_hello] {
        let mut client = TcpStream::connect(&address).unwrap();
        // Shorter than the server's handshake timeout.
        client.set_read_timeout(Some(Duration::from_secs(8))).unwrap();
        client.write_all(garbage).unwrap();
        let end = client.read_to_end(&mut Vec::new()).map_err(|error| error.kind());
        assert!(matches!(end, Ok(_) | Err(ErrorKind::ConnectionReset)), "still connected after {garbage:?}");
    }
    // More than the server lets wait at once.
    let mut silent: Vec<_> = (0..150).map(|_| TcpStream::connect(&address).unwrap()).collect();
    silent[0].write_all(&[9, 0]).unwrap();
    start(&mut group[1..], 4);
    all_succeed(&mut group, 4);
}

#[test]
fn a_server_without_the_token_neither_learns_it_nor_passes() {
    let impostor = TcpListener::bind("127.0.0.1:0").unwrap();
    let mut group = [tcp(&impostor.local_addr().unwrap().to_string(), 1, 2)];
    let heard = thread::spawn(move || {
        let (mut stream, _) = impostor.accept().unwrap();
        stream.write_all(&[&b"\x23\0\0\0\x01allhands\x01\0"[..], &[0; 8 + 16]].concat()).unwrap();
        let mut hello = [0; 4 + 1 + 32 + 16 + 32];
        stream.read_exact(&mut hello).unwrap();
        // It returns the rank's own proof.
        stream.write_all(&[&b"\x21\0\0\0\x03"[..], &hello[hello.len() - 32..]].concat()).unwrap();
        hello
    });
    start(&mut group, 4);
    all_fail(&mut group, ErrorKind::PermissionDenied, "different tokens");
    assert!(!heard.join().unwrap().windows(6).any(|bytes| bytes == b"secret"));
}

#[test]
fn a_taken_port_is_reported() {
    let holder = TcpListener::bind("127.0.0.1:0").unwrap();
    let mut group = [tcp(&holder.local_addr().unwrap().to_string(), 0, 2)];
    start(&mut group, 1);
    all_fail(&mut group, ErrorKind::AddrInUse, "Choose a free port");
}

#[test]
fn bad_arguments_are_refused() {
    for address in
        ["", "node", "node:", ":80", "node:0", "node:65536", "::1:80", "[node]:80", "tcp://node:80"]
    {
        assert!(Rendezvous::new(address, 0, 1).unwrap_err().to_string().contains("host:port"), "{address}");
    }
    for (rank, size) in [(0, 0), (2, 2), (0, usize::MAX)] {
        assert!(Rendezvous::new("[::1]:80", rank, size).unwrap_err().to_string().contains("no rank"));
    }
    let oversized = tcp(&address(), 0, 1).start(&vec![0; (1 << 20) + 1]);
    assert!(oversized.unwrap_err().to_string().contains("up to 1048576 bytes"));
}
