//! Creating a transport and adding peers, with right and wrong settings.

use allhands_tl_ucp::{Config, DeviceKind, Error, ServiceConfig, Transport, discover};
use allhands_transport::{Lane, Sent};

use crate::support::*;

#[test]
fn an_empty_or_unmatched_list_is_an_error_that_lists_what_exists() {
    alone(&[], || {
        let list = |text: &str| Some(text.to_owned());
        let service = ServiceConfig { devices: list("nic7"), ..ServiceConfig::default() };
        for (wrong, config) in [
            ("nic7", Config { devices: list("nic7"), ..config(0) }),
            ("nic7", Config { devices: list("nic7"), transports: None, ..config(0) }),
            ("lo,nic7", Config { devices: list("lo,nic7"), ..config(0) }),
            ("``", Config { devices: list(""), ..config(0) }),
            ("pigeon", Config { transports: list("pigeon"), ..config(0) }),
            ("self", Config { transports: list("self"), ..config(0) }),
            ("nic7", Config { service: Some(service), ..config(0) }),
        ] {
            let error = error(&config);
            assert!(error.contains(wrong) && error.contains("tcp/lo"), "{error}");
        }
    });
}

#[test]
fn an_unmatched_variable_is_named() {
    alone(&[("UCX_NET_DEVICES", "nic7")], || {
        let error = error(&Config::default());
        assert!(error.contains("UCX_NET_DEVICES=`nic7`") && error.contains("tcp/lo"), "{error}");
        assert_eq!(Transport::new(&config(0)).unwrap().warnings(), [""; 0]);
    });
}

#[test]
fn a_malformed_variable_is_named() {
    alone(&[("UCX_TCP_TX_SEG_SIZE", "large")], || {
        let error = error(&config(0));
        assert!(error.contains("TX_SEG_SIZE") && error.contains("large"), "{error}");
    });
}

#[test]
fn a_variable_that_breaks_a_guarantee_draws_a_warning() {
    alone(&[("UCX_ZCOPY_THRESH", "16k"), ("UCX_TCP_CONN_NB", "y")], || {
        let transport = Transport::new(&config(0)).unwrap();
        assert!(matches!(transport.warnings(), [only] if only.contains("UCX_ZCOPY_THRESH=16k")));
    });
}

#[test]
fn bad_addresses_and_keys_are_refused() {
    let mut transport = Transport::new(&config(0)).unwrap();
    let [one, two, serviced] = [config(1), config(2), with_service(3)].map(|it| Transport::new(&it).unwrap());
    for garbage in [&[][..], &[0xab; 200], &one.address()[1..]] {
        assert_eq!(transport.add_peer(1, garbage), Err(Error::BadAddress.to_string()));
    }
    assert!(transport.add_peer(3, serviced.address()).unwrap_err().contains("the same on every rank"));
    transport.add_peer(1, one.address()).unwrap();
    transport.add_peer(1, one.address()).unwrap();
    assert_eq!(transport.add_peer(1, two.address()), Err(Error::KeyTaken(1).to_string()));
}

#[test]
fn the_users_segment_size_wins_and_must_match() {
    role(1, |channel| {
        let mut rank = Rank::new(&config(1));
        channel.put(rank.transport.address());
        rank.add_itself(1);
        assert_eq!(rank.transport.max_payload(), 8192);
        assert_eq!(rank.send(1, Lane::Data, 3, 8192), Sent::Done);
        rank.until(|rank| rank.seen.messages == [(id(1), 3, 8192)]);
    });
    let mut other = spawn_with(1, &[], &[("UCX_TCP_TX_SEG_SIZE", "8k")]);
    let error = Transport::new(&config(0)).unwrap().add_peer(1, &other.channel.get()).unwrap_err();
    assert!(error.contains("UCX_TCP_TX_SEG_SIZE") && error.contains("8192 at the peer"), "{error}");
    other.join();
}

#[test]
fn discovery_lists_devices_and_marks_one() {
    alone(&[], || {
        let found = discover().unwrap();
        assert!(found.version.starts_with("1.") && found.path.exists(), "{found:?}");
        let devices: Vec<_> = found.domains.iter().flat_map(|domain| &domain.devices).collect();
        let lo = devices.iter().find(|device| device.transport == "tcp" && device.name == "lo").unwrap();
        assert!(lo.latency > 1e-7 && lo.latency < 1e-3 && lo.bandwidth > 1e6, "{lo:?}");
        assert!(lo.capabilities.contains(&"am_short") && lo.capabilities.contains(&"peer_failure"));
        assert!(devices.iter().any(|device| device.kind == DeviceKind::SharedMemory));
        let best: Vec<_> = devices.iter().filter(|device| device.best).map(|device| device.kind).collect();
        assert_eq!(best, [DeviceKind::Network]);
    });
}
