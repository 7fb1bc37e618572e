//! The send queue to one peer: packets leave in order, as fast as the transport takes them.

use std::collections::VecDeque;
use std::fmt::Display;
use std::time::{Duration, Instant};

use allhands_algorithms::Rank;

use super::PointToPoint;
use crate::base::Base;
use crate::buffer::{Owned, RawBuf, try_concat};
use crate::channel::{OVERHEAD, PeerId};
use crate::fabric::{Fabric, Route};
use crate::parts::Part;
use crate::requests::Notify;
use crate::teams::TeamSlot;
use crate::transfer::{SendArgs, Summary};
use crate::wire::{Kind, Packet};
use crate::{Error, Result};

/// The most packets sent to one peer in one turn, so that other work gets its own.
const PACKETS_PER_TURN: usize = 32;
/// The longest header of an active message that travels with an RTS. A longer one is copied in front of the data.
const LONGEST_HEADER: usize = 4096;
/// How long a blocking send waits for room in the window while its receiver takes nothing.
const ROOM_WITHIN: Duration = Duration::from_secs(2);

#[derive(Clone, Copy)]
struct Outgoing {
    packet: Packet,
    header: RawBuf<'static>,
    data: RawBuf<'static>,
    /// Whether its data waits for a CTS, which shows that a receive has matched it.
    synchronous: bool,
    /// Whether its data may be in CUDA memory.
    is_staged: bool,
}

impl Outgoing {
    #[inline(always)]
    fn new(base: &Base, slot: TeamSlot, send: &SendArgs) -> Self {
        let (team, header) = (&base.teams[slot], send.header.unwrap_or(RawBuf::EMPTY));
        let kind = if send.header.is_some() { Kind::Active } else { Kind::Tagged };
        let packet = Packet { name: send.tag, value: header.len(), ..Packet::new(kind, team.id, team.rank) };
        Self { packet, header, data: send.data, synchronous: send.synchronous, is_staged: false }
    }

    /// Whether it may go in one packet now.
    #[inline(always)]
    fn is_short(&self, base: &Base, fabric: &mut Fabric, to: PeerId) -> bool {
        let peer = &base.channel[to];
        !(self.synchronous | self.is_staged)
            && peer.credit > 0
            && self.header.len() + self.data.len() <= fabric.max_payload(peer.route)
    }
}

enum Queued {
    /// A packet with no payload.
    Reply(Packet),
    Message(Part, Outgoing),
}

#[derive(Default)]
pub(super) struct SendQueue {
    packets: VecDeque<Queued>,
    /// The bytes of the sends that wait in copies of their own, and since when a send has waited for fewer.
    buffered: usize,
    full_since: Option<Instant>,
}

impl SendQueue {
    #[inline(always)]
    pub fn is_empty(&self) -> bool {
        self.packets.is_empty()
    }
}

/// The receiver of a send that cannot wait for its receive, and so is copied: this rank may be the only one to
/// receive what it sends to itself, and a handler could wait for a peer's handler that does the same.
fn buffered_receiver(base: &Base, slot: TeamSlot, send: &SendArgs) -> Option<PeerId> {
    let peer = *base.teams[slot].members.get(send.to).filter(|_| !send.synchronous)?;
    let from_handler =
        || send.header.is_some() && (base.system.in_handler)() && base.channel[peer].gone().is_none();
    (base.channel[peer].route == Route::Myself || from_handler()).then_some(peer)
}

fn join<'a>(staging: &'a mut Vec<u8>, first: &[u8], second: &[u8]) -> &'a [u8] {
    staging.clear();
    staging.extend_from_slice(first);
    staging.extend_from_slice(second);
    staging
}

impl PointToPoint {
    /// Sends a message in one packet if it is short, nothing is ahead of it, and there is credit and room.
    #[inline(always)]
    pub fn send_at_once(
        &mut self,
        base: &mut Base,
        fabric: &mut Fabric,
        slot: TeamSlot,
        send: &SendArgs,
    ) -> bool {
        let (to, message) = (base.teams[slot].members[send.to], Outgoing::new(base, slot, send));
        base.channel[to].gone().is_none()
            && !base.teams[slot].is_farm_without(to)
            && self.peers.get(to).queue.is_empty()
            && message.is_short(base, fabric, to)
            && self.send_short(base, fabric, to, &message)
    }

    #[inline(always)]
    fn send_short(&mut self, base: &mut Base, fabric: &mut Fabric, to: PeerId, message: &Outgoing) -> bool {
        let (header, data) = (message.header.as_slice(), message.data.as_slice());
        let payload = if header.is_empty() { data } else { join(&mut self.staging, header, data) };
        let sent = base.channel.send_packet(fabric, to, &message.packet, payload);
        if sent {
            base.channel[to].credit -= (payload.len() + OVERHEAD) as isize;
        }
        sent
    }

    /// Adds a send to an operation. If it has to be buffered it becomes an operation of its own, which nobody awaits.
    pub fn send(
        &mut self,
        base: &mut Base,
        slot: TeamSlot,
        whole: Part,
        send: &SendArgs,
        summary: Summary,
    ) -> Result<()> {
        let mut message = Outgoing::new(base, slot, send);
        let window = base.settings.window;
        let buffered_for =
            buffered_receiver(base, slot, send).filter(|&peer| self.peers.get(peer).queue.buffered < window);
        let mut owner = whole;
        if buffered_for.is_some() || message.header.len() > LONGEST_HEADER {
            let len = message.header.len() + message.data.len();
            let failed = |cause: &dyn Display| {
                Error::transport(format!("{} failed: {cause}", base.teams[slot].subject(summary, None)))
            };
            let copy = match &mut self.records[whole.request.index()].staged {
                Some(staged) => {
                    staged.read_send(message.header.as_slice(), message.data).map_err(|it| failed(&it))?
                }
                None => try_concat(&[message.header.as_slice(), message.data.as_slice()]),
            };
            let copy = copy.ok_or_else(|| failed(&format!("there is no memory to copy its {len} bytes")))?;
            if let Some(peer) = buffered_for {
                // A message to this rank itself is as good as delivered, however long it stays unreceived.
                let is_own = base.channel[peer].route == Route::Myself;
                let timeout =
                    base.requests[whole.request].deadline.filter(|_| !is_own).map(|(_, limit)| limit);
                owner = base.open_parts(slot, summary, timeout);
                base.requests[owner.request].logged = is_own;
                base.requests.notify(owner.request, Notify::Drop(None));
                self.open(owner.request, false);
                self.buffered += len + OVERHEAD;
                self.peers.get(peer).queue.buffered += len + OVERHEAD;
            }
            let record = &mut self.records[owner.request.index()];
            (record.copy, record.buffered_for) = (Owned::new(copy), buffered_for);
            (message.header, message.data) = (RawBuf::EMPTY, record.copy.raw().as_const());
        } else if let Some(staged) = &mut self.records[whole.request.index()].staged {
            staged.send_from(message.data);
            message.is_staged = true;
        }
        if let Some((part, peer)) = base.part_for(slot, owner, send.to as Rank) {
            self.peers.activate(peer).queue.packets.push_back(Queued::Message(part, message));
        }
        if buffered_for.is_some() {
            base.parts.end(owner, Ok(()));
        }
        Ok(())
    }

    pub(super) fn release_buffered(&mut self, peer: PeerId, len: usize) {
        let queue = &mut self.peers.get(peer).queue;
        (queue.buffered, queue.full_since) = (queue.buffered - len - OVERHEAD, None);
        self.buffered -= len + OVERHEAD;
    }

    /// Whether a blocking send must wait, because a window of buffered sends waits for its receiver already.
    #[inline(always)]
    pub fn must_wait_for_room(
        &mut self,
        base: &mut Base,
        slot: TeamSlot,
        send: &SendArgs,
        summary: impl FnOnce() -> Summary,
    ) -> Result<bool> {
        if self.buffered < base.settings.window {
            Ok(false)
        } else {
            self.is_window_full(base, slot, send, summary())
        }
    }

    #[cold]
    fn is_window_full(
        &mut self,
        base: &mut Base,
        slot: TeamSlot,
        send: &SendArgs,
        summary: Summary,
    ) -> Result<bool> {
        base.admit(slot, || summary)?;
        let Some(peer) = buffered_receiver(base, slot, send) else { return Ok(false) };
        let (queue, window, now) = (&mut self.peers.get(peer).queue, base.settings.window, base.now());
        let full = queue.buffered >= window;
        if !full || now - *queue.full_since.get_or_insert(now) < ROOM_WITHIN {
            return Ok(full);
        }
        Err(Error::transport(format!(
            "{} failed: copies of earlier sends to that rank fill the window of {window} bytes, and it has received \
             none for {ROOM_WITHIN:?}. Receive them first, start the send without blocking, or raise ALLHANDS_WINDOW",
            base.teams[slot].subject(summary, None),
        )))
    }

    pub(super) fn send_reply(&mut self, to: PeerId, packet: Packet) {
        self.peers.activate(to).queue.packets.push_back(Queued::Reply(packet));
    }

    /// Returns whether any packet left.
    pub(super) fn send_queued(&mut self, base: &mut Base, fabric: &mut Fabric, to: PeerId) -> bool {
        if base.channel[to].is_silent() {
            self.fail_queued(base, to);
        }
        for count in 0..PACKETS_PER_TURN {
            let state = self.peers.get(to);
            let sent = match state.queue.packets.front() {
                None => false,
                Some(Queued::Reply(packet)) => base.channel.send_packet(fabric, to, packet, &[]),
                Some(&Queued::Message(part, message)) if message.is_short(base, fabric, to) => self
                    .send_short(base, fabric, to, &message)
                    .then(|| base.parts.end(part, Ok(())))
                    .is_some(),
                Some(&Queued::Message(part, message)) => {
                    let rts = state.long.next_rts(&base.channel[to], message.data.len(), message.synchronous);
                    let Some(rts) = rts else { return count > 0 };
                    let payload =
                        join(&mut self.staging, bytemuck::bytes_of(&rts), message.header.as_slice());
                    let sent = base.channel.send_packet(
                        fabric,
                        to,
                        &Packet { long: true, ..message.packet },
                        payload,
                    );
                    sent.then(|| self.peers.get(to).long.rts_sent(to, part, rts, message.data)).is_some()
                }
            };
            if !sent {
                return count > 0;
            }
            self.peers.get(to).queue.packets.pop_front();
        }
        true
    }

    pub(super) fn fail_queued(&mut self, base: &mut Base, peer: PeerId) {
        self.peers.get(peer).queue.packets.retain(|queued| match *queued {
            Queued::Reply(_) => !base.channel[peer].is_silent(),
            Queued::Message(part, _) => {
                base.obstacle(part, peer, false).map(|cause| base.parts.end(part, Err(cause))).is_none()
            }
        });
    }
}
