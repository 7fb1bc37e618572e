//! The checks that need to see all ranks.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use super::buffer::Released;
use super::world::{Life, World, now};
use crate::Error;
use crate::fault::Verdict;

#[derive(Default)]
struct Agreement {
    /// By rank in the team.
    flags: BTreeMap<usize, u32>,
    /// The flags and the members that each rank got, by rank in the world.
    decisions: BTreeMap<u32, (u32, Vec<usize>)>,
}

#[derive(Default)]
pub struct Ledger {
    /// Whether a fault has struck that may cause an error.
    pub errors_are_due: bool,
    /// Whether any fault has struck, so that a rank may give up on the barrier of the close.
    pub closes_may_be_forced: bool,
    /// Whether a rank has begun to close in the middle of its program.
    pub has_left_early: bool,
    /// The ranks that have been killed, or made to close or panic.
    pub lost: BTreeSet<u32>,
    /// How many buffers are in use, and those that no longer are.
    pub buffers: usize,
    pub released: Vec<Released>,
    /// How many ranks have entered each barrier, by team and step.
    pub barriers: BTreeMap<(u64, u64), usize>,
    /// The receives that have been posted for synchronous sends, by team and tag.
    pub receives: BTreeSet<(u64, u64)>,
    /// How many have come to the out-of-band barrier of the close.
    pub closing: usize,
    /// By team and the agreement's number.
    agreements: BTreeMap<(u64, u32), Agreement>,
}

/// A receive from any rank cannot know that its sender has closed while other ranks remain, so it has this deadline.
pub const ANY_SOURCE_WITHIN: Duration = Duration::from_secs(40);

impl World {
    pub fn may_have_timed_out(&self) -> bool {
        self.scenario.has_deadlines() || self.ledger.has_left_early && now() >= ANY_SOURCE_WITHIN
    }

    /// Checks that a fault explains an error. All ranks make the same valid calls, so many kinds are never right.
    pub fn check_error(&mut self, rank: u32, error: &Error) {
        self.note(rank, &error.to_string());
        self.count("errors");
        assert!(self.ledger.errors_are_due, "an error without a fault: {error}");
        let is_possible = match error {
            Error::PeerFailed { .. } | Error::Revoked { .. } => true,
            Error::Timeout { .. } => self.may_have_timed_out(),
            Error::Excluded { .. } => self.scenario.may_suspect(),
            // A rank that leaves a step early drops its window.
            Error::InvalidArgument { message } => message.contains("has dropped that region"),
            _ => false,
        };
        assert!(is_possible, "no fault explains this error: {error}");
    }

    pub fn note_flags(&mut self, agreement: (u64, u32), team_rank: usize, flags: u32) {
        self.ledger.agreements.entry(agreement).or_default().flags.insert(team_rank, flags);
    }

    /// Checks that the flags are those of the members, and that all ranks decide alike. Only a rank that is certainly
    /// gone, by its death or its FIN, may have decided otherwise, and only if ranks may have given up on each other.
    pub fn check_verdict(&mut self, rank: u32, team: u64, verdict: &Verdict) {
        let Agreement { flags, decisions } =
            self.ledger.agreements.entry((team, verdict.number)).or_default();
        let of = |member| flags.get(member).expect("a member has made the call");
        assert_eq!(verdict.flags, verdict.members.iter().map(of).fold(!0, |all, own| all & own));
        let ours = (verdict.flags, verdict.members.clone());
        let is_excused =
            |other: u32| self.processes[other as usize].life != Life::Open && self.scenario.may_suspect();
        match decisions.iter().find(|(other, _)| !is_excused(**other)) {
            Some((other, theirs)) => {
                assert_eq!(ours, *theirs, "ranks {rank} and {other} decided differently")
            }
            None => self.count("agreements"),
        }
        self.ledger.agreements.entry((team, verdict.number)).or_default().decisions.insert(rank, ours);
    }
}
