//! What contexts tell each other in order to connect. UCX trusts the addresses it is given, so ours carry a
//! checksum that catches truncation and garbage before UCX sees them.

use std::fs;
use std::os::unix::fs::MetadataExt;

use crate::Error;
use crate::sockets::{Door, ip, socket_address};

const MAGIC: u64 = u64::from_le_bytes(*b"ah-ucp\x00\x01");

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Address {
    pub(crate) id: u64,
    /// Equal for processes that share a network stack; zero when that is unknown.
    pub(crate) stack: u64,
    /// UCX's minor version.
    pub(crate) version: u64,
    pub(crate) segments: [u64; 2],
    /// Where its workers listen for TCP connections.
    pub(crate) doors: Vec<Door>,
    pub(crate) data: Vec<u8>,
    /// Empty when there is no service worker.
    pub(crate) service: Vec<u8>,
}

impl Address {
    pub(crate) fn encode(&self) -> Vec<u8> {
        let [send, receive] = self.segments;
        let (doors, data) = (self.doors.len() as u64, self.data.len() as u64);
        let words = [MAGIC, self.id, self.stack, self.version, send, receive, doors, data];
        let mut bytes: Vec<u8> = words.into_iter().flat_map(u64::to_le_bytes).collect();
        bytes.extend(self.doors.iter().flatten().chain(&self.data).chain(&self.service));
        bytes.extend(fnv1a(&bytes).to_le_bytes());
        bytes
    }

    pub(crate) fn decode(bytes: &[u8]) -> Option<Self> {
        let (mut rest, checksum) = bytes.split_last_chunk()?;
        if fnv1a(rest) != u64::from_le_bytes(*checksum) {
            return None;
        }
        let mut word = || {
            let (word, tail) = rest.split_first_chunk()?;
            rest = tail;
            Some(u64::from_le_bytes(*word))
        };
        word().filter(|&magic| magic == MAGIC)?;
        let (id, stack, version, segments) = (word()?, word()?, word()?, [word()?, word()?]);
        let doors = usize::try_from(word()?).ok()?.checked_mul(size_of::<Door>())?;
        let length = usize::try_from(word()?).ok().filter(|&length| length > 0)?;
        let (doors, rest) = rest.split_at_checked(doors)?;
        let doors = doors.as_chunks().0.to_vec();
        let (data, service) = rest.split_at_checked(length)?;
        Some(Self { id, stack, version, segments, doors, data: data.into(), service: service.into() })
    }

    /// Refuses a peer that differs in something that must match.
    pub(crate) fn check(&self, peer: &Self) -> Result<(), Error> {
        type Show = fn(&Address) -> String;
        let shared: [(&str, Show); 4] = [
            ("UCX's version (ALLHANDS_UCX_PATH chooses it)", |of| format!("1.{}", of.version)),
            ("UCX_TCP_TX_SEG_SIZE", |of| of.segments[0].to_string()),
            ("UCX_TCP_RX_SEG_SIZE", |of| of.segments[1].to_string()),
            ("the service worker", |of| if of.service.is_empty() { "off" } else { "on" }.into()),
        ];
        match shared.into_iter().find(|(_, show)| show(self) != show(peer)) {
            Some((what, show)) => Err(Error::Incompatible { what, ours: show(self), theirs: show(peer) }),
            None => Ok(()),
        }
    }

    /// The peer's doors, less those that would lead back to this host: its loopback, or a bridge like ours.
    pub(crate) fn doors_to<'a>(&self, peer: &'a Self) -> impl Iterator<Item = &'a Door> {
        let is_ours = |door: &Door| {
            socket_address(door).ip().is_loopback() || self.doors.iter().any(|own| ip(own) == ip(door))
        };
        peer.doors.iter().filter(move |door| self.shares_stack_with(peer) || !is_ours(door))
    }

    /// Whether no network lies between the two, so that no partition can part them.
    pub(crate) fn shares_stack_with(&self, peer: &Self) -> bool {
        self.stack != 0 && self.stack == peer.stack
    }
}

/// Identifies this boot of this host, and the network namespace in it.
pub(crate) fn network_stack() -> Option<u64> {
    let mut identity = fs::read("/proc/sys/kernel/random/boot_id").ok()?;
    identity.extend(fs::metadata("/proc/thread-self/ns/net").ok()?.ino().to_le_bytes());
    Some(fnv1a(&identity))
}

fn fnv1a(bytes: &[u8]) -> u64 {
    bytes
        .iter()
        .fold(0xcbf2_9ce4_8422_2325, |hash, &byte| (hash ^ u64::from(byte)).wrapping_mul(0x100_0000_01b3))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn sample() -> Address {
        Address {
            id: 7,
            stack: 9,
            version: 13,
            segments: [64, 128],
            doors: vec![[5; 18]],
            data: vec![1, 2, 3],
            service: vec![4],
        }
    }

    #[test]
    fn every_truncation_and_flipped_bit_is_refused() {
        let bytes = sample().encode();
        assert_eq!(Address::decode(&bytes), Some(sample()));
        for length in 0..bytes.len() {
            assert_eq!(Address::decode(&bytes[..length]), None);
        }
        for bit in 0..bytes.len() * 8 {
            let mut damaged = bytes.clone();
            damaged[bit / 8] ^= 1 << (bit % 8);
            assert_eq!(Address::decode(&damaged), None);
        }
    }

    #[test]
    fn a_mismatch_shows_both_values() {
        let error = sample().check(&Address { version: 22, ..sample() }).unwrap_err().to_string();
        assert!(error.contains("1.13 here but 1.22 at the peer"), "{error}");
    }
}
