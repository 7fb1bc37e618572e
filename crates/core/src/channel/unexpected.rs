//! The unexpected queue: data and credit requests that came before their receive was posted, by sender and key.

use std::iter::successors;

use allhands_transport::{Payload, Rts};
use slab::Slab;

use super::{Channel, PeerId};
use crate::Map;
use crate::wire::{Header, Key};

/// How many buffers of unexpected messages are kept for reuse.
const SPARE_BUFFERS: usize = 256;
/// Larger ones are not kept. No piece comes near this.
const LARGEST_SPARE: usize = 1 << 20;

pub(super) enum Item {
    Eager(Vec<u8>),
    Rendezvous(Rts),
    CreditRequest,
}

struct Entry {
    from: PeerId,
    header: Header,
    item: Item,
    /// The next entry with this sender and key.
    next: Option<usize>,
}

impl Entry {
    fn signature(&self) -> Option<u32> {
        (!matches!(self.item, Item::CreditRequest)).then_some(self.header.signature)
    }
}

#[derive(Default)]
pub(super) struct Unexpected {
    entries: Slab<Entry>,
    /// The first and the last entry of each key, by sender.
    chains: Map<PeerId, Map<Key, (usize, usize)>>,
    spare: Vec<Vec<u8>>,
    bytes: usize,
    most_bytes: usize,
}

impl Channel {
    /// Keeps a piece of data or an RTS.
    pub fn keep(&mut self, from: PeerId, header: &Header, payload: Payload) {
        let item = match payload {
            Payload::Eager(bytes) => self.copy_payload(header.key.team, bytes).map(Item::Eager),
            Payload::Rendezvous(rts) => Some(Item::Rendezvous(rts)),
        };
        if let Some(item) = item {
            self[from].unexpected += 1;
            self.push_unexpected(from, header, item);
        }
    }

    pub(super) fn keep_credit_request(&mut self, from: PeerId, header: &Header) {
        self[from].credit_requests += 1;
        self.push_unexpected(from, header, Item::CreditRequest);
    }

    fn push_unexpected(&mut self, from: PeerId, header: &Header, item: Item) {
        self[from].arrivals += 1;
        let Unexpected { entries, chains, .. } = &mut self.unexpected;
        let index = entries.insert(Entry { from, header: *header, item, next: None });
        let (_, last) = chains.entry(from).or_default().entry(header.key).or_insert((index, index));
        if *last != index {
            entries[std::mem::replace(last, index)].next = Some(index);
        }
    }

    /// Removes the oldest entry with this sender and key.
    pub(super) fn pop_unexpected(&mut self, from: PeerId, key: Key) -> Option<(Header, Item)> {
        let Unexpected { entries, chains, .. } = &mut self.unexpected;
        let chains = chains.get_mut(&from)?;
        let (first, _) = chains.get_mut(&key)?;
        let Entry { header, item, next, .. } = entries.remove(*first);
        match next {
            Some(next) => *first = next,
            None => _ = chains.remove(&key),
        }
        match item {
            Item::CreditRequest => self[from].credit_requests -= 1,
            _ => self[from].unexpected -= 1,
        }
        Some((header, item))
    }

    /// How many places the table has, or zero if all are free.
    pub fn unexpected_capacity(&self) -> usize {
        if self.unexpected.entries.is_empty() { 0 } else { self.unexpected.entries.capacity() }
    }

    /// The sender and key of the entry at this place, if there is one, and the signature if it is data.
    pub fn unexpected_at(&self, index: usize) -> Option<(PeerId, Key, Option<u32>)> {
        self.unexpected.entries.get(index).map(|entry| (entry.from, entry.header.key, entry.signature()))
    }

    /// The key and the signature of each entry of one sender.
    pub fn unexpected_from(&self, from: PeerId) -> Vec<(Key, Option<u32>)> {
        let Unexpected { entries, chains, .. } = &self.unexpected;
        let chain = |first: usize| successors(Some(&entries[first]), |entry| Some(&entries[entry.next?]));
        let all = chains.get(&from).into_iter().flat_map(Map::values).flat_map(|&(first, _)| chain(first));
        all.map(|entry| (entry.header.key, entry.signature())).collect()
    }

    /// Drops all entries with this sender and key.
    pub fn discard(&mut self, from: PeerId, key: Key) {
        while let Some((_, item)) = self.pop_unexpected(from, key) {
            self.drop_item(from, item);
        }
    }

    /// Drops all entries of one sender.
    pub fn discard_unexpected(&mut self, from: PeerId) {
        self.unexpected_from(from).into_iter().for_each(|(key, _)| self.discard(from, key));
        self.unexpected.chains.remove(&from);
    }

    pub(super) fn drop_item(&mut self, from: PeerId, item: Item) {
        match item {
            Item::Eager(bytes) => self.recycle(from, bytes),
            Item::Rendezvous(rts) => self.declined.push((self[from].route, rts)),
            Item::CreditRequest => {}
        }
    }

    /// A copy of a payload, which counts against its sender's window until it is recycled. Without memory for it,
    /// the message's team is noted to be failed.
    pub fn copy_payload(&mut self, team: u64, payload: &[u8]) -> Option<Vec<u8>> {
        let unexpected = &mut self.unexpected;
        let mut copy = unexpected.spare.pop().unwrap_or_default();
        copy.try_reserve(payload.len()).inspect_err(|_| self.lost.push(team)).ok()?;
        allhands_transport::append(payload, &mut copy);
        unexpected.bytes += payload.len();
        unexpected.most_bytes = unexpected.most_bytes.max(unexpected.bytes);
        Some(copy)
    }

    /// Takes such a copy back, and credits its sender.
    pub fn recycle(&mut self, from: PeerId, mut bytes: Vec<u8>) {
        self.consumed(from, bytes.len());
        let unexpected = &mut self.unexpected;
        unexpected.bytes -= bytes.len();
        if unexpected.spare.len() < SPARE_BUFFERS && bytes.capacity() <= LARGEST_SPARE {
            bytes.clear();
            unexpected.spare.push(bytes);
        }
    }

    pub fn most_unexpected_bytes(&self) -> usize {
        self.unexpected.most_bytes
    }
}
