//! What this rank says about itself when it is asked.

use std::cmp::Reverse;
use std::time::{Duration, Instant};

use super::Faults;
use crate::Set;
use crate::base::Base;
use crate::call::Call;
use crate::channel::PeerId;
use crate::dispatch::Subsystems;
use crate::parts::Awaits;
use crate::process::Process;
use crate::requests::{RequestId, Subject};
use crate::status::{Answer, Job, Rank, Report, Wait, WaitKind};
use crate::teams::Team;

/// The most operations that a report lists, ranks for each, and characters of a failure. With them it fits in a
/// control message.
const LISTED_WAITS: usize = 8;
const LISTED_RANKS: usize = 32;
const LISTED_TEXT: usize = 500;

/// The operations that a report lists first.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Precedence {
    Blocking,
    OldestCollective,
    Matched,
    Other,
}

/// The world, and then the other teams from the largest on.
fn teams_in_order(base: &Base) -> Vec<&Team> {
    let mut teams: Vec<&Team> = base.teams.slots().into_iter().map(|slot| &base.teams[slot]).collect();
    let is_world = |team: &Team| team.members.len() > 1 && &*team.name == "world";
    teams.sort_by_key(|team| Reverse((is_world(team), team.members.len())));
    teams
}

/// All members of this context's teams, none of which has answered yet.
pub(super) fn known_ranks(sub: &Subsystems) -> Job {
    let rank =
        |id, process: Process| Rank { id, host: process.host(), pid: process.pid(), answer: Answer::Silent };
    let (mut seen, teams) = (Set::default(), teams_in_order(&sub.base));
    let members = teams.iter().flat_map(|team| &team.group.members).filter(|it| seen.insert(it.peer));
    let mut ranks: Vec<Rank> =
        members.map(|it| rank(sub.base.channel[it.peer].context_id(), it.identity.process)).collect();
    if ranks.is_empty() {
        ranks.push(rank(sub.fabric.id(), Process::current()));
    }
    Job { ranks }
}

/// Whether a thread waits for an operation. Agreements and the creation of teams block by way of a future.
fn blocks(sub: &Subsystems, id: RequestId) -> bool {
    let entry = &sub.base.requests[id];
    let is_future = match entry.subject {
        Subject::Collective { call, .. } => call.has(Call::SETUP),
        Subject::Agreement(_) => true,
        Subject::Transfer(_) => false,
    };
    entry.blocks_thread || is_future && sub.base.requests.has_sleeper(id)
}

fn precedence(sub: &Subsystems, id: RequestId) -> Precedence {
    match sub.base.requests[id].subject {
        _ if blocks(sub, id) => Precedence::Blocking,
        Subject::Collective { .. } if sub.coll.is_oldest(id) => Precedence::OldestCollective,
        Subject::Transfer(_) if sub.p2p.receiving_from(id).is_none() => Precedence::Other,
        _ => Precedence::Matched,
    }
}

impl Faults {
    pub(super) fn report(&self, sub: &Subsystems, now: Instant) -> Report {
        let mut pending: Vec<_> =
            sub.base.requests.all_pending().iter().map(|&id| (precedence(sub, id), id)).collect();
        pending.sort_by_key(|(precedence, _)| *precedence);
        let (listed, omitted) = pending.split_at(pending.len().min(LISTED_WAITS));
        let teams = teams_in_order(&sub.base);
        let failure = |team: &&Team| {
            let text = team.failure.as_ref()?.text.chars().take(LISTED_TEXT);
            let text: String = text.map(|it| if it.is_control() { ' ' } else { it }).collect();
            Some(format!("team {} has failed: {text}", team.name))
        };
        Report {
            is_joining: teams.is_empty(),
            is_closing: sub.base.closing,
            waits: listed.iter().map(|&(_, id)| self.describe(sub, id, now)).collect(),
            omitted: omitted.len(),
            omits_matched: omitted.first().is_some_and(|(precedence, _)| *precedence < Precedence::Other),
            latest: teams.first().and_then(|team| team.latest()).map(|call| call.to_string()),
            failure: teams.iter().find_map(failure),
        }
    }

    fn describe(&self, sub: &Subsystems, id: RequestId, now: Instant) -> Wait {
        let (entry, context_id) =
            (&sub.base.requests[id], |peer: PeerId| sub.base.channel[peer].context_id());
        let team = &sub.base.teams[entry.team];
        // The watchdog times only the oldest of a team's collectives.
        let (kind, timed) = match entry.subject {
            Subject::Collective { seq, .. } => {
                (WaitKind::Collective(team.ordinal(seq)), sub.coll.oldest(entry.team).unwrap_or(id))
            }
            Subject::Agreement(_) => (WaitKind::Agreement, id),
            Subject::Transfer(summary) if summary.is_one_sided() => (WaitKind::OneSided, id),
            Subject::Transfer(_) => (
                sub.p2p
                    .receiving_from(id)
                    .map_or(WaitKind::Message, |it| WaitKind::Receiving(context_id(it))),
                id,
            ),
        };
        let awaits = self.awaited(sub, id);
        let named = awaits.iter().filter_map(|it| it.rank());
        let is_wildcard = awaits == [Awaits::AnyRank];
        let ranks: Vec<u32> = match is_wildcard {
            true => (0..team.members.len() as u32).filter(|&rank| rank != team.rank).collect(),
            false => named.collect(),
        };
        let since = sub.base.requests[timed].stalled_since;
        Wait {
            call: entry.subject.to_string(),
            team: team.name.to_string(),
            team_id: team.id,
            kind,
            waited: since.map_or(Duration::ZERO, |since| now.saturating_duration_since(since)),
            blocks: blocks(sub, id),
            awaited: ranks
                .iter()
                .take(LISTED_RANKS)
                .map(|&it| context_id(team.members[it as usize]))
                .collect(),
            more_awaited: ranks.len().saturating_sub(LISTED_RANKS),
            is_wildcard,
        }
    }
}
