//! Operations that consist of parts, such as the send and the receive of a sendrecv, or a flush to each rank.
//!
//! The operation ends when all its parts have, and the first part that failed gives it its error.

use std::time::Duration;

use allhands_algorithms::Rank;
use smallvec::SmallVec;

use crate::Error;
use crate::base::Base;
use crate::channel::PeerId;
use crate::error::{Failure, FailureKind, PeerExit};
use crate::requests::{RequestId, Subject};
use crate::teams::TeamSlot;
use crate::transfer::{Status, Summary};

/// A piece of an operation's work.
#[derive(Clone, Copy)]
pub(crate) struct Part {
    pub request: RequestId,
    pub team: u64,
    pub awaits: Awaits,
    /// Its place among the operation's parts.
    index: u32,
}

/// Whom a part depends on.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) enum Awaits {
    /// It only keeps the operation open while other parts are added.
    Nobody,
    Rank(Rank),
    AnyRank,
}

impl Awaits {
    #[inline(always)]
    pub fn rank(self) -> Option<Rank> {
        if let Self::Rank(rank) = self { Some(rank) } else { None }
    }
}

impl Part {
    pub fn rank(self) -> Option<Rank> {
        self.awaits.rank()
    }
}

/// Why a region's owner would not let it be accessed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Refusal {
    Stale = 1,
    OutOfBounds,
    Misaligned,
    /// The local region that a get was to fill has been dropped.
    NoDestination,
}

impl Refusal {
    pub fn decode(code: u32) -> Option<Self> {
        [Self::Stale, Self::OutOfBounds, Self::Misaligned].get(code.checked_sub(1)? as usize).copied()
    }
}

/// Why a part has failed.
#[derive(Clone, Debug)]
pub(crate) enum Cause {
    /// The team has failed.
    Revoked,
    /// This context closes, or the request was cancelled.
    Cancelled,
    /// This rank is gone or has left the team; without a rank, all others have.
    Left(Option<Rank>),
    /// This rank will not take the message, because it is closing or else has dropped the team.
    Declined {
        rank: Rank,
        closing: bool,
    },
    Broken(Rank, String),
    /// No message matched in time.
    Expired,
    /// The message is longer than `room` bytes, or is not a whole number of elements of `element` bytes.
    Unfit {
        message: Status,
        room: usize,
        element: usize,
    },
    NoMemory(usize),
    /// A call into the CUDA driver has failed.
    Device(String),
    Refused(Rank, Refusal),
    /// An implicit operation before this flush was refused.
    Lost(Rank, Refusal),
}

#[derive(Default)]
struct Record {
    /// One entry for each part, which is `None` once that has ended.
    parts: SmallVec<[Option<Awaits>; 4]>,
    /// How many have not ended.
    open: usize,
    cause: Option<Cause>,
    /// Whether other ranks wait for the operation, so that any failure must revoke the team.
    collective: bool,
}

#[derive(Default)]
pub(crate) struct Parts {
    records: Vec<Record>,
    /// How many such operations are pending.
    pub running: usize,
    /// Events for the engine: operations whose last part has ended, and the first failures of operations.
    pub ended: Vec<RequestId>,
    pub failed: Vec<(RequestId, Cause)>,
}

impl Parts {
    #[inline(always)]
    pub fn has_news(&self) -> bool {
        self.ended.len() | self.failed.len() != 0
    }

    /// Another part of the same operation.
    #[inline(always)]
    pub fn fork(&mut self, part: Part, awaits: Awaits) -> Part {
        let record = &mut self.records[part.request.index()];
        record.parts.push(Some(awaits));
        record.open += 1;
        Part { awaits, index: record.parts.len() as u32 - 1, ..part }
    }

    #[inline(always)]
    pub fn end(&mut self, part: Part, outcome: Result<(), Cause>) {
        let record = &mut self.records[part.request.index()];
        if let (Err(cause), None) = (outcome, &record.cause) {
            self.failed.push((part.request, record.cause.insert(cause).clone()));
        }
        record.parts[part.index as usize].take().expect("a part ends once");
        record.open -= 1;
        if record.open == 0 {
            record.parts.clear();
            self.ended.push(part.request);
        }
    }

    /// Makes any failure of the operation revoke its team.
    pub fn set_collective(&mut self, id: RequestId) {
        self.records[id.index()].collective = true;
    }

    /// Whom a pending operation's parts wait for.
    pub fn awaited(&self, id: RequestId) -> impl Iterator<Item = Awaits> {
        self.records[id.index()].parts.iter().flatten().copied().filter(|&it| it != Awaits::Nobody)
    }

    pub fn has_open_parts(&self, id: RequestId) -> bool {
        self.records[id.index()].open > 0
    }
}

impl Base {
    /// Opens an operation with one part that awaits nobody, which the caller ends once it has added the others.
    #[inline(always)]
    pub fn open_parts(&mut self, slot: TeamSlot, summary: Summary, timeout: Option<Duration>) -> Part {
        let request = self.open(slot, Subject::Transfer(summary), timeout);
        let record = request.entry_in(&mut self.parts.records);
        record.collective = false;
        self.parts.running += 1;
        self.parts.fork(
            Part { request, team: self.teams[slot].id, awaits: Awaits::Nobody, index: 0 },
            Awaits::Nobody,
        )
    }

    /// A new part that depends on a rank, and that rank's peer. If it is gone, the part fails instead.
    #[inline]
    pub fn part_for(&mut self, slot: TeamSlot, whole: Part, rank: Rank) -> Option<(Part, PeerId)> {
        let (part, peer) =
            (self.parts.fork(whole, Awaits::Rank(rank)), self.teams[slot].members[rank as usize]);
        if self.channel[peer].gone().is_some() || self.teams[slot].is_farm_without(peer) {
            self.parts.end(part, Err(Cause::Left(Some(rank))));
            return None;
        }
        Some((part, peer))
    }

    /// Whether an operation fails because its team has.
    pub fn is_revoked_for(&self, id: RequestId) -> bool {
        let team = &self.teams[self.requests[id].team];
        team.is_revoked() || team.failure.is_some() && !self.is_between_two(id)
    }

    /// Whether the other ranks do not wait for an operation.
    fn is_between_two(&self, id: RequestId) -> bool {
        matches!(self.requests[id].subject, Subject::Transfer(_))
            && !self.parts.records[id.index()].collective
    }

    /// Why a part that needs this peer can no longer succeed. A closing peer still replies to remote access.
    pub fn obstacle(&self, part: Part, peer: PeerId, needs_only_reply: bool) -> Option<Cause> {
        if self.is_revoked_for(part.request) {
            return Some(Cause::Revoked);
        }
        self.channel[peer]
            .gone()
            .filter(|gone| gone.silent || !needs_only_reply)
            .map(|_| Cause::Left(part.rank()))
            .or_else(|| self.abandonment(part, peer))
    }

    /// Ends an operation whose parts have all ended. `otherwise` is its failure if no part had one.
    #[inline(always)]
    pub fn end_parts(&mut self, id: RequestId, otherwise: Option<Cause>) {
        let cause = self.parts.records[id.index()].cause.take().or(otherwise);
        let error = cause
            .map(|cause| self.error(id, cause))
            .map(|error| self.note_blame(self.requests[id].team, error));
        self.parts.running -= 1;
        self.end(id, error);
    }

    /// The failure to revoke the team with after a part has failed. There is one if other ranks wait for the operation,
    /// or if the cause is a crash and the team is not a farm.
    #[cold]
    pub fn escalate(&self, id: RequestId, cause: &Cause) -> Option<Failure> {
        let (slot, summary) = (self.requests[id].team, self.requests[id].subject);
        let (own, crash) =
            (self.teams[slot].rank, |rank| self.peer(slot, rank).gone().filter(|it| it.crashed));
        let peer_failure = |rank: Rank, what: &str| Failure::of_peer(rank, PeerExit::Other, what);
        Some(match *cause {
            _ if self.teams[slot].group.is_farm && self.is_between_two(id) => return None,
            Cause::Left(Some(rank)) | Cause::Broken(rank, _) if crash(rank).is_some() => {
                peer_failure(rank, &crash(rank)?.cause)
            }
            Cause::Broken(rank, ref why) => peer_failure(rank, &format!("broke off a transfer ({why})")),
            Cause::Device(ref cause) => Failure::of_device(own, cause),
            _ if !self.parts.records[id.index()].collective => return None,
            Cause::Left(Some(rank)) => peer_failure(rank, &format!("left during {summary}")),
            Cause::Refused(rank, _) => peer_failure(rank, "dropped its window"),
            Cause::NoMemory(bytes) => FailureKind::Transport
                .of(own, format!("rank {own} has no memory to keep a message of {bytes} bytes")),
            _ => peer_failure(own, &format!("could not finish {summary}")),
        })
    }

    #[cold]
    fn error(&mut self, id: RequestId, cause: Cause) -> Error {
        let slot = self.requests[id].team;
        let subject = self.requests[id].subject.describe(&self.teams[slot]);
        if self.is_revoked_for(id)
            && let Some(error) = self.team_error(slot, &subject)
        {
            return error;
        }
        if let Cause::Broken(rank, _) = cause {
            self.teams[slot].failed.insert(rank);
        }
        let team = &self.teams[slot];
        let failed = |text: String| format!("{subject} failed: {text}");
        let left = |rank: Rank, closing: bool| {
            let peer = team.members[rank as usize];
            let closed =
                closing || self.channel[peer].gone().is_some() || team.left.get(&peer) == Some(&true);
            let (what, place) =
                (if closed { "closed its context" } else { "dropped the team" }, team.locate([rank]));
            let message = failed(format!(
                "rank {rank} has {what}{place}. If it failed, see its output; else a barrier keeps it until all are done"
            ));
            Error::PeerFailed { rank: rank as usize, message }
        };
        let refused = |rank: Rank, refusal| match refusal {
            Refusal::Stale => {
                format!("the key is stale, since rank {rank} has dropped that region; get a new key")
            }
            Refusal::OutOfBounds => {
                format!("rank {rank} found it out of bounds; the key is not that region's")
            }
            Refusal::Misaligned => {
                format!("the element on rank {rank} is not an aligned word of 32 or 64 bits")
            }
            Refusal::NoDestination => "the region that it was to fill has been dropped; flush first".into(),
        };
        match cause {
            Cause::Left(Some(rank)) | Cause::Broken(rank, _)
                if team.group.is_farm && self.has_failed(slot, rank) =>
            {
                let what = match (self.peer(slot, rank).gone().filter(|it| it.crashed), &cause) {
                    (Some(gone), _) => gone.cause.clone(),
                    (None, Cause::Broken(_, why)) => format!("broke off a transfer ({why})"),
                    (None, _) => "has failed".into(),
                };
                let message =
                    failed(format!("rank {rank} {what}{}. The other ranks go on", team.locate([rank])));
                Error::PeerFailed { rank: rank as usize, message }
            }
            Cause::Left(Some(rank)) | Cause::Broken(rank, _) => left(rank, false),
            Cause::Declined { rank, closing } => left(rank, closing),
            Cause::Left(None) => Error::PeerFailed {
                rank: (team.rank as usize + 1) % team.members.len(),
                message: failed(
                    "all other ranks have closed or dropped the team, and no message is left".into(),
                ),
            },
            Cause::Expired => {
                let limit = self.requests[id].deadline.map_or(Duration::ZERO, |(_, limit)| limit);
                Error::Timeout {
                    message: failed(format!("no message matched within {limit:?}. Allow more time")),
                }
            }
            Cause::Unfit { message: Status { source, tag, bytes }, room, element } => {
                let problem = match bytes > room {
                    true => format!("the buffer has only {room}"),
                    false => format!("that is not a whole number of elements of {element} bytes"),
                };
                let message = failed(format!(
                    "the message from rank {source} with tag {tag} has {bytes} bytes, but {problem}. It was \
                     discarded; probe first, or receive into a new vector"
                ));
                Error::Truncated { sent: bytes, room, message }
            }
            Cause::NoMemory(bytes) => Error::transport(failed(format!(
                "there is no memory for {bytes} bytes; the message was discarded"
            ))),
            Cause::Device(cause) => Error::transport(failed(cause)),
            Cause::Refused(rank, refusal) => Error::invalid(failed(refused(rank, refusal))),
            Cause::Lost(rank, refusal) => {
                Error::invalid(failed(format!("an earlier put or get was lost: {}", refused(rank, refusal))))
            }
            Cause::Cancelled if !self.closing => Error::closed(failed("it was cancelled".into())),
            Cause::Revoked | Cause::Cancelled => {
                Error::closed(failed("its context was closed first; close it last".into()))
            }
        }
    }
}
