//! Partitions, and the choice among addresses, in network namespaces.

use std::time::{Duration, Instant};

use crate::support::*;

fn any_device(id: u64) -> Config {
    Config { devices: None, ..config(id) }
}

/// Runs `before` with a peer on another host, cuts the wire, runs `after`, and expects a failure.
fn cut(connects: bool, before: fn(&mut Rank, &Other), after: fn(&mut Rank), cause: &str) {
    as_other_host(|channel| {
        let mut rank = Rank::joined(&any_device(2), channel);
        connects.then(|| rank.exchange());
        rank.until_signal(channel);
    });
    isolated(|| {
        let mut other = other_host();
        let mut rank = Rank::joined(&any_device(1), &mut other.channel);
        connects.then(|| rank.exchange());
        before(&mut rank, &other);
        cut_the_wire(&other);
        let start = Instant::now();
        after(&mut rank);
        rank.until(|rank| rank.seen.failure.is_some());
        let took = start.elapsed();
        assert!(took > TIMEOUT / 3 && took < TIMEOUT + Duration::from_secs(2), "it took {took:?}");
        let (state, text) = rank.failure();
        assert!(state == PeerState::Unreachable && text.contains(cause) && text.contains("3 s"), "{text}");
    });
}

fn stays_up(rank: &mut Rank, time: Duration) {
    assert!(!rank.run(time, |rank| rank.seen.failure.is_some()), "{:?}", rank.seen.failure);
}

fn send(rank: &mut Rank) {
    assert_eq!(rank.send(1, 8), Sent::Done);
}

#[test]
fn a_cut_is_noticed_on_an_idle_connection() {
    cut(true, |rank, _| stays_up(rank, TIMEOUT / 10), |_| {}, "tcp/wire0");
}

#[test]
fn a_cut_is_noticed_with_data_in_flight() {
    cut(true, |_, _| {}, send, "tcp/wire0");
}

#[test]
fn a_cut_is_noticed_while_dialling() {
    cut(false, |_, _| {}, send, "10.9.0.2");
}

#[test]
fn a_cut_is_noticed_in_the_middle_of_a_handshake() {
    let dial = |rank: &mut Rank, other: &Other| {
        other.stop();
        send(rank);
        stays_up(rank, TIMEOUT / 10);
    };
    cut(false, dial, |_| {}, "10.9.0.2");
}

/// By the end of the wait, the kernel's own window probes are further apart than the timeout.
#[test]
fn a_stopped_peer_with_full_buffers_is_waited_for_until_it_is_cut_off() {
    let fill = |rank: &mut Rank, other: &Other| {
        other.stop();
        rank.fill();
        stays_up(rank, Duration::from_millis(7500));
    };
    cut(true, fill, |_| {}, "tcp/wire0");
}

/// Runs `script` on both hosts, with `$HOST` as 1 or 2, and then `check` on ranks that have talked.
fn talk(script: &str, devices: Option<&str>, check: fn(&Rank)) {
    let body = |id: u64, channel: &mut Channel| {
        sh(&format!("HOST={id}; WIRE=wire{}; {script}", id - 1));
        let mut rank = Rank::joined(&Config { devices: devices.map(Into::into), ..config(id) }, channel);
        rank.exchange();
        check(&rank);
        channel.signal();
        rank.until_signal(channel);
    };
    as_other_host(|channel| body(2, channel));
    isolated(|| {
        let mut other = other_host();
        body(1, &mut other.channel);
        other.join();
    });
}

fn is_on_the_wire(rank: &Rank) {
    assert!(rank.tcp.device(rank.link).unwrap().starts_with("wire"));
}

#[test]
fn ipv6_alone_is_enough() {
    let script = "ip address flush dev $WIRE; ip address add fd00:9::$HOST/64 dev $WIRE nodad";
    talk(script, Some("^lo"), |rank| assert!(rank.tcp.listeners().all(|(_, address)| address.is_ipv6())));
}

/// The first address of each host lies in a subnet that both have, but in which nothing answers.
#[test]
fn addresses_that_lead_nowhere_cost_nothing() {
    let script = "ip link add docker0 type bridge; ip link add port type veth; ip link set port master docker0
        ip address add 172.17.0.1/16 dev docker0; ip address add 10.8.0.$HOST/24 dev veth0
        for it in veth0 port docker0; do ip link set $it up; done
        ip address flush dev $WIRE; ip address add 10.9.$HOST.1/24 dev $WIRE; ip route add 10.9.0.0/16 dev $WIRE
        for it in veth0 docker0; do until ip link show $it | grep -q 'state UP'; do sleep 0.02; done; done";
    talk(script, None, |rank| {
        assert_eq!(rank.tcp.listeners().count(), 4);
        is_on_the_wire(rank);
    });
}

#[test]
fn a_peer_that_listens_only_on_its_own_loopback_is_refused_with_advice() {
    as_other_host(|channel| channel.put(Rank::new(&config(2)).tcp.address()));
    isolated(|| {
        let mut other = other_host();
        let error = Rank::new(&any_device(1)).tcp.add_peer(0, &other.channel.get()).unwrap_err();
        assert!(error.contains("127.0.0.1") && error.contains("UCX_NET_DEVICES"), "{error}");
    });
}

#[test]
fn ports_come_from_the_range_until_it_is_used_up() {
    isolated(|| {
        sh("ip link set lo up");
        let ranged = |id| Config { ports: Some(7000..=7002), ..config(id) };
        let ranks = [1, 4, 7].map(|id| Rank::new(&ranged(id)));
        assert_eq!(ranks.each_ref().map(|rank| rank.listens_at().port()), [7001, 7002, 7000]);
        let error = Tcp::new(&ranged(2)).err().unwrap();
        assert!(error.contains("from 7000 to 7002") && error.contains("ALLHANDS_PORTS"), "{error}");
    });
}
