//! A setting in a `ucx.conf` has the same effect as its variable.

use std::fs;

use allhands_tl_ucp::{Config, Transport};

use crate::support::*;

/// Runs `body` in a process of its own, whose `UCX_CONFIG_DIR` holds a `ucx.conf` with this text.
fn with_file(text: &str, variables: &[(&str, &str)], body: impl FnOnce()) {
    role(9, |_| body());
    let folder = tempfile::tempdir().unwrap();
    fs::write(folder.path().join("ucx.conf"), text).unwrap();
    let variables = [variables, &[("UCX_CONFIG_DIR", folder.path().to_str().unwrap())]].concat();
    spawn_with(9, &["-u", "UCX_NET_DEVICES"], &variables).join();
}

#[test]
fn excluded_transports_stay_excluded() {
    with_file("UCX_TLS=^tcp\n", &[], || {
        let error = error(&Config { transports: None, ..config(0) });
        assert!(error.contains("UCX_TLS=`^tcp`") && error.contains("ucx.conf"), "{error}");
    });
}

#[test]
fn an_unmatched_device_is_named_with_its_file() {
    with_file("UCX_NET_DEVICES = nic7\n", &[], || {
        let error = error(&Config { devices: None, ..config(0) });
        assert!(error.contains("UCX_NET_DEVICES=`nic7`") && error.contains("ucx.conf"), "{error}");
    });
}

#[test]
fn a_file_wins_over_our_defaults_and_draws_the_same_warnings() {
    with_file("UCX_TCP_TX_SEG_SIZE=8k\nUCX_ZCOPY_THRESH=16k\n", &[], || {
        let transport = Transport::new(&config(0)).unwrap();
        assert_eq!(transport.max_payload(), 8192);
        let is_named = |line: &str| line.contains("UCX_ZCOPY_THRESH=16k") && line.contains("ucx.conf");
        assert!(matches!(transport.warnings(), [only] if is_named(only)), "{:?}", transport.warnings());
    });
}

#[test]
fn a_second_rail_for_eager_messages_is_refused() {
    with_file("UCX_MAX_EAGER_LANES=2\n", &[], || {
        let warnings = Transport::new(&config(0)).unwrap().warnings().concat();
        assert!(warnings.contains("UCX_MAX_EAGER_LANES=2") && warnings.contains("ignored"), "{warnings}");
    });
}

#[test]
fn a_variable_wins_over_a_file() {
    with_file("UCX_TLS=^tcp\n", &[("UCX_TLS", "tcp")], || {
        Transport::new(&Config { transports: None, ..config(0) }).unwrap();
    });
}

#[test]
fn a_section_for_another_processor_applies_only_where_ucx_has_no_filters() {
    with_file("[other]\nCPU model=no such model\nUCX_TCP_TX_SEG_SIZE=8k\n", &[], || {
        assert_eq!(Transport::new(&config(0)).unwrap().max_payload() == 8192, is_ucx_1_13());
    });
}

#[test]
fn a_file_can_ask_for_the_signal_handlers_of_ucx() {
    with_file("UCX_HANDLE_ERRORS=bt\n", &[], || {
        let _transport = Transport::new(&config(0)).unwrap();
        // SAFETY: the process is about to exit, and raises no such signal.
        assert_ne!(unsafe { libc::signal(libc::SIGFPE, libc::SIG_DFL) }, libc::SIG_DFL);
    });
}
