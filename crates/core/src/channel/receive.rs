//! The receive state machine: one message is consumed piece by piece, straight out of the transport if possible.

use allhands_transport::{Link, Payload, Progress, ReadError, Rts, Transfer};

use super::unexpected::Item;
use super::{Channel, Envelope, Fault, LONGEST_RENDEZVOUS, PeerId, Step};
use crate::buffer::{RawBufMut, Scratch};
use crate::fabric::{Fabric, Mapped, Route};
use crate::fail_points;
use crate::wire::{Control, Header};

/// What becomes of a message's bytes.
pub(crate) trait Consumer {
    /// The buffer, if they are only copied, so that a transport may write them itself.
    fn destination(&self) -> Option<RawBufMut>;

    /// How many bytes of a local rendezvous to read before they are consumed.
    fn read_size(&self) -> usize;

    /// Takes the bytes from `offset` on.
    fn consume(&self, offset: usize, piece: &[u8]) -> Step<()>;

    /// Whether it should get a message in a shared buffer through `consume_racy` rather than at its destination.
    fn wants_racy(&self) -> bool {
        false
    }

    /// Takes `len` bytes of a message from `offset` on, while their sender may overwrite them. False if it cannot.
    fn consume_racy(&self, _message: Mapped, _offset: usize, _len: usize) -> bool {
        false
    }
}

impl Consumer for RawBufMut {
    fn destination(&self) -> Option<RawBufMut> {
        Some(*self)
    }

    fn read_size(&self) -> usize {
        self.len()
    }

    #[inline(always)]
    fn consume(&self, offset: usize, piece: &[u8]) -> Step<()> {
        self.write(offset, piece);
        Ok(())
    }
}

/// A piece that a transport wants to read straight into its receive's buffer, or has read there.
pub(crate) struct DirectPiece {
    pub from: PeerId,
    pub header: Header,
    pub len: usize,
    pub is_written: bool,
}

enum State {
    /// It waits for a piece or an RTS.
    Posted,
    /// A transport writes the next `len` bytes: to their destination, or else to `staging`.
    Rendezvous {
        transfer: Transfer,
        len: usize,
        staging: Option<Scratch>,
    },
    /// It reads from a local sender in parts, and consumes each.
    Reading(Link, Rts),
    /// The message was withdrawn or belongs to another call. The receive waits until its team is revoked.
    Void,
    Complete,
}

pub(crate) struct Receive {
    pub from: Envelope,
    len: usize,
    pub done: usize,
    state: State,
    /// The peer's count of unexpected messages when we last looked there.
    searched: u64,
}

impl Receive {
    /// Every later call gets the same consumer, which is in use until `advance` or `stop` returns true.
    #[inline(always)]
    pub fn new(from: Envelope, len: usize) -> Self {
        Self { from, len, done: 0, state: State::Posted, searched: 0 }
    }

    /// Whether a transport has the message, and must be polled.
    pub fn is_rendezvous(&self) -> bool {
        matches!(self.state, State::Rendezvous { .. } | State::Reading(..))
    }

    /// Takes what has come. True once the message is whole.
    #[inline(always)]
    pub fn advance(
        &mut self,
        channel: &mut Channel,
        fabric: &mut Fabric,
        consumer: &impl Consumer,
    ) -> Step<bool> {
        if matches!(self.state, State::Posted) {
            let peer = &channel[self.from.peer];
            let is_news = std::mem::replace(&mut self.searched, peer.arrivals) != peer.arrivals;
            let route = peer.route;
            if is_news && peer.unexpected | peer.credit_requests != 0 {
                self.take_unexpected(channel, fabric, consumer)?;
            }
            match route {
                Route::Local(link) => self.take_in_place(channel, fabric, link, consumer)?,
                Route::Network(link) if matches!(self.state, State::Posted) => fabric.expect(link),
                _ => {}
            }
        }
        match self.state {
            State::Complete => Ok(true),
            State::Posted | State::Void if channel[self.from.peer].gone.is_some() => {
                Fault::Gone { rank: self.from.rank }.raise()
            }
            State::Posted | State::Void => Ok(false),
            State::Rendezvous { .. } | State::Reading(..) => {
                self.advance_rendezvous(channel, fabric, consumer)
            }
        }
    }

    /// Takes pieces from the head of a local peer's queue, as long as they are this message's.
    #[inline(always)]
    fn take_in_place(
        &mut self,
        channel: &mut Channel,
        fabric: &mut Fabric,
        link: Link,
        consumer: &impl Consumer,
    ) -> Step<()> {
        while matches!(self.state, State::Posted)
            && let Some((header, payload)) = fabric.peek(link)
        {
            match payload {
                _ if !self.is_next(&Header::read(header), payload) => {
                    match channel.take_credit(fabric, self.from.peer) {
                        true => continue,
                        false => break,
                    }
                }
                Payload::Eager(piece) => {
                    self.consume(consumer, piece)?;
                    channel.consumed(self.from.peer, piece.len());
                    fabric.pop(link);
                }
                Payload::Rendezvous(rts) => {
                    fabric.pop(link);
                    self.start_rendezvous(channel, fabric, rts, consumer)?;
                }
            }
            channel.moved = true;
        }
        Ok(())
    }

    fn take_unexpected(
        &mut self,
        channel: &mut Channel,
        fabric: &mut Fabric,
        consumer: &impl Consumer,
    ) -> Step<()> {
        let Envelope { rank, peer, key, signature } = self.from;
        while matches!(self.state, State::Posted)
            && let Some((header, item)) = channel.pop_unexpected(peer, key)
        {
            channel.moved = true;
            match item {
                Item::CreditRequest => channel.send_control(peer, Control::CreditGrant(key)),
                Item::Eager(piece) if self.is_next(&header, Payload::Eager(&piece)) => {
                    let consumed = self.consume(consumer, &piece);
                    channel.recycle(peer, piece);
                    consumed?;
                }
                Item::Rendezvous(rts) if self.is_next(&header, Payload::Rendezvous(rts)) => {
                    self.start_rendezvous(channel, fabric, rts, consumer)?;
                }
                item => {
                    channel.drop_item(peer, item);
                    self.state = State::Void;
                    if header.signature == signature {
                        return Fault::Length { rank, sent: self.done + header.value(), expected: self.len }
                            .raise();
                    }
                    channel.strays.push((peer, key));
                }
            }
        }
        Ok(())
    }

    /// Whether this is the piece that we wait for, from the same call, and it fits.
    #[inline(always)]
    fn is_next(&self, header: &Header, payload: Payload) -> bool {
        match payload {
            Payload::Eager(piece) => self.is_next_piece(header, piece.len()),
            Payload::Rendezvous(rts) => {
                self.is_next_piece(header, rts.len) && (rts.len == self.len || self.len > LONGEST_RENDEZVOUS)
            }
        }
    }

    #[inline(always)]
    fn is_next_piece(&self, header: &Header, len: usize) -> bool {
        let remaining = self.len - self.done;
        ({ header.key } == self.from.key)
            && header.is_data()
            && header.signature == self.from.signature
            && header.value() == remaining
            && len <= remaining
    }

    /// Whether a piece that a transport is reading is the next, and no unexpected one could come before it.
    #[inline]
    fn accepts(&self, channel: &Channel, from: PeerId, header: &Header, len: usize) -> bool {
        self.from.peer == from
            && matches!(self.state, State::Posted)
            && (channel[from].unexpected == 0 || self.searched == channel[from].arrivals)
            && self.is_next_piece(header, len)
    }

    /// Takes such a piece, which lies in the transport's memory.
    #[inline]
    pub fn deliver(
        &mut self,
        channel: &mut Channel,
        from: PeerId,
        header: &Header,
        piece: &[u8],
        consumer: &impl Consumer,
    ) -> bool {
        let taken = self.accepts(channel, from, header, piece.len()) && self.consume(consumer, piece).is_ok();
        if taken {
            channel.consumed(from, piece.len());
        }
        taken
    }

    /// Where in `into` the transport may write such a piece itself. Once it has, the piece counts as taken.
    #[inline]
    pub fn place(&mut self, channel: &Channel, piece: &DirectPiece, into: RawBufMut) -> Option<RawBufMut> {
        let place = self
            .accepts(channel, piece.from, &piece.header, piece.len)
            .then(|| into.slice(self.done, piece.len))?;
        if piece.is_written {
            self.count(piece.len);
        }
        Some(place)
    }

    #[inline(always)]
    fn consume(&mut self, consumer: &impl Consumer, piece: &[u8]) -> Step<()> {
        consumer.consume(self.done, piece)?;
        self.count(piece.len());
        Ok(())
    }

    #[inline(always)]
    fn count(&mut self, len: usize) {
        self.done += len;
        fail_points::reach("piece taken");
        if self.done == self.len {
            self.state = State::Complete;
        }
    }

    fn start_rendezvous(
        &mut self,
        channel: &mut Channel,
        fabric: &mut Fabric,
        rts: Rts,
        consumer: &impl Consumer,
    ) -> Step<()> {
        let (route, mut staging) = (channel[self.from.peer].route, None);
        let is_mapped = |link| consumer.wants_racy() && fabric.map(link, &rts).is_some();
        let destination = consumer.destination().filter(|_| !route.local().is_some_and(is_mapped));
        let into = match (destination, route.local()) {
            (Some(into), _) => into.skip(self.done),
            (None, Some(link)) => {
                self.state = State::Reading(link, rts);
                return Ok(());
            }
            (None, None) => staging
                .insert(channel.take_scratch(rts.len).inspect_err(|_| fabric.decline(route, rts))?)
                .raw(),
        };
        let transfer = fabric.receive_rendezvous(route, rts, into);
        self.state =
            transfer.map_or(State::Void, |transfer| State::Rendezvous { transfer, len: rts.len, staging });
        Ok(())
    }

    fn advance_rendezvous(
        &mut self,
        channel: &mut Channel,
        fabric: &mut Fabric,
        consumer: &impl Consumer,
    ) -> Step<bool> {
        fail_points::reach("rendezvous received");
        let (peer, rank) = (&channel[self.from.peer], self.from.rank);
        let (is_local, is_gone) = (!peer.route.is_network(), peer.gone.is_some());
        let progress = match self.state {
            State::Rendezvous { transfer, .. } => fabric.test(peer.route, transfer),
            State::Reading(link, rts) => self.read_part(channel, fabric, link, rts, consumer)?,
            _ => Progress::Waiting,
        };
        channel.moved |= progress != Progress::Waiting;
        match progress {
            // A network ends its transfers by itself.
            Progress::Waiting if is_local && is_gone => return Fault::Gone { rank }.raise(),
            Progress::Waiting | Progress::Advanced => {}
            Progress::Done => {
                let State::Rendezvous { len, staging, .. } =
                    std::mem::replace(&mut self.state, State::Complete)
                else {
                    return Ok(true);
                };
                if let Some(mut staging) = staging {
                    consumer.consume(self.done, &staging.as_mut_slice()[..len])?;
                    channel.return_scratch(staging);
                }
                if self.done + len == self.len {
                    return Ok(true);
                }
                (self.done, self.state, self.searched) = (self.done + len, State::Posted, 0);
            }
            Progress::UseEager => (self.state, self.searched) = (State::Posted, 0),
            Progress::Withdrawn => self.state = State::Void,
            Progress::Failed(cause) => {
                self.state = State::Void;
                return if is_local {
                    Fault::Unreadable { rank, cause }
                } else {
                    Fault::Broken { rank, cause }
                }
                .raise();
            }
        }
        Ok(false)
    }

    /// The sender may change the bytes as soon as it has cancelled the send. So unless the consumer tolerates that,
    /// they are copied first. Either way the read then checks that the send is still open.
    fn read_part(
        &mut self,
        channel: &mut Channel,
        fabric: &mut Fabric,
        link: Link,
        rts: Rts,
        consumer: &impl Consumer,
    ) -> Step<Progress> {
        let len = consumer.read_size().min(self.len - self.done);
        let is_consumed = fabric.map(link, &rts).is_some_and(|it| consumer.consume_racy(it, self.done, len));
        let copied = if is_consumed { 0 } else { len };
        if channel.bounce.reserve(copied).is_none() {
            return Fault::NoMemory { bytes: len }.raise();
        }
        let part = &mut channel.bounce.as_mut_slice()[..copied];
        match fabric.read(link, &rts, self.done, part) {
            Ok(()) if is_consumed => self.count(len),
            Ok(()) => self.consume(consumer, part)?,
            Err(ReadError::Withdrawn) => return Ok(Progress::Withdrawn),
            // Nothing has been reduced yet, so the sender may start over.
            Err(ReadError::Denied(_)) if self.done == 0 && !is_consumed => {
                fabric.finish(link, rts, false);
                return Ok(Progress::UseEager);
            }
            Err(ReadError::Denied(cause)) => return Ok(Progress::Failed(cause.to_string())),
        }
        if self.done < self.len {
            return Ok(Progress::Advanced);
        }
        fabric.finish(link, rts, true);
        Ok(Progress::Done)
    }

    /// Gives up. True once nothing can write to the destination; until then, call it again.
    pub fn stop(&mut self, channel: &Channel, fabric: &mut Fabric) -> bool {
        if let State::Rendezvous { transfer, .. } = self.state
            && !fabric.cancel(channel[self.from.peer].route, transfer)
        {
            return false;
        }
        self.state = State::Void;
        true
    }
}
