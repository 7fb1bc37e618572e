//! Peers that die before, while or after they connect.

use std::time::Duration;

use allhands_transport::{Lane, PeerState, Sent};

use crate::support::*;

#[test]
fn a_peer_that_died_before_first_contact_fails() {
    role(1, |channel| Rank::joined(&with_service(1), 0, channel).until_signal(channel));
    for lane in [Lane::Data, Lane::Service] {
        let mut other = spawn(1);
        let mut rank = Rank::joined(&with_service(0), 1, &mut other.channel);
        other.kill();
        match lane {
            Lane::Data => rank.transport.connect(Link(1)),
            Lane::Service => _ = rank.send(1, lane, 0, 8),
        }
        let cause = rank.failure_of(1);
        assert!(cause.contains("exited") && cause.contains("UCX_NET_DEVICES"), "{cause}");
        while rank.transport.peer_state(Link(1)) == PeerState::Up {}
        assert_eq!(rank.transport.peer_state(Link(1)), PeerState::Dead);
        assert_eq!(rank.send(1, Lane::Data, 0, 8), Sent::Failed);
        rank.close(true);
    }
}

#[test]
fn a_peer_that_dies_while_connecting_fails() {
    role(1, |channel| {
        let _rank = Rank::joined(&config(1), 0, channel);
        channel.get();
    });
    let mut other = spawn(1);
    let mut rank = Rank::joined(&config(0), 1, &mut other.channel);
    assert_eq!(rank.send(1, Lane::Data, 0, 100_000), Sent::Done);
    rank.idle_for(Duration::from_millis(50));
    assert!(rank.transport.has_backlog());
    other.kill();
    rank.failure_of(1);
    rank.until(|rank| !rank.transport.has_backlog());
}

#[test]
fn a_key_without_an_address_fails() {
    let mut rank = Rank::new(&config(0));
    assert_eq!(rank.send(77, Lane::Data, 0, 8), Sent::Failed);
    assert!(rank.failure_of(77).contains("not known"));
}

#[test]
fn what_a_dead_peer_sent_is_delivered_before_its_failure() {
    role(1, |channel| {
        let mut rank = Rank::joined(&with_service(1), 0, channel);
        assert_eq!(rank.send(0, Lane::Service, 0, 8), Sent::Done);
        rank.exchange_message(0);
        rank.until_signal(channel);
        for number in 0..12 {
            assert_eq!(rank.send(0, [Lane::Data, Lane::Service][number % 2], number, 1000), Sent::Done);
        }
        assert!(!rank.transport.has_backlog());
        channel.signal();
        channel.get();
    });
    let mut other = spawn(1);
    let mut rank = Rank::joined(&with_service(0), 1, &mut other.channel);
    rank.exchange_message(1);
    rank.until(|rank| rank.seen.messages.pop().is_some());
    other.channel.signal();
    other.channel.get();
    other.kill();
    while rank.seen.failures.is_empty() {
        rank.transport.poll(&mut rank.seen);
    }
    assert_eq!(rank.seen.failures[0].2, 12);
}

#[test]
fn a_survivor_of_a_two_way_flood_goes_on_with_other_peers() {
    role(1, |channel| {
        let mut rank = Rank::joined(&config(1), 0, channel);
        while rank.send(0, Lane::Data, 1, rank.transport.max_payload()) == Sent::Done {}
    });
    role(2, |channel| {
        let mut rank = Rank::joined(&config(2), 0, channel);
        rank.exchange_message(0);
        rank.close(true);
    });
    for messages in [1, 2, 7, 30, 100, 101] {
        let (mut victim, mut bystander) = (spawn(1), spawn(2));
        let mut rank = Rank::joined(&config(0), 1, &mut victim.channel);
        rank.exchange_addresses(2, &mut bystander.channel);
        let most = rank.transport.max_payload();
        (0..messages).for_each(|number| assert_eq!(rank.send(1, Lane::Data, number, most), Sent::Done));
        victim.kill();
        while rank.send(1, Lane::Data, 0, most) == Sent::Done {}
        rank.failure_of(1);
        rank.transport.connect(Link(2));
        rank.until(|rank| rank.seen.messages.iter().any(|message| message.0 == id(2)));
        assert!(rank.seen.messages[rank.seen.failures[0].2..].iter().all(|message| message.0 == id(2)));
        assert_eq!(rank.send(2, Lane::Data, 0, 8), Sent::Done);
        rank.close(true);
        drop(rank);
        bystander.join();
    }
}
