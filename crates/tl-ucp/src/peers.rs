//! The peers of a transport and their endpoints.

use allhands_tl_tcp::LivenessProbe;
use allhands_transport::Lane;
use hashbrown::HashMap;

use crate::Error;
use crate::address::Address;
use crate::endpoint::Endpoint;
use crate::sockets::Registration;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum ConnectionState {
    Up,
    /// It has failed, and what it sent before is being delivered.
    Draining,
    /// Its failure has been reported to the sink.
    Failed,
}

pub(crate) struct Peer {
    pub(crate) address: Address,
    pub(crate) state: ConnectionState,
    /// By [`Lane`].
    pub(crate) endpoints: [Option<Endpoint>; 2],
    pub(crate) keepalive: Option<Endpoint>,
    pub(crate) liveness_probe: Option<LivenessProbe>,
    /// Carries a rejection to a peer that we have declared failed, but that still sends.
    pub(crate) rejection: Option<Endpoint>,
    /// While this exists, a forked child closes our sockets to the peer. It is set for as long as there is an endpoint.
    pub(crate) registration: Option<Registration>,
}

impl Peer {
    #[inline]
    pub(crate) fn endpoint(&self, lane: Lane) -> Option<&Endpoint> {
        self.endpoints[lane as usize].as_ref()
    }

    /// Registers its listen addresses, unless that is done. Call it with each new endpoint. `ours` is the address of
    /// this transport.
    pub(crate) fn register(&mut self, ours: &Address) {
        self.registration.get_or_insert_with(|| Registration::new(ours.listen_addresses_of(&self.address)));
    }

    pub(crate) fn disconnect(&mut self) {
        self.endpoints = [None, None];
        (self.keepalive, self.rejection, self.registration) = (None, None, None);
    }
}

/// The endpoint store: an array for the ranks of an out-of-band channel and any later peers, and otherwise a hash table.
pub(crate) enum Peers {
    ByRank(Vec<Option<Peer>>),
    ByKey(HashMap<u32, Peer>),
}

impl Peers {
    pub(crate) fn new(ranks: Option<usize>) -> Self {
        match ranks {
            Some(ranks) => Self::ByRank((0..ranks).map(|_| None).collect()),
            None => Self::ByKey(HashMap::new()),
        }
    }

    /// Adding a peer again with the same address changes nothing.
    pub(crate) fn add(&mut self, key: u32, address: Address) -> Result<(), Error> {
        if let Some(known) = self.get(key) {
            return if known.address == address { Ok(()) } else { Err(Error::KeyTaken(key)) };
        }
        let peer = Peer {
            address,
            state: ConnectionState::Up,
            endpoints: [None, None],
            keepalive: None,
            liveness_probe: None,
            rejection: None,
            registration: None,
        };
        match self {
            Self::ByRank(peers) => {
                peers.resize_with(peers.len().max(key as usize + 1), || None);
                peers[key as usize] = Some(peer);
            }
            Self::ByKey(peers) => drop(peers.insert(key, peer)),
        }
        Ok(())
    }

    pub(crate) fn remove(&mut self, key: u32) -> Option<Peer> {
        match self {
            Self::ByRank(peers) => peers.get_mut(key as usize)?.take(),
            Self::ByKey(peers) => peers.remove(&key),
        }
    }

    /// The number of entries, including the empty ones of an array.
    pub(crate) fn len(&self) -> usize {
        match self {
            Self::ByRank(peers) => peers.len(),
            Self::ByKey(peers) => peers.len(),
        }
    }

    #[inline]
    pub(crate) fn get(&self, key: u32) -> Option<&Peer> {
        match self {
            Self::ByRank(peers) => peers.get(key as usize)?.as_ref(),
            Self::ByKey(peers) => peers.get(&key),
        }
    }

    pub(crate) fn get_mut(&mut self, key: u32) -> Option<&mut Peer> {
        match self {
            Self::ByRank(peers) => peers.get_mut(key as usize)?.as_mut(),
            Self::ByKey(peers) => peers.get_mut(&key),
        }
    }

    pub(crate) fn iter_mut(&mut self) -> Box<dyn Iterator<Item = &mut Peer> + '_> {
        match self {
            Self::ByRank(peers) => Box::new(peers.iter_mut().flatten()),
            Self::ByKey(peers) => Box::new(peers.values_mut()),
        }
    }
}
