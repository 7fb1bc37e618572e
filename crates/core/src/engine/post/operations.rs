//! An operation's record: it counts the parts, and turns the first cause of failure into an error.

use std::ops::{Index, IndexMut};
use std::time::{Duration, Instant};

use allhands_algorithms::Rank;

use super::letter::Refusal;
use super::matching::Receipt;
use crate::Error;
use crate::engine::peers::{OVERHEAD, PeerId};
use crate::engine::teams::TeamSlot;
use crate::engine::{Engine, Ticket};
use crate::error::FailureKind;
use crate::transfer::{Status, Summary};

/// Names a piece of an operation's work, and the rank that it depends on.
#[derive(Clone, Copy)]
pub(super) struct Part {
    pub ticket: Ticket,
    pub team: u64,
    /// `None` for a receive from any rank.
    pub rank: Option<Rank>,
}

/// Why a part has failed.
#[derive(Clone, Debug)]
pub(super) enum Cause {
    /// The team has failed.
    Revoked,
    /// This context closes, or the request was dropped.
    Withdrawn,
    /// The part's rank is gone or has dropped the team; without a rank, all others have.
    Left(Option<Rank>),
    Broken(Rank, String),
    /// No message matched in time.
    Expired,
    /// The message does not fit in this many bytes, or else is not made of elements of this size.
    Unfit {
        message: Status,
        room: usize,
        element: usize,
    },
    NoMemory(usize),
    Refused(Rank, Refusal),
    /// An implicit operation before this flush was refused.
    Lost(Rank, Refusal),
}

#[derive(Default)]
pub(super) struct Record {
    pub slot: TeamSlot,
    pub summary: Summary,
    /// Zero once it has ended.
    pub parts: usize,
    pub cause: Option<Cause>,
    pub deadline: Option<(Instant, Duration)>,
    /// When the chores first saw it.
    pub since: Option<Instant>,
    pub logged: bool,
    /// Whether other ranks wait for it, so that any failure must revoke the team.
    pub collective: bool,
    /// The message that it has taken.
    pub receipt: Option<Receipt>,
    /// Bytes that it sends from a copy of its own.
    pub copy: Vec<u8>,
    /// The peer whose buffered bytes that copy counts toward, if the caller did not wait for the send.
    pub buffered_for: Option<PeerId>,
    /// Whether the caller takes the result at once, so that the request cannot be dropped.
    pub blocking: bool,
    /// A message that does not fit the receive, and why. It is kept for the next receive until the error is taken.
    pub unfit: (Vec<u8>, Option<Cause>),
}

/// Records lie at the indices of their tickets.
#[derive(Default)]
pub(super) struct Operations {
    pub table: Vec<Record>,
    pub running: usize,
    ended: Vec<Ticket>,
    /// Failures that the whole team must learn of.
    grave: Vec<(Ticket, Cause)>,
}

impl Index<Ticket> for Operations {
    type Output = Record;

    #[inline(always)]
    fn index(&self, ticket: Ticket) -> &Record {
        &self.table[ticket.index()]
    }
}

impl IndexMut<Ticket> for Operations {
    #[inline(always)]
    fn index_mut(&mut self, ticket: Ticket) -> &mut Record {
        &mut self.table[ticket.index()]
    }
}

impl Operations {
    #[inline(always)]
    pub fn has_news(&self) -> bool {
        !(self.ended.is_empty() && self.grave.is_empty())
    }

    /// Another part of the same operation.
    #[inline(always)]
    pub fn fork(&mut self, part: Part, rank: Option<Rank>) -> Part {
        self[part.ticket].parts += 1;
        Part { rank, ..part }
    }

    #[inline(always)]
    pub fn end(&mut self, part: Part, outcome: Result<(), Cause>) {
        if let Err(cause) = outcome {
            self.note(part.ticket, cause);
        }
        self[part.ticket].parts -= 1;
        if self[part.ticket].parts == 0 {
            self.ended.push(part.ticket);
        }
    }

    #[cold]
    fn note(&mut self, ticket: Ticket, cause: Cause) {
        if self[ticket].cause.is_none() {
            self.grave.push((ticket, cause.clone()));
            self[ticket].cause = Some(cause);
        }
    }
}

impl Engine {
    /// Opens an operation with one part, which is the caller's to end or to hand on.
    #[inline(always)]
    pub(super) fn open(&mut self, slot: TeamSlot, summary: Summary, timeout: Option<Duration>) -> Part {
        let team = &mut self.teams[slot];
        let ticket = self.tasks.open(team.topology.hosts() > 1);
        team.running += 1;
        let operations = &mut self.post.operations;
        if operations.table.len() <= ticket.index() {
            operations.table.resize_with(ticket.index() + 1, Record::default);
        }
        let deadline = timeout.or(team.timeout).and_then(|it| Some((Instant::now().checked_add(it)?, it)));
        operations[ticket] = Record { slot, summary, parts: 1, deadline, ..Record::default() };
        operations.running += 1;
        Part { ticket, team: team.id, rank: None }
    }

    pub(super) fn end_operations(&mut self) -> bool {
        while let Some((ticket, cause)) = self.post.operations.grave.pop() {
            self.spread(ticket, &cause);
        }
        let any = !self.post.operations.ended.is_empty();
        while let Some(ticket) = self.post.operations.ended.pop() {
            let record = &mut self.post.operations[ticket];
            let slot = record.slot;
            let (copy, cause) =
                (std::mem::take(&mut record.copy), record.cause.take().or(record.unfit.1.take()));
            if let Some(peer) = record.buffered_for {
                self.post.buffered -= copy.len() + OVERHEAD;
                let line = self.post.line(peer);
                (line.buffered, line.full_since) = (line.buffered - copy.len() - OVERHEAD, None);
            }
            let error = cause.map(|cause| self.error(ticket, cause));
            self.post.operations.running -= 1;
            self.tasks.close(ticket, error, &mut self.deferred);
            self.teams[slot].running -= 1;
            self.teams.retire_if_done(slot);
        }
        any
    }

    /// Revokes the team if the cause is a crash, or if other ranks wait for the operation.
    #[cold]
    fn spread(&mut self, ticket: Ticket, cause: &Cause) {
        if matches!(cause, Cause::Left(_) | Cause::Broken(..)) {
            // The peer's last words may be the true cause.
            self.io.check_local_peers();
            self.io.drain_all();
            self.handle_mail();
        }
        let Record { slot, summary, collective, .. } = self.post.operations[ticket];
        let team = &self.teams[slot];
        let gone = |rank: Rank| self.io.peers[team.members[rank as usize]].gone.as_ref();
        let own = team.rank;
        let failure = match *cause {
            Cause::Left(Some(rank)) | Cause::Broken(rank, _) if gone(rank).is_some_and(|it| it.crashed) => {
                FailureKind::Peer.of(rank, format!("rank {rank} {}", gone(rank).map_or("", |it| &it.cause)))
            }
            Cause::Broken(rank, ref why) => {
                FailureKind::Peer.of(rank, format!("rank {rank} broke off a transfer ({why})"))
            }
            _ if !collective => return,
            Cause::Left(Some(rank)) => {
                FailureKind::Peer.of(rank, format!("rank {rank} left during {summary}"))
            }
            Cause::Expired => FailureKind::Timeout.of(own, format!("rank {own} gave up on {summary}")),
            Cause::Refused(rank, _) => FailureKind::Peer.of(rank, format!("rank {rank} dropped its window")),
            _ => FailureKind::Peer.of(own, format!("rank {own} could not finish {summary}")),
        };
        self.revoke(slot, failure);
    }

    #[cold]
    fn error(&mut self, ticket: Ticket, cause: Cause) -> Error {
        let record = &self.post.operations[ticket];
        let team = &mut self.teams[record.slot];
        let subject = team.subject(record.summary, None);
        if let Some(failure) = &team.failure {
            team.failure_seen = true;
            return team.error(failure, &subject);
        }
        let failed = |text: String| format!("{subject} failed: {text}");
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
            Refusal::NoLanding => "the region that it was to fill has been dropped; flush first".into(),
        };
        match cause {
            Cause::Left(Some(rank)) | Cause::Broken(rank, _) => {
                let peer = team.members[rank as usize];
                let closing = self.post.mailboxes.get(&team.id).and_then(|it| it.absent.get(&peer));
                let closed = self.io.peers[peer].gone.is_some() || closing == Some(&true);
                let what = if closed { "closed its context" } else { "dropped the team" };
                let message = failed(format!(
                    "rank {rank} has {what}{}. If it failed, see its output; else a barrier keeps it until all are done",
                    team.locate([rank])
                ));
                Error::PeerFailed { rank: rank as usize, message }
            }
            Cause::Left(None) => Error::PeerFailed {
                rank: (team.rank as usize + 1) % team.members.len(),
                message: failed(
                    "all other ranks have closed or dropped the team, and no message is left".into(),
                ),
            },
            Cause::Expired => {
                let limit = record.deadline.map_or(Duration::ZERO, |(_, limit)| limit);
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
            Cause::Refused(rank, refusal) => Error::invalid(failed(refused(rank, refusal))),
            Cause::Lost(rank, refusal) => {
                Error::invalid(failed(format!("an earlier put or get was lost: {}", refused(rank, refusal))))
            }
            Cause::Withdrawn if !self.closing => Error::closed(failed("it was cancelled".into())),
            Cause::Revoked | Cause::Withdrawn => {
                Error::closed(failed("its context was closed first; close it last".into()))
            }
        }
    }
}
