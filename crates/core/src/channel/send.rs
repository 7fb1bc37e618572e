//! The send state machine: one message leaves in eager pieces, or by rendezvous.

use std::ptr;

use allhands_transport::{Hints, Lane, MIN_PIECE, Progress, Staged, Transfer};

use super::{Channel, Envelope, Fault, LONGEST_RENDEZVOUS, OVERHEAD, Step};
use crate::buffer::RawBuf;
use crate::fabric::{Fabric, Route};
use crate::fail_points;
use crate::wire::{Control, Header, RawHeader};

#[derive(Clone, Copy)]
enum State {
    /// It is long, and the protocol is not chosen yet.
    Undecided,
    Eager,
    /// The network has accepted the last piece, but still reads the end of it.
    Writing(Transfer),
    Rendezvous(Transfer),
}

/// What a send lacked at its last attempt.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Blocked {
    Room,
    Credit,
}

pub(crate) struct Send {
    pub to: Envelope,
    data: RawBuf<'static>,
    done: usize,
    /// How many bytes of the message follow `data`.
    rest: usize,
    state: State,
    hints: Hints,
    /// Pieces are multiples of this many bytes.
    grain: u32,
    /// Whether it sets up a team, and so takes the service lane if there is one.
    setup: bool,
    requested: bool,
    pub blocked: Option<Blocked>,
}

/// The piece that was last written to shared memory, which further receivers can share.
pub(crate) struct LastPiece(*const [u8], Staged);

impl Default for LastPiece {
    #[inline(always)]
    fn default() -> Self {
        Self(RawBuf::EMPTY.as_ptr(), Staged::default())
    }
}

impl Send {
    /// The data is in use until `advance` or `stop` returns true.
    #[inline(always)]
    pub fn new(to: Envelope, data: RawBuf<'static>, hints: Hints, grain: u32, setup: bool) -> Self {
        let state = if data.len() > MIN_PIECE { State::Undecided } else { State::Eager };
        Self { to, data, done: 0, rest: 0, state, hints, grain, setup, requested: false, blocked: None }
    }

    /// Replaces the data with the message's next bytes, which `rest` more will follow. They leave in eager pieces.
    pub fn continue_with(&mut self, data: RawBuf<'static>, rest: usize) {
        (self.data, self.done, self.rest, self.state) = (data, 0, rest, State::Eager);
    }

    /// Whether so many bytes have gone in pieces, while this rank has other work in the round.
    pub fn is_ahead_by(&self, bytes: usize) -> bool {
        self.hints.busy && self.done >= bytes
    }

    /// Whether a transport has the buffer, and must be polled.
    pub fn is_rendezvous(&self) -> bool {
        matches!(self.state, State::Rendezvous(_) | State::Writing(_))
    }

    #[inline(always)]
    fn header(&self) -> RawHeader {
        Header::data(self.to.key, self.to.signature, self.data.len() - self.done + self.rest)
    }

    /// Sends at most one piece. True once the bytes are no longer needed.
    #[inline(always)]
    pub fn advance(
        &mut self,
        channel: &mut Channel,
        fabric: &mut Fabric,
        last: &mut LastPiece,
    ) -> Step<bool> {
        match self.state {
            _ if fail_points::holds(self.to.peer) => self.block(Blocked::Room),
            State::Eager => self.send_piece(channel, fabric, last),
            State::Undecided => self.choose_protocol(channel, fabric, last),
            State::Writing(transfer) => self.finish_piece(channel, fabric, transfer),
            State::Rendezvous(transfer) => self.test(channel, fabric, transfer),
        }
    }

    #[inline(always)]
    fn block(&mut self, reason: Blocked) -> Step<bool> {
        self.blocked = Some(reason);
        Ok(false)
    }

    #[inline(always)]
    fn send_piece(&mut self, channel: &mut Channel, fabric: &mut Fabric, last: &mut LastPiece) -> Step<bool> {
        let peer = &channel[self.to.peer];
        let route = peer.route;
        if peer.gone.is_some() {
            return Fault::Gone { rank: self.to.rank }.raise();
        }
        if peer.credit <= 0 && !self.request_credit(channel, fabric) {
            return self.block(Blocked::Credit);
        }
        let mut len = self.data.len() - self.done;
        if len > MIN_PIECE {
            let most = fabric.piece_size(route, self.data.len(), self.hints);
            len = if len > most { most - most % self.grain as usize } else { len };
        }
        let piece = self.data.slice(self.done, len).as_slice();
        if !ptr::eq(last.0, piece) {
            *last = LastPiece(piece, Staged::default());
        }
        let service = self.setup && channel.has_service_lane && route.is_network();
        let lane = if service { Lane::Service } else { Lane::Data };
        let peer = &mut channel[self.to.peer];
        (peer.contacted, peer.unfenced) = (true, peer.unfenced | service);
        let (header, staged) = (self.header(), (!self.hints.single_receiver).then_some(&mut last.1));
        let sent = match route {
            Route::Network(link) if !service && len > MIN_PIECE => {
                fabric.send_borrowed(link, &header, self.data.slice(self.done, len))
            }
            _ => fabric.send(route, lane, &header, piece, staged).then_some(None),
        };
        let Some(transfer) = sent else { return self.block(Blocked::Room) };
        peer.credit -= (len + OVERHEAD) as isize;
        (self.done, self.blocked, channel.moved) = (self.done + len, None, true);
        let whole = self.done == self.data.len();
        fail_points::reach(if whole { "message sent" } else { "piece sent" });
        if whole && self.rest == 0 {
            self.forget_credit_request(channel);
        }
        if let Some(transfer) = transfer {
            self.state = State::Writing(transfer);
            return Ok(false);
        }
        Ok(whole)
    }

    fn finish_piece(&mut self, channel: &mut Channel, fabric: &mut Fabric, transfer: Transfer) -> Step<bool> {
        let peer = &channel[self.to.peer];
        match fabric.test(peer.route, transfer) {
            Progress::Waiting if peer.gone.is_some() => Fault::Gone { rank: self.to.rank }.raise(),
            Progress::Waiting => Ok(false),
            _ => {
                (self.state, channel.moved) = (State::Eager, true);
                Ok(self.done == self.data.len())
            }
        }
    }

    /// Out of credit: requests it for this message, and says whether that may go now.
    #[cold]
    fn request_credit(&mut self, channel: &mut Channel, fabric: &mut Fabric) -> bool {
        let Envelope { peer, key, .. } = self.to;
        while channel.take_credit(fabric, peer) {}
        if channel[peer].credit > 0 {
            return true;
        }
        if !std::mem::replace(&mut self.requested, true) {
            channel.requested.insert((peer, key), false);
            channel.send_control(peer, Control::CreditRequest(key));
            channel.moved = true;
            fail_points::reach("credit spent");
        }
        channel.requested.get(&(peer, key)) == Some(&true)
    }

    #[inline(always)]
    fn forget_credit_request(&self, channel: &mut Channel) {
        if self.requested {
            channel.requested.remove(&(self.to.peer, self.to.key));
        }
    }

    /// The bytes of the next rendezvous, or of the one that is under way.
    fn rendezvous_data(&self, route: Route) -> RawBuf<'static> {
        let (left, grain) = (self.data.len() - self.done, self.grain as usize);
        let is_cut = left > LONGEST_RENDEZVOUS && route.is_network();
        self.data.slice(self.done, if is_cut { (LONGEST_RENDEZVOUS / grain).max(1) * grain } else { left })
    }

    fn choose_protocol(
        &mut self,
        channel: &mut Channel,
        fabric: &mut Fabric,
        last: &mut LastPiece,
    ) -> Step<bool> {
        let peer = &mut channel[self.to.peer];
        let data = self.rendezvous_data(peer.route);
        if peer.gone.is_some() || !fabric.wants_rendezvous(peer.route, data, self.hints) {
            self.state = State::Eager;
            return self.send_piece(channel, fabric, last);
        }
        peer.contacted = true;
        let Some(transfer) = fabric.send_rendezvous(peer.route, &self.header(), data, self.hints) else {
            return self.block(Blocked::Room);
        };
        (self.state, self.blocked, channel.moved) = (State::Rendezvous(transfer), None, true);
        fail_points::reach("rendezvous sent");
        Ok(false)
    }

    fn test(&mut self, channel: &mut Channel, fabric: &mut Fabric, transfer: Transfer) -> Step<bool> {
        let (peer, rank) = (&channel[self.to.peer], self.to.rank);
        let is_local = !peer.route.is_network();
        let outcome = match fabric.test(peer.route, transfer) {
            // A network ends its transfers by itself.
            Progress::Waiting if is_local && peer.gone.is_some() => return Fault::Gone { rank }.raise(),
            Progress::Waiting => return Ok(false),
            Progress::Advanced => {
                channel.moved = true;
                return Ok(false);
            }
            Progress::Done => {
                fabric.statistics.single_copies += u64::from(is_local);
                let done = self.done + self.rendezvous_data(peer.route).len();
                if done < self.data.len() {
                    (self.done, self.state, channel.moved) = (done, State::Undecided, true);
                    return Ok(false);
                }
                Ok(true)
            }
            Progress::UseEager => Ok(false),
            Progress::Withdrawn => Fault::Gone { rank }.raise(),
            Progress::Failed(cause) => Fault::Broken { rank, cause }.raise(),
        };
        (self.state, channel.moved) = (State::Eager, true);
        outcome
    }

    /// Gives up. True once no peer can build a result from the bytes; until then, call it again.
    pub fn stop(&mut self, channel: &mut Channel, fabric: &mut Fabric) -> bool {
        if let State::Rendezvous(transfer) | State::Writing(transfer) = self.state
            && !fabric.cancel(channel[self.to.peer].route, transfer)
        {
            return false;
        }
        self.state = State::Eager;
        self.forget_credit_request(channel);
        true
    }
}
