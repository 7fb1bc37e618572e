//! Graceful and forced closes, with peers that are late, stopped or dead.

use std::thread;
use std::time::Duration;

use allhands_transport::{Lane, Sent};

use crate::support::*;

#[test]
fn a_sender_that_closes_and_exits_strands_no_late_receiver() {
    role(1, |channel| {
        let mut rank = Rank::joined(&with_service(1), 0, channel);
        let count = channel.get()[0].into();
        assert_eq!(rank.send(0, Lane::Service, 0, 8), Sent::Done);
        (0..count).for_each(|number| assert_eq!(rank.send(0, Lane::Data, number, 200_000), Sent::Done));
        rank.close(true);
        let stats = rank.transport.stats();
        assert_eq!(
            (stats.closes_started, stats.closes_started_before_first_wait, stats.closes_forced),
            (2, 2, 0)
        );
    });
    for (count, connected) in [(1, false), (1, true), (200, false), (200, true)] {
        let mut other = spawn(1);
        let mut rank = Rank::joined(&with_service(0), 1, &mut other.channel);
        if connected {
            rank.transport.connect(Link(1));
        }
        other.channel.put(&[count]);
        thread::sleep(Duration::from_millis(200));
        // The channel becomes readable when the sender has exited.
        while !other.channel.is_readable() {
            rank.idle_for(Duration::from_millis(5));
        }
        assert_eq!(rank.seen.messages.len(), usize::from(count) + 1);
        other.join();
        if connected {
            rank.failure_of(1);
        }
        rank.close(true);
    }
}

#[test]
fn ranks_close_in_any_order_and_manner() {
    fn leave(mut rank: Rank, manner: u8) {
        match manner {
            0 => rank.close(true),
            1 => rank.close(false),
            _ => drop(rank),
        }
    }
    role(1, |channel| {
        for manner in 0..9 {
            let mut rank = Rank::joined(&with_service(1), 0, channel);
            rank.exchange_message(0);
            let _ = rank.send(0, Lane::Service, 0, 8);
            leave(rank, manner / 3);
        }
    });
    let mut other = spawn(1);
    for manner in 0..9 {
        let mut rank = Rank::joined(&with_service(0), 1, &mut other.channel);
        rank.exchange_message(1);
        let _ = rank.send(1, Lane::Data, 1, 100_000);
        leave(rank, manner % 3);
    }
    other.join();
}

#[test]
fn a_close_that_waits_for_a_stopped_peer_can_be_forced() {
    role(1, |channel| {
        let mut rank = Rank::joined(&config(1), 0, channel);
        rank.exchange_message(0);
        channel.signal();
        rank.failure_of(0);
    });
    for drop_only in [false, true] {
        let mut other = spawn(1);
        let mut rank = Rank::joined(&config(0), 1, &mut other.channel);
        rank.exchange_message(1);
        rank.until_signal(&mut other.channel);
        other.stop();
        let count = rank.fill(1);
        assert_eq!(rank.send(1, Lane::Data, count, 8), Sent::Done);
        rank.transport.begin_close(true);
        rank.idle_for(Duration::from_millis(100));
        assert!(!rank.transport.is_closed());
        if !drop_only {
            rank.close(false);
            assert_eq!(rank.transport.stats().closes_forced, 1);
            assert_eq!(rank.send(1, Lane::Data, 0, 8), Sent::Failed);
        }
        drop(rank);
        other.resume();
        other.join();
    }
}

#[test]
fn a_close_ends_when_the_peer_it_waits_for_dies() {
    role(1, |channel| {
        let mut rank = Rank::joined(&config(1), 0, channel);
        if channel.get() == [1] {
            rank.exchange_message(0);
        }
        channel.signal();
        channel.get();
    });
    for connected in [false, true] {
        let mut other = spawn(1);
        let mut rank = Rank::joined(&config(0), 1, &mut other.channel);
        other.channel.put(&[connected.into()]);
        if connected {
            rank.exchange_message(1);
        }
        rank.until_signal(&mut other.channel);
        rank.fill(1);
        rank.transport.begin_close(true);
        rank.idle_for(Duration::from_millis(20));
        assert!(!rank.transport.is_closed());
        other.kill();
        rank.until(|rank| rank.transport.is_closed());
    }
}
