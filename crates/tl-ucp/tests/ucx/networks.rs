//! Two ranks in network namespaces of their own, joined by a veth pair.

use std::time::{Duration, Instant};

use allhands_tl_ucp::{Config, Transport};
use allhands_transport::{Lane, Sent};

use crate::support::*;

const TIMEOUT: Duration = Duration::from_secs(3);

fn any_device(rank: u32) -> Config {
    Config { devices: Some("all".into()), peer_timeout: TIMEOUT, ..config(rank) }
}

/// The kernel's timers are coarse, and the machine may be loaded.
fn assert_timely(start: Instant) {
    assert!(start.elapsed() < 4 * TIMEOUT, "it took {:?}", start.elapsed());
}

#[test]
fn loopback_alone_is_enough() {
    isolated(|| {
        sh("ip link set lo up");
        let mut rank = Rank::new(&Config { id: id(0), ..Config::default() });
        rank.add_itself(0);
        rank.exchange_message(0);
    });
}

#[test]
fn a_partition_fails_both_sides_in_time_but_a_stopped_peer_does_not() {
    as_other_host(|channel| {
        let mut rank = Rank::joined(&any_device(1), 0, channel);
        rank.exchange_message(0);
        rank.idle_for(Duration::from_millis(100));
        channel.signal();
        channel.get();
        assert!(rank.failure_of(0).contains("3 s"));
        rank.close(true);
    });
    isolated(|| {
        let mut other = other_host();
        let mut rank = Rank::joined(&any_device(0), 1, &mut other.channel);
        rank.exchange_message(1);
        assert_eq!(rank.transport.lanes(Link(1)).as_deref(), Some("tcp/wire0"));
        rank.until_signal(&mut other.channel);
        // Only the keepalive connection may get a time limit, or the stopped peer would be taken for dead.
        rank.transport.tick();
        let limits = tcp_sockets().into_iter().map(|it| rustix::net::sockopt::tcp_user_timeout(it).unwrap());
        assert_eq!(limits.filter(|&limit| limit != 0).collect::<Vec<_>>(), [3000]);
        other.stop();
        rank.fill(1);
        rank.idle_for(TIMEOUT + Duration::from_secs(1));
        assert_eq!(rank.seen.failures, []);

        cut_the_wire(&other);
        let start = Instant::now();
        other.resume();
        other.channel.signal();
        let cause = rank.failure_of(1);
        assert!(cause.contains("tcp/wire0") && cause.contains("3 s"), "{cause}");
        rank.close(true);
        other.join();
        assert_timely(start);
    });
}

#[test]
fn a_partition_is_noticed_on_the_service_lane_alone() {
    let serviced = |rank| Config { service: with_service(rank).service, ..any_device(rank) };
    as_other_host(|channel| Rank::joined(&serviced(1), 0, channel).until_signal(channel));
    isolated(|| {
        let mut other = other_host();
        let mut rank = Rank::joined(&serviced(0), 1, &mut other.channel);
        assert_eq!(rank.send(1, Lane::Service, 0, 8), Sent::Done);
        rank.until(|rank| !rank.transport.has_backlog());
        cut_the_wire(&other);
        let start = Instant::now();
        assert_eq!(rank.send(1, Lane::Service, 0, 8), Sent::Done);
        assert!(rank.failure_of(1).contains("3 s"));
        assert_timely(start);
    });
}

#[test]
fn connecting_to_a_silent_host_fails_in_time() {
    as_other_host(|channel| Rank::joined(&any_device(1), 0, channel).until_signal(channel));
    isolated(|| {
        let mut other = other_host();
        let mut rank = Rank::joined(&any_device(0), 1, &mut other.channel);
        cut_the_wire(&other);
        let start = Instant::now();
        assert_eq!(rank.send(1, Lane::Data, 0, 8), Sent::Done);
        assert_eq!(rank.seen.failures, []);
        let cause = rank.failure_of(1);
        assert!(cause.contains("tcp/wire0") && cause.contains("UCX_NET_DEVICES"), "{cause}");
        assert_timely(start);
    });
}

#[test]
fn an_unroutable_bridge_is_avoided_and_is_named_if_chosen() {
    fn talk(rank: u32, channel: &mut Channel) {
        sh("ip link add docker0 type bridge; ip link add port type veth; ip link set port master docker0
            ip address add 172.17.0.1/16 dev docker0; for it in veth0 port docker0; do ip link set $it up; done
            until ip link show docker0 | grep -q 'state UP'; do sleep 0.02; done");
        let peer = 1 - rank;
        let mut free = Rank::joined(&any_device(rank), peer, channel);
        free.exchange_message(peer);
        assert_eq!(free.transport.lanes(Link(peer)), Some(format!("tcp/wire{rank}")));
        free.close(true);
        drop(free);

        // Newer versions of UCX refuse a bridge outright.
        let bridged = Config { devices: Some("docker0".into()), ..any_device(rank) };
        let cause = match Transport::new(&bridged) {
            Ok(transport) => {
                let mut bridged = Rank { transport, seen: Seen::default() };
                bridged.exchange_addresses(peer, channel);
                bridged.transport.connect(Link(peer));
                bridged.failure_of(peer)
            }
            Err(error) => error.to_string(),
        };
        assert!(cause.contains("docker0"), "{cause}");
        assert!(cause.contains("UCX_NET_DEVICES") || cause.contains("tcp/wire"), "{cause}");
    }
    as_other_host(|channel| talk(1, channel));
    isolated(|| {
        let mut other = other_host();
        talk(0, &mut other.channel);
        other.join();
    });
}
