//! Who is admitted, and how two ranks come to share one connection.

use std::io::{Read, Write};
use std::net::TcpStream;

use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

use crate::support::*;

fn open_descriptors() -> usize {
    std::fs::read_dir("/proc/self/fd").unwrap().count() - 1
}

#[test]
fn ranks_that_dial_each_other_at_any_moments_keep_one_connection() {
    for (first, lead) in (0..2).flat_map(|first| (0..6).map(move |lead| (first, lead))) {
        let mut ranks = Rank::pair();
        assert_eq!(ranks[first].send(1, 8), Sent::Done);
        (0..lead).for_each(|step| _ = ranks[(first + step + 1) % 2].step());
        assert_eq!(ranks[1 - first].send(1, 8), Sent::Done);
        drive(&mut ranks, |ranks| ranks.iter().all(|rank| rank.seen.messages.len() == 1));
        for rank in &mut ranks {
            rank.run(TIMEOUT / 100, |_| false);
            assert_eq!((rank.tcp.stats().connections, &rank.seen.failure), (1, &None));
        }
    }
}

#[test]
fn many_ranks_may_dial_one_that_has_not_added_them() {
    let mut ranks: [Rank; 80] = std::array::from_fn(|index| Rank::new(&config((index as u64 + 40) % 80)));
    let (hub, others) = ranks.split_first_mut().unwrap();
    for rank in others {
        rank.add(hub.tcp.address());
        assert_eq!(rank.send(1, 8), Sent::Done);
    }
    drive(&mut ranks, |[hub, ..]| hub.seen.messages.len() == 79);
    let [hub, .., last] = &mut ranks;
    hub.add(last.tcp.address());
    assert_eq!(hub.send(2, 8), Sent::Done);
    drive(&mut ranks, |[.., last]| last.seen.messages == [(40, 2, 8)]);
    assert_eq!(ranks[0].tcp.stats().connections, 79);
}

#[test]
fn a_removed_peer_can_be_added_again_and_leaves_nothing_behind() {
    alone(&[], || {
        let (mut ranks, before) = (Rank::pair(), open_descriptors());
        for round in 0..20 {
            assert_eq!(ranks[round % 2].send(1, 8), Sent::Done);
            drive(&mut ranks, |ranks| ranks[1 - round % 2].seen.messages.pop().is_some());
            let [low, high] = &mut ranks;
            low.tcp.remove_peer(low.link);
            high.tcp.remove_peer(high.link);
            assert_eq!(open_descriptors(), before);
            low.add(high.tcp.address());
            high.add(low.tcp.address());
        }
    });
}

#[test]
fn unauthenticated_connections_get_nothing_and_hold_little() {
    alone(&[], || {
        let (mut ranks, before) = (Rank::pair(), open_descriptors());
        let place = ranks[1].listens_at();
        let mut talker = TcpStream::connect(place).unwrap();
        talker.write_all(&[0; 4096]).unwrap();
        drive(&mut ranks, |[_, rank]| rank.tcp.stats().strangers == 1);
        assert!(!matches!(talker.read(&mut [0]), Ok(1)));

        let silent: Vec<_> = (0..200).map(|_| TcpStream::connect(place).unwrap()).collect();
        assert_eq!(ranks[0].send(1, 8), Sent::Done);
        drive(&mut ranks, |[_, rank]| !rank.seen.messages.is_empty());
        assert_eq!(ranks[1].seen.messages, [(1, 1, 8)]);
        assert!(open_descriptors() - before - silent.len() < 40);
    });
}

#[test]
fn an_address_without_the_secret_admits_nobody() {
    let earlier = Rank::new(&config(2));
    let (address, port) = (earlier.tcp.address().to_vec(), earlier.listens_at().port());
    drop(earlier);
    let mut ranks = [Rank::new(&config(1)), on_port(2, port)];
    ranks[0].add(&address);
    assert_eq!(ranks[0].send(1, 8), Sent::Done);
    drive(&mut ranks, |[dialler, _]| dialler.seen.failure.is_some());
    let stats = ranks[1].tcp.stats();
    assert!(stats.connections == 0 && stats.strangers > 0 && ranks[1].seen.messages.is_empty());
}

/// Another test's child may hold the port's last listener until it has called `exec`.
fn on_port(id: u64, port: u16) -> Rank {
    let (config, start) = (Config { ports: Some(port..=port), ..config(id) }, std::time::Instant::now());
    while Tcp::new(&config).is_err() && start.elapsed() < TIME_LIMIT {}
    Rank::new(&config)
}

#[test]
fn a_peer_whose_port_has_gone_to_another_context_is_dead() {
    let [rank, ended] = Rank::pair();
    let port = ended.listens_at().port();
    drop(ended);
    let mut ranks = [rank, on_port(3, port)];
    assert_eq!(ranks[0].send(1, 8), Sent::Done);
    drive(&mut ranks, |[rank, _]| rank.seen.failure.is_some());
    assert_eq!(ranks[0].failure().0, PeerState::Dead);
}

#[test]
fn damaged_addresses_and_unknown_devices_are_refused() {
    let [mut rank, other] = Rank::pair();
    let address = other.tcp.address();
    for at in 0..address.len() {
        let mut damaged = address.to_vec();
        damaged[at] ^= 1;
        assert!(rank.tcp.add_peer(0, &damaged).is_err() && rank.tcp.add_peer(0, &address[..at]).is_err());
    }
    for list in ["no-such-device", "", "^all"] {
        let error = Tcp::new(&Config { devices: Some(list.into()), ..config(1) }).err().unwrap();
        assert!(error.contains(&format!("`{list}`")) && error.contains("lo"), "{error}");
    }
}

#[test]
fn running_out_of_descriptors_fails_the_dialler_on_either_side() {
    role(1, |channel| {
        let mut rank = Rank::joined(&config(2), channel);
        let limit = Rlimit { current: Some(open_descriptors() as u64), ..getrlimit(Resource::Nofile) };
        setrlimit(Resource::Nofile, limit).unwrap();
        rank.until_signal(channel);
        assert_eq!(rank.send(1, 8), Sent::Failed);
        assert!(rank.failure().1.contains("ulimit -n"));
    });
    let mut other = spawn(1);
    let mut rank = Rank::joined(&config(1), &mut other.channel);
    // The other process may refuse the connection before this call has returned.
    assert_ne!(rank.send(1, 8), Sent::Busy);
    let (state, cause) = rank.failure();
    assert!(state == PeerState::Unreachable && cause.contains("too many open files"), "{cause}");
    other.channel.signal();
    other.join();
}
