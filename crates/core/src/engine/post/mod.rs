//! The post: tagged and active messages, and remote memory that cannot be reached by loads and stores.
//!
//! An operation is made of *parts*, which share its ticket. A part sends or awaits *letters*, each of which is
//! one message of the transport. What does not fit in a letter follows as a *body*, which travels like the
//! data of a collective. Without credit a sender holds its body back until a receive has matched, so a slow
//! receiver keeps a window of bytes and one short record for each send that is still waiting.
//!
//! | Module | Job |
//! |---|---|
//! | [`start`], [`operations`] | an operation's beginning and end |
//! | [`letter`], [`line`], [`body`] | what goes to one peer and comes from it |
//! | [`matching`], [`calls`] | messages meet receives, or handlers |
//! | [`access`], [`regions`], [`exchange`] | remote memory at the origin, at the target, and as an alltoall |
//! | [`judge`] | ends the parts that can no longer succeed |

mod access;
mod body;
mod calls;
mod exchange;
mod judge;
mod letter;
mod line;
mod matching;
mod operations;
mod regions;
mod start;

use allhands_tl_shm::{Body, LinkId};
use hashbrown::HashMap;

pub(crate) use self::calls::{Event, Trigger};
use self::letter::{Kind, Letter};
use self::{calls::Calls, exchange::Exchange, line::Line, matching::Mailbox};
use self::{operations::Operations, regions::Regions};
use super::io::Io;
use super::peers::{PeerId, Peers};
use super::{BURST, Engine};
use crate::wire::Header;

/// The most letters taken from one local peer in one go, so that a fast sender cannot keep us.
const MOST_READ: usize = 32;

#[derive(Default)]
pub(crate) struct Post {
    /// Whether a pass must look here.
    pub(super) busy: bool,
    /// Whether it was ever used, so that letters may come at any time.
    pub(super) in_use: bool,
    /// Whether something has happened that may doom operations.
    unsettled: bool,
    /// Whether the last turn found letters, so that more are likely behind the next.
    flowing: bool,
    pub regions: Regions,
    pub calls: Calls,
    operations: Operations,
    /// By team id. Letters may come before the team exists here.
    mailboxes: HashMap<u64, Mailbox>,
    /// By peer.
    lines: Vec<Line>,
    /// The peers whose lines have something to send or a body under way.
    working: Vec<PeerId>,
    exchanges: Vec<Exchange>,
    /// Who has asked about which team.
    queries: Vec<(PeerId, u64)>,
    /// Counts the messages that have arrived.
    arrivals: u64,
    /// The bytes of all sends that wait in copies of their own.
    buffered: usize,
    /// Where a payload is put together.
    staging: Vec<u8>,
}

impl Post {
    /// Has all operations looked at again at the next pass.
    pub fn unsettle(&mut self) {
        (self.busy, self.unsettled) = (self.in_use, self.in_use);
    }

    /// Acts on a letter. This may run inside a UCX callback, so it only copies and takes notes.
    #[inline]
    pub(super) fn accept(&mut self, peers: &mut Peers, from: PeerId, header: &Header, payload: &[u8]) {
        use Kind::*;
        let Some(letter) = Letter::decode(header) else { return };
        (self.busy, self.in_use) = (true, true);
        match letter.kind {
            Tagged | Signal | Active => self.arrive(peers, from, &letter, payload),
            Pull | Skip | Decline => self.hear_of_body(from, &letter),
            Piece | Put | PutAndAnswer | Get | Atomic | Flush => self.serve_access(from, &letter, payload),
            Answer => self.take_answer(from, &letter, payload),
            Query => self.queries.push((from, letter.team)),
            Absent => {
                self.mailboxes.entry(letter.team).or_default().absent.insert(from, letter.index == 1);
                self.unsettled = true;
            }
        }
    }

    /// Acts on the letters that were set aside by code that waited for something else.
    #[inline(always)]
    fn read_letters(&mut self, peers: &mut Peers) -> bool {
        let any = !peers.letters.is_empty();
        while let Some((from, header, payload)) = peers.letters.pop_front() {
            self.accept(peers, from, &header, &payload);
            peers.spare_buffer(payload);
        }
        any
    }

    /// Takes letters straight from a local peer's queue. It stops when one has ended an operation, since the next
    /// is likely to be asked for soon, and then need not be copied aside. A lone one for a handler stops it too.
    #[inline(always)]
    fn read_queue(&mut self, io: &mut Io, from: PeerId, link: LinkId) -> bool {
        let Some(shm) = io.shm.as_mut().filter(|shm| shm.has_sent(link)) else { return false };
        let (mut count, calls) = (0, self.calls.len());
        while let Some((header, body)) = shm.peek(link) {
            let header = Header::read(header);
            match body {
                Body::Bytes(payload) if header.is_letter() => {
                    self.accept(&mut io.peers, from, &header, payload)
                }
                Body::Bytes(payload) if !header.is_data() => io.peers.hear(from, &header, payload),
                _ => {
                    io.obstruct(from);
                    break;
                }
            }
            shm.pop(link);
            count += 1;
            if count == MOST_READ || self.operations.has_news() || !self.flowing && self.calls.len() > calls {
                break;
            }
        }
        count > 0
    }
}

impl Engine {
    /// Gives the post a turn. Returns whether anything happened.
    #[inline(never)]
    pub(super) fn serve(&mut self) -> bool {
        let Self { post, io, .. } = self;
        let mut moved = post.read_letters(&mut io.peers);
        for index in 0..io.local.len() {
            let (peer, link) = io.local[index];
            moved |= post.read_queue(io, peer, link);
        }
        post.flowing = moved;
        if !post.exchanges.is_empty() {
            moved |= self.advance_exchanges();
        }
        if !self.post.queries.is_empty() {
            self.answer_queries();
        }
        if !self.post.working.is_empty() {
            moved |= self.post.work(&mut self.io);
        }
        if self.post.unsettled {
            self.judge(None);
        }
        self.conclude() | moved
    }

    /// Ends the operations whose parts have ended, and sees that handlers run. Returns whether any ended.
    #[inline(always)]
    fn conclude(&mut self) -> bool {
        let ended = self.post.operations.has_news() && self.end_operations();
        let post = &mut self.post;
        post.calls.alert(&mut self.deferred);
        post.busy = post.operations.running > 0 || !post.working.is_empty() || post.unsettled;
        ended
    }

    /// Takes in what has come for the post, and gives the tasks a turn.
    pub fn look(&mut self) -> bool {
        self.post.busy = true;
        (self.tasks.remote == 0 && self.poll_network()) | self.pass()
    }

    /// The same, and again for a moment while that is cheap and finds nothing.
    pub fn look_for_calls(&mut self) -> bool {
        let looks = if self.crowded || self.io.ucp.is_some() { 1 } else { BURST };
        (0..looks).any(|_| self.look() || self.post.calls.len() > 0)
    }

    /// Whether no operation of any kind runs. While closing, this ends those that nothing can complete.
    pub fn is_idle(&mut self) -> bool {
        if self.post.in_use {
            self.judge(None);
            self.conclude();
        }
        self.tasks.active.is_empty() && self.post.operations.running == 0
    }
}

/// Whether a member of a team is this rank.
#[inline(always)]
fn is_self(peers: &Peers, peer: PeerId) -> bool {
    peer == peers.myself
}
