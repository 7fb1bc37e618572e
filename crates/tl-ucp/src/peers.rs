//! The peers of a transport and their endpoints.

use hashbrown::HashMap;

use crate::address::Address;
use crate::endpoint::Endpoint;
use crate::inquest::Inquest;
use crate::{Error, Lane};

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Health {
    Sound,
    /// It has failed, and what it sent before is being delivered.
    Draining,
    /// The sink has been told.
    Gone,
}

pub(crate) struct Peer {
    pub(crate) address: Address,
    pub(crate) health: Health,
    /// By [`Lane`].
    pub(crate) endpoints: [Option<Endpoint>; 2],
    pub(crate) watch: Option<Endpoint>,
    pub(crate) inquest: Option<Inquest>,
    /// Carries the last word to a peer that has failed and yet lives.
    pub(crate) rebuff: Option<Endpoint>,
}

impl Peer {
    #[inline]
    pub(crate) fn endpoint(&self, lane: Lane) -> Option<&Endpoint> {
        self.endpoints[lane as usize].as_ref()
    }

    pub(crate) fn disconnect(&mut self) {
        self.endpoints = [None, None];
        (self.watch, self.rebuff) = (None, None);
    }
}

pub(crate) enum Peers {
    ByRank(Vec<Option<Peer>>),
    ByKey(HashMap<u64, Peer>),
}

impl Peers {
    pub(crate) fn new(ranks: Option<usize>) -> Self {
        match ranks {
            Some(ranks) => Self::ByRank((0..ranks).map(|_| None).collect()),
            None => Self::ByKey(HashMap::new()),
        }
    }

    /// Adding a peer again with the same address changes nothing.
    pub(crate) fn add(&mut self, key: u64, address: Address) -> Result<(), Error> {
        if let Some(known) = self.get(key) {
            return if known.address == address { Ok(()) } else { Err(Error::KeyTaken(key)) };
        }
        let peer = Peer {
            address,
            health: Health::Sound,
            endpoints: [None, None],
            watch: None,
            inquest: None,
            rebuff: None,
        };
        match self {
            Self::ByRank(peers) => {
                let ranks = peers.len();
                *peers.get_mut(key as usize).ok_or(Error::KeyOutOfRange { key, ranks })? = Some(peer);
            }
            Self::ByKey(peers) => drop(peers.insert(key, peer)),
        }
        Ok(())
    }

    #[inline]
    pub(crate) fn get(&self, key: u64) -> Option<&Peer> {
        match self {
            Self::ByRank(peers) => peers.get(key as usize)?.as_ref(),
            Self::ByKey(peers) => peers.get(&key),
        }
    }

    pub(crate) fn get_mut(&mut self, key: u64) -> Option<&mut Peer> {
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
