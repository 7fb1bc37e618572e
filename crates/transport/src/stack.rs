//! Tells whether two processes share a network stack.

use std::fs;
use std::os::unix::fs::MetadataExt;

/// Identifies this boot of this host, and the network namespace in it. Peers with equal values share a loopback
/// interface, and no partition can separate them.
pub fn network_stack() -> Option<u64> {
    let boot = fs::read_to_string("/proc/sys/kernel/random/boot_id").ok()?;
    let boot = u128::from_str_radix(&boot.trim().replace('-', ""), 16).ok()?;
    Some((boot ^ boot >> 64) as u64 ^ fs::metadata("/proc/thread-self/ns/net").ok()?.ino())
}
