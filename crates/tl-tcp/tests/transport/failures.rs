//! Peers that die, stop, fork or give up.

use std::time::{Duration, Instant};

use crate::support::*;

fn assert_dies_promptly(rank: &mut Rank, other: &mut Other) {
    other.kill();
    let start = Instant::now();
    let _ = rank.send(0, 8);
    assert_eq!(rank.failure().0, PeerState::Dead);
    assert!(start.elapsed() < Duration::from_secs(1), "it took {:?}", start.elapsed());
}

#[test]
fn a_killed_peer_is_dead_whether_or_not_it_was_connected() {
    role(1, |channel| {
        let mut rank = Rank::joined(&config(2), channel);
        channel.get();
        rank.exchange();
        rank.until_signal(channel);
    });
    for stage in ["unused", "dialled", "connected"] {
        let mut other = spawn(1);
        let mut rank = Rank::joined(&config(1), &mut other.channel);
        if stage == "dialled" {
            rank.tcp.connect(rank.link);
        } else if stage == "connected" {
            other.channel.signal();
            rank.exchange();
        }
        assert_dies_promptly(&mut rank, &mut other);
    }
}

#[test]
fn writing_to_a_dead_peer_raises_no_signal_and_its_last_messages_still_arrive() {
    alone(&[], || {
        // SAFETY: this process runs one test, and the default action needs no handler.
        unsafe { libc::signal(libc::SIGPIPE, libc::SIG_DFL) };
        let [mut rank, mut other] = connected();
        (0..3).for_each(|number| assert_eq!(other.send(number, 5000), Sent::Done));
        drop(other);
        assert!((0..1000).any(|_| rank.send(0, 5000) == Sent::Failed));
        assert_eq!(rank.failure().0, PeerState::Dead);
        assert_eq!(rank.seen.failure.unwrap().1, 3);
    });
}

#[test]
fn a_peer_that_is_stopped_before_the_handshake_is_waited_for() {
    role(1, |channel| Rank::joined(&config(2), channel).exchange());
    let mut other = spawn(1);
    let mut rank = Rank::new(&config(1));
    rank.add(&other.channel.get());
    other.stop();
    other.channel.put(rank.tcp.address());
    rank.tcp.connect(rank.link);
    assert!(!rank.run(TIMEOUT + Duration::from_secs(1), |rank| rank.seen.failure.is_some()));
    other.resume();
    rank.exchange();
    other.join();
}

#[test]
fn a_forked_child_neither_hides_a_death_nor_harms_its_parent() {
    role(1, |channel| {
        let mut rank = Rank::joined(&config(2), channel);
        rank.exchange();
        // SAFETY: the child only drops the transport, waits for the test's end, and exits.
        unsafe {
            if libc::fork() == 0 {
                drop(rank);
                channel.signal();
                libc::read(0, [0_u8].as_mut_ptr().cast(), 1);
                libc::_exit(0);
            }
        }
        rank.exchange();
        rank.until(|_| false);
    });
    let mut other = spawn(1);
    let mut rank = Rank::joined(&config(1), &mut other.channel);
    rank.exchange();
    rank.until_signal(&mut other.channel);
    rank.exchange();
    assert_dies_promptly(&mut rank, &mut other);
}

#[test]
fn a_living_peer_that_has_shut_the_connection_is_not_dead_and_can_be_rejected() {
    let mut ranks = connected();
    let [rank, other] = &mut ranks;
    other.tcp.remove_peer(other.link);
    assert_eq!(rank.failure().0, PeerState::Unreachable);
    other.add(rank.tcp.address());
    assert_eq!(other.send(1, 8), Sent::Done);
    drive(&mut ranks, |[rank, _]| !rank.seen.messages.is_empty());
    assert_eq!(ranks[0].send(2, 8), Sent::Failed);
    ranks[0].tcp.reject(ranks[0].link, &header(3));
    drive(&mut ranks, |[_, other]| other.seen.messages == [(1, 3, 0)]);
}
