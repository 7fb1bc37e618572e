//! What waits to be handed to the application's handlers, which run outside the engine.

use std::collections::VecDeque;
use std::sync::Arc;
use std::task::Waker;

use allhands_algorithms::Rank;
use hashbrown::{HashMap, HashSet};

use super::letter::Kind;
use super::matching::{Arrival, Envelope, Posted};
use crate::engine::{Deferred, Engine, Notify, TeamSlot, Ticket};
use crate::handlers::{Buffers, Closure};
use crate::transfer::{Incoming, Landing, Summary};
use crate::{Error, Result};

/// What a handler is for.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) enum Trigger {
    Message(u32),
    /// A number tells the team's several such handlers apart.
    Departure(u64),
}

/// What a handler is to be told.
pub(crate) enum Event {
    /// The header is the first `split` bytes of the head and the body. The latter has come once the ticket ends.
    Message {
        split: usize,
        body: Option<Ticket>,
        envelope: Envelope,
    },
    Departure {
        rank: usize,
        crashed: bool,
    },
}

enum Due {
    Message(Arrival),
    Departure(u64, Trigger, Event),
}

struct Registration {
    closure: Arc<Closure>,
    slot: TeamSlot,
    /// The ranks whose departure it has been told.
    told: HashSet<Rank>,
}

#[derive(Default)]
pub(crate) struct Calls {
    handlers: HashMap<(u64, Trigger), Registration>,
    due: VecDeque<Due>,
    /// Wakes the thread that runs handlers, while there is one.
    pub runner: Option<Waker>,
    /// Whether a thread will look at the queue without being woken.
    pub attended: bool,
}

impl Calls {
    #[inline(always)]
    pub fn len(&self) -> usize {
        self.due.len()
    }

    pub fn has_handlers(&self) -> bool {
        !self.handlers.is_empty()
    }

    /// Takes a message if it is for a handler that exists.
    #[inline(always)]
    pub(super) fn offer(&mut self, arrival: Arrival) -> Option<Arrival> {
        if arrival.envelope.kind != Kind::Active || !self.handlers.contains_key(&arrival.handler()) {
            return Some(arrival);
        }
        self.due.push_back(Due::Message(arrival));
        None
    }

    /// Wakes the runner if there is work that nobody attends to.
    #[inline(always)]
    pub(in crate::engine) fn alert(&mut self, deferred: &mut Deferred) {
        if !self.due.is_empty()
            && !self.attended
            && let Some(runner) = &self.runner
        {
            self.attended = true;
            deferred.push(Notify::Wake(runner.clone()));
        }
    }
}

impl Arrival {
    #[inline(always)]
    fn handler(&self) -> (u64, Trigger) {
        (self.envelope.team, Trigger::Message(self.envelope.status.tag as u32))
    }
}

impl Engine {
    /// The team stays until the handler is removed.
    pub fn add_handler(&mut self, slot: TeamSlot, trigger: Trigger, closure: &Arc<Closure>) -> Result<()> {
        let team = self.teams[slot].id;
        if let Trigger::Message(id) = trigger {
            self.admit(slot, || Summary::named("on_message"))?;
            if self.post.calls.handlers.contains_key(&(team, trigger)) {
                return Err(Error::invalid(format!(
                    "the team has a handler with id {id} already; drop that first"
                )));
            }
        } else if self.closing {
            return Err(self.refusal(slot, Summary::named("on_departure")));
        }
        self.teams[slot].running += 1;
        let post = &mut self.post;
        post.in_use = true;
        let registration = Registration { closure: Arc::clone(closure), slot, told: HashSet::new() };
        post.calls.handlers.insert((team, trigger), registration);
        let mailbox = post.mailboxes.entry(team).or_default();
        mailbox.arrived = mailbox.arrived.drain(..).filter_map(|arrival| post.calls.offer(arrival)).collect();
        if matches!(trigger, Trigger::Departure(_)) {
            self.query_members(slot);
            self.post.unsettle();
        }
        self.serve();
        Ok(())
    }

    /// Its messages wait for the next handler with that id.
    pub fn remove_handler(&mut self, team: u64, trigger: Trigger) {
        let post = &mut self.post;
        let Some(Registration { slot, .. }) = post.calls.handlers.remove(&(team, trigger)) else { return };
        for due in std::mem::take(&mut post.calls.due) {
            match due {
                Due::Message(arrival) if arrival.handler() == (team, trigger) => {
                    post.mailboxes.entry(team).or_default().insert(arrival);
                }
                other => post.calls.due.push_back(other),
            }
        }
        if let Some(runner) = post.calls.runner.clone().filter(|_| !post.calls.has_handlers()) {
            self.deferred.push(Notify::Wake(runner));
        }
        self.teams[slot].running -= 1;
        self.teams.retire_if_done(slot);
    }

    /// Queues a call for each rank that has gone since the last look.
    pub(super) fn notice_departures(&mut self) {
        let calls = &mut self.post.calls;
        for (&(team, trigger), handler) in &mut calls.handlers {
            let Trigger::Departure(_) = trigger else { continue };
            for (rank, &peer) in self.teams[handler.slot].members.iter().enumerate() {
                if let Some(gone) = &self.io.peers[peer].gone
                    && handler.told.insert(rank as Rank)
                {
                    let event = Event::Departure { rank, crashed: gone.crashed };
                    calls.due.push_back(Due::Departure(team, trigger, event));
                }
            }
        }
    }

    /// Fails if the team or the context takes no more operations.
    pub fn check_health(&mut self, slot: TeamSlot) -> Result<()> {
        self.admit(slot, || Summary::named("progress"))
    }

    /// Wakes the runner if calls are left, once the thread that attended to them goes away.
    pub fn leave_calls(&mut self) {
        self.post.calls.attended = false;
        self.post.calls.alert(&mut self.deferred);
    }

    /// The next call of a handler.
    ///
    /// # Safety
    /// If the event has a ticket, the buffers are left alone until that has ended.
    pub unsafe fn next_call(&mut self, buffers: &mut Buffers) -> Option<(Arc<Closure>, Event)> {
        loop {
            let arrival = match self.post.calls.due.pop_front()? {
                Due::Message(arrival) => arrival,
                Due::Departure(team, trigger, event) => {
                    match self.post.calls.handlers.get(&(team, trigger)) {
                        Some(handler) => return Some((Arc::clone(&handler.closure), event)),
                        None => continue,
                    }
                }
            };
            let handler = self.post.calls.handlers.get(&arrival.handler());
            let Some(&Registration { ref closure, slot, .. }) =
                handler.filter(|it| self.teams[it.slot].failure.is_none() && !self.closing)
            else {
                self.post.discard(&mut self.io.peers, arrival);
                self.post.busy = true;
                continue;
            };
            let closure = Arc::clone(closure);
            let Arrival { envelope, split, body, .. } = arrival;
            if arrival.credited {
                buffers.head.clear();
                buffers.head.extend_from_slice(&arrival.bytes);
                arrival.release(&mut self.io.peers);
            } else {
                buffers.head = arrival.bytes;
            }
            let body = body.map(|promise| {
                let part = self.open(slot, Summary::named("active message"), None);
                let (into, status) = (Landing::Growing(&raw mut buffers.body), std::ptr::null_mut());
                let incoming = Incoming { from: None, tag: None, into, element: 1, status };
                self.post.fill(
                    self.io.peers.myself,
                    Posted { part, kind: Kind::Active, incoming },
                    envelope,
                    &[],
                    Some(promise),
                );
                self.serve();
                part.ticket
            });
            return Some((closure, Event::Message { envelope, split, body }));
        }
    }

    /// Takes back a whole message whose handler was removed before it could run. It stays ahead of later ones.
    pub fn return_call(&mut self, envelope: Envelope, split: usize, bytes: Vec<u8>) {
        let arrival = Arrival { envelope, bytes, body: None, split, credited: false };
        match self.post.calls.handlers.contains_key(&arrival.handler()) {
            true => self.post.calls.due.push_front(Due::Message(arrival)),
            false => self.post.mailboxes.entry(envelope.team).or_default().insert(arrival),
        }
        self.leave_calls();
    }

    /// Fails a team, if it still exists, because of what one of its handlers did.
    pub fn blame_handler(&mut self, team: u64, what: &str) {
        if let Some(slot) = self.teams.find(team) {
            let rank = self.teams[slot].rank;
            let text = format!("a handler on rank {rank} {what}");
            self.revoke(slot, crate::error::FailureKind::Peer.of(rank, text));
            self.sweep();
        }
    }
}
