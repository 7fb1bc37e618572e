//! Messages whose buffers may be in CUDA memory.
//!
//! Such a send is always a long message. Its RTS leaves at once, which keeps the order of messages, and its data once
//! the caller's stream is ready. Such a receive matches like any other, and takes its data once its stream is ready.

use allhands_cuda as cuda;

use super::{PointToPoint, Record};
use crate::base::Base;
use crate::buffer::{RawBuf, RawBufMut, try_concat};
use crate::channel::{Channel, Consumer, Envelope, Fault, LastPiece, Receive, Send, Step};
use crate::fabric::Fabric;
use crate::parts::{Cause, Part};
use crate::requests::RequestId;
use crate::staging::{Inbound, Outbound, Place, Staging};

pub(super) struct Staged {
    outbound: Option<Outbound>,
    /// It stays when the operation has ended, since a request that is dropped gives its message back.
    inbound: Option<Inbound>,
    /// A message that came in its packet, until the stream is ready.
    short: Option<Vec<u8>>,
    staging: Staging,
}

impl Staged {
    /// The bytes of a send are to leave from where they are.
    pub fn send_from(&mut self, data: RawBuf<'static>) {
        self.outbound = Some(Outbound::new(Place::new(data, self.staging.devices[0]), Place::LARGEST_CHUNK));
    }

    /// They are to be copied instead, behind their header. This waits for the stream.
    pub fn read_send(&mut self, header: &[u8], data: RawBuf<'static>) -> cuda::Result<Option<Vec<u8>>> {
        self.staging.wait()?;
        Place::new(data, self.staging.devices[0]).read_after(header)
    }

    /// A message has matched the receive. `short` is all of it, unless it is long.
    pub fn receive_into(&mut self, place: RawBufMut, short: Option<&[u8]>) -> Result<(), Cause> {
        self.short = short.map(|it| try_concat(&[it]).ok_or(Cause::NoMemory(it.len()))).transpose()?;
        self.inbound = Some(Inbound::new(place, self.staging.devices[1], Place::LARGEST_CHUNK));
        Ok(())
    }

    /// Frees its chunks, now that its parts have ended.
    pub fn release(&mut self) {
        (self.outbound, self.short) = (None, None);
        self.inbound.iter_mut().for_each(Inbound::release);
    }

    /// Whether the stream is ready. That may take any time, and the peer's death should not have to wait for it.
    fn is_ready(&mut self, other_end: Envelope, channel: &mut Channel) -> Step<bool> {
        let is_ready = self.staging.is_ready(channel)?;
        let has_failed = !is_ready && channel[other_end.peer].has_crashed();
        if has_failed { Fault::Gone { rank: other_end.rank }.raise() } else { Ok(is_ready) }
    }

    /// Writes a short message. True once it is in the buffer.
    fn write_short(&mut self, channel: &mut Channel) -> Step<bool> {
        let Some(inbound) = &mut self.inbound else { return Ok(true) };
        if !self.staging.is_ready(channel)? {
            return Ok(false);
        }
        self.short.take().map_or(Ok(()), |bytes| inbound.consume(0, &bytes))?;
        inbound.is_in_buffer(channel)
    }
}

impl Record {
    /// Whether its message is received by way of [`Inbound`], so that no transport may deliver it.
    #[inline(always)]
    pub(super) fn stages_receive(&self) -> bool {
        self.staged.as_ref().is_some_and(|it| it.inbound.is_some())
    }

    /// A host copy of the message that it has received so. `None` if that cannot be made.
    #[cold]
    pub(super) fn read_received(&self) -> Option<Vec<u8>> {
        self.staged.as_ref()?.inbound.as_ref()?.place().read_after(&[]).ok()?
    }

    /// As [`Send::advance`], for its long message.
    #[inline(always)]
    pub(super) fn advance_send(
        &mut self,
        send: &mut Send,
        channel: &mut Channel,
        fabric: &mut Fabric,
    ) -> Step<bool> {
        match &mut self.staged {
            Some(staged) if staged.outbound.is_some() => Ok(staged.is_ready(send.to, channel)?
                && staged.outbound.as_mut().map_or(Ok(true), |it| it.advance(send, channel, fabric))?),
            _ => send.advance(channel, fabric, &mut LastPiece::default()),
        }
    }

    /// As [`Receive::advance`], for its long message.
    #[inline(always)]
    pub(super) fn advance_receive(
        &mut self,
        (receive, into): &mut (Receive, RawBufMut),
        channel: &mut Channel,
        fabric: &mut Fabric,
    ) -> Step<bool> {
        match &mut self.staged {
            Some(staged) if staged.inbound.is_some() => Ok(staged.is_ready(receive.from, channel)?
                && staged.inbound.as_ref().map_or(Ok(true), |it| it.advance(receive, channel, fabric))?
                && staged.write_short(channel)?),
            _ => receive.advance(channel, fabric, into),
        }
    }
}

impl PointToPoint {
    /// Has an operation that has just been opened stage its buffers.
    pub fn stage(&mut self, id: RequestId, staging: Staging) {
        let staged = Staged { outbound: None, inbound: None, short: None, staging };
        self.records[id.index()].staged = Some(Box::new(staged));
    }

    /// Gives a turn to each short message that is on its way to its buffer. Returns whether any has ended.
    #[cold]
    pub(super) fn write_short_messages(&mut self, base: &mut Base) -> bool {
        let mut moved = false;
        for part in std::mem::take(&mut self.copying_in) {
            match self.write_short(base, part).transpose() {
                Some(outcome) => self.end_receive(base, part, outcome),
                None => {
                    self.copying_in.push(part);
                    continue;
                }
            }
            moved = true;
        }
        moved
    }

    fn write_short(&mut self, base: &mut Base, part: Part) -> Result<Option<()>, Cause> {
        if base.teams[base.requests[part.request].team].failure.is_some() {
            return Err(Cause::Revoked);
        }
        let staged = self.records[part.request.index()].staged.as_mut();
        let is_in_buffer = staged.map_or(Ok(true), |it| it.write_short(&mut base.channel));
        is_in_buffer.map(|it| it.then_some(())).map_err(|fault| super::long::cause_of(*fault, 0))
    }
}
