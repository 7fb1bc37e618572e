//! Extra core teams, for the calls that UCC does not match by the order of their posts.
//!
//! The core matches calls by the order in which they start on a team. So each pair of tag and active set
//! gets a team of its own, and so does each request that matches by init. Deriving one sends nothing.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::sync::{Arc, Weak};

use allhands_core::{Error, Team as CoreTeam};
use allhands_frontend::errors;
use parking_lot::Mutex;

use crate::abi::ActiveSet;
use crate::failure::{Result, invalid};
use crate::members;

/// The start, stride and size of an active set, and a tag.
type SetAndTag = (u64, i64, u64, Option<u16>);

/// Tells the teams of requests from those of tags, whose salts are 0 to 2^16.
const REQUEST_SALT: u64 = u64::MAX;

#[derive(Default)]
pub struct Derived {
    by_tag: Mutex<HashMap<SetAndTag, Arc<CoreTeam>>>,
    by_init: Mutex<ByInit>,
}

/// The teams of requests that match by init. They and their parent fail together.
#[derive(Default)]
struct ByInit {
    teams: Vec<Weak<CoreTeam>>,
    failure: Option<String>,
}

impl Derived {
    /// The team of all calls with this active set and tag.
    pub fn for_tag(
        &self,
        parent: &CoreTeam,
        set: Option<ActiveSet>,
        tag: Option<u16>,
    ) -> Result<Arc<CoreTeam>> {
        let everyone = ActiveSet { start: 0, stride: 1, size: parent.size() as u64 };
        let ActiveSet { start, stride, size } = set.unwrap_or(everyone);
        if !(1..=everyone.size).contains(&size) {
            invalid!("the active set has {size} members, but must have 1 to {}", everyone.size);
        }
        let stride = if size == 1 { 1 } else { stride };
        Ok(Arc::clone(match self.by_tag.lock().entry((start, stride, size, tag)) {
            Entry::Occupied(known) => known.into_mut(),
            Entry::Vacant(new) => {
                let salt = tag.map_or(0, |tag| 1 + u64::from(tag));
                new.insert(Arc::new(parent.subset(&members::strided(start, stride, size), salt)?))
            }
        }))
    }

    /// The team of the next request that matches by init. It lives until that request is finalized.
    pub fn for_request(&self, parent: &CoreTeam) -> Result<Arc<CoreTeam>> {
        // A probe takes no place in the order of calls, and fails if another rank has revoked the team.
        if let Err(error) = parent.try_probe(Some(parent.rank()), None) {
            self.fail(parent, &error);
        }
        let team = Arc::new(parent.subset(&Vec::from_iter(0..parent.size()), REQUEST_SALT)?);
        let ByInit { teams, failure } = &mut *self.by_init.lock();
        if let Some(cause) = failure {
            team.revoke(cause);
            return Ok(team);
        }
        if teams.len() == teams.capacity() {
            // The spare room keeps this scan's cost constant for each request.
            teams.retain(|team| team.strong_count() > 0);
            teams.reserve(teams.len());
        }
        teams.push(Arc::downgrade(&team));
        Ok(team)
    }

    /// Revokes the parent and the teams of its requests, on all ranks, after a call on one of them has failed.
    pub fn fail(&self, parent: &CoreTeam, error: &Error) {
        let ByInit { teams, failure } = &mut *self.by_init.lock();
        // These errors leave a team working.
        if failure.is_some() || matches!(error, Error::InvalidArgument { .. } | Error::Unsupported { .. }) {
            return;
        }
        let cause = failure.insert(errors::message(error));
        parent.revoke(cause);
        std::mem::take(teams).iter().filter_map(Weak::upgrade).for_each(|team| team.revoke(cause));
    }
}
