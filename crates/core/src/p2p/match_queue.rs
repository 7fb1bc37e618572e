//! A queue of posted receives or of unexpected messages, in which the oldest that matches is found without a walk.
//!
//! Usually one of the first few entries matches. Only if none does are the entries put into a hash table, each once.

use std::collections::{BTreeMap, BTreeSet};

use crate::Map;

/// How many entries are tried before the hash table is used.
const SCANNED: usize = 4;

/// A source and a tag, of which `None` is the wildcard.
pub(super) type Pattern = (Option<usize>, Option<u64>);

pub(super) trait Keyed {
    /// The patterns under which the entry is found.
    fn keys(&self) -> impl Iterator<Item = Pattern>;
}

/// Entries are ordered by a sequence number, which also decides between wildcards and exact matches.
pub(super) struct MatchQueue<T> {
    entries: BTreeMap<u64, T>,
    index: Map<Pattern, BTreeSet<u64>>,
    /// The entries with lower numbers are in the index.
    indexed_below: u64,
}

impl<T> Default for MatchQueue<T> {
    fn default() -> Self {
        Self { entries: BTreeMap::new(), index: Map::default(), indexed_below: 0 }
    }
}

impl<T: Keyed> MatchQueue<T> {
    #[inline]
    pub fn insert(&mut self, number: u64, entry: T) {
        if number < self.indexed_below {
            entry.keys().for_each(|key| _ = self.index.entry(key).or_default().insert(number));
        }
        self.entries.insert(number, entry);
    }

    /// The oldest entry that `matches`. Those are exactly the ones that have one of `keys`.
    #[inline(always)]
    pub fn find(&mut self, matches: impl Fn(&T) -> bool, keys: &[Pattern]) -> Option<u64> {
        let near =
            self.entries.iter().take(SCANNED).find(|(_, entry)| matches(entry)).map(|(&number, _)| number);
        if near.is_some() || self.entries.len() <= SCANNED { near } else { self.look_up(keys) }
    }

    fn look_up(&mut self, keys: &[Pattern]) -> Option<u64> {
        for (&number, entry) in self.entries.range(self.indexed_below..) {
            entry.keys().for_each(|key| _ = self.index.entry(key).or_default().insert(number));
            self.indexed_below = number + 1;
        }
        keys.iter().filter_map(|key| self.index.get(key)?.first().copied()).min()
    }

    #[inline]
    pub fn get(&self, number: u64) -> Option<&T> {
        self.entries.get(&number)
    }

    #[inline]
    pub fn remove(&mut self, number: u64) -> Option<T> {
        let entry = self.entries.remove(&number)?;
        for key in entry.keys().filter(|_| number < self.indexed_below) {
            if self.index.get_mut(&key).is_some_and(|numbers| numbers.remove(&number) && numbers.is_empty()) {
                self.index.remove(&key);
            }
        }
        Some(entry)
    }

    pub fn iter(&self) -> impl Iterator<Item = (u64, &T)> {
        self.entries.iter().map(|(&number, entry)| (number, entry))
    }

    /// Removes all entries, and returns them oldest first.
    pub fn take_all(&mut self) -> BTreeMap<u64, T> {
        std::mem::take(self).entries
    }
}
