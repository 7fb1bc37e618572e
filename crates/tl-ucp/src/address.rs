//! The address of a transport: its UCX worker addresses, and the settings that must match on both sides.
//!
//! UCX does not validate a worker address, so ours has a checksum that catches truncation and corruption first.

use allhands_tl_tcp::LivenessProbe;
use allhands_transport::PeerState;
use siphasher::sip::SipHasher13;

use crate::Error;
use crate::sockets::{ListenAddress, ip, socket_address};

const MAGIC: u64 = u64::from_le_bytes(*b"ah-ucp\x00\x03");
/// The minor versions of UCX that have been tested against each other, over RDMA. Over TCP they do not connect.
const MIXABLE: [u64; 2] = [20, 22];

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Address {
    pub(crate) id: u64,
    /// Equal for processes that share a network stack; zero when that is unknown.
    pub(crate) stack: u64,
    /// UCX's minor version.
    pub(crate) version: u64,
    /// Whether it may lock enough memory to register the buffers of messages.
    pub(crate) can_register: bool,
    /// The sizes of its TCP send and receive segments.
    pub(crate) segments: [u64; 2],
    /// Where its workers listen for TCP connections.
    pub(crate) listen_addresses: Vec<ListenAddress>,
    /// The address of its [`Watch`](crate::watch::Watch). Empty when it has none.
    pub(crate) watch: Vec<u8>,
    pub(crate) data: Vec<u8>,
    /// Empty when there is no service worker.
    pub(crate) service: Vec<u8>,
}

impl Address {
    pub(crate) fn encode(&self) -> Vec<u8> {
        let [send, receive] = self.segments;
        let [listen_addresses, watch, data] =
            [self.listen_addresses.len(), self.watch.len(), self.data.len()].map(|len| len as u64);
        let words = [
            MAGIC,
            self.id,
            self.stack,
            self.version,
            self.can_register.into(),
            send,
            receive,
            listen_addresses,
            watch,
            data,
        ];
        let mut bytes: Vec<u8> = words.into_iter().flat_map(u64::to_le_bytes).collect();
        bytes.extend(
            self.listen_addresses.iter().flatten().chain(&self.watch).chain(&self.data).chain(&self.service),
        );
        bytes.extend(digest(&bytes).to_le_bytes());
        bytes
    }

    pub(crate) fn decode(bytes: &[u8]) -> Option<Self> {
        let (mut rest, checksum) = bytes.split_last_chunk()?;
        if digest(rest) != u64::from_le_bytes(*checksum) {
            return None;
        }
        let mut word = || {
            let (word, tail) = rest.split_first_chunk()?;
            rest = tail;
            Some(u64::from_le_bytes(*word))
        };
        word().filter(|&magic| magic == MAGIC)?;
        let (id, stack, version, can_register, segments) =
            (word()?, word()?, word()?, word()? != 0, [word()?, word()?]);
        let listen_addresses = usize::try_from(word()?).ok()?.checked_mul(size_of::<ListenAddress>())?;
        let watch = usize::try_from(word()?).ok()?;
        let length = usize::try_from(word()?).ok().filter(|&length| length > 0)?;
        let (listen_addresses, rest) = rest.split_at_checked(listen_addresses)?;
        let listen_addresses = listen_addresses.as_chunks().0.to_vec();
        let (watch, rest) = rest.split_at_checked(watch)?;
        let (data, service) = rest.split_at_checked(length)?;
        Some(Self {
            id,
            stack,
            version,
            can_register,
            segments,
            listen_addresses,
            watch: watch.into(),
            data: data.into(),
            service: service.into(),
        })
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
        let may_mix = [self, peer].iter().all(|of| !of.watch.is_empty() && MIXABLE.contains(&of.version));
        match shared.into_iter().skip(may_mix.into()).find(|(_, show)| show(self) != show(peer)) {
            Some((what, show)) => Err(Error::Incompatible { what, ours: show(self), theirs: show(peer) }),
            None => Ok(()),
        }
    }

    /// The peer's listen addresses, without those that would lead back to this host: loopback, or a container
    /// bridge that has the same IP address as ours.
    pub(crate) fn listen_addresses_of<'a>(&self, peer: &'a Self) -> impl Iterator<Item = &'a ListenAddress> {
        let is_ours = |listener: &ListenAddress| {
            socket_address(listener).ip().is_loopback()
                || self.listen_addresses.iter().any(|own| ip(own) == ip(listener))
        };
        peer.listen_addresses
            .iter()
            .filter(move |listener| self.shares_stack_with(peer) || !is_ours(listener))
    }

    /// Starts to find out whether a failed peer has exited. It probes the listen address that shares the longest prefix
    /// with one of ours, as the likeliest to be routed.
    pub(crate) fn probe(&self, peer: &Self) -> LivenessProbe {
        let common_prefix = |listener: &&ListenAddress| {
            self.listen_addresses.iter().map(|own| (ip(own) ^ ip(listener)).leading_zeros()).max()
        };
        match self.listen_addresses_of(peer).max_by_key(common_prefix) {
            Some(listener) => LivenessProbe::start(socket_address(listener)),
            None => LivenessProbe::done(PeerState::Unreachable),
        }
    }

    /// Whether both are in one network namespace of one host, so that no partition can separate them.
    pub(crate) fn shares_stack_with(&self, peer: &Self) -> bool {
        self.stack != 0 && self.stack == peer.stack
    }
}

/// Peers compare these values, so they depend on the bytes alone, and not on the compiler or the platform.
fn digest(bytes: &[u8]) -> u64 {
    SipHasher13::new().hash(bytes)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn sample() -> Address {
        Address {
            id: 7,
            stack: 9,
            version: 13,
            can_register: true,
            segments: [64, 128],
            listen_addresses: vec![[5; 18]],
            watch: vec![6, 7],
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

    /// The checksum was computed with another implementation of SipHash-1-3, with a key of zeros.
    #[test]
    fn the_encoding_is_pinned() {
        let bytes = sample().encode();
        assert_eq!(
            (bytes.len(), u64::from_le_bytes(*bytes.last_chunk().unwrap())),
            (112, 0xc8bd_a42e_5d47_e91c)
        );
    }

    #[test]
    fn only_tested_versions_mix() {
        let of = |version| Address { version, ..sample() };
        assert!(of(20).check(&of(22)).is_ok() && of(19).check(&of(22)).is_err());
        assert!(of(20).check(&Address { watch: vec![], ..of(22) }).is_err());
        assert!(of(20).check(&Address { segments: [1, 2], ..of(22) }).is_err());
    }

    #[test]
    fn a_mismatch_shows_both_values() {
        let error = sample().check(&Address { version: 22, ..sample() }).unwrap_err().to_string();
        assert!(error.contains("1.13 here but 1.22 at the peer"), "{error}");
    }
}
