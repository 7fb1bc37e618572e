//! Active messages and departures wait here for the application's handlers, which run outside the engine.

use std::any::Any;
use std::collections::VecDeque;
use std::sync::Arc;
use std::task::Waker;

use allhands_algorithms::Rank;
use allhands_transport::{Link, Payload};

use super::PointToPoint;
use super::receive::{Arrival, Message};
use crate::base::Base;
use crate::buffer::Owned;
use crate::channel::PeerId;
use crate::fabric::Fabric;
use crate::parts::Awaits;
use crate::requests::{Deferred, RequestId, Requests};
use crate::teams::TeamSlot;
use crate::transfer::Summary;
use crate::wire::{Header, Kind, Packet};
use crate::{Error, Map, Result, Set};

/// The runtime's closure, which the engine only hands back.
pub(crate) type Closure = Arc<dyn Any + Send + Sync>;

/// What a handler is for.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) enum Trigger {
    Message(u32),
    /// A number tells the team's several such handlers apart.
    Departure(u64),
}

/// What a handler is to be told.
pub(crate) enum Event {
    /// What came in the packet is in the caller's buffer. The data of a long message has come once `fetch` has
    /// ended, and is then in [`Handlers::take_fetched`].
    Message {
        arrival: Arrival,
        fetch: Option<RequestId>,
    },
    /// There is no memory for a long message.
    Lost,
    Departure {
        rank: usize,
        crashed: bool,
    },
}

enum Due {
    Message(Message),
    Departure(u64, Trigger, Event),
}

struct Installed {
    closure: Closure,
    slot: TeamSlot,
    /// The ranks whose departure it has been told.
    told: Set<Rank>,
}

#[derive(Default)]
pub(crate) struct Handlers {
    installed: Map<(u64, Trigger), Installed>,
    due: VecDeque<Due>,
    /// Where the one long message that is being fetched goes.
    fetched: Owned,
    /// Wakes the thread that runs handlers, while there is one.
    pub runner: Option<Waker>,
    /// Whether a thread will look at the queue without being woken.
    pub attended: bool,
}

impl Arrival {
    #[inline(always)]
    fn handler(&self) -> (u64, Trigger) {
        (self.team, Trigger::Message(self.status.tag as u32))
    }
}

impl Handlers {
    /// How many calls are due.
    #[inline(always)]
    pub fn due(&self) -> usize {
        self.due.len()
    }

    pub fn exist(&self) -> bool {
        !self.installed.is_empty()
    }

    /// Wakes the runner if calls are due and no thread is about to run them.
    #[inline(always)]
    pub fn alert(&mut self, requests: &mut Requests) {
        if !self.due.is_empty()
            && !self.attended
            && let Some(runner) = &self.runner
        {
            self.attended = true;
            requests.deferred.push(Deferred::Wake(runner.clone()));
        }
    }

    pub fn take_fetched(&mut self) -> Vec<u8> {
        std::mem::take(&mut self.fetched).into_vec()
    }

    /// Queues a call for each rank that has gone since the last look.
    pub(super) fn queue_departures(&mut self, base: &Base) {
        for (&(team, trigger), handler) in &mut self.installed {
            let Trigger::Departure(_) = trigger else { continue };
            for (rank, &peer) in base.teams[handler.slot].members.iter().enumerate() {
                if let Some(gone) = base.channel[peer].gone()
                    && handler.told.insert(rank as Rank)
                {
                    self.due.push_back(Due::Departure(
                        team,
                        trigger,
                        Event::Departure { rank, crashed: gone.crashed },
                    ));
                }
            }
        }
    }
}

impl PointToPoint {
    /// Queues a message for its handler, `first` or last, or keeps it until there is one.
    #[inline]
    pub(super) fn queue_active(&mut self, base: &mut Base, message: Message, first: bool) {
        let arrival = message.arrival;
        if self.handlers.installed.contains_key(&arrival.handler()) {
            return self
                .handlers
                .due
                .insert(if first { 0 } else { self.handlers.due.len() }, Due::Message(message));
        }
        match self.queues(base, arrival.team).filter(|queues| !queues.is_shut) {
            Some(queues) => _ = queues.unhandled.insert((arrival.status.tag, arrival.sequence), message),
            None => self.discard(base, message),
        }
    }

    /// The team stays until the handler is removed.
    pub fn add_handler(
        &mut self,
        base: &mut Base,
        slot: TeamSlot,
        trigger: Trigger,
        closure: Closure,
    ) -> Result<()> {
        let team = base.teams[slot].id;
        match trigger {
            Trigger::Message(id) => {
                base.admit(slot, || Summary::named("on_message"))?;
                if self.handlers.installed.contains_key(&(team, trigger)) {
                    return Err(Error::invalid(format!(
                        "the team has a handler with id {id} already; drop that first"
                    )));
                }
                let unhandled = &mut self.teams.entry(team).or_default().unhandled;
                while let Some((&key, _)) = unhandled.range((id.into(), 0)..=(id.into(), u64::MAX)).next() {
                    self.handlers.due.extend(unhandled.remove(&key).map(Due::Message));
                }
            }
            Trigger::Departure(_) if base.closing => base.admit(slot, || Summary::named("on_departure"))?,
            Trigger::Departure(_) => {}
        }
        base.teams.hold(slot);
        self.handlers.installed.insert((team, trigger), Installed { closure, slot, told: Set::default() });
        if matches!(trigger, Trigger::Departure(_)) {
            self.handlers.queue_departures(base);
        }
        Ok(())
    }

    /// Its messages wait for the next handler with that id.
    pub fn remove_handler(&mut self, base: &mut Base, team: u64, trigger: Trigger) {
        let Some(Installed { slot, .. }) = self.handlers.installed.remove(&(team, trigger)) else { return };
        for due in std::mem::take(&mut self.handlers.due) {
            match due {
                Due::Message(message) => self.queue_active(base, message, false),
                other => self.handlers.due.push_back(other),
            }
        }
        base.requests
            .deferred
            .extend(self.handlers.runner.clone().filter(|_| !self.handlers.exist()).map(Deferred::Wake));
        base.teams.release(slot);
    }

    /// Drops the messages that wait for their handlers. A sender may wait for that, and a handler for the close.
    pub(super) fn discard_due(&mut self, base: &mut Base) {
        for due in std::mem::take(&mut self.handlers.due) {
            match due {
                Due::Message(message) => self.discard(base, message),
                departure => self.handlers.due.push_back(departure),
            }
        }
    }

    /// The next call of a handler. Only one thread at a time may run handlers. `spare` is memory for a long message.
    pub fn next_call(
        &mut self,
        base: &mut Base,
        packet: &mut Vec<u8>,
        spare: &mut Vec<u8>,
    ) -> Option<(Closure, Event)> {
        loop {
            let message = match self.handlers.due.pop_front()? {
                Due::Message(message) => message,
                Due::Departure(team, trigger, event) => match self.handlers.installed.get(&(team, trigger)) {
                    Some(handler) => return Some((Arc::clone(&handler.closure), event)),
                    None => continue,
                },
            };
            let handler = self.handlers.installed.get(&message.arrival.handler());
            let Some(handler) = handler.filter(|it| !base.teams[it.slot].is_revoked() && !base.closing)
            else {
                self.discard(base, message);
                continue;
            };
            let (closure, slot, Message { arrival, long, .. }) =
                (Arc::clone(&handler.closure), handler.slot, &message);
            let (arrival, long) = (*arrival, *long);
            if message.credited {
                message.bytes.clone_into(packet);
                message.release(base);
            } else {
                *packet = message.bytes;
            }
            let Some(rts) = long else { return Some((closure, Event::Message { arrival, fetch: None })) };
            self.handlers.fetched = Owned::new(std::mem::take(spare));
            let Some(into) = self.handlers.fetched.resize(arrival.status.bytes) else {
                self.refuse_long(base, arrival.from, rts, Kind::Skip);
                return Some((closure, Event::Lost));
            };
            let whole = base.open_parts(slot, Summary::named("active message"), base.teams[slot].timeout);
            self.open(whole.request, true);
            self.receive_long(
                arrival.from,
                base.parts.fork(whole, Awaits::Rank(arrival.status.source as Rank)),
                rts,
                into,
            );
            base.parts.end(whole, Ok(()));
            return Some((closure, Event::Message { arrival, fetch: Some(whole.request) }));
        }
    }

    /// The call for a local peer's next message, if that is a short active one that can be handled now. This takes it
    /// straight into `packet`, so no other call may be due.
    #[inline]
    pub fn call_at_once(
        &mut self,
        base: &mut Base,
        fabric: &mut Fabric,
        (from, link): (PeerId, Link),
        packet: &mut Vec<u8>,
    ) -> Option<(Closure, Event)> {
        let (header, Payload::Eager(payload)) = fabric.peek(link)? else { return None };
        let decoded =
            Packet::decode(&Header::read(header)).filter(|it| it.kind == Kind::Active && !it.long)?;
        let arrival = self.arrival(from, &decoded, payload.len());
        let handler = self.handlers.installed.get(&arrival.handler());
        let closure = Arc::clone(&handler.filter(|it| !base.teams[it.slot].is_revoked())?.closure);
        payload.clone_into(packet);
        base.channel.consumed(from, payload.len());
        fabric.pop(link);
        Some((closure, Event::Message { arrival, fetch: None }))
    }

    /// Takes back a whole message whose handler was removed before it could run. It stays ahead of later ones.
    pub fn return_call(&mut self, base: &mut Base, arrival: Arrival, bytes: Vec<u8>) {
        self.queue_active(base, Message { arrival, bytes, long: None, credited: false }, true);
    }
}
