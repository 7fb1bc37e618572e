//! A team's members, and all that they agree on.

use std::sync::Arc;

use allhands_algorithms::Tuning;

use crate::channel::PeerId;
use crate::digest::digest_words;
use crate::process::Identity;
use crate::{Error, Result};

#[derive(Clone, Debug)]
pub(crate) struct Group {
    pub members: Vec<Member>,
    /// Whether the ranks of some machine outnumber its cores.
    pub oversubscribed: bool,
    pub single_copy: bool,
    /// The Mbit/s of the slowest host's Ethernet link.
    pub link_speed: Option<u32>,
    pub reproducible: bool,
    /// Whether the loss of a rank fails only the operations that need it.
    pub is_farm: bool,
    pub tuning: Arc<Tuning>,
}

#[derive(Clone, Debug)]
pub(crate) struct Member {
    pub peer: PeerId,
    /// Equal for members that share memory.
    pub host: u32,
    /// Equal for those that also share a last-level cache.
    pub domain: u32,
    pub identity: Arc<Identity>,
}

/// Says that a team of `size` has no such rank.
#[cold]
pub(crate) fn no_such_rank(rank: usize, size: usize) -> String {
    format!("there is no rank {rank}: the team's ranks are 0 to {}", size - 1)
}

impl Group {
    pub fn member(&self, rank: usize) -> Result<&Member> {
        self.members.get(rank).ok_or_else(|| Error::invalid(no_such_rank(rank, self.members.len())))
    }

    /// The place of rank `own` among `ranks`, and their group.
    pub fn select(&self, own: usize, ranks: &[usize]) -> Result<(usize, Arc<Self>)> {
        let members = ranks.iter().map(|&rank| self.member(rank).cloned()).collect::<Result<Vec<_>>>()?;
        let mut sorted = ranks.to_vec();
        sorted.sort_unstable();
        if let Some(pair) = sorted.windows(2).find(|pair| pair[0] == pair[1]) {
            return Err(Error::invalid(format!(
                "rank {} is listed twice; a team has each rank once",
                pair[0]
            )));
        }
        let absent = || Error::invalid(format!("rank {own} is not in the list; only members create a team"));
        let rank = ranks.iter().position(|&rank| rank == own).ok_or_else(absent)?;
        Ok((rank, Arc::new(Self { members, tuning: Arc::clone(&self.tuning), ..*self })))
    }
}

/// The id of the `count`-th team that is derived from `parent` by `recipe`. Ranks that derive alike get the same.
/// Successive teams have consecutive ids, so remembering many that were dropped takes little memory.
pub(crate) fn child_id(parent: u64, recipe: u64, count: u64) -> u64 {
    digest_words("child", [parent, recipe]).wrapping_add(count)
}
