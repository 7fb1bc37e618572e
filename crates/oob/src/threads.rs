//! The channel between threads of one process.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::{fmt, io, mem};

use parking_lot::Mutex;

use crate::{Oob, already_started, not_started, ranks};

/// One member of a group of ranks that are threads of this process.
///
/// Dropping a member fails every allgather of the others that has not yet heard from all members.
pub struct Threads {
    rank: usize,
    size: usize,
    started: bool,
    group: Arc<Mutex<Group>>,
}

struct Group {
    pieces: BTreeMap<usize, Vec<u8>>,
    /// For each rank, the finished allgather that it has yet to collect.
    results: Vec<Option<Arc<[u8]>>>,
    failure: Option<(io::ErrorKind, String)>,
}

impl Threads {
    /// Makes the members of a group of `size` ranks, in rank order. A group of one serves a lone rank.
    pub fn group(size: usize) -> Vec<Threads> {
        let group = Group { pieces: BTreeMap::new(), results: vec![None; size], failure: None };
        let group = Arc::new(Mutex::new(group));
        (0..size).map(|rank| Threads { rank, size, started: false, group: group.clone() }).collect()
    }
}

impl Oob for Threads {
    fn rank(&self) -> usize {
        self.rank
    }

    fn size(&self) -> usize {
        self.size
    }

    fn start(&mut self, data: &[u8]) -> io::Result<()> {
        if mem::replace(&mut self.started, true) {
            return Err(already_started());
        }
        let group = &mut *self.group.lock();
        if let Some((&other, piece)) = group.pieces.first_key_value()
            && let Some(message) = ranks::unequal_lengths((other, piece.len()), (self.rank, data.len()))
        {
            group.failure.get_or_insert((io::ErrorKind::InvalidInput, message));
        }
        if group.failure.is_none() {
            group.pieces.insert(self.rank, data.to_vec());
        }
        if group.pieces.len() == self.size {
            group.results.fill(Some(mem::take(&mut group.pieces).into_values().flatten().collect()));
        }
        Ok(())
    }

    fn poll(&mut self) -> io::Result<Option<Vec<u8>>> {
        if !self.started {
            return Err(not_started());
        }
        let group = &mut *self.group.lock();
        let outcome = match (group.results[self.rank].take(), &group.failure) {
            (Some(all), _) => Ok(Some(all.to_vec())),
            (None, Some((kind, message))) => Err(io::Error::new(*kind, message.clone())),
            (None, None) => return Ok(None),
        };
        self.started = false;
        outcome
    }
}

impl Drop for Threads {
    fn drop(&mut self) {
        let failure = &mut self.group.lock().failure;
        failure
            .get_or_insert_with(|| (io::ErrorKind::ConnectionAborted, ranks::left(&ranks::RANKS, self.rank)));
    }
}

impl fmt::Debug for Threads {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Threads").field("rank", &self.rank).field("size", &self.size).finish_non_exhaustive()
    }
}
